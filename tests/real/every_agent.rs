//! The same scenarios, on each real agent.

use rig::{Model, Step, World, snapshot_tree};
use serde_json::{Value, json};

use crate::{furnish, real_world};

const NOTE: &str = "Migrations run through migrate_db";

pub struct AgentCase {
    agent: &'static str,
    /// The arguments for one turn without a terminal.
    pub headless_args: &'static str,
    /// The file with the user's own instructions.
    own_instructions: &'static str,
    /// The model's name for our tool, without the tool's own.
    tool_prefix: &'static str,
    /// What the bare agent needs before it will call a tool of ours unattended.
    pub approval_args: &'static str,
}

const CLAUDE: Case = Case {
    agent: "claude",
    headless: "-p hello",
    own_instructions: ".claude/CLAUDE.md",
    tool_prefix: "mcp__cyborgy__",
    approval: "--allowedTools=mcp__cyborgy",
};
const CODEX: Case = Case {
    agent: "codex",
    headless: "exec hello",
    own_instructions: ".codex/AGENTS.md",
    tool_prefix: "mcp__cyborgy__",
    approval: "",
};
const GEMINI: Case = Case {
    agent: "gemini",
    headless: "-p hello",
    own_instructions: ".gemini/GEMINI.md",
    tool_prefix: "mcp_cyborgy_",
    approval: "--yolo",
};
const OPENCODE: Case = Case {
    agent: "opencode",
    headless: "run hello",
    own_instructions: ".config/opencode/AGENTS.md",
    tool_prefix: "cyborgy_",
    approval: "",
};
const COPILOT: Case = Case {
    agent: "copilot",
    headless: "-p hello",
    own_instructions: ".copilot/copilot-instructions.md",
    tool_prefix: "cyborgy-",
    approval: "--trust-folder",
};
const GROK: Case = Case {
    agent: "grok",
    headless: "-p hello",
    own_instructions: ".grok/AGENTS.md",
    tool_prefix: "cyborgy__",
    approval: "--always-approve --trust",
};
const PI: Case = Case {
    agent: "pi",
    headless: "-p hello",
    own_instructions: ".pi/agent/APPEND_SYSTEM.md",
    tool_prefix: "mcp__cyborgy__",
    approval: "--approve",
};

pub fn agent_case(agent: &str) -> Case {
    [CLAUDE, CODEX, GEMINI, OPENCODE, COPILOT, GROK, PI]
        .into_iter()
        .find(|case| case.agent == agent)
        .unwrap()
}

impl Case {
    pub fn tool_call(&self, tool: &str, input: Value) -> Step {
        let name = format!("{}{tool}", self.tool_prefix);
        match self.agent {
            "grok" => Step::call("use_tool", json!({"tool_name": name, "tool_input": input})),
            _ => Step::Call(name, input),
        }
    }

    /// Runs a turn in which the model recalls the note, which nothing else has told it.
    #[track_caller]
    fn recalls(
        &self,
        world: &World,
        model: &Model,
        line: &str,
        then: impl IntoIterator<Item = Step>,
    ) {
        model.script([self.call("recall", json!({"query": "migration"}))].into_iter().chain(then));
        world.ok(line);
        model.assert_received(&[NOTE]);
        assert!(!model.requests()[0].contains(NOTE));
    }
}

/// Stores the note, and then so many that it is not in the brief.
fn remember_note(world: &World) {
    let filler: String = (0..40).map(|number| format!("- Filler {number} @README.md\n")).collect();
    let notes = world.write("notes.md", format!("- {NOTE}\n{filler}"));
    world.ok(&format!("cyborgy memory import '{}'", notes.display()));
}

fn gets_the_workspace(case: &Case, (world, model): (World, Model)) {
    furnish(&world);
    remember_note(&world);
    world.write(&format!("home/{}", case.own_instructions), "USERS_INSTRUCTIONS");

    let before = snapshot_tree(&world.cwd);
    let steps = [
        case.call("remember", json!({"text": "learned"})),
        case.call("load_skill", json!({"name": "release", "file": "checklist.md"})),
    ];
    case.recalls(&world, &model, &format!("cyborgy {} {}", case.agent, case.headless), steps);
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
    assert_eq!(world.column("cyborgy memory search learned", "agent"), [case.agent]);
    let mut after = snapshot_tree(&world.cwd);
    // OpenCode writes this by itself.
    after.remove(std::path::Path::new(".git/opencode"));
    assert_eq!(after.keys().collect::<Vec<_>>(), before.keys().collect::<Vec<_>>());
    assert_eq!(world.ok("git status --ignored --porcelain"), "");
}

