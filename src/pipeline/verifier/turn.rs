//! Runs one turn of an unattended agent, and summarizes it as evidence for the verifier.

use std::collections::VecDeque;

use crate::agent::Engine;
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::text;
use crate::pipeline::graph::outcome::{AttemptError, RunOutcome, UsageLimit};
use crate::session::{Runner, TurnObserver, TurnReport};

const MAX_REPLY_BYTES: usize = 16 << 10;
const MAX_ACTIONS: usize = 60;
const MAX_ACTION_CHARS: usize = 240;
/// How much of the end of a tool's output is kept. The 20 spare bytes leave room for the label,
/// such as `result: `, that precedes the output.
const MAX_RESULT_BYTES: usize = MAX_ACTION_CHARS - 20;

/// The last things that an agent did and said. Its size is bounded, however long the agent ran.
#[derive(Debug, Default)]
pub struct TurnSummary {
    /// The latest tool calls and their results, each on a short line.
    pub actions: VecDeque<String>,
    /// What the agent said after its last tool call.
    pub reply: String,
}

/// Adds a turn's events to a summary and logs them. Nobody is there to approve a tool, so this
/// observer keeps the trait's default, which denies every request.
struct SummarizingObserver<'a, Log> {
    summary: &'a mut TurnSummary,
    log_event: Log,
}

/// Sends `prompt` to the runner's agent, and adds what happens to `summary`. Succeeds only if the
/// agent's protocol says that the turn was completed.
pub async fn run(
    runner: &mut Runner,
    engine: Engine,
    prompt: &str,
    summary: &mut TurnSummary,
    log_event: impl FnMut(&Event) -> Result<()>,
) -> Result<(), AttemptError> {
    summary.reply.clear();
    let report = runner.run_turn(prompt, &mut SummarizingObserver { summary, log_event }).await?;
    check_outcome(engine.name(), report)
}

/// Converts the outcome of a turn that did not complete into an [`AttemptError`].
fn check_outcome(agent: &'static str, report: TurnReport) -> Result<(), AttemptError> {
    let message = format!("{agent} {}", report.outcome);
    match report.outcome {
        TurnOutcome::Completed => Ok(()),
        TurnOutcome::Failed { reason, .. } if report.has_stalled => {
            Err(AttemptError::Retryable(format!("{agent} stalled: {reason}")))
        }
        TurnOutcome::Failed { .. }
        | TurnOutcome::Cancelled
        | TurnOutcome::Interrupted
        | TurnOutcome::Paused { .. }
        | TurnOutcome::Unresolved { .. }
        | TurnOutcome::Unknown(_) => Err(AttemptError::Retryable(message)),
        TurnOutcome::UsageLimited { resets_at, .. } => {
            Err(AttemptError::UsageLimit(UsageLimit { agent: Some(agent), message, resets_at }))
        }
        TurnOutcome::OverBudget { reason } => Err(over_budget_error(&reason)),
        TurnOutcome::NotSignedIn { .. } => {
            let hint = format!(
                "run `{agent}` to sign in, or set its API key; then run `cybervisor resume`"
            );
            Err(Error::failed(message).hint(hint).into())
        }
    }
}

/// Returns the error that ends a run whose budget is spent. `reached_cap` says how much that is.
pub fn over_budget_error(reached_cap: &str) -> AttemptError {
    let error = Error::failed(format!("its budget is spent: {reached_cap}"));
    AttemptError::Fatal(RunOutcome::OverBudget(error))
}

impl<Log: FnMut(&Event) -> Result<()>> TurnObserver for SummarizingObserver<'_, Log> {
    async fn on_event(&mut self, event: &Event) -> Result<()> {
        self.summary.record_event(event);
        (self.log_event)(event)
    }
}

impl TurnSummary {
    /// Describes the work for an agent that takes it over. Returns `None` if there was no work.
    pub fn describe(&self) -> Option<String> {
        let reply = self.reply.trim();
        let mut lines: Vec<String> =
            self.actions.iter().map(|action| format!("- {}", text::one_line(action))).collect();
        if !reply.is_empty() {
            lines.push(format!("- said: {}", text::one_line(reply)));
        }
        (!lines.is_empty()).then(|| lines.join("\n"))
    }

    fn record_event(&mut self, event: &Event) {
        if let Event::Text { text } = event {
            self.reply += text;
            let excess_bytes =
                self.reply.len() - text::last_bytes(&self.reply, MAX_REPLY_BYTES).len();
            self.reply.drain(..excess_bytes);
        } else if let Event::ToolCall { name, input, .. } = event {
            self.reply.clear();
            self.add_action(&format!("{name} {input}"));
        } else if let Event::ToolResult { output, is_error, .. } = event {
            let label = if *is_error { "failed" } else { "result" };
            self.add_action(&format!("{label}: {}", text::last_bytes(output, MAX_RESULT_BYTES)));
        }
    }

    fn add_action(&mut self, action: &str) {
        self.actions.push_back(text::truncate(action, MAX_ACTION_CHARS).into_owned());
        if self.actions.len() > MAX_ACTIONS {
            self.actions.pop_front();
        }
    }
}
