//! Claude Code's stream-json, with its control channel.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    DENIED_MESSAGE, Protocol, ProtocolAction, content_text, handled_as_command_outcome,
    string_or_empty, sum_fields, with_details,
};
use crate::agent::driver::DriverOptions;
use crate::agent::probe::array_items;
use crate::model::event::{Event, TokenUsage, TurnOutcome};

const INPUT_TOKENS: [&str; 3] =
    ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
/// A retry or two may refresh a login. Claude would go on for minutes.
const SIGN_IN_ATTEMPTS: u64 = 3;

#[derive(Default)]
pub struct StreamJson {
    /// Whether the current message has come in pieces.
    has_streamed: bool,
    /// Claude's own word for the error of this turn.
    error: Option<String>,
    resets_at: Option<Timestamp>,
    context_used: Option<u64>,
    /// Claude counts the cost from the start of the conversation.
    cost_so_far: f64,
    /// Whether the prompt starts with `/`, and has not turned out to be `/compact`.
    may_be_command: bool,
}

impl StreamJson {
    pub fn start(options: &DriverOptions) -> Box<dyn Protocol> {
        Box::new(Self { cost_so_far: options.spent_usd, ..Self::default() })
    }

    fn system(message: &Value) -> Vec<ProtocolAction> {
        let gives_up =
            message["error_status"] == 401 && message["attempt"].as_u64() >= Some(SIGN_IN_ATTEMPTS);
        match message["subtype"].as_str() {
            Some("init") => vec![ProtocolAction::conversation(&message["session_id"])],
            Some("api_retry") if gives_up => {
                vec![ProtocolAction::Abort(TurnOutcome::NotSignedIn {
                    reason: "its model answered 401".to_owned(),
                })]
            }
            Some("api_retry") => vec![ProtocolAction::notice(format!(
                "retrying after an error: {}",
                string_or_empty(&message["error"])
            ))],
            _ => Vec::new(),
        }
    }

    fn piece(&mut self, delta: &Value) -> Vec<ProtocolAction> {
        match delta["type"].as_str() {
            Some("text_delta") => {
                self.has_streamed = true;
                vec![ProtocolAction::text(&delta["text"])]
            }
            Some("thinking_delta") => vec![ProtocolAction::thinking(&delta["thinking"])],
            _ => Vec::new(),
        }
    }

    fn assistant(&mut self, message: &Value) -> Vec<ProtocolAction> {
        // An error is dressed as a message, and the result repeats its text.
        self.error = message["error"].as_str().map(str::to_owned);
        self.context_used = sum_fields(&message["message"]["usage"], &INPUT_TOKENS)
            .filter(|used| *used > 0)
            .or(self.context_used);
        let action = |block: &Value| match block["type"].as_str()? {
            "text" if self.error.is_none() && !std::mem::take(&mut self.has_streamed) => {
                Some(ProtocolAction::text(&block["text"]))
            }
            "tool_use" => {
                Some(ProtocolAction::tool_call(&block["id"], &block["name"], &block["input"]))
            }
            _ => None,
        };
        array_items(&message["message"]["content"]).filter_map(action).collect()
    }

    fn result(&mut self, result: &Value) -> Vec<ProtocolAction> {
        let total = result["total_cost_usd"].as_f64();
        let models =
            result["modelUsage"].as_object().into_iter().flat_map(|models| models.values());
        let tokens = TokenUsage {
            input: sum_fields(&result["usage"], &INPUT_TOKENS),
            output: result["usage"]["output_tokens"].as_u64(),
            cost_usd: total
                .map(|total| (total - std::mem::replace(&mut self.cost_so_far, total)).max(0.0)),
            context_used: self.context_used,
            context_size: models.filter_map(|model| model["contextWindow"].as_u64()).max(),
        };

        let words = [&result["result"]]
            .into_iter()
            .chain(array_items(&result["errors"]))
            .find_map(Value::as_str);
        let reason = words.map_or_else(|| string_or_empty(&result["subtype"]), str::to_owned);
        // An API error has the subtype `success` too.
        let outcome = match self.error.take().as_deref() {
            _ if result["is_error"] == false && result["subtype"] == "success" => {
                // A command such as `/help` succeeds without the model. A skill that runs in a
                // subagent counts no tokens either, but has a cost.
                let is_free = tokens.cost_usd.is_none_or(|cost| cost == 0.0);
                let is_unsent = self.may_be_command && tokens.input == Some(0) && is_free;
                if is_unsent { handled_as_command_outcome() } else { TurnOutcome::Completed }
            }
            Some("authentication_failed") => TurnOutcome::NotSignedIn { reason },
            Some("rate_limit" | "billing_error") => {
                TurnOutcome::UsageLimited { reason, resets_at: self.resets_at }
            }
            _ => TurnOutcome::Failed { reason },
        };
        vec![ProtocolAction::Emit(Event::Tokens(tokens)), ProtocolAction::EndTurn(outcome)]
    }
}

impl Protocol for StreamJson {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Ready]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        self.may_be_command = text.trim_start().starts_with('/');
        self.has_streamed = false;
        vec![ProtocolAction::Send(
            json!({"type": "user", "message": {"role": "user", "content": text}}),
        )]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        let (request, limit) = (&message["request"], &message["rate_limit_info"]);
        match message["type"].as_str().unwrap_or_default() {
            "control_request" if request["subtype"] == "can_use_tool" => {
                vec![ProtocolAction::RequestApproval {
                    request: message.clone(),
                    tool: string_or_empty(&request["tool_name"]),
                    input: with_details(
                        &request["input"],
                        ["blocked_path", "decision_reason"]
                            .map(|name| (name, request[name].clone())),
                    ),
                }]
            }
            "control_request" => vec![control_response(json!({
                "subtype": "error",
                "request_id": message["request_id"],
                "error": "not supported",
            }))],
            // What a subagent says is no part of the answer.
            _ if message["parent_tool_use_id"].is_string() => Vec::new(),
            "system" => {
                self.may_be_command &= message["subtype"] != "compact_boundary";
                Self::system(message)
            }
            "stream_event" => self.piece(&message["event"]["delta"]),
            "assistant" => self.assistant(message),
            "user" => {
                let results = array_items(&message["message"]["content"])
                    .filter(|block| block["type"] == "tool_result");
                results
                    .map(|block| {
                        ProtocolAction::tool_result(
                            &block["tool_use_id"],
                            content_text(&block["content"]),
                            block["is_error"] == true,
                        )
                    })
                    .collect()
            }
            "rate_limit_event" => {
                self.resets_at = limit["resetsAt"]
                    .as_i64()
                    .filter(|_| limit["status"] == "rejected")
                    .and_then(|time| Timestamp::from_second(time).ok());
                Vec::new()
            }
            "result" => self.result(message),
            _ => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        let decision = match allow {
            true => json!({"behavior": "allow", "updatedInput": request["request"]["input"]}),
            false => json!({"behavior": "deny", "message": DENIED_MESSAGE}),
        };
        vec![control_response(
            json!({"subtype": "success", "request_id": request["request_id"], "response": decision}),
        )]
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(json!({
            "type": "control_request",
            "request_id": "interrupt",
            "request": {"subtype": "interrupt"},
        }))]
    }
}

fn control_response(response: Value) -> ProtocolAction {
    ProtocolAction::Send(json!({"type": "control_response", "response": response}))
}
