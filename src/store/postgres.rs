//! Implements the store on PostgreSQL, which several replicas of the server can share.

use std::sync::Arc;
use std::time::Duration;

use sqlx::any::AnyPoolOptions;
use sqlx::postgres::PgListener;
use sqlx::{AnyConnection, AnyPool, Connection, Executor};

use super::{Db, Dialect, Waiters, migrations};
use crate::error::{Error, ErrorKind, Result};

/// The SQL that is specific to PostgreSQL.
pub const DIALECT: Dialect = Dialect {
    begin_read: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    // The advisory lock, whose key is arbitrary, admits one writer at a time. The timeout frees the
    // lock if the replica that holds it hangs. The lock and the timeout end with the transaction.
    begin_write: "BEGIN ISOLATION LEVEL READ COMMITTED; \
                  SET LOCAL idle_in_transaction_session_timeout = '8s'; \
                  SELECT pg_advisory_xact_lock(7420)",
    select_now: "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)",
    migration_replacements: &[
        // Text has to sort by its bytes, as in SQLite, whatever the database's locale is.
        (" TEXT", " TEXT COLLATE \"C\""),
        ("CAST(session AS BLOB)", "convert_to(session, 'UTF8')"),
        ("CAST(turns AS BLOB)", "convert_to(turns, 'UTF8')"),
    ],
};

/// The settings of every pooled connection, which make the query planner use indexes.
///
/// Our SQL is written to run as a series of index lookups, which is how SQLite runs it. Without
/// these settings, a statement that was prepared while a table was small could get a plan that
/// scans the table, and would keep that plan as the table grows.
const CONNECTION_SETTINGS: &str = "SET enable_seqscan = off; \
                                   SET enable_bitmapscan = off; \
                                   SET enable_hashjoin = off; \
                                   SET enable_mergejoin = off; \
                                   SET jit = off; \
                                   SET plan_cache_mode = force_generic_plan";

const MAX_READ_CONNECTIONS: u32 = 8;
const MAX_WRITE_CONNECTIONS: u32 = 2;

/// The `LISTEN` and `NOTIFY` channel that carries all topics.
const NOTIFY_CHANNEL: &str = "cyborgy";
/// The most words in one notification. A word takes up to 17 bytes with its separator, and a
/// notification's payload is limited to 8,000 bytes.
pub const MAX_NOTIFICATION_WORDS: usize = 400;
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);

/// The time for which the `LISTEN` connection may be quiet before it is probed. A NAT or a failover
/// can drop a connection silently, and only a probe that gets no reply reveals that.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// The hint for an error about the database's TLS certificate.
pub const CERTIFICATE_HINT: &str = "name the database's CA file in SSL_CERT_FILE, or as \
                                    `sslrootcert` in its URL; and check that its certificate is \
                                    for the URL's host";

// The first two characters of an SQLSTATE error code are its class.
const CLASS_CONNECTION_EXCEPTION: &str = "08";
const CLASS_INVALID_AUTHORIZATION: &str = "28";
const CLASS_INVALID_CATALOG_NAME: &str = "3D";
const CLASS_INSUFFICIENT_RESOURCES: &str = "53";
const CLASS_OPERATOR_INTERVENTION: &str = "57";
const CODE_INSUFFICIENT_PRIVILEGE: &str = "42501";

/// Migrates the database at `url`, and returns the pool for reads and the pool for writes.
pub async fn open(url: &str) -> Result<[AnyPool; 2]> {
    run_migrations(url).await?;
    let readers = create_pool(url, MAX_READ_CONNECTIONS, CONNECT_TIMEOUT)?;
    // Writers run one at a time, so they may have to wait longer for a free connection.
    let writers = create_pool(url, MAX_WRITE_CONNECTIONS, 4 * CONNECT_TIMEOUT)?;
    Ok([readers, writers])
}

async fn run_migrations(url: &str) -> Result<()> {
    // Connect directly, because a pool would hide the cause of a failure behind its own timeout.
    let mut db = with_timeout(CONNECT_TIMEOUT, AnyConnection::connect(url)).await?;
    // Replicas that start together queue for the write lock, and the later ones find nothing to do.
    let mut txn = db.begin_with(DIALECT.begin_write).await?;
    let applied =
        migrations::applied_version(&mut txn, migrations::CREATE_MIGRATIONS_TABLE).await?;
    migrations::apply_pending(&mut txn, applied, &DIALECT).await?;
    txn.commit().await?;
    db.close().await?;
    Ok(())
}

