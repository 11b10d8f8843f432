//! Tests that an agent's stage passes only if it meets its contract or the verifier approves it.

use std::net::TcpListener;

use rig::{MockVerifier, World};
use serde_json::Value;

use crate::pipelines::{ONE_STAGE, launch_count, pipeline_world};

/// The API key for the verifier in the user's own config.
const USER_API_KEY: &str = "sk-the-users-key";

/// Returns a project whose only stage has no contract and two attempts, and the mock verifier that
/// judges that stage. See [`MockVerifier::start`] for the meaning of `responses`.
fn world_with_verifier(
    responses: &'static [&'static str],
    turn_script: &str,
) -> (World, MockVerifier) {
    let world = pipeline_world("stages: [{name: A, max_retries: 2}]", turn_script);
    let verifier = MockVerifier::start(responses);
    let url = verifier.url();
    let config = format!("llm: {{api_key: {USER_API_KEY}, base_url: '{url}', model: judge}}");
    world.write("home/.cybervisor/config.yaml", config);
    (world, verifier)
}

/// Asserts that the user's API key is neither in `output` nor in any file of the project.
fn assert_key_is_not_leaked(world: &World, output: &str) {
    assert!(!output.contains(USER_API_KEY), "{output}");
    for content in rig::snapshot_tree(&world.cwd).values() {
        assert!(!String::from_utf8_lossy(content).contains(USER_API_KEY), "{output}");
    }
}

/// Asserts that a request to the verifier asked `model` for a chat completion with the user's key.
fn assert_is_chat_request(request: &Value, model: &str) {
    assert_eq!(request["path"], "/v1/chat/completions");
    assert_eq!(request["key"], format!("Bearer {USER_API_KEY}"));
    assert_eq!(request["body"]["model"], model);
}

#[test]
fn a_block_verdict_sends_its_reason_to_the_same_conversation() {
    let (world, verifier) = world_with_verifier(&["block", "approve"], "say REPLY_$n");
    let summary = world.run_json("cybervisor run THE_TASK");
    // Each of the two turns uses 10 tokens, and each of the two verdicts uses 100.
    assert_eq!(summary["total"]["input_tokens"], 220);
    assert_eq!(launch_count(&world), 1);
    assert!(world.prompts()[1].contains("THE_REASON"));

    let second_request = verifier.requests().remove(1);
    assert_is_chat_request(&second_request, "judge");
    let message = second_request["body"]["messages"][1].to_string();
    assert!(message.contains("THE_TASK"));
    assert!(message.contains("REPLY_2"));
}

#[test]
fn the_last_attempt_is_judged_like_the_others() {
    let (world, verifier) = world_with_verifier(&["block"], "say done");
    world
        .run("cybervisor 'do it'")
        .assert_failure(1, "did not pass in 2 attempts: the verifier says: THE_REASON");

    // Each attempt has a first turn and three repair turns, and every turn is judged.
    assert_eq!(launch_count(&world), 2);
    assert_eq!(world.prompts().len(), 8);
    assert_eq!(verifier.requests().len(), 8);
}

#[test]
fn a_verifier_that_gives_no_verdict_stops_the_run_without_another_turn() {
    for (responses, exit_code, expected_error, expected_requests) in [
        (&["401"], 1, "rejects the key", 1),
        (&["429"], 75, "has reached a usage limit", 4),
        (&["500"], 1, "500 Internal Server Error", 3),
        (&["Looks good to me!"], 1, "its response was \"Looks good to me!\"", 3),
    ] {
        let (world, verifier) = world_with_verifier(responses, "say done");
        let output = world.run("cybervisor 'do it'").assert_failure(exit_code, expected_error);
        assert_eq!(world.prompts().len(), 1);
        assert_eq!(verifier.requests().len(), expected_requests);
        assert_key_is_not_leaked(&world, &output.stderr);
    }

    // A single server error is retried.
    let (mut world, _verifier) = world_with_verifier(&["500", "approve"], "say done");
    world.run_ok("cybervisor 'do it'");

    // Binding a port and closing it again gives an address at which nothing else is listening.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed_address = listener.local_addr().unwrap();
    drop(listener);
    world.set_env("CYBERVISOR_LLM_BASE_URL", format!("http://{closed_address}"));
    world.run("cybervisor 'do it'").assert_failure(1, "the verifier gave no verdict");
}

