//! On each real agent: every prompt arrives, a request shows its effect, and no secret is remembered.

use rig::{Model, Origin, Run, Step, World};
use serde_json::{Value, json};

use crate::driver::shell;
use crate::every_agent::case;
use crate::real_world;

const AGENTS: [&str; 7] = ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"];

fn with_cybo() -> (World, Model) {
    let (world, model) = real_world();
    world.ok("cybo init --name Atlas");
    (world, model)
}

/// Returns all that the user is shown of the agent's first request for approval.
fn request_for(world: &World, model: &Model, agent: &str, step: Step) -> String {
    model.script([step]);
    let ran = world.run(&format!("cybo --json --engine {agent} go"));
    let mut events = ran.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let request = events.find(|event| event["type"] == "approval_request");
    assert!(request.is_some(), "{agent}: {ran}");
    request.unwrap().to_string()
}

#[test]
fn a_prompt_that_looks_like_a_command_reaches_the_model_or_fails() {
    let (world, model) = with_cybo();
    for agent in AGENTS {
        let run = |prompt: &str| {
            model.script([]);
            world.line(&format!("cybo --engine {agent} --")).arg(prompt).run()
        };
        let path = "/srv/app/main.py crashes, fix it";
        run(path).succeeded();
        model.assert_received(&[path]);
        for prompt in ["/help me with this", "/speckit.unknown with this"] {
            let ran = run(prompt);
            if !model.received(prompt) {
                ran.failed(1, "its model got nothing");
            }
        }
    }
}

#[test]
fn a_skill_that_claude_runs_in_a_subagent_completes() {
    let (world, model) = with_cybo();
    let skill = "---\nname: audit\ndescription: Audits.\ncontext: fork\n---\nAudit $ARGUMENTS";
    world.write("app/.claude/skills/audit/SKILL.md", skill);
    world.ok("cybo --engine claude -- '/audit THE_CHANGE'");
    model.assert_received(&["Audit THE_CHANGE"]);
}

#[test]
fn claude_runs_what_is_approved_in_the_folder_that_the_user_expects() {
    let (world, model) = with_cybo();
    world.write("app/sub/a", "");
    model.script([shell("claude", "cd sub"), shell("claude", "touch made")]);
    world.ok("cybo --engine claude --approve all go");
    assert!(world.path("app/made").exists());
}

#[test]
fn a_request_shows_its_folder_its_reason_and_its_change() {
    let (world, model) = with_cybo();
    world.write("app/THE_FOLDER/README.md", "");
    let folder = world.path("app/THE_FOLDER");
    let escalated = json!({"cmd": "rm -rf x", "sandbox_permissions": "require_escalated", "justification": "THE_REASON"});
    let mut cases = vec![
        (
            "codex",
            Step::call("exec_command", json!({"cmd": "rm -rf README.md", "workdir": folder})),
            "THE_FOLDER",
        ),
        ("codex", Step::call("exec_command", escalated.clone()), "THE_REASON"),
        ("codex", Step::call("exec_command", escalated), "outside Codex's sandbox"),
        (
            "gemini",
            Step::call("run_shell_command", json!({"command": "rm x", "dir_path": "THE_FOLDER"})),
            "THE_FOLDER",
        ),
        (
            "gemini",
            Step::call("write_file", json!({"file_path": "new", "content": "THE_TEXT"})),
            "THE_TEXT",
        ),
        (
            "opencode",
            Step::call("bash", json!({"command": "rm x", "workdir": folder, "description": "d"})),
            "THE_FOLDER",
        ),
    ];
    let call = json!({"api": "pets", "operation": "remove", "inputs": {"note": "x".repeat(500), "id": "THE_ID"}});
    cases.extend(AGENTS.map(|agent| (agent, case(agent).call("call_api", call.clone()), "THE_ID")));
    for (agent, step, shown) in cases {
        let request = request_for(&world, &model, agent, step);
        assert!(request.contains(shown), "{agent}: {request}");
    }
}

#[test]
fn a_waiting_session_shows_the_whole_request() {
    let (world, model) = crate::sessions::machine(&["codex"], None);
    world.write("other/README.md", "");
    let command = format!("rm -rf README.md # {}", "x".repeat(200));
    model.script([Step::call(
        "exec_command",
        json!({"cmd": command, "workdir": world.path("other")}),
    )]);
    let _worker = world.worker("");
    let id = world.ok("cyborgy sessions start --agent codex go");
    world.session_once(&id, |session| session["status"] == "waiting");
    for line in ["timeout 3 cyborgy sessions attach", "cyborgy sessions show"] {
        let ran = world.run(&format!("{line} {id}"));
        let shown = ran.to_string();
        let waiting = shown.lines().find(|line| line.starts_with("Waiting for you")).unwrap();
        assert!(waiting.contains("[WORLD]/other"), "{ran}");
    }
}

#[test]
fn no_wrapped_agent_remembers_the_value_of_a_secret_variable() {
    let (mut world, model) = real_world();
    world.set("DEPLOY_TOKEN", "hunter2hunter2");
    for agent in AGENTS {
        model
            .script([case(agent)
                .call("remember", json!({"text": format!("{agent} uses hunter2hunter2")}))]);
        world.ok(&format!("cyborgy {agent} {}", case(agent).headless));
        assert_eq!(
            world.column("cyborgy memory list", "text")[0],
            format!("{agent} uses [hidden:DEPLOY_TOKEN]")
        );
    }
}

/// Returns a world whose role may call all of an API.
fn with_api() -> (World, Model, Origin) {
    let (world, model) = real_world();
    let api = Origin::start(|_, stream| Origin::reply(stream, "200 OK", "{}"));
    world.write("pets.yaml", "openapi: 3.1.0\npaths: {/pets: {get: {}, delete: {}}}");
    world.ok(&format!("cyborgy apis add pets --spec ../pets.yaml --base-url {}", api.url()));
    world.ok("cyborgy roles create keeper --api pets");
    world.ok("cyborgy roles assign keeper");
    (world, model, api)
}

fn call_api(agent: &str, operation: &str) -> Step {
    case(agent).call("call_api", json!({"api": "pets", "operation": operation}))
}

#[test]
fn a_wrapped_opencode_asks_before_it_calls_an_api_unless_its_user_allows_that() {
    let (world, model, api) = with_api();
    for (config, calls) in
        [(json!({}), 0), (json!({"permission": {"cyborgy_call_api": "allow"}}), 1)]
    {
        world.write("app/opencode.json", config.to_string());
        model.script([call_api("opencode", "delete_pets")]);
        let ran = world.run("cyborgy opencode run go");
        assert_eq!(api.take_requests().len(), calls, "{ran}");
    }
}

#[test]
fn a_wrapped_pi_asks_before_it_calls_an_api_and_only_reads_where_it_cannot_ask() {
    for is_old in [false, true] {
        let (world, model, api) = with_api();
        if is_old {
            world.use_old_pi();
        }
        model.script([call_api("pi", "get_pets"), call_api("pi", "delete_pets")]);
        world.ok("cyborgy pi -p go");
        let requests = api.take_requests();
        assert!(requests.len() == 1 && requests[0].starts_with("GET"), "{requests:?}");
        model.assert_received(&["nobody can be asked"]);

        model.script([call_api("pi", "delete_pets"), Step::Say("THE_END".into())]);
        let mut terminal = world.terminal("cyborgy pi go");
        terminal.after("delete_pets", "");
        terminal.after("Yes", "");
        assert!(api.take_requests().is_empty());
        terminal.after("", "\r");
        terminal.after("THE_END", "");
        assert_eq!(api.take_requests().len(), 1);
    }
}
