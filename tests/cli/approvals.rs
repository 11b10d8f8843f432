//! Tests standing approvals, and the withdrawal of queued prompts.

use rig::World;

fn wait_for_request(world: &World, id: &str) {
    world.wait_for_session(id, |session| session["status"] == "waiting");
}

#[test]
fn always_allow_lasts_for_one_session_until_it_is_taken_back() {
    let world = World::new().with_scripted_claude();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");
    wait_for_request(&world, &id);
    let output = world.run(&format!("cyborgy sessions approve {id} --always")).assert_success();
    assert!(output.stderr.contains("Allowed the command `make` for this session"), "{output}");
    assert!(
        world.run_ok(&format!("cyborgy sessions send {id} --wait ASK")).contains("It was allowed.")
    );

    wait_for_request(&world, &world.run_ok("cyborgy sessions start --agent claude ASK"));
    world.run_ok(&format!("cyborgy sessions ask-again {id}"));
    world.run_ok(&format!("cyborgy sessions send {id} ASK"));
    wait_for_request(&world, &id);

    // What is allowed in one folder is asked about in another.
    world.run_ok(&format!("cyborgy sessions approve {id} --always"));
    world.run_ok(&format!("cyborgy sessions send {id} --wait --dir ~ move"));
    world.run_ok(&format!("cyborgy sessions send {id} ASK"));
    wait_for_request(&world, &id);
}

#[test]
fn a_withdrawn_prompt_never_runs_and_those_behind_it_do() {
    let world = World::new().with_scripted_claude();
    let _worker = world.start_worker("");
    let id = world.run_ok("cyborgy sessions start --agent claude ASK");
    wait_for_request(&world, &id);
    for args in ["--agent mock SECOND", "THIRD", "FOURTH"] {
        world.run_ok(&format!("cyborgy sessions send {id} {args}"));
    }
    world.run(&format!("cyborgy sessions withdraw {id} 1")).assert_failure(1, "no longer queued");
    for turn in ["2", "2", ""] {
        world.run_ok(&format!("cyborgy sessions withdraw {id} {turn}"));
    }
    world.run_ok(&format!("cyborgy sessions approve {id}"));

    let session = world.wait_for_session(&id, |session| session["status"] == "idle");
    assert_eq!(session["outcome"]["status"], "completed");
    let prompts = world.read("home/prompts");
    assert_eq!(
        ["SECOND", "THIRD", "FOURTH"].map(|word| prompts.contains(word)),
        [false, true, false]
    );
    assert!(!world.run_ok("cyborgy export").contains("SECOND"));
}
