//! Which agent, model and cybo take a stage.

use std::collections::BTreeMap;

use clap::ValueEnum;

use super::definition::Stage;
use super::settings::PipelineSettings;
use super::yaml_reader::{Severity, YamlField, YamlMap};
use crate::agent::{ApprovalPolicy, DriverOptions, Engine, ThinkingLevel};
use crate::backend::AppContext;
use crate::cybo;
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::name::Name;

const DEFAULT_AGENT: &str = "claude";

/// What one place asks for.
#[derive(Debug, Clone, Default)]
pub struct AgentPreferences {
    pub agent: Option<String>,
    pub model: Option<String>,
    pub cybo: Option<Name>,
    pub effort: Option<ThinkingLevel>,
}

impl AgentPreferences {
    pub const KEYS: [&str; 6] = ["agent", "harness", "model", "cybo", "effort", "thinking"];

    pub fn parse(map: &YamlMap<'_>) -> Self {
        Self {
            agent: map.get_aliased(&["agent", "harness"]).and_then(Self::parse_agent),
            model: map.get("model").and_then(YamlField::non_blank_text).map(str::to_owned),
            cybo: map.get("cybo").and_then(|field| {
                field.ok_or_report(field.non_blank_text()?.trim_start_matches('@').parse())
            }),
            effort: map.get_aliased(&["effort", "thinking"]).and_then(Self::parse_effort),
        }
    }

    /// A wrong name is only suspect here: it stops a run once a stage comes to use it.
    pub fn parse_agent(field: YamlField<'_>) -> Option<String> {
        let name = field.non_blank_text()?;
        if let Err(unknown) = parse_engine(name) {
            field.report(Severity::Suspect, unknown);
        }
        Some(name.to_owned())
    }

    pub fn parse_effort(field: YamlField<'_>) -> Option<ThinkingLevel> {
        let level = match &*field.non_blank_text()?.to_lowercase() {
            "none" => Ok(ThinkingLevel::Off),
            "max" => Ok(ThinkingLevel::Xhigh),
            level => ThinkingLevel::from_str(level, true).map_err(|_| {
                Error::invalid(format!("`{level}` is not a level of effort"))
                    .hint("use off, minimal, low, medium, high or xhigh")
            }),
        };
        field.ok_or_report(level)
    }

    fn or(self, other: &Self) -> Self {
        Self {
            agent: self.agent.or(other.agent.clone()),
            model: self.model.or(other.model.clone()),
            cybo: self.cybo.or(other.cybo.clone()),
            effort: self.effort.or(other.effort),
        }
    }
}

/// Takes the names that the Python cybervisor has for agents, too.
pub fn parse_engine(name: &str) -> Result<Engine> {
    match &*name.to_lowercase() {
        "cursor" => "cursor-agent".parse(),
        name => name.parse(),
    }
}

/// An agent that is installed, and all that it is started with.
#[derive(Debug, Clone)]
pub struct StageAgent {
    pub engine: Engine,
    pub persona: String,
    pub options: DriverOptions,
}

impl StageAgent {
    pub fn new(
        site: &AppContext,
        engine: Engine,
        model: ModelChoice,
        thinking: Option<ThinkingLevel>,
    ) -> Result<Self> {
        let folder = site.env.cwd()?.to_owned();
        let options = DriverOptions {
            working_dir: folder,
            model,
            thinking,
            approval: ApprovalPolicy::All,
            ..DriverOptions::default()
        };
        if let Engine::Agent(agent) = engine {
            agent.find_executable(&site.env)?;
            (agent.driver.build_args)(&options).map_err(|error| {
                Error::invalid(error.message)
                    .with_context(agent.name)
                    .hint("remove `effort`, or `model_effort` from the global config")
            })?;
        }
        Ok(Self { engine, persona: String::new(), options })
    }
}

/// A stage's players, by the iteration from which each takes it.
pub async fn select_stage_agents(
    site: &AppContext,
    stage: &Stage,
    settings: &PipelineSettings,
    for_run: Option<Engine>,
) -> Result<BTreeMap<u32, StageAgent>> {
    // Whoever asks for the mock means to spend nothing, whatever the stages ask for.
    if let Some(Engine::Mock) = for_run {
        return Ok([(0, StageAgent::new(site, Engine::Mock, ModelChoice::default(), None)?)].into());
    }
    let schedule = settings
        .overrides
        .get(&stage.name)
        .cloned()
        .unwrap_or_else(|| [(0, AgentPreferences::default())].into());
    let (mut players, mut overriding) = (BTreeMap::new(), AgentPreferences::default());
    for (iteration, wishes) in schedule {
        overriding = wishes.or(&overriding);
        let mut wishes = overriding.clone().or(&stage.agent_preferences);
        // The stage's model is one of the stage's agent.
        if stage.agent_preferences.agent.is_some() && wishes.agent != stage.agent_preferences.agent
        {
            wishes.model.clone_from(&overriding.model);
        }
        players.insert(iteration, player(site, wishes, &settings.defaults, for_run).await?);
    }
    Ok(players)
}

async fn player(
    site: &AppContext,
    wishes: AgentPreferences,
    defaults: &AgentPreferences,
    for_run: Option<Engine>,
) -> Result<StageAgent> {
    let cybo = match &wishes.cybo {
        Some(slug) => Some(cybo::find_by_slug(slug, site).await?),
        None => None,
    };
    let agent = wishes.agent.as_deref().or(for_run.map(Engine::name));
    let agent = agent
        .or(cybo.as_ref().and_then(|cybo| cybo.engine.as_deref()))
        .or(defaults.agent.as_deref());
    let engine = parse_engine(agent.unwrap_or(DEFAULT_AGENT))?;
    let cybos_model =
        cybo.as_ref().map(|cybo| cybo.model.clone()).filter(|model| engine.supports_model(model));
    let model =
        wishes.model.map(|model| engine.parse_model(&model)).or(cybos_model).unwrap_or_default();
    let player = StageAgent::new(site, engine, model, wishes.effort.or(defaults.effort))?;
    Ok(StageAgent { persona: cybo.as_ref().map(Cybo::prompt).unwrap_or_default(), ..player })
}
