//! `cyborgy serve`: its door, its pages, and how it starts and stops.

use std::io::{BufRead, Read, Write};

use rig::http::send;
use rig::{PASSWORD, Server, WebSession, World, eventually};
use serde_json::{Value, json};

#[test]
fn the_owner_signs_in_once_by_the_printed_link_and_finds_the_local_store() {
    let world = World::with_local_store();
    world.run_ok("cyborgy memory add local");
    let mut server = Server::start_in(world, "--listen localhost:0");
    let link = server.output.by_ref().lines().nth(1).unwrap().unwrap();
    assert!((0..2).all(|_| send("GET", &link, &[], "").body.contains("Choose a password")));
    assert!(send("POST", &link, &[], "password=short").body.contains("at least 10 characters"));
    let joined = send("POST", &link, &[], &format!("password={PASSWORD}"));
    assert!(
        joined.header("set-cookie").ends_with("HttpOnly; SameSite=Lax")
            && send("POST", &link, &[], "password=another-password").status == 404
    );

    let (browser, home) = (WebSession::from_login_response(&joined), format!("{}/", server.url));
    assert!(
        browser
            .run_device_login(
                &server.world,
                &format!("cyborgy login {} --no-copy", server.url),
                "approve"
            )
            .0
    );
    assert_eq!(server.world.run_json("cyborgy whoami")["server"], server.url);
    assert_eq!(server.world.json_column("cyborgy memory list", "text"), ["local"]);
    assert_eq!(browser.send("POST", &format!("{home}sign-out"), "proof=guess").status, 403);
    browser.send(
        "POST",
        &format!("{home}sign-out"),
        &format!("proof={}", browser.send("GET", &home, "").form_field("proof")),
    );
    assert!(browser.send("GET", &home, "").body.contains("<h1>Sign in"));

    server.signal("TERM");
    assert!(server.process.wait().unwrap().success());
    let files = rig::snapshot_tree(&server.world.path("home/.cyborgy"));
    let stored = String::from_utf8_lossy(&files[std::path::Path::new("store.db")]).into_owned();
    assert!(
        stored.contains("$argon2id$")
            && [stored, server.log()]
                .iter()
                .all(|text| !text.contains("cyb_") && !text.contains(PASSWORD))
    );
    let log: Vec<Value> =
        server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(log.iter().any(|line| line["route"] == "memory/list"
        && line["user"] == "owner"
        && line["status"] == 200));
    server.restart();
    assert_eq!(send("GET", &format!("{home}healthz"), &[], "").status, 200);
    server.kill();
    assert_eq!(
        server.output.by_ref().lines().count(),
        0,
        "there is no link once an owner has a password"
    );
}

#[test]
fn every_route_refuses_a_foreign_host_or_origin_and_data_needs_a_token() {
    let server = Server::start();
    let cookie =
        WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner")).cookie;
    let bearer = format!("Bearer {}", server.create_token("t"));
    let data = ["POST /api/ops/roles/list", "POST /mcp?workspace=w", "GET /mcp", "GET /metrics"];
    let open = [
        "GET /",
        "GET /healthz",
        "GET /readyz",
        "GET /device",
        "POST /device",
        "POST /sign-in",
        "POST /sign-out",
        "GET /join/x",
        "POST /oauth/token",
        "POST /oauth/device_authorization",
        "GET /style.css",
        "GET /sessions/0000000000000000/stream?after=0",
        "GET /files/0000000000000000/download",
        "GET /api/tunnels/0000000000000000",
        "GET /no-such-page",
    ];
    for route in data.iter().chain(&open) {
        let (method, path) = route.split_once(' ').unwrap();
        let answer = |headers: &[_]| send(method, &format!("{}{path}", server.url), headers, "");
        for foreign in [
            ("Host", "evil.example"),
            ("Host", "127.0.0.1.evil.example"),
            ("Host", "203.0.113.9"),
            ("Origin", "http://evil.example"),
            ("Origin", "http://127.0.0.1:1"),
            ("Origin", "null"),
        ] {
            let refused = answer(&[foreign, ("Authorization", &bearer), ("Upgrade", "websocket")]);
            assert!(
                refused.status == 403 && refused.json()["kind"] == "forbidden",
                "{route} {foreign:?}"
            );
        }
        assert!(
            answer(&[("Origin", &server.url)])
                .header("content-security-policy")
                .starts_with("default-src 'none'")
        );
        let as_token = format!("Bearer {}", cookie.split_once('=').unwrap().1);
        for headers in [&[][..], &[("Cookie", &*cookie)], &[("Authorization", &as_token)]] {
            assert_eq!(
                answer(headers).status == 401,
                data.contains(route)
                    || *route == "POST /sign-in"
                    || ((path.contains("/stream") || path.contains("/download"))
                        && !headers.contains(&("Cookie", &cookie))),
                "{route}"
            );
        }
    }
    let metrics =
        send("GET", &format!("{}/metrics", server.url), &[("Authorization", &bearer)], "").body;
    assert!(
        metrics.contains("cyborgy_requests_total{route=\"/mcp\",status=\"401\"} 8")
            && metrics.contains("duration_seconds_bucket"),
        "{metrics}"
    );
    let huge = [("Authorization", &*bearer), ("Content-Length", "999999999")];
    assert_eq!(send("POST", &format!("{}/api/ops/roles/list", server.url), &huge, "").status, 413);
    assert_eq!(
        send("POST", &format!("{}/sign-in", server.url), &[], &"x".repeat(20_000)).status,
        413
    );
}

