//! The turn driver against scripts: agents that misbehave, and stand-ins for Cursor and Devin.

use std::process::Stdio;

use rig::{RunExt, World, eventually};

const SAYS_HI: &str = r#"printf '{"type":"assistant","message":{"content":[{"type":"text","text":"hi \377 \\ud83d"}]}}\n'"#;
const SUCCEEDS: &str = r#"echo '{"type":"result","subtype":"success","is_error":false}'"#;

fn on(engine: &str, script: &str) -> World {
    let world = World::new();
    world.install_script(engine, script);
    world.run_ok(&format!("cybo init --engine {engine}"));
    world
}

/// An ACP agent in `mode` that asks to run a command, and says what it was answered.
fn acp_agent(mode: &str) -> String {
    format!(
        r#"echo "$@" >"$HOME/args"
        read -r line; echo '{{"id":1,"result":{{}}}}'
        read -r line; echo '{{"id":2,"result":{{"sessionId":"s","modes":{{"currentModeId":"{mode}"}}}}}}'
        read -r line; echo '{{"id":"q","method":"vendor/question"}}'; read -r line
        echo '{{"id":"p","method":"session/request_permission","params":{{"toolCall":{{"toolCallId":"c","title":"rm"}},"options":[
            {{"kind":"allow_always","optionId":"ever"}},{{"kind":"allow_once","optionId":"yes"}},{{"kind":"reject_once","optionId":"no"}}]}}}}' | tr -d '\n'; echo
        read -r line; line=${{line##*:\"}}
        echo '{{"method":"session/update","params":{{"sessionId":"s","update":{{"sessionUpdate":"agent_message_chunk","content":{{"text":"'${{line%%\"*}}'"}}}}}}}}'
        echo '{{"id":3,"result":{{"stopReason":"end_turn"}}}}'"#
    )
}

#[test]
fn an_acp_request_for_permission_is_answered_for_this_once() {
    let world = on("cursor-agent", &acp_agent("agent"));
    assert_eq!(
        [world.run_ok("cybo THE_PROMPT"), world.run_ok("cybo --approve all THE_PROMPT")],
        ["no", "yes"]
    );
    assert_eq!(world.read("home/args"), "acp\n");
}

#[test]
fn a_crash_is_an_ordinary_failure_whatever_its_words() {
    for stderr in ["TypeError at cli.js:429:17", "cannot parse quota.json", "Error: no login.js"] {
        let world = crate::pipelines::pipeline_world(
            crate::pipelines::ONE_STAGE,
            &format!("echo '{stderr}' >&2; exit 1"),
        );
        world.run("cybervisor 'do it'").assert_failure(1, "did not pass in 3 attempts");
    }
}

#[test]
fn an_agent_that_will_not_ask_is_not_started_under_ask() {
    let world = on("devin", &acp_agent("bypass"));
    world.run("cybo go").assert_failure(1, "uses every tool without asking");
    world.run_ok("cybo --approve all go");

    let without_extension = r#"read -r line; echo '{"type":"response","command":"get_commands","success":true,"data":{"commands":[]}}'; cat"#;
    on("pi", without_extension).run("cybo go").assert_failure(1, "did not load the extension");
}

#[test]
fn noise_bad_bytes_huge_lines_and_a_child_on_the_pipe_are_survived() {
    let noise = "echo a banner; echo '[1]'; echo '{\"type\":\"new\"}'; head -c 70000000 /dev/zero | tr '\\0' x; echo";
    let world =
        on("claude", &format!("setsid sleep 1000 & {noise}; {SAYS_HI}; {SUCCEEDS}; sleep 1000"));
    assert_output!(world.run("cybo go"), @"
    exit status: 0
    --- stdout
    hi � �
    --- stderr
    warning: a line was skipped: an agent's answer is limited to 64 MiB
    ");
    assert_eq!(world.processes(), [""; 0]);
}

#[test]
fn only_a_reported_success_is_one() {
    let world = on("claude", &format!("setsid sleep 1000 & {SAYS_HI}; exit 0"));
    world.run("cybo go").assert_failure(1, "claude failed: it exited with code 0");
    assert_eq!(world.processes(), [""; 0]);

    let mut world = on("claude", "echo \"Error: invalid API key $MY_KEY\" >&2; exit 1");
    world.set_env("MY_KEY", "hunter2  hunter2\r");
    world.run("cybo go").assert_failure(
        1,
        "claude is not signed in: it exited with code 1: Error: invalid API key [hidden:MY_KEY]",
    );
}

#[test]
fn a_cancel_ends_an_agent_that_ignores_it() {
    let world =
        on("claude", r#"trap '' TERM INT HUP; touch "$HOME/started"; exec yes '{"type":"new"}'"#);
    let mut cybo = world.command_line("cybo go").stdin(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| world.path("home/started").exists()));
    world
        .command("/bin/sh")
        .args(["-c", &format!("kill -TERM {}", cybo.id())])
        .run()
        .assert_success();
    assert_eq!((cybo.wait().unwrap().code(), world.processes()), (Some(130), Vec::new()));
}
