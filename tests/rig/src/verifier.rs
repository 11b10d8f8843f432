//! A chat endpoint on loopback that gives scripted verdicts, and records what it is sent.

use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Response, Server};

pub struct MockVerifier {
    server: Arc<Server>,
    requests: Arc<Mutex<Vec<Value>>>,
}

impl MockVerifier {
    /// Each answer is an HTTP status, `approve`, `block`, or any other text to say. The last repeats.
    pub fn start(answers: &'static [&'static str]) -> Self {
        let verifier = Self {
            server: Arc::new(Server::http("127.0.0.1:0").unwrap()),
            requests: Arc::default(),
        };
        let (server, requests) = (verifier.server.clone(), verifier.requests.clone());
        let answers = answers.iter().chain(answers.last().into_iter().cycle());
        thread::spawn(move || {
            for (mut request, answer) in server.incoming_requests().zip(answers) {
                let key = request
                    .headers()
                    .iter()
                    .find(|header| header.field.equiv("authorization"))
                    .map(|header| header.value.to_string());
                let body: Value = serde_json::from_reader(request.as_reader()).unwrap();
                requests
                    .lock()
                    .unwrap()
                    .push(json!({"path": request.url(), "key": key, "body": body}));
                let content = match *answer {
                    "approve" | "block" => {
                        json!({"decision": answer, "reason": "THE_REASON"}).to_string()
                    }
                    other => other.to_owned(),
                };
                // Real services repeat the key that they refuse.
                let reply = json!({
                    "choices": [{"message": {"content": content}}],
                    "error": {"message": key},
                    "usage": {"prompt_tokens": 100},
                });
                let _ = request.respond(
                    Response::from_string(reply.to_string())
                        .with_status_code(answer.parse().unwrap_or(200)),
                );
            }
        });
        verifier
    }

    pub fn url(&self) -> String {
        format!("http://{}/v1", self.server.server_addr())
    }

    /// Each has `path`, `key` and `body`.
    pub fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }
}

impl Drop for MockVerifier {
    fn drop(&mut self) {
        self.server.unblock();
    }
}
