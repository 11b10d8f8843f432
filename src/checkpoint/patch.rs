//! Has Git show the differences between two checkpoints.

use std::path::Path;

use super::file_path::FilePath;
use super::snapshot::Checkpoint;
use super::store::CheckpointStore;
use crate::error::Result;
use crate::sys::fs;
use crate::sys::git::{self, GitRunner, Repository};

/// The attributes that keep Git from converting the content of any file.
const NO_CONVERSION_ATTRIBUTES: &[u8] = b"* -text -filter -ident -working-tree-encoding\n";

/// The form in which differences are shown.
#[derive(Clone, Copy)]
pub enum PatchFormat {
    /// A patch for a person, which only names the binary files.
    Text,
    /// A patch that `git apply` can apply in full.
    Binary,
    /// The number of changed lines in each file.
    Stat,
}

impl CheckpointStore {
    /// Returns the differences in the work tree from `before` to `after`.
    pub async fn patch(
        &self,
        before: &Checkpoint,
        after: &Checkpoint,
        format: PatchFormat,
    ) -> Result<Vec<u8>> {
        let changes = before.work_tree_changes_to(after);
        let paths: Vec<FilePath> = changes.into_iter().map(|change| change.path).collect();
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        // Both versions go into a repository of their own, so that the user's gains no objects.
        let scratch_dir = self.scratch_dir()?;
        let git_dir = scratch_dir.path();
        git::run(&self.env, git_dir, &["init", "--quiet", "--bare", "--template="], u64::MAX)
            .await?;
        fs::create_private_dir(&git_dir.join("info"))?;
        fs::write_atomic(&git_dir.join("info/attributes"), NO_CONVERSION_ATTRIBUTES)?;
        let repository = Repository {
            root: git_dir.to_owned(),
            git_dir: git_dir.to_owned(),
            common_dir: git_dir.to_owned(),
        };
        let old_tree = self.write_tree(&repository, before, &paths).await?;
        let new_tree = self.write_tree(&repository, after, &paths).await?;

        let format_option = match format {
            PatchFormat::Text => "--patch",
            PatchFormat::Binary => "--binary",
            PatchFormat::Stat => "--stat",
        };
        let git =
            GitRunner::with_work_tree(&self.env, &repository, git_dir, &git_dir.join("index"))
                .await?;
        let args = [
            "-c",
            "core.quotePath=false",
            "diff-tree",
            "-r",
            "--find-renames",
            format_option,
            &old_tree,
            &new_tree,
        ];
        git.run(&args).await
    }

    /// Stores the files that `checkpoint` has at `paths` in `repository`, and returns their tree.
    async fn write_tree(
        &self,
        repository: &Repository,
        checkpoint: &Checkpoint,
        paths: &[FilePath],
    ) -> Result<String> {
        let export_dir = self.export(checkpoint, paths).await?;
        let index_dir = self.scratch_dir()?;
        let index_file = index_dir.path().join("index");
        let git = GitRunner::with_work_tree(&self.env, repository, export_dir.path(), &index_file)
            .await?;

        let is_exported = |path: &&Path| {
            let metadata = export_dir.path().join(path).symlink_metadata();
            checkpoint.files.contains_key(&FilePath::from(*path)) && metadata.is_ok()
        };
        let exported_paths: Vec<&Path> =
            paths.iter().map(AsRef::as_ref).filter(is_exported).collect();
        git.run_for_paths(&["update-index", "--add"], &exported_paths).await?;
        Ok(git.first_line(&["write-tree"]).await?.unwrap_or_default())
    }
}
