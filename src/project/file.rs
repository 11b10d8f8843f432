//! Reads `cyborgy.toml`, in which a team declares its roles, skills, notes and MCP servers.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::config_edit::toml_text;
use crate::error::{Error, Result};
use crate::model::mask::Secrets;
use crate::model::mcp_server::{self, McpServer};
use crate::model::name::Name;
use crate::model::note_file::is_markdown;
use crate::model::source::{SkillSource, SourceRoot};
use crate::model::text;

pub const FILE_NAME: &str = "cyborgy.toml";

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectFile {
    pub default_role: Option<Name>,
    pub notes: Vec<MarkdownPath>,
    pub skills: BTreeMap<Name, SkillEntry>,
    pub mcp: BTreeMap<ServerName, ServerEntry>,
    pub roles: BTreeMap<Name, RoleEntry>,
}

/// A role, with the skills and the servers that only a launch with that role gets.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RoleEntry {
    pub instructions: String,
    /// A file whose text follows `instructions`.
    pub instructions_file: Option<MarkdownPath>,
    pub skills: BTreeMap<Name, SkillEntry>,
    pub mcp: BTreeMap<ServerName, ServerEntry>,
}

/// The path of a Markdown file, relative to the project file. No other file is read into a prompt,
/// or a repository could name the user's `.env`.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct MarkdownPath(pub String);

/// The source of one skill.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub enum SkillEntry {
    /// A folder in the repository, relative to the project file.
    Folder(PathBuf),
    Git(SkillSource),
}

/// The long form of a skill's Git source.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GitTable {
    git: String,
    #[serde(rename = "ref")]
    reference: Option<String>,
    path: Option<PathBuf>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Name")]
pub struct ServerName(pub Name);

#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "McpServer")]
pub struct ServerEntry(pub McpServer);

impl ProjectFile {
    /// Parses the text of a project file. An error names the line.
    pub fn parse(text: &str) -> Result<Self> {
        let file: Self = toml_text::deserialize(text)?;
        if let Some(name) = file.default_role.as_ref().filter(|name| !file.roles.contains_key(name))
        {
            let error = Error::invalid(format!("the default role `{name}` is not in this file"));
            let error = error.hint(format!("add `[roles.{name}]`"));
            return Err(at_line_with(error, text, "default_role"));
        }
        Ok(file)
    }

    /// Returns the skills of the project, and those of each of its roles.
    pub fn all_skills(&self) -> impl Iterator<Item = (&Name, &SkillEntry)> {
        self.skills.iter().chain(self.roles.values().flat_map(|role| &role.skills))
    }

    /// Returns the servers of the project, and those of each of its roles.
    pub fn all_servers(&self) -> impl Iterator<Item = (&ServerName, &ServerEntry)> {
        self.mcp.iter().chain(self.roles.values().flat_map(|role| &role.mcp))
    }

    pub fn markdown_paths(&self) -> impl Iterator<Item = &MarkdownPath> {
        self.notes.iter().chain(self.roles.values().flat_map(|role| &role.instructions_file))
    }
}

/// Adds to `error` the first line of `text` that has `needle` outside a comment.
pub fn at_line_with(error: Error, text: &str, needle: &str) -> Error {
    let has_needle = |line: &str| !line.trim_start().starts_with('#') && line.contains(needle);
    match text.lines().position(has_needle) {
        Some(index) => error.with_context(format!("line {}", index + 1)),
        None => error,
    }
}

impl TryFrom<String> for MarkdownPath {
    type Error = Error;

    fn try_from(path: String) -> Result<Self> {
        if !is_markdown(path.as_ref()) || path.contains('*') || path.starts_with(['/', '~']) {
            let message = format!("`{path}` is not the path of a Markdown file in the repository");
            return Err(Error::invalid(message).hint("write it as `docs/notes.md`"));
        }
        Ok(Self(path))
    }
}

