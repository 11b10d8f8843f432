//! Compares the checkpoints from before and after an attempt, and puts read-only files back.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::checkpoints::{self, READ_ONLY_RULES_NAME, RunCheckpoints};
use super::{ReadOnlyRules, RunDir};
use crate::checkpoint::{
    CaptureOptions, Change, ChangeKind, Checkpoint, CheckpointStore, ExtraFiles, FilePath,
    is_cache_dir,
};
use crate::client::AppContext;
use crate::error::{IoContext, Result};
use crate::pipeline::inspection::{is_generated, is_source_code};
use crate::sys::fs;

/// The name of the checkpoint from before the latest attempt that had read-only files.
const BEFORE_NAME: &str = "before-attempt";
/// The folder beside the checkpoints that gets the originals which a user has to put back.
const ORIGINALS_DIR: &str = "originals";
/// How much of a file is searched for a NUL to tell whether it is binary, as in Git.
const BINARY_PROBE_BYTES: u64 = 8000;

/// The read-only files of one attempt.
pub struct ReadOnlyGuard<'a> {
    pub rules: &'a ReadOnlyRules,
    /// The files that running the checks changes, which a stage that runs the tests changes too.
    pub by_products: &'a BTreeSet<FilePath>,
    pub is_interrupted: &'a dyn Fn() -> bool,
}

/// What was put back after an attempt. The paths are relative to the root of the checkpoints.
#[derive(Default)]
pub struct Restored {
    /// The changes that the stage was forbidden to make.
    pub violations: Vec<FilePath>,
    /// Those of the violations that changed or deleted a source file in a stage with `read_only`.
    pub edited_sources: Vec<FilePath>,
    /// The build output and scratch files that a stage with `read_only` has left behind.
    pub leftovers: Vec<FilePath>,
    /// The changed files that could not be put back, because their content was not saved.
    pub lost: Vec<FilePath>,
}

/// The files that patterns cover after an attempt. A cache that a tool has created is left out.
struct WithoutNewCaches<'a> {
    rules: &'a ReadOnlyRules,
    root: PathBuf,
    before: &'a Checkpoint,
}

impl ReadOnlyGuard<'_> {
    /// Takes and saves the checkpoint from before the attempt. Returns `None` if the run is
    /// interrupted meanwhile.
    pub async fn begin(&self, checkpoints: &mut RunCheckpoints) -> Result<Option<Checkpoint>> {
        let options =
            CaptureOptions { extra_files: Some(self.rules), is_interrupted: self.is_interrupted };
        checkpoints.capture(options).await?;
        if (self.is_interrupted)() {
            return Ok(None);
        }
        checkpoints.save_latest(BEFORE_NAME)?;
        checkpoints.store.save_state(READ_ONLY_RULES_NAME, self.rules)?;
        Ok(Some(checkpoints.latest.clone()))
    }

    /// Undoes every change to the read-only files since `before`. The attempt's versions of them
    /// are moved into `rejected_dir`.
    pub async fn finish(
        &self,
        checkpoints: &mut RunCheckpoints,
        before: &Checkpoint,
        run_dir: &RunDir,
        rejected_dir: &Path,
    ) -> Result<Restored> {
        let root = checkpoints.store.root().to_owned();
        let extra_files = WithoutNewCaches { rules: self.rules, root: root.clone(), before };
        let options =
            CaptureOptions { extra_files: Some(&extra_files), is_interrupted: self.is_interrupted };
        checkpoints.capture(options).await?;

        let mut restored = self.classify(&root, before, &checkpoints.latest);
        let paths = [&restored.violations[..], &restored.leftovers].concat();
        if !paths.is_empty() {
            checkpoints.expect_changes();
            let move_away = |path: &Path| {
                let relative_path = path.strip_prefix(&run_dir.root).or(path.strip_prefix(&root));
                move_to_free_path(
                    run_dir,
                    path,
                    &rejected_dir.join(relative_path.unwrap_or(Path::new("file"))),
                )
            };
            restored.lost = checkpoints.store.restore(before, &paths, move_away).await?;
        }
        checkpoints.store.remove(READ_ONLY_RULES_NAME)?;
        Ok(restored)
    }

    /// Sorts the changes between two checkpoints by whether the stage was forbidden to make them.
    fn classify(&self, root: &Path, before: &Checkpoint, after: &Checkpoint) -> Restored {
        let mut restored = Restored::default();
        for change in before.changes_to(after) {
            let full_path = root.join(&change.path);
            if self.rules.contains(&full_path) {
                restored.violations.push(change.path);
            } else if !self.rules.covers_work_tree || change.is_extra {
                continue;
            } else if !self.is_source_change(&change, &full_path, before) {
                restored.leftovers.push(change.path);
            } else {
                if change.kind != ChangeKind::Added {
                    restored.edited_sources.push(change.path.clone());
                }
                restored.violations.push(change.path);
            }
        }
        restored
    }

    /// Returns whether a change is to the project's sources, as opposed to something that building
    /// it or trying it out leaves behind.
    fn is_source_change(&self, change: &Change, full_path: &Path, before: &Checkpoint) -> bool {
        let path = &change.path;
        let is_build_output = is_generated(path) || self.by_products.contains(path);
        match change.kind {
            ChangeKind::Added => is_source_code(path) && !is_build_output,
            ChangeKind::Modified => !is_build_output && !is_binary(full_path),
            // A program that was built and not committed usually has no extension.
            ChangeKind::Deleted => {
                !is_build_output && (before.is_committed(path) || path.extension().is_some())
            }
        }
    }
}

