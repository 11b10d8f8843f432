//! The report of a `doctor` command.

use serde::Serialize;

use super::ui::{OutputFormat, Ui};
use crate::error::{Error, Result};
use crate::model::text;

#[derive(Serialize)]
pub struct Check {
    name: String,
    pub status: CheckStatus,
    detail: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckStatus {
    Ok,
    /// There was nothing to check, which is no fault.
    Absent,
    Failed,
}

impl Check {
    /// `fix` is for an error that brings no hint of its own.
    pub fn new(name: &str, outcome: Result<String>, fix: &str) -> Self {
        let (status, detail, fix) = match outcome {
            Ok(detail) => (CheckStatus::Ok, detail, None),
            Err(error) => (
                CheckStatus::Failed,
                error.message,
                Some(error.hint.unwrap_or_else(|| fix.to_owned())),
            ),
        };
        Self { name: name.to_owned(), status, detail, fix }
    }

    pub fn absent(name: &str, detail: &str) -> Self {
        Self {
            name: name.to_owned(),
            status: CheckStatus::Absent,
            detail: detail.to_owned(),
            fix: None,
        }
    }

    fn row(&self, ui: &Ui) -> [String; 3] {
        let status = match self.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Absent => "-",
            CheckStatus::Failed => "FAILED",
        };
        let fix = self
            .fix
            .as_ref()
            .map(|fix| format!("\nfix: {}", ui.rewrite_commands(fix)))
            .unwrap_or_default();
        [self.name.clone(), status.to_owned(), format!("{}{fix}", self.detail)]
    }
}

/// Prints the checks, and fails if one did.
pub fn report(checks: &[Check], format: OutputFormat, ui: &Ui) -> Result<()> {
    ui.show(format, &checks, |checks| {
        ui.table(["CHECK", "STATUS", "DETAIL"], checks.iter().map(|check| check.row(ui)), "")
    })?;
    match checks.iter().filter(|check| check.status == CheckStatus::Failed).count() {
        0 => Ok(()),
        count => Err(Error::failed(format!("{} failed", text::plural(count, "check")))),
    }
}
