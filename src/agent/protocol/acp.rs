//! The client's side of the Agent Client Protocol, version 1.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::json_rpc::{self, IncomingMessage, JsonRpc};
use super::{
    Protocol, ProtocolAction, content_text, handled_as_command_outcome, string_or_empty,
    with_details,
};
use crate::agent::driver::{ApprovalPolicy, DriverOptions};
use crate::agent::probe::array_items;
use crate::model::event::{Event, TokenUsage, TurnOutcome};

const PROTOCOL_VERSION: u64 = 1;

/// Parts of the names of modes in which an agent acts without asking, each with what it then does.
const UNASKING_MODES: [(&str, &str); 6] = [
    ("yolo", "uses every tool"),
    ("bypass", "uses every tool"),
    ("dangerous", "uses every tool"),
    ("autopilot", "uses every tool"),
    ("autoedit", "edits files"),
    ("accept-edits", "edits files"),
];

/// Agents take a prompt that starts with one of these for a command, and may drop one that they do not know.
const COMMAND_MARKS: [char; 2] = ['/', '$'];
/// Pipelines start prompts with Spec Kit's commands on purpose.
const WANTED_COMMANDS: &str = "/speckit";

/// What one agent adds to the protocol.
#[derive(Clone, Copy)]
pub struct AcpDialect {
    /// The `_meta` of a session.
    pub session_meta: fn(&DriverOptions) -> Value,
    /// Answers a request, by method and parameters, that is not for the user.
    pub auto_reply: fn(&str, &Value) -> Option<Value>,
    /// Whether a call's input may arrive just after its request for permission, as the call starts.
    pub sends_tool_input_late: bool,
}

impl AcpDialect {
    pub const STANDARD: Self =
        Self { session_meta: |_| json!({}), auto_reply: |_, _| None, sends_tool_input_late: false };
}

pub struct Acp {
    dialect: AcpDialect,
    options: DriverOptions,
    rpc: JsonRpc,
    /// `None` while an old conversation is replayed to us, which is no part of the turn.
    session: Option<Value>,
    /// The calls that have begun, as a request for approval may only refer to one.
    calls: BTreeMap<String, Value>,
    /// The requests for permission that wait for their call's input, by the call's id.
    early_requests: BTreeMap<String, Vec<Value>>,
    /// Whether a tool was denied, and the agent has said nothing since. Some stop there.
    was_denied: bool,
    /// Whether the prompt is a command, and the agent has said and done nothing since.
    is_command_unanswered: bool,
}

impl Acp {
    pub fn start(options: &DriverOptions) -> Box<dyn Protocol> {
        Self::start_with_dialect(options, AcpDialect::STANDARD)
    }

    pub fn start_with_dialect(options: &DriverOptions, dialect: AcpDialect) -> Box<dyn Protocol> {
        let (options, rpc) = (options.clone(), JsonRpc::default());
        Box::new(Self {
            dialect,
            options,
            rpc,
            session: None,
            calls: BTreeMap::new(),
            early_requests: BTreeMap::new(),
            was_denied: false,
            is_command_unanswered: false,
        })
    }

    /// `agent` is the answer to `initialize`.
    fn open_session(&mut self, agent: &Value) -> ProtocolAction {
        if let Some(version) =
            agent["protocolVersion"].as_u64().filter(|version| *version != PROTOCOL_VERSION)
        {
            let reason = format!("it speaks ACP {version}, and Cyborgy only {PROTOCOL_VERSION}");
            return ProtocolAction::Abort(TurnOutcome::failed_with_hint(&reason, "upgrade both"));
        }
        if self.options.resume_id.is_some() && agent["agentCapabilities"]["loadSession"] != true {
            let version = agent["agentInfo"]["version"].as_str().unwrap_or("that is installed");
            let reason = format!("the version {version} cannot continue a conversation");
            return ProtocolAction::Abort(TurnOutcome::failed_with_hint(
                &reason,
                "upgrade it, or start a new one",
            ));
        }
        let servers = Vec::from_iter(self.options.mcp_server.clone());
        let mut params =
            json!({"cwd": self.options.working_dir.to_string_lossy(), "mcpServers": servers});
        params["_meta"] = (self.dialect.session_meta)(&self.options);
        let Some(id) = &self.options.resume_id else {
            return self.rpc.request("session/new", params);
        };
        params["sessionId"] = json!(id);
        self.rpc.request("session/load", params)
    }

    fn session_opened(&mut self, session: &Value) -> Vec<ProtocolAction> {
        let mode = string_or_empty(&session["modes"]["currentModeId"]).to_lowercase();
        let unasked = UNASKING_MODES.iter().find(|(name, _)| mode.contains(name));
        if let Some((_, action)) = unasked.filter(|_| self.options.approval == ApprovalPolicy::Ask)
        {
            let reason = format!(
                "in its mode `{mode}` it {action} without asking, so you could not approve that"
            );
            let hint = "to allow that and every other tool, start it with `--approve all`; or use another agent";
            return vec![ProtocolAction::Abort(TurnOutcome::failed_with_hint(&reason, hint))];
        }
        let id = self
            .options
            .resume_id
            .clone()
            .map_or_else(|| session["sessionId"].clone(), Value::from);
        vec![ProtocolAction::conversation(self.session.insert(id)), ProtocolAction::Ready]
    }

