//! Tests the sandbox of sessions and cybos, which they have when nobody approves their tool calls.

use crate::sandbox::sandboxed_world;

/// A turn that tries to write to the other project and to add a Git hook, and replies with whether
/// the write worked.
const TURN: &str = r#"echo x >"$(git rev-parse --git-path hooks)/pre-commit"
if echo changed >"$HOME/../other/file"; then say allowed; else say refused; fi"#;

#[test]
fn a_cybo_is_confined_only_if_nobody_approves_its_tool_calls() {
    let mut world = sandboxed_world(TURN);
    world.run_ok("cybo init --name Atlas --engine claude");
    let output = world.run("cybo --approve all go").assert_success();
    assert_eq!(output.stdout.trim(), "refused");
    assert!(output.stderr.contains("undone: .git/hooks/pre-commit"), "{output}");
    assert!(!world.path("app/.git/hooks/pre-commit").exists());

    assert_eq!(world.run_ok("cybo --approve all --allow-write ../other go"), "allowed");
    assert_eq!(world.run_ok("cybo --approve all --no-sandbox go"), "allowed");
    assert_eq!(world.run_ok("cybo go"), "allowed");
    world.run("cybo --allow-write ../other go").assert_failure(2, "--approve all");

    world.set_env("CYBORGY_LANDLOCK_ABI", "0");
    let output = world.run("cybo --approve all go").assert_success();
    assert!(output.stderr.contains("no usable Landlock"), "{output}");
    world.write("home/.cyborgy/config.toml", "[sandbox]\nrequired = true");
    world.run("cybo --approve all go").assert_failure(1, "the sandbox is `required`");
}

#[test]
fn a_session_is_confined_says_so_and_is_widened_from_a_later_turn_on() {
    let world = sandboxed_world(TURN);
    let _worker = world.start_worker("");
    for options in ["", "--worktree"] {
        let start = format!("cyborgy sessions start --agent claude --approve all {options} go");
        let id = world.run_ok(&start);
        assert_eq!(world.run_ok(&format!("cyborgy sessions attach {id}")), "refused");
        assert!(!world.path("app/.git/hooks/pre-commit").exists());
        let notices = world.event_values(&id, "notice", "/text").join("\n");
        assert!(notices.contains("undone"), "{notices}");
        assert!(world.run_ok(&format!("cyborgy sessions show {id}")).contains("Landlock ABI"));

        // The warm agent is replaced, as it could not leave its sandbox.
        let send = format!("cyborgy sessions send {id} --wait");
        assert_eq!(world.run_ok(&format!("{send} --allow-write ../other go")), "allowed");
        assert_eq!(world.run_ok(&format!("{send} go")), "allowed");
    }
}

#[test]
fn a_worker_that_requires_the_sandbox_runs_no_session_without() {
    let world = sandboxed_world(TURN);
    world.write("home/.cyborgy/config.toml", "[sandbox]\nrequired = true");
    let _worker = world.start_worker("");
    let start = "cyborgy sessions start --agent claude --wait --no-sandbox go";
    world.run(start).assert_failure(2, "--approve all");
    world.run(&format!("{start} --approve all")).assert_failure(1, "cannot be turned off");
    assert_eq!(world.read("other/file"), "original");
}
