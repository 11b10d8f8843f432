//! The database and its transactions. Only this module knows whether it is SQLite or PostgreSQL.

mod batch;
mod bulk;
mod migrate;
mod notify;
mod postgres;
pub mod search;
mod sqlite;
mod vault;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use sqlx::{Any, AnyConnection, AnyPool, Executor};
use tokio::sync::OnceCell;

use self::batch::BatchQueues;
pub use self::batch::BatchedQuery;
pub use self::bulk::bulk_query;
pub use self::notify::Listener;
use self::notify::Waiters;
pub use self::vault::SecretKey;
use crate::error::{Error, ErrorKind, Result};

pub type Db = AnyConnection;
pub type Transaction = sqlx::Transaction<'static, Any>;

#[derive(Clone, PartialEq, Eq)]
pub enum DatabaseLocation {
    Sqlite(PathBuf),
    /// Its URL, which may hold a password.
    Postgres(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolProfile {
    SingleCommand,
    Server,
}

/// How far [`Store::erase_deleted`] goes on a large store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EraseMode {
    /// Rewrites the store only if that is quick, or gives back much space.
    Quick,
    Thorough,
}

#[derive(Debug, Clone)]
pub struct Store {
    database: DatabaseLocation,
    readers: AnyPool,
    /// Apart from the readers on a server, where writers that queue must not hold those up.
    writers: AnyPool,
    secret_key: SecretKey,
    queues: Arc<BatchQueues>,
    waiters: Arc<Waiters>,
    /// Set once wake-ups reach `waiters`. Most commands wait for nothing.
    is_listening: Arc<OnceCell<()>>,
}

/// What differs between the databases in the SQL of this module.
struct Dialect {
    begin_read: &'static str,
    /// Writes take turns, so that an op can look before it writes.
    begin_write: &'static str,
    /// Selects the time, in microseconds.
    select_now: &'static str,
    /// Replacements in a migration's text.
    migration_replacements: &'static [(&'static str, &'static str)],
}

impl DatabaseLocation {
    /// A PostgreSQL URL, or the path of an SQLite file, relative to `cwd`.
    pub fn parse(text: &str, cwd: &std::path::Path) -> Result<Self> {
        match text.split_once("://") {
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(text.to_owned())),
            Some(("sqlite", path)) => Ok(Self::Sqlite(cwd.join(path))),
            None if !text.contains(['=', '@']) => {
                Ok(Self::Sqlite(cwd.join(text.trim_start_matches("sqlite:"))))
            }
            _ => Err(Error::usage("the database is neither PostgreSQL nor SQLite")
                .hint("write postgres://USER@HOST/NAME, or the path of a file")),
        }
    }

