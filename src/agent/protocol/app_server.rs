//! The client's side of Codex's app-server protocol, in which a conversation is called a thread.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::json_rpc::{self, IncomingMessage, JsonRpc};
use super::{
    Protocol, ProtocolAction, content_text, questions_input, string_or_empty, with_details,
};
use crate::agent::options::DriverOptions;
use crate::agent::probe::array_items;
use crate::model::approval::{Decision, QUESTION_TOOL};
use crate::model::event::{TokenUsage, TurnOutcome};
use crate::model::session::ApprovalPolicy;

/// The method of the request with which Codex asks its user questions.
const QUESTIONS_METHOD: &str = "item/tool/requestUserInput";

/// The fields of an approval request that only serve the protocol, and are hidden from the user.
const PROTOCOL_FIELDS: [&str; 11] = [
    "kind",
    "threadId",
    "turnId",
    "itemId",
    "approvalId",
    "startedAtMs",
    "environmentId",
    "commandActions",
    "availableDecisions",
    "proposedExecpolicyAmendment",
    "proposedNetworkPolicyAmendments",
];

/// The state of a conversation with Codex.
pub struct CodexAppServer {
    options: DriverOptions,
    rpc: JsonRpc,
    /// The id of the conversation's thread, which is null until the thread is open.
    thread_id: Value,
    /// The id of the running turn, once Codex has reported it.
    turn_id: Option<Value>,
    /// Whether the turn has been cancelled. The interrupt can be sent only once `turn_id` is known.
    is_cancel_requested: bool,
    /// The changes that each unfinished edit would make, keyed by its item's id. They are kept
    /// because the request to approve an edit gives only that id.
    pending_edits: BTreeMap<String, Value>,
    /// Whether the text of the current message has already been emitted as deltas.
    has_streamed_text: bool,
    /// The time at which the account's exhausted quota resets, if one is exhausted.
    quota_resets_at: Option<Timestamp>,
}

impl CodexAppServer {
    /// Creates the protocol for one conversation.
    pub fn start(options: &DriverOptions) -> Box<dyn Protocol> {
        Box::new(Self {
            options: options.clone(),
            rpc: JsonRpc::default(),
            thread_id: Value::Null,
            turn_id: None,
            is_cancel_requested: false,
            pending_edits: BTreeMap::new(),
            has_streamed_text: false,
            quota_resets_at: None,
        })
    }

    /// Returns the request that starts a new thread or resumes an existing one.
    fn open_thread(&mut self) -> ProtocolAction {
        // The `untrusted` policy asks before everything but harmless reads.
        let mut params = json!({
            "cwd": self.options.working_dir.to_string_lossy(),
            "model": self.options.model.model,
            "approvalPolicy": "untrusted",
            "approvalsReviewer": "user",
        });
        // Codex runs even an approved command in its own sandbox, which is read-only by default,
        // and tries again outside it only if the command fails at once. So `make test` could
        // never pass. Where a person approves, that person's own setting stays in force.
        if self.options.approval == ApprovalPolicy::AllowAll {
            params["sandbox"] = json!("danger-full-access");
        }
        // Without this setting, Codex may ask questions only in its plan mode.
        if self.options.can_ask_user {
            params["config"] = json!({"features.default_mode_request_user_input": true});
        }
        let Some(resume_id) = &self.options.resume_id else {
            params["ephemeral"] = json!(self.options.ephemeral);
            return self.rpc.request("thread/start", params);
        };
        params["threadId"] = json!(resume_id);
        params["excludeTurns"] = json!(true);
        self.rpc.request("thread/resume", params)
    }

    /// Interrupts the turn if it has been cancelled and its id is known.
    fn interrupt_if_cancelled(&mut self) -> Vec<ProtocolAction> {
        if self.is_cancel_requested
            && let Some(turn_id) = &self.turn_id
        {
            let params = json!({"threadId": self.thread_id, "turnId": turn_id});
            return vec![self.rpc.request("turn/interrupt", params)];
        }
        Vec::new()
    }

    /// Remembers the changes of a file edit until its item completes.
    fn track_edit(&mut self, method: &str, item: &Value) {
        if method == "item/completed" {
            self.pending_edits.remove(&string_or_empty(&item["id"]));
        } else if item["type"] == "fileChange" {
            self.pending_edits.insert(string_or_empty(&item["id"]), item["changes"].clone());
        }
    }

