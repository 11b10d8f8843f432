//! Defines the checks of a run, which are the commands that the supervisor runs itself and that
//! have to pass before the run succeeds.
//!
//! The checks are fixed before any work is done, and are then run once as a baseline. A check that
//! fails later, and that did not fail at the baseline, is a regression.

mod convention;
mod definition;
mod recipes;
mod specification;
mod test_count;

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::convention::detect as detect_convention;
use self::definition::Definition;
pub use self::specification::find_commands as find_in_specification;
pub use self::test_count::count_passed_tests;
use crate::checkpoint::FilePath;
use crate::model::{limits, text};
use crate::sys::fs;

/// The length to which a command is shortened where a message names it.
const MAX_SHOWN_COMMAND_CHARS: usize = 200;

/// The code with which a shell exits if it cannot find a program.
const NOT_FOUND_EXIT_CODE: i32 = 127;

/// The text after which the feedback for an agent quotes a check's output.
const OUTPUT_INTRODUCTION: &str = " The end of its output:\n";

/// What the command line says about checks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckOption {
    #[default]
    Unset,
    /// The values of `--check`.
    Commands(Vec<String>),
    /// `--no-check` was given.
    Skip,
}

/// The place that a run's checks come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckSource {
    CommandLine,
    PipelineFile,
    Convention,
    Specification,
}

/// The checks of a run, once they have been fixed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckSet {
    pub source: CheckSource,
    pub checks: Vec<Check>,
    /// The files that running the baseline has changed. They are build output, and not work.
    pub by_products: BTreeSet<FilePath>,
    /// Whether an agent has been shown a failure that was there at the baseline. It is shown one
    /// only once, because fixing that failure may not be part of its task.
    has_shown_old_failure: bool,
    /// How often the run has gone back from its end, because a check failed there.
    pub return_count: u32,
}

/// One check, with its results.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Check {
    pub command: String,
    /// What the command stood for when it was fixed.
    definition: Definition,
    /// The result before any change. It is `None` if the check was given after the work had begun.
    pub baseline: Option<CheckResult>,
    /// The most recent result after the baseline.
    pub latest: Option<CheckResult>,
}

/// The result of running a check once.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckResult {
    pub passed: bool,
    /// The exit code, or `None` if the command was stopped for printing nothing.
    pub exit_code: Option<i32>,
    pub seconds: f64,
    /// The end of the output, with secrets masked. It is kept only for a check that failed.
    pub output: String,
    /// The number of tests that have passed, if the output says so.
    pub passed_tests: Option<u64>,
}

impl CheckSet {
    /// Fixes the checks: records their commands, and what each stands for in `project` now.
    pub fn new(source: CheckSource, commands: Vec<String>, project: &Path) -> Self {
        let new_check = |command: String| {
            let definition = Definition::read(&command, project);
            Check { command, definition, baseline: None, latest: None }
        };
        Self {
            source,
            checks: commands.into_iter().map(new_check).collect(),
            by_products: BTreeSet::new(),
            has_shown_old_failure: false,
            return_count: 0,
        }
    }

    pub fn commands(&self) -> Vec<String> {
        self.checks.iter().map(|check| check.command.clone()).collect()
    }

    /// Records the results of the baseline, which are in the order of the checks.
    pub fn record_baseline(&mut self, results: Vec<CheckResult>) {
        for (check, result) in self.checks.iter_mut().zip(results) {
            check.baseline = Some(result);
        }
    }

    /// Records the results of a later run, which are in the order of the checks.
    pub fn record_results(&mut self, results: Vec<CheckResult>) {
        for (check, result) in self.checks.iter_mut().zip(results) {
            check.latest = Some(result);
        }
    }

    /// Returns the checks that fail now, and did not at the baseline.
    pub fn regressions(&self) -> Vec<&Check> {
        self.checks
            .iter()
            .filter(|check| check.is_failing() && !check.failed_at_baseline())
            .collect()
    }

    /// Returns the checks that failed at the baseline, and still do.
    pub fn old_failures(&self) -> Vec<&Check> {
        self.checks
            .iter()
            .filter(|check| check.is_failing() && check.failed_at_baseline())
            .collect()
    }

    /// Returns what to tell the implementing agent about the failing checks, or `None` if it need
    /// not hear of them. A failure from before its work is a reason only if `may_show_old_failure`.
    pub fn take_feedback(&mut self, may_show_old_failure: bool) -> Option<String> {
        let has_old_failure = !self.old_failures().is_empty();
        let shows_old_failure =
            has_old_failure && may_show_old_failure && !self.has_shown_old_failure;
        if self.regressions().is_empty() && !shows_old_failure {
            return None;
        }
        self.has_shown_old_failure |= has_old_failure;
        let failures: Vec<String> =
            self.checks.iter().filter_map(Check::describe_failure).collect();
        Some(failures.join("\n\n"))
    }

