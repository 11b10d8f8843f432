//! Where an agent keeps MCP servers and skills when it runs without us.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::error::Result;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

type Settle = fn(&Dirs) -> Vec<String>;

#[derive(Debug)]
pub struct NativeConfig {
    /// The files that may hold the user's servers. We use the one that has our entry, or else
    /// the first that exists, or else the last.
    pub user_config_paths: fn(&Env) -> Result<Vec<PathBuf>>,
    /// Likewise, from the top of a project.
    pub project_config_paths: &'static [&'static str],
    pub project_skills_dir: &'static str,
    /// The key of the table of servers.
    pub mcp_table_key: &'static str,
    /// Our entry in that table, given the command and its arguments.
    pub build_mcp_entry: fn(&str, &[String]) -> Value,
    /// No flag can add a server, so the wrapper needs the entry in the user's config.
    pub needs_registration: bool,
    /// Brings what earlier launches wrote elsewhere into its own files.
    pub sync_home: Option<Settle>,
}

/// The entry that most agents take.
pub fn default_mcp_entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args})
}
