//! Fixes a run's checks before the work, and verifies the work at the end.

use std::cell::Cell;
use std::collections::BTreeSet;

use tokio::time::Instant;

use super::check_runner::CheckRunner;
use super::script::ScriptRunner;
use super::{Run, interruption};
use crate::error::{Error, Result};
use crate::model::duration;
use crate::pipeline::checks::{self, Check, CheckOption, CheckResult, CheckSet, CheckSource};
use crate::pipeline::config::definition::{ChecksSetting, Stage};
use crate::pipeline::graph::outcome::RunOutcome;
use crate::pipeline::inspection::{Concern, ConcernKind, Inspection};
use crate::pipeline::run_dir::journal::{AttemptLog, JournalStatus};
use crate::pipeline::run_dir::{self};

/// The names under which the checks before and after the work are logged.
const BASELINE_LABEL: &str = "Baseline";
const FINAL_LABEL: &str = "Final checks";
/// How often a run goes back from its end to the stage that did the work.
const MAX_RETURNS: u32 = 2;

impl Run<'_> {
    /// Returns whether this run may succeed only if checks pass.
    pub(super) fn requires_checks(&self) -> bool {
        let is_asked_for = match self.record.check_option {
            CheckOption::Unset => self.record.pipeline_needs_checks,
            CheckOption::Commands(_) => true,
            CheckOption::Skip => false,
        };
        is_asked_for && !self.plan.is_dry_run()
    }

    /// Notes in the record how strictly the run is judged. A resumed run is never judged less
    /// strictly than it began, whatever has become of its pipeline file.
    pub(super) fn fix_verification_rules(&mut self) {
        let pipeline = &self.plan.pipeline;
        let record = &mut *self.record;
        record.pipeline_needs_checks |= pipeline.checks != ChecksSetting::Unset;
        // A pipeline that asks for no verification may well be meant to delete tests, or to change
        // nothing.
        let asks_for_verification =
            |stage: &Stage| stage.implements || stage.is_read_only || stage.has_on_failure();
        record.fails_on_concerns |= record.pipeline_needs_checks
            || matches!(record.check_option, CheckOption::Commands(_))
            || pipeline.stages.iter().any(asks_for_verification);
    }

    /// Returns whether a stage with `implements` has been attempted.
    pub(super) fn has_implemented(&self) -> bool {
        let mut stages = self.plan.pipeline.stages.iter();
        stages.any(|stage| {
            stage.implements && self.record.implementing_stage.as_ref() == Some(&stage.name)
        })
    }

    /// Fixes the checks and runs the baseline, unless that has been done or no check is known yet.
    /// `may_use_specification` says whether the specification has been reviewed.
    pub(super) async fn fix_checks(
        &mut self,
        may_use_specification: bool,
    ) -> Result<(), RunOutcome> {
        if self.record.checks.is_some() || !self.requires_checks() {
            return Ok(());
        }
        let (source, commands) = self.find_checks(may_use_specification).await;
        if commands.is_empty() {
            return Ok(());
        }
        let mut checks = CheckSet::new(source, commands, &self.journal.run_dir.root);
        let names = checks::list_names(&Vec::from_iter(&checks.checks));
        self.journal.log(
            JournalStatus::Notice,
            format!("The checks come from {}: {names}.", source.describe()),
        )?;

        // Once the work has begun there is no baseline to be had, so every check has to pass.
        if self.record.implementing_stage.is_none() {
            self.refresh_checkpoint().await?;
            let before = self.checkpoints.as_ref().map(|checkpoints| checkpoints.latest.clone());
            checks.record_baseline(self.run_checks(&checks, BASELINE_LABEL).await?);
            if self.refresh_checkpoint().await?
                && let (Some(before), Some(checkpoints)) = (before, &self.checkpoints)
            {
                let changes = before.work_tree_changes_to(&checkpoints.latest);
                checks.by_products = changes.into_iter().map(|change| change.path).collect();
                let new_ignored_paths = checkpoints.store.newly_ignored(&checkpoints.latest);
                checks.by_products.extend(new_ignored_paths.cloned());
            }
            for check in checks.checks.iter().filter(|check| check.was_not_found()) {
                let warning = format!(
                    "the check {} names a program or a file that is not there; unless the task is \
                     to add that, press Ctrl-C, and correct it with `cybervisor resume --check`",
                    check.name()
                );
                self.journal.log(JournalStatus::Warning, warning)?;
            }
        }
        self.record.checks = Some(checks);
        Ok(())
    }

    /// Returns the commands of the first source that has any. The list is empty if none has.
    async fn find_checks(&self, may_use_specification: bool) -> (CheckSource, Vec<String>) {
        if let CheckOption::Commands(commands) = &self.record.check_option {
            return (CheckSource::CommandLine, commands.clone());
        }
        if let ChecksSetting::Commands(commands) = &self.plan.pipeline.checks {
            return (CheckSource::PipelineFile, commands.clone());
        }
        // After the work has begun, the agent could have written whatever is found.
        if self.record.implementing_stage.is_some() {
            return (CheckSource::Convention, Vec::new());
        }
        let project = &self.journal.run_dir.root;
        let commands = checks::detect_convention(&self.restricted_env(), project).await;
        if commands.is_empty() && may_use_specification {
            let placeholders = &self.record.progress.context.values;
            return (
                CheckSource::Specification,
                checks::find_in_specification(placeholders, project),
            );
        }
        (CheckSource::Convention, commands)
    }

    /// Runs the checks on the final tree. Returns true if the run has been sent back to the stage
    /// that did the work, because a check fails. That happens only if `may_go_back`.
    pub(super) async fn run_final_checks(&mut self, may_go_back: bool) -> Result<bool, RunOutcome> {
        self.record.awaits_verification = true;
        let Some(mut checks) = self.record.checks.clone() else { return Ok(false) };
        self.save_record()?;
        checks.record_results(self.run_checks(&checks, FINAL_LABEL).await?);

        let has_returns_left = checks.return_count < MAX_RETURNS;
        let stage =
            self.record.implementing_stage.clone().filter(|_| may_go_back && has_returns_left);
        let feedback = stage.as_ref().and_then(|_| checks.take_feedback(true));
        let goes_back = feedback.is_some();
        if let (Some(stage), Some(feedback)) = (stage, feedback) {
            checks.return_count += 1;
            self.journal.log(
                JournalStatus::Notice,
                format!("A check fails, so the run goes back to `{stage}`."),
            )?;
            self.record.progress.go_back_to(&stage);
            self.record.feedback = Some(feedback);
            self.record.awaits_verification = false;
        }
        self.record.checks = Some(checks);
        Ok(goes_back)
    }

    /// Runs the checks outside any stage, with a log of their own.
    async fn run_checks(
        &mut self,
        checks: &CheckSet,
        label: &str,
    ) -> Result<Vec<CheckResult>, RunOutcome> {
        if let Some(checkpoints) = &mut self.checkpoints {
            checkpoints.expect_changes();
        }
        let usage = Cell::default();
        let log_path =
            run_dir::attempt_log_path(&self.record.id, self.record.total_stats().attempts, label);
        let log = AttemptLog::open(&self.journal, log_path, &usage)?;
        let limits = self.plan.run_limits();
        let scripts = ScriptRunner {
            app: &self.plan.app_for_agents(),
            sandbox: self.sandbox.as_ref(),
            recorder: self.recorder,
            log: &log,
            stall_timeout: limits.effective_stall_timeout(),
        };
        let runner = CheckRunner { scripts, journal: &self.journal, label };

        let timeout = limits.effective_stage_timeout();
        let deadline = Instant::now() + timeout;
        let Some(results) =
            interruption::run_until(&self.interrupted, deadline, runner.run(checks)).await?
        else {
            let error = Error::failed(format!(
                "the checks timed out after {}",
                duration::describe(timeout)
            ));
            return Err(error
                .hint("run `cybervisor resume`, with a longer `--stage-timeout`")
                .into());
        };
        self.keep_sandbox_findings()?;
        Ok(results?)
    }

    /// Returns the concerns about the work as it is now. `is_finished` says whether the run has got
    /// far enough that it should have changed something.
    pub(super) async fn inspect_work(&mut self, is_finished: bool) -> Result<Vec<Concern>> {
        let mut concerns = Vec::new();
        if self.plan.is_dry_run() {
            return Ok(concerns);
        }
        if self.refresh_checkpoint().await?
            && let Some(checkpoints) = &self.checkpoints
        {
            let by_products = self.record.check_by_products();
            let inspection = Inspection::new(&checkpoints.store, &checkpoints.latest, &by_products);
            concerns = inspection.find_concerns(is_finished && self.has_implemented()).await?;
        }
        let root = &self.journal.run_dir.root;
        let alterations: BTreeSet<String> = self
            .record
            .all_check_sets()
            .flat_map(|checks| checks.describe_alterations(root))
            .collect();
        for alteration in alterations {
            let message = format!("it altered the command behind the check {alteration}");
            concerns.push(Concern::new(ConcernKind::AlteredCheck, message));
        }
        concerns.extend(self.record.forbidden_edits.iter().cloned());
        // Any concern above would explain a lower number of tests.
        if concerns.is_empty()
            && let Some(checks) = &self.record.checks
        {
            for message in checks.checks.iter().filter_map(Check::describe_lost_tests) {
                concerns.push(Concern::new(ConcernKind::RemovedTests, message));
            }
        }
        for concern in &mut concerns {
            self.journal.secrets.mask(&mut concern.message);
        }
        Ok(concerns)
    }
}
