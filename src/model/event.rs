//! What happens in a turn, in the same words for every agent.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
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
    Tokens(Tokens),
    /// Something that does not end the turn, such as a retry.
    Notice {
        text: String,
    },
    /// The last event of every turn.
    TurnEnded {
        outcome: Outcome,
    },
}

/// Whatever the agent reports. The first three add up over a turn; for the rest the latest counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub cost_usd: Option<f64>,
    pub context_used: Option<u64>,
    pub context_size: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Outcome {
    Completed,
    Failed { reason: String },
    Cancelled,
    UsageLimited { reason: String, resets_at: Option<Timestamp> },
    NotSignedIn { reason: String },
}

impl Outcome {
    pub fn failed(reason: impl Into<String>) -> Self {
        Self::Failed { reason: reason.into() }
    }

    /// Sorts an error for which the agent gives only words.
    pub fn from_error(reason: impl Into<String>) -> Self {
        const NOT_SIGNED_IN: [&str; 10] = [
            "401",
            "unauthorized",
            "unauthenticated",
            "authentication",
            "not authenticated",
            "api key",
            "logged in",
            "signed in",
            "login",
            "credentials",
        ];
        const USAGE_LIMITED: [&str; 7] = [
            "429",
            "402",
            "usage limit",
            "rate limit",
            "quota",
            "credit balance",
            "resource exhausted",
        ];
        let reason = reason.into();
        let words: Vec<_> =
            reason.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let words = format!(" {} ", words.join(" ").to_lowercase());
        let mentions =
            |signs: &[&str]| signs.iter().any(|sign| words.contains(&format!(" {sign} ")));
        if mentions(&USAGE_LIMITED) {
            Self::UsageLimited { reason, resets_at: None }
        } else if mentions(&NOT_SIGNED_IN) {
            Self::NotSignedIn { reason }
        } else {
            Self::Failed { reason }
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completed => f.write_str("finished"),
            Self::Failed { reason } => write!(f, "failed: {reason}"),
            Self::Cancelled => f.write_str("was cancelled"),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_sorted_by_whole_words() {
        assert!(matches!(
            Outcome::from_error("HTTP 401: bad x-api-key"),
            Outcome::NotSignedIn { .. }
        ));
        assert!(matches!(
            Outcome::from_error(r#"{"type":"rate_limit_error"} for this API key"#),
            Outcome::UsageLimited { .. }
        ));
        assert!(matches!(
            Outcome::from_error("cannot reach 127.0.0.1:44012"),
            Outcome::Failed { .. }
        ));
    }
}
