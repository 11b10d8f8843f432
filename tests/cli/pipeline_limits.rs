//! Tests the limits that stop an endless pipeline run, how a run reacts to signals, and how
//! `resume` continues it.

use std::process::Stdio;

use rig::{USAGE_LIMIT_SCRIPT, eventually};

use crate::pipelines::{
    BUILD_AND_REVIEW, BUILD_STAGE_SCRIPT, ONE_STAGE, audit_log, launch_count, pipeline_world,
    send_signal,
};

/// Shell code for an agent that is hard to stop. It ignores signals, starts a child in a separate
/// process session, and hangs.
const HANG_SCRIPT: &str = "trap '' INT TERM HUP; setsid sleep 1000 & touch ~/busy; sleep 1000";

#[test]
fn an_endless_loop_stops_at_the_visit_limit() {
    let pipeline =
        "stages: [{name: A, command: 'echo >>count'}, {name: B, agent: mock, next_stage: A}]";
    let world = pipeline_world(pipeline, "");
    world.run("cybervisor validate").assert_failure(1, "no route leads from `B` to an end");
    world.run("cybervisor 'do it'").assert_failure(1, "`A` has had 10 visits");
    world.run("cybervisor resume --max-visits 12").assert_failure(1, "`A` has had 12 visits");
    world.run("cybervisor 'do it' --max-visits=3").assert_failure(1, "`A` has had 3 visits");

    // Each visit appends one byte. The resumed run had 12 visits in all, and the new run had 3.
    assert_eq!(world.read("app/count").len(), 12 + 3);
}

#[test]
fn a_timeout_fails_the_stage_even_if_its_artifact_was_written() {
    let pipeline = format!("{ONE_STAGE}\nlimits: {{stall_timeout: 500ms}}");
    let turn_script = format!("verdict A ok; say 'All done.'; {HANG_SCRIPT}");
    let world = pipeline_world(&pipeline, &turn_script);
    world.run("cybervisor 'do it'").assert_failure(1, "did not pass in 3 attempts: claude stalled");

    // An agent that never stops printing does not stall, but reaches the stage timeout.
    world.write("home/turn", "verdict A ok; while :; do say more; done");
    world
        .run("cybervisor 'do it' --quiet --stall-timeout 0 --stage-timeout 1")
        .assert_failure(1, "`A` timed out after 1s");

    // The stall timeout applies to command stages too.
    world.write(
        "app/cybervisor.yaml",
        "stages: [{name: A, command: /bin/sleep 1000, stall_timeout: 0.2s, max_retries: 1}]",
    );
    world.run("cybervisor run").assert_failure(1, "it printed nothing for 200ms");
    assert_eq!(world.processes(), Vec::<String>::new());
}

#[test]
fn a_background_child_that_keeps_stdout_open_does_not_block_the_run() {
    let pipeline = "stages: [\
        {name: Z, command: '/usr/bin/setsid /bin/sleep 1000 &'}, \
        {name: A, contract: {routes: {ok: }}}]";
    let world = pipeline_world(pipeline, "setsid sleep 1000 & [ $n = 1 ] && exit 1; verdict A ok");
    world.run_ok("cybervisor 'do it'");
    assert_eq!(world.processes(), Vec::<String>::new());
}

#[test]
fn a_usage_limit_exits_with_75_and_does_not_count_as_an_attempt() {
    let pipeline = BUILD_AND_REVIEW.replace("max_iterations: 2", "max_retries: 1");
    // Turn 1 builds, turns 2 and 3 reach the usage limit, and turn 4 passes the review.
    let turn_script = format!(
        "{BUILD_STAGE_SCRIPT}\nif [ $n -lt 4 ]; then {USAGE_LIMIT_SCRIPT}; fi; verdict Review yes"
    );
    let world = pipeline_world(&pipeline, &turn_script);
    world.run("cybervisor 'do it'").assert_failure(75, "until 2030-03-17T17:46:40Z");
    world.run("cybervisor resume").assert_failure(75, "Limit reached");

    let output = world.run("cybervisor resume").assert_success();
    assert!(output.stderr.contains("[Review] attempt 1 of 1"));
    assert_eq!(launch_count(&world), 4);
    assert!(world.prompts()[3].contains("## Summary\nTHE_SUMMARY"));
}

#[test]
fn a_signal_leaves_nothing_running_and_the_run_can_be_resumed() {
    // Turn 1 builds, turn 2 hangs in the review, and turn 3 passes the review.
    let turn_script =
        format!("{BUILD_STAGE_SCRIPT}\nif [ $n = 2 ]; then {HANG_SCRIPT}; fi; verdict Review yes");
    for signal_name in ["INT", "TERM", "HUP", "KILL"] {
        let world = pipeline_world(BUILD_AND_REVIEW, &turn_script);
        // The run would otherwise inherit any signal that the test process ignores.
        let mut run = world.spawn_until_busy("/usr/bin/env --default-signal cybervisor 'do it'");
        world.run("cybervisor 'do it'").assert_failure(1, "another run is under way");
        world.run("cybervisor resume").assert_failure(1, "another run is under way");

        send_signal(&world, &run, signal_name);
        let exit_code = run.wait().unwrap().code();
        if signal_name == "KILL" {
            assert!(eventually(|| world.processes().is_empty()));
        } else {
            assert_eq!(exit_code, Some(130));
            assert_eq!(world.processes(), Vec::<String>::new());
            assert_eq!(audit_log(&world).last().unwrap()["message"], "interrupted");
        }

        world.run_ok("cybervisor resume");
        let resumed_prompt = world.prompts().remove(2);
        for expected in ["Review THE_SUMMARY", "## Summary", "cut short"] {
            assert!(resumed_prompt.contains(expected), "{resumed_prompt}");
        }
        let records = audit_log(&world);
        assert!(records.iter().all(|record| record["run_id"] == records[0]["run_id"]));
    }
}

#[test]
fn a_run_under_nohup_survives_sighup() {
    let turn_script = "touch ~/busy; until [ -e ~/go ]; do sleep 0.05; done; verdict A ok";
    let world = pipeline_world(ONE_STAGE, turn_script);
    let mut run = world.spawn_until_busy("/usr/bin/env --ignore-signal=HUP cybervisor 'do it'");
    send_signal(&world, &run, "HUP");
    world.write("home/go", "");
    assert!(run.wait().unwrap().success());
}

#[test]
fn the_stage_timeout_fires_even_if_nobody_reads_stderr() {
    let world = pipeline_world("stages: [{name: A, command: /usr/bin/yes}]", "");
    // The test never reads this pipe, so the output of `yes` fills it.
    let mut run = world
        .command_line("cybervisor run --stage-timeout 1s")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();

    let log_path = world.path("app/.cybervisor/logs/cybervisor.log.jsonl");
    let has_ended = || std::fs::read_to_string(&log_path).is_ok_and(|log| log.contains("RunEnded"));
    assert!(eventually(has_ended));
    send_signal(&world, &run, "TERM");
    assert_eq!(run.wait().unwrap().code(), Some(1));
}
