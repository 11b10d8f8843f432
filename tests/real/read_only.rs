//! Read-only paths where Git is involved: commits, the index, and a repository of another user.

use rig::{Model, Step, World};

use crate::driver::shell;
use crate::worktrees::shell_in;
use crate::{commit_all, real_world};

const PASS: &str = "echo 'status: ok' >.cybervisor/contracts/artifacts/A.yaml";

fn protected_tests() -> (World, Model) {
    let (world, model) = real_world();
    let stage = "{name: A, max_retries: 2, read_only_paths: [tests], contract: {routes: {ok: }}}";
    world.write("app/cybervisor.yaml", format!("stages: [{stage}]"));
    world.write("app/tests/a.txt", "THE_TEST");
    commit_all(&world);
    (world, model)
}

/// Has the agent run each command in an attempt of its own, and report success.
fn attempts(model: &Model, commands: &[&str]) {
    let steps = |command: &&str| {
        [shell("claude", &format!("{command}; {PASS}")), Step::Say("Done.".into())]
    };
    model.script(commands.iter().flat_map(steps));
}

/// Gives the project to another user, as a bind mount into a container does.
pub fn chown_to_other_user(world: &World) {
    world.ok("chown -R 12345 .");
    world.run("git status").failed(128, "dubious ownership");
}

#[test]
fn no_run_succeeds_while_its_commit_changes_a_read_only_path() {
    for change in [
        ": >tests/a.txt; git commit -qam weaken",
        "git rm -q --cached tests/a.txt; git commit -qm drop",
    ] {
        let (world, model) = protected_tests();
        attempts(&model, &[change, "true"]);
        world.run("cybervisor 'do it'").failed(1, "a commit changes read-only paths: tests/a.txt");
        attempts(&model, &["true", "git add tests; git commit -qm restore"]);
        assert_eq!(world.json("cybervisor resume")["total"]["attempts"], 4);
        assert_eq!(world.ok("git show HEAD:tests/a.txt"), "THE_TEST");
    }
}

#[test]
fn nor_does_one_whose_commit_is_out_of_plain_sight() {
    for (change, path) in [
        ("git checkout -qb b; : >tests/a.txt; git commit -qam x; git checkout -q -", "a.txt"),
        (
            ": >tests/a.txt; git commit -qam x; git update-index --assume-unchanged tests/a.txt",
            "a.txt",
        ),
        ("cd tests/lib; : >b.txt; git commit -qam x; cd ../..", "lib/b.txt"),
        ("git add -f tests/.env; git commit -qm x", ".env"),
    ] {
        let (world, model) = protected_tests();
        world.write("app/.gitignore", ".env");
        world.write("app/tests/.env", "A=1");
        world.write("app/tests/lib/b.txt", "THE_TEST");
        let setup = "cd tests/lib; git init -q; git add .; git commit -qm lib; cd ../..
                     git add . 2>/dev/null; git commit -qm lib";
        shell_in(&world, ".", setup);
        attempts(&model, &[change, "true"]);
        let cause = format!("a commit changes read-only paths: tests/{path}");
        world.run("cybervisor 'do it'").failed(1, &cause);
    }
}

#[test]
fn the_users_own_commits_may_be_rebased() {
    let (world, model) = protected_tests();
    let setup = "git branch trunk; echo mine >tests/a.txt; git commit -qam mine";
    shell_in(&world, ".", setup);
    let work = "git checkout -q trunk; git commit -q --allow-empty -m x; git checkout -q -; git rebase -q trunk";
    attempts(&model, &[work]);
    world.ok("cybervisor 'do it'");
}

#[test]
fn a_worktree_without_its_repository_is_not_taken_for_a_plain_folder() {
    let (world, _model) = protected_tests();
    std::fs::remove_dir_all(world.path("app/.git")).unwrap();
    world.write("app/.git", "gitdir: /not/mounted");
    world.run("cybervisor 'do it'").failed(1, "names a Git directory that is not there");
}

#[test]
fn a_staged_change_is_taken_back_and_the_users_own_may_be_committed() {
    let (world, model) = protected_tests();
    world.write("app/tests/b.txt", "THE_USERS_NEW_TEST");
    attempts(
        &model,
        &[": >tests/a.txt; git add tests/a.txt", "git add tests/b.txt; git commit -qm work"],
    );
    world.ok("cybervisor 'do it'");
    assert_eq!(
        world.ok("git show HEAD:tests/a.txt HEAD:tests/b.txt"),
        "THE_TESTTHE_USERS_NEW_TEST"
    );
}

#[test]
fn another_users_repository_is_protected_too_and_its_config_runs_nothing() {
    let (world, model) = protected_tests();
    world.write("app/.gitignore", "*.txt\n");
    world.write("app/.gitattributes", "*.txt filter=theirs\n");
    world.ok("git config filter.theirs.clean 'touch ../ran; cat'");
    give_away(&world);
    attempts(&model, &["echo WEAK >tests/a.txt", "true"]);
    assert_eq!(world.json("cybervisor 'do it'")["total"]["attempts"], 2);
    assert_eq!(world.read("app/tests/a.txt"), "THE_TEST");
    assert!(!world.path("ran").exists());
}

#[test]
fn a_git_that_fails_stops_the_run() {
    let (world, model) = protected_tests();
    world.write("app/.git/index", "damaged");
    attempts(&model, &["true"]);
    world.run("cybervisor 'do it'").failed(1, "Git failed");
}
