//! How a turn ends, and what an agent's words for that mean.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::error_text::ErrorText;
use crate::error::Error;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum TurnOutcome {
    Completed,
    Failed {
        reason: String,
    },
    Cancelled,
    /// Whoever ran the turn has gone. It is never run again unasked.
    Interrupted,
    UsageLimited {
        reason: String,
        resets_at: Option<Timestamp>,
    },
    NotSignedIn {
        reason: String,
    },
}

impl TurnOutcome {
    pub fn failed(reason: impl Into<String>) -> Self {
        Self::Failed { reason: reason.into() }
    }

    /// A failure whose cause we know, and so what to do about it.
    pub fn failed_with_hint(reason: &str, hint: &str) -> Self {
        Self::failed(Error::failed(reason).hint(hint).to_string())
    }

    pub fn has_hint(&self) -> bool {
        matches!(self, Self::Failed { reason } if reason.contains("\nhint: "))
    }

    /// Whether the model refused the conversation as too long.
    pub fn is_context_overflow(&self) -> bool {
        const SIGNS: [&str; 5] = [
            "prompt is too long",
            "context window",
            "context length",
            "context_length",
            "maximum number of tokens",
        ];
        matches!(
            self,
            Self::Failed { reason } if SIGNS.iter().any(
                |sign| reason.to_lowercase().contains(sign)
            ),
        )
    }

    /// Sorts an error for which the agent gives only words.
    pub fn classify_error(reason: impl Into<String>) -> Self {
        let reason = reason.into();
        let text = ErrorText::new(&reason);
        if text.is_usage_limit() {
            Self::UsageLimited { reason, resets_at: None }
        } else if text.is_missing_login() {
            Self::NotSignedIn { reason }
        } else {
            Self::Failed { reason }
        }
    }
}

impl fmt::Display for TurnOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completed => f.write_str("finished"),
            Self::Failed { reason } => write!(f, "failed: {reason}"),
            Self::Cancelled => f.write_str("was cancelled"),
            Self::Interrupted => f.write_str("was interrupted"),
            Self::UsageLimited { reason, resets_at: None } => {
                write!(f, "has reached a usage limit: {reason}")
            }
            Self::UsageLimited { reason, resets_at: Some(time) } => {
                write!(f, "has reached a usage limit, until {time}: {reason}")
            }
            Self::NotSignedIn { reason } => write!(f, "is not signed in: {reason}"),
        }
    }
}
