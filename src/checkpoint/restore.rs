//! Gets files back from a checkpoint, into a folder of their own or into the work tree.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use tempfile::TempDir;

use super::file_path::FilePath;
use super::snapshot::{Checkpoint, Content};
use super::store::CheckpointStore;
use crate::error::{IoContext, Result};
use crate::sys::fs;

impl CheckpointStore {
    /// Writes the files that `checkpoint` has at `paths` into a new temporary folder. A file is
    /// missing there if its content was not saved, or if Git no longer has it.
    pub async fn export(&self, checkpoint: &Checkpoint, paths: &[FilePath]) -> Result<TempDir> {
        let committed_paths: Vec<_> =
            paths.iter().filter(|path| checkpoint.is_committed(path)).cloned().collect();
        let export_dir = self.export_committed(&committed_paths).await?;
        self.complete_export(checkpoint, paths, export_dir)
    }

    /// Does the same as [`Self::export`] for a checkpoint that refers to no committed file.
    pub fn export_copies(&self, checkpoint: &Checkpoint, paths: &[FilePath]) -> Result<TempDir> {
        self.complete_export(checkpoint, paths, self.scratch_dir()?)
    }

    /// Adds the copied files to an `export_dir` that has the committed ones, and sets all modes.
    fn complete_export(
        &self,
        checkpoint: &Checkpoint,
        paths: &[FilePath],
        export_dir: TempDir,
    ) -> Result<TempDir> {
        for path in paths {
            let Some(file) = checkpoint.files.get(path) else { continue };
            let destination = export_dir.path().join(path);
            fs::create_private_dir(&destination.with_file_name(""))?;
            let written = match &file.content {
                Content::Committed(_) if destination.is_file() => {
                    match_line_endings(&destination, file.stat.size)
                }
                Content::Packed { offset, length } => {
                    self.pack.extract(*offset, *length, &destination)
                }
                Content::Link(target) => symlink(target, &destination),
                Content::Committed(_) | Content::NotSaved => continue,
            };
            written.io_context("read the checkpoint's copy of", path)?;
            if !file.stat.is_symlink() {
                let permissions = Permissions::from_mode(file.stat.permission_bits());
                std::fs::set_permissions(&destination, permissions).io_context("write", path)?;
            }
        }
        Ok(export_dir)
    }

    /// Writes the files at `paths`, as they were in the commit at the start, into a new temporary
    /// folder. A file that was not in that commit is missing there.
    pub async fn export_committed(&self, paths: &[FilePath]) -> Result<TempDir> {
        let export_dir = self.scratch_dir()?;
        for (commit, members) in self.group_by_commit(paths) {
            let scratch_dir = self.scratch_dir()?;
            let scratch_dir = scratch_dir.path();
            if !commit.exists(&self.env, scratch_dir).await? {
                continue;
            }
            let checkout_dir = scratch_dir.join("files");
            let inner_paths: Vec<&Path> =
                members.iter().map(|(_, inner)| inner.as_path()).collect();
            commit.check_out(&self.env, scratch_dir, &inner_paths, &checkout_dir).await?;
            for (path, path_in_repository) in &members {
                let source = checkout_dir.join(path_in_repository);
                if source.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
                    fs::move_path(&source, &export_dir.path().join(path))?;
                }
            }
        }
        Ok(export_dir)
    }

    /// Makes the work tree's files at `paths` as they are in `checkpoint`, and removes those that
    /// it does not have. Returns the paths that stay as they are, because their content is lost.
    ///
    /// This deletes nothing itself. It calls `move_away` with the absolute path of whatever is in
    /// the way, which may be a folder where a file belongs, or a symlink where a folder belongs.
    pub async fn restore(
        &self,
        checkpoint: &Checkpoint,
        paths: &[FilePath],
        move_away: impl FnMut(&Path) -> Result<()>,
    ) -> Result<Vec<FilePath>> {
        // The files are fetched first, so that a failure there leaves the work tree as it is.
        let export_dir = self.export(checkpoint, paths).await?;
        self.put_in_place(checkpoint, paths, export_dir.path(), move_away)
    }

    /// Does the same as [`Self::restore`], with files that have been exported to `export_dir`.
    pub fn put_in_place(
        &self,
        checkpoint: &Checkpoint,
        paths: &[FilePath],
        export_dir: &Path,
        mut move_away: impl FnMut(&Path) -> Result<()>,
    ) -> Result<Vec<FilePath>> {
        let (kept_paths, removed_paths): (Vec<_>, Vec<_>) =
            paths.iter().partition(|path| checkpoint.files.contains_key(path));
        for path in removed_paths {
            let full_path = self.root().join(path);
            let is_file = full_path.symlink_metadata().is_ok_and(|metadata| !metadata.is_dir());
            if is_file && self.find_obstacle_above(path).is_none() {
                move_away(&full_path)?;
                self.remove_empty_parents(path);
            }
        }

        let mut lost_paths = Vec::new();
        for path in kept_paths {
            let source = export_dir.join(path);
            if source.symlink_metadata().is_err() {
                lost_paths.push(path.clone());
                continue;
            }
            if let Some(obstacle) = self.find_obstacle_above(path) {
                move_away(&self.root().join(obstacle))?;
            }
            let destination = self.root().join(path);
            if destination.symlink_metadata().is_ok() {
                move_away(&destination)?;
            }
            fs::move_path(&source, &destination)?;
        }
        Ok(lost_paths)
    }

    /// Returns the outermost parent of `path` that exists but is not a folder, such as a symlink.
    fn find_obstacle_above<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let is_obstacle = |parent: &&Path| {
            self.root().join(parent).symlink_metadata().is_ok_and(|metadata| !metadata.is_dir())
        };
        path.ancestors().skip(1).filter(is_obstacle).last()
    }

    /// Removes the folders above `path` that are empty now. As in Git, a checkpoint has no folders.
    fn remove_empty_parents(&self, path: &Path) {
        for parent in path.ancestors().skip(1).take_while(|parent| *parent != Path::new("")) {
            let dir = self.root().join(parent);
            let is_current_dir = self.env.cwd().is_ok_and(|cwd| cwd == dir);
            if is_current_dir || std::fs::remove_dir(dir).is_err() {
                return;
            }
        }
    }
}

/// Gives a checked-out file the line endings that it had, which its original size reveals. Git may
/// consider a file unchanged although a checkout would give it other line endings.
fn match_line_endings(path: &Path, original_size: u64) -> std::io::Result<()> {
    if path.metadata()?.len() == original_size {
        return Ok(());
    }
    let content = std::fs::read(path)?;
    let lines = content.split(|byte| *byte == b'\n');
    let lines: Vec<&[u8]> = lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line)).collect();
    for line_ending in [b"\n".as_slice(), b"\r\n"] {
        let converted = lines.join(line_ending);
        if converted.len() as u64 == original_size {
            return std::fs::write(path, converted);
        }
    }
    Ok(())
}
