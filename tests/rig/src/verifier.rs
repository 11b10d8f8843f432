//! Provides a chat completions endpoint on loopback that stands in for a pipeline's verifier. It
//! returns scripted verdicts, and records the requests that it receives.

use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Request, Response, Server};

/// A server that returns scripted verdicts. Dropping it stops it.
pub struct MockVerifier {
    server: Arc<Server>,
    requests: Arc<Mutex<Vec<Value>>>,
}

impl MockVerifier {
    /// Starts a verifier that sends `replies` in order, and then repeats the last one.
    ///
    /// A reply of `approve` or `block` is sent as a well-formed verdict, and any other text is sent
    /// as it is. A reply that is a number also sets the HTTP status.
    pub fn start(replies: &'static [&'static str]) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let verifier = Self { server: server.clone(), requests: requests.clone() };
        thread::spawn(move || {
            for (index, request) in server.incoming_requests().enumerate() {
                let Some(reply) = replies.get(index).or(replies.last()) else {
                    break;
                };
                handle_request(request, reply, &requests);
            }
        });
        verifier
    }

    /// Returns the base URL of the API, which ends in `/v1`.
    pub fn url(&self) -> String {
        format!("http://{}/v1", self.server.server_addr())
    }

    /// Returns the requests so far. Each is an object with the fields `path`, `body` and `key`,
    /// which holds the `Authorization` header.
    pub fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }
}

impl Drop for MockVerifier {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// Records `request` in `requests`, and responds with the scripted `reply`.
fn handle_request(mut request: Request, reply: &str, requests: &Mutex<Vec<Value>>) {
    let authorization = request
        .headers()
        .iter()
        .find(|header| header.field.equiv("authorization"))
        .map(|header| header.value.to_string());
    let request_body: Value = serde_json::from_reader(request.as_reader()).unwrap();
    let record = json!({"path": request.url(), "key": authorization, "body": request_body});
    requests.lock().unwrap().push(record);

    let content = match reply {
        "approve" | "block" => json!({"decision": reply, "reason": "THE_REASON"}).to_string(),
        other => other.to_owned(),
    };
    // The error message echoes the API key, as real services do when they reject one.
    let response_body = json!({
        "choices": [{"message": {"content": content}}],
        "error": {"message": authorization},
        "usage": {"prompt_tokens": 100},
    });
    let status = reply.parse().unwrap_or(200);
    let response = Response::from_string(response_body.to_string()).with_status_code(status);
    let _ = request.respond(response);
}
