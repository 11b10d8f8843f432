//! Decides what follows an attempt at a turn: a retry, a fallback agent, a rollover, or nothing.
//!
//! A retry here sends the turn's prompt again. A rollover replaces the agent's own conversation
//! with a summary of at most 64 KB, so it is the last resort, and a crash alone never causes one.
//! This module does no I/O.

use crate::model::event::{RolloverReason, TurnOutcome};

/// What the runner saw in one attempt to get a prompt answered.
#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    pub outcome: TurnOutcome,
    /// Whether the attempt continued an earlier conversation.
    pub continues_conversation: bool,
    /// Whether the agent was warm, which means that its process was kept from an earlier turn.
    pub was_warm: bool,
    /// Whether the agent got as far as opening the conversation.
    pub has_opened_conversation: bool,
    /// Whether the model responded to the prompt. If so, its tools may have run.
    pub has_output: bool,
    /// Whether the agent's process died, as opposed to reporting an error.
    pub has_crashed: bool,
    /// Whether the user cancelled the turn, or a limit such as the budget stopped the agent.
    pub was_aborted: bool,
}

impl Attempt {
    /// Returns whether the model failed to answer in a resumed conversation, although the agent
    /// itself worked.
    pub fn was_rejected(&self) -> bool {
        let has_failed = matches!(self.outcome, TurnOutcome::Failed { .. });
        let has_agent_worked = self.has_opened_conversation && !self.has_crashed;
        let is_unanswered = !self.has_output && !self.was_aborted;
        has_failed && self.continues_conversation && has_agent_worked && is_unanswered
    }
}

/// What the runner does after an attempt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NextStep {
    /// The attempt's outcome is the turn's outcome.
    Finish,
    /// Replace a warm agent that turned out to be gone. That is routine, and is not reported.
    ReplaceWarmAgent,
    /// Start the agent again, and resume the same conversation.
    RetryResume,
    /// Start a fresh conversation with the same agent, from the session's history.
    RollOver(RolloverReason),
    /// Start a fresh conversation with this other agent, from the session's history.
    FallBackTo(String),
}

/// The retry, fallback and rollover policy for one turn.
#[derive(Debug, Clone, Default)]
pub struct RecoveryPolicy {
    /// Whether there is a stored history that a fresh conversation could start from.
    can_roll_over: bool,
    /// Whether the turn before this one ended in an attempt that [`Attempt::was_rejected`].
    was_previous_turn_rejected: bool,
    /// The fallback agents that have not been tried in this turn, in order.
    untried_fallbacks: Vec<String>,
    has_retried: bool,
}

impl RecoveryPolicy {
    /// Returns the policy for a conversation with no stored history, which can only be retried.
    pub fn retry_only() -> Self {
        Self::default()
    }

    /// Returns the policy for a turn of a stored session. `fallbacks` must all be installed.
    pub fn with_rollover(fallbacks: Vec<String>, was_previous_turn_rejected: bool) -> Self {
        Self {
            can_roll_over: true,
            was_previous_turn_rejected,
            untried_fallbacks: fallbacks,
            has_retried: false,
        }
    }

    /// Returns what to do after `agent` has made `attempt`.
    pub fn next_step(&mut self, agent: &str, attempt: &Attempt) -> NextStep {
        self.untried_fallbacks.retain(|fallback| fallback != agent);
        if attempt.was_aborted {
            return NextStep::Finish;
        }
        match &attempt.outcome {
            TurnOutcome::UsageLimited { .. } if !self.untried_fallbacks.is_empty() => {
                NextStep::FallBackTo(self.untried_fallbacks.remove(0))
            }
            TurnOutcome::Failed { .. } if attempt.continues_conversation => {
                self.after_failed_resume(attempt)
            }
            TurnOutcome::Completed
            | TurnOutcome::Failed { .. }
            | TurnOutcome::Cancelled
            | TurnOutcome::Interrupted
            | TurnOutcome::UsageLimited { .. }
            | TurnOutcome::OverBudget { .. }
            | TurnOutcome::NotSignedIn { .. }
            | TurnOutcome::Paused { .. }
            | TurnOutcome::Unresolved { .. }
            | TurnOutcome::Unknown(_) => NextStep::Finish,
        }
    }

