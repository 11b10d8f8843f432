//! Gives each real agent a real third-party MCP server from npm, over stdio and over HTTP.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use rig::{MockModel, ModelReply, World, eventually, snapshot_tree};
use serde_json::json;

use crate::driver::shell_tool_call;
use crate::every_agent::agent_case;
use crate::{commit_all, git_world, real_world};

pub const PIPELINE: &str = "stages: [{name: A, contract: {routes: {ok: }}}]";
const SECRET: &str = "the-lab-secret-value";
/// What the server's `echo` tool answers to the message `hello`.
const ECHO: &str = "Echo: hello";

/// The server on its HTTP transport. Dropping this ends it.
struct HttpServer {
    process: Child,
    url: String,
}

impl HttpServer {
    fn start(world: &World) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = world.command_line("mcp-server-everything streamableHttp");
        command.env("PORT", port.to_string()).stdout(Stdio::null()).stderr(Stdio::null());
        let server =
            Self { process: command.spawn().unwrap(), url: format!("http://127.0.0.1:{port}/mcp") };
        assert!(eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok()));
        server
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Returns the arguments with which the agent, in a wrapper, may call any tool.
fn approval_args(agent: &str) -> &str {
    match agent {
        "claude" => "--allowedTools=mcp__lab,mcp__plain,mcp__keyed",
        "codex" => "--dangerously-bypass-approvals-and-sandbox",
        "copilot" => "--allow-all-tools",
        "opencode" | "pi" => "",
        _ => "--yolo",
    }
}

/// Returns the reply with which the agent passes the stage of [`PIPELINE`].
pub fn finish_stage(agent: &str) -> ModelReply {
    shell_tool_call(agent, "echo 'status: ok' >.cybervisor/contracts/artifacts/A.yaml")
}

fn echo_call(agent: &str, server: &str, message: &str) -> ModelReply {
    agent_case(agent).server_tool_call(server, "echo", json!({"message": message}))
}

/// Returns the replies with which the agent gets `message` echoed. The server adds tools just after it
/// has started, and Copilot refuses a call that crosses such a change, so its model tries again.
fn echo_calls(agent: &str, server: &str, message: &str) -> Vec<ModelReply> {
    let attempts = if agent == "copilot" { 3 } else { 1 };
    (0..attempts).map(|_| echo_call(agent, server, message)).collect()
}

fn run_scenario(agent: &str, (mut world, model): (World, MockModel)) {
    world.set_env("LAB_TOKEN", SECRET);
    // The server starts only if it has got the variable, and as slowly as one that `npx` starts.
    let script =
        format!("test \"$LAB_TOKEN\" = {SECRET} && sleep 2 && exec mcp-server-everything \"$@\"");
    world.install_script("lab-server", &script);
    world.run_ok("cyborgy mcp add lab --env LAB_TOKEN -- lab-server stdio");
    world.write("app/cybervisor.yaml", PIPELINE);
    world.run_ok(&format!("cybo init --name Atlas --engine {agent}"));
    commit_all(&world);

    assert_pipeline_calls_the_server(agent, &world, &model);
    assert_call_needs_approval(agent, &world, &model);
    assert_wrapper_calls_each_transport(agent, &world, &model);

    assert_eq!(world.run_ok("git status --short"), "");
    for dir in ["home/.cyborgy", "home/.cache/cyborgy", "home/.local/share/cyborgy"] {
        for (path, content) in snapshot_tree(&world.path(dir)) {
            assert!(!String::from_utf8_lossy(&content).contains(SECRET), "{}", path.display());
        }
    }
}

fn assert_pipeline_calls_the_server(agent: &str, world: &World, model: &MockModel) {
    model.set_script(echo_calls(agent, "lab", "hello").into_iter().chain([finish_stage(agent)]));
    world.run_report(&format!("cybervisor 'Do it' --agent {agent}"), 0);
    model.assert_received(&[ECHO]);
    assert_eq!(world.processes(), Vec::<String>::new());
}

