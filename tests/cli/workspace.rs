//! Workspace identity. The `real` suite repeats the main cases on repositories that Git made.

use rig::World;
use serde_json::json;

fn repository(world: &World, folder: &str, origin: Option<&str>) {
    let remote =
        origin.map(|url| format!("[remote \"origin\"]\r\n\turl = {url}\r\n")).unwrap_or_default();
    world.write(&format!("{folder}/.git/HEAD"), "ref: refs/heads/main\n");
    world.write(&format!("{folder}/.git/config"), format!("[core]\n\tbare = false\n{remote}"));
}

fn notes_in(world: &mut World, folder: &str) -> Vec<String> {
    world.enter_dir(folder);
    world.json_column("cyborgy memory list", "text")
}

#[test]
fn clones_share_a_workspace_and_credentials_are_never_stored() {
    let mut world = World::new();
    repository(&world, "app", Some("https://me:hunter2@example.com/acme/app.git"));
    repository(&world, "clone", Some("git@example.com:acme/app"));
    repository(&world, "other/app", Some("https://example.com/rival/app"));
    let id = world.run_ok("cyborgy memory add shared");
    assert_eq!(world.run_json("cyborgy workspace show")["id"], "example.com/acme/app");

    assert_eq!(notes_in(&mut world, "clone/src/deep"), ["shared"]);
    assert_eq!(notes_in(&mut world, "other/app"), [""; 0]);
    world.run(&format!("cyborgy memory forget {id}")).assert_failure(1, "no memory here");
    for content in rig::snapshot_tree(&world.path("home")).values() {
        assert!(!String::from_utf8_lossy(content).contains("hunter2"));
    }
}

#[test]
fn a_folder_keeps_everything_as_it_becomes_a_repository_with_an_origin() {
    let mut world = World::new();
    repository(&world, "clone", Some("git@example.com:acme/app"));
    world.enter_dir("clone");
    world.run_ok("cyborgy memory add both");
    world.enter_dir("app");
    world.write_skill("pdf", "Fill in forms");
    world.run_ok("cyborgy memory add both --pin");
    world.run_ok("cyborgy skills install ../pdf");
    world.run_ok("cyborgy roles create tester");
    world.run_ok("cyborgy roles assign tester");

    repository(&world, "app", None);
    let mut mcp = world.connect_mcp();
    mcp.call("remember", json!({"text": "before"}));
    repository(&world, "app", Some("https://example.com/acme/app"));
    mcp.call("remember", json!({"text": "after"}));

    assert_eq!(notes_in(&mut world, "clone"), ["both", "after", "before"]);
    assert_eq!(world.json_column("cyborgy memory search before", "text"), ["before"]);
    assert_output!(world.run("cyborgy workspace show"), @"
    exit status: 0
    --- stdout
    Workspace  example.com/acme/app
    Role       tester
    Skills     pdf (workspace)
    ");
}

#[test]
fn a_variable_names_a_workspace_outright() {
    let mut world = World::new();
    world.run_ok("cyborgy memory add own");
    world.set_env("CYBORGY_WORKSPACE", "experiment");
    world.run_ok("cyborgy memory add named");
    assert_eq!(notes_in(&mut world, "anywhere"), ["named"]);
    world.unset_env("CYBORGY_WORKSPACE");
    assert_eq!(notes_in(&mut world, "app"), ["own"]);
}

#[test]
fn a_broken_git_config_is_named_but_not_quoted() {
    let world = World::new();
    repository(&world, "app", Some("\"https://me:hunter2@example.com/a\n[oops"));
    assert_output!(world.run("cyborgy memory add note"), @"
    exit status: 1
    --- stderr
    error: cannot read [WORLD]/app/.git/config as Git configuration
    hint: run `git config --list` to see what is wrong with it
    ");
}

#[test]
fn sync_builds_overlays_outside_the_project() {
    let world = World::new();
    world.write_skill("pdf", "Fill in forms");
    world.run_ok("cyborgy skills install ../pdf");
    assert_output!(world.run("cyborgy workspace show"), @"
    exit status: 0
    --- stdout
    Workspace  local:[DEVICE]:[WORLD]/app
    Role       none
    Skills     pdf (workspace)
    ");
    let plugin = world.run_ok("cyborgy workspace sync");
    assert!(world.read(format!("{plugin}/skills/pdf/SKILL.md")).contains("The steps of pdf."));
    assert!(rig::snapshot_tree(&world.cwd).is_empty());
}
