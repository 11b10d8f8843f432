//! Keeps what the last run left before a new run starts, and prunes what is old.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Duration;

use walkdir::WalkDir;

use super::{
    AGENT_FOLDERS, ARTIFACTS, BACKUPS, CONTRACT_ARTIFACTS, FOLDER, RECORD, REJECTED, STAGE_LOGS,
    Workbench,
};
use crate::error::{IoContext, Result};
use crate::pipeline::record;
use crate::pipeline::run::Start;
use crate::sys::fs;

/// A run's logs and backups go once they are this old, and not among this many of the newest.
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const KEPT_RUNS: usize = 20;

impl Workbench {
    /// Puts the last run's record and artifacts into a backup named `run`, and leaves in place only
    /// what the new run starts from. Returns the backup's folder, if it holds any artifact.
    pub fn set_aside(&self, run: &str, start: Start) -> Result<Option<PathBuf>> {
        let reused: &[&str] = match start {
            Start::Resumed => return Ok(None),
            Start::Afresh => &[],
            Start::Midway => &[ARTIFACTS],
            Start::FromArtifacts => &[ARTIFACTS, CONTRACT_ARTIFACTS],
        };
        let backup = Path::new(BACKUPS).join(run);
        let mut has_artifacts = false;
        // The record goes last, so that after a kill the rest still goes to the same backup.
        for name in AGENT_FOLDERS.into_iter().chain([RECORD]) {
            let path = Path::new(name);
            let source = self.linkless(&path.with_file_name("")).map(|_| self.root.join(path))?;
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
                self.discard(&target)?;
                std::fs::rename(&source, self.place(&target)?).cannot("move", path)?;
            }
        }
        Ok(has_artifacts.then_some(backup))
    }

    /// Removes the logs and backups of old runs, and returns how many folders those were.
    pub fn prune(&self) -> Result<usize> {
        let mut count = 0;
        let is_of_run = |path: &PathBuf| {
            path.file_name().and_then(|name| name.to_str()).is_some_and(record::is_id)
        };
        for folder in [STAGE_LOGS, REJECTED, BACKUPS] {
            let entries = fs::entries(&self.linkless(folder.as_ref())?);
            count += remove_old(entries.into_iter().filter(is_of_run).collect())?;
        }
        // The other folders are the stages', with one copy of `backup_artifacts` for each success.
        let backups = fs::entries(&self.root.join(BACKUPS));
        for stage in backups.iter().filter(|path| !is_of_run(path) && !path.is_symlink()) {
            count += remove_old(fs::entries(stage))?;
        }
        Ok(count)
    }

    /// Copies the regular files under `source`, and follows no link.
    fn copy_files(&self, source: &Path, target: &Path) -> Result<()> {
        for entry in WalkDir::new(source).follow_root_links(false) {
            let entry = entry.cannot("read", source)?;
            if entry.file_type().is_file() {
                let copy = target.join(entry.path().strip_prefix(source).unwrap_or(entry.path()));
                std::fs::copy(entry.path(), self.place(copy)?).cannot("back up", entry.path())?;
            }
        }
        Ok(())
    }
}

fn remove_old(mut folders: Vec<PathBuf>) -> Result<usize> {
    folders.sort_by_cached_key(|folder| Reverse(fs::modified(folder)));
    let old: Vec<_> =
        folders.iter().skip(KEPT_RUNS).filter(|folder| fs::age(folder) > KEPT_FOR).collect();
    for folder in &old {
        fs::remove(folder)?;
    }
    Ok(old.len())
}
