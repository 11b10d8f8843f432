//! Tests the wrappers for Cursor and Devin, and the config entries that wrappers add.
//!
//! The `real` suite does not have Cursor or Devin, so they are tested only with a stand-in: a
//! script that prints its arguments and then runs the shell code in `$STAND_IN`.

use std::path::{Path, PathBuf};

use rig::{McpClient, RunExt, RunOutput, World, snapshot_tree};
use serde_json::{Value, json};

/// Returns a world that has a stand-in for `agent`, and a workspace with a skill, a role and a
/// note. Their texts are `OUR_SKILL`, `OUR_ROLE` and `OUR_NOTE`.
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

/// Asserts that the stand-in received `option` exactly once, and returns the argument after it.
fn option_value<'a>(output: &'a RunOutput, option: &str) -> &'a str {
    let args = output.agent_args();
    let occurrences = args.iter().filter(|arg| **arg == option).count();
    assert_eq!(occurrences, 1, "{output}");
    let index = args.iter().position(|arg| *arg == option).unwrap();
    args[index + 1]
}

fn read_json(world: &World, path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&world.read(path)).unwrap()
}

/// Starts Cyborgy's MCP server from an agent's `config`, as the agent would, and asserts that the
/// server can recall the seeded note.
fn assert_server_recalls_note(world: &World, config: &Value) {
    let entry = &config["mcpServers"]["cyborgy"];
    let mut command = world.command(entry["command"].as_str().unwrap());
    for arg in entry["args"].as_array().unwrap() {
        command.arg(arg.as_str().unwrap());
    }

    let mut mcp = McpClient::spawn(command);
    mcp.initialize("2025-06-18");
    let result = mcp.call("recall", json!({"query": "note"}));
    assert_eq!(result["memories"][0]["text"], "OUR_NOTE");
}

/// Launches Cursor's stand-in, and returns the plugin folder that it was given.
fn launch_cursor(world: &World) -> PathBuf {
    let output = world.command_line("cyborgy cursor-agent -p hello").run();
    PathBuf::from(option_value(&output, "--plugin-dir"))
}

#[test]
fn cursor_gets_skills_role_notes_and_mcp_server_in_one_plugin() {
    let world = seeded_world("cursor-agent");
    let plugin_dir = launch_cursor(&world);
    let manifest = read_json(&world, plugin_dir.join(".cursor-plugin/plugin.json"));
    assert_eq!(manifest["name"], "cyborgy-workspace");
    assert!(world.read(plugin_dir.join("skills/release/SKILL.md")).contains("OUR_SKILL"));

    let rule = world.read(plugin_dir.join("rules/cyborgy.mdc"));
    for text in ["alwaysApply: true", "OUR_ROLE", "OUR_NOTE"] {
        assert!(rule.contains(text));
    }

    let mcp_config_path = plugin_dir.join(manifest["mcpServers"].as_str().unwrap());
    assert_server_recalls_note(&world, &read_json(&world, mcp_config_path));
    assert!(snapshot_tree(&world.cwd).is_empty());
    assert!(!world.path("home/.cursor").exists());

    // Once the server is in the user's own config, the plugin does not add it a second time.
    world.install_binary();
    world.run_ok("cyborgy mcp install --target cursor-agent");
    assert_server_recalls_note(&world, &read_json(&world, "home/.cursor/mcp.json"));
    let plugin_dir = launch_cursor(&world);
    assert!(!plugin_dir.join(".mcp.json").exists());
}

#[test]
fn devins_agent_config_is_merged_with_the_users_own() {
    let mut world = seeded_world("devin");
    // The stand-in lists the option in its help, as a Devin that supports it does.
    world.set_env("STAND_IN", "[ \"$1\" != --help ] || echo '  --agent-config <FILE>'");
    world.write(
        "mine.json",
        "\u{feff}{\"system_instructions\": [\"MINE\"], \"allowed_tools\": [\"no\"]}",
    );
    world.write("mine.yaml", "system_instructions: MINE\r\nallowed_tools: [no]\r\n");

    for file in ["mine.json", "mine.yaml"] {
        let line = format!("cyborgy devin --agent-config ../{file} -- --agent-config=text");
        let output = world.command_line(&line).run();
        assert!(output.agent_args().ends_with(&["--", "--agent-config=text"]));

        let config = read_json(&world, option_value(&output, "--agent-config"));
        let added_instructions = config["system_instructions"][1].as_str().unwrap();
        for text in ["OUR_SKILL", "OUR_ROLE", "OUR_NOTE"] {
            assert!(added_instructions.contains(text));
        }
        let expected_config = json!({
            "system_instructions": ["MINE", added_instructions],
            "allowed_tools": ["no"],
        });
        assert_eq!(config, expected_config);
    }
    assert_server_recalls_note(&world, &read_json(&world, "home/.config/devin/config.json"));
    assert!(snapshot_tree(&world.cwd).is_empty());

    // The error names an invalid file, but does not quote it, because it may contain secrets.
    world.write("broken.yaml", "key: hunter2\n- list");
    let output =
        world.run("cyborgy devin --agent-config ../broken.yaml").assert_failure(1, "broken.yaml");
    assert!(!output.stderr.contains("hunter2"));
}

#[test]
fn an_mcp_entry_is_added_once_and_repaired_when_its_program_is_missing() {
    let world = seeded_world("devin");
    world.install_stand_in("grok");
    world.write("home/.grok/config.toml", "# mine\n");
    let first_launch = world.run("cyborgy grok");
    assert_eq!(
        first_launch.stderr,
        "Added our MCP server to [WORLD]/home/.grok/config.toml; \
         `cyborgy mcp uninstall --target grok` removes it.\n"
    );

    let grok_config = world.read("home/.grok/config.toml");
    let second_launch = world.run("cyborgy grok");
    assert!(second_launch.stderr.is_empty());
    assert!(!second_launch.stdout.contains("OUR_NOTE"));
    assert_eq!(world.read("home/.grok/config.toml"), grok_config);

    let devin_config_path = "home/.config/devin/config.json";
    world.run_ok("cyborgy devin");
    let stale_config =
        world.read(devin_config_path).replace(rig::binary().to_str().unwrap(), "/gone/cyborgy");
    world.write(devin_config_path, stale_config);
    world.run_ok("cyborgy devin");
    assert_server_recalls_note(&world, &read_json(&world, devin_config_path));
}

#[test]
fn a_nested_launch_does_not_get_both_roles() {
    for (agent, variable) in
        [("opencode", "OPENCODE_CONFIG_CONTENT"), ("copilot", "COPILOT_CUSTOM_INSTRUCTIONS_DIRS")]
    {
        let world = seeded_world(agent);
        world.run_ok("cyborgy roles create inner");

        // The outer agent launches an inner one, which prints the variable that passes on the role.
        let nested_launch =
            format!("STAND_IN='echo; echo ${variable}' cyborgy --role inner {agent}");
        let output = world
            .command_line(&format!("cyborgy {agent}"))
            .env("STAND_IN", nested_launch)
            .run()
            .assert_success();
        let inner_value = output.stdout.lines().last().unwrap();
        assert_eq!(inner_value.matches("/overlays/launch-").count(), 1, "{output}");
    }
}
