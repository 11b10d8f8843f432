//! Decides a run's verdict from how its stages ended, its checks, and the concerns about its work.
//! This module does no I/O.

use crate::error::Error;
use crate::pipeline::checks::{CheckSet, list_names};
use crate::pipeline::graph::outcome::RunOutcome;
use crate::pipeline::inspection::Concern;
use crate::pipeline::run_dir::record::{RunResult, Verdict};

const LOOK_HINT: &str =
    "run `cybervisor diff` to see the changes, and `cybervisor undo` to take them back";

/// All that is known of a run's work when the run stops.
pub struct Evidence<'a> {
    /// How the stages have ended.
    pub outcome: RunOutcome,
    /// Whether the run has got to where its work is judged. If so, its checks have just been run.
    pub has_reached_verdict: bool,
    pub requires_checks: bool,
    pub checks: Option<&'a CheckSet>,
    pub concerns: Vec<Concern>,
    /// Whether a concern keeps the run from succeeding.
    pub fails_on_concerns: bool,
    pub is_dry_run: bool,
}

impl Evidence<'_> {
    /// Returns the outcome that the evidence allows, and the result to keep in the run's record.
    pub fn decide(self) -> (RunOutcome, RunResult) {
        let (reasons, hints) = self.reasons_against();
        let stage_error = self.outcome.error().cloned();
        let has_regression = self.checks.is_some_and(|checks| !checks.regressions().is_empty());
        let has_concern = self.fails_on_concerns && !self.concerns.is_empty();
        let has_succeeded = self.outcome.exit_code() == 0;
        // Emptying a test often makes its check fail. The first is then the thing to know.
        let is_check_failure = has_regression && matches!(self.outcome, RunOutcome::Failed(_));

        let mut error = Error::failed(format!("not verified: {}", reasons.join("; ")));
        error.hints = hints;
        let outcome = if !reasons.is_empty() && (has_succeeded || is_check_failure && has_concern) {
            error.hints.extend(stage_error.iter().flat_map(|error| error.hints.clone()));
            if has_regression && !has_concern {
                RunOutcome::Failed(error.clone())
            } else {
                RunOutcome::Unresolved(error.clone())
            }
        } else {
            self.outcome.clone()
        };

        let mut summary = Vec::new();
        if !reasons.is_empty() {
            summary.push(format!("The run is {}.", error.message));
        }
        if reasons.is_empty() || !has_succeeded {
            summary.push(self.describe_outcome());
        }
        if !self.fails_on_concerns {
            summary.extend(
                self.concerns.iter().map(|concern| format!("Note that {}.", concern.message)),
            );
        }
        let mut hints = outcome.error().map(|error| error.hints.clone()).unwrap_or_default();
        if has_concern && !hints.iter().any(|hint| hint == LOOK_HINT) {
            hints.insert(0, LOOK_HINT.to_owned());
        }
        let result = RunResult {
            ending: outcome.name().to_owned(),
            exit_code: outcome.exit_code(),
            verdict: self.verdict(&outcome),
            summary,
            error: outcome.error().map(|error| error.message.clone()),
            hints,
            concerns: self.concerns,
        };
        (outcome, result)
    }

    /// Returns the reasons why the work is not verified, with the concerns first, and hints on them.
    fn reasons_against(&self) -> (Vec<String>, Vec<String>) {
        let mut reasons = Vec::new();
        let mut hints = Vec::new();
        if self.fails_on_concerns && !self.concerns.is_empty() {
            reasons.extend(self.concerns.iter().map(|concern| concern.message.clone()));
            hints.push(LOOK_HINT);
        }
        if self.has_reached_verdict && self.requires_checks {
            let regressions = self.checks.map(CheckSet::regressions).unwrap_or_default();
            let old_failures = self.checks.map(CheckSet::old_failures).unwrap_or_default();
            if self.checks.is_none() {
                reasons.push("there was no check to run".to_owned());
                hints.push("name a check with `cybervisor resume --check COMMAND`, or take the agent's word with `cybervisor resume --no-check`");
            }
            if !regressions.is_empty() {
                reasons.push(format!("{} fails on the final tree", list_names(&regressions)));
            }
            if !old_failures.is_empty() {
                reasons.push(format!(
                    "{} was failing before the run, and still is",
                    list_names(&old_failures)
                ));
            }
            if old_failures.iter().any(|check| check.was_not_found()) {
                hints.push(
                    "if the command is wrong, give the right one to `cybervisor resume --check`",
                );
            }
            if !regressions.is_empty() || !old_failures.is_empty() {
                hints.push("run `cybervisor report` to see the output; once the cause is mended, `cybervisor resume` checks again");
            }
        }
        (reasons, hints.into_iter().map(str::to_owned).collect())
    }

    /// Says in a sentence how the stages have ended.
    fn describe_outcome(&self) -> String {
        match &self.outcome {
            RunOutcome::Completed if self.is_dry_run => {
                "The pipeline ran to its end, but the mock does no work.".to_owned()
            }
            RunOutcome::Completed if self.has_run_checks() => {
                "The pipeline succeeded, and its checks passed.".to_owned()
            }
            RunOutcome::Completed => "The pipeline succeeded, but no checks ran.".to_owned(),
            RunOutcome::Paused(next_stage) => format!("Stopped before `{next_stage}`, as asked."),
            RunOutcome::Interrupted => "Interrupted.".to_owned(),
            RunOutcome::Unresolved(error) => format!("The run is unresolved: {}", error.message),
            RunOutcome::Failed(error) => format!("The run failed: {}", error.message),
            RunOutcome::OverBudget(error) | RunOutcome::UsageLimited(error) => {
                format!("The run has stopped: {}", error.message)
            }
        }
    }

    fn has_run_checks(&self) -> bool {
        self.has_reached_verdict && self.requires_checks && self.checks.is_some()
    }

    fn verdict(&self, outcome: &RunOutcome) -> Verdict {
        match outcome {
            RunOutcome::Completed if self.is_dry_run => Verdict::DryRun,
            RunOutcome::Completed if self.has_run_checks() => Verdict::Verified,
            RunOutcome::Completed => Verdict::Unchecked,
            RunOutcome::Unresolved(_) => Verdict::NotVerified,
            RunOutcome::Failed(_) => Verdict::Failed,
            RunOutcome::Paused(_)
            | RunOutcome::OverBudget(_)
            | RunOutcome::UsageLimited(_)
            | RunOutcome::Interrupted => Verdict::Unfinished,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;
    use crate::pipeline::checks::{CheckResult, CheckSource};
    use crate::pipeline::inspection::ConcernKind;

    fn check_set(results: &[(bool, bool)]) -> CheckSet {
        let result = |passed| CheckResult { passed, ..CheckResult::default() };
        let commands = vec!["a".to_owned(); results.len()];
        let mut checks = CheckSet::new(CheckSource::CommandLine, commands, Path::new("/missing"));
        checks.record_baseline(results.iter().map(|(before, _)| result(*before)).collect());
        checks.record_results(results.iter().map(|(_, after)| result(*after)).collect());
        checks
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_run_is_verified_exactly_if_its_stages_and_checks_pass_and_nothing_is_amiss(
            results in prop::collection::vec(any::<(bool, bool)>(), 0..3),
            have_stages_passed: bool,
            has_concern: bool,
        ) {
            let checks = (!results.is_empty()).then(|| check_set(&results));
            let concern = Concern::new(ConcernKind::RemovedTests, "THE_CONCERN".to_owned());
            let evidence = Evidence {
                outcome: if have_stages_passed { RunOutcome::Completed } else { Error::failed("no").into() },
                has_reached_verdict: have_stages_passed,
                requires_checks: true,
                checks: checks.as_ref(),
                concerns: Vec::from_iter(has_concern.then_some(concern)),
                fails_on_concerns: true,
                is_dry_run: false,
            };
            let (_, result) = evidence.decide();

            let have_checks_passed = !results.is_empty() && results.iter().all(|(_, after)| *after);
            let is_verified = have_stages_passed && have_checks_passed && !has_concern;
            prop_assert_eq!(result.exit_code == 0, is_verified);
            prop_assert_eq!(result.verdict == Verdict::Verified, is_verified);
            let has_regression = results.contains(&(true, false));
            if have_stages_passed && !is_verified {
                prop_assert_eq!(result.exit_code, if has_regression && !has_concern { 1 } else { 3 });
            }
            let is_concern_first = result.summary[0].starts_with("The run is not verified: THE_CONCERN");
            prop_assert_eq!(is_concern_first, has_concern);
        }
    }
}
