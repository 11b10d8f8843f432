//! Workspaces and skill sources on repositories that Git made.

use rig::{Run, World};

use crate::{commit_all, real_world};

fn workspace_of(world: &mut World, folder: &str) -> String {
    world.enter(folder);
    world.json("cyborgy workspace show")["id"].as_str().unwrap().to_owned()
}

#[test]
fn every_checkout_of_a_repository_is_one_workspace() {
    let (mut world, _model) = real_world();
    world.ok("cyborgy memory add early");
    world.ok("git worktree add --quiet ../feature");
    world.ok("git clone --quiet . ../clone");
    world.ok("git clone --quiet --bare . ../bare.git");
    world.ok("git -C ../bare.git worktree add --quiet ../from-bare");
    world.ok("git init --quiet ../elsewhere/app");
    world.link("shortcut", "app");
    let checkouts = ["app/sub", "feature", "clone", "from-bare", "shortcut"];

    let local = workspace_of(&mut world, "app");
    assert_eq!(checkouts.map(|folder| workspace_of(&mut world, folder)), [&*local; 5]);
    assert_ne!(workspace_of(&mut world, "elsewhere/app/sub"), local);

    world.enter("app");
    world.ok("git remote add origin git@example.com:acme/app.git");
    world.ok("git remote set-url --add origin git@mirror.example.com:acme/app.git");
    world.enter("clone");
    assert_eq!(world.column("cyborgy memory list", "text"), ["early"]);
    assert_eq!(
        checkouts.map(|folder| workspace_of(&mut world, folder)),
        ["example.com/acme/app"; 5]
    );
}

/// A repository of skills, which Git finds at any https address through `insteadOf`.
fn skill_host(world: &mut World, prefix: &str) {
    world.write_skill("host/acme/skills/tools/pdf", "First");
    world.write_skill("host/acme/skills/docs", "Docs");
    world.enter("host/acme/skills");
    commit_all(world);
    world.ok("git tag v1");
    let key = format!("url.{}/.insteadOf", world.path("host").display());
    world.line("git config --global").args([&key, prefix]).run().succeeded();
    world.enter("app");
}

#[test]
fn skills_install_and_update_from_git() {
    let (mut world, _model) = real_world();
    skill_host(&mut world, "https://github.com/");
    world.ok("cyborgy skills install acme/skills");
    world.ok("cyborgy skills install acme/skills/tools/pdf#v1 --name pinned");
    assert_eq!(world.json("cyborgy skills show pdf")["files"], serde_json::json!(["SKILL.md"]));

    world.write_skill("host/acme/skills/tools/pdf", "Second");
    world.enter("host/acme/skills");
    commit_all(&world);
    world.enter("app");
    // As in a Git hook, which must not turn the fetch on the user's repository.
    world.line("cyborgy skills update").env("GIT_DIR", world.path("app/.git")).run().succeeded();
    assert_eq!(world.column("cyborgy skills list", "description"), ["Docs", "Second", "First"]);
    assert_eq!(world.ok("git status --ignored --porcelain"), "");

    let url = format!("file://{}", world.path("host/acme/skills").display());
    world.line("cyborgy skills install --force").arg(url).run().succeeded();
    world
        .run("cyborgy skills install acme/nothing")
        .failed(1, "cannot fetch https://github.com/acme/nothing");
    world.run("cyborgy skills install acme/skills#nothing").failed(1, "nothing");
    assert!(rig::snapshot_tree(&world.path("tmp")).is_empty());
}

#[test]
fn credentials_in_a_source_are_used_but_not_kept_or_shown() {
    let (mut world, _model) = real_world();
    skill_host(&mut world, "https://me:hunter2@git.example/");
    let installed =
        world.run("cyborgy skills install https://me:hunter2@git.example/acme/skills").succeeded();
    let failed = world
        .run("cyborgy skills install https://me:hunter2@git.example/acme/nothing")
        .failed(1, "cannot fetch");
    let shown = world.run("cyborgy skills show pdf");
    assert!(shown.stdout.contains("tools/pdf in https://git.example/acme/skills"));
    assert!(!format!("{installed}{failed}{shown}").contains("hunter2"));
    assert!(
        !String::from_utf8_lossy(&std::fs::read(world.path("home/.cyborgy/store.db")).unwrap())
            .contains("hunter2")
    );
}
