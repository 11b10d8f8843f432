//! Tests the safe defaults on each real agent: no prompt is silently lost, an approval request
//! shows what it would do, no secret is stored in a note, and API calls need approval.

use rig::{MockHttpServer, MockModel, ModelReply, RunExt, World};
use serde_json::{Value, json};

use crate::driver::shell_tool_call;
use crate::every_agent::agent_case;
use crate::real_world;
use crate::sessions::world_with_agents;

const AGENTS: [&str; 7] = ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"];

fn world_with_cybo() -> (World, MockModel) {
    let (world, model) = real_world();
    world.run_ok("cybo init --name Atlas");
    (world, model)
}

/// Makes `agent` attempt `tool_call`, and returns its first approval request as JSON. That is
/// everything that the user is shown of the request.
fn first_approval_request(
    world: &World,
    model: &MockModel,
    agent: &str,
    tool_call: ModelReply,
) -> String {
    model.set_script([tool_call]);
    let output = world.run(&format!("cybo --json --engine {agent} go"));
    let mut events = output.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let request = events.find(|event| event["type"] == "approval_request");
    assert!(request.is_some(), "{agent}: {output}");
    request.unwrap().to_string()
}

#[test]
fn a_prompt_that_looks_like_a_slash_command_reaches_the_model_or_fails() {
    let (world, model) = world_with_cybo();
    for agent in AGENTS {
        let send_prompt = |prompt: &str| {
            model.set_script([]);
            world.command_line(&format!("cybo --engine {agent} --")).arg(prompt).run()
        };
        let prompt_with_path = "/srv/app/main.py crashes, fix it";
        send_prompt(prompt_with_path).assert_success();
        model.assert_received(&[prompt_with_path]);

        for prompt in ["/help me with this", "/speckit.unknown with this"] {
            let output = send_prompt(prompt);
            if !model.received(prompt) {
                output.assert_failure(1, "sent nothing to the model");
            }
        }
    }
}

#[test]
fn a_skill_that_claude_runs_in_a_subagent_completes() {
    let (world, model) = world_with_cybo();
    let skill = "---\nname: audit\ndescription: Audits.\ncontext: fork\n---\nAudit $ARGUMENTS";
    world.write("app/.claude/skills/audit/SKILL.md", skill);
    world.run_ok("cybo --engine claude -- '/audit THE_CHANGE'");
    model.assert_received(&["Audit THE_CHANGE"]);
}

#[test]
fn claude_runs_an_approved_command_in_the_project_folder_even_after_a_cd() {
    let (world, model) = world_with_cybo();
    world.write("app/sub/a", "");
    model
        .set_script([shell_tool_call("claude", "cd sub"), shell_tool_call("claude", "touch made")]);
    world.run_ok("cybo --engine claude --approve all go");
    assert!(world.path("app/made").exists());
}

#[test]
fn a_request_shows_its_folder_its_reason_and_its_change() {
    let (world, model) = world_with_cybo();
    world.write("app/THE_FOLDER/README.md", "");
    let folder = world.path("app/THE_FOLDER");
    let assert_request_shows = |agent: &str, tool_call: ModelReply, expected: &str| {
        let request = first_approval_request(&world, &model, agent, tool_call);
        assert!(request.contains(expected), "{agent}: {request}");
    };

    let escalated = json!({
        "cmd": "rm -rf x",
        "sandbox_permissions": "require_escalated",
        "justification": "THE_REASON",
    });
    for (agent, tool, input, expected) in [
        (
            "codex",
            "exec_command",
            json!({"cmd": "rm -rf README.md", "workdir": folder}),
            "THE_FOLDER",
        ),
        ("codex", "exec_command", escalated.clone(), "THE_REASON"),
        ("codex", "exec_command", escalated, "outside Codex's sandbox"),
        (
            "gemini",
            "run_shell_command",
            json!({"command": "rm x", "dir_path": "THE_FOLDER"}),
            "THE_FOLDER",
        ),
        ("gemini", "write_file", json!({"file_path": "new", "content": "THE_TEXT"}), "THE_TEXT"),
        (
            "opencode",
            "bash",
            json!({"command": "rm x", "workdir": folder, "description": "d"}),
            "THE_FOLDER",
        ),
    ] {
        assert_request_shows(agent, ModelReply::tool_call(tool, input), expected);
    }

    // A long input must not push another input out of what is shown.
    let api_call = json!({
        "api": "pets",
        "operation": "remove",
        "inputs": {"note": "x".repeat(500), "id": "THE_ID"},
    });
    for agent in AGENTS {
        let tool_call = agent_case(agent).tool_call("call_api", api_call.clone());
        assert_request_shows(agent, tool_call, "THE_ID");
    }
}

