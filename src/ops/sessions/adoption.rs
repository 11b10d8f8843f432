//! Makes a conversation that an agent has had elsewhere the first turns of a new session.

use serde::{Deserialize, Serialize};

use super::txn::SessionTxn;
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::mask::Secrets;
use crate::model::{limits, text};

/// A conversation from the history of the worker's machine.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AdoptedConversation {
    /// The id by which the session's agent can resume it. Without one, the next turn rolls over.
    pub native_id: Option<String>,
    /// Its prompts, answers, tool calls and errors.
    pub events: Vec<Event>,
}

impl AdoptedConversation {
    pub(super) fn first_prompt(&self) -> Option<&str> {
        self.events.iter().find_map(|event| match event {
            Event::Prompt { text } => Some(text.as_str()),
            _ => None,
        })
    }

    /// Adds a turn that has ended for each prompt, to a session that has no turns yet.
    pub(super) fn add_to(self, txn: &mut SessionTxn) -> Result<()> {
        limits::ADOPTED_EVENTS.check(self.events.len())?;
        let mut native_id = self.native_id;
        if let Some(id) = &native_id {
            limits::LABEL_BYTES.check(id.len())?;
            text::reject_nul(id)?;
        }
        let is_same_turn = |_: &Event, next: &Event| !matches!(next, Event::Prompt { .. });
        for turn in self.events.chunk_by(is_same_turn) {
            let mut events = Vec::new();
            let mut outcome = TurnOutcome::Completed;
            for event in turn {
                outcome = TurnOutcome::Completed;
                add_event(event, &mut events, &mut outcome)?;
            }
            events.extend(native_id.take().map(|id| Event::Conversation { id }));
            txn.add_ended_turn(&events, outcome)?;
        }
        Ok(())
    }
}

/// Adds `event` to `events` in the form in which a running turn would have recorded it. An error
/// becomes the `outcome` instead.
fn add_event(event: &Event, events: &mut Vec<Event>, outcome: &mut TurnOutcome) -> Result<()> {
    let mask = |text: &str| Secrets::default().masked(text);
    match event {
        Event::Prompt { text } => events.push(Event::Prompt { text: mask(text) }),
        // Texts that follow each other are shown as one.
        Event::Text { text } => events.push(Event::Text { text: mask(text) + "\n\n" }),
        Event::Notice { text } => events.push(Event::Notice { text: mask(text) }),
        Event::ToolCall { name, input, .. } => {
            let id = format!("adopted-{}", events.len());
            let input = mask(input.as_str().unwrap_or_default()).into();
            events.push(Event::ToolCall { id: id.clone(), name: mask(name), input });
            let output = "(The history keeps no results.)".to_owned();
            events.push(Event::ToolResult { id, output, is_error: false });
        }
        Event::TurnEnded { outcome: TurnOutcome::Failed { reason, .. } } => {
            *outcome = TurnOutcome::failed(mask(reason));
        }
        _ => {
            return Err(Error::invalid("an adopted conversation has only messages and tool calls"));
        }
    }
    Ok(())
}
