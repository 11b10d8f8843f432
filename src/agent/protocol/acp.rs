//! The client's side of the Agent Client Protocol (ACP), version 1.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::acp_usage::{TokenReports, UsageTracker};
use super::json_rpc::{self, IncomingMessage, JsonRpc};
use super::{
    Protocol, ProtocolAction, content_text, handled_as_command_outcome, string_or_empty,
    with_details,
};
use crate::agent::options::DriverOptions;
use crate::agent::probe::array_items;
use crate::model::approval::Decision;
use crate::model::event::TurnOutcome;
use crate::model::session::ApprovalPolicy;

const PROTOCOL_VERSION: u64 = 1;

/// The modes in which an agent acts without asking for approval. Each entry has a substring of the
/// mode's id, and a description of what the agent does in that mode.
const AUTO_APPROVE_MODES: [(&str, &str); 6] = [
    ("yolo", "uses every tool"),
    ("bypass", "uses every tool"),
    ("dangerous", "uses every tool"),
    ("autopilot", "uses every tool"),
    ("autoedit", "edits files"),
    ("accept-edits", "edits files"),
];

/// The kinds of tool call that change files.
const FILE_CHANGING_KINDS: [&str; 3] = ["edit", "delete", "move"];

/// The first characters that make an agent treat a prompt as a command. An agent may discard a
/// command that it does not know.
const COMMAND_PREFIXES: [char; 2] = ['/', '$'];
/// The prefix of Spec Kit's commands. Pipelines send these on purpose, so they are not escaped.
const SPECKIT_COMMAND_PREFIX: &str = "/speckit";

/// The ways in which one agent extends the protocol or departs from it.
#[derive(Clone, Copy)]
pub struct AcpDialect {
    /// A function that builds the `_meta` parameter of the request that opens a session.
    pub session_meta: fn(&DriverOptions) -> Value,
    /// A function that is given the method and parameters of each request from the agent. It
    /// returns the result to reply with if the request should not reach the user.
    pub auto_reply: fn(&str, &Value) -> Option<Value>,
    /// A function that is given a request of the agent's own. If that is a question or a plan for
    /// the user, it returns the tool and the input to show.
    pub read_user_request: fn(&Value) -> Option<(&'static str, Value)>,
    /// A function that returns the result for such a request, or `None` for any other request.
    pub answer_user_request: fn(&Value, &Decision) -> Option<Value>,
    /// Whether a tool call's input may arrive just after its permission request, in the update that
    /// says that the call has started.
    pub sends_tool_input_late: bool,
    /// The notification that says that the MCP servers have started, for an agent that would begin
    /// a turn without the tools of a slow one.
    pub servers_ready_notification: Option<&'static str>,
    pub token_reports: TokenReports,
}

impl AcpDialect {
    /// The dialect of an agent that needs no special handling.
    pub const STANDARD: Self = Self {
        session_meta: |_| json!({}),
        auto_reply: |_, _| None,
        read_user_request: |_| None,
        answer_user_request: |_, _| None,
        sends_tool_input_late: false,
        servers_ready_notification: None,
        token_reports: TokenReports::TurnTotal,
    };
}

/// The state of a conversation with an agent that speaks ACP.
pub struct Acp {
    dialect: AcpDialect,
    options: DriverOptions,
    rpc: JsonRpc,
    /// The session's id, once it is open. It is `None` while the agent replays the history of a
    /// resumed conversation, so those updates are not mistaken for part of the turn.
    session_id: Option<Value>,
    /// The notification that has yet to arrive before the first prompt may be sent.
    awaited_notification: Option<&'static str>,
    /// The known fields of each unfinished tool call, keyed by the call's id. They are kept because
    /// a permission request may refer to a call without repeating them. The extra field `announced`
    /// is set once the call's event has been emitted.
    tool_calls: BTreeMap<String, Value>,
    /// The permission requests that wait for their tool call's input, keyed by the call's id.
    deferred_requests: BTreeMap<String, Vec<Value>>,
    /// Whether a tool call was denied and the agent has sent no text since. Some agents end the
    /// turn as soon as a call is denied.
    is_silent_since_denial: bool,
    /// Whether the prompt is a command, and the agent has sent no text, thought or tool call since.
    is_command_unanswered: bool,
    usage: UsageTracker,
}

impl Acp {
    /// Creates the protocol for an agent that speaks standard ACP.
    pub fn start(options: &DriverOptions) -> Box<dyn Protocol> {
        Self::start_with_dialect(options, AcpDialect::STANDARD)
    }

