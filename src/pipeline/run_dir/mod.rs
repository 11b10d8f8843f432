//! Manages the project's directory during a run, including the record, the logs and the artifacts
//! (the files that stages produce) in `.cybervisor/`.
//!
//! A repository or an agent can put a symlink anywhere, so nothing in this module writes or removes
//! files through a symlink.

mod artifacts;
mod backups;
pub mod checkpoints;
pub mod commits;
pub mod journal;
mod read_only;
pub mod read_only_guard;
pub mod record;
pub mod sealed_record;

use std::fs::{File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::backups::StartMode;
pub use self::read_only::ReadOnlyRules;
use self::record::RunRecord;

use super::paths::CONTRACT_ARTIFACTS_DIR;
use crate::client::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::{limits, text};
use crate::sys::fs;

/// The directory that holds cybervisor's files in a project.
const CYBERVISOR_DIR: &str = ".cybervisor";
/// The file that keeps a run's files out of Git.
const GITIGNORE_FILE: &str = ".cybervisor/.gitignore";
/// The record of the current or most recent run.
const RECORD_FILE: &str = ".cybervisor/run.json";
/// The report on the most recent run, in Markdown.
pub const REPORT_FILE: &str = ".cybervisor/report.md";
/// The directory for the tool hook's rules.
const HOOKS_DIR: &str = ".cybervisor/hooks";
/// The directory for all logs.
const LOGS_DIR: &str = ".cybervisor/logs";
/// The directory for the logs of attempts, with one subdirectory for each run.
const ATTEMPT_LOGS_DIR: &str = ".cybervisor/logs/stages";
/// The directory for the changes that attempts made to read-only paths and that were undone.
const REJECTED_CHANGES_DIR: &str = ".cybervisor/rejected";
/// The directory for archived runs and for copies of the stages' `backup_artifacts`.
const BACKUPS_DIR: &str = ".cybervisor/backups";
/// The directory for the free-form files that stages produce.
const FILE_ARTIFACTS_DIR: &str = ".cybervisor/artifacts";
/// The log of all runs in the project, with one JSON record per line.
pub const AUDIT_LOG: &str = ".cybervisor/logs/cybervisor.log.jsonl";
/// The file from which the tool hook reads its rules.
pub const HOOK_CONFIG: &str = ".cybervisor/hooks/hook_config.json";
/// An optional file whose content the mock agent uses as its artifact.
pub const MOCK_PAYLOAD: &str = ".cybervisor/mock_artifact_payload.yaml";

/// The paths that cybervisor itself writes during a run.
const INTERNAL_PATHS: [&str; 7] = [
    GITIGNORE_FILE,
    RECORD_FILE,
    REPORT_FILE,
    HOOKS_DIR,
    LOGS_DIR,
    REJECTED_CHANGES_DIR,
    BACKUPS_DIR,
];
/// The pattern of the files that a kill can leave behind while a record is being replaced.
const TEMPORARY_FILES: &str = ".cybervisor/.tmp*";
/// The directories in which agents write their artifacts.
const ARTIFACT_DIRS: [&str; 2] = [FILE_ARTIFACTS_DIR, CONTRACT_ARTIFACTS_DIR];

/// The pauses between the tries to lock a directory. [`RunDir::is_in_use`] holds its lock briefly.
const LOCK_RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(50)];
/// The mode of a new log. Logs are private, because they hold prompts and all that the agents read.
const LOG_FILE_MODE: u32 = 0o600;
/// The mode of any other new file, before the umask is applied.
const DEFAULT_FILE_MODE: u32 = 0o666;

/// Returns the path of an attempt's log. `attempt_number` counts the attempts of the whole run.
pub fn attempt_log_path(run_id: &str, attempt_number: u32, stage: &str) -> PathBuf {
    format!("{ATTEMPT_LOGS_DIR}/{run_id}/{attempt_number:03} {stage}.jsonl").into()
}

/// Returns the directory that keeps the forbidden changes of the attempt whose log is `log_path`.
pub fn rejected_changes_dir(log_path: &Path) -> PathBuf {
    let run_and_attempt =
        log_path.strip_prefix(ATTEMPT_LOGS_DIR).unwrap_or(log_path).with_extension("");
    Path::new(REJECTED_CHANGES_DIR).join(run_and_attempt)
}

