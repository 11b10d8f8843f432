//! The client's side of Claude Code's stream-json protocol, including its control requests.
//!
//! The retries in this file are Claude Code's own retries of failed model requests.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::stream_json_usage::{INPUT_TOKEN_FIELDS, UsageCounter};
use super::{
    DENIED_MESSAGE, Protocol, ProtocolAction, content_text, handled_as_command_outcome,
    string_or_empty, sum_fields, with_details,
};
use crate::agent::options::DriverOptions;
use crate::agent::probe::array_items;
use crate::model::approval::Decision;
use crate::model::event::{TokenUsage, TurnOutcome};

/// The id of the control request that asks for the conversation's cost.
const COST_REQUEST_ID: &str = "cost";
const HTTP_UNAUTHORIZED: u16 = 401;
/// The attempt at which HTTP 401 is taken to mean that the user is not signed in. A retry or two
/// may refresh a login, but Claude Code by itself would keep retrying for minutes.
const MAX_UNAUTHORIZED_ATTEMPTS: u64 = 3;

/// The state of a conversation with Claude Code.
#[derive(Default)]
pub struct StreamJson {
    /// Whether the text of the current message has already been emitted as deltas.
    has_streamed_text: bool,
    /// The error code of the turn's latest assistant message, such as `rate_limit`.
    error_code: Option<String>,
    /// The time at which the rate limit resets, if one is rejecting requests.
    rate_limit_resets_at: Option<Timestamp>,
    /// The number of input tokens in the latest model request that reported any.
    context_used: Option<u64>,
    usage: UsageCounter,
    /// The id of the model's message that is being streamed.
    streamed_message_id: String,
    /// Whether to ask for the cost after each request to the model. Unasked, Claude Code reports it
    /// only at the end of a turn.
    polls_cost: bool,
    cost_request: CostRequest,
    /// Whether the prompt starts with `/`, and has not turned out to be `/compact`.
    may_be_command: bool,
}

/// The state of the request for the conversation's cost. At most one is open at a time.
#[derive(Default, PartialEq)]
enum CostRequest {
    #[default]
    None,
    Open,
    /// The turn has ended since the request was sent, so its answer may be out of date.
    Outdated,
}

impl StreamJson {
    /// Creates the protocol for one conversation.
    pub fn start(options: &DriverOptions) -> Box<dyn Protocol> {
        Box::new(Self {
            usage: UsageCounter::new(options.spent_usd),
            polls_cost: options.remaining_budget_usd.is_some(),
            ..Self::default()
        })
    }

    /// Handles an event of the model's streamed response.
    fn on_stream_event(&mut self, event: &Value) -> Vec<ProtocolAction> {
        match event["type"].as_str() {
            Some("message_start") => {
                self.streamed_message_id = string_or_empty(&event["message"]["id"]);
                Vec::new()
            }
            Some("message_delta") => {
                let usage = self.usage.count_request(&self.streamed_message_id, &event["usage"]);
                Vec::from_iter(usage.map(ProtocolAction::tokens))
            }
            Some("message_stop") => Vec::from_iter(self.request_cost()),
            _ => self.on_delta(&event["delta"]),
        }
    }

    /// Counts the tokens of a message from the model, unless they have been counted already.
    fn count_message(&mut self, message: &Value) -> Option<ProtocolAction> {
        let usage = self.usage.count_request(message["id"].as_str()?, &message["usage"]);
        usage.map(ProtocolAction::tokens)
    }

    fn request_cost(&mut self) -> Option<ProtocolAction> {
        if !self.polls_cost || self.cost_request != CostRequest::None {
            return None;
        }
        self.cost_request = CostRequest::Open;
        Some(ProtocolAction::Send(json!({
            "type": "control_request",
            "request_id": COST_REQUEST_ID,
            "request": {"subtype": "get_usage"},
        })))
    }

    /// Handles the answer to one of our control requests.
    fn on_control_response(&mut self, response: &Value) -> Option<ProtocolAction> {
        if response["request_id"] != COST_REQUEST_ID {
            return None;
        }
        if std::mem::take(&mut self.cost_request) != CostRequest::Open {
            return None;
        }
        let cost_usd = self.usage.count_cost(&response["response"]["session"]["total_cost_usd"])?;
        Some(ProtocolAction::tokens(TokenUsage {
            cost_usd: Some(cost_usd),
            ..TokenUsage::default()
        }))
    }

