//! Tests what happens to the prompts that are queued behind a turn which does not complete.

use rig::{World, eventually};

/// Starts a session whose first turn crashes once `queued_prompt` has been queued behind it.
/// Returns the session's id.
fn crash_with_queued_prompt(world: &World, queued_prompt: &str) -> String {
    let id = world.run_ok("cyborgy sessions start --agent claude CRASH");
    world.run_ok(&format!("cyborgy sessions send {id} {queued_prompt}"));
    // The scripted agent waits for this file before it crashes.
    world.write("home/more", "");
    id
}

#[test]
fn a_prompt_behind_a_crash_is_held_until_the_user_releases_it() {
    for (subcommand, expected_status) in
        [("release ID", "completed"), ("send ID again", "completed"), ("stop ID", "cancelled")]
    {
        let world = World::new().with_scripted_claude();
        let _worker = world.start_worker("");
        let id = crash_with_queued_prompt(&world, "COMMIT_AND_PUSH");
        let agent_got_queued_prompt = || world.read("home/prompts").contains("COMMIT_AND_PUSH");
        world
            .run(&format!("cyborgy sessions attach {id}"))
            .assert_failure(1, "1 prompt is held, as the turn before it failed");
        assert!(!agent_got_queued_prompt());
        assert_eq!(world.session(&id)["status"], "waiting");
        assert!(world.run_ok("cyborgy sessions list").contains("needs you"));

        world.run_ok(&format!("cyborgy sessions {}", subcommand.replace("ID", &id)));
        let turn_statuses = world.event_values(&id, "turn_ended", "/outcome/status");
        assert_eq!(turn_statuses[1], expected_status, "{subcommand}");
        assert_eq!(agent_got_queued_prompt(), expected_status == "completed");
    }
}

#[test]
fn a_cancelled_turn_changes_neither_the_agent_nor_the_folder() {
    let world = World::new().with_scripted_claude();
    let project_dir = world.cwd.to_str().unwrap();
    let worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude HANG");
    assert!(eventually(|| world.path("home/prompts").exists()));

    let queue_and_cancel_turn_with_overrides = || {
        world.run_ok(&format!("cyborgy sessions send {id} --agent mock --dir ~ elsewhere"));
        world.run_ok(&format!("cyborgy sessions stop {id}"));
    };
    // The mock agent does not reply to `WHERE` with its folder, so this also checks the agent.
    let ask_working_dir = || world.run_ok(&format!("cyborgy sessions send {id} --wait WHERE"));

    // The first cancelled turn is queued behind a turn that is running.
    queue_and_cancel_turn_with_overrides();
    assert_eq!(ask_working_dir(), project_dir);

    // The second cancelled turn is at the front of the queue, and waits only for its worker.
    drop(worker);
    queue_and_cancel_turn_with_overrides();
    let _worker = world.start_worker("");
    assert_eq!(ask_working_dir(), project_dir);
}
