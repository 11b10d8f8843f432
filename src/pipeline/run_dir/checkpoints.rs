//! Keeps the checkpoints of a run: one before it starts, one after each attempt, and one at its end.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::record::RunRecord;
use super::{ARTIFACT_DIRS, INTERNAL_PATHS, RunDir, data_dir};
use crate::checkpoint::{CaptureOptions, Change, Checkpoint, CheckpointStore, Coverage, FilePath};
use crate::client::AppContext;
use crate::error::Result;
use crate::sys::git::Repository;
use crate::sys::{fs, process};

/// The folder in a project's data directory that has a folder of checkpoints for each run.
const CHECKPOINTS_DIR: &str = "checkpoints";
/// The number of runs whose checkpoints a project keeps.
const KEPT_RUNS: usize = 10;
/// The name of the checkpoint that is taken when a run stops.
pub const END_NAME: &str = "end";
/// The name under which the read-only rules are saved while an attempt lasts, in case of a kill.
pub const READ_ONLY_RULES_NAME: &str = "read-only-rules";
/// The name under which `undo` keeps what it needs to be undone.
pub const UNDO_NAME: &str = "undo";

/// The checkpoints of the run that is under way.
pub struct RunCheckpoints {
    pub store: CheckpointStore,
    /// The most recent checkpoint.
    pub latest: Checkpoint,
    /// Whether nothing that could change a file has run since `latest` was taken.
    is_latest_current: bool,
    dir: PathBuf,
}

/// Returns the name of the checkpoint after an attempt. Attempts are counted over the whole run.
pub fn attempt_name(attempt_number: u32) -> String {
    format!("attempt-{attempt_number}")
}

/// Returns the folder of the checkpoints of one run in `project`.
pub fn dir_of_run(app: &AppContext, project: &Path, run_id: &str) -> PathBuf {
    data_dir(app, project).join(CHECKPOINTS_DIR).join(run_id)
}

/// Returns the checkpoint folders of the runs in `project`, the most recently used first.
pub fn run_dirs(app: &AppContext, project: &Path) -> Vec<PathBuf> {
    let mut dirs = fs::list_dir(&data_dir(app, project).join(CHECKPOINTS_DIR));
    dirs.sort_by_cached_key(|dir| std::cmp::Reverse(fs::modified_at(dir)));
    dirs
}

/// Returns the checkpoint after the last of the first `attempt_count` attempts that has one, or
/// else the one from the start.
pub fn last_saved(store: &CheckpointStore, attempt_count: u32) -> Result<Checkpoint> {
    for attempt_number in (1..=attempt_count).rev() {
        if let Some(checkpoint) = store.load(&attempt_name(attempt_number))? {
            return Ok(checkpoint);
        }
    }
    Ok(store.start().clone())
}

/// Returns whether the checkpoints in `dir` belong to an attempt whose read-only files were never
/// compared.
pub fn has_unfinished_attempt(dir: &Path) -> bool {
    CheckpointStore::has_saved(dir, READ_ONLY_RULES_NAME)
}

impl RunCheckpoints {
    /// Opens the checkpoints of a run that is being resumed. Returns `None` if it has none.
    pub async fn resume(
        app: &AppContext,
        run_dir: &RunDir,
        record: &RunRecord,
    ) -> Result<Option<Self>> {
        let dir = dir_of_run(app, &run_dir.root, &record.id);
        let Some(mut store) = CheckpointStore::open(&app.env, &dir)? else { return Ok(None) };
        store.exclude(paths_inside(store.root(), process::output_files_of_process_group()));
        // All that is in a run's own worktree goes into its commit, whoever has written it.
        if record.worktree.is_none() {
            move_users_edits_into_start(&mut store).await?;
        }
        store.remove(END_NAME)?;
        store.remove(UNDO_NAME)?;
        let latest = last_saved(&store, record.total_stats().attempts)?;
        Ok(Some(Self { store, latest, is_latest_current: false, dir }))
    }

