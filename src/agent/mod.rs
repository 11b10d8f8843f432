//! All that we know about each agent: one file and one row of [`ALL`] for each.

mod args;
mod claude;
mod codex;
mod copilot;
mod cursor;
mod devin;
mod driver;
mod engine;
mod gemini;
mod grok;
mod hook;
mod launch_context;
mod native_config;
mod opencode;
mod pi;
mod probe;
mod prober;
mod protocol;

use std::path::PathBuf;

pub use self::args::AgentArgs;
use self::driver::Driver;
pub use self::driver::{ApprovalPolicy, Conversation, DriverOptions, ThinkingLevel};
pub use self::engine::Engine;
pub use self::hook::{ToolHook, ToolIntent, ToolRequest};
pub use self::launch_context::{
    Invocation, LaunchContext, McpServerConfig, PLUGIN_NAME, SKILLS_DIR,
};
use self::native_config::NativeConfig;
pub use self::probe::{Framing, Probe};
pub use self::prober::{MODEL_CATALOG_TTL, ModelSourceKind, Prober};
use self::prober::{ModelSource, UsageSource};
use crate::error::{Error, ErrorKind, Result};
use crate::model::cybo::ModelChoice;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

pub static ALL_AGENTS: [&Agent; 9] = [
    &claude::AGENT,
    &codex::AGENT,
    &gemini::AGENT,
    &opencode::AGENT,
    &copilot::AGENT,
    &cursor::AGENT,
    &devin::AGENT,
    &grok::AGENT,
    &pi::AGENT,
];

/// Linux refuses to start a program with an argument of this many bytes.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024;
/// Among `folder_options`: the first argument, if it is a folder.
const POSITIONAL_FOLDER_ARG: &str = "[FOLDER]";

#[derive(Debug)]
pub struct Agent {
    /// Its command, and ours for it.
    pub name: &'static str,
    pub display_name: &'static str,
    /// The command that installs it.
    pub install_command: &'static str,
    /// First arguments that start no conversation, and so need nothing from us.
    passthrough_commands: &'static [&'static str],
    /// Options that make it work in another folder.
    folder_options: &'static [&'static str],
    /// Adds the kit to the user's arguments, leaving all of the user's own settings in force.
    pub build_invocation: fn(&LaunchContext<'_>, AgentArgs) -> Result<Invocation>,
    pub driver: Driver,
    pub native_config: NativeConfig,
    /// How Spec Kit's commands start for it.
    pub speckit_prefix: &'static str,
    /// The best first.
    model_sources: &'static [ModelSource],
    usage_source: Option<UsageSource>,
}

pub fn find_by_name(name: &str) -> Option<&'static Agent> {
    ALL_AGENTS.into_iter().find(|agent| agent.name == name)
}

/// The provider under the name that PI and OpenCode know it by. `pi` is no provider.
pub fn canonical_provider(choice: &ModelChoice) -> Option<&str> {
    match choice.provider.as_deref()? {
        "claude" => Some("anthropic"),
        "pi" => None,
        provider => Some(provider),
    }
}

impl Agent {
    /// The first program of its name on PATH that is not a link back to us.
    pub fn find_executable(&self, env: &Env) -> Result<PathBuf> {
        let us = env.executable()?;
        let mut found =
            which::which_in_all(self.name, env.var("PATH"), env.cwd()?).into_iter().flatten();
        found.find(|path| path.canonicalize().is_ok_and(|path| path != us)).ok_or_else(|| {
            let message = format!(
                "{} is not installed: there is no `{}` on PATH",
                self.display_name, self.name
            );
            Error::new(ErrorKind::AgentMissing, message)
                .hint(format!("run `{}`", self.install_command))
        })
    }

    /// Call this before the agent, or we, read its own files. It answers what the user should know.
    pub fn sync_home(&self, dirs: &Dirs) -> Vec<String> {
        self.native_config.sync_home.map(|settle| settle(dirs)).unwrap_or_default()
    }

    /// Its own record of a conversation, if it has one on this machine that we can find.
    pub fn find_transcript(&self, env: &Env, id: &str) -> Option<PathBuf> {
        let mut entries =
            walkdir::WalkDir::new(self.driver.transcripts_dir?(env).ok()?).into_iter().flatten();
        entries
            .find(|entry| entry.file_name().to_string_lossy().contains(id))
            .map(walkdir::DirEntry::into_path)
    }

    pub fn starts_conversation(&self, args: &AgentArgs) -> bool {
        let is_plain = |first| {
            ["--help", "-h", "--version"].contains(&first)
                || self.passthrough_commands.contains(&first)
        };
        !args.first().is_some_and(is_plain)
    }

    /// The folder that it will work in.
    pub fn working_dir(&self, args: &AgentArgs, env: &Env) -> Result<PathBuf> {
        let cwd = env.cwd()?;
        let first = args.first().filter(|first| {
            self.folder_options.contains(&POSITIONAL_FOLDER_ARG)
                && first.contains(['.', '/'])
                && cwd.join(first).is_dir()
        });
        let chosen = args.option_values(self.folder_options).pop().or(first.map(Into::into));
        Ok(chosen.map_or_else(|| cwd.to_owned(), |folder| cwd.join(folder)))
    }
}
