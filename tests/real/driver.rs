//! Tests the driver, which runs an agent's turns over its protocol with no terminal interface.
//!
//! The tests use the `cybo` command, which chats with a cybo (a saved persona). Most of them run
//! one scenario on each real agent.

use std::process::{Child, Stdio};

use rig::{MockModel, ModelReply, RunExt, World, eventually};
use serde_json::{Value, json};

use crate::every_agent::agent_case;
use crate::real_world;

/// Returns a reply that runs `command` with the shell tool of `agent`.
pub fn shell_tool_call(agent: &str, command: &str) -> ModelReply {
    let (tool, input) = match agent {
        "claude" => ("Bash", json!({"command": command})),
        "codex" => ("exec_command", json!({"cmd": command, "yield_time_ms": 30_000})),
        "gemini" => ("run_shell_command", json!({"command": command})),
        "grok" => ("run_terminal_command", json!({"command": command, "description": "Run it"})),
        "pi" => ("bash", json!({"command": command})),
        _ => ("bash", json!({"command": command, "description": "Run it"})),
    };
    ModelReply::tool_call(tool, input)
}

/// Waits for the extra request with which Grok summarizes a turn of `request_count` requests.
/// Otherwise that request could arrive late, and consume the first reply of the next script.
pub fn wait_for_turn_summary(agent: &str, model: &MockModel, request_count: usize) {
    if agent == "grok" {
        assert!(eventually(|| model.requests().len() > request_count), "Grok sums up each turn");
    }
}

