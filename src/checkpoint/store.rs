//! Keeps the checkpoints of one run in a folder.
//!
//! ```text
//! start.json                the first checkpoint, with all that the others have in common
//! NAME.json                 a later checkpoint, as its differences from the first
//! contents, contents.json   the pack, which has the copied contents
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::committed::StartCommit;
use super::file_path::FilePath;
use super::listing::Coverage;
use super::pack::Pack;
use super::snapshot::{Checkpoint, FileState};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{GitRunner, Repository};

const START_NAME: &str = "start";

/// The checkpoints of one run.
pub struct CheckpointStore {
    pub(super) env: Env,
    pub(super) dir: PathBuf,
    pub(super) origin: Origin,
    pub(super) pack: Pack,
}

/// The state in which the run found its work tree.
#[derive(Serialize, Deserialize)]
pub(super) struct Origin {
    pub coverage: Coverage,
    /// The files and folders that were left out of the work tree.
    pub ignored: BTreeSet<FilePath>,
    /// Whether Git was asked which files were committed. If not, any of them may have been.
    pub has_asked_git: bool,
    /// The commits of the repository and its submodules. Each comes before those nested in it.
    pub commits: Vec<StartCommit>,
    pub checkpoint: Checkpoint,
}

/// The stored form of a later checkpoint.
#[derive(Serialize, Deserialize)]
struct Delta {
    /// The files that are not exactly as in the first checkpoint. `None` is a file that is gone.
    files: BTreeMap<FilePath, Option<FileState>>,
}

impl CheckpointStore {
    /// Opens the checkpoints in `dir`. Returns `None` if the first one was never completed.
    pub fn open(env: &Env, dir: &Path) -> Result<Option<Self>> {
        let Some(origin) = read_json(dir, START_NAME)? else { return Ok(None) };
        Ok(Some(Self { env: env.clone(), dir: dir.to_owned(), origin, pack: Pack::open(dir)? }))
    }

    /// Returns the absolute path to which the paths in checkpoints are relative.
    pub fn root(&self) -> &Path {
        &self.origin.coverage.root
    }

    /// Returns whether the checkpoints hold the work tree, and not only files that were asked for.
    pub fn has_work_tree(&self) -> bool {
        self.origin.coverage.has_work_tree
    }

    /// Returns whether it is known which files were uncommitted at the start.
    pub fn knows_uncommitted_files(&self) -> bool {
        self.origin.has_asked_git
    }

    /// Returns the first checkpoint.
    pub fn start(&self) -> &Checkpoint {
        &self.origin.checkpoint
    }

    /// Returns the commit that the outermost repository had checked out at the start.
    pub fn start_commit(&self) -> Option<&str> {
        let outermost = self.origin.commits.first()?;
        self.root().starts_with(&outermost.root).then_some(&outermost.commit)
    }

    /// Returns whether the repository no longer has the commit that was checked out at the start.
    pub async fn has_lost_start_commit(&self) -> Result<bool> {
        let Some(commit) = self.start_commit() else { return Ok(false) };
        let Some(repository) = Repository::discover(self.root()) else { return Ok(true) };
        if repository.read_head_commit().as_deref() == Some(commit) {
            return Ok(false);
        }
        let git = GitRunner::for_repository(&self.env, &repository, &repository.root).await?;
        Ok(git.resolve_commit(commit).await?.is_none())
    }

    /// Leaves `paths` out of the work tree from now on, unless they are part of it already.
    pub fn exclude(&mut self, paths: impl IntoIterator<Item = FilePath>) {
        self.origin.coverage.excluded.extend(paths);
    }

    /// Returns the files and folders that were left out of the work tree at the start.
    pub fn ignored_at_start(&self) -> &BTreeSet<FilePath> {
        &self.origin.ignored
    }

