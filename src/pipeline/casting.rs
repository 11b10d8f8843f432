//! Which agent, model and cybo take a stage.

use std::collections::BTreeMap;

use clap::ValueEnum;

use super::definition::Stage;
use super::reader::{Field, Map, Severity};
use super::settings::Settings;
use crate::agent::{Approval, Engine, Options, Thinking};
use crate::backend::Site;
use crate::cybo;
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::name::Name;

const DEFAULT_AGENT: &str = "claude";

/// What one place asks for.
#[derive(Debug, Clone, Default)]
pub struct Wishes {
    pub agent: Option<String>,
    pub model: Option<String>,
    pub cybo: Option<Name>,
    pub effort: Option<Thinking>,
}

impl Wishes {
    pub const KEYS: [&str; 6] = ["agent", "harness", "model", "cybo", "effort", "thinking"];

    pub fn read(map: &Map<'_>) -> Self {
        Self {
            agent: map.one_of(&["agent", "harness"]).and_then(Self::read_agent),
            model: map.get("model").and_then(Field::word).map(str::to_owned),
            cybo: map
                .get("cybo")
                .and_then(|field| field.check(field.word()?.trim_start_matches('@').parse())),
            effort: map.one_of(&["effort", "thinking"]).and_then(Self::read_effort),
        }
    }

    /// A wrong name is only suspect here: it stops a run once a stage comes to use it.
    pub fn read_agent(field: Field<'_>) -> Option<String> {
        let name = field.word()?;
        if let Err(unknown) = engine(name) {
            field.report(Severity::Suspect, unknown);
        }
        Some(name.to_owned())
    }

    pub fn read_effort(field: Field<'_>) -> Option<Thinking> {
        let level = match &*field.word()?.to_lowercase() {
            "none" => Ok(Thinking::Off),
            "max" => Ok(Thinking::Xhigh),
            level => Thinking::from_str(level, true).map_err(|_| {
                Error::invalid(format!("`{level}` is not a level of effort"))
                    .hint("use off, minimal, low, medium, high or xhigh")
            }),
        };
        field.check(level)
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
pub fn engine(name: &str) -> Result<Engine> {
    match &*name.to_lowercase() {
        "cursor" => "cursor-agent".parse(),
        name => name.parse(),
    }
}

/// An agent that is installed, and all that it is started with.
#[derive(Debug, Clone)]
pub struct Player {
    pub engine: Engine,
    pub persona: String,
    pub options: Options,
}

impl Player {
    pub fn new(
        site: &Site,
        engine: Engine,
        model: ModelChoice,
        thinking: Option<Thinking>,
    ) -> Result<Self> {
        let folder = site.env.cwd()?.to_owned();
        let options =
            Options { folder, model, thinking, approval: Approval::All, ..Options::default() };
        if let Engine::Agent(agent) = engine {
            agent.locate(&site.env)?;
            (agent.driver.args)(&options).map_err(|error| {
                Error::invalid(error.message)
                    .within(agent.name)
                    .hint("remove `effort`, or `model_effort` from the global config")
            })?;
        }
        Ok(Self { engine, persona: String::new(), options })
    }
}

/// A stage's players, by the iteration from which each takes it.
pub async fn players(
    site: &Site,
    stage: &Stage,
    settings: &Settings,
    for_run: Option<Engine>,
) -> Result<BTreeMap<u32, Player>> {
    // Whoever asks for the mock means to spend nothing, whatever the stages ask for.
    if let Some(Engine::Mock) = for_run {
        return Ok([(0, Player::new(site, Engine::Mock, ModelChoice::default(), None)?)].into());
    }
    let schedule = settings
        .overrides
        .get(&stage.name)
        .cloned()
        .unwrap_or_else(|| [(0, Wishes::default())].into());
    let (mut players, mut overriding) = (BTreeMap::new(), Wishes::default());
    for (iteration, wishes) in schedule {
        overriding = wishes.or(&overriding);
        let mut wishes = overriding.clone().or(&stage.wishes);
        // The stage's model is one of the stage's agent.
        if stage.wishes.agent.is_some() && wishes.agent != stage.wishes.agent {
            wishes.model.clone_from(&overriding.model);
        }
        players.insert(iteration, player(site, wishes, &settings.defaults, for_run).await?);
    }
    Ok(players)
}

async fn player(
    site: &Site,
    wishes: Wishes,
    defaults: &Wishes,
    for_run: Option<Engine>,
) -> Result<Player> {
    let cybo = match &wishes.cybo {
        Some(slug) => Some(cybo::named(slug, site).await?),
        None => None,
    };
    let agent = wishes.agent.as_deref().or(for_run.map(Engine::name));
    let agent = agent
        .or(cybo.as_ref().and_then(|cybo| cybo.engine.as_deref()))
        .or(defaults.agent.as_deref());
    let engine = engine(agent.unwrap_or(DEFAULT_AGENT))?;
    let cybos_model =
        cybo.as_ref().map(|cybo| cybo.model.clone()).filter(|model| engine.runs(model));
    let model =
        wishes.model.map(|model| engine.model_named(&model)).or(cybos_model).unwrap_or_default();
    let player = Player::new(site, engine, model, wishes.effort.or(defaults.effort))?;
    Ok(Player { persona: cybo.as_ref().map(Cybo::prompt).unwrap_or_default(), ..player })
}
