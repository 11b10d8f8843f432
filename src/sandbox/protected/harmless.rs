//! Tells the changes to a settings file that can run nothing from all others.
//!
//! Ordinary work makes such changes: Git notes a branch's upstream, and an agent the last model.

use std::path::Path;

use crate::agent::ALL_AGENTS;
use crate::config_edit::ConfigEntry;
use crate::sys::env::Env;
use crate::sys::{fs, git};

/// The settings of a repository that name no command and no other file, as `section.key`.
const HARMLESS_GIT_KEYS: [&str; 30] = [
    "branch.description",
    "branch.gh-merge-base",
    "branch.merge",
    "branch.pushremote",
    "branch.rebase",
    "branch.remote",
    "branch.vscode-merge-base",
    "core.autocrlf",
    "core.bare",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.logallrefupdates",
    "core.repositoryformatversion",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "extensions.objectformat",
    "gc.auto",
    "init.defaultbranch",
    "lfs.access",
    "lfs.repositoryformatversion",
    "pull.rebase",
    "remote.fetch",
    "remote.gh-resolved",
    "remote.url",
    "submodule.active",
    "submodule.url",
    "user.email",
    "user.name",
];

/// Returns whether the file at `path` differs only in harmless settings from its copy at `original`.
/// The copy is missing if the file is new.
pub(super) fn is_harmless_change(env: &Env, path: &Path, original: &Path) -> bool {
    let is_file = |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_file());
    if !is_file(path) || original.is_symlink() {
        return false;
    }
    let is_git_config = (path.ends_with("config") || path.ends_with("config.worktree"))
        && path.with_file_name("HEAD").exists();
    if is_git_config {
        let settings = significant_git_settings(path);
        return settings.is_some() && settings == significant_git_settings(original);
    }
    let is_agents_config =
        path.extension().is_some_and(|end| end == "json" || end == "jsonc" || end == "toml");
    if !is_agents_config {
        return false;
    }
    let settings = significant_agent_settings(env, path, path);
    settings.is_some() && settings == significant_agent_settings(env, path, original)
}

/// Returns the settings in a Git config file that are not known to be harmless, in their order.
fn significant_git_settings(file: &Path) -> Option<Vec<git::ConfigSetting>> {
    let mut settings = git::config_settings(file)?;
    settings.retain(|setting| !HARMLESS_GIT_KEYS.contains(&setting.key.as_str()));
    Some(settings)
}

/// Returns the settings in `file` that are not known to be harmless, if an agent has it at `path`.
fn significant_agent_settings(env: &Env, path: &Path, file: &Path) -> Option<ConfigEntry> {
    let owner = ALL_AGENTS.iter().find(|agent| {
        let user_settings = (agent.state.locate)(env).map(|paths| paths.settings);
        let mut user_settings = user_settings.unwrap_or_default().into_iter();
        let mcp_configs = agent.native_config.project_config_paths.iter();
        let mut project_settings = mcp_configs.chain(agent.state.project_settings);
        project_settings.any(|name| path.ends_with(name))
            || user_settings.any(|settings| fs::canonicalize_lenient(&settings) == path)
    })?;
    let mut settings = fs::read_config(file).ok()?;
    (owner.state.remove_harmless_keys)(path, &mut settings);
    Some(settings)
}
