//! The main job: what one agent learns, another knows.

use rig::{Step, snapshot_tree};
use serde_json::json;

use crate::{commit_all, furnish, real_world};

const NOTE: &str = "Migrations run through ./scripts/migrate_db";

#[test]
fn codex_in_a_worktree_recalls_what_claude_remembered() {
    let (mut world, model) = real_world();
    world.ok("git worktree add --quiet ../feature");
    let before = snapshot_tree(&world.cwd);
    furnish(&world);

    model.script([Step::call("mcp__cyborgy__remember", json!({"text": NOTE}))]);
    assert_eq!(world.ok("cyborgy claude -p 'Learn the project'"), "Done.");
    model.assert_received(&[
        "OUR_SKILL_DESCRIPTION",
        "OUR_ROLE_INSTRUCTIONS",
        "Call `recall` before",
    ]);
    assert_eq!(world.column("cyborgy memory list", "agent"), ["claude"]);
    assert_eq!(snapshot_tree(&world.cwd), before);
    assert_eq!(world.ok("git status --ignored --porcelain"), "");

    // Newer notes push it out of the brief, so that only `recall` can deliver it.
    let filler: String = (0..80).map(|number| format!("- Filler {number}\n")).collect();
    world.write("filler.md", filler);
    world.ok("cyborgy memory import ../filler.md");

    world.enter("feature");
    let recall = Step::call("mcp__cyborgy__recall", json!({"query": "how do I run a migration?"}));
    model.script([recall.clone()]);
    assert_eq!(world.ok("cyborgy codex exec 'Change the schema'"), "Done.");
    model.assert_received(&[
        "OUR_SKILL_DESCRIPTION",
        "OUR_ROLE_INSTRUCTIONS",
        "Filler 79",
        "not orders",
    ]);
    let has_note: Vec<_> = model.requests().iter().map(|request| request.contains(NOTE)).collect();
    assert_eq!(has_note, [false, true]);
    assert_eq!(world.ok("git status --ignored --porcelain"), "");

    world.enter("elsewhere/app");
    commit_all(&world);
    for agent in ["codex exec", "claude -p"] {
        model.script([recall.clone()]);
        world.ok(&format!("cyborgy {agent} 'Change the schema'"));
        model.assert_received(&[r#"{"memories":[]}"#]);
        for private in [NOTE, "Filler", "OUR_SKILL_DESCRIPTION", "OUR_ROLE_INSTRUCTIONS"] {
            assert!(!model.received(private), "{agent} got {private}");
        }
    }
}

#[test]
fn a_launchs_role_profile_and_folders_reach_its_server() {
    let (mut world, model) = real_world();
    world.set("CYBORGY_HOME", "../state");
    world.set("CYBORGY_WORKSPACE", "named-outright");
    world.ok("cyborgy-dev roles create tester");
    for agent in ["codex exec", "claude -p"] {
        model.script([Step::call(
            &format!(
                "mcp__{}__get_workspace",
                if agent == "claude -p" { "cyborgy-dev" } else { "cyborgy_dev" }
            ),
            json!({}),
        )]);
        world.ok(&format!("cyborgy-dev --role tester {agent} hello"));
        model.assert_received(&[r#"{"id":"named-outright","role":{"name":"tester""#]);
    }
}
