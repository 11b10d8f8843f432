//! The verifier's endpoint, as model vendors and gateways are reported to answer.

use std::sync::atomic::{AtomicUsize, Ordering};

use rig::{MockHttpServer, RunOutput};
use serde_json::{Value, json};

use crate::pipelines::{pipeline_world, prompts};

const APPROVAL: &str = r#"{"decision": "approve", "reason": "fine"}"#;

fn saying(content: Value) -> (&'static str, Value) {
    ("200 OK", json!({"choices": [{"message": {"content": content}}]}))
}

/// Runs one stage whose verifier gives these answers in turn. The last one repeats.
fn run_with(answers: Vec<(&'static str, Value)>) -> RunOutput {
    let asked = AtomicUsize::new(0);
    let verifier = MockHttpServer::start(move |_, stream| {
        let (status, body) = &answers[asked.fetch_add(1, Ordering::Relaxed).min(answers.len() - 1)];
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
fn a_verdict_is_read_after_reasoning_and_from_a_list() {
    run_with(vec![saying(json!(format!("<think>fn main() {{}} is fine</think>\n{APPROVAL}")))])
        .assert_success();
    let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": "{"}]});
    run_with(vec![saying(json!([thinking, {"type": "text", "text": APPROVAL}]))]).assert_success();
}

#[test]
fn a_busy_service_is_asked_again() {
    let limited = json!({"error": {"code": 429, "message": "slow down"}});
    for busy in [("429 Too Many", limited.clone()), ("200 OK", limited), ("503 Busy", json!({}))] {
        run_with(vec![busy, saying(json!(APPROVAL))]).assert_success();
    }
}

#[test]
fn the_real_cause_of_a_refusal_is_shown() {
    run_with(vec![("200 OK", json!({"error": {"code": 502, "message": "THE_PROVIDER is down"}}))])
        .assert_failure(1, "THE_PROVIDER is down");
    let flagged = json!({"error": {"code": 403, "message": "flagged", "metadata": {"reasons": ["THE_REASON"]}}});
    let ran = run_with(vec![("403 Forbidden", flagged)]).assert_failure(1, "THE_REASON");
    assert!(!ran.stderr.contains("rejects the key"), "{ran}");
}

#[test]
fn openai_with_no_model_is_refused_before_the_first_stage() {
    // The agent fails, so that no version of Cyborgy gets as far as to call OpenAI.
    let mut world = pipeline_world("stages: [{name: A}]", "exit 1");
    world.set_env("CYBERVISOR_LLM_API_KEY", "a-dummy-key");
    world.run("cybervisor 'do it'").assert_failure(1, "OpenAI has no model `auto`");
    assert!(prompts(&world).is_empty());
}
