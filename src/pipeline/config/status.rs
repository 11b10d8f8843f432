//! Decides what the status of a contract's route means for the run's exit code.
//!
//! Only the pipeline's author knows what a status means. If the route does not set `fail`, and the
//! status is not one of a few exact words, a run that ends with it is neither a success nor a
//! failure.

use heck::ToSnakeCase;

/// The hint that tells the pipeline's author how to declare what a status means.
pub const DECLARE_STATUS_HINT: &str =
    "give its route `fail: false` if it is a success, or `fail: true` if it is not";

/// The statuses that count as a success without `fail: false`. The whole status has to match.
const SUCCESS_STATUSES: [&str; 11] = [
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
/// The words that suggest a failure unless they are negated.
const FAILURE_WORDS: [&str; 15] = [
    "aborted", "blocked", "broken", "denied", "error", "errored", "errors", "fail", "failed",
    "failing", "fails", "failure", "failures", "reject", "rejected",
];
/// The words for a good result. They suggest a failure when they are negated, as in `not_ready`.
const GOAL_WORDS: [&str; 9] =
    ["approved", "complete", "completed", "done", "ok", "pass", "passed", "passing", "ready"];
/// The words that negate the words after them. `expected` is one, because `expected_failure` is
/// not a failure.
const NEGATION_WORDS: [&str; 8] =
    ["0", "no", "not", "none", "nothing", "without", "zero", "expected"];
/// The number of words after a negation that it applies to, as in `no_new_errors`.
const MAX_NEGATED_WORDS: usize = 2;
/// The words that cancel the failure words before them, as in `failing_tests_fixed`.
const REPAIR_WORDS: [&str; 4] = ["fixed", "free", "handled", "resolved"];
/// The words that keep a repair word right after them from cancelling a failure, as in
/// `errors_partially_fixed`.
const HEDGE_WORDS: [&str; 3] = ["partially", "partly", "to"];

/// The meaning of a route's status for the run's exit code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StatusMeaning {
    /// The status is a success, for example because its route has `fail: false`.
    Success,
    /// The route has `fail: true`.
    Failure,
    /// The status may or may not be a failure. If it is a stage's last status, the run exits
    /// with code 3.
    Undeclared,
    /// The status only selects the next stage.
    Intermediate,
}

impl StatusMeaning {
    /// Returns the meaning of a route's status. `fail` is the value of the route's `fail` key, and
    /// `ends_run` is true if the route has no next stage.
    pub fn classify(status: &str, fail: Option<bool>, ends_run: bool) -> Self {
        match fail {
            Some(true) => Self::Failure,
            Some(false) => Self::Success,
            None if SUCCESS_STATUSES.contains(&status.to_lowercase().as_str()) => Self::Success,
            None if ends_run || may_be_failure(status) => Self::Undeclared,
            None => Self::Intermediate,
        }
    }
}

/// Returns whether the words of `status` suggest a failure. Such a status needs a `fail` key even
/// if its route leads to another stage, or is the only route that ends the pipeline.
///
/// This is a guess from English words, so it can withhold a success but never grant one.
pub fn may_be_failure(status: &str) -> bool {
    let normalized = status.to_snake_case().replace("no_longer", "not");
    let words: Vec<&str> = normalized.split('_').collect();
    let mut is_failure = false;
    for (index, word) in words.iter().enumerate() {
        let preceding = &words[index.saturating_sub(MAX_NEGATED_WORDS)..index];
        let is_negated = preceding.iter().any(|word| NEGATION_WORDS.contains(word));
        let is_hedged = preceding.last().is_some_and(|word| HEDGE_WORDS.contains(word));
        if REPAIR_WORDS.contains(word) && !is_hedged {
            // `fixed` cancels an earlier failure, but `not_fixed` is a failure itself.
            is_failure = is_negated;
        }
        let suggests_failure =
            if is_negated { GOAL_WORDS.contains(word) } else { FAILURE_WORDS.contains(word) };
        if suggests_failure {
            is_failure = true;
        }
    }
    is_failure
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn negation_and_repair_words_affect_whether_a_status_may_be_a_failure() {
        for status in
            ["BlockedNoLogin", "not_all_passed", "errors_partially_fixed", "failed_no_tests_fixed"]
        {
            assert!(may_be_failure(status), "{status}");
        }
        for status in [
            "no_test_failures",
            "0_errors",
            "error_free",
            "failing_tests_fixed",
            "unblocked",
            "shipped",
        ] {
            assert!(!may_be_failure(status), "{status}");
        }
    }
}
