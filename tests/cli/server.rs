//! Tests `cyborgy serve`: its authentication and origin checks, its sign-in pages, and how it
//! starts and stops.

use std::io::{BufRead, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::thread;

use rig::http::send;
use rig::{MockHttpServer, PASSWORD, Server, WebSession, World, eventually};
use serde_json::{Value, json};

/// The routes that require a bearer token. A sign-in cookie is not accepted in its place.
const TOKEN_ROUTES: [&str; 4] =
    ["POST /api/ops/roles/list", "POST /mcp?workspace=w", "GET /mcp", "GET /metrics"];

/// A sample of all other routes, including one that does not exist.
const OTHER_ROUTES: [&str; 15] = [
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

/// Headers that say that a request was meant for another host, or comes from another site.
const FOREIGN_HEADERS: [(&str, &str); 6] = [
    ("Host", "evil.example"),
    ("Host", "127.0.0.1.evil.example"),
    ("Host", "203.0.113.9"),
    ("Origin", "http://evil.example"),
    ("Origin", "http://127.0.0.1:1"),
    ("Origin", "null"),
];

/// Invites a user, sets their password to [`PASSWORD`], and returns their signed-in browser.
fn add_user(server: &Server, name: &str) -> WebSession {
    let invite_link = server.world.run_ok(&format!("cyborgy users invite {name}"));
    WebSession::accept_invite(&invite_link)
}

/// Asserts that the server stores a password hash, and that neither its database nor its log holds
/// the password or a token. Every token starts with `cyb_`.
fn assert_credentials_are_only_stored_hashed(server: &Server) {
    let files = rig::snapshot_tree(&server.world.path("home/.cyborgy"));
    let database = String::from_utf8_lossy(&files[Path::new("store.db")]).into_owned();
    assert!(database.contains("$argon2id$"));
    for text in [database, server.log()] {
        assert!(!text.contains("cyb_"));
        assert!(!text.contains(PASSWORD));
    }
}

#[test]
fn the_owner_signs_in_once_by_the_printed_link_and_finds_the_local_store() {
    let world = World::with_local_store();
    world.run_ok("cyborgy memory add local");
    let mut server = Server::start_in(world, "--listen localhost:0");
    let invite_link = server.output.by_ref().lines().nth(1).unwrap().unwrap();

    // Opening the link or submitting a bad password does not use it up, but setting one does.
    for _ in 0..2 {
        assert!(send("GET", &invite_link, &[], "").body.contains("Choose a password"));
    }
    let rejected = send("POST", &invite_link, &[], "password=short");
    assert!(rejected.body.contains("at least 10 characters"));
    let accepted = send("POST", &invite_link, &[], &format!("password={PASSWORD}"));
    assert!(accepted.header("set-cookie").ends_with("HttpOnly; SameSite=Lax"));
    assert_eq!(send("POST", &invite_link, &[], "password=another-password").status, 404);

    // The owner logs in on the command line, and finds the note that was added without a server.
    let browser = WebSession::from_login_response(&accepted);
    let login_command = format!("cyborgy login {} --no-copy", server.url);
    let (is_logged_in, _) = browser.run_device_login(&server.world, &login_command, "approve");
    assert!(is_logged_in);
    assert_eq!(server.world.run_json("cyborgy whoami")["server"], server.url);
    assert_eq!(server.world.json_column("cyborgy memory list", "text"), ["local"]);

    // Signing out needs the CSRF token.
    let home_url = format!("{}/", server.url);
    let sign_out_url = format!("{home_url}sign-out");
    assert_eq!(browser.send("POST", &sign_out_url, "csrf_token=guess").status, 403);
    let home_page = browser.send("GET", &home_url, "");
    let csrf_token = home_page.form_field("csrf_token");
    browser.send("POST", &sign_out_url, &format!("csrf_token={csrf_token}"));
    assert!(browser.send("GET", &home_url, "").body.contains("<h1>Sign in"));

    server.signal("TERM");
    assert!(server.process.wait().unwrap().success());
    assert_credentials_are_only_stored_hashed(&server);
    let log_records: Vec<Value> =
        server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let is_owners_list_request = |record: &Value| {
        record["route"] == "memory/list" && record["user"] == "owner" && record["status"] == 200
    };
    assert!(log_records.iter().any(is_owners_list_request));

    server.restart();
    assert_eq!(send("GET", &format!("{home_url}healthz"), &[], "").status, 200);
    server.kill();
    let remaining_line_count = server.output.by_ref().lines().count();
    assert_eq!(remaining_line_count, 0, "there is no link once an owner has a password");
}

#[test]
fn every_route_refuses_a_foreign_host_or_origin_and_data_needs_a_token() {
    let server = Server::start();
    let reset_link = server.world.run_ok("cyborgy users reset owner");
    let cookie = WebSession::accept_invite(&reset_link).cookie;
    let (_, cookie_value) = cookie.split_once('=').unwrap();
    let cookie_as_bearer = format!("Bearer {cookie_value}");
    let bearer = format!("Bearer {}", server.create_token("t"));
    let token_header = ("Authorization", bearer.as_str());

    for route in TOKEN_ROUTES.iter().chain(&OTHER_ROUTES) {
        let (method, path) = route.split_once(' ').unwrap();
        let url = format!("{}{path}", server.url);
        let request = |headers: &[(&str, &str)]| send(method, &url, headers, "");

        // Neither a valid token nor a WebSocket upgrade gets a foreign request through.
        for foreign_header in FOREIGN_HEADERS {
            let response = request(&[foreign_header, token_header, ("Upgrade", "websocket")]);
            assert_eq!(response.status, 403, "{route} {foreign_header:?}");
            assert_eq!(response.json()["kind"], "forbidden", "{route} {foreign_header:?}");
        }

        let same_origin = request(&[("Origin", &server.url)]);
        assert!(same_origin.header("content-security-policy").starts_with("default-src 'none'"));

        // None of these requests has a valid token. The sign-in form refuses them too, because they
        // have no password.
        let is_always_refused = TOKEN_ROUTES.contains(route) || *route == "POST /sign-in";
        let needs_cookie = path.contains("/stream") || path.contains("/download");
        let is_refused = |headers: &[(&str, &str)]| request(headers).status == 401;
        let refuses_anonymous = is_always_refused || needs_cookie;
        assert_eq!(is_refused(&[]), refuses_anonymous, "{route}");
        assert_eq!(is_refused(&[("Cookie", &cookie)]), is_always_refused, "{route}");
        let cookie_as_token_header = ("Authorization", cookie_as_bearer.as_str());
        assert_eq!(is_refused(&[cookie_as_token_header]), refuses_anonymous, "{route}");
    }

    // Each of the two `/mcp` routes got four requests without a valid token.
    let metrics = send("GET", &format!("{}/metrics", server.url), &[token_header], "").body;
    let refusal_counter = "cyborgy_requests_total{route=\"/mcp\",status=\"401\"} 8";
    assert!(metrics.contains(refusal_counter), "{metrics}");
    assert!(metrics.contains("duration_seconds_bucket"), "{metrics}");

    // Both the API and the forms refuse a body that is too large.
    let op_url = format!("{}/api/ops/roles/list", server.url);
    let huge_op = send("POST", &op_url, &[token_header, ("Content-Length", "999999999")], "");
    assert_eq!(huge_op.status, 413);
    let huge_form = send("POST", &format!("{}/sign-in", server.url), &[], &"x".repeat(20_000));
    assert_eq!(huge_form.status, 413);
}

#[test]
fn guessing_at_a_password_is_throttled_for_that_name_alone() {
    const MAX_ATTEMPTS_PER_USER: usize = 10;
    const CONCURRENT_GUESSES: usize = 14;

    let server = Server::start();
    add_user(&server, "ana");
    add_user(&server, "bo");
    let sign_in_url = format!("{}/sign-in", server.url);
    let sign_in = |name: &str, password: &str| {
        // `next` contains a line break, which must not reach the `Location` header.
        let form = format!("name={name}&password={password}&next=/%0d%0a//evil");
        send("POST", &sign_in_url, &[], &form)
    };

    // The limit holds even when the guesses arrive at the same time.
    let statuses: Vec<_> = thread::scope(|scope| {
        let mut threads = Vec::new();
        for _ in 0..CONCURRENT_GUESSES {
            threads.push(scope.spawn(|| sign_in("ana", "guess").status));
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let checked_guesses = statuses.iter().filter(|status| **status == 401).count();
    assert_eq!(checked_guesses, MAX_ATTEMPTS_PER_USER);

    // Ana is throttled even with the right password, but other names are not.
    assert_eq!(sign_in("ana", PASSWORD).status, 429);
    assert_eq!(sign_in("nobody", PASSWORD).status, 401);
    assert_eq!(sign_in("owner", "").status, 401);
    assert_eq!(sign_in("Bo", PASSWORD).header("location"), "/");

    // The form escapes the name when it shows it again.
    assert!(sign_in("%22%3E%3Cscript%3E", "x").body.contains("&quot;&gt;&lt;script&gt;"));
}

#[test]
fn the_device_login_flow_follows_rfc_8628() {
    let server = Server::start();
    let browser = add_user(&server, "ana");
    let start_login = || {
        let url = format!("{}/oauth/device_authorization", server.url);
        send("POST", &url, &[], "client_id=%3Cb%3Etool").json()
    };
    let poll = |login: &Value| {
        let device_code = login["device_code"].as_str().unwrap();
        let form = format!(
            "grant_type=urn:ietf:params:oauth:grant-type:device_code&device_code={device_code}"
        );
        send("POST", &format!("{}/oauth/token", server.url), &[], &form).json()
    };
    let login = start_login();
    let denied_login = start_login();
    assert_eq!(poll(&login), json!({"error": "authorization_pending"}));
    assert!(eventually(|| poll(&login)["error"] == "slow_down"));

    // A user may type the code in lower case, and with a space (`+` in a URL) for its hyphen.
    let verification_uri = login["verification_uri"].as_str().unwrap();
    let user_code = login["user_code"].as_str().unwrap();
    let typed_code = user_code.to_lowercase().replace('-', "+");
    let typed_url = format!("{verification_uri}?user_code={typed_code}");
    assert!(send("GET", &typed_url, &[], "").body.contains("<h1>Sign in"));
    assert!(browser.send("GET", &typed_url, "").body.contains("&lt;b&gt;tool"));

    let form_without_csrf_token = format!("decision=approve&user_code={user_code}");
    assert_eq!(browser.send("POST", &typed_url, &form_without_csrf_token).status, 403);

    let denied_url = denied_login["verification_uri_complete"].as_str().unwrap();
    browser.submit_login_decision(denied_url, "deny");
    browser.submit_login_decision(&typed_url.replace('+', ""), "approve");
    assert_eq!(poll(&denied_login)["error"], "access_denied");
    assert_eq!(poll(&login)["token_type"], "Bearer");
    // A device code can be exchanged for a token only once.
    assert_eq!(poll(&login)["error"], "expired_token");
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
    let invite_link = server.world.run_ok("cyborgy users invite ana");
    assert!(invite_link.starts_with("https://team.example/join/"));

    // The server prints its public URL, so the address that it listens on is taken from its log.
    assert!(eventually(|| server.log().ends_with('\n')));
    let log = server.log();
    let first_record: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    let listen_address = first_record["listen"].as_str().unwrap();

    // This is the request that an HTTPS proxy would forward.
    let direct_link =
        invite_link.replace("https://team.example", &format!("http://{listen_address}"));
    let headers = [("Host", "team.example"), ("Origin", "https://team.example")];
    let response = send("POST", &direct_link, &headers, &format!("password={PASSWORD}"));
    let set_cookie = response.header("set-cookie");
    assert!(set_cookie.starts_with("__Host-"));
    assert!(set_cookie.ends_with("; Secure"));

    let second_server = server.world.run(&format!("cyborgy serve --listen {listen_address}"));
    second_server.assert_failure(1, "cannot listen on");
}

#[test]
fn a_request_in_flight_is_finished_before_the_server_stops() {
    const CONTINUE_RESPONSE_BYTES: usize = "HTTP/1.1 100 Continue\r\n\r\n".len();

    let mut server = Server::start();
    let body = json!({
        "caller": {"workspace": {"id": "w", "formerly": []}},
        "op": {"note": {"text": "late", "tags": [], "pinned": false}},
    })
    .to_string();
    let mut stream = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let token = server.create_token("t");
    let content_length = body.len();
    let headers = format!(
        "Host: localhost\r\n\
         Authorization: Bearer {token}\r\n\
         Expect: 100-continue\r\n\
         Content-Length: {content_length}"
    );
    write!(stream, "POST /api/ops/memory/remember HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
    // "100 Continue" shows that the server has accepted the request and is waiting for its body.
    stream.read_exact(&mut [0; CONTINUE_RESPONSE_BYTES]).unwrap();

    server.signal("TERM");
    assert!(eventually(|| server.log().contains("stopping")));
    stream.write_all(body.as_bytes()).unwrap();
    let response = std::io::read_to_string(stream).unwrap();
    assert!(response.starts_with("HTTP/1.1 200"));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn mcp_over_http_serves_a_named_workspace_and_none_of_the_servers_files() {
    let mut server = Server::start();
    server.world.set_env("CYBORGY_WORKSPACE", "example.com/acme/app");
    server.world.write_skill("ship", "Ships it.");
    server.world.run_ok("cyborgy skills install ../ship");
    let unscoped_token = server.create_token("any");
    let workspace_token = server.create_token("one --workspace .");
    let call_tool = |token: &str, query_string: &str, tool: &str, arguments: Value| {
        let message = json!({
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": tool, "arguments": arguments},
        });
        let bearer = format!("Bearer {token}");
        let headers =
            [("Authorization", bearer.as_str()), ("Accept", "application/json, text/event-stream")];
        send("POST", &format!("{}/mcp{query_string}", server.url), &headers, &message.to_string())
    };

    // A Git remote names the same workspace as `example.com/acme/app`.
    let query_string = "?workspace=git@example.com:Acme/app.git&agent=far";
    call_tool(&unscoped_token, query_string, "remember", json!({"text": "Uses Redis"}));
    assert_eq!(server.world.json_column("cyborgy memory list", "agent"), ["far"]);
    let in_same_workspace = call_tool(&workspace_token, "", "recall", json!({"query": "redis"}));
    assert!(in_same_workspace.body.contains("Uses Redis"));
    let in_other_workspace =
        call_tool(&unscoped_token, "?workspace=other", "recall", json!({"query": "redis"}));
    assert!(!in_other_workspace.body.contains("Uses Redis"));

    // An unscoped token has to name a workspace, and a workspace's token cannot name another one.
    assert_eq!(call_tool(&unscoped_token, "", "recall", json!({})).status, 400);
    assert_eq!(call_tool(&unscoped_token, "?workspace=", "recall", json!({})).status, 400);
    assert_eq!(call_tool(&workspace_token, "?workspace=other", "recall", json!({})).status, 403);

    // A skill is returned as text, without being unpacked into a folder on the server.
    let response = call_tool(&workspace_token, "", "load_skill", json!({"name": "ship"})).json();
    let skill = &response["result"]["structuredContent"];
    assert!(skill["content"].as_str().unwrap().contains("The steps of ship"));
    assert!(skill["folder"].is_null());
    assert!(!server.world.path("home/.cache").exists());

    // The tools that would expose the server's own files and ports fail.
    let server_file = server.world.write("app/file", "The server's own.");
    for (tool, arguments) in
        [("send_file_to_user", json!({"path": server_file})), ("open_tunnel", json!({"port": 80}))]
    {
        let response = call_tool(&workspace_token, "", tool, arguments).json();
        assert_eq!(response["result"]["isError"], true);
    }
}

#[test]
fn a_client_follows_no_redirect() {
    let redirect_target =
        MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "[]"));
    let redirect = format!("307 Temporary Redirect\r\nLocation: {}", redirect_target.url());
    let server =
        MockHttpServer::start(move |_, stream| MockHttpServer::reply(stream, &redirect, ""));

    let mut world = World::with_local_store();
    world.set_env("CYBORGY_API_URL", server.url());
    world.set_env("CYBORGY_TOKEN", "THE_TOKEN");
    world.run("cyborgy memory list").assert_failure(1, "307");
    assert!(redirect_target.take_requests().is_empty());
}

#[test]
fn an_address_is_throttled_whatever_it_says_it_forwards() {
    const MAX_ATTEMPTS_PER_PEER: u8 = 200;

    let server = Server::start();
    let url = format!("{}/oauth/device_authorization", server.url);
    // Every request comes from loopback, but claims to be forwarded for a different address.
    let start_login = |number: u8| {
        let claimed_address = format!("203.0.113.{number}");
        send("POST", &url, &[("X-Forwarded-For", &claimed_address)], "client_id=cyborgy")
    };
    for number in 0..MAX_ATTEMPTS_PER_PEER {
        assert_eq!(start_login(number).status, 200);
    }
    assert_eq!(start_login(MAX_ATTEMPTS_PER_PEER).status, 429);
}
