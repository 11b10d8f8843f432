//! Implements the store on an SQLite file. "The journal" here is SQLite's write-ahead log (WAL).

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyPool, Executor};

use super::{Db, Dialect, EraseMode, PoolProfile, Waiters, migrations};
use crate::error::{Error, IoContext, Result};
use crate::model::text;
use crate::sys::deletion_watcher::DeletionWatcher;
use crate::sys::fs;

/// The SQL that is specific to SQLite.
pub const DIALECT: Dialect = Dialect {
    begin_read: "BEGIN",
    // Take the write lock at once, because SQLite cannot wait for that lock in a transaction that
    // has already read data.
    begin_write: "BEGIN IMMEDIATE",
    select_now: "SELECT CAST(unixepoch('subsec') * 1000000 AS BIGINT)",
    migration_replacements: &[("/* clustered */", "WITHOUT ROWID")],
};

/// The settings of every connection.
///
/// Other processes write only in short transactions, so a busy timeout of a minute outlasts any
/// normal queue of writers. No statement here may read the file, because the pool would silently
/// retry the connection if the read failed. One commit of a busy server or of an import may fill a
/// journal of the default size, after which each page would be written twice.
const CONNECTION_SETTINGS: &str = "PRAGMA busy_timeout = 60000; PRAGMA secure_delete = ON; \
                                   PRAGMA wal_autocheckpoint = 8000";

/// The longest time to wait for a free connection in a pool.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_SERVER_READ_CONNECTIONS: u32 = 4;
/// SQLite allows only one writer at a time.
const MAX_WRITE_CONNECTIONS: u32 = 1;

/// The largest amount of data that SQLite rewrites in about a second.
const MAX_QUICK_VACUUM_BYTES: i64 = 128 << 20;

const RESTORE_HINT: &str = "restore store.db from a backup, or move it aside to start afresh";

/// The most words in one file name. A word takes up to 17 bytes with its separator, and a file
/// name is limited to 255 bytes.
pub const MAX_NOTIFICATION_WORDS: usize = 15;

// These are SQLite's primary result codes, under the names that its documentation uses.
const SQLITE_BUSY: u8 = 5;
const SQLITE_READONLY: u8 = 8;
const SQLITE_IOERR: u8 = 10;
const SQLITE_CORRUPT: u8 = 11;
const SQLITE_FULL: u8 = 13;
const SQLITE_CANTOPEN: u8 = 14;
const SQLITE_NOTADB: u8 = 26;

/// Creates or migrates the store at `path`, and returns the pool for reads and the pool for writes.
pub async fn open(path: &Path, pool_profile: PoolProfile) -> Result<[AnyPool; 2]> {
    // Several processes may start together, and SQLite does not wait for the others when it
    // switches the file to WAL mode.
    let _lock = fs::lock_dir(path.parent().unwrap_or(path))?;

    match path.metadata().map(|metadata| metadata.len()) {
        Ok(0) => {
            let error = Error::failed("the store is empty").with_context(path.display());
            return Err(error.hint(RESTORE_HINT));
        }
        Ok(_) => {}
        // Create the file here, because SQLite would make it readable by everyone and gives the
        // journal the same mode. SQLite treats a file of one byte as an empty database. Writing one
        // byte therefore keeps a new store distinct from one that was truncated to nothing.
        Err(error) if error.kind() == ErrorKind::NotFound => fs::write_atomic(path, b"S")?,
        Err(error) => return Err(error).io_context("open", path),
    }
    connect(path, pool_profile).await.map_err(|error| error.with_context(path.display()))
}

/// Migrates an existing file, and returns the pool for reads and the pool for writes.
async fn connect(path: &Path, pool_profile: PoolProfile) -> Result<[AnyPool; 2]> {
    let url = format!("sqlite:{}", utf8_percent_encode(fs::path_to_str(path)?, NON_ALPHANUMERIC));
    let writers = create_pool(&url, MAX_WRITE_CONNECTIONS)?;
    let mut db = writers.acquire().await?;
    run_migrations(&mut db).await?;
    let readers = match pool_profile {
        PoolProfile::Server => create_pool(&url, MAX_SERVER_READ_CONNECTIONS)?,
        // Each connection costs a thread and a millisecond, and a single command has little to run
        // in parallel.
        PoolProfile::SingleCommand => writers.clone(),
    };
    Ok([readers, writers])
}

