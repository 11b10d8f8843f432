//! Takes a run's changes back, and brings them back again.
//!
//! Each undo saves the files as they are, and puts in their place what the undo before it has saved.
//! The first one puts back the start. Nothing is therefore ever lost by one.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::StoredRun;
use crate::checkpoint::{CaptureOptions, Checkpoint, CheckpointStore, FilePath};
use crate::error::Result;
use crate::pipeline::run_dir::checkpoints::UNDO_NAME;
use crate::pipeline::run_dir::{self, RunDir, record};
use crate::sys::fs;
use crate::sys::git::{GitRunner, Repository};

/// What the last undo has left for the next one.
#[derive(Serialize, Deserialize)]
pub(super) struct UndoState {
    /// Whether the run's changes are taken back now.
    pub is_undone: bool,
    /// The name of the checkpoint from just before that undo.
    saved_checkpoint: String,
}

/// What an undo has done.
#[derive(Serialize)]
pub struct UndoResult {
    pub id: String,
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
        let end = self.end_checkpoint(&mut self.require_checkpoints()?).await?;
        let run_dir = RunDir::lock(&self.app)?;
        let mut store = self.require_checkpoints()?;
        let last_undo = store.load_state::<UndoState>(UNDO_NAME)?;
        let saved =
            last_undo.as_ref().map(|undo| store.load(&undo.saved_checkpoint)).transpose()?;
        let target = saved.flatten().unwrap_or_else(|| store.start().clone());
        let is_undone = !last_undo.is_some_and(|undo| undo.is_undone);

        let current = store.capture(&end, CaptureOptions::WORK_TREE).await?;
        let mut paths = changed_paths(store.start(), &end);
        let differing_paths = changed_paths(&current, &target);
        paths.retain(|path| differing_paths.binary_search(path).is_ok());
        let mut edited_paths =
            changed_paths(if is_undone { &end } else { store.start() }, &current);
        edited_paths.retain(|path| paths.binary_search(path).is_ok());

        // This is saved first, so that an undo that is killed halfway can be reversed too.
        let undo_id = record::new_run_id()?;
        let saved_checkpoint = format!("before-undo-{undo_id}");
        store.save(&saved_checkpoint, &current)?;
        store.save_state(UNDO_NAME, &UndoState { is_undone, saved_checkpoint })?;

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
        paths.retain(|path| lost_paths.binary_search(path).is_err());
        Ok(UndoResult {
            id: self.record.id.clone(),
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
        Ok(has_moved.then(|| start_commit.to_owned()))
    }
}

/// Returns the paths of the work tree's files that differ between two checkpoints, in order.
fn changed_paths(before: &Checkpoint, after: &Checkpoint) -> Vec<FilePath> {
    before.work_tree_changes_to(after).into_iter().map(|change| change.path).collect()
}

fn to_strings(paths: &[FilePath]) -> Vec<String> {
    paths.iter().map(|path| path.to_string_lossy().into_owned()).collect()
}
