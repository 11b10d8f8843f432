//! Sessions through a server that goes away, and what an agent's token can do there.

use std::process::Stdio;

use rig::{RunExt, Server, World, eventually};
use serde_json::json;

use crate::sessions::has_agent;

fn client_of(server: &Server) -> World {
    server.new_client("worker --full").with_scripted_claude()
}

#[test]
fn every_event_arrives_once_and_in_order_across_a_killed_server() {
    let mut server = Server::start();
    let world = client_of(&server);
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude COUNT");
    let seen = std::fs::File::create(world.path("seen")).unwrap();
    let mut reader = world
        .command_line(&format!("cyborgy sessions attach {id}"))
        .stdout(seen)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    assert!(eventually(|| world.read("seen").ends_with("10,")));

    // Some requests are then lost on their way, and the rest find nobody.
    server.signal("STOP");
    world.write("home/more", "");
    assert!(eventually(|| world.path("home/sixty").exists()));
    server.kill();
    world.write("home/rest", "");
    server.restart();

    let all: String = (1..=100).map(|number| format!("{number},")).collect();
    assert!(reader.wait().unwrap().success());
    assert_eq!(
        (world.read("seen").trim_end(), &*world.event_values(&id, "text", "/text").concat()),
        (&*all, &*all)
    );
    let numbers =
        Vec::from_iter(world.events(&id).iter().map(|event| event["number"].as_u64().unwrap()));
    assert!(numbers.iter().copied().eq(1..=numbers.len() as u64));
}

#[test]
fn an_agent_waits_while_the_buffer_is_full_and_nothing_is_lost() {
    let mut server = Server::start();
    let world = client_of(&server);
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude FLOOD");
    world.wait_for_session(&id, |session| session["conversation"].is_object());
    server.kill();
    world.write("home/more", "");
    let flooded = || {
        std::fs::read_to_string(world.path("home/flooded"))
            .unwrap_or_default()
            .trim()
            .parse()
            .unwrap_or(0)
    };
    assert!(eventually(|| flooded() > 160));
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert!(flooded() < 180, "16 MiB hold 167 pieces, and it wrote {}", flooded());
    server.restart();
    assert_eq!(
        world.run_ok(&format!("cyborgy sessions attach {id}")).len(),
        "Flooding.".len() + 40_000_000
    );
}

#[test]
fn a_worker_that_cannot_renew_stops_its_agent_and_carries_on_later() {
    let mut server = Server::start();
    let world = client_of(&server);
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 6");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude HANG");
    assert!(eventually(|| has_agent(&world)));
    server.kill();
    assert!(eventually(|| !has_agent(&world)));
    assert_eq!(world.run_json("cyborgy worker status")["status"], "disconnected");

    server.restart();
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(
        world.event_values(&id, "turn_ended", "/outcome/status"),
        ["interrupted", "completed"]
    );
}

#[test]
fn an_agents_token_reaches_its_session_and_role_and_ends_with_its_turn() {
    let server = Server::start();
    let world = client_of(&server);
    for line in ["roles create r", "roles create admin", "memory add personal --scope user"] {
        world.run_ok(&format!("cyborgy {line}"));
    }
    let _worker = world.start_worker("");
    let other = world.run_ok("cyborgy sessions start --agent mock other");
    let id = world.run_ok("cyborgy sessions start --agent claude --role r ASK");
    let request =
        world.wait_for_session(&id, |session| session["status"] == "waiting")["approvals"][0]["id"]
            .clone();

    assert_eq!(world.read("home/probe"), "probed \n");
    let token = world.read("home/token");
    let as_agent = |line: &str| {
        world.command_line(&format!("cyborgy {line}")).env("CYBORGY_TOKEN", &token).run()
    };
    assert!(as_agent("memory list").assert_success().stdout.contains("personal"));
    for line in ["sessions list", "sessions start --agent mock x", "worker list", "tokens create t"]
    {
        as_agent(line).assert_failure(1, "this token cannot manage");
    }
    as_agent("--role admin workspace show").assert_failure(1, "limited to the role `r`");
    as_agent("roles edit r --instructions x").assert_failure(1, "would reach beyond it");
    let post = |name: &str, op| server.post_op(&token, &format!("sessions/{name}"), op).status;
    let events =
        |session: &str| post("events", json!({"session": session, "after": 0, "long_poll": false}));
    let forged = json!({
        "lease": {"session": id, "epoch": 1, "key": ""},
        "offset": 0,
        "events": [{"type": "decision", "id": request, "is_allowed": true}],
    });
    assert_eq!(post("decide", json!({"session": id, "request": request, "is_allowed": true})), 403);
    assert_eq!([post("record", forged), events(&id), events(&other)], [409, 200, 404]);

    world.run_ok(&format!("cyborgy sessions deny {id}"));
    assert_eq!(world.event_values(&id, "text", "/text"), ["It was denied."]);
    as_agent("memory list").assert_failure(1, "does not know this token");
    assert!(
        !(server.log() + &world.run_ok("cyborgy worker logs") + &world.run_ok("cyborgy export"))
            .contains(&token)
    );
}

