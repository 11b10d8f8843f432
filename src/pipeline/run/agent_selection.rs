//! Selects the agent, the model and the cybo that run a stage.

use std::collections::BTreeMap;

use clap::ValueEnum;

use crate::agent::{ApprovalPolicy, DriverOptions, Engine, ThinkingLevel};
use crate::client::AppContext;
use crate::cybo;
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::name::Name;
use crate::pipeline::config::definition::Stage;
use crate::pipeline::config::settings::PipelineSettings;
use crate::pipeline::config::yaml_reader::{Severity, YamlField, YamlMap};

const DEFAULT_AGENT: &str = "claude";

/// The choices made in one part of the configuration: a stage, a stage override or the defaults.
#[derive(Debug, Clone, Default)]
pub struct AgentPreferences {
    /// The agent's name as it was written. It may not name a known agent.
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

    /// Reads an agent's name. An unknown name is reported as suspect rather than fatal, because it
    /// only has to stop a run in which a stage would use it.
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
        let level = match name.as_str() {
            "none" => Ok(ThinkingLevel::Off),
            "max" => Ok(ThinkingLevel::Xhigh),
            _ => ThinkingLevel::from_str(&name, true).map_err(|_| {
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
    fn with_fallback(self, fallback: &Self) -> Self {
        Self {
            agent: self.agent.or(fallback.agent.clone()),
            model: self.model.or(fallback.model.clone()),
            cybo: self.cybo.or(fallback.cybo.clone()),
            effort: self.effort.or(fallback.effort),
        }
    }
}

/// Parses an agent's name in any letter case. Also accepts the names that the Python cybervisor
/// uses for agents.
pub fn parse_engine(name: &str) -> Result<Engine> {
    match name.to_lowercase().as_str() {
        "cursor" => "cursor-agent".parse(),
        name => name.parse(),
    }
}

/// An installed agent, with everything that is needed to start it for a stage.
#[derive(Debug, Clone)]
pub struct StageAgent {
    pub engine: Engine,
    /// The prompt of the stage's cybo. It is empty if the stage has no cybo.
    pub persona: String,
    pub options: DriverOptions,
}

impl StageAgent {
    /// Creates an agent that has no persona and may use every tool without approval.
    ///
    /// Fails if the agent is not installed, or if it cannot be started with these options.
    pub fn new(
        app: &AppContext,
        engine: Engine,
        model: ModelChoice,
        thinking: Option<ThinkingLevel>,
    ) -> Result<Self> {
        let working_dir = app.env.cwd()?.to_owned();
        let options = DriverOptions {
            working_dir,
            model,
            thinking,
            approval: ApprovalPolicy::All,
            ..DriverOptions::default()
        };
        if let Engine::Agent(agent) = engine {
            agent.find_executable(&app.env)?;
            // The arguments are built only to find out whether the agent supports the options.
            (agent.driver.build_args)(&options).map_err(|error| {
                Error::invalid(error.message)
                    .with_context(agent.name)
                    .hint("remove `effort`, or `model_effort` from the global config")
            })?;
        }
        Ok(Self { engine, persona: String::new(), options })
    }
}

/// Returns the agents for `stage`, keyed by the first iteration that each of them runs.
///
/// `run_engine` is the agent that the user chose for the whole run, if any.
pub async fn select_stage_agents(
    app: &AppContext,
    stage: &Stage,
    settings: &PipelineSettings,
    run_engine: Option<Engine>,
) -> Result<BTreeMap<u32, StageAgent>> {
    // A user who chooses the mock wants to spend nothing, so it overrides every other preference.
    if let Some(Engine::Mock) = run_engine {
        let mock = StageAgent::new(app, Engine::Mock, ModelChoice::default(), None)?;
        return Ok(BTreeMap::from([(0, mock)]));
    }
    let overrides_by_iteration = match settings.overrides.get(&stage.name) {
        Some(overrides) => overrides.clone(),
        None => BTreeMap::from([(0, AgentPreferences::default())]),
    };

    let stage_preferences = &stage.agent_preferences;
    let mut agents = BTreeMap::new();
    let mut active_overrides = AgentPreferences::default();
    for (iteration, overrides) in overrides_by_iteration {
        // An override stays in effect until that of a later iteration replaces it.
        active_overrides = overrides.with_fallback(&active_overrides);
        let mut preferences = active_overrides.clone().with_fallback(stage_preferences);

        // The stage's model belongs to the stage's agent, so another agent must not inherit it.
        let is_agent_replaced =
            stage_preferences.agent.is_some() && preferences.agent != stage_preferences.agent;
        if is_agent_replaced {
            preferences.model.clone_from(&active_overrides.model);
        }
        let agent = resolve_agent(app, preferences, &settings.defaults, run_engine).await?;
        agents.insert(iteration, agent);
    }
    Ok(agents)
}

/// Builds the agent that `preferences` ask for. Whatever they leave unset comes from the run's
/// agent, the cybo or `defaults`, in that order.
async fn resolve_agent(
    app: &AppContext,
    preferences: AgentPreferences,
    defaults: &AgentPreferences,
    run_engine: Option<Engine>,
) -> Result<StageAgent> {
    let cybo = match &preferences.cybo {
        Some(slug) => Some(cybo::find_by_slug(slug, app).await?),
        None => None,
    };

    let cybo_agent = cybo.as_ref().and_then(|cybo| cybo.engine.as_deref());
    let agent_name = preferences
        .agent
        .as_deref()
        .or(run_engine.map(Engine::name))
        .or(cybo_agent)
        .or(defaults.agent.as_deref())
        .unwrap_or(DEFAULT_AGENT);
    let engine = parse_engine(agent_name)?;

    let cybo_model =
        cybo.as_ref().map(|cybo| cybo.model.clone()).filter(|model| engine.supports_model(model));
    let preferred_model = preferences.model.map(|model| engine.parse_model(&model));
    let model = preferred_model.or(cybo_model).unwrap_or_default();
    let effort = preferences.effort.or(defaults.effort);

    let mut agent = StageAgent::new(app, engine, model, effort)?;
    agent.persona = cybo.as_ref().map(Cybo::prompt).unwrap_or_default();
    Ok(agent)
}