    /// Describes each check whose command stands for something else in `project` than it did.
    pub fn describe_alterations(&self, project: &Path) -> Vec<String> {
        // A project that had no check of its own has yet to set its tools up.
        let allows_new_settings = self.source == CheckSource::Specification;
        let mut descriptions = Vec::new();
        for check in &self.checks {
            let current = Definition::read(&check.command, project);
            let altered = check.definition.altered_parts(&current, allows_new_settings);
            if !altered.is_empty() {
                descriptions.push(format!("{}, in {}", check.name(), altered.join(" and ")));
            }
        }
        descriptions
    }
}

impl Check {
    /// Returns the command on one line and in backticks, for a message.
    pub fn name(&self) -> String {
        format!("`{}`", text::truncate(&text::one_line(&self.command), MAX_SHOWN_COMMAND_CHARS))
    }

    pub fn failed_at_baseline(&self) -> bool {
        self.baseline.as_ref().is_some_and(|result| !result.passed)
    }

    /// Returns whether the shell could not find the check's program when it was last run.
    pub fn was_not_found(&self) -> bool {
        let last_result = self.latest.as_ref().or(self.baseline.as_ref());
        last_result.is_some_and(|result| result.exit_code == Some(NOT_FOUND_EXIT_CODE))
    }

    /// Describes the loss if the check passes with fewer tests than passed at the baseline.
    pub fn describe_lost_tests(&self) -> Option<String> {
        let count_before = self.baseline.as_ref()?.passed_tests?;
        let count_now = self.latest.as_ref().filter(|result| result.passed)?.passed_tests?;
        let tests = text::plural(count_now as usize, "test");
        let message = format!(
            "it removed or skipped tests: {} passes {tests}, not {count_before}",
            self.name()
        );
        (count_now < count_before).then_some(message)
    }

    fn is_failing(&self) -> bool {
        self.latest.as_ref().is_some_and(|result| !result.passed)
    }

    fn describe_failure(&self) -> Option<String> {
        let result = self.latest.as_ref().filter(|result| !result.passed)?;
        let mut description = format!("the check {} {}.", self.name(), result.describe());
        if self.failed_at_baseline() {
            description += " It failed before the work too: if that has nothing to do with the \
                            objective, leave it and say so.";
        }
        if !result.output.is_empty() {
            description += &format!("{OUTPUT_INTRODUCTION}{}", result.output);
        }
        Some(description)
    }
}

impl CheckResult {
    /// Returns words such as `passed` or `failed with exit code 1`.
    pub fn describe(&self) -> String {
        match self.exit_code {
            _ if self.passed => "passed".to_owned(),
            Some(code) => format!("failed with exit code {code}"),
            None => "failed, as it printed nothing for too long".to_owned(),
        }
    }
}

impl CheckSource {
    /// Returns the words that follow "The checks come from".
    pub fn describe(self) -> &'static str {
        match self {
            Self::CommandLine => "the command line",
            Self::PipelineFile => "the pipeline file",
            Self::Convention => "the project's convention",
            Self::Specification => "the specification, which an agent wrote",
        }
    }
}

/// Shortens the reason for a failure for the user, who sees a check's output in other places.
pub fn without_check_output(reason: &str) -> &str {
    match reason.split_once(OUTPUT_INTRODUCTION) {
        Some((summary, _output)) => summary.trim_end_matches('.'),
        None => reason,
    }
}

/// Lists the commands of `checks` for a message.
pub fn list_names(checks: &[&Check]) -> String {
    let names: Vec<String> = checks.iter().map(|check| check.name()).collect();
    names.join(", ")
}

/// Returns the text of one of the project's files, or `None` if there is no such text file.
fn read_file(path: &Path) -> Option<String> {
    // Reading something like a named pipe would block forever.
    let text = path.is_file().then(|| fs::read_text(path, limits::CONFIG_FILE_BYTES));
    text?.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(passed: bool) -> CheckResult {
        let exit_code = Some(i32::from(!passed));
        CheckResult { passed, exit_code, output: "THE_OUTPUT".to_owned(), ..CheckResult::default() }
    }

    #[test]
    fn a_regression_goes_back_every_time_and_an_old_failure_only_once() {
        let commands = vec!["old".to_owned(), "new".to_owned()];
        let mut checks = CheckSet::new(CheckSource::CommandLine, commands, Path::new("/missing"));
        checks.record_baseline(vec![result(false), result(true)]);

        checks.record_results(vec![result(false), result(true)]);
        assert_eq!(checks.take_feedback(false), None);
        assert!(checks.take_feedback(true).unwrap().contains("It failed before the work too"));
        assert_eq!(checks.take_feedback(true), None);

        checks.record_results(vec![result(true), result(false)]);
        let expected =
            "the check `new` failed with exit code 1. The end of its output:\nTHE_OUTPUT";
        for may_show_old_failure in [true, false, true] {
            assert_eq!(checks.take_feedback(may_show_old_failure).unwrap(), expected);
        }
    }
}
