//! How a turn ends, and what an agent's words for that mean.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Outcome {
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

impl Outcome {
    pub fn failed(reason: impl Into<String>) -> Self {
        Self::Failed { reason: reason.into() }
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
        if mentions(&USAGE_LIMITED) && !mentions(&["disk quota"]) {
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
