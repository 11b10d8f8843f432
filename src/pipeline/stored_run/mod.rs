//! Finds the runs that were started in a folder, and reads what they have left: their records and
//! their checkpoints.

mod undo;

use std::cmp::Reverse;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use self::undo::UndoResult;
use self::undo::UndoState;
use super::report::{Report, RunState};
use super::run_dir::checkpoints::{self, END_NAME, UNDO_NAME};
use super::run_dir::record::{self, RunRecord};
use super::run_dir::{self, RunDir, journal};
use crate::checkpoint::{CaptureOptions, Checkpoint, CheckpointStore, FilePath, PatchFormat};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::run_handle::{RunBranch, RunHandle};
use crate::model::{ids, limits};
use crate::sandbox;
use crate::sys::git::GitRunner;
use crate::sys::{caller, fs};

/// The folder in a project's data directory that has a file for each run in a worktree. The file
/// holds the path of the folder in which that run works.
const WORKTREE_RUNS_DIR: &str = "worktree-runs";

/// A run that has been started, and may still be under way.
pub struct StoredRun {
    /// The context whose current folder is the one in which the run works.
    pub app: AppContext,
    pub record: RunRecord,
    /// Whether a later run has been started in the same folder.
    pub is_superseded: bool,
}

/// Notes that the current folder has started the run `run_id` in the worktree folder `work_dir`.
/// Also forgets the runs whose worktrees have been removed.
pub fn register_worktree_run(app: &AppContext, run_id: &str, work_dir: &Path) -> Result<()> {
    for (pointer, old_work_dir) in worktree_pointers(app)? {
        if !old_work_dir.exists() {
            let data_dir = run_dir::data_dir(app, &old_work_dir);
            if data_dir.exists() {
                fs::remove(&data_dir)?;
            }
            fs::remove(&pointer)?;
        }
    }
    let dir = run_dir::data_dir(app, app.env.cwd()?).join(WORKTREE_RUNS_DIR);
    fs::create_private_dir(&dir)?;
    fs::write_atomic(&dir.join(run_id), work_dir.as_os_str().as_bytes())
}

/// Returns the file for each worktree run of the current folder, with the folder that it names.
fn worktree_pointers(app: &AppContext) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut pointers = Vec::new();
    for pointer in fs::list_dir(&run_dir::data_dir(app, app.env.cwd()?).join(WORKTREE_RUNS_DIR)) {
        let is_complete =
            pointer.file_name().is_some_and(|name| record::is_run_id(&name.to_string_lossy()));
        if is_complete && let Some(bytes) = fs::read_if_exists(&pointer, limits::PATH_BYTES)? {
            pointers.push((pointer, FilePath::from(bytes.as_slice()).to_path_buf()));
        }
    }
    Ok(pointers)
}

/// Describes the run that works in the folder of `app`, for its page. A run that has no `report` yet
/// may be killed at any time, and can then be both resumed and undone.
pub fn run_handle(
    app: &AppContext,
    record: &RunRecord,
    report: Option<&Report>,
) -> Result<RunHandle> {
    let folder = match &record.worktree {
        Some(worktree) => &worktree.source_dir,
        None => app.env.cwd()?,
    };
    let committed_worktree =
        record.worktree.as_ref().filter(|worktree| worktree.is_committed && report.is_some());
    Ok(RunHandle {
        id: record.id.clone(),
        device: caller::device_id(&app.dirs)?,
        folder: folder.to_string_lossy().into_owned(),
        is_resumable: report.is_none() || record.is_resumable(),
        has_changes: report.is_none_or(Report::may_have_changed_files),
        is_undone: report.is_some_and(|report| report.is_undone),
        branch: committed_worktree.map(|worktree| RunBranch {
            name: worktree.branch.clone(),
            base_commit: worktree.base_commit.clone(),
        }),
    })
}