    /// Trusts the certificates in `roots` too, unless the URL names a file of its own.
    pub fn with_root_certs(self, roots: Option<PathBuf>) -> Self {
        let Self::Postgres(text) = &self else { return self };
        let Some(roots) = roots else { return self };
        let Ok(mut url) = url::Url::parse(text) else { return self };
        if !url
            .query_pairs()
            .any(|(name, _)| ["sslrootcert", "ssl-root-cert", "ssl-ca"].contains(&&*name))
        {
            url.query_pairs_mut().append_pair("sslrootcert", &roots.to_string_lossy());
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

/// With no password.
impl fmt::Display for DatabaseLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres(url) => match url::Url::parse(url) {
                Ok(url) => write!(
                    f,
                    "postgres://{}",
                    &url[url::Position::BeforeHost..url::Position::AfterPath]
                ),
                Err(_) => f.write_str("PostgreSQL"),
            },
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
        load: PoolProfile,
    ) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let [readers, writers] = match database {
            DatabaseLocation::Sqlite(path) => sqlite::open(path, load).await?,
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
            waiters: Arc::default(),
            is_listening: Arc::default(),
        })
    }

    pub fn database(&self) -> &DatabaseLocation {
        &self.database
    }

    /// For a single query that reads, which needs no transaction.
    pub fn read_pool(&self) -> &AnyPool {
        &self.readers
    }

    /// A consistent view for reading.
    pub async fn read(&self) -> Result<Transaction> {
        Ok(self.readers.begin_with(self.database.dialect().begin_read).await?)
    }

    /// The only transaction that writes, until it ends.
    pub async fn write(&self) -> Result<Transaction> {
        Ok(self.writers.begin_with(self.database.dialect().begin_write).await?)
    }

    /// The database's own time in microseconds, which is the same for every replica.
    pub async fn now_micros(&self, db: &mut Db) -> Result<i64> {
        Ok(sqlx::query_scalar(self.database.dialect().select_now).fetch_one(db).await?)
    }

    /// Commits, and wakes whoever listens for these topics. A topic is up to 16 letters and digits.
    pub async fn commit_and_wake(&self, mut db: Transaction, topics: &[String]) -> Result<()> {
        match &self.database {
            DatabaseLocation::Sqlite(path) => {
                db.commit().await?;
                sqlite::wake(path, topics);
            }
            DatabaseLocation::Postgres(_) => {
                postgres::wake(&mut db, topics).await?;
                db.commit().await?;
            }
        }
        Ok(())
    }

    pub async fn listen(&self, topic: &str) -> Result<Listener> {
        let start = || async {
            match &self.database {
                DatabaseLocation::Sqlite(path) => sqlite::listen(path, self.waiters.clone()),
                DatabaseLocation::Postgres(url) => {
                    postgres::listen(url, self.waiters.clone()).await
                }
            }
        };
        self.is_listening.get_or_try_init(start).await?;
        Ok(self.waiters.listen(topic))
    }

    /// Has every op that waits answer at once, so that a server can stop.
    pub fn close_listeners(&self) {
        self.waiters.close();
    }

    /// Whether it answers, and no newer release has migrated it since.
    pub async fn check_ready(&self) -> Result<()> {
        migrate::pending(migrate::applied_version(&mut *self.readers.acquire().await?, "").await?)
            .map(drop)
    }

    /// SQLite may pass over rows in silence where a page is damaged.
    pub async fn check_integrity(&self) -> Result<()> {
        match &self.database {
            DatabaseLocation::Sqlite(path) => sqlite::check_integrity(&self.readers)
                .await
                .map_err(|error| error.with_context(path.display())),
            DatabaseLocation::Postgres(_) => Ok(()),
        }
    }

    /// Removes the traces of deleted rows from the store's files, and gives their space back.
    /// PostgreSQL does that by itself, in its next vacuum.
    pub async fn erase_deleted(&self, erasure: EraseMode) -> Result<()> {
        match &self.database {
            DatabaseLocation::Sqlite(path) => {
                let erased =
                    sqlite::erase_deleted(&mut *self.writers.acquire().await?, erasure).await;
                erased.map_err(|error| {
                    error.with_context(format!(
                        "it is deleted, but may still be readable in {}",
                        path.display()
                    ))
                })
            }
            DatabaseLocation::Postgres(_) => Ok(()),
        }
    }

    /// Looks for damage, and tries a write.
    pub async fn check_health(&self) -> Result<()> {
        self.check_integrity().await?;
        self.write().await?.execute("UPDATE migrations SET version = version").await?;
        Ok(())
    }

    pub async fn close(&self) {
        if matches!(&self.database, DatabaseLocation::Sqlite(path) if sqlite::has_empty_journal(path))
        {
            return;
        }
        self.readers.close().await;
        self.writers.close().await;
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(cause) = error.as_database_error() else {
            if let sqlx::Error::ColumnDecode { .. } | sqlx::Error::Decode(_) = error {
                return Self::new(
                    ErrorKind::Damaged,
                    format!("a row of the store is damaged: {error}"),
                )
                .hint("run `cyborgy doctor` to see which");
            }
            // A refused certificate comes as an I/O error, but waiting will not cure it.
            if error.to_string().contains("certificate") {
                return Self::failed(format!("the store failed: {error}"))
                    .hint(postgres::CERTIFICATE_HINT);
            }
            let is_away = matches!(
                error,
                sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed
            );
            let failure = Self::failed(format!("the store failed: {error}"));
            return if is_away {
                Self {
                    kind: ErrorKind::Unavailable,
                    ..failure.hint("check that the database is up, and try again")
                }
            } else {
                failure
            };
        };
        let (failure, code) = (
            Self::failed(format!("the store failed: {}", cause.message())),
            cause.code().unwrap_or_default(),
        );
        // An SQLSTATE has five characters, and none of SQLite's codes has as many.
        if code.len() == 5 {
            postgres::annotate_error(failure, &code)
        } else {
            sqlite::annotate_error(failure, &code)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub async fn scratch() -> (tempfile::TempDir, Store) {
        let folder = tempfile::tempdir().unwrap();
        let database = DatabaseLocation::Sqlite(folder.path().join("store.db"));
        (folder, Store::open(&database, SecretKey::default(), PoolProfile::Server).await.unwrap())
    }
}
