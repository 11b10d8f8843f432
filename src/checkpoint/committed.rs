//! Asks Git which files are just as they were committed, and gets those files back from it.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::file_path::FilePath;
use crate::error::{IoContext, Result};
use crate::sys::env::Env;
use crate::sys::git::{GitRunner, Repository};

/// The start of a `git ls-files --stage -v` entry for a regular file that Git checks for changes.
const ORDINARY_FILE_PREFIX: &[u8] = b"H 100";
/// The length of the two status letters and the space before a path in `git status --porcelain`.
const STATUS_PREFIX_BYTES: usize = 3;

/// A repository, and the commit that it had checked out at the start. Its methods take and return
/// paths that are relative to `root`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct StartCommit {
    /// The absolute path of the work tree, which may be a submodule's.
    pub root: FilePath,
    git_dir: FilePath,
    pub commit: String,
}

/// A file in a repository's index.
pub(super) struct TrackedFile {
    pub path: FilePath,
    /// The id of the file's content, if neither the index nor the file differs from the commit.
    pub unchanged_blob: Option<String>,
}

/// Returns the commit of `repository`, unless it has none yet, and the files that it tracks.
pub(super) async fn read_repository(
    env: &Env,
    repository: &Repository,
) -> Result<(Option<StartCommit>, Vec<TrackedFile>)> {
    let Some(git) = GitRunner::open(env, &repository.root).await? else {
        return Ok((None, Vec::new()));
    };
    let list_changed = [
        "status",
        "--porcelain",
        "-z",
        "--untracked-files=no",
        "--no-renames",
        "--ignore-submodules=all",
    ];
    let (commit, index, status) = tokio::try_join!(
        git.head_commit(),
        git.run(&["ls-files", "-z", "--stage", "-v"]),
        git.run(&list_changed),
    )?;
    let changed_paths: HashSet<&[u8]> =
        split_entries(&status).filter_map(|entry| entry.get(STATUS_PREFIX_BYTES..)).collect();

    let mut files = Vec::new();
    for entry in split_entries(&index) {
        // An entry is a tag, a mode, a blob's id and a stage, and then a tab and the path.
        let Some(tab) = entry.iter().position(|byte| *byte == b'\t') else { continue };
        let path = &entry[tab + 1..];
        let is_unchanged = entry.starts_with(ORDINARY_FILE_PREFIX) && !changed_paths.contains(path);
        let blob = entry[..tab].split(|byte| *byte == b' ').nth(2).filter(|_| is_unchanged);
        let unchanged_blob = blob.map(|id| String::from_utf8_lossy(id).into_owned());
        files.push(TrackedFile { path: path.into(), unchanged_blob });
    }
    let root = repository.root.clone().into();
    let git_dir = repository.git_dir.canonicalize().io_context("read", &repository.git_dir)?.into();
    Ok((commit.map(|commit| StartCommit { root, git_dir, commit }), files))
}

fn split_entries(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
}

impl StartCommit {
    /// Returns whether Git still has the commit. An agent may have deleted the whole repository.
    pub async fn exists(&self, env: &Env, scratch_dir: &Path) -> Result<bool> {
        if !self.git_dir.join("HEAD").exists() {
            return Ok(false);
        }
        let git = self.git(env, scratch_dir, scratch_dir).await?;
        Ok(git.resolve_commit(&self.commit).await?.is_some())
    }

    /// Returns those of `files` whose content in the work tree is the blob that is paired with them.
    pub async fn files_matching_blobs<'a>(
        &self,
        env: &Env,
        scratch_dir: &Path,
        mut files: Vec<(&'a Path, &str)>,
    ) -> Result<Vec<&'a Path>> {
        let mut matching = Vec::new();
        if !self.git_dir.join("HEAD").exists() {
            return Ok(matching);
        }
        let git = self.git(env, &self.root, scratch_dir).await?;
        // Git leaves the line endings of a file alone if it was committed with CRLF, which
        // `hash-object` cannot know. So a file is compared both with and without conversion.
        for args in [&["hash-object"][..], &["hash-object", "--no-filters"]] {
            let paths: Vec<&Path> = files.iter().map(|(path, _)| *path).collect();
            let output = git.run_for_paths(args, &paths).await?;
            let mut ids = output.split(|byte| *byte == b'\n');
            files.retain(|(path, blob)| {
                let is_match = ids.next() == Some(blob.as_bytes());
                if is_match {
                    matching.push(*path);
                }
                !is_match
            });
        }
        Ok(matching)
    }

    /// Writes the commit's version of each of `paths` under `destination`, as a checkout would.
    /// A path that the commit does not have is passed over.
    pub async fn check_out(
        &self,
        env: &Env,
        scratch_dir: &Path,
        paths: &[&Path],
        destination: &Path,
    ) -> Result<()> {
        std::fs::create_dir_all(destination).io_context("create", destination)?;
        let git = self.git(env, destination, scratch_dir).await?;
        let list_args = ["--literal-pathspecs", "ls-tree", "-r", "-z", "--name-only", &self.commit];
        let listing = git.run_for_paths(&list_args, paths).await?;
        let committed_paths: HashSet<&[u8]> = split_entries(&listing).collect();
        let mut paths = paths.to_vec();
        paths.retain(|path| committed_paths.contains(path.as_os_str().as_bytes()));
        if paths.is_empty() {
            return Ok(());
        }

        // The whole tree is read, because any of its `.gitattributes` files may apply.
        git.run(&["read-tree", "--no-recurse-submodules", &self.commit]).await?;
        git.run_for_paths(&["checkout-index", "--force"], &paths).await?;
        Ok(())
    }

    /// Returns a runner for this repository that works in `work_tree`, with an index of its own.
    async fn git<'a>(
        &self,
        env: &'a Env,
        work_tree: &'a Path,
        scratch_dir: &Path,
    ) -> Result<GitRunner<'a>> {
        let git_dir = self.git_dir.to_path_buf();
        // A submodule's own folder may be gone, and only the owner of this one is looked at.
        let repository = Repository { root: git_dir.clone(), common_dir: git_dir.clone(), git_dir };
        GitRunner::with_work_tree(env, &repository, work_tree, &scratch_dir.join("index")).await
    }
}
