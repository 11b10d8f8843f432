//! Takes a snapshot of the read-only files before an attempt, and undoes changes to them after it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{ReadOnlyRules, RunDir};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::sys::fs;

/// The file in a snapshot's directory that holds the serialized [`ReadOnlySnapshot`].
const MANIFEST_FILE: &str = "snapshot.json";
/// The subdirectory of a snapshot's directory that holds the copies of the files.
const ORIGINALS_DIR: &str = "originals";
/// The standard file with which a tool marks a directory as a cache.
const CACHE_MARKER_FILE: &str = "CACHEDIR.TAG";

/// The state of the read-only paths before an attempt.
///
/// It is saved to disk, so that the paths can still be checked after the run has been killed.
#[derive(Serialize, Deserialize)]
pub struct ReadOnlySnapshot {
    rules: ReadOnlyRules,
    /// The directory, outside the project, that holds the manifest and the copies of the files.
    #[serde(skip)]
    folder: PathBuf,
    /// The original state of each path. The entries are sorted by path, so a directory comes before
    /// its contents. Paths are stored as `OsString`, because they need not be valid UTF-8.
    entries: Vec<(OsString, OriginalState)>,
}

/// The state of one path when the snapshot was taken.
#[derive(Serialize, Deserialize)]
enum OriginalState {
    /// A regular file, whose content is copied to [`ORIGINALS_DIR`].
    File { mode: u32 },
    /// A symlink with this target.
    Link(OsString),
    /// A directory that contains something read-only.
    Folder,
}

impl ReadOnlySnapshot {
    /// Takes and saves a snapshot of the paths that `rules` cover. Returns `None` if the stage has
    /// no read-only paths.
    pub fn take(rules: &ReadOnlyRules, run_dir: &RunDir, run_id: &str) -> Result<Option<Self>> {
        if rules.is_empty() {
            return Ok(None);
        }
        let folder = run_dir.data_dir.join(run_id);
        let mut states = BTreeMap::new();
        for path in rules.covered_files(|_| true)? {
            let copy_path = folder.join(ORIGINALS_DIR).join(&path);
            let state = capture_file(&run_dir.root.join(&path), &copy_path)?;
            for parent in path.ancestors().skip(1) {
                states.insert(parent.to_owned(), OriginalState::Folder);
            }
            states.insert(path, state);
        }
        let entries = states.into_iter().map(|(path, state)| (path.into(), state)).collect();
        let snapshot = Self { rules: rules.clone(), folder, entries };

        fs::create_private_dir(&snapshot.folder)?;
        let manifest = serde_json::to_vec(&snapshot)?;
        fs::write_atomic(&snapshot.folder.join(MANIFEST_FILE), &manifest)?;
        Ok(Some(snapshot))
    }

    /// Compares the project with the snapshot that a killed attempt of the given run left behind.
    ///
    /// Returns the changed paths and the directory that holds their originals. It restores nothing,
    /// because the user may have made these changes after the kill. If nothing has changed, it
    /// removes the snapshot and returns `None`.
    pub fn changes_since_killed_attempt(
        run_id: &str,
        run_dir: &RunDir,
    ) -> Result<Option<(Vec<PathBuf>, PathBuf)>> {
        let folder = run_dir.data_dir.join(run_id);
        if let Some(snapshot) = Self::load(&folder)? {
            let mut changed: Vec<_> = snapshot
                .entries()
                .filter(|(path, state)| snapshot.has_changed(path, state))
                .map(|(path, _state)| path.to_owned())
                .collect();
            changed.extend(snapshot.added_files()?);
            if !changed.is_empty() {
                return Ok(Some((changed, folder.join(ORIGINALS_DIR))));
            }
        }
        if folder.exists() {
            fs::remove(&folder)?;
        }
        Ok(None)
    }

    /// Loads the snapshot that is saved in `folder`, if there is one.
    fn load(folder: &Path) -> Result<Option<Self>> {
        let manifest_path = folder.join(MANIFEST_FILE);
        let Some(json) = fs::read_if_exists(&manifest_path, limits::RUN_RECORD_BYTES)? else {
            return Ok(None);
        };
        let stored: Self = serde_json::from_slice(&json).map_err(|error| {
            let hint = format!(
                "check the read-only paths against the originals beside it, and remove {}",
                folder.display()
            );
            Error::from(error).with_context(manifest_path.display()).hint(hint)
        })?;
        Ok(Some(Self { folder: folder.to_owned(), ..stored }))
    }

    /// Undoes all changes to read-only paths, removes the snapshot, and returns the changed paths.
    ///
    /// The agent's versions of the files are moved into `rejected_dir`.
    pub fn restore(self, run_dir: &RunDir, rejected_dir: &Path) -> Result<Vec<PathBuf>> {
        let hint = format!(
            "put the read-only paths back yourself; the originals are in {}",
            self.folder.join(ORIGINALS_DIR).display()
        );
        let changed = self.undo_changes(run_dir, rejected_dir).map_err(|error| error.hint(hint))?;
        fs::remove(&self.folder)?;
        Ok(changed)
    }