    /// Takes the first checkpoint of a run. Returns `None` if the run is interrupted meanwhile.
    ///
    /// Outside a repository every file has to be copied, so there the work tree is included only if
    /// `needs_work_tree`.
    pub async fn start(
        app: &AppContext,
        run_dir: &RunDir,
        run_id: &str,
        needs_work_tree: bool,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<Option<Self>> {
        let dir = dir_of_run(app, &run_dir.root, run_id);
        let coverage = choose_coverage(app, &run_dir.root, needs_work_tree);
        let mut store = CheckpointStore::create(&app.env, &dir, coverage, is_interrupted).await?;
        if is_interrupted() {
            fs::remove(&dir)?;
            return Ok(None);
        }
        store.save_start()?;
        for old_dir in run_dirs(app, &run_dir.root).iter().skip(KEPT_RUNS) {
            fs::remove(old_dir)?;
        }
        let latest = store.start().clone();
        Ok(Some(Self { store, latest, is_latest_current: true, dir }))
    }

    /// Notes that something has run, or is about to run, that may change files.
    pub fn expect_changes(&mut self) {
        self.is_latest_current = false;
    }

    /// Takes a checkpoint, which becomes the latest. Returns the one that was the latest before.
    pub async fn capture(&mut self, options: CaptureOptions<'_>) -> Result<Checkpoint> {
        let checkpoint = self.store.capture(&self.latest, options).await?;
        self.is_latest_current = !(options.is_interrupted)();
        Ok(std::mem::replace(&mut self.latest, checkpoint))
    }

    /// Brings the latest checkpoint up to date. Returns false if an interruption has prevented that,
    /// or if the checkpoints do not hold the work tree.
    pub async fn refresh(&mut self, is_interrupted: &dyn Fn() -> bool) -> Result<bool> {
        if !self.store.has_work_tree() || is_interrupted() {
            return Ok(false);
        }
        if !self.is_latest_current {
            self.capture(CaptureOptions { extra_files: None, is_interrupted }).await?;
        }
        Ok(self.is_latest_current)
    }

    /// Saves the latest checkpoint under `name`.
    pub fn save_latest(&mut self, name: &str) -> Result<()> {
        self.store.save(name, &self.latest)
    }

    /// Returns the changes to the work tree from the start to the latest checkpoint.
    pub fn changes(&self) -> Vec<Change> {
        self.store.start().work_tree_changes_to(&self.latest)
    }

    /// Removes the checkpoints if they held only read-only files, and all of those have been put back.
    pub fn remove_if_unneeded(&self) -> Result<()> {
        if self.store.has_work_tree() || has_unfinished_attempt(&self.dir) {
            return Ok(());
        }
        fs::remove(&self.dir)
    }
}

/// Makes what was edited while the run was stopped part of its start. Those edits are the user's, so
/// they must not count as the run's work, and `undo` must keep them. A file that the run has changed
/// too remains the run's.
async fn move_users_edits_into_start(store: &mut CheckpointStore) -> Result<()> {
    let Some(end) = store.load(END_NAME)? else { return Ok(()) };
    let current = store.capture(&end, CaptureOptions::WORK_TREE).await?;
    let changed_by_run: BTreeSet<FilePath> =
        store.start().work_tree_changes_to(&end).into_iter().map(|change| change.path).collect();
    let edited_paths = end.work_tree_changes_to(&current).into_iter().map(|change| change.path);
    let users_paths: Vec<_> = edited_paths.filter(|path| !changed_by_run.contains(path)).collect();
    if users_paths.is_empty() {
        return Ok(());
    }
    store.amend_start(&current, users_paths)
}

/// Decides what the checkpoints of a run in `project` cover. That is the whole work tree around it.
fn choose_coverage(app: &AppContext, project: &Path, needs_work_tree: bool) -> Coverage {
    let user_home = app.env.user_home().ok().map(fs::canonicalize_lenient);
    // A home that is kept in Git is not one project, and agents write their own state there.
    let contains_home = |dir: &Path| user_home.as_ref().is_some_and(|home| home.starts_with(dir));
    let repository =
        Repository::discover(project).filter(|repository| !contains_home(&repository.root));
    let root = repository.as_ref().map_or(project, |repository| &repository.root);
    let is_home = user_home.as_deref() == Some(project);
    let has_work_tree = repository.is_some() || (needs_work_tree && !is_home);

    let mut excluded: Vec<PathBuf> =
        INTERNAL_PATHS.iter().chain(&ARTIFACT_DIRS).map(|path| project.join(path)).collect();
    let dirs = &app.dirs;
    excluded.extend([&dirs.home, &dirs.data, &dirs.cache].map(|dir| fs::canonicalize_lenient(dir)));
    excluded.extend(user_home);
    if has_work_tree {
        excluded.extend(process::output_files_of_process_group());
    }
    Coverage { root: root.into(), has_work_tree, excluded: paths_inside(root, excluded) }
}

/// Returns those of the absolute `paths` that are below `root`, relative to it.
fn paths_inside(root: &Path, paths: Vec<PathBuf>) -> BTreeSet<FilePath> {
    let relative_paths = paths.iter().filter_map(|path| path.strip_prefix(root).ok());
    relative_paths.filter(|path| *path != Path::new("")).map(FilePath::from).collect()
}
