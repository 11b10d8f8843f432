//! Lists the files in writable folders that could run code later, or sway a run's verdict.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use crate::agent::{ALL_AGENTS, Agent};
use crate::checkpoint::FilePath;
use crate::sandbox::SandboxState;
use crate::sys::dirs::xdg_base_dir;
use crate::sys::{fs, git};

/// The entries of a Git directory that name a command, or that lead Git to other such entries.
const GIT_ENTRIES: [&str; 4] = ["config", "config.worktree", "commondir", "hooks"];
/// Cyborgy's own settings in a project, apart from the pipeline file.
const OWN_SETTINGS: [&str; 4] =
    [".cybervisor/config.yaml", ".cybervisor/contracts/prompts", "cyborgy.toml", "cyborgy.lock"];
/// The names of a project's pipeline file, which is found in any letter case.
const PIPELINE_FILE_NAMES: [&str; 2] = ["cybervisor.yaml", "cybervisor.yml"];
/// The folders that are passed over. Tools fill them by themselves, with very many files.
const SKIPPED_DIRS: [&str; 4] = [".git", ".system", "__pycache__", "node_modules"];

/// Which of the files are protected.
#[derive(Clone, Copy)]
pub(in crate::sandbox) enum Scope {
    /// Only a run's records and the project's settings for agents, as the sandbox is off.
    RunOnly,
    /// All of them, including the user's settings for the agent that takes the step.
    All { agent: Option<&'static Agent> },
}

/// The places that are protected during one step. All paths are absolute.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::sandbox) struct ProtectedPaths {
    /// The protected files and folders, whether or not they exist.
    roots: Vec<FilePath>,
    /// The folders in which a pipeline file is protected.
    pipeline_dirs: Vec<FilePath>,
    /// The Git directories of other work trees and of submodules, which may be removed as a whole.
    removable_dirs: Vec<FilePath>,
    /// The files and folders that the user has allowed to change.
    exempt: Vec<FilePath>,
    /// The files that only the supervisor writes.
    pub records: Vec<FilePath>,
}

impl ProtectedPaths {
    /// Finds the places to protect, as they are before a step.
    pub fn find(sandbox: &SandboxState, scope: Scope) -> Self {
        let mut paths = Self::default();
        for record in &sandbox.run_files.records {
            paths.records.push(fs::canonicalize_lenient(record).into());
            paths.add(record);
        }
        for dir in sandbox.work_tree.project_dirs() {
            for agent in ALL_AGENTS {
                let mcp_configs = agent.native_config.project_config_paths;
                for name in mcp_configs.iter().chain(agent.state.project_settings) {
                    paths.add(&dir.join(name));
                }
            }
        }
        if let Scope::All { agent } = scope {
            paths.add_own_settings(sandbox);
            paths.add_git_files(sandbox);
            let agents_paths = agent.and_then(|agent| (agent.state.locate)(&sandbox.env).ok());
            for path in agents_paths.iter().flat_map(|paths| &paths.settings) {
                paths.add(path);
            }
        }

        // Allowing a folder around the work tree is not meant to give up the protection inside it.
        let root = &sandbox.work_tree.root;
        let exempt = sandbox.user_writable.iter().filter(|path| !root.starts_with(path));
        paths.exempt = exempt.map(|path| path.as_path().into()).collect();
        if sandbox.policy.is_some() {
            paths.keep_only_writable(sandbox, scope);
        }
        paths.roots.sort();
        paths.roots.dedup();
        paths
    }