    fn after_failed_resume(&mut self, attempt: &Attempt) -> NextStep {
        if attempt.outcome.is_context_overflow() {
            return self.roll_over(RolloverReason::ContextFull);
        }
        // Sending the prompt again could make the agent run the same tools twice.
        if attempt.has_output {
            return NextStep::Finish;
        }
        if !attempt.has_opened_conversation && attempt.outcome.is_missing_conversation() {
            return self.roll_over(RolloverReason::CannotResume);
        }
        if attempt.was_warm && attempt.has_crashed {
            return NextStep::ReplaceWarmAgent;
        }
        // An error from the model is not retried here, because the agents retry those themselves.
        let is_agent_process_failure = attempt.has_crashed || !attempt.has_opened_conversation;
        if is_agent_process_failure && !self.has_retried {
            self.has_retried = true;
            return NextStep::RetryResume;
        }
        // An attempt that did not open the conversation gets here only after its one retry.
        let has_failed_to_open_twice = !attempt.has_opened_conversation && !attempt.has_crashed;
        // Two turns in a row without a response suggest that something in the conversation is
        // rejected every time. Without a rollover, the session would be stuck for good.
        let is_rejected_twice = attempt.was_rejected() && self.was_previous_turn_rejected;
        if has_failed_to_open_twice || is_rejected_twice {
            return self.roll_over(RolloverReason::CannotResume);
        }
        NextStep::Finish
    }

