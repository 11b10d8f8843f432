//! What a caller may ask of a conversation, and what an agent's description says about driving it.

use std::path::PathBuf;

use clap::ValueEnum;

use crate::agent::ToolHook;
use crate::agent::protocol::Protocol;
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::event::TurnOutcome;
pub use crate::model::session::ApprovalPolicy;
use crate::sys::env::Env;

#[derive(Debug, Clone, Default)]
pub struct DriverOptions {
    /// Where the agent works.
    pub working_dir: PathBuf,
    /// The agent's own id of the conversation to continue.
    pub resume_id: Option<String>,
    /// What that conversation has cost so far. Claude Code counts it in again.
    pub spent_usd: f64,
    /// Keep no record of the conversation, where the agent allows that.
    pub ephemeral: bool,
    pub model: ModelChoice,
    pub thinking: Option<ThinkingLevel>,
    pub approval: ApprovalPolicy,
    /// Offer it none of its own tools, where the agent allows that.
    pub disable_builtin_tools: bool,
    pub hook: Option<ToolHook>,
    /// Instructions that the protocol has to carry, as the agent's `equip` could not.
    pub protocol_instructions: Option<String>,
    /// Instructions to put before a conversation's first prompt, where nothing else can carry them.
    pub preface: Option<String>,
    /// Our server, for an ACP agent that takes it only with the session.
    pub mcp_server: Option<serde_json::Value>,
}

impl DriverOptions {
    /// `NAME=MODEL` if a model was chosen, for an agent that knows just one provider.
    pub fn model_flag(&self, name: &str) -> Option<String> {
        self.model.model.as_ref().map(|model| format!("{name}={model}"))
    }

    /// The thinking level, if one was chosen, as Copilot and Grok take it.
    pub fn reasoning_effort_flag(&self) -> Option<String> {
        self.thinking.map(|level| format!("--reasoning-effort={}", level.name("none")))
    }

    pub fn ensure_thinking_unset(&self) -> Result<()> {
        match self.thinking {
            Some(_) => Err(Error::usage("this agent has no setting for how much to think")
                .hint("leave out `--thinking`")),
            None => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum ThinkingLevel {
    Off,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
}

impl ThinkingLevel {
    /// The level's name, given what this agent calls the lowest.
    pub fn name(self, off: &'static str) -> &'static str {
        match self {
            Self::Off => off,
            Self::Minimal => "minimal",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::Xhigh => "xhigh",
        }
    }
}

#[derive(Debug)]
pub struct Driver {
    /// The arguments that make it speak its protocol, and ask before it acts.
    pub build_args: fn(&DriverOptions) -> Result<Vec<String>>,
    /// Variables that would stop it asking.
    pub auto_approve_env_vars: &'static [&'static str],
    pub new_protocol: fn(&DriverOptions) -> Box<dyn Protocol>,
    /// Corrects an ending, given the last piece of text before it.
    pub reclassify_outcome: fn(TurnOutcome, &str) -> TurnOutcome,
    /// The providers whose models it runs, as cybos name them. Empty: it takes `provider/model`.
    pub providers: &'static [&'static str],
    /// The folder in which it keeps its conversations, each under a name that holds its id.
    pub transcripts_dir: Option<fn(&Env) -> Result<PathBuf>>,
}

impl Driver {
    pub const KEEP_OUTCOME: fn(TurnOutcome, &str) -> TurnOutcome = |outcome, _| outcome;
}
