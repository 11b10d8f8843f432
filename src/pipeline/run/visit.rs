//! Makes one visit to a stage: one attempt after another, until one passes or none are left.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use super::attempt::{Attempt, AttemptOutput, AttemptResults};
use super::{Run, interruption};
use crate::agent::Engine;
use crate::checkpoint::Change;
use crate::error::{Error, Result};
use crate::model::text;
use crate::pipeline::agent_selection::StageAgent;
use crate::pipeline::checks::without_check_output;
use crate::pipeline::config::definition::{Stage, on_failure};
use crate::pipeline::graph::outcome::{AttemptError, RunOutcome, UsageLimit};
use crate::pipeline::inspection::{Concern, ConcernKind, is_source_code};
use crate::pipeline::paths::artifact_path;
use crate::pipeline::run_dir::checkpoints::{self, RunCheckpoints};
use crate::pipeline::run_dir::journal::{AttemptLog, JournalStatus};
use crate::pipeline::run_dir::record::{RunRecord, UNFINISHED_RESULT};
use crate::pipeline::run_dir::{self, commits};

/// The feedback that a resumed run gives to its agent if the previous attempt never finished.
const UNFINISHED_ATTEMPT_FEEDBACK: &str = "it was cut short";
/// How often a waiting run looks at the clock. A timer alone would not count a suspend.
const CLOCK_POLL_INTERVAL: Duration = Duration::from_secs(30);

/// The end of one attempt.
struct AttemptEnd<'a> {
    result: Result<AttemptOutput<'a>, AttemptError>,
    details: AttemptResults,
}

impl<'a> Run<'a> {
    /// Retries a stage until an attempt passes. If the run has to end first, returns the outcome of
    /// the run as the error.
    pub(super) async fn visit_stage(
        &mut self,
        stage_index: usize,
    ) -> Result<AttemptOutput<'a>, RunOutcome> {
        let stage = &self.plan.pipeline.stages[stage_index];
        let mut deadline = Instant::now() + self.plan.limits_for(stage).effective_stage_timeout();
        let failure = loop {
            let earlier_feedback = self.record.feedback.clone();
            let AttemptEnd { result, details } = self.run_attempt(stage_index, deadline).await?;
            let reason = match result {
                Ok(artifact @ Some(_)) => {
                    self.finish_visit();
                    return Ok(artifact);
                }
                Ok(None) => break None,
                Err(AttemptError::Fatal(outcome)) => return Err(outcome),
                Err(AttemptError::Retryable(reason)) => reason,
                Err(AttemptError::UsageLimit(limit)) => {
                    self.record.feedback = match details.unfinished_work {
                        Some(work) => {
                            Some(format!("{}\nThese were its last steps:\n{work}", limit.message))
                        }
                        None => earlier_feedback.or(self.record.feedback.take()),
                    };
                    // The time that is spent waiting does not count towards the stage's timeout.
                    deadline += self.recover_from_usage_limit(stage_index, limit).await?;
                    continue;
                }
            };

            self.record.failed_attempts += 1;
            self.record.feedback = Some(reason.clone());
            if self.record.failed_attempts < stage.max_attempts {
                continue;
            }
            if stage.has_on_failure() {
                break Some(format!(
                    "{reason}. The end of its output:\n{}",
                    details.command_output
                ));
            }
            let attempts = text::plural(self.record.failed_attempts as usize, "attempt");
            // A resumed run gets the full number of attempts again.
            self.record.failed_attempts = 0;
            let message = format!(
                "`{}` did not pass in {attempts}: {}",
                stage.name,
                without_check_output(&reason)
            );
            return Err(Error::failed(message)
                .hint("run `cybervisor resume` to try again from this stage")
                .into());
        };

