//! What happens in a turn, in the same words for every agent.

mod error_text;
mod outcome;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::outcome::TurnOutcome;
use super::text;

const LABEL_BYTES: usize = 4 << 10;
const MAX_DEPTH: usize = 64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// What the user has sent to a session. Its turn may have to wait for earlier ones.
    Prompt {
        text: String,
    },
    TurnStarted {
        agent: String,
        worker: String,
    },
    /// From here on, `agent` works in a fresh conversation of its own.
    Rollover {
        reason: RolloverReason,
        agent: String,
    },
    /// The agent's own id for the conversation, by which it can be resumed.
    Conversation {
        id: String,
    },
    /// The next piece of the answer.
    Text {
        text: String,
    },
    Thinking {
        text: String,
    },
    ToolCall {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        id: String,
        output: String,
        is_error: bool,
    },
    /// The agent waits for leave to use a tool.
    ApprovalRequest {
        id: String,
        tool: String,
        input: Value,
    },
    /// The user's answer to that request.
    Decision {
        id: String,
        is_allowed: bool,
    },
    Tokens(TokenUsage),
    /// Something that does not end the turn, such as a retry.
    Notice {
        text: String,
    },
    /// The agent has sent its user a file.
    File {
        id: String,
        name: String,
        size: u64,
    },
    /// A pipeline run begins. Its stages are in the order of its file.
    Pipeline {
        stages: Vec<String>,
    },
    /// An attempt at a stage begins or ends.
    Stage {
        name: String,
        state: StageState,
        text: String,
    },
    /// The last event of every turn.
    TurnEnded {
        outcome: TurnOutcome,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RolloverReason {
    ContextFull,
    CannotResume,
    AgentChanged,
    WorkerChanged,
    UsageLimit,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageState {
    Running,
    Passed,
    Failed,
}

/// Whatever the agent reports. The first three add up over a turn; for the rest the latest counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenUsage {
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub cost_usd: Option<f64>,
    pub context_used: Option<u64>,
    pub context_size: Option<u64>,
}

impl Event {
    /// About how many bytes it takes.
    pub fn approx_bytes(&self) -> usize {
        match self {
            Self::Prompt { text }
            | Self::Text { text }
            | Self::Thinking { text }
            | Self::Notice { text }
            | Self::ToolResult { output: text, .. } => text.len(),
            Self::ToolCall { input, .. } => input.to_string().len(),
            Self::ApprovalRequest { tool, input, .. } => tool.len() + input.to_string().len(),
            Self::TurnEnded { outcome } => outcome.to_string().len(),
            Self::Pipeline { stages } => stages.iter().map(String::len).sum(),
            Self::Stage { name, text, .. } => name.len() + text.len(),
            Self::TurnStarted { .. }
            | Self::File { .. }
            | Self::Rollover { .. }
            | Self::Conversation { .. }
            | Self::Decision { .. }
            | Self::Tokens(_) => 0,
        }
    }

    /// Cuts the middle out of a text that is longer than `max` bytes. An input becomes text if it is that
    /// long, or nested so deeply that no parser would read it inside a session.
    pub fn truncate_middle(&mut self, max: usize) {
        if let Self::ToolCall { input, .. } | Self::ApprovalRequest { input, .. } = self
            && !is_within_depth_limit(input)
        {
            *input = input.to_string().into();
        }
        if self.approx_bytes() <= max {
            return;
        }
        match self {
            Self::Prompt { text }
            | Self::Text { text }
            | Self::Thinking { text }
            | Self::Notice { text }
            | Self::ToolResult { output: text, .. }
            | Self::TurnEnded {
                outcome:
                    TurnOutcome::Failed { reason: text }
                    | TurnOutcome::UsageLimited { reason: text, .. }
                    | TurnOutcome::NotSignedIn { reason: text },
            } => *text = text::truncate_middle(text, max),
            Self::ToolCall { input, .. } | Self::ApprovalRequest { input, .. } => {
                *input = text::truncate_middle(&input.to_string(), max).into();
            }
            Self::TurnEnded { .. }
            | Self::TurnStarted { .. }
            | Self::File { .. }
            | Self::Pipeline { .. }
            | Self::Stage { .. }
            | Self::Rollover { .. }
            | Self::Conversation { .. }
            | Self::Decision { .. }
            | Self::Tokens(_) => {}
        }
    }

    /// An agent may put a whole command in a tool's name, and only inputs and texts count as size.
    pub fn truncate_labels(&mut self) {
        let labels = match self {
            Self::ToolCall { id, name, .. } => vec![id, name],
            Self::ToolResult { id, .. } => vec![id],
            _ => Vec::new(),
        };
        labels.into_iter().for_each(|label| *label = text::truncate_middle(label, LABEL_BYTES));
    }

    /// Whether it shows that the model has taken up the prompt.
    pub fn is_model_output(&self) -> bool {
        matches!(
            self,
            Self::Text { .. }
                | Self::Thinking { .. }
                | Self::ToolCall { .. }
                | Self::ApprovalRequest { .. }
        )
    }
}

/// Whether a parser will still read it inside what we wrap it in.
pub fn is_within_depth_limit(value: &Value) -> bool {
    depth(value) <= MAX_DEPTH
}

fn depth(value: &Value) -> usize {
    let inner = value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|fields| fields.values()));
    1 + inner.map(depth).max().unwrap_or(0)
}

impl fmt::Display for RolloverReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ContextFull => "the context is full",
            Self::CannotResume => "the last conversation cannot be resumed",
            Self::AgentChanged => "the agent has changed",
            Self::WorkerChanged => "the worker has changed",
            Self::UsageLimit => "a usage limit was reached",
        })
    }
}