#[test]
fn guessing_at_a_password_is_throttled_for_that_name_alone() {
    let server = Server::start();
    ["ana", "bo"].iter().for_each(|name| {
        drop(WebSession::accept_invite(
            &server.world.run_ok(&format!("cyborgy users invite {name}")),
        ))
    });
    let sign_in = |name: &str, password: &str| {
        send(
            "POST",
            &format!("{}/sign-in", server.url),
            &[],
            &format!("name={name}&password={password}&next=/%0d%0a//evil"),
        )
    };
    let statuses = std::thread::scope(|scope| {
        [(); 14]
            .map(|()| scope.spawn(|| sign_in("ana", "guess").status))
            .map(|guess| guess.join().unwrap())
    });
    assert_eq!(statuses.iter().filter(|status| **status == 401).count(), 10);
    assert_eq!(
        [
            sign_in("ana", PASSWORD).status,
            sign_in("nobody", PASSWORD).status,
            sign_in("owner", "").status
        ],
        [429, 401, 401]
    );
    assert_eq!(sign_in("Bo", PASSWORD).header("location"), "/");
    assert!(sign_in("%22%3E%3Cscript%3E", "x").body.contains("&quot;&gt;&lt;script&gt;"));
}

#[test]
fn the_device_flow_keeps_to_its_rfc() {
    let server = Server::start();
    let browser = WebSession::accept_invite(&server.world.run_ok("cyborgy users invite ana"));
    let begin = || {
        send(
            "POST",
            &format!("{}/oauth/device_authorization", server.url),
            &[],
            "client_id=%3Cb%3Etool",
        )
        .json()
    };
    let poll = |codes: &Value| {
        let form = format!(
            "grant_type=urn:ietf:params:oauth:grant-type:device_code&device_code={}",
            codes["device_code"].as_str().unwrap()
        );
        send("POST", &format!("{}/oauth/token", server.url), &[], &form).json()
    };
    let (codes, denied) = (begin(), begin());
    assert_eq!(poll(&codes), json!({"error": "authorization_pending"}));
    assert!(eventually(|| poll(&codes)["error"] == "slow_down"));
    let typed = format!(
        "{}?user_code={}",
        codes["verification_uri"].as_str().unwrap(),
        codes["user_code"].as_str().unwrap().to_lowercase().replace('-', "+")
    );
    assert!(
        send("GET", &typed, &[], "").body.contains("<h1>Sign in")
            && browser.send("GET", &typed, "").body.contains("&lt;b&gt;tool")
    );
    assert_eq!(
        browser
            .send(
                "POST",
                &typed,
                &format!("decision=approve&user_code={}", codes["user_code"].as_str().unwrap())
            )
            .status,
        403
    );

    browser.submit_login_decision(denied["verification_uri_complete"].as_str().unwrap(), "deny");
    browser.submit_login_decision(&typed.replace('+', ""), "approve");
    assert_eq!(
        [&poll(&denied)["error"], &poll(&codes)["token_type"], &poll(&codes)["error"]],
        ["access_denied", "Bearer", "expired_token"]
    );
}

#[test]
fn plain_http_beyond_loopback_needs_a_flag_or_an_https_proxy() {
    let world = World::with_local_store();
    for options in ["--listen 0.0.0.0:0", "--listen 127.0.0.1:0 --public-url http://team.example"] {
        world.run(&format!("cyborgy serve {options}")).assert_failure(2, "--allow-http");
    }
    world
        .run("cyborgy serve --tls-cert none.pem --tls-key none.key")
        .assert_failure(1, "cannot use none.pem and none.key for TLS");
    world
        .run("cyborgy serve --listen 127.0.0.1:0 --database mysql://u:THE_SECRET@h/d")
        .assert_failure(2, "neither PostgreSQL nor SQLite");

    let server = Server::start_in(world, "--listen 127.0.0.1:0 --public-url https://team.example");
    let link = server.world.run_ok("cyborgy users invite ana");
    assert!(
        link.starts_with("https://team.example/join/")
            && eventually(|| server.log().ends_with('\n'))
    );
    let listen =
        serde_json::from_str::<Value>(server.log().lines().next().unwrap()).unwrap()["listen"]
            .as_str()
            .unwrap()
            .to_owned();
    let behind = link.replace("https://team.example", &format!("http://{listen}"));
    let joined = send(
        "POST",
        &behind,
        &[("Host", "team.example"), ("Origin", "https://team.example")],
        &format!("password={PASSWORD}"),
    );
    assert!(
        joined.header("set-cookie").starts_with("__Host-")
            && joined.header("set-cookie").ends_with("; Secure")
    );
    server
        .world
        .run(&format!("cyborgy serve --listen {listen}"))
        .assert_failure(1, "cannot listen on");
}