/// Asserts that a call is denied when nobody can approve it. The tool is one that changes something,
/// as some agents never ask about one that its server calls read-only.
fn assert_call_needs_approval(agent: &str, world: &World, model: &MockModel) {
    let is_name_kept = !["codex", "pi"].contains(&agent);
    let tool = if is_name_kept { "toggle-simulated-logging" } else { "toggle_simulated_logging" };
    model.set_script([agent_case(agent).server_tool_call("lab", tool, json!({}))]);
    let output = world.run("cybo --json go");
    assert!(output.stdout.contains("approval_request"), "{output}");
    assert!(!model.received("Started simulated"), "{output}");
}

fn assert_wrapper_calls_each_transport(agent: &str, world: &World, model: &MockModel) {
    let http = HttpServer::start(world);
    world.run_ok(&format!("cyborgy mcp add plain --global --url {}", http.url));
    world.run_ok(&format!("cyborgy mcp add keyed --global --env LAB_TOKEN --url {}", http.url));
    // Unless we drive it, Grok begins at once, and adds a slow server's tools during the turn.
    let pause = (agent == "grok").then(|| shell_tool_call(agent, "sleep 8"));
    let calls = ["lab", "plain", "keyed"].map(|server| echo_calls(agent, server, server));
    model.set_script(pause.into_iter().chain(calls.into_iter().flatten()));
    let headless_args = agent_case(agent).headless_args;
    world.run_ok(&format!("cyborgy {agent} {headless_args} {}", approval_args(agent)));
    model.assert_received(&["Echo: lab", "Echo: plain", "Echo: keyed"]);
}

crate::test_each_agent!(run_scenario);

#[test]
fn grok_loses_its_entries_with_the_server_and_keeps_the_rest_of_its_config() {
    let (world, model) = real_world();
    let config = world.read("home/.grok/config.toml");
    world.run_ok("cyborgy mcp add lab -- mcp-server-everything");
    world.run_ok("cyborgy grok -p hello");

    // In another workspace, the entry offers nothing.
    model.set_script([echo_call("grok", "lab", "hello")]);
    world.run_ok("env CYBORGY_WORKSPACE=other cyborgy grok -p hello --yolo");
    assert!(!model.received(ECHO));

    world.run_ok("cyborgy mcp remove lab");
    assert!(!world.read("home/.grok/config.toml").contains("lab"));
    world.run_ok("cyborgy mcp uninstall --target grok");
    assert!(world.read("home/.grok/config.toml").starts_with(&config));
    assert!(!world.read("home/.grok/config.toml").contains("mcp_servers"));
}

#[test]
fn doctor_starts_each_server_and_reports_on_it() {
    World::assert_offline();
    let mut world = git_world();
    let agents_path = std::env::var("CYBORGY_TEST_PATH").unwrap();
    let server_and_node = world
        .command_line("sh -c 'command -v mcp-server-everything; command -v node'")
        .env("PATH", agents_path)
        .output()
        .unwrap();
    for (name, path) in ["mcp-server-everything", "node"]
        .iter()
        .zip(String::from_utf8(server_and_node.stdout).unwrap().lines())
    {
        world.symlink(&format!("bin/{name}"), path);
    }
    world.set_env("LAB_TOKEN", SECRET);
    let http = HttpServer::start(&world);
    world.run_ok("cyborgy mcp add lab -- mcp-server-everything");
    world.run_ok(&format!("cyborgy mcp add keyed --env LAB_TOKEN --url {}", http.url));
    world.run_ok("cyborgy mcp add broken -- sh -c 'echo error: no database >&2; exit 3'");
    world.run_ok("cyborgy mcp add unset --env NOT_SET -- mcp-server-everything");
    world.run_ok("cyborgy mcp add away --url 'http://127.0.0.1:1/mcp?key=${LAB_TOKEN}'");

    let output = world.run("cyborgy doctor --json");
    assert!(!output.stdout.contains(SECRET));
    let checks: Vec<serde_json::Value> = serde_json::from_str(&output.stdout).unwrap();
    for (name, status, detail) in [
        ("mcp lab", "ok", " tools"),
        ("mcp keyed", "ok", " tools"),
        ("mcp broken", "failed", "code 3: error: no database"),
        ("mcp unset", "failed", "NOT_SET"),
        ("mcp away", "failed", "http://127.0.0.1:1"),
    ] {
        let check = checks.iter().find(|check| check["name"] == name).unwrap();
        assert_eq!(check["status"], status, "{check}");
        assert!(check["detail"].as_str().unwrap().contains(detail), "{check}");
    }
}
