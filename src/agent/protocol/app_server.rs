//! Codex's app-server protocol.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::json_rpc::{self, IncomingMessage, JsonRpc};
use super::{Protocol, ProtocolAction, content_text, string_or_empty, with_details};
use crate::agent::driver::DriverOptions;
use crate::model::event::{Event, TokenUsage, TurnOutcome};

pub struct CodexAppServer {
    options: DriverOptions,
    rpc: JsonRpc,
    thread: Value,
    /// The running turn's id, once Codex has given it.
    turn: Option<Value>,
    wants_interrupt: bool,
    /// The changes of the edits under way, by their items' ids. A request to make one names only that.
    edits: BTreeMap<String, Value>,
    /// Whether the current message has come in pieces.
    has_streamed: bool,
}

impl CodexAppServer {
    pub fn start(options: &DriverOptions) -> Box<dyn Protocol> {
        Box::new(Self {
            options: options.clone(),
            rpc: JsonRpc::default(),
            thread: Value::Null,
            turn: None,
            wants_interrupt: false,
            edits: BTreeMap::new(),
            has_streamed: false,
        })
    }

    fn open_thread(&mut self) -> ProtocolAction {
        // `untrusted` asks before all but harmless reads; the user's own sandbox stays as it is.
        let mut params = json!({
            "cwd": self.options.working_dir.to_string_lossy(), "model": self.options.model.model,
            "approvalPolicy": "untrusted", "approvalsReviewer": "user",
        });
        let Some(id) = &self.options.resume_id else {
            params["ephemeral"] = json!(self.options.ephemeral);
            return self.rpc.request("thread/start", params);
        };
        params["threadId"] = json!(id);
        params["excludeTurns"] = json!(true);
        self.rpc.request("thread/resume", params)
    }

    fn interrupt_if_wanted(&mut self) -> Vec<ProtocolAction> {
        let Some(turn) = self.turn.as_ref().filter(|_| self.wants_interrupt) else {
            return Vec::new();
        };
        vec![self.rpc.request("turn/interrupt", json!({"threadId": self.thread, "turnId": turn}))]
    }

    fn note_edit(&mut self, method: &str, item: &Value) {
        if method == "item/completed" {
            self.edits.remove(&string_or_empty(&item["id"]));
        } else if item["type"] == "fileChange" {
            self.edits.insert(string_or_empty(&item["id"]), item["changes"].clone());
        }
    }

    fn notification(&mut self, method: &str, params: &Value) -> Vec<ProtocolAction> {
        let item = &params["item"];
        match (method, item["type"].as_str().unwrap_or_default()) {
            ("turn/started", _) => {
                self.turn = Some(params["turn"]["id"].clone());
                self.interrupt_if_wanted()
            }
            ("item/agentMessage/delta", _) => {
                self.has_streamed = true;
                vec![ProtocolAction::text(&params["delta"])]
            }
            ("item/reasoning/summaryTextDelta", _) => {
                vec![ProtocolAction::thinking(&params["delta"])]
            }
            ("item/completed", "agentMessage") if !std::mem::take(&mut self.has_streamed) => {
                vec![ProtocolAction::text(&item["text"])]
            }
            ("item/started", "commandExecution" | "fileChange" | "mcpToolCall") => {
                let (name, input) = describe_tool(item);
                vec![ProtocolAction::tool_call(&item["id"], &name.into(), &input)]
            }
            ("item/completed", "commandExecution" | "fileChange" | "mcpToolCall") => {
                let output = [
                    &item["aggregatedOutput"],
                    &item["result"]["content"],
                    &item["error"]["message"],
                ]
                .map(content_text)
                .concat();
                vec![ProtocolAction::tool_result(
                    &item["id"],
                    output,
                    item["status"] != "completed",
                )]
            }
            ("thread/tokenUsage/updated", _) if self.turn.is_some() => {
                let (usage, last) = (&params["tokenUsage"], &params["tokenUsage"]["last"]);
                vec![ProtocolAction::Emit(Event::Tokens(TokenUsage {
                    input: last["inputTokens"].as_u64(),
                    output: last["outputTokens"].as_u64(),
                    cost_usd: None,
                    context_used: last["totalTokens"].as_u64(),
                    context_size: usage["modelContextWindow"].as_u64(),
                }))]
            }
            ("error", _) if params["willRetry"] == true => {
                vec![ProtocolAction::notice(string_or_empty(&params["error"]["message"]))]
            }
            ("turn/completed", _) => {
                self.turn = None;
                vec![ProtocolAction::EndTurn(ending(&params["turn"]))]
            }
            _ => Vec::new(),
        }
    }
}

impl Protocol for CodexAppServer {
    fn initialize(&mut self) -> Vec<ProtocolAction> {
        vec![self.rpc.request(
            "initialize",
            json!({"clientInfo": {"name": "cyborgy", "version": env!("CARGO_PKG_VERSION")}}),
        )]
    }

    fn prompt(&mut self, text: &str) -> Vec<ProtocolAction> {
        self.wants_interrupt = false;
        let effort = self.options.thinking.map(|level| level.name("none"));
        vec![self.rpc.request(
            "turn/start",
            json!({
                "threadId": self.thread,
                "effort": effort,
                "input": [{"type": "text", "text": text}],
            }),
        )]
    }