    fn on_notification(&mut self, method: &str, params: &Value) -> Vec<ProtocolAction> {
        let item = &params["item"];
        self.track_edit(method, item);
        if method == "account/rateLimits/updated" {
            self.quota_resets_at = exhausted_quota_reset_time(&params["rateLimits"]);
        }
        let is_own_thread = params["threadId"] == self.thread_id;
        if method == "thread/tokenUsage/updated" && self.turn_id.is_some() {
            return vec![ProtocolAction::tokens(parse_token_usage(
                &params["tokenUsage"],
                is_own_thread,
            ))];
        }
        // Only the tokens of a subagent's thread count. Its turns start and complete on their own.
        if !is_own_thread {
            return Vec::new();
        }

        let item_type = item["type"].as_str().unwrap_or_default();
        let is_tool_call = matches!(item_type, "commandExecution" | "fileChange" | "mcpToolCall");
        match method {
            "turn/started" => {
                self.turn_id = Some(params["turn"]["id"].clone());
                self.interrupt_if_cancelled()
            }
            "item/agentMessage/delta" => {
                self.has_streamed_text = true;
                vec![ProtocolAction::text(&params["delta"])]
            }
            "item/reasoning/summaryTextDelta" => vec![ProtocolAction::thinking(&params["delta"])],
            "item/completed" if item_type == "agentMessage" => {
                if self.has_streamed_text {
                    self.has_streamed_text = false;
                    return Vec::new();
                }
                vec![ProtocolAction::text(&item["text"])]
            }
            "item/started" if is_tool_call => {
                let (name, input) = tool_name_and_input(item);
                vec![ProtocolAction::tool_call(&item["id"], &Value::from(name), &input)]
            }
            "item/completed" if is_tool_call => {
                let is_error = item["status"] != "completed";
                vec![ProtocolAction::tool_result(&item["id"], tool_output(item), is_error)]
            }

            "error" if params["willRetry"] == true => {
                vec![ProtocolAction::notice(string_or_empty(&params["error"]["message"]))]
            }
            "turn/completed" => {
                self.turn_id = None;
                vec![ProtocolAction::EndTurn(turn_outcome(&params["turn"], self.quota_resets_at))]
            }
            _ => Vec::new(),
        }
    }

    /// Turns a request from Codex into a request for approval, or rejects it if its method is
    /// unknown. `request` is the whole message, including its id.
    fn on_request(&self, request: &Value, method: &str, params: &Value) -> ProtocolAction {
        let request_approval = |tool: &str, input: Value| ProtocolAction::RequestApproval {
            request: request.clone(),
            tool: tool.to_owned(),
            input,
        };
        match method {
            "item/commandExecution/requestApproval" => {
                request_approval("shell", with_details(&Value::Null, approval_details(params)))
            }
            "item/fileChange/requestApproval" => {
                let unknown_changes = json!("Codex has not said what it would change");
                let item_id = string_or_empty(&params["itemId"]);
                let changes = self.pending_edits.get(&item_id).unwrap_or(&unknown_changes);
                request_approval("edit", with_details(changes, approval_details(params)))
            }
            "item/permissions/requestApproval" => {
                let input = with_details(&Value::Null, approval_details(params));
                request_approval("permissions", input)
            }
            "mcpServer/elicitation/request" => {
                let question = string_or_empty(&params["message"]);
                request_approval(&question, params["_meta"]["tool_params"].clone())
            }
            QUESTIONS_METHOD if self.options.can_ask_user => {
                request_approval(QUESTION_TOOL, questions_input(&params["questions"]))
            }
            _ => json_rpc::reply_method_not_found(request),
        }
    }
}

impl Protocol for CodexAppServer {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        let client_info = json!({"name": "cyborgy", "version": env!("CARGO_PKG_VERSION")});
        vec![self.rpc.request("initialize", json!({"clientInfo": client_info}))]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        self.is_cancel_requested = false;
        // Codex calls the thinking level "effort".
        let effort = self.options.thinking.map(|level| level.name("none"));
        let params = json!({
            "threadId": self.thread_id,
            "effort": effort,
            "input": [{"type": "text", "text": text}],
        });
        vec![self.rpc.request("turn/start", params)]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        match self.rpc.classify(message) {
            IncomingMessage::Response("turn/start", Err(error)) => {
                vec![ProtocolAction::EndTurn(TurnOutcome::classify_error(error))]
            }
            IncomingMessage::Response("turn/start" | "turn/interrupt", _) => Vec::new(),
            // Every other request is part of the handshake, which Codex cannot work without.
            IncomingMessage::Response(_, Err(error)) => {
                vec![ProtocolAction::Abort(TurnOutcome::classify_error(error))]
            }
            IncomingMessage::Response("initialize", Ok(_)) => {
                vec![json_rpc::notify("initialized", Value::Null), self.open_thread()]
            }
            // This is the response to `thread/start` or `thread/resume`.
            IncomingMessage::Response(_, Ok(result)) => {
                self.thread_id = result["thread"]["id"].clone();
                vec![ProtocolAction::conversation(&self.thread_id), ProtocolAction::Ready]
            }
            IncomingMessage::Notification(method, params) => self.on_notification(method, params),
            IncomingMessage::Request(method, params) => {
                vec![self.on_request(message, method, params)]
            }
            IncomingMessage::Other => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        let decision = if allow { "accept" } else { "decline" };
        let result = match request["method"].as_str() {
            Some("mcpServer/elicitation/request") => json!({"action": decision, "content": {}}),
            // The reply lists the permissions that are granted, so an empty one is a denial.
            Some("item/permissions/requestApproval") if allow => {
                json!({"permissions": request["params"]["permissions"]})
            }
            Some("item/permissions/requestApproval") => json!({"permissions": {}}),
            Some(QUESTIONS_METHOD) => json!({"answers": {}}),
            _ => json!({"decision": decision}),
        };
        vec![json_rpc::reply(request, result)]
    }