    fn update(&mut self, update: &Value) -> Vec<ProtocolAction> {
        let id = &update["toolCallId"];
        let kind = update["sessionUpdate"].as_str().unwrap_or_default();
        self.is_command_unanswered &= !kind.starts_with("agent_") && !kind.starts_with("tool_call");
        match kind {
            "agent_message_chunk" => {
                self.was_denied = false;
                vec![ProtocolAction::text(&update["content"]["text"])]
            }
            "agent_thought_chunk" => vec![ProtocolAction::thinking(&update["content"]["text"])],
            "tool_call" | "tool_call_update" => {
                let mut actions = Vec::from_iter(self.note_call(update));
                if update["status"] != "pending" || !actions.is_empty() {
                    let requests =
                        self.early_requests.remove(&string_or_empty(id)).unwrap_or_default();
                    actions.extend(requests.iter().map(|request| self.ask(request)));
                }
                if update["status"] == "completed" || update["status"] == "failed" {
                    let output =
                        Some(content_text(&update["content"])).filter(|text| !text.is_empty());
                    let output = output
                        .or_else(|| update.get("rawOutput").map(Value::to_string))
                        .unwrap_or_default();
                    actions.push(ProtocolAction::tool_result(
                        id,
                        output,
                        update["status"] == "failed",
                    ));
                    self.calls.remove(&string_or_empty(id));
                }
                actions
            }
            "usage_update" => {
                let tokens = TokenUsage {
                    context_used: update["used"].as_u64(),
                    context_size: update["size"].as_u64(),
                    ..TokenUsage::default()
                };
                vec![ProtocolAction::Emit(Event::Tokens(tokens))]
            }
            _ => Vec::new(),
        }
    }

    /// Adds what is said about a call to what is known of it, and returns the sum.
    fn note_details(&mut self, said: &Value) -> &mut Value {
        let call = self.calls.entry(string_or_empty(&said["toolCallId"])).or_insert(json!({}));
        for key in ["title", "content", "locations"].into_iter().filter(|key| !said[key].is_null())
        {
            call[key] = said[key].clone();
        }
        // OpenCode's request for permission has only some of the input, or none.
        match (&mut call["rawInput"], &said["rawInput"]) {
            (_, Value::Null) => {}
            (Value::Object(known), Value::Object(more)) => known.extend(more.clone()),
            (known, other) => *known = other.clone(),
        }
        call
    }

    /// Gathers what is said about a call, and announces it once its input is known.
    fn note_call(&mut self, said: &Value) -> Option<ProtocolAction> {
        let call = self.note_details(said);
        // OpenCode names a call before the model has written its input.
        let has_input =
            call["rawInput"].as_object().is_some_and(|input| input.keys().any(|key| key != "cwd"));
        let is_due = (has_input || said["status"] != "pending") && call["announced"].is_null();
        is_due.then(|| {
            call["announced"] = json!(true);
            ProtocolAction::tool_call(&said["toolCallId"], &call["title"], &call["rawInput"])
        })
    }

    fn permission_requested(&mut self, request: &Value) -> Vec<ProtocolAction> {
        let call = &request["params"]["toolCall"];
        let id = string_or_empty(&call["toolCallId"]);
        let lacks_input = self.calls.get(&id).is_some_and(|known| known["announced"].is_null());
        if self.dialect.sends_tool_input_late && lacks_input {
            self.note_details(call);
            self.early_requests.entry(id).or_default().push(request.clone());
            return Vec::new();
        }
        let announcement = self.note_call(call);
        announcement.into_iter().chain([self.ask(request)]).collect()
    }

    fn ask(&self, request: &Value) -> ProtocolAction {
        let id = string_or_empty(&request["params"]["toolCall"]["toolCallId"]);
        let call = self.calls.get(&id).unwrap_or(&Value::Null);
        ProtocolAction::RequestApproval {
            request: request.clone(),
            tool: string_or_empty(&call["title"]),
            input: request_input(call),
        }
    }

