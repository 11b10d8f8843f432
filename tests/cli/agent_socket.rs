//! Tests what a driven agent can do through its runner's socket.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rig::{RunExt, Server, World};
use serde_json::json;

/// Sends an op that has no fields straight to the agent's socket, and returns the response.
fn send_raw_op(world: &World, name: &str) -> String {
    let agent_env = world.read("home/agent-env");
    let socket = agent_env.lines().find_map(|line| line.strip_prefix("CYBORGY_SOCKET=")).unwrap();
    // The link gives the socket an address that is short enough.
    world.symlink("socket", socket);
    let workspace_id = world.run_json("cyborgy workspace show")["id"].take();
    let request = json!({
        "name": name,
        "max_wait": {"secs": 0, "nanos": 0},
        "caller": {"workspace": {"id": workspace_id, "formerly": []}},
        "op": null,
    });
    let mut stream = UnixStream::connect(world.path("socket")).unwrap();
    stream.write_all(request.to_string().as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

/// Starts a session whose agent saves its environment and then waits for an approval.
fn start_waiting_agent(world: &World, options: &str) -> String {
    let id = world.run_ok(&format!("cyborgy sessions start --agent claude {options} ASK"));
    world.wait_for_session(&id, |session| session["status"] == "waiting");
    id
}

#[test]
fn an_agent_has_its_sessions_rights_and_only_during_a_turn() {
    let server = Server::start();
    let world = server.new_client("worker --full").with_scripted_claude();
    world.run_ok("cyborgy roles create r");
    world.run_ok("cyborgy roles create admin");
    world.run_ok("cyborgy memory add personal --scope user");
    let _worker = world.start_worker("");
    let other_id = world.run_ok("cyborgy sessions start --agent mock other");
    let id = start_waiting_agent(&world, "--role r");

    // Neither the agent nor the worker's probe of it is given a token.
    assert_eq!(world.read("home/probe"), "probed \n");
    assert!(!world.read("home/agent-env").contains("CYBORGY_TOKEN"));
    let run_as_agent = |args: &str| world.command_as_agent(&format!("cyborgy {args}")).run();
    assert!(run_as_agent("memory list").assert_success().stdout.contains("personal"));
    for args in [
        "sessions list",
        "sessions start --agent mock x",
        &format!("sessions approve {id}"),
        "worker list",
        "tokens create t",
        "roles edit r --instructions x",
        "export",
    ] {
        run_as_agent(args).assert_failure(1, "an agent that Cyborgy runs cannot");
    }
    run_as_agent("--role admin workspace show").assert_failure(1, "cannot choose another role");

    run_as_agent("memory add FROM_THE_AGENT").assert_success();
    assert!(world.run_ok("cyborgy memory list").contains("FROM_THE_AGENT"));
    assert!(run_as_agent("whoami --json").stdout.contains(r#""is_full": false"#));

    // A subfolder belongs to the agent's project, unless it is a repository of its own.
    let add_note_in = |folder: &str| {
        let mut add_note = world.command_as_agent("cyborgy memory add FROM_A_SUBFOLDER");
        add_note.current_dir(world.path(folder)).run()
    };
    world.write("app/src/main.rs", "");
    add_note_in("app/src").assert_success();
    assert!(world.run_ok("cyborgy memory list").contains("FROM_A_SUBFOLDER"));
    world.write("app/vendor/.git/HEAD", "ref: refs/heads/main\n");
    world.write("app/vendor/.git/config", "");
    for folder in ["app/vendor", "home"] {
        add_note_in(folder).assert_failure(1, "this agent works in the workspace");
    }

    // A note that is meant for another place is refused, and not stored here instead.
    for (variable, value, message) in [
        ("CYBORGY_WORKSPACE", "elsewhere", "this agent works in the workspace"),
        ("CYBORGY_API_URL", "http://127.0.0.1:1", "cannot use another server"),
    ] {
        let mut add_note = world.command_as_agent("cyborgy memory add MISPLACED");
        add_note.env(variable, value).run().assert_failure(1, message);
    }

    // No command sends this op to the socket, but an agent could. It would end the worker's token.
    let response = send_raw_op(&world, "tokens/log-out");
    assert!(response.contains("cannot log its user out"), "{response}");

    // It can read its own session only.
    let mut mcp = world.connect_mcp_as_agent();
    assert_eq!(mcp.call("session_history", json!({}))["session"], id);
    let mut for_other_session = world.command_as_agent("cyborgy-mcp");
    for_other_session.env("CYBORGY_SESSION", &other_id);
    let mut other_mcp = rig::McpClient::spawn(for_other_session);
    other_mcp.initialize("2025-06-18");
    let error = other_mcp.try_call("session_history", json!({})).unwrap_err();
    assert!(error.contains("you have no session"), "{error}");

    // The agent stays warm after its turn, but can do nothing until the next one.
    world.run_ok(&format!("cyborgy sessions deny {id}"));
    assert_eq!(world.event_values(&id, "text", "/text"), ["It was denied."]);
    run_as_agent("memory list").assert_failure(1, "has no turn running");
    world.run_ok(&format!("cyborgy sessions send {id} ASK"));
    world.wait_for_session(&id, |session| session["status"] == "waiting");
    assert_eq!(mcp.call("session_history", json!({}))["session"], id);
}

#[test]
fn an_agents_tools_need_no_store_and_work_under_a_long_path() {
    let mut world = World::with_local_store().with_scripted_claude();
    // The address of a Unix socket holds only 107 bytes.
    world.set_env("CYBORGY_CACHE_HOME", world.path("c".repeat(150)));

    let _worker = world.start_worker("");
    start_waiting_agent(&world, "");

    let mut command = world.command_as_agent("cyborgy-mcp");
    command.env("CYBORGY_HOME", world.path("other-home"));
    let mut mcp = rig::McpClient::spawn(command);
    mcp.initialize("2025-06-18");
    mcp.call("remember", json!({"text": "FROM_THE_AGENT"}));
    assert!(world.run_ok("cyborgy memory list").contains("FROM_THE_AGENT"));
    assert!(!world.path("other-home/store.db").exists());
}

#[test]
fn a_session_that_an_agent_starts_names_its_parent() {
    let world = World::with_local_store().with_scripted_claude();
    let _worker = world.start_worker("");
    let parent_id = start_waiting_agent(&world, "");
    let start = world.command_as_agent("cyborgy sessions start --agent mock child").run();
    assert_eq!(world.session(start.assert_success().stdout.trim())["parent"], parent_id);
}

#[test]
fn an_agent_cannot_stop_the_worker_that_runs_it_on_the_embedded_store() {
    let world = World::with_local_store().with_scripted_claude();
    let _worker = world.start_worker("");
    let id = start_waiting_agent(&world, "");
    for command in ["cyborgy worker restart", "cyborgy worker stop"] {
        world.command_as_agent(command).run().assert_failure(1, "cannot manage workers");
    }
    world.command_as_agent("cyborgy worker status").run().assert_success();
    assert_eq!(world.session(&id)["status"], "waiting");
}

#[test]
fn an_agents_tools_work_while_the_config_file_is_broken() {
    let world = World::with_local_store().with_scripted_claude();
    let _worker = world.start_worker("");
    let id = start_waiting_agent(&world, "");
    world.write("home/.cyborgy/config.toml", "[worker");
    let mut mcp = world.connect_mcp_as_agent();
    assert_eq!(mcp.call("session_history", json!({}))["session"], id);
    world.write("home/.cyborgy/config.toml", "");
}

#[test]
fn a_prompt_cannot_be_sent_under_another_role_than_the_sessions() {
    let world = World::with_local_store();
    world.run_ok("cyborgy roles create r");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent mock --role r first");
    let send = |role: &str| world.run(&format!("cyborgy --role {role} sessions send {id} next"));
    send("other").assert_failure(2, "cannot change the role of an existing session");
    send("r").assert_success();
}
