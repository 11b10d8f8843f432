//! Defines the input and the output of an agent's `build_invocation` function: a
//! [`LaunchContext`] and an [`Invocation`].

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Map, Value, json};

use super::prompt_hook::PromptHook;
use super::{AgentArgs, DriverOptions};
use crate::error::Result;
use crate::model::skill::SkillFiles;
use crate::prompt::brief::{self, SkillCatalog};
use crate::sys::access_policy::Access;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

/// The name of the plugin or extension that we generate for an agent.
pub const PLUGIN_NAME: &str = "cyborgy-workspace";
/// The directory inside a plugin that has one subdirectory for each skill.
pub const SKILLS_DIR: &str = "skills";

/// Everything that one launch can give to an agent: our MCP server, the prompt and the skills.
///
/// Files reach the agent through overlays. An overlay is a generated directory in our cache that
/// is named after its contents and never changes.
pub struct LaunchContext<'a> {
    /// The environment that the agent inherits.
    pub env: &'a Env,
    /// Our own data and cache directories.
    pub dirs: &'a Dirs,
    /// The directory that the agent will work in.
    pub working_dir: &'a Path,
    /// The command that starts our MCP server.
    pub mcp_server: McpServerConfig,
    /// The third-party MCP servers that the agent does not have yet.
    pub other_servers: &'a [McpServerConfig],
    /// The start of the system prompt, which tells the agent how to use the shared memory.
    pub memory_guide: &'a str,
    /// The pinned and newest notes, or an empty string. The notes are private, so they must stay
    /// out of the command line, which other users of the machine can read.
    pub notes: String,
    /// The hook that adds notes to each prompt. A driven agent has none, as its runner adds them.
    pub prompt_hook: Option<PromptHook>,
    /// The prompt of the cybo (a saved persona), or an empty string if no cybo is running.
    pub persona: String,
    /// The driver's options, if the driver will talk to the agent. This is `None` if a person
    /// will use the agent in a terminal.
    pub driver_options: Option<&'a DriverOptions>,
    /// The team's notes, the user's instructions and those of the role, or an empty string.
    pub standing_instructions: String,
    /// The skills to tell the agent about.
    pub skill_catalog: &'a SkillCatalog,
    /// The directory of a plugin that holds the skills that `skill_catalog` lists.
    pub plugin_dir: PathBuf,
    /// The directory that holds this workspace's overlays. The agent must be allowed to read it.
    pub overlays_dir: &'a Path,
    /// Writes files to an overlay, and returns its path. The overlay is kept until the launch ends.
    pub publish_overlay: &'a (dyn Fn(SkillFiles) -> Result<PathBuf> + Sync),
    /// Works like `publish_overlay`, but the overlay also holds everything in `plugin_dir`.
    pub publish_plugin_overlay: &'a (dyn Fn(SkillFiles) -> Result<PathBuf> + Sync),
    /// Returns whether the agent's own config already starts our MCP server. Most agents need no
    /// such check, because they merge servers that have the same name.
    pub is_mcp_registered: &'a (dyn Fn() -> bool + Sync),
}

