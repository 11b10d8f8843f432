//! Does the store's periodic work, which is to deliver notifications, delete expired rows, and end
//! the turns whose leases have expired. A lease is a process's temporary right to run a turn.
//!
//! A server does this work, and so does a worker on the embedded store. No operation depends on it
//! for a correct result, because each operation ignores rows that have expired. Forgotten notes and
//! the log of API calls are also trimmed when they are written to, since many stores have neither a
//! server nor a worker.

use std::convert::Infallible;
use std::time::Duration;

use super::notify::outbox;
use super::{OpContext, apis, memory, now_micros, sessions};
use crate::error::Result;
use crate::model::access::Principal;
use crate::model::workspace::Caller;
use crate::store::Store;

const INTERVAL: Duration = Duration::from_secs(60);
/// How long a worker stays listed after it was last seen. Containers come and go, and each one is a
/// worker of its own.
const WORKER_RETENTION_PERIOD: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// Does the periodic work now, and then at intervals for as long as the process runs.
pub async fn run_periodically(store: Store) -> Infallible {
    tokio::select! {
        never = clean_up_periodically(&store) => never,
        never = outbox::deliver_continuously(&store) => never,
    }
}

async fn clean_up_periodically(store: &Store) -> Infallible {
    loop {
        if let Err(error) = run_once(store).await {
            tracing::warn!("housekeeping failed, and will be tried again: {}", error.message);
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn run_once(store: &Store) -> Result<()> {
    super::meaning::fill_in_background(store);
    delete_expired_rows(store).await?;
    expire_worker_leases(store).await?;
    remove_expired_sessions(store).await
}

async fn remove_expired_sessions(store: &Store) -> Result<()> {
    let query = sqlx::query_scalar("SELECT owner FROM retention");
    let owners: Vec<String> = query.fetch_all(store.read_pool()).await?;
    let principal = &Principal::local_owner();
    let caller = &Caller::in_workspace("housekeeping");
    for user in &owners {
        sessions::retention::remove_expired(&OpContext { store, principal, user, caller }).await?;
    }
    Ok(())
}

async fn delete_expired_rows(store: &Store) -> Result<()> {
    let mut db = store.write().await?;
    // Accounts use this machine's clock, and workers use the store's clock.
    let local_now = now_micros();
    let store_now = store.now_micros(&mut db).await?;
    let worker_cutoff = store_now - WORKER_RETENTION_PERIOD;
    for (sql, cutoff) in [
        ("DELETE FROM tokens WHERE expires_at < $1", local_now),
        ("DELETE FROM devices WHERE expires_at < $1", local_now),
        ("DELETE FROM attempts WHERE expires_at < $1", local_now),
        ("DELETE FROM tunnels WHERE expires_at < $1", store_now),
        ("DELETE FROM maintenance WHERE expires_at < $1", store_now),
        ("DELETE FROM workers WHERE seen_at < $1", worker_cutoff),
    ] {
        sqlx::query(sql).bind(cutoff).execute(&mut *db).await?;
    }
    memory::purge_expired(&mut db).await?;
    apis::purge_old_calls(&mut db).await?;
    Ok(db.commit().await?)
}

/// Ends the turns of workers that have gone, so that the unmasked prompts of those turns are deleted
/// even if nobody looks at their sessions.
async fn expire_worker_leases(store: &Store) -> Result<()> {
    let owners: Vec<String> = {
        let mut db = store.read_pool().acquire().await?;
        let now = store.now_micros(&mut db).await?;
        let sql = "SELECT DISTINCT owner FROM sessions WHERE due_at <= $1 AND kind = 'worker'";
        sqlx::query_scalar(sql).bind(now).fetch_all(&mut *db).await?
    };
    let principal = &Principal::local_owner();
    let caller = &Caller::in_workspace("housekeeping");
    for owner in &owners {
        sessions::expiry::expire_leases(&OpContext { store, principal, user: owner, caller })
            .await?;
    }
    Ok(())
}
