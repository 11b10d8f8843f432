//! Tests the web app with plain HTTP requests: who may see each page, and what the page contains.
//! The tests that use a real browser are in `tests/real/web.rs`.

use rig::http::send;
use rig::{PASSWORD, Server, WebSession, World};
use serde_json::json;

/// Invites a member. Returns a machine on which they are logged in, and their signed-in browser.
pub fn add_member(server: &Server, name: &str) -> (World, WebSession) {
    let world = World::with_local_store().with_scripted_claude();
    let browser = server.add_member(name, &world);
    (world, browser)
}

/// Gives the server's owner a password, and returns their signed-in browser.
pub fn sign_in_as_owner(server: &Server) -> WebSession {
    let link = server.world.run_ok("cyborgy users reset owner");
    WebSession::accept_invite(&link)
}

/// Returns the paths of the POST routes that require a sign-in. They are read from the router's
/// source code, so that a new form is tested without being listed here.
fn signed_in_post_routes() -> Vec<String> {
    let source = std::fs::read_to_string(rig::repo_path("src/server/pages/mod.rs")).unwrap();
    let from_router_onward = source.split("let signed_in").nth(1).unwrap();
    let router_statement = from_router_onward.split(';').next().unwrap();
    router_statement
        .lines()
        .filter(|line| line.contains("post("))
        .map(|line| line.split('"').nth(1).unwrap().to_owned())
        .collect()
}

