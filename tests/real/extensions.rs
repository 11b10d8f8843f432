//! Tests extension APIs and tunnels with the real Claude Code, Chromium and Vite.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use rig::{
    Chromium, MockHttpServer, ModelReply, PASSWORD, RunExt, Server, WebSession, World, eventually,
};
use serde_json::json;

use crate::driver::shell_tool_call;
use crate::sessions::world_with_agents;
use crate::web::signed_in_browser;

/// The key that the mock pets API requires.
const API_KEY: &str = "sk-live-5ecret-key";

/// The character that WebDriver types as the Enter key.
const ENTER_KEY: char = '\u{e007}';

/// The `readyState` of a WebSocket that is open.
const WEBSOCKET_OPEN: u8 = 1;

/// The `readyState` of a WebSocket that is closed.
const WEBSOCKET_CLOSED: u8 = 3;

/// Starts an API that requires [`API_KEY`]. Each successful response echoes the request, and so
/// contains the key, which Cyborgy has to redact.
fn start_pets_api() -> MockHttpServer {
    MockHttpServer::start(|request, stream| {
        if !request.contains(&format!("Bearer {API_KEY}")) {
            return MockHttpServer::reply(stream, "401 No", "");
        }
        let body = json!({"name": "REX_THE_DOG", "you_sent": request});
        MockHttpServer::reply(stream, "200 OK", &body.to_string())
    })
}

#[test]
fn claude_finds_and_calls_an_operation_and_its_model_never_gets_the_key() {
    let mut server = Server::start();
    let token = server.create_token("mine --full");
    let (world, model) = world_with_agents(&["claude"], Some((&server, &token)));
    let api = start_pets_api();
    world.write(
        "pets.yaml",
        "openapi: 3.1.0\npaths:\n  \
         /pets/{id}: {get: {summary: Look up a pet}, delete: {summary: Remove a pet}}",
    );
    let add_api = format!(
        "cyborgy apis add pets --spec ../pets.yaml --base-url {} --secret-stdin",
        api.url()
    );
    world.command_line(&add_api).run_with_input(API_KEY.as_bytes()).assert_success();

    let call_api = |operation: &str| {
        let input = json!({"api": "pets", "operation": operation, "inputs": {"id": 7}});
        ModelReply::tool_call("mcp__cyborgy__call_api", input)
    };
    model.set_script([
        ModelReply::tool_call("mcp__cyborgy__search_apis", json!({"query": "look up pets"})),
        call_api("get_pets_by_id"),
        call_api("delete_pets_by_id"),
    ]);

    // The search needs no approval, but each of the two calls does.
    let _worker = world.start_worker("");
    let session_id = world.run_ok("cyborgy sessions start --agent claude go");
    for decision_count in 0..2 {
        let session = world.wait_for_session(&session_id, |session| {
            session["status"] == "waiting"
                && session["decisions"].as_object().unwrap().len() == decision_count
        });
        assert_eq!(session["approvals"][0]["tool"], "mcp__cyborgy__call_api");
        world.run_ok(&format!("cyborgy sessions approve {session_id}"));
    }
    let events_json = json!(world.events(&session_id)).to_string();
    model.assert_received(&[
        "Look up a pet",
        "REX_THE_DOG",
        "Bearer [hidden]",
        "requires a role that is granted",
    ]);
    assert!(!model.received(API_KEY));
    assert!(!events_json.contains(API_KEY));
    assert!(!server.log().contains(API_KEY));

    // The DELETE never reached the API, because no role grants it. Both calls are logged.
    assert_eq!(api.take_requests().len(), 1);
    assert_eq!(world.json_column("cyborgy apis log", "session"), vec![session_id; 2]);

    // The key is also redacted when a user calls the operation from the web UI.
    let chromium = signed_in_browser(&mut server);
    chromium.click("APIs");
    chromium.fill("q", &format!("pet{ENTER_KEY}"));
    chromium.click("Call it");
    chromium.fill("inputs", "{\"id\": 7}");
    chromium.click("Call");
    chromium.wait_for_text("[role=status] pre", "REX_THE_DOG");
    assert!(!chromium.text("body").contains(API_KEY));
}

