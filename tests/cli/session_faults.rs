//! Tests how sessions and workers recover from faults, such as a server that becomes unavailable.
//!
//! Prompts such as `COUNT` and `HANG` select a behaviour of `tests/rig/scripted-claude`.

use std::fs::{self, File};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use rig::{RunExt, RunOutput, Server, World, eventually};
use serde_json::{Value, json};

use crate::sessions::has_hanging_agent;

/// The exit code of a worker that is fenced, because another one has registered with its identity.
const FENCED_EXIT_CODE: i32 = 78;

/// Returns a machine that has the scripted Claude Code and a full-access token for `server`.
fn worker_host(server: &Server) -> World {
    server.new_client("worker --full").with_scripted_claude()
}

/// Waits until a session has no turn left to run, and returns the status of each of its turns.
fn turn_statuses(world: &World, session_id: &str) -> Vec<String> {
    world.event_values(session_id, "turn_ended", "/outcome/status")
}

/// Exports the store of `source`, and imports it into the store of `destination`.
fn export_and_import(source: &World, destination: &World) -> RunOutput {
    let dump = source.run_ok("cyborgy export");
    destination.command_line("cyborgy import -").run_with_input(dump.as_bytes())
}

#[test]
fn every_event_arrives_once_and_in_order_across_a_killed_server() {
    let mut server = Server::start();
    let world = worker_host(&server);
    let _worker = world.start_worker("");
    // The agent counts to 100. It waits for `~/more` after 10, and for `~/rest` after 60.
    let id = world.run_ok("cyborgy sessions start --agent claude COUNT");
    let attach_stdout = File::create(world.path("seen")).unwrap();
    let mut attach = world
        .command_line(&format!("cyborgy sessions attach {id}"))
        .stdout(attach_stdout)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    assert!(eventually(|| world.read("seen").ends_with("10,")));

    // The requests that reach the paused server are lost when it is killed. Later ones cannot
    // connect until it has restarted.
    server.signal("STOP");
    world.write("home/more", "");
    assert!(eventually(|| world.path("home/sixty").exists()));
    server.kill();
    world.write("home/rest", "");
    server.restart();

    let expected_text: String = (1..=100).map(|number| format!("{number},")).collect();
    assert!(attach.wait().unwrap().success());
    assert_eq!(world.read("seen").trim_end(), expected_text);
    assert_eq!(world.event_values(&id, "text", "/text").concat(), expected_text);
    for (expected_number, event) in (1_u64..).zip(world.events(&id)) {
        assert_eq!(event["number"], expected_number);
    }
}

#[test]
fn an_agent_is_blocked_while_the_event_buffer_is_full_and_nothing_is_lost() {
    // The agent prints this many pieces of this size once `~/more` exists.
    const PIECE_COUNT: usize = 400;
    const PIECE_BYTES: usize = 100_000;

    let mut server = Server::start();
    let world = worker_host(&server);
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude FLOOD");
    world.wait_for_session(&id, |session| session["conversation"].is_object());
    server.kill();
    world.write("home/more", "");

    let pieces_written = || {
        let counter = fs::read_to_string(world.path("home/flooded")).unwrap_or_default();
        counter.trim().parse().unwrap_or(0)
    };
    assert!(eventually(|| pieces_written() > 160));
    // An agent that was not blocked would write many more pieces in this time.
    thread::sleep(Duration::from_secs(2));
    assert!(pieces_written() < 180, "16 MiB hold 167 pieces, and it wrote {}", pieces_written());

    server.restart();
    let reply = world.run_ok(&format!("cyborgy sessions attach {id}"));
    assert_eq!(reply.len(), "Flooding.".len() + PIECE_COUNT * PIECE_BYTES);
}

#[test]
fn a_worker_that_cannot_renew_its_lease_stops_its_agent_and_reconnects_later() {
    let mut server = Server::start();
    let world = worker_host(&server);
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 6");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude HANG");
    assert!(eventually(|| has_hanging_agent(&world)));

    server.kill();
    assert!(eventually(|| !has_hanging_agent(&world)));
    assert_eq!(world.run_json("cyborgy worker status")["status"], "disconnected");

    server.restart();
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(turn_statuses(&world, &id), ["interrupted", "completed"]);
}