impl LaunchContext<'_> {
    /// Returns the prompt for an agent that discovers the plugin's skills by itself.
    pub fn prompt_without_plugin_skills(&self) -> String {
        brief::join_sections([
            self.memory_guide,
            &self.notes,
            &self.skill_catalog.truncation_notice(),
            &self.persona,
            &self.standing_instructions,
        ])
    }

    /// Returns the prompt for an agent that needs the skills to be listed in its prompt.
    pub fn prompt_with_skills(&self) -> String {
        brief::join_sections([self.memory_guide, &self.notes, &self.instructions()])
    }

    /// Returns the list of skills, the persona and the role as one text, which may be empty.
    pub fn instructions(&self) -> String {
        let skill_list = self.skill_catalog.render(&self.plugin_dir.join(SKILLS_DIR));
        brief::join_sections([skill_list.as_str(), &self.persona, &self.standing_instructions])
    }

    /// Returns the table of all MCP servers by name. `own_entry` builds our server's entry from its
    /// command and arguments, and `other_entry` builds that of a third-party server.
    pub fn mcp_entries(
        &self,
        own_entry: fn(&str, &[String]) -> Value,
        other_entry: fn(&McpServerConfig) -> Value,
    ) -> Map<String, Value> {
        let own = &self.mcp_server;
        let others =
            self.other_servers.iter().map(|server| (server.name.clone(), other_entry(server)));
        [(own.name.clone(), own_entry(&own.command, &own.args))].into_iter().chain(others).collect()
    }

    /// Returns whether `path` points into an overlay. When one launch runs inside another, it
    /// inherits such paths from the outer launch through environment variables.
    pub fn is_overlay(&self, path: &str) -> bool {
        let cache_root = self.dirs.cache.parent().unwrap_or(&self.dirs.cache);
        Path::new(path).starts_with(cache_root)
    }
}

/// The settings that an agent needs to start an MCP server. A third-party server is started through
/// our own binary too, which fills in its variables, so that no agent's config holds their values.
#[derive(Debug, Clone)]
pub struct McpServerConfig {
    /// The name that the agent knows the server by.
    pub name: String,
    /// The server's executable.
    pub command: String,
    /// The arguments for `command`.
    pub args: Vec<String>,
    /// The names of the environment variables that the agent must pass on to the server.
    pub forwarded_env_vars: Vec<String>,
    /// The URL of a server that needs no variable. An agent that connects to it directly, and not
    /// through `command`, can have the user sign in.
    pub url: Option<String>,
}

impl McpServerConfig {
    /// Returns the server's description in ACP's format. The values of the forwarded environment
    /// variables are taken from `agent_command`.
    pub fn to_acp_json(&self, agent_command: &Command) -> Value {
        let env_vars: Vec<_> = agent_command
            .get_envs()
            .filter_map(|(name, value)| Some((name.to_str()?, value?.to_str()?)))
            .filter(|(name, _)| self.forwarded_env_vars.iter().any(|forwarded| forwarded == name))
            .map(|(name, value)| json!({"name": name, "value": value}))
            .collect();
        json!({"name": self.name, "command": self.command, "args": self.args, "env": env_vars})
    }
}

/// The arguments, environment variables and driver settings to start an agent with.
#[derive(Debug, Default)]
pub struct Invocation {
    /// The agent's arguments, without the program name.
    pub args: Vec<OsString>,
    /// The environment variables to set for the agent.
    pub env_vars: Vec<(&'static str, OsString)>,
    /// The warnings about this launch to show to the user.
    pub warnings: Vec<String>,
    /// The value for [`DriverOptions::preface`].
    pub preface: Option<String>,
    /// The MCP servers that the driver has to pass to the agent over the agent's protocol.
    pub mcp_servers: Vec<McpServerConfig>,
    /// The value for [`DriverOptions::protocol_instructions`].
    pub protocol_instructions: Option<String>,
    /// A file that the driver creates once the agent has exited. The sync of Gemini's substitute
    /// homes looks for it to learn that the launch is over. Checking that our own process is alive
    /// would not be enough, because our process may outlive the agent.
    pub exit_marker: Option<PathBuf>,
    /// The folders of ours, apart from the overlays, that the agent needs even in the sandbox.
    pub needed_dirs: Vec<(PathBuf, Access)>,
}

impl Invocation {
    /// Creates an invocation that has `extra_args` followed by `user_args`.
    ///
    /// The extra arguments go first so that they cannot land after a `--` or inside a subcommand.
    pub fn new(extra_args: impl IntoIterator<Item = String>, user_args: AgentArgs) -> Self {
        let args = extra_args.into_iter().map(OsString::from).chain(user_args.0).collect();
        Self { args, ..Self::default() }
    }

    /// Adds an environment variable to set for the agent.
    pub fn with_env_var(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env_vars.push((name, value.into()));
        self
    }
}
