//! Defines the events of a turn, in one format that is the same for every agent.

mod error_text;
mod outcome;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::outcome::TurnOutcome;
use super::approval::Reply;
use super::run_handle::RunHandle;
use super::text;
use crate::model::ids::FileId;

/// The size to which the id and the name of a tool call are truncated.
const MAX_LABEL_BYTES: usize = 4 * 1024;
/// The maximum nesting depth of a JSON value in an event. JSON parsers have a recursion limit, and
/// this leaves room for the objects that enclose the value.
const MAX_JSON_DEPTH: usize = 64;

/// Something that happened in a session.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// The user sent a prompt to the session. Its turn may be queued behind earlier turns.
    Prompt { text: String },
    /// `worker` started to run the turn with `agent`.
    TurnStarted { agent: String, worker: String },
    /// The session continues with `agent` in a new conversation, which starts from a summary of the
    /// earlier turns.
    Rollover { reason: RolloverReason, agent: String },
    /// The agent reported its own id for the conversation. The id is needed to resume it.
    Conversation { id: String },
    /// The agent produced the next piece of its reply.
    Text { text: String },
    /// The agent produced the next piece of its reasoning.
    Thinking { text: String },
    /// The agent called a tool.
    ToolCall { id: String, name: String, input: Value },
    /// The tool call with this `id` finished.
    ToolResult { id: String, output: String, is_error: bool },
    /// The agent is waiting for approval to use a tool.
    ApprovalRequest { id: String, tool: String, input: Value },
    /// The user allowed or denied the approval request with this `id`.
    Decision {
        id: String,
        is_allowed: bool,
        #[serde(flatten)]
        reply: Reply,
        /// The name of the standing approval that was given with this decision, or has made it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        always: Option<String>,
    },
    /// The agent reported its token usage.
    Tokens(TokenUsage),
    /// Something happened that does not end the turn, such as a retry of the agent.
    Notice { text: String },
    /// The agent sent a file to its user.
    File { id: FileId, name: String, size: u64 },
    /// A pipeline run started. The stages are in the order in which the pipeline's file lists them.
    /// The event is repeated with no stages whenever `run` changes.
    Pipeline {
        stages: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        run: Option<RunHandle>,
    },
    /// An attempt at a pipeline stage started or ended.
    Stage { name: String, state: StageState, text: String },
    /// A pipeline run ended. `text` is its report, in Markdown.
    Report { text: String },
    /// The turn ended. This is the last event of every turn.
    TurnEnded { outcome: TurnOutcome },
    /// An event that this release cannot read, such as one that a newer release stored. It is kept
    /// unchanged, and otherwise ignored. Serde requires this variant to be the last.
    #[serde(untagged)]
    Unknown(UnknownEvent),
}

/// The JSON of an [`Event::Unknown`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnknownEvent {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(flatten)]
    pub fields: serde_json::Map<String, Value>,
}

/// The reason why a session continues in a new conversation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RolloverReason {
    ContextFull,
    CannotResume,
    AgentChanged,
    WorkerChanged,
    UsageLimit,
}

/// The state of an attempt at a pipeline stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageState {
    Running,
    Passed,
    /// The stage did its work, and its status is not a success, as when a review asks for changes.
    Unresolved,
    Failed,
}

/// The usage figures that an agent reports. A field is `None` if the agent did not report it.
///
/// Over a turn, `input`, `output` and `cost_usd` are summed. For `context_used` and `context_size`,
/// the latest report counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenUsage {
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub cost_usd: Option<f64>,
    /// The tokens that the turn has used so far, from an agent that gives `input` and `output` only
    /// when the turn ends. A budget counts these until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<u64>,
    /// The number of tokens that are currently in the model's context window.
    pub context_used: Option<u64>,
    /// The capacity of the model's context window, in tokens.
    pub context_size: Option<u64>,
}

