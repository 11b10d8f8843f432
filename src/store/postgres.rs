//! The store in PostgreSQL, which several replicas can share.

use std::sync::Arc;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::postgres::PgListener;
use sqlx::{AnyConnection, AnyPool, Connection, Executor};

use super::{Db, Dialect, Waiters, migrate};
use crate::error::{Error, Kind, Result};

pub const DIALECT: Dialect = Dialect {
    begin_read: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    // The timeout frees the lock of a replica that hangs. All of this ends with the transaction.
    begin_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL \
                  idle_in_transaction_session_timeout = '8s'; SELECT pg_advisory_xact_lock(7420)",
    now: "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)",
    // Text sorts by its bytes, as in SQLite, whatever the database's locale.
    spellings: &[(" TEXT", " TEXT COLLATE \"C\"")],
};

/// Our SQL is written to go from index to index, as SQLite runs it. A plan that scans a table which
/// was small when the statement was prepared would be kept while the table grows.
const SETTINGS: &str = "SET enable_seqscan = off; SET enable_bitmapscan = off; SET \
                        enable_hashjoin = off;
    SET enable_mergejoin = off; SET jit = off; SET plan_cache_mode = force_generic_plan";

const CHANNEL: &str = "cyborgy";
/// A notice has up to 8,000 bytes.
const TOPICS_IN_A_NOTICE: usize = 400;
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);

/// The pools of readers and of writers.
pub async fn open(url: &str) -> Result<[AnyPool; 2]> {
    // Not through a pool, which would hide the cause of a failure behind its own timeout.
    let connecting = tokio::time::timeout(CONNECT_TIMEOUT, AnyConnection::connect(url)).await;
    let mut db = connecting.unwrap_or(Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())))?;
    // Replicas that start together take turns, and the later ones find nothing to do.
    let mut transaction = db.begin_with(DIALECT.begin_write).await?;
    for (version, migration) in
        migrate::pending(migrate::applied(&mut transaction, migrate::CREATE_TABLE).await?)?
    {
        migrate::apply(&mut transaction, version, migration, &DIALECT).await?;
    }
    transaction.commit().await?;
    db.close().await?;

    let pool = |connections, wait| {
        AnyPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(wait)
            .after_connect(|db, _| Box::pin(async { db.execute(SETTINGS).await.map(drop) }))
            .connect_lazy(url)
    };
    Ok([pool(8, CONNECT_TIMEOUT)?, pool(2, 4 * CONNECT_TIMEOUT)?])
}

/// The topics are heard when the transaction commits.
pub async fn wake(db: &mut Db, topics: &[String]) -> Result<()> {
    for topics in topics.chunks(TOPICS_IN_A_NOTICE) {
        // The `Any` driver cannot read the function's result, which is `void`.
        let notify = sqlx::query("SELECT 1 FROM pg_notify($1, $2)");
        notify.bind(CHANNEL).bind(topics.join(" ")).execute(&mut *db).await?;
    }
    Ok(())
}

pub async fn listen(url: &str, waiters: Arc<Waiters>) -> Result<()> {
    let mut listener = PgListener::connect(url).await?;
    listener.listen(CHANNEL).await?;
    tokio::spawn(async move {
        loop {
            match listener.try_recv().await {
                Ok(Some(topics)) => waiters.wake(topics.payload()),
                // It has connected again, or will. Until then, waiters have to look for themselves.
                Ok(None) | Err(_) => {
                    waiters.wake_all();
                    tokio::time::sleep(RECONNECT_PAUSE).await;
                }
            }
        }
    });
    Ok(())
}

pub fn explain(failure: Error, code: &str) -> Error {
    match code.get(..2) {
        Some("08" | "53" | "57") => Error {
            kind: Kind::Unavailable,
            ..failure.hint("check the database server, and try again")
        },
        Some("28") => failure.hint("check the user and the password in the database's URL"),
        Some("3D") => failure.hint("create the database first"),
        _ if code == "42501" => failure.hint("make this user the database's owner"),
        _ => failure,
    }
}