    fn undo_changes(&self, run_dir: &RunDir, rejected_dir: &Path) -> Result<Vec<PathBuf>> {
        let mut changed = Vec::new();
        // Each path is compared only after its parent directory has been restored. So if the agent
        // has replaced a directory with a symlink, that symlink is never followed.
        for (path, state) in self.entries() {
            if self.has_changed(path, state) {
                move_to_rejected_dir(run_dir, path, rejected_dir)?;
                self.recreate(run_dir, path, state).io_context("put back", path)?;
                changed.push(path.to_owned());
            }
        }
        for path in self.added_files()? {
            move_to_rejected_dir(run_dir, &path, rejected_dir)?;
            changed.push(path);
        }
        Ok(changed)
    }

    /// Creates the original file, symlink or directory at `path`, which has to be unoccupied.
    fn recreate(
        &self,
        run_dir: &RunDir,
        path: &Path,
        state: &OriginalState,
    ) -> std::io::Result<()> {
        let full_path = run_dir.root.join(path);
        match state {
            OriginalState::File { .. } => {
                std::fs::copy(self.original_copy_path(path), full_path)?;
                Ok(())
            }
            OriginalState::Link(target) => symlink(target, full_path),
            OriginalState::Folder => std::fs::create_dir(full_path),
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&Path, &OriginalState)> {
        self.entries.iter().map(|(path, state)| (Path::new(path), state))
    }

    fn original_copy_path(&self, path: &Path) -> PathBuf {
        self.folder.join(ORIGINALS_DIR).join(path)
    }

    /// Returns whether `path` differs from its original state or cannot be read.
    fn has_changed(&self, path: &Path, original: &OriginalState) -> bool {
        let full_path = self.rules.root.join(path);
        let metadata = full_path.symlink_metadata();
        let is_unchanged = match original {
            OriginalState::File { mode } => {
                metadata.is_ok_and(|metadata| metadata.permissions().mode() == *mode)
                    && have_same_bytes(&full_path, &self.original_copy_path(path)).unwrap_or(false)
            }
            OriginalState::Link(target) => full_path
                .read_link()
                .is_ok_and(|current_target| current_target == Path::new(target)),
            OriginalState::Folder => metadata.is_ok_and(|metadata| metadata.is_dir()),
        };
        !is_unchanged
    }

    /// Returns the covered files and symlinks that are not in the snapshot. It omits those in a new
    /// directory that is marked as a cache.
    fn added_files(&self) -> Result<Vec<PathBuf>> {
        let originals: BTreeMap<_, _> = self.entries().collect();
        let is_new_cache_dir = |dir: &Path| {
            !originals.contains_key(dir)
                && self.rules.root.join(dir).join(CACHE_MARKER_FILE).exists()
        };
        let files = self.rules.covered_files(|dir| !is_new_cache_dir(dir))?;
        Ok(files.into_iter().filter(|path| !originals.contains_key(path.as_path())).collect())
    }
}

/// Returns the state of the file or symlink at `full_path`. A file is also copied to `copy_path`.
fn capture_file(full_path: &Path, copy_path: &Path) -> Result<OriginalState> {
    if let Ok(target) = full_path.read_link() {
        return Ok(OriginalState::Link(target.into()));
    }
    fs::create_private_dir(&copy_path.with_file_name(""))?;
    std::fs::copy(full_path, copy_path).io_context("take a snapshot of", full_path)?;
    let metadata = full_path.metadata().io_context("take a snapshot of", full_path)?;
    Ok(OriginalState::File { mode: metadata.permissions().mode() })
}

/// Moves whatever is at `path` in the project, if anything, to the same path under `rejected_dir`.
fn move_to_rejected_dir(run_dir: &RunDir, path: &Path, rejected_dir: &Path) -> Result<()> {
    let source = run_dir.root.join(path);
    if source.symlink_metadata().is_err() {
        return Ok(());
    }
    let destination = run_dir.prepare_file_path(rejected_dir.join(path))?;
    std::fs::rename(source, destination).io_context("move", path)
}

/// Compares two files chunk by chunk, so that neither has to fit in memory.
fn have_same_bytes(left_path: &Path, right_path: &Path) -> std::io::Result<bool> {
    let mut left = BufReader::new(File::open(left_path)?);
    let mut right = BufReader::new(File::open(right_path)?);
    loop {
        let left_chunk = left.fill_buf()?;
        let right_chunk = right.fill_buf()?;
        let length = left_chunk.len().min(right_chunk.len());
        if length == 0 {
            return Ok(left_chunk.is_empty() && right_chunk.is_empty());
        }
        if left_chunk[..length] != right_chunk[..length] {
            return Ok(false);
        }
        left.consume(length);
        right.consume(length);
    }
}
