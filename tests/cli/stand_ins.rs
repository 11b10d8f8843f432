//! The wrappers for Cursor and Devin, which have only stand-ins, and the entries that wrappers add.

use std::path::Path;

use rig::{McpClient, RunExt, RunOutput, World, snapshot_tree};
use serde_json::{Value, json};

pub fn seeded_world(agent: &str) -> World {
    let world = World::new();
    world.install_stand_in(agent);
    world.write_skill("release", "OUR_SKILL");
    world.run_ok("cyborgy skills install ../release");
    world.run_ok("cyborgy roles create reviewer --instructions OUR_ROLE");
    world.run_ok("cyborgy roles assign reviewer");
    world.run_ok("cyborgy memory add OUR_NOTE");
    world
}

fn value_of<'a>(ran: &'a RunOutput, option: &str) -> &'a str {
    let args = ran.agent_args();
    assert_eq!(args.iter().filter(|arg| **arg == option).count(), 1, "{ran}");
    args[args.iter().position(|arg| *arg == option).unwrap() + 1]
}

fn read_json(world: &World, path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&world.read(path)).unwrap()
}

/// Starts the server as the agent would from this config, and asks it for the note.
fn recalls_through(world: &World, config: &Value) {
    let entry = &config["mcpServers"]["cyborgy"];
    let mut command = world.command(entry["command"].as_str().unwrap());
    command.args(entry["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap()));
    let mut mcp = McpClient::spawn(command);
    mcp.initialize("2025-06-18");
    assert_eq!(mcp.call("recall", json!({"query": "note"}))["memories"][0]["text"], "OUR_NOTE");
}

#[test]
fn cursor_gets_one_plugin_with_everything() {
    let world = seeded_world("cursor-agent");
    let launch = || {
        Path::new(value_of(
            &world.command_line("cyborgy cursor-agent -p hello").run(),
            "--plugin-dir",
        ))
        .to_owned()
    };
    let plugin = launch();
    let manifest = read_json(&world, plugin.join(".cursor-plugin/plugin.json"));
    assert_eq!(manifest["name"], "cyborgy-workspace");
    assert!(world.read(plugin.join("skills/release/SKILL.md")).contains("OUR_SKILL"));
    let rule = world.read(plugin.join("rules/cyborgy.mdc"));
    assert!(["alwaysApply: true", "OUR_ROLE", "OUR_NOTE"].iter().all(|text| rule.contains(text)));
    recalls_through(
        &world,
        &read_json(&world, plugin.join(manifest["mcpServers"].as_str().unwrap())),
    );
    assert!(snapshot_tree(&world.cwd).is_empty() && !world.path("home/.cursor").exists());

    world.install_binary();
    world.run_ok("cyborgy mcp install --target cursor-agent");
    recalls_through(&world, &read_json(&world, "home/.cursor/mcp.json"));
    assert!(!launch().join(".mcp.json").exists());
}

#[test]
fn devins_agent_config_is_merged_with_the_users() {
    let mut world = seeded_world("devin");
    world.set_env("STAND_IN", "[ \"$1\" != --help ] || echo '  --agent-config <FILE>'");
    world.write(
        "mine.json",
        "\u{feff}{\"system_instructions\": [\"MINE\"], \"allowed_tools\": [\"no\"]}",
    );
    world.write("mine.yaml", "system_instructions: MINE\r\nallowed_tools: [no]\r\n");
    for file in ["mine.json", "mine.yaml"] {
        let ran = world
            .command_line(&format!("cyborgy devin --agent-config ../{file} -- --agent-config=text"))
            .run();
        assert!(ran.agent_args().ends_with(&["--", "--agent-config=text"]));
        let config = read_json(&world, value_of(&ran, "--agent-config"));
        let ours = config["system_instructions"][1].as_str().unwrap();
        assert!(["OUR_SKILL", "OUR_ROLE", "OUR_NOTE"].iter().all(|text| ours.contains(text)));
        assert_eq!(config, json!({"system_instructions": ["MINE", ours], "allowed_tools": ["no"]}));
    }
    recalls_through(&world, &read_json(&world, "home/.config/devin/config.json"));
    assert!(snapshot_tree(&world.cwd).is_empty());

    world.write("broken.yaml", "key: hunter2\n- list");
    assert!(
        !world
            .run("cyborgy devin --agent-config ../broken.yaml")
            .assert_failure(1, "broken.yaml")
            .stderr
            .contains("hunter2")
    );
}

#[test]
fn an_entry_is_added_once_and_mended_when_its_program_is_gone() {
    let world = seeded_world("devin");
    world.install_stand_in("grok");
    world.write("home/.grok/config.toml", "# mine\n");
    assert_eq!(
        world.run("cyborgy grok").stderr,
        "Added our MCP server to [WORLD]/home/.grok/config.toml; `cyborgy mcp uninstall --target grok` removes it.\n"
    );
    let config = world.read("home/.grok/config.toml");
    let again = world.run("cyborgy grok");
    assert!(
        again.stderr.is_empty()
            && !again.stdout.contains("OUR_NOTE")
            && world.read("home/.grok/config.toml") == config
    );

    let path = "home/.config/devin/config.json";
    world.run_ok("cyborgy devin");
    world.write(path, world.read(path).replace(rig::binary().to_str().unwrap(), "/gone/cyborgy"));
    world.run_ok("cyborgy devin");
    recalls_through(&world, &read_json(&world, path));
}

#[test]
fn a_launch_inside_another_does_not_get_both_roles() {
    for (agent, variable) in
        [("opencode", "OPENCODE_CONFIG_CONTENT"), ("copilot", "COPILOT_CUSTOM_INSTRUCTIONS_DIRS")]
    {
        let world = seeded_world(agent);
        world.run_ok("cyborgy roles create inner");
        let nest = format!("STAND_IN='echo; echo ${variable}' cyborgy --role inner {agent}");
        let ran = world
            .command_line(&format!("cyborgy {agent}"))
            .env("STAND_IN", nest)
            .run()
            .assert_success();
        assert_eq!(
            ran.stdout.lines().last().unwrap().matches("/overlays/launch-").count(),
            1,
            "{ran}"
        );
    }
}