    fn answer_with_reply(
        &mut self,
        request: &Value,
        decision: &Decision,
    ) -> Option<Vec<ProtocolAction>> {
        if request["method"] != QUESTIONS_METHOD || !decision.is_allowed {
            return None;
        }
        let mut answers = Map::new();
        for question in array_items(&request["params"]["questions"]) {
            let text = string_or_empty(&question["question"]);
            if let Some(answer) = decision.reply.answers.get(&text) {
                answers.insert(string_or_empty(&question["id"]), json!({"answers": [answer]}));
            }
        }
        Some(vec![json_rpc::reply(request, json!({"answers": answers}))])
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        self.is_cancel_requested = true;
        self.interrupt_if_cancelled()
    }
}

/// Returns the fields of an approval request that are shown to the user.
///
/// Only the [`PROTOCOL_FIELDS`] are left out. A field that a later version of Codex adds is
/// therefore shown too, as it may affect what the request does.
fn approval_details(params: &Value) -> Vec<(&str, Value)> {
    let mut details = Vec::new();
    if let Some(fields) = params.as_object() {
        for (name, value) in fields {
            if !PROTOCOL_FIELDS.contains(&name.as_str()) {
                details.push((name.as_str(), value.clone()));
            }
        }
    }
    // A `reason` field is the only sign that Codex wants to run a command outside its sandbox.
    if params["reason"].is_string() && params["command"].is_string() {
        details.push(("escalation", json!("it may run outside Codex's sandbox")));
    }
    details
}

/// Returns the tool name and the input for an item that is a command, a file edit or an MCP call.
fn tool_name_and_input(item: &Value) -> (String, Value) {
    match item["type"].as_str() {
        Some("commandExecution") => {
            ("shell".to_owned(), json!({"command": item["command"], "cwd": item["cwd"]}))
        }
        Some("fileChange") => ("edit".to_owned(), item["changes"].clone()),
        _ => {
            let server = string_or_empty(&item["server"]);
            let tool = string_or_empty(&item["tool"]);
            (format!("{server}/{tool}"), item["arguments"].clone())
        }
    }
}

/// Returns the item's command output, MCP result and error message as one text. Missing parts are
/// left out.
fn tool_output(item: &Value) -> String {
    let command_output = content_text(&item["aggregatedOutput"]);
    let mcp_result = content_text(&item["result"]["content"]);
    let error_message = content_text(&item["error"]["message"]);
    [command_output, mcp_result, error_message].concat()
}

/// Reads the token counts of the latest model request from a thread's `tokenUsage`.
fn parse_token_usage(usage: &Value, is_own_thread: bool) -> TokenUsage {
    let last_request = &usage["last"];
    let mut tokens = TokenUsage {
        input: last_request["inputTokens"].as_u64(),
        output: last_request["outputTokens"].as_u64(),
        ..TokenUsage::default()
    };
    if is_own_thread {
        tokens.context_used = last_request["totalTokens"].as_u64();
        tokens.context_size = usage["modelContextWindow"].as_u64();
    }
    tokens
}

/// Returns the time by which every exhausted window of the account's quota has reset.
fn exhausted_quota_reset_time(rate_limits: &Value) -> Option<Timestamp> {
    [&rate_limits["primary"], &rate_limits["secondary"]]
        .into_iter()
        .filter(|window| window["usedPercent"].as_f64().is_some_and(|percent| percent >= 100.0))
        .filter_map(|window| Timestamp::from_second(window["resetsAt"].as_i64()?).ok())
        .max()
}

fn turn_outcome(turn: &Value, quota_resets_at: Option<Timestamp>) -> TurnOutcome {
    match turn["status"].as_str() {
        Some("completed") => TurnOutcome::Completed,
        Some("interrupted") => TurnOutcome::Cancelled,
        _ => error_outcome(&turn["error"], quota_resets_at),
    }
}

fn error_outcome(error: &Value, quota_resets_at: Option<Timestamp>) -> TurnOutcome {
    let reason = string_or_empty(&error["message"]);
    match error["codexErrorInfo"].as_str() {
        Some("unauthorized") => TurnOutcome::NotSignedIn { reason },
        Some(code) if code.ends_with("LimitExceeded") => {
            TurnOutcome::UsageLimited { reason, resets_at: quota_resets_at }
        }
        _ => TurnOutcome::classify_error(reason),
    }
}
