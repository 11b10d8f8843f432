//! Runs a pipeline: visits one stage after another, verifies the work, and cleans up however the
//! run ends.
//!
//! A visit retries its stage, with a new attempt each time, until the stage passes or has no
//! attempts left. A stage with a contract produces an artifact, which is a YAML result file.

pub mod attempt;
mod check_runner;
mod confinement;
mod interruption;
pub mod mock;
pub mod plan;
pub mod prompt;
pub mod recording;
pub mod script;
mod shutdown;
mod startup;
pub mod tool_hook;
mod usage_limits;
mod verdict;
mod verification;
mod visit;
pub mod worktree;

use serde_json::json;
use tokio::sync::watch;

use self::plan::RunPlan;
use self::recording::RecordingReporter;
use self::usage_limits::LimitedAgents;
use super::config::contract::{Artifact, STATUS_FIELD};
use super::config::definition::Stage;
use super::graph::outcome::RunOutcome;
use super::graph::progress::{StageTransition, StopPoint};
use super::report::Report;
use super::run_dir::checkpoints::RunCheckpoints;
use super::run_dir::journal::{Journal, JournalStatus, RunReporter};
use super::run_dir::record::{RunRecord, StageFindings};
use super::run_dir::{RunDir, StartMode};
use crate::error::{Error, Result};
use crate::model::text;
use crate::sandbox::Sandbox;
use crate::session::Recorder;
use crate::sys::env::Env;

/// The length to which a field of an artifact is shortened for the report.
const MAX_FINDING_CHARS: usize = 3000;
/// The number of fields of one artifact, and the number of visits, that the report keeps.
const MAX_FINDING_FIELDS: usize = 10;
const MAX_REPORTED_VISITS: usize = 50;

/// A run in progress.
struct Run<'a> {
    plan: &'a RunPlan,
    journal: Journal<'a>,
    record: &'a mut RunRecord,
    /// The recorder that writes the run's events to its session in the store.
    recorder: &'a Recorder,
    /// A flag that becomes true when the run is interrupted.
    interrupted: watch::Receiver<bool>,
    /// The run's checkpoints. A run that cannot change any file has none.
    checkpoints: Option<RunCheckpoints>,
    /// The run's sandbox. A run that starts no process has none.
    sandbox: Option<Sandbox>,
    limited_agents: LimitedAgents,
    /// Whether the run has got to where its work is judged.
    has_reached_verdict: bool,
}

/// Runs the pipeline from the next stage in `record` until the run ends, and returns its report.
///
/// An error means that the run did not start. Once it has started, every failure is in the report.
pub async fn run(
    plan: &RunPlan,
    record: &mut RunRecord,
    start_mode: StartMode,
    run_dir: &RunDir,
    reporter: &dyn RunReporter,
    interrupt: &watch::Sender<bool>,
) -> Result<Report> {
    let recording = RecordingReporter::start(plan, record, start_mode, reporter)?;
    let secrets = plan.app.env.secrets();
    let journal = Journal { run_id: record.id.clone(), run_dir, reporter: &recording, secrets };
    let run = Run {
        plan,
        journal,
        record,
        recorder: recording.recorder(),
        interrupted: interrupt.subscribe(),
        checkpoints: None,
        sandbox: None,
        limited_agents: LimitedAgents::default(),
        has_reached_verdict: false,
    };
    let result = tokio::select! {
        result = run_to_end(run, start_mode) => result,
        never = recording.interrupt_when_stopped(interrupt) => match never {},
    };
    if let Ok((outcome, report)) = &result {
        recording.record_report(&plan.app, record, report);
        // A run that has got a signal has to exit at once.
        let has_got_signal =
            matches!(outcome, RunOutcome::Interrupted) && !recording.recorder().is_stopped();
        if report.has_changed_files() && !has_got_signal {
            recording.save_diff(&plan.app, record).await;
        }
    }
    recording.finish(&plan.app, result.as_ref().map(|(outcome, _)| outcome)).await;
    result.map(|(_, report)| report)
}

/// Starts the run, visits its stages, and cleans up whatever the outcome is.
async fn run_to_end(mut run: Run<'_>, start_mode: StartMode) -> Result<(RunOutcome, Report)> {
    run.begin(start_mode).await?;
    let (Ok(outcome) | Err(outcome)) = run.work().await;
    Ok(run.end(outcome).await)
}

