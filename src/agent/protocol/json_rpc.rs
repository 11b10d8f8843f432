//! The bookkeeping of JSON-RPC, which two of the protocols use.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{ProtocolAction, string_or_empty};

#[derive(Debug, Default)]
pub struct JsonRpc {
    /// The methods of our requests that await an answer, by id.
    awaited: BTreeMap<u64, &'static str>,
    last_id: u64,
}

pub enum IncomingMessage<'a> {
    /// The answer to our request with this method. An error comes as words.
    Response(&'static str, Result<&'a Value, String>),
    Request(&'a str, &'a Value),
    Notification(&'a str, &'a Value),
    Other,
}

impl JsonRpc {
    pub fn request(&mut self, method: &'static str, params: Value) -> ProtocolAction {
        self.last_id += 1;
        self.awaited.insert(self.last_id, method);
        ProtocolAction::Send(
            json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}),
        )
    }

    pub fn classify<'a>(&mut self, message: &'a Value) -> IncomingMessage<'a> {
        match (message["method"].as_str(), &message["id"]) {
            (Some(method), Value::Null) => {
                IncomingMessage::Notification(method, &message["params"])
            }
            (Some(method), _) => IncomingMessage::Request(method, &message["params"]),
            (None, id) => {
                match (id.as_u64().and_then(|id| self.awaited.remove(&id)), &message["error"]) {
                    (Some(method), Value::Null) => {
                        IncomingMessage::Response(method, Ok(&message["result"]))
                    }
                    (Some(method), error) => {
                        IncomingMessage::Response(method, Err(describe(error)))
                    }
                    (None, _) => IncomingMessage::Other,
                }
            }
        }
    }
}

pub fn notify(method: &str, params: Value) -> ProtocolAction {
    ProtocolAction::Send(json!({"jsonrpc": "2.0", "method": method, "params": params}))
}

pub fn reply(request: &Value, result: Value) -> ProtocolAction {
    ProtocolAction::Send(json!({"jsonrpc": "2.0", "id": request["id"], "result": result}))
}

/// An agent would wait for ever on a request that got no answer.
pub fn reply_method_not_found(request: &Value) -> ProtocolAction {
    ProtocolAction::Send(json!({
        "jsonrpc": "2.0",
        "id": request["id"],
        "error": {"code": -32601, "message": "Method not found"},
    }))
}

/// The real cause is often only in `data`, and Gemini's code is the HTTP status.
fn describe(error: &Value) -> String {
    let status = error["code"].as_u64().map(|code| format!("{code} ")).unwrap_or_default();
    let detail = match &error["data"] {
        Value::Null => String::new(),
        Value::String(detail) => format!(": {detail}"),
        detail => format!(": {detail}"),
    };
    format!("{status}{}{detail}", string_or_empty(&error["message"]))
}