    fn roll_over(&self, reason: RolloverReason) -> NextStep {
        if self.can_roll_over { NextStep::RollOver(reason) } else { NextStep::Finish }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CANNOT_RESUME: NextStep = NextStep::RollOver(RolloverReason::CannotResume);

    /// Returns a resumed attempt in which the agent reported `reason` before it opened anything.
    fn open_failure(reason: &str) -> Attempt {
        Attempt {
            outcome: TurnOutcome::failed(reason),
            continues_conversation: true,
            was_warm: false,
            has_opened_conversation: false,
            has_output: false,
            has_crashed: false,
            was_aborted: false,
        }
    }

    fn crash() -> Attempt {
        Attempt { has_crashed: true, ..open_failure("it exited with code 139") }
    }

    fn model_error(reason: &str) -> Attempt {
        Attempt { has_opened_conversation: true, ..open_failure(reason) }
    }

    fn usage_limit() -> Attempt {
        let outcome = TurnOutcome::UsageLimited { reason: "quota".to_owned(), resets_at: None };
        Attempt { outcome, has_output: true, ..model_error("") }
    }

    fn session_policy() -> RecoveryPolicy {
        RecoveryPolicy::with_rollover(Vec::new(), false)
    }

    /// Returns the step that `policy` takes after each of Claude Code's `attempts`.
    fn steps(mut policy: RecoveryPolicy, attempts: &[Attempt]) -> Vec<NextStep> {
        attempts.iter().map(|attempt| policy.next_step("claude", attempt)).collect()
    }

    #[test]
    fn a_crash_is_retried_once_and_keeps_the_conversation() {
        let expected = [NextStep::RetryResume, NextStep::Finish];
        assert_eq!(steps(session_policy(), &[crash(), crash()]), expected);

        let after_failed_turn = RecoveryPolicy::with_rollover(Vec::new(), true);
        assert_eq!(steps(after_failed_turn, &[crash(), crash()]), expected);

        let after_opening = Attempt { has_opened_conversation: true, ..crash() };
        assert_eq!(steps(session_policy(), &[after_opening.clone(), after_opening]), expected);
    }

    #[test]
    fn replacing_a_warm_agent_that_has_died_does_not_use_up_the_retry() {
        let warm = Attempt { was_warm: true, has_opened_conversation: true, ..crash() };
        let expected = [NextStep::ReplaceWarmAgent, NextStep::RetryResume];
        assert_eq!(steps(session_policy(), &[warm, crash()]), expected);
    }

    #[test]
    fn a_conversation_that_the_agent_says_it_lacks_is_rolled_over_at_once() {
        let reported = open_failure("No conversation found with session ID: 1");
        let printed_on_exit = Attempt { has_crashed: true, ..reported.clone() };
        assert_eq!(steps(session_policy(), &[reported]), [CANNOT_RESUME]);
        assert_eq!(steps(session_policy(), &[printed_on_exit]), [CANNOT_RESUME]);
    }

    #[test]
    fn any_other_failure_to_open_has_to_be_repeated_before_a_rollover() {
        let attempts = [open_failure("internal error"), open_failure("internal error")];
        assert_eq!(steps(session_policy(), &attempts), [NextStep::RetryResume, CANNOT_RESUME]);
    }

    #[test]
    fn a_models_error_causes_a_rollover_only_in_the_second_failed_turn() {
        let attempts = [model_error("Bad request")];
        assert_eq!(steps(session_policy(), &attempts), [NextStep::Finish]);
        let after_failure = RecoveryPolicy::with_rollover(Vec::new(), true);
        assert_eq!(steps(after_failure, &attempts), [CANNOT_RESUME]);
    }

    #[test]
    fn a_context_overflow_causes_a_rollover_unless_the_conversation_is_fresh() {
        let resumed = model_error("Prompt is too long");
        let fresh = Attempt { continues_conversation: false, ..resumed.clone() };
        let expected = [NextStep::RollOver(RolloverReason::ContextFull), NextStep::Finish];
        assert_eq!(steps(session_policy(), &[resumed, fresh]), expected);
    }

    #[test]
    fn each_fallback_is_tried_once_and_in_order() {
        let fallbacks = ["claude", "codex", "pi", "codex"].map(str::to_owned).into();
        let mut policy = RecoveryPolicy::with_rollover(fallbacks, false);
        let fall_back_to = |agent: &str| NextStep::FallBackTo(agent.to_owned());
        assert_eq!(policy.next_step("claude", &usage_limit()), fall_back_to("codex"));
        assert_eq!(policy.next_step("codex", &usage_limit()), fall_back_to("pi"));
        assert_eq!(policy.next_step("pi", &usage_limit()), NextStep::Finish);
    }

    #[test]
    fn without_a_history_there_is_a_retry_but_no_rollover() {
        let attempts = [crash(), open_failure("No conversation found")];
        let expected = [NextStep::RetryResume, NextStep::Finish];
        assert_eq!(steps(RecoveryPolicy::retry_only(), &attempts), expected);
    }

    fn any_attempt() -> impl Strategy<Value = Attempt> {
        let outcome = prop::sample::select(vec![
            TurnOutcome::Completed,
            TurnOutcome::failed("it exited with code 1"),
            TurnOutcome::failed("Prompt is too long"),
            TurnOutcome::failed("No conversation found"),
            usage_limit().outcome,
        ]);
        let flags = any::<[bool; 3]>();
        (outcome, flags, prop::bool::weighted(0.1)).prop_map(|(outcome, flags, was_aborted)| {
            let [has_opened_conversation, has_output, has_crashed] = flags;
            Attempt {
                outcome,
                has_opened_conversation,
                has_output,
                has_crashed,
                was_aborted,
                ..crash()
            }
        })
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        /// A turn has at most six attempts: the first, the replacement of a warm agent, a retry, a
        /// rollover and two fallbacks.
        #[test]
        fn every_turn_ends_and_never_repeats_a_prompt_that_had_an_effect(
            attempts in prop::collection::vec(any_attempt(), 6),
            was_previous_turn_rejected: bool,
            mut was_warm: bool,
        ) {
            let fallbacks = vec!["codex".to_owned(), "pi".to_owned()];
            let mut policy = RecoveryPolicy::with_rollover(fallbacks, was_previous_turn_rejected);
            let mut agent = "claude".to_owned();
            let mut was_resumed = true;
            for attempt in attempts {
                let attempt = Attempt { continues_conversation: was_resumed, was_warm, ..attempt };
                let step = policy.next_step(&agent, &attempt);
                let is_final = attempt.was_aborted || attempt.outcome == TurnOutcome::Completed;
                prop_assert!(!is_final || step == NextStep::Finish);
                was_resumed = matches!(step, NextStep::ReplaceWarmAgent | NextStep::RetryResume);
                was_warm = false;
                match step {
                    NextStep::Finish => return Ok(()),
                    NextStep::ReplaceWarmAgent | NextStep::RetryResume => {
                        prop_assert!(!attempt.has_output);
                    }
                    NextStep::RollOver(_) => {}
                    NextStep::FallBackTo(fallback) => agent = fallback,
                }
            }
            prop_assert!(false, "the turn did not end");
        }
    }
}
