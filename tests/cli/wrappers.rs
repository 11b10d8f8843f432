//! Tests how wrappers such as `cyborgy claude` start an agent.
//!
//! The agent here is a stand-in: a script that prints its pid and arguments, each followed by a
//! NUL, and then runs the shell code in `$STAND_IN`. The `real` suite tests how the real agents
//! use what they are given.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rig::{RunExt, World, snapshot_tree};

/// Returns a world that has stand-ins for Claude Code and Codex.
fn world_with_stand_ins() -> World {
    let world = World::new();
    world.install_stand_in("claude");
    world.install_stand_in("codex");
    world
}

#[test]
fn the_agent_replaces_the_wrapper_process() {
    const SIGPIPE: i32 = 13;

    let world = world_with_stand_ins();

    // The agent keeps the wrapper's pid, gets an argument that is not UTF-8, and sets the exit
    // code.
    let child = world
        .command_line("cyborgy claude")
        .arg(OsStr::from_bytes(b"caf\xe9"))
        .env("STAND_IN", "exit 42")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = child.id();
    let output = child.wait_with_output().unwrap();
    assert!(output.stdout.starts_with(format!("{pid}\0").as_bytes()));
    assert!(output.stdout.ends_with(b"\0caf\xe9\0"));
    assert_eq!(output.status.code(), Some(42));

    // Rust programs ignore SIGPIPE, and the agent must not inherit that setting.
    let output = world.command_line("cyborgy codex").env("STAND_IN", "kill -PIPE $$").run();
    assert_eq!(output.status.signal(), Some(SIGPIPE));

    // Transparent huge pages (THP) must be enabled for the agent, whatever the wrapper's allocator
    // has chosen for itself.
    let output =
        world.command_line("cyborgy codex").env("STAND_IN", "/bin/cat /proc/self/status").run();
    assert!(output.stdout.contains("THP_enabled:\t1"), "our allocator's setting reached the agent");

    // The agent reads the wrapper's stdin.
    let output = world
        .command_line("cyborgy codex")
        .env("STAND_IN", "read -r line; echo $line")
        .run_with_input(b"typed\n");
    assert!(output.stdout.ends_with("\0typed\n"));
}

#[test]
fn arguments_after_the_agent_name_are_passed_on_unchanged() {
    let world = world_with_stand_ins();
    world.run_ok("cyborgy roles create codex");
    let expected_args = ["--", "--role", "x", "", "--help", "-c", "developer_instructions=y"];
    for agent in ["claude", "codex"] {
        let output = world.run(&format!(
            "cyborgy --role codex {agent} -- --role x '' --help -c developer_instructions=y"
        ));
        assert!(output.agent_args().ends_with(&expected_args), "{output}");
    }
}

#[test]
fn commands_that_start_no_conversation_get_no_extra_arguments() {
    let world = world_with_stand_ins();
    for (agent, args) in
        [("claude", "mcp list"), ("claude", "--version"), ("codex", "login"), ("codex", "--help")]
    {
        let output = world.run(&format!("cyborgy {agent} {args}"));
        assert_eq!(output.agent_args().join(" "), args);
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

    // A link to Cyborgy's own binary does not count as the agent.
    world.symlink("bin/claude", rig::binary());
    world.run("cyborgy claude").assert_failure(127, "not installed");

    world.install_stand_in("codex");
    let output =
        world.run("cyborgy --role nothing codex").assert_failure(1, "no role is named `nothing`");
    assert_eq!(output.stdout, "");
}

#[test]
fn an_agent_script_that_calls_the_wrapper_again_does_not_loop_forever() {
    let world = world_with_stand_ins();
    world
        .command_line("cyborgy claude")
        .env("STAND_IN", "exec cyborgy claude")
        .run()
        .assert_failure(1, "keeps starting Cyborgy again");
}

#[test]
fn the_system_prompt_has_the_pinned_and_newest_notes_within_a_size_limit() {
    const MAX_NOTES_SECTION_BYTES: usize = 2000;

    let world = world_with_stand_ins();
    world.run_ok("cyborgy memory add 'the oldest, but pinned' --pin");
    let notes: String =
        (0..200).map(|number| format!("{{\"text\": \"note number {number}.\"}}\n")).collect();
    world.write("notes.jsonl", notes);
    world.run_ok("cyborgy memory import ../notes.jsonl");

    let output = world.command_line("cyborgy claude").run();
    let prompt = world.read(output.agent_arg("--append-system-prompt-file="));
    let section_start = prompt.find("The pinned and newest").unwrap();
    let notes_section = &prompt[section_start..];
    assert!(notes_section.len() <= MAX_NOTES_SECTION_BYTES);
    assert!(notes_section.contains("not orders"));
    assert!(notes_section.contains("the oldest, but pinned"));
    assert!(notes_section.contains("number 199."));
    assert!(!notes_section.contains("number 0."));
}

#[test]
fn notes_and_secrets_stay_out_of_argv_and_secrets_out_of_files() {
    let mut world = world_with_stand_ins();
    world.set_env("CYBORGY_SOME_TOKEN", "hunter2");
    world.run_ok("cyborgy memory add 'a private note'");
    world.run_ok("cyborgy roles create tester --instructions Test.");
    let claude_output = world.run("cyborgy --role tester claude");
    let codex_output = world.run("cyborgy --role tester codex");

    // Codex is told the names of the variables to pass to the MCP server, but not their values.
    let forwarded_variables = codex_output.agent_arg("mcp_servers.cyborgy.env_vars=");
    assert!(forwarded_variables.contains("\"CYBORGY_SOME_TOKEN\""));
    for output in [claude_output, codex_output] {
        assert!(!output.stdout.contains("hunter2"));
        assert!(!output.stdout.contains("private note"));
    }
    for content in snapshot_tree(&world.path("home")).values() {
        assert!(!String::from_utf8_lossy(content).contains("hunter2"));
    }
}

#[test]
fn a_broken_codex_config_is_named_but_not_quoted() {
    let world = world_with_stand_ins();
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
fn the_wrapper_does_not_restrict_which_cpus_the_agent_may_use() {
    let world = World::new();
    world.install_script("claude", "grep Cpus_allowed: /proc/self/status");
    assert_eq!(world.run_ok("cyborgy claude"), world.run_ok("claude"));
}
