//! Tests tunnels with a plain HTTP client. `tests/real/extensions.rs` tests them with a browser,
//! Vite and two replicas.

use std::io::{Read, Write};

use rig::{MockHttpServer, Server, WebSession, World, eventually};
use serde_json::json;

/// The header that makes a request look like a browser navigating to a page.
const NAVIGATION_HEADER: (&str, &str) = ("Accept", "text/html");

/// Starts the local server that a tunnel exposes. It echoes each request in the response body,
/// except that `/drip` sends the chunk `first` and then keeps the response open.
fn start_echo_server() -> MockHttpServer {
    MockHttpServer::start(|request, stream| {
        if request.starts_with("GET /drip") {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\nfirst")?;
            // This read blocks until the client closes the connection.
            let _byte_count = stream.read(&mut [0])?;
            return Ok(());
        }
        MockHttpServer::reply(stream, "200 OK", request)
    })
}

/// Reads a response from `/drip` up to the end of its first chunk.
fn read_first_chunk(stream: &mut impl Read) {
    let mut received = Vec::new();
    while !received.ends_with(b"first") {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        received.extend(byte);
    }
}

/// Blocks until the connection ends, and asserts that no more data arrived before that.
#[track_caller]
fn assert_stream_ends(stream: &mut impl Read) {
    // A reset connection has also ended.
    let byte_count = stream.read(&mut [0]).unwrap_or(0);
    assert_eq!(byte_count, 0);
}

#[test]
fn a_public_tunnel_streams_reconnects_and_ends_with_its_time_its_process_or_a_close() {
    const LARGE_BODY_BYTES: usize = 300_000;

    let mut server = Server::start();
    let echo_server = start_echo_server();
    let open_public_tunnel = |server: &Server, options: &str| {
        server.world.open_tunnel(&format!("{} --public {options}", echo_server.port))
    };

    // The tunnel forwards a large request, even for a path that the server also has.
    let mut tunnel = open_public_tunnel(&server, "");
    let large_body = "x".repeat(LARGE_BODY_BYTES);
    let echoed = tunnel.send(&server, "POST", "/sign-in?a=b", &[], &large_body).body;
    assert!(echoed.starts_with("POST /sign-in?a=b "));
    assert!(echoed.contains(&format!("host: localhost:{}", echo_server.port)));
    assert!(echoed.len() > LARGE_BODY_BYTES);

    // The tunnel reconnects after the server restarts.
    server.kill();
    server.restart();
    assert!(eventually(|| tunnel.send(&server, "GET", "/", &[], "").status == 200));

    // Closing the tunnel ends a response in progress, and the process that opened the tunnel.
    let mut stream = tunnel.stream(&server, "/drip");
    read_first_chunk(&mut stream);
    let tunnel_ids = server.world.json_column("cyborgy tunnel list", "id");
    server.world.run_ok(&format!("cyborgy tunnel close {}", tunnel_ids[0]));
    assert_stream_ends(&mut stream);
    assert!(tunnel.process.wait().unwrap().success());

    // The process that opened this tunnel is paused, so only the server can enforce the expiry.
    let expiring_tunnel = open_public_tunnel(&server, "--ttl 4s");
    let mut stream = expiring_tunnel.stream(&server, "/drip");
    read_first_chunk(&mut stream);
    server.world.signal("STOP", expiring_tunnel.process.id().into());
    assert_stream_ends(&mut stream);
    assert_eq!(expiring_tunnel.send(&server, "GET", "/", &[], "").status, 404);

    let mut killed_tunnel = open_public_tunnel(&server, "");
    killed_tunnel.process.kill().unwrap();
    assert!(eventually(|| {
        let response = killed_tunnel.send(&server, "GET", "/", &[], "");
        response.body.contains("is not connected")
    }));

    let tunnel_to_unused_port = server.world.open_tunnel("1 --public");
    let response = tunnel_to_unused_port.send(&server, "GET", "/", &[], "");
    assert!(response.body.contains("Nothing listens"));
}

