//! Tests what `cyborgy.toml` gives to a launch, and what it cannot reach.

use rig::{World, snapshot_tree};

use crate::mcp_servers::servers_of_launch;

const PROJECT_FILE: &str = r#"default_role = "builder"
[skills]
ship = "./skills/ship"
[mcp.lab]
command = "lab"
[roles.builder]
instructions = "BUILD_THINGS"
[roles.reviewer]
instructions_file = "docs/review.md"
[roles.reviewer.mcp.tracker]
url = "https://example.com/mcp"
"#;

fn project_world() -> World {
    let world = World::new();
    world.install_stand_in("claude");
    world.write("app/cyborgy.toml", PROJECT_FILE);
    world.write("app/docs/review.md", "REVIEW_THINGS");
    world.write_skill("app/skills/ship", "Ships");
    world
}

fn prompt_of(world: &World, line: &str) -> String {
    world.read(world.run(line).assert_success().agent_arg("--append-system-prompt-file="))
}

#[test]
fn a_chosen_role_beats_an_assigned_one_which_beats_the_default() {
    let world = project_world();
    world.run_ok("cyborgy trust --yes");
    assert!(prompt_of(&world, "cyborgy claude").contains("BUILD_THINGS"));
    assert_eq!(servers_of_launch(&world, "cyborgy claude"), ["lab"]);
    insta::assert_snapshot!(world.run_ok("cyborgy workspace show").lines().skip(2).collect::<Vec<_>>().join("\n"), @r"
    Role          builder (default, cyborgy.toml)
    Skills        ship (cyborgy.toml)
    MCP servers   lab (cyborgy.toml)
    ");

    world.run_ok("cyborgy roles create mine --instructions MY_THINGS");
    world.run_ok("cyborgy roles assign mine");
    assert!(prompt_of(&world, "cyborgy claude").contains("MY_THINGS"));
    assert!(prompt_of(&world, "cyborgy --role reviewer claude").contains("REVIEW_THINGS"));
    assert_eq!(servers_of_launch(&world, "cyborgy --role reviewer claude"), ["tracker", "lab"]);
    assert_eq!(world.json_column("cyborgy roles list", "name"), ["builder", "mine", "reviewer"]);
    world.run("cyborgy --role nobody claude").assert_failure(1, "no role is named `nobody`");
}

#[test]
fn a_session_can_have_a_role_of_the_project_file() {
    let world = project_world();
    let _worker = world.start_worker("");
    world.run_ok("cyborgy sessions start --agent mock --role reviewer --wait hello");
    world
        .run("cyborgy sessions start --agent mock --role nobody hello")
        .assert_failure(1, "no role");
}

#[test]
fn trust_ends_for_the_part_that_changes_and_an_agent_cannot_give_it() {
    let world = project_world();
    world
        .run("/usr/bin/env CYBORGY_AGENT=claude cyborgy trust --yes")
        .assert_failure(2, "an agent cannot");
    world.run_ok("cyborgy trust --yes");
    world.write("app/cyborgy.toml", PROJECT_FILE.replace("BUILD_THINGS", "Other words"));
    world.write_skill("app/skills/ship", "Ships faster");
    assert_eq!(world.run("cyborgy claude").stderr, "");

    world.write(
        "app/cyborgy.toml",
        PROJECT_FILE.replace("\"lab\"", "\"lab\"\nenv = { A = '${HOME}' }"),
    );
    world.write("app/skills/ship/SKILL.md", "---\ndescription: Ships\nallowed-tools: Bash\n---\n");
    let warning = world.run("cyborgy claude").stderr;
    assert!(warning.contains("the skill ship, the MCP server lab are not trusted"), "{warning}");
    assert_eq!(servers_of_launch(&world, "cyborgy claude"), Vec::<String>::new());
}

#[test]
fn a_project_file_reads_nothing_outside_its_repository() {
    let mut world = project_world();
    world.set_env("CYBORGY_TRUST", "1");
    world.write("private.md", "PRIVATE");
    world.write_skill("private", "PRIVATE");
    world.write("app/.env", "PRIVATE");
    world.symlink("app/link.md", world.path("private.md"));
    world.symlink("app/env.md", ".env");
    world.write("app/notes.md", "@../private.md\n\n@.env\n\n@link.md\n");

    for content in [
        "notes = ['../private.md']",
        "notes = ['link.md']",
        "notes = ['env.md']",
        "skills.a = '../private'",
    ] {
        world.write("app/cyborgy.toml", content);
        let output = world.run("cyborgy claude").assert_success();
        assert!(output.stderr.contains("starts without that"), "{output}");
    }
    world.write("app/cyborgy.toml", "notes = ['notes.md']");
    assert!(!prompt_of(&world, "cyborgy claude").contains("PRIVATE"));

    world.write("app/cyborgy.toml", "skills.ship = './skills/ship'");
    world.write("app/skills/ship/.env.local", "PRIVATE");
    world.symlink("app/skills/ship/reference.md", "../../.env");
    let plugin = world.run("cyborgy claude").agent_arg("--plugin-dir=").to_owned();
    assert_eq!(snapshot_tree(&world.path(plugin).join("skills/ship")).len(), 1);
}

#[test]
fn a_file_as_windows_saves_it_is_the_same_and_another_letter_case_is_named() {
    let world = project_world();
    world.run_ok("cyborgy trust --yes");
    world.write("app/cyborgy.toml", format!("\u{feff}{}", PROJECT_FILE.replace('\n', "\r\n")));
    assert_eq!(servers_of_launch(&world, "cyborgy claude"), ["lab"]);

    std::fs::rename(world.path("app/cyborgy.toml"), world.path("app/Cyborgy.toml")).unwrap();
    world.run("cyborgy workspace show").assert_failure(1, "rename it to cyborgy.toml");
}

#[test]
fn init_writes_a_file_that_reads_back_and_never_replaces_one() {
    let world = World::new();
    world.run_ok("cyborgy init");
    assert!(!world.path("app/cyborgy.lock").exists());
    world.run("cyborgy init").assert_failure(1, "exists");

    // Each example in its comments is valid too.
    let is_example = |line: &&str| line.starts_with("# [") || line.contains(" = ");
    let text = world.read("app/cyborgy.toml");
    let examples: Vec<_> = text.lines().filter(is_example).map(|line| &line[2..]).collect();
    world.write("app/cyborgy.toml", examples.join("\n"));
    world.write("app/docs/decisions.md", "");
    world.write_skill("app/skills/release", "Releases");
    assert_eq!(world.json_column("cyborgy mcp list", "name"), ["tracker"]);
}

#[test]
fn a_wrapper_in_a_script_fails_without_trust() {
    let world = project_world();
    world.run("cyborgy claude -p hello").assert_failure(1, "not trusted");
    world.run_ok("/usr/bin/env CYBORGY_TRUST=1 cyborgy claude -p hello");
}

#[test]
fn a_team_note_that_is_too_large_hides_no_other() {
    let world = World::new();
    world.write("app/cyborgy.toml", "notes = ['notes.md']");
    let block = "line\n".repeat(20_000);
    world.write("app/notes.md", format!("# A\n\n```\n{block}```\n\n# B\n\nDeploy on Monday\n"));
    assert!(world.run_ok("cyborgy memory search deploy").contains("Monday"));
}
