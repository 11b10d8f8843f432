//! Provides the database and its transactions.
//!
//! Only this module knows whether the database is SQLite or PostgreSQL.

mod batch;
mod bulk;
mod columns;
mod decode;
mod lease_lock;
mod migrations;
mod notify;
mod postgres;
mod recent_events;
pub mod search;
mod session_cache;
mod sqlite;
mod types;
mod vault;

use std::error::Error as StdError;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use sqlx::{Any, AnyConnection, AnyPool, Executor};
use tokio::sync::OnceCell;

use self::batch::BatchQueues;
pub use self::batch::BatchedQuery;
pub use self::bulk::bulk_query;
pub use self::columns::{Columns, SqlValue, insert_row, update_by_id};
pub use self::decode::{decode_json, decode_text};
pub use self::lease_lock::LeaseLock;
pub use self::migrations::STORE_FORMAT;
pub use self::notify::Listener;
use self::notify::Waiters;
pub use self::recent_events::{RecentEvents, RecentPage};
use self::search::model::ModelSlot;
pub use self::session_cache::SessionCache;
pub use self::vault::SecretKey;
use crate::error::{Error, ErrorKind, Result};
use crate::model::time::UnixMicros;

/// A connection to either kind of database. A [`Transaction`] dereferences to one.
pub type Db = AnyConnection;
/// An open transaction. It is rolled back if it is dropped without a commit.
pub type Transaction = sqlx::Transaction<'static, Any>;

/// The parameters with which a PostgreSQL URL can name a file of root certificates.
const ROOT_CERT_PARAMETERS: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];
/// The length of PostgreSQL's error codes. None of SQLite's error codes is as long.
const SQLSTATE_CHARS: usize = 5;

/// The kind of database that holds a store, and where to find it.
#[derive(Clone, PartialEq, Eq)]
pub enum DatabaseLocation {
    /// The path of an SQLite file.
    Sqlite(PathBuf),
    /// The URL of a PostgreSQL database, which may hold a password.
    Postgres(String),
}

/// The kind of process that opens the store. It decides how many SQLite connections are used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolProfile {
    /// Reads and writes share one connection.
    SingleCommand,
    /// Reads have a pool of their own.
    Server,
}

/// The amount of work that [`Store::erase_deleted`] may do on a large store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EraseMode {
    /// Rewrites the store only if that is quick, or frees a lot of space.
    Quick,
    /// Always rewrites the store.
    Thorough,
}

/// A handle to an open database. Its clones share the same connections.
#[derive(Debug, Clone)]
pub struct Store {
    database: DatabaseLocation,
    readers: AnyPool,
    /// The pool for write transactions. On a server it is separate from `readers`, so that queued
    /// writers do not block reads.
    writers: AnyPool,
    secret_key: SecretKey,
    queues: Arc<BatchQueues>,
    pub session_cache: Arc<SessionCache>,
    pub recent_events: Arc<RecentEvents>,
    /// The sentence model with which this process searches by meaning.
    pub model: Arc<ModelSlot>,
    waiters: Arc<Waiters>,
    /// A cell that is set once notifications are being delivered to `waiters`. Delivery starts on
    /// first use, because most commands never wait for a change.
    is_listening: Arc<OnceCell<()>>,
}

/// The parts of this module's SQL that differ between SQLite and PostgreSQL.
struct Dialect {
    /// The SQL that begins a read transaction.
    begin_read: &'static str,
    /// The SQL that begins a write transaction. Only one runs at a time, so that the data that a
    /// transaction has read cannot change before it writes.
    begin_write: &'static str,
    /// The query that selects the current time, in microseconds since the Unix epoch.
    select_now: &'static str,
    /// The pairs of pattern and replacement that adapt a migration's text to this database.
    migration_replacements: &'static [(&'static str, &'static str)],
}

