//! Tests what the web app's forms change, also when they are sent twice or from a stale page.

use rig::http::send;
use rig::{MockHttpServer, PASSWORD, RunExt, Server, WebSession};

use crate::pages::{add_member, sign_in_as_owner};

const WORKSPACE: &str = "example.com/acme/app";

/// Posts a form twice, as a double tap does. Both must succeed.
#[track_caller]
pub fn post_twice(browser: &WebSession, server: &Server, path: &str, form: &str) {
    for _ in 0..2 {
        let response = browser.post(server, path, form);
        assert_eq!(response.status, 303, "{form}: {}", response.body);
    }
}

#[test]
fn a_projects_page_sets_its_role_skills_and_sharing() {
    let server = Server::start();
    let (mut world, browser) = add_member(&server, "ana");
    world.write_skill("ship", "Ships.");
    world.run_ok("cyborgy skills install ../ship");
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    world.run_ok("cyborgy roles create reviewer");
    let path = format!("/project?id={WORKSPACE}");
    for form in ["do=assign&role=reviewer", "do=enable&skill=ship", "do=share"] {
        post_twice(&browser, &server, &path, form);
    }

    let shown = world.run_ok("cyborgy workspace show");
    assert!(["reviewer", "ship", "ana"].iter().all(|word| shown.contains(word)), "{shown}");
    assert!(browser.page(&server, "/projects").contains(WORKSPACE));
    assert!(browser.page(&server, "/memory").contains("shared with every user"));
    assert!(browser.page(&server, "/roles/reviewer").contains("used by 1 project"));
    post_twice(&browser, &server, &path, "do=unshare");
    assert!(browser.page(&server, &path).contains("are private"));
}

#[test]
fn any_forgotten_note_is_restored_and_a_notes_scope_is_changed() {
    let server = Server::start();
    let (mut world, browser) = add_member(&server, "ana");
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    let ids = ["FIRST", "SECOND"].map(|text| world.run_ok(&format!("cyborgy memory add {text}")));
    for id in &ids {
        world.run_ok(&format!("cyborgy memory forget {id}"));
    }
    let path = format!("/memory?workspace={WORKSPACE}");
    assert!(browser.page(&server, &format!("{path}&forgotten=true")).contains("FIRST"));
    browser.post(&server, &path, &format!("do=restore&id={}", ids[0]));
    post_twice(
        &browser,
        &server,
        &path,
        &format!("do=edit&id={}&text=FIRST&everywhere=on", ids[0]),
    );
    assert_eq!(world.json_column("cyborgy memory list", "scope"), ["user"]);
}

#[test]
fn a_stale_page_does_not_undo_a_users_removal() {
    let server = Server::start();
    let owner = sign_in_as_owner(&server);
    add_member(&server, "ana");
    owner.post(&server, "/users", "do=remove&name=ana");
    assert_eq!(owner.post(&server, "/users", "do=reset&name=ana").status, 409);
    assert!(owner.page(&server, "/users").contains("Let back in"));
    assert_eq!(owner.post(&server, "/users", "do=reinstate&name=ana").status, 200);
}

#[test]
fn a_new_password_needs_the_old_one_and_signs_out_other_browsers() {
    let server = Server::start();
    let (world, laptop) = add_member(&server, "ana");
    let sign_in = |password: &str| {
        let headers =
            [("User-Agent", "Mozilla/5.0 (iPhone; like Mac OS X) Version/18 Safari/604.1")];
        send(
            "POST",
            &format!("{}/sign-in", server.url),
            &headers,
            &format!("name=ana&password={password}"),
        )
    };
    let phone = WebSession::from_login_response(&sign_in(PASSWORD));
    assert!(laptop.page(&server, "/tokens").contains("Safari on iPhone"));

    let change = |old: &str| {
        laptop.post(
            &server,
            "/account",
            &format!("do=password&old_password={old}&new_password=another-long-one"),
        )
    };
    assert_eq!(change("a-wrong-guess").status, 409);
    let laptop = WebSession::from_login_response(&change(PASSWORD));
    assert!(!laptop.page(&server, "/tokens").contains("Safari on iPhone"));
    assert_eq!(phone.send("GET", &format!("{}/tokens", server.url), "").status, 401);
    assert_eq!([PASSWORD, "another-long-one"].map(|password| sign_in(password).status), [401, 303]);
    world.run_ok("cyborgy sessions list");
}

