//! Groups the commands in `--help`, and adds examples to it.

use std::fmt::Write;

use clap::Command;

use crate::agent;

/// The width of the column of names in the list of commands.
const NAME_CHARS: usize = 14;

/// The heading of each group of `cyborgy`'s commands, and the commands in it.
const GROUPS: [(&str, &[&str]); 6] = [
    ("Get started", &["setup", "init", "trust", "doctor"]),
    (
        "What every agent gets",
        &["memory", "history", "skills", "instructions", "roles", "mcp", "apis", "workspace"],
    ),
    ("Work in the background", &["worker", "sessions", "cybo", "notify", "files", "tunnel"]),
    ("Teams", &["serve", "login", "logout", "whoami", "users", "tokens", "config"]),
    ("Models and quota", &["models", "usage"]),
    ("Maintenance", &["export", "import", "self", "completions", "run-as"]),
];

/// The examples in the help of each program, and of each of `cyborgy`'s commands that has some.
const EXAMPLES: [(&str, &str); 14] = [
    (
        "cyborgy",
        "cyborgy claude
  cyborgy --from last codex
  cyborgy memory add \"Tests need Redis on port 6380\"
  cyborgy history search flaky test",
    ),
    (
        "cybo",
        "cybo init --name Atlas --engine claude
  cybo \"Who are you?\"",
    ),
    (
        "cybervisor",
        "cybervisor \"Add rate limiting\" --check \"npm test\" --worktree
  cybervisor report
  cybervisor resume \"Use the staging database\"",
    ),
    (
        "memory",
        "cyborgy memory add \"Tests need Redis on port 6380\" --pin
  cyborgy memory search redis
  cyborgy memory import CLAUDE.md",
    ),
    (
        "history",
        "cyborgy history search flaky test --since 7d
  cyborgy history show last
  cyborgy history usage --by model",
    ),
    (
        "skills",
        "cyborgy skills install ./my-skills
  cyborgy skills install owner/repo --global
  cyborgy skills update",
    ),
    (
        "roles",
        "cyborgy roles create reviewer --instructions \"Review only. Never edit files.\"
  cyborgy roles assign reviewer",
    ),
    (
        "mcp",
        "cyborgy mcp add docs --url https://example.com/mcp
  cyborgy mcp add search --env SEARCH_KEY -- search-server --stdio",
    ),
    (
        "apis",
        "cyborgy apis add pets --spec openapi.yaml
  cyborgy apis search list the pets",
    ),
    (
        "worker",
        "cyborgy worker start --name laptop
  cyborgy worker status",
    ),
    (
        "sessions",
        "cyborgy sessions start --agent claude --worktree \"Fix the flaky test\"
  cyborgy sessions attach 3f2a
  cyborgy sessions merge 3f2a",
    ),
    (
        "notify",
        "cyborgy notify set --ntfy https://ntfy.sh/TOPIC
  cyborgy notify test",
    ),
    (
        "serve",
        "cyborgy serve
  cyborgy serve --public-url https://cyborgy.example.com",
    ),
    ("export", "cyborgy export --output backup.jsonl"),
];

/// Adds the examples of the program or command `name` to the help of `command`.
pub fn with_examples(command: Command, name: &str) -> Command {
    match EXAMPLES.iter().find(|(own_name, _)| *own_name == name) {
        Some((_, examples)) => command.after_help(format!("Examples:\n  {examples}")),
        None => command,
    }
}

/// Makes the help of `cyborgy` list its commands in groups, which clap cannot do by itself.
pub fn with_grouped_commands(command: Command) -> Command {
    let style = *command.get_styles().get_header();
    let agent_names = agent::ALL_AGENTS.map(|agent| agent.name).join(", ");
    let mut list = format!(
        "{style}Start an agent with this workspace's memory, skills and role:{style:#}\n  {agent_names}\n"
    );
    for (heading, names) in GROUPS {
        let _ = writeln!(list, "\n{style}{heading}:{style:#}");
        for subcommand in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let about = subcommand.get_about().cloned().unwrap_or_default();
            let _ = writeln!(list, "  {:NAME_CHARS$}{about}", subcommand.get_name());
        }
    }
    command.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}\n{style}Options:{style:#}\n{{options}}{{after-help}}"
    ))
}
