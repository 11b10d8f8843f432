//! A run: it visits stage after stage, and tidies up however that ends.

mod startup;

use std::cell::Cell;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::startup::StartMode;
use super::attempt::{Attempt, AttemptOutput};
use super::journal::{AttemptLog, Journal, JournalStatus, RunReporter};
use super::outcome::{AttemptError, RunOutcome};
use super::plan::RunPlan;
use super::progress::StopPoint;
use super::record::{self, RunRecord};
use super::run_dir::{self, AgentSettingsSnapshot, RunDir, commits};
use crate::error::{Error, Result};
use crate::model::text;

const CUT_SHORT: &str = "it was cut short";

struct Run<'a> {
    plan: &'a RunPlan,
    journal: Journal<'a>,
    record: &'a mut RunRecord,
    interrupted: watch::Receiver<bool>,
}

/// An error means that the run did not start. Once it has, whatever goes wrong is an ending.
pub async fn run(
    plan: &RunPlan,
    record: &mut RunRecord,
    start: StartMode,
    bench: &RunDir,
    screen: &dyn RunReporter,
    interrupted: watch::Receiver<bool>,
) -> Result<RunOutcome> {
    let journal = Journal {
        run_id: record.id.clone(),
        run_dir: bench,
        reporter: screen,
        secrets: plan.app.env.secrets(),
    };
    let mut run = Run { plan, journal, record, interrupted };
    run.begin(start)?;
    let settings = if plan.has_real_agent() {
        AgentSettingsSnapshot::capture_all(bench, &record::new_run_id()?)?
    } else {
        Vec::new()
    };

    let mut ending = run.visit_stages().await.unwrap_or_else(RunOutcome::Failed);
    let mut chores: Vec<_> = settings.iter().map(|settings| run.restore(settings)).collect();
    chores.extend([bench.remove_if_exists(run_dir::HOOK_CONFIG.as_ref()), run.save()]);
    for error in chores.into_iter().filter_map(Result::err) {
        match ending.exit_code() {
            0 => ending = RunOutcome::Failed(error),
            _ => drop(run.journal.log(JournalStatus::Warning, error.to_string())),
        }
    }
    let details = json!({
        "exit_status": ending.exit_code(),
        "error": ending.error().map(|error| &error.message),
        "stages": run.record.stage_stats,
    });
    // Where the log cannot be written, the run has already failed for that.
    let _ = run.journal.log_with_details(None, JournalStatus::RunEnded, ending.name(), details);
    Ok(ending.masked(&run.journal.secrets))
}

impl<'a> Run<'a> {
    async fn visit_stages(&mut self) -> Result<RunOutcome> {
        let pipeline = &self.plan.pipeline;
        while let Some(name) = self.record.progress.next_stage.clone() {
            let (at, visit) =
                (pipeline.stage_index(&name)?, self.record.progress.visit_number(&name));
            let stage = &pipeline.stages[at];
            if !self.plan.limits_for(stage).allows_visit(visit) {
                return Err(Error::failed(format!(
                    "`{name}` has had {} and the run keeps coming back to it",
                    text::plural(visit as usize - 1, "visit")
                ))
                .hint(format!(
                    "if it is getting somewhere, run `cybervisor resume --max-visits {}`",
                    visit.saturating_mul(2) - 2
                )));
            }
            let artifact = match self.visit(at).await {
                Ok(artifact) => artifact,
                Err(ending) => return Ok(ending),
            };
            self.back_up(at)?;

            let step = self.record.progress.advance(
                pipeline,
                at,
                artifact.as_ref(),
                &self.record.stop_point,
            );
            let (status, next) = (
                artifact.as_ref().map(|artifact| &artifact.route.status),
                &self.record.progress.next_stage,
            );
            let details = json!({"artifact_status": status, "next_stage": next});
            if step.hit_iteration_cap {
                let instead = next
                    .as_ref()
                    .map_or("the run ends".to_owned(), |next| format!("{next} is next"));
                self.journal.log_with_details(
                    Some(&name),
                    JournalStatus::MaxIterationsExceeded,
                    format!("it has reached its `max_iterations`, so {instead}"),
                    details,
                )?;
            } else if let Some(next) = next.as_ref().filter(|_| step.outcome.is_none()) {
                self.journal.log_with_details(
                    Some(&name),
                    JournalStatus::Routing,
                    format!("{next} is next"),
                    details,
                )?;
            }
            if let Some(ending) = step.outcome {
                // `resume` goes on past the place where the run was asked to stop.
                if self.record.progress.visit_number(&name) > visit {
                    self.record.stop_point = StopPoint::None;
                }
                return Ok(ending);
            }
        }
        Ok(RunOutcome::Completed)
    }