        self.finish_visit();
        let artifact =
            stage.contract.as_ref().and_then(|contract| on_failure::artifact(contract, failure));
        if let Some(artifact) = &artifact {
            self.journal.run_dir.write(artifact_path(&stage.name), artifact.source.as_bytes())?;
        }
        Ok(artifact)
    }

    fn finish_visit(&mut self) {
        self.record.failed_attempts = 0;
        self.record.feedback = None;
        self.record.git_baseline = None;
    }

    /// Returns the agents that could take the stage now, in order of preference. The list is empty
    /// if the stage runs a command.
    fn candidate_agents(&self, stage_index: usize) -> Vec<StageAgent> {
        let stage = &self.plan.pipeline.stages[stage_index];
        let iteration = self.record.progress.iteration_number(&stage.name);
        self.plan.agents_for(stage_index, iteration)
    }

    /// Returns the first of the stage's agents that is not at a usage limit, if there is one.
    fn available_agent(&self, stage_index: usize) -> Option<StageAgent> {
        let now = Timestamp::now();
        let mut agents = self.candidate_agents(stage_index).into_iter();
        agents.find(|agent| self.limited_agents.is_available(agent.engine.name(), now))
    }

    /// Lets the stage go on after a usage limit, with a fallback agent or after a wait. Returns how
    /// long it has waited. If neither is possible, returns the outcome of the run as the error.
    async fn recover_from_usage_limit(
        &mut self,
        stage_index: usize,
        limit: UsageLimit,
    ) -> Result<Duration, RunOutcome> {
        let stage_name = Some(self.plan.pipeline.stages[stage_index].name.as_str());
        self.limited_agents.add(&limit, Timestamp::now());
        if limit.agent.is_some()
            && let Some(fallback) = self.available_agent(stage_index)
        {
            let message = format!("{} takes over, with the work so far", fallback.engine.name());
            self.journal.log_with_details(stage_name, JournalStatus::Notice, message, json!({}))?;
            return Ok(Duration::ZERO);
        }

        let agents: Vec<_> =
            self.candidate_agents(stage_index).iter().map(|agent| agent.engine.name()).collect();
        let wake_time = self.limited_agents.plan_wait(&agents, &limit, Timestamp::now());
        let Some(wake_time) = wake_time.filter(|_| self.record.waits_for_reset) else {
            let hint = "run `cybervisor resume` once the limit has reset; `--wait-for-reset` waits \
                        for that, and `--fallback AGENT` hands the stage to another agent";
            return Err(RunOutcome::UsageLimited(Error::failed(limit.message).hint(hint)));
        };
        let message = format!("waiting until {} to try again", text::format_time(wake_time));
        self.journal.log_with_details(stage_name, JournalStatus::Notice, message, json!({}))?;
        self.record.waiting_until = Some(wake_time);
        self.save_record()?;
        let started_at = Instant::now();
        let wait =
            interruption::unless_interrupted(&self.interrupted, sleep_until(wake_time)).await;
        self.record.waiting_until = None;
        wait.map(|()| started_at.elapsed())
    }

    /// Runs one attempt at a stage, records it in the journal and in the stage's statistics, and
    /// takes a checkpoint after it.
    async fn run_attempt(
        &mut self,
        stage_index: usize,
        deadline: Instant,
    ) -> Result<AttemptEnd<'a>, RunOutcome> {
        let started_at = Instant::now();
        let plan = self.plan;
        let stage = &plan.pipeline.stages[stage_index];
        if *self.interrupted.borrow() {
            return Err(RunOutcome::Interrupted);
        }
        // If an earlier stage has left every agent at its limit, trying one shows what to wait for.
        let first_agent = || self.candidate_agents(stage_index).into_iter().next();
        let agent = self.available_agent(stage_index).or_else(first_agent);
        let agent_name = agent.as_ref().map_or("command", |agent| agent.engine.name());
        let is_real_agent = agent.as_ref().is_some_and(|agent| agent.engine != Engine::Mock);
        let feedback = self.record.feedback.clone();
        if stage.implements && is_real_agent {
            self.record.implementing_stage = Some(stage.name.clone());
        }
        self.save_attempt_start(stage, agent_name).await?;
        let before = self.checkpoints.as_mut().map(|checkpoints| {
            checkpoints.expect_changes();
            checkpoints.changes()
        });
        self.journal.run_dir.prepare_for_attempt(stage, &self.record.id)?;

        let record = &*self.record;
        let usage = Cell::default();
        let attempt_number = record.total_stats().attempts;
        let log_path = run_dir::attempt_log_path(&record.id, attempt_number, &stage.name);
        let checks = record.checks.clone().filter(|_| self.must_pass_checks(stage));
        let attempt = Attempt {
            plan,
            stage_index,
            agent: agent.as_ref(),
            record,
            journal: &self.journal,
            transcript: AttemptLog::open(&self.journal, log_path, &usage)?,
            recorder: self.recorder,
            sandbox: self.sandbox.as_ref(),
            feedback,
            deadline,
            interrupted: self.interrupted.clone(),
            exit_code: Cell::default(),
            results: RefCell::new(AttemptResults { checks, ..AttemptResults::default() }),
        };
        attempt.log(
            JournalStatus::Running,
            attempt_start_message(record, stage, agent_name),
            json!({}),
        )?;
        let result = attempt.run(self.checkpoints.as_mut()).await;

        let AttemptSummary { status, label, error } = AttemptSummary::from_result(stage, &result);
        let end_message = match error {
            Some(error) => format!("{label}: {error}"),
            None => label.to_owned(),
        };
        let logged =
            attempt.log(status, end_message, json!({"error": error, "usage": usage.get()}));
        let mut results = attempt.results.take();
        let stats = self.record.stage_stats_mut(&stage.name);
        stats.result = label.to_owned();
        stats.seconds += started_at.elapsed().as_secs_f64();
        stats.usage += usage.get();
        logged?;

        self.keep_results(stage, &mut results);
        self.keep_sandbox_findings()?;
        if !matches!(result, Err(AttemptError::UsageLimit(_))) {
            self.limited_agents.record_progress();
        }
        if self.refresh_checkpoint().await?
            && let Some(checkpoints) = &mut self.checkpoints
        {
            checkpoints.save_latest(&checkpoints::attempt_name(attempt_number))?;
        }
        if is_real_agent {
            self.choose_stage_for_check_failures(stage, &before.unwrap_or_default());
        }
        Ok(AttemptEnd { result, details: results })
    }

    /// Returns whether an attempt at `stage` passes only if the run's checks do.
    fn must_pass_checks(&self, stage: &Stage) -> bool {
        let has_gone_back =
            self.record.checks.as_ref().is_some_and(|checks| checks.return_count > 0);
        let is_implementing_stage = self.record.implementing_stage.as_ref() == Some(&stage.name);
        self.requires_checks() && (stage.implements || (has_gone_back && is_implementing_stage))
    }

    /// Copies into the record what an attempt at `stage` has found out.
    fn keep_results(&mut self, stage: &Stage, results: &mut AttemptResults) {
        if let Some(checks) = results.checks.take() {
            self.record.checks = Some(checks);
        }
        if results.edited_sources.is_empty() {
            return;
        }
        let paths = text::format_paths(&results.edited_sources);
        let message =
            format!("`{}` is read-only, but edited {paths}, which was put back", stage.name);
        let concern =
            Concern::new(ConcernKind::EditedInReadOnlyStage, self.journal.secrets.masked(&message));
        if !self.record.forbidden_edits.contains(&concern) {
            self.record.forbidden_edits.push(concern);
        }
    }

    /// Finds the stage to which a failing check goes back, in a pipeline that names none with
    /// `implements`. That is the last stage that has changed more source files, or else the first
    /// stage with an agent. `earlier_changes` are the run's changes before this attempt.
    fn choose_stage_for_check_failures(&mut self, stage: &Stage, earlier_changes: &[Change]) {
        if stage.is_read_only || self.plan.pipeline.stages.iter().any(|stage| stage.implements) {
            return;
        }
        let changes = self.checkpoints.as_ref().map(RunCheckpoints::changes).unwrap_or_default();
        let count_sources = |changes: &[Change]| {
            changes.iter().filter(|change| is_source_code(&change.path)).count()
        };
        let has_changed_sources = count_sources(&changes) > count_sources(earlier_changes);
        let is_first_change = earlier_changes.is_empty() && !changes.is_empty();
        if has_changed_sources || is_first_change || self.record.implementing_stage.is_none() {
            self.record.implementing_stage = Some(stage.name.clone());
        }
    }

    /// Counts a new attempt, and saves the record as `resume` should find it if this process is
    /// killed during that attempt.
    async fn save_attempt_start(&mut self, stage: &Stage, agent_name: &str) -> Result<()> {
        let stats = self.record.stage_stats_mut(&stage.name);
        stats.agent = agent_name.to_owned();
        // This result is replaced when the attempt ends, so it remains only if the run dies first.
        stats.result = UNFINISHED_RESULT.to_owned();
        stats.attempts += 1;

        if self.record.feedback.is_none() {
            self.record.feedback = Some(UNFINISHED_ATTEMPT_FEEDBACK.to_owned());
        }
        if self.record.git_baseline.is_none() && !stage.read_only_paths.is_empty() {
            let root = &self.journal.run_dir.root;
            let baseline = commits::GitBaseline::capture(&self.restricted_env(), root).await?;
            self.record.git_baseline = Some(baseline);
        }
        self.save_record()
    }
}