fn has_an_installed_server_once(case: &Case, (world, model): (World, Model)) {
    let Case { agent, headless, approval, .. } = case;
    world.install_binary();
    remember_note(&world);
    world.ok(&format!("cyborgy mcp install --target {agent}"));
    case.recalls(&world, &model, &format!("{agent} {headless} {approval}"), None);

    world.ok("cyborgy roles create chosen");
    case.recalls(
        &world,
        &model,
        &format!("cyborgy --role chosen {agent} {headless}"),
        Some(case.call("get_workspace", json!({}))),
    );
    model.assert_received(&[r#""role":{"name":"chosen""#]);
    let sign_of_server =
        if *agent == "grok" { "- cyborgy (" } else { "Search the notes that agents and the user" };
    assert_eq!(model.requests()[0].matches(sign_of_server).count(), 1);
}

fn reads_committed_project_files(case: &Case, (mut world, model): (World, Model)) {
    let Case { agent, headless, approval, .. } = case;
    furnish(&world);
    remember_note(&world);
    world.ok(&format!("cyborgy workspace sync --target {agent} --project-local"));
    crate::commit_all(&world);
    world.ok("git clone --quiet . ../clone");
    world.enter("clone");
    let trust = if *agent == "codex" { "--trust" } else { approval };
    case.recalls(&world, &model, &format!("{agent} {headless} {trust}"), None);
    model.assert_received(&[
        if *agent == "codex" { ".agents/skills" } else { "OUR_SKILL_DESCRIPTION" },
        "release",
    ]);
}

macro_rules! on_each_agent {
    ($($agent:ident: $case:expr),*) => {$(
        mod $agent {
            use super::*;

            #[test]
            fn gets_the_workspace() {
                super::gets_the_workspace(&$case, real_world());
            }

            #[test]
            fn has_an_installed_server_once() {
                super::has_an_installed_server_once(&$case, real_world());
            }

            #[test]
            fn reads_committed_project_files() {
                super::reads_committed_project_files(&$case, real_world());
            }
        }
    )*};
}

on_each_agent!(
    claude: CLAUDE,
    codex: CODEX,
    gemini: GEMINI,
    opencode: OPENCODE,
    copilot: COPILOT,
    grok: GROK,
    pi: PI
);

#[test]
fn the_old_pi_gets_the_workspace_without_mcp_of_its_own() {
    let (world, model) = real_world();
    world.use_old_pi();
    assert!(world.run("pi --version").to_string().contains("0.73.1"));
    gets_the_workspace(&PI, (world, model));
}

#[test]
fn the_users_variables_and_flags_are_extended_and_not_replaced() {
    let (mut world, model) = real_world();
    furnish(&world);
    let own = world.write("own/mine.instructions.md", "USERS_EXTRA");
    world.set("OPENCODE_CONFIG_CONTENT", json!({"instructions": [own]}).to_string());
    world.set("COPILOT_CUSTOM_INSTRUCTIONS_DIRS", world.path("own"));
    for line in [
        "opencode run hello",
        "copilot -p hello",
        "grok -p hello --rules USERS_EXTRA",
        "pi -p hello --append-system-prompt USERS_EXTRA",
    ] {
        model.script([]);
        world.ok(&format!("cyborgy {line}"));
        model.assert_received(&["USERS_EXTRA", "OUR_ROLE_INSTRUCTIONS"]);
    }

    model.script([]);
    world.ok("cyborgy grok --continue -p again");
    model.assert_received(&["USERS_EXTRA", "call `get_workspace`"]);
}

#[test]
fn subcommands_and_versions_are_the_agents_own() {
    let (world, _model) = real_world();
    for line in
        ["gemini --version", "opencode mcp list", "copilot mcp list", "grok models", "pi list"]
    {
        assert_eq!(world.ok(&format!("cyborgy {line}")), world.ok(line));
    }
}

#[test]
fn opencode_reads_a_skills_files_and_keeps_the_users_denials() {
    let (world, model) = real_world();
    furnish(&world);
    world.write(
        "app/opencode.json",
        json!({"permission": {"external_directory": "deny", "bash": "deny"}}).to_string(),
    );
    let read = |path: &str| Step::call("read", json!({"filePath": path}));
    let checklist = world.ok("cyborgy workspace sync") + "/skills/release/checklist.md";
    model.script([
        read(&checklist),
        read(world.write("outside.txt", "OUTSIDE_TEXT").to_str().unwrap()),
    ]);
    assert_eq!(world.ok("cyborgy opencode run hello"), "Done.");
    assert!(model.received("OUR_SKILL_FILE") && !model.received("OUTSIDE_TEXT"));

    world.ok("cybo init --engine opencode");
    model.script([Step::call("bash", json!({"command": "true", "description": "Run it"}))]);
    assert!(!world.ok("cybo --json go").contains("approval_request"));
}
