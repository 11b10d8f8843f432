//! Finds a Git repository and its origin by reading its files, without running Git.
//!
//! Running `git` would slow down every launch. It would also fail where Git is not installed or
//! distrusts the folder's owner, as it often does in containers. For the tasks that do need Git,
//! see [`GitRunner`].

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

mod config;
mod runner;

pub use self::config::{ConfigSetting, config_settings, config_text_with, config_value};
pub use self::runner::{GitRunner, run};
use crate::error::{Error, Result};
use crate::model::session;
use crate::sys::env::Env;

/// The variables that point Git at a particular repository. A Git hook or alias passes them down,
/// and they would then redirect Cyborgy's own Git commands to the user's repository.
const REPOSITORY_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
];

/// The folders that make up a Git work tree or a bare repository.
#[derive(Debug, Clone)]
pub struct Repository {
    /// The root folder of this work tree.
    pub root: PathBuf,
    /// This work tree's own Git directory.
    pub git_dir: PathBuf,
    /// The Git directory that all work trees of the repository share.
    pub common_dir: PathBuf,
}

impl Repository {
    /// Returns the innermost repository that contains `folder`.
    pub fn discover(folder: &Path) -> Option<Self> {
        folder.ancestors().find_map(Self::open)
    }

    /// Returns the work tree or bare repository whose root is exactly `root`.
    pub fn open(root: &Path) -> Option<Self> {
        let dot_git = root.join(".git");
        let git_dir = if dot_git.is_dir() {
            dot_git
        } else if dot_git.is_file() {
            // In a linked work tree or a submodule, `.git` is a file that names the Git directory.
            read_path_from_file(&dot_git, "gitdir: ")?
        } else if root.join("objects").is_dir() {
            // A bare repository is its own Git directory.
            root.to_owned()
        } else {
            return None;
        };
        if !git_dir.join("HEAD").exists() {
            return None;
        }
        let common_dir =
            read_path_from_file(&git_dir.join("commondir"), "").unwrap_or_else(|| git_dir.clone());
        let common_dir = common_dir.canonicalize().ok()?;
        Some(Self { root: root.to_owned(), git_dir, common_dir })
    }

    /// Returns the root of the main work tree. If the shared Git directory is not a `.git` folder,
    /// as in a bare repository, returns that directory itself.
    pub fn main_worktree_dir(&self) -> &Path {
        match self.common_dir.parent() {
            Some(parent) if self.common_dir.ends_with(".git") => parent,
            _ => &self.common_dir,
        }
    }

    /// Returns the commit that is checked out, if `HEAD` names a branch that is stored in a file of
    /// its own, as it is after every commit. Otherwise only Git can tell, and this returns `None`.
    pub fn read_head_commit(&self) -> Option<String> {
        let head = fs::read_to_string(self.git_dir.join("HEAD")).ok()?;
        let branch = head.strip_prefix("ref: refs/heads/")?.trim_end();
        let content = fs::read_to_string(self.common_dir.join("refs/heads").join(branch)).ok()?;
        let commit = content.trim_end();
        session::is_object_id(commit).then(|| commit.to_owned())
    }

    /// Returns the path of the file that holds the ignore rules that are not committed.
    pub fn excludes_file(&self) -> PathBuf {
        self.common_dir.join("info/exclude")
    }

    /// Returns the URL of the remote `origin` as it is configured. It may hold credentials.
    pub fn origin_url(&self) -> Result<Option<String>> {
        let path = self.common_dir.join("config");
        if !path.exists() {
            return Ok(None);
        }
        let Some(config) = config::parse(&path) else {
            let message = format!("cannot read {} as Git configuration", path.display());
            return Err(Error::invalid(message)
                .hint("run `git config --list` to see what is wrong with it"));
        };
        // Git fetches from the first of several URLs. The others are mirrors to push to.
        let urls = config.strings("remote.origin.url").unwrap_or_default();
        Ok(urls.first().map(ToString::to_string))
    }
}

/// Returns whether there is a `git` program on the search path.
pub fn is_installed(env: &Env) -> bool {
    which::which_in("git", env.var("PATH"), "/").is_ok()
}

/// Returns the root of the work tree that contains `folder`, or else `folder` itself.
pub fn project_root(folder: &Path) -> PathBuf {
    match Repository::discover(folder) {
        Some(repository) => repository.root,
        None => folder.to_owned(),
    }
}

/// Removes the variables that would point a Git command at another repository than the one in its
/// working directory.
pub fn clear_repository_env(command: &mut Command) -> &mut Command {
    for name in REPOSITORY_VARIABLES {
        command.env_remove(name);
    }
    command
}

/// Returns the path that `file` holds after `prefix`. A relative path starts from the file's own
/// folder.
fn read_path_from_file(file: &Path, prefix: &str) -> Option<PathBuf> {
    let content = fs::read(file).ok()?;
    let target = content.strip_prefix(prefix.as_bytes())?.trim_ascii_end();
    Some(file.parent()?.join(OsStr::from_bytes(target)))
}
