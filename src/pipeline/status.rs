//! What a route's status means for the run's exit code.
//!
//! Only the pipeline's author knows what a word means. Where they have not said, and the word is
//! none of a few exact ones, the run is neither a success nor a failure.

use heck::ToSnakeCase;

pub const DECLARE_STATUS_HINT: &str =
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
const NEGATIONS: [&str; 8] = ["0", "no", "not", "none", "nothing", "without", "zero", "expected"];
/// A negation reaches this many words, as in `no_new_errors`.
const NEGATED_WORDS: usize = 2;
/// Before a repair word, these leave the failure standing.
const HEDGES: [&str; 3] = ["partially", "partly", "to"];
/// These take back the failure words before them.
const REPAIR_WORDS: [&str; 4] = ["fixed", "free", "handled", "resolved"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StatusMeaning {
    Success,
    /// The route has `fail: true`.
    Failure,
    /// It may or may not be a failure, so a run that it is a stage's last word in exits 3.
    Undeclared,
    /// It only chooses the next stage.
    Intermediate,
}

impl StatusMeaning {
    /// `fail` is the route's key of that name.
    pub fn classify(status: &str, fail: Option<bool>, ends_run: bool) -> Self {
        match fail {
            Some(true) => Self::Failure,
            Some(false) => Self::Success,
            None if SUCCESS_WORDS.contains(&&*status.to_lowercase()) => Self::Success,
            None if ends_run || may_be_failure(status) => Self::Undeclared,
            None => Self::Intermediate,
        }
    }
}

/// Returns whether a status needs `fail` even where it leads onward, or is the only ending.
///
/// This goes by English words, so it only ever withholds a success, and never grants one.
pub fn may_be_failure(status: &str) -> bool {
    let status = status.to_snake_case().replace("no_longer", "not");
    let words: Vec<&str> = status.split('_').collect();
    let mut is_failure = false;
    for (at, word) in words.iter().enumerate() {
        let before = &words[at.saturating_sub(NEGATED_WORDS)..at];
        let is_negated = before.iter().any(|word| NEGATIONS.contains(word));
        let is_hedged = before.last().is_some_and(|word| HEDGES.contains(word));
        if REPAIR_WORDS.contains(word) && !is_hedged {
            is_failure = is_negated;
        }
        let failure_words: &[&str] = if is_negated { &GOAL_WORDS } else { &FAILURE_WORDS };
        is_failure |= failure_words.contains(word);
    }
    is_failure
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn negations_and_repairs_are_taken_into_account() {
        let failures = "BlockedNoLogin not_all_passed errors_partially_fixed failed_no_tests_fixed";
        assert!(failures.split(' ').all(may_be_failure));
        let others = "no_test_failures 0_errors error_free failing_tests_fixed unblocked shipped";
        assert!(!others.split(' ').any(may_be_failure));
    }
}
