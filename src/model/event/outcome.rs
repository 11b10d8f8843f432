//! Defines the ways in which a turn can end, and classifies an agent's error messages into them.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::error_text::ErrorText;
use crate::error::Error;

/// Lowercase phrases that appear in an error when a conversation is too long for the model.
const CONTEXT_OVERFLOW_PHRASES: [&str; 5] = [
    "prompt is too long",
    "context window",
    "context length",
    "context_length",
    "maximum number of tokens",
];

/// Lowercase phrases that appear in an error when an agent cannot find the conversation that it was
/// asked to resume.
///
/// OpenCode has no phrase, because it gives the same error for any failure of its session service.
const MISSING_CONVERSATION_PHRASES: [&str; 9] = [
    // Claude Code
    "no conversation found",
    // Codex
    "no rollout found for thread id",
    // Gemini
    "invalid session identifier",
    "no previous sessions found",
    // Copilot
    "resource not found: session",
    // Grok
    "fs_not_found",
    // PI
    "no session found matching",
    // Other agents that speak ACP
    "session not found",
    // Our own error for an agent that cannot resume at all
    "cannot continue a conversation",
];

/// The way in which a turn ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum TurnOutcome {
    /// The agent finished the turn.
    Completed,
    /// The turn ended with an error that no other variant describes.
    Failed {
        reason: String,
        /// Whether the model returned an error, and nothing else, for a stored session's resumed
        /// conversation. If that happens in two turns in a row, the conversation is replaced.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        was_rejected: bool,
    },
    /// The turn was stopped on request.
    Cancelled,
    /// The process that ran the turn went away. The turn is not retried automatically.
    Interrupted,
    /// The agent's account reached a usage limit, which ends at `resets_at` if that is known.
    UsageLimited { reason: String, resets_at: Option<Timestamp> },
    /// The session or the run has used up its budget. The reason says which cap it has reached.
    OverBudget { reason: String },
    /// A pipeline run stopped where the user had asked it to.
    Paused { next_stage: String },
    /// A pipeline run neither succeeded nor failed, for example because its work is not verified.
    Unresolved { reason: String },
    /// The agent has no valid login.
    NotSignedIn { reason: String },
    /// An outcome that this release cannot read, such as one that a newer release stored. It is
    /// kept unchanged, and does not count as a success.
    #[serde(untagged)]
    Unknown(UnknownOutcome),
}

/// The JSON of a [`TurnOutcome::Unknown`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnknownOutcome {
    pub status: String,
    #[serde(flatten)]
    pub fields: serde_json::Map<String, serde_json::Value>,
}

impl TurnOutcome {
    /// Creates a failed outcome with the given reason.
    pub fn failed(reason: impl Into<String>) -> Self {
        Self::Failed { reason: reason.into(), was_rejected: false }
    }

    /// Creates a failed outcome for a known cause. The hint, which says what to do about it, is
    /// appended to the reason.
    pub fn failed_with_hint(reason: &str, hint: &str) -> Self {
        Self::failed(Error::failed(reason).hint(hint).to_string())
    }

    /// Returns whether this is a failure whose reason already includes a hint.
    pub fn has_hint(&self) -> bool {
        matches!(self, Self::Failed { reason, .. } if reason.contains("\nhint: "))
    }

    /// Returns whether the model rejected the conversation because it is too long.
    pub fn is_context_overflow(&self) -> bool {
        let Self::Failed { reason, .. } = self else {
            return false;
        };
        let reason = reason.to_lowercase();
        CONTEXT_OVERFLOW_PHRASES.iter().any(|phrase| reason.contains(phrase))
    }

    /// Classifies an error that the agent reports only as a message, with no error code.
    pub fn classify_error(reason: impl Into<String>) -> Self {
        let reason = reason.into();
        let text = ErrorText::new(&reason);
        if text.is_usage_limit() {
            Self::UsageLimited { reason, resets_at: None }
        } else if text.is_missing_login() {
            Self::NotSignedIn { reason }
        } else {
            Self::failed(reason)
        }
    }

    /// Returns whether the agent failed because it could not find the conversation to resume.
    pub fn is_missing_conversation(&self) -> bool {
        let Self::Failed { reason, .. } = self else { return false };
        let reason = reason.to_lowercase();
        MISSING_CONVERSATION_PHRASES.iter().any(|phrase| reason.contains(phrase))
    }
}

impl fmt::Display for TurnOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completed => f.write_str("finished"),
            Self::Failed { reason, .. } => write!(f, "failed: {reason}"),
            Self::Cancelled => f.write_str("was cancelled"),
            Self::Paused { next_stage } => write!(f, "has paused before `{next_stage}`"),
            Self::Unresolved { reason } => write!(f, "is unresolved: {reason}"),
            Self::Unknown(outcome) => {
                write!(f, "ended as `{}`, which this release does not know", outcome.status)
            }
            Self::Interrupted => f.write_str("was interrupted"),
            Self::UsageLimited { reason, resets_at: None } => {
                write!(f, "has reached a usage limit: {reason}")
            }
            Self::UsageLimited { reason, resets_at: Some(time) } => {
                write!(f, "has reached a usage limit, until {time}: {reason}")
            }
            Self::OverBudget { reason } => {
                write!(f, "was stopped, as the budget is spent: {reason}")
            }
            Self::NotSignedIn { reason } => write!(f, "is not signed in: {reason}"),
        }
    }
}