    /// Creates the protocol for an agent that speaks the given `dialect`.
    pub fn start_with_dialect(options: &DriverOptions, dialect: AcpDialect) -> Box<dyn Protocol> {
        let awaited_notification =
            dialect.servers_ready_notification.filter(|_| options.has_third_party_servers);
        Box::new(Self {
            dialect,
            options: options.clone(),
            rpc: JsonRpc::default(),
            session_id: None,
            awaited_notification,
            tool_calls: BTreeMap::new(),
            deferred_requests: BTreeMap::new(),
            is_silent_since_denial: false,
            is_command_unanswered: false,
            usage: UsageTracker::new(dialect.token_reports, options.spent_usd),
        })
    }

    /// Checks the result of `initialize`, and then asks the agent to create or load a session.
    fn on_initialized(&mut self, result: &Value) -> ProtocolAction {
        if let Some(version) = result["protocolVersion"].as_u64()
            && version != PROTOCOL_VERSION
        {
            let reason = format!("it speaks ACP {version}, and Cyborgy only {PROTOCOL_VERSION}");
            return ProtocolAction::Abort(TurnOutcome::failed_with_hint(&reason, "upgrade both"));
        }
        let can_resume = result["agentCapabilities"]["loadSession"] == true;
        if self.options.resume_id.is_some() && !can_resume {
            let version = result["agentInfo"]["version"].as_str().unwrap_or("that is installed");
            let reason = format!("the version {version} cannot continue a conversation");
            let hint = "upgrade it, or start a new one";
            return ProtocolAction::Abort(TurnOutcome::failed_with_hint(&reason, hint));
        }

        let mut params = json!({
            "cwd": self.options.working_dir.to_string_lossy(),
            "mcpServers": self.options.mcp_servers,
            "_meta": (self.dialect.session_meta)(&self.options),
        });
        let Some(resume_id) = &self.options.resume_id else {
            return self.rpc.request("session/new", params);
        };
        params["sessionId"] = json!(resume_id);
        self.rpc.request("session/load", params)
    }

    /// Handles the result of `session/new` or `session/load`. Aborts if the user wants to approve
    /// tool calls, but the session is in a mode that would not ask.
    fn on_session_opened(&mut self, result: &Value) -> Vec<ProtocolAction> {
        let mode = string_or_empty(&result["modes"]["currentModeId"]).to_lowercase();
        if self.options.approval == ApprovalPolicy::Ask
            && let Some((_, behavior)) =
                AUTO_APPROVE_MODES.iter().find(|(name, _)| mode.contains(name))
        {
            let reason = format!(
                "in its mode `{mode}` it {behavior} without asking, so you could not approve that"
            );
            let hint = "to allow that and every other tool, start it with `--approve all`; or use \
                        another agent";
            return vec![ProtocolAction::Abort(TurnOutcome::failed_with_hint(&reason, hint))];
        }

        let session_id = match &self.options.resume_id {
            Some(resume_id) => json!(resume_id),
            None => result["sessionId"].clone(),
        };
        let mut actions = vec![ProtocolAction::conversation(&session_id)];
        self.session_id = Some(session_id);
        actions.extend(self.ready_action());
        actions
    }

    /// Returns the action that lets the first prompt be sent, unless something is still awaited.
    fn ready_action(&self) -> Option<ProtocolAction> {
        let is_ready = self.session_id.is_some() && self.awaited_notification.is_none();
        is_ready.then_some(ProtocolAction::Ready)
    }

    /// Ends the turn. `result` is the result of `session/prompt`, or null if that request failed.
    fn end_turn(&mut self, result: &Value, outcome: TurnOutcome) -> Vec<ProtocolAction> {
        let mut actions =
            Vec::from_iter(self.usage.on_turn_end(result).map(ProtocolAction::tokens));
        actions.push(ProtocolAction::EndTurn(outcome));
        actions
    }

