//! Runs a run's checks, one after the other.

use std::time::Instant;

use serde_json::json;

use super::script::ScriptRunner;
use crate::error::Result;
use crate::pipeline::checks::{self, CheckResult, CheckSet};
use crate::pipeline::run_dir::journal::{Journal, JournalStatus};

/// The variables that a check gets unless they are set already. The first keeps test runners from
/// watching for changes. The second keeps Python from caching a file's old code, which it would
/// use again after an edit within the same second that leaves the size unchanged.
const DEFAULT_VARIABLES: [(&str, &str); 2] = [("CI", "true"), ("PYTHONDONTWRITEBYTECODE", "1")];

/// The place where checks run, and where their output goes.
pub struct CheckRunner<'a> {
    pub scripts: ScriptRunner<'a>,
    pub journal: &'a Journal<'a>,
    /// The name of the stage that the checks belong to, or of the step of the run.
    pub label: &'a str,
}

impl CheckRunner<'_> {
    /// Runs every check, even after one has failed, and returns their results in order.
    pub async fn run(&self, checks: &CheckSet) -> Result<Vec<CheckResult>> {
        let unset_variables =
            DEFAULT_VARIABLES.iter().filter(|(name, _)| self.scripts.app.env.var(name).is_none());
        let env_vars: Vec<_> =
            unset_variables.map(|(name, value)| (name.to_string(), value.to_string())).collect();

        let mut results = Vec::new();
        for check in &checks.checks {
            self.log_entry(JournalStatus::Notice, format!("running {}", check.name()), json!({}))?;
            let started_at = Instant::now();
            let script = self.scripts.run(&check.command, env_vars.clone()).await?;
            let passed = script.exit_code == Some(0);
            let output =
                if passed { String::new() } else { script.output_tail.trim_end().to_owned() };
            let seconds = started_at.elapsed().as_secs_f64();
            let result = CheckResult {
                passed,
                exit_code: script.exit_code,
                seconds,
                output,
                passed_tests: checks::count_passed_tests(&script.output_tail),
            };

            let message = format!("{} {}", check.name(), result.describe());
            let details = json!({
                "command": check.command,
                "passed": passed,
                "exit_status": result.exit_code,
                "log_path": self.scripts.log.path,
            });
            self.log_entry(JournalStatus::Checked, message, details)?;
            results.push(result);
        }
        Ok(results)
    }

    fn log_entry(
        &self,
        status: JournalStatus,
        message: String,
        details: serde_json::Value,
    ) -> Result<()> {
        self.journal.log_with_details(Some(self.label), status, message, details)
    }
}
