//! Keeps this machine's private index of the conversations that agents have saved.
//!
//! The index is a SQLite database of its own, and not part of the store, so that it never reaches a
//! server or a dump. Nothing runs in the background: each use first reads what is new (`sync`).

mod block;
mod conversations;
mod encoding;
mod forget;
mod job;
mod listing;
mod postings;
mod search;
mod segment;
mod session_log;
mod summary;
mod sync;
mod term_matches;
pub mod tool;
mod usage;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::Connection;
use rusqlite::config::DbConfig;

pub use self::conversations::{Conversation, Message};
pub use self::listing::count_transcripts;
pub use self::search::Hit;
pub use self::session_log::{link_to_session, remove_session};
pub use self::sync::SyncReport;
pub use self::usage::{Grouping, UsageRow};
use crate::client::AppContext;
use crate::error::{Error, ErrorKind, Result};
use crate::model::workspace::WorkspaceIdentity;
use crate::sys::config::{Config, HistorySection, ModelPrices};
use crate::sys::dirs::Dirs;
use crate::sys::env::{self, Env};
use crate::sys::git::Repository;
use crate::sys::{caller, fs};

const INDEX_FILE: &str = "index.db";
/// The format of the index, which `schema.sql` creates.
const FORMAT: i64 = 1;
/// How long to wait for another process that holds the database. Erasing rewrites all of it.
const BUSY_TIMEOUT: Duration = Duration::from_secs(120);

const REBUILD_HINT: &str = "if it is damaged, restore `history/index.db` in Cyborgy's data folder from \
                            a backup, or remove it. It is then built from the files that the agents \
                            still have, including those that you had it forget";

/// The open index.
pub struct History {
    db: Connection,
    env: Env,
    dirs: Dirs,
    settings: Settings,
}

/// The settings under `[history]` in `config.toml`.
struct Settings {
    is_enabled: bool,
    /// The absolute paths, with no links, of the folders whose conversations are not indexed.
    excluded_folders: Vec<PathBuf>,
    prices: BTreeMap<String, ModelPrices>,
}

/// A choice of conversations.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// The ids that one workspace has or has had, or `None` for all workspaces.
    pub workspace_ids: Option<Vec<String>>,
    pub agent: Option<&'static str>,
    /// The time since which a conversation must have been active.
    pub since: Option<Timestamp>,
}

impl Filter {
    /// Returns the filter for the conversations of `workspace`, in which `app` works.
    pub fn for_workspace(workspace: &WorkspaceIdentity, app: &AppContext) -> Result<Self> {
        let mut ids = [&workspace.previous_ids[..], &workspace.auto_merge_ids].concat();
        ids.push(workspace.id.clone());
        // A variable may name the workspace, but a transcript names only its folder.
        if app.env.var(env::WORKSPACE).is_some() {
            ids.push(caller::workspace_id_of(app.env.cwd()?, &app.dirs)?);
        }
        Ok(Self { workspace_ids: Some(ids), ..Self::default() })
    }

    /// Returns whether the filter selects a conversation with these details.
    fn selects(&self, agent: &str, workspace: Option<&str>, updated_at: Timestamp) -> bool {
        let has_workspace = |ids: &Vec<String>| ids.iter().any(|id| Some(id.as_str()) == workspace);
        self.workspace_ids.as_ref().is_none_or(has_workspace)
            && self.agent.is_none_or(|wanted| wanted == agent)
            && self.since.is_none_or(|since| updated_at >= since)
    }
}

impl History {
    /// Opens the index, brings it up to date, and runs `query` on it. That may run twice, and must
    /// change nothing. `on_progress` gets the number of bytes that have been read, and the number
    /// that there are to read.
    pub fn open_current<T>(
        app: &AppContext,
        on_progress: &dyn Fn(u64, u64),
        query: impl Fn(&Self) -> Result<T>,
    ) -> Result<(Self, T, SyncReport)> {
        let settings = Settings::read(app)?;
        if !settings.is_enabled {
            return Err(Error::failed("history is turned off on this machine")
                .hint("to turn it on, remove `enabled = false` under `[history]` in config.toml"));
        }
        // Listing the transcripts takes as long as opening the index and searching it.
        let env = app.env.clone();
        let lister = std::thread::spawn(move || listing::scan(&env, &mut |_| {}));
        let history = Self::open_with(app, settings)?;
        let (found, report) = history.sync_and_query(lister, on_progress, query)?;
        Ok((history, found, report))
    }

