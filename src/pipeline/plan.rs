//! All that a run needs, gathered before its first stage so that what is missing costs nothing.

use std::collections::BTreeMap;

use super::brakes::Brakes;
use super::casting::{self, Player};
use super::definition::{Hooks, Pipeline, Stage, Work};
use super::record::Record;
use super::settings::Settings;
use super::source::Definition;
use super::verifier::Verifier;
use crate::agent::Engine;
use crate::backend::Site;
use crate::error::{Error, Kind, Result};
use crate::sys::env;

pub struct Plan {
    /// It also hides the verifier's key.
    pub site: Site,
    pub pipeline: Pipeline,
    pub guidance: Vec<String>,
    pub hooks: Hooks,
    pub verifier: Option<Verifier>,
    /// Those of the command line.
    brakes: Brakes,
    /// For each stage that the run can reach, its players by iteration. A command has none.
    players: BTreeMap<usize, BTreeMap<u32, Player>>,
}

impl Plan {
    pub async fn new(
        site: &Site,
        definition: Definition,
        settings: Settings,
        record: &Record,
    ) -> Result<Self> {
        let Definition { pipeline, guidance, .. } = definition;
        let mut site = site.clone();
        site.env.hide(env::VERIFIER_KEY, settings.secrets.clone());
        let start =
            record.progress.next.as_deref().map_or(Ok(0), |stage| pipeline.position(stage))?;
        let for_run = record.agent.as_deref().map(casting::engine).transpose()?;

        let (mut players, mut verifier) = (BTreeMap::new(), None);
        let reachable =
            pipeline.reachable(start, |from, to| !record.boundary.stops(&pipeline, from, to));
        for (at, stage) in pipeline.stages.iter().enumerate().filter(|(at, _)| reachable[*at]) {
            let of_stage =
                |error: Error| offer_others(error.within(format!("stage `{}`", stage.name)));
            let cast = match stage.work {
                Work::Prompt(_) => {
                    casting::players(&site, stage, &settings, for_run).await.map_err(of_stage)?
                }
                Work::Command(_) => BTreeMap::new(),
            };
            if verifier.is_none() && stage.contract.is_none() && cast.values().any(is_real) {
                verifier = Some(Verifier::new(&site, &settings.llm).map_err(of_stage)?);
            }
            players.insert(at, cast);
        }
        let hooks = Hooks {
            before_stage: pipeline.hooks.before_stage.clone().or(settings.hooks.before_stage),
            after_stage: pipeline.hooks.after_stage.clone().or(settings.hooks.after_stage),
        };
        Ok(Self { site, pipeline, guidance, hooks, verifier, brakes: record.brakes, players })
    }

    pub fn stage_that_needs_objective(&self) -> Option<&str> {
        let mut stages = self.players.keys().map(|at| &self.pipeline.stages[*at]);
        stages.find(|stage| stage.needs_objective()).map(|stage| &*stage.name)
    }

    pub fn has_real_agent(&self) -> bool {
        self.players.values().flat_map(BTreeMap::values).any(is_real)
    }

    /// `None` for a command.
    pub fn player(&self, at: usize, iteration: u32) -> Option<&Player> {
        self.players.get(&at)?.range(..=iteration).next_back().map(|(_, player)| player)
    }

    pub fn brakes(&self, stage: &Stage) -> Brakes {
        self.brakes.or(stage.brakes).or(self.pipeline.brakes)
    }
}

fn is_real(player: &Player) -> bool {
    matches!(player.engine, Engine::Agent(_))
}

fn offer_others(error: Error) -> Error {
    match (error.kind, error.hint.clone()) {
        (Kind::AgentMissing, Some(install)) => error.hint(format!(
            "{install}, choose another with `cybervisor use AGENT`, or try the pipeline with \
             `--agent mock`"
        )),
        _ => error,
    }
}
