//! Tests what a run tells its user afterwards, how the user answers it, and what a failed command
//! hands to another stage.

use rig::{World, default_stages_script};

use crate::pipelines::{ONE_STAGE, pipeline_world};

/// Returns a project on the default stages, whose agent runs its branch of `cases` in each.
fn default_stages_world(cases: &str) -> World {
    pipeline_world("checks: test ! -e broken", &default_stages_script(cases))
}

#[test]
fn the_report_is_the_same_afterwards_in_json_in_a_file_and_in_the_job_summary() {
    let mut world = default_stages_world("Implement) echo x >new.sh; env >~/agent-env;;");
    world.set_env("GITHUB_STEP_SUMMARY", world.write("summary.md", "Earlier.\n"));
    world.run("cybervisor status").assert_failure(1, "no run has been started in this folder");
    let report = world.run_json("cybervisor 'Add a script'");
    assert_eq!(world.run_json("cybervisor report"), report);
    assert_eq!(world.run_json("cybervisor status"), report);

    let markdown = world.read("app/.cybervisor/report.md");
    assert_eq!(world.run("cybervisor report --markdown").stdout, markdown);
    assert_eq!(world.read("summary.md"), format!("Earlier.\n{markdown}"));
    assert!(!world.read("home/agent-env").contains("GITHUB_STEP_SUMMARY"));

    let masks = vec![(r"\d{8}-\d{6}-\w{4}", "[RUN]"), (r"\b\d+m?s +|TIME +", "[TIME] ")];
    insta::with_settings!({filters => masks}, {
        insta::assert_snapshot!(world.run_ok("cybervisor report"), @"
        The pipeline succeeded, and its checks passed.

        Run      [RUN]
        Task     Add a script
        Checks   from the pipeline file
        Sandbox  None, as this kernel has no usable Landlock. Agents and commands can read and write all that you can.
        Log      .cybervisor/logs/cybervisor.log.jsonl

        CHECK             BEFORE  AFTER
        test ! -e broken  passed  passed

        1 changed file:
          - added new.sh

        STAGE        AGENT   RESULT       ATTEMPTS  [TIME] TOKENS IN  OUT  COST
        Spec         claude  specified    1         [TIME] 10         2    $0.25
        Review Spec  claude  approved     1         [TIME] 10         2    $0.25
        Implement    claude  implemented  1         [TIME] 10         2    $0.25
        Review Code  claude  approved     1         [TIME] 10         2    $0.25
        Verify       claude  verified     1         [TIME] 10         2    $0.25
        total                             5         [TIME] 50         10   $1.25

        Spec (specified):
          | specification:
          | THE_SPECIFICATION

        Implement (implemented):
          | summary:
          | 82 passed

        Verify (verified):
          | evidence:
          | THE_EVIDENCE

        Next:
          - run `cybervisor diff` to see the changes, and `cybervisor undo` to take them back
        ");
    });
}

#[test]
fn a_blocked_run_prints_its_reason_and_resume_hands_on_the_answer() {
    let block = "Implement) case $prompt in
        *THE_ANSWER*) echo x >new.sh;;
        *) verdict Implement blocked 'Reason: Which database?';; esac;;";
    let world = default_stages_world(block);
    let output = world.run("cybervisor 'do it'").assert_failure(1, "Which database?");
    assert!(output.stderr.contains("cybervisor resume \"your answer\""), "{output}");
    assert!(world.run_ok("cybervisor status").contains("Which database?"));

    assert_eq!(world.run_json("cybervisor resume THE_ANSWER")["verdict"], "verified");
    assert!(world.prompts().last().unwrap().contains("THE_ANSWER"));
}

#[test]
fn a_secret_in_a_checks_output_reaches_no_report_log_or_prompt() {
    let mut world = default_stages_world("Implement) echo x >new.sh;;");
    world.set_env("DEPLOY_TOKEN", "hunter2hunter2");
    let output = world.run("cybervisor 'do it' --check 'echo got $DEPLOY_TOKEN; false'");
    output.assert_failure(3, "was failing before");
    assert!(world.run_ok("cybervisor report").contains("got [hidden:DEPLOY_TOKEN]"));
    for (path, content) in rig::snapshot_tree(&world.path("")) {
        let is_leaked =
            !path.starts_with("bin") && String::from_utf8_lossy(&content).contains("hunter2");
        assert!(!is_leaked, "{}", path.display());
    }
}

#[test]
fn the_model_and_the_role_apply_to_the_run_and_to_its_resume() {
    let world = pipeline_world(ONE_STAGE, "[ $n -gt 1 ] || exit 1; verdict A ok");
    world.write("app/cybervisor.yaml", ONE_STAGE.replace("name: A,", "name: A, max_retries: 1,"));
    world.run("cybervisor 'do it' --role critic").assert_failure(1, "critic");
    world.run_ok("cyborgy roles create critic --instructions THE_ROLE");
    world.run("cybervisor 'do it' --role critic --model haiku").assert_failure(1, "did not pass");
    world.run_ok("cybervisor resume");

    let launches = world.read("home/launches");
    let last_launch = launches.lines().last().unwrap();
    assert!(last_launch.contains("--model=haiku"), "{launches}");
    // The path contains a space, so it extends to the next option.
    let from_path_onward = last_launch.split("--append-system-prompt-file=").nth(1).unwrap();
    assert!(world.read(from_path_onward.split(" --").next().unwrap()).contains("THE_ROLE"));
}

#[test]
fn a_failed_command_hands_its_output_to_the_stage_in_on_failure() {
    let pipeline = "stages:
  - {name: Test, command: 'echo THE_OUTPUT; test -e fixed', on_failure: Fix}
  - {name: Fix, max_visits: 2, contract: {routes: {fixed: {next_stage: Test}}}}";
    let world = pipeline_world(pipeline, "verdict Fix fixed; [ $n = 1 ] || touch fixed");
    world.run_ok("cybervisor validate");
    world.run_ok("cybervisor 'do it'");
    assert_eq!(world.prompts().len(), 2);
    assert!(world.prompts()[0].contains("THE_OUTPUT"));

    // A command that passes at once skips the stage that would fix it.
    world.run_ok("cybervisor 'do it'");
    assert_eq!(world.prompts().len(), 2);

    // A run that ends without passing the command has failed, whatever the agent says.
    let without_retest = pipeline.replace("fixed: {next_stage: Test}", "fixed: {fail: false}");
    let world = pipeline_world(&without_retest, "verdict Fix fixed");
    world.run("cybervisor 'do it'").assert_failure(1, "`Test`");

    let world = pipeline_world(&pipeline.replace("on_failure: Fix", "on_failure: Fxi"), "");
    world.run("cybervisor validate").assert_failure(1, "Fxi");
}
