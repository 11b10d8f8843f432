//! cybervisor's way through the stages, and what the tests of its other parts share.

use std::process::{Child, Stdio};

use rig::{RunExt, World, eventually};
use serde_json::{Value, json};

/// A stage that passes once its agent has said `verdict A ok`.
pub const ONE_STAGE: &str = "stages: [{name: A, contract: {routes: {ok: }}}]";

/// A project with this pipeline, and a `claude` that runs the shell code `turn` for each prompt.
/// There, `$n` counts all turns, `say` answers, and `verdict STAGE STATUS [YAML]` writes an artifact.
pub fn pipeline_world(pipeline: &str, turn: &str) -> World {
    let world = World::new();
    world.write("app/cybervisor.yaml", pipeline);
    world.write("home/turn", turn);
    world.write("home/prompts", "");
    world.install_script(
        "claude",
        r#"say() { printf '{"type":"assistant","message":{"content":[{"type":"text","text":"%s"}]}}\n' "$1"; }
        verdict() { printf 'status: %s\n%s\n' "$2" "${3:-}" >".cybervisor/contracts/artifacts/$1.yaml"; }
        echo "$*" >>"$HOME/launches"
        while read -r prompt; do
            printf '%s\n' "$prompt" >>"$HOME/prompts"; n=$(wc -l <"$HOME/prompts")
            . "$HOME/turn" </dev/null
            echo '{"type":"result","subtype":"success","is_error":false,"usage":{"input_tokens":10,"output_tokens":2},"total_cost_usd":0.25}'
        done"#,
    );
    world
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// What the agent was sent, turn by turn.
pub fn prompts(world: &World) -> Vec<String> {
    json_lines(&world.read("home/prompts"))
        .iter()
        .map(|line| line["message"]["content"].as_str().unwrap().to_owned())
        .collect()
}

pub fn launch_count(world: &World) -> usize {
    world.read("home/launches").lines().count()
}

pub fn audit_log(world: &World) -> Vec<Value> {
    json_lines(&world.read("app/.cybervisor/logs/cybervisor.log.jsonl"))
}

/// Starts a command line, and waits until the agent has done `touch ~/busy`.
pub fn spawn_until_busy(world: &World, line: &str) -> Child {
    let child =
        world.command_line(line).stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| std::fs::remove_file(world.path("home/busy")).is_ok()));
    child
}

pub fn signal(world: &World, child: &Child, signal: &str) {
    world
        .command("/bin/sh")
        .args(["-c", &format!("kill -{signal} {}", child.id())])
        .run()
        .assert_success();
}

pub const BUILD_AND_REVIEW: &str = "
instructions: THE_INSTRUCTIONS
stages:
  - name: Build
    prompt_template: 'Build {objective} {{ok}} {\"a\": {\"b\": 1}} ${HOME} [{review_contract_problems}]'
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
pub const BUILD_STAGE_SCRIPT: &str = "case $prompt in *'Build '*'{ok}'*) verdict Build built 'Summary: THE_SUMMARY\nwhen: 2026-01-02'; return;; esac";

