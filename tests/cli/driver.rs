//! Tests of the turn driver, using scripts as agents. Some of the scripts misbehave, and others
//! stand in for Cursor and Devin.

use std::process::Stdio;

use rig::{World, eventually};

use crate::pipelines::{ONE_STAGE, pipeline_world};

/// Shell code that prints a Claude message. Its text is "hi", an invalid UTF-8 byte and an unpaired
/// surrogate.
const PRINT_MALFORMED_TEXT: &str = concat!(
    r#"printf '{"type":"assistant","message":"#,
    r#"{"content":[{"type":"text","text":"hi \377 \\ud83d"}]}}\n'"#,
);
/// Shell code that prints the line with which Claude reports a successful turn.
const PRINT_SUCCESS: &str = r#"echo '{"type":"result","subtype":"success","is_error":false}'"#;

/// Returns a world whose cybo runs on the agent `engine`, which is replaced by a shell script.
fn scripted_agent_world(engine: &str, script: &str) -> World {
    let world = World::new();
    world.install_script(engine, script);
    world.run_ok(&format!("cybo init --engine {engine}"));
    world
}

/// Returns the script of an ACP agent that starts in `mode`.
///
/// The agent saves its arguments in `~/args`. After the prompt it sends a request with an unknown
/// method, and asks for permission to run a command. Its reply is the id of the chosen option.
fn acp_agent_script(mode: &str) -> String {
    format!(
        r#"echo "$@" >"$HOME/args"
        read -r line
        echo '{{"id":1,"result":{{}}}}'
        read -r line
        echo '{{"id":2,"result":{{"sessionId":"s","modes":{{"currentModeId":"{mode}"}}}}}}'
        read -r line
        echo '{{"id":"q","method":"vendor/question"}}'
        read -r line
        echo '{{"id":"p","method":"session/request_permission","params":{{
            "toolCall":{{"toolCallId":"c","title":"rm"}},
            "options":[
                {{"kind":"allow_always","optionId":"ever"}},
                {{"kind":"allow_once","optionId":"yes"}},
                {{"kind":"reject_once","optionId":"no"}}
            ]}}}}' | tr -d '\n'
        echo
        # The chosen option is the last string value in the response.
        read -r line
        option=${{line##*:\"}}
        option=${{option%%\"*}}
        update='{{"sessionUpdate":"agent_message_chunk","content":{{"text":"'$option'"}}}}'
        echo '{{"method":"session/update","params":{{"sessionId":"s","update":'"$update"'}}}}'
        echo '{{"id":3,"result":{{"stopReason":"end_turn"}}}}'"#
    )
}

#[test]
fn an_acp_permission_request_is_allowed_or_rejected_for_one_call_only() {
    let world = scripted_agent_world("cursor-agent", &acp_agent_script("agent"));
    assert_eq!(world.run_ok("cybo THE_PROMPT"), "no");
    assert_eq!(world.run_ok("cybo --approve all THE_PROMPT"), "yes");
    assert_eq!(world.read("home/args"), "acp\n");
}

#[test]
fn a_crash_is_not_mistaken_for_a_usage_limit_or_a_login_error() {
    for stderr in ["TypeError at cli.js:429:17", "cannot parse quota.json", "Error: no login.js"] {
        let world = pipeline_world(ONE_STAGE, &format!("echo '{stderr}' >&2; exit 1"));
        world.run("cybervisor 'do it'").assert_failure(1, "did not pass in 3 attempts");
    }
}

#[test]
fn an_agent_that_will_not_ask_is_not_started_under_ask() {
    let world = scripted_agent_world("devin", &acp_agent_script("bypass"));
    world.run("cybo go").assert_failure(1, "uses every tool without asking");
    world.run_ok("cybo --approve all go");

    let pi_without_extension = r#"read -r line
        echo '{"type":"response","command":"get_commands","success":true,"data":{"commands":[]}}'
        cat"#;
    scripted_agent_world("pi", pi_without_extension)
        .run("cybo go")
        .assert_failure(1, "did not load the extension");
}

#[test]
fn a_turn_survives_noise_invalid_bytes_a_huge_line_and_a_child_that_holds_stdout() {
    let print_noise = r#"echo a banner; echo '[1]'; echo '{"type":"new"}'"#;
    let print_huge_line = r"head -c 70000000 /dev/zero | tr '\0' x; echo";
    let script = format!(
        "setsid sleep 1000 &
        {print_noise}
        {print_huge_line}
        {PRINT_MALFORMED_TEXT}
        {PRINT_SUCCESS}
        sleep 1000"
    );
    let world = scripted_agent_world("claude", &script);
    assert_output!(world.run("cybo go"), @"
    exit status: 0
    --- stdout
    hi � �
    --- stderr
    warning: a line was skipped: an agent's output is limited to 64 MiB
    ");
    assert_eq!(world.processes(), Vec::<String>::new());
}

#[test]
fn a_turn_fails_if_the_agent_exits_without_reporting_success() {
    let script = format!("setsid sleep 1000 & {PRINT_MALFORMED_TEXT}; exit 0");
    let world = scripted_agent_world("claude", &script);
    world.run("cybo go").assert_failure(1, "claude failed: it exited with code 0");
    assert_eq!(world.processes(), Vec::<String>::new());

    // The error quotes the agent's stderr, with secrets redacted.
    let script = "echo \"Error: invalid API key $MY_KEY\" >&2; exit 1";
    let mut world = scripted_agent_world("claude", script);
    world.set_env("MY_KEY", "hunter2  hunter2\r");
    world.run("cybo go").assert_failure(
        1,
        "claude is not signed in: it exited with code 1: Error: invalid API key [hidden:MY_KEY]",
    );
}

#[test]
fn cancelling_kills_an_agent_that_ignores_signals() {
    let script = r#"trap '' TERM INT HUP; touch "$HOME/started"; exec yes '{"type":"new"}'"#;
    let world = scripted_agent_world("claude", script);
    let mut cybo = world.command_line("cybo go").stdin(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| world.path("home/started").exists()));

    world.signal("TERM", cybo.id().into());
    assert_eq!(cybo.wait().unwrap().code(), Some(130));
    assert_eq!(world.processes(), Vec::<String>::new());
}
