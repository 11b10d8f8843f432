//! Tells the changes to a settings file that can run nothing from all others.
//!
//! Ordinary work makes such changes: Git notes a branch's upstream, and an agent the last model.

use std::path::Path;

use super::git_config::ConfigChange;
use crate::agent::ALL_AGENTS;
use crate::config_edit::ConfigEntry;
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::fs;

/// What Git writes into the file `commondir` of a new linked work tree.
const USUAL_COMMON_DIR: &str = "../..";

/// Returns whether the file at `path` differs only in harmless settings from its copy at `original`.
/// The copy is missing if the file is new.
pub(super) fn is_harmless_change(env: &Env, path: &Path, original: &Path) -> bool {
    let is_file = |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_file());
    if !is_file(path) || original.is_symlink() {
        return false;
    }
    if let Some(change) = ConfigChange::read(path, original) {
        return change.is_harmless();
    }
    if path.ends_with("commondir") {
        let is_in_work_tree_list =
            path.ancestors().nth(2).is_some_and(|dir| dir.ends_with("worktrees"));
        let content = fs::read_text(path, limits::PATH_BYTES).unwrap_or_default();
        return is_in_work_tree_list && content.trim_end() == USUAL_COMMON_DIR;
    }
    let is_agents_config =
        path.extension().is_some_and(|end| end == "json" || end == "jsonc" || end == "toml");
    if !is_agents_config {
        return false;
    }
    let settings = significant_agent_settings(env, path, path);
    settings.is_some() && settings == significant_agent_settings(env, path, original)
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
