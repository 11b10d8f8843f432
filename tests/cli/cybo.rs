//! `cybo`, on the mock agent, and `cyborgy cybo`.

use std::fs;

use rig::{RunExt, World};
use serde_json::json;

fn make(world: &mut World, slug: &str) {
    world.enter_dir(slug);
    world.run_ok("cybo init --engine mock");
}

/// The prompt that an agent gets for the cybo `slug`.
fn prompt_of(world: &World, slug: &str) -> String {
    let prompt = world.read(
        world
            .command_line(&format!("cyborgy --cybo {slug} claude"))
            .run()
            .assert_success()
            .agent_arg("--append-system-prompt-file="),
    );
    prompt[prompt.find("You are ").unwrap()..].to_owned()
}

#[test]
fn init_overwrites_nothing() {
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
fn on_a_terminal_init_asks_until_the_answers_are_valid() {
    let world = World::new();
    let mut terminal = world.spawn_terminal("cybo init");
    for (shown, typed) in [
        ("Name [app]", "Atlas\n"),
        ("Slug [atlas]", "../x\n"),
        ("Slug [atlas]", "\n"),
        ("Role", "Planner\n"),
        ("Description", "\n"),
        ("Model", "claude\n"),
    ] {
        terminal.wait_and_type(shown, typed);
    }
    assert_eq!(terminal.exit_code(), Some(0));
    let manifest: serde_json::Value = serde_json::from_str(&world.read("app/cybo.json")).unwrap();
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
fn prompts_may_look_like_options_and_stdin_is_context() {
    let mut world = World::new();
    make(&mut world, "atlas");
    world.run_ok("cybo link");
    for (args, prompt) in [
        ("fix the model list", "fix the model list"),
        ("'- one item' --no-session", "- one item"),
        ("-- --help @atlas", "--help @atlas"),
        ("-- @someone", "@someone"),
        ("'@someone said hi'", "@someone said hi"),
        ("--no-session @atlas hi @all", "hi @all"),
    ] {
        assert_eq!(
            world.run_ok(&format!("cybo {args}")),
            format!("The mock agent was asked: {prompt}")
        );
    }
    let piped = world.command_line("cybo review").run_with_input(b"a diff\x1b[2J\n");
    assert_eq!(
        piped.stdout,
        "The mock agent was asked: review\n\n<stdin>\na diff\\u{1b}[2J\n</stdin>\n"
    );
    world.run("cybo --modle x hello").assert_failure(2, "--model");
    world.run("cybo").assert_failure(2, "there is no prompt");
    world
        .command_line("cybo")
        .run_with_input(&[b'x'; 2 << 20])
        .assert_failure(1, "limited to 1 MiB");
    world.enter_dir("other");
    world.run("cybo @atlas --continue again").assert_failure(1, "no conversation in this folder");
}

#[test]
fn a_cybo_is_found_by_flag_then_folder_then_default() {
    let mut world = World::new();
    world.run("cybo hello").assert_failure(1, "run `cybo init`");
    for slug in ["flagged", "fallback", "near"] {
        make(&mut world, slug);
        world.run_ok(&format!("cybo model set {slug}"));
        world.run_ok("cybo link");
    }
    world.write(
        "fallback/cybo.json",
        world.read("fallback/cybo.json").replacen('{', "{\"isDefault\": true,", 1),
    );

    world.enter_dir("near/deep");
    let found =
        ["cybo --agent flagged model", "cybo @flagged model", "cybo model @flagged", "cybo model"]
            .map(|line| world.run_ok(line));
    assert_eq!(found, ["flagged", "flagged", "flagged", "near"]);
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
fn broken_links_are_listed_and_give_way() {
    let mut world = World::new();
    for slug in ["fine", "garbled", "moved"] {
        make(&mut world, slug);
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
    moved    (broken)  -        its folder, [WORLD]/moved, is gone
    ");

    world.run_ok("cybo link");
    world.run_ok("cybo link");
    make(&mut world, "rival/fine");
    world.run("cybo link").assert_failure(1, "`fine` already names");
    world.run("cybo unlink").assert_failure(1, "no linked cybo is here");
    world.run_ok("cybo unlink garbled");
    world.enter_dir("fine");
    world.run_ok("cybo unlink");
    assert_eq!(world.json_column("cybo list", "slug"), ["moved"]);
    assert!(world.path("fine/soul.md").exists());
}

#[test]
fn a_bad_manifest_is_named_with_its_field() {
    let world = World::new();
    world.symlink("app/linked.md", world.write("secret.md", "secret"));
    for (fields, message) in [
        (json!({"slug": "../x"}), "cybo.json: `slug`: `../x` is not a valid name"),
        (json!({"name": " "}), "cybo.json: `name` is missing"),
        (json!({"role": 1}), "cybo.json: `role` has to be text"),
        (json!({"engine": "hal"}), "cybo.json: `engine`: `hal` is not an agent"),
        (json!({"soul": "my soul.md"}), "cybo.json: `soul`: cannot read"),
        (json!({"soul": "../secret.md"}), "cybo.json: `soul`: ../secret.md is outside"),
        (json!({"soul": "linked.md"}), "cybo.json: `soul`: linked.md is outside"),
        (json!({"soul": world.path("secret.md")}), "is outside"),
    ] {
        let mut manifest = json!({"slug": "a", "name": "A"});
        manifest.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        world.write("app/cybo.json", manifest.to_string());
        world.run("cybo --engine mock hello").assert_failure(1, message);
    }
    world.write("app/cybo.json", "{\n\"slug\" \"a\"}");
    assert!(
        world
            .run("cybo doctor")
            .assert_failure(1, "checks failed")
            .stdout
            .contains("cybo.json: line 2")
    );
}

#[test]
fn files_from_windows_read_like_clean_ones_and_keep_their_form() {
    let world = World::new();
    world.install_stand_in("claude");
    let manifest = "\u{feff}{\r\n\t\"slug\": \"a\",\r\n\t\"name\": \"A\",\r\n\t\"provider\": \"x\",\r\n\t\"extra\": [1,2],\r\n\t\"soul\": \"my soul.MD\"\r\n}\r\n";
    world.write("app/cybo.json", manifest);
    world.write("app/my soul.MD", "\u{feff}One\r\nTwo\r\n");
    assert_eq!(prompt_of(&world, "a"), "You are A.\n\nOne\nTwo\n");

    world.run_ok("cybo model set openrouter/vendor/name");
    assert_eq!(
        world.run_json("cybo model"),
        json!({"provider": "openrouter", "model": "vendor/name"})
    );
    world.run_ok("cybo model set x");
    assert_eq!(world.read("app/cybo.json"), manifest);

    world.write("app/cybo.json", manifest.replace("my soul.MD", "Always read README.md"));
    assert_eq!(prompt_of(&world, "a"), "You are A.\n\nAlways read README.md");
}

#[test]
fn without_pi_the_error_offers_what_is_installed() {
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
fn an_import_is_a_snapshot() {
    let mut world = World::new();
    world.install_stand_in("claude");
    make(&mut world, "atlas");
    world.write("atlas/soul.md", "First.");
    world.run_ok("cyborgy cybo import");
    world.run_ok("cyborgy cybo import cybo.json");
    world.write("atlas/soul.md", "Second.");
    assert_eq!(prompt_of(&world, "atlas"), "You are atlas.\n\nFirst.");

    world.enter_dir("app");
    world.run("cyborgy cybo import ../atlas").assert_failure(1, "add `--force`");
    world.run_ok("cyborgy cybo import ../atlas --force");
    assert_eq!(world.json_column("cyborgy cybo list", "soul"), ["Second."]);
    world.run_ok("cyborgy cybo remove atlas");
    world.run("cyborgy --cybo atlas claude").assert_failure(1, "no cybo is named `atlas`");
    assert_eq!(world.read("atlas/soul.md"), "Second.");
}
