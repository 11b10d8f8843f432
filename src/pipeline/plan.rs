//! All that a run needs, gathered before its first stage so that what is missing costs nothing.

use std::collections::BTreeMap;

use super::agent_selection::{self, StageAgent};
use super::definition::{LifecycleHooks, Pipeline, Stage, StageAction};
use super::record::RunRecord;
use super::run_limits::Limits;
use super::settings::PipelineSettings;
use super::source::LoadedPipeline;
use super::verifier::Verifier;
use crate::agent::Engine;
use crate::backend::AppContext;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::env;

pub struct RunPlan {
    /// It also hides the verifier's key.
    pub app: AppContext,
    pub pipeline: Pipeline,
    pub guidance: Vec<String>,
    pub hooks: LifecycleHooks,
    pub verifier: Option<Verifier>,
    /// Those of the command line.
    brakes: Limits,
    /// For each stage that the run can reach, its players by iteration. A command has none.
    players: BTreeMap<usize, BTreeMap<u32, StageAgent>>,
}

impl RunPlan {
    pub async fn new(
        site: &AppContext,
        definition: LoadedPipeline,
        settings: PipelineSettings,
        record: &RunRecord,
    ) -> Result<Self> {
        let LoadedPipeline { pipeline, guidance, .. } = definition;
        let mut site = site.clone();
        site.env.add_secrets(env::VERIFIER_KEY, settings.secrets.clone());
        let start = record
            .progress
            .next_stage
            .as_deref()
            .map_or(Ok(0), |stage| pipeline.stage_index(stage))?;
        let for_run = record.agent.as_deref().map(agent_selection::parse_engine).transpose()?;

        let (mut players, mut verifier) = (BTreeMap::new(), None);
        let reachable = pipeline.reachable_stages(start, |from, to| {
            !record.stop_point.stops_between(&pipeline, from, to)
        });
        for (at, stage) in pipeline.stages.iter().enumerate().filter(|(at, _)| reachable[*at]) {
            let of_stage =
                |error: Error| offer_others(error.with_context(format!("stage `{}`", stage.name)));
            let cast = match stage.action {
                StageAction::Prompt(_) => {
                    agent_selection::select_stage_agents(&site, stage, &settings, for_run)
                        .await
                        .map_err(of_stage)?
                }
                StageAction::Command(_) => BTreeMap::new(),
            };
            if verifier.is_none() && stage.contract.is_none() && cast.values().any(is_real) {
                verifier = Some(Verifier::new(&site, &settings.verifier).map_err(of_stage)?);
            }
            players.insert(at, cast);
        }
        let hooks = LifecycleHooks {
            before_stage: pipeline.hooks.before_stage.clone().or(settings.hooks.before_stage),
            after_stage: pipeline.hooks.after_stage.clone().or(settings.hooks.after_stage),
        };
        Ok(Self { app: site, pipeline, guidance, hooks, verifier, brakes: record.limits, players })
    }

    pub fn stage_that_needs_objective(&self) -> Option<&str> {
        let mut stages = self.players.keys().map(|at| &self.pipeline.stages[*at]);
        stages.find(|stage| stage.needs_objective()).map(|stage| &*stage.name)
    }

    pub fn has_real_agent(&self) -> bool {
        self.players.values().flat_map(BTreeMap::values).any(is_real)
    }

    /// `None` for a command.
    pub fn stage_agent(&self, at: usize, iteration: u32) -> Option<&StageAgent> {
        self.players.get(&at)?.range(..=iteration).next_back().map(|(_, player)| player)
    }

    pub fn limits_for(&self, stage: &Stage) -> Limits {
        self.brakes.or(stage.limits).or(self.pipeline.limits)
    }
}

fn is_real(player: &StageAgent) -> bool {
    matches!(player.engine, Engine::Agent(_))
}

fn offer_others(error: Error) -> Error {
    match (error.kind, error.hint.clone()) {
        (ErrorKind::AgentMissing, Some(install)) => error.hint(format!(
            "{install}, choose another with `cybervisor use AGENT`, or try the pipeline with \
             `--agent mock`"
        )),
        _ => error,
    }
}
