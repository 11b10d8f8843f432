//! How the wrappers start an agent, seen by a stand-in. What agents make of it is in `real`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rig::{RunExt, World, snapshot_tree};

fn world() -> World {
    let world = World::new();
    world.install_stand_in("claude");
    world.install_stand_in("codex");
    world
}

#[test]
fn the_agent_replaces_our_process() {
    let world = world();
    let mut launch = world.command_line("cyborgy claude");
    let child = launch
        .arg(OsStr::from_bytes(b"caf\xe9"))
        .env("STAND_IN", "exit 42")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = child.id();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.stdout.starts_with(format!("{pid}\0").as_bytes())
            && output.stdout.ends_with(b"\0caf\xe9\0")
    );
    assert_eq!(output.status.code(), Some(42));

    // Rust ignores SIGPIPE, which the agent must not inherit.
    assert_eq!(
        world.command_line("cyborgy codex").env("STAND_IN", "kill -PIPE $$").run().status.signal(),
        Some(13)
    );
    let status =
        world.command_line("cyborgy codex").env("STAND_IN", "/bin/cat /proc/self/status").run();
    assert!(status.stdout.contains("THP_enabled:\t1"), "our allocator's setting reached the agent");
    let echo = world
        .command_line("cyborgy codex")
        .env("STAND_IN", "read -r line; echo $line")
        .run_with_input(b"typed\n");
    assert!(echo.stdout.ends_with("\0typed\n"));
}

#[test]
fn everything_after_the_agent_is_the_agents() {
    let world = world();
    world.run_ok("cyborgy roles create codex");
    for agent in ["claude", "codex"] {
        let ran = world.run(&format!(
            "cyborgy --role codex {agent} -- --role x '' --help -c developer_instructions=y"
        ));
        assert!(
            ran.agent_args().ends_with(&[
                "--",
                "--role",
                "x",
                "",
                "--help",
                "-c",
                "developer_instructions=y"
            ]),
            "{ran}"
        );
    }
}

#[test]
fn commands_that_start_no_conversation_are_left_alone() {
    let world = world();
    for (agent, args) in
        [("claude", "mcp list"), ("claude", "--version"), ("codex", "login"), ("codex", "--help")]
    {
        assert_eq!(world.run(&format!("cyborgy {agent} {args}")).agent_args().join(" "), args);
    }
    assert!(snapshot_tree(&world.path("home")).is_empty());
}

#[test]
fn a_missing_agent_or_role_stops_the_launch() {
    let world = World::new();
    assert_output!(world.run("cyborgy claude"), @"
    exit status: 127
    --- stderr
    error: Claude Code is not installed: there is no `claude` on PATH
    hint: run `npm install -g @anthropic-ai/claude-code`
    ");
    world.symlink("bin/claude", rig::binary());
    world.run("cyborgy claude").assert_failure(127, "not installed");
    world.install_stand_in("codex");
    assert_eq!(
        world
            .run("cyborgy --role nothing codex")
            .assert_failure(1, "no role is named `nothing`")
            .stdout,
        ""
    );
}

#[test]
fn a_script_that_wraps_us_again_does_not_loop() {
    world()
        .command_line("cyborgy claude")
        .env("STAND_IN", "exec cyborgy claude")
        .run()
        .assert_failure(1, "keeps starting Cyborgy again");
}

#[test]
fn the_brief_has_the_pinned_and_newest_notes_within_its_budget() {
    let world = world();
    world.run_ok("cyborgy memory add 'the oldest, but pinned' --pin");
    let notes: String =
        (0..200).map(|number| format!("{{\"text\": \"note number {number}.\"}}\n")).collect();
    world.write("notes.jsonl", notes);
    world.run_ok("cyborgy memory import ../notes.jsonl");

    let prompt = world
        .read(world.command_line("cyborgy claude").run().agent_arg("--append-system-prompt-file="));
    let notes = &prompt[prompt.find("The pinned and newest").unwrap()..];
    assert!(notes.len() <= 2000 && notes.contains("not orders"));
    assert!(
        notes.contains("the oldest, but pinned")
            && notes.contains("number 199.")
            && !notes.contains("number 0.")
    );
}

#[test]
fn notes_and_secrets_stay_out_of_argv_and_secrets_out_of_files() {
    let mut world = world();
    world.set_env("CYBORGY_SOME_TOKEN", "hunter2");
    world.run_ok("cyborgy memory add 'a private note'");
    world.run_ok("cyborgy roles create tester --instructions Test.");
    let [claude, codex] =
        ["claude", "codex"].map(|agent| world.run(&format!("cyborgy --role tester {agent}")));
    assert!(codex.agent_arg("mcp_servers.cyborgy.env_vars=").contains("\"CYBORGY_SOME_TOKEN\""));
    for ran in [claude, codex] {
        assert!(!ran.stdout.contains("hunter2") && !ran.stdout.contains("private note"));
    }
    for content in snapshot_tree(&world.path("home")).values() {
        assert!(!String::from_utf8_lossy(content).contains("hunter2"));
    }
}

#[test]
fn a_broken_codex_config_is_named_but_not_quoted() {
    let world = world();
    world.run_ok("cyborgy roles create tester");
    world.write("home/.codex/config.toml", "model = 'a'\nkey = 'hunter2\n");
    assert_output!(world.run("cyborgy --role tester codex"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/home/.codex/config.toml: line 2: invalid literal string, expected `'`
    hint: correct it: Codex cannot read this file either
    ");
}

#[test]
fn an_agent_may_use_every_core_that_we_may() {
    let world = World::new();
    world.install_script("claude", "grep Cpus_allowed: /proc/self/status");
    assert_eq!(world.run_ok("cyborgy claude"), world.run_ok("claude"));
}
