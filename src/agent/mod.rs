//! Describes the supported coding agents: how to find, launch, drive and query each of them.
//!
//! Each agent has a module of its own and one entry in [`ALL_AGENTS`]. To drive an agent is to
//! control it through its protocol, without a terminal.

mod agents;
mod args;
mod driver;
mod engine;
mod hook;
mod launch_context;
mod native_config;
mod native_setup;
mod options;
mod probe;
mod prober;
mod prompt_hook;
mod protocol;
mod state;
pub mod transcript;

use std::path::PathBuf;

use self::agents::{claude, codex, copilot, cursor, devin, gemini, grok, opencode, pi};
pub use self::args::AgentArgs;
pub use self::driver::Conversation;
use self::driver::Driver;
pub use self::engine::Engine;
pub use self::hook::{ToolHook, ToolIntent, ToolRequest};
pub use self::launch_context::{
    Invocation, LaunchContext, McpServerConfig, PLUGIN_NAME, SKILLS_DIR,
};
use self::native_config::NativeConfig;
use self::native_setup::NativeSetup;
pub use self::native_setup::{LoadedSetup, NativeServer, SERVER_OPTION, SetupPaths, list_skills};
pub use self::options::{DriverOptions, ThinkingLevel};
pub use self::probe::{Framing, PipeProbe, Probe};
pub use self::prober::{MODEL_CATALOG_TTL, ModelSourceKind, Prober};
use self::prober::{ModelSource, UsageSource};
pub use self::prompt_hook::PromptHook;
use self::state::AgentState;
use self::transcript::{Transcript, TranscriptFormat};
use crate::error::{Error, ErrorKind, Result};
use crate::model::cybo::ModelChoice;
pub use crate::model::session::ApprovalPolicy;
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;

/// Every supported agent.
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

/// The size limit for one command-line argument. Linux refuses to start a program with an argument
/// of this many bytes or more.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024;
/// A placeholder in [`Agent::working_dir_options`]. It means that the agent takes its first
/// argument as its working directory, if that argument contains `.` or `/` and is a directory.
const POSITIONAL_DIR_ARG: &str = "[FOLDER]";

/// The description of one coding agent's command-line program.
#[derive(Debug)]
pub struct Agent {
    /// The name of the agent's executable, which is also the name of our command that wraps it.
    pub name: &'static str,
    /// The product name that messages use, such as "Claude Code".
    pub display_name: &'static str,
    /// The shell command that installs the agent.
    pub install_command: &'static str,
    /// The subcommands and flags that start no conversation when they are the first argument. We
    /// add nothing to such a command line.
    passthrough_commands: &'static [&'static str],
    /// The options that change the agent's working directory.
    working_dir_options: &'static [&'static str],
    /// Adds our MCP server, prompt and skills to the user's arguments. All of the user's own
    /// settings must stay in force.
    pub build_invocation: fn(&LaunchContext<'_>, AgentArgs) -> Result<Invocation>,
    /// The settings for running the agent without a terminal.
    pub driver: Driver,
    /// The locations and format of the agent's own configuration.
    pub native_config: NativeConfig,
    /// The instructions, skills and slash commands that the agent loads by itself.
    pub native_setup: NativeSetup,
    /// The files that the agent keeps, which the sandbox opens to it and hides from other agents.
    pub state: AgentState,
    /// How to read the conversations that the agent saves, if that is known.
    pub transcripts: Option<TranscriptFormat>,
    /// The argument that, followed by a prompt, runs one turn without a terminal.
    pub headless_arg: &'static str,
    /// The prefix of Spec Kit's commands in this agent, such as `/speckit-`.
    pub speckit_prefix: &'static str,
    /// The ways to list the agent's models, in order of preference.
    model_sources: &'static [ModelSource],
    /// The way to read the agent's usage quota, if there is one.
    usage_source: Option<UsageSource>,
}

/// Returns the agent whose executable is called `name`.
pub fn find_by_name(name: &str) -> Option<&'static Agent> {
    ALL_AGENTS.into_iter().find(|agent| agent.name == name)
}

/// Returns the provider of `choice` under the name that PI and OpenCode use for it.
///
/// Returns `None` for `pi`, which is an agent and not a provider.
pub fn canonical_provider(choice: &ModelChoice) -> Option<&str> {
    match choice.provider.as_deref()? {
        "claude" => Some("anthropic"),
        "pi" => None,
        provider => Some(provider),
    }
}

impl Agent {
    /// Returns the first executable on `PATH` that has the agent's name and is not a link to our
    /// own binary.
    pub fn find_executable(&self, env: &Env) -> Result<PathBuf> {
        let own_executable = env.executable()?;
        let candidates = which::which_in_all(self.name, env.var("PATH"), env.cwd()?);
        for candidate in candidates.into_iter().flatten() {
            if candidate.canonicalize().is_ok_and(|resolved| resolved != own_executable) {
                return Ok(candidate);
            }
        }
        let message =
            format!("{} is not installed: there is no `{}` on PATH", self.display_name, self.name);
        let hint = format!("run `{}`", self.install_command);
        Err(Error::new(ErrorKind::AgentMissing, message).hint(hint))
    }

    /// Copies what earlier launches wrote to a substitute home into the agent's real home, and
    /// returns warnings for the user. Does nothing for an agent that has no substitute home.
    ///
    /// Call this before starting the agent, and before reading any of the agent's own files.
    pub fn sync_home(&self, dirs: &Dirs) -> Vec<String> {
        match self.native_config.sync_home {
            Some(sync) => sync(dirs),
            None => Vec::new(),
        }
    }

    /// Returns the path of the agent's own transcript of a conversation, if one can be found on
    /// this machine.
    pub fn find_transcript(&self, env: &Env, conversation_id: &str) -> Option<PathBuf> {
        let mut path = None;
        let mut keep_first_match = |transcript: Transcript| {
            // An agent could not make use of a database that holds all conversations.
            if transcript.size > 0 && transcript.name.contains(conversation_id) {
                path.get_or_insert(transcript.path);
            }
        };
        (self.transcripts.as_ref()?.list)(env, &mut keep_first_match).ok()?;
        path
    }

    /// Returns whether `args` start a conversation. A request for help or for the version does
    /// not, and neither does one of the agent's passthrough commands.
    pub fn starts_conversation(&self, args: &AgentArgs) -> bool {
        let Some(first_arg) = args.first() else { return true };
        let is_passthrough = ["--help", "-h", "--version"].contains(&first_arg)
            || self.passthrough_commands.contains(&first_arg);
        !is_passthrough
    }

    /// Returns the directory that the agent will work in when it is started with `args`.
    pub fn working_dir(&self, args: &AgentArgs, env: &Env) -> Result<PathBuf> {
        let cwd = env.cwd()?;
        if let Some(dir) = args.option_values(self.working_dir_options).pop() {
            return Ok(cwd.join(dir));
        }
        if self.working_dir_options.contains(&POSITIONAL_DIR_ARG)
            && let Some(first_arg) = args.first()
            && first_arg.contains(['.', '/'])
            && cwd.join(first_arg).is_dir()
        {
            return Ok(cwd.join(first_arg));
        }
        Ok(cwd.to_owned())
    }
}
