//! Tests how cybervisor moves through the stages of a pipeline. This file also has the helpers that
//! the other pipeline tests share.

use std::process::Child;

use rig::{RunExt, World};
use serde_json::Value;

/// A pipeline with a single stage, which passes once its agent has run `verdict A ok`.
pub const ONE_STAGE: &str = "stages: [{name: A, contract: {routes: {ok: }}}]";

/// A pipeline in which the `Review` stage can send work back to the `Build` stage. The prompt of
/// `Build` mixes placeholders with braces that are not placeholders.
pub const BUILD_AND_REVIEW: &str = "
instructions: THE_INSTRUCTIONS
stages:
  - name: Build
    prompt_template: 'Build {objective} {{ok}} {\"a\": {\"b\": 1}} ${HOME} \
      [{review_contract_problems}]'
    contract: {routes: {built: {next_stage: Review, injections: [Summary]}}}
  - name: Review
    prompt: 'Review {build_contract_summary} on {build_contract_when}'
    max_iterations: 2
    contract:
      routes:
        yes: {fail: false}
        no: {next_stage: Build, injections: [problems], description: THE_MEANING}
        failed: {fail: true}
";

/// The start of a turn script for [`BUILD_AND_REVIEW`]. It passes the `Build` stage and returns, so
/// the code that follows it runs only for `Review`.
pub const BUILD_STAGE_SCRIPT: &str = "case $prompt in *'Build '*'{ok}'*) \
    verdict Build built 'Summary: THE_SUMMARY\nwhen: 2026-01-02'; return;; esac";

/// Returns a world whose project has `pipeline` as its `cybervisor.yaml`, and whose `claude` runs
/// `turn_script`. [`World::install_pipeline_agent`] lists what the script can use.
pub fn pipeline_world(pipeline: &str, turn_script: &str) -> World {
    let world = World::new();
    world.write("app/cybervisor.yaml", pipeline);
    world.install_pipeline_agent(turn_script);
    world
}

/// Returns how many times the agent's process has been started.
pub fn launch_count(world: &World) -> usize {
    world.read("home/launches").lines().count()
}

