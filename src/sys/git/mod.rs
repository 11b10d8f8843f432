//! Finds a Git checkout and its origin from the files alone.
//!
//! Running `git` would slow every launch, and fails where Git is absent or distrusts the
//! folder's owner, as it often does in containers.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

mod runner;

pub use self::runner::{GitRunner, run};
use crate::error::{Error, Result};

/// What a Git hook or alias passes down, and would turn our commands on the user's repository.
const REPOSITORY_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
];

#[derive(Debug, Clone)]
pub struct Repository {
    /// The top of this work tree.
    pub root: PathBuf,
    /// This work tree's own Git directory.
    pub git_dir: PathBuf,
    /// The Git directory that all worktrees share.
    pub common_dir: PathBuf,
}

impl Repository {
    /// The repository that holds `folder`.
    pub fn discover(folder: &Path) -> Option<Self> {
        folder.ancestors().find_map(Self::open)
    }

    /// The work tree or bare repository whose top is `root`.
    pub fn open(root: &Path) -> Option<Self> {
        let dot_git = root.join(".git");
        let git_dir = if dot_git.is_dir() {
            dot_git
        } else if dot_git.is_file() {
            follow(&dot_git, "gitdir: ")?
        } else {
            root.join("objects").is_dir().then(|| root.to_owned())?
        };
        if !git_dir.join("HEAD").exists() {
            return None;
        }
        let common_dir = follow(&git_dir.join("commondir"), "").unwrap_or(git_dir.clone());
        Some(Self { root: root.to_owned(), git_dir, common_dir: common_dir.canonicalize().ok()? })
    }

    /// The top of the main work tree, or the Git directory if it stands alone.
    pub fn main_worktree_dir(&self) -> &Path {
        let parent = self.common_dir.parent().filter(|_| self.common_dir.ends_with(".git"));
        parent.unwrap_or(&self.common_dir)
    }

    /// The ignore rules that are not committed.
    pub fn excludes_file(&self) -> PathBuf {
        self.common_dir.join("info/exclude")
    }

    /// The address of `origin` as configured, which may hold credentials.
    pub fn origin_url(&self) -> Result<Option<String>> {
        let path = self.common_dir.join("config");
        if !path.exists() {
            return Ok(None);
        }
        // The parser's own message would quote the file, credentials included.
        let unreadable = |_| {
            Error::invalid(format!("cannot read {} as Git configuration", path.display()))
                .hint("run `git config --list` to see what is wrong with it")
        };
        let config =
            gix_config::File::from_path_no_includes(path.clone(), gix_config::Source::Local);
        // Git fetches from the first of several addresses; the others are mirrors to push to.
        let addresses =
            config.map_err(unreadable)?.strings("remote.origin.url").unwrap_or_default();
        Ok(addresses.first().map(ToString::to_string))
    }
}

/// The top of the work tree that holds `folder`, or else `folder` itself.
pub fn project_root(folder: &Path) -> PathBuf {
    Repository::discover(folder).map_or_else(|| folder.to_owned(), |repository| repository.root)
}

/// Has a Git command work on the repository of its own folder.
pub fn clear_repository_env(git: &mut Command) -> &mut Command {
    REPOSITORY_VARIABLES.iter().fold(git, Command::env_remove)
}

/// Follows a file that holds one path, relative to its own folder.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let content = fs::read(file).ok()?;
    let target = content.strip_prefix(prefix.as_bytes())?.trim_ascii_end();
    Some(file.parent()?.join(OsStr::from_bytes(target)))
}
