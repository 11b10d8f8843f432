//! The client's side of PI's RPC mode, for both the older and the newer of PI's two packages.
//!
//! The `agent_end` message ends one run of the agent, but not always the turn: PI may go on to
//! retry a failed model request or to compact the context. Only the newer package sends
//! `agent_settled` when the turn is over, so after `agent_end` the client polls PI's state until PI
//! is idle.

use serde_json::{Value, json};

use super::{
    Protocol, ProtocolAction, content_text, handled_as_command_outcome, string_or_empty, sum_fields,
};
use crate::agent::options::DriverOptions;
use crate::agent::probe::array_items;
use crate::model::event::{TokenUsage, TurnOutcome};

/// The name that identifies Cyborgy's extension for PI. The extension registers a command of this
/// name to show that it has loaded, and uses it as the title of its approval dialogs.
const EXTENSION_NAME: &str = "cyborgy-approval";
/// The id of the requests that are sent before the first prompt.
const HANDSHAKE_REQUEST_ID: &str = "open";
/// The methods of the `extension_ui_request` messages that wait for a response.
const DIALOG_METHODS: [&str; 4] = ["select", "confirm", "input", "editor"];

/// The state of a conversation with PI.
#[derive(Default)]
pub struct PiRpc {
    /// The provider that PI must use, if one was requested without a model. It has to be checked,
    /// because PI falls back to another provider when it has no login for this one.
    required_provider: Option<String>,
    /// The size of the model's context window, in tokens.
    context_size: Option<u64>,
    /// A number that increases with each run of the agent. State polls use it as their id, so the
    /// response to a poll from an earlier run is not mistaken for the state of this one.
    run_number: u64,
    is_in_turn: bool,
    /// The outcome that the turn's latest assistant message implies, if there has been one.
    last_outcome: Option<TurnOutcome>,
}

impl PiRpc {
    /// Creates the protocol for one conversation. `provider` is the one that the user requested.
    pub fn start(options: &DriverOptions, provider: Option<&str>) -> Box<dyn Protocol> {
        let mut protocol = Self::default();
        if options.model.model.is_none() && options.resume_id.is_none() {
            protocol.required_provider = provider.map(str::to_owned);
        }
        Box::new(protocol)
    }

    /// Handles PI's response to one of the client's commands.
    fn on_response(&mut self, response: &Value) -> Vec<ProtocolAction> {
        let data = &response["data"];
        let request_id = response["id"].as_str().unwrap_or_default();
        match response["command"].as_str().unwrap_or_default() {
            "prompt" if response["success"] != true => {
                self.end_turn(TurnOutcome::classify_error(string_or_empty(&response["error"])))
            }
            // A prompt that is an extension's command starts no run, so `agent_end` may never come.
            "prompt" => vec![self.poll_state()],
            "get_commands" => vec![on_commands_listed(&data["commands"])],
            "get_state" if request_id == HANDSHAKE_REQUEST_ID => self.on_initial_state(data),
            "get_state" if request_id == self.run_number.to_string() && self.is_in_turn => {
                let is_busy = data["isStreaming"] == true || data["isCompacting"] == true;
                if is_busy { vec![self.poll_state()] } else { self.on_idle() }
            }
            _ => Vec::new(),
        }
    }

    /// Finishes the handshake, or aborts if PI is not using the required provider.
    fn on_initial_state(&mut self, state: &Value) -> Vec<ProtocolAction> {
        if let Some(provider) = &self.required_provider
            && state["model"]["provider"] != *provider
        {
            let reason = format!("it has no login for provider `{provider}`");
            return vec![ProtocolAction::Abort(TurnOutcome::NotSignedIn { reason })];
        }
        self.context_size = state["model"]["contextWindow"].as_u64();
        vec![ProtocolAction::conversation(&state["sessionId"]), ProtocolAction::Ready]
    }

    /// Remembers why a finished assistant message stopped, and emits its token usage.
    fn on_assistant_message(&mut self, message: &Value) -> Vec<ProtocolAction> {
        let outcome = match message["stopReason"].as_str() {
            Some("stop" | "toolUse") => TurnOutcome::Completed,
            Some("aborted") => TurnOutcome::Cancelled,
            Some("error") => TurnOutcome::classify_error(string_or_empty(&message["errorMessage"])),
            _ => TurnOutcome::failed(format!("it stopped early: {}", message["stopReason"])),
        };
        self.last_outcome = Some(outcome);

        let counts = &message["usage"];
        let usage = TokenUsage {
            input: sum_fields(counts, &["input", "cacheRead", "cacheWrite"]),
            output: counts["output"].as_u64(),
            cost_usd: counts["cost"]["total"].as_f64(),
            pending: None,
            context_used: counts["totalTokens"].as_u64().filter(|tokens| *tokens > 0),
            context_size: self.context_size,
        };
        vec![ProtocolAction::tokens(usage)]
    }