impl ExtraFiles for WithoutNewCaches<'_> {
    fn may_be_in(&self, dir: &Path) -> bool {
        let is_new =
            || dir.strip_prefix(&self.root).is_ok_and(|dir| !self.before.has_files_in(dir));
        self.rules.may_be_in(dir) && !(is_new() && is_cache_dir(dir))
    }

    fn contains(&self, file: &Path) -> bool {
        self.rules.contains(file)
    }
}

/// Moves `source` to `destination` in the project. If files that were inside a folder have been
/// moved there already, the folder gets a name of its own.
fn move_to_free_path(run_dir: &RunDir, source: &Path, destination: &Path) -> Result<()> {
    let is_taken = run_dir.root.join(destination).symlink_metadata().is_ok();
    let destination =
        if is_taken { destination.with_added_extension("rest") } else { destination.to_owned() };
    run_dir.move_into(source, &destination)
}

fn is_binary(path: &Path) -> bool {
    let Ok(file) = fs::open_no_follow(path, OpenOptions::new().read(true)) else { return false };
    let mut start = Vec::new();
    file.take(BINARY_PROBE_BYTES).read_to_end(&mut start).is_ok() && start.contains(&0)
}

/// Looks for read-only files that have changed since the start of an attempt that was killed.
///
/// Returns the changed paths and a folder that has their originals. It restores nothing, because
/// the user may have made these changes after the kill.
pub async fn changes_since_killed_attempt(
    app: &AppContext,
    run_dir: &RunDir,
    run_id: &str,
    by_products: &BTreeSet<FilePath>,
) -> Result<Option<(Vec<FilePath>, PathBuf)>> {
    let dir = checkpoints::dir_of_run(app, &run_dir.root, run_id);
    if !checkpoints::has_unfinished_attempt(&dir) {
        return Ok(None);
    }
    let Some(mut store) = CheckpointStore::open(&app.env, &dir)? else { return Ok(None) };
    let Some(rules) = store.load_state::<ReadOnlyRules>(READ_ONLY_RULES_NAME)? else {
        return Ok(None);
    };
    let Some(before) = store.load(BEFORE_NAME)? else { return Ok(None) };

    let extra_files =
        WithoutNewCaches { rules: &rules, root: store.root().to_owned(), before: &before };
    let options = CaptureOptions { extra_files: Some(&extra_files), ..CaptureOptions::WORK_TREE };
    let current = store.capture(&before, options).await?;
    let guard =
        ReadOnlyGuard { rules: &rules, by_products, is_interrupted: options.is_interrupted };
    let changed_paths = guard.classify(store.root(), &before, &current).violations;
    if changed_paths.is_empty() {
        store.remove(READ_ONLY_RULES_NAME)?;
        return Ok(None);
    }

    let originals_dir = dir.join(ORIGINALS_DIR);
    if originals_dir.exists() {
        fs::remove(&originals_dir)?;
    }
    let exported_dir = store.export(&before, &changed_paths).await?.keep();
    std::fs::rename(exported_dir, &originals_dir).io_context("create", &originals_dir)?;
    Ok(Some((changed_paths, originals_dir)))
}