/// Sleeps until the clock shows `wake_time`.
async fn sleep_until(wake_time: Timestamp) {
    while let Ok(time_left) = Duration::try_from(wake_time.duration_since(Timestamp::now()))
        && !time_left.is_zero()
    {
        tokio::time::sleep(time_left.min(CLOCK_POLL_INTERVAL)).await;
    }
}

/// The result of a finished attempt, as the journal and the statistics report it.
struct AttemptSummary<'a> {
    status: JournalStatus,
    /// A short name for the result, such as `passed`, `failed` or the status in the artifact.
    label: &'a str,
    /// The reason why the attempt did not pass, if there is one.
    error: Option<&'a str>,
}

impl<'a> AttemptSummary<'a> {
    fn from_result(stage: &Stage, result: &'a Result<AttemptOutput<'_>, AttemptError>) -> Self {
        match result {
            Ok(Some(artifact)) => {
                let is_rejection = stage
                    .contract
                    .as_ref()
                    .is_some_and(|contract| contract.rejects_with(artifact.route));
                let status =
                    if is_rejection { JournalStatus::Unresolved } else { JournalStatus::Success };
                Self { status, label: &artifact.route.status, error: None }
            }
            Ok(None) => Self { status: JournalStatus::Success, label: "passed", error: None },
            Err(AttemptError::Retryable(reason)) => Self {
                status: JournalStatus::Failed,
                label: "failed",
                error: Some(without_check_output(reason)),
            },
            Err(AttemptError::UsageLimit(limit)) => Self {
                status: JournalStatus::Interrupted,
                label: "usage_limited",
                error: Some(&limit.message),
            },
            Err(AttemptError::Fatal(outcome)) => {
                let status = match outcome {
                    RunOutcome::Failed(_) => JournalStatus::Failed,
                    _ => JournalStatus::Interrupted,
                };
                let error = outcome.error().map(|error| error.message.as_str());
                Self { status, label: outcome.name(), error }
            }
        }
    }
}

/// Returns a message such as `visit 2, attempt 1 of 3, on claude`. It omits the first visit's
/// number.
fn attempt_start_message(record: &RunRecord, stage: &Stage, agent_name: &str) -> String {
    let visit_number = record.progress.visit_number(&stage.name);
    let prefix = if visit_number > 1 { format!("visit {visit_number}, ") } else { String::new() };
    let attempt_number = record.failed_attempts + 1;
    format!("{prefix}attempt {attempt_number} of {}, on {agent_name}", stage.max_attempts)
}
