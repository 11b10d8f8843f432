//! Builds JSON-RPC messages and matches responses to requests, for ACP and Codex's app server.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{ProtocolAction, string_or_empty};

/// The error code that JSON-RPC defines for an unknown method.
const METHOD_NOT_FOUND_CODE: i32 = -32601;

/// The client's record of the requests that it has sent to the agent.
#[derive(Debug, Default)]
pub struct JsonRpc {
    /// The method of each request that has had no response yet, keyed by the request's id.
    pending_requests: BTreeMap<u64, &'static str>,
    last_request_id: u64,
}

/// A message from the agent, classified by its role in JSON-RPC.
pub enum IncomingMessage<'a> {
    /// A response, with the method of the request that it belongs to, and either its result or a
    /// description of its error.
    Response(&'static str, Result<&'a Value, String>),
    /// A request that needs a reply, with its method and parameters.
    Request(&'a str, &'a Value),
    /// A notification that needs no reply, with its method and parameters.
    Notification(&'a str, &'a Value),
    /// A message that has no method and does not belong to a pending request.
    Other,
}

impl JsonRpc {
    /// Returns the action that sends a request, and records the request as pending.
    pub fn request(&mut self, method: &'static str, params: Value) -> ProtocolAction {
        self.last_request_id += 1;
        let id = self.last_request_id;
        self.pending_requests.insert(id, method);
        let request = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        ProtocolAction::Send(request)
    }

    /// Classifies a message from the agent. If it is a response, its request is no longer pending.
    pub fn classify<'a>(&mut self, message: &'a Value) -> IncomingMessage<'a> {
        if let Some(method) = message["method"].as_str() {
            let params = &message["params"];
            if message["id"].is_null() {
                return IncomingMessage::Notification(method, params);
            }
            return IncomingMessage::Request(method, params);
        }

        let Some(id) = message["id"].as_u64() else {
            return IncomingMessage::Other;
        };
        let Some(method) = self.pending_requests.remove(&id) else {
            return IncomingMessage::Other;
        };
        let result = match &message["error"] {
            Value::Null => Ok(&message["result"]),
            error => Err(describe_error(error)),
        };
        IncomingMessage::Response(method, result)
    }
}

/// Returns the action that sends a notification.
pub fn notify(method: &str, params: Value) -> ProtocolAction {
    ProtocolAction::Send(json!({"jsonrpc": "2.0", "method": method, "params": params}))
}

/// Returns the action that sends `result` as the response to the agent's `request`.
pub fn reply(request: &Value, result: Value) -> ProtocolAction {
    ProtocolAction::Send(json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
}

/// Returns the action that rejects an unknown request. Without a response, the agent would wait
/// forever.
pub fn reply_method_not_found(request: &Value) -> ProtocolAction {
    ProtocolAction::Send(json!({
        "jsonrpc": "2.0",
        "id": request["id"],
        "error": {"code": METHOD_NOT_FOUND_CODE, "message": "Method not found"},
    }))
}

/// Formats a JSON-RPC error object as text.
fn describe_error(error: &Value) -> String {
    // Gemini puts the HTTP status in the code. JSON-RPC's own codes are negative, and are left out.
    let status = match error["code"].as_u64() {
        Some(code) => format!("{code} "),
        None => String::new(),
    };
    let message = string_or_empty(&error["message"]);
    // The real cause is often given only in `data`.
    let detail = match &error["data"] {
        Value::Null => String::new(),
        Value::String(text) => format!(": {text}"),
        json => format!(": {json}"),
    };
    format!("{status}{message}{detail}")
}
