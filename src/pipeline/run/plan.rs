//! Gathers everything that a run needs before its first stage, so that a missing agent or verifier
//! is noticed before any time or tokens have been spent.

use std::collections::BTreeMap;

use crate::agent::Engine;
use crate::client::AppContext;
use crate::error::{Error, ErrorKind, Result};
use crate::pipeline::agent_selection::{self, StageAgent};
use crate::pipeline::config::agent_preferences;
use crate::pipeline::config::definition::{LifecycleHooks, Pipeline, Stage, StageAction};
use crate::pipeline::config::run_limits::Limits;
use crate::pipeline::config::settings::PipelineSettings;
use crate::pipeline::config::source::LoadedPipeline;
use crate::pipeline::run_dir::record::RunRecord;
use crate::pipeline::verifier::Verifier;
use crate::sys::env;

/// A pipeline together with the agents, hooks, verifier and limits that one run of it uses.
pub struct RunPlan {
    /// The application context, whose secrets include the verifier's API keys.
    pub app: AppContext,
    pub pipeline: Pipeline,
    /// The text that tells each stage's agent about its contract, indexed by stage.
    pub guidance: Vec<String>,
    /// The lifecycle hooks. Each comes from the pipeline file, or else from the user's settings.
    pub hooks: LifecycleHooks,
    /// The verifier, which is the model that judges a stage's work. It is `None` unless a reachable
    /// stage has a real agent and no contract.
    pub verifier: Option<Verifier>,
    command_line_limits: Limits,
    /// The agents of each stage that the run can reach, keyed by the stage's index and then by the
    /// first iteration that each agent runs. The inner map is empty for a stage with a command.
    stage_agents: BTreeMap<usize, BTreeMap<u32, StageAgent>>,
}

impl RunPlan {
    /// Selects and checks the agents of every stage that the run in `record` can still reach, and
    /// sets up the verifier if any of those stages needs it.
    pub async fn new(
        app: &AppContext,
        loaded: LoadedPipeline,
        settings: PipelineSettings,
        record: &RunRecord,
    ) -> Result<Self> {
        let LoadedPipeline { pipeline, guidance, .. } = loaded;
        let mut app = app.clone();
        app.env.add_secrets(env::VERIFIER_KEY, settings.secrets.clone());
        let start = match &record.progress.next_stage {
            Some(name) => pipeline.stage_index(name)?,
            None => 0,
        };
        let engine_for_run =
            record.agent.as_deref().map(agent_preferences::parse_engine).transpose()?;
        let is_reachable = pipeline.reachable_stages(start, |from, to| {
            !record.stop_point.stops_between(&pipeline, from, to)
        });

        let mut stage_agents = BTreeMap::new();
        let mut verifier = None;
        for (index, stage) in pipeline.stages.iter().enumerate() {
            if !is_reachable[index] {
                continue;
            }
            let explain = |error: Error| {
                suggest_other_agents(error.with_context(format!("stage `{}`", stage.name)))
            };
            let agents = match stage.action {
                StageAction::Prompt(_) => {
                    agent_selection::select_stage_agents(&app, stage, &settings, engine_for_run)
                        .await
                        .map_err(explain)?
                }
                StageAction::Command(_) => BTreeMap::new(),
            };
            let needs_verifier = stage.contract.is_none() && agents.values().any(is_real_agent);
            if needs_verifier && verifier.is_none() {
                verifier = Some(Verifier::new(&app, &settings.verifier).map_err(explain)?);
            }
            stage_agents.insert(index, agents);
        }

        let hooks = LifecycleHooks {
            before_stage: pipeline.hooks.before_stage.clone().or(settings.hooks.before_stage),
            after_stage: pipeline.hooks.after_stage.clone().or(settings.hooks.after_stage),
        };
        let command_line_limits = record.limits;
        Ok(Self { app, pipeline, guidance, hooks, verifier, command_line_limits, stage_agents })
    }

    /// Returns the name of the first reachable stage that uses the `{objective}` placeholder.
    pub fn stage_that_needs_objective(&self) -> Option<&str> {
        let mut stages = self.stage_agents.keys().map(|index| &self.pipeline.stages[*index]);
        let stage = stages.find(|stage| stage.needs_objective())?;
        Some(&stage.name)
    }

    /// Returns whether any reachable stage runs an agent other than the mock.
    pub fn has_real_agent(&self) -> bool {
        self.stage_agents.values().flat_map(BTreeMap::values).any(is_real_agent)
    }

    /// Returns the agent that runs `iteration` of a stage, or `None` if the stage runs a command.
    pub fn stage_agent(&self, stage_index: usize, iteration: u32) -> Option<&StageAgent> {
        let agents = self.stage_agents.get(&stage_index)?;
        let (_, agent) = agents.range(..=iteration).next_back()?;
        Some(agent)
    }

    /// Returns the limits that apply to `stage`. Each limit comes from the first source that sets
    /// it: the command line, the stage or the pipeline.
    pub fn limits_for(&self, stage: &Stage) -> Limits {
        self.command_line_limits.or(stage.limits).or(self.pipeline.limits)
    }
}

fn is_real_agent(stage_agent: &StageAgent) -> bool {
    matches!(stage_agent.engine, Engine::Agent(_))
}

/// Extends the hint of a missing-agent error with ways to run without installing that agent. Any
/// other error is returned unchanged.
fn suggest_other_agents(error: Error) -> Error {
    if error.kind != ErrorKind::AgentMissing {
        return error;
    }
    let Some(install_hint) = error.joined_hints() else { return error };
    let hint = format!(
        "{install_hint}, choose another with `cybervisor use AGENT`, or try the pipeline with \
         `--agent mock`"
    );
    error.replace_hint(hint)
}
