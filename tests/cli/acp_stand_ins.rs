//! Tests of Cursor and Devin, using stand-in scripts that follow public reports of their behaviour.

use std::process::Command;

use rig::{McpClient, RunExt, World};
use serde_json::{Value, json};

use crate::stand_ins::seeded_world;

/// Shell code that imitates a version of Devin without `--agent-config`. Devin exits with code 2
/// on a flag that it does not know.
const REJECT_AGENT_CONFIG_SCRIPT: &str = r#"case $* in
--help) echo 'Usage: devin [--model MODEL]'; exit ;;
*--agent-config*) echo "error: unexpected argument '--agent-config'" >&2; exit 2 ;;
esac"#;

/// The `initialize` result of an agent that speaks ACP 1 and can resume a session.
const SUPPORTS_RESUME: &str = r#"{"protocolVersion":1,"agentCapabilities":{"loadSession":true}}"#;

/// The zero-based position of `session/new` among the requests that the agent receives.
const NEW_SESSION_REQUEST_INDEX: usize = 1;
/// The zero-based position of `session/prompt` among the requests that the agent receives.
const PROMPT_REQUEST_INDEX: usize = 2;

/// Returns a world whose cybo runs on a stand-in ACP agent that starts in `mode`.
///
/// The agent appends each request to `~/heard`. It replies to the prompt with the JSON string in
/// `~/answer`.
fn acp_agent_world(agent: &str, mode: &str, initialize_result: &str) -> World {
    let world = seeded_world("grok");
    let script = format!(
        r#"{REJECT_AGENT_CONFIG_SCRIPT}
read_request() {{ read -r line; printf '%s\n' "$line" >>"$HOME/heard"; }}
read_request
echo '{{"id":1,"result":{initialize_result}}}'
read_request
echo '{{"id":2,"result":{{"sessionId":"s","modes":{{"currentModeId":"{mode}"}}}}}}'
read_request
update='{{"sessionUpdate":"agent_message_chunk","content":{{"text":'$(cat "$HOME/answer")'}}}}'
printf '{{"method":"session/update","params":{{"sessionId":"s","update":%s}}}}\n' "$update"
echo '{{"id":3,"result":{{"stopReason":"end_turn"}}}}'"#
    );
    world.install_script(agent, &script);
    world.write("home/answer", "\"Done.\"");
    world.run_ok(&format!("cybo init --engine {agent}"));
    world.write("app/soul.md", "THE_SOUL");
    world
}

/// Returns the `params` of the request that the agent received at position `index`.
fn request_params(world: &World, index: usize) -> Value {
    let requests = world.read("home/heard");
    let line = requests.lines().nth(index).unwrap();
    let mut request: Value = serde_json::from_str(line).unwrap();
    request["params"].take()
}

/// Asserts that `text` mentions the skill, the role and the note that [`seeded_world`] creates.
#[track_caller]
fn assert_contains_briefing(text: &str) {
    for marker in ["OUR_SKILL", "OUR_ROLE", "OUR_NOTE"] {
        assert!(text.contains(marker), "{text}");
    }
}

/// Starts an MCP server as an agent would, from an entry of the `mcpServers` in `session/new`.
fn spawn_mcp_server(world: &World, config: &Value) -> McpClient {
    let mut command = Command::new(config["command"].as_str().unwrap());
    command.env_clear().env("HOME", world.path("home")).current_dir(&world.cwd);
    for arg in config["args"].as_array().unwrap() {
        command.arg(arg.as_str().unwrap());
    }
    for variable in config["env"].as_array().unwrap() {
        command.env(variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap());
    }
    McpClient::spawn(command)
}

#[test]
fn devin_without_agent_config_starts_and_gets_its_briefing_from_the_mcp_server() {
    let world = seeded_world("grok");
    let initialize = json!({
        "jsonrpc": "2.0",
        "id": 1,
        "method": "initialize",
        "params": {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "devin", "version": "1"},
        },
    });
    world.install_script(
        "devin",
        &format!("{REJECT_AGENT_CONFIG_SCRIPT}\necho '{initialize}' | cyborgy-mcp --agent=devin"),
    );
    for _launch in 0..2 {
        assert_contains_briefing(&world.run_ok("cyborgy devin"));
    }
    assert!(world.read("home/.config/devin/config.json").contains("--agent=devin"));
}

#[test]
fn devin_that_edits_without_asking_is_refused_with_a_hint_to_approve_all() {
    let world = acp_agent_world("devin", "accept-edits", SUPPORTS_RESUME);
    let output = world.run("cybo go").assert_failure(1, "it edits files without asking");
    assert!(output.stderr.contains("`--approve all`"), "{output}");
    assert!(!output.stderr.contains("doctor"), "{output}");

    world.write("home/heard", "");
    assert_eq!(world.run_ok("cybo --approve all go"), "Done.");
    assert_contains_briefing(&request_params(&world, PROMPT_REQUEST_INDEX).to_string());
}

#[test]
fn cursor_gets_its_briefing_and_the_mcp_server_through_acp() {
    let world = acp_agent_world("cursor-agent", "agent", SUPPORTS_RESUME);
    // The tools work only while `cybo` runs, so it is kept waiting for a second prompt.
    let mut terminal = world.spawn_terminal("cybo");
    terminal.wait_and_type("> ", "THE_PROMPT\r");
    let requests = || std::fs::read_to_string(world.path("home/heard")).unwrap_or_default();
    assert!(rig::eventually(|| requests().contains("THE_PROMPT")));
    let prompt_params = request_params(&world, PROMPT_REQUEST_INDEX);
    let prompt = prompt_params["prompt"][0]["text"].as_str().unwrap();
    assert_contains_briefing(prompt);
    assert!(prompt.contains("THE_SOUL"));
    assert!(prompt.ends_with("THE_PROMPT"));

    let session_params = request_params(&world, NEW_SESSION_REQUEST_INDEX);
    let mut mcp = spawn_mcp_server(&world, &session_params["mcpServers"][0]);
    mcp.initialize("2025-06-18");
    let found = mcp.call("recall", json!({"query": "note"}));
    assert_eq!(found["memories"][0]["text"], "OUR_NOTE");
}

#[test]
fn an_unsupported_acp_version_or_a_missing_capability_is_reported() {
    let speaks_acp_2 = r#"{"protocolVersion":2}"#;
    acp_agent_world("cursor-agent", "agent", speaks_acp_2)
        .run("cybo go")
        .assert_failure(1, "it speaks ACP 2");

    let cannot_resume = r#"{"protocolVersion":1,"agentInfo":{"version":"1.2"}}"#;
    let world = acp_agent_world("cursor-agent", "agent", cannot_resume);
    world.run_ok("cybo go");
    world.run("cybo --continue more").assert_failure(1, "1.2 cannot continue a conversation");
}

#[test]
fn an_error_that_cursor_sends_as_ordinary_text_fails_the_turn() {
    let world = acp_agent_world("cursor-agent", "agent", SUPPORTS_RESUME);
    for (reply, expected_status) in [
        ("\n\nError: the model is unavailable", "failed"),
        ("\n\nPlease sign in to continue", "not_signed_in"),
        ("Upgrade your plan to continue", "usage_limited"),
        ("Add a payment method to continue", "usage_limited"),
        ("Check your settings to continue", "failed"),
        ("The page now says: Please sign in to continue", "completed"),
    ] {
        world.write("home/answer", json!(reply).to_string());
        let events = world.command_line("cybo --json go").run().stdout;
        let last_event: Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
        assert_eq!(last_event["outcome"]["status"], expected_status, "{reply}");
    }
}