#[test]
fn a_review_sends_work_back_with_its_fields() {
    let world = pipeline_world(
        BUILD_AND_REVIEW,
        &format!(
            "say 'At work.\\n::error::x \\u001b[2J'; {BUILD_STAGE_SCRIPT}\n[ $n = 2 ] && verdict Review no 'problems: THE_PROBLEM' || verdict Review YES"
        ),
    );
    world.write("app/.cybervisor/contracts/prompts/Review.md", "THE_GUIDANCE_FILE");
    let ran = world.run("cybervisor 'the thing'");
    insta::with_settings!({filters => vec![(r"\d{8}-\d{6}-\w{4}", "[RUN]"), (r"\b\d+m?s +|TIME +", "[TIME] ")]}, {
        insta::assert_snapshot!(ran, @r"
        exit status: 0
        --- stderr
        Starting run [RUN].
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

        STAGE   AGENT   RESULT  ATTEMPTS  [TIME] TOKENS IN  OUT  COST
        Build   claude  built   2         [TIME] 20         4    $0.50
        Review  claude  yes     2         [TIME] 20         4    $0.50
        total                   4         [TIME] 40         8    $1.00

        The pipeline succeeded. The log is .cybervisor/logs/cybervisor.log.jsonl.
        ");
    });
    let prompts = prompts(&world);
    insta::assert_snapshot!(prompts[2].replace(world.cwd.to_str().unwrap(), "[APP]"), @r#"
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
    assert!(prompts[0].contains("${HOME} []") && !prompts[0].contains("<handoff>"));
    assert!(
        ["Review THE_SUMMARY on 2026-01-02", "THE_MEANING", "THE_GUIDANCE_FILE"]
            .iter()
            .all(|text| prompts[1].contains(text))
    );
}

#[test]
fn every_attempt_has_its_log_and_the_audit_log_only_grows() {
    let world = pipeline_world(ONE_STAGE, "say TURN_$n; [ $n = 1 ] && exit 3; verdict A ok");
    let [first, second] = [(); 2].map(|()| world.run_json("cybervisor 'do it'"));
    assert_eq!(
        [&first["total"]["attempts"], &first["total"]["input_tokens"], &first["total"]["cost_usd"]],
        [&json!(2), &json!(10), &json!(0.25)]
    );

    let audit = audit_log(&world);
    let starts: Vec<_> = audit.iter().filter(|record| record["status"] == "Running").collect();
    assert_eq!(
        Vec::from_iter(starts.iter().map(|record| &record["run_id"])),
        [&first["id"], &first["id"], &second["id"]]
    );
    for (number, start) in (1..).zip(starts) {
        assert!(
            world
                .read(format!("app/{}", start["log_path"].as_str().unwrap()))
                .contains(&format!("TURN_{number}"))
        );
        assert_eq!([&start["agent_tool"], &start["harness"]], ["claude"; 2]);
    }
    assert_eq!(
        [&audit.last().unwrap()["status"], &audit.last().unwrap()["exit_status"]],
        [&json!("RunEnded"), &json!(0)]
    );
    assert!(prompts(&world)[1].contains("did not pass: claude failed: it exited with code 3"));
}

#[test]
fn a_failing_route_or_an_overridden_request_is_no_success() {
    let reviewing = |review: &str| {
        pipeline_world(BUILD_AND_REVIEW, &format!("{BUILD_STAGE_SCRIPT}\nverdict Review {review}"))
    };
    reviewing("failed")
        .run("cybervisor 'do it'")
        .assert_failure(1, "`Review` ended with the status failed");
    let world = reviewing("no 'problems: x'");
    world.run("cybervisor 'do it'").assert_failure(3, "`Review` still wanted more work");
    assert_eq!(launch_count(&world), 4);
    world.run("cybervisor 'do it' --end-after Review").assert_failure(3, "wants more work");
}

#[test]
fn a_later_start_has_the_context_of_the_stages_before() {
    let world =
        pipeline_world(BUILD_AND_REVIEW, &format!("{BUILD_STAGE_SCRIPT}\nverdict Review yes"));
    let last_prompt = |line: &str| {
        world.run_ok(line);
        prompts(&world).pop().unwrap()
    };
    assert!(last_prompt("cybervisor 'do it' --end-before Review").contains("Build do it"));
    for line in [
        "cybervisor resume",
        "cybervisor 'do it' --start-stage Review",
        "cybervisor --start-from Review --resume --end-stage Review",
    ] {
        let prompt = last_prompt(line);
        assert!(
            prompt.contains("Review THE_SUMMARY") && prompt.contains("## Summary\nTHE_SUMMARY"),
            "{line}: {prompt}"
        );
    }
    for _ in 0..2 {
        assert!(
            !last_prompt("cybervisor 'another task' --start-stage Review").contains("THE_SUMMARY")
        );
    }
    assert!(
        rig::snapshot_tree(&world.path("app/.cybervisor/backups"))
            .keys()
            .any(|path| path.ends_with("Build.yaml"))
    );
    assert!(
        world
            .run("cybervisor --start-stage Build")
            .assert_success()
            .stderr
            .contains("[Build] built")
            && prompts(&world).concat().contains("Build another task")
    );
    world.run("cybervisor resume").assert_failure(1, "no run in this folder is waiting");
    world
        .run("cybervisor 'do it' --start-stage Review --end-before Build")
        .assert_failure(2, "before it has started");
    world
        .run("cybervisor 'do it' --start-stage review")
        .assert_failure(2, "did you mean `Review`?");
}

#[test]
fn text_in_a_command_is_quoted_and_its_exit_code_is_the_verdict() {
    let world = pipeline_world(
        "stages: [{name: A, max_retries: 2, command: 'printf \"%s|\" {objective} \"<{objective}>\" >>out; test -e ok'}]",
        "",
    );
    let objective = "it's; $(echo no) `echo no` \"*\"";
    world
        .command("cybervisor")
        .arg(objective)
        .run()
        .assert_failure(1, "did not pass in 2 attempts: its command exited with code 1");
    assert_eq!(world.read("app/out"), format!("{objective}|<{objective}>|").repeat(2));
    world.write("app/ok", "");
    world.run_ok("cybervisor resume");
    world
        .command_line("cybervisor run")
        .run_with_input(&[b'x'; 200_000])
        .assert_failure(1, "`{objective}`: a command, and each text put into it, is limited");
    world.run("cybervisor run").assert_failure(2, "the stage `A` needs one");
}

#[test]
fn lifecycle_hooks_surround_each_attempt_and_can_fail_it() {
    let log = "echo $CYBERVISOR_HOOK_PHASE $CYBERVISOR_STAGE_NAME $CYBERVISOR_STAGE_ATTEMPT $CYBERVISOR_STAGE_SUCCESS $CYBERVISOR_OBJECTIVE >>log";
    let world = pipeline_world(
        &format!(
            "{ONE_STAGE}\nhooks: {{after_stage: '{log}; test $CYBERVISOR_STAGE_ATTEMPT = 2'}}"
        ),
        "verdict A ok",
    );
    world.write(
        "home/.cybervisor/config.yaml",
        format!("hooks: {{before_stage: '{log}', after_stage: 'false'}}"),
    );
    world.run_ok("cybervisor 'a; b'");
    assert_eq!(
        world.read("app/log"),
        "before_stage A 1 a; b\nafter_stage A 1 true a; b\nbefore_stage A 2 a; b\nafter_stage A 2 true a; b\n"
    );

    world.write("app/cybervisor.yaml", format!("{ONE_STAGE}\nhooks: {{after_stage: null}}"));
    world.run_ok("cybervisor 'do it'");
    world.write("app/cybervisor.yaml", format!("{ONE_STAGE}\nhooks: {{before_stage: 'false'}}"));
    world.run("cybervisor 'do it'").assert_failure(1, "the `before_stage` hook exited with code 1");
    assert_eq!(launch_count(&world), 3);
}

#[test]
fn stages_choose_their_agent_model_and_cybo() {
    let pipeline = "stages: [{name: A, model: opus, cybo: atlas, max_iterations: 2, contract: {routes: {again: {next_stage: A}, ok: {next_stage: B}}}}, {name: B, agent: mock}]";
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
    assert_eq!(world.run_json("cybervisor 'do it' --agent mock")["stages"][0]["agent"], "mock");

    world.run_ok("cybervisor 'do it' --agent claude");
    let launches = world.read("home/launches");
    let [first, second] = Vec::from_iter(launches.lines())[..] else { unreachable!("{launches}") };
    assert!(
        first.contains("--model=opus --effort=high")
            && second.contains("--model=haiku --effort=high"),
        "{launches}"
    );
    let system_prompt =
        second.split("--append-system-prompt-file=").nth(1).unwrap().split(" --").next().unwrap();
    assert!(world.read(system_prompt).contains("You are Atlas"));
}

#[test]
fn huge_prompts_long_lines_and_bad_bytes_pass() {
    let long = r#"printf '{"type":"assistant","message":{"content":[{"type":"text","text":"\377'; head -c 2000000 /dev/zero | tr '\0' x; echo '"}]}}'"#;
    let world = pipeline_world(
        &format!("{ONE_STAGE}\nhooks: {{before_stage: 'printf \"\\377\"'}}"),
        &format!("{long}; verdict A ok"),
    );
    let objective = "é".repeat(70_000);
    let ran =
        world.command_line("cybervisor run").run_with_input(objective.as_bytes()).assert_success();
    assert!(ran.stderr.contains(&"x".repeat(2_000_000)) && prompts(&world)[0].contains(&objective));
}
