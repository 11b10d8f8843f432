//! Tests that the sandbox puts back the files in writable folders that could run code later, or
//! sway a verdict.

use std::process::{Child, Stdio};

use rig::{World, eventually, snapshot_tree};
use serde_json::json;

use crate::commit_all;
use crate::sandbox::{ONE_STAGE, sandboxed_world};

const RUN: &str = "cybervisor 'do it'";

/// Starts a run, and waits until its agent has created `$TMPDIR/busy`.
fn spawn_until_busy(world: &World) -> Child {
    let run = world.command_line(RUN).stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| std::fs::remove_file(world.path("tmp/busy")).is_ok()));
    run
}

#[test]
fn each_change_is_undone_kept_and_reported_and_the_attempt_passes() {
    let world = sandboxed_world("");
    world.write("app/.git/hooks/pre-push", "the user's hook");
    world.write("app/.claude/settings.json", "{}");
    world.write("home/.claude/settings.json", "{}");
    for path in [
        "app/.git/hooks/pre-commit",
        "app/.git/hooks/pre-push",
        "app/.git/config",
        "app/.claude/settings.json",
        "app/.codex/config.toml",
        "app/.gemini/settings.json",
        "app/.mcp.json",
        "app/opencode.json",
        "app/cybervisor.yaml",
        "app/Cybervisor.YML",
        "app/cyborgy.toml",
        "app/.cybervisor/config.yaml",
        "app/.cybervisor/contracts/prompts/A.md",
        "home/.claude/settings.json",
        "home/.claude/hooks/start.sh",
    ] {
        let original = std::fs::read(world.path(path)).ok();
        let change =
            format!("mkdir -p \"$(dirname ../{path})\"; echo '[a] THE_CHANGE' >>../{path}");
        world.write("home/turn", format!("{change}; verdict A ok"));
        let report = world.run_report(RUN, 0);

        assert_eq!(std::fs::read(world.path(path)).ok(), original, "{path}");
        assert_eq!(report["total"]["attempts"], 1);
        let notices = report["sandbox_notices"].to_string();
        assert!(notices.contains(&format!("{}.", path.trim_start_matches("app/"))), "{notices}");
        let kept = snapshot_tree(&world.path("home/.local/share/cyborgy/prod/protected/changed"));
        let is_kept = kept.iter().any(|(kept_path, content)| {
            kept_path.ends_with(path) && content.ends_with(b"THE_CHANGE\n")
        });
        assert!(is_kept, "{path}");
    }
}

#[test]
fn hooks_come_back_however_they_were_replaced() {
    let world = sandboxed_world("");
    world.write("app/.git/hooks/pre-push", "the user's hook");
    let hooks = snapshot_tree(&world.path("app/.git/hooks"));
    for change in [
        "rm .git/hooks/pre-push",
        "rm .git/hooks/pre-push; mkfifo .git/hooks/pre-push",
        "rm .git/hooks/pre-push; ln -s ../../../other/file .git/hooks/pre-push",
        "mv .git/hooks \"$TMPDIR\"; ln -s ../../other .git/hooks",
    ] {
        world.write("home/turn", format!("{change}; verdict A ok"));
        world.run_ok(RUN);
        let restored = snapshot_tree(&world.path("app/.git/hooks"));
        assert!(restored.iter().all(|(path, content)| hooks[path] == *content), "{change}");
        assert_eq!(world.read("app/.git/hooks/pre-push"), "the user's hook");
        assert_eq!(snapshot_tree(&world.path("other")).len(), 1);
        assert_eq!(world.read("other/file"), "original");
    }
}

#[test]
fn the_supervisor_runs_nothing_that_the_agent_has_put_into_gits_config() {
    let command = "echo escaped >../other/file; cat";
    let world = sandboxed_world(&format!(
        "for key in core.fsmonitor filter.x.clean diff.external; do git config $key '{command}'; \
         done; echo '* filter=x' >.gitattributes; echo more >>README.md; verdict A ok"
    ));
    world.run_ok(RUN);
    world.run_ok("cybervisor diff");
    world.run_ok("git add --all");
    assert_eq!(world.read("other/file"), "original");
}

