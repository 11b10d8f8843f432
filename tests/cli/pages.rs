//! The web app over plain HTTP: who gets a page, and what is in it. `tests/real/web.rs` has the browser.

use rig::http::send;
use rig::{PASSWORD, Server, WebSession, World};
use serde_json::json;

fn member(server: &Server, name: &str) -> (World, WebSession) {
    let world = World::with_local_store().with_scripted_claude();
    let browser = server.add_member(name, &world);
    (world, browser)
}

#[test]
fn another_user_gets_nothing_of_a_session_or_a_file() {
    let server = Server::start();
    let ((ana, anas), (_, bos)) = (member(&server, "ana"), member(&server, "bo"));
    let owners = WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner"));
    let _worker = ana.start_worker("--name PRIVATE");
    let id = ana.run_ok("cyborgy sessions start --agent claude PRIVATE ASK");
    let request = ana.wait_for_session(&id, |session| session["status"] == "waiting")["approvals"]
        [0]["id"]
        .take();
    ana.write("app/PRIVATE.png", "<script>PRIVATE</script>");
    let file = ana.connect_mcp().call("send_file_to_user", json!({"path": "PRIVATE.png"}))["id"]
        .as_str()
        .unwrap()
        .to_owned();

    let url = |path: &str| format!("{}{path}", server.url);
    let sessions =
        ["", "/changes", "?before=9", "/stream?after=0"].map(|end| format!("/sessions/{id}{end}"));
    for path in
        sessions.iter().chain(&["", "/image", "/download"].map(|end| format!("/files/{file}{end}")))
    {
        let answers = [
            bos.send("GET", &url(path), ""),
            owners.send("GET", &url(path), ""),
            send("GET", &url(path), &[], ""),
        ];
        assert_eq!(
            answers.each_ref().map(|answer| (answer.status, answer.body.contains("PRIVATE"))),
            [(404, false), (404, false), (401, false)],
            "{path}"
        );
        assert!(
            path.contains("stream") || anas.send("GET", &url(path), "").body.contains("PRIVATE"),
            "{path}"
        );
    }
    for path in ["/", "/workers", "/sessions/new"] {
        assert_eq!(
            [&anas, &bos]
                .map(|browser| browser.send("GET", &url(path), "").body.contains("PRIVATE")),
            [true, false],
            "{path}"
        );
    }
    for (end, kind) in [("image", "image/png"), ("download", "application/octet-stream")] {
        let answer = anas.send("GET", &url(&format!("/files/{file}/{end}")), "");
        assert_eq!(
            ["content-type", "x-content-type-options", "content-security-policy"]
                .map(|name| answer.header(name)),
            [kind, "nosniff", "default-src 'none'; sandbox"]
        );
    }

    let proof =
        |browser: &WebSession| browser.send("GET", &url("/"), "").form_field("proof").to_owned();
    let allow = |browser: &WebSession, proof: &str| {
        browser
            .send(
                "POST",
                &url(&sessions[0]),
                &format!("do=allow&request={}&proof={proof}", request.as_str().unwrap()),
            )
            .status
    };
    assert_eq!(
        [allow(&bos, &proof(&bos)), allow(&anas, &proof(&bos)), allow(&anas, "")],
        [404, 403, 403]
    );
    assert_eq!(
        (bos.send("GET", &url("/users"), "").status, &ana.session(&id)["status"]),
        (403, &json!("waiting"))
    );
    assert_eq!(allow(&anas, &proof(&anas)), 303);
}

#[test]
fn every_form_needs_a_sign_in_and_its_proof() {
    let server = Server::start();
    let browser = WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner"));
    let routes = std::fs::read_to_string(rig::repo_path("src/server/pages/mod.rs")).unwrap();
    let signed_in = routes.split("let signed_in").nth(1).unwrap().split(';').next().unwrap();
    let posts = Vec::from_iter(
        signed_in
            .lines()
            .filter(|line| line.contains("post("))
            .map(|line| line.split('"').nth(1).unwrap()),
    );
    assert!(posts.len() > 8);
    for url in posts.iter().map(|path| format!("{}{}", server.url, path.replace(['{', '}'], ""))) {
        assert_eq!(
            [
                send("POST", &url, &[], "do=x").status,
                browser.send("POST", &url, "do=x&proof=guess").status
            ],
            [401, 403],
            "{url}"
        );
    }
    for (next, location) in [
        ("/workers%3Fa%3Db", "/workers?a=b"),
        ("//evil.example", "/"),
        ("/%5Cevil.example", "/"),
        ("/%09/evil.example", "/"),
        ("https://evil.example", "/"),
    ] {
        let answer = send(
            "POST",
            &format!("{}/sign-in", server.url),
            &[],
            &format!("name=owner&password={PASSWORD}&next={next}"),
        );
        assert_eq!(answer.header("location"), location);
    }
}

#[test]
fn a_long_session_is_shown_a_page_at_a_time_with_nothing_left_out() {
    let server = Server::start();
    let browser = WebSession::accept_invite(&server.world.run_ok("cyborgy users reset owner"));
    let id = server.record_session(3000);
    let (mut query, mut seen, mut pages) = (String::new(), Vec::new(), 0);
    loop {
        let page = browser.send("GET", &format!("{}/sessions/{id}{query}", server.url), "").body;
        assert!(page.len() < 60_000);
        seen.splice(
            ..0,
            page.split("<pre>Step ")
                .skip(1)
                .map(|rest| rest.split(" is done.").next().unwrap().parse::<usize>().unwrap()),
        );
        let Some((_, rest)) = page.split_once("href=\"?before=") else { break };
        (query, pages) = (format!("?before={}", rest.split('"').next().unwrap()), pages + 1);
    }
    assert!(seen.into_iter().eq(0..750) && pages > 5);
}