    fn receive(&mut self, message: &Value) -> Vec<ProtocolAction> {
        let ask = |tool: &str, input: Value| {
            vec![ProtocolAction::RequestApproval {
                request: message.clone(),
                tool: tool.to_owned(),
                input,
            }]
        };
        match self.rpc.classify(message) {
            IncomingMessage::Response("turn/start", Err(error)) => {
                vec![ProtocolAction::EndTurn(TurnOutcome::classify_error(error))]
            }
            IncomingMessage::Response("turn/start" | "turn/interrupt", _) => Vec::new(),
            IncomingMessage::Response(_, Err(error)) => {
                vec![ProtocolAction::Abort(TurnOutcome::classify_error(error))]
            }
            IncomingMessage::Response("initialize", Ok(_)) => {
                vec![json_rpc::notify("initialized", Value::Null), self.open_thread()]
            }
            IncomingMessage::Response(_, Ok(opened)) => {
                self.thread = opened["thread"]["id"].clone();
                vec![ProtocolAction::conversation(&self.thread), ProtocolAction::Ready]
            }
            IncomingMessage::Notification(method, params) => {
                self.note_edit(method, &params["item"]);
                // A subagent's thread has turns of its own.
                if params["threadId"] == self.thread {
                    self.notification(method, params)
                } else {
                    Vec::new()
                }
            }
            IncomingMessage::Request("item/commandExecution/requestApproval", params) => {
                ask("shell", with_details(&Value::Null, details(params)))
            }
            IncomingMessage::Request("item/fileChange/requestApproval", params) => {
                let unknown = || json!("Codex has not said what it would change");
                let changes = self
                    .edits
                    .get(&string_or_empty(&params["itemId"]))
                    .cloned()
                    .unwrap_or_else(unknown);
                ask("edit", with_details(&changes, details(params)))
            }
            IncomingMessage::Request("item/permissions/requestApproval", params) => {
                ask("permissions", with_details(&Value::Null, details(params)))
            }
            IncomingMessage::Request("mcpServer/elicitation/request", params) => {
                ask(&string_or_empty(&params["message"]), params["_meta"]["tool_params"].clone())
            }
            IncomingMessage::Request(..) => vec![json_rpc::reply_method_not_found(message)],
            IncomingMessage::Other => Vec::new(),
        }
    }

    fn answer_approval(&mut self, request: &Value, allow: bool) -> Vec<ProtocolAction> {
        let decision = if allow { "accept" } else { "decline" };
        let result = match request["method"].as_str() {
            Some("mcpServer/elicitation/request") => json!({"action": decision, "content": {}}),
            Some("item/permissions/requestApproval") if allow => {
                json!({"permissions": request["params"]["permissions"]})
            }
            Some("item/permissions/requestApproval") => json!({"permissions": {}}),
            _ => json!({"decision": decision}),
        };
        vec![json_rpc::reply(request, result)]
    }

    fn cancel(&mut self) -> Vec<ProtocolAction> {
        self.wants_interrupt = true;
        self.interrupt_if_wanted()
    }
}

/// Returns all fields of a request but those that only run the protocol. So a field that a later
/// Codex adds is shown too, as it may decide what the request does.
fn details(params: &Value) -> impl Iterator<Item = (&str, Value)> {
    const BOOKKEEPING: [&str; 11] = [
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
    let fields = params.as_object().into_iter().flatten();
    let shown = fields.filter(|(name, _)| !BOOKKEEPING.contains(&name.as_str()));
    let details = shown.map(|(name, value)| (name.as_str(), value.clone()));
    // Codex gives a reason when it wants to leave its sandbox, and no other sign of that.
    let is_escalation = params["reason"].is_string() && params["command"].is_string();
    details
        .chain(is_escalation.then(|| ("escalation", json!("it may run outside Codex's sandbox"))))
}

fn describe_tool(item: &Value) -> (String, Value) {
    match item["type"].as_str() {
        Some("commandExecution") => {
            ("shell".to_owned(), json!({"command": item["command"], "cwd": item["cwd"]}))
        }
        Some("fileChange") => ("edit".to_owned(), item["changes"].clone()),
        _ => (
            format!("{}/{}", string_or_empty(&item["server"]), string_or_empty(&item["tool"])),
            item["arguments"].clone(),
        ),
    }
}

fn ending(turn: &Value) -> TurnOutcome {
    let reason = string_or_empty(&turn["error"]["message"]);
    match (turn["status"].as_str(), turn["error"]["codexErrorInfo"].as_str()) {
        (Some("completed"), _) => TurnOutcome::Completed,
        (Some("interrupted"), _) => TurnOutcome::Cancelled,
        (_, Some("unauthorized")) => TurnOutcome::NotSignedIn { reason },
        (_, Some(code)) if code.ends_with("LimitExceeded") => {
            TurnOutcome::UsageLimited { reason, resets_at: None }
        }
        _ => TurnOutcome::classify_error(reason),
    }
}
