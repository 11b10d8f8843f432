//! Tunnels over plain HTTP. `tests/real/extensions.rs` has the browser, Vite and two replicas.

use std::io::{Read, Write};

use rig::{MockHttpServer, Server, WebSession, World, eventually};
use serde_json::json;

const NAVIGATION: (&str, &str) = ("Accept", "text/html");

/// It repeats each request, but for `/drip`, which never ends.
fn program() -> MockHttpServer {
    MockHttpServer::start(|request, stream| {
        if request.starts_with("GET /drip") {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\nfirst")?;
            return stream.read(&mut [0]).map(drop);
        }
        MockHttpServer::reply(stream, "200 OK", request)
    })
}

fn await_first_drop(stream: &mut impl Read) {
    let mut seen = Vec::new();
    while !seen.ends_with(b"first") {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
}

#[test]
fn a_public_tunnel_streams_reconnects_and_ends_with_its_time_its_process_or_a_close() {
    let (mut server, program) = (Server::start(), program());
    let open = |server: &Server, more: &str| {
        server.world.open_tunnel(&format!("{} --public {more}", program.port))
    };
    let mut tunnel = open(&server, "");
    let echoed = tunnel.send(&server, "POST", "/sign-in?a=b", &[], &"x".repeat(300_000)).body;
    assert!(
        echoed.starts_with("POST /sign-in?a=b ")
            && echoed.contains(&format!("host: localhost:{}", program.port))
            && echoed.len() > 300_000
    );

    server.kill();
    server.restart();
    assert!(eventually(|| tunnel.send(&server, "GET", "/", &[], "").status == 200));
    let mut drip = tunnel.stream(&server, "/drip");
    await_first_drop(&mut drip);
    server.world.run_ok(&format!(
        "cyborgy tunnel close {}",
        server.world.json_column("cyborgy tunnel list", "id")[0]
    ));
    assert!(drip.read(&mut [0]).unwrap_or(0) == 0 && tunnel.process.wait().unwrap().success());

    // Its opener is paused, so it is the server that ends it.
    let brief = open(&server, "--ttl 4s");
    let mut drip = brief.stream(&server, "/drip");
    await_first_drop(&mut drip);
    server.world.signal("STOP", brief.process.id().into());
    assert_eq!(
        (drip.read(&mut [0]).unwrap_or(0), brief.send(&server, "GET", "/", &[], "").status),
        (0, 404)
    );

    let mut killed = open(&server, "");
    killed.process.kill().unwrap();
    assert!(eventually(|| killed
        .send(&server, "GET", "/", &[], "")
        .body
        .contains("is not connected")));
    assert!(
        server
            .world
            .open_tunnel("1 --public")
            .send(&server, "GET", "/", &[], "")
            .body
            .contains("Nothing listens")
    );
}

#[test]
fn a_private_tunnel_admits_its_signed_in_owner_alone() {
    let (server, program, ana) = (Server::start(), program(), World::with_local_store());
    let (anas, owners) = (
        server.add_member("ana", &ana),
        WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner")),
    );
    let (tunnel, other) =
        (ana.open_tunnel(&program.port.to_string()), ana.open_tunnel(&program.port.to_string()));
    let get = |headers: &[(&str, &str)]| tunnel.send(&server, "GET", "/a?b", headers, "");
    assert_eq!([get(&[]).status, get(&[("Cookie", &anas.cookie)]).status], [403; 2]);

    let app = get(&[NAVIGATION]).header("location").to_owned();
    assert_eq!(
        [owners.send("GET", &app, "").status, rig::http::send("GET", &app, &[], "").status],
        [404, 401]
    );
    let entrance =
        anas.send("GET", &app, "").header("location").strip_prefix(&tunnel.url).unwrap().to_owned();
    assert_eq!(other.send(&server, "GET", &entrance, &[], "").status, 403);
    let entered = tunnel.send(&server, "GET", &entrance, &[], "");
    assert_eq!(
        (entered.header("location"), tunnel.send(&server, "GET", &entrance, &[], "").status),
        ("/a?b", 403)
    );
    assert_eq!(program.take_requests(), [""; 0]);

    let cookies = format!("mine=1; {}", WebSession::from_login_response(&entered).cookie);
    let echoed = get(&[("Cookie", &cookies)]).body;
    assert!(echoed.contains("cookie: mine=1\r\n") && !echoed.contains("cyb_"), "{echoed}");
    for foreign in [("Origin", &*other.url), ("Sec-Fetch-Site", "same-site")] {
        assert_eq!(get(&[("Cookie", &cookies), foreign]).status, 403);
    }
    let framed = [
        ("Cookie", &*cookies),
        NAVIGATION,
        ("Sec-Fetch-Site", "same-site"),
        ("Sec-Fetch-Dest", "iframe"),
    ];
    assert_eq!(get(&framed).status, 403);
    assert_eq!(other.send(&server, "GET", "/", &[("Cookie", &cookies)], "").status, 403);
    anas.send(
        "POST",
        &format!("{}/sign-out", server.url),
        &format!("proof={}", anas.send("GET", &format!("{}/", server.url), "").form_field("proof")),
    );
    assert_eq!(get(&[("Cookie", &cookies)]).status, 403);
}

#[test]
fn a_tunnel_that_cannot_be_opened_says_what_it_takes() {
    World::with_local_store()
        .run("cyborgy tunnel open 80")
        .assert_failure(1, "run `cyborgy serve`");
    let mut server = Server::start();
    server.world.run("cyborgy tunnel open 80 --ttl 61m").assert_failure(1, "limited to 60 minutes");
    let mut ci = World::with_local_store();
    ci.set_env("CYBORGY_API_URL", &server.url);
    ci.set_env("CYBORGY_TOKEN", server.create_token("ci"));
    ci.run("cyborgy tunnel open 80 --public").assert_failure(1, "made with `--full`");
    server.kill();
    server.world.run("cyborgy tunnel open 80").assert_failure(1, "run `cyborgy serve`");
    assert_eq!(server.world.run_json("cyborgy tunnel list"), json!([]));

    let elsewhere = Server::start_in(
        World::with_local_store(),
        "--listen 127.0.0.1:0 --public-url https://a.example",
    );
    elsewhere.world.run("cyborgy tunnel open 80").assert_failure(1, "`--tunnel-domain");
}
