//! The project's folder during a run, and our files in `.cybervisor/`.
//!
//! A repository, or an agent, can put a link anywhere. Nothing here writes or removes through one.

mod agent_settings;
mod artifacts;
mod backups;
pub mod commits;
mod ignore_rules;
mod read_only;
mod snapshot;

use std::fs::{File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

pub use self::agent_settings::AgentSettingsSnapshot;
pub use self::read_only::ReadOnlyRules;
pub use self::snapshot::ReadOnlySnapshot;
use super::record::RunRecord;
use crate::backend::AppContext;
use crate::error::{Error, IoContext, Result};
use crate::model::{limits, text};
use crate::sys::fs;

const FOLDER: &str = ".cybervisor";
const GITIGNORE: &str = ".cybervisor/.gitignore";
const RECORD: &str = ".cybervisor/run.json";
const HOOKS: &str = ".cybervisor/hooks";
const LOGS: &str = ".cybervisor/logs";
const STAGE_LOGS: &str = ".cybervisor/logs/stages";
const REJECTED: &str = ".cybervisor/rejected";
const BACKUPS: &str = ".cybervisor/backups";
const ARTIFACTS: &str = ".cybervisor/artifacts";
const CONTRACT_ARTIFACTS: &str = ".cybervisor/contracts/artifacts";
pub const AUDIT_LOG: &str = ".cybervisor/logs/cybervisor.log.jsonl";
pub const HOOK_CONFIG: &str = ".cybervisor/hooks/hook_config.json";
pub const MOCK_PAYLOAD: &str = ".cybervisor/mock_artifact_payload.yaml";

/// What we write during a run, and what agents do.
const INTERNAL_PATHS: [&str; 6] = [GITIGNORE, RECORD, HOOKS, LOGS, REJECTED, BACKUPS];
const ARTIFACT_DIRS: [&str; 2] = [ARTIFACTS, CONTRACT_ARTIFACTS];

pub fn artifact_path(stage: &str) -> String {
    format!("{CONTRACT_ARTIFACTS}/{stage}.yaml")
}

/// The log of a run's `number`th attempt.
pub fn attempt_log_path(run: &str, number: u32, stage: &str) -> PathBuf {
    format!("{STAGE_LOGS}/{run}/{number:03} {stage}.jsonl").into()
}

/// Where the changes are kept that the attempt with this log was not allowed to make.
pub fn rejected_changes_dir(transcript: &Path) -> PathBuf {
    Path::new(REJECTED)
        .join(transcript.strip_prefix(STAGE_LOGS).unwrap_or(transcript).with_extension(""))
}

/// The first few of `paths`, for a message.
pub fn format_paths(paths: &[PathBuf]) -> String {
    let named: Vec<_> = paths.iter().take(10).map(|path| path.to_string_lossy()).collect();
    let more = Some(paths.len() - named.len())
        .filter(|more| *more > 0)
        .map(|more| format!(" and {more} more"));
    named.join(", ") + &more.unwrap_or_default()
}

/// While it exists, no other run can start in this folder.
pub struct RunDir {
    pub root: PathBuf,
    /// Our folder for this project, outside it, where `git clean` does not reach.
    data_dir: PathBuf,
    _locks: Vec<File>,
}

impl RunDir {
    pub fn lock(site: &AppContext) -> Result<Self> {
        let root = site.env.cwd()?.to_owned();
        let outside = site
            .dirs
            .data
            .join("cybervisor")
            .join(text::short_digest([root.as_os_str().as_encoded_bytes()]));
        let mut bench = Self { root, data_dir: outside, _locks: Vec::new() };
        fs::create_private_dir(&bench.data_dir)?;
        // One lock holds among users and containers, and the other even if an agent removes the first.
        for folder in [bench.ensure_dir(FOLDER)?, bench.data_dir.clone()] {
            let lock = File::open(&folder).io_context("open", &folder)?;
            match lock.try_lock() {
                Ok(()) => bench._locks.push(lock),
                Err(TryLockError::Error(error)) => return Err(error).io_context("lock", &folder),
                Err(TryLockError::WouldBlock) => {
                    return Err(Error::conflict("another run is under way in this folder")
                        .hint("wait for it, or use another Git worktree"));
                }
            }
        }
        Ok(bench)
    }

    /// The last run's record, whether or not that run came to its end.
    pub fn read_last_record(project: &Path) -> Result<Option<RunRecord>> {
        let record = fs::read_if_exists(&project.join(RECORD), limits::RUN_RECORD_BYTES)?
            .map(|json| RunRecord::parse(&json));
        record.transpose().map_err(|error| {
            error
                .with_context(RECORD)
                .hint("start a new run, with `--start-stage` to skip what is done")
        })
    }

    /// The record, written but not yet in the place of the last.
    pub fn write_pending_record(
        &self,
        record: &RunRecord,
        site: &AppContext,
    ) -> Result<fs::AtomicFile> {
        self.hide_from_git()?;
        let path = self.prepare_file_path(RECORD)?;
        let json = serde_json::to_vec(&super::sealed_record::seal(record, site)?)?;
        let mut draft = fs::AtomicFile::create_private(&path)?;
        draft.file.write_all(&json).io_context("write", &path).map(|()| draft)
    }

    /// Adds what is missing to a file that the user may have written to as well.
    fn hide_from_git(&self) -> Result<()> {
        let present = self.read(GITIGNORE)?.unwrap_or_default();
        let lines =
            INTERNAL_PATHS.iter().chain(&ARTIFACT_DIRS).map(|path| path.trim_start_matches(FOLDER));
        let missing: String = lines
            .filter(|line| !present.lines().any(|known| known == *line))
            .map(|line| format!("{line}\n"))
            .collect();
        let start = if present.is_empty() || present.ends_with('\n') || missing.is_empty() {
            ""
        } else {
            "\n"
        };
        self.append_to(GITIGNORE)?
            .write_all(format!("{start}{missing}").as_bytes())
            .io_context("write", GITIGNORE.as_ref())
    }

    /// Reads a regular file, if there is one: a named pipe in its place would hang us.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        let path = self.root.join(path);
        path.is_file().then(|| fs::read_text(&path, limits::CONFIG_FILE_BYTES)).transpose()
    }

    pub fn write(&self, path: impl AsRef<Path>, content: &[u8]) -> Result<()> {
        let file = self.open(path.as_ref(), OpenOptions::new().write(true).truncate(true));
        file?.write_all(content).io_context("write", path.as_ref())
    }

    pub fn append_to(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open(path.as_ref(), OpenOptions::new().append(true))
    }

    fn open(&self, path: &Path, options: &mut OpenOptions) -> Result<File> {
        // The logs hold prompts and all that the agents have read.
        let mode = if path.starts_with(LOGS) { 0o600 } else { 0o666 };
        options
            .create(true)
            .mode(mode)
            .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32)
            .open(self.prepare_file_path(path)?)
            .io_context("write", path)
    }

    /// Makes the folder for a file, and answers the file's full path.
    fn prepare_file_path(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.ensure_dir(path.as_ref().with_file_name(""))?;
        self.symlink_free_path(path.as_ref())
    }

    fn ensure_dir(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.symlink_free_path(path.as_ref())?;
        std::fs::create_dir_all(&folder).io_context("create", &folder).map(|()| folder)
    }

    /// The full path, if neither it nor a folder on the way to it is a link.
    fn symlink_free_path(&self, path: &Path) -> Result<PathBuf> {
        match path.ancestors().find(|part| self.root.join(part).components().as_path().is_symlink())
        {
            Some(link) => Err(Error::invalid(format!(
                "{} is a link, and cybervisor changes nothing through one",
                link.display()
            ))
            .hint("put a real file or folder in its place")),
            None => Ok(self.root.join(path)),
        }
    }
}
