//! The store in PostgreSQL, which several replicas can share.

use std::sync::Arc;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::postgres::PgListener;
use sqlx::{AnyConnection, AnyPool, Connection, Executor};

use super::{Db, Dialect, Waiters, migrate};
use crate::error::{Error, ErrorKind, Result};

pub const DIALECT: Dialect = Dialect {
    begin_read: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    // The timeout frees the lock of a replica that hangs. All of this ends with the transaction.
    begin_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL \
                  idle_in_transaction_session_timeout = '8s'; SELECT pg_advisory_xact_lock(7420)",
    select_now: "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)",
    // Text sorts by its bytes, as in SQLite, whatever the database's locale.
    migration_replacements: &[
        (" TEXT", " TEXT COLLATE \"C\""),
        ("CAST(session AS BLOB)", "convert_to(session, 'UTF8')"),
        ("CAST(turns AS BLOB)", "convert_to(turns, 'UTF8')"),
    ],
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

/// A NAT or a failover can drop a connection without a word. Only a probe that is not answered shows it.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub const CERTIFICATE_HINT: &str = "name the database's CA file in SSL_CERT_FILE, or as `sslrootcert` in \
                                     its URL; and check that its certificate is for the URL's host";

/// The pools of readers and of writers.
pub async fn open(url: &str) -> Result<[AnyPool; 2]> {
    // Not through a pool, which would hide the cause of a failure behind its own timeout.
    let mut db = within(CONNECT_TIMEOUT, AnyConnection::connect(url)).await?;
    // Replicas that start together take turns, and the later ones find nothing to do.
    let mut transaction = db.begin_with(DIALECT.begin_write).await?;
    for (version, migration) in migrate::pending(
        migrate::applied_version(&mut transaction, migrate::CREATE_MIGRATIONS_TABLE).await?,
    )? {
        migrate::apply(&mut transaction, version, migration, &DIALECT).await?;
    }
    transaction.commit().await?;
    db.close().await?;

    let pool = |connections, wait| {
        AnyPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(wait)
            .test_before_acquire(false)
            .before_acquire(|db, _| {
                Box::pin(async { within(PROBE_TIMEOUT, db.ping()).await.map(|()| true) })
            })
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
    let url = url.to_owned();
    let mut connected = Ok(connect_listener(&url).await?);
    tokio::spawn(async move {
        loop {
            if let Ok(listener) = connected {
                relay(listener, &waiters).await;
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
            connected = connect_listener(&url).await;
            // Wake-ups may have been missed, so the waiters have to look for themselves.
            waiters.wake_all();
        }
    });
    Ok(())
}

async fn connect_listener(url: &str) -> sqlx::Result<PgListener> {
    let mut listener = within(CONNECT_TIMEOUT, PgListener::connect(url)).await?;
    listener.eager_reconnect(false);
    within(PROBE_TIMEOUT, listener.listen(CHANNEL)).await?;
    Ok(listener)
}

/// Passes wake-ups on until the connection is lost.
async fn relay(mut listener: PgListener, waiters: &Waiters) {
    loop {
        match tokio::time::timeout(PROBE_INTERVAL, listener.try_recv()).await {
            Ok(Ok(Some(topics))) => waiters.wake(topics.payload()),
            Ok(Ok(None) | Err(_)) => return,
            Err(_) => {
                if within(PROBE_TIMEOUT, listener.execute("SELECT 1")).await.is_err() {
                    return tracing::warn!(
                        "the database's LISTEN connection is silent, and is replaced"
                    );
                }
            }
        }
    }
}

async fn within<T>(
    limit: Duration,
    request: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    let timed_out = |_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()));
    tokio::time::timeout(limit, request).await.unwrap_or_else(timed_out)
}

pub fn annotate_error(failure: Error, code: &str) -> Error {
    match code.get(..2) {
        Some("08" | "53" | "57") => Error {
            kind: ErrorKind::Unavailable,
            ..failure.hint("check the database server, and try again")
        },
        Some("28") => failure.hint("check the user and the password in the database's URL"),
        Some("3D") => failure.hint("create the database first"),
        _ if code == "42501" => failure.hint("make this user the database's owner"),
        _ => failure,
    }
}