#[test]
fn a_request_under_way_is_finished_before_the_server_stops() {
    let mut server = Server::start();
    let body = json!({
        "caller": {"workspace": {"id": "w", "formerly": []}},
        "op": {"note": {"text": "late", "tags": [], "pinned": false}},
    })
    .to_string();
    let mut stream =
        std::net::TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let head = format!(
        "Host: localhost\r\nAuthorization: Bearer {}\r\nExpect: 100-continue\r\nContent-Length: {}",
        server.create_token("t"),
        body.len()
    );
    write!(stream, "POST /api/ops/memory/remember HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    stream.read_exact(&mut [0; 25]).unwrap();
    server.signal("TERM");
    assert!(eventually(|| server.log().contains("stopping")));
    stream.write_all(body.as_bytes()).unwrap();
    assert!(
        std::io::read_to_string(stream).unwrap().starts_with("HTTP/1.1 200")
            && server.process.wait().unwrap().success()
    );
}

#[test]
fn mcp_over_http_serves_a_named_workspace_and_none_of_the_servers_files() {
    let mut server = Server::start();
    server.world.set_env("CYBORGY_WORKSPACE", "example.com/acme/app");
    server.world.write_skill("ship", "Ships it.");
    server.world.run_ok("cyborgy skills install ../ship");
    let (token, limited) = (server.create_token("any"), server.create_token("one --workspace ."));
    let call = |token: &str, query: &str, name: &str, arguments: Value| {
        let message = json!({
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": name, "arguments": arguments},
        });
        let headers = [
            ("Authorization", &*format!("Bearer {token}")),
            ("Accept", "application/json, text/event-stream"),
        ];
        send("POST", &format!("{}/mcp{query}", server.url), &headers, &message.to_string())
    };
    call(
        &token,
        "?workspace=git@example.com:Acme/app.git&agent=far",
        "remember",
        json!({"text": "Uses Redis"}),
    );
    assert_eq!(server.world.json_column("cyborgy memory list", "agent"), ["far"]);
    assert!(call(&limited, "", "recall", json!({"query": "redis"})).body.contains("Uses Redis"));
    assert!(
        !call(&token, "?workspace=other", "recall", json!({"query": "redis"}))
            .body
            .contains("Uses Redis")
    );
    assert_eq!(
        [
            call(&token, "", "recall", json!({})).status,
            call(&token, "?workspace=", "recall", json!({})).status,
            call(&limited, "?workspace=other", "recall", json!({})).status
        ],
        [400, 400, 403]
    );
    let skill = call(
        &limited,
        "",
        "load_skill",
        json!({"name": "ship"}),
    ).json()["result"]["structuredContent"].take();
    assert!(
        skill["content"].as_str().unwrap().contains("The steps of ship")
            && skill["folder"].is_null()
            && !server.world.path("home/.cache").exists()
    );
    let file = server.world.write("app/file", "The server's own.");
    for (tool, arguments) in
        [("send_file_to_user", json!({"path": file})), ("open_tunnel", json!({"port": 80}))]
    {
        assert_eq!(call(&limited, "", tool, arguments).json()["result"]["isError"], true);
    }
}

#[test]
fn a_client_follows_no_redirect() {
    let elsewhere =
        rig::MockHttpServer::start(|_, stream| rig::MockHttpServer::reply(stream, "200 OK", "[]"));
    let status = format!("307 Temporary Redirect\r\nLocation: {}", elsewhere.url());
    let server = rig::MockHttpServer::start(move |_, stream| {
        rig::MockHttpServer::reply(stream, &status, "")
    });
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_API_URL", server.url());
    world.set_env("CYBORGY_TOKEN", "THE_TOKEN");
    world.run("cyborgy memory list").assert_failure(1, "307");
    assert!(elsewhere.take_requests().is_empty());
}

#[test]
fn an_address_is_throttled_whatever_it_says_it_forwards() {
    let server = Server::start();
    let url = format!("{}/oauth/device_authorization", server.url);
    let ask = |number: u8| {
        let claim = format!("203.0.113.{number}");
        send("POST", &url, &[("X-Forwarded-For", &claim)], "client_id=cyborgy").status
    };
    assert!((0..200).all(|number| ask(number) == 200));
    assert_eq!(ask(200), 429);
}
