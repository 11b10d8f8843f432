//! Runs one attempt at a stage: its hooks, its command or agent, and the checks on the result.
//!
//! A repair is another turn in the same conversation, after work that did not pass. A retry is a
//! whole new attempt, which the caller starts after an [`AttemptError::Retryable`].

mod lifecycle;
mod read_only;

use std::cell::{Cell, RefCell};
use std::path::Path;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::plan::RunPlan;
use super::script::ScriptRunner;
use super::tool_hook::ToolHookRules;
use super::{check_runner, interruption, mock, prompt};
use crate::agent::{ALL_AGENTS, DriverOptions, Engine};
use crate::checkpoint::FilePath;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::launch::LaunchMode;
use crate::model::budget::Spending;
use crate::model::duration;
use crate::model::event::Event;
use crate::pipeline::agent_selection::StageAgent;
use crate::pipeline::checks::{CheckSet, without_check_output};
use crate::pipeline::config::command::StageCommand;
use crate::pipeline::config::contract::{Artifact, Contract};
use crate::pipeline::config::definition::{Stage, StageAction};
use crate::pipeline::config::run_limits::Limits;
use crate::pipeline::config::source::render_guidance;
use crate::pipeline::config::speckit;
use crate::pipeline::config::template::Template;
use crate::pipeline::graph::outcome::AttemptError;
use crate::pipeline::paths;
use crate::pipeline::run_dir::checkpoints::RunCheckpoints;
use crate::pipeline::run_dir::journal::{AttemptLog, Journal, JournalStatus};
use crate::pipeline::run_dir::record::RunRecord;
use crate::pipeline::run_dir::{self, ReadOnlyRules};
use crate::pipeline::verifier::turn::{self, TurnSummary};
use crate::sandbox::Sandbox;
use crate::session::{AgentConfig, Recorder, Runner};

/// The output of an attempt that passed: the stage's artifact (its YAML result file), or `None` if
/// the stage has no contract.
pub type AttemptOutput<'a> = Option<Artifact<'a>>;

/// One attempt at a stage. A visit to a stage makes attempts until one passes or none are left.
pub struct Attempt<'a, 'p> {
    pub plan: &'p RunPlan,
    pub stage_index: usize,
    /// The agent that takes the attempt, or `None` if the stage runs a command.
    pub agent: Option<&'a StageAgent>,
    pub record: &'a RunRecord,
    pub journal: &'a Journal<'a>,
    /// The recorder of the run's session. The agent's tools act in that session.
    pub recorder: &'a Recorder,
    pub sandbox: Option<&'a Sandbox>,
    /// The log of this attempt's prompts and events.
    pub transcript: AttemptLog<'a>,
    /// The reason why the previous attempt failed.
    pub feedback: Option<String>,
    /// The time at which the stage times out. All attempts in one visit share it.
    pub deadline: Instant,
    /// A flag that becomes true when the run is interrupted.
    pub interrupted: watch::Receiver<bool>,
    /// The exit code of the stage's command, once it has exited.
    pub exit_code: Cell<Option<i32>>,
    pub results: RefCell<AttemptResults>,
}

/// What an attempt leaves for the run, whether or not it passes.
#[derive(Default)]
pub struct AttemptResults {
    /// The run's checks with their latest results, if this attempt has to make them pass.
    pub checks: Option<CheckSet>,
    /// The end of the output of the stage's command.
    pub command_output: String,
    /// What the agent had done when it reached a usage limit.
    pub unfinished_work: Option<String>,
    /// The source files that the attempt has edited although its stage has `read_only`.
    pub edited_sources: Vec<FilePath>,
}

/// The text that starts a conversation with a stage's agent.
struct StagePrompt {
    /// The task alone, which the verifier compares the work with.
    task: String,
    /// The agent's whole first prompt, which includes the task.
    full: String,
}

