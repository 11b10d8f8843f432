//! What can hold a conversation: one of the agents, or the mock.

use std::str::FromStr;

use super::{ALL_AGENTS, Agent, find_by_name};
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};

const MOCK: &str = "mock";

#[derive(Debug, Clone, Copy)]
pub enum Engine {
    Agent(&'static Agent),
    Mock,
}

impl Engine {
    pub fn names() -> Vec<&'static str> {
        ALL_AGENTS.iter().map(|agent| agent.name).chain([MOCK]).collect()
    }

    /// The one that a cybo runs on unless another is chosen.
    pub fn for_cybo(cybo: Option<&Cybo>) -> Result<Self> {
        cybo.and_then(|cybo| cybo.engine.as_deref()).unwrap_or("pi").parse()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Agent(agent) => agent.name,
            Self::Mock => MOCK,
        }
    }

    /// Whether it can run this model. `claude` cannot run one of `openai`.
    pub fn supports_model(self, choice: &ModelChoice) -> bool {
        let (Self::Agent(agent), Some(provider)) = (self, &choice.provider) else { return true };
        agent.driver.providers.is_empty() || agent.driver.providers.contains(&provider.as_str())
    }

    /// Reads a model as typed: `provider/model`, or the engine's own id for one.
    pub fn parse_model(self, text: &str) -> ModelChoice {
        let with_provider = ModelChoice::parse(text)
            .filter(|choice| choice.model.is_some() && self.supports_model(choice));
        with_provider.unwrap_or(ModelChoice { provider: None, model: Some(text.to_owned()) })
    }
}

impl PartialEq for Engine {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let engine =
            if name == MOCK { Some(Self::Mock) } else { find_by_name(name).map(Self::Agent) };
        engine.ok_or_else(|| {
            Error::invalid(format!("`{name}` is not an agent"))
                .hint(format!("use one of {}", Self::names().join(", ")))
        })
    }
}
