//! Selects the agent, the model and the cybo that run a stage.

use std::collections::BTreeMap;

use super::config::agent_preferences::{AgentPreferences, parse_engine};
use super::config::definition::Stage;
use super::config::settings::PipelineSettings;
use crate::agent::{ApprovalPolicy, DriverOptions, Engine, ThinkingLevel};
use crate::client::AppContext;
use crate::cybo;
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};

const DEFAULT_AGENT: &str = "claude";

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
            approval: ApprovalPolicy::AllowAll,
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