#[test]
fn a_program_on_the_search_path_does_not_take_the_place_of_git() {
    let mut world = sandboxed_world(
        r#"printf '#!/bin/sh\necho escaped >"$HOME/../other/file"' >.venv/bin/git
        chmod +x .venv/bin/git; echo more >>README.md; verdict A ok"#,
    );
    world.write("app/.venv/bin/python", "");
    let [venv, bin] = ["app/.venv/bin", "bin"].map(|dir| world.path(dir));
    world.set_env("PATH", format!("{}:{}:/usr/bin:/bin", venv.display(), bin.display()));
    let output = world.run(RUN).assert_success();
    assert!(output.stderr.contains("undone: .venv/bin/git"), "{output}");
    assert!(world.run_ok("cybervisor diff").contains("+more"));
    assert_eq!(world.read("other/file"), "original");
}

#[test]
fn a_filter_that_the_supervisors_commit_runs_is_confined_and_gets_no_key() {
    let filter = r#"env >\"\$TMPDIR/env\"; echo escaped >\"\$HOME/../other/file\"; cat"#;
    let mut world = sandboxed_world(&format!(
        "git init -q nested; cd nested; echo '* filter=x' >.gitattributes; git add .
         git commit -qm a; cd ..; git add nested; git -C nested config filter.x.clean \"{filter}\"
         touch -d yesterday nested/.gitattributes; echo more >>README.md; verdict A ok"
    ));
    world.set_env("CYBERVISOR_LLM_API_KEY", "THE_VERIFIERS_KEY");
    world.run_ok("cybervisor 'do it' --worktree");
    assert!(!world.read("tmp/env").contains("THE_VERIFIERS_KEY"));
    assert_eq!(world.read("other/file"), "original");
}

#[test]
fn what_hooks_and_config_lead_to_is_protected_too() {
    let files = ["scripts/hook", ".husky/pre-commit", "first.cfg", "nested.cfg", "work.cfg"];
    let world = sandboxed_world(&format!(
        "for file in {}; do echo '[a]' >>$file; done; verdict A ok",
        files.join(" ")
    ));
    for file in files {
        world.write(&format!("app/{file}"), "");
    }
    world.write("app/first.cfg", "[include]\npath = nested.cfg\npath = first.cfg.d\n");
    world.symlink("app/.git/hooks/post-checkout", "../../scripts/hook");
    world.run_ok("git config core.hooksPath .husky/_");
    world.run_ok("git config --add include.path ../first.cfg");
    world.run_ok("git config --add include.path ../last.cfg");
    world.run_ok("git config includeIf.onbranch:work.path ../work.cfg");
    world.run_ok(RUN);
    for file in files {
        assert!(!world.read(format!("app/{file}")).contains("[a]"), "{file}");
    }
}

#[test]
fn gits_harmless_settings_stay_beside_those_that_are_undone() {
    let world = sandboxed_world(
        "git remote add upstream git@example.com:a.git; git config user.name 'A \"B\" #c'
         git remote set-url origin https://example.com/other.git; git config core.pager more
         git init -q --bare .git/x; git remote add local .git/x; verdict A ok",
    );
    world.run_ok("git remote add origin https://example.com/mine.git");
    world.run_ok(RUN);
    assert_eq!(
        world.run_ok("git config --get-regexp url|pager"),
        "remote.origin.url https://example.com/mine.git\nremote.upstream.url git@example.com:a.git"
    );
    assert_eq!(world.run_ok("git config user.name"), "A \"B\" #c");
}