    /// Translates a `session/update` notification into events.
    fn on_session_update(&mut self, update: &Value) -> Vec<ProtocolAction> {
        let kind = update["sessionUpdate"].as_str().unwrap_or_default();
        if kind.starts_with("agent_") || kind.starts_with("tool_call") {
            self.is_command_unanswered = false;
        }
        match kind {
            "agent_message_chunk" => {
                self.is_silent_since_denial = false;
                vec![ProtocolAction::text(&update["content"]["text"])]
            }
            "agent_thought_chunk" => vec![ProtocolAction::thinking(&update["content"]["text"])],
            "tool_call" | "tool_call_update" => self.on_tool_call_update(update),
            "usage_update" => vec![ProtocolAction::tokens(self.usage.on_usage_update(update))],
            _ => Vec::new(),
        }
    }

    /// Handles an update to a tool call. Depending on how far the call has come, this announces it,
    /// passes on the permission requests that were waiting for its input, and emits its result.
    fn on_tool_call_update(&mut self, update: &Value) -> Vec<ProtocolAction> {
        let call_id = string_or_empty(&update["toolCallId"]);
        let status = &update["status"];
        let mut actions = Vec::new();

        let announcement = self.merge_and_announce(update);
        let is_input_known = announcement.is_some() || status != "pending";
        if let Some(announcement) = announcement {
            actions.push(announcement);
        }
        if is_input_known && let Some(requests) = self.deferred_requests.remove(&call_id) {
            actions.extend(requests.iter().map(|request| self.approval_action(request)));
        }
        if status == "completed" || status == "failed" {
            let output = tool_output(update);
            let is_error = status == "failed";
            actions.push(ProtocolAction::tool_result(&update["toolCallId"], output, is_error));
            self.tool_calls.remove(&call_id);
        }
        actions
    }

    /// Merges the fields of `update` into the record of its tool call, and returns that record.
    fn merge_tool_call(&mut self, update: &Value) -> &mut Value {
        let call_id = string_or_empty(&update["toolCallId"]);
        let call = self.tool_calls.entry(call_id).or_insert(json!({}));
        for key in ["title", "content", "locations"] {
            if !update[key].is_null() {
                call[key] = update[key].clone();
            }
        }
        // Inputs are merged field by field, because OpenCode's permission request has only part of
        // the input, or none of it.
        match (&mut call["rawInput"], &update["rawInput"]) {
            (_, Value::Null) => {}
            (Value::Object(fields), Value::Object(new_fields)) => fields.extend(new_fields.clone()),
            (input, new_input) => *input = new_input.clone(),
        }
        call
    }

    /// Merges `update` into its tool call, and returns the action that announces the call by
    /// emitting its event. A call is announced once, as soon as it has an input or is no longer
    /// pending. Returns `None` for every other update.
    fn merge_and_announce(&mut self, update: &Value) -> Option<ProtocolAction> {
        let call = self.merge_tool_call(update);
        if is_announced(call) {
            return None;
        }
        // OpenCode reports a call before the model has written the call's input. A `cwd` field
        // alone does not count as input.
        let has_input =
            call["rawInput"].as_object().is_some_and(|input| input.keys().any(|key| key != "cwd"));
        if !has_input && update["status"] == "pending" {
            return None;
        }
        call["announced"] = json!(true);
        Some(ProtocolAction::tool_call(&update["toolCallId"], &call["title"], &call["rawInput"]))
    }

    /// Handles a request from the agent. `request` is the whole message, including its id.
    fn on_request(&mut self, request: &Value, method: &str, params: &Value) -> Vec<ProtocolAction> {
        if let Some(result) = (self.dialect.auto_reply)(method, params) {
            return vec![json_rpc::reply(request, result)];
        }
        if self.options.can_ask_user
            && let Some((tool, input)) = (self.dialect.read_user_request)(request)
        {
            let tool = tool.to_owned();
            return vec![ProtocolAction::RequestApproval { request: request.clone(), tool, input }];
        }
        if method != "session/request_permission" {
            return vec![json_rpc::reply_method_not_found(request)];
        }
        if let Some(path) = self.find_read_only_path(&params["toolCall"]) {
            let allow = false;
            return vec![
                ProtocolAction::notice(format!("refused a change to {path}, which is read-only")),
                json_rpc::reply(request, permission_response(params, allow)),
            ];
        }
        self.on_permission_request(request)
    }

