//! `init`, `use` and `validate`, and which pipeline a run takes.

use rig::{RunExt, World, snapshot_tree};

use crate::pipelines::{ONE_STAGE, pipeline_world, prompts};

fn stages(world: &World, line: &str) -> String {
    let summary = world.run_json(line);
    Vec::from_iter(
        summary["stages"].as_array().unwrap().iter().map(|stage| stage["name"].as_str().unwrap()),
    )
    .join(", ")
}

#[test]
fn init_writes_a_pipeline_that_the_mock_walks() {
    let mut world = World::new();
    world.write("app/.cybervisor/contracts/prompts/Plan.md", "Mine.");
    assert_output!(world.run("cybervisor init"), @r#"
    exit status: 0
    --- stdout
    created .cybervisor/contracts/prompts/Specify.md
    created .cybervisor/contracts/prompts/Review Spec.md
    kept    .cybervisor/contracts/prompts/Plan.md
    created .cybervisor/contracts/prompts/Tasks.md
    created .cybervisor/contracts/prompts/Review Code.md
    created .cybervisor/contracts/prompts/Verify.md
    created cybervisor.yaml
    --- stderr
    This is the standalone pipeline. Try it with `cybervisor --agent mock "the task"`, then leave out `--agent mock`.
    "#);
    world.run("cybervisor init").assert_failure(1, "cybervisor.yaml exists already");
    assert_eq!(world.read("app/.cybervisor/contracts/prompts/Plan.md"), "Mine.");
    world.run_ok("cybervisor validate");
    assert_eq!(
        stages(&world, "cybervisor 'do it' --agent mock"),
        "Specify, Review Spec, Plan, Tasks, Implement, Review Code, Verify"
    );

    world.enter_dir("kit/.specify");
    world.enter_dir("kit");
    let prompt = |stage| format!(".cybervisor/contracts/prompts/{stage}.md");
    assert_eq!(
        world.json_column("cybervisor init", "name"),
        [
            prompt("Review Spec"),
            prompt("Review Code"),
            prompt("Verify E2E"),
            "cybervisor.yaml".to_owned()
        ]
    );
    world.run_ok("cybervisor validate");
    assert_eq!(
        stages(&world, "cybervisor 'do it' --agent mock"),
        "Specify, Review Spec, Plan, Tasks, Implement, Review Code, Verify E2E"
    );
}

#[test]
fn spec_kit_commands_are_spelled_for_the_agent() {
    let world = pipeline_world(
        &ONE_STAGE.replace(
            "name: A,",
            "name: A, prompt: '{speckit_specify}|{speckit_plan}|{speckit_tasks}|',",
        ),
        "verdict A ok",
    );
    world.write("app/.claude/commands/speckit.specify.md", "");
    world.write("app/.agents/skills/speckit-plan/SKILL.md", "");
    world.run_ok("cybervisor run");
    assert_eq!(
        Vec::from_iter(prompts(&world)[0].split('|').take(3)),
        [
            "`/speckit.specify` (its instructions are in `.claude/commands/speckit.specify.md`)",
            "`/speckit-plan` (its instructions are in `.agents/skills/speckit-plan/SKILL.md`)",
            "`/speckit-tasks`"
        ]
    );
}

#[test]
fn the_default_stages_run_in_a_repository_and_say_so() {
    let mut world = World::new();
    world.run("cybervisor 'do it'").assert_failure(1, "run `cybervisor init`");
    world.write("app/.git/HEAD", "");
    world.run_ok("cybervisor use mock");
    assert!(
        world
            .run("cybervisor 'do it'")
            .assert_success()
            .stderr
            .starts_with("There is no cybervisor.yaml, so the default stages are used")
    );
    assert_eq!(
        stages(&world, "cybervisor 'do it'"),
        "Spec, Review Spec, Implement, Review Code, Verify"
    );
    world.write("app/Cybervisor.YML", "# to come\n");
    assert!(
        world
            .run("cybervisor 'do it'")
            .assert_success()
            .stderr
            .starts_with("Cybervisor.YML names no stages")
    );
    world.write("app/Cybervisor.YML", include_str!("../../src/pipeline/scaffold/default.yaml"));
    world.run_ok("cybervisor validate");
    world.enter_dir("app/src");
    world.run("cybervisor 'do it'").assert_failure(1, "[WORLD]/app has one");
}

#[test]
fn validate_shows_every_mistake_with_its_line() {
    let pipeline = "\
sandbox: {mounts: []}
hook: {api_key: THE_SECRET}
stages:
  - name: ../up
    promt: Go
    max_retries: 0
    cleanup: [/tmp]
  - name: Build
    agent: claud
    next_stage: Biuld
    prompt: |
      Fine: {objective} {} ${HOME}
      Not so: {objectve}
  - name: Build
    command: make
    read_only_paths: ['src/[']
  - name: Check
    stall_timeout: soon
    contract:
      prompt_file: x
      routes:
        ok: {injections: [status], fail: perhaps}
";
    assert_output!(pipeline_world(pipeline, "").run("cybervisor validate"), @r"
    exit status: 1
    --- stderr
    warning: cybervisor.yaml:1: `sandbox` is ignored: there is no daemon or sandbox here
        1 | sandbox: {mounts: []}
    hint: run in a container to confine the agents
    error: cybervisor.yaml:2: `hook.api_key` does not belong here
    hint: move it under `llm:` in ~/.cybervisor/config.yaml
    error: cybervisor.yaml:4: a stage's name has to serve as a file's name
        4 |   - name: ../up
    hint: use at most 200 bytes, with no `/`, `\` or `..`
    error: cybervisor.yaml:5: the key `promt` is unknown
        5 |     promt: Go
    hint: did you mean `prompt`?
    error: cybervisor.yaml:6: `max_retries` has to be a whole number of at least 1
        6 |     max_retries: 0
    hint: write one such as 3
    error: cybervisor.yaml:7: `/tmp` is not a path inside the project
        7 |     cleanup: [/tmp]
    hint: write it relative to the project's folder, without `..`
    error: cybervisor.yaml:9: `claud` is not an agent
        9 |     agent: claud
    hint: use one of claude, codex, gemini, opencode, copilot, cursor-agent, devin, grok, pi, mock
    error: cybervisor.yaml:10: no stage is named `Biuld`
       10 |     next_stage: Biuld
    hint: did you mean `Build`?
    error: cybervisor.yaml:13: nothing defines `{objectve}`
       13 |       Not so: {objectve}
    hint: did you mean `{objective}`? Or write `{{objectve}}` if it is meant as text
    error: cybervisor.yaml:14: two stages are named `Build`
       14 |   - name: Build
    hint: rename one
    error: cybervisor.yaml:16: a stage with a `command` cannot have `read_only_paths`
       16 |     read_only_paths: ['src/[']
    hint: split it into two stages
    error: cybervisor.yaml:16: error parsing glob 'src/[': unclosed character class; missing ']'
       16 |     read_only_paths: ['src/[']
    hint: correct the pattern
    error: cybervisor.yaml:18: `soon` is not a length of time
       18 |     stall_timeout: soon
    hint: write it as 90s, 20m or 2h
    error: cybervisor.yaml:20: `prompt_file` is no longer a key
       20 |       prompt_file: x
    hint: remove it: `routes` says it all
    error: cybervisor.yaml:22: `fail` has to be true or false
       22 |         ok: {injections: [status], fail: perhaps}
    hint: write one of those
    error: cybervisor.yaml:22: `status` cannot be injected
       22 |         ok: {injections: [status], fail: perhaps}
    hint: remove it, or name the field otherwise
    error: found 15 mistakes
    ");
}

#[test]
fn a_file_that_cannot_be_meant_starts_no_run() {
    for (pipeline, message) in [
        ("stagse: [{name: A}]", "did you mean `stages`?"),
        ("stages: [{name: A}]\nstages: []", "cybervisor.yaml:2: "),
        ("stages: [{name: A}]\n  x: [", "cybervisor.yaml:2: "),
        ("stages: [{name: A, contract: {routes: {ok: {next: A}}}}]", "would end the run"),
        ("stages:", "`stages` has to be a list"),
        ("- name: A", "has to be a map"),
        ("pipeline: {stages: [{name: A}]}", "move `stages` to the top level"),
        ("stages: [{name: a/b}]", "has to serve as a file's name"),
        ("stages: [{name: A, prompt: a, prompt_template: b}]", "is another name for"),
        ("stages: [{name: A, prompt: {objective}}]", "write it in quotes"),
        (&format!("stages: [{}]", "{name: A},".repeat(1001)), "limited to 1000 stages"),
    ] {
        let world = pipeline_world(pipeline, "");
        world.run("cybervisor 'do it' --agent mock").assert_failure(1, message);
        assert!(!world.path("app/.cybervisor").exists());
    }
    let world = pipeline_world(
        "hook: {}\nstages: [{name: A, retries: 2, prompt: '{id}', max_retries: '3'}]",
        "",
    );
    world.run("cybervisor validate").assert_failure(1, "found 2 mistakes");
    assert!(
        world
            .run("cybervisor run --agent mock")
            .assert_success()
            .stderr
            .contains("warning: cybervisor.yaml:2: the key `retries` is unknown")
    );
}

#[test]
fn validate_sees_the_stages_together_and_the_global_config() {
    let review = "{name: A, max_iterations: 2, contract: {routes: {ok: , again: {next_stage: B}}}}";
    let world = pipeline_world(
        &format!(
            "stages: [{review}, {{name: B, next_stage: A, cleanup: [src], read_only_paths: [src/a]}}, {{name: C}}]"
        ),
        "",
    );
    world.write(
        "home/.cybervisor/config.yaml",
        "agent_tool: claud\nllm: {agent: nope, base_url: 'ftp:x'}",
    );
    let ran = world.run("cybervisor validate").assert_failure(1, "found 6 mistakes");
    for mistake in [
        "no route leads to `C`",
        "the cap of `A` leads back",
        "removes its own read-only",
        "config.yaml:1: `claud`",
        "`nope`",
        "not a web address",
    ] {
        assert!(ran.stderr.contains(mistake), "{ran}");
    }
}

#[test]
fn a_mistyped_command_starts_no_run() {
    let world = pipeline_world(ONE_STAGE, "verdict A ok");
    for (word, hint) in [
        ("valdate", "validate"),
        ("Init", "init"),
        ("res", "resume"),
        ("submit", "no daemon"),
        ("satus", "no daemon"),
        ("sandbox", "no sandbox"),
        ("report", "`cybervisor run report`"),
        ("diff --json", "`cybervisor run diff`"),
        ("Résumé", "is not a command"),
        ("us claude", "unexpected"),
    ] {
        world.run(&format!("cybervisor {word}")).assert_failure(2, hint);
    }
    world.run("cybervisor --agent mock resume").assert_failure(2, "no effect");
    assert!(prompts(&world).is_empty());
    world.run_ok("cybervisor run valdate");
    world.run_ok("cybervisor 添加限流");
}

#[test]
fn a_file_from_windows_and_elsewhere_runs_with_the_guidance_beside_it() {
    let world = pipeline_world("stages: [", "verdict 审查 ok '问题: 无'");
    world.write(
        "shared flows/ci.yml",
        "\u{feff}stages:\r\n  - name: 审查\r\n    contract: {routes: {ok: {next_stage: B, injections: [问题]}}}\r\n  - name: B\r\n    command: |\r\n      echo {审查_contract_问题} >out\r\n",
    );
    world.write("shared flows/.cybervisor/contracts/prompts/审查.md", "BESIDE_THE_FILE");
    world.command_line("cybervisor 'do it' --config '../shared flows/ci'").run().assert_success();
    assert!(prompts(&world)[0].contains("BESIDE_THE_FILE") && world.read("app/out") == "无\n");
    assert!(
        world
            .run_ok("cybervisor validate --config '../shared flows/ci.yml' --show-guidance")
            .contains("BESIDE_THE_FILE")
    );

    world.write("app/.cybervisor/mock_artifact_payload.yaml", "status: ok\n问题: GIVEN");
    world.run_ok("cybervisor 'do it' --config '../shared flows/ci' --agent mock");
    assert_eq!(world.read("app/out"), "GIVEN\n");
}

#[test]
fn use_keeps_the_rest_of_the_config() {
    let world = World::new();
    let config = "home/.cybervisor/config.yaml";
    world.write(config, "# Mine\nharness: antigravity # for now\nnew: [1]\n");
    assert!(
        world
            .run("cybervisor use codex")
            .assert_success()
            .stderr
            .contains("Codex is not installed")
    );
    assert_eq!(world.read(config), "# Mine\nharness: codex # for now\nnew: [1]\n");

    world.write(config, "llm: {api_key: THE_SECRET\n");
    let before = snapshot_tree(&world.path("home"));
    let ran = world.run("cybervisor use claude").assert_failure(1, "config.yaml: ");
    assert!(!ran.stderr.contains("THE_SECRET") && snapshot_tree(&world.path("home")) == before);
}