#[test]
fn a_waiting_session_shows_the_whole_request() {
    let (world, model) = world_with_agents(&["codex"], None);
    world.write("other/README.md", "");
    let long_command = format!("rm -rf README.md # {}", "x".repeat(200));
    let input = json!({"cmd": long_command, "workdir": world.path("other")});
    model.set_script([ModelReply::tool_call("exec_command", input)]);
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent codex go");
    world.wait_for_session(&id, |session| session["status"] == "waiting");

    for command in ["timeout 3 cyborgy sessions attach", "cyborgy sessions show"] {
        let output = world.run(&format!("{command} {id}")).to_string();
        assert!(output.contains("xxx'\nin: [WORLD]/other"), "{output}");
    }
}

#[test]
fn no_wrapped_agent_remembers_the_value_of_a_secret_variable() {
    let (mut world, model) = real_world();
    world.set_env("DEPLOY_TOKEN", "hunter2hunter2");
    for agent in AGENTS {
        let case = agent_case(agent);
        let note = json!({"text": format!("{agent} uses hunter2hunter2")});
        model.set_script([case.tool_call("remember", note)]);
        world.run_ok(&format!("cyborgy {agent} {}", case.headless_args));

        let notes = world.json_column("cyborgy memory list", "text");
        assert_eq!(notes[0], format!("{agent} uses [hidden:DEPLOY_TOKEN]"));
    }
}

/// Returns a world whose role may call every operation of the API `pets`, together with its model
/// and the API's mock server.
fn world_with_api() -> (World, MockModel, MockHttpServer) {
    let (world, model) = real_world();
    let api = MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "{}"));
    world.write("pets.yaml", "openapi: 3.1.0\npaths: {/pets: {get: {}, delete: {}}}");
    world.run_ok(&format!("cyborgy apis add pets --spec ../pets.yaml --base-url {}", api.url()));
    world.run_ok("cyborgy roles create keeper --api pets");
    world.run_ok("cyborgy roles assign keeper");
    (world, model, api)
}

/// Returns the model reply that makes `agent` call an operation of the API `pets`.
fn pets_api_call(agent: &str, operation: &str) -> ModelReply {
    agent_case(agent).tool_call("call_api", json!({"api": "pets", "operation": operation}))
}

#[test]
fn a_wrapped_opencode_asks_before_it_calls_an_api_unless_its_user_allows_that() {
    let (world, model, api) = world_with_api();
    let default_config = json!({});
    let permissive_config = json!({"permission": {"cyborgy_call_api": "allow"}});
    for (config, expected_calls) in [(default_config, 0), (permissive_config, 1)] {
        world.write("app/opencode.json", config.to_string());
        model.set_script([pets_api_call("opencode", "delete_pets")]);
        let output = world.run("cyborgy opencode run go");
        assert_eq!(api.take_requests().len(), expected_calls, "{output}");
    }
}

#[test]
fn a_wrapped_pi_asks_before_it_calls_an_api_and_only_reads_where_it_cannot_ask() {
    for use_pi_0_73 in [false, true] {
        let (world, model, api) = world_with_api();
        if use_pi_0_73 {
            world.use_pi_0_73();
        }

        // Without a terminal nobody can approve the DELETE, so only the GET is sent.
        model.set_script([pets_api_call("pi", "get_pets"), pets_api_call("pi", "delete_pets")]);
        world.run_ok("cyborgy pi -p go");
        let requests = api.take_requests();
        assert_eq!(requests.len(), 1, "{requests:?}");
        assert!(requests[0].starts_with("GET"), "{requests:?}");
        model.assert_received(&["nobody can be asked"]);

        // On a terminal, the DELETE is sent only after the user confirms it with Enter.
        model.set_script([pets_api_call("pi", "delete_pets"), ModelReply::Text("THE_END".into())]);
        let mut terminal = world.spawn_terminal("cyborgy pi go");
        terminal.wait_for("delete_pets");
        terminal.wait_for("Yes");
        assert!(api.take_requests().is_empty());
        terminal.wait_and_type("", "\r");
        terminal.wait_for("THE_END");
        assert_eq!(api.take_requests().len(), 1);
    }
}
