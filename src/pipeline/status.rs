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
const FAILURE_WORDS: [&str; 15] = [
    "aborted", "blocked", "broken", "denied", "error", "errored", "errors", "fail", "failed",
    "failing", "fails", "failure", "failures", "reject", "rejected",
];
/// After a negation, these are like failure words.
const GOAL_WORDS: [&str; 9] =
    ["approved", "complete", "completed", "done", "ok", "pass", "passed", "passing", "ready"];
const NEGATIONS: [&str; 7] = ["no", "not", "none", "nothing", "without", "zero", "expected"];
/// These take back the failure words before them.
const REPAIR_WORDS: [&str; 4] = ["fixed", "free", "handled", "resolved"];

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
            None if ends_run || may_be_failure(status) => Self::Undeclared,
            None => Self::Step,
        }
    }
}

/// Returns whether a status needs `fail` even where it leads onward, or is the only ending.
///
/// This goes by English words, so it only ever withholds a success, and never grants one.
pub fn may_be_failure(status: &str) -> bool {
    let status = status.to_snake_case().replace("no_longer", "not");
    let mut is_negated = false;
    let mut is_failure = false;
    for word in status.split('_') {
        if REPAIR_WORDS.contains(&word) {
            is_failure = is_negated;
        }
        let failure_words: &[&str] = if is_negated { &GOAL_WORDS } else { &FAILURE_WORDS };
        is_failure |= failure_words.contains(&word);
        is_negated = NEGATIONS.contains(&word);
    }
    is_failure
}
