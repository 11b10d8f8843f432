//! Describes where an agent keeps its MCP servers and skills when the user runs it directly.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::McpServerConfig;
use crate::error::Result;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

/// A function that updates an agent's real home, and returns warnings for the user.
type SyncHomeFn = fn(&Dirs) -> Vec<String>;

/// The locations and format of an agent's own configuration.
#[derive(Debug)]
pub struct NativeConfig {
    /// Returns the user-level config files that may list MCP servers. We use the file that already
    /// has our entry, or else the first that exists, or else the last in the list.
    pub user_config_paths: fn(&Env) -> Result<Vec<PathBuf>>,
    /// The project-level config files, relative to the project root. One of them is chosen by the
    /// same rule as for `user_config_paths`.
    pub project_config_paths: &'static [&'static str],
    /// The directory that holds a project's skills, relative to the project root.
    pub project_skills_dir: &'static str,
    /// The key of the table of MCP servers in a config file.
    pub mcp_table_key: &'static str,
    /// Builds our entry in the table of MCP servers from the server's command and arguments.
    pub build_mcp_entry: fn(&str, &[String]) -> Value,
    /// Whether our entry has to be in the user's config before we launch the agent, because the
    /// agent has no flag that adds an MCP server.
    pub needs_registration: bool,
    /// Copies what earlier launches wrote to a substitute home into the agent's real home. This is
    /// `None` for an agent that always runs in its real home.
    pub sync_home: Option<SyncHomeFn>,
}

/// Returns an MCP server entry in the format that most agents accept.
pub fn default_mcp_entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args})
}

/// Returns the entry for a third-party MCP server, in the format that most agents accept.
pub fn build_other_mcp_entry(server: &McpServerConfig) -> Value {
    match &server.url {
        Some(url) => json!({"type": "http", "url": url}),
        None => default_mcp_entry(&server.command, &server.args),
    }
}
