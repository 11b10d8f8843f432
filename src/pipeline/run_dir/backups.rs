//! Keeps what the last run left before a new run starts, and prunes what is old.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Duration;

use walkdir::WalkDir;

use super::{
    ARTIFACT_DIRS, ARTIFACTS, BACKUPS, CONTRACT_ARTIFACTS, FOLDER, RECORD, REJECTED, RunDir,
    STAGE_LOGS,
};
use crate::error::{IoContext, Result};
use crate::pipeline::record;
use crate::pipeline::run::StartMode;
use crate::sys::fs;

/// A run's logs and backups go once they are this old, and not among this many of the newest.
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const KEPT_RUNS: usize = 20;

impl RunDir {
    /// Puts the last run's record and artifacts into a backup named `run`, and leaves in place only
    /// what the new run starts from. Returns the backup's folder, if it holds any artifact.
    pub fn archive_last_run(&self, run: &str, start: StartMode) -> Result<Option<PathBuf>> {
        let reused: &[&str] = match start {
            StartMode::Resumed => return Ok(None),
            StartMode::Fresh => &[],
            StartMode::KeepFilesOnly => &[ARTIFACTS],
            StartMode::FromArtifacts => &[ARTIFACTS, CONTRACT_ARTIFACTS],
        };
        let backup = Path::new(BACKUPS).join(run);
        let mut has_artifacts = false;
        // The record goes last, so that after a kill the rest still goes to the same backup.
        for name in ARTIFACT_DIRS.into_iter().chain([RECORD]) {
            let path = Path::new(name);
            let source =
                self.symlink_free_path(&path.with_file_name("")).map(|_| self.root.join(path))?;
            let is_empty_folder =
                source.read_dir().is_ok_and(|mut entries| entries.next().is_none());
            if !source.is_symlink() && (is_empty_folder || !source.exists()) {
                continue;
            }
            has_artifacts |= name != RECORD;
            let target = backup.join(path.strip_prefix(FOLDER).unwrap_or(path));
            if reused.contains(&name) {
                self.copy_files(&source, &target)?;
            } else {
                // A start that was killed may have left a copy there.
                self.remove_if_exists(&target)?;
                std::fs::rename(&source, self.prepare_file_path(&target)?)
                    .io_context("move", path)?;
            }
        }
        Ok(has_artifacts.then_some(backup))
    }

    /// Removes the logs and backups of old runs, and returns how many folders those were.
    pub fn prune_old_runs(&self) -> Result<usize> {
        let mut count = 0;
        let is_of_run = |path: &PathBuf| {
            path.file_name().and_then(|name| name.to_str()).is_some_and(record::is_run_id)
        };
        for folder in [STAGE_LOGS, REJECTED, BACKUPS] {
            let entries = fs::list_dir(&self.symlink_free_path(folder.as_ref())?);
            count += remove_old(entries.into_iter().filter(is_of_run).collect())?;
        }
        // The other folders are the stages', with one copy of `backup_artifacts` for each success.
        let backups = fs::list_dir(&self.root.join(BACKUPS));
        for stage in backups.iter().filter(|path| !is_of_run(path) && !path.is_symlink()) {
            count += remove_old(fs::list_dir(stage))?;
        }
        Ok(count)
    }

    /// Copies the regular files under `source`, and follows no link.
    fn copy_files(&self, source: &Path, target: &Path) -> Result<()> {
        for entry in WalkDir::new(source).follow_root_links(false) {
            let entry = entry.io_context("read", source)?;
            if entry.file_type().is_file() {
                let copy = target.join(entry.path().strip_prefix(source).unwrap_or(entry.path()));
                std::fs::copy(entry.path(), self.prepare_file_path(copy)?)
                    .io_context("back up", entry.path())?;
            }
        }
        Ok(())
    }
}

fn remove_old(mut folders: Vec<PathBuf>) -> Result<usize> {
    folders.sort_by_cached_key(|folder| Reverse(fs::modified_at(folder)));
    let old: Vec<_> =
        folders.iter().skip(KEPT_RUNS).filter(|folder| fs::age(folder) > KEPT_FOR).collect();
    for folder in &old {
        fs::remove(folder)?;
    }
    Ok(old.len())
}
