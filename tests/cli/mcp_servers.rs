//! Tests how third-party MCP servers are defined, and which launches get them.

use rig::{McpClient, MockHttpServer, RunExt, Server, World};
use serde_json::{Value, json};

const SECRET: &str = "hunter2hunter2";

fn world_with_claude() -> World {
    let world = World::new();
    world.install_stand_in("claude");
    world
}

/// Returns the third-party servers that `line`, which launches Claude Code, gives to it.
pub fn servers_of_launch(world: &World, line: &str) -> Vec<String> {
    let output = world.run(line).assert_success();
    let config: Value =
        serde_json::from_str(&world.read(output.agent_arg("--mcp-config="))).unwrap();
    config["mcpServers"]
        .as_object()
        .unwrap()
        .keys()
        .filter(|name| *name != "cyborgy")
        .cloned()
        .collect()
}

#[test]
fn a_server_applies_to_its_workspace_its_role_or_its_user() {
    let mut world = world_with_claude();
    world.run_ok("cyborgy roles create ops");
    world.run_ok("cyborgy mcp add here -- a");
    world.run_ok("cyborgy mcp add mine --global -- b");
    world.run_ok("cyborgy mcp add pager --role ops --url https://example.com/mcp");
    assert_eq!(servers_of_launch(&world, "cyborgy claude"), ["here", "mine"]);
    assert_eq!(servers_of_launch(&world, "cyborgy --role ops claude"), ["pager", "here", "mine"]);
    assert!(!world.run("cyborgy claude").agent_arg("--allowedTools=").contains("here"));

    world.run("cyborgy mcp add here -- other").assert_failure(1, "--force");
    world.run("cyborgy mcp remove mine").assert_failure(1, "--global");
    world.run("cyborgy mcp add x --role nobody -- a").assert_failure(1, "no role is named");
    world.run("cyborgy mcp add cyborgy -- a").assert_failure(1, "Cyborgy's own");
    world
        .run("/usr/bin/env CYBORGY_AGENT=claude cyborgy mcp add x -- a")
        .assert_failure(2, "an agent cannot");
    world.enter_dir("other");
    assert_eq!(servers_of_launch(&world, "cyborgy claude"), ["mine"]);
    world.run_ok("cyborgy roles remove ops");
    world.run_ok("cyborgy roles create ops");
    assert_eq!(servers_of_launch(&world, "cyborgy --role ops claude"), ["mine"]);
}

#[test]
fn a_server_that_the_agent_has_or_that_lacks_a_variable_is_left_out() {
    let world = world_with_claude();
    let own = json!({"mcpServers": {"same_name": {"command": "x"}, "theirs": {"command": "b", "args": ["c"]}}});
    world.write("home/.claude.json", own.to_string());
    world.run_ok("cyborgy mcp add same-name -- a");
    world.run_ok("cyborgy mcp add same-command -- b c");
    world.run_ok("cyborgy mcp add other-settings --env DB=test -- b c");
    world.run_ok("cyborgy mcp add keyed --env LAB_TOKEN -- d");

    assert_eq!(servers_of_launch(&world, "cyborgy claude"), ["other-settings"]);
    assert!(world.run("cyborgy claude").stderr.contains("it needs LAB_TOKEN to be set"));
    assert_eq!(
        servers_of_launch(&world, "/usr/bin/env LAB_TOKEN=x cyborgy claude"),
        ["keyed", "other-settings"]
    );
}

#[test]
fn a_secret_is_refused_wherever_it_is_written_and_is_never_repeated() {
    let mut world = World::new();
    world.set_env("LAB_TOKEN", SECRET);
    for options in [
        format!("--env LAB_TOKEN={SECRET} -- a"),
        format!("--env {SECRET} -- a"),
        format!("-- a {SECRET}"),
        "-- a '${LAB_TOKEN}'".to_owned(),
        format!("--url https://example.com/{SECRET}/mcp"),
        format!("--url https://example.com --header 'X-Other: {SECRET}'"),
    ] {
        let output =
            world.run(&format!("cyborgy mcp add lab {options}")).assert_failure(1, "secret");
        assert!(!output.stderr.contains(SECRET), "{output}");
    }
    assert_eq!(world.run_json("cyborgy mcp list"), json!([]));
}

