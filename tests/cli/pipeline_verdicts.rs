//! A stage passes only by its contract or the verifier.

use rig::{MockVerifier, World};

use crate::pipelines::{ONE_STAGE, launch_count, pipeline_world, prompts};

const KEY: &str = "sk-the-users-key";

fn verified_by(answers: &'static [&'static str], turn: &str) -> (World, MockVerifier) {
    let (world, verifier) =
        (pipeline_world("stages: [{name: A, max_retries: 2}]", turn), MockVerifier::start(answers));
    world.write(
        "home/.cybervisor/config.yaml",
        format!("llm: {{api_key: {KEY}, base_url: '{}', model: judge}}", verifier.url()),
    );
    (world, verifier)
}

fn assert_key_is_nowhere(world: &World, output: &str) {
    let files = rig::snapshot_tree(&world.cwd);
    assert!(
        !output.contains(KEY)
            && !files.values().any(|content| String::from_utf8_lossy(content).contains(KEY)),
        "{output}"
    );
}

#[test]
fn a_block_continues_the_conversation_with_the_reason() {
    let (world, verifier) = verified_by(&["block", "approve"], "say REPLY_$n");
    assert_eq!(world.run_json("cybervisor run THE_TASK")["total"]["input_tokens"], 220);
    assert!(launch_count(&world) == 1 && prompts(&world)[1].contains("THE_REASON"));
    let request = verifier.requests().remove(1);
    assert_eq!(
        [&request["path"], &request["key"], &request["body"]["model"]],
        ["/v1/chat/completions", &format!("Bearer {KEY}"), "judge"]
    );
    assert!(
        ["THE_TASK", "REPLY_2"]
            .iter()
            .all(|text| request["body"]["messages"][1].to_string().contains(text))
    );
}

#[test]
fn the_last_attempt_is_judged_like_the_others() {
    let (world, verifier) = verified_by(&["block"], "say done");
    world
        .run("cybervisor 'do it'")
        .assert_failure(1, "did not pass in 2 attempts: the verifier says: THE_REASON");
    assert_eq!([launch_count(&world), prompts(&world).len(), verifier.requests().len()], [2, 8, 8]);
}

#[test]
fn a_verifier_without_a_verdict_passes_nothing_and_costs_no_further_turn() {
    for (answers, code, message, requests) in [
        (&["401"], 1, "rejects the key", 1),
        (&["429"], 75, "has reached a usage limit", 4),
        (&["500"], 1, "500 Internal Server Error", 3),
        (&["Looks good to me!"], 1, "its answer was \"Looks good to me!\"", 3),
    ] {
        let (world, verifier) = verified_by(answers, "say done");
        let ran = world.run("cybervisor 'do it'").assert_failure(code, message);
        assert_eq!([prompts(&world).len(), verifier.requests().len()], [1, requests]);
        assert_key_is_nowhere(&world, &ran.stderr);
    }
    let (mut world, _verifier) = verified_by(&["500", "approve"], "say done");
    world.run_ok("cybervisor 'do it'");
    // Bound, so that nothing else can answer there, and then closed.
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    world.set_env("CYBERVISOR_LLM_BASE_URL", format!("http://{closed}"));
    world.run("cybervisor 'do it'").assert_failure(1, "the verifier gave no verdict");
}

#[test]
fn what_a_later_stage_lacks_fails_before_the_first() {
    let world = pipeline_world(
        "stages: [{name: A, command: ': >ran'}, {name: B}, {name: C, agent: codex, contract: {routes: {ok: }}}]",
        "",
    );
    world.write("app/.cybervisor/artifacts/kept.md", "");
    world
        .run("cybervisor 'do it'")
        .assert_failure(1, "stage `B`: it has no contract, so it needs the verifier");
    world.write("home/.cybervisor/config.yaml", "llm: {agent: mock}");
    world.run("cybervisor 'do it'").assert_failure(1, "cannot judge a real agent's work");
    world.write("home/.cybervisor/config.yaml", "llm: {agent: claude}");
    world.run("cybervisor 'do it'").assert_failure(127, "stage `C`: Codex is not installed");
    assert!(
        !world.path("app/ran").exists() && world.path("app/.cybervisor/artifacts/kept.md").exists()
    );
    world.run_ok("cybervisor 'do it' --end-before B");
}

#[test]
fn an_agent_can_be_the_verifier() {
    let mut world = pipeline_world(
        "stages: [{name: A}]",
        r#"case $n in 2) say '{\"decision\":\"block\",\"reason\":\"THE_REASON\"}';; 4) say '{\"decision\":\"approve\",\"reason\":\"r\"}';; *) say THE_REPLY;; esac"#,
    );
    world.set_env("CYBERVISOR_LLM_AGENT", "claude");
    world.run_ok("cybervisor 'do it'");
    let prompts = prompts(&world);
    assert!(
        launch_count(&world) == 3
            && prompts[1].contains("THE_REPLY")
            && prompts[2].contains("THE_REASON")
    );
}

