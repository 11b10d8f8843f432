//! Tests the real agents, and other real clients, against a server that a team shares.

use std::io::BufRead;
use std::path::PathBuf;

use rig::http::proxy;
use rig::{MockModel, ModelReply, RunExt, Server, WebSession, World, eventually};
use serde_json::json;

use crate::every_agent::agent_case;
use crate::real_world;

const NOTE: &str = "Migrations run through ./scripts/migrate_db";

/// Adds a member to `server`, and returns a machine on which that member is logged in. The
/// machine's repository has the remote `origin_url`.
fn member_world(server: &Server, name: &str, origin_url: &str) -> (World, MockModel) {
    let (world, model) = real_world();
    world.run_ok(&format!("git remote add origin {origin_url}"));
    server.add_member(name, &world);
    (world, model)
}

#[test]
fn a_second_users_codex_recalls_what_claude_remembered_once_it_is_shared() {
    let server = Server::start();
    // The SSH URL and the HTTPS URL name the same repository, and so the same workspace.
    let (ana, ana_model) = member_world(&server, "ana", "git@example.com:acme/app.git");
    let (bo, bo_model) = member_world(&server, "bo", "https://example.com/acme/app");

    ana_model.set_script([ModelReply::tool_call("mcp__cyborgy__remember", json!({"text": NOTE}))]);
    ana.run_ok("cyborgy claude -p 'Learn the project'");

    // This returns the last request to Bo's model, which includes the result of `recall`.
    let recall_as_bo = || {
        let query = json!({"query": "migration"});
        bo_model.set_script([ModelReply::tool_call("mcp__cyborgy__recall", query)]);
        bo.run_ok("cyborgy codex exec 'Change the schema'");
        bo_model.requests().pop().unwrap()
    };
    let before_sharing = recall_as_bo();
    assert!(before_sharing.contains(r#"{"memories":[]}"#));
    assert!(!before_sharing.contains(NOTE));

    ana.run_ok("cyborgy workspace share");
    let after_sharing = recall_as_bo();
    let other_fields =
        r#""scope":"workspace","tags":[],"pinned":false,"author":"ana","agent":"claude""#;
    assert!(after_sharing.contains(&format!(r#""text":"{NOTE}",{other_fields}"#)));
}

/// Returns a file in the world's home directory that contains `text`, if there is one.
fn find_home_file_containing(world: &World, text: &str) -> Option<PathBuf> {
    rig::snapshot_tree(&world.path("home"))
        .into_iter()
        .find(|(_, bytes)| String::from_utf8_lossy(bytes).contains(text))
        .map(|(path, _)| path)
}

#[test]
fn every_agent_reaches_the_server_with_only_the_url_and_token_variables() {
    let mut server = Server::start();
    server.world.set_env("CYBORGY_WORKSPACE", "example.com/acme/app");
    let token = server.create_token("ci");
    for agent in ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"] {
        let case = agent_case(agent);
        let (mut world, model) = real_world();
        world.run_ok("git remote add origin https://example.com/acme/app");
        world.set_env("CYBORGY_API_URL", &server.url);
        world.set_env("CYBORGY_TOKEN", &token);

        let note = format!("Learned by {agent}");
        model.set_script([case.tool_call("remember", json!({"text": note}))]);
        world.run_ok(&format!("cyborgy {agent} {}", case.headless_args));
        let authors = server.world.json_column(&format!("cyborgy memory search {agent}"), "agent");
        assert_eq!(authors, [agent]);

        // Codex and Gemini do not pass their environment on to an MCP server. When they run without
        // the wrapper, the config that `mcp install` writes has to request the two variables.
        if ["codex", "gemini"].contains(&agent) {
            world.install_binary();
            world.run_ok(&format!("cyborgy mcp install --target {agent}"));
            model.set_script([case.tool_call("recall", json!({"query": agent}))]);
            world.run_ok(&format!("{agent} {} {}", case.approval_args, case.headless_args));
            model.assert_received(&[&note]);
        }

        assert_eq!(find_home_file_containing(&world, &token), None, "{agent}");
        assert!(!world.path("home/.cyborgy/store.db").exists(), "{agent}");
    }
}

#[test]
fn claude_on_another_machine_uses_mcp_over_http() {
    let mut server = Server::start();
    let (mut world, model) = real_world();
    server.world.set_env("CYBORGY_WORKSPACE", "app");
    world.set_env("CYBORGY_TOKEN", server.create_token("far"));
    let mcp_server = json!({
        "type": "http",
        "url": format!("{}/mcp?workspace=app", server.url),
        "headers": {"Authorization": "Bearer ${CYBORGY_TOKEN}"},
        "alwaysLoad": true,
    });
    world.write("app/far.json", json!({"mcpServers": {"cyborgy": mcp_server}}).to_string());

    model.set_script([ModelReply::tool_call("mcp__cyborgy__remember", json!({"text": NOTE}))]);
    world.run_ok("claude -p hello --mcp-config=far.json --allowedTools=mcp__cyborgy");
    assert_eq!(server.world.json_column("cyborgy memory list", "text"), [NOTE]);
}

#[test]
fn the_generic_scenarios_of_the_mcp_conformance_suite_pass() {
    let server = Server::start();
    let (world, _model) = real_world();
    // The suite cannot send a token, so a proxy adds one. The proxy does not change the suite's
    // `Host` and `Origin` headers.
    let auth_header = format!("Authorization: Bearer {}\r\n", server.create_token("suite"));
    let url = proxy(&[&server.url], &auth_header);
    for scenario in ["server-initialize", "ping", "tools-list", "dns-rebinding-protection"] {
        let line =
            format!("conformance server --url {url}/mcp?workspace=app --scenario {scenario}");
        let report = world.run_ok(&line);
        assert!(report.contains(", 0 failed"), "{report}");
        assert!(!report.contains("Passed: 0/"), "{report}");
    }
}

/// Writes a new self-signed certificate for 127.0.0.1 to `tls.pem`, and its key to `tls.key`.
fn issue_certificate(world: &World) {
    world.run_ok(
        "openssl req -x509 -newkey ed25519 -noenc -subj /CN=test \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false \
         -keyout tls.key -out tls.pem",
    );
}

#[test]
fn tls_is_served_and_a_renewed_certificate_is_taken_up() {
    let mut world = World::with_local_store();
    world.append_to_path("/usr/bin");
    issue_certificate(&world);
    let server = Server::start_in(world, "--listen 0.0.0.0:0 --tls-cert tls.pem --tls-key tls.key");
    let token = server.create_token("t");
    let whoami = |trusted_roots_file: &str| {
        let mut command = server.world.command_line("cyborgy whoami");
        command.env("CYBORGY_API_URL", &server.url);
        command.env("CYBORGY_TOKEN", &token);
        command.env("SSL_CERT_FILE", trusted_roots_file);
        command.run()
    };
    assert!(server.url.starts_with("https://"));
    whoami("tls.pem").assert_success();
    whoami("/dev/null").assert_failure(1, "UnknownIssuer");

    // The server keeps presenting the old certificate until it gets SIGHUP.
    issue_certificate(&server.world);
    whoami("tls.pem").assert_failure(1, "certificate in SSL_CERT_FILE");
    server.signal("HUP");
    assert!(eventually(|| whoami("tls.pem").status.success()));
}

/// This test is in this suite because the default port is only certain to be free in the suite's
/// own network namespace.
#[test]
fn login_without_a_url_tries_the_default_address() {
    World::assert_offline();
    let world = World::with_local_store();
    world.run("cyborgy login").assert_failure(
        1,
        "there is no server at http://127.0.0.1:7420, and on your own you need none",
    );

    let mut server = Server::start_in(world, "");
    let invite_link = (&mut server.output).lines().nth(1).unwrap().unwrap();
    let owner = WebSession::accept_invite(&invite_link);
    let (_, login_stderr) = owner.run_device_login(&server.world, "cyborgy login", "approve");
    assert!(login_stderr.contains("Logged in to http://127.0.0.1:7420 as owner"));

    // The development profile has its own default port.
    server
        .world
        .run("cyborgy-dev login")
        .assert_failure(1, "there is no server at http://127.0.0.1:7421");
}
