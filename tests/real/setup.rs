//! Brings in a Claude Code setup, and checks that each real agent then has every part exactly once.

use rig::{MockModel, ModelReply, World, snapshot_tree};
use serde_json::json;

use crate::every_agent::agent_case;
use crate::{commit_all, real_world};

/// The markers in what `write_claude_setup` writes, all of which belong in an agent's first request.
const MARKERS: [&str; 7] = [
    "GLOBAL_RULE",
    "IMPORTED_RULE",
    "USER_SKILL",
    "LINKED_SKILL",
    "USER_COMMAND",
    "PROJECT_SKILL",
    "REMEMBERED_FACT",
];

fn write_claude_setup(world: &World) {
    world.write("home/.claude/CLAUDE.md", "GLOBAL_RULE\n\n@style.md\n");
    world.write("home/.claude/style.md", "IMPORTED_RULE\n");
    world.write_skill("home/.claude/skills/release", "USER_SKILL");
    world.write_skill("home/.agents/skills/linked", "LINKED_SKILL");
    world.symlink("home/.claude/skills/linked", world.path("home/.agents/skills/linked"));
    world.write(
        "home/.claude/commands/triage.md",
        "---\ndescription: USER_COMMAND\n---\nTriage $ARGUMENTS.\n",
    );
    world.write_skill("app/.claude/skills/deploy", "PROJECT_SKILL");
    let project =
        world.path("app").to_str().unwrap().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    world
        .write(&format!("home/.claude/projects/{project}/memory/MEMORY.md"), "- REMEMBERED_FACT\n");
    let config =
        json!({"mcpServers": {"lab": {"type": "stdio", "command": "mcp-server-everything"}}});
    world.write("home/.claude.json", config.to_string());
    commit_all(world);
}

/// Runs one turn in a project that the agent does not trust, and one in which it does. Returns each of
/// `markers` that the model's first request does not have exactly once, with its number.
fn find_wrong_counts(
    agent: &str,
    markers: &[&str],
    world: &World,
    model: &MockModel,
) -> Vec<String> {
    let case = agent_case(agent);
    let mut wrong = Vec::new();
    for trust_args in ["", case.approval_args] {
        if agent == "grok" {
            // Grok records its trust, and a launch can know of that only from then on.
            world.run_ok(&format!("grok -p hello {trust_args}"));
        }
        model.set_script([]);
        world.run_ok(&format!("cyborgy {agent} {} {trust_args}", case.headless_args));
        let request = model.requests().remove(0);
        let counts = markers.iter().map(|marker| (marker, request.matches(marker).count()));
        wrong.extend(
            counts.filter(|(_, count)| *count != 1).map(|found| format!("{found:?} {trust_args}")),
        );
    }
    wrong
}

/// Gives the agent a skill and instructions in its own folder, and returns their markers.
fn write_own_setup(agent: &str, world: &World) -> [&'static str; 2] {
    let (dir, instructions) = match agent {
        "claude" => (".claude", "rules/own.md"),
        "gemini" => (".gemini", "GEMINI.md"),
        "opencode" => (".config/opencode", "AGENTS.md"),
        "copilot" => (".copilot", "copilot-instructions.md"),
        "pi" => (".pi/agent", "AGENTS.md"),
        _ => (&*format!(".{agent}"), "AGENTS.md"),
    };
    world.write(&format!("home/{dir}/{instructions}"), "OWN_RULE\n");
    world.write_skill(&format!("home/{dir}/skills/own"), "OWN_SKILL");
    ["OWN_RULE", "OWN_SKILL"]
}

