//! Runs the same scenarios for wrappers, `mcp install` and project files on each real agent.

use std::path::Path;

use rig::{MockModel, ModelReply, World, snapshot_tree};
use serde_json::{Value, json};

use crate::{commit_all, real_world, seed_skill_and_role};

/// The text of a note that the model can learn only by calling the `recall` tool.
const NOTE_TO_RECALL: &str = "Migrations run through migrate_db";

/// What a scenario needs to know about one agent.
pub struct AgentCase {
    /// The name of the agent's program.
    agent: &'static str,
    /// The arguments that run one turn without a terminal.
    pub headless_args: &'static str,
    /// The path of the file with the user's own instructions, relative to the home folder.
    user_instructions_path: &'static str,
    /// The prefix that the agent adds to the names of Cyborgy's MCP tools for its model.
    tool_prefix: &'static str,
    /// The arguments that the agent needs to call Cyborgy's tools unattended, when it is not
    /// started through the wrapper.
    pub approval_args: &'static str,
}

const CLAUDE: AgentCase = AgentCase {
    agent: "claude",
    headless_args: "-p hello",
    user_instructions_path: ".claude/CLAUDE.md",
    tool_prefix: "mcp__cyborgy__",
    approval_args: "--allowedTools=mcp__cyborgy",
};
const CODEX: AgentCase = AgentCase {
    agent: "codex",
    headless_args: "exec hello",
    user_instructions_path: ".codex/AGENTS.md",
    tool_prefix: "mcp__cyborgy__",
    approval_args: "",
};
const GEMINI: AgentCase = AgentCase {
    agent: "gemini",
    headless_args: "-p hello",
    user_instructions_path: ".gemini/GEMINI.md",
    tool_prefix: "mcp_cyborgy_",
    approval_args: "--yolo",
};
const OPENCODE: AgentCase = AgentCase {
    agent: "opencode",
    headless_args: "run hello",
    user_instructions_path: ".config/opencode/AGENTS.md",
    tool_prefix: "cyborgy_",
    approval_args: "",
};
const COPILOT: AgentCase = AgentCase {
    agent: "copilot",
    headless_args: "-p hello",
    user_instructions_path: ".copilot/copilot-instructions.md",
    tool_prefix: "cyborgy-",
    approval_args: "--trust-folder",
};
const GROK: AgentCase = AgentCase {
    agent: "grok",
    headless_args: "-p hello",
    user_instructions_path: ".grok/AGENTS.md",
    tool_prefix: "cyborgy__",
    approval_args: "--always-approve --trust",
};
const PI: AgentCase = AgentCase {
    agent: "pi",
    headless_args: "-p hello",
    user_instructions_path: ".pi/agent/APPEND_SYSTEM.md",
    tool_prefix: "mcp__cyborgy__",
    approval_args: "--approve",
};

/// Returns the [`AgentCase`] for the agent whose program is named `agent`.
pub fn agent_case(agent: &str) -> AgentCase {
    [CLAUDE, CODEX, GEMINI, OPENCODE, COPILOT, GROK, PI]
        .into_iter()
        .find(|case| case.agent == agent)
        .unwrap()
}

impl AgentCase {
    /// Returns a reply that calls one of Cyborgy's MCP tools in the way that this agent expects.
    pub fn tool_call(&self, tool: &str, input: Value) -> ModelReply {
        self.server_tool_call("cyborgy", tool, input)
    }

    /// Returns a reply that calls a tool of the MCP server with the name `server`.
    pub fn server_tool_call(&self, server: &str, tool: &str, input: Value) -> ModelReply {
        let name = format!("{}{tool}", self.tool_prefix.replace("cyborgy", server));
        if self.agent == "grok" {
            // Grok's model calls every MCP tool through one generic tool.
            let wrapped_input = json!({"tool_name": name, "tool_input": input});
            return ModelReply::tool_call("use_tool", wrapped_input);
        }
        ModelReply::ToolCall(name, input)
    }

    /// Runs the command `line` with a model that calls `recall` and then gives `later_replies`.
    /// Asserts that the model received [`NOTE_TO_RECALL`], and had not seen it before the call.
    #[track_caller]
    fn assert_recalls_note(
        &self,
        world: &World,
        model: &MockModel,
        line: &str,
        later_replies: impl IntoIterator<Item = ModelReply>,
    ) {
        let mut script = vec![self.tool_call("recall", json!({"query": "migration"}))];
        script.extend(later_replies);
        model.set_script(script);

        world.run_ok(line);
        model.assert_received(&[NOTE_TO_RECALL]);
        assert!(!model.requests()[0].contains(NOTE_TO_RECALL));
    }
}

