//! Runs a pipeline: visits one stage after another, and cleans up however the run ends.
//!
//! A visit retries its stage, with a new attempt each time, until the stage passes or has no
//! attempts left. A stage with a contract produces an artifact, which is a YAML result file.

pub mod attempt;
pub mod mock;
pub mod plan;
pub mod prompt;
pub mod recording;
pub mod script;
mod startup;
pub mod tool_hook;

use std::cell::Cell;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;

use self::attempt::{Attempt, AttemptOutput};
use self::plan::RunPlan;
use self::recording::RecordingReporter;
use super::config::contract::Artifact;
use super::config::definition::Stage;
use super::graph::outcome::{AttemptError, RunOutcome};
use super::graph::progress::{StageTransition, StopPoint};
use super::run_dir::journal::{AttemptLog, Journal, JournalStatus, RunReporter};
use super::run_dir::record::{self, RunRecord};
use super::run_dir::{self, AgentSettingsSnapshot, RunDir, StartMode, commits};
use crate::error::{Error, Result};
use crate::model::text;
use crate::session::Recorder;

/// The feedback that a resumed run gives to its agent if the previous attempt never finished.
const UNFINISHED_ATTEMPT_FEEDBACK: &str = "it was cut short";

/// A run in progress.
struct Run<'a> {
    plan: &'a RunPlan,
    journal: Journal<'a>,
    record: &'a mut RunRecord,
    /// The recorder that writes the run's events to its session in the store.
    recorder: &'a Recorder,
    /// A flag that becomes true when the run is interrupted.
    interrupted: watch::Receiver<bool>,
}

/// Runs the pipeline from the next stage in `record` until the run ends.
///
/// An error means that the run did not start. Once it has started, every failure is reported in the
/// returned outcome.
pub async fn run(
    plan: &RunPlan,
    record: &mut RunRecord,
    start_mode: StartMode,
    run_dir: &RunDir,
    reporter: &dyn RunReporter,
    interrupted: watch::Receiver<bool>,
) -> Result<RunOutcome> {
    let recording = RecordingReporter::start(plan, record, reporter)?;
    let secrets = plan.app.env.secrets();
    let journal = Journal { run_id: record.id.clone(), run_dir, reporter: &recording, secrets };
    let run = Run { plan, journal, record, recorder: recording.recorder(), interrupted };
    let result = run_to_end(run, start_mode).await;
    recording.finish(result.as_ref()).await;
    result
}

/// Starts the run, visits its stages, and cleans up whatever the outcome is.
async fn run_to_end(mut run: Run<'_>, start_mode: StartMode) -> Result<RunOutcome> {
    let plan = run.plan;
    let run_dir = run.journal.run_dir;
    run.begin(start_mode)?;
    let settings_snapshots = if plan.has_real_agent() {
        // A resumed run keeps its id, so a new id is needed to leave earlier snapshots intact.
        let snapshot_id = record::new_run_id()?;
        AgentSettingsSnapshot::capture_all(run_dir, &snapshot_id)?
    } else {
        Vec::new()
    };

    let mut outcome = run.visit_stages().await.unwrap_or_else(RunOutcome::Failed);
    for error in run.clean_up(&settings_snapshots) {
        // A cleanup error fails a successful run, but does not replace any other outcome.
        if outcome.exit_code() == 0 {
            outcome = RunOutcome::Failed(error);
        } else {
            let _ = run.journal.log(JournalStatus::Warning, error.to_string());
        }
    }

    let details = json!({
        "exit_status": outcome.exit_code(),
        "error": outcome.error().map(|error| &error.message),
        "stages": run.record.stage_stats,
    });
    // If the log cannot be written, an earlier write has already failed the run for that reason.
    let _ = run.journal.log_with_details(None, JournalStatus::RunEnded, outcome.name(), details);
    Ok(outcome.masked(&run.journal.secrets))
}

