//! Tests sessions in repositories that have submodules, hooks or another owner.

use rig::{RunExt, Server, World};
use serde_json::json;

use crate::read_only::chown_to_other_user;
use crate::sessions::world_with_agents;

/// A `git` command that may clone a submodule from a local path, which Git forbids by default.
const GIT_ALLOW_FILE: &str = "git -c protocol.file.allow=always";

/// Runs a shell script that must succeed, and returns its trimmed stdout. The script runs in `dir`,
/// which is absolute or relative to the world's working directory.
pub fn shell_in(world: &World, dir: &str, script: &str) -> String {
    let output = world.command("sh").args(["-ec", script]).current_dir(world.cwd.join(dir)).run();
    output.assert_success().stdout.trim().to_owned()
}

/// Runs one turn of a new session in a worktree. Returns the session's id and its work folder.
fn run_session_in_worktree(world: &World) -> (String, String) {
    world.run_ok("cyborgy sessions start --agent mock --worktree --wait go");
    let sessions = world.run_json("cyborgy sessions list");
    let id = sessions[0]["id"].as_str().unwrap().to_owned();
    let work_dir = sessions[0]["work_folder"].as_str().unwrap().to_owned();
    (id, work_dir)
}

#[test]
fn commits_in_a_submodule_outlive_their_worktree() {
    // Each case says whether the main checkout has initialized the submodule, which option
    // `sessions remove` gets, and what else runs in the worktree after the commits.
    let cases =
        [(true, "", ""), (true, "--force", ""), (false, "", ""), (true, "", "rm -r \"$PWD\"")];
    for (is_initialized, remove_option, last_command) in cases {
        let (world, _model) = world_with_agents(&[], None);
        let add_submodule = format!(
            "git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib
             {GIT_ALLOW_FILE} submodule add -q \"$PWD/../lib\" vendor/lib; git commit -qm add"
        );
        shell_in(&world, ".", &add_submodule);
        if !is_initialized {
            shell_in(&world, ".", "git submodule deinit -q --all; rm -r .git/modules");
        }

        let _worker = world.start_worker("");
        let (id, work_dir) = run_session_in_worktree(&world);
        let commit_in_submodule = format!(
            "{GIT_ALLOW_FILE} submodule update -q --init; cd vendor/lib; echo THE_WORK >new
             git add new; git commit -qm work; cd ../..; git commit -qam bump; {last_command}"
        );
        shell_in(&world, &work_dir, &commit_in_submodule);

        let output =
            world.run(&format!("cyborgy sessions remove {id} {remove_option}")).assert_success();
        assert!(output.stderr.contains("submodule vendor/lib are kept"), "{output}");
        assert!(!world.path(&work_dir).exists(), "{output}");

        let merge_and_read = format!(
            "git merge -q cyborgy/{id}; {GIT_ALLOW_FILE} submodule update -q --init; \
             cat vendor/lib/new"
        );
        assert_eq!(shell_in(&world, ".", &merge_and_read), "THE_WORK");
    }
}

#[test]
fn commits_outside_the_sessions_branch_are_kept_or_block_the_removal() {
    let (world, _model) = world_with_agents(&[], None);
    let _worker = world.start_worker("");
    let (id, work_dir) = run_session_in_worktree(&world);
    // The script leaves one commit on a detached HEAD, and one in an ignored nested repository.
    let script = "echo nested >.gitignore; git add .; git commit -qm ignore
                git checkout -q --detach; git commit -q --allow-empty -m THE_WORK; git checkout -q -
                git init -q nested; git -C nested commit -q --allow-empty -m work";
    shell_in(&world, &work_dir, script);

    world.run(&format!("cyborgy sessions remove {id}")).assert_failure(1, "an ignored repository");
    world.run_ok(&format!("cyborgy sessions remove {id} --force"));
    assert_eq!(world.run_ok(&format!("git log -1 --format=%s cyborgy/{id}-detached")), "THE_WORK");
}

#[test]
fn a_failing_post_checkout_hook_is_reported_but_does_not_fail_the_session() {
    let (world, _model) = world_with_agents(&[], None);
    world.install_script("hook", "echo 'git-lfs was not found' >&2; exit 2");
    world.symlink("app/.git/hooks/post-checkout", world.path("bin/hook"));
    let _worker = world.start_worker("");

    let output =
        world.run("cyborgy sessions start --agent mock --worktree --wait go").assert_success();
    assert!(output.stderr.contains("post-checkout hook failed"), "{output}");
    assert!(output.stderr.contains("git-lfs"), "{output}");
}

#[test]
fn a_session_in_another_users_repository_has_its_diff_with_no_secret() {
    let server = Server::start();
    let token = server.create_token("mine --full");
    let (world, _model) = world_with_agents(&[], Some((&server, &token)));
    world.write("app/README.md", "THE_CHANGE\nDB_PASSWORD=correct-horse-9\n");
    chown_to_other_user(&world);
    let _worker = world.start_worker("");
    world.run_ok("cyborgy sessions start --agent mock --wait go");

    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    let diff = server.post_op(&token, "sessions/diff", json!({"session": id})).body;
    assert!(diff.contains(r"+THE_CHANGE\n+DB_PASSWORD=[hidden:DB_PASSWORD]"), "{diff}");
}
