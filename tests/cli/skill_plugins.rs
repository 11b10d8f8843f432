//! Tests skills as they are published in plugins and marketplaces, and skills that follow a folder.

use rig::World;
use serde_json::json;

/// Launches Claude Code, and returns its copy of the skill's `SKILL.md` and the launch's warnings.
fn launch_with_skill(world: &World, skill: &str) -> (String, String) {
    let output = world.run("cyborgy claude").assert_success();
    (
        world.read(format!("{}/skills/{skill}/SKILL.md", output.agent_arg("--plugin-dir="))),
        output.stderr,
    )
}

#[test]
fn clashing_skills_get_their_plugins_names_and_the_rest_of_a_marketplace_is_reported() {
    let world = World::new();
    let plugins = json!([{"name": "chat", "source": "./plugins/chat"}, {"name": "far", "source": {"source": "github", "repo": "acme/far"}}]);
    world.write("market/.claude-plugin/marketplace.json", json!({"plugins": plugins}).to_string());
    for plugin in ["chat", "mail", "pager"] {
        world.write_skill(&format!("market/plugins/{plugin}/skills/configure"), plugin);
    }
    world.write_skill("market/plugins/chat/skills/send", "Sends");
    world.write("market/plugins/chat/commands/ping.md", "Ping $ARGUMENTS.");

    let output = world.run("cyborgy skills install ../market").assert_success();
    assert!(output.stderr.contains("skipped plugins/chat/commands"), "{output}");
    assert!(output.stderr.contains("cyborgy skills install acme/far"), "{output}");
    world.run_ok("cyborgy skills install ../market/plugins/chat/commands/ping.md");
    world.run_ok("cyborgy skills update");
    let names = world.json_column("cyborgy skills list", "name");
    assert_eq!(names, ["chat-configure", "mail-configure", "pager-configure", "ping", "send"]);
}

#[test]
fn a_skill_takes_along_the_files_of_its_plugin_that_it_uses() {
    let world = World::new();
    world.write("plugin/skills/go/SKILL.md", "Run ${CLAUDE_PLUGIN_ROOT}/scripts/go.sh\n");
    world.write("plugin/scripts/go.sh", "cat $CLAUDE_PLUGIN_ROOT/data/list.txt");
    world.write("plugin/data/list.txt", "LIST");
    world.write("plugin/videos/large.mp4", "");
    world.run_ok("cyborgy skills install ../plugin");
    std::fs::remove_dir_all(world.path("plugin")).unwrap();

    let loaded = world.connect_mcp().call("load_skill", json!({"name": "go"}));
    assert_eq!(
        loaded["files"],
        json!([".plugin-root/data/list.txt", ".plugin-root/scripts/go.sh", "SKILL.md"])
    );
    let script = loaded["content"].as_str().unwrap().trim().strip_prefix("Run ").unwrap();
    assert_eq!(world.read(world.read(script).strip_prefix("cat ").unwrap()), "LIST");
}

#[test]
fn a_skill_follows_its_folder_but_gains_no_hook_unasked() {
    let world = World::new();
    world.install_stand_in("claude");
    world.write_skill("library/ship", "First");
    world.run_ok("cyborgy skills install ../library");
    for description in ["First", "Second"] {
        world.write_skill("library/ship", description);
        assert!(launch_with_skill(&world, "ship").0.contains(description));
    }
    let found = world.connect_mcp().call("search_skills", json!({"query": "second"}));
    assert_eq!(found["skills"][0]["name"], "ship");
    assert_eq!(world.json_column("cyborgy skills list", "description"), ["First"]);

    world.write(
        "library/ship/SKILL.md",
        "---\ndescription: Third\nmodel: opus\nhooks:\n  Stop: []\n---\n",
    );
    let (skill_md, warnings) = launch_with_skill(&world, "ship");
    assert!(skill_md.contains("First") && warnings.contains("skills update ship"), "{warnings}");
    world.run_ok("cyborgy skills update ship");
    let (skill_md, _) = launch_with_skill(&world, "ship");
    assert!(skill_md.contains("\nhooks:") && skill_md.contains("\nmodel: opus"), "{skill_md}");
}