    /// Attempts a stage until it passes, or the run has to end.
    async fn visit(&mut self, at: usize) -> Result<AttemptOutput<'a>, RunOutcome> {
        let stage = &self.plan.pipeline.stages[at];
        let deadline = Instant::now() + self.plan.limits_for(stage).effective_stage_timeout();
        loop {
            match self.attempt(at, deadline).await {
                Ok(passed) => {
                    self.record.attempts_used = 0;
                    self.record.feedback = None;
                    self.record.git_baseline = None;
                    return Ok(passed);
                }
                Err(AttemptError::Fatal(ending)) => return Err(ending),
                Err(AttemptError::Retryable(reason)) => {
                    self.record.attempts_used += 1;
                    self.record.feedback = Some(reason.clone());
                    if self.record.attempts_used >= stage.max_attempts {
                        let attempts = text::plural(
                            std::mem::take(&mut self.record.attempts_used) as usize,
                            "attempt",
                        );
                        let error = Error::failed(format!(
                            "`{}` did not pass in {attempts}: {reason}",
                            stage.name
                        ));
                        return Err(RunOutcome::Failed(
                            error.hint("run `cybervisor resume` to try again from this stage"),
                        ));
                    }
                }
            }
        }
    }

    async fn attempt(
        &mut self,
        at: usize,
        deadline: Instant,
    ) -> Result<AttemptOutput<'a>, AttemptError> {
        let (plan, bench, started) = (self.plan, self.journal.run_dir, Instant::now());
        let stage = &plan.pipeline.stages[at];
        if *self.interrupted.borrow() {
            return Err(AttemptError::Fatal(RunOutcome::Interrupted));
        }
        let agent = plan
            .stage_agent(at, self.record.progress.iteration_number(&stage.name))
            .map_or("command", |player| player.engine.name());
        let tally = self.record.stage_stats_mut(&stage.name);
        (tally.agent, tally.result, tally.attempts) =
            (agent.to_owned(), "stopped".to_owned(), tally.attempts + 1);
        // What is saved here is what `resume` finds if we are killed.
        let feedback = self.record.feedback.take();
        self.record.feedback = feedback.clone().or(Some(CUT_SHORT.to_owned()));
        if self.record.git_baseline.is_none() && !stage.read_only_paths.is_empty() {
            self.record.git_baseline =
                Some(commits::GitBaseline::capture(&plan.app.env, &bench.root).await?);
        }
        self.save()?;
        bench.prepare_for_attempt(stage, &self.record.id)?;

        let (usage, record) = (Cell::default(), &*self.record);
        let transcript = AttemptLog::open(
            &self.journal,
            run_dir::attempt_log_path(&record.id, record.total_stats().attempts, &stage.name),
            &usage,
        )?;
        let interrupted = self.interrupted.clone();
        let attempt = Attempt {
            plan,
            stage_index: at,
            record,
            journal: &self.journal,
            transcript,
            feedback,
            deadline,
            interrupted,
            exit_code: Cell::default(),
        };
        let visit = Some(record.progress.visit_number(&stage.name))
            .filter(|visit| *visit > 1)
            .map(|visit| format!("visit {visit}, "));
        attempt.log(
            JournalStatus::Running,
            format!(
                "{}attempt {} of {}, on {agent}",
                visit.unwrap_or_default(),
                record.attempts_used + 1,
                stage.max_attempts
            ),
            json!({}),
        )?;
        let result = attempt.run().await;

        let (status, word, error) = match &result {
            Ok(passed) => (
                JournalStatus::Success,
                passed.as_ref().map_or("passed", |artifact| &artifact.route.status),
                None,
            ),
            Err(AttemptError::Retryable(reason)) => (JournalStatus::Failed, "failed", Some(reason)),
            Err(AttemptError::Fatal(ending @ RunOutcome::Failed(error))) => {
                (JournalStatus::Failed, ending.name(), Some(&error.message))
            }
            Err(AttemptError::Fatal(ending)) => (
                JournalStatus::Interrupted,
                ending.name(),
                ending.error().map(|error| &error.message),
            ),
        };
        let message = error.map_or_else(|| word.to_owned(), |error| format!("{word}: {error}"));
        attempt.log(status, message, json!({"error": error, "usage": usage.get()}))?;
        let tally = self.record.stage_stats_mut(&stage.name);
        tally.result = word.to_owned();
        tally.seconds += started.elapsed().as_secs_f64();
        tally.usage += usage.get();
        result
    }

    fn save(&self) -> Result<()> {
        self.journal.run_dir.write_pending_record(self.record, &self.plan.app)?.commit()
    }

    fn back_up(&self, at: usize) -> Result<()> {
        let (stage, bench) = (&self.plan.pipeline.stages[at], self.journal.run_dir);
        let missing = bench.unmatched_patterns(&stage.backup_artifacts);
        if !missing.is_empty() {
            self.journal.log_with_details(
                Some(&stage.name),
                JournalStatus::Warning,
                format!("there is nothing to back up at {}", missing.join(", ")),
                json!({}),
            )?;
        }
        bench.back_up_artifacts(stage)
    }

    fn restore(&self, settings: &AgentSettingsSnapshot) -> Result<()> {
        settings
            .restore(self.journal.run_dir)?
            .map_or(Ok(()), |news| self.journal.log(JournalStatus::Warning, news))
    }
}
