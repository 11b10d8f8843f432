//! A model on loopback that follows a script and records what it is sent.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Header, Request, Response, Server};

/// One answer of the model. When the script runs out, it says "Done."
#[derive(Debug, Clone)]
pub enum Step {
    Say(String),
    /// Calls a tool, by the name that the agent gave it.
    Call(String, Value),
    /// Runs JavaScript, as Codex's code-mode models do to call a tool.
    Code(String),
}

impl Step {
    pub fn call(tool: &str, arguments: Value) -> Self {
        Self::Call(tool.to_owned(), arguments)
    }
}

pub struct Model {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    script: VecDeque<Step>,
    requests: Vec<Value>,
    /// Numbers the ids in answers, which must not repeat in a resumed conversation.
    answered: usize,
}

impl Model {
    pub fn start() -> Self {
        let model =
            Self { server: Arc::new(Server::http("127.0.0.1:0").unwrap()), state: Arc::default() };
        let (server, state) = (model.server.clone(), model.state.clone());
        thread::spawn(move || {
            server.incoming_requests().for_each(|request| answer(request, &state))
        });
        model
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.server.server_addr())
    }

    /// Sets what to answer next, and forgets the requests so far.
    pub fn script(&self, steps: impl IntoIterator<Item = Step>) {
        let mut state = self.state.lock().unwrap();
        state.script = steps.into_iter().collect();
        state.requests.clear();
    }

    /// All the strings in each request of the conversation, joined.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.iter().map(strings).collect()
    }

    pub fn received(&self, text: &str) -> bool {
        self.requests().iter().any(|request| request.contains(text))
    }

    #[track_caller]
    pub fn assert_received(&self, texts: &[&str]) {
        let missing: Vec<_> = texts.iter().filter(|text| !self.received(text)).collect();
        assert!(
            missing.is_empty(),
            "the model never got {missing:?}; its last request:\n{:?}",
            self.requests().last()
        );
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

fn strings(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{text}\n"),
        Value::Array(items) => items.iter().map(strings).collect(),
        Value::Object(fields) => fields.values().map(strings).collect(),
        _ => String::new(),
    }
}

fn answer(mut request: Request, state: &Mutex<State>) {
    let dialect = match request.url().split('?').next().unwrap() {
        path if path.ends_with("/messages") => anthropic_messages,
        path if path.ends_with("/responses") => openai_responses,
        _ => return drop(request.respond(Response::empty(404))),
    };
    let Ok(body) = serde_json::from_reader::<_, Value>(request.as_reader()) else { return };

    // Agents also ask for titles and the like, with no tools or a single one.
    let has_tools =
        |holder: &Value| holder["tools"].as_array().is_some_and(|tools| tools.len() > 1);
    let code_mode = body["input"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|item| item["type"] == "additional_tools");
    let mut state = state.lock().unwrap();
    let mut step = None;
    if has_tools(&body) || code_mode {
        state.requests.push(body);
        step = state.script.pop_front();
    }
    state.answered += 1;

    let events =
        dialect(step.unwrap_or(Step::Say("Done.".into())), &format!("id{}", state.answered));
    let frame =
        |event: &Value| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
    let stream = Response::from_string(events.iter().map(frame).collect::<String>());
    let _ = request.respond(
        stream.with_header(Header::from_bytes("content-type", "text/event-stream").unwrap()),
    );
}

fn anthropic_messages(step: Step, id: &str) -> Vec<Value> {
    let (block, delta, stop) = match step {
        Step::Say(text) => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
            "end_turn",
        ),
        Step::Call(name, input) => (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        Step::Code(_) => panic!("only the Responses API has code mode"),
    };
    let usage = json!({"input_tokens": 50, "output_tokens": 5});
    let message = json!({"id": id, "type": "message", "role": "assistant", "model": "scripted", "content": [], "usage": usage});
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn openai_responses(step: Step, id: &str) -> Vec<Value> {
    let item = match step {
        Step::Say(text) => {
            json!({"type": "message", "id": id, "role": "assistant", "content": [{"type": "output_text", "text": text}]})
        }
        Step::Call(tool, input) => {
            let (namespace, name) =
                tool.rsplit_once("__").map_or((None, &*tool), |(a, b)| (Some(a), b));
            json!({"type": "function_call", "call_id": id, "namespace": namespace, "name": name, "arguments": input.to_string()})
        }
        Step::Code(code) => {
            json!({"type": "custom_tool_call", "call_id": id, "namespace": "functions", "name": "exec", "input": code})
        }
    };
    let usage = json!({"input_tokens": 50, "output_tokens": 5, "total_tokens": 55});
    vec![
        json!({"type": "response.created", "response": {"id": id}}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": {"id": id, "usage": usage}}),
    ]
}