impl DatabaseLocation {
    /// Parses a PostgreSQL URL or the path of an SQLite file. A relative path starts from `cwd`.
    pub fn parse(text: &str, cwd: &std::path::Path) -> Result<Self> {
        match text.split_once("://") {
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(text.to_owned())),
            Some(("sqlite", path)) => Ok(Self::Sqlite(cwd.join(path))),
            // Text with `=` or `@` looks like a connection string, so it is not taken as a path.
            None if !text.contains(['=', '@']) => {
                Ok(Self::Sqlite(cwd.join(text.trim_start_matches("sqlite:"))))
            }
            _ => Err(Error::usage("the database is neither PostgreSQL nor SQLite")
                .hint("write postgres://USER@HOST/NAME, or the path of a file")),
        }
    }

    /// Makes a PostgreSQL connection also trust the certificates in `root_certs_file`, unless the
    /// URL already has a parameter for root certificates.
    pub fn with_root_certs(self, root_certs_file: Option<PathBuf>) -> Self {
        let Self::Postgres(url) = &self else { return self };
        let Some(root_certs_file) = root_certs_file else { return self };
        let Ok(mut url) = url::Url::parse(url) else { return self };
        let has_root_certs =
            url.query_pairs().any(|(name, _)| ROOT_CERT_PARAMETERS.contains(&&*name));
        if !has_root_certs {
            url.query_pairs_mut().append_pair("sslrootcert", &root_certs_file.to_string_lossy());
        }
        Self::Postgres(url.into())
    }

    fn dialect(&self) -> Dialect {
        match self {
            Self::Sqlite(_) => sqlite::DIALECT,
            Self::Postgres(_) => postgres::DIALECT,
        }
    }
}

/// Shows the location without a URL's credentials or query, so that no password is ever printed.
impl fmt::Display for DatabaseLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres(url) => {
                let Ok(url) = url::Url::parse(url) else { return f.write_str("PostgreSQL") };
                let host_and_path = &url[url::Position::BeforeHost..url::Position::AfterPath];
                write!(f, "postgres://{host_and_path}")
            }
        }
    }
}

