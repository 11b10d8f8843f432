//! Tests `cybervisor diff` and `cybervisor undo` in real repositories, with a stand-in for the agent.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rig::{World, default_stages_script, snapshot_tree};

use crate::checks::{IMPLEMENT_WELL, make_project};
use crate::commit_all;
use crate::worktrees::shell_in;

/// Returns the project's files, without Git's and the run's own.
fn project_files(world: &World) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = snapshot_tree(&world.cwd);
    files.retain(|path, _| !path.starts_with(".git") && !path.starts_with(".cybervisor"));
    files
}

/// Returns all that Git knows of the branches, the stash and the index.
fn git_state(world: &World) -> String {
    shell_in(world, ".", "git for-each-ref; git stash list; git ls-files --stage")
}

#[test]
fn undo_restores_every_kind_of_file_and_can_be_undone_without_touching_git() {
    let work = "Implement) rm -r 'my notes' link; echo 'echo 3 # new' >app.sh; chmod +x app.sh
        mkdir link; echo x >link/x; printf '\\0\\1' >data.bin; echo more >>staged.txt;;";
    let world = make_project(work);
    let setup = "echo old >stashed; git add stashed; git stash -q; echo staged >staged.txt
        git add staged.txt; mkdir 'my notes'; printf 'a\\r\\n' >'my notes/計画.txt'; ln -s app.sh link";
    shell_in(&world, ".", setup);
    let files_before = project_files(&world);
    let git_before = git_state(&world);

    world.run_report("cybervisor 'do it'", 3);
    let files_after = project_files(&world);
    for expected_files in [&files_before, &files_after, &files_before] {
        world.run_ok("cybervisor undo");
        assert!(project_files(&world) == *expected_files);
        assert_eq!(git_state(&world), git_before);
    }
    assert!(world.path("app/link").is_symlink());
    assert_eq!(world.run_ok("git diff --stat"), "");

    // The diff is a patch from the start to the end.
    shell_in(&world, ".", "cybervisor diff | git apply");
    assert!(project_files(&world) == files_after);
}

#[test]
fn undo_keeps_the_users_later_work() {
    let world = make_project(IMPLEMENT_WELL);
    world.run_ok("cybervisor 'do it'");
    world.write("app/other.txt", "unrelated");
    world.write("app/feature.sh", "edited by the user");

    world.run("cybervisor undo").assert_failure(0, "later edits to feature.sh");
    assert_eq!(world.run_ok("git status --porcelain"), "?? other.txt");
    world.run_ok("cybervisor undo");
    assert_eq!(world.read("app/feature.sh"), "edited by the user");
}

#[test]
fn the_diff_has_the_runs_work_even_if_the_agent_commits_and_removes_the_record() {
    let work = "Implement) echo 'echo THE_WORK' >feature.sh; git add feature.sh; git commit -qm x
        cp -r .cybervisor/contracts ~; git clean -qfdx; mkdir .cybervisor; cp -r ~/contracts .cybervisor;;";
    let world = make_project(work);
    world.run_ok("cybervisor 'do it'");
    assert!(world.run_ok("cybervisor diff").contains("+echo THE_WORK"));
    assert!(world.run_ok("cybervisor diff --stat").contains("1 file changed"));
    assert!(world.run_ok("cybervisor diff --attempt 3").contains("+echo THE_WORK"));
    assert_eq!(world.run_ok("cybervisor diff --attempt 4"), "");
    world.run("cybervisor undo").assert_failure(0, "commits are left as they are");
}

#[test]
fn an_earlier_run_can_be_named() {
    let world = make_project("Implement) echo 'echo a' >feature-$n.sh;;");
    let first_run = world.run_json("cybervisor 'do it'");
    world.run_ok("cybervisor 'do it again'");
    world.run_ok(&format!("cybervisor undo --run {}", first_run["id"].as_str().unwrap()));
    assert_eq!(world.run_ok("git status --porcelain"), "?? feature-8.sh");
    world.run("cybervisor diff --run nope").assert_failure(1, "this folder has no run `nope`");
}

#[test]
fn unchanged_tracked_files_are_not_copied() {
    let world = make_project(IMPLEMENT_WELL);
    world.write("app/large.txt", "THE_TRACKED_TEXT");
    commit_all(&world);
    world.write("app/untracked.txt", "THE_UNTRACKED_TEXT");
    let stage =
        "{name: Implement, read_only_paths: ['*.txt'], contract: {routes: {implemented: }}}";
    world.write("app/cybervisor.yaml", format!("stages: [{stage}]"));
    world.run_ok("cybervisor 'do it'");

    let saved_files = snapshot_tree(&world.path("home/.local/share"));
    let saved_text =
        String::from_utf8_lossy(&Vec::from_iter(saved_files.into_values()).concat()).into_owned();
    assert_eq!(saved_text.matches("THE_UNTRACKED_TEXT").count(), 1);
    assert!(!saved_text.contains("THE_TRACKED_TEXT"));
}

#[test]
fn outside_a_repository_the_default_stages_are_still_inspected_and_can_be_undone() {
    let world = make_project("");
    world.run_ok("rm -rf .git");
    world.write("app/cybervisor.yaml", "instructions: Be brief.");
    world.install_pipeline_agent(&default_stages_script("Implement) : >tests/test_app.sh;;"));
    let files_before = project_files(&world);

    let output = world.run("cybervisor 'do it'").assert_failure(3, "emptied tests");
    assert!(output.stderr.contains("not a project in Git"), "{output}");
    world.run_ok("cybervisor undo");
    assert!(project_files(&world) == files_before);
}
