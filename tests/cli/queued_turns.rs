//! Prompts that wait behind a turn which does not complete.

use rig::{World, eventually};

/// Starts a session whose first turn crashes once `then` has been queued behind it.
fn crashed_with_queue(world: &World, then: &str) -> String {
    let id = world.run_ok("cyborgy sessions start --agent claude CRASH");
    world.run_ok(&format!("cyborgy sessions send {id} {then}"));
    world.write("home/more", "");
    id
}

#[test]
fn a_prompt_behind_a_crash_is_held_until_the_user_releases_it() {
    for (go_on, ending) in
        [("release ID", "completed"), ("send ID again", "completed"), ("stop ID", "cancelled")]
    {
        let world = World::new().with_scripted_claude();
        let _worker = world.start_worker("");
        let id = crashed_with_queue(&world, "COMMIT_AND_PUSH");
        world
            .run(&format!("cyborgy sessions attach {id}"))
            .assert_failure(1, "1 prompt is held, as the turn before it failed");
        assert!(!world.read("home/prompts").contains("COMMIT_AND_PUSH"));
        assert_eq!(world.session(&id)["status"], "waiting");
        assert!(world.run_ok("cyborgy sessions list").contains("needs you"));

        world.run_ok(&format!("cyborgy sessions {}", go_on.replace("ID", &id)));
        assert_eq!(world.event_values(&id, "turn_ended", "/outcome/status")[1], ending, "{go_on}");
        assert_eq!(world.read("home/prompts").contains("COMMIT_AND_PUSH"), ending == "completed");
    }
}

#[test]
fn a_cancelled_turn_changes_neither_the_agent_nor_the_folder() {
    let world = World::new().with_scripted_claude();
    let other = "--agent mock --dir ~ elsewhere";
    let worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude HANG");
    assert!(eventually(|| world.path("home/prompts").exists()));
    let cancel = || {
        world.run_ok(&format!("cyborgy sessions send {id} {other}"));
        world.run_ok(&format!("cyborgy sessions stop {id}"));
    };
    let where_it_runs = || world.run_ok(&format!("cyborgy sessions send {id} --wait WHERE"));
    cancel();
    assert_eq!(where_it_runs(), world.cwd.to_str().unwrap());

    // This one is the next to run, and waits only for its worker.
    drop(worker);
    cancel();
    let _worker = world.start_worker("");
    assert_eq!(where_it_runs(), world.cwd.to_str().unwrap());
}
