//! A run: it visits stage after stage, and tidies up however that ends.

mod takeover;

use std::cell::Cell;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::takeover::Start;
use super::attempt::{Attempt, Passed};
use super::ending::{Ending, Setback};
use super::journal::{Journal, Screen, Status, Transcript};
use super::plan::Plan;
use super::progress::Boundary;
use super::record::{self, Record};
use super::workbench::{self, AgentSettings, Workbench, commits};
use crate::error::{Error, Result};
use crate::model::text;

const CUT_SHORT: &str = "it was cut short";

struct Run<'a> {
    plan: &'a Plan,
    journal: Journal<'a>,
    record: &'a mut Record,
    interrupted: watch::Receiver<bool>,
}

/// An error means that the run did not start. Once it has, whatever goes wrong is an ending.
pub async fn run(
    plan: &Plan,
    record: &mut Record,
    start: Start,
    bench: &Workbench,
    screen: &dyn Screen,
    interrupted: watch::Receiver<bool>,
) -> Result<Ending> {
    let journal =
        Journal { run_id: record.id.clone(), bench, screen, secrets: plan.site.env.secrets() };
    let mut run = Run { plan, journal, record, interrupted };
    run.begin(start)?;
    let settings = if plan.has_real_agent() {
        AgentSettings::snapshot(bench, &record::new_id()?)?
    } else {
        Vec::new()
    };

    let mut ending = run.visit_stages().await.unwrap_or_else(Ending::Failed);
    let mut chores: Vec<_> = settings.iter().map(|settings| run.restore(settings)).collect();
    chores.extend([bench.discard(workbench::HOOK_CONFIG.as_ref()), run.save()]);
    for error in chores.into_iter().filter_map(Result::err) {
        match ending.exit_code() {
            0 => ending = Ending::Failed(error),
            _ => drop(run.journal.note(Status::Warning, error.to_string())),
        }
    }
    let details = json!({
        "exit_status": ending.exit_code(),
        "error": ending.error().map(|error| &error.message),
        "stages": run.record.stages,
    });
    // Where the log cannot be written, the run has already failed for that.
    let _ = run.journal.write(None, Status::RunEnded, ending.name(), details);
    Ok(ending.masked(&run.journal.secrets))
}

impl<'a> Run<'a> {
    async fn visit_stages(&mut self) -> Result<Ending> {
        let pipeline = &self.plan.pipeline;
        while let Some(name) = self.record.progress.next.clone() {
            let (at, visit) = (pipeline.position(&name)?, self.record.progress.visit(&name));
            let stage = &pipeline.stages[at];
            if !self.plan.brakes(stage).allows_visit(visit) {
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
                &self.record.boundary,
            );
            let (status, next) = (
                artifact.as_ref().map(|artifact| &artifact.route.status),
                &self.record.progress.next,
            );
            let details = json!({"artifact_status": status, "next_stage": next});
            if step.is_capped {
                let instead = next
                    .as_ref()
                    .map_or("the run ends".to_owned(), |next| format!("{next} is next"));
                self.journal.write(
                    Some(&name),
                    Status::MaxIterationsExceeded,
                    format!("it has reached its `max_iterations`, so {instead}"),
                    details,
                )?;
            } else if let Some(next) = next.as_ref().filter(|_| step.ending.is_none()) {
                self.journal.write(
                    Some(&name),
                    Status::Routing,
                    format!("{next} is next"),
                    details,
                )?;
            }
            if let Some(ending) = step.ending {
                // `resume` goes on past the place where the run was asked to stop.
                if self.record.progress.visit(&name) > visit {
                    self.record.boundary = Boundary::None;
                }
                return Ok(ending);
            }
        }
        Ok(Ending::Completed)
    }

