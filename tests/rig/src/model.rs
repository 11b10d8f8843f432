//! Provides a mock language model on loopback, which replies from a script and records the requests
//! that it receives.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Header, Request, Response, Server};

use crate::model_apis::ENCODERS_BY_PATH;

/// One reply in the model's script. When the script runs out, the model replies "Done."
#[derive(Debug, Clone)]
pub enum ModelReply {
    /// A text message.
    Text(String),
    /// A tool call: the name under which the agent offers the tool, and the arguments.
    ToolCall(String, Value),
    /// JavaScript for the agent to run. This is how Codex's code-mode models call a tool.
    RunCode(String),
    /// No reply at all. The request stays open.
    Hang,
    /// An HTTP error status, for this request and every later one in the conversation.
    HttpError(u16),
    /// Anthropic's response to a spent subscription, for this request and every later one to that
    /// API. A request to another API passes over this reply.
    ClaudeUsageLimit,
}

impl ModelReply {
    /// Returns a [`Self::ToolCall`] of `tool` with these arguments.
    pub fn tool_call(tool: &str, arguments: Value) -> Self {
        Self::ToolCall(tool.to_owned(), arguments)
    }
}

/// A server that speaks the Anthropic, OpenAI and Gemini streaming APIs. Dropping it stops it.
pub struct MockModel {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
}

/// The state that a test shares with the server's thread.
#[derive(Default)]
struct State {
    /// The replies that have not been sent yet.
    script: VecDeque<ModelReply>,
    /// The path and body of each request in the conversation.
    requests: Vec<Value>,
    /// The fixed responses of an agent's account service, each with the path suffix that it is for.
    stubs: Vec<(&'static str, Value)>,
    /// The number of model requests so far. It makes the id of each reply unique, because ids must
    /// not repeat when a conversation is resumed.
    request_count: usize,
    /// The requests that met a [`ModelReply::Hang`]. Holding them keeps their connections open.
    hung_requests: Vec<Request>,
}

impl MockModel {
    /// Starts a model with an empty script.
    pub fn start() -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let state = Arc::new(Mutex::new(State::default()));
        let model = Self { server: server.clone(), state: state.clone() };
        thread::spawn(move || {
            for request in server.incoming_requests() {
                handle_request(request, &state);
            }
        });
        model
    }

    /// Returns the server's base URL, without a trailing slash.
    pub fn url(&self) -> String {
        format!("http://{}", self.server.server_addr())
    }

    /// Replaces the script with `replies`, and clears the recorded requests.
    pub fn set_script(&self, replies: impl IntoIterator<Item = ModelReply>) {
        let mut state = self.state.lock().unwrap();
        state.script = replies.into_iter().collect();
        state.requests.clear();
    }

    /// Serves `response` at every path that ends in `path_suffix`. This stands in for an endpoint
    /// of an agent's account service, such as the one that reports its quota.
    pub fn stub_endpoint(&self, path_suffix: &'static str, response: Value) {
        self.state.lock().unwrap().stubs.push((path_suffix, response));
    }

    /// Returns one text for each request in the conversation. The text is the request's path and
    /// every string value in its JSON body, each followed by a newline.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.iter().map(join_string_values).collect()
    }

    /// Returns whether any request in the conversation contains `text`.
    pub fn received(&self, text: &str) -> bool {
        self.requests().iter().any(|request| request.contains(text))
    }

    /// Asserts that each of `texts` occurs in some request in the conversation.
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

/// Returns all string values within `value`, each followed by a newline. Keys are left out.
fn join_string_values(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{text}\n"),
        Value::Array(items) => items.iter().map(join_string_values).collect(),
        Value::Object(fields) => fields.values().map(join_string_values).collect(),
        _ => String::new(),
    }
}