    /// Returns the protected files and links that exist now. A folder that cannot be read is listed
    /// itself, as anything could be in it.
    pub fn list_files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for root in &self.roots {
            files.extend(list_tree(root));
        }
        for dir in &self.pipeline_dirs {
            files.extend(fs::list_dir(dir).into_iter().filter(|path| is_pipeline_file(path)));
        }
        files.retain(|file| {
            let is_record = self.records.iter().any(|record| **record == **file);
            is_record || !self.exempt.iter().any(|exempt| file.starts_with(exempt))
        });
        files
    }

    /// Returns whether `path` is gone with its whole work tree or submodule, which is ordinary work.
    pub fn was_removed_with_its_dir(&self, path: &Path) -> bool {
        self.removable_dirs.iter().any(|dir| path.starts_with(dir) && !dir.join("HEAD").exists())
    }

    /// Protects `path`. If it leads through a link, that protects the link and what it leads to.
    fn add(&mut self, path: &Path) {
        self.roots.push(path.into());
        let real_path = fs::canonicalize_lenient(path);
        if real_path != path {
            self.roots.push(real_path.into());
        }
    }

    fn add_own_settings(&mut self, sandbox: &SandboxState) {
        for dir in sandbox.work_tree.project_dirs() {
            self.pipeline_dirs.push(dir.into());
            for name in OWN_SETTINGS.iter().chain(&PIPELINE_FILE_NAMES) {
                self.add(&dir.join(name));
            }
        }
        if let Some(file) = &sandbox.run_files.pipeline_file {
            self.add(file);
        }
    }

    fn add_git_files(&mut self, sandbox: &SandboxState) {
        let work_tree = &sandbox.work_tree;
        // In a linked work tree this is a file, which names the Git directory.
        self.roots.push(work_tree.root.join(".git").into());
        self.add_git_dir(&work_tree.common_git_dir);

        let env = &sandbox.env;
        let mut configs = vec![work_tree.common_git_dir.join("config")];
        configs.extend(env.user_home().map(|home| home.join(".gitconfig")));
        let config_dir = xdg_base_dir(env, "XDG_CONFIG_HOME", ".config");
        configs.extend(config_dir.map(|dir| dir.join("git/config")));
        for config in &configs {
            if let Some(hooks_dir) = git::config_value(config, "core.hooksPath") {
                self.add(&work_tree.root.join(hooks_dir));
            }
            if let Some(included) = git::config_value(config, "include.path") {
                self.add(&config.with_file_name("").join(included));
            }
        }
    }

    /// Protects a Git directory, and those of its linked work trees and its submodules.
    fn add_git_dir(&mut self, git_dir: &Path) {
        for name in GIT_ENTRIES {
            self.add(&git_dir.join(name));
        }
        if let Some(submodule_root) = git::config_value(&git_dir.join("config"), "core.worktree") {
            let pointer = fs::canonicalize_lenient(&git_dir.join(submodule_root)).join(".git");
            self.roots.push(pointer.into());
        }

        let mut pending = fs::list_dir(&git_dir.join("worktrees"));
        pending.extend(fs::list_dir(&git_dir.join("modules")));
        while let Some(dir) = pending.pop() {
            if dir.is_symlink() {
                continue;
            }
            if dir.join("HEAD").exists() {
                self.removable_dirs.push(dir.as_path().into());
                self.add_git_dir(&dir);
            } else {
                // The name of a submodule can have slashes.
                pending.extend(fs::list_dir(&dir));
            }
        }
    }

    /// Drops the places that the step cannot write to. Any change there is the user's own.
    fn keep_only_writable(&mut self, sandbox: &SandboxState, scope: Scope) {
        let work_tree = &sandbox.work_tree;
        let mut writable_dirs = vec![work_tree.root.clone(), work_tree.common_git_dir.clone()];
        if let Scope::All { agent: Some(agent) } = scope
            && let Ok(paths) = (agent.state.locate)(&sandbox.env)
        {
            writable_dirs.extend(paths.dirs.iter().map(|dir| fs::canonicalize_lenient(dir)));
        }
        let is_writable = |path: &Path| writable_dirs.iter().any(|dir| path.starts_with(dir));
        self.roots.retain(|root| is_writable(root));
    }
}

/// Returns the files at or below `root`, without following any link. If a folder on the way to
/// `root` is a link, returns that link.
fn list_tree(root: &Path) -> Vec<PathBuf> {
    if let Some(link) = root.ancestors().filter(|path| path.is_symlink()).last() {
        return vec![link.to_owned()];
    }
    let is_skipped = |entry: &DirEntry| {
        entry.file_type().is_dir() && SKIPPED_DIRS.iter().any(|name| entry.file_name() == *name)
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(root).into_iter().filter_entry(|entry| !is_skipped(entry)) {
        match entry {
            // Git never runs the sample hooks, which `git init` writes.
            Ok(entry) if entry.path().extension().is_some_and(|end| end == "sample") => {}
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => files.push(entry.into_path()),
            Err(error) => {
                files.extend(error.path().filter(|path| path.exists()).map(PathBuf::from))
            }
        }
    }
    files
}

fn is_pipeline_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    PIPELINE_FILE_NAMES.iter().any(|known| name.eq_ignore_ascii_case(known)) && !path.is_dir()
}