    /// Asks for approval of a tool call, or defers the request until the call's input arrives.
    fn on_permission_request(&mut self, request: &Value) -> Vec<ProtocolAction> {
        let call = &request["params"]["toolCall"];
        let call_id = string_or_empty(&call["toolCallId"]);
        let lacks_input = self.tool_calls.get(&call_id).is_some_and(|known| !is_announced(known));
        if self.dialect.sends_tool_input_late && lacks_input {
            self.merge_tool_call(call);
            self.deferred_requests.entry(call_id).or_default().push(request.clone());
            return Vec::new();
        }

        let mut actions = Vec::new();
        if let Some(announcement) = self.merge_and_announce(call) {
            actions.push(announcement);
        }
        actions.push(self.approval_action(request));
        actions
    }

    /// Returns the action that asks for approval of `request`, with all that is known of its call.
    fn approval_action(&self, request: &Value) -> ProtocolAction {
        let call_id = string_or_empty(&request["params"]["toolCall"]["toolCallId"]);
        let call = self.tool_calls.get(&call_id).unwrap_or(&Value::Null);
        ProtocolAction::RequestApproval {
            request: request.clone(),
            tool: string_or_empty(&call["title"]),
            input: approval_input(call),
        }
    }

    /// Returns the first path that `call` would change and that the tool hook marks as read-only.
    fn find_read_only_path<'a>(&self, call: &'a Value) -> Option<&'a str> {
        let hook = self.options.hook.as_ref()?;
        let changes_files = FILE_CHANGING_KINDS.iter().any(|kind| call["kind"] == *kind);
        if !changes_files {
            return None;
        }
        array_items(&call["locations"])
            .filter_map(|location| location["path"].as_str())
            .find(|path| (hook.is_read_only)(&self.options.working_dir.join(path)))
    }

    fn turn_outcome(&self, stop_reason: &Value) -> TurnOutcome {
        match stop_reason.as_str() {
            Some("end_turn" | "cancelled") if self.is_silent_since_denial => {
                super::stopped_at_denial_outcome()
            }
            Some("end_turn") if self.is_command_unanswered => handled_as_command_outcome(),
            Some("end_turn") => TurnOutcome::Completed,
            Some("cancelled") => TurnOutcome::Cancelled,
            _ => TurnOutcome::failed(format!("it stopped early: {stop_reason}")),
        }
    }
}

impl Protocol for Acp {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        let params = json!({"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": {}});
        vec![self.rpc.request("initialize", params)]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        self.is_silent_since_denial = false;
        let mut preface = self.options.preface.take();
        if self.options.resume_id.is_some() {
            // A resumed conversation got the preface with its first prompt.
            preface = None;
        }

        let trimmed = text.trim_start();
        let is_intended_command = preface.is_none() && trimmed.starts_with(SPECKIT_COMMAND_PREFIX);
        self.is_command_unanswered = is_intended_command;
        let text = if let Some(preface) = preface {
            format!("<instructions>\n{preface}\n</instructions>\n\n{text}")
        } else if trimmed.starts_with(COMMAND_PREFIXES) && !is_intended_command {
            // The leading word keeps the agent from treating the prompt as a command.
            format!("Request: {text}")
        } else {
            text.to_owned()
        };

