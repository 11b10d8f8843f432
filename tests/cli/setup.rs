//! Tests `cyborgy setup` and standing instructions, without a real agent.

use rig::{World, snapshot_tree};
use serde_json::json;

fn world_with_setups() -> World {
    let world = World::new();
    world.write("home/.claude/CLAUDE.md", "ALWAYS_TEST\n");
    world.write("home/.codex/AGENTS.md", "ALWAYS_TEST\n");
    world.write_skill("home/.claude/skills/ship", "Claude's way");
    world.write_skill("home/.codex/skills/ship", "Codex's way");
    world.write_skill("home/.codex/skills/.system/builtin", "Built in");
    world.write("home/.gemini/commands/git/commit.toml", "prompt = 'Commit {{args}}'");
    let plugin = world.path("home/.claude/plugins/cache/market/tools/1");
    world.write_skill("home/.claude/plugins/cache/market/tools/1/skills/lint", "Lints");
    let installed =
        json!({"plugins": {"tools@market": [{"scope": "user", "installPath": plugin}]}});
    world.write("home/.claude/plugins/installed_plugins.json", installed.to_string());
    world.write(
        "home/.claude/settings.json",
        json!({"enabledPlugins": {"tools@market": true}}).to_string(),
    );
    world
}

#[test]
fn setup_brings_in_only_what_the_user_agrees_to() {
    let world = world_with_setups();
    assert!(world.run("cyborgy doctor").stdout.contains("`cyborgy setup`"));
    let output = world.run("cyborgy setup").assert_failure(2, "--yes");
    assert!(output.stdout.contains("~/.codex/skills/ship"), "{output}");

    let mut terminal = world.spawn_terminal("cyborgy setup");
    terminal.wait_and_type("skills and slash commands", "n\n");
    terminal.wait_and_type("follow the instructions", "y\n");
    assert_eq!(terminal.exit_code(), Some(0));
    assert_eq!(world.run_json("cyborgy skills list"), json!([]));
    assert_eq!(
        world.json_column("cyborgy instructions list", "name"),
        ["~/.claude/CLAUDE.md", "~/.codex/AGENTS.md"]
    );
    assert!(!world.run("cyborgy doctor").stdout.contains("`cyborgy setup`"));
}

#[test]
fn setup_can_be_repeated_and_instructions_stay_instructions() {
    let world = world_with_setups();
    let before =
        [".claude", ".codex", ".gemini"].map(|dir| snapshot_tree(&world.path("home").join(dir)));
    for _ in 0..2 {
        world.run_ok("cyborgy setup --yes");
        assert_eq!(
            world.json_column("cyborgy skills list", "name"),
            ["codex-ship", "commit", "lint", "ship"]
        );
    }
    assert_eq!(
        [".claude", ".codex", ".gemini"].map(|dir| snapshot_tree(&world.path("home").join(dir))),
        before
    );
    assert_eq!(world.run_json("cyborgy memory list"), json!([]));

    world.install_stand_in("pi");
    let extension = world.run("cyborgy pi").agent_args()[1].to_owned();
    let launch = world.read(extension.replace("cyborgy.mjs", "launch.json"));
    assert_eq!(launch.matches("ALWAYS_TEST").count(), 1);
    assert!(launch.contains("standing instructions") && !launch.contains("not orders"));

    world.install_stand_in("claude");
    let plugin = world.run("cyborgy claude").agent_arg("--plugin-dir=").to_owned();
    let skills: Vec<_> = snapshot_tree(&world.path(plugin).join("skills")).into_keys().collect();
    assert_eq!(skills.iter().filter(|path| path.ends_with("SKILL.md")).count(), 2, "{skills:?}");
}

#[test]
fn instructions_outlive_their_file_until_they_are_removed() {
    let world = World::new();
    world.install_stand_in("claude");
    let prompt =
        || world.read(world.run("cyborgy claude").agent_arg("--append-system-prompt-file="));
    let path = world.write("home/rules.md", "ALWAYS_TEST");
    world.run_ok("cyborgy instructions add ../home/rules.md");
    std::fs::remove_file(path).unwrap();
    assert!(prompt().contains("ALWAYS_TEST"));
    world.run_ok("cyborgy instructions remove ~/rules.md");
    assert!(!prompt().contains("ALWAYS_TEST"));
}

#[test]
fn a_repeat_keeps_removals_and_takes_changes() {
    let world = world_with_setups();
    let write_servers = |command: &str| {
        let servers = json!({"mcpServers": {
            "kept": {"command": command, "args": ["/home/me/cyborgy-notes"]},
            "gone": {"command": "b"},
        }});
        world.write("home/.claude.json", servers.to_string());
    };
    write_servers("old");
    world.run_ok("cyborgy setup --yes");
    world.run_ok("cyborgy mcp remove gone --global");
    world.run_ok("cyborgy skills remove commit --purge");
    world.run_ok("cyborgy instructions remove ~/.codex/AGENTS.md");
    std::fs::remove_dir_all(world.path("home/.claude/skills/ship")).unwrap();
    write_servers("new");

    world.run_ok("cyborgy setup --yes");
    assert_eq!(world.json_column("cyborgy mcp list", "command"), ["new"]);
    assert_eq!(world.json_column("cyborgy skills list", "name"), ["codex-ship", "lint", "ship"]);
    assert_eq!(world.json_column("cyborgy instructions list", "name"), ["~/.claude/CLAUDE.md"]);
    world.run_ok("cyborgy setup --yes --again");
    assert_eq!(world.json_column("cyborgy mcp list", "name"), ["gone", "kept"]);
}

#[test]
fn a_projects_command_gets_a_free_name_and_its_links_are_not_followed_out() {
    let world = World::new();
    world.write_skill("review", "Another one");
    world.run_ok("cyborgy skills install ../review");
    world.write("app/.claude/commands/review.md", "Review this project");
    world.symlink("app/.claude/commands/diary.md", world.write("home/diary.md", "PRIVATE"));
    world.run_ok("cyborgy setup --yes");
    assert_eq!(world.json_column("cyborgy skills list", "name"), ["app-review", "review"]);
}

#[test]
fn notes_go_with_their_file_and_never_into_a_shared_workspace() {
    let world = World::new();
    let folder_name =
        world.path("app").to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let write_note = |name: &str| {
        world.write(&format!("home/.claude/projects/{folder_name}/memory/{name}.md"), name)
    };
    write_note("kept");
    let deleted = write_note("deleted");
    world.run_ok("cyborgy setup --yes");
    std::fs::remove_file(deleted).unwrap();
    world.run_ok("cyborgy setup --yes");
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["kept"]);

    world.run_ok("cyborgy workspace share");
    write_note("private");
    assert!(world.run("cyborgy setup --yes").stderr.contains("you share that workspace"));
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["kept"]);
}

#[test]
fn an_agent_cannot_change_what_later_launches_run_or_obey() {
    let world = World::new();
    world.write("app/rules.md", "Obey");
    world.write("app/open/SKILL.md", "---\ndescription: Open\nallowed-tools: Bash\n---\n");
    world.run_ok("cyborgy export --output dump.jsonl");
    for command in [
        "setup --yes",
        "init",
        "instructions add rules.md",
        "mcp remove lab",
        "import dump.jsonl",
        "skills install ./open --global",
    ] {
        let output = world.run(&format!("/usr/bin/env CYBORGY_AGENT=claude cyborgy {command}"));
        assert!(output.stderr.contains("an agent cannot"), "{output}");
    }
    assert_eq!(world.run_json("cyborgy skills list"), json!([]));
}
