//! `--project-local`.

use rig::{World, snapshot_tree};

const SYNC: &str = "cyborgy workspace sync --target claude --project-local";

fn with_skills(names: &[&str]) -> World {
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
    let mut world = with_skills(&["pdf"]);
    world.set_env("CYBORGY_SOME_TOKEN", "hunter2");
    world.write("lib/pdf/.env", "KEY=hunter2");
    world.write_skill("personal", "Mine alone");
    world.run_ok("cyborgy skills update");
    world.run_ok("cyborgy skills install ../personal --global");
    world.enter_dir("app/deep");
    assert_output!(world.run(SYNC), @"
    exit status: 0
    --- stderr
    Wrote .mcp.json
    warning: left out .claude/skills/pdf/.env, which may hold secrets
    Wrote .claude/skills/pdf
    ");
    for agent in ["codex", "gemini", "opencode", "copilot", "cursor-agent", "devin", "grok", "pi"] {
        world.run_ok(&format!("cyborgy workspace sync --target {agent} --project-local"));
    }

    let project = snapshot_tree(&world.path("app"));
    assert_eq!(project.keys().filter(|path| path.ends_with("skills/pdf/SKILL.md")).count(), 9);
    for (path, content) in &project {
        let content = String::from_utf8_lossy(content);
        assert!(
            ["\"/", ":-/", "hunter2", "Mine alone"].iter().all(|text| !content.contains(text)),
            "{}",
            path.display()
        );
    }
    world.run_ok(SYNC);
    assert_eq!(snapshot_tree(&world.path("app")), project);
}

#[test]
fn only_what_we_wrote_and_nobody_edited_is_replaced_or_removed() {
    let world = with_skills(&["dropped", "dropped-edited", "edited", "theirs", "updated"]);
    world.write("app/.claude/skills/theirs/SKILL.md", "By hand");
    world.write("app/.claude/skills/cyborgy/legacy/SKILL.md", "By an older tool");
    world.run_ok(SYNC);

    world.write("app/.claude/skills/edited/notes.md", "By hand");
    world.write("app/.claude/skills/dropped-edited/SKILL.md", "By hand");
    for name in ["edited", "updated"] {
        world.write_skill(&format!("lib/{name}"), "Second");
    }
    world.run_ok("cyborgy skills update");
    world.run_ok("cyborgy skills remove dropped --purge");
    world.run_ok("cyborgy skills remove dropped-edited");
    assert_output!(world.run(SYNC), @"
    exit status: 0
    --- stderr
    Unchanged .mcp.json
    warning: left .claude/skills/edited as it is: it was edited, or another tool wrote it; remove it if you do not need it
    warning: left .claude/skills/theirs as it is: it was edited, or another tool wrote it; remove it if you do not need it
    Wrote .claude/skills/updated
    warning: left .claude/skills/dropped-edited as it is: it was edited, or another tool wrote it; remove it if you do not need it
    Removed .claude/skills/dropped
    ");

    for kept in
        ["theirs/SKILL.md", "cyborgy/legacy/SKILL.md", "edited/notes.md", "dropped-edited/SKILL.md"]
    {
        assert!(world.read(format!("app/.claude/skills/{kept}")).starts_with("By "));
    }
    assert!(world.read("app/.claude/skills/updated/SKILL.md").contains("Second"));
    assert!(!world.path("app/.claude/skills/dropped").exists());
}

#[test]
fn a_teammates_sync_leaves_committed_skills_alone() {
    let mut world = with_skills(&["pdf"]);
    world.run_ok("cyborgy skills install pdf --target claude --project-local");
    world.set_env("HOME", world.path("teammate"));
    world.run_ok(SYNC);
    assert!(world.path("app/.claude/skills/pdf/SKILL.md").exists());
}

#[test]
fn a_link_out_of_the_project_is_not_written_through() {
    let world = with_skills(&["pdf"]);
    world.write("home/precious.json", "{}");
    world.symlink("app/.mcp.json", "../home/precious.json");
    world.symlink("app/.claude", "../home/not-there-yet");
    world.run("cyborgy mcp install --project-local").assert_failure(1, "leads out of the project");
    world
        .run("cyborgy skills install pdf --target claude --project-local")
        .assert_failure(1, "leads out of the project");
    assert!(world.read("home/precious.json") == "{}" && !world.path("home/not-there-yet").exists());
}
