//! Tests a team server against racing edits, a stolen account, a restart without its release
//! settings, and a replaced API key.

use std::thread;

use rig::http::send;
use rig::{MockHttpServer, PASSWORD, RunExt, Server, WebSession, World};
use serde_json::json;

#[test]
fn only_one_of_two_concurrent_edits_from_the_same_page_is_saved() {
    const ROUND_COUNT: usize = 20;

    let server = Server::start();
    let ana = World::with_local_store();
    let browser = server.add_member("ana", &ana);
    let note_id = ana.run_ok("cyborgy memory add note --scope user");
    ana.run_ok("cyborgy roles create r");
    ana.run_ok("cybo init --name Atlas");
    ana.run_ok("cyborgy cybo import");

    // Each form ends with an empty field, to which an edit appends its own value.
    for (path, fields) in [
        ("/roles/r", "do=save&instructions="),
        ("/cybos/atlas", "do=save&name=Atlas&soul="),
        ("/memory?workspace=web:none", &format!("do=edit&id={note_id}&text=note&tags=")),
    ] {
        let url = format!("{}{path}", server.url);
        for round in 0..ROUND_COUNT {
            let page = browser.send("GET", &url, "");
            let csrf_token = page.form_field("csrf_token");
            let base_digest = page.form_field("base_digest");
            let form = format!("csrf_token={csrf_token}&base_digest={base_digest}&{fields}");
            let save = |edit| browser.send("POST", &url, &format!("{form}v{round}{edit}")).status;

            let mut statuses = thread::scope(|scope| {
                let first_save = scope.spawn(|| save("a"));
                let second_save = scope.spawn(|| save("b"));
                [first_save.join().unwrap(), second_save.join().unwrap()]
            });

            // One edit is saved and redirected, and the other is refused as a conflict.
            statuses.sort_unstable();
            assert_eq!(statuses, [303, 409], "{path}");
        }
    }
}

#[test]
fn resetting_a_user_cancels_their_queued_prompts() {
    let server = Server::start();
    let mut world = server.new_client("stolen --full");
    let worker = world.start_worker("");
    world.run_ok("cyborgy sessions start --agent mock --wait first");
    let session_id = world.json_column("cyborgy sessions list", "id").remove(0);

    // Stop the worker, so that the next prompt stays in the queue.
    drop(worker);
    world.run_ok(&format!("cyborgy sessions send {session_id} queued"));

    server.world.run_ok("cyborgy users reset owner --direct");
    world.set_env("CYBORGY_TOKEN", server.create_token("new --full"));
    let _worker = world.start_worker("");
    let turn_statuses = world.event_values(&session_id, "turn_ended", "/outcome/status");
    assert_eq!(turn_statuses, ["completed", "cancelled"]);
}

#[test]
fn a_reset_ends_the_password_and_every_token_at_once() {
    let server = Server::start();
    let ana = World::with_local_store();
    let browser = server.add_member("ana", &ana);
    let token = ana.run_ok("cyborgy tokens create stolen --full");
    let backup = server.world.run_ok("cyborgy export --direct");
    let sign_in = || {
        let url = format!("{}/sign-in", server.url);
        let form = format!("name=ana&password={PASSWORD}&next=/");
        send("POST", &url, &[], &form)
    };
    assert_eq!(sign_in().status, 303);

    let invite_link = server.world.run_ok("cyborgy users reset ana --direct");
    // Importing a backup from before the reset must not bring the old credentials back.
    server
        .world
        .command_line("cyborgy import - --direct")
        .run_with_input(backup.as_bytes())
        .assert_success();
    assert_eq!(sign_in().status, 401);
    assert_eq!(server.post_op(&token, "sessions/list", json!({"limit": 1})).status, 401);
    assert_eq!(browser.send("GET", &format!("{}/tokens", server.url), "").status, 401);
    ana.run("cyborgy whoami").assert_failure(1, "revoked");

    WebSession::accept_invite(&invite_link);
    assert_eq!(sign_in().status, 303);
}

#[test]
fn a_release_is_withdrawn_only_on_request() {
    let mut server = Server::start();
    let token = server.create_token("worker --full");
    let release_variables = [
        ("LATEST_VERSION", "7.0.0"),
        ("ARTIFACT_URL", "https://example.com/cyborgy-7.0.0-x86_64-unknown-linux-musl.tar.gz"),
        ("ARTIFACT_SHA256", &"0".repeat(64)),
        ("ARTIFACT_INDEX_URL", "https://example.com/SHA256SUMS"),
    ];
    let version_after_restart = |server: &mut Server, options: &str| {
        server.kill();
        server.restart_with(options);
        let response = server.post_op(&token, "release/await", json!({"waits": false}));
        response.json()["version"].take()
    };

    for (name, value) in release_variables {
        server.world.set_env(&format!("CYBORGY_CLI_{name}"), value);
    }
    assert_eq!(version_after_restart(&mut server, ""), "7.0.0");

    // A server that starts without the variables, as a second replica might, keeps the release.
    for (name, _) in release_variables {
        server.world.unset_env(&format!("CYBORGY_CLI_{name}"));
    }
    assert_eq!(version_after_restart(&mut server, ""), "7.0.0");
    assert_eq!(version_after_restart(&mut server, "--withdraw-release"), json!(null));
}

#[test]
fn a_new_api_key_is_sent_to_the_same_url_and_header_as_the_old_one() {
    let start_api =
        || MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "{}"));
    // The user chooses one server with `--base-url`, and the OpenAPI document names the other.
    let chosen_server = start_api();
    let documented_server = start_api();

    let world = World::new();
    let document = json!({
        "openapi": "3.1.0",
        "servers": [{"url": documented_server.url()}],
        "paths": {"/pets": {"get": {}}},
    });
    world.write("app/api.json", document.to_string());

    let add = "add pets --spec api.json --secret-stdin";
    for (args, key) in [
        (format!("{add} --base-url {} --header X-Key", chosen_server.url()), "first"),
        (format!("{add} --force"), "second"),
        ("set-key pets".to_owned(), "third"),
    ] {
        world
            .command_line(&format!("cyborgy apis {args}"))
            .run_with_input(key.as_bytes())
            .assert_success();
        world.run_ok("cyborgy apis call pets get_pets");
        assert!(documented_server.take_requests().is_empty(), "{args}");
        assert!(chosen_server.take_requests()[0].contains(&format!("x-key: {key}")), "{args}");
    }
}