impl<'a> Run<'a> {
    /// Visits one stage after another until the run ends, and returns its outcome.
    async fn visit_stages(&mut self) -> Result<RunOutcome> {
        let pipeline = &self.plan.pipeline;
        while let Some(name) = self.record.progress.next_stage.clone() {
            let stage_index = pipeline.stage_index(&name)?;
            let stage = &pipeline.stages[stage_index];
            let visit_number = self.record.progress.visit_number(&name);
            if !self.plan.limits_for(stage).allows_visit(visit_number) {
                return Err(too_many_visits_error(&name, visit_number));
            }
            let artifact = match self.visit_stage(stage_index).await {
                Ok(artifact) => artifact,
                Err(outcome) => return Ok(outcome),
            };
            self.back_up_artifacts(stage)?;

            let transition = self.record.progress.advance(
                pipeline,
                stage_index,
                artifact.as_ref(),
                &self.record.stop_point,
            );
            self.log_transition(&name, artifact.as_ref(), &transition)?;
            if let Some(outcome) = transition.outcome {
                // Once the run has moved past this stage, its stop point has been used, and
                // `resume` must continue beyond it.
                let has_advanced = self.record.progress.visit_number(&name) > visit_number;
                if has_advanced {
                    self.record.stop_point = StopPoint::None;
                }
                return Ok(outcome);
            }
        }
        Ok(RunOutcome::Completed)
    }

    /// Logs where the run goes after the stage `stage_name` has passed.
    fn log_transition(
        &self,
        stage_name: &str,
        artifact: Option<&Artifact<'_>>,
        transition: &StageTransition,
    ) -> Result<()> {
        let next_stage = &self.record.progress.next_stage;
        let next_step = match next_stage {
            Some(next_stage) => format!("{next_stage} is next"),
            None => "the run ends".to_owned(),
        };
        let (status, message) = if transition.hit_iteration_cap {
            let message = format!("it has reached its `max_iterations`, so {next_step}");
            (JournalStatus::MaxIterationsExceeded, message)
        } else if next_stage.is_some() && transition.outcome.is_none() {
            (JournalStatus::Routing, next_step)
        } else {
            return Ok(());
        };
        let details = json!({
            "artifact_status": artifact.map(|artifact| &artifact.route.status),
            "next_stage": next_stage,
        });
        self.journal.log_with_details(Some(stage_name), status, message, details)
    }

