//! Defines [`Engine`], which selects what runs a conversation: a real agent or the mock.

use std::str::FromStr;

use super::driver::LiveUsage;
use super::{ALL_AGENTS, Agent, find_by_name};
use crate::error::{Error, Result};
use crate::model::budget::Budget;
use crate::model::cybo::{Cybo, ModelChoice};

const MOCK_ENGINE_NAME: &str = "mock";
const DEFAULT_ENGINE_NAME: &str = "pi";

/// The program that runs a conversation.
#[derive(Debug, Clone, Copy)]
pub enum Engine {
    /// One of the supported agents.
    Agent(&'static Agent),
    /// A built-in stand-in that needs no executable or account.
    Mock,
}

impl Engine {
    /// Returns the names of all engines, with the mock last.
    pub fn names() -> Vec<&'static str> {
        ALL_AGENTS.iter().map(|agent| agent.name).chain([MOCK_ENGINE_NAME]).collect()
    }

    /// Returns the engine that `cybo` (a saved persona) runs on unless the user chooses another.
    /// The result is PI if there is no cybo, or if the cybo does not specify an engine.
    pub fn for_cybo(cybo: Option<&Cybo>) -> Result<Self> {
        let configured_name = cybo.and_then(|cybo| cybo.engine.as_deref());
        configured_name.unwrap_or(DEFAULT_ENGINE_NAME).parse()
    }

    /// Returns the name that users select this engine by.
    pub fn name(self) -> &'static str {
        match self {
            Self::Agent(agent) => agent.name,
            Self::Mock => MOCK_ENGINE_NAME,
        }
    }

    /// Returns whether this engine can run the chosen model. For example, `claude` cannot run a
    /// model whose provider is `openai`.
    pub fn supports_model(self, choice: &ModelChoice) -> bool {
        let Self::Agent(agent) = self else { return true };
        let Some(provider) = &choice.provider else { return true };
        let supported_providers = agent.driver.providers;
        supported_providers.is_empty() || supported_providers.contains(&provider.as_str())
    }

    /// Fails if `budget` has a cap that could not stop this engine in the middle of a turn, because
    /// the engine does not report that figure as it goes.
    pub fn check_budget(self, budget: Budget) -> Result<()> {
        let Self::Agent(agent) = self else { return Ok(()) };
        let live_usage = agent.driver.live_usage;
        let (figure, required) = if budget.max_cost_usd.is_some() {
            ("cost", LiveUsage::TokensAndCost)
        } else if budget.max_tokens.is_some() {
            ("tokens", LiveUsage::Tokens)
        } else {
            return Ok(());
        };
        if live_usage >= required {
            return Ok(());
        }

        let message = format!(
            "{} does not report its {figure} during a turn, so a cap on that could not stop it",
            agent.name
        );
        let mut error = Error::usage(message);
        if live_usage == LiveUsage::Tokens {
            error = error.hint("cap its tokens instead, with `--max-tokens`");
        }
        let capable_agents = ALL_AGENTS.iter().filter(|agent| agent.driver.live_usage >= required);
        let names: Vec<_> = capable_agents.map(|agent| agent.name).collect();
        Err(error.hint(format!("the agents that report it are {}", names.join(", "))))
    }

    /// Parses a model name that the user typed.
    ///
    /// The text is read as `provider/model` if this engine supports that provider. Otherwise the
    /// whole text is taken as the engine's own id for a model.
    pub fn parse_model(self, text: &str) -> ModelChoice {
        if let Some(choice) = ModelChoice::parse(text)
            && choice.model.is_some()
            && self.supports_model(&choice)
        {
            return choice;
        }
        ModelChoice { provider: None, model: Some(text.to_owned()) }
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
        if name == MOCK_ENGINE_NAME {
            return Ok(Self::Mock);
        }
        let Some(agent) = find_by_name(name) else {
            let hint = format!("use one of {}", Self::names().join(", "));
            return Err(Error::invalid(format!("`{name}` is not an agent")).hint(hint));
        };
        Ok(Self::Agent(agent))
    }
}
