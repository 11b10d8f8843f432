//! Tests cybervisor's `init`, `use` and `validate` commands, and how a run finds its pipeline file.

use rig::{RunExt, World, snapshot_tree};

use crate::pipelines::{ONE_STAGE, pipeline_world};

/// Runs a pipeline, and returns the names of the stages in its summary, separated by commas.
fn run_and_list_stages(world: &World, command_line: &str) -> String {
    let summary = world.run_json(command_line);
    let stages = summary["stages"].as_array().unwrap();
    let names: Vec<_> = stages.iter().map(|stage| stage["name"].as_str().unwrap()).collect();
    names.join(", ")
}

#[test]
fn init_writes_a_pipeline_that_the_mock_agent_completes() {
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
        run_and_list_stages(&world, "cybervisor 'do it' --agent mock"),
        "Specify, Review Spec, Plan, Tasks, Implement, Review Code, Verify"
    );

    // A project with a `.specify` folder uses Spec Kit, and gets the pipeline for that.
    world.enter_dir("kit/.specify");
    world.enter_dir("kit");
    let prompt_path = |stage| format!(".cybervisor/contracts/prompts/{stage}.md");
    let expected_files = [
        prompt_path("Review Spec"),
        prompt_path("Review Code"),
        prompt_path("Verify E2E"),
        "cybervisor.yaml".to_owned(),
    ];
    assert_eq!(world.json_column("cybervisor init", "name"), expected_files);
    world.run_ok("cybervisor validate");
    assert_eq!(
        run_and_list_stages(&world, "cybervisor 'do it' --agent mock"),
        "Specify, Review Spec, Plan, Tasks, Implement, Review Code, Verify E2E"
    );
}

#[test]
fn spec_kit_placeholders_expand_to_the_commands_that_the_agent_has() {
    let pipeline = ONE_STAGE.replace(
        "name: A,",
        "name: A, prompt: '{speckit_specify}|{speckit_plan}|{speckit_tasks}|',",
    );
    let world = pipeline_world(&pipeline, "verdict A ok");
    world.write("app/.claude/commands/speckit.specify.md", "");
    world.write("app/.agents/skills/speckit-plan/SKILL.md", "");
    world.run_ok("cybervisor run");

    let prompt = world.prompts().remove(0);
    let expansions: Vec<_> = prompt.split('|').take(3).collect();
    assert_eq!(
        expansions,
        [
            "`/speckit.specify` (its instructions are in `.claude/commands/speckit.specify.md`)",
            "`/speckit-plan` (its instructions are in `.agents/skills/speckit-plan/SKILL.md`)",
            "`/speckit-tasks`"
        ]
    );
}

#[test]
fn a_repository_without_a_pipeline_runs_the_default_stages_with_a_notice() {
    let mut world = World::new();
    world.run("cybervisor 'do it'").assert_failure(1, "run `cybervisor init`");

    world.write("app/.git/HEAD", "");
    world.run_ok("cybervisor use mock");
    let output = world.run("cybervisor 'do it'").assert_success();
    let notice = "There is no cybervisor.yaml, so the default stages are used";
    assert!(output.stderr.starts_with(notice));
    assert_eq!(
        run_and_list_stages(&world, "cybervisor 'do it'"),
        "Spec, Review Spec, Implement, Review Code, Verify"
    );

    world.write("app/Cybervisor.YML", "# to come\n");
    let output = world.run("cybervisor 'do it'").assert_success();
    assert!(output.stderr.starts_with("Cybervisor.YML does not define any stages"));

    world.write("app/Cybervisor.YML", include_str!("../../src/pipeline/scaffold/default.yaml"));
    world.run_ok("cybervisor validate");

    // A subfolder does not fall back to the default stages when its parent has a pipeline file.
    world.enter_dir("app/src");
    world.run("cybervisor 'do it'").assert_failure(1, "[WORLD]/app has one");
}