impl<'p> Attempt<'_, 'p> {
    /// Runs the `before_stage` hook, the stage's work and the `after_stage` hook. The work is
    /// skipped if the first hook fails, but the second hook is attempted in either case.
    pub async fn run(
        &self,
        mut checkpoints: Option<&mut RunCheckpoints>,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let hooks = &self.plan.hooks;
        let before_hook = self.run_lifecycle_hook("before_stage", &hooks.before_stage, None);
        let is_guarded = self.stage().has_read_only_files() && self.has_real_agent();
        let result = match (self.run_until(self.deadline, before_hook).await, &mut checkpoints) {
            (Err(error), _) => Err(error),
            (Ok(()), Some(checkpoints)) if is_guarded => {
                self.run_with_read_only_checks(checkpoints).await
            }
            (Ok(()), _) => {
                self.run_until(self.deadline, self.run_action(&ReadOnlyRules::default())).await
            }
        };
        if let Some(checkpoints) = checkpoints
            && hooks.after_stage.is_some()
        {
            checkpoints.expect_changes();
        }

        let after_hook = self.run_lifecycle_hook("after_stage", &hooks.after_stage, Some(&result));
        // This hook gets its own deadline, so that it can also clean up after a timeout.
        let hook_deadline = Instant::now() + self.limits().effective_stage_timeout();
        let hook_result = self.run_until(hook_deadline, after_hook).await;

        // A fatal error in the hook takes priority over any error in the work.
        if let Err(fatal @ AttemptError::Fatal(_)) = hook_result {
            return Err(fatal);
        }
        let output = result?;
        hook_result?;
        Ok(output)
    }

    /// Awaits `work`, unless `deadline` passes or the run is interrupted first. In those cases
    /// `work` is dropped, which ends every process that it started.
    async fn run_until<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = Result<T, AttemptError>>,
    ) -> Result<T, AttemptError> {
        match interruption::run_until(&self.interrupted, deadline, work).await {
            Ok(Some(result)) => result,
            Ok(None) => Err(self.timeout_error().into()),
            Err(outcome) => Err(AttemptError::Fatal(outcome)),
        }
    }

    fn timeout_error(&self) -> Error {
        let timeout = duration::describe(self.limits().effective_stage_timeout());
        Error::failed(format!("`{}` timed out after {timeout}", self.stage().name))
            .hint("run `cybervisor resume`, with a longer `--stage-timeout` if it needs one")
    }

    /// Runs the stage's command, or gives its prompt to a real agent or to the mock.
    async fn run_action(
        &self,
        read_only: &ReadOnlyRules,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let template = match &self.stage().action {
            StageAction::Command(command) => return self.run_command(command).await,
            StageAction::Prompt(template) => template,
        };
        if let Some(stage_agent) = self.agent
            && self.has_real_agent()
        {
            return self.run_agent(template, stage_agent, read_only).await;
        }
        self.run_mock(template)
    }

    async fn run_command(&self, command: &StageCommand) -> Result<AttemptOutput<'p>, AttemptError> {
        let env_vars = command.env_vars(|name| self.placeholder_value(name))?;
        let result = self.script_runner(&self.plan.app).run(&command.script, env_vars).await?;
        self.exit_code.set(result.exit_code);
        let failure = result.describe_failure("its command");
        self.results.borrow_mut().command_output = result.output_tail;
        match failure {
            Some(reason) => Err(AttemptError::Retryable(reason)),
            None => Ok(None),
        }
    }

    /// Gives the agent its task, and asks it for repairs until its work passes or `max_repairs` is
    /// reached. Every turn gets the same checks, including the last one.
    async fn run_agent(
        &self,
        template: &Template,
        stage_agent: &StageAgent,
        read_only: &ReadOnlyRules,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let StagePrompt { task, full: mut next_prompt } = self.render_prompt(template)?;
        let app = &self.plan.app_for_agents();
        let rules = ToolHookRules {
            run_id: self.record.id.clone(),
            read_only: read_only.clone(),
            disabled_skills: self.plan.pipeline.disabled_skills.clone(),
        };
        let hook = rules.install(self.journal.run_dir, &app.env)?;
        let options = DriverOptions {
            hook: Some(hook),
            working_dir: self.root().to_owned(),
            ..stage_agent.options.clone()
        };
        let engine = stage_agent.engine;
        let persona = stage_agent.persona.clone();
        let sandbox = self.sandbox.cloned();
        let config =
            AgentConfig { engine, persona, options, mode: LaunchMode::UNATTENDED, sandbox };
        let mut runner = Runner::new(app, config)
            .in_session(self.recorder)
            .with_subject(&self.record.objective)
            .with_stall_timeout(self.limits().effective_stall_timeout())
            .with_max_repeats(self.limits().effective_max_repeats());

        let max_repairs = self.limits().effective_max_repairs();
        let mut summary = TurnSummary::default();
        let mut repairs = 0;
        loop {
            self.transcript.log_prompt(&next_prompt)?;
            let log_event = |event: &Event| self.transcript.log_and_report_event(event);
            runner.set_budget(self.record.budget, self.spending());
            let turn = turn::run(&mut runner, engine, &next_prompt, &mut summary, log_event).await;
            if let Err(AttemptError::UsageLimit(_)) = turn {
                self.results.borrow_mut().unfinished_work = summary.describe();
            }
            turn?;

            let can_repair = repairs < max_repairs;
            match self.judge_turn(&task, &summary, can_repair).await {
                Err(AttemptError::Retryable(reason)) if can_repair => {
                    let message = format!("not accepted yet: {}", without_check_output(&reason));
                    self.log(JournalStatus::RepairRequested, message, json!({}))?;
                    next_prompt = prompt::render_repair(&reason);
                    repairs += 1;
                }
                result => {
                    runner.close().await;
                    return result;
                }
            }
        }
    }

    /// Decides whether the stage has passed after a turn. Work that is accepted in itself has to
    /// make the run's checks pass too, unless the agent reports that it could not be done.
    async fn judge_turn(
        &self,
        task: &str,
        summary: &TurnSummary,
        can_repair: bool,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let output = self.check_work(task, summary).await?;
        let is_blocked = output.as_ref().is_some_and(|artifact| artifact.route.blocks_success());
        let checks = self.results.borrow().checks.clone();
        let Some(mut checks) = checks.filter(|_| !is_blocked) else { return Ok(output) };

        let app = self.plan.app_for_agents();
        let runner = check_runner::CheckRunner {
            scripts: self.script_runner(&app),
            journal: self.journal,
            label: &self.stage().name,
        };
        checks.record_results(runner.run(&checks).await?);
        // An old failure does not fail the attempt, so it is shown only if a repair can follow.
        let feedback = checks.take_feedback(can_repair);
        self.results.borrow_mut().checks = Some(checks);
        match feedback {
            Some(reason) => Err(AttemptError::Retryable(reason)),
            None => Ok(output),
        }
    }

    /// Checks the agent's work after a turn. The files in `keep_artifacts` have to exist. Then the
    /// artifact has to meet the contract or, if there is no contract, the verifier has to approve.
    async fn check_work(
        &self,
        task: &str,
        summary: &TurnSummary,
    ) -> Result<AttemptOutput<'p>, AttemptError> {
        let missing = self.journal.run_dir.unmatched_patterns(&self.stage().keep_artifacts);
        if !missing.is_empty() {
            let reason = format!("these files have to exist, and do not: {}", missing.join(", "));
            return Err(AttemptError::Retryable(reason));
        }
        if let Some(contract) = &self.stage().contract {
            return self.read_artifact(contract).map(Some);
        }

        let Some(verifier) = &self.plan.verifier else {
            return Err(Error::failed("there is no verifier").into());
        };
        if let Some(reached_cap) = self.record.budget.describe_reached_cap(self.spending()) {
            return Err(turn::over_budget_error(&reached_cap));
        }
        let stall_timeout = self.limits().effective_stall_timeout();
        let verdict = verifier
            .verify(&self.plan.app, self.sandbox, task, summary, stall_timeout, &self.transcript)
            .await?;
        if !verdict.is_approved {
            return Err(AttemptError::Retryable(format!("the verifier says: {}", verdict.reason)));
        }
        let message = format!("the verifier approves: {}", verdict.reason);
        self.log(JournalStatus::Approved, message, json!({}))?;
        Ok(None)
    }

    /// Runs the stage with the mock agent. The mock writes the artifact and nothing else, so only
    /// the contract is checked.
    fn run_mock(&self, template: &Template) -> Result<AttemptOutput<'p>, AttemptError> {
        let run_dir = self.journal.run_dir;
        let stage = self.stage();
        let prompt = self.render_prompt(template)?;
        self.transcript.log_prompt(&prompt.full)?;
        let Some(contract) = &stage.contract else { return Ok(None) };

        let artifact = match run_dir.read(run_dir::MOCK_PAYLOAD)? {
            Some(payload) => {
                let text = format!("the mock answers with {}", run_dir::MOCK_PAYLOAD);
                self.transcript.log_and_report_event(&Event::Notice { text })?;
                payload
            }
            None => mock::generate_artifact(
                &self.plan.pipeline,
                self.stage_index,
                contract,
                &self.record.progress,
            ),
        };
        run_dir.write(paths::artifact_path(&stage.name), artifact.as_bytes())?;
        self.read_artifact(contract).map(Some)
    }

    /// Reads the stage's artifact, validates it against `contract`, and logs its status.
    fn read_artifact(&self, contract: &'p Contract) -> Result<Artifact<'p>, AttemptError> {
        let run_dir = self.journal.run_dir;
        let path = paths::artifact_path(&self.stage().name);
        let source = run_dir.read(&path).map_err(|error| AttemptError::Retryable(error.message))?;

        let full_path = self.root().join(&path);
        let full_path = full_path.display();
        let Some(source) = source else {
            return Err(AttemptError::Retryable(format!("`{full_path}` has not been written")));
        };
        let artifact = contract.validate_artifact(source).map_err(|reason| {
            AttemptError::Retryable(format!("`{full_path}` does not meet the contract: {reason}"))
        })?;

        let status = &artifact.route.status;
        let details = json!({
            "artifact_path": path,
            "artifact_status": status,
            "artifact_payload": artifact.fields,
        });
        self.log(JournalStatus::ArtifactValidated, format!("its status is {status}"), details)?;
        Ok(artifact)
    }

    /// Renders the stage's task, and the agent's first prompt around it.
    fn render_prompt(&self, template: &Template) -> Result<StagePrompt> {
        let pipeline = &self.plan.pipeline;
        let handoff = self.record.progress.context.handoff.as_ref();
        let pieces = template.render(|name| self.placeholder_value(name));
        let task = prompt::render_task(pipeline, pieces, handoff, &self.record.answers)
            .map_err(|error| error.with_context(format!("stage `{}`", self.stage().name)))?;

        let disabled_skills: Vec<_> = pipeline
            .disabled_skills
            .iter()
            .map(String::as_str)
            .filter(|skill| self.is_skill_installed(skill))
            .collect();
        let results = self.results.borrow();
        let rules = prompt::StageRules {
            root: self.root(),
            stage: self.stage(),
            disabled_skills: &disabled_skills,
            checks: results.checks.as_ref(),
        };
        let guidance_file = &self.plan.guidance_files[self.stage_index];
        let guidance = render_guidance(self.stage(), guidance_file, self.root());
        let full = prompt::render_full(&task, &rules, self.feedback.as_deref(), &guidance);
        Ok(StagePrompt { task, full })
    }

    /// Returns whether the project has `skill` in the skills directory of any agent.
    fn is_skill_installed(&self, skill: &str) -> bool {
        ALL_AGENTS.iter().any(|agent| {
            let skills_dir = self.root().join(agent.native_config.project_skills_dir);
            skills_dir.join(skill).is_dir()
        })
    }

    /// Returns the value of the placeholder `name`, which is empty if no stage has set it yet.
    fn placeholder_value(&self, name: &str) -> String {
        if name == "objective" {
            return self.record.objective.clone();
        }
        if name == "stage_name" {
            return self.stage().name.clone();
        }
        if let Some(command) = speckit::parse_placeholder(name) {
            let engine = self.agent.map(|stage_agent| stage_agent.engine);
            return speckit::render_reference(command, engine, self.root());
        }
        self.record.progress.context.values.get(name).cloned().unwrap_or_default()
    }

    /// Writes an entry to the journal, after adding the fields that identify this attempt to the
    /// JSON object `details`.
    pub fn log(&self, status: JournalStatus, message: String, mut details: Value) -> Result<()> {
        let agent_name = self.agent.map(|stage_agent| stage_agent.engine.name());
        // The configuration has both of these names for the agent, so the log has both too.
        details["agent_tool"] = json!(agent_name);
        details["harness"] = json!(agent_name);
        details["attempt"] = json!(self.record.failed_attempts + 1);
        details["iteration"] = json!(self.iteration());
        details["exit_status"] = json!(self.exit_code.get());
        details["log_path"] = json!(self.transcript.path);
        self.journal.log_with_details(Some(&self.stage().name), status, message, details)
    }

    /// Returns the runner for this attempt's scripts, which get the variables of `app`.
    fn script_runner<'s>(&'s self, app: &'s AppContext) -> ScriptRunner<'s> {
        ScriptRunner {
            app,
            sandbox: self.sandbox,
            recorder: self.recorder,
            log: &self.transcript,
            stall_timeout: self.limits().effective_stall_timeout(),
        }
    }

    fn stage(&self) -> &'p Stage {
        &self.plan.pipeline.stages[self.stage_index]
    }

    fn iteration(&self) -> u32 {
        self.record.progress.iteration_number(&self.stage().name)
    }

    fn has_real_agent(&self) -> bool {
        self.agent.is_some_and(|stage_agent| stage_agent.engine != Engine::Mock)
    }

    /// Returns what the run has spent so far, including this attempt.
    fn spending(&self) -> Spending {
        let mut usage = self.record.total_stats().usage;
        usage += self.transcript.usage();
        usage.into()
    }

    fn limits(&self) -> Limits {
        self.plan.limits_for(self.stage())
    }

    /// Returns the project's root directory.
    fn root(&self) -> &Path {
        &self.journal.run_dir.root
    }
}