        let params = json!({
            "sessionId": self.session_id,
            "prompt": [{"type": "text", "text": text}],
        });
        vec![self.rpc.request("session/prompt", params)]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        match self.rpc.classify(message) {
            IncomingMessage::Response("session/prompt", Ok(result)) => {
                let outcome = self.turn_outcome(&result["stopReason"]);
                self.end_turn(result, outcome)
            }
            IncomingMessage::Response("session/prompt", Err(error)) => {
                self.end_turn(&Value::Null, TurnOutcome::classify_error(error))
            }
            // Every other request is part of the handshake, which the agent cannot work without.
            IncomingMessage::Response(_, Err(error)) => {
                vec![ProtocolAction::Abort(TurnOutcome::classify_error(error))]
            }
            IncomingMessage::Response("initialize", Ok(result)) => {
                vec![self.on_initialized(result)]
            }
            IncomingMessage::Response(_, Ok(result)) => self.on_session_opened(result),
            IncomingMessage::Notification(method, _)
                if self.awaited_notification == Some(method) =>
            {
                self.awaited_notification = None;
                Vec::from_iter(self.ready_action())
            }
            IncomingMessage::Notification("session/update", params)
                if self.session_id.as_ref() == Some(&params["sessionId"]) =>
            {
                self.on_session_update(&params["update"])
            }
            // A subagent has a session of its own, whose tokens count too.
            IncomingMessage::Notification(_, params) if self.session_id.is_some() => {
                let usage = self.usage.on_extension_update(&params["update"]);
                Vec::from_iter(usage.map(ProtocolAction::tokens))
            }
            IncomingMessage::Request(method, params) => self.on_request(message, method, params),
            IncomingMessage::Notification(..) | IncomingMessage::Other => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        if !allow {
            self.is_silent_since_denial = true;
        }
        let result = (self.dialect.answer_user_request)(request, &Decision::plain(allow))
            .unwrap_or_else(|| permission_response(&request["params"], allow));
        vec![json_rpc::reply(request, result)]
    }

    fn answer_with_reply(
        &mut self,
        request: &Value,
        decision: &Decision,
    ) -> Option<Vec<ProtocolAction>> {
        // The driver passes the reason for a denial on, in the same way for every kind of request.
        if !decision.is_allowed {
            return None;
        }
        let result = (self.dialect.answer_user_request)(request, decision)?;
        Some(vec![json_rpc::reply(request, result)])
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        vec![json_rpc::notify("session/cancel", json!({"sessionId": self.session_id}))]
    }
}

/// Returns whether the event for a recorded tool call has been emitted.
fn is_announced(call: &Value) -> bool {
    !call["announced"].is_null()
}

/// Returns the text of a finished tool call's content, or else its raw output as JSON.
fn tool_output(update: &Value) -> String {
    let text = content_text(&update["content"]);
    if !text.is_empty() {
        return text;
    }
    update.get("rawOutput").map(Value::to_string).unwrap_or_default()
}

/// Returns what the user is shown when asked to approve `call`: its input, paths, text and diffs.
/// The input alone is not enough, because Gemini sends only content.
fn approval_input(call: &Value) -> Value {
    let paths = array_items(&call["locations"]).map(|location| location["path"].clone()).collect();

    let text = content_text(&call["content"]);
    let text = if text.is_empty() { Value::Null } else { Value::String(text) };

    let input_has_diff = !call["rawInput"]["diff"].is_null();
    let changes = if input_has_diff { Vec::new() } else { file_changes(&call["content"]) };

    let details =
        [("paths", array_or_null(paths)), ("details", text), ("changes", array_or_null(changes))];
    with_details(&call["rawInput"], details)
}

/// Returns the path, old text and new text of each diff in a tool call's content.
fn file_changes(content: &Value) -> Vec<Value> {
    array_items(content)
        .filter(|block| block["type"] == "diff")
        .map(|diff| json!({"path": diff["path"], "old": diff["oldText"], "new": diff["newText"]}))
        .collect()
}

fn array_or_null(items: Vec<Value>) -> Value {
    if items.is_empty() { Value::Null } else { Value::Array(items) }
}

/// Turns a completed turn into a failure if its last text is an error message. Some agents send
/// their model's error as ordinary text, and then report that the turn ended normally.
pub fn reclassify_trailing_error(outcome: TurnOutcome, last_text: &str) -> TurnOutcome {
    if outcome == TurnOutcome::Completed
        && let Some(reason) = last_text.trim_start().strip_prefix("Error: ")
        && !reason.trim().is_empty()
    {
        return TurnOutcome::classify_error(reason.trim());
    }
    outcome
}

/// Builds the result that allows or denies a permission request with the given `params`.
///
/// It never selects an `always` option, which would change the user's settings. If the agent offers
/// no matching one-time option, the request is cancelled.
pub fn permission_response(params: &Value, allow: bool) -> Value {
    let kind = if allow { "allow_once" } else { "reject_once" };
    match array_items(&params["options"]).find(|option| option["kind"] == kind) {
        Some(option) => json!({"outcome": {"outcome": "selected", "optionId": option["optionId"]}}),
        None => json!({"outcome": {"outcome": "cancelled"}}),
    }
}