/// Creates a pool that connects on first use.
fn create_pool(url: &str, max_connections: u32) -> sqlx::Result<AnyPool> {
    AnyPoolOptions::new()
        .max_connections(max_connections)
        .acquire_timeout(ACQUIRE_TIMEOUT)
        .test_before_acquire(false)
        .after_connect(|db, _| {
            Box::pin(async {
                db.execute(CONNECTION_SETTINGS).await?;
                Ok(())
            })
        })
        .connect_lazy(url)
}

/// Switches the file to WAL mode, and applies all pending migrations in one transaction.
async fn run_migrations(db: &mut Db) -> Result<()> {
    let setup_sql = format!("PRAGMA journal_mode = WAL; {}", migrations::CREATE_MIGRATIONS_TABLE);
    let applied = migrations::applied_version(db, &setup_sql).await?;
    if migrations::is_current(applied) {
        return Ok(());
    }
    let mut txn = sqlx::Connection::begin_with(&mut *db, DIALECT.begin_write).await?;
    migrations::apply_pending(&mut txn, applied, &DIALECT).await?;
    txn.commit().await?;

    let is_upgrade = applied > 0;
    // A migration that moves data leaves the old copy's space unused. The store is intact even if
    // that space cannot be freed.
    if is_upgrade && let Err(error) = erase_deleted(db, EraseMode::Quick).await {
        tracing::warn!("cannot shrink the store: {}", error.message);
    }
    Ok(())
}

/// Sends `notifications` to every process that listens.
///
/// SQLite cannot tell another process about a change. This function therefore creates and deletes a
/// file that is named after each, and listeners see the deletion through inotify.
pub fn notify(store_path: &Path, notifications: &[String]) {
    if notifications.is_empty() {
        return;
    }
    // The first listener creates the folder. If it is missing, nobody has ever listened.
    let notify_dir = notify_dir(store_path);
    if !notify_dir.exists() {
        return;
    }
    for notification in notifications {
        let path = notify_dir.join(notification);
        if let Err(error) = create_and_delete(&path) {
            // Another thread may have deleted the same file first, which wakes the same listeners.
            tracing::debug!(%error, "another thread may have sent the same notification");
        }
    }
}

fn create_and_delete(path: &Path) -> std::io::Result<()> {
    let _file = File::create(path)?;
    std::fs::remove_file(path)
}

/// Spawns a thread that forwards the notifications from [`notify`] to `waiters`.
pub fn listen(store_path: &Path, waiters: Arc<Waiters>) -> Result<()> {
    let notify_dir = notify_dir(store_path);
    fs::create_private_dir(&notify_dir)?;
    let watcher = DeletionWatcher::new(&notify_dir)
        .io_context("watch", &notify_dir)
        .map_err(|error| error.replace_hint("raise the sysctl fs.inotify.max_user_instances"))?;
    std::thread::spawn(move || forward_notifications(watcher, &waiters));
    Ok(())
}

/// Wakes the listeners for the topics in each deleted file's name, until reading an event fails.
fn forward_notifications(watcher: DeletionWatcher, waiters: &Waiters) {
    let error = watcher.run(|file_name| match file_name {
        Some(notification) => waiters.receive(notification),
        // A deletion that was missed may stand for any topic.
        None => waiters.wake_all(),
    });
    tracing::error!(%error, "cannot watch the store any more");
}

/// Returns the folder beside the store in which [`notify`] creates its files.
fn notify_dir(store_path: &Path) -> PathBuf {
    format!("{}-wake", fs::canonicalize_lenient(store_path).display()).into()
}

