//! One turn of an unattended agent.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::timeout_at;

use crate::agent::{Conversation, Engine};
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::{duration, text};
use crate::pipeline::graph::outcome::AttemptError;

const REPLY_BYTES: usize = 16 << 10;
const ACTIONS: usize = 60;
const ACTION_CHARS: usize = 240;

/// Succeeds only if the agent's protocol says that the turn was completed.
pub async fn run_turn(
    conversation: &mut Conversation,
    engine: Engine,
    prompt: String,
    stall: Duration,
    mut on_event: impl FnMut(&Event) -> Result<()>,
) -> Result<(), AttemptError> {
    conversation.send(prompt)?;
    let (agent, mut ending) = (engine.name(), TurnOutcome::Cancelled);
    loop {
        // A subagent's messages are no events, but they do show that the work goes on.
        let heard = conversation.last_activity_at();
        let event = match timeout_at(heard + stall, conversation.next_event()).await {
            Ok(Some(event)) => event,
            Ok(None) => break,
            Err(_) if conversation.last_activity_at() > heard => continue,
            Err(_) => {
                return Err(AttemptError::Retryable(format!(
                    "{agent} stalled: it said nothing for {}",
                    duration::describe(stall)
                )));
            }
        };
        on_event(&event)?;
        if let Event::ApprovalRequest { id, .. } = &event {
            conversation.answer_approval(id, false);
        } else if let Event::TurnEnded { outcome } = event {
            ending = outcome;
        }
    }
    let error = Error::failed(format!("{agent} {ending}"));
    match ending {
        TurnOutcome::Completed => Ok(()),
        TurnOutcome::Failed { .. } | TurnOutcome::Cancelled | TurnOutcome::Interrupted => {
            Err(AttemptError::Retryable(error.message))
        }
        TurnOutcome::UsageLimited { .. } => Err(AttemptError::usage_limit(error.message)),
        TurnOutcome::NotSignedIn { .. } => Err(error
            .hint(format!(
                "run `{agent}` to sign in, or set its API key; then run `cybervisor resume`"
            ))
            .into()),
    }
}

/// The end of what an agent did and said, however much that was.
#[derive(Debug, Default)]
pub struct TurnSummary {
    pub actions: VecDeque<String>,
    /// What it said after its last action.
    pub reply: String,
}

impl TurnSummary {
    pub fn record_event(&mut self, event: &Event) {
        let action = match event {
            Event::Text { text } => {
                self.reply += text;
                self.reply.drain(
                    ..self.reply.ceil_char_boundary(self.reply.len().saturating_sub(REPLY_BYTES)),
                );
                return;
            }
            Event::ToolCall { name, input, .. } => {
                self.reply.clear();
                format!("{name} {input}")
            }
            Event::ToolResult { output, is_error, .. } => {
                let end = &output
                    [output.ceil_char_boundary(output.len().saturating_sub(ACTION_CHARS - 20))..];
                format!("{}: {end}", if *is_error { "failed" } else { "result" })
            }
            Event::Prompt { .. }
            | Event::TurnStarted { .. }
            | Event::File { .. }
            | Event::Pipeline { .. }
            | Event::Stage { .. }
            | Event::Rollover { .. }
            | Event::Decision { .. }
            | Event::Conversation { .. }
            | Event::Thinking { .. }
            | Event::ApprovalRequest { .. }
            | Event::Tokens(_)
            | Event::Notice { .. }
            | Event::TurnEnded { .. } => return,
        };
        self.actions.push_back(text::truncate(&action, ACTION_CHARS).into_owned());
        self.actions.drain(..self.actions.len().saturating_sub(ACTIONS));
    }
}