#[test]
fn sessions_are_removed_in_bulk_and_a_dead_worker_is_removed() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let worker = world.start_worker("--name desk");
    let start = |prompt: &str, status: &str| {
        let id = world.run_ok(&format!("cyborgy sessions start --agent claude {prompt}"));
        world.wait_for_session(&id, |session| session["status"] == status);
        id
    };
    let ids = [start("ASK", "waiting"), start("One", "idle"), start("Two", "idle")];
    let form = ids.each_ref().map(|id| format!("session={id}")).join("&");
    for _ in 0..2 {
        assert!(browser.post(&server, "/", &form).body.contains("“ASK” is kept"));
    }
    assert_eq!(world.json_column("cyborgy sessions list", "id"), ids[..1]);

    world.run("cyborgy worker remove desk").assert_failure(1, "is running");
    drop(worker);
    post_twice(&browser, &server, "/workers", "do=remove&worker=desk");
    assert!(world.json_column("cyborgy worker list", "name").is_empty());
}

#[test]
fn a_password_is_changed_in_the_cli() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let change =
        |input: &str| world.command_line("cyborgy users password").run_with_input(input.as_bytes());
    change("a-wrong-guess\nanother-long-one\n").assert_failure(1, "current password is wrong");
    change(PASSWORD).assert_failure(2, "two lines");
    change(&format!("{PASSWORD}\r\nanother-long-one\r\n")).assert_success();
    assert_eq!(browser.send("GET", &format!("{}/tokens", server.url), "").status, 401);

    let mut terminal = world.spawn_terminal("cyborgy users password");
    terminal.wait_and_type("Current password", "another-long-one\n");
    terminal.wait_and_type("New password", "a-third-long-one\n");
    terminal.wait_and_type("again", "a-third-long-one\n");
    terminal.wait_for("Changed your password");
    let form = "name=ana&password=a-third-long-one";
    assert_eq!(send("POST", &format!("{}/sign-in", server.url), &[], form).status, 303);
}

#[test]
fn a_second_tap_on_a_password_link_leads_to_signing_in() {
    let server = Server::start();
    let link = server.world.run_ok("cyborgy users invite ana");
    WebSession::accept_invite(&link);
    let page = send("POST", &link, &[], &format!("password={PASSWORD}")).body;
    assert!(page.contains("sign in with it") && page.contains("action=\"/sign-in\""), "{page}");
}

#[test]
fn a_mistyped_folder_is_an_error_on_the_form_and_a_sent_form_starts_one_session() {
    let server = Server::start();
    let (world, browser) = add_member(&server, "ana");
    let _worker = world.start_worker("");
    let worker_id = world.json_column("cyborgy worker list", "id").remove(0);
    let form = |fields: &str| format!("idempotency_key=1&agent=mock&worker={worker_id}&{fields}");
    for (fields, status, cause) in [
        ("prompt=Go&folder=mistyped", 404, "has no folder"),
        ("prompt=Go&worktree=on", 400, "not in a Git repository"),
        ("prompt=Go&no_sandbox=on", 400, "has no sandbox to change"),
        ("prompt=Go&max_cost=lots", 400, "dollars"),
    ] {
        let response = browser.post(&server, "/sessions/new", &form(fields));
        assert_eq!(response.status, status, "{}", response.body);
        assert!(
            response.body.contains(cause) && !response.body.contains("--"),
            "{}",
            response.body
        );
    }
    assert!(world.json_column("cyborgy sessions list", "id").is_empty());

    // A page that the browser has kept sends its old key with a new prompt.
    post_twice(&browser, &server, "/sessions/new", &form("prompt=One&max_tokens=2M"));
    post_twice(&browser, &server, "/sessions/new", &form("prompt=Two"));
    let mut titles = world.json_column("cyborgy sessions list", "title");
    titles.sort();
    assert_eq!(titles, ["One", "Two"]);
    assert!(world.run_ok("cyborgy sessions list --json").contains("2000000"));
}

