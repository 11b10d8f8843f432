//! Writes the text of a new project file, with a comment on each part.

use std::collections::BTreeMap;
use std::fmt::Write;

use toml_edit::{InlineTable, Value};

use super::SkillEntry;
use crate::model::mcp_server::McpServer;
use crate::model::name::Name;
use crate::model::source::SourceRoot;

/// What a new project file says.
#[derive(Default)]
pub struct Template {
    pub default_role: Option<Name>,
    pub notes: Vec<String>,
    /// What every launch gets.
    pub common: Tools,
    /// The instructions of each role, and what it gets besides.
    pub roles: BTreeMap<Name, (String, Tools)>,
}

#[derive(Default)]
pub struct Tools {
    pub skills: BTreeMap<Name, SkillEntry>,
    pub servers: BTreeMap<Name, McpServer>,
}

impl Template {
    /// Returns the text of the file. A part that is empty becomes an example in a comment.
    pub fn render(&self) -> String {
        let mut text = String::from(
            "# What every coding agent gets in this repository. Commit it, with cyborgy.lock if there is one.\n\
             # In each clone, `cyborgy trust` allows its skills and MCP servers.\n",
        );
        let mut add = |comment: &str, content: String, example: &str| {
            let example = || example.lines().map(|line| format!("# {line}\n")).collect();
            let _ = write!(
                text,
                "\n# {comment}\n{}",
                if content.is_empty() { example() } else { content }
            );
        };

        let default_role =
            self.default_role.iter().map(|name| format!("default_role = \"{name}\"\n"));
        add(
            "The role of a launch that chooses none.",
            default_role.collect(),
            "default_role = \"developer\"",
        );
        let notes = (!self.notes.is_empty())
            .then(|| format!("notes = {}\n", Value::from_iter(&self.notes)));
        add(
            "Markdown files of team notes, which agents find with `recall`.",
            notes.unwrap_or_default(),
            "notes = [\"docs/decisions.md\"]",
        );
        add(
            "Skills, from this repository or from Git. `cyborgy skills update` pins those from Git.",
            self.common.render_skills(""),
            "[skills]\nrelease = \"./skills/release\"\npdf = \"owner/repo/path#ref\"",
        );
        add(
            "MCP servers. Name a secret by its variable, and never write it here.",
            self.common.render_servers(""),
            "[mcp.tracker]\ncommand = \"npx\"\nargs = [\"-y\", \"PACKAGE\"]\nenv = { TOKEN = \"${TOKEN}\" }",
        );
        let roles = self.roles.iter().map(|(name, (instructions, tools))| {
            let prefix = format!("roles.{name}.");
            let header = format!("[roles.{name}]\ninstructions = {}\n", Value::from(instructions));
            join_tables([header, tools.render_skills(&prefix), tools.render_servers(&prefix)])
        });
        add(
            "Roles. Each may have `skills` and `mcp` of its own.",
            join_tables(roles),
            "[roles.developer]\ninstructions = \"Write a test with each change.\"",
        );
        text
    }
}

impl Tools {
    fn render_skills(&self, prefix: &str) -> String {
        if self.skills.is_empty() {
            return String::new();
        }
        let lines =
            self.skills.iter().map(|(name, entry)| format!("{name} = {}\n", skill_value(entry)));
        format!("[{prefix}skills]\n{}", String::from_iter(lines))
    }

    fn render_servers(&self, prefix: &str) -> String {
        join_tables(self.servers.iter().map(|(name, server)| {
            let fields = toml_edit::ser::to_string(server).unwrap_or_default();
            format!("[{prefix}mcp.{name}]\n{fields}")
        }))
    }
}

fn skill_value(entry: &SkillEntry) -> Value {
    let source = match entry {
        SkillEntry::Folder(path) => return Value::from(&*path.to_string_lossy()),
        SkillEntry::Git(source) => source,
    };
    let mut table = InlineTable::new();
    if let SourceRoot::Git { git, reference } = &source.root {
        table.insert("git", git.into());
        table.extend(reference.iter().map(|reference| ("ref", reference)));
    }
    if !source.path.as_os_str().is_empty() {
        table.insert("path", Value::from(&*source.path.to_string_lossy()));
    }
    table.into()
}

/// Joins the tables that are not empty, with an empty line between two.
fn join_tables(tables: impl IntoIterator<Item = String>) -> String {
    let tables: Vec<_> = tables.into_iter().filter(|table| !table.is_empty()).collect();
    tables.join("\n")
}
