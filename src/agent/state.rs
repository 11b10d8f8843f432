//! Describes the files in which an agent keeps its login, its conversations and its settings.

use std::path::{Path, PathBuf};

use crate::config_edit::ConfigEntry;
use crate::error::Result;
use crate::sys::env::Env;

/// What the sandbox has to know of an agent's own files.
#[derive(Debug)]
pub struct AgentState {
    /// Returns the agent's files on this machine.
    pub locate: fn(&Env) -> Result<StatePaths>,
    /// The files and folders of a project with which the agent can be made to run a command, apart
    /// from those that list its MCP servers.
    pub project_settings: &'static [&'static str],
    /// Removes from a parsed settings file the keys that can run nothing, and that the agent
    /// changes in ordinary use.
    pub remove_harmless_keys: fn(&Path, &mut ConfigEntry),
}

/// The absolute paths of an agent's own files.
pub struct StatePaths {
    /// The folders that the agent writes to.
    pub dirs: Vec<PathBuf>,
    /// The files and folders that say what the agent runs or is told, in every project.
    pub settings: Vec<PathBuf>,
}

impl StatePaths {
    /// Returns the paths of an agent that keeps the settings `names` in its folder `dir`.
    pub(super) fn new(dir: PathBuf, names: &[&str]) -> Self {
        let settings = names.iter().map(|name| dir.join(name)).collect();
        Self { dirs: vec![dir], settings }
    }

    /// Adds a folder that holds no settings.
    pub(super) fn with_dir(mut self, dir: PathBuf) -> Self {
        self.dirs.push(dir);
        self
    }
}

/// Removes the top-level `keys` from `settings`.
pub(super) fn remove_keys(settings: &mut ConfigEntry, keys: &[&str]) {
    settings.retain(|key, _| !keys.contains(&key.as_str()));
}
