//! Tests the verifier's HTTP client with the kinds of responses that model vendors and gateways are
//! reported to send.

use std::sync::atomic::{AtomicUsize, Ordering};

use rig::{MockHttpServer, RunOutput};
use serde_json::{Value, json};

use crate::pipelines::pipeline_world;

/// A verdict that lets the stage pass.
const APPROVAL: &str = r#"{"decision": "approve", "reason": "fine"}"#;

/// The HTTP status and the JSON body of one response from the verifier's endpoint.
type MockResponse = (&'static str, Value);

/// Returns a successful chat completion whose message has the given `content`.
fn completion(content: Value) -> MockResponse {
    ("200 OK", json!({"choices": [{"message": {"content": content}}]}))
}

/// Runs a pipeline of one stage, whose verifier sends `responses` in order and then repeats the
/// last one.
fn run_with_responses(responses: Vec<MockResponse>) -> RunOutput {
    let request_count = AtomicUsize::new(0);
    let verifier = MockHttpServer::start(move |_, stream| {
        let request_index = request_count.fetch_add(1, Ordering::Relaxed);
        let (status, body) = &responses[request_index.min(responses.len() - 1)];
        MockHttpServer::reply(stream, status, &body.to_string())
    });
    let world = pipeline_world("stages: [{name: A}]", "say done");
    world.write(
        "home/.cybervisor/config.yaml",
        format!("llm: {{api_key: k, base_url: '{}'}}", verifier.url()),
    );
    world.run("cybervisor 'do it'")
}

#[test]
fn a_verdict_is_found_after_reasoning_and_in_a_list_of_content_blocks() {
    // The reasoning contains braces, which must not be mistaken for the verdict's JSON.
    let text = format!("<think>fn main() {{}} is fine</think>\n{APPROVAL}");
    run_with_responses(vec![completion(json!(text))]).assert_success();

    let content_blocks = json!([
        {"type": "thinking", "thinking": [{"type": "text", "text": "{"}]},
        {"type": "text", "text": APPROVAL},
    ]);
    run_with_responses(vec![completion(content_blocks)]).assert_success();
}

#[test]
fn a_request_to_a_busy_service_is_retried() {
    let rate_limit_error = json!({"error": {"code": 429, "message": "slow down"}});
    for busy_response in [
        ("429 Too Many", rate_limit_error.clone()),
        ("200 OK", rate_limit_error),
        ("503 Busy", json!({})),
    ] {
        run_with_responses(vec![busy_response, completion(json!(APPROVAL))]).assert_success();
    }
}

#[test]
fn the_cause_of_an_error_is_taken_from_the_response_body() {
    let provider_error = json!({"error": {"code": 502, "message": "THE_PROVIDER is down"}});
    run_with_responses(vec![("200 OK", provider_error)]).assert_failure(1, "THE_PROVIDER is down");

    // A 403 for flagged content is not reported as a problem with the API key.
    let moderation_error = json!({
        "error": {"code": 403, "message": "flagged", "metadata": {"reasons": ["THE_REASON"]}},
    });
    let output = run_with_responses(vec![("403 Forbidden", moderation_error)])
        .assert_failure(1, "THE_REASON");
    assert!(!output.stderr.contains("rejects the key"), "{output}");
}

#[test]
fn openai_without_a_model_is_refused_before_the_first_stage() {
    // The agent always fails, so that this test never calls OpenAI even if the check is broken.
    let mut world = pipeline_world("stages: [{name: A}]", "exit 1");
    world.set_env("CYBERVISOR_LLM_API_KEY", "a-dummy-key");
    world.run("cybervisor 'do it'").assert_failure(1, "OpenAI has no model `auto`");
    assert!(world.prompts().is_empty());
}
