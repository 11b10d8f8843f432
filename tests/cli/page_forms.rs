//! Tests what the web app's forms change, also when they are sent twice or from a stale page.

use rig::http::send;
use rig::{PASSWORD, Server, WebSession};

use crate::pages::{add_member, sign_in_as_owner};

const WORKSPACE: &str = "example.com/acme/app";

/// Posts a form twice, as a double tap does. Both must succeed.
#[track_caller]
fn post_twice(browser: &WebSession, server: &Server, path: &str, form: &str) {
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
    assert_eq!(change("a-wrong-guess").status, 401);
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
