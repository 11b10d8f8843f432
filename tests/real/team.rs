//! Real agents and other real clients against a server.

use std::io::BufRead;

use rig::http::proxy;
use rig::{Run, Server, Step, World};
use serde_json::json;

use crate::every_agent::case;
use crate::real_world;

const NOTE: &str = "Migrations run through ./scripts/migrate_db";

#[test]
fn a_second_users_codex_recalls_what_claude_remembered_once_it_is_shared() {
    let server = Server::start();
    let [(ana, anas_model), (bo, bos_model)] =
        [("ana", "git@example.com:acme/app.git"), ("bo", "https://example.com/acme/app")].map(
            |(name, origin)| {
                let (world, model) = real_world();
                world.ok(&format!("git remote add origin {origin}"));
                server.add_member(name, &world);
                (world, model)
            },
        );
    anas_model.script([Step::call("mcp__cyborgy__remember", json!({"text": NOTE}))]);
    ana.ok("cyborgy claude -p 'Learn the project'");
    let recalled = || {
        bos_model.script([Step::call("mcp__cyborgy__recall", json!({"query": "migration"}))]);
        bo.ok("cyborgy codex exec 'Change the schema'");
        bos_model.requests().pop().unwrap()
    };
    let before = recalled();
    assert!(before.contains(r#"{"memories":[]}"#) && !before.contains(NOTE));
    ana.ok("cyborgy workspace share");
    assert!(
        recalled().contains(&format!(
            r#""text":"{NOTE}","scope":"workspace","tags":[],"pinned":false,"author":"ana","agent":"claude""#
        ))
    );
}

#[test]
fn every_agent_reaches_the_server_by_two_variables_alone() {
    let mut server = Server::start();
    server.world.set("CYBORGY_WORKSPACE", "example.com/acme/app");
    let token = server.token("ci");
    for agent in ["claude", "codex", "gemini", "opencode", "copilot", "grok", "pi"] {
        let (mut world, model) = real_world();
        world.ok("git remote add origin https://example.com/acme/app");
        world.set("CYBORGY_API_URL", &server.url);
        world.set("CYBORGY_TOKEN", &token);
        model
            .script([case(agent).call("remember", json!({"text": format!("Learned by {agent}")}))]);
        world.ok(&format!("cyborgy {agent} {}", case(agent).headless));
        assert_eq!(
            server.world.column(&format!("cyborgy memory search {agent}"), "agent"),
            [agent]
        );
        // These two withhold variables from a server, so their own configs have to ask for ours.
        if ["codex", "gemini"].contains(&agent) {
            world.install_binary();
            world.ok(&format!("cyborgy mcp install --target {agent}"));
            model.script([case(agent).call("recall", json!({"query": agent}))]);
            world.ok(&format!("{agent} {} {}", case(agent).approval, case(agent).headless));
            model.assert_received(&[&format!("Learned by {agent}")]);
        }
        let holds_token = rig::snapshot_tree(&world.path("home"))
            .into_iter()
            .find(|(_, bytes)| String::from_utf8_lossy(bytes).contains(&token));
        assert!(
            holds_token.is_none() && !world.path("home/.cyborgy/store.db").exists(),
            "{agent}: {:?}",
            holds_token.map(|(path, _)| path)
        );
    }
}

#[test]
fn claude_elsewhere_uses_mcp_over_http() {
    let (mut server, (mut world, model)) = (Server::start(), real_world());
    server.world.set("CYBORGY_WORKSPACE", "app");
    world.set("CYBORGY_TOKEN", server.token("far"));
    let entry = json!({
        "type": "http",
        "url": format!("{}/mcp?workspace=app", server.url),
        "headers": {"Authorization": "Bearer ${CYBORGY_TOKEN}"},
        "alwaysLoad": true,
    });
    world.write("app/far.json", json!({"mcpServers": {"cyborgy": entry}}).to_string());
    model.script([Step::call("mcp__cyborgy__remember", json!({"text": NOTE}))]);
    world.ok("claude -p hello --mcp-config=far.json --allowedTools=mcp__cyborgy");
    assert_eq!(server.world.column("cyborgy memory list", "text"), [NOTE]);
}

#[test]
fn the_conformance_suites_generic_scenarios_pass() {
    let (server, (world, _model)) = (Server::start(), real_world());
    // The suite cannot send a token. The proxy adds one, and leaves its Host and Origin alone.
    let url =
        proxy(&[&server.url], &format!("Authorization: Bearer {}\r\n", server.token("suite")));
    for scenario in ["server-initialize", "ping", "tools-list", "dns-rebinding-protection"] {
        let report = world
            .ok(&format!("conformance server --url {url}/mcp?workspace=app --scenario {scenario}"));
        assert!(report.contains(", 0 failed") && !report.contains("Passed: 0/"), "{report}");
    }
}

#[test]
fn tls_is_served_and_a_renewed_certificate_is_taken_up() {
    let mut world = World::embedded();
    world.append_to_path("/usr/bin");
    let issue = |world: &World| {
        world.ok(
            "openssl req -x509 -newkey ed25519 -noenc -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false -keyout tls.key -out tls.pem"
        )
    };
    issue(&world);
    let server = Server::on(world, "--listen 0.0.0.0:0 --tls-cert tls.pem --tls-key tls.key");
    let token = server.token("t");
    let whoami = |roots: &str| {
        server
            .world
            .line("cyborgy whoami")
            .envs([
                ("CYBORGY_API_URL", &*server.url),
                ("CYBORGY_TOKEN", &token),
                ("SSL_CERT_FILE", roots),
            ])
            .run()
    };
    assert!(server.url.starts_with("https://") && whoami("tls.pem").status.success());
    whoami("/dev/null").failed(1, "UnknownIssuer");

    issue(&server.world);
    whoami("tls.pem").failed(1, "certificate");
    server.signal("HUP");
    assert!(rig::eventually(|| whoami("tls.pem").status.success()));
}

/// Only in this suite's own network namespace is the built-in port sure to be free.
#[test]
fn with_no_url_login_tries_the_built_in_address() {
    World::assert_offline();
    let world = World::embedded();
    world
        .run("cyborgy login")
        .failed(1, "there is no server at http://127.0.0.1:7420, and on your own you need none");
    let mut server = Server::on(world, "");
    let link = (&mut server.output).lines().nth(1).unwrap().unwrap();
    assert!(
        rig::Browser::join(&link)
            .decide(&server.world, "cyborgy login", "approve")
            .1
            .contains("Logged in to http://127.0.0.1:7420 as owner")
    );
    server.world.run("cyborgy-dev login").failed(1, "there is no server at http://127.0.0.1:7421");
}