/// Parses the output of `cybo --json`, which has one event per line.
fn parse_events(stdout: &str) -> Vec<Value> {
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that the last event in the output of `cybo --json` ends the turn with `status`.
#[track_caller]
fn assert_outcome(stdout: &str, status: &str) {
    let events = parse_events(stdout);
    let actual_status = events.last().map(|event| &event["outcome"]["status"]);
    assert_eq!(actual_status, Some(&json!(status)), "{stdout}");
}

/// Starts a command line with no stdin and a piped stdout, without waiting for it.
fn spawn_in_background(world: &World, line: &str) -> Child {
    world.command_line(line).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap()
}

/// Creates a cybo that runs on `agent`, and takes it through every check of the driver in turn.
fn run_scenario(agent: &str, (mut world, model): (World, MockModel)) {
    world.set_env("SOME_TOKEN", "hunter2hunter2");
    let codex_config_path = "home/.codex/config.toml";
    let codex_config = world.read(codex_config_path);
    world.write(codex_config_path, format!("sandbox_mode = 'danger-full-access'\n{codex_config}"));
    world.run_ok(&format!("cybo init --name Atlas --engine {agent}"));
    world.write("app/soul.md", "THE_SOUL");
    world.run_ok("cyborgy memory add OUR_NOTE");

    assert_conversation_continues(&world, &model);
    assert_unapproved_calls_are_denied(agent, &world, &model);
    assert_approved_command_runs(agent, &world, &model);
    assert_chat_keeps_its_history(agent, &world, &model);
    assert_interrupt_cancels_turn(&world, &model);
    assert_rejected_key_is_reported(&world, &model);
    assert_kill_leaves_no_process(agent, &world, &model);
}

/// Asserts that a first turn gets the soul and the notes, that `--continue` resumes its
/// conversation, and that a secret in a reply is redacted.
fn assert_conversation_continues(world: &World, model: &MockModel) {
    // The prompt starts with dashes, and the agent must not treat it as an option.
    model.set_script([ModelReply::Text("The first answer.".into())]);
    assert_eq!(world.run_ok("cybo -- --FIRST_PROMPT"), "The first answer.");
    model.assert_received(&["You are Atlas.\n\nTHE_SOUL", "--FIRST_PROMPT", "OUR_NOTE"]);

    model.set_script([ModelReply::Text("The key is hunter2hunter2.".into())]);
    assert_eq!(world.run_ok("cybo --continue SECOND_PROMPT"), "The key is [hidden:SOME_TOKEN].");
    model.assert_received(&["--FIRST_PROMPT", "The first answer.", "SECOND_PROMPT", "THE_SOUL"]);
}

/// Asserts that shell commands and API calls are denied when nobody can approve them, and that the
/// `remember` tool needs no approval.
fn assert_unapproved_calls_are_denied(agent: &str, world: &World, model: &MockModel) {
    model.set_script([shell_tool_call(agent, "cp README.md denied")]);
    let output = world.run("cybo --json go");
    let asked_about_command = parse_events(&output.stdout).iter().any(|event| {
        event["type"] == "approval_request" && event.to_string().contains("README.md denied")
    });
    assert!(asked_about_command, "{output}");
    assert!(output.stderr.contains("--approve all"));
    assert!(!world.path("app/denied").exists());

    let case = agent_case(agent);
    model.set_script([
        case.tool_call("remember", json!({"text": "preapproved"})),
        shell_tool_call(agent, "touch denied"),
    ]);
    let output = world.run("cybo go");
    assert!(!world.path("app/denied").exists(), "{output}");
    assert_eq!(
        world.json_column("cyborgy memory search preapproved", "agent"),
        [agent],
        "{output}"
    );

    model.set_script([case.tool_call("call_api", json!({"api": "pets", "operation": "getPet"}))]);
    let output = world.run("cybo --json go");
    assert!(output.stdout.contains("approval_request"), "{output}");
    assert_eq!(world.run_json("cyborgy apis log"), json!([]), "{output}");
}

/// Asserts that `--approve all` lets a command run, and that a secret in its output is redacted.
fn assert_approved_command_runs(agent: &str, world: &World, model: &MockModel) {
    model.set_script([shell_tool_call(agent, "touch allowed; echo hunter2hunter2")]);
    let output = world.run("cybo --json --approve all go").assert_success();
    assert!(world.path("app/allowed").exists(), "{output}");
    assert!(!output.stdout.contains("hunter2"), "{output}");
    let events = parse_events(&output.stdout);
    assert!(events.iter().any(|event| event["type"] == "tool_result"), "{output}");
}

/// Asserts that the second turn of a chat on a terminal continues the first.
fn assert_chat_keeps_its_history(agent: &str, world: &World, model: &MockModel) {
    model.set_script([ModelReply::Text("One.".into())]);
    let mut chat = world.spawn_terminal("cybo");
    chat.wait_and_type("> ", "LIVE_ONE\r");
    chat.wait_for("One.");
    wait_for_turn_summary(agent, model, 1);

    model.set_script([ModelReply::Text("Two.".into())]);
    chat.wait_and_type("> ", "LIVE_TWO\r");
    chat.wait_for("Two.");
    chat.wait_and_type("> ", "/exit\r");
    assert_eq!(chat.exit_code(), Some(0));
    assert!(model.received("LIVE_ONE"));
}

/// Asserts that SIGINT cancels a turn that is waiting for the model, and leaves no process behind.
fn assert_interrupt_cancels_turn(world: &World, model: &MockModel) {
    const INTERRUPTED_EXIT_CODE: i32 = 130;

    model.set_script([ModelReply::Hang]);
    let cybo = spawn_in_background(world, "cybo --json go");
    assert!(eventually(|| !model.requests().is_empty()));

    world.command("sh").args(["-c", &format!("kill -INT {}", cybo.id())]).run().assert_success();
    let output = cybo.wait_with_output().unwrap();
    assert_outcome(&String::from_utf8_lossy(&output.stdout), "cancelled");
    assert_eq!(output.status.code(), Some(INTERRUPTED_EXIT_CODE));
    assert_eq!(world.processes(), Vec::<String>::new());
}

/// Asserts that an HTTP 401 from the model is reported as a missing login.
fn assert_rejected_key_is_reported(world: &World, model: &MockModel) {
    model.set_script([ModelReply::HttpError(401)]);
    let output = world.run("cybo --json go").assert_failure(1, "is not signed in");
    assert_outcome(&output.stdout, "not_signed_in");
}

/// Asserts that killing `cybo` also ends the agent and its commands, even a detached one.
fn assert_kill_leaves_no_process(agent: &str, world: &World, model: &MockModel) {
    // `/proc` ends each argument of a command line with a NUL.
    const DETACHED_SLEEP_CMDLINE: &str = "sleep\u{0}987\0";

    model.set_script([shell_tool_call(agent, "setsid sleep 987 & touch running; sleep 988")]);
    let mut cybo = spawn_in_background(world, "cybo --approve all go");
    let is_detached_sleep_running =
        || world.processes().iter().any(|cmdline| cmdline == DETACHED_SLEEP_CMDLINE);
    assert!(eventually(|| world.path("app/running").exists()));
    assert!(eventually(is_detached_sleep_running));

    cybo.kill().unwrap();
    cybo.wait().unwrap();
    assert!(eventually(|| world.processes().is_empty()), "{:?}", world.processes());
}

crate::test_each_agent!(run_scenario);

#[test]
fn a_usage_limit_is_distinguished_from_a_failure_even_after_retries() {
    let (world, model) = real_world();
    let pi_settings = json!({"retry": {"maxRetries": 2, "baseDelayMs": 200}});
    world.write("home/.pi/agent/settings.json", pi_settings.to_string());
    world.run_ok("cybo init --name Atlas");

    let assert_errors_are_classified = |options: &str| {
        for (http_status, expected_outcome) in [(429, "usage_limited"), (400, "failed")] {
            model.set_script([ModelReply::HttpError(http_status)]);
            let output = world.run(&format!("cybo --json {options} go")).assert_failure(1, "error");
            assert_outcome(&output.stdout, expected_outcome);
        }
    };
    assert_errors_are_classified("--engine claude");
    assert_errors_are_classified("--engine codex");

    // Without `--engine`, the cybo runs on PI.
    assert_errors_are_classified("--model lab/scripted");
    world.use_pi_0_73();
    assert_errors_are_classified("--model lab/scripted");
}

#[test]
fn the_chosen_model_and_thinking_level_are_sent_in_the_request() {
    let (world, model) = real_world();
    world.run_ok("cybo init --name Atlas");

    // Give Grok a second model, by copying the section of its config that defines the first.
    let grok_config = world.read("home/.grok/config.toml");
    let section_start = grok_config.find("[model.scripted]").unwrap();
    let other_model_section = grok_config[section_start..].replace("scripted", "other-model");
    world.write("home/.grok/config.toml", grok_config + &other_model_section);

    // The mock model records each JSON string of a request on its own line, so a text between two
    // newlines matches a whole value.
    let cases: [(&str, &[&str]); 7] = [
        (
            "--engine claude --model claude/claude-opus-4-8 --thinking low",
            &["\nclaude-opus-4-8\n", "\nlow\n"],
        ),
        ("--engine codex --model gpt-5.5 --thinking xhigh", &["\ngpt-5.5\n", "\nxhigh\n"]),
        ("--engine gemini --model google/gemini-other", &["/gemini-other:"]),
        ("--engine opencode --model lab/other-model", &["\nother-model\n"]),
        ("--engine copilot --model gpt-5.5 --thinking low", &["\ngpt-5.5\n", "\nlow\n"]),
        ("--engine grok --model other-model --thinking low", &["\nother-model\n"]),
        ("--model lab/other-model --thinking low --no-session", &["\nother-model\n", "\nlow\n"]),
    ];
    for (options, expected_texts) in cases {
        // With an empty script, the model answers "Done."
        model.set_script([]);
        assert_eq!(world.run_ok(&format!("cybo {options} hello")), "Done.");
        model.assert_received(expected_texts);
    }

    // PI ran with `--no-session`, so it must not have saved a transcript.
    let has_transcript = rig::snapshot_tree(&world.path("home/.pi"))
        .keys()
        .any(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    assert!(!has_transcript);
}

/// Has the model request `command`, and returns whether the agent asked for approval.
///
/// Nobody is there to approve it, so this also asserts that the command did not run. The command
/// must be one that would create a file, folder or branch named `made`.
fn asks_for_approval(world: &World, model: &MockModel, agent: &str, command: &str) -> bool {
    model.set_script([shell_tool_call(agent, command)]);
    let output = world.run(&format!("cybo --json --engine {agent} go"));
    assert!(!world.path("app/made").exists(), "{command} ran");
    assert!(world.run_ok("git branch --list made").is_empty(), "{command} ran");
    output.stdout.contains("approval_request")
}

#[test]
fn grok_needs_approval_even_for_commands_that_it_considers_harmless() {
    let (world, model) = real_world();
    world.run_ok("cybo init");
    for command in ["mkdir made", "git branch made"] {
        // Grok would run the command without asking. A hook denies it, and tells the model to
        // retry with a prefix that Grok always asks about.
        assert!(!asks_for_approval(&world, &model, "grok", command));
        assert!(model.received("run it again with"));

        let prefixed_command = format!("tee </dev/null && {command}");
        assert!(asks_for_approval(&world, &model, "grok", &prefixed_command));
    }
}

#[test]
fn opencode_runs_no_command_without_approval_whatever_its_config_allows() {
    let (world, model) = real_world();
    world.run_ok("cybo init");
    let asks_with_config = |config: Value| {
        world.write("app/opencode.json", config.to_string());
        asks_for_approval(&world, &model, "opencode", "touch made")
    };

    assert!(asks_with_config(json!({
        "permission": {"bash": "ask", "*": "allow"},
        "agent": {"build": {"permission": {"bash": "allow"}}},
    })));
    // `task` is the tool that starts a subagent.
    assert!(
        !model.received("\ntask\n"),
        "it was offered subagents, whose questions never reach us"
    );

    // A command that the user's config denies is refused without asking.
    assert!(!asks_with_config(json!({"permission": {"bash": {"touch *": "deny"}}})));

    // If OpenCode's agent is set to allow everything, the turn fails before the prompt is sent.
    assert!(!asks_with_config(json!({"agent": {"build": {"permission": "allow"}}})));
    assert!(model.requests().is_empty());
}

#[test]
fn claude_can_run_background_tasks_under_cyborgy_claude_but_not_under_cybo() {
    let (world, model) = real_world();
    world.run_ok("cybo init --engine claude");
    for (line, runs_in_background) in
        [("cyborgy claude -p go --allowedTools Bash", true), ("cybo go --approve all", false)]
    {
        let input = json!({"command": "sleep 1", "run_in_background": true});
        model.set_script([ModelReply::tool_call("Bash", input)]);
        world.run_ok(line);
        assert_eq!(model.received("running in background"), runs_in_background, "{line}");
    }
}
