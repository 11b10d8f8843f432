//! The store in an SQLite file.

use std::fs::File;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::inotify;
use rustix::io::Errno;
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyPool, Executor};

use super::{Db, Dialect, EraseMode, PoolProfile, Waiters, migrate};
use crate::error::{Error, IoContext, Result};
use crate::model::text;
use crate::sys::fs;

pub const DIALECT: Dialect = Dialect {
    begin_read: "BEGIN",
    // SQLite cannot wait to upgrade a read.
    begin_write: "BEGIN IMMEDIATE",
    select_now: "SELECT CAST(unixepoch('subsec') * 1000000 AS BIGINT)",
    migration_replacements: &[("/* clustered */", "WITHOUT ROWID")],
};

/// Other processes write only in short transactions, so a minute outlasts any honest queue.
/// Nothing here may read the file: the pool would retry a failure in silence.
const SETTINGS: &str = "PRAGMA busy_timeout = 60000; PRAGMA secure_delete = ON";

/// A store that holds up to this much is rewritten in about a second.
const QUICK_REWRITE_BYTES: i64 = 128 << 20;

const RESTORE: &str = "restore store.db from a backup, or move it aside to start afresh";

/// A file's name has up to 255 bytes.
const TOPICS_IN_A_NAME: usize = 15;

/// The pools of readers and of writers.
pub async fn open(path: &Path, load: PoolProfile) -> Result<[AnyPool; 2]> {
    // Processes start together, and SQLite does not wait its turn to switch to WAL.
    let _lock = fs::lock_dir(path.parent().unwrap_or(path))?;

    match path.metadata().map(|file| file.len()) {
        Ok(0) => {
            return Err(Error::failed("the store is empty")
                .with_context(path.display())
                .hint(RESTORE));
        }
        Ok(_) => {}
        // SQLite would let everyone read a new file, and gives its journal the same mode. It takes
        // one of a single byte for empty, so ours is never like one that has lost all it had.
        Err(error) if error.kind() == ErrorKind::NotFound => fs::write_atomic(path, b"S")?,
        Err(error) => return Err(error).io_context("open", path),
    }
    connect(path, load).await.map_err(|error| error.with_context(path.display()))
}

async fn connect(path: &Path, load: PoolProfile) -> Result<[AnyPool; 2]> {
    let url = format!("sqlite:{}", utf8_percent_encode(fs::path_to_str(path)?, NON_ALPHANUMERIC));
    let pool = |connections| {
        AnyPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(Duration::from_secs(90))
            .test_before_acquire(false)
            .after_connect(|db, _| Box::pin(async { db.execute(SETTINGS).await.map(drop) }))
            .connect_lazy(&url)
    };
    let writers = pool(1)?;
    let mut db = writers.acquire().await?;
    let setup = format!("PRAGMA journal_mode = WAL; {}", migrate::CREATE_MIGRATIONS_TABLE);
    let applied = migrate::applied_version(&mut db, &setup).await?;
    let pending = migrate::pending(applied)?;
    let is_upgrade = applied > 0 && !pending.is_empty();
    for (version, migration) in pending {
        let mut transaction = sqlx::Connection::begin_with(&mut *db, DIALECT.begin_write).await?;
        migrate::apply(&mut transaction, version, migration, &DIALECT).await?;
        transaction.commit().await?;
    }
    // A migration that moves data leaves as much free space. The store is whole either way.
    if is_upgrade && let Err(error) = erase_deleted(&mut db, EraseMode::Quick).await {
        tracing::warn!("cannot shrink the store: {}", error.message);
    }
    // Each connection is a thread and a millisecond, and one command has little to overlap.
    Ok([if load == PoolProfile::Server { pool(4)? } else { writers.clone() }, writers])
}

/// SQLite tells no other process of a change, but inotify does: a file named after the topics comes and goes.
pub fn wake(store: &Path, topics: &[String]) {
    let folder = bells(store);
    // With no folder, nobody has ever listened.
    for topics in topics.chunks(TOPICS_IN_A_NAME).filter(|_| folder.exists()) {
        let bell = folder.join(topics.join(" "));
        if let Err(error) = File::create(&bell).and_then(|_| std::fs::remove_file(&bell)) {
            tracing::debug!(%error, "another writer may have rung for us");
        }
    }
}

