//! Tests when a pipeline run counts as a success, and how its stages pass values to each other.

use crate::pipelines::{ONE_STAGE, pipeline_world};

const EXIT_SUCCESS: i32 = 0;
const EXIT_FAILED: i32 = 1;
/// The exit code of a run that finished, but whose last status is not known to be a success or a
/// failure, or in which a request for more work was overridden.
const EXIT_UNRESOLVED: i32 = 3;

/// Runs `pipeline` in a new project with an agent that runs `turn_script`. Returns the exit code.
fn run_for_exit_code(pipeline: &str, turn_script: &str) -> Option<i32> {
    let world = pipeline_world(pipeline, turn_script);
    world.run("cybervisor 'do it'").status.code()
}

#[test]
fn a_final_status_succeeds_only_if_it_is_declared_a_known_success_word_or_the_only_route() {
    for (routes, status, expected_code) in [
        ("passed: {}, did_not_pass: {}", "did_not_pass", EXIT_UNRESOLVED),
        ("passed: {}, broken: {}", "broken", EXIT_UNRESOLVED),
        ("passed: {}, failed: {}", "failed", EXIT_UNRESOLVED),
        ("passed: {}, failing_tests_fixed: {}", "failing_tests_fixed", EXIT_UNRESOLVED),
        ("PASSED: {}, broken: {}", "passed", EXIT_SUCCESS),
        ("failing_tests_fixed: {}", "failing_tests_fixed", EXIT_SUCCESS),
        ("failing_tests_fixed: {fail: false}, broken: {}", "failing_tests_fixed", EXIT_SUCCESS),
        ("passed: {}, broken: {fail: true}", "broken", EXIT_FAILED),
        ("tests_no_longer_failing: {}", "tests_no_longer_failing", EXIT_SUCCESS),
        ("failed: {}", "failed", EXIT_UNRESOLVED),
    ] {
        let pipeline = format!("stages: [{{name: A, contract: {{routes: {{{routes}}}}}}}]");
        let exit_code = run_for_exit_code(&pipeline, &format!("verdict A {status}"));
        assert_eq!(exit_code, Some(expected_code), "{routes}");
    }
}

#[test]
fn an_undeclared_status_that_sounds_like_a_failure_is_unresolved_even_with_a_next_stage() {
    for (status, expected_code) in [
        ("failing_tests_fixed", EXIT_SUCCESS),
        ("no_error", EXIT_SUCCESS),
        ("tests_failed", EXIT_UNRESOLVED),
        ("errors_found", EXIT_UNRESOLVED),
        ("not_approved", EXIT_UNRESOLVED),
        ("errors_not_resolved", EXIT_UNRESOLVED),
    ] {
        let routes = format!("{{{status}: {{next_stage: B}}, blocked: {{fail: true}}}}");
        let pipeline = format!(
            "stages: [{{name: A, contract: {{routes: {routes}}}}}, {{name: B, command: 'true'}}]"
        );
        let exit_code = run_for_exit_code(&pipeline, &format!("verdict A {status}"));
        assert_eq!(exit_code, Some(expected_code), "{status}");
    }
}

#[test]
fn a_review_overridden_by_max_iterations_is_unresolved_in_any_language() {
    // The statuses are German, so the outcome cannot come from recognizing an English word. The
    // review `R` says "good" or "again", and the fix `F` says "done" or "never mind".
    let pipeline = "stages:
        - name: R
          max_iterations: 2
          max_iterations_next_stage: S
          contract: {routes: {gut: {next_stage: S}, nochmal: {next_stage: F}}}
        - {name: F, contract: {routes: {fertig: {next_stage: R}, egal: {next_stage: S}}}}
        - {name: S, command: 'true'}";
    let always_reject = "verdict R nochmal; verdict F fertig";
    assert_eq!(run_for_exit_code(pipeline, always_reject), Some(EXIT_UNRESOLVED));
    assert_eq!(run_for_exit_code(pipeline, "verdict R gut"), Some(EXIT_SUCCESS));
}

