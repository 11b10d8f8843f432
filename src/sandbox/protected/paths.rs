//! Lists the files in writable folders that could run code later, or sway a run's verdict.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::git_files::{self, GIT_ENTRIES};
use crate::agent::{ALL_AGENTS, Agent};
use crate::checkpoint::FilePath;
use crate::sandbox::SandboxState;
use crate::sys::access_policy::Access;
use crate::sys::fs::{self, Lookup};
use crate::sys::git;

/// The programs that Cyborgy finds on the search path, apart from the agents.
const OWN_PROGRAMS: [&str; 3] = ["bash", "git", "sh"];
/// Cyborgy's own settings in a project, apart from the pipeline file.
const OWN_SETTINGS: [&str; 4] =
    [".cybervisor/config.yaml", ".cybervisor/contracts/prompts", "cyborgy.toml", "cyborgy.lock"];
/// The names of a project's pipeline file, which is found in any letter case.
const PIPELINE_FILE_NAMES: [&str; 2] = ["cybervisor.yaml", "cybervisor.yml"];
/// The folders that are passed over. Tools fill them by themselves, with very many files.
const SKIPPED_DIRS: [&str; 4] = [".git", ".system", "__pycache__", "node_modules"];

/// The set of files that is protected during a step.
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
    /// The Git directory in which new work trees and submodules are protected too.
    common_git_dir: Option<FilePath>,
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
            paths.add_programs(sandbox, agent);
            let agents_paths = agent.and_then(|agent| (agent.state.locate)(&sandbox.env).ok());
            for path in agents_paths.iter().flat_map(|paths| &paths.settings) {
                paths.add(path);
            }
        }

        // Allowing a folder around the work tree is not meant to give up the protection inside it.
        let root = &sandbox.work_tree.root;
        let exempt = sandbox.user_writable.iter().filter(|path| !root.starts_with(path));
        paths.exempt = exempt.map(|path| path.as_path().into()).collect();
        paths.roots.sort();
        paths.roots.dedup();
        paths.add_targets_of_links();
        if let Scope::All { agent } = scope
            && sandbox.policy.is_some()
        {
            // Any change in a place that the step cannot write to is the user's own.
            let is_writable = writable_places(sandbox, agent);
            paths.roots.retain(|root| is_writable(root));
        }
        paths
    }

    /// Returns the protected files and links that exist now. A folder that cannot be read is listed
    /// itself, as anything could be in it.
    pub fn list_files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for root in &self.roots {
            files.extend(list_tree(root));
        }
        let git_dirs = self.common_git_dir.iter().flat_map(|dir| git_files::nested_git_dirs(dir));
        for git_dir in git_dirs.filter(|dir| !self.removable_dirs.iter().any(|old| **old == **dir))
        {
            files.extend(GIT_ENTRIES.iter().flat_map(|name| list_tree(&git_dir.join(name))));
        }
        for dir in &self.pipeline_dirs {
            files.extend(fs::list_dir(dir).into_iter().filter(|path| is_pipeline_file(path)));
        }
        files.sort();
        files.dedup();
        files.retain(|file| {
            let is_record = self.records.iter().any(|record| **record == **file);
            is_record || !self.exempt.iter().any(|exempt| file.starts_with(exempt))
        });
        files
    }

    /// Returns whether `path` is gone with its whole work tree or submodule, which is ordinary work.
    pub fn was_removed_with_its_dir(&self, path: &Path) -> bool {
        self.removable_dirs.iter().any(|dir| path.starts_with(dir) && !dir.exists())
    }

    /// Protects `path`. If it leads through a link, that protects the link and what it leads to.
    fn add(&mut self, path: &Path) {
        self.roots.push(fs::canonicalize_lenient(path).into());
        // A path with `..` in it would list the same files again, under another name.
        let plain_path = path.ancestors().find(|part| part.ends_with("..")).and_then(|start| {
            Some(fs::canonicalize_lenient(start).join(path.strip_prefix(start).ok()?))
        });
        self.roots.push(plain_path.as_deref().unwrap_or(path).into());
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
        self.common_git_dir = Some(work_tree.common_git_dir.as_path().into());
        for git_dir in git_files::nested_git_dirs(&work_tree.common_git_dir) {
            self.add_git_dir(&git_dir);
            self.removable_dirs.push(git_dir.into());
        }
        for path in git_files::paths_named_in_config(&sandbox.env, work_tree) {
            self.add(&path);
        }
    }

    /// Protects the files of a Git directory, and the file that leads a submodule to it.
    fn add_git_dir(&mut self, git_dir: &Path) {
        for name in GIT_ENTRIES {
            self.add(&git_dir.join(name));
        }
        if let Some(submodule_root) = git::config_value(&git_dir.join("config"), "core.worktree") {
            let pointer = fs::canonicalize_lenient(&git_dir.join(submodule_root)).join(".git");
            self.roots.push(pointer.into());
        }
    }

    /// Protects the names of the programs that Cyborgy runs, in each writable folder on the search
    /// path, such as that of a Python environment. A file there would take the program's place.
    fn add_programs(&mut self, sandbox: &SandboxState, agent: Option<&'static Agent>) {
        let is_writable = writable_places(sandbox, agent);
        for dir in sandbox.env.var_string("PATH").unwrap_or_default().split(':') {
            let dir = fs::canonicalize_lenient(&sandbox.work_tree.working_dir.join(dir));
            if !is_writable(&dir) {
                continue;
            }
            self.roots.extend(OWN_PROGRAMS.map(|name| dir.join(name).into()));
            // An agent that is installed there may update itself.
            let agent_paths = ALL_AGENTS.iter().map(|agent| dir.join(agent.name));
            self.roots.extend(agent_paths.filter(|path| !path.exists()).map(FilePath::from));
        }
    }

    /// Protects what the links in protected folders lead to, as when a hook is a link to a script.
    fn add_targets_of_links(&mut self) {
        let files = self.roots.iter().flat_map(|root| list_tree(root));
        let links = files.filter(|path| path.is_symlink());
        let mut targets: Vec<_> = links.map(|link| fs::canonicalize_lenient(&link)).collect();
        // A link to a folder, such as a skill, is not worth the walk through all that may be in it.
        targets.retain(|target| !target.is_dir());
        self.roots.extend(targets.into_iter().map(FilePath::from));
    }
}

/// Returns a function that says whether a step by `agent`, or else by a script, is meant to write to
/// a path. With no Landlock, that is the project and the agent's folders.
fn writable_places(sandbox: &SandboxState, agent: Option<&Agent>) -> impl Fn(&Path) -> bool {
    let work_tree = &sandbox.work_tree;
    let mut dirs = vec![work_tree.root.clone(), work_tree.common_git_dir.clone()];
    if let Some(paths) = agent.and_then(|agent| (agent.state.locate)(&sandbox.env).ok()) {
        dirs.extend(paths.dirs.iter().map(|dir| fs::canonicalize_lenient(dir)));
    }
    move |path| {
        let access = sandbox.policy.as_ref().map(|base_policy| base_policy.policy.access_to(path));
        access >= Some(Access::Write) || dirs.iter().any(|dir| path.starts_with(dir))
    }
}

/// Returns the files at or below `root`, without following any link. If a folder on the way to
/// `root` is a link, returns that link.
fn list_tree(root: &Path) -> Vec<PathBuf> {
    if fs::look_up(root) == Lookup::Missing {
        return Vec::new();
    }
    if let Some(link) = fs::first_link(root) {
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
