//! What a route's status means for the run's exit code.
//!
//! Only the pipeline's author knows what a word means. Where they have not said, and the word is
//! none of a few exact ones, the run is neither a success nor a failure.

use heck::ToSnakeCase;

pub const DECLARE_IT: &str =
    "give its route `fail: false` if it is a success, or `fail: true` if it is not";

const SUCCESS_WORDS: [&str; 11] = [
    "accepted",
    "approved",
    "complete",
    "completed",
    "done",
    "ok",
    "pass",
    "passed",
    "succeeded",
    "success",
    "verified",
];
/// A status that ends in one of these needs `fail` even where the run goes on after it.
const FAILURE_WORDS: [&str; 9] =
    ["aborted", "blocked", "denied", "error", "fail", "failed", "failing", "failure", "rejected"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    Success,
    /// The route has `fail: true`.
    Failure,
    /// It may or may not be a failure, so a run that it is a stage's last word in exits 3.
    Undeclared,
    /// It only chooses the next stage.
    Step,
}

impl Meaning {
    /// `fail` is the route's key of that name.
    pub fn of(status: &str, fail: Option<bool>, ends_run: bool) -> Self {
        match fail {
            Some(true) => Self::Failure,
            Some(false) => Self::Success,
            None if SUCCESS_WORDS.contains(&&*status.to_lowercase()) => Self::Success,
            None if ends_run || ends_in_failure_word(status) => Self::Undeclared,
            None => Self::Step,
        }
    }
}

pub fn ends_in_failure_word(status: &str) -> bool {
    status.to_snake_case().rsplit('_').next().is_some_and(|word| FAILURE_WORDS.contains(&word))
}
