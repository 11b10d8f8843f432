//! A team server under edits that race, a stolen account, a second replica and a new key.

use std::thread;

use rig::http::send;
use rig::{MockHttpServer, PASSWORD, RunExt, Server, WebSession, World};
use serde_json::json;

#[test]
fn of_two_edits_from_the_same_page_only_one_is_saved() {
    let server = Server::start();
    let ana = World::with_local_store();
    let browser = server.add_member("ana", &ana);
    let note = ana.run_ok("cyborgy memory add note --scope user");
    ana.run_ok("cyborgy roles create r");
    ana.run_ok("cybo init --name Atlas");
    ana.run_ok("cyborgy cybo import");
    for (path, fields) in [
        ("/roles/r", "do=save&instructions="),
        ("/cybos/atlas", "do=save&name=Atlas&soul="),
        ("/memory?workspace=web:none", &format!("do=edit&id={note}&text=note&tags=")),
    ] {
        let url = format!("{}{path}", server.url);
        for round in 0..20 {
            let page = browser.send("GET", &url, "");
            let form = format!(
                "proof={}&basis={}&{fields}",
                page.form_field("proof"),
                page.form_field("basis")
            );
            let save = |edit| browser.send("POST", &url, &format!("{form}v{round}{edit}")).status;
            let mut statuses = thread::scope(|scope| {
                ["a", "b"]
                    .map(|edit| scope.spawn(move || save(edit)))
                    .map(|saving| saving.join().unwrap())
            });
            statuses.sort_unstable();
            assert_eq!(statuses, [303, 409], "{path}");
        }
    }
}

#[test]
fn a_reset_cancels_the_prompts_that_wait() {
    let server = Server::start();
    let mut world = server.new_client("stolen --full");
    let worker = world.start_worker("");
    world.run_ok("cyborgy sessions start --agent mock --wait first");
    let id = world.json_column("cyborgy sessions list", "id").remove(0);
    drop(worker);
    world.run_ok(&format!("cyborgy sessions send {id} queued"));

    server.world.run_ok("cyborgy users reset owner --direct");
    world.set_env("CYBORGY_TOKEN", server.create_token("new --full"));
    let _worker = world.start_worker("");
    assert_eq!(
        world.event_values(&id, "turn_ended", "/outcome/status"),
        ["completed", "cancelled"]
    );
}

#[test]
fn a_reset_ends_the_password_and_every_token_at_once() {
    let server = Server::start();
    let ana = World::with_local_store();
    let browser = server.add_member("ana", &ana);
    let token = ana.run_ok("cyborgy tokens create stolen --full");
    let backup = server.world.run_ok("cyborgy export --direct");
    let sign_in = || {
        send(
            "POST",
            &format!("{}/sign-in", server.url),
            &[],
            &format!("name=ana&password={PASSWORD}&next=/"),
        )
        .status
    };
    assert_eq!(sign_in(), 303);

    let link = server.world.run_ok("cyborgy users reset ana --direct");
    server
        .world
        .command_line("cyborgy import - --direct")
        .run_with_input(backup.as_bytes())
        .assert_success();
    assert_eq!(sign_in(), 401);
    assert_eq!(server.post_op(&token, "sessions/list", json!({"limit": 1})).status, 401);
    assert_eq!(browser.send("GET", &format!("{}/tokens", server.url), "").status, 401);
    ana.run("cyborgy whoami").assert_failure(1, "revoked");
    WebSession::accept_invite(&link);
    assert_eq!(sign_in(), 303);
}

#[test]
fn a_release_is_withdrawn_only_on_request() {
    let mut server = Server::start();
    let token = server.create_token("worker --full");
    let variables = [
        ("LATEST_VERSION", "7.0.0"),
        ("ARTIFACT_URL", "https://example.com/cyborgy-7.0.0-x86_64-unknown-linux-musl.tar.gz"),
        ("ARTIFACT_SHA256", &"0".repeat(64)),
        ("ARTIFACT_INDEX_URL", "https://example.com/SHA256SUMS"),
    ];
    let restart = |server: &mut Server, options: &str| {
        server.kill();
        server.restart_with(options);
        server.post_op(&token, "release/await", json!({"waits": false})).json()["version"].take()
    };
    for (name, value) in variables {
        server.world.set_env(&format!("CYBORGY_CLI_{name}"), value);
    }
    assert_eq!(restart(&mut server, ""), "7.0.0");
    for (name, _) in variables {
        server.world.unset_env(&format!("CYBORGY_CLI_{name}"));
    }
    assert_eq!(restart(&mut server, ""), "7.0.0");
    assert_eq!(restart(&mut server, "--withdraw-release"), json!(null));
}

#[test]
fn a_new_key_goes_where_the_old_one_went() {
    let [ours, documents] = [(); 2]
        .map(|()| MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", "{}")));
    let world = World::new();
    let document = json!({"openapi": "3.1.0", "servers": [{"url": documents.url()}], "paths": {"/pets": {"get": {}}}});
    world.write("app/api.json", document.to_string());
    let add = "add pets --spec api.json --secret-stdin";
    for (line, key) in [
        (&*format!("{add} --base-url {} --header X-Key", ours.url()), "first"),
        (&format!("{add} --force"), "second"),
        ("set-key pets", "third"),
    ] {
        world
            .command_line(&format!("cyborgy apis {line}"))
            .run_with_input(key.as_bytes())
            .assert_success();
        world.run_ok("cyborgy apis call pets get_pets");
        assert!(documents.take_requests().is_empty(), "{line}");
        assert!(ours.take_requests()[0].contains(&format!("x-key: {key}")), "{line}");
    }
}
