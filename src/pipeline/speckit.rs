//! `{speckit_plan}` and the like: a Spec Kit command, as the stage's agent knows it.

use std::path::Path;

use crate::agent::{self, Agent, Engine};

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

pub fn parse_placeholder(placeholder: &str) -> Option<&str> {
    placeholder.strip_prefix("speckit_").filter(|command| COMMANDS.contains(command))
}

/// Names the command's file too. An agent expands a command only at the start of a prompt, if at
/// all, and the project may have been set up for another agent.
pub fn render_reference(command: &str, engine: Option<Engine>, project: &Path) -> String {
    let own = if let Some(Engine::Agent(agent)) = engine { Some(agent) } else { None };
    let (usual, own_file) = (
        own.map_or("/speckit-", |agent| agent.speckit_prefix),
        own.and_then(|agent| file(command, agent, project)),
    );
    // Spec Kit has moved agents from commands to skills, and spells the two differently.
    let prefix = match &own_file {
        Some(file) => {
            format!("{}speckit{}", &usual[..1], if file.ends_with("SKILL.md") { '-' } else { '.' })
        }
        None => usual.to_owned(),
    };
    match own_file
        .or_else(|| agent::ALL_AGENTS.iter().find_map(|agent| file(command, agent, project)))
    {
        Some(file) => format!("`{prefix}{command}` (its instructions are in `{file}`)"),
        None => format!("`{prefix}{command}`"),
    }
}

fn file(command: &str, agent: &Agent, project: &Path) -> Option<String> {
    let folder = agent.native_config.project_skills_dir.trim_end_matches("/skills");
    let places = [
        format!("{folder}/skills/speckit-{command}/SKILL.md"),
        format!("{folder}/commands/speckit.{command}.md"),
        format!("{folder}/commands/speckit.{command}.toml"),
        format!("{folder}/prompts/speckit.{command}.md"),
        format!("{folder}/agents/speckit.{command}.agent.md"),
    ];
    places.into_iter().find(|place| project.join(place).is_file())
}