/// Removes the remains of deleted rows from the database file and its journal.
///
/// SQLite overwrites a deleted row with zeros, but not the stale copies that were left when the row
/// was moved earlier. Only `VACUUM`, which rewrites the file, removes those copies and shrinks the
/// file. Other writers have to wait while `VACUUM` runs.
pub async fn erase_deleted(db: &mut Db, mode: EraseMode) -> Result<()> {
    let sql = "SELECT page_count * page_size, freelist_count * page_size
               FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()";
    let (total_bytes, free_bytes): (i64, i64) = sqlx::query_as(sql).fetch_one(&mut *db).await?;
    let is_quick = total_bytes - free_bytes <= MAX_QUICK_VACUUM_BYTES;
    let frees_a_quarter = free_bytes >= total_bytes / 4;
    if mode == EraseMode::Thorough || is_quick || frees_a_quarter {
        db.execute("VACUUM").await?;
    }
    // The journal still holds the old pages, so it has to be truncated too.
    let is_blocked: i64 =
        sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(db).await?;
    if is_blocked != 0 {
        return Err(Error::failed("another process keeps reading the store")
            .hint("end that process; the next removal then erases this data too"));
    }
    Ok(())
}

/// Reads every page of the database, and fails if one is damaged.
pub async fn check_integrity(pool: &AnyPool) -> Result<()> {
    let report: String = sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(pool).await?;
    if report == "ok" {
        return Ok(());
    }
    let message = format!("the store is damaged: {}", text::one_line(&report));
    Err(Error::failed(message).hint(RESTORE_HINT))
}

/// Returns whether the journal of the store at `path` is empty or missing.
///
/// Closing the store merges the journal into the database and deletes it, so that the next process
/// need not replay it. An empty journal is better left in place, because deleting and recreating
/// it would cost each launch a millisecond.
pub fn has_empty_journal(path: &Path) -> bool {
    let journal_path = PathBuf::from(format!("{}-wal", path.display()));
    match journal_path.metadata() {
        Ok(metadata) => metadata.len() == 0,
        Err(_) => true,
    }
}

/// Adds the hint for SQLite's result `code` to `error`.
pub fn annotate_error(error: Error, code: &str) -> Error {
    let Ok(extended_code) = code.parse::<u32>() else { return error };
    // The low byte of an extended result code is the primary result code.
    match extended_code as u8 {
        SQLITE_BUSY => error.hint(
            "another process has locked the store for a minute; end that process and try again",
        ),
        SQLITE_READONLY | SQLITE_CANTOPEN => error.hint(
            "check that you may write to store.db and its folder; an agent in a sandbox has to \
                 use its Cyborgy tools instead",
        ),
        SQLITE_CORRUPT | SQLITE_NOTADB => error.hint(RESTORE_HINT),
        // A full disk is also reported as an I/O error, when the journal's index cannot grow.
        SQLITE_IOERR => error.hint("free some disk space if it is short, or else check the disk"),
        SQLITE_FULL => error.hint("free some disk space and try again"),
        _ => error,
    }
}

/// Returns whether another connection has the write lock, and still has it a moment later.
pub(super) async fn stays_locked(db: &mut Db) -> Result<bool> {
    let attempt = db.execute("PRAGMA busy_timeout = 100; BEGIN IMMEDIATE; ROLLBACK").await;
    db.execute(CONNECTION_SETTINGS).await?;
    Ok(attempt.is_err())
}

#[cfg(test)]
mod tests {
    use super::super::tests::temp_store;

    /// Checks the settings themselves, because only a power cut, and no killed process, would
    /// reveal a missing sync. We rely on SQLite's default for `synchronous`, which a build of
    /// SQLite may change.
    #[tokio::test]
    async fn a_commit_is_synced_to_disk() {
        let (_temp_dir, store) = temp_store().await;
        let mut db = store.write().await.unwrap();
        let sql = "SELECT * FROM pragma_journal_mode, pragma_synchronous";
        let settings: (String, i64) = sqlx::query_as(sql).fetch_one(&mut *db).await.unwrap();
        assert_eq!(settings, ("wal".to_owned(), 2), "2 is FULL");
    }
}
