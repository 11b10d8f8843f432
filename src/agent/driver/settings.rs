//! Defines the settings with which the driver runs an agent without a terminal.

use crate::agent::options::DriverOptions;
use crate::agent::protocol::Protocol;
use crate::error::Result;
use crate::model::event::TurnOutcome;

/// The settings for running one agent without a terminal.
#[derive(Debug)]
pub struct Driver {
    /// Builds the arguments that make the agent speak its protocol and ask before it uses a tool.
    pub build_args: fn(&DriverOptions) -> Result<Vec<String>>,
    /// The environment variables that would stop the agent from asking for approval. They are
    /// removed under `ApprovalPolicy::Ask`.
    pub auto_approve_env_vars: &'static [&'static str],
    /// Creates the state machine for the agent's protocol.
    pub new_protocol: fn(&DriverOptions) -> Box<dyn Protocol>,
    /// Corrects the outcome that the agent reported for a turn, given the turn's last piece of
    /// text. Some agents send an error as text and then report success.
    pub reclassify_outcome: fn(TurnOutcome, &str) -> TurnOutcome,
    /// What the agent reports after each request to its model, which decides the caps that it allows.
    pub live_usage: LiveUsage,
    /// The providers whose models the agent can run, under the names that cybos (saved personas)
    /// use. An empty list means that the agent accepts any `provider/model`.
    pub providers: &'static [&'static str],
}

/// The figures that an agent reports during a turn. Each variant includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LiveUsage {
    Nothing,
    Tokens,
    TokensAndCost,
}

impl Driver {
    /// The value of `reclassify_outcome` for an agent whose outcomes need no correction.
    pub const KEEP_OUTCOME: fn(TurnOutcome, &str) -> TurnOutcome = |outcome, _| outcome;
}