/// Responds with a stub if the path has one, and otherwise with a reply in the API that the path
/// belongs to.
fn handle_request(mut request: Request, state: &Mutex<State>) {
    let path = request.url().split('?').next().unwrap().to_owned();
    if let Some((_, stub)) =
        state.lock().unwrap().stubs.iter().find(|(suffix, _)| path.ends_with(suffix))
    {
        respond(request, 200, "application/json", stub.to_string());
        return;
    }
    let api = ENCODERS_BY_PATH.into_iter().find(|(suffix, _)| path.ends_with(suffix));
    let Some((_, encode)) = api else {
        let _ = request.respond(Response::empty(404));
        return;
    };
    let Ok(body) = serde_json::from_reader::<_, Value>(request.as_reader()) else {
        return;
    };

    let mut state = state.lock().unwrap();
    let mut scripted_reply = None;
    if is_conversation_request(&body) {
        // The path is recorded too, because Gemini names its model there.
        state.requests.push(json!([path, body]));
        let is_at_limit = matches!(state.script.front(), Some(ModelReply::ClaudeUsageLimit));
        if is_at_limit && !path.ends_with("/messages") {
            state.script.pop_front();
        }
        scripted_reply = state.script.pop_front();
    }
    state.request_count += 1;

    match scripted_reply.unwrap_or(ModelReply::Text("Done.".into())) {
        ModelReply::Hang => state.hung_requests.push(request),
        ModelReply::HttpError(status) => {
            // Put the error back, so that the agent's retries fail as well.
            state.script.push_front(ModelReply::HttpError(status));
            respond(request, status, "application/json", error_body(status));
        }
        ModelReply::ClaudeUsageLimit => {
            state.script.push_front(ModelReply::ClaudeUsageLimit);
            respond_with_usage_limit(request);
        }
        reply => {
            let events = encode(reply, &format!("id{}", state.request_count));
            let stream = events.iter().map(format_server_sent_event).collect();
            respond(request, 200, "text/event-stream", stream);
        }
    }
}

/// Returns whether a request belongs to the conversation, and so takes a reply from the script.
///
/// Agents also make side requests, for example to generate a title. Those offer at most one tool.
/// A conversation request offers several, or has the `additional_tools` item of Codex's code mode.
/// A verifier may have no tools at all, and is known by its system prompt.
fn is_conversation_request(body: &Value) -> bool {
    let has_several = |tools: &Value| tools.as_array().is_some_and(|tools| tools.len() > 1);
    let gemini_tools = &body["tools"][0]["functionDeclarations"];
    let has_tools = has_several(&body["tools"]) || has_several(gemini_tools);
    let is_code_mode = body["input"]
        .as_array()
        .is_some_and(|items| items.iter().any(|item| item["type"] == "additional_tools"));
    let is_verifier = body["system"].to_string().contains("This conversation has no shared memory");
    has_tools || is_code_mode || is_verifier
}

/// Returns the JSON body that goes with an HTTP error status.
fn error_body(status: u16) -> String {
    // OpenCode passes on only the message, so for a 401 the message has to name the cause.
    let message = if status == 401 { "Invalid API key." } else { "The script says no." };
    let error = json!({
        "type": "error",
        "error": {"code": status, "type": "scripted", "message": message},
    });
    error.to_string()
}

/// Formats one server-sent event. A string such as `[DONE]` is sent without quotes, and an object
/// with a `type` gets that as its event name.
fn format_server_sent_event(event: &Value) -> String {
    if let Some(text) = event.as_str() {
        return format!("data: {text}\n\n");
    }
    match event["type"].as_str() {
        Some(event_name) => format!("event: {event_name}\ndata: {event}\n\n"),
        None => format!("data: {event}\n\n"),
    }
}

/// Responds as Anthropic does when a subscription's five-hour limit is used up until the year 2030.
fn respond_with_usage_limit(request: Request) {
    let body = json!({"type": "error", "error": {"type": "rate_limit_error", "message": "limit"}});
    let mut response = Response::from_string(body.to_string()).with_status_code(429);
    let limit =
        [("status", "rejected"), ("reset", "1900000000"), ("representative-claim", "five_hour")];
    for (name, value) in limit {
        let name = format!("anthropic-ratelimit-unified-{name}");
        response.add_header(Header::from_bytes(name, value).unwrap());
    }
    let _ = request.respond(response);
}

fn respond(request: Request, status: u16, content_type: &str, body: String) {
    let header = Header::from_bytes("content-type", content_type).unwrap();
    let response = Response::from_string(body).with_status_code(status).with_header(header);
    let _ = request.respond(response);
}
