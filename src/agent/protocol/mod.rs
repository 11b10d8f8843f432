//! The four protocols that agents speak, as state machines with no I/O.
//!
//! Each reads only the fields that it needs, and ignores a message that it does not know.

mod acp;
mod app_server;
mod json_rpc;
mod mock;
mod pi_rpc;
mod stream_json;

use serde_json::{Map, Value};

pub use self::acp::{Acp, AcpDialect, permission_response, reclassify_trailing_error};
pub use self::app_server::CodexAppServer;
pub use self::mock::MockProtocol;
pub use self::pi_rpc::PiRpc;
pub use self::stream_json::StreamJson;
use super::probe::array_items;
use crate::model::event::{Event, TurnOutcome};

pub trait Protocol: Send {
    fn initialize(&mut self) -> Vec<ProtocolAction>;
    /// Called only after `Ready`, and never during a turn.
    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction>;
    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction>;
    /// `request` is that of an `Ask`.
    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction>;
    fn cancel(&mut self) -> Vec<ProtocolAction>;
}

#[derive(Debug, PartialEq)]
pub enum ProtocolAction {
    Send(Value),
    /// Sends after a short pause.
    SendDelayed(Value),
    Emit(Event),
    RequestApproval {
        request: Value,
        tool: String,
        input: Value,
    },
    /// The agent can take a prompt.
    Ready,
    EndTurn(TurnOutcome),
    /// Ends the turn, and the agent with it.
    Abort(TurnOutcome),
}

impl ProtocolAction {
    pub fn notice(text: impl Into<String>) -> Self {
        Self::Emit(Event::Notice { text: text.into() })
    }

    fn text(text: &Value) -> Self {
        Self::Emit(Event::Text { text: string_or_empty(text) })
    }

    fn thinking(text: &Value) -> Self {
        Self::Emit(Event::Thinking { text: string_or_empty(text) })
    }

    fn conversation(id: &Value) -> Self {
        Self::Emit(Event::Conversation { id: string_or_empty(id) })
    }

    fn tool_call(id: &Value, name: &Value, input: &Value) -> Self {
        Self::Emit(Event::ToolCall {
            id: string_or_empty(id),
            name: string_or_empty(name),
            input: input.clone(),
        })
    }

    fn tool_result(id: &Value, output: String, is_error: bool) -> Self {
        Self::Emit(Event::ToolResult { id: string_or_empty(id), output, is_error })
    }
}

const DENIED_MESSAGE: &str = "The user did not allow this.";

/// Ends a turn whose prompt the agent has handled by itself.
fn handled_as_command_outcome() -> TurnOutcome {
    TurnOutcome::failed_with_hint(
        "it took the prompt for a command of its own, and its model got nothing",
        "put a word before the `/`",
    )
}

/// Adds to a request's `input` those `details` that the agent has given, under names that are free.
fn with_details<'a>(input: &Value, details: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let mut details = details.into_iter().filter(|(_, value)| !value.is_null()).peekable();
    if details.peek().is_none() {
        return input.clone();
    }
    let mut fields = match input {
        Value::Object(fields) => fields.clone(),
        Value::Null => Map::new(),
        other => Map::from_iter([("input".to_owned(), other.clone())]),
    };
    for (name, value) in details {
        // The model chooses the input's names, and must not be able to hide a detail with one.
        let mut name = name.to_owned();
        while fields.get(&name).is_some_and(|taken| *taken != value) {
            name.push('_');
        }
        fields.insert(name, value);
    }
    fields.into()
}

fn string_or_empty(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Text that comes as a string, or as a list of blocks.
fn content_text(content: &Value) -> String {
    let blocks = array_items(content)
        .filter_map(|block| block["text"].as_str().or(block["content"]["text"].as_str()));
    content.as_str().map_or_else(|| blocks.collect::<Vec<_>>().join("\n"), str::to_owned)
}

/// The sum of those of `keys` that are there.
fn sum_fields(counts: &Value, keys: &[&str]) -> Option<u64> {
    keys.iter().filter_map(|key| counts[key].as_u64()).reduce(u64::saturating_add)
}