/// Returns the directory that keeps what was in the way of one undo of the run `run_id`.
pub fn undo_leftovers_dir(run_id: &str, undo_id: &str) -> PathBuf {
    format!("{REJECTED_CHANGES_DIR}/{run_id}/undo {undo_id}").into()
}

/// Returns the path of the record that the run `run_id` has left among the backups of `project`.
pub fn archived_record_path(project: &Path, run_id: &str) -> PathBuf {
    project.join(BACKUPS_DIR).join(run_id).join("run.json")
}

/// Returns the path of the record of the most recent run in `project`.
pub fn record_path(project: &Path) -> PathBuf {
    project.join(RECORD_FILE)
}

/// Returns cybervisor's own directory for `project`. It is outside the project, where `git clean`
/// cannot remove it.
pub fn data_dir(app: &AppContext, project: &Path) -> PathBuf {
    let digest = text::short_digest([project.as_os_str().as_encoded_bytes()]);
    fs::canonicalize_lenient(&app.dirs.data).join("cybervisor").join(digest)
}

/// A project directory that is locked for one run. No other run can start in the directory until
/// this value is dropped.
///
/// The paths that its methods take are relative to `root`.
pub struct RunDir {
    /// The absolute path of the project.
    pub root: PathBuf,
    /// The project's [`data_dir`].
    data_dir: PathBuf,
    /// The open directories that hold the locks.
    _locks: Vec<File>,
}

impl RunDir {
    /// Locks the current directory for a run. Fails if another run is in progress there.
    pub fn lock(app: &AppContext) -> Result<Self> {
        let root = app.env.cwd()?.to_owned();
        let data_dir = data_dir(app, &root);
        let mut run_dir = Self { root, data_dir, _locks: Vec::new() };
        fs::create_private_dir(&run_dir.data_dir)?;

        // The lock inside the project also works across users and containers. The lock in the data
        // directory still holds if an agent removes `.cybervisor/`.
        let project_state_dir = run_dir.ensure_dir(CYBERVISOR_DIR)?;
        run_dir._locks.push(try_lock_dir(&project_state_dir)?);
        run_dir._locks.push(try_lock_dir(&run_dir.data_dir)?);
        Ok(run_dir)
    }

    /// Returns whether a run is under way in `project`.
    pub fn is_in_use(app: &AppContext, project: &Path) -> bool {
        [project.join(CYBERVISOR_DIR), data_dir(app, project)].iter().any(|dir| {
            let is_locked =
                |dir: File| matches!(dir.try_lock_shared(), Err(TryLockError::WouldBlock));
            dir.is_dir() && File::open(dir).is_ok_and(is_locked)
        })
    }

    /// Reads the record of the most recent run in `project`, whether or not that run finished.
    pub fn read_last_record(project: &Path) -> Result<Option<RunRecord>> {
        Self::read_record(&record_path(project))
    }

    /// Reads the record in the file at the absolute `path`, if there is one.
    pub fn read_record(path: &Path) -> Result<Option<RunRecord>> {
        let Some(json) = fs::read_if_exists(path, limits::RUN_RECORD_BYTES)? else {
            return Ok(None);
        };
        let record = RunRecord::parse(&json).map_err(|error| {
            let hint = "start a new run, with `--start-stage` to skip what is done";
            error.with_context(RECORD_FILE).hint(hint)
        })?;
        Ok(Some(record))
    }

    /// Writes `record` to a temporary file, with its secrets encrypted. That file replaces the
    /// stored record only when the caller commits it.
    pub fn write_pending_record(
        &self,
        record: &RunRecord,
        app: &AppContext,
    ) -> Result<fs::AtomicFile> {
        self.update_gitignore()?;
        let path = self.prepare_file_path(RECORD_FILE)?;
        let json = serde_json::to_vec(&sealed_record::seal(record, app)?)?;
        let mut pending = fs::AtomicFile::create_private(&path)?;
        pending.file.write_all(&json).io_context("write", &path)?;
        Ok(pending)
    }

