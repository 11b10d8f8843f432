//! Describes the models that an agent offers.
//!
//! These types serialize to the same JSON shape as the Python implementation of cyborgy uses.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The result of asking one agent for its list of models.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelCatalog {
    /// The agent's name.
    pub tool: String,
    pub status: ModelCatalogStatus,
    /// The label of the source that supplied the list, or `None` if no source did.
    pub source: Option<String>,
    /// The reason why there are no models, or why a better source was not used.
    pub reason: Option<String>,
    pub fetched_at: Timestamp,
    pub models: Vec<Model>,
}

/// Whether an agent's models could be listed, and how reliable the list is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelCatalogStatus {
    /// The models were read from one of the agent's regular sources.
    Ok,
    /// The models come from a fixed list, which may differ from what this account can use.
    Fallback,
    /// No source was tried, because all of the agent's sources were excluded.
    Unknown,
    /// The agent is not installed.
    Unavailable,
    /// The agent could not be probed, or every source that was tried failed or listed no models.
    Error,
}

/// One model that an agent offers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    /// The value to pass to the agent's `--model` option.
    pub id: String,
    pub display_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<ModelCapabilities>,
}

/// The optional features that a model supports.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelCapabilities {
    /// The levels of reasoning effort that the model accepts.
    pub reasoning_levels: Vec<String>,
}

impl Model {
    /// Creates a model with no provider or capabilities. The display name defaults to the id.
    pub fn new(id: &str, display_name: Option<&str>) -> Self {
        let display_name = display_name.unwrap_or(id).to_owned();
        Self { id: id.to_owned(), display_name, provider: None, capabilities: None }
    }

    /// Returns the model with the given reasoning levels, or with no capabilities if `levels` is
    /// empty.
    pub fn with_reasoning<'a>(self, levels: impl IntoIterator<Item = &'a str>) -> Self {
        let reasoning_levels: Vec<_> = levels.into_iter().map(str::to_owned).collect();
        if reasoning_levels.is_empty() {
            return Self { capabilities: None, ..self };
        }
        Self { capabilities: Some(ModelCapabilities { reasoning_levels }), ..self }
    }

    /// Returns whether `text` could be a model id. This separates ids from the other words in an
    /// agent's output.
    pub fn looks_like_id(text: &str) -> bool {
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@~+[]=,".contains(c))
    }
}