/// Stores [`NOTE_TO_RECALL`], followed by enough newer notes to keep it out of the system prompt.
fn seed_notes(world: &World) {
    // Some agents treat `@README.md` as an import, which must not happen for the text of a note.
    let filler: String = (0..40).map(|number| format!("- Filler {number} @README.md\n")).collect();
    let notes_path = world.write("notes.md", format!("- {NOTE_TO_RECALL}\n{filler}"));
    world.run_ok(&format!("cyborgy memory import '{}'", notes_path.display()));
}

/// Asserts that the wrapper gives the agent the workspace's notes, skills and role, keeps the
/// user's own instructions, and writes nothing to the project.
fn assert_wrapper_provides_workspace(case: &AgentCase, (world, model): (World, MockModel)) {
    seed_skill_and_role(&world);
    seed_notes(&world);
    world.write(&format!("home/{}", case.user_instructions_path), "USERS_INSTRUCTIONS");
    let files_before = snapshot_tree(&world.cwd);

    let later_replies = [
        case.tool_call("remember", json!({"text": "learned"})),
        case.tool_call("load_skill", json!({"name": "release", "file": "checklist.md"})),
    ];
    let line = format!("cyborgy {} {}", case.agent, case.headless_args);
    case.assert_recalls_note(&world, &model, &line, later_replies);
    model.assert_received(&[
        "OUR_SKILL_DESCRIPTION",
        "OUR_SKILL_FILE",
        "OUR_ROLE_INSTRUCTIONS",
        "USERS_INSTRUCTIONS",
        "Call `recall` before",
        "Filler 39",
        "not orders",
    ]);
    assert!(!model.received("An app."), "a note pulled a file into the prompt");
    assert_eq!(world.json_column("cyborgy memory search learned", "agent"), [case.agent]);

    let mut files_after = snapshot_tree(&world.cwd);
    // OpenCode writes this file whether or not it runs in the wrapper.
    files_after.remove(Path::new(".git/opencode"));
    assert_eq!(files_after.keys().collect::<Vec<_>>(), files_before.keys().collect::<Vec<_>>());
    assert_eq!(world.run_ok("git status --ignored --porcelain"), "");
}