impl fmt::Debug for DatabaseLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Store {
    /// Opens the store, creating or migrating it as needed.
    pub async fn open(
        database: &DatabaseLocation,
        secret_key: SecretKey,
        pool_profile: PoolProfile,
    ) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let [readers, writers] = match database {
            DatabaseLocation::Sqlite(path) => sqlite::open(path, pool_profile).await?,
            DatabaseLocation::Postgres(url) => {
                postgres::open(url).await.map_err(|error| error.with_context(database))?
            }
        };
        Ok(Self {
            database: database.clone(),
            readers,
            writers,
            secret_key,
            queues: Arc::default(),
            session_cache: Arc::default(),
            recent_events: Arc::default(),
            model: Arc::default(),
            waiters: Arc::new(Waiters::new()?),
            is_listening: Arc::default(),
        })
    }

    /// Makes the store use the sentence model that is installed in `dir`, if there ever is one.
    pub fn with_models_dir(self, dir: PathBuf) -> Self {
        Self { model: Arc::new(ModelSlot::new(dir)), ..self }
    }

    /// Returns the location that the store was opened from.
    pub fn database(&self) -> &DatabaseLocation {
        &self.database
    }

    /// Returns the pool to use for a single read-only query, which needs no transaction.
    pub fn read_pool(&self) -> &AnyPool {
        &self.readers
    }

    /// Begins a read transaction, in which all queries see the same snapshot.
    pub async fn read(&self) -> Result<Transaction> {
        Ok(self.readers.begin_with(self.database.dialect().begin_read).await?)
    }

    /// Begins a write transaction. All other writers wait until it ends.
    pub async fn write(&self) -> Result<Transaction> {
        Ok(self.writers.begin_with(self.database.dialect().begin_write).await?)
    }

    /// Begins a write transaction for work that can be left undone, unless another process keeps an
    /// SQLite store locked. Waiting for that would also hold up the reads that share the connection.
    pub async fn write_unless_locked(&self) -> Result<Option<Transaction>> {
        if matches!(self.database, DatabaseLocation::Sqlite(_))
            && sqlite::stays_locked(&mut *self.writers.acquire().await?).await?
        {
            return Ok(None);
        }
        self.write().await.map(Some)
    }

    /// Returns the database's time. Unlike the local clock, it is the same for every replica.
    pub async fn now_micros(&self, db: &mut Db) -> Result<UnixMicros> {
        Ok(sqlx::query_scalar(self.database.dialect().select_now).fetch_one(db).await?)
    }

    /// Commits `txn`, and wakes the listeners for `topics` in every process. A topic consists of up
    /// to 16 letters and digits.
    pub async fn commit_and_wake(&self, txn: Transaction, topics: &[String]) -> Result<()> {
        self.commit_publish_and_wake(txn, topics, || {}).await
    }

    /// Does what [`Self::commit_and_wake`] does, and calls `publish` between the two steps.
    pub async fn commit_publish_and_wake(
        &self,
        txn: Transaction,
        topics: &[String],
        publish: impl FnOnce(),
    ) -> Result<()> {
        let result = self.commit_and_notify_others(txn, topics).await;
        if result.is_ok() {
            publish();
        }
        // If only the database's reply was lost, the transaction has been committed all the same.
        self.waiters.wake(topics.iter().map(String::as_str));
        result
    }

    async fn commit_and_notify_others(
        &self,
        mut txn: Transaction,
        topics: &[String],
    ) -> Result<()> {
        match &self.database {
            DatabaseLocation::Sqlite(path) => {
                txn.commit().await?;
                sqlite::notify(
                    path,
                    &self.waiters.notifications(topics, sqlite::MAX_NOTIFICATION_WORDS),
                );
            }
            DatabaseLocation::Postgres(_) => {
                let notifications =
                    self.waiters.notifications(topics, postgres::MAX_NOTIFICATION_WORDS);
                // PostgreSQL holds the notifications back until the transaction commits.
                postgres::notify(&mut txn, &notifications).await?;
                txn.commit().await?;
            }
        }
        Ok(())
    }

    /// Returns a listener that is woken whenever [`Store::commit_and_wake`] names `topic`.
    pub async fn listen(&self, topic: &str) -> Result<Listener> {
        // Unboxed, the future that connects would add 30 KB to that of every long poll.
        self.is_listening.get_or_try_init(|| Box::pin(self.start_listening())).await?;
        Ok(self.waiters.listen(topic))
    }

    /// Starts delivering the database's notifications to `waiters`, in the background.
    async fn start_listening(&self) -> Result<()> {
        match &self.database {
            DatabaseLocation::Sqlite(path) => sqlite::listen(path, self.waiters.clone()),
            DatabaseLocation::Postgres(url) => postgres::listen(url, self.waiters.clone()).await,
        }
    }

    /// Makes every request that waits for a change return at once, so that a server can shut down.
    pub fn close_listeners(&self) {
        self.waiters.close();
    }

    /// Checks that the database responds, and that no newer release has migrated it since it was
    /// opened.
    pub async fn check_ready(&self) -> Result<()> {
        let mut db = self.readers.acquire().await?;
        let setup_sql = "";
        migrations::applied_version(&mut db, setup_sql).await?;
        Ok(())
    }

    /// Checks an SQLite file for damage, and does nothing on PostgreSQL. An ordinary query is not
    /// enough, because SQLite may silently skip the rows on a damaged page.
    pub async fn check_integrity(&self) -> Result<()> {
        match &self.database {
            DatabaseLocation::Sqlite(path) => sqlite::check_integrity(&self.readers)
                .await
                .map_err(|error| error.with_context(path.display())),
            DatabaseLocation::Postgres(_) => Ok(()),
        }
    }

    /// Removes the remains of deleted rows from the store's files, and frees their space. This does
    /// nothing on PostgreSQL, which does the same in its next vacuum.
    pub async fn erase_deleted(&self, mode: EraseMode) -> Result<()> {
        match &self.database {
            DatabaseLocation::Sqlite(path) => {
                let mut db = self.writers.acquire().await?;
                sqlite::erase_deleted(&mut db, mode).await.map_err(|error| {
                    let context = format!(
                        "the data is deleted, but may still be readable in {}",
                        path.display()
                    );
                    error.with_context(context)
                })
            }
            DatabaseLocation::Postgres(_) => Ok(()),
        }
    }

    /// Checks that the store is undamaged and writable. The trial write is rolled back.
    pub async fn check_health(&self) -> Result<()> {
        self.check_integrity().await?;
        let mut txn = self.write().await?;
        txn.execute("UPDATE migrations SET version = version").await?;
        Ok(())
    }

    /// Closes all connections, unless the store is an SQLite file with an empty journal
    /// (write-ahead log). See [`sqlite::has_empty_journal`] for the reason.
    pub async fn close(&self) {
        if let DatabaseLocation::Sqlite(path) = &self.database
            && sqlite::has_empty_journal(path)
        {
            return;
        }
        self.readers.close().await;
        self.writers.close().await;
    }
}

