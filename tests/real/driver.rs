//! The turn driver, through `cybo`, in the same scenario on each real agent.

use std::process::{Child, Stdio};

use rig::{Model, Run, Step, World, eventually};
use serde_json::{Value, json};

use crate::real_world;

pub fn shell_tool_call(agent: &str, command: &str) -> Step {
    match agent {
        "claude" => Step::call("Bash", json!({"command": command})),
        "codex" => Step::call("exec_command", json!({"cmd": command, "yield_time_ms": 30_000})),
        "gemini" => Step::call("run_shell_command", json!({"command": command})),
        "grok" => {
            Step::call("run_terminal_command", json!({"command": command, "description": "Run it"}))
        }
        "pi" => Step::call("bash", json!({"command": command})),
        _ => Step::call("bash", json!({"command": command, "description": "Run it"})),
    }
}

fn events(stdout: &str) -> Vec<Value> {
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_ending(stdout: &str, status: &str) {
    assert_eq!(
        events(stdout).last().map(|event| &event["outcome"]["status"]),
        Some(&json!(status)),
        "{stdout}"
    );
}

fn scenario(agent: &str, (mut world, model): (World, Model)) {
    world.set("SOME_TOKEN", "hunter2hunter2");
    let codex = "home/.codex/config.toml";
    world.write(codex, format!("sandbox_mode = 'danger-full-access'\n{}", world.read(codex)));
    world.ok(&format!("cybo init --name Atlas --engine {agent}"));
    world.write("app/soul.md", "THE_SOUL");
    world.ok("cyborgy memory add OUR_NOTE");
    let remember = crate::every_agent::case(agent).call("remember", json!({"text": "unasked"}));
    let start = |line: &str| -> Child {
        world.line(line).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap()
    };

    model.script([Step::Say("The first answer.".into())]);
    assert_eq!(world.ok("cybo -- --FIRST_PROMPT"), "The first answer.");
    model.assert_received(&["You are Atlas.\n\nTHE_SOUL", "--FIRST_PROMPT", "OUR_NOTE"]);

    model.script([Step::Say("The key is hunter2hunter2.".into())]);
    assert_eq!(world.ok("cybo --continue SECOND_PROMPT"), "The key is [hidden:SOME_TOKEN].");
    model.assert_received(&["--FIRST_PROMPT", "The first answer.", "SECOND_PROMPT", "THE_SOUL"]);

    model.script([shell(agent, "cp README.md denied")]);
    let denied = world.run("cybo --json go");
    assert!(
        events(&denied.stdout).iter().any(|event| event["type"] == "approval_request"
            && event.to_string().contains("README.md denied")),
        "{denied}"
    );
    assert!(denied.stderr.contains("--approve all") && !world.path("app/denied").exists());

    model.script([remember, shell(agent, "touch denied")]);
    let denied = world.run("cybo go");
    assert!(!world.path("app/denied").exists(), "{denied}");
    assert_eq!(world.column("cyborgy memory search unasked", "agent"), [agent], "{denied}");

    let call = json!({"api": "pets", "operation": "getPet"});
    model.script([crate::every_agent::case(agent).call("call_api", call)]);
    let denied = world.run("cybo --json go");
    assert!(
        denied.stdout.contains("approval_request") && world.json("cyborgy apis log") == json!([]),
        "{denied}"
    );

    model.script([shell(agent, "touch allowed; echo hunter2hunter2")]);
    let allowed = world.run("cybo --json --approve all go").succeeded();
    assert!(world.path("app/allowed").exists() && !allowed.stdout.contains("hunter2"), "{allowed}");
    assert!(
        events(&allowed.stdout).iter().any(|event| event["type"] == "tool_result"),
        "{allowed}"
    );

    model.script([Step::Say("One.".into())]);
    let mut chat = world.terminal("cybo");
    chat.after("> ", "LIVE_ONE\r");
    chat.after("One.", "");
    assert!(
        eventually(|| model.requests().len() >= if agent == "grok" { 2 } else { 1 }),
        "Grok sums up each turn"
    );
    model.script([Step::Say("Two.".into())]);
    for (shown, typed) in [("> ", "LIVE_TWO\r"), ("Two.", ""), ("> ", "/exit\r")] {
        chat.after(shown, typed);
    }
    assert!(chat.exit_code() == Some(0) && model.received("LIVE_ONE"));

    model.script([Step::Hang]);
    let cybo = start("cybo --json go");
    assert!(eventually(|| !model.requests().is_empty()));
    world.command("sh").args(["-c", &format!("kill -INT {}", cybo.id())]).run().succeeded();
    let cancelled = cybo.wait_with_output().unwrap();
    assert_ending(&String::from_utf8_lossy(&cancelled.stdout), "cancelled");
    assert_eq!((cancelled.status.code(), world.processes()), (Some(130), Vec::new()));

    model.script([Step::Refuse(401)]);
    assert_ending(
        &world.run("cybo --json go").failed(1, "is not signed in").stdout,
        "not_signed_in",
    );

    model.script([shell(agent, "setsid sleep 987 & touch running; sleep 988")]);
    let mut cybo = start("cybo --approve all go");
    assert!(eventually(|| world.path("app/running").exists()));
    assert!(eventually(|| world.processes().iter().any(|process| process == "sleep\u{0}987\0")));
    cybo.kill().and_then(|()| cybo.wait()).unwrap();
    assert!(eventually(|| world.processes().is_empty()), "{:?}", world.processes());
}

macro_rules! on_each_agent {
    ($($agent:ident),*) => {$(
        #[test]
        fn $agent() {
            scenario(stringify!($agent), real_world());
        }
    )*};
}

on_each_agent!(claude, codex, gemini, opencode, copilot, grok, pi);

#[test]
fn old_pi() {
    let (world, model) = real_world();
    world.use_old_pi();
    scenario("pi", (world, model));
}

#[test]
fn a_usage_limit_is_told_from_a_failure_also_after_retries() {
    let (world, model) = real_world();
    world.write(
        "home/.pi/agent/settings.json",
        json!({"retry": {"maxRetries": 2, "baseDelayMs": 200}}).to_string(),
    );
    world.ok("cybo init --name Atlas");
    let check = |args: &str| {
        for (status, ending) in [(429, "usage_limited"), (400, "failed")] {
            model.script([Step::Refuse(status)]);
            assert_ending(
                &world.run(&format!("cybo --json {args} go")).failed(1, "error").stdout,
                ending,
            );
        }
    };
    ["--engine claude", "--engine codex", "--model lab/scripted"].into_iter().for_each(check);
    world.use_old_pi();
    check("--model lab/scripted");
}

#[test]
fn the_model_and_the_thinking_level_reach_the_model() {
    let (world, model) = real_world();
    world.ok("cybo init --name Atlas");
    let grok = world.read("home/.grok/config.toml");
    let other = grok[grok.find("[model.scripted]").unwrap()..].replace("scripted", "other-model");
    world.write("home/.grok/config.toml", grok + &other);
    // A value in a request stands on a line of its own.
    for (args, sent) in [
        (
            "--engine claude --model claude/claude-opus-4-8 --thinking low",
            &["\nclaude-opus-4-8\n", "\nlow\n"][..],
        ),
        ("--engine codex --model gpt-5.5 --thinking xhigh", &["\ngpt-5.5\n", "\nxhigh\n"]),
        ("--engine gemini --model google/gemini-other", &["/gemini-other:"]),
        ("--engine opencode --model lab/other-model", &["\nother-model\n"]),
        ("--engine copilot --model gpt-5.5 --thinking low", &["\ngpt-5.5\n", "\nlow\n"]),
        ("--engine grok --model other-model --thinking low", &["\nother-model\n"]),
        ("--model lab/other-model --thinking low --no-session", &["\nother-model\n", "\nlow\n"]),
    ] {
        model.script([]);
        assert_eq!(world.ok(&format!("cybo {args} hello")), "Done.");
        model.assert_received(sent);
    }
    assert!(
        rig::snapshot_tree(&world.path("home/.pi"))
            .keys()
            .all(|path| path.extension().is_none_or(|end| end != "jsonl"))
    );
}

/// Whether the agent asked about `command`, which was denied.
fn asks_about(world: &World, model: &Model, agent: &str, command: &str) -> bool {
    model.script([shell(agent, command)]);
    let asked =
        world.run(&format!("cybo --json --engine {agent} go")).stdout.contains("approval_request");
    assert!(
        !world.path("app/made").exists() && world.ok("git branch --list made").is_empty(),
        "{command} ran"
    );
    asked
}

#[test]
fn grok_asks_even_about_what_it_takes_for_harmless() {
    let (world, model) = real_world();
    world.ok("cybo init");
    for command in ["mkdir made", "git branch made"] {
        assert!(
            !asks_about(&world, &model, "grok", command) && model.received("run it again with")
        );
        assert!(asks_about(&world, &model, "grok", &format!("tee </dev/null && {command}")));
    }
}

#[test]
fn opencode_asks_whatever_its_config_allows_in_general() {
    let (world, model) = real_world();
    world.ok("cybo init");
    let asks_with = |config: Value| {
        world.write("app/opencode.json", config.to_string());
        asks_about(&world, &model, "opencode", "touch made")
    };
    assert!(asks_with(json!({
        "permission": {"bash": "ask", "*": "allow"},
        "agent": {"build": {"permission": {"bash": "allow"}}},
    })));
    assert!(
        !model.received("\ntask\n"),
        "it was offered subagents, whose questions never reach us"
    );
    assert!(!asks_with(json!({"permission": {"bash": {"touch *": "deny"}}})));
    assert!(
        !asks_with(json!({"agent": {"build": {"permission": "allow"}}}))
            && model.requests().is_empty()
    );
}

#[test]
fn claude_is_offered_no_background_tasks() {
    let (world, model) = real_world();
    world.ok("cybo init --engine claude");
    for (line, is_offered) in [("cyborgy claude -p go", true), ("cybo go", false)] {
        model
            .script([Step::call("Bash", json!({"command": "sleep 1", "run_in_background": true}))]);
        world.ok(&format!(
            "{line} {}",
            if is_offered { "--allowedTools Bash" } else { "--approve all" }
        ));
        assert_eq!(model.received("running in background"), is_offered, "{line}");
    }
}