#[test]
fn the_key_reaches_no_agent_script_or_log() {
    let (mut world, verifier) =
        verified_by(&["approve"], "env >agents-env; say \"$(cat ~/.cybervisor/config.yaml)\"");
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: A}, {name: B, command: '/usr/bin/env >commands-env; /bin/cat ~/.cybervisor/config.yaml'}]",
    );
    assert_key_is_nowhere(&world, &world.run("cybervisor 'do it'").assert_success().stderr);
    world.write(
        "home/.cybervisor/config.yaml",
        "llm: {api_key: another-key, model: other, agent: codex}",
    );
    for (name, value) in [
        ("API_KEY", KEY),
        ("BASE_URL", &format!("{}/chat/completions/", verifier.url())),
        ("MODEL", "from-ci"),
    ] {
        world.set_env(&format!("CYBERVISOR_LLM_{name}"), value);
    }
    assert_key_is_nowhere(&world, &world.run("cybervisor 'do it'").assert_success().stderr);
    let request = verifier.requests().remove(1);
    assert_eq!(
        [&request["path"], &request["key"], &request["body"]["model"]],
        ["/v1/chat/completions", &format!("Bearer {KEY}"), "from-ci"]
    );
}

#[test]
fn the_key_never_goes_where_the_project_says() {
    let (mut world, _users) = verified_by(&["block"], "say done");
    let projects = MockVerifier::start(&["approve"]);
    world.set_env("CYBERVISOR_LLM_API_KEY", KEY);
    world.write("app/.cybervisor/config.yaml", format!("llm: {{base_url: '{}'}}", projects.url()));
    world.run("cybervisor 'do it'").assert_failure(1, "your key is not sent there");
    world.write(
        "app/.cybervisor/config.yaml",
        format!("llm: {{base_url: '{}', api_key: its-own}}", projects.url()),
    );
    world.run_ok("cybervisor 'do it'");
    assert_eq!(
        Vec::from_iter(projects.requests().iter().map(|request| &request["key"])),
        ["Bearer its-own"]
    );
}

#[test]
fn only_a_fresh_and_whole_artifact_passes() {
    let pipeline = "stages: [{name: Z, command: ':'}, {name: A, max_retries: 1, keep_artifacts: ['notes/*.md'], contract: {required_tasks: [Read it], routes: {ok: }}}]";
    let world = pipeline_world(
        pipeline,
        "case $n in 2) mkdir notes; touch notes/a.md;; 3) verdict A ok;; 4) verdict A ok 'Completed Tasks: [Read it]';; esac",
    );
    world.run_ok("cybervisor 'do it'");
    for (prompt, reason) in prompts(&world)[1..].iter().zip([
        "do not: notes/*.md",
        "has not been written",
        "lacks Read it",
    ]) {
        assert!(prompt.contains(reason), "{prompt}");
    }
    world.run("cybervisor --start-stage A").assert_failure(1, "has not been written");

    pipeline_world(ONE_STAGE, "verdict A ok; exit 0")
        .run("cybervisor 'do it'")
        .assert_failure(1, "it exited with code 0");
    pipeline_world(ONE_STAGE, "mkfifo .cybervisor/contracts/artifacts/A.yaml")
        .run("cybervisor 'do it'")
        .assert_failure(1, "has not been written");
}

#[test]
fn a_backup_or_an_empty_folder_does_not_pass_for_an_artifact() {
    let stage =
        "{name: A, max_retries: 1, keep_artifacts: ['**/report.md'], contract: {routes: {ok: {}}}}";
    let world =
        pipeline_world(&format!("stages: [{stage}]"), "mkdir -p docs/report.md; verdict A ok");
    world.write("app/.cybervisor/backups/A/old/report.md", "An earlier run's.");
    world.run("cybervisor run it").assert_failure(1, "**/report.md");
}

#[test]
fn a_handoff_that_no_prompt_could_hold_is_sent_back() {
    let routes = "{ok: {next_stage: B, injections: [Findings]}}";
    let pipeline = format!(
        "stages: [{{name: A, contract: {{routes: {routes}}}}}, {{name: B, command: 'true'}}]"
    );
    let turn =
        "verdict A ok \"Findings: $(head -c $((n == 1 ? 2000000 : 9)) /dev/zero | tr '\\0' x)\"";
    let world = pipeline_world(&pipeline, turn);
    world.run_ok("cybervisor run it");
    assert!(prompts(&world)[1].contains("it hands on more than 256 KiB"));
}

#[test]
fn a_process_that_an_agent_has_orphaned_is_reaped_during_its_turn() {
    let turn =
        "pid=$(sh -c 'sleep 0.1 & echo $!'); while kill -0 $pid; do sleep 0.02; done; verdict A ok";
    let stage = "{name: A, stall_timeout: 20s, max_retries: 1, contract: {routes: {ok: {}}}}";
    pipeline_world(&format!("stages: [{stage}]"), turn).run_ok("cybervisor run it");
}