    /// Returns the ignored files and folders that `checkpoint` has found, and that are new.
    pub fn newly_ignored<'a>(
        &'a self,
        checkpoint: &'a Checkpoint,
    ) -> impl Iterator<Item = &'a FilePath> {
        let new_paths = checkpoint.ignored.difference(&self.origin.ignored);
        new_paths.filter(|path| !self.origin.coverage.excluded.contains(path))
    }

    /// Makes the first checkpoint have the files at `paths` as they are in `checkpoint`, so that
    /// they no longer count as changed.
    pub fn amend_start(&mut self, checkpoint: &Checkpoint, paths: Vec<FilePath>) -> Result<()> {
        let start_files = &mut self.origin.checkpoint.files;
        for path in paths {
            match checkpoint.files.get(&path) {
                Some(file) => start_files.insert(path, file.clone()),
                None => start_files.remove(&path),
            };
        }
        self.save_start()
    }

    /// Saves the first checkpoint, after which [`Self::open`] finds this store.
    pub fn save_start(&mut self) -> Result<()> {
        self.pack.sync()?;
        write_json(&self.dir, START_NAME, &self.origin)
    }

    /// Saves the first checkpoint like [`Self::save_start`], but does not wait for the disk.
    pub(super) fn save_start_unsynced(&self) -> Result<()> {
        self.pack.save_index_unsynced()?;
        self.save_state_unsynced(START_NAME, &self.origin)
    }

    /// Saves `state` like [`Self::save_state`], but neither atomically nor waiting for the disk.
    pub fn save_state_unsynced(&self, name: &str, state: &impl Serialize) -> Result<()> {
        let path = json_path(&self.dir, name);
        std::fs::write(&path, serde_json::to_vec(state)?).io_context("write", &path)
    }

    /// Saves `checkpoint` under `name`, in place of any earlier one of that name.
    pub fn save(&mut self, name: &str, checkpoint: &Checkpoint) -> Result<()> {
        self.pack.sync()?;
        let pairs = self.start().pair_files_with(checkpoint);
        let differing = pairs.filter(|(_, at_start, now)| at_start != now);
        let files = differing.map(|(path, _, now)| (path.clone(), now.cloned())).collect();
        write_json(&self.dir, name, &Delta { files })
    }

    /// Returns the checkpoint that was saved under `name`, if there is one.
    pub fn load(&self, name: &str) -> Result<Option<Checkpoint>> {
        let Some(Delta { files }) = read_json(&self.dir, name)? else { return Ok(None) };
        let mut checkpoint = self.start().clone();
        for (path, file) in files {
            match file {
                Some(file) => checkpoint.files.insert(path, file),
                None => checkpoint.files.remove(&path),
            };
        }
        Ok(Some(checkpoint))
    }

    /// Saves the caller's own `state` beside the checkpoints. `name` must not be a checkpoint's.
    pub fn save_state(&self, name: &str, state: &impl Serialize) -> Result<()> {
        write_json(&self.dir, name, state)
    }

    /// Returns whether anything is saved under `name` in `dir`, without opening the store.
    pub fn has_saved(dir: &Path, name: &str) -> bool {
        json_path(dir, name).exists()
    }

    /// Returns the state that was saved under `name`, if there is any.
    pub fn load_state<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        read_json(&self.dir, name)
    }

    /// Removes the checkpoint or the state that was saved under `name`, if there is one.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = json_path(&self.dir, name);
        if path.exists() {
            fs::remove(&path)?;
        }
        Ok(())
    }

    /// Creates a private folder that is removed when it is dropped.
    pub(super) fn scratch_dir(&self) -> Result<TempDir> {
        TempDir::with_prefix_in("scratch-", &self.dir).io_context("write to", &self.dir)
    }

    /// Groups `paths` by the repository that each is in, and makes them relative to that.
    pub(super) fn group_by_commit<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a FilePath>,
    ) -> Vec<(&StartCommit, Vec<(&'a FilePath, PathBuf)>)> {
        let mut groups: Vec<_> =
            self.origin.commits.iter().map(|commit| (commit, Vec::new())).collect();
        for path in paths {
            let full_path = self.root().join(path);
            for (commit, members) in groups.iter_mut().rev() {
                if let Ok(path_in_repository) = full_path.strip_prefix(&commit.root) {
                    members.push((path, path_in_repository.to_owned()));
                    break;
                }
            }
        }
        groups.retain(|(_, members)| !members.is_empty());
        groups
    }
}

fn json_path(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.json"))
}

fn write_json(dir: &Path, name: &str, value: &impl Serialize) -> Result<()> {
    fs::write_atomic(&json_path(dir, name), &serde_json::to_vec(value)?)
}

fn read_json<T: DeserializeOwned>(dir: &Path, name: &str) -> Result<Option<T>> {
    let path = json_path(dir, name);
    let Some(json) = fs::read_if_exists(&path, limits::RUN_RECORD_BYTES)? else { return Ok(None) };
    serde_json::from_slice(&json).map(Some).map_err(|error| {
        let hint = format!("remove {} to go on without this run's checkpoints", dir.display());
        Error::from(error).with_context(path.display()).hint(hint)
    })
}