#[test]
fn a_missing_requirement_of_a_later_stage_fails_the_run_before_the_first_stage() {
    let pipeline = "stages: [\
        {name: A, command: ': >ran'}, \
        {name: B}, \
        {name: C, agent: codex, contract: {routes: {ok: }}}]";
    let world = pipeline_world(pipeline, "");
    world.write("app/.cybervisor/artifacts/kept.md", "");

    world
        .run("cybervisor 'do it'")
        .assert_failure(1, "stage `B`: it has no contract, so it needs the verifier");
    world.write("home/.cybervisor/config.yaml", "llm: {agent: mock}");
    world.run("cybervisor 'do it'").assert_failure(1, "cannot judge a real agent's work");
    world.write("home/.cybervisor/config.yaml", "llm: {agent: claude}");
    world.run("cybervisor 'do it'").assert_failure(127, "stage `C`: Codex is not installed");
    assert!(!world.path("app/ran").exists());
    assert!(world.path("app/.cybervisor/artifacts/kept.md").exists());

    // The stages that a run will not reach are not checked.
    world.run_ok("cybervisor 'do it' --end-before B");
}

#[test]
fn an_agent_can_be_the_verifier() {
    // One script plays both parts: it does the work in turns 1 and 3, and judges in turns 2 and 4.
    let turn_script = concat!(
        "case $n in ",
        r#"2) say '{\"decision\":\"block\",\"reason\":\"THE_REASON\"}';; "#,
        r#"4) say '{\"decision\":\"approve\",\"reason\":\"r\"}';; "#,
        "*) say THE_REPLY;; esac",
    );
    let mut world = pipeline_world("stages: [{name: A}]", turn_script);
    world.set_env("CYBERVISOR_LLM_AGENT", "claude");
    world.run_ok("cybervisor 'do it'");

    let prompts = world.prompts();
    assert_eq!(launch_count(&world), 3);
    assert!(prompts[1].contains("THE_REPLY"));
    assert!(prompts[2].contains("THE_REASON"));
}

#[test]
fn the_key_reaches_no_agent_script_or_log() {
    // The agent and the command both save their environment in the project, and print the config.
    let turn_script = "env >agents-env; say \"$(cat ~/.cybervisor/config.yaml)\"";
    let (mut world, verifier) = world_with_verifier(&["approve"], turn_script);
    let pipeline = "stages: [{name: A}, \
        {name: B, command: '/usr/bin/env >commands-env; /bin/cat ~/.cybervisor/config.yaml'}]";
    world.write("app/cybervisor.yaml", pipeline);
    let output = world.run("cybervisor 'do it'").assert_success();
    assert_key_is_not_leaked(&world, &output.stderr);

    // The same holds when the key comes from environment variables, which override the config.
    world.write(
        "home/.cybervisor/config.yaml",
        "llm: {api_key: another-key, model: other, agent: codex}",
    );
    world.set_env("CYBERVISOR_LLM_API_KEY", USER_API_KEY);
    world.set_env("CYBERVISOR_LLM_BASE_URL", format!("{}/chat/completions/", verifier.url()));
    world.set_env("CYBERVISOR_LLM_MODEL", "from-ci");
    let output = world.run("cybervisor 'do it'").assert_success();
    assert_key_is_not_leaked(&world, &output.stderr);
    assert_is_chat_request(&verifier.requests()[1], "from-ci");
}

