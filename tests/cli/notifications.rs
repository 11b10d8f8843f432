//! Tests notifications, against stand-ins for ntfy, Slack and a plain webhook.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use rig::{MockHttpServer, Server, World, eventually};
use serde_json::{Value, json};

use crate::pages::add_member;
use crate::pipelines::{ONE_STAGE, pipeline_world};

/// Starts a webhook that fails its first `failure_count` requests.
fn start_webhook(failure_count: usize) -> MockHttpServer {
    let count = AtomicUsize::new(0);
    MockHttpServer::start(move |_, stream| {
        let is_down = count.fetch_add(1, Ordering::SeqCst) < failure_count;
        MockHttpServer::reply(stream, if is_down { "503 Down" } else { "200 OK" }, "")
    })
}

/// Waits for `count` requests, and returns their JSON bodies.
fn take_bodies(webhook: &MockHttpServer, count: usize) -> Vec<Value> {
    let requests = Mutex::new(Vec::new());
    assert!(eventually(|| {
        let mut requests = requests.lock().unwrap();
        requests.extend(webhook.take_requests());
        requests.len() >= count
    }));
    let parse =
        |request: &String| serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap();
    requests.into_inner().unwrap().iter().map(parse).collect()
}

#[test]
fn a_user_is_told_once_of_each_thing_also_after_a_failure_and_a_restart() {
    let mut server = Server::start();
    let world = server.new_client("laptop --full").with_scripted_claude();
    let webhook = start_webhook(1);
    world.run_ok(&format!("cyborgy notify set --webhook {}/SECRET_PATH", webhook.url()));
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");

    let bodies = take_bodies(&webhook, 2);
    let url = format!("{}/sessions/{id}", server.url);
    let expected = json!({"id": bodies[0]["id"], "session": id, "title": "ASK", "status": "needs you", "url": url});
    assert_eq!(bodies, [expected.clone(), expected]);
    assert!(eventually(|| world.run_json("cyborgy notify show")["last_error"].is_null()));

    server.kill();
    server.restart();
    world.run_ok(&format!("cyborgy sessions approve {id}"));
    let statuses =
        || Vec::from_iter(take_bodies(&webhook, 1).iter().map(|body| body["status"].clone()));
    assert_eq!(statuses(), ["finished"]);
    world.run(&format!("cyborgy sessions send {id} --wait LIMIT")).assert_failure(75, "limit");
    assert_eq!(statuses(), ["usage limit"]);
    for text in [server.log(), world.run_ok("cyborgy notify show"), world.run_ok("cyborgy export")]
    {
        assert!(!text.contains("SECRET_PATH"), "{text}");
    }
}

#[test]
fn each_service_gets_its_own_form_and_a_title_stays_text() {
    let world = World::new();
    world.run("cyborgy notify test").assert_failure(1, "not set up");
    let webhook = start_webhook(1);
    world.run_ok(&format!("cyborgy notify set --ntfy {}/topic", webhook.url()));
    world.run("cyborgy notify test").assert_failure(1, "answered 503");
    assert!(world.run_ok("cyborgy notify show").contains("The last one failed"));
    world.run_ok("cyborgy notify test");
    let request = webhook.take_requests().remove(1);
    assert!(request.starts_with("POST /topic?title=Cyborgy%3A+test "), "{request}");

    world.run_ok(&format!("cyborgy notify set --slack {}", webhook.url()));
    let _worker = world.start_worker("");
    world.run_ok("cyborgy sessions start --agent mock '<!channel> & co'");
    assert_eq!(take_bodies(&webhook, 1), [json!({"text": "&lt;!channel&gt; &amp; co: finished"})]);
}

#[test]
fn a_run_with_no_worker_or_server_notifies_by_a_command() {
    let world = pipeline_world(ONE_STAGE, "verdict A ok");
    world.install_script(
        "tell",
        r#"echo "$CYBORGY_NOTIFY_TITLE: $CYBORGY_NOTIFY_STATUS" >>"$HOME/told""#,
    );
    world.run_ok("cyborgy notify set -- tell");
    world.run_ok("cybervisor 'Do $(it)'");
    world.run_ok("cyborgy notify off");
    world.run_ok("cybervisor 'Do it again'");
    assert_eq!(world.read("home/told"), "Do $(it): finished\n");
}

#[test]
fn a_member_cannot_make_the_server_call_a_private_address_or_run_a_command() {
    let server = Server::start();
    let (member, _) = add_member(&server, "ana");
    let webhook = start_webhook(0);
    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"] {
        let line = format!("cyborgy notify set --webhook http://{host}:{}", webhook.port);
        member.run(&line).assert_failure(1, "only an owner");
    }
    member.run("cyborgy notify set -- true").assert_failure(1, "would run on the server");
    member.run("cyborgy notify test").assert_failure(1, "not set up");
}