    /// Returns the action that asks for PI's state after a short delay.
    fn poll_state(&self) -> ProtocolAction {
        ProtocolAction::SendDelayed(json!({"id": self.run_number.to_string(), "type": "get_state"}))
    }

    /// Ends the turn with the outcome of its last assistant message. If there was no such message,
    /// PI treated the prompt as a command.
    fn on_idle(&mut self) -> Vec<ProtocolAction> {
        let outcome = self.last_outcome.take().unwrap_or_else(handled_as_command_outcome);
        self.end_turn(outcome)
    }

    /// Ends the turn, unless it has already ended.
    fn end_turn(&mut self, outcome: TurnOutcome) -> Vec<ProtocolAction> {
        if !self.is_in_turn {
            return Vec::new();
        }
        self.is_in_turn = false;
        vec![ProtocolAction::EndTurn(outcome)]
    }
}

impl Protocol for PiRpc {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(json!({"id": HANDSHAKE_REQUEST_ID, "type": "get_commands"}))]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        self.run_number += 1;
        self.is_in_turn = true;
        self.last_outcome = None;
        vec![ProtocolAction::Send(json!({"id": "prompt", "type": "prompt", "message": text}))]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        let update = &message["assistantMessageEvent"];
        let call_id = &message["toolCallId"];
        match message["type"].as_str().unwrap_or_default() {
            "response" => self.on_response(message),
            "message_update" if update["type"] == "text_delta" => {
                vec![ProtocolAction::text(&update["delta"])]
            }
            "message_update" if update["type"] == "thinking_delta" => {
                vec![ProtocolAction::thinking(&update["delta"])]
            }
            "message_end" if message["message"]["role"] == "assistant" => {
                self.on_assistant_message(&message["message"])
            }
            "tool_execution_start" => {
                vec![ProtocolAction::tool_call(call_id, &message["toolName"], &message["args"])]
            }
            "tool_execution_end" => {
                let output = content_text(&message["result"]["content"]);
                let is_error = message["isError"] == true;
                vec![ProtocolAction::tool_result(call_id, output, is_error)]
            }
            "extension_ui_request" => on_ui_request(message),
            "extension_error" => {
                let error = string_or_empty(&message["error"]);
                vec![ProtocolAction::notice(format!("an extension failed: {error}"))]
            }
            "agent_start" => {
                self.run_number += 1;
                Vec::new()
            }
            "auto_retry_start" => {
                self.run_number += 1;
                let error = string_or_empty(&message["errorMessage"]);
                vec![ProtocolAction::notice(format!("retrying after an error: {error}"))]
            }
            "compaction_end" if message["willRetry"] == true => {
                self.run_number += 1;
                Vec::new()
            }
            "agent_end" => vec![self.poll_state()],
            "auto_retry_end" if message["success"] == false => vec![self.poll_state()],
            "agent_settled" => self.on_idle(),
            _ => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(json!({
            "type": "extension_ui_response",
            "id": request["id"],
            "confirmed": allow,
        }))]
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(json!({"type": "abort"}))]
    }
}

/// Continues the handshake if PI's `commands` show that Cyborgy's extension has loaded. Otherwise
/// aborts, because PI would run tools without asking.
fn on_commands_listed(commands: &Value) -> ProtocolAction {
    let has_extension = array_items(commands).any(|command| command["name"] == EXTENSION_NAME);
    if !has_extension {
        let reason = "it did not load the extension that makes it ask";
        return ProtocolAction::Abort(TurnOutcome::failed(reason));
    }
    ProtocolAction::Send(json!({"id": HANDSHAKE_REQUEST_ID, "type": "get_state"}))
}

/// Handles an extension's request to show something to the user.
fn on_ui_request(request: &Value) -> Vec<ProtocolAction> {
    if request["title"] == EXTENSION_NAME {
        // Cyborgy's extension puts the tool call in the dialog's message, as JSON.
        let call_json = string_or_empty(&request["message"]);
        let call: Value = serde_json::from_str(&call_json).unwrap_or_default();
        return vec![ProtocolAction::RequestApproval {
            request: request.clone(),
            tool: string_or_empty(&call["tool"]),
            input: call["input"].clone(),
        }];
    }

    let is_dialog = DIALOG_METHODS.iter().any(|method| request["method"] == *method);
    if !is_dialog {
        return Vec::new();
    }
    // Any other dialog comes from one of the user's extensions. Nobody can see it, so cancel it.
    vec![ProtocolAction::Send(json!({
        "type": "extension_ui_response",
        "id": request["id"],
        "cancelled": true,
    }))]
}