#[test]
fn a_newer_registration_fences_a_worker_until_it_is_restarted() {
    let server = Server::start();
    let world = client_of(&server);
    let mut first = world
        .command_line("cyborgy worker start --foreground")
        .stderr(std::fs::File::create(world.path("log")).unwrap())
        .spawn()
        .unwrap();
    assert!(eventually(|| world.read("log").contains("registered")));
    let id = world.run_ok("cyborgy sessions start --agent claude HANG");
    assert!(eventually(|| has_agent(&world)));

    // As a clone of this machine would.
    let (running, mut place) = (
        world.run_json("cyborgy worker status")["running"].take(),
        world.session(&id)["worker"].take(),
    );
    place["name"] = "clone".into();
    let op = json!({
        "info": place,
        "capabilities": {"version": "1", "agents": []},
        "instance": id,
        "lease_seconds": 60,
    });
    assert_eq!(
        server.post_op(&server.create_token("clone --full"), "workers/register", op).status,
        200
    );
    assert_eq!((first.wait().unwrap().code(), world.processes()), (Some(78), Vec::new()));

    world.run_ok("cyborgy worker stop");
    world
        .run("cyborgy worker start")
        .assert_failure(1, "fenced: `clone` registered with this worker's identity");
    world.run("cyborgy worker start --foreground").assert_failure(78, "as generation 2");
    let status: serde_json::Value = serde_json::from_str(
        &world.run("cyborgy worker status --json").assert_failure(1, "lifts the fence").stdout,
    )
    .unwrap();
    assert_eq!(
        [&status["status"], &status["fence"]["pid"], &status["fence"]["runtime"]],
        [&json!("fenced"), &running["pid"], &running["program"]]
    );
    assert_eq!(world.run_json("cyborgy worker restart")["generation"], 3);
    let _worker = world.start_worker("");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(
        world.event_values(&id, "turn_ended", "/outcome/status"),
        ["interrupted", "completed"]
    );
}

#[test]
fn a_transcript_stands_in_only_for_a_history_that_cannot_be_read() {
    let world = World::with_local_store().with_scripted_claude();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude first");
    world.events(&id);
    crate::dump::execute_sql(&world, "UPDATE events SET event = '{' WHERE number = 1");
    let ran =
        world.run(&format!("cyborgy sessions send {id} --agent mock --wait next")).assert_success();
    assert!(
        ran.stderr.contains("event 1 of session")
            && ran.stdout.contains("[WORLD]/home/.claude/projects/p/c"),
        "{ran}"
    );
    world
        .run(&format!("cyborgy sessions send {id} --agent claude --wait next"))
        .assert_failure(1, "the history cannot be read");
}

#[test]
fn a_restored_session_runs_nothing_again_and_can_go_on() {
    let (world, restored) =
        (World::with_local_store().with_scripted_claude(), World::with_local_store());
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude HANG");
    world.wait_for_session(&id, |session| session["conversation"].is_object());
    world.run_ok(&format!("cyborgy sessions send {id} waits"));
    restored
        .command_line("cyborgy import -")
        .run_with_input(world.run_ok("cyborgy export").as_bytes())
        .assert_success();

    let _worker = restored.start_worker("--name new");
    assert_eq!(
        restored.event_values(&id, "turn_ended", "/outcome/status"),
        ["interrupted", "cancelled"]
    );
    restored
        .run(&format!("cyborgy sessions send {id} --agent mock next"))
        .assert_failure(1, "name one with `--worker`");
    assert!(
        restored
            .run_ok(&format!("cyborgy sessions send {id} --agent mock --worker new --wait next"))
            .contains("Hanging.")
    );

    world.run_ok(&format!("cyborgy sessions stop {id}"));
    let again = restored
        .command_line("cyborgy import -")
        .run_with_input(world.run_ok("cyborgy export").as_bytes());
    assert!(again.stderr.contains(&format!("a different session {id}")), "{again}");
}

#[test]
fn a_worker_that_is_started_again_keeps_its_store_and_takes_no_identity_back() {
    let (server, mut world) = (Server::start(), World::with_local_store());
    let worker = world.start_worker("");
    let pid = world.run_json("cyborgy worker status")["running"]["pid"].as_u64().unwrap();
    world.run_ok(&format!("cyborgy config set-url {}", server.url));
    world.signal("KILL", pid);
    let log = || {
        rig::snapshot_tree(&world.path("home/.cyborgy/launcher"))
            .into_values()
            .flatten()
            .collect::<Vec<_>>()
    };
    assert!(eventually(|| String::from_utf8_lossy(&log()).contains("generation 2")));
    world.write("home/.cyborgy/config.toml", "");
    drop(worker);

    let token = server.create_token("worker --full");
    world.set_env("CYBORGY_API_URL", &server.url);
    world.set_env("CYBORGY_TOKEN", &token);
    let worker = world.start_worker("");
    let place = world.run_json("cyborgy worker list")[0].take();
    worker.signal("STOP");
    let op =
        json!({"info": place, "capabilities": place, "instance": place["id"], "lease_seconds": 60});
    assert_eq!(server.post_op(&token, "workers/register", op).status, 200);
    worker.signal("KILL");
    assert!(eventually(|| world.processes().is_empty()));
    world.run("cyborgy worker start").assert_failure(1, "as generation 2");
}

#[test]
fn a_worker_keeps_the_servers_secrets_from_its_agents() {
    let server = Server::start();
    let mut world = server.new_client("worker --full");
    world.set_env("CYBORGY_SECRET_KEY", "THE_SECRET");
    world.set_env("CYBORGY_DATABASE_URL", "postgres://app:THE_SECRET@db/app");
    world.install_script("claude", "env >>~/variables; exit 1");
    let _worker = world.start_worker("");
    world.run("cyborgy sessions start --agent claude --wait hello").assert_failure(1, "exited");
    let variables = world.read("home/variables");
    assert!(variables.contains("CYBORGY_SESSION=") && !variables.contains("THE_SECRET"));
}