    /// Brings the index up to date and runs `work` on it, without blocking the async runtime.
    pub async fn run_blocking<T: Send + 'static>(
        app: &AppContext,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = app.clone();
        on_blocking_thread(move || {
            let (history, (), _report) = Self::open_current(&app, &|_, _| {}, |_| Ok(()))?;
            work(&history)
        })
        .await
    }

    /// Opens the index as it is, even if history is turned off.
    pub fn open(app: &AppContext) -> Result<Self> {
        Self::open_with(app, Settings::read(app)?)
    }

    fn open_with(app: &AppContext, settings: Settings) -> Result<Self> {
        if app.env.var(env::SANDBOX).is_some() {
            return Err(Error::failed("the sandbox hides the history")
                .hint("use the `search_history` tool, which has that of this workspace"));
        }
        let dir = history_dir(&app.dirs);
        fs::create_private_dir(&dir)?;
        let db = open_database(&dir)?;
        Ok(Self { db, env: app.env.clone(), dirs: app.dirs.clone(), settings })
    }

    /// Returns the excluded folders that do not exist, whose names may have been mistyped.
    pub fn missing_excluded_folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.settings.excluded_folders.iter().filter(|folder| !folder.exists())
    }

    /// Returns whether the settings allow an index. This opens none.
    pub fn is_turned_on(app: &AppContext) -> Result<bool> {
        Ok(Settings::read(app)?.is_enabled)
    }
}

impl Settings {
    fn read(app: &AppContext) -> Result<Self> {
        let config = Config::read(&app.dirs)?;
        let HistorySection { enabled, exclude, prices } = config.history()?;
        let mut excluded_folders = Vec::new();
        for folder in exclude {
            let path = app.env.expand_home(&folder)?;
            // Taken literally, such a path would leave the folders that the user means in the index.
            if !path.is_absolute() || folder.contains(['*', '$']) {
                let message = format!("`{folder}` under `exclude` is not the path of a folder");
                let error = Error::invalid(message).hint("write it as `/work/x` or `~/x`");
                return Err(error.with_context(config.path.display()));
            }
            excluded_folders.push(fs::canonicalize_lenient(&path));
        }
        Ok(Self { is_enabled: enabled.unwrap_or(true), excluded_folders, prices })
    }

    /// Returns whether `folder` is in an excluded folder, or in a Git worktree of a project there.
    fn excludes(&self, folder: &str) -> bool {
        if self.excluded_folders.is_empty() {
            return false;
        }
        let folder = fs::canonicalize_lenient(folder.as_ref());
        let repository = Repository::discover(&folder);
        let project = repository.as_ref().map_or(&*folder, Repository::main_worktree_dir);
        let contains_either =
            |excluded| folder.starts_with(excluded) || project.starts_with(excluded);
        self.excluded_folders.iter().any(contains_either)
    }
}

async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let result = tokio::task::spawn_blocking(work).await;
    result.map_err(|error| Error::failed("using the history was cut off").with_source(error))?
}

fn history_dir(dirs: &Dirs) -> PathBuf {
    dirs.data.join("history")
}

fn open_database(dir: &Path) -> Result<Connection> {
    let db = Connection::open(dir.join(INDEX_FILE))?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    // Without this, SQLite compiles some statements again whenever a parameter is bound.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    let read_format = || db.query_one("PRAGMA user_version", [], |row| row.get::<_, i64>(0));
    let mut format = read_format()?;
    if format == 0 {
        let _lock = fs::lock_dir(dir)?;
        // Another process may have created the tables meanwhile.
        format = read_format()?;
        if format == 0 {
            db.pragma_update(None, "journal_mode", "WAL")?;
            db.execute_batch(concat!("BEGIN;", include_str!("schema.sql"), "COMMIT;"))?;
        }
    }
    if format > FORMAT {
        return Err(Error::failed("the history's index is from a newer release of Cyborgy")
            .hint("upgrade with `cyborgy self update`"));
    }
    // A power cut can then lose the last sync, which the next one repeats.
    db.pragma_update(None, "synchronous", "NORMAL")?;
    // A user may have rewritten a transcript to remove a secret, which must not stay in a free page.
    db.pragma_update(None, "secure_delete", true)?;
    Ok(db)
}

fn damaged_error() -> Error {
    Error::new(ErrorKind::Damaged, "a part of the history's index cannot be decoded")
        .hint(REBUILD_HINT)
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::failed(format!("cannot use the history's index: {error}"))
            .hint("check the free space")
            .hint(REBUILD_HINT)
    }
}