#[test]
fn an_undeclared_final_status_is_reported_before_the_run_and_the_run_can_be_resumed() {
    let pipeline = "stages: [{name: A, contract: {routes: {passed: {}, broken: {}}}}]";
    let world = pipeline_world(pipeline, "[ $n = 1 ] && verdict A broken || verdict A passed");
    let notice = "the status `broken` of `A` is not declared";
    let output = world.run("cybervisor validate").assert_success();
    assert!(output.stderr.contains(notice));

    let output = world.run("cybervisor 'do it'").assert_failure(EXIT_UNRESOLVED, "`fail: false`");
    let notice_offset = output.stderr.find(notice).unwrap();
    let start_offset = output.stderr.find("Starting run").unwrap();
    assert!(notice_offset < start_offset);
    world.run_ok("cybervisor resume");
}

#[test]
fn a_script_fails_if_any_of_its_commands_fails() {
    for (script, expected_code) in [
        (r"false\necho ok", EXIT_FAILED),
        ("false | /bin/cat", EXIT_FAILED),
        (r"false || true\necho ok", EXIT_SUCCESS),
    ] {
        let as_stage = format!("stages: [{{name: A, max_retries: 1, command: \"{script}\"}}]");
        assert_eq!(run_for_exit_code(&as_stage, ""), Some(expected_code), "{script}");

        let as_hook = format!(
            "hooks: {{before_stage: \"{script}\"}}\nstages: [{{name: A, command: 'true'}}]"
        );
        assert_eq!(run_for_exit_code(&as_hook, ""), Some(expected_code), "{script}");
    }
}

#[test]
fn a_misspelt_key_or_placeholder_stops_the_run() {
    for misspelt_setting in ["read_only_path: [tests]", "prompt: 'Do {objectve}'"] {
        let pipeline = ONE_STAGE.replace("name: A,", &format!("name: A, {misspelt_setting},"));
        let world = pipeline_world(&pipeline, "verdict A ok");
        world.run("cybervisor 'do it'").assert_failure(EXIT_FAILED, "did you mean");
        assert!(world.prompts().is_empty());
    }
}

#[test]
fn a_hash_in_an_injected_field_is_not_taken_for_a_yaml_comment() {
    let pipeline = "stages: [\
        {name: A, contract: {routes: {ok: {next_stage: B, injections: [Findings]}}}}, \
        {name: B, contract: {routes: {ok: }}}]";
    let turn_script = "verdict A ok 'Findings: Fix issue #12 and #13'; verdict B ok";
    let world = pipeline_world(pipeline, turn_script);
    world.run_ok("cybervisor 'do it'");
    assert!(world.prompts()[1].contains("Fix issue #12 and #13"));
}

#[test]
fn the_artifact_path_in_the_prompt_works_from_a_subfolder() {
    // The agent enters a subfolder, takes the artifact's path from the prompt, and writes there.
    let turn_script = r#"mkdir -p sub; cd sub; path=${prompt#*YAML file \`}; path=${path%%\`*}
mkdir -p "${path%/*}"; echo 'status: ok' >"$path"; cd .."#;
    let world = pipeline_world(ONE_STAGE, turn_script);
    world.run_ok("cybervisor 'do it'");
    assert!(!world.path("app/sub/.cybervisor").exists());
}

#[test]
fn a_value_never_runs_as_code() {
    let pipeline_with_command = |command: &str| {
        format!(
            "stages: [{{name: A, contract: {{routes: {{ok: {{next_stage: B}}}}}}}}, \
             {{name: B, max_retries: 1, command: \"{command}\"}}]"
        )
    };

    // Each command makes the shell evaluate the value even if it is quoted, either as arithmetic or
    // with `eval`. Evaluating it would create the file `ran`.
    let comparison = "[[ {a_contract_count} -gt 3 ]]";
    let comparison_in_nested_shell = format!("/bin/bash -c '{comparison}'");
    for (command, value) in [
        (comparison, "a[$(: >ran)]"),
        (&comparison_in_nested_shell, "a[$(: >ran)]"),
        ("n={a_contract_count}; echo $((n + 1))", "a[$(: >ran)]"),
        ("eval echo {a_contract_count}", "$(: >ran)"),
    ] {
        let turn_script = format!("verdict A ok 'count: \"{value}\"'");
        let world = pipeline_world(&pipeline_with_command(command), &turn_script);
        world.run("cybervisor 'do it'").assert_failure(EXIT_FAILED, "a placeholder's value");
        assert!(!world.path("app/ran").exists(), "{command}");
    }

    // A plain number is still accepted.
    let pipeline = pipeline_with_command(comparison);
    assert_eq!(run_for_exit_code(&pipeline, "verdict A ok 'count: 5'"), Some(EXIT_SUCCESS));
}
