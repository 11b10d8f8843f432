//! Tests workspaces and skill sources on repositories that the real Git has created.

use rig::{RunExt, World};
use serde_json::json;

use crate::{commit_all, real_world};

/// Enters `folder`, and returns the id of the workspace that it belongs to.
fn enter_and_get_workspace_id(world: &mut World, folder: &str) -> String {
    world.enter_dir(folder);
    world.run_json("cyborgy workspace show")["id"].as_str().unwrap().to_owned()
}

#[test]
fn every_checkout_of_a_repository_has_the_same_workspace() {
    let (mut world, _model) = real_world();
    world.run_ok("cyborgy memory add early");
    world.run_ok("git worktree add --quiet ../feature");
    world.run_ok("git clone --quiet . ../clone");
    world.run_ok("git clone --quiet --bare . ../bare.git");
    world.run_ok("git -C ../bare.git worktree add --quiet ../from-bare");
    world.run_ok("git init --quiet ../elsewhere/app");
    world.symlink("shortcut", "app");
    let checkouts = ["app/sub", "feature", "clone", "from-bare", "shortcut"];

    // The checkouts share a workspace before the repository has an origin. An unrelated repository
    // whose folder has the same name does not.
    let local_id = enter_and_get_workspace_id(&mut world, "app");
    for folder in checkouts {
        assert_eq!(enter_and_get_workspace_id(&mut world, folder), local_id, "{folder}");
    }
    assert_ne!(enter_and_get_workspace_id(&mut world, "elsewhere/app/sub"), local_id);

    // Once there is an origin, its first URL names the workspace, and the note is kept.
    world.enter_dir("app");
    world.run_ok("git remote add origin git@example.com:acme/app.git");
    world.run_ok("git remote set-url --add origin git@mirror.example.com:acme/app.git");
    world.enter_dir("clone");
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["early"]);
    for folder in checkouts {
        let id = enter_and_get_workspace_id(&mut world, folder);
        assert_eq!(id, "example.com/acme/app", "{folder}");
    }
}

/// Creates a repository of skills in `host/acme/skills`, with the tag `v1`. Git's `insteadOf`
/// setting then maps every URL that starts with `url_prefix` to the `host` folder, so that
/// fetching needs no network.
fn create_skill_repository(world: &mut World, url_prefix: &str) {
    world.write_skill("host/acme/skills/tools/pdf", "First");
    world.write_skill("host/acme/skills/docs", "Docs");
    world.enter_dir("host/acme/skills");
    commit_all(world);
    world.run_ok("git tag v1");

    let config_key = format!("url.{}/.insteadOf", world.path("host").display());
    world
        .command_line("git config --global")
        .args([&config_key, url_prefix])
        .run()
        .assert_success();
    world.enter_dir("app");
}

#[test]
fn skills_install_and_update_from_git() {
    let (mut world, _model) = real_world();
    create_skill_repository(&mut world, "https://github.com/");
    world.run_ok("cyborgy skills install acme/skills");
    world.run_ok("cyborgy skills install acme/skills/tools/pdf#v1 --name pinned");
    assert_eq!(world.run_json("cyborgy skills show pdf")["files"], json!(["SKILL.md"]));

    world.write_skill("host/acme/skills/tools/pdf", "Second");
    world.enter_dir("host/acme/skills");
    commit_all(&world);
    world.enter_dir("app");

    // `GIT_DIR` is set as it is in a Git hook. It must not make the fetch use the user's
    // repository.
    world
        .command_line("cyborgy skills update")
        .env("GIT_DIR", world.path("app/.git"))
        .run()
        .assert_success();
    // The last skill is pinned to the tag, so it keeps its first description.
    let descriptions = world.json_column("cyborgy skills list", "description");
    assert_eq!(descriptions, ["Docs", "Second", "First"]);
    assert_eq!(world.run_ok("git status --ignored --porcelain"), "");

    let file_url = format!("file://{}", world.path("host/acme/skills").display());
    world.command_line("cyborgy skills install --force").arg(file_url).run().assert_success();
    world
        .run("cyborgy skills install acme/nothing")
        .assert_failure(1, "cannot fetch https://github.com/acme/nothing");
    world.run("cyborgy skills install acme/skills#nothing").assert_failure(1, "nothing");

    // No fetch leaves a temporary file behind, even if it fails.
    assert!(rig::snapshot_tree(&world.path("tmp")).is_empty());
}

#[test]
fn credentials_in_a_source_are_used_but_not_kept_or_shown() {
    let (mut world, _model) = real_world();
    create_skill_repository(&mut world, "https://me:hunter2@git.example/");
    let successful_install = world
        .run("cyborgy skills install https://me:hunter2@git.example/acme/skills")
        .assert_success();
    let failed_install = world
        .run("cyborgy skills install https://me:hunter2@git.example/acme/nothing")
        .assert_failure(1, "cannot fetch");
    let skill_details = world.run("cyborgy skills show pdf");
    assert!(skill_details.stdout.contains("tools/pdf in https://git.example/acme/skills"));

    for output in [successful_install, failed_install, skill_details] {
        assert!(!output.to_string().contains("hunter2"));
    }
    let store_bytes = std::fs::read(world.path("home/.cyborgy/store.db")).unwrap();
    assert!(!String::from_utf8_lossy(&store_bytes).contains("hunter2"));
}