    /// Makes Git ignore the files of a run. It only appends the missing lines, because the user may
    /// have added lines to the same file.
    fn update_gitignore(&self) -> Result<()> {
        let existing = self.read(GITIGNORE_FILE)?.unwrap_or_default();
        let mut addition = String::new();
        for path in INTERNAL_PATHS.iter().chain(&ARTIFACT_DIRS).chain([&TEMPORARY_FILES]) {
            let line = path.trim_start_matches(CYBERVISOR_DIR);
            if !existing.lines().any(|existing_line| existing_line == line) {
                addition += line;
                addition.push('\n');
            }
        }
        let lacks_final_newline = !existing.is_empty() && !existing.ends_with('\n');
        if lacks_final_newline && !addition.is_empty() {
            addition.insert(0, '\n');
        }
        let mut file = self.append_to(GITIGNORE_FILE)?;
        file.write_all(addition.as_bytes()).io_context("write", GITIGNORE_FILE.as_ref())
    }

    /// Reads the text file at `path`. Returns `None` if there is no regular file there, because
    /// reading something like a named pipe would block forever.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        let full_path = self.root.join(path);
        if !full_path.is_file() {
            return Ok(None);
        }
        let content = fs::read_text(&full_path, limits::CONFIG_FILE_BYTES)?;
        Ok(Some(content))
    }

    /// Creates or overwrites the file at `path`.
    pub fn write(&self, path: impl AsRef<Path>, content: &[u8]) -> Result<()> {
        let path = path.as_ref();
        let mut file =
            self.open_for_writing(path, OpenOptions::new().write(true).truncate(true))?;
        file.write_all(content).io_context("write", path)
    }

    /// Opens the file at `path` for appending, and creates it if it does not exist.
    pub fn append_to(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_for_writing(path.as_ref(), OpenOptions::new().append(true))
    }

    /// Moves whatever is at the absolute path `source` to `destination`, so that it is not lost.
    pub fn move_into(&self, source: &Path, destination: &Path) -> Result<()> {
        std::fs::rename(source, self.prepare_file_path(destination)?).io_context("move", source)
    }

    /// Opens or creates a file, without following a symlink or blocking on a named pipe.
    fn open_for_writing(&self, path: &Path, options: &mut OpenOptions) -> Result<File> {
        let mode = if path.starts_with(LOGS_DIR) { LOG_FILE_MODE } else { DEFAULT_FILE_MODE };
        let full_path = self.prepare_file_path(path)?;
        options.create(true).mode(mode);
        fs::open_no_follow(&full_path, options).io_context("write", path)
    }

    /// Creates the parent directories of a file, and returns the file's absolute path.
    fn prepare_file_path(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        self.ensure_dir(path.with_file_name(""))?;
        self.symlink_free_path(path)
    }

    /// Creates a directory and its parents if they do not exist, and returns its absolute path.
    fn ensure_dir(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let dir = self.symlink_free_path(path.as_ref())?;
        std::fs::create_dir_all(&dir).io_context("create", &dir)?;
        Ok(dir)
    }

    /// Returns the absolute form of `path`. Fails if `path` or any of its parents is a symlink.
    fn symlink_free_path(&self, path: &Path) -> Result<PathBuf> {
        for ancestor in path.ancestors() {
            // Going through the components removes a trailing slash, which would make `is_symlink`
            // look at the target of a symlink.
            if self.root.join(ancestor).components().as_path().is_symlink() {
                let message = format!(
                    "{} is a link, and cybervisor changes nothing through one",
                    ancestor.display()
                );
                return Err(Error::invalid(message).hint("put a real file or folder in its place"));
            }
        }
        Ok(self.root.join(path))
    }

    /// Returns the absolute form of `path`. Fails if any of its parents is a symlink, but `path`
    /// itself may be one.
    fn path_with_symlink_free_parent(&self, path: &Path) -> Result<PathBuf> {
        self.symlink_free_path(&path.with_file_name(""))?;
        Ok(self.root.join(path))
    }
}

/// Takes an exclusive lock on `dir` without waiting for a run. Closing the returned file releases it.
fn try_lock_dir(dir: &Path) -> Result<File> {
    let file = File::open(dir).io_context("open", dir)?;
    for delay in LOCK_RETRY_DELAYS {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        std::thread::sleep(delay);
    }
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(error).io_context("lock", dir),
        Err(TryLockError::WouldBlock) => {
            let error = Error::conflict("another run is under way in this folder");
            Err(error.hint("wait for it, or give this run a folder of its own with `--worktree`"))
        }
    }
}
