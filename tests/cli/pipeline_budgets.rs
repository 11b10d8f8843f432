//! Tests a run's budget, and how a run goes on after a usage limit.

use rig::{USAGE_LIMIT_SCRIPT, eventually};

use crate::pipelines::{ONE_STAGE, launch_count, pipeline_world, send_signal};

/// Three stages in a row. Each turn of the stand-in uses 12 tokens and costs $0.25.
const THREE_STAGES: &str = "stages:
  - {name: A, contract: {routes: {ok: {next_stage: B}}}}
  - {name: B, contract: {routes: {ok: {next_stage: C}}}}
  - {name: C, contract: {routes: {ok: }}}
";
const PASS_ANY_STAGE: &str = "verdict A ok; verdict B ok; verdict C ok";

#[test]
fn a_cap_covers_all_stages_and_resumes_until_it_is_raised() {
    for (key, option, message) in [
        ("max_tokens: 20", "--max-tokens 1k", "24 of 20 tokens"),
        ("max_cost: 0.4", "--max-cost 9", "$0.50 of $0.40"),
    ] {
        let world = pipeline_world(&format!("{THREE_STAGES}limits: {{{key}}}"), PASS_ANY_STAGE);
        world.run("cybervisor 'do it'").assert_failure(1, message);
        world.run("cybervisor resume").assert_failure(1, "raise the cap");
        assert_eq!(world.prompts().len(), 2);
        world.run_ok(&format!("cybervisor resume {option}"));
    }
}

#[test]
fn what_a_killed_attempt_has_spent_still_counts() {
    let report_usage = r#"echo '{"type":"assistant","message":{"id":"a","usage":{"input_tokens":90},"content":[]}}'"#;
    let turn_script = format!(
        "verdict A ok; [ $n = 1 ] || return 0; {report_usage}
        until grep -rqs '\"input\":90' .cybervisor/logs; do sleep 0.02; done; touch ~/busy; sleep 1000"
    );
    let world = pipeline_world(ONE_STAGE, &turn_script);
    let mut run = world.spawn_until_busy("cybervisor 'do it'");
    run.kill().unwrap();
    run.wait().unwrap();
    assert!(eventually(|| world.processes().is_empty()));

    world.run("cybervisor resume --max-tokens 80").assert_failure(1, "90 of 80 tokens");
    let report = world.run_json("cybervisor resume --max-tokens 200");
    assert_eq!(report["total"]["input_tokens"], 100);
}

#[test]
fn a_mistake_in_a_budget_is_refused() {
    for (limits, message) in [
        ("{max_dollars: 5}", "max_dollars"),
        ("{max_cost: lots}", "not a cost above zero"),
        ("{max_tokens: 0}", "not a number of tokens above zero"),
    ] {
        let world = pipeline_world(&format!("{ONE_STAGE}\nlimits: {limits}"), "verdict A ok");
        world.run("cybervisor 'do it'").assert_failure(1, message);
        assert_eq!(world.prompts().len(), 0);
    }
    let pipeline = ONE_STAGE.replace("name: A,", "name: A, max_cost: 5,");
    pipeline_world(&pipeline, "").run("cybervisor 'do it'").assert_failure(1, "max_cost");
}

#[test]
fn a_run_sleeps_until_the_reset_and_the_wait_is_no_part_of_its_timeout() {
    let turn_script = format!(
        "if [ $n = 1 ]; then say HALF_DONE; resets_at=$(($(date +%s) + 3)); {USAGE_LIMIT_SCRIPT}; fi
        verdict A ok"
    );
    let world = pipeline_world(ONE_STAGE, &turn_script);
    let output = world.run("cybervisor 'do it' --wait-for-reset --stage-timeout 4s");
    output.assert_failure(0, "waiting until");
    assert_eq!(launch_count(&world), 2);
    assert!(world.prompts()[1].contains("HALF_DONE"));
}

#[test]
fn a_waiting_run_says_so_and_can_be_interrupted_or_killed() {
    let turn_script =
        format!("if [ $n = 1 ]; then touch ~/busy; {USAGE_LIMIT_SCRIPT}; fi; verdict A ok");
    for signal_name in ["TERM", "KILL"] {
        let world = pipeline_world(ONE_STAGE, &turn_script);
        let mut run = world.spawn_until_busy("cybervisor 'do it' --wait-for-reset");
        let is_waiting = || world.run_ok("cybervisor status").contains("until 2030-03-17");
        assert!(eventually(is_waiting));
        send_signal(&world, &run, signal_name);
        assert!(!run.wait().unwrap().success());
        world.run_ok("cybervisor resume");
    }
}

#[test]
fn a_fallback_is_checked_before_the_start() {
    let world = pipeline_world(ONE_STAGE, "verdict A ok");
    world.run("cybervisor 'do it' --fallback codex").assert_failure(127, "Codex is not installed");
    world.run("cybervisor 'do it' --fallback mock").assert_failure(2, "cannot finish");
    assert_eq!(world.prompts().len(), 0);
}