    fn read_only_target<'a>(&self, call: &'a Value) -> Option<&'a str> {
        let hook = self
            .options
            .hook
            .as_ref()
            .filter(|_| ["edit", "delete", "move"].iter().any(|kind| call["kind"] == *kind))?;
        let mut paths =
            array_items(&call["locations"]).filter_map(|location| location["path"].as_str());
        paths.find(|path| (hook.is_read_only)(&self.options.working_dir.join(path)))
    }

    fn ending(&self, stop_reason: &Value) -> TurnOutcome {
        match stop_reason.as_str() {
            Some("end_turn" | "cancelled") if self.was_denied => {
                TurnOutcome::failed("it stopped, as a tool was not allowed")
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
        vec![self.rpc.request(
            "initialize",
            json!({"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": {}}),
        )]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        self.was_denied = false;
        // A conversation that is resumed has had its preface.
        let preface = self.options.preface.take().filter(|_| self.options.resume_id.is_none());
        let start = text.trim_start();
        self.is_command_unanswered = preface.is_none() && start.starts_with(WANTED_COMMANDS);
        let text = match preface {
            Some(preface) => format!("<instructions>\n{preface}\n</instructions>\n\n{text}"),
            None if start.starts_with(COMMAND_MARKS) && !self.is_command_unanswered => {
                format!("Request: {text}")
            }
            None => text.to_owned(),
        };
        vec![self.rpc.request(
            "session/prompt",
            json!({"sessionId": self.session, "prompt": [{"type": "text", "text": text}]}),
        )]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        match self.rpc.classify(message) {
            IncomingMessage::Response("session/prompt", Ok(result)) => {
                let [input, output] =
                    ["inputTokens", "outputTokens"].map(|key| result["usage"][key].as_u64());
                let tokens = input.or(output).map(|_| {
                    ProtocolAction::Emit(Event::Tokens(TokenUsage {
                        input,
                        output,
                        ..TokenUsage::default()
                    }))
                });
                tokens
                    .into_iter()
                    .chain([ProtocolAction::EndTurn(self.ending(&result["stopReason"]))])
                    .collect()
            }
            IncomingMessage::Response("session/prompt", Err(error)) => {
                vec![ProtocolAction::EndTurn(TurnOutcome::classify_error(error))]
            }
            IncomingMessage::Response(_, Err(error)) => {
                vec![ProtocolAction::Abort(TurnOutcome::classify_error(error))]
            }
            IncomingMessage::Response("initialize", Ok(agent)) => vec![self.open_session(agent)],
            IncomingMessage::Response(_, Ok(session)) => self.session_opened(session),
            IncomingMessage::Notification("session/update", params)
                if self.session.as_ref() == Some(&params["sessionId"]) =>
            {
                self.update(&params["update"])
            }
            IncomingMessage::Request(method, params)
                if let Some(result) = (self.dialect.auto_reply)(method, params) =>
            {
                vec![json_rpc::reply(message, result)]
            }
            IncomingMessage::Request("session/request_permission", params)
                if let Some(path) = self.read_only_target(&params["toolCall"]) =>
            {
                vec![
                    ProtocolAction::notice(format!(
                        "refused a change to {path}, which is read-only"
                    )),
                    json_rpc::reply(message, permission_response(params, false)),
                ]
            }
            IncomingMessage::Request("session/request_permission", _) => {
                self.permission_requested(message)
            }
            IncomingMessage::Request(..) => vec![json_rpc::reply_method_not_found(message)],
            IncomingMessage::Notification(..) | IncomingMessage::Other => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        self.was_denied |= !allow;
        vec![json_rpc::reply(request, permission_response(&request["params"], allow))]
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        vec![json_rpc::notify("session/cancel", json!({"sessionId": self.session}))]
    }
}

/// Returns all that a call says about its effect. Gemini gives no input, but only content.
fn request_input(call: &Value) -> Value {
    let list = |values: Vec<Value>| if values.is_empty() { Value::Null } else { values.into() };
    let has_diff = !call["rawInput"]["diff"].is_null();
    let diffs = array_items(&call["content"]).filter(|part| part["type"] == "diff" && !has_diff);
    let changes = diffs
        .map(|diff| json!({"path": diff["path"], "old": diff["oldText"], "new": diff["newText"]}));
    let paths = array_items(&call["locations"]).map(|location| location["path"].clone());
    let text = Some(content_text(&call["content"])).filter(|text| !text.is_empty());
    let details = [
        ("paths", list(paths.collect())),
        ("details", text.into()),
        ("changes", list(changes.collect())),
    ];
    with_details(&call["rawInput"], details)
}

/// Corrects the ending of an agent that sends its model's error as text, and then ends the turn as usual.
pub fn reclassify_trailing_error(outcome: TurnOutcome, last_text: &str) -> TurnOutcome {
    match last_text.trim_start().strip_prefix("Error: ") {
        Some(reason) if outcome == TurnOutcome::Completed && !reason.trim().is_empty() => {
            TurnOutcome::classify_error(reason.trim())
        }
        _ => outcome,
    }
}

/// The answer to a request for permission: never an `always`, which would change the user's settings.
pub fn permission_response(request: &Value, allow: bool) -> Value {
    let kind = if allow { "allow_once" } else { "reject_once" };
    match array_items(&request["options"]).find(|option| option["kind"] == kind) {
        Some(option) => json!({"outcome": {"outcome": "selected", "optionId": option["optionId"]}}),
        None => json!({"outcome": {"outcome": "cancelled"}}),
    }
}
