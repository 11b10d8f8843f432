//! Installing, updating and removing skills. Git sources are in the `real` suite.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rig::World;
use serde_json::json;

fn active(world: &World) -> Vec<String> {
    let skills = world.run_json("cyborgy workspace show")["skills"].take();
    skills
        .as_array()
        .unwrap()
        .iter()
        .map(|skill| skill["name"].as_str().unwrap().to_owned())
        .collect()
}

/// Where agents find the skills.
fn overlay(world: &World) -> String {
    world.run_ok("cyborgy workspace sync") + "/skills"
}

#[test]
fn a_messy_collection_installs_what_it_can_and_names_the_rest() {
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
    world.write("lib/binary/SKILL.md", [0xc3, 0x28, 0]);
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
    error: [WORLD]/lib/hopeless/SKILL.md: its front matter never ends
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
    let overlay = overlay(&world);
    assert_eq!(
        world.read(format!("{overlay}/windows/SKILL.md")),
        "---\nname: windows\ndescription: From Windows\n---\nA\n\n---\n"
    );
    assert!(
        world
            .read(format!("{overlay}/ship-it/SKILL.md"))
            .contains("description: \"Ship it. Use when: tests pass\"\n")
    );
}

#[test]
fn binary_files_and_run_bits_survive() {
    let world = World::new();
    world.write_skill("tool", "A tool");
    let bytes: Vec<u8> = (0..=255).collect();
    world.write("tool/data/all bytes.bin", &bytes);
    world.write("tool/empty", "");
    fs::set_permissions(
        world.write("tool/run.sh", "#!/bin/sh\r\n"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    world.run_ok("cyborgy skills install ../tool/SKILL.md");
    world.run_ok("cyborgy skills pull tool");

    for folder in [world.path(overlay(&world)).join("tool"), world.path("app/tool")] {
        let runs = |file| folder.join(file).metadata().unwrap().permissions().mode() & 0o100 != 0;
        assert_eq!(fs::read(folder.join("data/all bytes.bin")).unwrap(), bytes);
        assert_eq!(
            (world.read(folder.join("run.sh")), runs("run.sh"), runs("empty")),
            ("#!/bin/sh\r\n".into(), true, false)
        );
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
    assert_eq!(
        world.run_json("cyborgy skills show tool")["files"],
        json!(["SKILL.md", "common/notes.md"])
    );
    assert!(!world.run_ok("cyborgy export").contains(&hex::encode("hunter2")));
}

#[test]
fn two_skills_with_one_name_do_not_replace_each_other() {
    let world = World::new();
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
    assert!(
        world.read(overlay(&world) + "/deploy-two/SKILL.md").starts_with("---\nname: deploy-two\n")
    );
    assert_eq!(
        world.json_column("cyborgy skills list", "description"),
        ["The first", "The second"]
    );
    world.run_ok("cyborgy skills install ../two --force");
    assert_eq!(
        world.json_column("cyborgy skills list", "description"),
        ["The second", "The second"]
    );
}

#[test]
fn update_refetches_and_goes_on_past_a_lost_source() {
    let mut world = World::new();
    for name in ["gone", "lib/changed", "lib/same"] {
        world.write_skill(name, "Old words");
    }
    world.run_ok("cyborgy skills install ../gone");
    world.run_ok("cyborgy skills install ../lib");
    world.write_skill("lib/changed", "New words");
    fs::remove_dir_all(world.path("gone")).unwrap();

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
    assert_eq!(
        world.run_json("cyborgy skills show changed")["versions"].as_array().unwrap().len(),
        2
    );
}

#[test]
fn skills_are_enabled_for_a_workspace_or_everywhere() {
    let mut world = World::new();
    world.write_skill("here", "Here");
    world.write_skill("everywhere", "Everywhere");
    world.run_ok("cyborgy skills install ../here");
    world.run_ok("cyborgy skills install ../everywhere --global");
    world.enter_dir("other");
    assert_eq!(active(&world), ["everywhere"]);

    world.write("other/here/unrelated.txt", "");
    world.run_ok("cyborgy skills install here");
    assert_eq!(active(&world), ["here", "everywhere"]);
    world.run("cyborgy skills install nothing").assert_failure(1, "no skill is named `nothing`");
    world.run("cyborgy skills install ./nothing").assert_failure(1, "is not a folder");
    world.run("cyborgy skills install ./here/unrelated.txt").assert_failure(1, "is not a folder");
    world.run("cyborgy skills install ./here").assert_failure(1, "there is no SKILL.md");
    world.run("cyborgy skills remove everywhere").assert_failure(1, "add `--global`");

    world.run_ok("cyborgy skills remove everywhere --global");
    world.run_ok("cyborgy skills remove here");
    assert_eq!(active(&world), [""; 0]);
    world.enter_dir("app");
    assert_eq!(active(&world), ["here"]);
    world.run_ok("cyborgy skills remove here --purge");
    assert_eq!(active(&world), [""; 0]);
    assert_eq!(world.run_json("cyborgy skills search here"), json!([]));
}

#[test]
fn hundreds_of_skills_stay_in_budget_and_can_be_found() {
    let world = World::new();
    for number in 0..400 {
        let description = format!(
            "Use this when the work is about topic{number}, in any of the ways that it may come up"
        );
        world.write_skill(&format!("lib/skill-{number:03}"), &description);
    }
    world.write(
        "lib/zip/SKILL.md",
        "---\ndescription: On request.\ndisable-model-invocation: true\n---\n",
    );
    world.run_ok("cyborgy skills install ../lib");
    let plugin = std::path::PathBuf::from(world.run_ok("cyborgy workspace sync"));
    let listed = plugin.join("skills").read_dir().unwrap().count();
    assert!(plugin.join("skills/zip").exists());
    world.install_stand_in("codex");
    let launch = world.run("cyborgy codex");
    let catalog = launch.agent_arg("developer_instructions=");
    assert!(catalog.len() < 9000 && catalog.contains("topic0,") && !catalog.contains("topic399"));
    assert!(
        catalog.contains(&format!("leaves out {} skills", 401 - listed))
            && catalog.contains("search_skills")
    );

    let mut mcp = world.connect_mcp();
    assert_eq!(
        mcp.call("search_skills", json!({"query": "work on topic399"}))["skills"][0]["name"],
        "skill-399"
    );
    assert!(
        mcp.call("load_skill", json!({"name": "skill-399"}))
            .to_string()
            .contains("The steps of skill-399.")
    );
}

#[test]
fn an_oversized_skill_is_refused() {
    let world = World::new();
    world.write_skill("lib/heavy", "Heavy");
    fs::File::create(world.path("lib/heavy/sparse")).unwrap().set_len(1 << 40).unwrap();
    world.write_skill("lib/many", "Many");
    for number in 0..5000 {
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
