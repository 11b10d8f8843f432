//! Archives the previous run's files before a new run starts, and prunes old logs and backups.
//!
//! Artifacts are the files that stages produce. A contract artifact is a stage's YAML result file.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Duration;

use walkdir::WalkDir;

use super::{
    ARTIFACT_DIRS, ATTEMPT_LOGS_DIR, BACKUPS_DIR, CYBERVISOR_DIR, FILE_ARTIFACTS_DIR, RECORD_FILE,
    REJECTED_CHANGES_DIR, RunDir, record,
};
use crate::error::{IoContext, Result};
use crate::pipeline::paths::CONTRACT_ARTIFACTS_DIR;
use crate::sys::fs;

/// The age after which a run's logs and backups may be pruned.
const RETENTION_PERIOD: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// The number of newest runs whose logs and backups are kept, however old they are.
const MIN_KEPT_RUNS: usize = 20;

impl RunDir {
    /// Moves the previous run's record and artifacts into a backup directory named `last_run_id`.
    /// Artifacts that the new run reuses are copied instead, so that they stay in place.
    ///
    /// Returns the backup directory if there were any artifacts to archive.
    pub fn archive_last_run(
        &self,
        last_run_id: &str,
        start_mode: StartMode,
    ) -> Result<Option<PathBuf>> {
        let reused_dirs: &[&str] = match start_mode {
            StartMode::Resumed => return Ok(None),
            StartMode::Fresh => &[],
            StartMode::KeepFilesOnly => &[FILE_ARTIFACTS_DIR],
            StartMode::FromArtifacts => &[FILE_ARTIFACTS_DIR, CONTRACT_ARTIFACTS_DIR],
        };
        let backup_dir = Path::new(BACKUPS_DIR).join(last_run_id);
        let mut has_artifacts = false;
        // The record holds the run's id, so it is moved last. If this process is killed partway,
        // the next start then moves the remaining artifacts to the same backup directory.
        for name in ARTIFACT_DIRS.into_iter().chain([RECORD_FILE]) {
            let path = Path::new(name);
            let source = self.path_with_symlink_free_parent(path)?;
            if is_missing_or_empty_dir(&source) {
                continue;
            }
            if name != RECORD_FILE {
                has_artifacts = true;
            }
            let target = backup_dir.join(path.strip_prefix(CYBERVISOR_DIR).unwrap_or(path));
            if reused_dirs.contains(&name) {
                self.copy_files(&source, &target)?;
            } else {
                // An earlier start that was killed may have left a copy at the target.
                self.remove_if_exists(&target)?;
                let full_target = self.prepare_file_path(&target)?;
                std::fs::rename(&source, full_target).io_context("move", path)?;
            }
        }
        Ok(has_artifacts.then_some(backup_dir))
    }

    /// Removes the logs, rejected changes and backups of old runs. Returns the number of
    /// directories that it removed.
    pub fn prune_old_runs(&self) -> Result<usize> {
        let mut removed_count = 0;
        for parent in [ATTEMPT_LOGS_DIR, REJECTED_CHANGES_DIR, BACKUPS_DIR] {
            let mut dirs = fs::list_dir(&self.symlink_free_path(parent.as_ref())?);
            dirs.retain(|dir| is_named_after_run(dir));
            removed_count += remove_expired(dirs)?;
        }
        // Every other directory among the backups belongs to a stage. It holds one copy of the
        // stage's `backup_artifacts` for each time that the stage passed.
        for dir in fs::list_dir(&self.root.join(BACKUPS_DIR)) {
            if !is_named_after_run(&dir) && !dir.is_symlink() {
                removed_count += remove_expired(fs::list_dir(&dir))?;
            }
        }
        Ok(removed_count)
    }

    /// Copies the regular files under `source` to `target`, without following symlinks.
    fn copy_files(&self, source: &Path, target: &Path) -> Result<()> {
        for entry in WalkDir::new(source).follow_root_links(false) {
            let entry = entry.io_context("read", source)?;
            if entry.file_type().is_file() {
                let file = entry.path();
                let relative_path = file.strip_prefix(source).unwrap_or(file);
                let destination = self.prepare_file_path(target.join(relative_path))?;
                std::fs::copy(file, destination).io_context("back up", file)?;
            }
        }
        Ok(())
    }
}

/// Returns whether `path` does not exist or is an empty directory. A symlink is neither.
fn is_missing_or_empty_dir(path: &Path) -> bool {
    let is_empty_dir = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    !path.is_symlink() && (is_empty_dir || !path.exists())
}

fn is_named_after_run(path: &Path) -> bool {
    path.file_name().and_then(|name| name.to_str()).is_some_and(record::is_run_id)
}

/// Removes those of `dirs` that are older than [`RETENTION_PERIOD`] and not among the newest
/// [`MIN_KEPT_RUNS`]. Returns the number that it removed.
fn remove_expired(mut dirs: Vec<PathBuf>) -> Result<usize> {
    dirs.sort_by_cached_key(|dir| Reverse(fs::modified_at(dir)));
    let expired: Vec<_> =
        dirs.iter().skip(MIN_KEPT_RUNS).filter(|dir| fs::age(dir) > RETENTION_PERIOD).collect();
    for dir in &expired {
        fs::remove(dir)?;
    }
    Ok(expired.len())
}

/// The choice of what a run reuses from the previous run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartMode {
    /// The run reuses nothing.
    Fresh,
    /// The run reuses only the files in `.cybervisor/artifacts/`. It does not reuse the stages'
    /// contract artifacts, because they belong to a different task.
    KeepFilesOnly,
    /// The run reuses all artifacts, and rebuilds its context from the contract artifacts.
    FromArtifacts,
    /// The run is the previous run, continued from its saved record.
    Resumed,
}
