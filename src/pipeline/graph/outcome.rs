//! Defines the ways in which a run can end, their exit codes, and the ways an attempt can fail.

use jiff::Timestamp;
use strum::IntoStaticStr;

use crate::error::Error;

use crate::pipeline::config::status::DECLARE_STATUS_HINT;
use crate::pipeline::paths::artifact_path;

const EXIT_SUCCESS: u8 = 0;
const EXIT_FAILED: u8 = 1;
const EXIT_UNRESOLVED: u8 = 3;
/// The code `EX_TEMPFAIL` from `sysexits.h`, which tells the caller to try again later.
const EXIT_USAGE_LIMITED: u8 = 75;
/// The code that shells report for a process that was ended by `SIGINT`.
const EXIT_INTERRUPTED: u8 = 130;

/// The way in which a run ended.
#[derive(Debug, Clone, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RunOutcome {
    /// The run reached the end of the pipeline, and succeeded.
    Completed,
    /// The run stopped where the user asked it to. The string names the stage that would run next.
    Paused(String),
    /// The run neither succeeded nor failed: its work is not verified, a review's findings are
    /// unresolved, or a stage's last status is not declared a success or a failure.
    #[strum(serialize = "unsatisfied")]
    Unresolved(Error),
    /// A stage did not pass or reported a failure, or another error stopped the run.
    Failed(Error),
    /// The run has used up its budget.
    OverBudget(Error),
    /// A usage limit was reached. The run can be resumed once the limit has reset.
    UsageLimited(Error),
    /// The run was interrupted, for example by Ctrl-C.
    Interrupted,
}

impl RunOutcome {
    /// Returns the outcome of a run in which the last status of `stage` is declared a failure.
    pub fn from_failure_status(stage: &str, status: &str) -> Self {
        let message = format!("`{stage}` ended with the status {status}");
        let hint = format!("its reasons are in {}", artifact_path(stage));
        Self::Failed(Error::failed(message).hint(hint))
    }

    /// Returns the outcome of a run in which the last status of `stage` is declared neither a
    /// success nor a failure.
    pub fn from_undeclared_status(stage: &str, status: &str) -> Self {
        let message =
            format!("`{stage}` ended with the status {status}, which is not declared a success");
        let path = artifact_path(stage);
        let hint =
            format!("its reasons are in {path}. In the pipeline file, {DECLARE_STATUS_HINT}");
        Self::Unresolved(Error::failed(message).hint(hint))
    }

    /// Returns the error that explains this outcome, so that it can be changed.
    pub fn error_mut(&mut self) -> Option<&mut Error> {
        match self {
            Self::Unresolved(error)
            | Self::Failed(error)
            | Self::OverBudget(error)
            | Self::UsageLimited(error) => Some(error),
            Self::Completed | Self::Paused(_) | Self::Interrupted => None,
        }
    }

    /// Returns the code with which the process exits after this outcome.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Completed | Self::Paused(_) => EXIT_SUCCESS,
            Self::Failed(_) | Self::OverBudget(_) => EXIT_FAILED,
            Self::Unresolved(_) => EXIT_UNRESOLVED,
            Self::UsageLimited(_) => EXIT_USAGE_LIMITED,
            Self::Interrupted => EXIT_INTERRUPTED,
        }
    }

    /// Returns the word that stands for this outcome in logs and other output.
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// Returns the error that explains this outcome, if it has one.
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Unresolved(error)
            | Self::Failed(error)
            | Self::OverBudget(error)
            | Self::UsageLimited(error) => Some(error),
            Self::Completed | Self::Paused(_) | Self::Interrupted => None,
        }
    }
}

/// The reason why an attempt did not pass.
#[derive(Debug, Clone)]
pub enum AttemptError {
    /// Another attempt may do better if it is told this reason.
    Retryable(String),
    /// A retry would not help, so the run ends with this outcome. The attempt does not count
    /// towards the stage's limit.
    Fatal(RunOutcome),
    /// Another agent, or the same one later, may do better. The attempt does not count either.
    UsageLimit(UsageLimit),
}

/// A usage limit that has ended an attempt.
#[derive(Debug, Clone)]
pub struct UsageLimit {
    /// The stage's agent that has reached the limit, or `None` if the verifier has.
    pub agent: Option<&'static str>,
    pub message: String,
    pub resets_at: Option<Timestamp>,
}

impl From<Error> for RunOutcome {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(RunOutcome::Failed(error))
    }
}
