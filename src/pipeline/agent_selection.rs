//! Selects the engine (an agent CLI or the mock), the model and the cybo (a saved persona) that
//! run a stage.

use std::collections::BTreeMap;

use super::config::agent_preferences::{AgentPreferences, parse_engine};
use super::config::definition::Stage;
use super::config::settings::{FROM_THE_START, PipelineSettings};
use crate::agent::{ApprovalPolicy, DriverOptions, Engine, ThinkingLevel};
use crate::client::AppContext;
use crate::cybo;
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};

const DEFAULT_AGENT: &str = "claude";

/// An installed agent or the mock, with everything that is needed to start it for a stage.
#[derive(Debug, Clone)]
pub struct StageAgent {
    /// The agent CLI to start, or the mock, which starts no process.
    pub engine: Engine,
    /// The prompt of the stage's cybo. It is empty if the stage has no cybo.
    pub persona: String,
    /// The options, without the working directory, which a run's own worktree may yet change.
    pub options: DriverOptions,
}

impl StageAgent {
    /// Creates an agent that has no persona and may use every tool without approval.
    ///
    /// `thinking` is the level that the configuration calls `effort` or `model_effort`.
    ///
    /// Fails if the agent is not installed, or if it cannot be started with these options.
    pub fn new(
        app: &AppContext,
        engine: Engine,
        model: ModelChoice,
        thinking: Option<ThinkingLevel>,
    ) -> Result<Self> {
        let options = DriverOptions {
            model,
            thinking,
            approval: ApprovalPolicy::AllowAll,
            ..DriverOptions::default()
        };
        if let Engine::Agent(agent) = engine {
            agent.find_executable(&app.env)?;
            // The arguments are built only to find out whether the agent supports the options.
            (agent.driver.build_args)(&options).map_err(|error| {
                Error::invalid(error.message)
                    .with_context(agent.name)
                    .hint("remove the stage's `effort`, or `model_effort` in the global config")
            })?;
        }
        Ok(Self { engine, persona: String::new(), options })
    }
}

/// What the command line chooses for the stages that do not choose for themselves.
#[derive(Clone, Copy)]
pub struct RunChoices<'a> {
    /// The value of `--agent`.
    pub engine: Option<Engine>,
    /// The value of `--model`.
    pub model: Option<&'a str>,
}

/// Returns the agents for `stage`, keyed by the first iteration that each of them runs. An
/// iteration is one round of the stage's loop. The first agent has the key [`FROM_THE_START`].
pub async fn select_stage_agents(
    app: &AppContext,
    stage: &Stage,
    settings: &PipelineSettings,
    choices: RunChoices<'_>,
) -> Result<BTreeMap<u32, StageAgent>> {
    // A user who chooses the mock wants to spend nothing, so no other preference applies.
    if let Some(Engine::Mock) = choices.engine {
        let mock = StageAgent::new(app, Engine::Mock, ModelChoice::default(), None)?;
        return Ok(BTreeMap::from([(FROM_THE_START, mock)]));
    }
    let overrides_by_iteration = match settings.overrides.get(&stage.name) {
        Some(overrides) => overrides.clone(),
        None => BTreeMap::from([(FROM_THE_START, AgentPreferences::default())]),
    };

    let stage_preferences = &stage.agent_preferences;
    let mut agents = BTreeMap::new();
    let mut active_overrides = AgentPreferences::default();
    for (iteration, overrides) in overrides_by_iteration {
        // Each overridden setting stays in effect until a later iteration sets it again.
        active_overrides = overrides.with_fallback(&active_overrides);
        let mut preferences = active_overrides.clone().with_fallback(stage_preferences);

        // The stage's model belongs to the stage's agent, so another agent must not inherit it.
        let is_agent_replaced =
            stage_preferences.agent.is_some() && preferences.agent != stage_preferences.agent;
        if is_agent_replaced {
            preferences.model.clone_from(&active_overrides.model);
        }
        let agent = resolve_agent(app, preferences, &settings.defaults, choices).await?;
        agents.insert(iteration, agent);
    }
    Ok(agents)
}

/// Builds the agent that `preferences` ask for. Each unset preference has its own fallbacks:
///
/// - The engine comes from `choices`, the cybo, `defaults` or [`DEFAULT_AGENT`], in order.
/// - The model comes from `choices` if the engine is the run's own, or else from the cybo if the
///   engine supports its model. Otherwise it is the engine's default.
/// - The effort comes from `defaults`.
async fn resolve_agent(
    app: &AppContext,
    preferences: AgentPreferences,
    defaults: &AgentPreferences,
    choices: RunChoices<'_>,
) -> Result<StageAgent> {
    let cybo = match &preferences.cybo {
        Some(slug) => Some(cybo::find_by_slug(slug, app).await?),
        None => None,
    };

    let cybo_agent = cybo.as_ref().and_then(|cybo| cybo.engine.as_deref());
    let chosen_agent = choices.engine.map(Engine::name);
    let default_agent = defaults.agent.as_deref().unwrap_or(DEFAULT_AGENT);
    let agent_name =
        preferences.agent.as_deref().or(chosen_agent).or(cybo_agent).unwrap_or(default_agent);
    let engine = parse_engine(agent_name)?;
    // A model belongs to one agent, so a stage that is on another agent cannot use the run's.
    let is_runs_agent = parse_engine(chosen_agent.unwrap_or(default_agent)) == Ok(engine);
    let chosen_model = choices.model.filter(|_| is_runs_agent);

    let cybo_model =
        cybo.as_ref().map(|cybo| cybo.model.clone()).filter(|model| engine.supports_model(model));
    let preferred_model =
        preferences.model.as_deref().or(chosen_model).map(|model| engine.parse_model(model));
    let model = preferred_model.or(cybo_model).unwrap_or_default();
    let effort = preferences.effort.or(defaults.effort);

    let mut agent = StageAgent::new(app, engine, model, effort)?;
    agent.persona = cybo.as_ref().map(Cybo::prompt).unwrap_or_default();
    Ok(agent)
}