#[test]
fn a_private_tunnel_admits_its_signed_in_owner_alone() {
    let server = Server::start();
    let echo_server = start_echo_server();
    let ana = World::with_local_store();
    let ana_browser = server.add_member("ana", &ana);
    let server_owner_browser =
        WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner"));
    let tunnel = ana.open_tunnel(&echo_server.port.to_string());
    let other_tunnel = ana.open_tunnel(&echo_server.port.to_string());
    let get = |headers: &[(&str, &str)]| tunnel.send(&server, "GET", "/a?b", headers, "");

    // The tunnel refuses an anonymous request, and does not accept the server's session cookie.
    assert_eq!(get(&[]).status, 403);
    assert_eq!(get(&[("Cookie", &ana_browser.cookie)]).status, 403);

    // A browser is redirected to a page on the server, which only the tunnel's owner can use.
    let authorize_url = get(&[NAVIGATION_HEADER]).header("location").to_owned();
    assert_eq!(server_owner_browser.send("GET", &authorize_url, "").status, 404);
    assert_eq!(rig::http::send("GET", &authorize_url, &[], "").status, 401);

    // That page redirects back to a link that works only on this tunnel, and only once.
    let authorized = ana_browser.send("GET", &authorize_url, "");
    let entry_path = authorized.header("location").strip_prefix(&tunnel.url).unwrap();
    assert_eq!(other_tunnel.send(&server, "GET", entry_path, &[], "").status, 403);
    let entry_response = tunnel.send(&server, "GET", entry_path, &[], "");
    assert_eq!(entry_response.header("location"), "/a?b");
    assert_eq!(tunnel.send(&server, "GET", entry_path, &[], "").status, 403);
    assert_eq!(echo_server.take_requests(), Vec::<String>::new());

    // The local server receives its own cookies, but not the tunnel's.
    let tunnel_cookie = WebSession::from_login_response(&entry_response).cookie;
    let cookies = format!("mine=1; {tunnel_cookie}");
    let cookie_header = ("Cookie", cookies.as_str());
    let echoed = get(&[cookie_header]).body;
    assert!(echoed.contains("cookie: mine=1\r\n"), "{echoed}");
    assert!(!echoed.contains("cyb_"), "{echoed}");

    // The cookie does not admit a request or a frame from another origin.
    for cross_origin_header in
        [("Origin", other_tunnel.url.as_str()), ("Sec-Fetch-Site", "same-site")]
    {
        assert_eq!(get(&[cookie_header, cross_origin_header]).status, 403);
    }
    let iframe_headers = [
        cookie_header,
        NAVIGATION_HEADER,
        ("Sec-Fetch-Site", "same-site"),
        ("Sec-Fetch-Dest", "iframe"),
    ];
    assert_eq!(get(&iframe_headers).status, 403);

    // The cookie is not valid on another tunnel, or after its user has signed out.
    assert_eq!(other_tunnel.send(&server, "GET", "/", &[cookie_header], "").status, 403);
    let home_page = ana_browser.send("GET", &format!("{}/", server.url), "");
    let csrf_token = home_page.form_field("csrf_token");
    ana_browser.send(
        "POST",
        &format!("{}/sign-out", server.url),
        &format!("csrf_token={csrf_token}"),
    );
    assert_eq!(get(&[cookie_header]).status, 403);
}

#[test]
fn a_tunnel_from_the_cli_is_shown_and_closed_on_the_page_of_workers() {
    let server = Server::start();
    let echo_server = start_echo_server();
    let world = World::with_local_store();
    let browser = server.add_member("ana", &world);
    let mut tunnel = world.open_tunnel(&echo_server.port.to_string());
    let id = world.json_column("cyborgy tunnel list", "id").remove(0);
    assert!(browser.page(&server, "/workers").contains(&id));
    for _ in 0..2 {
        assert_eq!(browser.post(&server, "/workers", &format!("do=close&tunnel={id}")).status, 303);
    }
    assert!(tunnel.process.wait().unwrap().success());
    assert!(!browser.page(&server, "/workers").contains(&id));
}

#[test]
fn a_tunnel_that_cannot_be_opened_explains_what_is_needed() {
    World::with_local_store()
        .run("cyborgy tunnel open 80")
        .assert_failure(1, "run `cyborgy serve`");

    let mut server = Server::start();
    server.world.run("cyborgy tunnel open 80 --ttl 61m").assert_failure(1, "limited to 60 minutes");

    let mut ci_machine = World::with_local_store();
    ci_machine.set_env("CYBORGY_API_URL", &server.url);
    ci_machine.set_env("CYBORGY_TOKEN", server.create_token("ci"));
    ci_machine.run("cyborgy tunnel open 80 --public").assert_failure(1, "made with `--full`");

    server.kill();
    server.world.run("cyborgy tunnel open 80").assert_failure(1, "run `cyborgy serve`");
    assert_eq!(server.world.run_json("cyborgy tunnel list"), json!([]));

    let public_server = Server::start_in(
        World::with_local_store(),
        "--listen 127.0.0.1:0 --public-url https://a.example",
    );
    public_server.world.run("cyborgy tunnel open 80").assert_failure(1, "`--tunnel-domain");
}
