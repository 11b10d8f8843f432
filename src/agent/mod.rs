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
mod kit;
mod native;
mod opencode;
mod pi;
mod probe;
mod protocol;
mod survey;

use std::path::PathBuf;

pub use self::args::Args;
use self::driver::Driver;
pub use self::driver::{Approval, Conversation, Options, Thinking};
pub use self::engine::Engine;
pub use self::hook::{Hook, Intent, ToolRequest};
pub use self::kit::{Invocation, Kit, McpServer, PLUGIN_NAME, SKILLS_DIR};
use self::native::Native;
pub use self::probe::{Framing, Probe};
pub use self::survey::{CATALOG_HOLDS, SourceKind, Survey};
use self::survey::{ModelSource, UsageSource};
use crate::error::{Error, Kind, Result};
use crate::model::cybo::ModelChoice;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

pub static ALL: [&Agent; 9] = [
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
const ARGUMENT_LIMIT: usize = 128 * 1024;
/// Among `folder_options`: the first argument, if it is a folder.
const FIRST_ARGUMENT: &str = "[FOLDER]";

#[derive(Debug)]
pub struct Agent {
    /// Its command, and ours for it.
    pub name: &'static str,
    pub title: &'static str,
    /// The command that installs it.
    pub install: &'static str,
    /// First arguments that start no conversation, and so need nothing from us.
    plain_commands: &'static [&'static str],
    /// Options that make it work in another folder.
    folder_options: &'static [&'static str],
    /// Adds the kit to the user's arguments, leaving all of the user's own settings in force.
    pub equip: fn(&Kit<'_>, Args) -> Result<Invocation>,
    pub driver: Driver,
    pub native: Native,
    /// How Spec Kit's commands start for it.
    pub speckit: &'static str,
    /// The best first.
    models: &'static [ModelSource],
    usage: Option<UsageSource>,
}

pub fn named(name: &str) -> Option<&'static Agent> {
    ALL.into_iter().find(|agent| agent.name == name)
}

/// The provider under the name that PI and OpenCode know it by. `pi` is no provider.
pub fn usual_provider(choice: &ModelChoice) -> Option<&str> {
    match choice.provider.as_deref()? {
        "claude" => Some("anthropic"),
        "pi" => None,
        provider => Some(provider),
    }
}

impl Agent {
    /// The first program of its name on PATH that is not a link back to us.
    pub fn locate(&self, env: &Env) -> Result<PathBuf> {
        let us = env.executable()?;
        let mut found =
            which::which_in_all(self.name, env.var("PATH"), env.cwd()?).into_iter().flatten();
        found.find(|path| path.canonicalize().is_ok_and(|path| path != us)).ok_or_else(|| {
            let message =
                format!("{} is not installed: there is no `{}` on PATH", self.title, self.name);
            Error::new(Kind::AgentMissing, message).hint(format!("run `{}`", self.install))
        })
    }

    /// Call this before the agent, or we, read its own files. It answers what the user should know.
    pub fn settle(&self, dirs: &Dirs) -> Vec<String> {
        self.native.settle.map(|settle| settle(dirs)).unwrap_or_default()
    }

    /// Its own record of a conversation, if it has one on this machine that we can find.
    pub fn transcript(&self, env: &Env, id: &str) -> Option<PathBuf> {
        let mut entries =
            walkdir::WalkDir::new(self.driver.transcripts?(env).ok()?).into_iter().flatten();
        entries
            .find(|entry| entry.file_name().to_string_lossy().contains(id))
            .map(walkdir::DirEntry::into_path)
    }

    pub fn starts_conversation(&self, args: &Args) -> bool {
        let is_plain = |first| {
            ["--help", "-h", "--version"].contains(&first) || self.plain_commands.contains(&first)
        };
        !args.first().is_some_and(is_plain)
    }

    /// The folder that it will work in.
    pub fn folder(&self, args: &Args, env: &Env) -> Result<PathBuf> {
        let cwd = env.cwd()?;
        let first = args.first().filter(|first| {
            self.folder_options.contains(&FIRST_ARGUMENT)
                && first.contains(['.', '/'])
                && cwd.join(first).is_dir()
        });
        let chosen = args.values(self.folder_options).pop().or(first.map(Into::into));
        Ok(chosen.map_or_else(|| cwd.to_owned(), |folder| cwd.join(folder)))
    }
}
