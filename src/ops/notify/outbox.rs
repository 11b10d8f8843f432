//! Keeps the notifications that are due, and delivers them.
//!
//! A notification is stored in the transaction that changes its session, so none is lost, and no turn
//! waits for one. A process claims it in a write transaction, so no two replicas both send it.

use std::convert::Infallible;
use std::time::Duration;

use sqlx_macros::FromRow;

use super::target::{self, Notification};
use crate::error::Result;
use crate::model::event::TurnOutcome;
use crate::model::session::{Session, SessionKind, SessionStatus};
use crate::model::time::UnixMicros;
use crate::store::{Db, Store};

/// The topic that is woken when a notification has been added.
pub const TOPIC: &str = "outbox";
/// The delay before each retry. The notification is dropped after the last.
const RETRY_DELAYS_SECONDS: [u64; 8] = [1, 5, 30, 120, 600, 1800, 3600, 4 * 3600];
/// The time after which a claimed notification is due again, in case its process has died.
const CLAIM_TTL: Duration = Duration::from_secs(60);
/// The longest time between two looks at the outbox.
const POLL_INTERVAL: Duration = Duration::from_secs(60);
/// The number of notifications that are sent side by side.
const BATCH_SIZE: i64 = 32;
const NEEDS_USER: &str = "needs you";

#[derive(FromRow)]
struct Entry {
    session: String,
    event: i64,
    owner: String,
    status: String,
    attempts: i64,
    title: String,
    session_status: String,
}

/// Adds a notification if `session` has come to need its user or has no turn left, and its user wants
/// to be told. Returns whether one was added.
pub async fn add_if_noteworthy(
    db: &mut Db,
    previous_status: SessionStatus,
    session: &Session,
    now: UnixMicros,
) -> Result<bool> {
    if session.status == previous_status || session.kind == SessionKind::Launch {
        return Ok(false);
    }
    let status = match (session.status, &session.outcome) {
        (SessionStatus::Waiting, _) => NEEDS_USER,
        (SessionStatus::Queued | SessionStatus::Running, _) => return Ok(false),
        // No turn has run, or the user has ended it.
        _ if matches!(previous_status, SessionStatus::Idle | SessionStatus::Queued) => {
            return Ok(false);
        }
        (_, None | Some(TurnOutcome::Cancelled)) => return Ok(false),
        (_, Some(TurnOutcome::Completed)) => "finished",
        (_, Some(_)) => session.status_label(),
    };
    let added = sqlx::query(
        "INSERT INTO outbox (session, event, owner, status, attempts, due_at)
         SELECT id, $2, owner, $3, 0, $4 FROM sessions JOIN notify_targets USING (owner)
         WHERE id = $1 ON CONFLICT DO NOTHING",
    )
    .bind(&session.id)
    .bind(session.event_count.cast_signed())
    .bind(status)
    .bind(now)
    .execute(db)
    .await?;
    Ok(added.rows_affected() > 0)
}

/// Delivers notifications for as long as the process runs.
pub async fn deliver_continuously(store: &Store) -> Infallible {
    loop {
        if let Err(error) = deliver_and_wait(store).await {
            tracing::warn!("notifications cannot be delivered now: {}", error.message);
            tokio::time::sleep(CLAIM_TTL / 10).await;
        }
    }
}

async fn deliver_and_wait(store: &Store) -> Result<()> {
    let mut listener = store.listen(TOPIC).await?;
    loop {
        let wait = deliver_due(store).await?;
        listener.wait(wait.min(POLL_INTERVAL)).await;
    }
}

/// Tries once to deliver each notification that is due. Returns the time until the next one is.
pub async fn deliver_due(store: &Store) -> Result<Duration> {
    loop {
        let mut db = store.read().await?;
        let query = sqlx::query_scalar("SELECT MIN(due_at) FROM outbox");
        let next_due_at: Option<UnixMicros> = query.fetch_one(&mut *db).await?;
        let Some(next_due_at) = next_due_at else { return Ok(Duration::MAX) };
        let now = store.now_micros(&mut db).await?;
        drop(db);
        if next_due_at > now {
            let wait = next_due_at.to_timestamp()?.duration_since(now.to_timestamp()?);
            return Ok(wait.unsigned_abs());
        }
        let entries = claim(store).await?;
        let deliveries = entries.iter().map(|entry| deliver(store, entry));
        futures_util::future::join_all(deliveries).await.into_iter().collect::<Result<()>>()?;
    }
}

async fn claim(store: &Store) -> Result<Vec<Entry>> {
    let mut db = store.write().await?;
    let now = store.now_micros(&mut db).await?;
    let sql = "SELECT outbox.*, title, sessions.status AS session_status
               FROM outbox JOIN sessions ON id = outbox.session
               WHERE outbox.due_at <= $1 ORDER BY outbox.due_at LIMIT $2";
    let entries: Vec<Entry> =
        sqlx::query_as(sql).bind(now).bind(BATCH_SIZE).fetch_all(&mut *db).await?;
    for entry in &entries {
        postpone(&mut db, entry, now + CLAIM_TTL).await?;
    }
    db.commit().await?;
    Ok(entries)
}

async fn deliver(store: &Store, entry: &Entry) -> Result<()> {
    let is_outdated =
        entry.status == NEEDS_USER && entry.session_status != <&str>::from(SessionStatus::Waiting);
    let notification = Notification {
        id: format!("{}-{}", entry.session, entry.event),
        session: Some(&entry.session),
        title: &entry.title,
        status: &entry.status,
    };
    let result =
        if is_outdated { Ok(()) } else { target::send(store, &entry.owner, &notification).await };

    let mut db = store.write().await?;
    let retry_delay = RETRY_DELAYS_SECONDS.get(entry.attempts as usize).filter(|_| result.is_err());
    if let Some(seconds) = retry_delay {
        let now = store.now_micros(&mut db).await?;
        postpone(&mut db, entry, now + Duration::from_secs(*seconds)).await?;
    } else {
        let delete = sqlx::query("DELETE FROM outbox WHERE session = $1 AND event = $2");
        delete.bind(&entry.session).bind(entry.event).execute(&mut *db).await?;
    }
    if !is_outdated {
        target::record_result(&mut db, &entry.owner, &result).await?;
    }
    Ok(db.commit().await?)
}

/// Counts the attempt that `entry` was claimed for, and makes it due again at `due_at`.
async fn postpone(db: &mut Db, entry: &Entry, due_at: UnixMicros) -> Result<()> {
    sqlx::query("UPDATE outbox SET attempts = $3, due_at = $4 WHERE session = $1 AND event = $2")
        .bind(&entry.session)
        .bind(entry.event)
        .bind(entry.attempts + 1)
        .bind(due_at)
        .execute(db)
        .await?;
    Ok(())
}
