//! Cursor and Devin, against stand-ins that follow public reports of their behaviour.

use rig::{McpClient, RunExt, World};
use serde_json::{Value, json};

use crate::stand_ins::seeded_world;

/// Devin has dropped `--agent-config`, and exits 2 on a flag that it does not know.
const REFUSES_AGENT_CONFIG: &str = r#"case $* in
--help) echo 'Usage: devin [--model MODEL]'; exit ;;
*--agent-config*) echo "error: unexpected argument '--agent-config'" >&2; exit 2 ;;
esac"#;

/// Returns a world whose cybo runs on an ACP agent that starts in `mode`, and says `~/answer`.
fn driven(agent: &str, mode: &str, capabilities: &str) -> World {
    let world = seeded_world("grok");
    let script = format!(
        r#"{REFUSES_AGENT_CONFIG}
hear() {{ read -r line; printf '%s\n' "$line" >>"$HOME/heard"; }}
hear; echo '{{"id":1,"result":{capabilities}}}'
hear; echo '{{"id":2,"result":{{"sessionId":"s","modes":{{"currentModeId":"{mode}"}}}}}}'
hear; printf '{{"method":"session/update","params":{{"sessionId":"s","update":{{"sessionUpdate":"agent_message_chunk","content":{{"text":%s}}}}}}}}\n' "$(cat "$HOME/answer")"
echo '{{"id":3,"result":{{"stopReason":"end_turn"}}}}'"#
    );
    world.install_script(agent, &script);
    world.write("home/answer", "\"Done.\"");
    world.run_ok(&format!("cybo init --engine {agent}"));
    world.write("app/soul.md", "THE_SOUL");
    world
}

const CAPABLE: &str = r#"{"protocolVersion":1,"agentCapabilities":{"loadSession":true}}"#;

fn heard(world: &World, index: usize) -> Value {
    serde_json::from_str::<Value>(world.read("home/heard").lines().nth(index).unwrap()).unwrap()["params"].take()
}

#[track_caller]
fn assert_has_brief(text: &str) {
    assert!(["OUR_SKILL", "OUR_ROLE", "OUR_NOTE"].iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn a_devin_without_agent_config_starts_and_gets_its_brief_from_our_server() {
    let world = seeded_world("grok");
    let initialize = json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {
        "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "devin", "version": "1"},
    }});
    world.install_script(
        "devin",
        &format!("{REFUSES_AGENT_CONFIG}\necho '{initialize}' | cyborgy-mcp --agent=devin"),
    );
    for _launch in 0..2 {
        assert_has_brief(&world.run_ok("cyborgy devin"));
    }
    assert!(world.read("home/.config/devin/config.json").contains("--agent=devin"));
}

#[test]
fn a_driven_devin_says_what_it_cannot_ask_about_and_how_to_go_on() {
    let world = driven("devin", "accept-edits", CAPABLE);
    let ran = world.run("cybo go").assert_failure(1, "it edits files without asking");
    assert!(ran.stderr.contains("`--approve all`") && !ran.stderr.contains("doctor"), "{ran}");
    world.write("home/heard", "");
    assert_eq!(world.run_ok("cybo --approve all go"), "Done.");
    assert_has_brief(&heard(&world, 2).to_string());
}

#[test]
fn a_driven_cursor_gets_its_brief_and_our_tools_through_acp() {
    let world = driven("cursor-agent", "agent", CAPABLE);
    world.run_ok("cybo THE_PROMPT");
    let prompt = heard(&world, 2)["prompt"][0]["text"].as_str().unwrap().to_owned();
    assert_has_brief(&prompt);
    assert!(prompt.contains("THE_SOUL") && prompt.ends_with("THE_PROMPT"));

    let server = heard(&world, 1)["mcpServers"][0].take();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut command = std::process::Command::new(text(&server["command"]));
    command.env_clear().env("HOME", world.path("home")).current_dir(&world.cwd);
    command.args(server["args"].as_array().unwrap().iter().map(text));
    command.envs(
        server["env"]
            .as_array()
            .unwrap()
            .iter()
            .map(|var| (text(&var["name"]), text(&var["value"]))),
    );
    let mut mcp = McpClient::spawn(command);
    mcp.initialize("2025-06-18");
    assert_eq!(mcp.call("recall", json!({"query": "note"}))["memories"][0]["text"], "OUR_NOTE");
}

#[test]
fn what_an_acp_agent_cannot_do_is_not_asked_of_it() {
    driven("cursor-agent", "agent", r#"{"protocolVersion":2}"#)
        .run("cybo go")
        .assert_failure(1, "it speaks ACP 2");
    let world =
        driven("cursor-agent", "agent", r#"{"protocolVersion":1,"agentInfo":{"version":"1.2"}}"#);
    world.run_ok("cybo go");
    world.run("cybo --continue more").assert_failure(1, "1.2 cannot continue a conversation");
}

#[test]
fn cursors_failures_in_text_are_failures() {
    let world = driven("cursor-agent", "agent", CAPABLE);
    for (text, status) in [
        ("\n\nError: the model is unavailable", "failed"),
        ("\n\nPlease sign in to continue", "not_signed_in"),
        ("Upgrade your plan to continue", "usage_limited"),
        ("Add a payment method to continue", "usage_limited"),
        ("Check your settings to continue", "failed"),
        ("The page now says: Please sign in to continue", "completed"),
    ] {
        world.write("home/answer", json!(text).to_string());
        let events = world.command_line("cybo --json go").run().stdout;
        let last: Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
        assert_eq!(last["outcome"]["status"], status, "{text}");
    }
}