    fn on_system_message(&mut self, message: &Value) -> Vec<ProtocolAction> {
        match message["subtype"].as_str() {
            Some("init") => vec![ProtocolAction::conversation(&message["session_id"])],
            Some("api_retry") => vec![on_api_retry(message)],
            Some("compact_boundary") => {
                self.may_be_command = false;
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    /// Emits a streamed piece of text or thinking.
    fn on_delta(&mut self, delta: &Value) -> Vec<ProtocolAction> {
        match delta["type"].as_str() {
            Some("text_delta") => {
                self.has_streamed_text = true;
                vec![ProtocolAction::text(&delta["text"])]
            }
            Some("thinking_delta") => vec![ProtocolAction::thinking(&delta["thinking"])],
            _ => Vec::new(),
        }
    }

    /// Emits the tool calls of a complete assistant message, and any text that was not streamed.
    fn on_assistant_message(&mut self, message: &Value) -> Vec<ProtocolAction> {
        self.error_code = message["error"].as_str().map(str::to_owned);
        if let Some(input_tokens) = sum_fields(&message["message"]["usage"], &INPUT_TOKEN_FIELDS)
            && input_tokens > 0
        {
            self.context_used = Some(input_tokens);
        }

        let mut actions = Vec::new();
        for block in array_items(&message["message"]["content"]) {
            match block["type"].as_str() {
                // Skip the text of an error, because the `result` message repeats it.
                Some("text") if self.error_code.is_some() => {}
                Some("text") if self.has_streamed_text => self.has_streamed_text = false,
                Some("text") => actions.push(ProtocolAction::text(&block["text"])),
                Some("tool_use") => {
                    let call =
                        ProtocolAction::tool_call(&block["id"], &block["name"], &block["input"]);
                    actions.push(call);
                }
                _ => {}
            }
        }
        actions.extend(self.count_message(&message["message"]));
        actions
    }

    /// Handles the `result` message, which ends the turn.
    fn on_result(&mut self, result: &Value) -> Vec<ProtocolAction> {
        if self.cost_request == CostRequest::Open {
            self.cost_request = CostRequest::Outdated;
        }
        let usage = TokenUsage {
            context_used: self.context_used,
            context_size: largest_context_window(result),
            ..self.usage.count_result(result)
        };

        let error_code = self.error_code.take();
        // The subtype alone is not enough, because an API error has the subtype `success` too.
        let is_success = result["is_error"] == false && result["subtype"] == "success";
        let outcome = if is_success {
            self.success_outcome(result, usage.cost_usd)
        } else {
            self.failure_outcome(error_code.as_deref(), failure_reason(result))
        };
        vec![ProtocolAction::tokens(usage), ProtocolAction::EndTurn(outcome)]
    }

    /// Returns the outcome of a turn that Claude Code reports as a success.
    fn success_outcome(&self, result: &Value, cost_usd: Option<f64>) -> TurnOutcome {
        // A command such as `/help` succeeds without calling the model. A skill that runs in a
        // subagent reports no tokens either, but it does have a cost.
        let is_free = cost_usd.is_none_or(|cost| cost == 0.0);
        let has_no_input = sum_fields(&result["usage"], &INPUT_TOKEN_FIELDS) == Some(0);
        if self.may_be_command && has_no_input && is_free {
            return handled_as_command_outcome();
        }
        TurnOutcome::Completed
    }

    fn failure_outcome(&self, error_code: Option<&str>, reason: String) -> TurnOutcome {
        match error_code {
            Some("authentication_failed") => TurnOutcome::NotSignedIn { reason },
            Some("rate_limit" | "billing_error") => {
                TurnOutcome::UsageLimited { reason, resets_at: self.rate_limit_resets_at }
            }
            _ => TurnOutcome::failed(reason),
        }
    }
}

impl Protocol for StreamJson {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Ready]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        self.may_be_command = text.trim_start().starts_with('/');
        self.has_streamed_text = false;
        let message = json!({"type": "user", "message": {"role": "user", "content": text}});
        vec![ProtocolAction::Send(message)]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        let is_from_subagent = message["parent_tool_use_id"].is_string();
        match message["type"].as_str().unwrap_or_default() {
            "control_request" => vec![on_control_request(message)],
            "control_response" => Vec::from_iter(self.on_control_response(&message["response"])),
            // A subagent's messages are not part of the agent's reply, but they do cost tokens. These
            // arms come after `control_request` so that its approval requests are still answered.
            "assistant" if is_from_subagent => {
                let tokens = self.count_message(&message["message"]);
                tokens.into_iter().chain(self.request_cost()).collect()
            }
            _ if is_from_subagent => Vec::new(),
            "system" => self.on_system_message(message),
            "stream_event" => self.on_stream_event(&message["event"]),
            "assistant" => self.on_assistant_message(message),
            "user" => tool_results(&message["message"]["content"]),
            "rate_limit_event" => {
                self.rate_limit_resets_at = rate_limit_reset_time(&message["rate_limit_info"]);
                Vec::new()
            }
            "result" => self.on_result(message),
            _ => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        vec![permission_response(request, &Decision::plain(allow))]
    }

    fn answer_with_reply(
        &mut self,
        request: &Value,
        decision: &Decision,
    ) -> Option<Vec<ProtocolAction>> {
        Some(vec![permission_response(request, decision)])
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        vec![ProtocolAction::Send(json!({
            "type": "control_request",
            "request_id": "interrupt",
            "request": {"subtype": "interrupt"},
        }))]
    }
}

/// Asks for approval if the control request is about using a tool, and rejects any other request.
fn on_control_request(message: &Value) -> ProtocolAction {
    let request = &message["request"];
    if request["subtype"] != "can_use_tool" {
        return control_response(json!({
            "subtype": "error",
            "request_id": message["request_id"],
            "error": "not supported",
        }));
    }
    let details = ["blocked_path", "decision_reason"].map(|name| (name, request[name].clone()));
    ProtocolAction::RequestApproval {
        request: message.clone(),
        tool: string_or_empty(&request["tool_name"]),
        input: with_details(&request["input"], details),
    }
}

fn permission_response(
    request: &Value,
    Decision { is_allowed, reply }: &Decision,
) -> ProtocolAction {
    let mut input = request["request"]["input"].clone();
    if let Some(fields) = input.as_object_mut().filter(|_| !reply.answers.is_empty()) {
        fields.insert("answers".to_owned(), json!(reply.answers));
    }
    let decision = match &reply.reason {
        _ if *is_allowed => json!({"behavior": "allow", "updatedInput": input}),
        Some(reason) => {
            json!({"behavior": "deny", "message": format!("{DENIED_MESSAGE} They say: {reason}")})
        }
        None => json!({"behavior": "deny", "message": DENIED_MESSAGE}),
    };
    control_response(json!({
        "subtype": "success",
        "request_id": request["request_id"],
        "response": decision,
    }))
}

fn control_response(response: Value) -> ProtocolAction {
    ProtocolAction::Send(json!({"type": "control_response", "response": response}))
}

/// Tells the user that Claude Code is retrying a request, or aborts if its login keeps failing.
fn on_api_retry(message: &Value) -> ProtocolAction {
    let attempt = message["attempt"].as_u64().unwrap_or(0);
    if message["error_status"] == HTTP_UNAUTHORIZED && attempt >= MAX_UNAUTHORIZED_ATTEMPTS {
        let reason = "the model's API responded with HTTP 401".to_owned();
        return ProtocolAction::Abort(TurnOutcome::NotSignedIn { reason });
    }
    let error = string_or_empty(&message["error"]);
    ProtocolAction::notice(format!("retrying after an error: {error}"))
}

/// Returns an action for each tool result in the content of a `user` message.
fn tool_results(content: &Value) -> Vec<ProtocolAction> {
    array_items(content)
        .filter(|block| block["type"] == "tool_result")
        .map(|block| {
            let output = content_text(&block["content"]);
            let is_error = block["is_error"] == true;
            ProtocolAction::tool_result(&block["tool_use_id"], output, is_error)
        })
        .collect()
}

/// Returns the time at which a rate limit resets, or `None` if it is not rejecting requests.
fn rate_limit_reset_time(rate_limit: &Value) -> Option<Timestamp> {
    if rate_limit["status"] != "rejected" {
        return None;
    }
    let unix_seconds = rate_limit["resetsAt"].as_i64()?;
    Timestamp::from_second(unix_seconds).ok()
}

/// Returns the largest context window among the models that a `result` message lists.
fn largest_context_window(result: &Value) -> Option<u64> {
    let models = result["modelUsage"].as_object()?;
    models.values().filter_map(|model| model["contextWindow"].as_u64()).max()
}

/// Returns the text of a failed `result` message, or else its first error, or else its subtype.
fn failure_reason(result: &Value) -> String {
    if let Some(text) = result["result"].as_str() {
        return text.to_owned();
    }
    match array_items(&result["errors"]).find_map(Value::as_str) {
        Some(error) => error.to_owned(),
        None => string_or_empty(&result["subtype"]),
    }
}
