//! Reads the agent, the model, the cybo (a saved persona) and the effort that the configuration
//! asks for. Effort is the configuration's name for the model's thinking level.

use clap::ValueEnum;

use super::yaml_reader::{Severity, YamlField, YamlMap};
use crate::agent::{Engine, ThinkingLevel};
use crate::error::{Error, Result};
use crate::model::name::Name;

/// The choices made in one part of the configuration: a stage, a stage override or the defaults.
#[derive(Debug, Clone, Default)]
pub struct AgentPreferences {
    /// The agent's name as it was written. It is kept even if no such agent exists.
    pub agent: Option<String>,
    pub model: Option<String>,
    /// The slug of the cybo whose persona the agent takes.
    pub cybo: Option<Name>,
    pub effort: Option<ThinkingLevel>,
}

impl AgentPreferences {
    /// The YAML keys that [`Self::parse`] reads, including aliases.
    pub const KEYS: [&str; 6] = ["agent", "harness", "model", "cybo", "effort", "thinking"];

    /// Reads the preferences from `map`, and reports any invalid values.
    pub fn parse(map: &YamlMap<'_>) -> Self {
        Self {
            agent: map.get_aliased(&["agent", "harness"]).and_then(Self::parse_agent),
            model: map.get("model").and_then(YamlField::non_blank_text).map(str::to_owned),
            cybo: map.get("cybo").and_then(Self::parse_cybo),
            effort: map.get_aliased(&["effort", "thinking"]).and_then(Self::parse_effort),
        }
    }

    /// Reads an agent's name. An unknown name is reported as suspect rather than fatal, because a
    /// run only has to fail if one of its stages would use that agent.
    pub fn parse_agent(field: YamlField<'_>) -> Option<String> {
        let name = field.non_blank_text()?;
        if let Err(error) = parse_engine(name) {
            field.report(Severity::Suspect, error);
        }
        Some(name.to_owned())
    }

    /// Reads a level of effort. `none` and `max` are aliases for `off` and `xhigh`.
    pub fn parse_effort(field: YamlField<'_>) -> Option<ThinkingLevel> {
        let name = field.non_blank_text()?.to_lowercase();
        let ignore_case = true;
        let level = match name.as_str() {
            "none" => Ok(ThinkingLevel::Off),
            "max" => Ok(ThinkingLevel::Xhigh),
            _ => ThinkingLevel::from_str(&name, ignore_case).map_err(|_| {
                Error::invalid(format!("`{name}` is not a level of effort"))
                    .hint("use off, minimal, low, medium, high or xhigh")
            }),
        };
        field.ok_or_report(level)
    }

    /// Reads a cybo's slug, which may be written with a leading `@`.
    fn parse_cybo(field: YamlField<'_>) -> Option<Name> {
        let slug = field.non_blank_text()?.trim_start_matches('@');
        field.ok_or_report(slug.parse())
    }

    /// Fills each unset preference from `fallback`.
    pub fn with_fallback(self, fallback: &Self) -> Self {
        Self {
            agent: self.agent.or(fallback.agent.clone()),
            model: self.model.or(fallback.model.clone()),
            cybo: self.cybo.or(fallback.cybo.clone()),
            effort: self.effort.or(fallback.effort),
        }
    }
}

/// Parses the name of an engine (an agent CLI or the mock) in any letter case. Also accepts
/// `cursor`, which is the Python cybervisor's name for `cursor-agent`.
pub fn parse_engine(name: &str) -> Result<Engine> {
    match name.to_lowercase().as_str() {
        "cursor" => "cursor-agent".parse(),
        name => name.parse(),
    }
}
