//! Tests how a folder is mapped to a workspace. The `real` suite repeats the main cases on
//! repositories that Git itself has created.

use rig::World;
use serde_json::json;

/// Writes the files that make `folder` a Git repository, with `origin` as its remote if given.
fn write_repository(world: &World, folder: &str, origin: Option<&str>) {
    let remote_section = match origin {
        Some(url) => format!("[remote \"origin\"]\r\n\turl = {url}\r\n"),
        None => String::new(),
    };
    let config = format!("[core]\n\tbare = false\n{remote_section}");
    world.write(&format!("{folder}/.git/HEAD"), "ref: refs/heads/main\n");
    world.write(&format!("{folder}/.git/config"), config);
}

/// Enters `folder`, and returns the texts of the notes that are visible there.
fn enter_and_list_notes(world: &mut World, folder: &str) -> Vec<String> {
    world.enter_dir(folder);
    world.json_column("cyborgy memory list", "text")
}

#[test]
fn clones_share_a_workspace_and_credentials_are_never_stored() {
    let mut world = World::new();
    write_repository(&world, "app", Some("https://me:hunter2@example.com/acme/app.git"));
    write_repository(&world, "clone", Some("git@example.com:acme/app"));
    write_repository(&world, "other/app", Some("https://example.com/rival/app"));
    let note_id = world.run_ok("cyborgy memory add shared");
    assert_eq!(world.run_json("cyborgy workspace show")["id"], "example.com/acme/app");
    assert_eq!(enter_and_list_notes(&mut world, "clone/src/deep"), ["shared"]);

    // A repository with the same name but another origin can neither see nor forget the note.
    assert_eq!(enter_and_list_notes(&mut world, "other/app"), Vec::<String>::new());
    world.run(&format!("cyborgy memory forget {note_id}")).assert_failure(1, "no note here");

    for content in rig::snapshot_tree(&world.path("home")).values() {
        assert!(!String::from_utf8_lossy(content).contains("hunter2"));
    }
}

#[test]
fn a_folder_keeps_its_notes_skills_and_role_when_it_becomes_a_repository_with_an_origin() {
    let mut world = World::new();
    // The origin's workspace and the plain folder each start with a note that has the same text.
    write_repository(&world, "clone", Some("git@example.com:acme/app"));
    world.enter_dir("clone");
    world.run_ok("cyborgy memory add both");
    world.enter_dir("app");
    world.write_skill("pdf", "Fill in forms");
    world.run_ok("cyborgy memory add both --pin");
    world.run_ok("cyborgy skills install ../pdf");
    world.run_ok("cyborgy roles create tester");
    world.run_ok("cyborgy roles assign tester");

    // The origin is added while an MCP server is running.
    write_repository(&world, "app", None);
    let mut mcp = world.connect_mcp();
    mcp.call("remember", json!({"text": "before"}));
    write_repository(&world, "app", Some("https://example.com/acme/app"));
    mcp.call("remember", json!({"text": "after"}));

    assert_eq!(enter_and_list_notes(&mut world, "clone"), ["both", "after", "before"]);
    assert_eq!(world.json_column("cyborgy memory search before", "text"), ["before"]);
    assert_output!(world.run("cyborgy workspace show"), @"
    exit status: 0
    --- stdout
    Workspace  example.com/acme/app
    Role       tester (assigned)
    Skills     pdf (workspace)
    ");
}

#[test]
fn an_environment_variable_overrides_the_workspace() {
    let mut world = World::new();
    world.run_ok("cyborgy memory add own");

    world.set_env("CYBORGY_WORKSPACE", "experiment");
    world.run_ok("cyborgy memory add named");
    assert_eq!(enter_and_list_notes(&mut world, "anywhere"), ["named"]);

    world.unset_env("CYBORGY_WORKSPACE");
    assert_eq!(enter_and_list_notes(&mut world, "app"), ["own"]);
}

#[test]
fn the_error_for_a_broken_git_config_names_the_file_without_quoting_it() {
    let world = World::new();
    write_repository(&world, "app", Some("\"https://me:hunter2@example.com/a\n[oops"));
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

    let plugin_dir = world.run_ok("cyborgy workspace sync");
    let skill = world.read(format!("{plugin_dir}/skills/pdf/SKILL.md"));
    assert!(skill.contains("The steps of pdf."));
    assert!(rig::snapshot_tree(&world.cwd).is_empty());
}