#[test]
fn validate_shows_every_mistake_with_its_line() {
    let pipeline = "\
server: {port: 8765}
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
    let world = pipeline_world(pipeline, "");
    assert_output!(world.run("cybervisor validate"), @r"
    exit status: 1
    --- stderr
    warning: cybervisor.yaml:1: `server` is ignored: there is no daemon here
        1 | server: {port: 8765}
    hint: remove it
    error: cybervisor.yaml:2: `hook.api_key` does not belong here
    hint: move it under `llm:` in ~/.cybervisor/config.yaml
    error: cybervisor.yaml:4: a stage's name has to be usable as a file name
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
fn an_invalid_pipeline_file_starts_no_run() {
    let too_many_stages = format!("stages: [{}]", "{name: A},".repeat(1001));
    for (pipeline, expected_error) in [
        ("stagse: [{name: A}]", "did you mean `stages`?"),
        ("stages: [{name: A}]\nstages: []", "cybervisor.yaml:2: "),
        ("stages: [{name: A}]\n  x: [", "cybervisor.yaml:2: "),
        ("stages: [{name: A, contract: {routes: {ok: {next: A}}}}]", "would end the run"),
        ("stages:", "`stages` has to be a list"),
        ("- name: A", "has to be a map"),
        ("pipeline: {stages: [{name: A}]}", "move `stages` to the top level"),
        ("stages: [{name: a/b}]", "has to be usable as a file name"),
        ("stages: [{name: A, prompt: a, prompt_template: b}]", "is another name for"),
        ("stages: [{name: A, prompt: {objective}}]", "write it in quotes"),
        (&too_many_stages, "limited to 1000 stages"),
    ] {
        let world = pipeline_world(pipeline, "");
        world.run("cybervisor 'do it' --agent mock").assert_failure(1, expected_error);
        assert!(!world.path("app/.cybervisor").exists());
    }
}

#[test]
fn a_minor_mistake_fails_validate_but_is_only_a_warning_in_a_run() {
    let pipeline = "hook: {}\nstages: [{name: A, retries: 2, prompt: '{id}', max_retries: '3'}]";
    let world = pipeline_world(pipeline, "");
    world.run("cybervisor validate").assert_failure(1, "found 2 mistakes");
    let output = world.run("cybervisor run --agent mock").assert_success();
    assert!(output.stderr.contains("warning: cybervisor.yaml:2: the key `retries` is unknown"));
}

#[test]
fn validate_finds_mistakes_across_stages_and_in_the_global_config() {
    let pipeline = "stages: [\
        {name: A, max_iterations: 2, contract: {routes: {ok: , again: {next_stage: B}}}}, \
        {name: B, next_stage: A, cleanup: [src], read_only_paths: [src/a]}, \
        {name: C}]";
    let world = pipeline_world(pipeline, "");
    world.write(
        "home/.cybervisor/config.yaml",
        "agent_tool: claud\nllm: {agent: nope, base_url: 'ftp:x'}",
    );

    let output = world.run("cybervisor validate").assert_failure(1, "found 6 mistakes");
    for mistake in [
        "no route leads to `C`",
        "the cap of `A` leads back",
        "removes its own read-only",
        "config.yaml:1: `claud`",
        "`nope`",
        "not a web address",
    ] {
        assert!(output.stderr.contains(mistake), "{output}");
    }
}

#[test]
fn a_mistyped_command_starts_no_run() {
    let world = pipeline_world(ONE_STAGE, "verdict A ok");
    for (args, expected_hint) in [
        ("valdate", "validate"),
        ("Init", "init"),
        ("res", "resume"),
        ("submit", "no daemon"),
        ("satus", "`cybervisor status`"),
        ("sandbox", "in a sandbox already"),
        ("refactor", "`cybervisor run refactor`"),
        ("tidy --json", "`cybervisor run tidy`"),
        ("Résumé", "is not a command"),
        ("us claude", "unexpected"),
    ] {
        world.run(&format!("cybervisor {args}")).assert_failure(2, expected_hint);
    }
    world.run("cybervisor --agent mock resume").assert_failure(2, "no effect");
    assert!(world.prompts().is_empty());

    // A single word is a task if it follows `run`, or if its language is written without spaces.
    world.run_ok("cybervisor run valdate");
    world.run_ok("cybervisor 添加限流");
}

#[test]
fn a_pipeline_in_windows_format_outside_the_project_runs_with_the_guidance_beside_it() {
    // The project's own pipeline file is invalid, so a run that read it would fail.
    let world = pipeline_world("stages: [", "verdict 审查 ok '问题: 无'");
    let pipeline_with_bom_and_crlf = concat!(
        "\u{feff}stages:\r\n",
        "  - name: 审查\r\n",
        "    contract: {routes: {ok: {next_stage: B, injections: [问题]}}}\r\n",
        "  - name: B\r\n",
        "    command: |\r\n",
        "      echo {审查_contract_问题} >out\r\n",
    );
    world.write("shared flows/ci.yml", pipeline_with_bom_and_crlf);
    world.write("shared flows/.cybervisor/contracts/prompts/审查.md", "BESIDE_THE_FILE");

    world.command_line("cybervisor 'do it' --config '../shared flows/ci'").run().assert_success();
    assert!(world.prompts()[0].contains("BESIDE_THE_FILE"));
    assert_eq!(world.read("app/out"), "无\n");
    let guidance =
        world.run_ok("cybervisor validate --config '../shared flows/ci.yml' --show-guidance");
    assert!(guidance.contains("BESIDE_THE_FILE"));

    // The mock agent uses this file as its artifact.
    world.write("app/.cybervisor/mock_artifact_payload.yaml", "status: ok\n问题: GIVEN");
    world.run_ok("cybervisor 'do it' --config '../shared flows/ci' --agent mock");
    assert_eq!(world.read("app/out"), "GIVEN\n");
}

#[test]
fn the_use_command_keeps_the_rest_of_the_config() {
    let world = World::new();
    let config_path = "home/.cybervisor/config.yaml";
    world.write(config_path, "# Mine\nharness: antigravity # for now\nnew: [1]\n");
    let output = world.run("cybervisor use codex").assert_success();
    assert!(output.stderr.contains("Codex is not installed"));
    assert_eq!(world.read(config_path), "# Mine\nharness: codex # for now\nnew: [1]\n");

    // A config that cannot be parsed is left unchanged, and the error does not quote it.
    world.write(config_path, "llm: {api_key: THE_SECRET\n");
    let home_before = snapshot_tree(&world.path("home"));
    let output = world.run("cybervisor use claude").assert_failure(1, "config.yaml: ");
    assert!(!output.stderr.contains("THE_SECRET"));
    assert!(snapshot_tree(&world.path("home")) == home_before);
}
