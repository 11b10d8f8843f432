//! The database: opening it, and its transactions. Only this module knows that it is SQLite.

mod migrate;
pub mod search;

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyConnection, AnyPool, Executor, Transaction};
use tokio::sync::{Mutex, MutexGuard};

use crate::error::{Error, IoContext, Result};
use crate::sys::fs;

pub type Db = AnyConnection;

/// Other processes write only in short transactions, so a minute outlasts any honest queue.
/// Nothing here may read the file: the pool would retry a failure in silence.
const SETTINGS: &str = "PRAGMA busy_timeout = 60000";

#[derive(Debug)]
pub struct Store {
    pool: AnyPool,
    /// Our own writers queue here, in order, and leave the other connections to readers.
    writer: Mutex<()>,
}

impl Store {
    /// Opens the store at `path`, creating or migrating it as needed.
    pub async fn open(path: &Path) -> Result<Self> {
        // Processes start together, and SQLite does not wait its turn to switch to WAL.
        let folder = path.parent().unwrap_or(path).to_owned();
        let locking = tokio::task::spawn_blocking(move || fs::lock_dir(&folder));
        let _lock = locking.await.map_err(|error| Error::failed(error.to_string()))??;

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
        let pool = AnyPoolOptions::new()
            .max_connections(4)
            .acquire_timeout(Duration::from_secs(90))
            .test_before_acquire(false)
            .after_connect(|db, _| Box::pin(async { db.execute(SETTINGS).await.map(drop) }))
            .connect_lazy(&url)?;

        let mut db = pool.acquire().await?;
        db.execute("PRAGMA journal_mode = WAL").await?;
        migrate::to_latest(&mut db).await?;
        db.return_to_pool().await;
        Ok(Self { pool, writer: Mutex::new(()) })
    }

    /// A consistent view for reading.
    pub async fn read(&self) -> Result<Transaction<'static, Any>> {
        Ok(self.pool.begin().await?)
    }

    /// A transaction that takes the write lock at once: SQLite cannot wait to upgrade a read.
    pub async fn write(&self) -> Result<Write<'_>> {
        let turn = self.writer.lock().await;
        Ok(Write { transaction: self.pool.begin_with("BEGIN IMMEDIATE").await?, _turn: turn })
    }

    /// Closes the connections, so that the next process finds no journal to replay.
    pub async fn close(&self) {
        self.pool.close().await;
    }
}

/// Rolls back unless committed.
pub struct Write<'a> {
    transaction: Transaction<'static, Any>,
    _turn: MutexGuard<'a, ()>,
}

impl Write<'_> {
    pub async fn commit(self) -> Result<()> {
        Ok(self.transaction.commit().await?)
    }
}

impl Deref for Write<'_> {
    type Target = Db;

    fn deref(&self) -> &Db {
        &self.transaction
    }
}

impl DerefMut for Write<'_> {
    fn deref_mut(&mut self) -> &mut Db {
        &mut self.transaction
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
