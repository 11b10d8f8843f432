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
        let working_dir = app.env.cwd()?.to_owned();
        let options = DriverOptions {
            working_dir,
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

/// Returns the agents for `stage`, keyed by the first iteration that each of them runs. An
/// iteration is one round of the stage's loop. The first agent has the key [`FROM_THE_START`].
///
/// `engine_for_run` is the engine that the user chose for the whole run with `--agent`, if any.
pub async fn select_stage_agents(
    app: &AppContext,
    stage: &Stage,
    settings: &PipelineSettings,
    engine_for_run: Option<Engine>,
) -> Result<BTreeMap<u32, StageAgent>> {
    // A user who chooses the mock wants to spend nothing, so no other preference applies.
    if let Some(Engine::Mock) = engine_for_run {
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
        let agent = resolve_agent(app, preferences, &settings.defaults, engine_for_run).await?;
        agents.insert(iteration, agent);
    }
    Ok(agents)
}

/// Builds the agent that `preferences` ask for. Each unset preference has its own fallbacks:
///
/// - The engine comes from `engine_for_run`, the cybo, `defaults` or [`DEFAULT_AGENT`], in order.
/// - The model is the cybo's model if the engine supports it, and otherwise the engine's default.
/// - The effort comes from `defaults`.
async fn resolve_agent(
    app: &AppContext,
    preferences: AgentPreferences,
    defaults: &AgentPreferences,
    engine_for_run: Option<Engine>,
) -> Result<StageAgent> {
    let cybo = match &preferences.cybo {
        Some(slug) => Some(cybo::find_by_slug(slug, app).await?),
        None => None,
    };

    let cybo_agent = cybo.as_ref().and_then(|cybo| cybo.engine.as_deref());
    let agent_name = preferences
        .agent
        .as_deref()
        .or(engine_for_run.map(Engine::name))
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