fn is_sqlite(db: &Db) -> bool {
    db.backend_name() == <sqlx::Sqlite as sqlx::Database>::NAME
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(database_error) = error.as_database_error() else {
            return convert_driver_error(&error).with_source(error);
        };
        let converted = Self::failed(format!("the store failed: {}", database_error.message()));
        let code = database_error.code().unwrap_or_default();
        let annotated = if code.len() == SQLSTATE_CHARS {
            postgres::annotate_error(converted, &code)
        } else {
            sqlite::annotate_error(converted, &code)
        };
        annotated.with_source(error)
    }
}

/// Describes a database error for the log. The error's own message is left out, because it may
/// quote a stored value. Returns `None` for any other type of error.
pub fn describe_sql_error(source: &(dyn StdError + 'static)) -> Option<String> {
    let error = source.downcast_ref::<sqlx::Error>()?;
    let description = match error {
        sqlx::Error::Database(error) => format!("code {}", error.code().unwrap_or_default()),
        sqlx::Error::ColumnDecode { index, .. } => format!("cannot decode column {index}"),
        // The text of these errors is fixed, or names only a column.
        sqlx::Error::RowNotFound
        | sqlx::Error::ColumnNotFound(_)
        | sqlx::Error::PoolTimedOut
        | sqlx::Error::PoolClosed => error.to_string(),
        _ => "the driver failed".to_owned(),
    };
    Some(description)
}

/// Converts an error that came from the driver or the pool, and not from the database itself.
fn convert_driver_error(error: &sqlx::Error) -> Error {
    if matches!(error, sqlx::Error::ColumnDecode { .. } | sqlx::Error::Decode(_)) {
        return Error::new(ErrorKind::Damaged, format!("a row of the store is damaged: {error}"))
            .hint("run `cyborgy doctor` to see which");
    }
    let converted = Error::failed(format!("the store failed: {error}"));
    // A rejected certificate is reported as an I/O error, but a retry will not fix it.
    if error.to_string().contains("certificate") {
        return converted.hint(postgres::CERTIFICATE_HINT);
    }
    let is_unavailable =
        matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed);
    if is_unavailable {
        let converted = converted.hint("check that the database is up, and try again");
        return Error { kind: ErrorKind::Unavailable, ..converted };
    }
    converted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_error_is_kept_as_the_source_and_described_without_values() {
        let cause = sqlx::Error::ColumnDecode { index: "0".into(), source: "secret".into() };
        let error = Error::from(cause);
        assert_eq!(describe_sql_error(error.source().unwrap()).unwrap(), "cannot decode column 0");
    }

    /// Opens a new SQLite store in a temporary folder. Keep the folder while the store is in use.
    pub async fn temp_store() -> (tempfile::TempDir, Store) {
        let temp_dir = tempfile::tempdir().unwrap();
        let database = DatabaseLocation::Sqlite(temp_dir.path().join("store.db"));
        let store =
            Store::open(&database, SecretKey::default(), PoolProfile::Server).await.unwrap();
        (temp_dir, store)
    }
}