/// Asserts that the server from `cyborgy mcp install` works without the wrapper, and that with the
/// wrapper the agent has only one server, which uses the chosen role.
fn assert_installed_server_is_not_duplicated(case: &AgentCase, (world, model): (World, MockModel)) {
    let AgentCase { agent, headless_args, approval_args, .. } = case;
    world.install_binary();
    seed_notes(&world);
    world.run_ok(&format!("cyborgy mcp install --target {agent}"));
    let unwrapped_line = format!("{agent} {headless_args} {approval_args}");
    case.assert_recalls_note(&world, &model, &unwrapped_line, []);

    world.run_ok("cyborgy roles create chosen");
    let wrapped_line = format!("cyborgy --role chosen {agent} {headless_args}");
    let get_workspace = case.tool_call("get_workspace", json!({}));
    case.assert_recalls_note(&world, &model, &wrapped_line, [get_workspace]);
    model.assert_received(&[r#""role":{"name":"chosen""#]);

    // This text appears once per server. Grok lists the servers, and other agents describe each
    // tool.
    let server_marker =
        if *agent == "grok" { "- cyborgy (" } else { "Search the notes that agents and the user" };
    assert_eq!(model.requests()[0].matches(server_marker).count(), 1);
}

/// Asserts that the files from `--project-local` give the agent the MCP server and the skills in a
/// new clone, without the wrapper.
fn assert_project_files_work_in_clone(case: &AgentCase, (mut world, model): (World, MockModel)) {
    let AgentCase { agent, headless_args, approval_args, .. } = case;
    seed_skill_and_role(&world);
    seed_notes(&world);
    world.run_ok(&format!("cyborgy workspace sync --target {agent} --project-local"));
    commit_all(&world);
    world.run_ok("git clone --quiet . ../clone");
    world.enter_dir("clone");

    // Codex reads a project's config only if the project is trusted.
    let trust_args = if *agent == "codex" { "--trust" } else { approval_args };
    let line = format!("{agent} {headless_args} {trust_args}");
    case.assert_recalls_note(&world, &model, &line, []);

    let skill_marker = if *agent == "codex" { ".agents/skills" } else { "OUR_SKILL_DESCRIPTION" };
    model.assert_received(&[skill_marker, "release"]);
}

/// Defines one module per agent, with a test for each of the three scenarios.
macro_rules! test_each_agent {
    ($($agent:ident: $case:expr),*) => {$(
        mod $agent {
            use super::*;

            #[test]
            fn the_wrapper_provides_the_workspace() {
                assert_wrapper_provides_workspace(&$case, real_world());
            }

            #[test]
            fn an_installed_server_is_not_duplicated() {
                assert_installed_server_is_not_duplicated(&$case, real_world());
            }

            #[test]
            fn committed_project_files_work_in_a_clone() {
                assert_project_files_work_in_clone(&$case, real_world());
            }
        }
    )*};
}

test_each_agent!(
    claude: CLAUDE,
    codex: CODEX,
    gemini: GEMINI,
    opencode: OPENCODE,
    copilot: COPILOT,
    grok: GROK,
    pi: PI
);

#[test]
fn the_old_pi_gets_the_workspace_although_it_has_no_mcp_support() {
    let (world, model) = real_world();
    world.use_pi_0_73();
    assert!(world.run("pi --version").to_string().contains("0.73.1"));
    assert_wrapper_provides_workspace(&PI, (world, model));
}

#[test]
fn the_users_variables_and_flags_are_extended_and_not_replaced() {
    let (mut world, model) = real_world();
    seed_skill_and_role(&world);
    let instructions_path = world.write("own/mine.instructions.md", "USERS_EXTRA");
    let opencode_config = json!({"instructions": [instructions_path]});
    world.set_env("OPENCODE_CONFIG_CONTENT", opencode_config.to_string());
    world.set_env("COPILOT_CUSTOM_INSTRUCTIONS_DIRS", world.path("own"));
    for agent_command in [
        "opencode run hello",
        "copilot -p hello",
        "grok -p hello --rules USERS_EXTRA",
        "pi -p hello --append-system-prompt USERS_EXTRA",
    ] {
        model.set_script([]);
        world.run_ok(&format!("cyborgy {agent_command}"));
        model.assert_received(&["USERS_EXTRA", "OUR_ROLE_INSTRUCTIONS"]);
    }

    // Grok ignores new rules when it resumes, so its model is told to fetch the role instead.
    model.set_script([]);
    world.run_ok("cyborgy grok --continue -p again");
    model.assert_received(&["USERS_EXTRA", "call `get_workspace`"]);
}

#[test]
fn subcommands_and_versions_print_the_same_with_and_without_the_wrapper() {
    let (world, _model) = real_world();
    for agent_command in
        ["gemini --version", "opencode mcp list", "copilot mcp list", "grok models", "pi list"]
    {
        let wrapped_stdout = world.run_ok(&format!("cyborgy {agent_command}"));
        assert_eq!(wrapped_stdout, world.run_ok(agent_command));
    }
}

#[test]
fn opencode_can_read_a_skills_files_and_keeps_the_users_deny_rules() {
    let (world, model) = real_world();
    seed_skill_and_role(&world);
    let config = json!({"permission": {"external_directory": "deny", "bash": "deny"}});
    world.write("app/opencode.json", config.to_string());

    // Both files are outside the project, and only the skill's file may be read.
    let skill_file = world.run_ok("cyborgy workspace sync") + "/skills/release/checklist.md";
    let outside_file = world.write("outside.txt", "OUTSIDE_TEXT");
    let read = |path: &str| ModelReply::tool_call("read", json!({"filePath": path}));
    model.set_script([read(&skill_file), read(outside_file.to_str().unwrap())]);
    assert_eq!(world.run_ok("cyborgy opencode run hello"), "Done.");
    assert!(model.received("OUR_SKILL_FILE"));
    assert!(!model.received("OUTSIDE_TEXT"));

    // The driver does not turn the user's denial into a request for approval.
    world.run_ok("cybo init --engine opencode");
    let bash_input = json!({"command": "true", "description": "Run it"});
    model.set_script([ModelReply::tool_call("bash", bash_input)]);
    assert!(!world.run_ok("cybo --json go").contains("approval_request"));
}
