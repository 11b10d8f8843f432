//! Finds the files with which Git can be made to run a command.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::sandbox::work_tree::WorkTree;
use crate::sys::dirs::xdg_base_dir;
use crate::sys::env::Env;
use crate::sys::{fs, git};

/// The entries of a Git directory that name a command, or that lead Git to other such entries.
pub(super) const GIT_ENTRIES: [&str; 4] = ["config", "config.worktree", "commondir", "hooks"];
/// Husky's folder for hooks. The scripts there run those of the same name in the folder above.
const HUSKY_HOOKS_DIR: &str = ".husky/_";

/// Returns the Git directories of the linked work trees and submodules of `git_dir`, at any depth.
pub(super) fn nested_git_dirs(git_dir: &Path) -> Vec<PathBuf> {
    let list_entries =
        |dir: &Path| ["worktrees", "modules"].map(|name| fs::list_dir(&dir.join(name))).concat();
    let mut git_dirs = Vec::new();
    let mut pending = list_entries(git_dir);
    while let Some(dir) = pending.pop() {
        if dir.is_symlink() {
            continue;
        }
        if dir.join("HEAD").exists() {
            pending.extend(list_entries(&dir));
            git_dirs.push(dir);
        } else {
            // The name of a submodule can have slashes.
            pending.extend(fs::list_dir(&dir));
        }
    }
    git_dirs
}

/// Returns the included files and the folders for hooks that the repository's and the user's config
/// name, directly or through other included files.
pub(super) fn paths_named_in_config(env: &Env, work_tree: &WorkTree) -> BTreeSet<PathBuf> {
    let mut pending = vec![work_tree.common_git_dir.join("config")];
    pending.extend(env.user_home().map(|home| home.join(".gitconfig")));
    let config_dir = xdg_base_dir(env, "XDG_CONFIG_HOME", ".config");
    pending.extend(config_dir.map(|dir| dir.join("git/config")));
    let resolve = |base_dir: &Path, value: &str| {
        base_dir.join(env.expand_home(value).unwrap_or_else(|_| value.into()))
    };

    let mut paths = BTreeSet::new();
    let mut visited = BTreeSet::new();
    while let Some(config) = pending.pop() {
        if !visited.insert(fs::canonicalize_lenient(&config)) {
            continue;
        }
        for setting in git::config_settings(&config).unwrap_or_default() {
            for value in &setting.values {
                if setting.key == "core.hookspath" {
                    let hooks_dir = resolve(&work_tree.root, value);
                    let is_huskys = hooks_dir.ends_with(HUSKY_HOOKS_DIR);
                    paths.insert(if is_huskys { hooks_dir.with_file_name("") } else { hooks_dir });
                } else if setting.key == "include.path" || setting.key == "includeif.path" {
                    let included = resolve(&config.with_file_name(""), value);
                    paths.insert(included.clone());
                    pending.push(included);
                }
            }
        }
    }
    // Hooks that are kept in the root itself must not make the whole project protected.
    paths.retain(|path| !work_tree.root.starts_with(fs::canonicalize_lenient(path)));
    paths
}
