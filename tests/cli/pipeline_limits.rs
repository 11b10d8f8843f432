//! Runs that would never end, runs that are stopped or killed, and `resume`.

use rig::eventually;

use crate::pipelines::{
    BUILD_AND_REVIEW, BUILD_STAGE_SCRIPT, ONE_STAGE, audit_log, launch_count, pipeline_world,
    prompts, signal, spawn_until_busy,
};

const STUBBORN: &str = "trap '' INT TERM HUP; setsid sleep 1000 & touch ~/busy; sleep 1000";

#[test]
fn a_loop_stops_at_the_cap_on_visits() {
    let world = pipeline_world(
        "stages: [{name: A, command: 'echo >>count'}, {name: B, agent: mock, next_stage: A}]",
        "",
    );
    world.run("cybervisor validate").assert_failure(1, "no route leads from `B` to an end");
    world.run("cybervisor 'do it'").assert_failure(1, "`A` has had 10 visits");
    world.run("cybervisor resume --max-visits 12").assert_failure(1, "`A` has had 12 visits");
    world.run("cybervisor 'do it' --max-visits=3").assert_failure(1, "`A` has had 3 visits");
    assert_eq!(world.read("app/count").len(), 15);
}

#[test]
fn a_timeout_fails_the_stage_whatever_was_written() {
    let world = pipeline_world(
        &format!("{ONE_STAGE}\nlimits: {{stall_timeout: 500ms}}"),
        &format!("verdict A ok; say 'All done.'; {STUBBORN}"),
    );
    world.run("cybervisor 'do it'").assert_failure(1, "did not pass in 3 attempts: claude stalled");
    world.write("home/turn", "verdict A ok; while :; do say more; done");
    world
        .run("cybervisor 'do it' --quiet --stall-timeout 0 --stage-timeout 1")
        .assert_failure(1, "`A` timed out after 1s");
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: A, command: /bin/sleep 1000, stall_timeout: 0.2s, max_retries: 1}]",
    );
    world.run("cybervisor run").assert_failure(1, "it printed nothing for 200ms");
    assert_eq!(world.processes(), [""; 0]);
}

#[test]
fn a_child_that_holds_the_output_does_not_hold_the_run() {
    let pipeline = "stages: [{name: Z, command: '/usr/bin/setsid /bin/sleep 1000 &'}, {name: A, contract: {routes: {ok: }}}]";
    let world = pipeline_world(pipeline, "setsid sleep 1000 & [ $n = 1 ] && exit 1; verdict A ok");
    world.run_ok("cybervisor 'do it'");
    assert_eq!(world.processes(), [""; 0]);
}

#[test]
fn a_usage_limit_stops_with_75_and_spends_no_attempt() {
    let limited = r#"echo '{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":1900000000}}'
        echo '{"type":"assistant","error":"rate_limit"}'; echo '{"type":"result","is_error":true,"result":"Limit reached"}'; exit"#;
    let pipeline = BUILD_AND_REVIEW.replace("max_iterations: 2", "max_retries: 1");
    let world = pipeline_world(
        &pipeline,
        &format!("{BUILD_STAGE_SCRIPT}\nif [ $n -lt 4 ]; then {limited}; fi; verdict Review yes"),
    );
    world.run("cybervisor 'do it'").assert_failure(75, "until 2030-03-17T17:46:40Z");
    world.run("cybervisor resume").assert_failure(75, "Limit reached");
    assert!(
        world.run("cybervisor resume").assert_success().stderr.contains("[Review] attempt 1 of 1")
    );
    assert!(launch_count(&world) == 4 && prompts(&world)[3].contains("## Summary\nTHE_SUMMARY"));
}

#[test]
fn a_signal_leaves_nothing_running_and_the_run_can_be_resumed() {
    for name in ["INT", "TERM", "HUP", "KILL"] {
        let world = pipeline_world(
            BUILD_AND_REVIEW,
            &format!(
                "{BUILD_STAGE_SCRIPT}\nif [ $n = 2 ]; then {STUBBORN}; fi; verdict Review yes"
            ),
        );
        let mut run = spawn_until_busy(&world, "/usr/bin/env --default-signal cybervisor 'do it'");
        world.run("cybervisor 'do it'").assert_failure(1, "another run is under way");
        world.run("cybervisor resume").assert_failure(1, "another run is under way");
        signal(&world, &run, name);
        let code = run.wait().unwrap().code();
        if name == "KILL" {
            assert!(eventually(|| world.processes().is_empty()));
        } else {
            assert_eq!((code, world.processes()), (Some(130), Vec::new()));
            assert_eq!(audit_log(&world).last().unwrap()["message"], "interrupted");
        }
        world.run_ok("cybervisor resume");
        let prompt = prompts(&world).remove(2);
        assert!(
            prompt.contains("Review THE_SUMMARY")
                && prompt.contains("## Summary")
                && prompt.contains("cut short"),
            "{prompt}"
        );
        assert!(
            audit_log(&world)
                .iter()
                .all(|record| record["run_id"] == audit_log(&world)[0]["run_id"])
        );
    }
}

#[test]
fn nohup_still_outlives_a_hangup() {
    let world = pipeline_world(
        ONE_STAGE,
        "touch ~/busy; until [ -e ~/go ]; do sleep 0.05; done; verdict A ok",
    );
    let mut run = spawn_until_busy(&world, "/usr/bin/env --ignore-signal=HUP cybervisor 'do it'");
    signal(&world, &run, "HUP");
    world.write("home/go", "");
    assert!(run.wait().unwrap().success());
}

#[test]
fn a_reader_that_stalls_stops_no_brake() {
    let world = pipeline_world("stages: [{name: A, command: /usr/bin/yes}]", "");
    let mut run = world
        .command_line("cybervisor run --stage-timeout 1s")
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let log = world.path("app/.cybervisor/logs/cybervisor.log.jsonl");
    assert!(eventually(|| std::fs::read_to_string(&log).is_ok_and(|log| log.contains("RunEnded"))));
    signal(&world, &run, "TERM");
    assert_eq!(run.wait().unwrap().code(), Some(1));
}
