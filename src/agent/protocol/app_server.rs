//! Codex's app-server protocol.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::json_rpc::{self, Incoming, JsonRpc};
use super::{Action, Protocol, content_text, string, with_details};
use crate::agent::driver::Options;
use crate::model::event::{Event, Outcome, Tokens};

pub struct AppServer {
    options: Options,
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

impl AppServer {
    pub fn start(options: &Options) -> Box<dyn Protocol> {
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

    fn open_thread(&mut self) -> Action {
        // `untrusted` asks before all but harmless reads; the user's own sandbox stays as it is.
        let mut params = json!({
            "cwd": self.options.folder.to_string_lossy(), "model": self.options.model.model,
            "approvalPolicy": "untrusted", "approvalsReviewer": "user",
        });
        let Some(id) = &self.options.resume else {
            params["ephemeral"] = json!(self.options.ephemeral);
            return self.rpc.request("thread/start", params);
        };
        params["threadId"] = json!(id);
        params["excludeTurns"] = json!(true);
        self.rpc.request("thread/resume", params)
    }

    fn interrupt_if_wanted(&mut self) -> Vec<Action> {
        let Some(turn) = self.turn.as_ref().filter(|_| self.wants_interrupt) else {
            return Vec::new();
        };
        vec![self.rpc.request("turn/interrupt", json!({"threadId": self.thread, "turnId": turn}))]
    }

    fn note_edit(&mut self, method: &str, item: &Value) {
        if method == "item/completed" {
            self.edits.remove(&string(&item["id"]));
        } else if item["type"] == "fileChange" {
            self.edits.insert(string(&item["id"]), item["changes"].clone());
        }
    }

    fn notification(&mut self, method: &str, params: &Value) -> Vec<Action> {
        let item = &params["item"];
        match (method, item["type"].as_str().unwrap_or_default()) {
            ("turn/started", _) => {
                self.turn = Some(params["turn"]["id"].clone());
                self.interrupt_if_wanted()
            }
            ("item/agentMessage/delta", _) => {
                self.has_streamed = true;
                vec![Action::text(&params["delta"])]
            }
            ("item/reasoning/summaryTextDelta", _) => vec![Action::thinking(&params["delta"])],
            ("item/completed", "agentMessage") if !std::mem::take(&mut self.has_streamed) => {
                vec![Action::text(&item["text"])]
            }
            ("item/started", "commandExecution" | "fileChange" | "mcpToolCall") => {
                let (name, input) = describe_tool(item);
                vec![Action::tool_call(&item["id"], &name.into(), &input)]
            }
            ("item/completed", "commandExecution" | "fileChange" | "mcpToolCall") => {
                let output = [
                    &item["aggregatedOutput"],
                    &item["result"]["content"],
                    &item["error"]["message"],
                ]
                .map(content_text)
                .concat();
                vec![Action::tool_result(&item["id"], output, item["status"] != "completed")]
            }
            ("thread/tokenUsage/updated", _) if self.turn.is_some() => {
                let (usage, last) = (&params["tokenUsage"], &params["tokenUsage"]["last"]);
                vec![Action::Emit(Event::Tokens(Tokens {
                    input: last["inputTokens"].as_u64(),
                    output: last["outputTokens"].as_u64(),
                    cost_usd: None,
                    context_used: last["totalTokens"].as_u64(),
                    context_size: usage["modelContextWindow"].as_u64(),
                }))]
            }
            ("error", _) if params["willRetry"] == true => {
                vec![Action::notice(string(&params["error"]["message"]))]
            }
            ("turn/completed", _) => {
                self.turn = None;
                vec![Action::End(ending(&params["turn"]))]
            }
            _ => Vec::new(),
        }
    }
}

impl Protocol for AppServer {
    fn open(&mut self) -> Vec<Action> {
        vec![self.rpc.request(
            "initialize",
            json!({"clientInfo": {"name": "cyborgy", "version": env!("CARGO_PKG_VERSION")}}),
        )]
    }

    fn prompt(&mut self, text: &str) -> Vec<Action> {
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

    fn receive(&mut self, message: &Value) -> Vec<Action> {
        let ask = |tool: &str, input: Value| {
            vec![Action::Ask { request: message.clone(), tool: tool.to_owned(), input }]
        };
        match self.rpc.sort(message) {
            Incoming::Answer("turn/start", Err(error)) => {
                vec![Action::End(Outcome::from_error(error))]
            }
            Incoming::Answer("turn/start" | "turn/interrupt", _) => Vec::new(),
            Incoming::Answer(_, Err(error)) => vec![Action::Abort(Outcome::from_error(error))],
            Incoming::Answer("initialize", Ok(_)) => {
                vec![json_rpc::notify("initialized", Value::Null), self.open_thread()]
            }
            Incoming::Answer(_, Ok(opened)) => {
                self.thread = opened["thread"]["id"].clone();
                vec![Action::conversation(&self.thread), Action::Ready]
            }
            Incoming::Notification(method, params) => {
                self.note_edit(method, &params["item"]);
                // A subagent's thread has turns of its own.
                if params["threadId"] == self.thread {
                    self.notification(method, params)
                } else {
                    Vec::new()
                }
            }
            Incoming::Request("item/commandExecution/requestApproval", params) => {
                ask("shell", with_details(&Value::Null, details(params)))
            }
            Incoming::Request("item/fileChange/requestApproval", params) => {
                let unknown = || json!("Codex has not said what it would change");
                let changes =
                    self.edits.get(&string(&params["itemId"])).cloned().unwrap_or_else(unknown);
                ask("edit", with_details(&changes, details(params)))
            }
            Incoming::Request("item/permissions/requestApproval", params) => {
                ask("permissions", with_details(&Value::Null, details(params)))
            }
            Incoming::Request("mcpServer/elicitation/request", params) => {
                ask(&string(&params["message"]), params["_meta"]["tool_params"].clone())
            }
            Incoming::Request(..) => vec![json_rpc::decline(message)],
            Incoming::Other => Vec::new(),
        }
    }

    fn answer(&mut self, request: &Value, allow: bool) -> Vec<Action> {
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

    fn cancel(&mut self) -> Vec<Action> {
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
            format!("{}/{}", string(&item["server"]), string(&item["tool"])),
            item["arguments"].clone(),
        ),
    }
}

fn ending(turn: &Value) -> Outcome {
    let reason = string(&turn["error"]["message"]);
    match (turn["status"].as_str(), turn["error"]["codexErrorInfo"].as_str()) {
        (Some("completed"), _) => Outcome::Completed,
        (Some("interrupted"), _) => Outcome::Cancelled,
        (_, Some("unauthorized")) => Outcome::NotSignedIn { reason },
        (_, Some(code)) if code.ends_with("LimitExceeded") => {
            Outcome::UsageLimited { reason, resets_at: None }
        }
        _ => Outcome::from_error(reason),
    }
}