    /// Retries a stage until an attempt passes. If the run has to end first, returns the outcome of
    /// the run as the error.
    async fn visit_stage(&mut self, stage_index: usize) -> Result<AttemptOutput<'a>, RunOutcome> {
        let stage = &self.plan.pipeline.stages[stage_index];
        let deadline = Instant::now() + self.plan.limits_for(stage).effective_stage_timeout();
        loop {
            let reason = match self.run_attempt(stage_index, deadline).await {
                Ok(artifact) => {
                    self.record.failed_attempts = 0;
                    self.record.feedback = None;
                    self.record.git_baseline = None;
                    return Ok(artifact);
                }
                Err(AttemptError::Fatal(outcome)) => return Err(outcome),
                Err(AttemptError::Retryable(reason)) => reason,
            };

            self.record.failed_attempts += 1;
            self.record.feedback = Some(reason.clone());
            if self.record.failed_attempts >= stage.max_attempts {
                let attempts = text::plural(self.record.failed_attempts as usize, "attempt");
                // A resumed run gets the full number of attempts again.
                self.record.failed_attempts = 0;
                let message = format!("`{}` did not pass in {attempts}: {reason}", stage.name);
                let hint = "run `cybervisor resume` to try again from this stage";
                return Err(RunOutcome::Failed(Error::failed(message).hint(hint)));
            }
        }
    }

    /// Runs one attempt at a stage, and records it in the journal and in the stage's statistics.
    async fn run_attempt(
        &mut self,
        stage_index: usize,
        deadline: Instant,
    ) -> Result<AttemptOutput<'a>, AttemptError> {
        let started_at = Instant::now();
        let plan = self.plan;
        let stage = &plan.pipeline.stages[stage_index];
        if *self.interrupted.borrow() {
            return Err(AttemptError::Fatal(RunOutcome::Interrupted));
        }
        let iteration = self.record.progress.iteration_number(&stage.name);
        let agent_name = match plan.stage_agent(stage_index, iteration) {
            Some(stage_agent) => stage_agent.engine.name(),
            None => "command",
        };
        let feedback = self.record.feedback.clone();
        self.save_attempt_start(stage, agent_name).await?;
        self.journal.run_dir.prepare_for_attempt(stage, &self.record.id)?;

        let record = &*self.record;
        let usage = Cell::default();
        let attempts_in_run = record.total_stats().attempts;
        let log_path = run_dir::attempt_log_path(&record.id, attempts_in_run, &stage.name);
        let transcript = AttemptLog::open(&self.journal, log_path, &usage)?;
        let attempt = Attempt {
            plan,
            stage_index,
            record,
            journal: &self.journal,
            transcript,
            recorder: self.recorder,
            feedback,
            deadline,
            interrupted: self.interrupted.clone(),
            exit_code: Cell::default(),
        };
        let start_message = attempt_start_message(record, stage, agent_name);
        attempt.log(JournalStatus::Running, start_message, json!({}))?;
        let result = attempt.run().await;

        let AttemptSummary { status, label, error } = AttemptSummary::from_result(&result);
        let end_message = match error {
            Some(error) => format!("{label}: {error}"),
            None => label.to_owned(),
        };
        attempt.log(status, end_message, json!({"error": error, "usage": usage.get()}))?;
        let stats = self.record.stage_stats_mut(&stage.name);
        stats.result = label.to_owned();
        stats.seconds += started_at.elapsed().as_secs_f64();
        stats.usage += usage.get();
        result
    }

    /// Counts a new attempt, and saves the record as `resume` should find it if this process is
    /// killed during that attempt.
    async fn save_attempt_start(&mut self, stage: &Stage, agent_name: &str) -> Result<()> {
        let stats = self.record.stage_stats_mut(&stage.name);
        stats.agent = agent_name.to_owned();
        // This result is replaced when the attempt ends, so it remains only if the run dies first.
        stats.result = "stopped".to_owned();
        stats.attempts += 1;

        if self.record.feedback.is_none() {
            self.record.feedback = Some(UNFINISHED_ATTEMPT_FEEDBACK.to_owned());
        }
        if self.record.git_baseline.is_none() && !stage.read_only_paths.is_empty() {
            let root = &self.journal.run_dir.root;
            let baseline = commits::GitBaseline::capture(&self.plan.app.env, root).await?;
            self.record.git_baseline = Some(baseline);
        }
        self.save_record()
    }

    fn save_record(&self) -> Result<()> {
        let pending_record =
            self.journal.run_dir.write_pending_record(self.record, &self.plan.app)?;
        pending_record.commit()
    }

    /// Backs up the stage's `backup_artifacts`, and warns about the patterns that match nothing.
    fn back_up_artifacts(&self, stage: &Stage) -> Result<()> {
        let run_dir = self.journal.run_dir;
        let unmatched = run_dir.unmatched_patterns(&stage.backup_artifacts);
        if !unmatched.is_empty() {
            self.journal.log_with_details(
                Some(&stage.name),
                JournalStatus::Warning,
                format!("there is nothing to back up at {}", unmatched.join(", ")),
                json!({}),
            )?;
        }
        run_dir.back_up_artifacts(stage)
    }

    /// Restores the agents' settings, removes the tool hook's config and saves the record.
    ///
    /// Every step runs even if an earlier one fails. Returns the errors of the failed steps.
    fn clean_up(&self, settings_snapshots: &[AgentSettingsSnapshot]) -> Vec<Error> {
        let mut results = Vec::new();
        for snapshot in settings_snapshots {
            results.push(self.restore_agent_settings(snapshot));
        }
        results.push(self.journal.run_dir.remove_if_exists(run_dir::HOOK_CONFIG.as_ref()));
        results.push(self.save_record());
        results.into_iter().filter_map(Result::err).collect()
    }

    fn restore_agent_settings(&self, snapshot: &AgentSettingsSnapshot) -> Result<()> {
        if let Some(warning) = snapshot.restore(self.journal.run_dir)? {
            self.journal.log(JournalStatus::Warning, warning)?;
        }
        Ok(())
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
    fn from_result(result: &'a Result<AttemptOutput<'_>, AttemptError>) -> Self {
        match result {
            Ok(Some(artifact)) => {
                Self { status: JournalStatus::Success, label: &artifact.route.status, error: None }
            }
            Ok(None) => Self { status: JournalStatus::Success, label: "passed", error: None },
            Err(AttemptError::Retryable(reason)) => {
                Self { status: JournalStatus::Failed, label: "failed", error: Some(reason) }
            }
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

/// Returns the error for a visit that `max_visits` does not allow. The hint suggests a limit of
/// twice the number of completed visits.
fn too_many_visits_error(stage_name: &str, visit_number: u32) -> Error {
    let visits = text::plural(visit_number as usize - 1, "visit");
    let suggested_limit = visit_number.saturating_mul(2) - 2;
    let message = format!("`{stage_name}` has had {visits} and the run keeps coming back to it");
    let hint = format!(
        "if it is getting somewhere, run `cybervisor resume --max-visits {suggested_limit}`"
    );
    Error::failed(message).hint(hint)
}
