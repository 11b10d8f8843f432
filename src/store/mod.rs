//! The database: opening it, and its transactions. Only this module knows that it is SQLite.

mod migrate;
pub mod search;

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyConnection, AnyPool, Executor, Transaction};

use crate::error::{Error, IoContext, Result};
use crate::model::text;
use crate::sys::fs;

pub type Db = AnyConnection;

/// Other processes write only in short transactions, so a minute outlasts any honest queue.
/// Nothing here may read the file: the pool would retry a failure in silence.
const SETTINGS: &str = "PRAGMA busy_timeout = 60000";

#[derive(Debug)]
pub struct Store {
    pool: AnyPool,
    journal: PathBuf,
}

impl Store {
    /// Opens the store at `path`, creating or migrating it as needed.
    pub async fn open(path: &Path) -> Result<Self> {
        // Processes start together, and SQLite does not wait its turn to switch to WAL.
        let _lock = fs::lock_dir(path.parent().unwrap_or(path))?;

        // SQLite would let everyone read a new file, and gives its journal the same mode.
        match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => drop(created.cannot("create", path)?),
        }

        Self::connect(path).await.map_err(|error| error.within(path.display()))
    }

    async fn connect(path: &Path) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let url = format!("sqlite:{}", utf8_percent_encode(fs::utf8(path)?, NON_ALPHANUMERIC));
        // Each connection is a thread and a millisecond, and one process has little to overlap.
        let pool = AnyPoolOptions::new()
            .max_connections(1)
            .acquire_timeout(Duration::from_secs(90))
            .test_before_acquire(false)
            .after_connect(|db, _| Box::pin(async { db.execute(SETTINGS).await.map(drop) }))
            .connect_lazy(&url)?;

        let mut db = pool.acquire().await?;
        migrate::to_latest(&mut db).await?;
        Ok(Self { pool, journal: format!("{}-wal", path.display()).into() })
    }

    /// For a single query, which needs no transaction.
    pub fn pool(&self) -> &AnyPool {
        &self.pool
    }

    /// A consistent view for reading.
    pub async fn read(&self) -> Result<Transaction<'static, Any>> {
        Ok(self.pool.begin().await?)
    }

    /// A transaction that takes the write lock at once: SQLite cannot wait to upgrade a read.
    pub async fn write(&self) -> Result<Transaction<'static, Any>> {
        Ok(self.pool.begin_with("BEGIN IMMEDIATE").await?)
    }

    /// Reads every page, and tries a write.
    pub async fn check(&self) -> Result<()> {
        let verdict: String =
            sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(&self.pool).await?;
        if verdict != "ok" {
            return Err(Error::failed(format!(
                "the store is damaged: {}",
                text::one_line(&verdict)
            )));
        }
        self.write().await?.execute("UPDATE migrations SET version = version").await?;
        Ok(())
    }

    /// Folds the journal into the store, so that the next process need not replay it. An empty
    /// journal stays: removing and creating it again would cost each launch a millisecond.
    pub async fn close(&self) {
        if self.journal.metadata().is_ok_and(|journal| journal.len() > 0) {
            self.pool.close().await;
        }
    }
}

/// `$first, …` for `count` parameters.
pub fn placeholders(first: usize, count: usize) -> String {
    (first..first + count).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ")
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(cause) = error.as_database_error() else {
            return Self::failed(format!("the store failed: {error}"));
        };
        let failure = Self::failed(format!("the store failed: {}", cause.message()));
        // The low byte is SQLite's primary result code.
        match cause.code().and_then(|code| code.parse::<u32>().ok()).map(|code| code as u8) {
            Some(5) => {
                failure.hint("another process has held it for a minute; end it and try again")
            }
            Some(8 | 14) => failure.hint("check that you may write to store.db and its folder"),
            Some(11 | 26) => {
                failure.hint("restore store.db from a backup, or move it aside to start afresh")
            }
            Some(13) => failure.hint("free some disk space and try again"),
            _ => failure,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No kill can show this, only a power cut; and it is SQLite's default, which a build may change.
    #[tokio::test]
    async fn a_commit_waits_for_the_disk() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store.db")).await.unwrap();
        let settings = sqlx::query_as("SELECT * FROM pragma_journal_mode, pragma_synchronous");
        let settings: (String, i64) =
            settings.fetch_one(&mut *store.write().await.unwrap()).await.unwrap();
        assert_eq!(settings, ("wal".to_owned(), 2), "2 is FULL");
    }
}