/// Returns the number of each "Step N is done." message on a session's page, from top to bottom.
fn step_numbers(page: &str) -> Vec<usize> {
    page.split("<pre>Step ")
        .skip(1)
        .map(|rest| rest.split(" is done.").next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn only_the_owner_of_the_embedded_store_has_the_history() {
    let server = Server::start();
    server.world.save_claude_turn("one", "2026-03-01", "<script>zebra</script>", "The walrus.");
    let owner = sign_in_as_owner(&server);
    let (_, member) = add_member(&server, "ana");
    let id = &server.world.json_column("cyborgy history list", "id")[0];
    let page_url = format!("{}/history/{id}", server.url);
    let search_url = format!("{}/history?q=zebra+walrus", server.url);
    for url in [&search_url, &page_url] {
        let page = owner.send("GET", url, "").body;
        assert!(page.contains("&lt;script&gt;zebra") && page.contains("The walrus."), "{page}");
        assert_eq!(member.send("GET", url, "").status, 404);
        assert_eq!(send("GET", url, &[], "").status, 401);
    }
    assert!(!member.send("GET", &server.url, "").body.contains("/history"));

    let forget = |browser: &WebSession| {
        let page = browser.send("GET", &server.url, "");
        browser
            .send("POST", &page_url, &format!("csrf_token={}", page.form_field("csrf_token")))
            .status
    };
    assert_eq!([forget(&member), forget(&owner)], [404, 303]);
    assert!(owner.send("GET", &search_url, "").body.contains("Nothing matches"));

    let other_store =
        Server::start_in(World::with_local_store(), "--listen 127.0.0.1:0 --database other.db");
    let url = format!("{}/history", other_store.url);
    let link = other_store.world.run_ok("cyborgy users reset owner --database other.db");
    assert_eq!(WebSession::accept_invite(&link).send("GET", &url, "").status, 404);
}

#[test]
fn another_user_gets_nothing_of_a_session_or_a_file() {
    let server = Server::start();
    let (ana_world, ana_browser) = add_member(&server, "ana");
    let (_, bo_browser) = add_member(&server, "bo");
    let owner_browser = sign_in_as_owner(&server);

    // Ana has a worker, a session that waits for an approval, and a file. All contain "PRIVATE".
    let _worker = ana_world.start_worker("--name PRIVATE");
    let session_id = ana_world.run_ok("cyborgy sessions start --agent claude PRIVATE ASK");
    let session = ana_world.wait_for_session(&session_id, |session| session["status"] == "waiting");
    let request_id = session["approvals"][0]["id"].as_str().unwrap();
    ana_world.write("app/PRIVATE.png", "<script>PRIVATE</script>");
    let file = ana_world.connect_mcp().call("send_file_to_user", json!({"path": "PRIVATE.png"}));
    let file_id = file["id"].as_str().unwrap();

    let url = |path: &str| format!("{}{path}", server.url);
    let get = |browser: &WebSession, path: &str| browser.send("GET", &url(path), "");

    // Neither another member, nor the server's owner, nor an anonymous visitor can read them.
    let session_paths = ["", "/changes", "?before=9", "/stream?after=0"]
        .map(|suffix| format!("/sessions/{session_id}{suffix}"));
    let file_paths = ["", "/image", "/download"].map(|suffix| format!("/files/{file_id}{suffix}"));
    for path in session_paths.iter().chain(&file_paths) {
        let refusals = [
            (get(&bo_browser, path), 404),
            (get(&owner_browser, path), 404),
            (send("GET", &url(path), &[], ""), 401),
        ];
        for (response, expected_status) in refusals {
            assert_eq!(response.status, expected_status, "{path}");
            assert!(!response.body.contains("PRIVATE"), "{path}");
        }
        // Ana can. Her event stream is skipped, because `send` reads a response to its end.
        if !path.contains("stream") {
            assert!(get(&ana_browser, path).body.contains("PRIVATE"), "{path}");
        }
    }
    for path in ["/", "/workers", "/sessions/new"] {
        assert!(get(&ana_browser, path).body.contains("PRIVATE"), "{path}");
        assert!(!get(&bo_browser, path).body.contains("PRIVATE"), "{path}");
    }

    // These headers keep a browser from running the script in the file.
    for (suffix, content_type) in [("image", "image/png"), ("download", "application/octet-stream")]
    {
        let response = get(&ana_browser, &format!("/files/{file_id}/{suffix}"));
        assert_eq!(response.header("content-type"), content_type);
        assert_eq!(response.header("x-content-type-options"), "nosniff");
        assert_eq!(response.header("content-security-policy"), "default-src 'none'; sandbox");
    }

    // Only Ana can approve the request, and only with her own CSRF token.
    let csrf_token_of =
        |browser: &WebSession| get(browser, "/").form_field("csrf_token").to_owned();
    let session_url = url(&format!("/sessions/{session_id}"));
    let approve = |browser: &WebSession, csrf_token: &str| {
        let form = format!("do=allow&request={request_id}&csrf_token={csrf_token}");
        browser.send("POST", &session_url, &form)
    };
    assert_eq!(approve(&bo_browser, &csrf_token_of(&bo_browser)).status, 404);
    assert_eq!(approve(&ana_browser, &csrf_token_of(&bo_browser)).status, 403);
    assert_eq!(approve(&ana_browser, "").status, 403);
    assert_eq!(get(&bo_browser, "/users").status, 403);
    assert_eq!(ana_world.session(&session_id)["status"], "waiting");
    assert_eq!(approve(&ana_browser, &csrf_token_of(&ana_browser)).status, 303);
}

#[test]
fn every_form_needs_a_sign_in_and_its_csrf_token() {
    let server = Server::start();
    let browser = sign_in_as_owner(&server);
    let routes = signed_in_post_routes();
    assert!(routes.len() > 8);
    for route in routes {
        // Without its braces, a path parameter such as `{id}` is an ordinary path segment.
        let url = format!("{}{}", server.url, route.replace(['{', '}'], ""));
        let anonymous = send("POST", &url, &[], "do=x");
        assert_eq!(anonymous.status, 401, "{url}");
        let with_wrong_csrf_token = browser.send("POST", &url, "do=x&csrf_token=guess");
        assert_eq!(with_wrong_csrf_token.status, 403, "{url}");
    }

    // The sign-in form redirects only to paths on this server.
    let sign_in_url = format!("{}/sign-in", server.url);
    for (next, expected_location) in [
        ("/workers%3Fa%3Db", "/workers?a=b"),
        ("//evil.example", "/"),
        ("/%5Cevil.example", "/"),
        ("/%09/evil.example", "/"),
        ("https://evil.example", "/"),
    ] {
        let form = format!("name=owner&password={PASSWORD}&next={next}");
        let response = send("POST", &sign_in_url, &[], &form);
        assert_eq!(response.header("location"), expected_location);
    }
}

#[test]
fn a_long_session_is_paginated_with_nothing_left_out() {
    const STEP_COUNT: usize = 750;
    const EVENTS_PER_STEP: usize = 4;
    const MAX_PAGE_BYTES: usize = 60_000;

    let server = Server::start();
    let browser = sign_in_as_owner(&server);
    let id = server.record_session(STEP_COUNT * EVENTS_PER_STEP);

    // The first page shows the latest steps, and each page links to the steps before it.
    let mut query = String::new();
    let mut seen_steps = Vec::new();
    let mut followed_links = 0;
    loop {
        let url = format!("{}/sessions/{id}{query}", server.url);
        let page = browser.send("GET", &url, "").body;
        assert!(page.len() < MAX_PAGE_BYTES);
        seen_steps.splice(..0, step_numbers(&page));

        let Some((_, rest)) = page.split_once("href=\"?before=") else { break };
        let cursor = rest.split('"').next().unwrap();
        query = format!("?before={cursor}");
        followed_links += 1;
    }
    assert!(seen_steps.into_iter().eq(0..STEP_COUNT));
    assert!(followed_links > 5);
}
