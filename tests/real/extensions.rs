//! Extension APIs and tunnels, with the real Claude Code, Chromium and Vite.

use std::process::Stdio;

use rig::{Browser, Chromium, Origin, PASSWORD, Run, Server, Step, World, eventually};
use serde_json::json;

use crate::driver::shell;
use crate::sessions::machine;
use crate::web::signed_in;

const KEY: &str = "sk-live-5ecret-key";

#[test]
fn claude_finds_and_calls_an_operation_and_its_model_never_gets_the_key() {
    let mut server = Server::start();
    let (world, model) = machine(&["claude"], Some((&server, &server.token("mine --full"))));
    let api = Origin::start(|request, stream| match request.contains(&format!("Bearer {KEY}")) {
        true => Origin::reply(
            stream,
            "200 OK",
            &json!({"name": "REX_THE_DOG", "you_sent": request}).to_string(),
        ),
        false => Origin::reply(stream, "401 No", ""),
    });
    world.write(
        "pets.yaml",
        "openapi: 3.1.0\npaths:\n  /pets/{id}: {get: {summary: Look up a pet}, delete: {summary: Remove a pet}}",
    );
    world
        .line(&format!(
            "cyborgy apis add pets --spec ../pets.yaml --base-url {} --secret-stdin",
            api.url()
        ))
        .run_with_input(KEY.as_bytes())
        .succeeded();
    let call = |operation: &str| {
        Step::call(
            "mcp__cyborgy__call_api",
            json!({"api": "pets", "operation": operation, "inputs": {"id": 7}}),
        )
    };
    model.script([
        Step::call("mcp__cyborgy__search_apis", json!({"query": "look up pets"})),
        call("get_pets_by_id"),
        call("delete_pets_by_id"),
    ]);

    let _worker = world.worker("");
    let id = world.ok("cyborgy sessions start --agent claude go");
    for answered in 0..2 {
        let session = world.session_once(&id, |session| {
            session["status"] == "waiting"
                && session["decisions"].as_object().unwrap().len() == answered
        });
        assert_eq!(session["approvals"][0]["tool"], "mcp__cyborgy__call_api");
        world.ok(&format!("cyborgy sessions approve {id}"));
    }
    let events = json!(world.events(&id)).to_string();
    model.assert_received(&[
        "Look up a pet",
        "REX_THE_DOG",
        "Bearer [hidden]",
        "takes a role that is granted",
    ]);
    assert!(!model.received(KEY) && !events.contains(KEY) && !server.log().contains(KEY));
    assert_eq!(
        (api.take_requests().len(), world.column("cyborgy apis log", "session")),
        (1, vec![id; 2])
    );

    let chromium = signed_in(&mut server);
    chromium.press("APIs");
    chromium.fill("q", "pet\u{e007}");
    chromium.press("Call it");
    chromium.fill("inputs", "{\"id\": 7}");
    chromium.press("Call");
    chromium.sees("[role=status] pre", "REX_THE_DOG");
    assert!(!chromium.text("body").contains(KEY));
}

