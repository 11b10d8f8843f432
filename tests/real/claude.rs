//! `cyborgy claude`.

use rig::Step;
use serde_json::json;

use crate::{furnish, real_world, users_server};

#[test]
fn the_users_own_setup_stays_in_force() {
    let (world, model) = real_world();
    furnish(&world);
    let (command, args) = users_server(&world);
    let server = json!({"command": command, "args": args, "alwaysLoad": true});
    world.write("home/.claude.json", json!({"mcpServers": {"mine": server}}).to_string());
    world.write("flag.json", json!({"mcpServers": {"flagged": server}}).to_string());
    let hook = json!([{"hooks": [{"type": "command", "command": "echo USERS_HOOK"}]}]);
    world.write(
        "home/.claude/settings.json",
        json!({"hooks": {"UserPromptSubmit": hook}}).to_string(),
    );
    world.write_skill("home/.claude/skills/mine", "USERS_SKILL");
    world.write("home/.claude/CLAUDE.md", "USERS_MEMORY_FILE");
    world.write("prompt.md", "USERS_PROMPT_FILE");

    model.script([
        Step::call("Bash", json!({"command": "touch ../allowed"})),
        Step::call("mcp__cyborgy__remember", json!({"text": "approved too"})),
    ]);
    world.ok(
        "cyborgy claude USERS_TASK -p --append-system-prompt USERS_PROMPT_TEXT --append-system-prompt-file ../prompt.md \
         --mcp-config ../flag.json --allowedTools Bash --disallowedTools mcp__cyborgy__forget",
    );
    model.assert_received(&[
        "USERS_TASK",
        "USERS_PROMPT_TEXT",
        "USERS_PROMPT_FILE",
        "USERS_MEMORY_FILE",
        "USERS_HOOK",
        "USERS_SKILL",
        "mcp__mine__recall",
        "mcp__flagged__recall",
        "OUR_ROLE_INSTRUCTIONS",
        "OUR_SKILL_DESCRIPTION",
    ]);
    assert!(world.path("allowed").exists() && !model.received("mcp__cyborgy__forget"));
    assert_eq!(world.column("cyborgy memory list", "text"), ["approved too"]);
}

#[test]
fn a_skill_and_its_files_load_without_asking() {
    let (world, model) = real_world();
    furnish(&world);
    let plugin = world.ok("cyborgy workspace sync");
    model.script([
        Step::call("Skill", json!({"skill": "cyborgy-workspace:release"})),
        Step::call("Read", json!({"file_path": format!("{plugin}/skills/release/checklist.md")})),
    ]);
    world.ok("cyborgy claude -p release");
    model.assert_received(&["The steps of release.", "OUR_SKILL_FILE"]);
}

#[test]
fn every_listed_skill_keeps_its_description() {
    let (world, model) = real_world();
    world.write(
        "library/a-colon/SKILL.md",
        "\u{feff}---\r\ndescription: Ship it. Use when: tests pass\r\n---\r\n",
    );
    world.write_skill(
        "library/a-manual",
        "ONLY_ON_REQUEST --- or so\ndisable-model-invocation: true",
    );
    for number in 0..150 {
        world.write_skill(
            &format!("library/skill-{number:03}"),
            &format!("{}topic{number}.", "word ".repeat(20)),
        );
    }
    world.ok("cyborgy skills install ../library");
    let listed = world.json("cyborgy workspace sync")["listed_skills"].as_u64().unwrap();

    // This model has the smallest budget for skills.
    world.ok("cyborgy claude -p hello --model claude-haiku-4-5");
    model.assert_received(&["Ship it. Use when: tests pass", "cut short"]);
    assert_eq!(
        (0..150).filter(|number| model.received(&format!("topic{number}."))).count() as u64,
        listed - 2
    );
    assert!(!model.received("ONLY_ON_REQUEST"));
}

#[test]
fn a_resumed_conversation_takes_a_new_role() {
    let (world, model) = real_world();
    world.ok("cyborgy claude -p FIRST_TURN");
    furnish(&world);
    model.script([]);
    world.ok("cyborgy claude -pc again");
    model.assert_received(&["FIRST_TURN", "OUR_ROLE_INSTRUCTIONS"]);
}

#[test]
fn its_subcommands_work() {
    let (world, _model) = real_world();
    assert_eq!(world.ok("cyborgy claude --version"), world.ok("claude --version"));
    world.ok("cyborgy claude mcp add --scope user mine -- cyborgy-mcp-dev");
    for line in ["cyborgy claude mcp list", "cyborgy claude --verbose mcp list"] {
        assert!(world.ok(line).contains("mine: cyborgy-mcp-dev"));
    }
    assert_eq!(
        world.ok("cyborgy claude remote-control --help"),
        world.ok("claude remote-control --help")
    );
    world.run("cyborgy claude --no-such-flag").failed(1, "unknown option");
}
