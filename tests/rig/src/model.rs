//! A model on loopback that follows a script and records what it is sent.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Header, Request, Response, Server};

use crate::model_apis;

/// One answer of the model. When the script runs out, it says "Done."
#[derive(Debug, Clone)]
pub enum ModelReply {
    Text(String),
    /// Calls a tool, by the name that the agent gave it.
    ToolCall(String, Value),
    /// Runs JavaScript, as Codex's code-mode models do to call a tool.
    RunCode(String),
    /// Never answers.
    Hang,
    /// Answers this and every later request with an HTTP error.
    HttpError(u16),
}

impl ModelReply {
    pub fn tool_call(tool: &str, arguments: Value) -> Self {
        Self::ToolCall(tool.to_owned(), arguments)
    }
}

pub struct MockModel {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    script: VecDeque<ModelReply>,
    requests: Vec<Value>,
    /// What an account service answers, by the end of its path.
    fixed: Vec<(&'static str, Value)>,
    /// Numbers the ids in answers, which must not repeat in a resumed conversation.
    answered: usize,
    unanswered: Vec<Request>,
}

impl MockModel {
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
    pub fn set_script(&self, steps: impl IntoIterator<Item = ModelReply>) {
        let mut state = self.state.lock().unwrap();
        state.script = steps.into_iter().collect();
        state.requests.clear();
    }

    /// Answers a path of an agent's account service, such as the one that reports its quota.
    pub fn stub_endpoint(&self, path_end: &'static str, answer: Value) {
        self.state.lock().unwrap().fixed.push((path_end, answer));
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

impl Drop for MockModel {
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
    let path = request.url().split('?').next().unwrap().to_owned();
    if let Some((_, answer)) =
        state.lock().unwrap().fixed.iter().find(|(end, _)| path.ends_with(end))
    {
        return respond(request, 200, "application/json", answer.to_string());
    }
    let Some((_, dialect)) =
        model_apis::ENCODERS_BY_PATH.into_iter().find(|(end, _)| path.ends_with(end))
    else {
        return drop(request.respond(Response::empty(404)));
    };
    let Ok(body) = serde_json::from_reader::<_, Value>(request.as_reader()) else { return };

    // Agents also ask for titles and the like, with no tools or a single one.
    let several = |tools: &Value| tools.as_array().is_some_and(|tools| tools.len() > 1);
    let has_tools = several(&body["tools"]) || several(&body["tools"][0]["functionDeclarations"]);
    let code_mode = body["input"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|item| item["type"] == "additional_tools");
    let mut state = state.lock().unwrap();
    let mut step = None;
    if has_tools || code_mode {
        // Gemini names its model in the path.
        state.requests.push(json!([path, body]));
        step = state.script.pop_front();
    }
    state.answered += 1;
    match step {
        Some(ModelReply::Hang) => return state.unanswered.push(request),
        Some(ModelReply::HttpError(status)) => {
            state.script.push_front(ModelReply::HttpError(status));
            // OpenCode passes on only these words.
            let message = if status == 401 { "Invalid API key." } else { "The script says no." };
            let error = json!({
                "type": "error",
                "error": {"code": status, "type": "scripted", "message": message},
            });
            return respond(request, status, "application/json", error.to_string());
        }
        _ => {}
    }

    let events =
        dialect(step.unwrap_or(ModelReply::Text("Done.".into())), &format!("id{}", state.answered));
    let frame = |event: &Value| match (event.as_str(), event["type"].as_str()) {
        (Some(word), _) => format!("data: {word}\n\n"),
        (None, Some(kind)) => format!("event: {kind}\ndata: {event}\n\n"),
        (None, None) => format!("data: {event}\n\n"),
    };
    respond(request, 200, "text/event-stream", events.iter().map(frame).collect());
}

fn respond(request: Request, status: u16, content_type: &str, body: String) {
    let header = Header::from_bytes("content-type", content_type).unwrap();
    let _ =
        request.respond(Response::from_string(body).with_status_code(status).with_header(header));
}