/// Creates a pool that connects on first use.
fn create_pool(
    url: &str,
    max_connections: u32,
    acquire_timeout: Duration,
) -> sqlx::Result<AnyPool> {
    AnyPoolOptions::new()
        .max_connections(max_connections)
        .acquire_timeout(acquire_timeout)
        // The pool's own test of an idle connection is replaced by a ping with a short timeout.
        .test_before_acquire(false)
        .before_acquire(|db, _| {
            Box::pin(async {
                with_timeout(PROBE_TIMEOUT, db.ping()).await?;
                Ok(true)
            })
        })
        .after_connect(|db, _| {
            Box::pin(async {
                db.execute(CONNECTION_SETTINGS).await?;
                Ok(())
            })
        })
        .connect_lazy(url)
}

/// Queues `notifications`. They are delivered when the transaction on `db` commits.
pub async fn notify(db: &mut Db, notifications: &[String]) -> Result<()> {
    for notification in notifications {
        // The query selects 1, because the `Any` driver cannot decode the function's `void` result.
        sqlx::query("SELECT 1 FROM pg_notify($1, $2)")
            .bind(NOTIFY_CHANNEL)
            .bind(notification)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

/// Spawns a task that forwards notifications to `waiters`, and reconnects whenever its connection
/// is lost. Fails only if the first connection cannot be made.
pub async fn listen(url: &str, waiters: Arc<Waiters>) -> Result<()> {
    let url = url.to_owned();
    let first_listener = connect_listener(&url).await?;
    tokio::spawn(async move {
        forward_notifications(first_listener, &waiters).await;
        loop {
            tokio::time::sleep(RECONNECT_DELAY).await;
            let reconnected = connect_listener(&url).await;
            // Notifications may have been missed, so every waiter has to read the store again.
            waiters.wake_all();
            if let Ok(listener) = reconnected {
                forward_notifications(listener, &waiters).await;
            }
        }
    });
    Ok(())
}

async fn connect_listener(url: &str) -> sqlx::Result<PgListener> {
    let mut listener = with_timeout(CONNECT_TIMEOUT, PgListener::connect(url)).await?;
    listener.eager_reconnect(false);
    with_timeout(PROBE_TIMEOUT, listener.listen(NOTIFY_CHANNEL)).await?;
    Ok(listener)
}

/// Forwards notifications to `waiters` until the connection is lost.
async fn forward_notifications(mut listener: PgListener, waiters: &Waiters) {
    loop {
        match tokio::time::timeout(PROBE_INTERVAL, listener.try_recv()).await {
            Ok(Ok(Some(notification))) => waiters.receive(notification.payload()),
            Ok(Ok(None) | Err(_)) => return,
            Err(_timed_out) => {
                let probe = with_timeout(PROBE_TIMEOUT, listener.execute("SELECT 1")).await;
                if probe.is_err() {
                    tracing::warn!("the database's LISTEN connection is silent, and is replaced");
                    return;
                }
            }
        }
    }
}

/// Awaits `request`, and fails with an I/O error if it takes longer than `timeout`.
async fn with_timeout<T>(
    timeout: Duration,
    request: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    match tokio::time::timeout(timeout, request).await {
        Ok(result) => result,
        Err(_) => Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())),
    }
}

/// Adds the hint for the SQLSTATE `code` to `error`, and marks a temporary failure as
/// [`ErrorKind::Unavailable`].
pub fn annotate_error(error: Error, code: &str) -> Error {
    let class = code.get(..2).unwrap_or_default();
    match class {
        CLASS_CONNECTION_EXCEPTION | CLASS_INSUFFICIENT_RESOURCES | CLASS_OPERATOR_INTERVENTION => {
            let error = error.hint("check the database server, and try again");
            Error { kind: ErrorKind::Unavailable, ..error }
        }
        CLASS_INVALID_AUTHORIZATION => {
            error.hint("check the user and the password in the database's URL")
        }
        CLASS_INVALID_CATALOG_NAME => error.hint("create the database first"),
        _ if code == CODE_INSUFFICIENT_PRIVILEGE => {
            error.hint("make this user the database's owner")
        }
        _ => error,
    }
}