#[test]
fn an_api_is_uploaded_and_its_key_is_replaced() {
    let server = Server::start();
    let owner = sign_in_as_owner(&server);
    let (_, member) = add_member(&server, "ana");
    let api = MockHttpServer::start(|_, stream| {
        MockHttpServer::reply(stream, "302 Found\r\nLocation: /moved", "")
    });
    let upload = |browser: &WebSession, document: &str| {
        let fields = [
            ("name", "billing"),
            ("base_url", &api.url()),
            ("auth", "bearer"),
            ("secret", "first-credential"),
        ];
        browser.upload(&server, "/add-api", &fields, ["document", "billing.yaml", document])
    };
    // The comment makes the document larger than any other form may be.
    let comment = "# padding\r\n".repeat(500_000);
    let document =
        format!("\u{feff}openapi: 3.1.0\r\n{comment}paths: {{/invoices: {{get: {{}}}}}}");
    assert_eq!(upload(&member, "openapi: 3.1.0").status, 403);
    assert_eq!(upload(&owner, "").status, 400);
    assert!(upload(&owner, &document).body.contains("Added billing"));
    assert!(owner.page(&server, "/apis/billing?q=INVOICE").contains("get_invoices"));

    assert_eq!(member.post(&server, "/apis/billing", "secret=x").status, 403);
    owner.post(&server, "/apis/billing", "secret=second-credential");
    let call = || owner.post(&server, "/apis", "do=call&name=billing&operation=get_invoices").body;
    assert!(call().contains("/moved"));
    assert!(api.take_requests()[0].contains("Bearer second-credential"));
    for _ in 0..100 {
        call();
    }
    let count_calls = |path| owner.page(&server, path).matches(">302<").count();
    assert_eq!(["/apis", "/apis?page=1"].map(count_calls), [100, 1]);
    post_twice(&owner, &server, "/apis", "do=remove&name=billing");
}

#[test]
fn a_projects_page_adds_and_removes_mcp_servers() {
    let server = Server::start();
    let (mut world, browser) = add_member(&server, "ana");
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    let path = format!("/project?id={WORKSPACE}");
    for form in [
        "do=add-server&name=files&target=serve+'my+folder'&variables=ROOT%0D%0AMODE%3Dro",
        "do=add-server&name=wiki&scope=global&target=https://wiki.example/mcp&variables=WIKI_TOKEN",
    ] {
        post_twice(&browser, &server, &path, form);
    }
    let servers = world.run_json("cyborgy mcp list");
    assert_eq!(servers[0]["args"][0], "my folder");
    assert_eq!(servers[0]["env"]["MODE"], "ro");
    assert_eq!(servers[1]["headers"]["Authorization"], "Bearer ${WIKI_TOKEN}");

    let conflict = browser.post(&server, &path, "do=add-server&name=files&target=other");
    assert!(conflict.status == 409 && !conflict.body.contains("--force"));
    post_twice(&browser, &server, &path, "do=remove-server&name=wiki&scope=global");
    assert_eq!(world.json_column("cyborgy mcp list", "name"), ["files"]);
}

#[test]
fn a_removal_that_is_sent_twice_or_by_two_users_succeeds() {
    let server = Server::start();
    let (mut world, ana) = add_member(&server, "ana");
    let (_, bo) = add_member(&server, "bo");
    world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
    world.write_skill("ship", "Ships.");
    for line in [
        "cyborgy skills install ../ship --global",
        "cyborgy skills install ../ship",
        "cyborgy roles create reviewer",
        "cybo init --name Atlas --role Planner --engine claude",
        "cyborgy cybo import",
    ] {
        world.run_ok(line);
    }
    let note = world.run_ok("cyborgy memory add Stale");
    let token = world.run_json("cyborgy tokens create ci")["id"].take();
    let memory = format!("/memory?workspace={WORKSPACE}");
    for (path, form) in [
        ("/skills/ship", "do=disable".to_owned()),
        (&format!("/project?id={WORKSPACE}"), "do=disable&skill=ship".to_owned()),
        ("/tokens", format!("do=revoke&id={}", token.as_str().unwrap())),
        (&memory, format!("do=forget&id={note}")),
        (&memory, format!("do=restore&id={note}")),
        (&memory, format!("do=purge&id={note}")),
        ("/account", "do=off".to_owned()),
        ("/account", "do=retention&days=30".to_owned()),
    ] {
        post_twice(&ana, &server, path, &form);
    }
    for path in ["/skills/ship", "/roles/reviewer", "/cybos/atlas"] {
        let statuses = std::thread::scope(|scope| {
            let first = scope.spawn(|| ana.post(&server, path, "do=delete").status);
            let second = bo.post(&server, path, "do=delete").status;
            [first.join().unwrap(), second]
        });
        assert_eq!(statuses, [303, 303], "{path}");
        assert_eq!(ana.send("GET", &format!("{}{path}", server.url), "").status, 404);
    }
}
