//! How a run can end, and the exit code of each way.

use crate::error::Error;
use crate::model::mask::Secrets;

#[derive(Debug, Clone)]
pub enum RunOutcome {
    Completed,
    /// It stopped where the user asked, before this stage.
    Paused(String),
    /// Neither a success nor a failure: a review's findings are unresolved, or the last status is undeclared.
    Unresolved(Error),
    Failed(Error),
    UsageLimited(Error),
    Interrupted,
}

impl RunOutcome {
    pub fn from_failure_status(stage: &str, status: &str) -> Self {
        Self::Failed(
            Error::failed(format!("`{stage}` ended with the status {status}"))
                .hint(format!("its reasons are in {}", super::run_dir::artifact_path(stage))),
        )
    }

    pub fn from_undeclared_status(stage: &str, status: &str) -> Self {
        let message =
            format!("`{stage}` ended with the status {status}, which is not declared a success");
        let hint = format!(
            "its reasons are in {}. In the pipeline file, {}",
            super::run_dir::artifact_path(stage),
            super::status::DECLARE_STATUS_HINT
        );
        Self::Unresolved(Error::failed(message).hint(hint))
    }

    pub fn masked(mut self, secrets: &Secrets) -> Self {
        if let Self::Unresolved(error) | Self::Failed(error) | Self::UsageLimited(error) = &mut self
        {
            secrets.mask(&mut error.message);
        }
        self
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Completed | Self::Paused(_) => 0,
            Self::Failed(_) => 1,
            Self::Unresolved(_) => 3,
            // EX_TEMPFAIL of sysexits.h
            Self::UsageLimited(_) => 75,
            Self::Interrupted => 130,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Paused(_) => "paused",
            Self::Unresolved(_) => "unsatisfied",
            Self::Failed(_) => "failed",
            Self::UsageLimited(_) => "usage_limited",
            Self::Interrupted => "interrupted",
        }
    }

    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Unresolved(error) | Self::Failed(error) | Self::UsageLimited(error) => {
                Some(error)
            }
            Self::Completed | Self::Paused(_) | Self::Interrupted => None,
        }
    }
}

/// Why an attempt did not pass.
#[derive(Debug, Clone)]
pub enum AttemptError {
    /// Another attempt may do better, if it is told this reason.
    Retryable(String),
    /// Another attempt would be of no use, and this one is not counted.
    Fatal(RunOutcome),
}

impl AttemptError {
    pub fn usage_limit(message: String) -> Self {
        Self::Fatal(RunOutcome::UsageLimited(
            Error::failed(message).hint("run `cybervisor resume` once the limit has reset"),
        ))
    }
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(RunOutcome::Failed(error))
    }
}