#[test]
fn a_turn_keeps_its_lease_while_the_largest_skill_is_uploaded() {
    let server = Server::start();
    let world = worker_host(&server);
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 6");
    world.write_skill("app/ship", "Ships it.");
    for number in 1..5000 {
        world.write(&format!("app/ship/{number}"), format!("{number:08}").repeat(1280));
    }
    let _worker = world.start_worker("");
    // The agent ends its turn only when `~/more` and `~/rest` exist.
    let id = world.run_ok("cyborgy sessions start --agent claude COUNT");
    world.wait_for_session(&id, |session| session["status"] == "running");

    world.run_ok("cyborgy skills install ./ship");
    world.write("home/more", "");
    world.write("home/rest", "");
    assert_eq!(turn_statuses(&world, &id), ["completed"]);
}

#[test]
fn a_paused_worker_cannot_write_after_its_lease_expires_but_runs_the_next_turn() {
    let server = Server::start();
    let world = worker_host(&server);
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 6");
    let worker = world.start_worker("");
    // The agent counts to 10, and then waits for `~/more` before it goes on.
    let id = world.run_ok("cyborgy sessions start --agent claude COUNT");
    let bytes_before_waiting = "COUNT1,2,3,4,5,6,7,8,9,10,".len();
    world.wait_for_session(&id, |session| session["conversation"]["bytes"] == bytes_before_waiting);

    worker.signal("STOP");
    world.write("home/more", "");
    world
        .run(&format!("cyborgy sessions attach {id}"))
        .assert_failure(1, "the turn was interrupted");
    world.run_ok(&format!("cyborgy sessions send {id} again"));

    // The numbers that the agent printed while the worker was paused are not recorded.
    worker.signal("CONT");
    assert_eq!(world.event_values(&id, "text", "/text").concat(), "1,2,3,4,5,6,7,8,9,10,Done.");
    let worker_log = world.run_ok("cyborgy worker logs");
    assert!(worker_log.contains("the store refuses this write"), "{worker_log}");
}

#[test]
fn a_newer_registration_fences_a_worker_until_it_is_restarted() {
    let server = Server::start();
    let world = worker_host(&server);
    let mut foreground_worker = world
        .command_line("cyborgy worker start --foreground")
        .stderr(File::create(world.path("log")).unwrap())
        .spawn()
        .unwrap();
    assert!(eventually(|| world.read("log").contains("registered")));
    let id = world.run_ok("cyborgy sessions start --agent claude HANG");
    assert!(eventually(|| has_hanging_agent(&world)));

    // Register with the same worker identity, as a clone of this machine would.
    let original_process = world.run_json("cyborgy worker status")["running"].take();
    let mut info = world.session(&id)["worker"].take();
    info["name"] = "clone".into();
    let registration = json!({
        "info": info,
        "capabilities": {"version": "1", "agents": []},
        "instance": id,
        "lease_seconds": 60,
    });
    let clone_token = server.create_token("clone --full");
    assert_eq!(server.post_op(&clone_token, "workers/register", registration).status, 200);
    assert_eq!(foreground_worker.wait().unwrap().code(), Some(FENCED_EXIT_CODE));
    assert_eq!(world.processes(), Vec::<String>::new());

    // Stopping and starting the worker does not lift the fence.
    world.run_ok("cyborgy worker stop");
    world
        .run("cyborgy worker start")
        .assert_failure(1, "fenced: `clone` registered with this worker's identity");
    world
        .run("cyborgy worker start --foreground")
        .assert_failure(FENCED_EXIT_CODE, "as generation 2");
    let output = world.run("cyborgy worker status --json").assert_failure(1, "lifts the fence");
    let status: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(status["status"], "fenced");
    assert_eq!(status["fence"]["pid"], original_process["pid"]);
    assert_eq!(status["fence"]["runtime"], original_process["program"]);

    // `restart` lifts it, and the session can continue.
    assert_eq!(world.run_json("cyborgy worker restart")["generation"], 3);
    let _worker = world.start_worker("");
    assert_eq!(world.run_ok(&format!("cyborgy sessions send {id} --wait again")), "Done.");
    assert_eq!(turn_statuses(&world, &id), ["interrupted", "completed"]);
}

