//! Tests `--project-local`, which writes skills and MCP settings into the project, where they can
//! be committed.

use rig::{World, snapshot_tree};

const SYNC_COMMAND: &str = "cyborgy workspace sync --target claude --project-local";

/// Returns a world whose project is a Git repository with these skills installed from `lib`.
fn world_with_skills(names: &[&str]) -> World {
    let world = World::new();
    world.write("app/.git/HEAD", "ref: refs/heads/main\n");
    for name in names {
        world.write_skill(&format!("lib/{name}"), "First");
    }
    world.run_ok("cyborgy skills install ../lib");
    world
}

#[test]
fn every_agents_files_are_fit_to_commit() {
    let mut world = world_with_skills(&["pdf"]);
    world.set_env("CYBORGY_SOME_TOKEN", "hunter2");
    world.write("lib/pdf/.env", "KEY=hunter2");
    world.write_skill("personal", "Mine alone");
    assert!(world.run("cyborgy skills update").stderr.contains(".env may hold secrets"));
    world.run_ok("cyborgy skills install ../personal --global");
    world.enter_dir("app/deep");
    assert_output!(world.run(SYNC_COMMAND), @"
    exit status: 0
    --- stderr
    Wrote .mcp.json
    Wrote .claude/skills/pdf
    ");
    for agent in ["codex", "gemini", "opencode", "copilot", "cursor-agent", "devin", "grok", "pi"] {
        world.run_ok(&format!("cyborgy workspace sync --target {agent} --project-local"));
    }

    // Each of the nine agents has its own copy of the skill.
    let project_files = snapshot_tree(&world.path("app"));
    let skill_copies = project_files.keys().filter(|path| path.ends_with("skills/pdf/SKILL.md"));
    assert_eq!(skill_copies.count(), 9);

    // No file has an absolute path (in quotes, or as the default of a variable), a secret, or the
    // user's global skill.
    for (path, content) in &project_files {
        let content = String::from_utf8_lossy(content);
        for forbidden in ["\"/", ":-/", "hunter2", "Mine alone"] {
            assert!(!content.contains(forbidden), "{}", path.display());
        }
    }

    // Syncing again changes nothing.
    world.run_ok(SYNC_COMMAND);
    assert_eq!(snapshot_tree(&world.path("app")), project_files);
}

#[test]
fn sync_replaces_or_removes_only_unedited_skills_that_it_wrote() {
    let world = world_with_skills(&["dropped", "dropped-edited", "edited", "theirs", "updated"]);
    world.write("app/.claude/skills/theirs/SKILL.md", "By hand");
    world.write("app/.claude/skills/cyborgy/legacy/SKILL.md", "By an older tool");
    world.run_ok(SYNC_COMMAND);

    world.write("app/.claude/skills/edited/notes.md", "By hand");
    world.write("app/.claude/skills/dropped-edited/SKILL.md", "By hand");
    for name in ["edited", "updated"] {
        world.write_skill(&format!("lib/{name}"), "Second");
    }
    world.run_ok("cyborgy skills update");
    world.run_ok("cyborgy skills remove dropped --purge");
    world.run_ok("cyborgy skills remove dropped-edited");
    assert_output!(world.run(SYNC_COMMAND), @"
    exit status: 0
    --- stderr
    Unchanged .mcp.json
    warning: left .claude/skills/edited as it is: it was edited, or another tool wrote it; remove it if you do not need it
    warning: left .claude/skills/theirs as it is: it was edited, or another tool wrote it; remove it if you do not need it
    Wrote .claude/skills/updated
    warning: left .claude/skills/dropped-edited as it is: it was edited, or another tool wrote it; remove it if you do not need it
    Removed .claude/skills/dropped
    ");

    let files_written_by_others = [
        "theirs/SKILL.md",
        "cyborgy/legacy/SKILL.md",
        "edited/notes.md",
        "dropped-edited/SKILL.md",
    ];
    for file in files_written_by_others {
        assert!(world.read(format!("app/.claude/skills/{file}")).starts_with("By "));
    }
    assert!(world.read("app/.claude/skills/updated/SKILL.md").contains("Second"));
    assert!(!world.path("app/.claude/skills/dropped").exists());
}

#[test]
fn a_teammates_sync_leaves_committed_skills_alone() {
    let mut world = world_with_skills(&["pdf"]);
    world.run_ok("cyborgy skills install pdf --target claude --project-local");

    world.set_env("HOME", world.path("teammate"));
    world.run_ok(SYNC_COMMAND);
    assert!(world.path("app/.claude/skills/pdf/SKILL.md").exists());
}

#[test]
fn a_link_out_of_the_project_is_not_written_through() {
    let world = world_with_skills(&["pdf"]);
    world.write("home/precious.json", "{}");
    world.symlink("app/.mcp.json", "../home/precious.json");
    world.symlink("app/.claude", "../home/not-there-yet");

    world.run("cyborgy mcp install --project-local").assert_failure(1, "leads out of the project");
    world
        .run("cyborgy skills install pdf --target claude --project-local")
        .assert_failure(1, "leads out of the project");
    assert_eq!(world.read("home/precious.json"), "{}");
    assert!(!world.path("home/not-there-yet").exists());
}