/// Returns the error for a folder that has no run, with a hint on where one may be.
fn no_run_error(app: &AppContext) -> Error {
    let has_had_worktree_run = worktree_pointers(app).is_ok_and(|pointers| !pointers.is_empty());
    if has_had_worktree_run {
        return Error::not_found("the worktree of this folder's last run has been removed")
            .hint("what it had committed is on a branch: `git branch --list 'cybervisor/*'`");
    }
    let error = Error::not_found("no run has been started in this folder");
    let mut parents = app.env.cwd().into_iter().flat_map(|cwd| cwd.ancestors().skip(1));
    match parents.find(|parent| run_dir::record_path(parent).exists()) {
        Some(parent) => error.hint(format!("run this in {}, which has one", parent.display())),
        None => error.hint(
            "run this in the folder where you started it, or start one with `cybervisor \"the task\"`",
        ),
    }
}

impl StoredRun {
    /// Returns the current folder's own last run and its runs in worktrees, the most recently active
    /// first.
    pub fn list(app: &AppContext) -> Result<Vec<Self>> {
        let mut folders = vec![app.env.cwd()?.to_owned()];
        folders.extend(worktree_pointers(app)?.into_iter().map(|(_, work_dir)| work_dir));
        folders
            .sort_by_cached_key(|folder| Reverse(fs::modified_at(&run_dir::record_path(folder))));

        let mut runs = Vec::new();
        for folder in folders.into_iter().filter(|folder| folder.exists()) {
            let app = app.in_folder(&folder, app.role.clone());
            sandbox::restore_records_of_killed_runs(&app)?;
            // An agent may have removed the record with `git clean`, and the run been killed.
            let from_checkpoints = || {
                let dir = checkpoints::run_dirs(&app, &folder).into_iter().next()?;
                Some(RunRecord::with_id(dir.file_name()?.to_str()?.to_owned()))
            };
            if let Some(record) = RunDir::read_last_record(&folder)?.or_else(from_checkpoints) {
                runs.push(Self { app, record, is_superseded: false });
            }
        }
        Ok(runs)
    }

    /// Returns the run that has `name` as its id or its branch, or else the most recently active.
    pub fn find(app: &AppContext, name: Option<&str>) -> Result<Self> {
        let mut runs = Self::list(app)?.into_iter();
        let Some(name) = name else {
            return runs.next().ok_or_else(|| no_run_error(app));
        };
        let has_name = |run: &Self| {
            ids::is_prefix_of(name, &run.record.id)
                || run.record.worktree.as_ref().is_some_and(|worktree| worktree.branch == name)
        };
        if let Some(run) =
            ids::only_match(runs.filter(has_name).collect(), "runs", |run| run.record.id.clone())?
        {
            return Ok(run);
        }
        if record::is_run_id(name)
            && let Some(record) =
                RunDir::read_record(&run_dir::archived_record_path(app.env.cwd()?, name))?
        {
            return Ok(Self { app: app.clone(), record, is_superseded: true });
        }
        Err(Error::not_found(format!("this folder has no run `{name}`"))
            .hint("`cybervisor status` shows the ids of the latest runs, and .cybervisor/backups has those of earlier ones")
            .hint("a run in a worktree is gone once its worktree has been removed"))
    }

    /// Returns the report on the run as it is now.
    pub async fn report(&self) -> Result<Report> {
        let folder = self.app.env.cwd()?;
        let mut state = if self.is_running()? { RunState::Running } else { RunState::Stopped };
        let mut changes = None;
        if let Some(mut store) = self.open_checkpoints()? {
            let end = self.end_checkpoint(&mut store).await?;
            changes = Some(store.start().work_tree_changes_to(&end));
            if store.load_state::<UndoState>(UNDO_NAME)?.is_some_and(|undo| undo.has_undone_all()) {
                state = RunState::Undone;
            }
        }
        if state != RunState::Running && self.is_merged().await? {
            state = RunState::Merged;
        }
        let mut record = self.record.clone();
        journal::add_unfinished_usage(&mut record, folder);
        let mut report = Report::new(&record, folder, state, changes, &self.app.env.secrets());
        if self.is_superseded {
            report.name_run_in_next_steps();
        }
        Ok(report)
    }

