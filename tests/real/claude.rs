//! Tests `cyborgy claude` with the real Claude Code.

use rig::ModelReply;
use serde_json::json;

use crate::{real_world, seed_skill_and_role, user_mcp_server_command};

#[test]
fn the_users_own_configuration_still_applies() {
    let (world, model) = real_world();
    seed_skill_and_role(&world);

    let (command, args) = user_mcp_server_command(&world);
    let server = json!({"command": command, "args": args, "alwaysLoad": true});
    world.write("home/.claude.json", json!({"mcpServers": {"mine": server}}).to_string());
    world.write("option.json", json!({"mcpServers": {"option": server}}).to_string());
    let hook = json!([{"hooks": [{"type": "command", "command": "echo USERS_HOOK"}]}]);
    let settings = json!({"hooks": {"UserPromptSubmit": hook}});
    world.write("home/.claude/settings.json", settings.to_string());
    world.write_skill("home/.claude/skills/mine", "USERS_SKILL");
    world.write("home/.claude/CLAUDE.md", "USERS_MEMORY_FILE");
    world.write("prompt.md", "USERS_PROMPT_FILE");

    // The user's flag approves the first call, and the wrapper approves the second.
    model.set_script([
        ModelReply::tool_call("Bash", json!({"command": "touch ../allowed"})),
        ModelReply::tool_call("mcp__cyborgy__remember", json!({"text": "approved too"})),
    ]);
    world.run_ok(
        "cyborgy claude USERS_TASK -p --append-system-prompt USERS_PROMPT_TEXT \
         --append-system-prompt-file ../prompt.md --mcp-config ../option.json \
         --allowedTools Bash --disallowedTools mcp__cyborgy__forget",
    );
    model.assert_received(&[
        "USERS_TASK",
        "USERS_PROMPT_TEXT",
        "USERS_PROMPT_FILE",
        "USERS_MEMORY_FILE",
        "USERS_HOOK",
        "USERS_SKILL",
        "mcp__mine__recall",
        "mcp__option__recall",
        "OUR_ROLE_INSTRUCTIONS",
        "OUR_SKILL_DESCRIPTION",
    ]);
    assert!(world.path("allowed").exists());
    assert!(!model.received("mcp__cyborgy__forget"));
    assert_eq!(world.json_column("cyborgy memory list", "text"), ["approved too"]);
}

#[test]
fn a_skill_and_its_files_load_without_approval() {
    let (world, model) = real_world();
    seed_skill_and_role(&world);
    let plugin_dir = world.run_ok("cyborgy workspace sync");
    let checklist_path = format!("{plugin_dir}/skills/release/checklist.md");
    model.set_script([
        ModelReply::tool_call("Skill", json!({"skill": "cyborgy-workspace:release"})),
        ModelReply::tool_call("Read", json!({"file_path": checklist_path})),
    ]);
    world.run_ok("cyborgy claude -p release");
    model.assert_received(&["The steps of release.", "OUR_SKILL_FILE"]);
}

#[test]
fn every_listed_skill_keeps_its_description() {
    const NUMBERED_SKILL_COUNT: usize = 150;

    let (world, model) = real_world();
    // The prefix `a-` puts these two skills first in the list. The first is saved as on Windows,
    // and has an unquoted colon. The second has `---` in its description, and may be used only on
    // request.
    world.write(
        "library/a-colon/SKILL.md",
        "\u{feff}---\r\ndescription: Ship it. Use when: tests pass\r\n---\r\n",
    );
    world.write_skill(
        "library/a-manual",
        "ONLY_ON_REQUEST --- or so\ndisable-model-invocation: true",
    );
    // The topic ends each description, so the model sees it only if that description is whole.
    let padding = "word ".repeat(20);
    for number in 0..NUMBERED_SKILL_COUNT {
        let description = format!("{padding}topic{number}.");
        world.write_skill(&format!("library/skill-{number:03}"), &description);
    }
    world.run_ok("cyborgy skills install ../library");
    let listed_count = world.run_json("cyborgy workspace sync")["listed_skills"].as_u64().unwrap();

    // Claude Code allows the least space for the list of skills with this model.
    world.run_ok("cyborgy claude -p hello --model claude-haiku-4-5");
    // Cyborgy leaves out the skills that do not fit, and tells the model so.
    model.assert_received(&["Ship it. Use when: tests pass", "The list of skills is cut short"]);
    let received_topic_count = (0..NUMBERED_SKILL_COUNT)
        .filter(|number| model.received(&format!("topic{number}.")))
        .count();
    // Two of the listed skills, `a-colon` and `a-manual`, have no topic.
    assert_eq!(received_topic_count as u64, listed_count - 2);
    assert!(!model.received("ONLY_ON_REQUEST"));
}

#[test]
fn a_resumed_conversation_gets_a_newly_assigned_role() {
    let (world, model) = real_world();
    world.run_ok("cyborgy claude -p FIRST_TURN");

    seed_skill_and_role(&world);
    model.set_script([]);
    world.run_ok("cyborgy claude -pc again");
    model.assert_received(&["FIRST_TURN", "OUR_ROLE_INSTRUCTIONS"]);
}

#[test]
fn subcommands_work_through_the_wrapper() {
    let (world, _model) = real_world();
    assert_eq!(world.run_ok("cyborgy claude --version"), world.run_ok("claude --version"));

    world.run_ok("cyborgy claude mcp add --scope user mine -- cyborgy-mcp-dev");
    for line in ["cyborgy claude mcp list", "cyborgy claude --verbose mcp list"] {
        assert!(world.run_ok(line).contains("mine: cyborgy-mcp-dev"));
    }

    assert_eq!(
        world.run_ok("cyborgy claude remote-control --help"),
        world.run_ok("claude remote-control --help")
    );
    world.run("cyborgy claude --no-such-flag").assert_failure(1, "unknown option");
}
