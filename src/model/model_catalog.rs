//! The models that an agent offers. The JSON has the shape of the Python cyborgy's.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelCatalog {
    /// The agent's name.
    pub tool: String,
    pub status: ModelCatalogStatus,
    /// Where the models come from.
    pub source: Option<String>,
    /// Why there are none, or why no better source was used.
    pub reason: Option<String>,
    pub fetched_at: Timestamp,
    pub models: Vec<Model>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelCatalogStatus {
    Ok,
    /// A fixed list, which may not be what this account can use.
    Fallback,
    /// Every source that the agent has was ruled out.
    Unknown,
    /// The agent is not installed.
    Unavailable,
    Error,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    /// What the agent's `--model` takes.
    pub id: String,
    pub display_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<ModelCapabilities>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelCapabilities {
    pub reasoning_levels: Vec<String>,
}

impl Model {
    pub fn new(id: &str, display_name: Option<&str>) -> Self {
        let display_name = display_name.unwrap_or(id).to_owned();
        Self { id: id.to_owned(), display_name, provider: None, capabilities: None }
    }

    pub fn with_reasoning<'a>(self, levels: impl IntoIterator<Item = &'a str>) -> Self {
        let reasoning_levels: Vec<_> = levels.into_iter().map(str::to_owned).collect();
        Self {
            capabilities: (!reasoning_levels.is_empty())
                .then_some(ModelCapabilities { reasoning_levels }),
            ..self
        }
    }

    /// Tells an id from the other words in an agent's output.
    pub fn looks_like_id(text: &str) -> bool {
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@~+[]=,".contains(c))
    }
}
