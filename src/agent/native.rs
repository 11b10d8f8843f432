//! Where an agent keeps MCP servers and skills when it runs without us.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::error::Result;
use crate::sys::env::Env;

#[derive(Debug)]
pub struct Native {
    /// The files that may hold the user's servers. The first that exists is used, or else the last.
    pub user_config: fn(&Env) -> Result<Vec<PathBuf>>,
    /// Likewise, from the top of a project.
    pub project_config: &'static [&'static str],
    pub project_skills: &'static str,
    /// The key of the table of servers.
    pub table: &'static str,
    /// Our entry in that table, given the command and its arguments.
    pub entry: fn(&str, &[String]) -> Value,
    /// No flag can add a server, so the wrapper needs the entry in the user's config.
    pub needs_entry: bool,
}

impl Native {
    pub fn user_file(&self, env: &Env) -> Result<PathBuf> {
        Ok(choose((self.user_config)(env)?))
    }

    pub fn project_file(&self, root: &Path) -> PathBuf {
        choose(self.project_config.iter().map(|file| root.join(file)).collect())
    }
}

fn choose(candidates: Vec<PathBuf>) -> PathBuf {
    candidates.iter().find(|path| path.exists()).or(candidates.last()).cloned().unwrap_or_default()
}

/// The entry that most agents take.
pub fn plain_entry(command: &str, args: &[String]) -> Value {
    json!({"command": command, "args": args})
}