#[test]
fn a_rollover_falls_back_to_the_agents_transcript_if_the_history_is_damaged() {
    let world = World::with_local_store().with_scripted_claude();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude first");
    // Reading the events waits for the turn to end.
    world.events(&id);
    crate::dump::execute_sql(&world, "UPDATE events SET event = '{' WHERE number = 1");

    // The mock agent repeats its prompt, which points to the transcript that Claude Code wrote.
    let output =
        world.run(&format!("cyborgy sessions send {id} --agent mock --wait next")).assert_success();
    assert!(output.stderr.contains("event 1 of session"), "{output}");
    assert!(output.stdout.contains("[WORLD]/home/.claude/projects/p/c"), "{output}");

    // The mock agent writes no transcript, so the next change of agent has nothing to fall back to.
    world
        .run(&format!("cyborgy sessions send {id} --agent claude --wait next"))
        .assert_failure(1, "the history cannot be read");
}

#[test]
fn an_imported_session_repeats_no_turn_and_can_be_continued() {
    let original = World::with_local_store().with_scripted_claude();
    let restored = World::with_local_store();
    let _original_worker = original.start_worker("");
    let id = original.run_ok("cyborgy sessions start --agent claude HANG");
    original.wait_for_session(&id, |session| session["conversation"].is_object());
    original.run_ok(&format!("cyborgy sessions send {id} waits"));

    // The export has one turn that is running and one that is queued. Neither runs in the copy.
    export_and_import(&original, &restored).assert_success();
    let _restored_worker = restored.start_worker("--name new");
    assert_eq!(turn_statuses(&restored, &id), ["interrupted", "cancelled"]);

    restored
        .run(&format!("cyborgy sessions send {id} --agent mock next"))
        .assert_failure(1, "name one with `--worker`");
    let reply = restored
        .run_ok(&format!("cyborgy sessions send {id} --agent mock --worker new --wait next"));
    assert!(reply.contains("Hanging."));

    // The two copies of the session have diverged, and a second import reports that.
    original.run_ok(&format!("cyborgy sessions stop {id}"));
    let output = export_and_import(&original, &restored);
    assert!(output.stderr.contains(&format!("a different session {id}")), "{output}");
}

#[test]
fn a_respawned_worker_keeps_its_store_and_does_not_reclaim_a_lost_identity() {
    let server = Server::start();
    let mut world = World::with_local_store();

    // The config changes to a server while the worker runs. When the manager respawns the killed
    // worker, it registers with the local store again, where it is the second generation.
    let worker = world.start_worker("");
    let worker_pid = world.run_json("cyborgy worker status")["running"]["pid"].as_u64().unwrap();
    world.run_ok(&format!("cyborgy config set-url {}", server.url));
    world.signal("KILL", worker_pid);
    let has_registered_again = || {
        let files = rig::snapshot_tree(&world.path("home/.cyborgy/launcher"));
        let contents: Vec<u8> = files.into_values().flatten().collect();
        String::from_utf8_lossy(&contents).contains("generation 2")
    };
    assert!(eventually(has_registered_again));
    world.write("home/.cyborgy/config.toml", "");
    drop(worker);

    // Another instance takes the worker's identity while the worker is paused and cannot notice.
    // After the worker is killed, it must end up fenced instead of taking the identity back.
    let token = server.create_token("worker --full");
    world.set_env("CYBORGY_API_URL", &server.url);
    world.set_env("CYBORGY_TOKEN", &token);
    let worker = world.start_worker("");
    let listed_worker = world.run_json("cyborgy worker list")[0].take();
    worker.signal("STOP");
    let registration = json!({
        "info": listed_worker,
        "capabilities": listed_worker,
        "instance": listed_worker["id"],
        "lease_seconds": 60,
    });
    assert_eq!(server.post_op(&token, "workers/register", registration).status, 200);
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

    let agent_environment = world.read("home/variables");
    assert!(agent_environment.contains("CYBORGY_SESSION="));
    assert!(!agent_environment.contains("THE_SECRET"));
}
