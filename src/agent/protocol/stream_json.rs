//! Claude Code's stream-json, with its control channel.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Action, DENIED, Protocol, content_text, string, sum, taken_for_command, with_details};
use crate::agent::driver::Options;
use crate::agent::probe::items;
use crate::model::event::{Event, Outcome, Tokens};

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
    pub fn start(options: &Options) -> Box<dyn Protocol> {
        Box::new(Self { cost_so_far: options.spent_usd, ..Self::default() })
    }

    fn system(message: &Value) -> Vec<Action> {
        let gives_up =
            message["error_status"] == 401 && message["attempt"].as_u64() >= Some(SIGN_IN_ATTEMPTS);
        match message["subtype"].as_str() {
            Some("init") => vec![Action::conversation(&message["session_id"])],
            Some("api_retry") if gives_up => vec![Action::Abort(Outcome::NotSignedIn {
                reason: "its model answered 401".to_owned(),
            })],
            Some("api_retry") => vec![Action::notice(format!(
                "retrying after an error: {}",
                string(&message["error"])
            ))],
            _ => Vec::new(),
        }
    }

    fn piece(&mut self, delta: &Value) -> Vec<Action> {
        match delta["type"].as_str() {
            Some("text_delta") => {
                self.has_streamed = true;
                vec![Action::text(&delta["text"])]
            }
            Some("thinking_delta") => vec![Action::thinking(&delta["thinking"])],
            _ => Vec::new(),
        }
    }

    fn assistant(&mut self, message: &Value) -> Vec<Action> {
        // An error is dressed as a message, and the result repeats its text.
        self.error = message["error"].as_str().map(str::to_owned);
        self.context_used = sum(&message["message"]["usage"], &INPUT_TOKENS)
            .filter(|used| *used > 0)
            .or(self.context_used);
        let action = |block: &Value| match block["type"].as_str()? {
            "text" if self.error.is_none() && !std::mem::take(&mut self.has_streamed) => {
                Some(Action::text(&block["text"]))
            }
            "tool_use" => Some(Action::tool_call(&block["id"], &block["name"], &block["input"])),
            _ => None,
        };
        items(&message["message"]["content"]).filter_map(action).collect()
    }

    fn result(&mut self, result: &Value) -> Vec<Action> {
        let total = result["total_cost_usd"].as_f64();
        let models =
            result["modelUsage"].as_object().into_iter().flat_map(|models| models.values());
        let tokens = Tokens {
            input: sum(&result["usage"], &INPUT_TOKENS),
            output: result["usage"]["output_tokens"].as_u64(),
            cost_usd: total
                .map(|total| (total - std::mem::replace(&mut self.cost_so_far, total)).max(0.0)),
            context_used: self.context_used,
            context_size: models.filter_map(|model| model["contextWindow"].as_u64()).max(),
        };

        let words =
            [&result["result"]].into_iter().chain(items(&result["errors"])).find_map(Value::as_str);
        let reason = words.map_or_else(|| string(&result["subtype"]), str::to_owned);
        // An API error has the subtype `success` too.
        let outcome = match self.error.take().as_deref() {
            _ if result["is_error"] == false && result["subtype"] == "success" => {
                // A command such as `/help` succeeds without the model. A skill that runs in a
                // subagent counts no tokens either, but has a cost.
                let is_free = tokens.cost_usd.is_none_or(|cost| cost == 0.0);
                let is_unsent = self.may_be_command && tokens.input == Some(0) && is_free;
                if is_unsent { taken_for_command() } else { Outcome::Completed }
            }
            Some("authentication_failed") => Outcome::NotSignedIn { reason },
            Some("rate_limit" | "billing_error") => {
                Outcome::UsageLimited { reason, resets_at: self.resets_at }
            }
            _ => Outcome::Failed { reason },
        };
        vec![Action::Emit(Event::Tokens(tokens)), Action::End(outcome)]
    }
}

impl Protocol for StreamJson {
    fn open(&mut self) -> Vec<Action> {
        vec![Action::Ready]
    }

    fn prompt(&mut self, text: &str) -> Vec<Action> {
        self.may_be_command = text.trim_start().starts_with('/');
        self.has_streamed = false;
        vec![Action::Send(json!({"type": "user", "message": {"role": "user", "content": text}}))]
    }

    fn receive(&mut self, message: &Value) -> Vec<Action> {
        let (request, limit) = (&message["request"], &message["rate_limit_info"]);
        match message["type"].as_str().unwrap_or_default() {
            "control_request" if request["subtype"] == "can_use_tool" => {
                vec![Action::Ask {
                    request: message.clone(),
                    tool: string(&request["tool_name"]),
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
                let results = items(&message["message"]["content"])
                    .filter(|block| block["type"] == "tool_result");
                results
                    .map(|block| {
                        Action::tool_result(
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

    fn answer(&mut self, request: &Value, allow: bool) -> Vec<Action> {
        let decision = match allow {
            true => json!({"behavior": "allow", "updatedInput": request["request"]["input"]}),
            false => json!({"behavior": "deny", "message": DENIED}),
        };
        vec![control_response(
            json!({"subtype": "success", "request_id": request["request_id"], "response": decision}),
        )]
    }

    fn cancel(&mut self) -> Vec<Action> {
        vec![Action::Send(json!({
            "type": "control_request",
            "request_id": "interrupt",
            "request": {"subtype": "interrupt"},
        }))]
    }
}

fn control_response(response: Value) -> Action {
    Action::Send(json!({"type": "control_response", "response": response}))
}