impl Event {
    /// Returns the approximate size of the event's texts and inputs. Small fields, such as ids, are
    /// not counted.
    pub fn approx_bytes(&self) -> usize {
        match self {
            Self::Prompt { text }
            | Self::Text { text }
            | Self::Thinking { text }
            | Self::Notice { text }
            | Self::Report { text }
            | Self::ToolResult { output: text, .. } => text.len(),
            Self::ToolCall { input, .. } => input.to_string().len(),
            Self::ApprovalRequest { tool, input, .. } => tool.len() + input.to_string().len(),
            Self::TurnEnded { outcome } => outcome.to_string().len(),
            Self::Pipeline { stages, run } => {
                let run_texts = run.iter().flat_map(|run| [&run.id, &run.device, &run.folder]);
                stages.iter().chain(run_texts).map(String::len).sum()
            }
            Self::Stage { name, text, .. } => name.len() + text.len(),
            Self::Unknown(unknown) => {
                unknown.fields.values().map(|value| value.to_string().len()).sum()
            }
            Self::TurnStarted { .. }
            | Self::File { .. }
            | Self::Rollover { .. }
            | Self::Conversation { .. }
            | Self::Decision { .. }
            | Self::Tokens(_) => 0,
        }
    }

    /// Cuts the middle out of the event's text if it is longer than `max_bytes`.
    ///
    /// A tool's JSON input is converted to a string if it is too long, or if it is nested so deeply
    /// that a parser would reject the session that contains it.
    pub fn truncate_middle(&mut self, max_bytes: usize) {
        if let Self::ToolCall { input, .. } | Self::ApprovalRequest { input, .. } = self
            && !is_within_depth_limit(input)
        {
            *input = input.to_string().into();
        }
        if self.approx_bytes() <= max_bytes {
            return;
        }
        match self {
            Self::Prompt { text }
            | Self::Text { text }
            | Self::Thinking { text }
            | Self::Notice { text }
            | Self::Report { text }
            | Self::ToolResult { output: text, .. }
            | Self::TurnEnded {
                outcome:
                    TurnOutcome::Failed { reason: text, .. }
                    | TurnOutcome::UsageLimited { reason: text, .. }
                    | TurnOutcome::OverBudget { reason: text }
                    | TurnOutcome::Unresolved { reason: text }
                    | TurnOutcome::NotSignedIn { reason: text },
            } => *text = text::truncate_middle(text, max_bytes),
            Self::ToolCall { input, .. } | Self::ApprovalRequest { input, .. } => {
                *input = text::truncate_middle(&input.to_string(), max_bytes).into();
            }
            Self::TurnEnded { .. }
            | Self::TurnStarted { .. }
            | Self::File { .. }
            | Self::Pipeline { .. }
            | Self::Stage { .. }
            | Self::Rollover { .. }
            | Self::Conversation { .. }
            | Self::Decision { .. }
            | Self::Tokens(_)
            | Self::Unknown(_) => {}
        }
    }

    /// Truncates the id and the name of a tool call, and the id of a tool result. An agent may put
    /// a whole command in a tool's name, and [`Self::approx_bytes`] does not count these fields.
    pub fn truncate_labels(&mut self) {
        match self {
            Self::ToolCall { id, name, .. } => {
                *id = text::truncate_middle(id, MAX_LABEL_BYTES);
                *name = text::truncate_middle(name, MAX_LABEL_BYTES);
            }
            Self::ToolResult { id, .. } => *id = text::truncate_middle(id, MAX_LABEL_BYTES),
            _ => {}
        }
    }

    /// Returns whether the event comes from the model, which shows that the model got the prompt.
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

/// Returns whether `value` is shallow enough that a JSON parser can still read it after it is
/// embedded in an event or a response.
pub fn is_within_depth_limit(value: &Value) -> bool {
    nesting_depth(value) <= MAX_JSON_DEPTH
}

/// Returns the number of levels in `value`. A scalar or an empty container has one level.
fn nesting_depth(value: &Value) -> usize {
    let deepest_child = match value {
        Value::Array(items) => items.iter().map(nesting_depth).max(),
        Value::Object(fields) => fields.values().map(nesting_depth).max(),
        _ => None,
    };
    1 + deepest_child.unwrap_or(0)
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