/// Returns the records in the project's audit log, oldest first.
pub fn audit_log(world: &World) -> Vec<Value> {
    let log = world.read("app/.cybervisor/logs/cybervisor.log.jsonl");
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Sends `child` the signal that has this name, such as `TERM`.
pub fn send_signal(world: &World, child: &Child, signal_name: &str) {
    let kill_command = format!("kill -{signal_name} {}", child.id());
    world.command("/bin/sh").args(["-c", &kill_command]).run().assert_success();
}

#[test]
fn a_review_sends_work_back_with_its_fields() {
    // Every reply contains a terminal escape sequence, and a line that CI could take for a command.
    // The first review, in turn 2, rejects the work, and the second accepts it.
    let turn_script = format!(
        "say 'At work.\\n::error::x \\u001b[2J'; {BUILD_STAGE_SCRIPT}\n\
         [ $n = 2 ] && verdict Review no 'problems: THE_PROBLEM' || verdict Review YES"
    );
    let world = pipeline_world(BUILD_AND_REVIEW, &turn_script);
    world.write("app/.cybervisor/contracts/prompts/Review.md", "THE_GUIDANCE_FILE");

    let output = world.run("cybervisor 'the thing'");
    let masks = vec![(r"\d{8}-\d{6}-\w{4}", "[RUN]"), (r"\b\d+m?s +|TIME +", "[TIME] ")];
    insta::with_settings!({filters => masks}, {
        insta::assert_snapshot!(output, @r"
        exit status: 0
        --- stderr
        Starting run [RUN].
        warning: Sandbox: None, as this kernel has no usable Landlock. Agents and commands can read and write all that you can.
        This is not a project in Git, so the run takes no checkpoints: `diff`, `undo` and the inspection of its changes are not available.
        [Build] attempt 1 of 3, on claude
          | At work.
          | ::error::x \u{1b}[2J
        [Build] built
        [Review] attempt 1 of 3, on claude
          | At work.
          | ::error::x \u{1b}[2J
        [Review] no
        [Build] visit 2, attempt 1 of 3, on claude
          | At work.
          | ::error::x \u{1b}[2J
        [Build] built
        [Review] visit 2, attempt 1 of 3, on claude
          | At work.
          | ::error::x \u{1b}[2J
        [Review] yes

        The pipeline succeeded, but no checks ran.

        Run      [RUN]
        Task     the thing
        Checks   none ran
        Sandbox  None, as this kernel has no usable Landlock. Agents and commands can read and write all that you can.
        Log      .cybervisor/logs/cybervisor.log.jsonl

        STAGE   AGENT   RESULT  ATTEMPTS  [TIME] TOKENS IN  OUT  COST
        Build   claude  built   2         [TIME] 20         4    $0.50
        Review  claude  yes     2         [TIME] 20         4    $0.50
        total                   4         [TIME] 40         8    $1.00
        ");
    });

    let prompts = world.prompts();
    let second_build_prompt = prompts[2].replace(world.cwd.to_str().unwrap(), "[APP]");
    insta::assert_snapshot!(second_build_prompt, @r#"
    <instructions>
    THE_INSTRUCTIONS
    </instructions>

    Build the thing {ok} {"a": {"b": 1}} ${HOME} [THE_PROBLEM]

    <handoff>
    The stage "Review" ended with the status `no`, and hands you this:

    ## problems
    THE_PROBLEM
    </handoff>

    <rules>
    Nobody is watching this run, and nobody can answer a question or approve a plan. Where something is unclear, take the most reasonable choice and say that you did. Do the work now, and report only what is true of it.

    Relative paths in this prompt start from `[APP]`.
    </rules>

    <contract_guidance>
    When the work of this stage is done, and not before, write its result to the YAML file `[APP]/.cybervisor/contracts/artifacts/Build.yaml`. The pipeline reads that file and not your reply. Choose the one status below that is true, even if it is not the one hoped for, and write the file in the form shown for it, with your own text in place of each <…>.

    `built`
    ```yaml
    status: built
    Summary: |
      <Summary>
    ```
    </contract_guidance>
    "#);

    let first_build_prompt = &prompts[0];
    assert!(first_build_prompt.contains("${HOME} []"));
    assert!(!first_build_prompt.contains("<handoff>"));

    let first_review_prompt = &prompts[1];
    for expected in ["Review THE_SUMMARY on 2026-01-02", "THE_MEANING", "THE_GUIDANCE_FILE"] {
        assert!(first_review_prompt.contains(expected));
    }
}

#[test]
fn every_attempt_has_its_own_log_and_the_audit_log_is_append_only() {
    // The agent crashes in its first turn, so the first run has two attempts.
    let world = pipeline_world(ONE_STAGE, "say TURN_$n; [ $n = 1 ] && exit 3; verdict A ok");
    let first_run = world.run_json("cybervisor 'do it'");
    let second_run = world.run_json("cybervisor 'do it'");
    assert_eq!(first_run["total"]["attempts"], 2);
    assert_eq!(first_run["total"]["input_tokens"], 10);
    assert_eq!(first_run["total"]["cost_usd"], 0.25);

    let records = audit_log(&world);
    let attempts: Vec<_> = records.iter().filter(|record| record["status"] == "Running").collect();
    let run_ids: Vec<_> = attempts.iter().map(|attempt| &attempt["run_id"]).collect();
    assert_eq!(run_ids, [&first_run["id"], &first_run["id"], &second_run["id"]]);
    for (turn_number, attempt) in (1..).zip(attempts) {
        let log_path = attempt["log_path"].as_str().unwrap();
        let log = world.read(format!("app/{log_path}"));
        assert!(log.contains(&format!("TURN_{turn_number}")));
        assert_eq!(attempt["agent_tool"], "claude");
        assert_eq!(attempt["harness"], "claude");
    }

    let last_record = records.last().unwrap();
    assert_eq!(last_record["status"], "RunEnded");
    assert_eq!(last_record["exit_status"], 0);
    assert!(world.prompts()[1].contains("did not pass: claude failed: it exited with code 3"));
}

#[test]
fn a_failing_route_or_an_overridden_request_for_more_work_is_not_a_success() {
    let world_with_review = |verdict_args: &str| {
        let turn_script = format!("{BUILD_STAGE_SCRIPT}\nverdict Review {verdict_args}");
        pipeline_world(BUILD_AND_REVIEW, &turn_script)
    };
    world_with_review("failed")
        .run("cybervisor 'do it'")
        .assert_failure(1, "`Review` ended with the status failed");

    // This review always asks for more work. `max_iterations` overrides that in the first run, and
    // `--end-after` does in the second.
    let world = world_with_review("no 'problems: x'");
    world.run("cybervisor 'do it'").assert_failure(3, "`Review` still wanted more work");
    assert_eq!(launch_count(&world), 4);
    world.run("cybervisor 'do it' --end-after Review").assert_failure(3, "wants more work");
}

#[test]
fn a_run_that_starts_at_a_later_stage_has_the_context_of_the_earlier_stages() {
    let turn_script = format!("{BUILD_STAGE_SCRIPT}\nverdict Review yes");
    let world = pipeline_world(BUILD_AND_REVIEW, &turn_script);
    let run_for_last_prompt = |command_line: &str| {
        world.run_ok(command_line);
        world.prompts().pop().unwrap()
    };
    let prompt = run_for_last_prompt("cybervisor 'do it' --end-before Review");
    assert!(prompt.contains("Build do it"));
    for command_line in [
        "cybervisor resume",
        "cybervisor 'do it' --start-stage Review",
        "cybervisor --start-from Review --resume --end-stage Review",
    ] {
        let prompt = run_for_last_prompt(command_line);
        assert!(prompt.contains("Review THE_SUMMARY"), "{command_line}: {prompt}");
        assert!(prompt.contains("## Summary\nTHE_SUMMARY"), "{command_line}: {prompt}");
    }

    // A different task does not inherit that context, not even on its second run. The artifact of
    // the earlier task is in the backups.
    for _ in 0..2 {
        let prompt = run_for_last_prompt("cybervisor 'another task' --start-stage Review");
        assert!(!prompt.contains("THE_SUMMARY"));
    }
    let backups = rig::snapshot_tree(&world.path("app/.cybervisor/backups"));
    assert!(backups.keys().any(|path| path.ends_with("Build.yaml")));

    // A run that is given no task uses the task of the previous run.
    let output = world.run("cybervisor --start-stage Build").assert_success();
    assert!(output.stderr.contains("[Build] built"));
    assert!(world.prompts().concat().contains("Build another task"));

    world.run("cybervisor resume").assert_failure(1, "no run in this folder is waiting");
    world
        .run("cybervisor 'do it' --start-stage Review --end-before Build")
        .assert_failure(2, "before it has started");
    world
        .run("cybervisor 'do it' --start-stage review")
        .assert_failure(2, "did you mean `Review`?");
}

#[test]
fn a_command_stage_quotes_its_placeholders_and_passes_by_its_exit_code() {
    let pipeline = "stages: [{name: A, max_retries: 2, \
        command: 'printf \"%s|\" {objective} \"<{objective}>\" >>out; test -e ok'}]";
    let world = pipeline_world(pipeline, "");
    let objective = "it's; $(echo no) `echo no` \"*\"";
    world
        .command("cybervisor")
        .arg(objective)
        .run()
        .assert_failure(1, "did not pass in 2 attempts: its command exited with code 1");
    let output_per_attempt = format!("{objective}|<{objective}>|");
    assert_eq!(world.read("app/out"), output_per_attempt.repeat(2));

    world.write("app/ok", "");
    world.run_ok("cybervisor resume");

    let oversized_objective = [b'x'; 200_000];
    world
        .command_line("cybervisor run")
        .run_with_input(&oversized_objective)
        .assert_failure(1, "`{objective}`: a command, and each text put into it, is limited");
    world.run("cybervisor run").assert_failure(2, "the stage `A` needs one");
}

#[test]
fn lifecycle_hooks_surround_each_attempt_and_can_fail_it() {
    let log_variables = "echo $CYBERVISOR_HOOK_PHASE $CYBERVISOR_STAGE_NAME \
        $CYBERVISOR_STAGE_ATTEMPT $CYBERVISOR_STAGE_SUCCESS $CYBERVISOR_OBJECTIVE >>log";
    // The project's `after_stage` hook replaces the user's, and fails the first attempt.
    let after_stage = format!("{log_variables}; test $CYBERVISOR_STAGE_ATTEMPT = 2");
    let pipeline = format!("{ONE_STAGE}\nhooks: {{after_stage: '{after_stage}'}}");
    let world = pipeline_world(&pipeline, "verdict A ok");
    let user_config = format!("hooks: {{before_stage: '{log_variables}', after_stage: 'false'}}");
    world.write("home/.cybervisor/config.yaml", user_config);
    world.run_ok("cybervisor 'a; b'");
    assert_eq!(
        world.read("app/log"),
        "before_stage A 1 a; b\n\
         after_stage A 1 true a; b\n\
         before_stage A 2 a; b\n\
         after_stage A 2 true a; b\n"
    );

    // A project turns off one of the user's hooks with `null`.
    world.write("app/cybervisor.yaml", format!("{ONE_STAGE}\nhooks: {{after_stage: null}}"));
    world.run_ok("cybervisor 'do it'");

    // When `before_stage` fails, the agent is not launched.
    world.write("app/cybervisor.yaml", format!("{ONE_STAGE}\nhooks: {{before_stage: 'false'}}"));
    world.run("cybervisor 'do it'").assert_failure(1, "the `before_stage` hook exited with code 1");
    assert_eq!(launch_count(&world), 3);
}

#[test]
fn stages_choose_their_agent_model_and_cybo() {
    let pipeline = "stages: [\
        {name: A, model: opus, cybo: atlas, max_iterations: 2, \
        contract: {routes: {again: {next_stage: A}, ok: {next_stage: B}}}}, \
        {name: B, agent: mock}]";
    let mut world = pipeline_world(pipeline, "[ $n = 1 ] && verdict A again || verdict A ok");
    world.write(
        "home/.cybervisor/config.yaml",
        "harness: codex\nstage_overrides: {A: {effort: high, iterations: {2: {model: haiku}}}}",
    );
    world.run("cybervisor 'do it' --agent claude").assert_failure(1, "no cybo is named `atlas`");

    world.enter_dir("atlas");
    world.run_ok("cybo init --name Atlas --engine codex");
    world.run_ok("cybo link");
    world.enter_dir("app");
    world.run("cybervisor 'do it'").assert_failure(127, "stage `A`: Codex is not installed");
    let summary = world.run_json("cybervisor 'do it' --agent mock");
    assert_eq!(summary["stages"][0]["agent"], "mock");

    world.run_ok("cybervisor 'do it' --agent claude");
    let launch_log = world.read("home/launches");
    let launches: Vec<_> = launch_log.lines().collect();
    assert_eq!(launches.len(), 2, "{launch_log}");
    assert!(launches[0].contains("--model=opus --effort=high"), "{launch_log}");
    assert!(launches[1].contains("--model=haiku --effort=high"), "{launch_log}");

    // The path contains a space, so it extends to the next option.
    let from_path_onward = launches[1].split("--append-system-prompt-file=").nth(1).unwrap();
    let system_prompt_path = from_path_onward.split(" --").next().unwrap();
    assert!(world.read(system_prompt_path).contains("You are Atlas"));
}

#[test]
fn huge_prompts_long_lines_and_invalid_utf8_do_not_fail_a_run() {
    // The hook and the agent both print the byte `\377`, which is never valid in UTF-8.
    let pipeline = format!("{ONE_STAGE}\nhooks: {{before_stage: 'printf \"\\377\"'}}");
    let print_long_reply = concat!(
        r#"printf '{"type":"assistant","message":{"content":[{"type":"text","text":"\377'; "#,
        r"head -c 2000000 /dev/zero | tr '\0' x; ",
        r#"echo '"}]}}'"#,
    );
    let world = pipeline_world(&pipeline, &format!("{print_long_reply}; verdict A ok"));
    let objective = "é".repeat(70_000);

    let output =
        world.command_line("cybervisor run").run_with_input(objective.as_bytes()).assert_success();
    assert!(output.stderr.contains(&"x".repeat(2_000_000)));
    assert!(world.prompts()[0].contains(&objective));
}
