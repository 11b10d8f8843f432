//! Tests the streams on which workers and readers send their frequent ops to a server.

use std::io::{self, Write};
use std::net::TcpStream;

use rig::http::{proxy, send};
use rig::{MockHttpServer, OpStream, Server, numbers_after};
use serde_json::{Value, json};

const AWAIT_RELEASE: &str = r#"{"known": null, "waits": true}"#;
const GET_RELEASE: &str = r#"{"known": null, "waits": false}"#;

fn open_stream(server: &Server, token_options: &str) -> OpStream {
    OpStream::open(&server.url, &server.create_token(token_options)).unwrap()
}

/// Runs a turn through `url`, and returns the server's metrics.
fn run_turn_through(server: &Server, url: &str) -> String {
    let mut world = server.new_client("worker --full").with_scripted_claude();
    world.set_env("CYBORGY_API_URL", url);
    let _worker = world.start_worker("");
    let output = world.run_ok("cyborgy sessions start --agent claude --wait 'Do #a SOAK'");
    assert!(output.contains("a:1,a:2,") && output.contains("a:19,a:20,"), "{output}");
    let authorization = format!("Bearer {}", server.create_token("metrics"));
    send("GET", &format!("{}/metrics", server.url), &[("Authorization", &authorization)], "").body
}

#[test]
fn a_worker_and_a_reader_each_open_one_stream() {
    let server = Server::start();
    let metrics = run_turn_through(&server, &proxy(&[&server.url], ""));
    let stream_counts = numbers_after(&metrics, r#"{route="/api/stream",status="101"} "#);
    // The manager opens a third if the binary trusts a signing key.
    assert!(matches!(stream_counts[..], [2 | 3]), "{metrics}");
}

#[test]
fn a_proxy_that_passes_no_stream_on_still_works() {
    let server = Server::start();
    let metrics = run_turn_through(&server, &proxy(&[&server.url], "Connection: close\r\n"));
    assert!(metrics.contains(r#"{route="/api/stream",status="400"}"#), "{metrics}");
    assert!(!metrics.contains(r#"status="101""#), "{metrics}");
}

#[test]
fn a_stream_has_the_rights_of_its_token_until_that_is_revoked() {
    let server = Server::start();
    let refusal = OpStream::open(&server.url, "wrong").err().unwrap();
    assert!(refusal.to_string().starts_with("HTTP/1.1 401"));
    let refusal = open_stream(&server, "limited").call("release/await", GET_RELEASE).unwrap_err();
    assert!(refusal.to_string().contains("forbidden"));

    let mut stream = open_stream(&server, "full --full");
    assert_eq!(stream.call("release/await", GET_RELEASE).unwrap(), "null");
    server.world.run_ok("cyborgy tokens revoke full --direct");
    std::thread::sleep(std::time::Duration::from_secs(1));
    for _ in 0..2 {
        let refusal = stream.call("release/await", GET_RELEASE).unwrap_err();
        assert!(refusal.to_string().contains("unauthenticated"));
    }
}

#[test]
fn a_long_poll_that_outlasts_its_token_gets_no_output() {
    let mut server = Server::start();
    let mut stream = open_stream(&server, "full --full");
    let poll_id = stream.send("release/await", AWAIT_RELEASE).unwrap();
    assert_eq!(stream.call("release/await", GET_RELEASE).unwrap(), "null");
    server.world.run_ok("cyborgy tokens revoke full --direct");
    std::thread::sleep(std::time::Duration::from_secs(1));

    // A server that stops ends its long polls.
    server.signal("TERM");
    let response = stream.receive().unwrap();
    assert!(response.starts_with(&format!("{poll_id} error ")), "{response}");
    assert!(response.contains("unauthenticated"), "{response}");
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_long_poll_holds_up_no_other_op_and_is_answered_when_the_server_stops() {
    let mut server = Server::start();
    let mut stream = open_stream(&server, "full --full");
    let poll_id = stream.send("release/await", AWAIT_RELEASE).unwrap();
    assert_eq!(stream.call("release/await", GET_RELEASE).unwrap(), "null");

    server.signal("TERM");
    assert_eq!(stream.receive().unwrap(), format!("{poll_id} output null"));
    assert!(stream.receive().is_err());
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn what_is_large_or_rare_needs_a_request_of_its_own() {
    let server = Server::start();
    let session = server.record_session(400);
    let mut stream = open_stream(&server, "full --full");
    let read_after =
        |after| json!({"session": session, "after": after, "long_poll": true}).to_string();
    assert!(stream.call("sessions/events", &read_after(400)).is_ok());
    for (name, op) in
        [("sessions/events", &*read_after(0)), ("roles/list", "null"), ("none", "null")]
    {
        assert!(
            stream.call(name, op).unwrap_err().to_string().ends_with(" use-request "),
            "{name}"
        );
    }

    for (index, message) in ["not a message".to_owned(), "1 none ".repeat(9000)].iter().enumerate()
    {
        let mut stream = open_stream(&server, &format!("other-{index}"));
        stream.send_message(message).unwrap();
        assert!(stream.receive().is_err());
    }
}

#[test]
fn events_that_are_still_in_memory_reach_only_their_owner() {
    let server = Server::start();
    let member = rig::World::with_local_store();
    server.add_member("ana", &member);
    let members_token = member.run_ok("cyborgy tokens create own --full");
    let mut others =
        [OpStream::open(&server.url, &members_token).unwrap(), open_stream(&server, "limited")];
    let mut owner = open_stream(&server, "full --full");

    let session = server.record_session(4);
    let first_page = json!({"session": session, "after": 0, "long_poll": false});
    let page: Value =
        serde_json::from_str(&owner.call("sessions/events", &first_page.to_string()).unwrap())
            .unwrap();
    let lease = json!({"session": session, "key": format!("{:016x}", 4)});
    let record =
        json!({"lease": lease, "offset": 4, "events": [{"type": "text", "text": "PRIVATE"}]});
    let next_page = json!({
        "session": session,
        "after": page["event_count"],
        "known_revision": page["session"]["revision"],
        "long_poll": true,
    });
    owner.call("sessions/record", &record.to_string()).unwrap();
    for other in &mut others {
        let refusal = other.call("sessions/events", &next_page.to_string()).unwrap_err();
        assert!(refusal.to_string().contains("not_found"));
    }
    assert!(owner.call("sessions/events", &next_page.to_string()).unwrap().contains("PRIVATE"));
}

#[test]
fn a_proxy_that_opens_a_stream_and_then_closes_it_still_works() {
    let server = Server::start();
    let server_address = server.url.replace("http://", "");
    let proxy = MockHttpServer::start(move |request, client| {
        if request.starts_with("GET /api/stream ") {
            return client.write_all(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n");
        }
        let mut server = TcpStream::connect(&server_address)?;
        server.write_all(request.replacen("\r\n", "\r\nConnection: close\r\n", 1).as_bytes())?;
        io::copy(&mut server, client).map(drop)
    });
    run_turn_through(&server, &proxy.url());
    assert!(proxy.take_requests().iter().any(|request| request.contains("/api/stream")));
}
