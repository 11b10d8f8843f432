//! Tests that a worker keeps agents running between turns, and when it ends them.
//!
//! For the prompts `PID` and `SERVE`, `tests/rig/scripted-claude` replies with its process id.
//! For `SERVE`, it also leaves a process running, as a dev server would be.

use std::path::Path;

use rig::{World, eventually};

fn world_with_config(worker_settings: &str) -> World {
    let world = World::new().with_scripted_claude();
    world.write("home/.cyborgy/config.toml", format!("[worker]\n{worker_settings}"));
    world
}

/// Starts a session whose agent runs a dev server. Returns the session's id and the agent's pid.
fn start_serving(world: &World, options: &str) -> (String, String) {
    let id = world.run_ok(&format!("cyborgy sessions start --agent claude {options} SERVE"));
    let agent_pid = world.event_values(&id, "text", "/text").concat();
    (id, agent_pid)
}

/// Runs a turn, and returns the pid of the agent that answered it.
fn pid_of_next_turn(world: &World, session_id: &str, options: &str) -> String {
    world.run_ok(&format!("cyborgy sessions send {session_id} --wait {options} PID"))
}

fn is_running(pid: &str) -> bool {
    Path::new("/proc").join(pid).exists()
}

fn dev_server_count(world: &World) -> usize {
    let command_line = ["sleep", "876", ""].join("\0");
    world.processes().iter().filter(|process| **process == command_line).count()
}

#[test]
fn an_agent_and_its_dev_server_last_from_turn_to_turn_until_a_stop() {
    let world = world_with_config("");
    let _worker = world.start_worker("");
    let (id, agent_pid) = start_serving(&world, "");
    world.run_ok("cyborgy memory add 'A new note is no reason to restart'");
    assert_eq!(pid_of_next_turn(&world, &id, ""), agent_pid);
    assert!(eventually(|| dev_server_count(&world) == 1));

    // The command returns only when both processes are gone.
    let stop = || world.run(&format!("cyborgy sessions stop {id}")).assert_success().stderr;
    assert_eq!(stop(), "Stopped.\n");
    assert!(!is_running(&agent_pid));
    assert_eq!(dev_server_count(&world), 0);
    assert_eq!(stop(), "Nothing was running.\n");

    assert_ne!(pid_of_next_turn(&world, &id, ""), agent_pid);
    assert!(world.event_values(&id, "rollover", "/reason").is_empty());
}

#[test]
fn a_removal_ends_the_agent() {
    let world = world_with_config("");
    let _worker = world.start_worker("");
    let (id, agent_pid) = start_serving(&world, "");
    assert!(is_running(&agent_pid));
    world.run_ok(&format!("cyborgy sessions remove {id}"));
    assert!(!is_running(&agent_pid));
    assert_eq!(dev_server_count(&world), 0);
}

#[test]
fn another_model_role_text_or_skill_restarts_the_agent_in_the_same_conversation() {
    let world = world_with_config("");
    world.run_ok("cyborgy roles create dev --instructions OLD_TEXT");
    world.write_skill("ship", "Ships it.");
    let _worker = world.start_worker("");
    let (id, first_pid) = start_serving(&world, "--role dev");

    let second_pid = pid_of_next_turn(&world, &id, "--model opus");
    assert!(second_pid != first_pid && !is_running(&first_pid));
    assert_eq!(pid_of_next_turn(&world, &id, ""), second_pid);

    world.run_ok("cyborgy roles edit dev --instructions NEW_TEXT");
    let third_pid = pid_of_next_turn(&world, &id, "");
    assert!(third_pid != second_pid && !is_running(&second_pid));
    assert!(world.read("home/system-prompt").contains("NEW_TEXT"));

    world.run_ok("cyborgy skills install ../ship");
    assert_ne!(pid_of_next_turn(&world, &id, ""), third_pid);
    assert!(world.event_values(&id, "rollover", "/reason").is_empty());
}

#[test]
fn an_agent_whose_folder_was_deleted_and_made_again_is_restarted() {
    let world = world_with_config("");
    let _worker = world.start_worker("");
    world.write("app/clone/file", "");
    let (id, agent_pid) = start_serving(&world, "--dir clone");
    std::fs::remove_dir_all(world.path("app/clone")).unwrap();
    world.write("app/clone/file", "");
    assert_ne!(pid_of_next_turn(&world, &id, ""), agent_pid);
}

#[test]
fn an_idle_agent_ends_after_its_time() {
    let world = world_with_config("warm_seconds = 1");
    let _worker = world.start_worker("");
    let (_, agent_pid) = start_serving(&world, "");
    assert!(eventually(|| !is_running(&agent_pid) && dev_server_count(&world) == 0));
}

#[test]
fn beyond_the_limit_the_agent_that_was_idle_longest_ends() {
    let world = world_with_config("max_warm_agents = 2");
    let _worker = world.start_worker("");
    let (first_id, first_pid) = start_serving(&world, "");
    let (_, second_pid) = start_serving(&world, "");
    assert_eq!(pid_of_next_turn(&world, &first_id, ""), first_pid);

    let (_, third_pid) = start_serving(&world, "");
    assert!(eventually(|| !is_running(&second_pid)));
    assert!(is_running(&first_pid) && is_running(&third_pid));
}

#[test]
fn with_a_limit_of_zero_an_agent_is_gone_when_its_turn_ends() {
    let world = world_with_config("max_warm_agents = 0");
    let _worker = world.start_worker("");
    let (_, agent_pid) = start_serving(&world, "");
    assert!(!is_running(&agent_pid));
    assert_eq!(dev_server_count(&world), 0);
}

#[test]
fn a_warm_agent_takes_no_slot_and_its_death_costs_nothing() {
    let world = world_with_config("max_turns = 1");
    let _worker = world.start_worker("");
    let (id, agent_pid) = start_serving(&world, "");
    world.run_ok("cyborgy sessions start --agent mock --wait other");

    world.signal("KILL", agent_pid.parse().unwrap());
    assert!(eventually(|| dev_server_count(&world) == 0));
    assert_ne!(pid_of_next_turn(&world, &id, ""), agent_pid);
    assert!(world.event_values(&id, "notice", "/text").is_empty());
    assert!(world.event_values(&id, "rollover", "/reason").is_empty());
}

#[test]
fn a_warm_agent_never_outlives_its_worker() {
    let world = world_with_config("");
    let worker = world.start_worker("");
    let (_, agent_pid) = start_serving(&world, "");
    worker.signal("KILL");
    assert!(eventually(|| !is_running(&agent_pid) && dev_server_count(&world) == 0));

    world.run_ok("cyborgy worker restart");
    let (_, agent_pid) = start_serving(&world, "");
    world.run_ok("cyborgy worker stop");
    assert!(!is_running(&agent_pid));
    assert_eq!(dev_server_count(&world), 0);
}

#[test]
fn moving_a_session_to_another_worker_ends_the_agent_on_the_first() {
    let server = rig::Server::start();
    let desk = server.new_client("desk --full").with_scripted_claude();
    let laptop = server.new_client("laptop --full").with_scripted_claude();
    let _desk_worker = desk.start_worker("--name desk");
    let _laptop_worker = laptop.start_worker("--name laptop");
    let (id, agent_pid) = start_serving(&desk, "--worker desk");
    pid_of_next_turn(&laptop, &id, "--worker laptop --dir .");
    assert!(eventually(|| !is_running(&agent_pid)));
}
