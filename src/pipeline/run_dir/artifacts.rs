//! Cleans up, checks for and backs up the files that stages produce.
//!
//! Here, an artifact is any such file, and a contract artifact is a stage's YAML result file.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use walkdir::{DirEntry, WalkDir};

use super::{
    ARTIFACT_DIRS, ATTEMPT_LOGS_DIR, AUDIT_LOG, BACKUPS_DIR, GITIGNORE_FILE, HOOKS_DIR,
    RECORD_FILE, REJECTED_CHANGES_DIR, RunDir,
};
use crate::error::{IoContext, Result};
use crate::pipeline::config::definition::Stage;
use crate::pipeline::config::pattern::PathPattern;
use crate::pipeline::config::settings;
use crate::pipeline::paths::artifact_path;
use crate::pipeline::scaffold;
use crate::sys::fs;

/// The paths that a stage's `cleanup` never removes. The current run's logs are kept as well.
const PATHS_KEPT_BY_CLEANUP: [&str; 8] = [
    AUDIT_LOG,
    BACKUPS_DIR,
    RECORD_FILE,
    GITIGNORE_FILE,
    HOOKS_DIR,
    REJECTED_CHANGES_DIR,
    settings::SETTINGS_FILE,
    scaffold::GUIDANCE_DIR,
];

impl RunDir {
    /// Prepares the project for an attempt at `stage`. Clears the stage's `cleanup` paths, removes
    /// its old contract artifact, and creates the artifact directories.
    pub fn prepare_for_attempt(&self, stage: &Stage, run_id: &str) -> Result<()> {
        let current_run_logs = format!("{ATTEMPT_LOGS_DIR}/{run_id}");
        let mut kept_paths: Vec<_> = PATHS_KEPT_BY_CLEANUP.into_iter().map(Path::new).collect();
        kept_paths.push(Path::new(&current_run_logs));
        for path in &stage.cleanup {
            self.clear_path(path, &kept_paths)?;
        }
        self.remove_if_exists(artifact_path(&stage.name).as_ref())?;
        for dir in ARTIFACT_DIRS {
            self.ensure_dir(dir)?;
        }
        Ok(())
    }

    /// Empties `path` if it is a directory, and removes it if it is a file or a symlink. Anything
    /// at or under one of `kept_paths` stays.
    fn clear_path(&self, path: &Path, kept_paths: &[&Path]) -> Result<()> {
        let full_path = self.path_with_symlink_free_parent(path)?;
        if kept_paths.iter().any(|kept| path.starts_with(kept)) {
            return Ok(());
        }
        if full_path.is_symlink() || !full_path.is_dir() {
            return self.remove_if_exists(path);
        }
        for entry in full_path.read_dir().io_context("read", &full_path)? {
            let entry = entry.io_context("read", &full_path)?;
            let child = path.join(entry.file_name());
            let contains_kept_path = kept_paths.iter().any(|kept| kept.starts_with(&child));
            if contains_kept_path {
                self.clear_path(&child, kept_paths)?;
            } else {
                self.remove_if_exists(&child)?;
            }
        }
        Ok(())
    }

    /// Removes the file, symlink or directory at `path`, if there is one.
    pub fn remove_if_exists(&self, path: &Path) -> Result<()> {
        let full_path = self.path_with_symlink_free_parent(path)?;
        if full_path.symlink_metadata().is_ok() {
            fs::remove(&full_path)?;
        }
        Ok(())
    }

    /// Returns the text of each pattern that matches no file in the project.
    pub fn unmatched_patterns<'a>(&self, patterns: &'a [PathPattern]) -> Vec<&'a str> {
        patterns
            .iter()
            .filter(|pattern| self.matching_files(pattern).next().is_none())
            .map(|pattern| pattern.text.as_str())
            .collect()
    }

    /// Copies the files that match the stage's `backup_artifacts` to a new backup directory.
    pub fn back_up_artifacts(&self, stage: &Stage) -> Result<()> {
        let backup_dir = self.unused_backup_dir(&stage.name);
        for pattern in &stage.backup_artifacts {
            for file in self.matching_files(pattern) {
                let source = self.root.join(&file);
                if source.is_file() {
                    let destination = self.prepare_file_path(backup_dir.join(&file))?;
                    std::fs::copy(source, destination).io_context("back up", &file)?;
                }
            }
        }
        Ok(())
    }

    /// Returns the path for a new backup of a stage's artifacts. Its name is the current time, with
    /// `-2`, `-3` and so on appended if that name is taken.
    fn unused_backup_dir(&self, stage_name: &str) -> PathBuf {
        let timestamp = Timestamp::now().strftime("%Y-%m-%dT%H-%M-%S").to_string();
        let stage_backups = Path::new(BACKUPS_DIR).join(stage_name);
        let mut candidate = stage_backups.join(&timestamp);
        let mut number = 2;
        while self.root.join(&candidate).exists() {
            candidate = stage_backups.join(format!("{timestamp}-{number}"));
            number += 1;
        }
        candidate
    }

    /// Returns the relative paths of the files that match `pattern`. It omits symlinks that are
    /// broken or that point outside the project.
    fn matching_files(&self, pattern: &PathPattern) -> impl Iterator<Item = PathBuf> {
        // These directories hold copies of earlier work, which must not count as this run's work.
        let skipped_dirs = [BACKUPS_DIR, REJECTED_CHANGES_DIR].map(|dir| self.root.join(dir));
        let should_visit = move |entry: &DirEntry| {
            entry.file_name() != ".git" && !skipped_dirs.iter().any(|dir| entry.path() == dir)
        };
        WalkDir::new(self.root.join(pattern.literal_prefix()))
            .into_iter()
            .filter_entry(should_visit)
            .filter_map(Result::ok)
            .filter(|entry| !entry.file_type().is_dir())
            .filter_map(|entry| entry.path().strip_prefix(&self.root).ok().map(Path::to_owned))
            .filter(|path| !path.as_os_str().is_empty())
            .filter(move |path| pattern.matches(path) && self.resolves_inside_project(path))
    }

    fn resolves_inside_project(&self, path: &Path) -> bool {
        let real_path = self.root.join(path).canonicalize();
        real_path.is_ok_and(|real_path| real_path.starts_with(&self.root))
    }
}