impl TryFrom<Value> for SkillEntry {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        let hint =
            r#"write "./folder", "owner/repo/path#ref", or { git = "URL", ref = "…", path = "…" }"#;
        let GitTable { git, reference, path } = match value {
            Value::String(text) if text.starts_with('.') => return Ok(Self::Folder(text.into())),
            Value::String(git) => GitTable { git, reference: None, path: None },
            table @ Value::Object(_) => {
                serde_json::from_value(table).map_err(|error| Error::from(error).hint(hint))?
            }
            _ => return Err(Error::invalid("a skill's source is a text or a table").hint(hint)),
        };
        let not_git = || Error::invalid("the skill's source is not a Git address").hint(hint);
        let mut source = SkillSource::parse_git(&git).ok_or_else(not_git)?;
        if let SourceRoot::Git { git: url, reference: own_reference } = &mut source.root {
            let has_login = url::Url::parse(url).is_ok_and(|url| {
                url.password().is_some()
                    || url.query().is_some()
                    || (url.scheme() != "ssh" && !url.username().is_empty())
            });
            if has_login {
                let error = Error::invalid("the skill's address has a login in it");
                return Err(error.hint("remove that, as Git uses each user's own credentials"));
            }
            if reference.is_some() && own_reference.is_some() {
                return Err(Error::invalid("the skill has both `#REF` and `ref`").hint("keep one"));
            }
            *own_reference = reference.or(own_reference.take());
        }
        let parts = path.iter().flat_map(|path| path.components());
        source
            .path
            .extend(parts.filter(|part| !matches!(part, Component::CurDir | Component::RootDir)));
        if source.path.components().any(|part| part == Component::ParentDir) {
            return Err(Error::invalid("the skill's path has `..` in it").hint(hint));
        }
        Ok(Self::Git(source))
    }
}

impl fmt::Display for SkillEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match self {
            Self::Folder(path) => path.display().to_string(),
            Self::Git(source) => source.to_string(),
        };
        f.write_str(&text::one_line(&source))
    }
}

impl TryFrom<Name> for ServerName {
    type Error = Error;

    fn try_from(name: Name) -> Result<Self> {
        mcp_server::validate_name(&name)?;
        Ok(Self(name))
    }
}

impl TryFrom<McpServer> for ServerEntry {
    type Error = Error;

    fn try_from(server: McpServer) -> Result<Self> {
        server.validate(&Secrets::default())?;
        Ok(Self(server))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::fuzz::mutated;

    const SAMPLE: &str = "default_role = \"dev\"\nnotes = [\"a.md\"]\n[skills]\npdf = \"a/b/pdf#v1\"\n\
                          [mcp.db]\ncommand = \"db\"\n[roles.dev]\ninstructions = \"Work.\"\n";

    #[test]
    fn both_forms_of_a_source_mean_the_same() {
        let table = r#"{ git = "https://github.com/a/b", ref = "v1", path = "./pdf" }"#;
        let long_form = SAMPLE.replace("\"a/b/pdf#v1\"", table);
        assert_eq!(ProjectFile::parse(&long_form).unwrap(), ProjectFile::parse(SAMPLE).unwrap());
    }

    #[test]
    fn each_mistake_is_reported_with_its_line() {
        for (right, wrong, expected) in [
            ("\"dev\"", "\"ops\"", "line 1: the default role `ops` is not"),
            ("notes", "Notes", "line 2: unknown field `Notes`"),
            ("a.md", ".env", "line 2: `.env` is not the path of a Markdown file"),
            ("a/b/pdf#v1", "pdf", "line 4: the skill's source is not a Git address"),
            ("a/b/pdf#v1", "https://me:pw@host/a", "line 4: the skill's address has a login"),
            ("\"a/b/pdf#v1\"", "{ git = 'a/b#v1', ref = 'v2' }", "line 4: the skill has both"),
            ("\"a/b/pdf#v1\"", "{ git = 'a/b', path = '../c' }", "line 4: the skill's path has"),
            ("pdf =", "\"p df\" =", "line 4: `p df` is not a valid name"),
            ("mcp.db", "mcp.cyborgy", "line 5: `cyborgy` is too like"),
            ("command = \"db\"", "", "line 5: an MCP server has either"),
            ("command", "cmd", "line 6: unknown field `cmd`"),
            ("\"Work.\"", "Work.", "line 8: "),
        ] {
            let error = ProjectFile::parse(&SAMPLE.replace(right, wrong)).unwrap_err();
            assert!(error.message.starts_with(expected), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_damaged_file_is_read_or_its_line_is_named(text in mutated(&[SAMPLE])) {
            if let Err(error) = ProjectFile::parse(&text) {
                prop_assert!(error.message.starts_with("line "), "{error}");
            }
        }
    }
}
