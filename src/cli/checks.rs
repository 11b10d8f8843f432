//! The checks that a `doctor` command makes, and the report that it prints.

use serde::Serialize;

use super::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::text;

/// The result of one check, which is one row of the report.
#[derive(Serialize)]
pub struct Check {
    name: String,
    /// Whether the check passed.
    pub status: CheckStatus,
    /// A description of what was found, or the error message if the check failed.
    detail: String,
    /// The advice on how to fix the problem, which only a failed check has.
    fix: Option<String>,
}

/// The verdict of a [`Check`].
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckStatus {
    /// The check passed.
    Ok,
    /// There was nothing to check. This does not count as a failure.
    Absent,
    /// The check found a problem.
    Failed,
}

impl Check {
    /// Creates a check that passed or failed according to `result`. `default_fix` is the advice for
    /// an error that has no hint of its own.
    pub fn new(name: &str, result: Result<String>, default_fix: &str) -> Self {
        let name = name.to_owned();
        match result {
            Ok(detail) => Self { name, status: CheckStatus::Ok, detail, fix: None },
            Err(error) => {
                let fix = error.joined_hints().unwrap_or_else(|| default_fix.to_owned());
                Self { name, status: CheckStatus::Failed, detail: error.message, fix: Some(fix) }
            }
        }
    }

    /// Creates a check for which there was nothing to examine. `detail` says why.
    pub fn absent(name: &str, detail: &str) -> Self {
        Self {
            name: name.to_owned(),
            status: CheckStatus::Absent,
            detail: detail.to_owned(),
            fix: None,
        }
    }

    fn table_row(&self, ui: &Ui) -> [String; 3] {
        let status = match self.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Absent => "-",
            CheckStatus::Failed => "FAILED",
        };
        let detail = match &self.fix {
            Some(fix) => format!("{}\nfix: {}", self.detail, ui.rewrite_commands(fix)),
            None => self.detail.clone(),
        };
        [self.name.clone(), status.to_owned(), detail]
    }
}

/// Prints the checks, and then returns an error if any of them failed.
pub fn report(checks: &[Check], format: OutputFormat, ui: &Ui) -> Result<()> {
    ui.show(format, &checks, |checks| {
        let rows = checks.iter().map(|check| check.table_row(ui));
        let when_empty = "";
        ui.table(["CHECK", "STATUS", "DETAIL"], rows, when_empty)
    })?;
    let failed_count = checks.iter().filter(|check| check.status == CheckStatus::Failed).count();
    if failed_count > 0 {
        return Err(Error::failed(format!("{} failed", text::plural(failed_count, "check"))));
    }
    Ok(())
}