#[test]
fn the_key_never_goes_where_the_project_says() {
    let (mut world, _user_verifier) = world_with_verifier(&["block"], "say done");
    let project_verifier = MockVerifier::start(&["approve"]);
    let url = project_verifier.url();
    world.set_env("CYBERVISOR_LLM_API_KEY", USER_API_KEY);
    world.write("app/.cybervisor/config.yaml", format!("llm: {{base_url: '{url}'}}"));
    world.run("cybervisor 'do it'").assert_failure(1, "your key is not sent there");

    // A project may name its own verifier if it also brings its own key.
    let config_with_key = format!("llm: {{base_url: '{url}', api_key: its-own}}");
    world.write("app/.cybervisor/config.yaml", config_with_key);
    world.run_ok("cybervisor 'do it'");
    let requests = project_verifier.requests();
    let received_keys: Vec<_> = requests.iter().map(|request| &request["key"]).collect();
    assert_eq!(received_keys, ["Bearer its-own"]);
}

#[test]
fn only_a_fresh_and_complete_artifact_passes() {
    let pipeline = "stages: [{name: Z, command: ':'}, \
        {name: A, max_retries: 1, keep_artifacts: ['notes/*.md'], \
        contract: {required_tasks: [Read it], routes: {ok: }}}]";
    // The agent does nothing in turn 1, and then meets one more requirement in each turn.
    let turn_script = "case $n in \
        2) mkdir notes; touch notes/a.md;; \
        3) verdict A ok;; \
        4) verdict A ok 'Completed Tasks: [Read it]';; \
        esac";
    let world = pipeline_world(pipeline, turn_script);
    world.run_ok("cybervisor 'do it'");
    let expected_reasons = ["do not: notes/*.md", "has not been written", "lacks Read it"];
    for (repair_prompt, reason) in world.prompts()[1..].iter().zip(expected_reasons) {
        assert!(repair_prompt.contains(reason), "{repair_prompt}");
    }

    // The artifact of the previous run does not count.
    world.run("cybervisor --start-stage A").assert_failure(1, "has not been written");

    // Neither does the artifact of an agent that exits before it has finished its turn.
    pipeline_world(ONE_STAGE, "verdict A ok; exit 0")
        .run("cybervisor 'do it'")
        .assert_failure(1, "it exited with code 0");

    // A named pipe is not an artifact, and must not block the run.
    pipeline_world(ONE_STAGE, "mkfifo .cybervisor/contracts/artifacts/A.yaml")
        .run("cybervisor 'do it'")
        .assert_failure(1, "has not been written");
}

#[test]
fn a_backup_or_an_empty_folder_does_not_count_as_an_artifact() {
    let stage =
        "{name: A, max_retries: 1, keep_artifacts: ['**/report.md'], contract: {routes: {ok: {}}}}";
    let pipeline = format!("stages: [{stage}]");
    let world = pipeline_world(&pipeline, "mkdir -p docs/report.md; verdict A ok");
    world.write("app/.cybervisor/backups/A/old/report.md", "An earlier run's.");
    world.run("cybervisor run it").assert_failure(1, "**/report.md");
}

#[test]
fn a_handoff_that_is_too_large_for_a_prompt_is_sent_back_to_the_agent() {
    let routes = "{ok: {next_stage: B, injections: [Findings]}}";
    let pipeline = format!(
        "stages: [{{name: A, contract: {{routes: {routes}}}}}, {{name: B, command: 'true'}}]"
    );
    // The findings are 2 MB long in the first turn, and 9 bytes long in the second.
    let turn_script =
        "verdict A ok \"Findings: $(head -c $((n == 1 ? 2000000 : 9)) /dev/zero | tr '\\0' x)\"";
    let world = pipeline_world(&pipeline, turn_script);
    world.run_ok("cybervisor run it");
    assert!(world.prompts()[1].contains("it hands on more than 256 KiB"));
}

#[test]
fn a_process_that_an_agent_has_orphaned_is_reaped_during_its_turn() {
    // `kill -0` succeeds on a zombie, so this loop ends only when the orphan has been reaped.
    let turn_script =
        "pid=$(sh -c 'sleep 0.1 & echo $!'); while kill -0 $pid; do sleep 0.02; done; verdict A ok";
    let stage = "{name: A, stall_timeout: 20s, max_retries: 1, contract: {routes: {ok: {}}}}";
    let world = pipeline_world(&format!("stages: [{stage}]"), turn_script);
    world.run_ok("cybervisor run it");
}