#[test]
fn vite_reloads_hot_through_the_other_replica_for_its_owner_until_the_tunnel_expires() {
    let database = rig::new_database();
    let [holder, mut front] = [&database; 2].map(|database| Server::on_postgres(database));
    let mut world = World::embedded();
    world.append_to_path(std::env::var_os("CYBORGY_TEST_PATH").unwrap());
    world.set("CYBORGY_API_URL", &holder.url);
    world.set("CYBORGY_TOKEN", holder.token("mine --full"));
    let module = |text: &str| {
        world.write(
            "app/main.js",
            format!(
                "document.querySelector('h1').textContent = '{text}'; import.meta.hot.accept();"
            ),
        )
    };
    world.write("app/index.html", "<h1></h1><script type=module src=/main.js></script>");
    module("First");
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut vite = world
        .line(&format!("vite --port {port} --strictPort"))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    assert!(eventually(|| std::net::TcpStream::connect(("localhost", port)).is_ok()));
    Browser::join(&front.world.ok("cyborgy users invite ana --direct"));
    front.join_as_owner();
    let (stranger, owner) = (Chromium::start(), Chromium::start());

    let mut tunnel = world.tunnel(&format!("{port} --ttl 40s"));
    assert_eq!(tunnel.url.rsplit(':').next(), front.url.rsplit(':').next());
    for (chromium, name, shown) in [(&owner, "owner", "First"), (&stranger, "ana", "Not found")] {
        chromium.open(&tunnel.url);
        chromium.fill("name", name);
        chromium.fill("password", PASSWORD);
        chromium.press("Sign in");
        chromium.sees("h1", shown);
    }
    // Vite would fall back on a socket straight to its port, which here is in reach.
    let token = owner.eval(
        "fetch('/@vite/client').then(r => r.text()).then(t => t.match(/wsToken = \"(.*?)\"/)[1])",
    );
    owner.eval(&format!("void (window.held = new WebSocket('/?token=' + {token}, 'vite-hmr'))"));
    assert!(eventually(|| owner.eval("held.readyState") == 1));
    owner.eval("(held.onmessage = e => window.heard = e.data, window.isSamePage = true)");
    assert!(eventually(|| {
        module("Second");
        std::thread::sleep(std::time::Duration::from_millis(300));
        owner.text("h1") == "Second"
    }));
    assert_eq!(
        owner.eval("[window.isSamePage, heard.includes('js-update'), document.cookie]"),
        json!([true, true, ""])
    );

    assert!(tunnel.process.wait().unwrap().success());
    assert!(eventually(|| owner.eval("window.held?.readyState ?? 3") == 3));
    owner.open(&tunnel.url);
    owner.sees("body", "closed, or has expired");
    vite.kill().and_then(|()| vite.wait()).unwrap();
}

#[test]
fn an_agent_and_what_it_started_stay_between_turns_while_it_has_a_tunnel() {
    let mut server = Server::start();
    let (world, model) = machine(&["claude"], Some((&server, &server.token("mine --full"))));
    let (program, chromium) = (
        Origin::start(|_, stream| Origin::reply(stream, "200 OK", "THE_PAGE")),
        signed_in(&mut server),
    );
    let _worker = world.worker("");
    let is_alive = || world.processes().iter().any(|process| process == "sleep\u{0}987\0");
    model.script([
        shell("claude", "setsid sleep 987 >/dev/null 2>&1 &"),
        Step::call("mcp__cyborgy__open_tunnel", json!({"port": program.port})),
    ]);
    let id = world.ok("cyborgy sessions start --agent claude --approve all FIRST");
    chromium.open(&format!("{}/sessions/{id}", server.url));
    chromium.sees("#tunnels", &format!("Port {}", program.port));
    world.ok(&format!("cyborgy sessions attach {id}"));
    let tunnel = world.json("cyborgy tunnel list")[0].take();
    chromium.open(tunnel["url"].as_str().unwrap());
    chromium.sees("body", "THE_PAGE");

    model.script([Step::call("mcp__cyborgy__remember", json!({"text": "still here"}))]);
    world.ok(&format!("cyborgy sessions send {id} --wait SECOND"));
    assert!(
        is_alive()
            && model.received("FIRST")
            && world.column("cyborgy memory list", "text") == ["still here"]
    );
    model.script([
        Step::call("mcp__cyborgy__close_tunnel", json!({"id": tunnel["id"]})),
        Step::Say("Closed.".into()),
    ]);
    world.ok(&format!("cyborgy sessions send {id} --wait THIRD"));
    assert!(!is_alive() && world.json("cyborgy tunnel list") == json!([]));

    model.script([
        shell("claude", "setsid sleep 987 >/dev/null 2>&1 &"),
        Step::call("mcp__cyborgy__open_tunnel", json!({"port": program.port})),
    ]);
    world.ok(&format!("cyborgy sessions send {id} --wait FOURTH"));
    assert!(is_alive());
    world.ok(&format!("cyborgy sessions stop {id}"));
    assert!(eventually(|| !is_alive()) && world.of_events(&id, "rollover", "/reason").is_empty());
}
