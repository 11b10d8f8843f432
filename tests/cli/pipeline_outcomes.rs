//! When a run counts as a success, and what its stages hand on.

use crate::pipelines::{ONE_STAGE, pipeline_world, prompts};

fn exit_code(pipeline: &str, turn: &str) -> Option<i32> {
    pipeline_world(pipeline, turn).run("cybervisor 'do it'").status.code()
}

#[test]
fn an_ending_is_a_success_only_if_it_is_declared_an_exact_word_or_the_only_one() {
    for (routes, status, code) in [
        ("passed: {}, did_not_pass: {}", "did_not_pass", 3),
        ("passed: {}, broken: {}", "broken", 3),
        ("passed: {}, failed: {}", "failed", 3),
        ("passed: {}, failing_tests_fixed: {}", "failing_tests_fixed", 3),
        ("PASSED: {}, broken: {}", "passed", 0),
        ("failing_tests_fixed: {}", "failing_tests_fixed", 0),
        ("failing_tests_fixed: {fail: false}, broken: {}", "failing_tests_fixed", 0),
        ("passed: {}, broken: {fail: true}", "broken", 1),
        ("tests_no_longer_failing: {}", "tests_no_longer_failing", 0),
        ("failed: {}", "failed", 3),
    ] {
        let pipeline = format!("stages: [{{name: A, contract: {{routes: {{{routes}}}}}}}]");
        assert_eq!(exit_code(&pipeline, &format!("verdict A {status}")), Some(code), "{routes}");
    }
}

#[test]
fn a_status_that_leads_onward_and_may_be_a_failure_has_to_be_declared() {
    for (status, code) in [
        ("failing_tests_fixed", 0),
        ("no_error", 0),
        ("tests_failed", 3),
        ("errors_found", 3),
        ("not_approved", 3),
        ("errors_not_resolved", 3),
    ] {
        let routes = format!("{{{status}: {{next_stage: B}}, blocked: {{fail: true}}}}");
        let pipeline = format!(
            "stages: [{{name: A, contract: {{routes: {routes}}}}}, {{name: B, command: 'true'}}]"
        );
        assert_eq!(exit_code(&pipeline, &format!("verdict A {status}")), Some(code), "{status}");
    }
}

#[test]
fn a_review_that_a_cap_overrides_is_no_success_whatever_its_words() {
    let pipeline = "stages:
        - name: R
          max_iterations: 2
          max_iterations_next_stage: S
          contract: {routes: {gut: {next_stage: S}, nochmal: {next_stage: F}}}
        - {name: F, contract: {routes: {fertig: {next_stage: R}, egal: {next_stage: S}}}}
        - {name: S, command: 'true'}";
    assert_eq!(exit_code(pipeline, "verdict R nochmal; verdict F fertig"), Some(3));
    assert_eq!(exit_code(pipeline, "verdict R gut"), Some(0));
}

#[test]
fn an_undeclared_ending_is_named_beforehand_and_can_be_resumed() {
    let pipeline = "stages: [{name: A, contract: {routes: {passed: {}, broken: {}}}}]";
    let world = pipeline_world(pipeline, "[ $n = 1 ] && verdict A broken || verdict A passed");
    let notice = "the status `broken` of `A` is not declared";
    assert!(world.run("cybervisor validate").assert_success().stderr.contains(notice));
    let ran = world.run("cybervisor 'do it'").assert_failure(3, "`fail: false`");
    assert!(ran.stderr.find(notice).unwrap() < ran.stderr.find("Starting run").unwrap());
    world.run_ok("cybervisor resume");
}

#[test]
fn a_script_fails_with_any_of_its_commands() {
    for (script, code) in
        [(r"false\necho ok", 1), ("false | /bin/cat", 1), (r"false || true\necho ok", 0)]
    {
        let stage = format!("stages: [{{name: A, max_retries: 1, command: \"{script}\"}}]");
        let hook = format!(
            "hooks: {{before_stage: \"{script}\"}}\nstages: [{{name: A, command: 'true'}}]"
        );
        assert_eq!([exit_code(&stage, ""), exit_code(&hook, "")], [Some(code); 2], "{script}");
    }
}

#[test]
fn a_misspelt_key_or_placeholder_stops_the_run() {
    for stage in ["read_only_path: [tests]", "prompt: 'Do {objectve}'"] {
        let world = pipeline_world(
            &ONE_STAGE.replace("name: A,", &format!("name: A, {stage},")),
            "verdict A ok",
        );
        world.run("cybervisor 'do it'").assert_failure(1, "did you mean");
        assert!(prompts(&world).is_empty());
    }
}

#[test]
fn the_next_stage_gets_the_text_after_a_hash() {
    let pipeline = "stages: [{name: A, contract: {routes: {ok: {next_stage: B, injections: [Findings]}}}}, {name: B, contract: {routes: {ok: }}}]";
    let world =
        pipeline_world(pipeline, "verdict A ok 'Findings: Fix issue #12 and #13'; verdict B ok");
    world.run_ok("cybervisor 'do it'");
    assert!(prompts(&world)[1].contains("Fix issue #12 and #13"));
}

#[test]
fn an_agent_that_has_changed_its_folder_writes_its_result_where_it_is_told() {
    let turn = r#"mkdir -p sub; cd sub; path=${prompt#*YAML file \`}; path=${path%%\`*}
mkdir -p "${path%/*}"; echo 'status: ok' >"$path"; cd .."#;
    let world = pipeline_world(ONE_STAGE, turn);
    world.run_ok("cybervisor 'do it'");
    assert!(!world.path("app/sub/.cybervisor").exists());
}

#[test]
fn a_value_never_runs_as_code() {
    let pipeline = |command: &str| {
        format!(
            "stages: [{{name: A, contract: {{routes: {{ok: {{next_stage: B}}}}}}}}, {{name: B, max_retries: 1, command: \"{command}\"}}]"
        )
    };
    let test = "[[ {a_contract_count} -gt 3 ]]";
    for (command, value) in [
        (test, "a[$(: >ran)]"),
        (&format!("/bin/bash -c '{test}'"), "a[$(: >ran)]"),
        ("n={a_contract_count}; echo $((n + 1))", "a[$(: >ran)]"),
        ("eval echo {a_contract_count}", "$(: >ran)"),
    ] {
        let world =
            pipeline_world(&pipeline(command), &format!("verdict A ok 'count: \"{value}\"'"));
        world.run("cybervisor 'do it'").assert_failure(1, "a placeholder's value");
        assert!(!world.path("app/ran").exists(), "{command}");
    }
    assert_eq!(exit_code(&pipeline(test), "verdict A ok 'count: 5'"), Some(0));
}
