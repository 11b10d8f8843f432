//! The files that stages leave: clearing them, requiring them, and backing them up.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use walkdir::WalkDir;

use super::{
    ARTIFACT_DIRS, AUDIT_LOG, BACKUPS, GITIGNORE, HOOKS, RECORD, REJECTED, RunDir, STAGE_LOGS,
    artifact_path,
};
use crate::error::{IoContext, Result};
use crate::pipeline::definition::Stage;
use crate::pipeline::pattern::PathPattern;
use crate::pipeline::{scaffold, settings};
use crate::sys::fs;

/// What no `cleanup` removes, beside the logs of the run itself.
const SPARED: [&str; 8] = [
    AUDIT_LOG,
    BACKUPS,
    RECORD,
    GITIGNORE,
    HOOKS,
    REJECTED,
    settings::SETTINGS_FILE,
    scaffold::GUIDANCE_DIR,
];

impl RunDir {
    /// Readies the folder for an attempt at `stage`.
    pub fn prepare_for_attempt(&self, stage: &Stage, run: &str) -> Result<()> {
        let own_logs = format!("{STAGE_LOGS}/{run}");
        let spared: Vec<_> = SPARED.into_iter().chain([&*own_logs]).map(Path::new).collect();
        stage.cleanup.iter().try_for_each(|path| self.empty(path, &spared))?;
        self.remove_if_exists(artifact_path(&stage.name).as_ref())?;
        ARTIFACT_DIRS.iter().try_for_each(|folder| self.ensure_dir(folder).map(drop))
    }

    /// Removes what a folder holds, or a file or a link itself.
    fn empty(&self, path: &Path, spared: &[&Path]) -> Result<()> {
        let full =
            self.symlink_free_path(&path.with_file_name("")).map(|_| self.root.join(path))?;
        if spared.iter().any(|spared| path.starts_with(spared)) {
            return Ok(());
        }
        if full.is_symlink() || !full.is_dir() {
            return self.remove_if_exists(path);
        }
        for entry in full.read_dir().io_context("read", &full)? {
            let inner = path.join(entry.io_context("read", &full)?.file_name());
            match spared.iter().any(|spared| spared.starts_with(&inner)) {
                true => self.empty(&inner, spared)?,
                false => self.remove_if_exists(&inner)?,
            }
        }
        Ok(())
    }

    /// Removes whatever is at `path`, if anything is.
    pub fn remove_if_exists(&self, path: &Path) -> Result<()> {
        let full =
            self.symlink_free_path(&path.with_file_name("")).map(|_| self.root.join(path))?;
        if full.symlink_metadata().is_ok() { fs::remove(&full) } else { Ok(()) }
    }

    /// Those of `patterns` that nothing in the project matches.
    pub fn unmatched_patterns<'a>(&self, patterns: &'a [PathPattern]) -> Vec<&'a str> {
        let is_missing = |pattern: &&PathPattern| self.matching(pattern).next().is_none();
        patterns.iter().filter(is_missing).map(|pattern| &*pattern.text).collect()
    }

    /// Copies the stage's `backup_artifacts` to a new folder.
    pub fn back_up_artifacts(&self, stage: &Stage) -> Result<()> {
        let time = Timestamp::now().strftime("%Y-%m-%dT%H-%M-%S").to_string();
        let numbered = (2..).map(|number| format!("{time}-{number}"));
        let mut folders = [time.clone()]
            .into_iter()
            .chain(numbered)
            .map(|name| Path::new(BACKUPS).join(&stage.name).join(name));
        let folder = folders.find(|folder| !self.root.join(folder).exists()).unwrap_or_default();

        let files = stage.backup_artifacts.iter().flat_map(|pattern| self.matching(pattern));
        for file in files.filter(|file| self.root.join(file).is_file()) {
            std::fs::copy(self.root.join(&file), self.prepare_file_path(folder.join(&file))?)
                .io_context("back up", &file)?;
        }
        Ok(())
    }

    /// The files that match, less those that lead nowhere or out of the project.
    fn matching(&self, pattern: &PathPattern) -> impl Iterator<Item = PathBuf> {
        // What an earlier run left there must not pass for this one's work.
        let copies = [BACKUPS, REJECTED].map(|folder| self.root.join(folder));
        let entries = WalkDir::new(self.root.join(pattern.literal_prefix()))
            .into_iter()
            .filter_entry(move |entry| {
                entry.file_name() != ".git" && !copies.iter().any(|folder| entry.path() == folder)
            });
        let paths = entries
            .flatten()
            .filter(|entry| !entry.file_type().is_dir())
            .filter_map(|entry| Some(entry.path().strip_prefix(&self.root).ok()?.to_owned()));
        let is_inside = |path: &Path| {
            self.root.join(path).canonicalize().is_ok_and(|real| real.starts_with(&self.root))
        };
        paths.filter(move |path| {
            !path.as_os_str().is_empty() && pattern.matches(path) && is_inside(path)
        })
    }
}
