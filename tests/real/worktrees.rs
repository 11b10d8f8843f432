//! Sessions in repositories that have submodules, hooks or another owner.

use rig::{Run, Server, World};
use serde_json::json;

use crate::read_only::give_away;
use crate::sessions::machine;

const ALLOW_FILE: &str = "git -c protocol.file.allow=always";

pub fn shell_in(world: &World, folder: &str, script: &str) -> String {
    let ran = world.command("sh").args(["-ec", script]).current_dir(world.cwd.join(folder)).run();
    ran.succeeded().stdout.trim().to_owned()
}

#[test]
fn commits_in_a_submodule_outlive_their_worktree() {
    let cases =
        [(true, "", ""), (true, "--force", ""), (false, "", ""), (true, "", "rm -r \"$PWD\"")];
    for (is_initialized, force, then) in cases {
        let (world, _model) = machine(&[], None);
        let setup = format!(
            "git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib
             {ALLOW_FILE} submodule add -q \"$PWD/../lib\" vendor/lib; git commit -qm add"
        );
        shell_in(&world, ".", &setup);
        if !is_initialized {
            shell_in(&world, ".", "git submodule deinit -q --all; rm -r .git/modules");
        }
        let _worker = world.worker("");
        world.ok("cyborgy sessions start --agent mock --worktree --wait go");
        let session = world.json("cyborgy sessions list")[0].take();
        let id = session["id"].as_str().unwrap();
        let folder = session["work_folder"].as_str().unwrap();
        let work = format!(
            "{ALLOW_FILE} submodule update -q --init; cd vendor/lib; echo THE_WORK >new
             git add new; git commit -qm work; cd ../..; git commit -qam bump; {then}"
        );
        shell_in(&world, folder, &work);

        let ran = world.run(&format!("cyborgy sessions remove {id} {force}")).succeeded();
        assert!(
            ran.stderr.contains("submodule vendor/lib are kept") && !world.path(folder).exists(),
            "{ran}"
        );
        let merge = format!(
            "git merge -q cyborgy/{id}; {ALLOW_FILE} submodule update -q --init; cat vendor/lib/new"
        );
        assert_eq!(shell_in(&world, ".", &merge), "THE_WORK");
    }
}

#[test]
fn commits_that_were_left_behind_are_kept_or_stop_the_removal() {
    let (world, _model) = machine(&[], None);
    let _worker = world.worker("");
    world.ok("cyborgy sessions start --agent mock --worktree --wait go");
    let session = world.json("cyborgy sessions list")[0].take();
    let id = session["id"].as_str().unwrap();
    let work = "echo nested >.gitignore; git add .; git commit -qm ignore
                git checkout -q --detach; git commit -q --allow-empty -m THE_WORK; git checkout -q -
                git init -q nested; git -C nested commit -q --allow-empty -m work";
    shell_in(&world, session["work_folder"].as_str().unwrap(), work);

    world.run(&format!("cyborgy sessions remove {id}")).failed(1, "an ignored repository");
    world.ok(&format!("cyborgy sessions remove {id} --force"));
    assert_eq!(world.ok(&format!("git log -1 --format=%s cyborgy/{id}-detached")), "THE_WORK");
}

#[test]
fn a_failing_post_checkout_hook_is_only_a_notice() {
    let (world, _model) = machine(&[], None);
    world.script("hook", "echo 'git-lfs was not found' >&2; exit 2");
    world.link("app/.git/hooks/post-checkout", world.path("bin/hook"));
    let _worker = world.worker("");
    let ran = world.run("cyborgy sessions start --agent mock --worktree --wait go").succeeded();
    assert!(
        ran.stderr.contains("post-checkout hook failed") && ran.stderr.contains("git-lfs"),
        "{ran}"
    );
}

#[test]
fn a_session_in_another_users_repository_has_its_diff_with_no_secret() {
    let server = Server::start();
    let token = server.token("mine --full");
    let (world, _model) = machine(&[], Some((&server, &token)));
    world.write("app/README.md", "THE_CHANGE\nDB_PASSWORD=correct-horse-9\n");
    give_away(&world);
    let _worker = world.worker("");
    world.ok("cyborgy sessions start --agent mock --wait go");
    let id = world.column("cyborgy sessions list", "id").remove(0);
    let diff = server.post(&token, "sessions/diff", json!({"session": id})).body;
    assert!(diff.contains(r"+THE_CHANGE\n+DB_PASSWORD=[hidden:DB_PASSWORD]"), "{diff}");
}