fn assert_has_each_part_once(agent: &str) {
    let (world, model) = real_world();
    write_claude_setup(&world);
    let own_markers = write_own_setup(agent, &world);
    world.write_skill("app/.agents/skills/common", "COMMON_SKILL");
    world.write("app/CLAUDE.md", "- CLAUDES_RULE\n");
    world.write("app/AGENTS.md", "- COMMON_RULE\n");
    world.run_ok("cyborgy memory import CLAUDE.md AGENTS.md");
    let before = snapshot_tree(&world.path("home/.claude"));
    world.run_ok("cyborgy setup --yes");
    assert_eq!(snapshot_tree(&world.path("home/.claude")), before);

    let mut markers =
        [&MARKERS[..], &own_markers, &["CLAUDES_RULE", "COMMON_RULE", "COMMON_SKILL"]].concat();
    if agent == "codex" {
        // For a model that it does not know, Codex lists its own skills by their paths alone.
        markers.retain(|marker| !["LINKED_SKILL", "OWN_SKILL", "COMMON_SKILL"].contains(marker));
        markers.extend(["- linked: ", "- own: ", "- common: "]);
    }
    assert_eq!(find_wrong_counts(agent, &markers, &world, &model), Vec::<String>::new());
}

macro_rules! test_each_agent {
    ($($agent:ident),*) => {$(
        #[test]
        fn $agent() {
            assert_has_each_part_once(stringify!($agent));
        }
    )*};
}

test_each_agent!(claude, codex, gemini, opencode, copilot, grok, pi);

#[test]
fn codex_gets_claudes_server_and_later_edits_and_claude_starts_its_own_only_once() {
    let (world, model) = real_world();
    write_claude_setup(&world);
    world.install_script(
        "lab-server",
        "echo started >>\"$HOME/starts\"; exec mcp-server-everything",
    );
    world.write(
        "home/.claude.json",
        json!({"mcpServers": {"my_lab": {"command": "lab-server"}}}).to_string(),
    );
    world.run_ok("cyborgy setup --yes");
    world.run_ok("cyborgy setup --yes");
    assert_eq!(world.json_column("cyborgy mcp list", "name"), ["my-lab"]);

    world.run_ok("cyborgy claude -p hello");
    assert_eq!(world.read("home/starts"), "started\n");

    world.write("home/.claude/style.md", "EDITED_RULE\n");
    world.write_skill("home/.claude/skills/release", "EDITED_SKILL");
    let codex = agent_case("codex");
    model.set_script([
        codex.server_tool_call("my_lab", "echo", json!({"message": "hello"})),
        codex.tool_call("load_skill", json!({"name": "triage"})),
    ]);
    world.run_ok("cyborgy codex exec hello --dangerously-bypass-approvals-and-sandbox");
    model.assert_received(&["Echo: hello", "Triage $ARGUMENTS", "EDITED_RULE", "EDITED_SKILL"]);
    assert!(!model.received("IMPORTED_RULE") && !model.received("USER_SKILL"));
}

#[test]
fn claude_runs_the_hook_of_a_plugins_skill_from_the_plugins_own_files() {
    let (world, model) = real_world();
    world.write("plugin/.claude-plugin/plugin.json", r#"{"name": "safety"}"#);
    world.write(
        "plugin/skills/guard/SKILL.md",
        "---\ndescription: Guards the shell\nhooks:\n  PreToolUse:\n    - matcher: Bash\n      hooks:\n        \
         - type: command\n          command: sh \"${CLAUDE_PLUGIN_ROOT}/scripts/guard.sh\"\n---\nBe careful.\n",
    );
    world.write("plugin/scripts/guard.sh", ". \"$(dirname \"$0\")/../lib/say.sh\"; exit 2\n");
    world.write("plugin/lib/say.sh", "echo STOPPED_BY_THE_HOOK >&2\n");
    let output = world.run("cyborgy skills install ../plugin/skills/guard").assert_success();
    assert!(output.stderr.contains("guard has hooks"), "{output}");
    std::fs::remove_dir_all(world.path("plugin")).unwrap();

    model.set_script([
        ModelReply::tool_call("Skill", json!({"skill": "cyborgy-workspace:guard"})),
        ModelReply::tool_call("Bash", json!({"command": "touch made"})),
    ]);
    world.run_ok("cyborgy claude -p hello --allowedTools=Skill,Bash");
    model.assert_received(&["STOPPED_BY_THE_HOOK"]);
    assert!(!world.path("app/made").exists());
}
