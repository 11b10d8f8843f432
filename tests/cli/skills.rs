//! Tests installing, updating and removing skills. The `real` suite covers Git sources.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rig::World;
use serde_json::json;

/// Returns the names of the skills that are enabled in the current workspace.
fn enabled_skills(world: &World) -> Vec<String> {
    let workspace = world.run_json("cyborgy workspace show");
    let skills = workspace["skills"].as_array().unwrap();
    skills.iter().map(|skill| skill["name"].as_str().unwrap().to_owned()).collect()
}

/// Builds the workspace's overlay, and returns the folder in it where agents find the skills.
fn sync_skills_dir(world: &World) -> String {
    world.run_ok("cyborgy workspace sync") + "/skills"
}

/// Returns whether the file's owner may execute it.
fn is_executable(path: &Path) -> bool {
    const OWNER_EXECUTE_BIT: u32 = 0o100;
    path.metadata().unwrap().permissions().mode() & OWNER_EXECUTE_BIT != 0
}

#[test]
fn install_adds_the_valid_skills_of_a_messy_collection_and_reports_the_rest() {
    let world = World::new();
    world.write(
        "lib/colon/SKILL.md",
        "---\nname: Ship It\ndescription: Ship it. Use when: tests pass\n---\n",
    );
    world.write(
        "lib/windows/SKILL.MD",
        "\u{feff}---\r\ndescription: From Windows\r\n---\r\nA\r\n\r\n---\r\n",
    );
    world.write("lib/Bare Notes/skill.md", "# Notes\n\nNo front matter.\n");
    world.write("lib/hopeless/SKILL.md", "---\nname: hopeless\n");
    let invalid_utf8 = [0xc3, 0x28, 0];
    world.write("lib/binary/SKILL.md", invalid_utf8);
    world.write_skill("lib/outer", "Outer");
    world.write_skill("lib/outer/inner", "Inner");
    world.write_skill("lib/.agents/skills/inner", "Inner");
    world.write_skill("lib/rival/outer", "Another outer");
    world.write_skill("lib/node_modules/dependency", "Not ours");
    world.write("lib/shared.md", "---\ndescription: Linked\n---\n");
    world.symlink("lib/linked/SKILL.md", "../shared.md");

    assert_output!(world.run("cyborgy skills install ../lib"), @"
    exit status: 1
    --- stderr
    Added bare-notes [ID------------]
    error: [WORLD]/lib/binary/SKILL.md: not UTF-8 text
    hint: save the file as UTF-8
    Added ship-it [ID------------]
    error: [WORLD]/lib/hopeless/SKILL.md: the front matter never ends
    hint: close it with a `---` line
    Added linked [ID------------]
    Added outer [ID------------]
    Added windows [ID------------]
    Added inner [ID------------]
    error: [WORLD]/lib/rival/outer/SKILL.md: a different skill, [WORLD]/lib/outer, is also named `outer`
    hint: install this one alone with `--name OTHER`
    Enabled 6 skills for this workspace.
    error: 3 skills could not be installed
    ");
    assert_output!(world.run("cyborgy skills list"), @"
    exit status: 0
    --- stdout
    NAME        ENABLED    DESCRIPTION
    bare-notes  workspace  No front matter.
    inner       workspace  Inner
    linked      workspace  Linked
    outer       workspace  Outer
    ship-it     workspace  Ship it. Use when: tests pass
    windows     workspace  From Windows
    ");

    // Agents get a normalized copy: valid YAML with a name, no byte order mark and no CRLF.
    let skills_dir = sync_skills_dir(&world);
    assert_eq!(
        world.read(format!("{skills_dir}/windows/SKILL.md")),
        "---\nname: windows\ndescription: From Windows\n---\nA\n\n---\n"
    );
    let ship_it = world.read(format!("{skills_dir}/ship-it/SKILL.md"));
    assert!(ship_it.contains("description: \"Ship it. Use when: tests pass\"\n"));
}

#[test]
fn binary_files_and_executable_bits_are_preserved() {
    let world = World::new();
    world.write_skill("tool", "A tool");
    let all_bytes: Vec<u8> = (0..=255).collect();
    world.write("tool/data/all bytes.bin", &all_bytes);
    world.write("tool/empty", "");
    let script = world.write("tool/run.sh", "#!/bin/sh\r\n");
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    world.run_ok("cyborgy skills install ../tool/SKILL.md");
    world.run_ok("cyborgy skills pull tool");

    let overlay_copy = world.path(sync_skills_dir(&world)).join("tool");
    let pulled_copy = world.path("app/tool");
    for folder in [overlay_copy, pulled_copy] {
        assert_eq!(fs::read(folder.join("data/all bytes.bin")).unwrap(), all_bytes);
        assert_eq!(world.read(folder.join("run.sh")), "#!/bin/sh\r\n");
        assert!(is_executable(&folder.join("run.sh")));
        assert!(!is_executable(&folder.join("empty")));
    }
}

#[test]
fn links_that_leave_the_source_are_not_followed() {
    let world = World::new();
    let secret = world.write("home/secret", "hunter2");
    world.write_skill("outside/far", "hunter2");
    world.write_skill("lib/tool", "A tool");
    world.write("lib/.git/config", "hunter2");
    world.write("lib/common/notes.md", "shared");
    world.symlink("lib/tool/absolute", &secret);
    world.symlink("lib/tool/folder", "../../home");
    world.symlink("lib/tool/git", "../.git/config");
    world.symlink("lib/tool/broken", "nowhere");
    world.symlink("lib/tool/circle", ".");
    world.symlink("lib/tool/common", "../common");
    world.symlink("lib/far", "../outside/far");
    world.symlink("lib/stolen/SKILL.md", &secret);

    assert_output!(world.run("cyborgy skills install ../lib"), @"
    exit status: 1
    --- stderr
    warning: not searched: far is a link that leaves the source
    warning: not searched: tool/folder is a link that leaves the source
    error: [WORLD]/lib/stolen/SKILL.md: stolen/SKILL.md is a link that leaves the source
    hint: install from a folder that holds the link's target too
    warning: left out of tool: tool/broken is a broken or circular link
    warning: left out of tool: tool/circle is a broken or circular link
    warning: left out of tool: tool/absolute is a link that leaves the source
    warning: left out of tool: tool/folder is a link that leaves the source
    warning: left out of tool: tool/git is a link that leaves the source
    Added tool [ID------------]
    Enabled 1 skill for this workspace.
    error: 1 skill could not be installed
    ");
    let skill = world.run_json("cyborgy skills show tool");
    assert_eq!(skill["files"], json!(["SKILL.md", "common/notes.md"]));

    // A dump encodes the contents of a skill's files as hex.
    let dump = world.run_ok("cyborgy export");
    assert!(!dump.contains(&hex::encode("hunter2")));
}

#[test]
fn a_skill_replaces_another_with_the_same_name_only_when_forced() {
    let world = World::new();
    let descriptions = || world.json_column("cyborgy skills list", "description");
    world.write_skill("one/deploy", "The first");
    world.write_skill("two/deploy", "The second");
    world.run_ok("cyborgy skills install ../one");
    assert_output!(world.run("cyborgy skills install ../two"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/two/deploy/SKILL.md: a different skill named `deploy` is stored, from [WORLD]/one/deploy
    hint: install this one alone with `--name OTHER`, or replace that one with `--force`
    error: 1 skill could not be installed
    ");

    world.run_ok("cyborgy skills install ../two --name deploy-two");
    let renamed_skill = world.read(sync_skills_dir(&world) + "/deploy-two/SKILL.md");
    assert!(renamed_skill.starts_with("---\nname: deploy-two\n"));
    assert_eq!(descriptions(), ["The first", "The second"]);

    world.run_ok("cyborgy skills install ../two --force");
    assert_eq!(descriptions(), ["The second", "The second"]);
}

#[test]
fn update_refetches_each_skill_and_continues_past_a_missing_source() {
    let mut world = World::new();
    for folder in ["gone", "lib/changed", "lib/same"] {
        world.write_skill(folder, "Old words");
    }
    world.run_ok("cyborgy skills install ../gone");
    world.run_ok("cyborgy skills install ../lib");
    world.write_skill("lib/changed", "New words");
    fs::remove_dir_all(world.path("gone")).unwrap();

    // The sources were given as relative paths, and must still be found from another folder.
    world.enter_dir("elsewhere/deep");
    assert_output!(world.run("cyborgy skills update"), @"
    exit status: 1
    --- stderr
    error: cannot read [WORLD]/gone: No such file or directory (os error 2)
    hint: if the source has moved, install from the new place with `--force`; if it is gone, name the skills to update, or run `cyborgy skills remove NAME --purge`
    Updated changed [ID------------]
    Unchanged same [ID------------]
    error: 1 skill could not be updated
    ");
    assert_eq!(world.json_column("cyborgy skills search new", "name"), ["changed"]);
    assert_eq!(world.json_column("cyborgy skills search old", "name"), ["same", "gone"]);
    let changed_skill = world.run_json("cyborgy skills show changed");
    assert_eq!(changed_skill["versions"].as_array().unwrap().len(), 2);
}

#[test]
fn skills_are_enabled_for_one_workspace_or_globally() {
    let mut world = World::new();
    world.write_skill("here", "Here");
    world.write_skill("everywhere", "Everywhere");
    world.run_ok("cyborgy skills install ../here");
    world.run_ok("cyborgy skills install ../everywhere --global");
    world.enter_dir("other");
    assert_eq!(enabled_skills(&world), ["everywhere"]);

    // A bare name refers to the stored skill, even if a folder has the same name.
    world.write("other/here/unrelated.txt", "");
    world.run_ok("cyborgy skills install here");
    assert_eq!(enabled_skills(&world), ["here", "everywhere"]);
    world.run("cyborgy skills install nothing").assert_failure(1, "no skill is named `nothing`");
    world.run("cyborgy skills install ./nothing").assert_failure(1, "is not a folder");
    world.run("cyborgy skills install ./here/unrelated.txt").assert_failure(1, "is not a folder");
    world.run("cyborgy skills install ./here").assert_failure(1, "there is no SKILL.md");
    world.run("cyborgy skills remove everywhere").assert_failure(1, "add `--global`");

    world.run_ok("cyborgy skills remove everywhere --global");
    world.run_ok("cyborgy skills remove here");
    assert_eq!(enabled_skills(&world), Vec::<String>::new());

    // Removing the skill from one workspace leaves it enabled in the other.
    world.enter_dir("app");
    assert_eq!(enabled_skills(&world), ["here"]);
    world.run_ok("cyborgy skills remove here --purge");
    assert_eq!(enabled_skills(&world), Vec::<String>::new());
    assert_eq!(world.run_json("cyborgy skills search here"), json!([]));
}

#[test]
fn a_catalog_of_hundreds_of_skills_is_truncated_and_the_rest_can_be_searched() {
    const NUMBERED_SKILL_COUNT: usize = 400;
    const CATALOG_LIMIT_BYTES: usize = 9000;

    let world = World::new();
    for number in 0..NUMBERED_SKILL_COUNT {
        let description = format!(
            "Use this when the work is about topic{number}, in any of the ways that it may come up"
        );
        world.write_skill(&format!("lib/skill-{number:03}"), &description);
    }
    // This skill sorts last. Only the user can invoke it, so it must stay in the overlay.
    world.write(
        "lib/zip/SKILL.md",
        "---\ndescription: On request.\ndisable-model-invocation: true\n---\n",
    );
    let total_count = NUMBERED_SKILL_COUNT + 1;
    world.run_ok("cyborgy skills install ../lib");
    let plugin_dir = PathBuf::from(world.run_ok("cyborgy workspace sync"));
    let listed_count = plugin_dir.join("skills").read_dir().unwrap().count();
    assert!(plugin_dir.join("skills/zip").exists());

    world.install_stand_in("codex");
    let output = world.run("cyborgy codex");
    let catalog = output.agent_arg("developer_instructions=");
    assert!(catalog.len() < CATALOG_LIMIT_BYTES);
    assert!(catalog.contains("topic0,"));
    assert!(!catalog.contains("topic399"));
    assert!(catalog.contains(&format!("leaves out {} skills", total_count - listed_count)));
    assert!(catalog.contains("search_skills"));

    let mut mcp = world.connect_mcp();
    let search_result = mcp.call("search_skills", json!({"query": "work on topic399"}));
    assert_eq!(search_result["skills"][0]["name"], "skill-399");
    let loaded_skill = mcp.call("load_skill", json!({"name": "skill-399"}));
    assert!(loaded_skill.to_string().contains("The steps of skill-399."));
}

#[test]
fn a_skill_with_too_many_bytes_or_files_is_refused() {
    const ONE_TEBIBYTE: u64 = 1 << 40;
    const MAX_FILES_PER_SKILL: usize = 5000;

    let world = World::new();
    world.write_skill("lib/heavy", "Heavy");
    fs::File::create(world.path("lib/heavy/sparse")).unwrap().set_len(ONE_TEBIBYTE).unwrap();

    // Together with its SKILL.md, this skill is one file over the limit.
    world.write_skill("lib/many", "Many");
    for number in 0..MAX_FILES_PER_SKILL {
        world.write(&format!("lib/many/{number}"), "");
    }

    assert_output!(world.run("cyborgy skills install ../lib"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/lib/heavy/SKILL.md: a skill is limited to 50 MiB
    hint: remove build output and data from its folder
    error: [WORLD]/lib/many/SKILL.md: a skill is limited to 5000 files
    hint: remove build output and data from its folder
    error: 2 skills could not be installed
    ");
}
