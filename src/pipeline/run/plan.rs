//! Gathers everything that a run needs before its first stage, so that a missing agent or verifier
//! is noticed before any time or tokens have been spent.

use std::collections::BTreeMap;

use crate::agent::Engine;
use crate::client::AppContext;
use crate::error::{Error, ErrorKind, Result};
use crate::model::budget::Budget;
use crate::model::cybo::ModelChoice;
use crate::model::sandbox::SandboxSettings;
use crate::pipeline::agent_selection::{self, RunChoices, StageAgent};
use crate::pipeline::config::agent_preferences;
use crate::pipeline::config::definition::{LifecycleHooks, Pipeline, Stage, StageAction};
use crate::pipeline::config::run_limits::Limits;
use crate::pipeline::config::settings::PipelineSettings;
use crate::pipeline::config::source::LoadedPipeline;
use crate::pipeline::run_dir::record::RunRecord;
use crate::pipeline::verifier::Verifier;
use crate::sandbox::{self, Enforcement};
use crate::sys::env;

/// A pipeline together with the agents, hooks, verifier and limits that one run of it uses.
pub struct RunPlan {
    /// The application context, whose secrets include the verifier's API keys.
    pub app: AppContext,
    pub pipeline: Pipeline,
    /// The text of each stage's guidance file, indexed by stage.
    pub guidance_files: Vec<String>,
    /// The caps in force. Each comes from the command line, or else from the pipeline file.
    pub budget: Budget,
    /// The agents that take over at a usage limit, in order.
    fallbacks: Vec<StageAgent>,
    /// The lifecycle hooks. Each comes from the pipeline file, or else from the user's settings.
    pub hooks: LifecycleHooks,
    /// The verifier, which is the model that judges a stage's work. It is `None` unless a reachable
    /// stage has a real agent and no contract.
    pub verifier: Option<Verifier>,
    /// The path of the pipeline file, from the folder in which the run was started.
    pub pipeline_file: Option<String>,
    /// The changes to the sandbox that the pipeline file and the settings files ask for now.
    pub sandbox_from_files: SandboxSettings,
    /// The changes to the sandbox that the command line asks for.
    pub sandbox_option: SandboxSettings,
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
        sandbox_option: SandboxSettings,
        record: &RunRecord,
    ) -> Result<Self> {
        let LoadedPipeline { file: pipeline_file, pipeline, guidance_files, .. } = loaded;
        let mut app = app.clone();
        app.role = record.role.clone().or(app.role);
        app.env.add_secrets(env::VERIFIER_KEY, settings.secrets.clone());
        let start = match &record.progress.next_stage {
            Some(name) => pipeline.stage_index(name)?,
            None => 0,
        };
        let engine = record.agent.as_deref().map(agent_preferences::parse_engine).transpose()?;
        let choices = RunChoices { engine, model: record.model.as_deref() };
        let budget = record.budget_option.or(pipeline.budget);
        let reachable_from = |start| {
            pipeline.reachable_stages(start, |from, to| {
                !record.stop_point.stops_between(&pipeline, from, to)
            })
        };
        let mut is_reachable = reachable_from(start);
        // A failing check sends the run back to the stage that did the work.
        if let Some(Ok(index)) =
            record.implementing_stage.as_ref().map(|name| pipeline.stage_index(name))
            && record.checks.is_some()
        {
            for (is_reachable, is_revisited) in is_reachable.iter_mut().zip(reachable_from(index)) {
                *is_reachable |= is_revisited;
            }
        }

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
                    agent_selection::select_stage_agents(&app, stage, &settings, choices)
                        .await
                        .map_err(explain)?
                }
                StageAction::Command(_) => BTreeMap::new(),
            };
            for agent in agents.values() {
                agent.engine.check_budget(budget).map_err(explain)?;
            }
            let needs_verifier = stage.contract.is_none() && agents.values().any(is_real_agent);
            if needs_verifier && verifier.is_none() {
                verifier = Some(Verifier::new(&app, &settings.verifier).map_err(explain)?);
            }
            stage_agents.insert(index, agents);
        }

        if let Some(verifier) = &verifier {
            verifier.check_budget(budget).map_err(|error| error.with_context("the verifier"))?;
        }
        let mut fallbacks = Vec::new();
        for name in record.fallbacks.iter().filter(|_| engine != Some(Engine::Mock)) {
            fallbacks.push(
                select_fallback(&app, name, budget)
                    .map_err(|error| error.with_context("`--fallback`"))?,
            );
        }

        let hooks = LifecycleHooks {
            before_stage: pipeline.hooks.before_stage.clone().or(settings.hooks.before_stage),
            after_stage: pipeline.hooks.after_stage.clone().or(settings.hooks.after_stage),
        };
        let mut sandbox_from_files = sandbox::machine_settings(&app)?;
        sandbox_from_files.merge(&settings.sandbox);
        sandbox_from_files.merge(&pipeline.sandbox);
        let command_line_limits = record.limits;
        let plan = Self {
            app,
            pipeline,
            guidance_files,
            budget,
            fallbacks,
            hooks,
            verifier,
            pipeline_file,
            sandbox_from_files,
            sandbox_option,
            command_line_limits,
            stage_agents,
        };
        if plan.needs_sandbox() {
            // A run that lacks a required sandbox is refused before it gets a worktree.
            let mut settings = plan.sandbox_from_files.clone();
            settings.merge(&plan.sandbox_option);
            Enforcement::choose(&plan.app.env, &settings)?;
        }
        Ok(plan)
    }

    /// Returns whether the run may start any process, unlike a dry run that has no commands.
    pub fn needs_sandbox(&self) -> bool {
        !self.is_dry_run() || self.can_change_files()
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

    /// Returns whether the mock takes the place of every agent, so that there is no work to verify.
    pub fn is_dry_run(&self) -> bool {
        let has_agent = self.stage_agents.values().any(|agents| !agents.is_empty());
        has_agent && !self.has_real_agent()
    }

    /// Returns whether anything in the run could change a file of the project.
    pub fn can_change_files(&self) -> bool {
        let mut stages = self.stage_agents.keys().map(|index| &self.pipeline.stages[*index]);
        let has_hook = self.hooks.before_stage.is_some() || self.hooks.after_stage.is_some();
        self.has_real_agent()
            || has_hook
            || stages.any(|stage| {
                matches!(stage.action, StageAction::Command(_)) || !stage.cleanup.is_empty()
            })
    }

    /// Returns the agent that runs `iteration` of a stage, followed by the fallbacks, which keep the
    /// stage's persona. The list is empty if the stage runs a command.
    pub fn agents_for(&self, stage_index: usize, iteration: u32) -> Vec<StageAgent> {
        let agents = self.stage_agents.get(&stage_index);
        let Some((_, agent)) = agents.and_then(|agents| agents.range(..=iteration).next_back())
        else {
            return Vec::new();
        };
        let with_persona = |fallback: &StageAgent| StageAgent {
            persona: agent.persona.clone(),
            ..fallback.clone()
        };
        [agent.clone()].into_iter().chain(self.fallbacks.iter().map(with_persona)).collect()
    }

    /// Returns the context in which agents and checks start. Neither the agent nor its code may add
    /// to the page that shows the report.
    pub fn app_for_agents(&self) -> AppContext {
        let mut app = self.app.clone();
        app.env.unset(env::GITHUB_STEP_SUMMARY);
        app
    }

    /// Returns the limits that apply outside any stage.
    pub fn run_limits(&self) -> Limits {
        self.command_line_limits.or(self.pipeline.limits)
    }

    /// Returns the limits that apply to `stage`. Each limit comes from the first source that sets
    /// it: the command line, the stage or the pipeline.
    pub fn limits_for(&self, stage: &Stage) -> Limits {
        self.command_line_limits.or(stage.limits).or(self.pipeline.limits)
    }
}

/// Returns the fallback agent of this name. It has its own default model and effort.
fn select_fallback(app: &AppContext, name: &str, budget: Budget) -> Result<StageAgent> {
    let engine = agent_preferences::parse_engine(name)?;
    if engine == Engine::Mock {
        return Err(
            Error::usage("`mock` cannot finish a real agent's work").hint("name a real agent")
        );
    }
    engine.check_budget(budget)?;
    StageAgent::new(app, engine, ModelChoice::default(), None)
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
