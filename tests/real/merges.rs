//! Tests `cyborgy sessions diff` and `merge` with real Git.

use rig::World;
use serde_json::json;

use crate::sessions::world_with_agents;
use crate::worktrees::shell_in;

fn scripted_world() -> World {
    world_with_agents(&[], None).0.with_scripted_claude()
}

/// Starts a session in a worktree, whose agent runs `script`. Returns the session's id.
fn work_in_worktree(world: &World, script: &str) -> String {
    world.write("home/script", script);
    world.run_ok("cyborgy sessions start --agent claude --worktree --wait Do the SCRIPT");
    world.json_column("cyborgy sessions list", "id").remove(0)
}

#[test]
fn a_diff_lists_every_file_with_its_true_counts() {
    let world = scripted_world();
    let _worker = world.start_worker("");
    let script = "seq 400000 >a-tracked; git add a-tracked; seq 300000 >b-new; echo x >README.md; echo z >'z z'";
    let id = work_in_worktree(&world, script);
    let files = world.run_json(&format!("cyborgy sessions diff {id} --stat"));
    let counts = files
        .as_array()
        .unwrap()
        .iter()
        .map(|file| json!([file["name"], file["added"], file["removed"]]));
    assert_eq!(
        json!(Vec::from_iter(counts)),
        json!([
            ["README.md", 1, 1],
            ["a-tracked", 400_000, 0],
            ["b-new", 300_000, 0],
            ["z z", 1, 0]
        ])
    );
}

#[test]
fn a_merge_commits_the_work_and_spares_uncommitted_files() {
    let world = scripted_world();
    let _worker = world.start_worker("");
    let id = work_in_worktree(&world, "echo theirs >new; echo theirs >README.md");
    let merge = format!("cyborgy sessions merge {id}");
    shell_in(
        &world,
        ".",
        "echo a >other; git add other; git commit -qm other; echo b >other; echo mine >new",
    );
    world.run(&merge).assert_failure(1, "uncommitted files");
    assert_eq!(world.read("app/new"), "mine\n");

    shell_in(&world, ".", "rm new");
    assert_eq!(world.run_json(&merge)["result"], "merged");
    assert_eq!(
        shell_in(&world, ".", "cat new README.md other; git status --short"),
        "theirs\ntheirs\nb\n M other"
    );
    assert_eq!(world.run_json(&merge)["result"], "nothing_to_merge");
    assert_eq!(world.run_json(&format!("cyborgy sessions diff {id}")), json!([]));
    world.run_ok(&format!("cyborgy sessions remove {id}"));
}

#[test]
fn a_conflict_changes_nothing_and_can_be_handed_to_the_agent() {
    let world = scripted_world();
    let _worker = world.start_worker("");
    let id = work_in_worktree(&world, "echo theirs >README.md");
    let state = "git rev-parse HEAD; git status --short; cat README.md";
    let before =
        shell_in(&world, ".", &format!("echo mine >README.md; git commit -qam mine; {state}"));
    let merge = format!("cyborgy sessions merge {id}");
    world.run(&merge).assert_failure(1, "README.md");
    world.run(&format!("{merge} --resolve")).assert_failure(1, "is resolving");
    assert_eq!(shell_in(&world, ".", state), before);
    world.run_ok(&format!("cyborgy sessions attach {id}"));
    assert!(world.read("home/prompts").contains("Your work conflicts with the branch"));

    let branch = shell_in(&world, ".", "git branch --show-current");
    let run_as_agent = |script: &str| {
        world.write("home/script", script);
        world.run_ok(&format!("cyborgy sessions send {id} --wait SCRIPT"));
    };
    run_as_agent(&format!("git merge {branch}; true"));
    world.run(&merge).assert_failure(1, "conflict markers");
    run_as_agent("git commit -am resolved");
    world.run(&merge).assert_failure(1, "conflict markers");
    run_as_agent("echo both >README.md");
    world.run_ok(&merge);
    assert_eq!(world.read("app/README.md"), "both\n");
}

#[test]
fn a_merge_that_would_bring_too_much_or_lose_a_file_is_refused() {
    let world = scripted_world();
    shell_in(
        &world,
        ".",
        "git branch old; echo .env >.gitignore; git add .; git commit -qm ignore",
    );
    let _worker = world.start_worker("");
    let id = work_in_worktree(&world, "git init -q sub; touch sub/a .env; git add -f .env");
    let merge = format!("cyborgy sessions merge {id}");
    shell_in(&world, ".", "git checkout -q old");
    world.run(&merge).assert_failure(1, "more than that work");
    shell_in(&world, ".", "git checkout -q -; echo mine >.env");
    world.run(&merge).assert_failure(1, "repository of its own in sub/");
    shell_in(&world, world.session(&id)["work_folder"].as_str().unwrap(), "rm -rf sub/.git");
    world.run(&merge).assert_failure(1, ": .env");
    assert_eq!(world.read("app/.env"), "mine\n");
}
