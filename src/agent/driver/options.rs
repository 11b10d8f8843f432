//! What a caller may ask of a conversation, and what an agent's description says about driving it.

use std::path::PathBuf;

use clap::ValueEnum;

use crate::agent::Hook;
use crate::agent::protocol::Protocol;
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::event::Outcome;
pub use crate::model::session::Approval;
use crate::sys::env::Env;

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Where the agent works.
    pub folder: PathBuf,
    /// The agent's own id of the conversation to continue.
    pub resume: Option<String>,
    /// What that conversation has cost so far. Claude Code counts it in again.
    pub spent_usd: f64,
    /// Keep no record of the conversation, where the agent allows that.
    pub ephemeral: bool,
    pub model: ModelChoice,
    pub thinking: Option<Thinking>,
    pub approval: Approval,
    /// Offer it none of its own tools, where the agent allows that.
    pub is_toolless: bool,
    pub hook: Option<Hook>,
    /// Instructions that the protocol has to carry, as the agent's `equip` could not.
    pub rules: Option<String>,
    /// Instructions to put before a conversation's first prompt, where nothing else can carry them.
    pub preface: Option<String>,
    /// Our server, for an ACP agent that takes it only with the session.
    pub mcp_server: Option<serde_json::Value>,
}

impl Options {
    /// `NAME=MODEL` if a model was chosen, for an agent that knows just one provider.
    pub fn model_flag(&self, name: &str) -> Option<String> {
        self.model.model.as_ref().map(|model| format!("{name}={model}"))
    }

    /// The thinking level, if one was chosen, as Copilot and Grok take it.
    pub fn reasoning_effort_flag(&self) -> Option<String> {
        self.thinking.map(|level| format!("--reasoning-effort={}", level.name("none")))
    }

    pub fn refuse_thinking(&self) -> Result<()> {
        match self.thinking {
            Some(_) => Err(Error::usage("this agent has no setting for how much to think")
                .hint("leave out `--thinking`")),
            None => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Thinking {
    Off,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
}

impl Thinking {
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
    pub args: fn(&Options) -> Result<Vec<String>>,
    /// Variables that would stop it asking.
    pub unset: &'static [&'static str],
    pub protocol: fn(&Options) -> Box<dyn Protocol>,
    /// Corrects an ending, given the last piece of text before it.
    pub reclassify: fn(Outcome, &str) -> Outcome,
    /// The providers whose models it runs, as cybos name them. Empty: it takes `provider/model`.
    pub providers: &'static [&'static str],
    /// The folder in which it keeps its conversations, each under a name that holds its id.
    pub transcripts: Option<fn(&Env) -> Result<PathBuf>>,
}

impl Driver {
    pub const AS_REPORTED: fn(Outcome, &str) -> Outcome = |outcome, _| outcome;
}
