//! Tests `cybervisor --worktree`, and what a new worktree of a run or a session is given.

use std::process::Stdio;

use rig::{World, eventually};

use crate::checks::{IMPLEMENT_WELL, make_project};
use crate::commit_all;
use crate::worktrees::shell_in;

/// A check that passes only in a worktree that has all that [`add_worktree_extras`] provides.
const HAS_EXTRAS: &str = "test -f .env && test ! -e other.secret && test -f vendor/lib/lib.txt \
                          && test -f installed.secret";

/// Gives the repository an included ignored file, a submodule and a set-up command.
fn add_worktree_extras(world: &World) {
    world.write("app/.gitignore", ".env\n*.secret\n");
    world.write("app/.worktreeinclude", "\u{feff}.env\r\n");
    world.write("app/.env", "A=1");
    world.write("app/other.secret", "");
    // The submodule's origin is gone afterwards, so it has to come from the user's own copy.
    let setup = "git init -q ../lib; echo lib >../lib/lib.txt
        git -C ../lib add .; git -C ../lib commit -qm lib
        git -c protocol.file.allow=always submodule add -q \"$PWD/../lib\" vendor/lib; rm -rf ../lib
        git config cyborgy.worktreeSetup 'cp \"$CYBORGY_WORKTREE_SOURCE/.env\" installed.secret'";
    shell_in(world, ".", setup);
    commit_all(world);
}

#[test]
fn several_runs_work_at_once_and_each_commits_on_its_own_branch() {
    // No run gets past Implement until all three are there.
    let work = "Implement) echo \"echo $$\" >feature-$$.sh; touch ~/at-$$
        until [ $(ls ~ | grep -c ^at-) = 3 ]; do sleep 0.05; done;;";
    let world = make_project(work);
    world.write("app/app.sh", "echo uncommitted\n");
    let start = |task: &str| {
        let mut command = world.command_line(&format!("cybervisor '{task}' --worktree"));
        command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    for mut run in ["Add the café menu", "Fix it", "Fix it"].map(start) {
        assert!(run.wait().unwrap().success());
    }

    let branches = world.run_ok("git for-each-ref --format=%(refname:short) refs/heads/cybervisor");
    assert_eq!(branches, "cybervisor/add-the-cafe-menu\ncybervisor/fix-it\ncybervisor/fix-it-2");
    assert_eq!(world.run_ok("git status --porcelain"), " M app.sh");
    for branch in branches.lines() {
        let files = world.run_ok(&format!("git diff --name-only main {branch}"));
        assert!(files.starts_with("feature-") && files.lines().count() == 1, "{files}");
        assert_eq!(world.run_json(&format!("cybervisor report --run {branch}"))["branch"], branch);
    }
    assert!(world.run_ok("cybervisor status").contains("Other runs"));
}

#[test]
fn the_commit_of_an_unverified_run_says_so_and_needs_no_git_identity() {
    let world = make_project("Implement) : >tests/test_app.sh;;");
    world.write("home/.gitconfig", "");
    world.run_report("cybervisor 'Fix it' --worktree", 3);
    let message = world.run_ok("git log -1 --format=%B cybervisor/fix-it");
    assert!(message.starts_with("Fix it\n\nThe run is not verified: it deleted"), "{message}");
}

#[test]
fn a_killed_run_in_a_worktree_is_resumed_from_where_it_was_started() {
    let hang = "Verify) [ -e ~/hung ] || { touch ~/hung ~/busy; sleep 1000; };;";
    let world = make_project(&format!("{IMPLEMENT_WELL}\n{hang}"));
    let mut run = world.spawn_until_busy("cybervisor 'Fix it' --worktree");
    run.kill().unwrap();
    run.wait().unwrap();
    assert!(eventually(|| world.processes().is_empty()));

    world.run_ok("cybervisor resume");
    assert_eq!(world.run_ok("git diff --name-only main cybervisor/fix-it"), "feature.sh");
}

#[test]
fn a_runs_worktree_has_included_files_submodules_and_the_set_up() {
    let world = make_project(IMPLEMENT_WELL);
    add_worktree_extras(&world);
    world.run_ok(&format!("cybervisor 'Fix it' --worktree --check '{HAS_EXTRAS}'"));
    assert_eq!(world.run_ok("git diff --name-only main cybervisor/fix-it"), "feature.sh");

    // A failed set-up leaves neither a worktree nor a branch.
    world.write("app/cybervisor.yaml", "worktree_setup: echo THE_CAUSE; false");
    world.run("cybervisor 'Try it' --worktree").assert_failure(1, "THE_CAUSE");
    assert_eq!(world.run_ok("git worktree list").lines().count(), 2);
    assert_eq!(world.run_ok("git branch --list cybervisor/try-it"), "");
}

#[test]
fn a_sessions_worktree_has_included_files_submodules_and_the_set_up() {
    let world = make_project("");
    add_worktree_extras(&world);
    let _worker = world.start_worker("");
    world.run_ok("cyborgy sessions start --agent mock --worktree --wait go");
    let work_dir = world.json_column("cyborgy sessions list", "work_folder").remove(0);
    shell_in(&world, &work_dir, HAS_EXTRAS);

    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    world.run_ok(&format!("cyborgy sessions remove {id}"));
    assert!(!world.path(work_dir).exists());
}