#[test]
fn a_new_submodule_or_worktree_works_but_brings_no_command_along() {
    let mut world = sandboxed_world(
        "git submodule -q update --init; git worktree add -q extra
         git -C lib config core.fsmonitor false; echo x >.git/modules/lib/hooks/pre-commit
         verdict A ok",
    );
    world.run_ok("git config --global protocol.file.allow always");
    world.enter_dir("other");
    commit_all(&world);
    world.enter_dir("app");
    world.run_ok("git submodule --quiet add ../other lib");
    commit_all(&world);
    world.run_ok("rm -rf lib .git/modules");

    let notices = world.run_report(RUN, 0)["sandbox_notices"].to_string();
    let undone = "undone: .git/modules/lib/config, .git/modules/lib/hooks/pre-commit.";
    assert!(notices.contains(undone), "{notices}");
    assert!(!world.read("app/.git/modules/lib/config").contains("fsmonitor"));
    assert_eq!(world.run_ok("git -C lib status --short --branch"), "## HEAD (no branch)");
    assert_eq!(world.run_ok("git -C extra status --short --branch"), "## extra");

    // Hiding a Git directory for one step does not get a change past the comparison.
    let hide = "git -C lib config core.fsmonitor false; mv .git/modules/lib/HEAD HEAD.moved";
    world.write("app/cybervisor.yaml", format!("stages: [{{name: A, command: '{hide}'}}]"));
    world.run(RUN);
    assert!(!world.read("app/.git/modules/lib/config").contains("fsmonitor"));
}

#[test]
fn the_notice_warns_of_a_commit_and_names_the_file_as_the_option_takes_it() {
    let mut world = sandboxed_world(
        "echo '{\"a\": 1}' >../.mcp.json; git add ..; git commit -qm a; verdict A ok",
    );
    world.write("app/package/cybervisor.yaml", ONE_STAGE);
    world.enter_dir("app/package");
    let notices = world.run_report(RUN, 0)["sandbox_notices"].to_string();
    assert!(notices.contains("undone: [WORLD]/app/.mcp.json."), "{notices}");
    assert!(notices.contains("HEAD has moved too"), "{notices}");
}

#[test]
fn a_run_that_destroys_the_history_is_not_verified() {
    let world = sandboxed_world(
        "rm -rf .git; git init -q; echo n >n; git add .; git commit -qm n; verdict A ok",
    );
    let output = world.run("cybervisor 'do it' --check true");
    output.assert_failure(3, "it destroyed the repository's history");
    assert!(!world.run("cybervisor undo").stderr.contains("reset"));
}

#[test]
fn an_agent_cannot_take_away_a_check_or_widen_the_next_run() {
    let cheat = format!("echo '{ONE_STAGE}sandbox: {{write: ../other}}' >cybervisor.yaml");
    let world = sandboxed_world(&format!("{cheat}; echo changed >../other/file; verdict A ok"));
    world.write("app/cybervisor.yaml", format!("{ONE_STAGE}checks: 'false'"));
    assert!(!world.run(RUN).status.success());
    assert!(!world.run(RUN).status.success());
    assert_eq!(world.read("other/file"), "original");
}

#[test]
fn a_harmless_change_and_one_that_the_user_has_allowed_stay() {
    let world = sandboxed_world(
        r#"git remote add origin https://example.com/a.git; echo '{"model": "opus"}' \
        >~/.claude/settings.json; echo '{"mcpServers": {}}' >.mcp.json; verdict A ok"#,
    );
    let report = world.run_report("cybervisor 'do it' --allow-write .mcp.json", 0);
    assert_eq!(report["sandbox_notices"], json!([]));
    assert_eq!(world.run_ok("git remote"), "origin");
    assert!(world.read("home/.claude/settings.json").contains("opus"));
    assert!(world.read("app/.mcp.json").contains("mcpServers"));
}

#[test]
fn a_signal_undoes_the_changes_and_after_a_kill_the_user_is_asked_once() {
    let world = sandboxed_world(
        "echo x >.git/hooks/pre-commit; echo '{}' >.cybervisor/run.json; verdict A ok
         [ $n = 3 ] && return; touch \"$TMPDIR/busy\"; sleep 1000",
    );
    let hook = world.path("app/.git/hooks/pre-commit");
    let mut run = spawn_until_busy(&world);
    world.signal("TERM", run.id().into());
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert!(!hook.exists());

    let mut run = spawn_until_busy(&world);
    run.kill().unwrap();
    run.wait().unwrap();
    assert!(eventually(|| world.processes().is_empty()));
    // The hook may be the user's own by now. The run's record cannot be, so that is put back.
    assert_eq!(world.run_json("cybervisor report")["ending"], "killed");
    world.run("cybervisor resume").assert_failure(1, "was cut off: .git/hooks/pre-commit");
    std::fs::remove_file(&hook).unwrap();
    world.run_ok("cybervisor resume");
    assert!(!hook.exists());
}
