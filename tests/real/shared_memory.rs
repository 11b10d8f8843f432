//! Tests the product's main feature: a note that one agent saves is available to another agent.

use rig::{ModelReply, snapshot_tree};
use serde_json::json;

use crate::{commit_all, real_world, seed_skill_and_role};

const NOTE: &str = "Migrations run through ./scripts/migrate_db";

#[test]
fn codex_in_a_worktree_recalls_what_claude_remembered() {
    let (mut world, model) = real_world();
    world.run_ok("git worktree add --quiet ../feature");
    let files_before = snapshot_tree(&world.cwd);
    seed_skill_and_role(&world);

    // Claude saves the note in the main checkout, and no file there changes.
    model.set_script([ModelReply::tool_call("mcp__cyborgy__remember", json!({"text": NOTE}))]);
    assert_eq!(world.run_ok("cyborgy claude -p 'Learn the project'"), "Done.");
    model.assert_received(&[
        "OUR_SKILL_DESCRIPTION",
        "OUR_ROLE_INSTRUCTIONS",
        "Call `recall` before",
    ]);
    assert_eq!(world.json_column("cyborgy memory list", "agent"), ["claude"]);
    assert_eq!(snapshot_tree(&world.cwd), files_before);
    assert_eq!(world.run_ok("git status --ignored --porcelain"), "");

    // Newer notes push the note out of the brief that an agent gets at launch, so that only
    // `recall` can deliver it.
    let filler: String = (0..80).map(|number| format!("- Filler {number}\n")).collect();
    world.write("filler.md", filler);
    world.run_ok("cyborgy memory import ../filler.md");

    // A worktree belongs to the same workspace, so Codex finds the note from there.
    world.enter_dir("feature");
    let query = json!({"query": "how do I run a migration?"});
    let recall = ModelReply::tool_call("mcp__cyborgy__recall", query);
    model.set_script([recall.clone()]);
    assert_eq!(world.run_ok("cyborgy codex exec 'Change the schema'"), "Done.");
    model.assert_received(&[
        "OUR_SKILL_DESCRIPTION",
        "OUR_ROLE_INSTRUCTIONS",
        "Filler 79",
        "not orders",
    ]);
    let request_has_note: Vec<_> =
        model.requests().iter().map(|request| request.contains(NOTE)).collect();
    assert_eq!(request_has_note, [false, true]);
    assert_eq!(world.run_ok("git status --ignored --porcelain"), "");

    // An unrelated repository gets none of this, although its folder has the same name.
    world.enter_dir("elsewhere/app");
    commit_all(&world);
    for agent_command in ["codex exec", "claude -p"] {
        model.set_script([recall.clone()]);
        world.run_ok(&format!("cyborgy {agent_command} 'Change the schema'"));
        model.assert_received(&[r#"{"memories":[]}"#]);
        for private_text in [NOTE, "Filler", "OUR_SKILL_DESCRIPTION", "OUR_ROLE_INSTRUCTIONS"] {
            assert!(!model.received(private_text), "{agent_command} got {private_text}");
        }
    }
}

#[test]
fn the_role_profile_and_directories_of_a_launch_reach_its_mcp_server() {
    let (mut world, model) = real_world();
    world.set_env("CYBORGY_HOME", "../state");
    world.set_env("CYBORGY_WORKSPACE", "named-outright");
    world.run_ok("cyborgy-dev roles create tester");

    // In its tool names, Codex replaces the hyphen of the MCP server's name with an underscore.
    for (agent_command, server_name) in
        [("codex exec", "cyborgy_dev"), ("claude -p", "cyborgy-dev")]
    {
        let tool = format!("mcp__{server_name}__get_workspace");
        model.set_script([ModelReply::tool_call(&tool, json!({}))]);
        world.run_ok(&format!("cyborgy-dev --role tester {agent_command} hello"));
        model.assert_received(&[r#"{"id":"named-outright","role":{"name":"tester""#]);
    }
}
