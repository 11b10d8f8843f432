//! Tests of `cybo`, using the mock agent, and of `cyborgy cybo`.

use std::fs;

use rig::{RunExt, World};
use serde_json::{Value, json};

/// Enters the folder `dir` and creates a cybo there, which is named after the folder.
fn init_cybo_in(world: &mut World, dir: &str) {
    world.enter_dir(dir);
    world.run_ok("cybo init --engine mock");
}

/// Launches Claude as the cybo `slug`, and returns the cybo's part of the system prompt.
fn cybo_system_prompt(world: &World, slug: &str) -> String {
    let output =
        world.command_line(&format!("cyborgy --cybo {slug} claude")).run().assert_success();
    let prompt = world.read(output.agent_arg("--append-system-prompt-file="));
    let cybo_start = prompt.find("You are ").unwrap();
    prompt[cybo_start..].to_owned()
}

#[test]
fn init_does_not_overwrite_existing_files() {
    let world = World::new();
    world.write("app/soul.md", "Mine.");
    world.run_ok("cybo init --name 地图 --role Guide --model openrouter/vendor/name");
    assert_output!(world.read("app/cybo.json"), @r#"
    {
      "slug": "di-tu",
      "name": "地图",
      "role": "Guide",
      "provider": "openrouter",
      "model": "vendor/name",
      "soul": "soul.md"
    }
    "#);
    world.run("cybo init --name Other").assert_failure(1, "already exists");
    assert_eq!(world.read("app/soul.md"), "Mine.");
}

#[test]
fn init_on_a_terminal_repeats_a_question_until_the_input_is_valid() {
    let world = World::new();
    let mut terminal = world.spawn_terminal("cybo init");
    for (question, input) in [
        ("Name [app]", "Atlas\n"),
        ("Slug [atlas]", "../x\n"),
        ("Slug [atlas]", "\n"),
        ("Role", "Planner\n"),
        ("Description", "\n"),
        ("Model", "claude\n"),
    ] {
        terminal.wait_and_type(question, input);
    }
    assert_eq!(terminal.exit_code(), Some(0));
    let manifest: Value = serde_json::from_str(&world.read("app/cybo.json")).unwrap();
    assert_eq!(
        manifest,
        json!({
            "slug": "atlas",
            "name": "Atlas",
            "role": "Planner",
            "provider": "claude",
            "soul": "soul.md",
        })
    );
}

#[test]
fn a_prompt_may_look_like_an_option_and_stdin_is_appended_to_it() {
    let mut world = World::new();
    init_cybo_in(&mut world, "atlas");
    world.run_ok("cybo link");
    for (args, expected_prompt) in [
        ("fix the model list", "fix the model list"),
        ("'- one item' --no-session", "- one item"),
        ("-- --help @atlas", "--help @atlas"),
        ("-- @someone", "@someone"),
        ("'@someone said hi'", "@someone said hi"),
        ("--no-session @atlas hi @all", "hi @all"),
    ] {
        let reply = world.run_ok(&format!("cybo {args}"));
        assert_eq!(reply, format!("The mock agent was asked: {expected_prompt}"));
    }

    let output = world.command_line("cybo review").run_with_input(b"a diff\x1b[2J\n");
    assert_eq!(
        output.stdout,
        "The mock agent was asked: review\n\n<stdin>\na diff\\u{1b}[2J\n</stdin>\n"
    );

    world.run("cybo --modle x hello").assert_failure(2, "--model");
    world.run("cybo").assert_failure(2, "there is no prompt");
    let oversized_input = vec![b'x'; 2 * 1024 * 1024];
    world
        .command_line("cybo")
        .run_with_input(&oversized_input)
        .assert_failure(1, "limited to 1 MiB");
    world.enter_dir("other");
    world.run("cybo @atlas --continue again").assert_failure(1, "no conversation in this folder");
}

#[test]
fn a_cybo_is_selected_by_flag_then_by_folder_then_by_default() {
    let mut world = World::new();
    world.run("cybo hello").assert_failure(1, "run `cybo init`");
    // Each cybo's model is set to its slug, so that `cybo model` shows which one was selected.
    for slug in ["flagged", "fallback", "near"] {
        init_cybo_in(&mut world, slug);
        world.run_ok(&format!("cybo model set {slug}"));
        world.run_ok("cybo link");
    }
    let manifest = world.read("fallback/cybo.json");
    world.write("fallback/cybo.json", manifest.replacen('{', "{\"isDefault\": true,", 1));

    world.enter_dir("near/deep");
    assert_eq!(world.run_ok("cybo --agent flagged model"), "flagged");
    assert_eq!(world.run_ok("cybo @flagged model"), "flagged");
    assert_eq!(world.run_ok("cybo model @flagged"), "flagged");
    assert_eq!(world.run_ok("cybo model"), "near");
    world.run("cybo @nothing hello").assert_failure(1, "no cybo is named `nothing`");
    world.run("cybo @near link").assert_failure(2, "acts on a folder");
    world.run("cybo --json list").assert_failure(2, "put it after the command");
    world.run_ok("cybo @nothing --agent near hello");
    world.run("cybo @../near hello").assert_failure(1, "not a valid name");

    world.enter_dir("app");
    assert_eq!(world.run_ok("cybo model"), "fallback");
    fs::remove_file(world.path("fallback/soul.md")).unwrap();
    world.run("cybo hello").assert_failure(1, "fallback/soul.md");
}

#[test]
fn a_broken_link_is_listed_and_can_be_replaced_or_removed() {
    let mut world = World::new();
    for slug in ["fine", "garbled", "moved"] {
        init_cybo_in(&mut world, slug);
        world.run_ok("cybo link");
    }
    world.write("garbled/cybo.json", "{\"slug\": \"garbled\"}");
    fs::rename(world.path("moved"), world.path("new place")).unwrap();
    world.enter_dir("new place");
    assert_output!(world.run("cybo list"), @"
    exit status: 0
    --- stdout
    SLUG     NAME      MODEL    PATH
    fine     fine      default  [WORLD]/fine
    garbled  (broken)  -        [WORLD]/garbled/cybo.json: `name` is missing
    moved    (broken)  -        the cybo's folder, [WORLD]/moved, is gone
    ");

    // The first command replaces the broken link, and the second shows that repeating it is safe.
    world.run_ok("cybo link");
    world.run_ok("cybo link");

    // A working link is not replaced by another cybo with the same slug.
    init_cybo_in(&mut world, "rival/fine");
    world.run("cybo link").assert_failure(1, "`fine` is already registered for");
    world.run("cybo unlink").assert_failure(1, "no linked cybo is here");

    world.run_ok("cybo unlink garbled");
    world.enter_dir("fine");
    world.run_ok("cybo unlink");
    assert_eq!(world.json_column("cybo list", "slug"), ["moved"]);
    assert!(world.path("fine/soul.md").exists());
}

#[test]
fn an_error_in_a_manifest_names_the_file_and_the_field() {
    let world = World::new();
    let outside_file = world.write("secret.md", "secret");
    world.symlink("app/linked.md", &outside_file);
    for (field, value, expected_error) in [
        ("slug", json!("../x"), "cybo.json: `slug`: `../x` is not a valid name"),
        ("name", json!(" "), "cybo.json: `name` is missing"),
        ("role", json!(1), "cybo.json: `role` has to be text"),
        ("engine", json!("hal"), "cybo.json: `engine`: `hal` is not an agent"),
        ("soul", json!("my soul.md"), "cybo.json: `soul`: cannot read"),
        ("soul", json!("../secret.md"), "cybo.json: `soul`: ../secret.md is outside"),
        ("soul", json!("linked.md"), "cybo.json: `soul`: linked.md is outside"),
        ("soul", json!(outside_file), "is outside"),
    ] {
        let mut manifest = json!({"slug": "a", "name": "A"});
        manifest[field] = value;
        world.write("app/cybo.json", manifest.to_string());
        world.run("cybo --engine mock hello").assert_failure(1, expected_error);
    }

    world.write("app/cybo.json", "{\n\"slug\" \"a\"}");
    let output = world.run("cybo doctor").assert_failure(1, "checks failed");
    assert!(output.stdout.contains("cybo.json: line 2"));
}

#[test]
fn files_saved_on_windows_are_read_normally_and_edits_keep_their_formatting() {
    let world = World::new();
    world.install_stand_in("claude");
    let manifest = concat!(
        "\u{feff}{\r\n",
        "\t\"slug\": \"a\",\r\n",
        "\t\"name\": \"A\",\r\n",
        "\t\"provider\": \"x\",\r\n",
        "\t\"extra\": [1,2],\r\n",
        "\t\"soul\": \"my soul.MD\"\r\n",
        "}\r\n",
    );
    world.write("app/cybo.json", manifest);
    world.write("app/my soul.MD", "\u{feff}One\r\nTwo\r\n");
    assert_eq!(cybo_system_prompt(&world, "a"), "You are A.\n\nOne\nTwo\n");

    world.run_ok("cybo model set openrouter/vendor/name");
    assert_eq!(
        world.run_json("cybo model"),
        json!({"provider": "openrouter", "model": "vendor/name"})
    );
    world.run_ok("cybo model set x");
    assert_eq!(world.read("app/cybo.json"), manifest);

    // A soul that is written inline is not mistaken for a path just because it ends in `.md`.
    world.write("app/cybo.json", manifest.replace("my soul.MD", "Always read README.md"));
    assert_eq!(cybo_system_prompt(&world, "a"), "You are A.\n\nAlways read README.md");
}

#[test]
fn when_pi_is_missing_the_error_suggests_an_installed_agent() {
    let world = World::new();
    world.install_stand_in("codex");
    world.run_ok("cybo init");
    assert_output!(world.run("cybo hello"), @"
    exit status: 127
    --- stderr
    error: PI is not installed: there is no `pi` on PATH
    hint: run `npm install -g @earendil-works/pi-coding-agent`, or run the cybo on another agent with `--engine codex`
    ");
}

#[test]
fn an_imported_cybo_is_a_snapshot_of_its_files() {
    let mut world = World::new();
    world.install_stand_in("claude");
    init_cybo_in(&mut world, "atlas");
    world.write("atlas/soul.md", "First.");
    world.run_ok("cyborgy cybo import");
    world.run_ok("cyborgy cybo import cybo.json");
    world.write("atlas/soul.md", "Second.");
    assert_eq!(cybo_system_prompt(&world, "atlas"), "You are atlas.\n\nFirst.");

    world.enter_dir("app");
    world.run("cyborgy cybo import ../atlas").assert_failure(1, "add `--force`");
    world.run_ok("cyborgy cybo import ../atlas --force");
    assert_eq!(world.json_column("cyborgy cybo list", "soul"), ["Second."]);

    world.run_ok("cyborgy cybo remove atlas");
    world.run("cyborgy --cybo atlas claude").assert_failure(1, "no cybo is named `atlas`");
    assert_eq!(world.read("atlas/soul.md"), "Second.");
}

#[test]
fn a_stored_cybo_that_differs_from_its_folder_and_an_agent_given_as_a_cybo_are_explained() {
    let world = World::new();
    world.install_stand_in("claude");
    world.run_ok("cybo init --name Atlas");
    world.run_ok("cybo link");
    world.run_ok("cyborgy cybo import");
    assert_eq!(world.run("cyborgy --cybo atlas claude").stderr, "");
    world.write("app/soul.md", "A new soul.");
    assert!(world.run("cyborgy --cybo atlas claude").stderr.contains("differs from it"));
    world.run("cybo @atlas --agent codex hello").assert_failure(1, "--engine codex");
}
