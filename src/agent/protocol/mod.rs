//! The four protocols that agents speak, each implemented as a state machine that does no I/O.
//!
//! Each implementation reads only the fields that it needs, and ignores unknown messages.

mod acp;
mod acp_usage;
mod app_server;
mod json_rpc;
mod mock;
mod pi_rpc;
#[cfg(test)]
mod replay_tests;
mod stream_json;
mod stream_json_usage;

use serde_json::{Map, Value, json};

pub use self::acp::{Acp, AcpDialect, permission_response, reclassify_trailing_error};
pub use self::acp_usage::TokenReports;
pub use self::app_server::CodexAppServer;
pub use self::mock::MockProtocol;
pub use self::pi_rpc::PiRpc;
pub use self::stream_json::StreamJson;
use super::probe::array_items;
use crate::model::approval::Decision;
use crate::model::event::{Event, TokenUsage, TurnOutcome};

/// The client's side of an agent's protocol.
///
/// Each method updates the state and returns the actions that the driver must carry out, in order.
pub trait Protocol: Send {
    /// Starts the handshake, which ends with [`ProtocolAction::Ready`] if it succeeds.
    fn initialize(&mut self) -> Vec<ProtocolAction>;

    /// Starts a turn. The driver calls this only after [`ProtocolAction::Ready`], and never while
    /// another turn is running.
    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction>;

    /// Handles one message from the agent.
    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction>;

    /// Allows or denies the `request` of an earlier [`ProtocolAction::RequestApproval`].
    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction>;

    /// Does the same, and passes on the user's reply. Returns `None`, and answers nothing, if the
    /// protocol has no place for a reply.
    fn answer_with_reply(
        &mut self,
        _request: &Value,
        _decision: &Decision,
    ) -> Option<Vec<ProtocolAction>> {
        None
    }

    /// Asks the agent to stop the running turn.
    fn cancel(&mut self) -> Vec<ProtocolAction>;
}

/// A step that a [`Protocol`] asks the driver to carry out.
#[derive(Debug, PartialEq)]
pub enum ProtocolAction {
    /// Sends a message to the agent.
    Send(Value),
    /// Sends a message to the agent after a short delay, so that polling is not a busy loop.
    SendDelayed(Value),
    /// Adds an event to the conversation.
    Emit(Event),
    /// Asks whether the agent may use a tool.
    RequestApproval {
        /// The agent's message, which is passed back to [`Protocol::answer_approval`].
        request: Value,
        /// The name of the tool, as it is shown to the user.
        tool: String,
        /// The tool's input, as it is shown to the user.
        input: Value,
    },
    /// Reports that the agent can accept a prompt.
    Ready,
    /// Ends the turn and leaves the agent running.
    EndTurn(TurnOutcome),
    /// Ends the turn and stops the agent.
    Abort(TurnOutcome),
}

impl ProtocolAction {
    /// Returns an action that emits a notice for the user.
    pub fn notice(text: impl Into<String>) -> Self {
        Self::Emit(Event::Notice { text: text.into() })
    }

    fn tokens(usage: TokenUsage) -> Self {
        Self::Emit(Event::Tokens(usage))
    }

    fn text(text: &Value) -> Self {
        Self::Emit(Event::Text { text: string_or_empty(text) })
    }

    fn thinking(text: &Value) -> Self {
        Self::Emit(Event::Thinking { text: string_or_empty(text) })
    }

    /// Returns an action that emits the agent's own id for the conversation.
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

/// The explanation that an agent is given when a tool call is denied.
const DENIED_MESSAGE: &str = "The user did not allow this.";

/// Returns the outcome of a turn whose prompt the agent treated as one of its own commands, without
/// sending it to the model.
fn handled_as_command_outcome() -> TurnOutcome {
    TurnOutcome::failed_with_hint(
        "it treated the prompt as one of its own commands, and sent nothing to the model",
        "put a word before the `/`",
    )
}

/// Returns the `input` of an approval request, with each of the `details` that is not null added
/// as a field.
///
/// If the input already has a different value under a detail's name, underscores are appended to
/// the name until it no longer clashes.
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
        // The model chooses the input's field names, and must not be able to hide a detail from the
        // user by choosing the same name.
        let mut name = name.to_owned();
        while fields.get(&name).is_some_and(|existing| *existing != value) {
            name.push('_');
        }
        fields.insert(name, value);
    }
    Value::Object(fields)
}

/// Returns an agent's list of questions as the input of a request for [`QUESTION_TOOL`].
///
/// [`QUESTION_TOOL`]: crate::model::approval::QUESTION_TOOL
pub fn questions_input(questions: &Value) -> Value {
    let to_common_form = |question: &Value| {
        json!({
            "question": question["question"],
            "options": Vec::from_iter(array_items(&question["options"])),
            "multiSelect": question["multiSelect"] == true,
        })
    };
    json!({"questions": Vec::from_iter(array_items(questions).map(to_common_form))})
}

/// Returns the outcome of a turn that the agent has given up because a request was denied.
pub fn stopped_at_denial_outcome() -> TurnOutcome {
    TurnOutcome::failed("it stopped, as a tool was not allowed")
}

/// Returns the text of a JSON string, or an empty string for any other value.
fn string_or_empty(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Returns the text of a message's content, which is either a string or a list of blocks. The texts
/// of blocks are joined with newlines.
fn content_text(content: &Value) -> String {
    if let Some(text) = content.as_str() {
        return text.to_owned();
    }
    let block_texts: Vec<&str> = array_items(content)
        .filter_map(|block| block["text"].as_str().or(block["content"]["text"].as_str()))
        .collect();
    block_texts.join("\n")
}

/// Returns the sum of the integers that `counts` has under `keys`, or `None` if it has none.
fn sum_fields(counts: &Value, keys: &[&str]) -> Option<u64> {
    keys.iter().filter_map(|key| counts[key].as_u64()).reduce(u64::saturating_add)
}
