//! One turn of an unattended agent.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::timeout_at;

use crate::agent::{Conversation, Engine};
use crate::error::{Error, Result};
use crate::model::duration;
use crate::model::event::{Event, Outcome};
use crate::model::text;
use crate::pipeline::ending::Setback;

const REPLY_BYTES: usize = 16 << 10;
const ACTIONS: usize = 60;
const ACTION_CHARS: usize = 240;

/// Succeeds only if the agent's protocol says that the turn was completed.
pub async fn take_turn(
    conversation: &mut Conversation,
    engine: Engine,
    prompt: String,
    stall: Duration,
    mut on_event: impl FnMut(&Event) -> Result<()>,
) -> Result<(), Setback> {
    conversation.send(prompt)?;
    let (agent, mut ending) = (engine.name(), Outcome::Cancelled);
    loop {
        // A subagent's messages are no events, but they do show that the work goes on.
        let heard = conversation.last_heard();
        let event = match timeout_at(heard + stall, conversation.next()).await {
            Ok(Some(event)) => event,
            Ok(None) => break,
            Err(_) if conversation.last_heard() > heard => continue,
            Err(_) => {
                return Err(Setback::Failed(format!(
                    "{agent} stalled: it said nothing for {}",
                    duration::describe(stall)
                )));
            }
        };
        on_event(&event)?;
        if let Event::ApprovalRequest { id, .. } = &event {
            conversation.answer(id, false);
        } else if let Event::TurnEnded { outcome } = event {
            ending = outcome;
        }
    }
    let error = Error::failed(format!("{agent} {ending}"));
    match ending {
        Outcome::Completed => Ok(()),
        Outcome::Failed { .. } | Outcome::Cancelled | Outcome::Interrupted => {
            Err(Setback::Failed(error.message))
        }
        Outcome::UsageLimited { .. } => Err(Setback::usage_limit(error.message)),
        Outcome::NotSignedIn { .. } => Err(error
            .hint(format!(
                "run `{agent}` to sign in, or set its API key; then run `cybervisor resume`"
            ))
            .into()),
    }
}

/// The end of what an agent did and said, however much that was.
#[derive(Debug, Default)]
pub struct Evidence {
    pub actions: VecDeque<String>,
    /// What it said after its last action.
    pub reply: String,
}

impl Evidence {
    pub fn note(&mut self, event: &Event) {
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
        self.actions.push_back(text::shorten(&action, ACTION_CHARS).into_owned());
        self.actions.drain(..self.actions.len().saturating_sub(ACTIONS));
    }
}