    /// Returns what the run has changed, or what one of its attempts has.
    pub async fn patch(&self, attempt_number: Option<u32>, format: PatchFormat) -> Result<Vec<u8>> {
        let mut store = self.require_checkpoints()?;
        let Some(attempt_number) = attempt_number else {
            let end = self.end_checkpoint(&mut store).await?;
            return store.patch(store.start(), &end, format).await;
        };
        let Some(after) = store.load(&checkpoints::attempt_name(attempt_number))? else {
            let error =
                Error::not_found(format!("there is no checkpoint after attempt {attempt_number}"));
            return Err(error.hint(format!(
                "the logs in .cybervisor/logs/stages/{} have the attempts' numbers",
                self.record.id
            )));
        };
        let before = checkpoints::last_saved(&store, attempt_number.saturating_sub(1))?;
        store.patch(&before, &after, format).await
    }

    /// Returns whether the folder in which the run was started has all the commits of its branch.
    async fn is_merged(&self) -> Result<bool> {
        let Some(worktree) = self.record.worktree.as_ref().filter(|one| one.is_committed) else {
            return Ok(false);
        };
        let Some(git) = GitRunner::open(&self.app.env, &worktree.source_dir).await? else {
            return Ok(false);
        };
        let branch = format!("refs/heads/{}", worktree.branch);
        let Some(branch_commit) = git.resolve_commit(&branch).await? else { return Ok(false) };
        let Some(head_commit) = git.head_commit().await? else { return Ok(false) };
        // A branch with no commit of its own has nothing to merge.
        if worktree.base_commit.as_ref() == Some(&branch_commit) {
            return Ok(false);
        }
        let range = format!("{head_commit}..{branch_commit}");
        let unmerged_commit = git.first_line(&["rev-list", "-1", &range]).await?;
        Ok(unmerged_commit.is_none())
    }

    /// Returns whether the run is under way.
    pub fn is_running(&self) -> Result<bool> {
        let may_be_running = !self.is_superseded && self.record.result.is_none();
        Ok(may_be_running && RunDir::is_in_use(&self.app, self.app.env.cwd()?))
    }

    /// Returns the run's checkpoints, if it has any of the work tree.
    fn open_checkpoints(&self) -> Result<Option<CheckpointStore>> {
        let dir = checkpoints::dir_of_run(&self.app, self.app.env.cwd()?, &self.record.id);
        Ok(CheckpointStore::open(&self.app.env, &dir)?.filter(CheckpointStore::has_work_tree))
    }

    fn require_checkpoints(&self) -> Result<CheckpointStore> {
        if let Some(store) = self.open_checkpoints()? {
            return Ok(store);
        }
        let message = format!(
            "the run {} has no checkpoints on this machine; a dry run takes none, nor may one \
             outside a Git repository",
            self.record.id
        );
        let mut error = Error::not_found(message);
        let earlier_dirs = checkpoints::run_dirs(&self.app, self.app.env.cwd()?);
        let mut earlier_ids = earlier_dirs.iter().filter_map(|dir| dir.file_name()?.to_str());
        if let Some(id) = earlier_ids.find(|id| *id != self.record.id) {
            error = error.hint(format!("for the last run that has them, add `--run {id}`"));
        }
        Err(error)
    }

    /// Returns the checkpoint from the run's end or, while a run is under way, its latest one.
    ///
    /// A run that was interrupted or killed has none from its end. It gets one now, so that what is
    /// edited later does not count as its work.
    async fn end_checkpoint(&self, store: &mut CheckpointStore) -> Result<Checkpoint> {
        if let Some(end) = store.load(END_NAME)? {
            return Ok(end);
        }
        if RunDir::is_in_use(&self.app, self.app.env.cwd()?) {
            return checkpoints::last_saved(store, self.record.total_stats().attempts);
        }
        let _run_dir = RunDir::lock(&self.app)?;
        // The pack may have grown before the lock was taken.
        *store = self.require_checkpoints()?;
        let latest = checkpoints::last_saved(store, self.record.total_stats().attempts)?;
        let end = store.capture(&latest, CaptureOptions::WORK_TREE).await?;
        store.save(END_NAME, &end)?;
        Ok(end)
    }
}