#[test]
fn a_variable_reaches_a_header_and_a_refusal_reaches_the_agent() {
    let mut world = World::new();
    world.set_env("LAB_TOKEN", SECRET);
    let server =
        MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "401 Unauthorized", ""));
    let definition =
        json!({"url": server.url(), "headers": {"Authorization": "Bearer ${LAB_TOKEN}"}});
    world.write("servers/lab.json", definition.to_string());
    world.set_env("CYBORGY_MCP_SERVERS", world.path("servers"));

    let mut client =
        McpClient::spawn(world.command_line("cyborgy run-as cyborgy-mcp --server=lab"));
    let params = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}});
    client.send("initialize", params);
    assert_eq!(client.receive().unwrap()["error"]["message"], "the server asks for a login");
    assert!(server.take_requests()[0].contains(&format!("Bearer {SECRET}")));
}

#[test]
fn an_import_keeps_each_servers_scope_and_leaves_its_secret_behind() {
    let mut world = World::new();
    let app = world.path("app").to_str().unwrap().to_owned();
    let claude = json!({
        "mcpServers": {"github": {"command": "gh-mcp", "env": {"GITHUB_TOKEN": SECRET}}},
        "projects": {app: {"mcpServers": {"db": {"command": "db-mcp"}}}},
    });
    world.write("home/.claude.json", claude.to_string());
    world.write("home/.codex/config.toml", "[mcp_servers.docs]\nurl = 'https://example.com/mcp'\n[mcp_servers.off]\ncommand = 'x'\nenabled = false\n");
    world.write("app/.mcp.json", json!({"mcpServers": {"theirs": {"command": "y"}, "old": {"type": "sse", "url": "https://a"}}}).to_string());

    let output = world.run("cyborgy mcp import").assert_success();
    assert!(
        output.stderr.contains("export MCP_GITHUB_GITHUB_TOKEN")
            && output.stderr.contains(".mcp.json"),
        "{output}"
    );
    assert_eq!(world.json_column("cyborgy mcp list", "name"), ["db", "docs", "github"]);
    assert!(!world.run_ok("cyborgy export").contains(SECRET));
    world.run("cyborgy mcp import .mcp.json").assert_failure(1, "neither stdio nor");
    assert_eq!(world.json_column("cyborgy mcp list", "name"), ["db", "theirs", "docs", "github"]);
    world.enter_dir("other");
    assert_eq!(world.json_column("cyborgy mcp list", "name"), ["docs", "github"]);
}

#[test]
fn another_users_server_runs_only_as_long_as_it_is_the_one_that_was_trusted() {
    let server = Server::start();
    let ana = World::with_local_store();
    server.add_member("ana", &ana);
    let ben = World::with_local_store();
    server.add_member("ben", &ben);
    ben.install_stand_in("claude");
    ana.run_ok("cyborgy roles create ops");
    ana.run_ok("cyborgy mcp add pager --role ops -- first");
    ana.run_ok("cyborgy mcp add private --global -- hers");
    ben.run_ok("cyborgy roles assign ops");

    assert_eq!(servers_of_launch(&ben, "cyborgy claude"), Vec::<String>::new());
    assert!(ben.run("cyborgy claude").stderr.contains("pager of ana is not trusted"));
    // Importing a dump does not make her command his own.
    ben.write("app/dump", ben.run_ok("cyborgy export") + "\n");
    ana.run_ok("cyborgy mcp remove pager --role ops");
    ben.command_line("cyborgy import dump").run();
    assert_eq!(ben.run_json("cyborgy mcp list"), json!([]));

    ana.run_ok("cyborgy mcp add pager --role ops -- first");
    assert!(ben.run_ok("cyborgy trust --yes").contains("first"));
    assert_eq!(servers_of_launch(&ben, "cyborgy claude"), ["pager"]);
    ana.run_ok("cyborgy mcp add pager --role ops --force -- second");
    assert_eq!(servers_of_launch(&ben, "cyborgy claude"), Vec::<String>::new());
}

#[test]
fn cursor_and_devin_get_the_servers_too() {
    let world = World::new();
    world.install_stand_in("cursor-agent");
    world.install_stand_in("devin");
    world.run_ok("cyborgy mcp add lab -- a");

    let output = world.run("cyborgy cursor-agent").assert_success();
    assert!(world.read(format!("{}/.mcp.json", output.agent_args()[1])).contains("--server=lab"));
    let print_definition = r#"read -r line <"$CYBORGY_MCP_SERVERS/lab.json"; echo "$line""#;
    let output = world.command_line("cyborgy devin").env("STAND_IN", print_definition).run();
    assert!(output.stdout.contains(r#"{"command":"a"}"#), "{output}");
    assert!(world.read("home/.config/devin/config.json").contains("--server=lab"));
    world.run_ok("cyborgy mcp uninstall --target devin");
    assert!(!world.path("home/.config/devin/config.json").exists());
}
