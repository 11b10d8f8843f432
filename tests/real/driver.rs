//! The turn driver, through `cybo`, in the same scenario on each real agent.

use std::process::{Child, Stdio};

use rig::{Model, Run, Step, World, eventually};
use serde_json::{Value, json};

use crate::real_world;

fn shell(agent: &str, command: &str) -> Step {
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
    assert_eq!(world.ok("cybo --continue SECOND_PROMPT"), "The key is [hidden].");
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

    model.script([shell(agent, "touch allowed; echo hunter2hunter2")]);
    let allowed = world.run("cybo --json --approve all go").succeeded();
    assert!(world.path("app/allowed").exists() && !allowed.stdout.contains("hunter2"), "{allowed}");
    assert!(
        events(&allowed.stdout).iter().any(|event| event["type"] == "tool_result"),
        "{allowed}"
    );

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
    for (args, sent) in [
        ("--engine claude --model claude/claude-opus-4-8 --thinking low", "claude-opus-4-8"),
        ("--engine codex --model gpt-5.5 --thinking xhigh", "xhigh"),
        ("--engine gemini --model google/gemini-2.5-flash", "hello"),
        ("--engine opencode --model lab/scripted", "scripted"),
        ("--engine copilot --model gpt-5.5 --thinking low", "gpt-5.5"),
        ("--engine grok --model scripted --thinking low", "scripted"),
        ("--model lab/scripted --thinking off --no-session", "scripted"),
    ] {
        model.script([]);
        assert_eq!(world.ok(&format!("cybo {args} hello")), "Done.");
        model.assert_received(&[sent]);
    }
    assert!(
        rig::snapshot_tree(&world.path("home/.pi"))
            .keys()
            .all(|path| path.extension().is_none_or(|end| end != "jsonl"))
    );
}