    /// Attempts a stage until it passes, or the run has to end.
    async fn visit(&mut self, at: usize) -> Result<Passed<'a>, Ending> {
        let stage = &self.plan.pipeline.stages[at];
        let deadline = Instant::now() + self.plan.brakes(stage).stage_time();
        loop {
            match self.attempt(at, deadline).await {
                Ok(passed) => {
                    self.record.spent = 0;
                    self.record.feedback = None;
                    self.record.visit_base = None;
                    return Ok(passed);
                }
                Err(Setback::Halt(ending)) => return Err(ending),
                Err(Setback::Failed(reason)) => {
                    self.record.spent += 1;
                    self.record.feedback = Some(reason.clone());
                    if self.record.spent >= stage.max_retries {
                        let attempts = text::plural(
                            std::mem::take(&mut self.record.spent) as usize,
                            "attempt",
                        );
                        let error = Error::failed(format!(
                            "`{}` did not pass in {attempts}: {reason}",
                            stage.name
                        ));
                        return Err(Ending::Failed(
                            error.hint("run `cybervisor resume` to try again from this stage"),
                        ));
                    }
                }
            }
        }
    }

    async fn attempt(&mut self, at: usize, deadline: Instant) -> Result<Passed<'a>, Setback> {
        let (plan, bench, started) = (self.plan, self.journal.bench, Instant::now());
        let stage = &plan.pipeline.stages[at];
        if *self.interrupted.borrow() {
            return Err(Setback::Halt(Ending::Interrupted));
        }
        let agent = plan
            .player(at, self.record.progress.iteration(&stage.name))
            .map_or("command", |player| player.engine.name());
        let tally = self.record.tally(&stage.name);
        (tally.agent, tally.result, tally.attempts) =
            (agent.to_owned(), "stopped".to_owned(), tally.attempts + 1);
        // What is saved here is what `resume` finds if we are killed.
        let feedback = self.record.feedback.take();
        self.record.feedback = feedback.clone().or(Some(CUT_SHORT.to_owned()));
        if self.record.visit_base.is_none() && !stage.read_only_paths.is_empty() {
            self.record.visit_base = Some(commits::Base::read(&plan.site.env, &bench.root).await?);
        }
        self.save()?;
        bench.clean_for(stage, &self.record.id)?;

        let (usage, record) = (Cell::default(), &*self.record);
        let transcript = Transcript::open(
            &self.journal,
            workbench::transcript_path(&record.id, record.total().attempts, &stage.name),
            &usage,
        )?;
        let interrupted = self.interrupted.clone();
        let attempt = Attempt {
            plan,
            at,
            record,
            journal: &self.journal,
            transcript,
            feedback,
            deadline,
            interrupted,
            exit_code: Cell::default(),
        };
        let visit = Some(record.progress.visit(&stage.name))
            .filter(|visit| *visit > 1)
            .map(|visit| format!("visit {visit}, "));
        attempt.note(
            Status::Running,
            format!(
                "{}attempt {} of {}, on {agent}",
                visit.unwrap_or_default(),
                record.spent + 1,
                stage.max_retries
            ),
            json!({}),
        )?;
        let result = attempt.run().await;

        let (status, word, error) = match &result {
            Ok(passed) => (
                Status::Success,
                passed.as_ref().map_or("passed", |artifact| &artifact.route.status),
                None,
            ),
            Err(Setback::Failed(reason)) => (Status::Failed, "failed", Some(reason)),
            Err(Setback::Halt(ending @ Ending::Failed(error))) => {
                (Status::Failed, ending.name(), Some(&error.message))
            }
            Err(Setback::Halt(ending)) => {
                (Status::Interrupted, ending.name(), ending.error().map(|error| &error.message))
            }
        };
        let message = error.map_or_else(|| word.to_owned(), |error| format!("{word}: {error}"));
        attempt.note(status, message, json!({"error": error, "usage": usage.get()}))?;
        let tally = self.record.tally(&stage.name);
        tally.result = word.to_owned();
        tally.seconds += started.elapsed().as_secs_f64();
        tally.usage += usage.get();
        result
    }

    fn save(&self) -> Result<()> {
        self.journal.bench.draft(self.record, &self.plan.site)?.finish()
    }

    fn back_up(&self, at: usize) -> Result<()> {
        let (stage, bench) = (&self.plan.pipeline.stages[at], self.journal.bench);
        let missing = bench.missing(&stage.backup_artifacts);
        if !missing.is_empty() {
            self.journal.write(
                Some(&stage.name),
                Status::Warning,
                format!("there is nothing to back up at {}", missing.join(", ")),
                json!({}),
            )?;
        }
        bench.back_up(stage)
    }

    fn restore(&self, settings: &AgentSettings) -> Result<()> {
        settings
            .restore(self.journal.bench)?
            .map_or(Ok(()), |news| self.journal.note(Status::Warning, news))
    }
}
