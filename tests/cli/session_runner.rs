//! Tests how a worker's sessions get through crashes, suspends, waits and unknown data.
//!
//! Prompts such as `ASK` select a behaviour of `tests/rig/scripted-claude`.

use std::thread;
use std::time::Duration;

use rig::{RunExt, World};
use serde_json::{Value, json};

use crate::dump::execute_sql;

fn turn_statuses(world: &World, session_id: &str) -> Vec<String> {
    world.event_values(session_id, "turn_ended", "/outcome/status")
}

fn start_and_wait_for_approval_request(world: &World) -> String {
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");
    world.wait_for_session(&id, |session| session["status"] == "waiting");
    id
}

#[test]
fn a_crash_during_a_resume_is_retried_and_never_replaces_the_conversation() {
    let world = World::new().with_scripted_claude();
    world.write("home/.cyborgy/config.toml", "[worker]\nmax_warm_agents = 0");
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude first");
    world.events(&id);
    let conversation_id = || world.session(&id)["conversation"]["id"].take();
    let first_conversation = conversation_id();
    let send = format!("cyborgy sessions send {id} --wait next");

    world.write("home/crash-1", "");
    let output = world.run(&send).assert_success();
    assert!(output.stderr.contains("exited with code 139; trying again"), "{output}");

    // After two crashes the turn fails, but the next turn still has the whole conversation.
    world.write("home/crash-1", "");
    world.write("home/crash-2", "");
    world.run(&send).assert_failure(1, "exited with code 139");
    // One error from the model is no reason for a rollover, even after a turn that has crashed.
    world
        .run(&format!("cyborgy sessions send {id} --wait POISON"))
        .assert_failure(1, "Bad request");
    world.run_ok(&send);
    let statuses = ["completed", "completed", "failed", "failed", "completed"];
    assert_eq!(turn_statuses(&world, &id), statuses);
    assert_eq!(conversation_id(), first_conversation);
    assert!(world.event_values(&id, "rollover", "/reason").is_empty());

    // Only a refusal causes a rollover.
    std::fs::remove_dir_all(world.path("home/.claude/projects")).unwrap();
    world.run_ok(&send);
    assert_eq!(world.event_values(&id, "rollover", "/reason"), ["cannot_resume"]);
}

#[test]
fn a_suspended_worker_on_the_embedded_store_keeps_its_turn() {
    let world = World::with_local_store().with_scripted_claude();
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 2");
    let worker = world.start_worker("");
    let id = start_and_wait_for_approval_request(&world);

    worker.suspend_outside_a_write();
    // Each look at the session comes after its lease would have expired.
    for _ in 0..2 {
        thread::sleep(Duration::from_millis(2500));
        assert_eq!(world.session(&id)["status"], "waiting");
    }
    worker.signal("CONT");
    world.run_ok(&format!("cyborgy sessions approve {id}"));
    assert_eq!(turn_statuses(&world, &id), ["completed"]);
    assert_eq!(world.event_values(&id, "text", "/text"), ["It was allowed."]);
}

#[test]
fn the_turn_of_a_suspended_worker_can_still_be_stopped() {
    let world = World::with_local_store().with_scripted_claude();
    world.write("home/.cyborgy/config.toml", "[worker]\nlease_seconds = 2");
    let worker = world.start_worker("");
    let id = start_and_wait_for_approval_request(&world);

    worker.suspend_outside_a_write();
    let output = world.run(&format!("cyborgy sessions stop {id}")).assert_success();
    worker.signal("CONT");
    assert!(output.stderr.contains("did not answer"), "{output}");
    assert_eq!(turn_statuses(&world, &id), ["interrupted"]);
}

#[test]
fn turns_that_wait_for_approval_take_no_slot() {
    let world = World::new().with_scripted_claude();
    world.write("home/.cyborgy/config.toml", "[worker]\nmax_turns = 1");
    let _worker = world.start_worker("");
    let waiting_ids = [(); 3].map(|()| start_and_wait_for_approval_request(&world));
    world.run_ok("cyborgy sessions start --agent mock --wait other");

    for id in waiting_ids {
        world.run_ok(&format!("cyborgy sessions approve {id}"));
        assert_eq!(turn_statuses(&world, &id), ["completed"]);
    }
}

#[test]
fn an_event_or_an_outcome_of_a_newer_release_is_passed_over_and_kept() {
    let world = World::with_local_store().with_scripted_claude();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent mock first");
    world.events(&id);
    let event = json!({"type": "checkpoint", "tree": "abc", "files": [1, {"a": null}]});
    let outcome = json!({"status": "over_budget", "spent": 3});
    let turn_end = json!({"type": "turn_ended", "outcome": outcome});
    execute_sql(
        &world,
        &format!(
            "UPDATE events SET event = '{event}' WHERE event LIKE '%turn_started%';
             UPDATE events SET event = '{turn_end}' WHERE event LIKE '%turn_ended%';
             UPDATE sessions SET outcome = '{outcome}'"
        ),
    );

    let attach = world.run(&format!("cyborgy sessions attach {id}"));
    assert!(attach.stdout.contains("The mock agent was asked: first"), "{attach}");
    attach.assert_failure(1, "ended as `over_budget`, which this release does not know");
    world.run_ok("cyborgy sessions list");
    // The rollover to another agent reads the whole history.
    world.run_ok(&format!("cyborgy sessions send {id} --agent claude --wait second"));

    let copy = World::with_local_store();
    let dump = world.run_ok("cyborgy export");
    copy.command_line("cyborgy import -").run_with_input(dump.as_bytes()).assert_success();
    let events = copy.events(&id);
    let is_kept = |expected: &Value| {
        let fields = expected.as_object().unwrap();
        events.iter().any(|event| fields.iter().all(|(name, value)| event[name] == *value))
    };
    assert!(is_kept(&event) && is_kept(&turn_end), "{events:?}");
}
