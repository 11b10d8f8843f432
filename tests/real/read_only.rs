//! Tests a pipeline's read-only paths where Git is involved: commits, the index, and a repository
//! that another user owns.

use rig::{MockModel, ModelReply, World};

use crate::driver::shell_tool_call;
use crate::worktrees::shell_in;
use crate::{commit_all, real_world};

/// The shell command with which the agent reports that stage `A` succeeded.
const REPORT_SUCCESS: &str = "echo 'status: ok' >.cybervisor/contracts/artifacts/A.yaml";

/// Returns a repository with a pipeline whose only stage, `A`, must not change `tests/`.
fn world_with_read_only_tests() -> (World, MockModel) {
    let (world, model) = real_world();
    let stage = "{name: A, max_retries: 2, read_only_paths: [tests], contract: {routes: {ok: }}}";
    world.write("app/cybervisor.yaml", format!("stages: [{stage}]"));
    world.write("app/tests/a.txt", "THE_TEST");
    commit_all(&world);
    (world, model)
}

/// Scripts one attempt for each command, in which the agent runs the command and reports success.
fn script_attempts(model: &MockModel, commands: &[&str]) {
    let mut replies = Vec::new();
    for command in commands {
        replies.push(shell_tool_call("claude", &format!("{command}; {REPORT_SUCCESS}")));
        replies.push(ModelReply::Text("Done.".into()));
    }
    model.set_script(replies);
}

/// Makes another user the owner of the project, as a bind mount into a container does.
pub fn chown_to_other_user(world: &World) {
    world.run_ok("chown -R 12345 .");
    world.run("git status").assert_failure(128, "dubious ownership");
}

#[test]
fn no_run_succeeds_while_its_commit_changes_a_read_only_path() {
    for change in [
        ": >tests/a.txt; git commit -qam weaken",
        "git rm -q --cached tests/a.txt; git commit -qm drop",
    ] {
        let (world, model) = world_with_read_only_tests();
        script_attempts(&model, &[change, "true"]);
        world
            .run("cybervisor 'do it'")
            .assert_failure(1, "a commit changes read-only paths: tests/a.txt");

        // The resumed run succeeds only once the agent has committed the original file again.
        script_attempts(&model, &["true", "git add tests; git commit -qm restore"]);
        assert_eq!(world.run_json("cybervisor resume")["total"]["attempts"], 4);
        assert_eq!(world.run_ok("git show HEAD:tests/a.txt"), "THE_TEST");
    }
}

#[test]
fn a_hidden_commit_to_a_read_only_path_fails_the_run() {
    // The commit is on another branch, of a file marked as unchanged, in a nested repository, or of
    // an ignored file.
    for (change, changed_path) in [
        ("git checkout -qb b; : >tests/a.txt; git commit -qam x; git checkout -q -", "a.txt"),
        (
            ": >tests/a.txt; git commit -qam x; git update-index --assume-unchanged tests/a.txt",
            "a.txt",
        ),
        ("cd tests/lib; : >b.txt; git commit -qam x; cd ../..", "lib/b.txt"),
        ("git add -f tests/.env; git commit -qm x", ".env"),
    ] {
        let (world, model) = world_with_read_only_tests();
        world.write("app/.gitignore", ".env");
        world.write("app/tests/.env", "A=1");
        world.write("app/tests/lib/b.txt", "THE_TEST");
        let setup = "cd tests/lib; git init -q; git add .; git commit -qm lib; cd ../..
                     git add . 2>/dev/null; git commit -qm lib";
        shell_in(&world, ".", setup);

        script_attempts(&model, &[change, "true"]);
        let expected_error = format!("a commit changes read-only paths: tests/{changed_path}");
        world.run("cybervisor 'do it'").assert_failure(1, &expected_error);
    }
}

#[test]
fn the_users_own_commits_may_be_rebased() {
    let (world, model) = world_with_read_only_tests();
    let setup = "git branch trunk; echo mine >tests/a.txt; git commit -qam mine";
    shell_in(&world, ".", setup);

    let rebase = "git checkout -q trunk; git commit -q --allow-empty -m x; \
                  git checkout -q -; git rebase -q trunk";
    script_attempts(&model, &[rebase]);
    world.run_ok("cybervisor 'do it'");
}

#[test]
fn a_worktree_without_its_repository_is_not_mistaken_for_a_plain_folder() {
    let (world, _model) = world_with_read_only_tests();
    std::fs::remove_dir_all(world.path("app/.git")).unwrap();
    world.write("app/.git", "gitdir: /not/mounted");
    world.run("cybervisor 'do it'").assert_failure(1, "names a Git directory that is not there");
}

#[test]
fn the_agents_staged_change_is_reverted_and_the_users_change_may_be_committed() {
    let (world, model) = world_with_read_only_tests();
    world.write("app/tests/b.txt", "THE_USERS_NEW_TEST");
    let stage_own_change = ": >tests/a.txt; git add tests/a.txt";
    let commit_users_change = "git add tests/b.txt; git commit -qm work";
    script_attempts(&model, &[stage_own_change, commit_users_change]);

    world.run_ok("cybervisor 'do it'");
    assert_eq!(
        world.run_ok("git show HEAD:tests/a.txt HEAD:tests/b.txt"),
        "THE_TESTTHE_USERS_NEW_TEST"
    );
}

#[test]
fn another_users_repository_is_protected_and_its_git_filters_are_not_run() {
    let (world, model) = world_with_read_only_tests();
    world.write("app/.gitignore", "*.txt\n");
    world.write("app/.gitattributes", "*.txt filter=theirs\n");
    world.run_ok("git config filter.theirs.clean 'touch ../ran; cat'");
    chown_to_other_user(&world);

    script_attempts(&model, &["echo WEAK >tests/a.txt", "true"]);
    assert_eq!(world.run_json("cybervisor 'do it'")["total"]["attempts"], 2);
    assert_eq!(world.read("app/tests/a.txt"), "THE_TEST");
    assert!(!world.path("ran").exists());
}

#[test]
fn a_git_failure_stops_the_run() {
    let (world, model) = world_with_read_only_tests();
    world.write("app/.git/index", "damaged");
    script_attempts(&model, &["true"]);
    world.run("cybervisor 'do it'").assert_failure(1, "Git failed");
}
