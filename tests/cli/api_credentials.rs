//! Tests each way in which an API's credential is sent, and that the caller never sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rig::{MockHttpServer, RunExt, World};
use serde_json::{Value, json};

use crate::apis::{register, start_echo_api};

/// A text that is in every secret here, and that survives being escaped.
const MARK: &str = "5ecret";
/// `ana:5ecret/pa55+word` in base64.
const BASIC_LOGIN: &str = "YW5hOjVlY3JldC9wYTU1K3dvcmQ=";

fn document_with(scheme: &Value) -> Value {
    let key_as_input = json!({"name": scheme["name"], "in": scheme["in"], "required": true});
    let parameters = if scheme["in"].is_null() { json!([]) } else { json!([key_as_input]) };
    json!({
        "components": {"securitySchemes": {"main": scheme}},
        "security": [{"main": ["read"]}],
        "paths": {"/{name}": {"parameters": parameters, "get": {"operationId": "get"}, "post": {"operationId": "post"}}},
    })
}

fn assert_not_stored(world: &World) {
    for (path, bytes) in rig::snapshot_tree(&world.path("home")) {
        assert!(!String::from_utf8_lossy(&bytes).contains(MARK), "{}", path.display());
    }
}

#[test]
fn each_scheme_sends_the_key_where_the_document_says_and_nowhere_else() {
    let key = "5ecret/key+1";
    let api_key = |place: &str| json!({"type": "apiKey", "in": place, "name": "X-Key"});
    for (scheme, typed, listed, sent) in [
        (
            json!({"type": "http", "scheme": "bearer"}),
            "Bearer 5ecret/key+1",
            "bearer",
            "n: Bearer 5e",
        ),
        (json!({"type": "http", "scheme": "basic"}), "ana:5ecret/pa55+word", "basic", BASIC_LOGIN),
        (api_key("header"), key, "header:X-Key", "x-key: 5ecret/key+1\r"),
        (api_key("query"), key, "query:X-Key", "?X-Key=5ecret%2Fkey%2B1 HTTP"),
        (api_key("cookie"), key, "cookie:X-Key", "cookie: X-Key=5ecret/key+1\r"),
    ] {
        let other_origin = start_echo_api();
        let other_url = other_origin.url();
        let api = MockHttpServer::start(move |request, stream| {
            let target = request.split(' ').nth(1).unwrap();
            let status = match target.split('?').next().unwrap() {
                "/away" => format!("302 Found\r\nLocation: {other_url}{target}"),
                "/moved" => "302 Found\r\nLocation: /here".to_owned(),
                "/broken" => return Ok(()),
                _ => format!("200 OK\r\nLink: <{target}>; rel=last"),
            };
            MockHttpServer::reply(stream, &status, &json!(request).to_string())
        });
        let world = World::new();
        register(&world, &document_with(&scheme), &api, typed);
        assert_eq!(world.json_column("cyborgy apis list", "auth"), [listed]);

        for (name, exit_code) in [("here", 0), ("moved", 0), ("away", 1), ("broken", 1)] {
            let output =
                world.run(&format!(r#"cyborgy apis call x get '{{"name": "{name}"}}' --json"#));
            let shown = output.stdout + &output.stderr;
            assert_eq!(output.status.code(), Some(exit_code), "{shown}");
            assert!(!shown.contains(MARK) && !shown.contains(&BASIC_LOGIN[..12]), "{shown}");
            let requests = api.take_requests();
            assert!(!requests.is_empty());
            for request in requests {
                assert_eq!(request.matches(sent).count(), 1, "{request}");
                assert!(request.matches(MARK).count() <= 1, "{request}");
            }
        }
        assert!(other_origin.take_requests().is_empty());
        assert_not_stored(&world);
    }
}

#[test]
fn an_oauth_token_is_fetched_once_shared_and_renewed() {
    let issued_count = Arc::new(AtomicUsize::new(0));
    let token_server = MockHttpServer::start({
        let issued_count = issued_count.clone();
        // Like many real servers, this one takes the client's secret only as a field of the form.
        move |request, stream| {
            if !request.contains("client_secret=5ecret-") {
                let error = json!({"error": "invalid_client", "error_description": request});
                return MockHttpServer::reply(stream, "401 No", &error.to_string());
            }
            let number = issued_count.fetch_add(1, Ordering::SeqCst) + 1;
            let seconds = if request.contains("5ecret-brief") { 0 } else { 3600 };
            let token =
                json!({"access_token": format!("5ecret-token-{number}"), "expires_in": seconds});
            MockHttpServer::reply(stream, "200 OK", &token.to_string())
        }
    });
    let api = MockHttpServer::start({
        let issued_count = issued_count.clone();
        move |request, stream| {
            let token = format!("Bearer 5ecret-token-{}\r", issued_count.load(Ordering::SeqCst));
            let status = if request.contains(&token) { "200 OK" } else { "401 No" };
            MockHttpServer::reply(stream, status, &json!(request).to_string())
        }
    });
    let world = World::new();
    let flow = json!({"tokenUrl": format!("{}/token", token_server.url())});
    let scheme = json!({"type": "oauth2", "flows": {"clientCredentials": flow}});
    let added = register(&world, &document_with(&scheme), &api, "client:5ecret-lasting");
    assert!(added.stderr.contains(&format!("as ID:SECRET to {}/token", token_server.url())));
    let call = r#"cyborgy apis call x post '{"name": "a"}'"#;
    let issued_after_call = || {
        assert!(world.run_ok(call).contains("Bearer [hidden]"));
        issued_count.load(Ordering::SeqCst)
    };

    assert_eq!([issued_after_call(), issued_after_call()], [1, 1]);
    assert!(token_server.take_requests()[0].ends_with("grant_type=client_credentials&scope=read"));
    // The server revokes the token before it has expired.
    issued_count.fetch_add(1, Ordering::SeqCst);
    assert_eq!(issued_after_call(), 3);
    assert!(!api.take_requests().concat().contains("5ecret-lasting"));

    let set_key =
        |key: &str| world.command_line("cyborgy apis set-key x").run_with_input(key.as_bytes());
    set_key("5ecret-with-no-id").assert_failure(1, "ID:SECRET");
    set_key("client:5ecret-brief").assert_success();
    assert_eq!([issued_after_call(), issued_after_call()], [4, 5]);
    assert_eq!(api.take_requests().len(), 2);

    set_key("client:wrong-5ecret").assert_success();
    let refused = world.run(call).assert_failure(1, "gave no OAuth token (401: invalid_client");
    assert!(!refused.stderr.contains(MARK));
    assert_not_stored(&world);

    // A new document cannot have the stored secret sent to another token server.
    let elsewhere =
        "cyborgy apis add x --spec api.json --force --auth oauth:https://other.example/t";
    world.run(elsewhere).assert_failure(1, "for another address or scheme");
    let plain =
        "cyborgy apis add y --spec api.json --secret-stdin --auth oauth:http://other.example/t";
    world.command_line(plain).run_with_input(b"a:b").assert_failure(1, "in plain HTTP");
}
