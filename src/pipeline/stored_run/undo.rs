//! Takes a run's changes back, and brings them back again.
//!
//! Each undo saves the files as they are, and puts in their place what the undo before it has saved.
//! The first one puts back the start. Nothing is therefore ever lost by one.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::StoredRun;
use crate::checkpoint::{CaptureOptions, Checkpoint, CheckpointStore, FilePath};
use crate::error::{Error, Result};
use crate::pipeline::run_dir::checkpoints::UNDO_NAME;
use crate::pipeline::run_dir::{self, RunDir, record};
use crate::sys::fs;
use crate::sys::git::{GitRunner, Repository};

/// What the last undo has left for the next one.
#[derive(Serialize, Deserialize)]
pub(super) struct UndoState {
    /// Whether the undo takes the run's changes back, as opposed to bringing them back.
    is_undone: bool,
    /// The name of the checkpoint from just before that undo.
    saved_checkpoint: String,
    /// The name of the checkpoint that the undo restores, or `None` for the start.
    target_checkpoint: Option<String>,
    /// Whether the undo has got to its end. If not, the next one finishes it.
    is_finished: bool,
}

impl UndoState {
    /// Returns whether all the run's changes are taken back.
    pub fn has_undone_all(&self) -> bool {
        self.is_undone && self.is_finished
    }

    /// Returns the undo that follows `last`. It saves the files as `new_checkpoint`.
    fn next(last: Option<Self>, new_checkpoint: String) -> Self {
        match last {
            Some(last) if !last.is_finished => last,
            last => Self {
                is_undone: !last.as_ref().is_some_and(|last| last.is_undone),
                saved_checkpoint: new_checkpoint,
                target_checkpoint: last.map(|last| last.saved_checkpoint),
                is_finished: false,
            },
        }
    }
}

/// What an undo has done.
#[derive(Serialize)]
pub struct UndoResult {
    pub id: String,
    /// The root of the work tree in which the files were restored.
    pub folder: PathBuf,
    /// Whether the run's changes are taken back now, as opposed to brought back.
    pub is_undone: bool,
    /// The files that were written or removed.
    pub restored_files: Vec<String>,
    /// Those of them that someone had changed since the run.
    pub edited_files: Vec<String>,
    /// The files that could not be restored, because there is no copy of them.
    pub lost_files: Vec<String>,
    /// The folder that has whatever was in the way and is in no checkpoint, if anything was.
    pub moved_to: Option<PathBuf>,
    /// The commit from the start of the run, if another is checked out now.
    pub start_commit: Option<String>,
}

impl StoredRun {
    /// Restores the files that the run has changed, or reverses the last such restoration. Other
    /// files, and Git's branches, index and stash, stay as they are.
    pub async fn undo(&self) -> Result<UndoResult> {
        if self.is_merged().await? {
            return Err(Error::conflict(
                "the run's branch has been merged, and `undo` would change only its worktree",
            )
            .hint("take its commits back with `git revert`"));
        }
        let end = self.end_checkpoint(&mut self.require_checkpoints()?).await?;
        let run_dir = RunDir::lock(&self.app)?;
        let mut store = self.require_checkpoints()?;
        let undo_id = record::new_run_id()?;
        let new_checkpoint = format!("before-undo-{undo_id}");
        let mut state = UndoState::next(store.load_state(UNDO_NAME)?, new_checkpoint.clone());
        let saved = state.target_checkpoint.as_ref().map(|name| store.load(name)).transpose()?;
        let target = saved.flatten().unwrap_or_else(|| store.start().clone());
        let is_undone = state.is_undone;

        let current = store.capture(&end, CaptureOptions::WORK_TREE).await?;
        let mut paths = changed_paths(store.start(), &end);
        let differing_paths = changed_paths(&current, &target);
        paths.retain(|path| differing_paths.binary_search(path).is_ok());
        let mut edited_paths =
            changed_paths(if is_undone { &end } else { store.start() }, &current);
        edited_paths.retain(|path| paths.binary_search(path).is_ok());

        // This is saved first, so that an undo that is killed halfway can be finished and reversed.
        store.save(&new_checkpoint, &current)?;
        store.save_state(UNDO_NAME, &state)?;

        let kept_dir = run_dir::undo_leftovers_dir(&self.record.id, &undo_id);
        let move_away = |full_path: &Path| {
            let path =
                FilePath::from(full_path.strip_prefix(store.root()).unwrap_or(Path::new("file")));
            if current.has_content(&path) {
                fs::remove(full_path)
            } else {
                run_dir.move_into(full_path, &kept_dir.join(path))
            }
        };
        let lost_paths = store.restore(&target, &paths, move_away).await?;
        state.is_finished = true;
        store.save_state(UNDO_NAME, &state)?;
        paths.retain(|path| lost_paths.binary_search(path).is_err());
        Ok(UndoResult {
            id: self.record.id.clone(),
            folder: store.root().to_owned(),
            is_undone,
            restored_files: to_strings(&paths),
            edited_files: to_strings(&edited_paths),
            lost_files: to_strings(&lost_paths),
            moved_to: Some(run_dir.root.join(kept_dir)).filter(|dir| dir.exists()),
            start_commit: self.start_commit_if_moved(&store).await?,
        })
    }

    async fn start_commit_if_moved(&self, store: &CheckpointStore) -> Result<Option<String>> {
        let (Some(start_commit), Some(repository)) =
            (store.start_commit(), Repository::open(store.root()))
        else {
            return Ok(None);
        };
        let git = GitRunner::for_repository(&self.app.env, &repository, store.root()).await?;
        let has_moved = git.head_commit().await?.as_deref() != Some(start_commit);
        let can_move_back = has_moved && !store.has_lost_start_commit().await?;
        Ok(can_move_back.then(|| start_commit.to_owned()))
    }
}

/// Returns the paths of the work tree's files that differ between two checkpoints, in order.
fn changed_paths(before: &Checkpoint, after: &Checkpoint) -> Vec<FilePath> {
    before.work_tree_changes_to(after).into_iter().map(|change| change.path).collect()
}

fn to_strings(paths: &[FilePath]) -> Vec<String> {
    paths.iter().map(|path| path.to_string_lossy().into_owned()).collect()
}
