//! Ends a run: cleans up, decides the verdict, and writes the record and the report.

use std::fs::OpenOptions;
use std::io::Write;

use serde_json::json;

use super::verdict::Evidence;
use super::{Run, worktree};
use crate::checkpoint::Change;
use crate::error::{IoContext, Result};
use crate::model::text;
use crate::pipeline::graph::outcome::RunOutcome;
use crate::pipeline::inspection::Concern;
use crate::pipeline::report::{Report, RunState};
use crate::pipeline::run_dir;
use crate::pipeline::run_dir::checkpoints::END_NAME;
use crate::pipeline::run_dir::journal::JournalStatus;
use crate::pipeline::run_dir::record::Verdict;
use crate::sys::env;

/// The length to which the reason for a run's end is shortened. It may quote an agent.
const MAX_ERROR_CHARS: usize = 8000;

impl Run<'_> {
    /// Ends the run after its stages have ended with `outcome`. Every step is tried, even if an
    /// earlier one has failed.
    pub(super) async fn end(&mut self, mut outcome: RunOutcome) -> (RunOutcome, Report) {
        let kept = self.keep_sandbox_findings();
        self.note_error(kept, &mut outcome);
        let removed = self.journal.run_dir.remove_if_exists(run_dir::HOOK_CONFIG.as_ref());
        self.note_error(removed, &mut outcome);

        let concerns = self.inspect_work(self.has_reached_verdict).await;
        let concerns = self.note_error(concerns, &mut outcome).unwrap_or_default();
        let changes = self.close_checkpoints().await;
        let changes = self.note_error(changes, &mut outcome).flatten();
        // An interruption cuts the inspection short, and so must not leave a success.
        let was_inspection_cut_short = *self.interrupted.borrow() && self.checkpoints.is_some();
        if was_inspection_cut_short && outcome.exit_code() == 0 {
            outcome = RunOutcome::Interrupted;
        }

        let mut decided = self.decide(outcome.clone(), &concerns);
        let concluded = self.conclude(changes.as_deref()).await;
        if self.note_error(concluded, &mut outcome).is_none() {
            decided = self.decide(outcome, &concerns);
            let _ = self.save_record();
        }
        let run_dir = self.journal.run_dir;
        let record = &*self.record;
        let report =
            Report::new(record, &run_dir.root, RunState::Stopped, changes, &self.journal.secrets);
        if let Err(error) = self.publish(&report) {
            let _ = self.journal.log(JournalStatus::Warning, error.to_string());
        }

        let details = json!({
            "exit_status": decided.exit_code(),
            "verdict": report.verdict,
            "error": decided.error().map(|error| &error.message),
            "stages": record.stage_stats,
        });
        // If the log cannot be written, an earlier write has already failed the run for that reason.
        let _ =
            self.journal.log_with_details(None, JournalStatus::RunEnded, decided.name(), details);
        (decided, report)
    }

    /// Returns the value of a step of the clean-up. Its error fails a successful run, but does not
    /// replace any other outcome.
    fn note_error<T>(&self, result: Result<T>, outcome: &mut RunOutcome) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        if outcome.exit_code() == 0 {
            *outcome = RunOutcome::Failed(error);
        } else {
            let _ = self.journal.log(JournalStatus::Warning, error.to_string());
        }
        None
    }

    /// Saves the last checkpoint, and returns the run's changes if they are known.
    async fn close_checkpoints(&mut self) -> Result<Option<Vec<Change>>> {
        let is_current = self.refresh_checkpoint().await?;
        let Some(checkpoints) = &mut self.checkpoints else { return Ok(None) };
        checkpoints.remove_if_unneeded()?;
        if !is_current {
            return Ok(None);
        }
        checkpoints.save_latest(END_NAME)?;
        Ok(Some(checkpoints.changes()))
    }

    /// Decides the verdict and puts it into the record. Returns the outcome that goes with it.
    fn decide(&mut self, mut outcome: RunOutcome, concerns: &[Concern]) -> RunOutcome {
        if let RunOutcome::OverBudget(error) = &mut outcome {
            let options =
                self.record.budget.options_to_continue(self.record.total_stats().usage.into());
            error.hints.push(format!("to go on, raise the cap: `cybervisor resume {options}`"));
        }
        if let Some(error) = outcome.error_mut() {
            let message = self.journal.secrets.masked(&error.message);
            error.message = text::truncate(&message, MAX_ERROR_CHARS).into_owned();
        }
        let was_cut_short = !self.has_reached_verdict
            || matches!(outcome, RunOutcome::Interrupted | RunOutcome::Failed(_));
        let evidence = Evidence {
            outcome,
            has_reached_verdict: self.has_reached_verdict,
            requires_checks: self.requires_checks(),
            checks: self.record.checks.as_ref(),
            concerns: concerns.to_vec(),
            fails_on_concerns: self.record.fails_on_concerns,
            is_dry_run: self.plan.is_dry_run(),
        };
        let (mut outcome, mut result) = evidence.decide();
        // The verdict may quote the command of a check.
        let decided_error = outcome.error_mut().map(|error| &mut error.message);
        for text in result.summary.iter_mut().chain(&mut result.error).chain(decided_error) {
            self.journal.secrets.mask(text);
        }
        let is_unverified = result.verdict == Verdict::NotVerified && self.record.fails_on_concerns;
        let has_failed_check = result.verdict == Verdict::Failed && self.record.awaits_verification;
        let is_at_end = self.record.progress.next_stage.is_none();
        let is_unfinished =
            was_cut_short && result.verdict != Verdict::Failed || is_unverified || has_failed_check;
        self.record.awaits_verification = is_at_end && is_unfinished;
        self.record.result = Some(result);
        outcome
    }

    /// Commits the work if the run has a worktree and has got to its end, and saves the record.
    async fn conclude(&mut self, changes: Option<&[Change]>) -> Result<()> {
        if let (Some(_), Some(changes)) = (&self.record.worktree, changes)
            && self.has_reached_verdict
            && self.record.progress.next_stage.is_none()
        {
            // If the commit fails, `resume` has to be able to make it.
            let awaits_verification = std::mem::replace(&mut self.record.awaits_verification, true);
            for warning in worktree::commit(&self.restricted_env(), self.record, changes).await? {
                self.journal.log(JournalStatus::Warning, warning)?;
            }
            self.record.awaits_verification = awaits_verification;
            if let Some(worktree) = &mut self.record.worktree {
                worktree.is_committed = true;
            }
        }
        self.save_record()
    }

    /// Writes the report to its file, and to the summary of a GitHub Actions job if there is one.
    fn publish(&self, report: &Report) -> Result<()> {
        let markdown = report.to_markdown();
        self.journal.run_dir.write(run_dir::REPORT_FILE, markdown.as_bytes())?;
        let Some(path) = self.plan.app.env.var_path(env::GITHUB_STEP_SUMMARY) else {
            return Ok(());
        };
        let file = OpenOptions::new().create(true).append(true).open(&path);
        file.and_then(|mut file| file.write_all(markdown.as_bytes())).io_context("write", &path)
    }
}
