//! Finds the work tree around a folder, and its Git directories.
//!
//! An agent can rewrite the files that lead from a work tree to its Git directory. So unlike
//! `Repository`, this trusts such a file only if the directory that it names points back.

use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result};
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::fs;
use crate::sys::git::{self, Repository};

/// The folders that hold one project. Their paths are absolute, and have no links.
pub(super) struct WorkTree {
    /// The folder in which the work starts.
    pub working_dir: PathBuf,
    /// The root of the Git work tree around that folder, or else that folder itself.
    pub root: PathBuf,
    /// The Git directory that all work trees of the repository share. It need not exist yet.
    pub common_git_dir: PathBuf,
}

impl WorkTree {
    /// Returns the work tree around the current folder of `env`.
    pub fn around(env: &Env) -> Result<Self> {
        let cwd = env.cwd()?;
        let working_dir = cwd.canonicalize().io_context("open", cwd)?;
        let user_home = env.user_home().ok().map(fs::canonicalize_lenient);
        // A home that is kept in Git is not one project.
        let contains_home =
            |dir: &Path| user_home.as_ref().is_some_and(|home| home.starts_with(dir));
        // Both of these files are put back, so deleting them does not lead to an outer repository.
        let is_root = |dir: &&Path| dir.join(".git").is_file() || dir.join(".git/config").exists();
        let root = working_dir.ancestors().find(is_root).filter(|root| !contains_home(root));
        let root = root.unwrap_or(&working_dir).to_owned();
        let common_git_dir = find_linked_git_dir(&root).unwrap_or_else(|| root.join(".git"));
        Ok(Self { working_dir, root, common_git_dir })
    }

    /// Returns the folders from the working directory up to the root.
    pub fn project_dirs(&self) -> impl Iterator<Item = &Path> {
        self.working_dir.ancestors().take_while(|dir| dir.starts_with(&self.root))
    }
}

/// Returns the shared Git directory of the linked work tree or submodule at `root`.
fn find_linked_git_dir(root: &Path) -> Option<PathBuf> {
    let dot_git = root.join(".git");
    if !dot_git.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let git_dir = Repository::open(root)?.git_dir.canonicalize().ok()?;
    let points_to = |path: &str, target: &Path| {
        git_dir.join(path.trim_end()).canonicalize().is_ok_and(|path| path == target)
    };

    let entries_dir = git_dir.parent()?;
    if let Ok(back_pointer) = fs::read_text(&git_dir.join("gitdir"), limits::PATH_BYTES) {
        let common_dir = entries_dir.parent()?;
        let is_linked_work_tree = entries_dir.ends_with("worktrees")
            && common_dir.join("HEAD").is_file()
            && points_to(&back_pointer, &dot_git);
        return is_linked_work_tree.then(|| common_dir.to_owned());
    }
    let submodule_root = git::config_value(&git_dir.join("config"), "core.worktree")?;
    points_to(&submodule_root, root).then_some(git_dir)
}
