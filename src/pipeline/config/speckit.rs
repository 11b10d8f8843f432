//! Expands a placeholder such as `{speckit_plan}` to the agent's name for that Spec Kit command.

use std::path::Path;

use crate::agent::{self, Agent, Engine};

/// The Spec Kit commands that have a placeholder.
const COMMANDS: [&str; 9] = [
    "analyze",
    "checklist",
    "clarify",
    "constitution",
    "implement",
    "plan",
    "specify",
    "tasks",
    "taskstoissues",
];

/// The start of a command's name in a stage that has no real agent.
const DEFAULT_PREFIX: &str = "/speckit-";

/// Returns the Spec Kit command that `placeholder` names, such as `plan` for `speckit_plan`.
pub fn parse_placeholder(placeholder: &str) -> Option<&str> {
    placeholder.strip_prefix("speckit_").filter(|command| COMMANDS.contains(command))
}

/// Returns the text that refers to a Spec Kit command in a prompt for `engine`, which is an agent
/// CLI, the mock, or `None` for a stage that runs a shell command.
///
/// The text also names the file with the command's instructions, if the project has one. An agent
/// expands a command only at the start of a prompt, if at all, and Spec Kit may have been set up
/// for a different agent.
pub fn render_reference(command: &str, engine: Option<Engine>, project: &Path) -> String {
    let stage_agent = match engine {
        Some(Engine::Agent(agent)) => Some(agent),
        _ => None,
    };
    let default_prefix = stage_agent.map_or(DEFAULT_PREFIX, |agent| agent.speckit_prefix);
    let stage_agent_file = stage_agent.and_then(|agent| find_command_file(command, agent, project));
    let prefix = match &stage_agent_file {
        Some(file) => prefix_for_file(default_prefix, file),
        None => default_prefix.to_owned(),
    };
    let file = stage_agent_file.or_else(|| {
        agent::ALL_AGENTS.iter().find_map(|agent| find_command_file(command, agent, project))
    });
    match file {
        Some(file) => format!("`{prefix}{command}` (its instructions are in `{file}`)"),
        None => format!("`{prefix}{command}`"),
    }
}

/// Returns the start of the name of the command that `file` defines.
///
/// Depending on its version, Spec Kit installs either a skill, named like `speckit-plan`, or a
/// command, named like `speckit.plan`.
fn prefix_for_file(default_prefix: &str, file: &str) -> String {
    // The first character, `/` or `$`, depends only on the agent.
    let sigil = &default_prefix[..1];
    let separator = if file.ends_with("SKILL.md") { '-' } else { '.' };
    format!("{sigil}speckit{separator}")
}

/// Returns the file in which Spec Kit has installed `command` for `agent`, relative to `project`.
fn find_command_file(command: &str, agent: &Agent, project: &Path) -> Option<String> {
    let agent_dir = agent.native_config.project_skills_dir.trim_end_matches("/skills");
    let candidates = [
        format!("{agent_dir}/skills/speckit-{command}/SKILL.md"),
        format!("{agent_dir}/commands/speckit.{command}.md"),
        format!("{agent_dir}/commands/speckit.{command}.toml"),
        format!("{agent_dir}/prompts/speckit.{command}.md"),
        format!("{agent_dir}/agents/speckit.{command}.agent.md"),
    ];
    candidates.into_iter().find(|candidate| project.join(candidate).is_file())
}