#[test]
fn claude_pages_through_a_list_and_sends_a_patch() {
    let api = MockHttpServer::start(|request, stream| {
        let mut reply = |status: &str, body: &str| MockHttpServer::reply(stream, status, body);
        if !request.contains(&format!("x-key: {API_KEY}\r\n")) {
            return reply("401 No", "");
        }
        match request.split(" HTTP/").next().unwrap() {
            "GET /pets" => reply("200 OK\r\nLink: </pets?after=REX>; rel=\"next\"", r#"["REX"]"#),
            "GET /pets?after=REX" => reply("200 OK", r#"["TOM_THE_CAT"]"#),
            "PATCH /pets/TOM_THE_CAT" if request.contains("/merge-patch+json") => {
                reply("200 OK", "IT_IS_PATCHED")
            }
            _ => reply("400 Bad", ""),
        }
    });
    let (world, model) = crate::real_world();
    let patch_types =
        json!({"application/json-patch+json": {}, "application/merge-patch+json": {}});
    let document = json!({
        "openapi": "3.0.3",
        "servers": [{"url": api.url()}],
        "components": {"securitySchemes": {"a": {"type": "apiKey", "in": "header", "name": "X-Key"}}},
        "paths": {
            "/pets": {"get": {"parameters": [{"name": "after", "in": "query"}]}},
            "/pets/{id}": {"patch": {"requestBody": {"content": patch_types}}},
        },
    });
    world.write("pets.json", document.to_string());
    let mut add = world.command_line("cyborgy apis add pets --spec ../pets.json --secret-stdin");
    add.run_with_input(API_KEY.as_bytes()).assert_success();
    world.run_ok("cyborgy roles create keeper --api pets");

    let call_api = |operation: &str, inputs| {
        let input = json!({"api": "pets", "operation": operation, "inputs": inputs});
        ModelReply::tool_call("mcp__cyborgy__call_api", input)
    };
    model.set_script([
        ModelReply::tool_call("mcp__cyborgy__search_apis", json!({"query": "list pets"})),
        call_api("get_pets", json!({})),
        call_api("get_pets", json!({"after": "REX"})),
        call_api("patch_pets_by_id", json!({"id": "TOM_THE_CAT", "body": {"age": 3}})),
    ]);
    world.run_ok("cyborgy --role keeper claude --allowedTools mcp__cyborgy__call_api -p go");

    let next_inputs = r#""next_inputs":{"after":"REX"}"#;
    model.assert_received(&[next_inputs, r#"["TOM_THE_CAT"]"#, "IT_IS_PATCHED"]);
    assert!(!model.received(API_KEY));
    assert!(api.take_requests()[2].ends_with(r#"{"age":3}"#));
}

/// Writes the script of the Vite app, which shows `heading` and accepts hot updates.
fn write_main_js(world: &World, heading: &str) {
    let script = format!(
        "document.querySelector('h1').textContent = '{heading}'; import.meta.hot.accept();"
    );
    world.write("app/main.js", script);
}

/// Starts Vite on a free port, and waits until it listens. Returns its process and the port.
fn start_vite(world: &World) -> (Child, u16) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let vite = world
        .command_line(&format!("vite --port {port} --strictPort"))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    assert!(eventually(|| TcpStream::connect(("localhost", port)).is_ok()));
    (vite, port)
}

/// Opens a private tunnel's URL, and signs in as `user` on the page that it redirects to.
fn open_and_sign_in(chromium: &Chromium, tunnel_url: &str, user: &str) {
    chromium.open(tunnel_url);
    chromium.fill("name", user);
    chromium.fill("password", PASSWORD);
    chromium.click("Sign in");
}

#[test]
fn vite_hot_reloads_through_another_replica_for_the_tunnels_owner_until_the_tunnel_expires() {
    // The tunnel connects to one replica, and browsers reach it through the other.
    let database = rig::new_database();
    let tunnel_replica = Server::start_on_postgres(&database);
    let mut browser_replica = Server::start_on_postgres(&database);

    let mut world = World::with_local_store();
    world.append_to_path(std::env::var_os("CYBORGY_TEST_PATH").unwrap());
    world.set_env("CYBORGY_API_URL", &tunnel_replica.url);
    world.set_env("CYBORGY_TOKEN", tunnel_replica.create_token("mine --full"));
    world.write("app/index.html", "<h1></h1><script type=module src=/main.js></script>");
    write_main_js(&world, "First");
    let (mut vite, port) = start_vite(&world);

    WebSession::accept_invite(&browser_replica.world.run_ok("cyborgy users invite ana --direct"));
    browser_replica.join_as_owner();
    let ana_browser = Chromium::start();
    let owner_browser = Chromium::start();

    let mut tunnel = world.open_tunnel(&format!("{port} --ttl 40s"));
    let tunnel_url_port = tunnel.url.rsplit(':').next();
    assert_eq!(tunnel_url_port, browser_replica.url.rsplit(':').next());
    open_and_sign_in(&owner_browser, &tunnel.url, "owner");
    owner_browser.wait_for_text("h1", "First");
    open_and_sign_in(&ana_browser, &tunnel.url, "ana");
    ana_browser.wait_for_text("h1", "Not found");

    // If the tunnel could not carry WebSockets, Vite would fall back to connecting directly to its
    // port, which is reachable here. So open a separate socket that must go through the tunnel.
    let websocket_token = owner_browser.eval(
        "fetch('/@vite/client').then(r => r.text()).then(t => t.match(/wsToken = \"(.*?)\"/)[1])",
    );
    owner_browser.eval(&format!(
        "void (window.held = new WebSocket('/?token=' + {websocket_token}, 'vite-hmr'))"
    ));
    assert!(eventually(|| owner_browser.eval("held.readyState") == WEBSOCKET_OPEN));

    // A full reload would clear `isSamePage`, so it shows that the update was a hot one.
    owner_browser.eval("(held.onmessage = e => window.heard = e.data, window.isSamePage = true)");
    assert!(eventually(|| {
        write_main_js(&world, "Second");
        thread::sleep(Duration::from_millis(300));
        owner_browser.text("h1") == "Second"
    }));
    assert_eq!(
        owner_browser.eval("[window.isSamePage, heard.includes('js-update'), document.cookie]"),
        json!([true, true, ""])
    );

    // When the tunnel expires, its process exits and the socket is closed.
    assert!(tunnel.process.wait().unwrap().success());
    let socket_state = format!("window.held?.readyState ?? {WEBSOCKET_CLOSED}");
    assert!(eventually(|| owner_browser.eval(&socket_state) == WEBSOCKET_CLOSED));
    owner_browser.open(&tunnel.url);
    owner_browser.wait_for_text("body", "closed, or has expired");

    vite.kill().unwrap();
    vite.wait().unwrap();
}

#[test]
fn an_agent_with_a_tunnel_keeps_running_between_turns_even_if_no_agent_is_kept_warm() {
    // `/proc` ends each argument of a command line with a NUL.
    const DETACHED_SLEEP_CMDLINE: &str = "sleep\u{0}987\0";

    let mut server = Server::start();
    let token = server.create_token("mine --full");
    let (world, model) = world_with_agents(&["claude"], Some((&server, &token)));
    let local_app =
        MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "THE_PAGE"));
    let chromium = signed_in_browser(&mut server);
    world.write("home/.cyborgy/config.toml", "[worker]\nmax_warm_agents = 0\n");
    let _worker = world.start_worker("");
    let is_detached_sleep_running =
        || world.processes().iter().any(|cmdline| cmdline == DETACHED_SLEEP_CMDLINE);
    let start_sleep_and_open_tunnel = [
        shell_tool_call("claude", "setsid sleep 987 >/dev/null 2>&1 &"),
        ModelReply::tool_call("mcp__cyborgy__open_tunnel", json!({"port": local_app.port})),
    ];

    // The session's page shows the tunnel, which still works after the turn has ended.
    model.set_script(start_sleep_and_open_tunnel.clone());
    let session_id = world.run_ok("cyborgy sessions start --agent claude --approve all FIRST");
    chromium.open(&format!("{}/sessions/{session_id}", server.url));
    chromium.wait_for_text("#tunnels", &format!("Port {}", local_app.port));
    world.run_ok(&format!("cyborgy sessions attach {session_id}"));
    let tunnel = world.run_json("cyborgy tunnel list")[0].take();
    chromium.open(tunnel["url"].as_str().unwrap());
    chromium.wait_for_text("body", "THE_PAGE");

    // In the next turn, the agent still has its process, its conversation and its tools.
    let remember = ModelReply::tool_call("mcp__cyborgy__remember", json!({"text": "still here"}));
    model.set_script([remember]);
    world.run_ok(&format!("cyborgy sessions send {session_id} --wait SECOND"));
    assert!(is_detached_sleep_running());
    assert!(model.received("FIRST"));
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["still here"]);

    // Once the tunnel is closed, the process ends with the turn.
    model.set_script([
        ModelReply::tool_call("mcp__cyborgy__close_tunnel", json!({"id": tunnel["id"]})),
        ModelReply::Text("Closed.".into()),
    ]);
    world.run_ok(&format!("cyborgy sessions send {session_id} --wait THIRD"));
    assert!(!is_detached_sleep_running());
    assert_eq!(world.run_json("cyborgy tunnel list"), json!([]));

    // Stopping the session ends the process even while a tunnel is open.
    model.set_script(start_sleep_and_open_tunnel);
    world.run_ok(&format!("cyborgy sessions send {session_id} --wait FOURTH"));
    assert!(is_detached_sleep_running());
    world.run_ok(&format!("cyborgy sessions stop {session_id}"));
    assert!(eventually(|| !is_detached_sleep_running()));
    assert!(world.event_values(&session_id, "rollover", "/reason").is_empty());
}
