//! Defines the caller's options for a conversation with a driven agent, which is an agent that our
//! driver controls without a terminal.

use std::path::PathBuf;

use clap::ValueEnum;
use strum::IntoStaticStr;

use super::ToolHook;
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::session::ApprovalPolicy;

/// The options for one conversation with a driven agent.
#[derive(Debug, Clone, Default)]
pub struct DriverOptions {
    /// The directory that the agent works in.
    pub working_dir: PathBuf,
    /// The agent's own id of the conversation to resume, or `None` to start a new one.
    pub resume_id: Option<String>,
    /// The cost so far of the conversation to resume. Claude Code and OpenCode include this amount
    /// again in the costs that they report.
    pub spent_usd: f64,
    /// What is left of a cap on cost, if there is one.
    pub remaining_budget_usd: Option<f64>,
    /// Whether the agent should keep no record of the conversation. Not every agent supports this.
    pub ephemeral: bool,
    /// The provider and model to use.
    pub model: ModelChoice,
    /// The amount of reasoning to ask for, or `None` for the agent's default.
    pub thinking: Option<ThinkingLevel>,
    /// The policy for the agent's requests to use a tool.
    pub approval: ApprovalPolicy,
    /// Whether a user can answer the agent's questions, and accept its plans.
    pub can_ask_user: bool,
    /// Whether to turn off the agent's built-in tools. Not every agent supports this.
    pub disable_builtin_tools: bool,
    /// Whether the agent runs in our sandbox, in which it could not set up its own.
    pub is_sandboxed: bool,
    /// A check that can block a tool call before the agent makes it.
    pub hook: Option<ToolHook>,
    /// The instructions to send over the protocol, for an agent that cannot receive them through
    /// its arguments or environment.
    pub protocol_instructions: Option<String>,
    /// The instructions to put before the conversation's first prompt, for an agent that has no
    /// other way to receive them.
    pub preface: Option<String>,
    /// The MCP servers in ACP's format, for an agent that accepts them only when a session is opened.
    pub mcp_servers: Vec<serde_json::Value>,
    /// Whether we give the agent third-party MCP servers, which may take seconds to start.
    pub has_third_party_servers: bool,
}

impl DriverOptions {
    /// Returns the argument `FLAG=MODEL` if a model was chosen. The provider is left out, so this
    /// suits an agent that has only one provider.
    pub fn model_flag(&self, flag: &str) -> Option<String> {
        let model = self.model.model.as_ref()?;
        Some(format!("{flag}={model}"))
    }

    /// Returns the argument that sets the thinking level in Copilot and Grok, if a level was
    /// chosen.
    pub fn reasoning_effort_flag(&self) -> Option<String> {
        let level = self.thinking?;
        Some(format!("--reasoning-effort={}", level.name("none")))
    }

    /// Fails if a thinking level was chosen. Agents that have no such setting call this.
    pub fn ensure_thinking_unset(&self) -> Result<()> {
        if self.thinking.is_some() {
            return Err(Error::usage("this agent has no setting for how much to think")
                .hint("leave out `--thinking`"));
        }
        Ok(())
    }
}

/// The amount of reasoning that a model is asked to do, which some agents call "effort". The
/// variants are ordered from least to most, and callers compare them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ThinkingLevel {
    Off,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
}

impl ThinkingLevel {
    /// Returns the level's name. Agents differ in what they call [`Self::Off`], so the caller
    /// passes the agent's word for it as `off_name`.
    pub fn name(self, off_name: &'static str) -> &'static str {
        if self == Self::Off { off_name } else { self.into() }
    }
}