impl Run<'_> {
    /// Visits the stages and runs the final checks, again if a check sends the run back. Returns the
    /// outcome of the stages, which is an error if they were cut short.
    async fn work(&mut self) -> Result<RunOutcome, RunOutcome> {
        self.open_checkpoints().await?;
        let may_use_specification = false;
        self.fix_checks(may_use_specification).await?;
        loop {
            let outcome = self.visit_stages().await?;
            let has_reached_verdict = match outcome {
                RunOutcome::Completed => true,
                RunOutcome::Paused(_) => self.has_implemented(),
                _ => self.record.progress.next_stage.is_none(),
            };
            if has_reached_verdict && self.requires_checks() {
                let may_go_back = matches!(outcome, RunOutcome::Completed);
                if self.run_final_checks(may_go_back).await? {
                    continue;
                }
            }
            self.has_reached_verdict = has_reached_verdict;
            return Ok(outcome);
        }
    }

    /// Visits one stage after another until the routes end or the run reaches its stop point.
    async fn visit_stages(&mut self) -> Result<RunOutcome, RunOutcome> {
        let pipeline = &self.plan.pipeline;
        while let Some(name) = self.record.progress.next_stage.clone() {
            let stage_index = pipeline.stage_index(&name)?;
            let stage = &pipeline.stages[stage_index];
            let visit_number = self.record.progress.visit_number(&name);
            if !self.plan.limits_for(stage).allows_visit(visit_number) {
                return Err(too_many_visits_error(&name, visit_number).into());
            }
            if stage.implements {
                self.prepare_to_implement().await?;
            }
            let artifact = self.visit_stage(stage_index).await?;
            self.back_up_artifacts(stage)?;
            if let Some(artifact) = &artifact {
                self.keep_findings(stage, visit_number, artifact);
            }

            let transition = self.record.progress.advance(
                pipeline,
                stage_index,
                artifact.as_ref(),
                &self.record.stop_point,
            );
            self.log_transition(&name, artifact.as_ref(), &transition)?;
            let Some(mut outcome) = transition.outcome else { continue };
            let has_advanced = self.record.progress.visit_number(&name) > visit_number;
            if has_advanced {
                // The stop point has been used, and `resume` must continue beyond it.
                self.record.stop_point = StopPoint::None;
            } else if let (Some(error), Some(artifact)) = (outcome.error_mut(), &artifact) {
                add_reason_for_blocking(error, artifact);
            }
            return Ok(outcome);
        }
        Ok(self.record.progress.final_outcome(pipeline))
    }

    /// Takes the last chance to fix the checks, which is before the first work is done.
    async fn prepare_to_implement(&mut self) -> Result<(), RunOutcome> {
        if self.record.implementing_stage.is_some() {
            return Ok(());
        }
        let may_use_specification = true;
        self.fix_checks(may_use_specification).await?;
        if self.requires_checks() && self.record.checks.is_none() {
            let warning = "no check was found, so this run cannot be verified; `--check` names one";
            self.journal.log(JournalStatus::Warning, warning)?;
        }
        Ok(())
    }

    /// Keeps a stage's artifact for the report.
    fn keep_findings(&mut self, stage: &Stage, visit: u32, artifact: &Artifact<'_>) {
        // Secrets are masked first, because truncation could cut one and leave half unmasked.
        let shorten = |value: &str| {
            text::truncate(self.journal.secrets.masked(value).trim(), MAX_FINDING_CHARS)
                .into_owned()
        };
        let fields = artifact
            .fields
            .iter()
            .filter(|(name, value)| *name != STATUS_FIELD && !value.is_empty());
        let fields = fields
            .take(MAX_FINDING_FIELDS)
            .map(|(name, value)| (shorten(name), shorten(value)))
            .collect();
        let status = artifact.route.status.clone();
        let findings = &mut self.record.findings;
        findings.push(StageFindings { stage: stage.name.clone(), visit, status, fields });
        findings.drain(..findings.len().saturating_sub(MAX_REPORTED_VISITS));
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

    /// Returns the environment for the supervisor's own commands in the work tree.
    fn restricted_env(&self) -> Env {
        confinement::restricted_env(self.plan, self.sandbox.as_ref())
    }

    /// Warns of what the sandbox has newly found, and keeps it for the report.
    fn keep_sandbox_findings(&mut self) -> Result<()> {
        let Some(sandbox) = &self.sandbox else { return Ok(()) };
        confinement::keep_findings(&self.journal, sandbox, self.record)
    }

    fn save_record(&self) -> Result<()> {
        let pending_record =
            self.journal.run_dir.write_pending_record(self.record, &self.plan.app)?;
        pending_record.commit()
    }

    /// Brings the latest checkpoint up to date. Returns whether it now shows the work tree.
    async fn refresh_checkpoint(&mut self) -> Result<bool> {
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(false) };
        // A run that is stopped from its page is in no hurry, and that page should get its diff.
        let has_got_signal = || *self.interrupted.borrow() && !self.recorder.is_stopped();
        checkpoints.refresh(&has_got_signal).await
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
}

/// Adds to `error` what the stage that has ended the run says of why it could not go on.
fn add_reason_for_blocking(error: &mut Error, artifact: &Artifact<'_>) {
    let fields = artifact.fields.iter().filter(|(name, _)| *name != STATUS_FIELD);
    for (_, value) in fields.take(MAX_FINDING_FIELDS) {
        error.message += &format!("\n{}", value.trim());
    }
    let hint = "answer it with `cybervisor resume \"your answer\"`, which runs the stage again";
    error.hints.insert(0, hint.to_owned());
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
