//! What a launch offers to an agent, and what the agent's description makes of it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::{AgentArgs, DriverOptions};
use crate::error::Result;
use crate::model::brief::{self, SkillCatalog};
use crate::model::skill::SkillFiles;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

pub const PLUGIN_NAME: &str = "cyborgy-workspace";
/// The folder in a plugin that holds a folder for each skill.
pub const SKILLS_DIR: &str = "skills";

pub struct LaunchContext<'a> {
    pub env: &'a Env,
    pub dirs: &'a Dirs,
    /// The folder that the agent will work in.
    pub working_dir: &'a Path,
    pub mcp_server: McpServerConfig,
    /// The pinned and newest notes, or nothing. They are private: keep them out of argv.
    pub notes: String,
    /// A cybo's prompt, or nothing.
    pub persona: String,
    /// What the driver asks for, if it and not a person will talk to the agent.
    pub driver_options: Option<&'a DriverOptions>,
    /// The role's instructions, or nothing.
    pub role_instructions: String,
    pub skill_catalog: SkillCatalog,
    /// A plugin that holds the listed skills.
    pub plugin_dir: PathBuf,
    /// The folder of this workspace's overlays, which the agent has to be able to read.
    pub overlays_dir: &'a Path,
    /// Puts files in an overlay that lasts as long as the launch, and answers where it is.
    pub publish_overlay: &'a (dyn Fn(SkillFiles) -> Result<PathBuf> + Sync),
    /// Likewise, but the overlay also has all that `plugin` has.
    pub publish_plugin_overlay: &'a (dyn Fn(SkillFiles) -> Result<PathBuf> + Sync),
    /// Whether the agent's own config starts our server. Most agents merge servers by name.
    pub is_mcp_registered: &'a (dyn Fn() -> bool + Sync),
}

impl LaunchContext<'_> {
    /// The prompt for an agent that finds the skills in the plugin.
    pub fn prompt_without_plugin_skills(&self) -> String {
        brief::join_sections([
            brief::MEMORY_GUIDE,
            &self.notes,
            &self.skill_catalog.truncation_notice(),
            &self.persona,
            &self.role_instructions,
        ])
    }

    /// The prompt for an agent that has to be told about the skills.
    pub fn prompt_with_skills(&self) -> String {
        brief::join_sections([brief::MEMORY_GUIDE, &self.notes, &self.instructions()])
    }

    /// The list of skills, the persona and the role, or nothing.
    pub fn instructions(&self) -> String {
        brief::join_sections([
            &*self.skill_catalog.render(&self.plugin_dir.join(SKILLS_DIR)),
            &self.persona,
            &self.role_instructions,
        ])
    }

    /// Whether an inherited path is an overlay of a launch that this one runs inside.
    pub fn is_overlay(&self, path: &str) -> bool {
        Path::new(path).starts_with(self.dirs.cache.parent().unwrap_or(&self.dirs.cache))
    }
}

/// How to start our MCP server.
#[derive(Debug, Clone)]
pub struct McpServerConfig {
    pub name: &'static str,
    pub command: String,
    pub args: Vec<String>,
    /// The variables that it needs from the agent's environment.
    pub forwarded_env_vars: Vec<String>,
}

impl McpServerConfig {
    /// Describes it as ACP does, with the variables that it needs from the `agent`'s environment.
    pub fn to_acp_json(&self, agent: &Command) -> Value {
        let variables =
            agent.get_envs().filter_map(|(name, value)| Some((name.to_str()?, value?.to_str()?)));
        let needed = variables
            .filter(|(name, _)| self.forwarded_env_vars.iter().any(|needed| needed == name));
        let env: Vec<_> =
            needed.map(|(name, value)| json!({"name": name, "value": value})).collect();
        json!({"name": self.name, "command": self.command, "args": self.args, "env": env})
    }
}

/// The arguments to start an agent with, and the variables to set.
#[derive(Debug, Default)]
pub struct Invocation {
    pub args: Vec<OsString>,
    pub env_vars: Vec<(&'static str, OsString)>,
    /// What the user should know about this launch.
    pub warnings: Vec<String>,
    /// For `Options::preface`.
    pub preface: Option<String>,
    /// Our server, if the agent is to get it through its protocol.
    pub mcp_server: Option<McpServerConfig>,
    /// For `Options::rules`.
    pub rules: Option<String>,
    /// A file for the driver to make once the agent is gone, as our own process may live on.
    pub exit_marker: Option<PathBuf>,
}

impl Invocation {
    /// Our arguments go first, where they cannot land after a `--` or inside a subcommand.
    pub fn new(ours: impl IntoIterator<Item = String>, users: AgentArgs) -> Self {
        Self {
            args: ours.into_iter().map(OsString::from).chain(users.0).collect(),
            ..Self::default()
        }
    }

    pub fn with_env_var(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env_vars.push((name, value.into()));
        self
    }
}
