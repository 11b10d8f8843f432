//! PI's RPC mode, in both its packages.
//!
//! `agent_end` is not the end of a turn: a retry or a compaction may follow. Only the newer package
//! says when it has settled, so after `agent_end` we ask for its state until it is idle.

use serde_json::{Value, json};

use super::{
    Protocol, ProtocolAction, content_text, handled_as_command_outcome, string_or_empty, sum_fields,
};
use crate::agent::driver::DriverOptions;
use crate::agent::probe::array_items;
use crate::model::event::{Event, TokenUsage, TurnOutcome};

/// The command by which our extension shows that it has loaded, and the title of its questions.
const EXTENSION: &str = "cyborgy-approval";

#[derive(Default)]
pub struct PiRpc {
    /// A provider that was asked for with no model. PI falls back to another if it has no login.
    provider: Option<String>,
    context_size: Option<u64>,
    /// Counts the runs, so that an answer about an earlier one is not taken for this one's.
    run: u64,
    is_in_turn: bool,
    /// From the last message of the turn.
    outcome: Option<TurnOutcome>,
}

impl PiRpc {
    pub fn start(options: &DriverOptions, provider: Option<&str>) -> Box<dyn Protocol> {
        let provider =
            provider.filter(|_| options.model.model.is_none() && options.resume_id.is_none());
        Box::new(Self { provider: provider.map(str::to_owned), ..Self::default() })
    }

    fn response(&mut self, response: &Value) -> Vec<ProtocolAction> {
        let data = &response["data"];
        match (
            response["command"].as_str().unwrap_or_default(),
            response["id"].as_str().unwrap_or_default(),
        ) {
            ("prompt", _) if response["success"] != true => {
                self.end(TurnOutcome::classify_error(string_or_empty(&response["error"])))
            }
            // An extension's command is a prompt that starts no run.
            ("prompt", _) => vec![self.poll()],
            ("get_commands", _)
                if array_items(&data["commands"]).any(|command| command["name"] == EXTENSION) =>
            {
                vec![ProtocolAction::Send(json!({"id": "open", "type": "get_state"}))]
            }
            ("get_commands", _) => vec![ProtocolAction::Abort(TurnOutcome::failed(
                "it did not load the extension that makes it ask",
            ))],
            ("get_state", "open") => self.opened(data),
            ("get_state", run) if run == self.run.to_string() && self.is_in_turn => {
                if data["isStreaming"] == true || data["isCompacting"] == true {
                    vec![self.poll()]
                } else {
                    self.settle()
                }
            }
            _ => Vec::new(),
        }
    }

    fn opened(&mut self, state: &Value) -> Vec<ProtocolAction> {
        if let Some(provider) =
            self.provider.as_ref().filter(|provider| state["model"]["provider"] != **provider)
        {
            return vec![ProtocolAction::Abort(TurnOutcome::NotSignedIn {
                reason: format!("it has no login for provider `{provider}`"),
            })];
        }
        self.context_size = state["model"]["contextWindow"].as_u64();
        vec![ProtocolAction::conversation(&state["sessionId"]), ProtocolAction::Ready]
    }

    fn message_ended(&mut self, message: &Value) -> Vec<ProtocolAction> {
        self.outcome = Some(match message["stopReason"].as_str() {
            Some("stop" | "toolUse") => TurnOutcome::Completed,
            Some("aborted") => TurnOutcome::Cancelled,
            Some("error") => TurnOutcome::classify_error(string_or_empty(&message["errorMessage"])),
            _ => TurnOutcome::failed(format!("it stopped early: {}", message["stopReason"])),
        });
        let usage = &message["usage"];
        vec![ProtocolAction::Emit(Event::Tokens(TokenUsage {
            input: sum_fields(usage, &["input", "cacheRead", "cacheWrite"]),
            output: usage["output"].as_u64(),
            cost_usd: usage["cost"]["total"].as_f64(),
            context_used: usage["totalTokens"].as_u64().filter(|used| *used > 0),
            context_size: self.context_size,
        }))]
    }

    fn poll(&self) -> ProtocolAction {
        ProtocolAction::SendDelayed(json!({"id": self.run.to_string(), "type": "get_state"}))
    }

    fn settle(&mut self) -> Vec<ProtocolAction> {
        let outcome = self.outcome.take().unwrap_or_else(handled_as_command_outcome);
        self.end(outcome)
    }

    fn end(&mut self, outcome: TurnOutcome) -> Vec<ProtocolAction> {
        if std::mem::take(&mut self.is_in_turn) {
            vec![ProtocolAction::EndTurn(outcome)]
        } else {
            Vec::new()
        }
    }
}

impl Protocol for PiRpc {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(json!({"id": "open", "type": "get_commands"}))]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        (self.run, self.is_in_turn, self.outcome) = (self.run + 1, true, None);
        vec![ProtocolAction::Send(json!({"id": "prompt", "type": "prompt", "message": text}))]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        let (piece, call) = (&message["assistantMessageEvent"], &message["toolCallId"]);
        match message["type"].as_str().unwrap_or_default() {
            "response" => self.response(message),
            "message_update" if piece["type"] == "text_delta" => {
                vec![ProtocolAction::text(&piece["delta"])]
            }
            "message_update" if piece["type"] == "thinking_delta" => {
                vec![ProtocolAction::thinking(&piece["delta"])]
            }
            "message_end" if message["message"]["role"] == "assistant" => {
                self.message_ended(&message["message"])
            }
            "tool_execution_start" => {
                vec![ProtocolAction::tool_call(call, &message["toolName"], &message["args"])]
            }
            "tool_execution_end" => vec![ProtocolAction::tool_result(
                call,
                content_text(&message["result"]["content"]),
                message["isError"] == true,
            )],
            "extension_ui_request" if message["title"] == EXTENSION => {
                let call: Value =
                    serde_json::from_str(&string_or_empty(&message["message"])).unwrap_or_default();
                vec![ProtocolAction::RequestApproval {
                    request: message.clone(),
                    tool: string_or_empty(&call["tool"]),
                    input: call["input"].clone(),
                }]
            }
            // Nobody is there to answer the dialogs of the user's own extensions.
            "extension_ui_request"
                if ["select", "confirm", "input", "editor"]
                    .iter()
                    .any(|dialog| message["method"] == *dialog) =>
            {
                vec![ProtocolAction::Send(
                    json!({"type": "extension_ui_response", "id": message["id"], "cancelled": true}),
                )]
            }
            "extension_error" => {
                vec![ProtocolAction::notice(format!(
                    "an extension failed: {}",
                    string_or_empty(&message["error"])
                ))]
            }
            "agent_start" => {
                self.run += 1;
                Vec::new()
            }
            "auto_retry_start" => {
                self.run += 1;
                vec![ProtocolAction::notice(format!(
                    "retrying after an error: {}",
                    string_or_empty(&message["errorMessage"])
                ))]
            }
            "compaction_end" if message["willRetry"] == true => {
                self.run += 1;
                Vec::new()
            }
            "agent_end" => vec![self.poll()],
            "auto_retry_end" if message["success"] == false => vec![self.poll()],
            "agent_settled" => self.settle(),
            _ => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(
            json!({"type": "extension_ui_response", "id": request["id"], "confirmed": allow}),
        )]
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(json!({"type": "abort"}))]
    }
}