pub fn listen(store: &Path, waiters: Arc<Waiters>) -> Result<()> {
    let folder = bells(store);
    fs::create_private_dir(&folder)?;
    let watch = inotify::init(inotify::CreateFlags::CLOEXEC)
        .and_then(|watch| {
            inotify::add_watch(&watch, &folder, inotify::WatchFlags::DELETE).map(|_| watch)
        })
        .io_context("watch", &folder)
        .map_err(|error| error.hint("raise the sysctl fs.inotify.max_user_instances"))?;
    std::thread::spawn(move || {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(watch, &mut buffer);
        loop {
            match reader.next().as_ref().map(|event| event.file_name()) {
                Ok(Some(topics)) => waiters.wake(&topics.to_string_lossy()),
                Ok(None) | Err(&Errno::INTR) => waiters.wake_all(),
                Err(error) => return tracing::error!(%error, "cannot watch the store any more"),
            }
        }
    });
    Ok(())
}

fn bells(store: &Path) -> PathBuf {
    format!("{}-wake", fs::canonicalize_lenient(store).display()).into()
}

/// SQLite zeroes a row that it deletes. Only a rewrite also removes the copies that it left when it
/// moved that row, and only a rewrite shrinks the file. Other writers wait meanwhile.
pub async fn erase_deleted(db: &mut Db, erasure: EraseMode) -> Result<()> {
    let sql = "SELECT page_count * page_size, freelist_count * page_size
               FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()";
    let (size, free): (i64, i64) = sqlx::query_as(sql).fetch_one(&mut *db).await?;
    if erasure == EraseMode::Thorough || size - free <= QUICK_REWRITE_BYTES || free >= size / 4 {
        db.execute("VACUUM").await?;
    }
    // The journal still has the old pages.
    let is_blocked: i64 =
        sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(db).await?;
    if is_blocked != 0 {
        return Err(Error::failed("another process keeps reading the store")
            .hint("end it; the next removal then erases this too"));
    }
    Ok(())
}

/// Reads every page.
pub async fn check_integrity(pool: &AnyPool) -> Result<()> {
    match &*sqlx::query_scalar::<_, String>("PRAGMA quick_check(1)").fetch_one(pool).await? {
        "ok" => Ok(()),
        verdict => Err(Error::failed(format!("the store is damaged: {}", text::one_line(verdict)))
            .hint(RESTORE)),
    }
}

/// Closing folds the journal into the store, so that the next process need not replay it. An empty
/// one is better left: removing and creating it again would cost each launch a millisecond.
pub fn has_empty_journal(path: &Path) -> bool {
    !Path::new(&format!("{}-wal", path.display())).metadata().is_ok_and(|journal| journal.len() > 0)
}

pub fn annotate_error(failure: Error, code: &str) -> Error {
    // The low byte is the primary result code.
    match code.parse::<u32>().map(|code| code as u8) {
        Ok(5) => failure.hint("another process has held it for a minute; end it and try again"),
        Ok(8 | 14) => failure.hint("check that you may write to store.db and its folder"),
        Ok(11 | 26) => failure.hint(RESTORE),
        // A full disk also shows as this, when the journal's index cannot grow.
        Ok(10) => failure.hint("free some disk space if it is short, or else check the disk"),
        Ok(13) => failure.hint("free some disk space and try again"),
        _ => failure,
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::scratch;

    /// No kill can show this, only a power cut; and it is SQLite's default, which a build may change.
    #[tokio::test]
    async fn a_commit_waits_for_the_disk() {
        let (_folder, store) = scratch().await;
        let settings = sqlx::query_as("SELECT * FROM pragma_journal_mode, pragma_synchronous");
        let settings: (String, i64) =
            settings.fetch_one(&mut *store.write().await.unwrap()).await.unwrap();
        assert_eq!(settings, ("wal".to_owned(), 2), "2 is FULL");
    }
}
