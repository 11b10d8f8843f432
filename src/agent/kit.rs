//! What a launch offers to an agent, and what the agent's description makes of it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::{Args, Options};
use crate::error::Result;
use crate::model::brief::{self, Catalog};
use crate::model::skill::Files;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

pub const PLUGIN_NAME: &str = "cyborgy-workspace";
/// The folder in a plugin that holds a folder for each skill.
pub const SKILLS_DIR: &str = "skills";

pub struct Kit<'a> {
    pub env: &'a Env,
    pub dirs: &'a Dirs,
    /// The folder that the agent will work in.
    pub folder: &'a Path,
    pub mcp: McpServer,
    /// The pinned and newest notes, or nothing. They are private: keep them out of argv.
    pub notes: String,
    /// A cybo's prompt, or nothing.
    pub persona: String,
    /// What the driver asks for, if it and not a person will talk to the agent.
    pub driven: Option<&'a Options>,
    /// The role's instructions, or nothing.
    pub role: String,
    pub catalog: Catalog,
    /// A plugin that holds the listed skills.
    pub plugin: PathBuf,
    /// The folder of this workspace's overlays, which the agent has to be able to read.
    pub overlays: &'a Path,
    /// Puts files in an overlay that lasts as long as the launch, and answers where it is.
    pub publish: &'a (dyn Fn(Files) -> Result<PathBuf> + Sync),
    /// Likewise, but the overlay also has all that `plugin` has.
    pub extend_plugin: &'a (dyn Fn(Files) -> Result<PathBuf> + Sync),
    /// Whether the agent's own config starts our server. Most agents merge servers by name.
    pub is_registered: &'a (dyn Fn() -> bool + Sync),
}

impl Kit<'_> {
    /// The prompt for an agent that finds the skills in the plugin.
    pub fn prompt_beside_plugin(&self) -> String {
        brief::join([
            brief::MEMORY_GUIDE,
            &self.notes,
            &self.catalog.remainder(),
            &self.persona,
            &self.role,
        ])
    }

    /// The prompt for an agent that has to be told about the skills.
    pub fn prompt_with_skills(&self) -> String {
        brief::join([brief::MEMORY_GUIDE, &self.notes, &self.directions()])
    }

    /// The list of skills, the persona and the role, or nothing.
    pub fn directions(&self) -> String {
        brief::join([
            &*self.catalog.listing(&self.plugin.join(SKILLS_DIR)),
            &self.persona,
            &self.role,
        ])
    }

    /// Whether an inherited path is an overlay of a launch that this one runs inside.
    pub fn is_overlay(&self, path: &str) -> bool {
        Path::new(path).starts_with(self.dirs.cache.parent().unwrap_or(&self.dirs.cache))
    }
}

/// How to start our MCP server.
#[derive(Debug, Clone)]
pub struct McpServer {
    pub name: &'static str,
    pub command: String,
    pub args: Vec<String>,
    /// The variables that it needs from the agent's environment.
    pub forwarded: Vec<String>,
}

impl McpServer {
    /// Describes it as ACP does, with the variables that it needs from the `agent`'s environment.
    pub fn for_acp(&self, agent: &Command) -> Value {
        let variables =
            agent.get_envs().filter_map(|(name, value)| Some((name.to_str()?, value?.to_str()?)));
        let needed =
            variables.filter(|(name, _)| self.forwarded.iter().any(|needed| needed == name));
        let env: Vec<_> =
            needed.map(|(name, value)| json!({"name": name, "value": value})).collect();
        json!({"name": self.name, "command": self.command, "args": self.args, "env": env})
    }
}

/// The arguments to start an agent with, and the variables to set.
#[derive(Debug, Default)]
pub struct Invocation {
    pub args: Vec<OsString>,
    pub vars: Vec<(&'static str, OsString)>,
    /// What the user should know about this launch.
    pub warnings: Vec<String>,
    /// For `Options::preface`.
    pub preface: Option<String>,
    /// Our server, if the agent is to get it through its protocol.
    pub mcp_server: Option<McpServer>,
    /// For `Options::rules`.
    pub rules: Option<String>,
    /// A file for the driver to make once the agent is gone, as our own process may live on.
    pub epitaph: Option<PathBuf>,
}

impl Invocation {
    /// Our arguments go first, where they cannot land after a `--` or inside a subcommand.
    pub fn new(ours: impl IntoIterator<Item = String>, users: Args) -> Self {
        Self {
            args: ours.into_iter().map(OsString::from).chain(users.0).collect(),
            ..Self::default()
        }
    }

    pub fn with_var(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.vars.push((name, value.into()));
        self
    }
}
