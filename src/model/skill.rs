//! Defines a skill, which is a versioned folder in the Agent Skills format.
//!
//! `serde(rename)` keeps the JSON keys that are used in stored data and JSON output.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::name::Name;
use super::skill_md::SkillMd;
use super::source::SkillSource;
use super::{limits, text};
use crate::error::{Error, Result};

/// The name of the file that holds a skill's description and instructions.
pub const SKILL_MD: &str = "SKILL.md";
/// The variable by which a skill in a Claude Code plugin refers to the plugin's folder.
pub const PLUGIN_ROOT_VARIABLE: &str = "CLAUDE_PLUGIN_ROOT";
/// The folder inside a skill that holds the files of its plugin to which it refers.
pub const PLUGIN_FILES_DIR: &str = ".plugin-root";

/// The metadata of a stored skill, without its files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skill {
    pub name: Name,
    pub description: String,
    /// The hash of the skill's files, from [`SkillFiles::version`].
    pub version: String,
    /// The location that an update fetches the skill from. A skill that has only ever been pushed
    /// has none.
    pub source: Option<SkillSource>,
    /// Everything that enables the skill in the caller's workspace. The list is empty if the skill
    /// is stored but not enabled there.
    pub enabled: Vec<EnabledBy>,
    pub updated_at: Timestamp,
}

/// A skill that is enabled for a launch of an agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveSkill {
    pub name: Name,
    pub description: String,
    pub version: String,
    #[serde(rename = "via")]
    pub enabled_by: EnabledBy,
    /// Whether the skill's author wants it to be used only when the user asks for it.
    #[serde(rename = "on_request")]
    pub disable_model_invocation: bool,
    /// The local folder from which its files are read. Without one, they are read from the store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<SkillSource>,
}

/// The level at which a skill or an MCP server is enabled. The most specific level sorts first.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum EnabledBy {
    Role,
    /// The project file has it.
    Project,
    Workspace,
    Global,
}

impl EnabledBy {
    /// Returns the word by which this level is shown to the user.
    pub fn label(self) -> &'static str {
        self.into()
    }
}

/// The files in a skill's folder, keyed by their relative paths with `/` as the separator.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkillFiles(pub BTreeMap<String, SkillFileData>);

/// The content and the executable bit of one file in a skill.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkillFileData {
    #[serde(with = "hex")]
    pub content: Vec<u8>,
    pub executable: bool,
}

impl SkillFiles {
    /// Adds a file that is not executable, replacing any file at the same path.
    pub fn with_file(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        let file = SkillFileData { content: content.into(), executable: false };
        self.0.insert(path.to_owned(), file);
        self
    }

    /// Returns a short hash of the files' paths, executable bits and contents.
    pub fn version(&self) -> String {
        text::short_digest(self.hashed_parts())
    }

    /// Returns the SHA-256 digest of which [`Self::version`] is the start.
    pub fn digest(&self) -> String {
        text::digest(self.hashed_parts())
    }

    fn hashed_parts(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().flat_map(|(path, file)| {
            let mode = if file.executable { b"x" } else { b"-" };
            [path.as_bytes(), mode, &file.content]
        })
    }

    /// Checks that the files form a skill that is safe to write to disk, and returns its parsed
    /// `SKILL.md`.
    pub fn validate(&self) -> Result<SkillMd> {
        limits::SKILL_FILES.check(self.0.len())?;
        let total_bytes = self.0.values().map(|file| file.content.len()).sum();
        limits::SKILL_BYTES.check(total_bytes)?;
        if let Some(path) = self.0.keys().find(|path| !is_safe_path(path)) {
            return Err(Error::invalid(format!("`{path}` is not a path inside the skill")));
        }
        let file = self.0.get(SKILL_MD).ok_or_else(|| Error::invalid("there is no SKILL.md"))?;
        let source = text::decode(&file.content)?;
        SkillMd::parse(&source)
    }

    /// Returns the files as an agent receives them in `folder`, with every `SKILL.md` rewritten to
    /// follow the specification. `agent_keys` are the further keys that the agent understands.
    ///
    /// Some agents also load a `SKILL.md` from a subfolder, so those are rewritten too. A nested
    /// `SKILL.md` that cannot be parsed is left out.
    pub fn normalized(mut self, name: &Name, folder: &Path, agent_keys: &[&str]) -> Result<Self> {
        for file in self.0.values_mut() {
            if let Ok(text) = str::from_utf8(&file.content)
                && text.contains(PLUGIN_ROOT_VARIABLE)
            {
                file.content = with_plugin_root(text, folder).into();
            }
        }
        let skill_md = self.validate()?.render(name, agent_keys)?;
        self.0.retain(|path, file| {
            let Some(folder) = nested_skill_folder(path) else {
                return true;
            };
            let nested_name = Name::slugify(folder).unwrap_or_else(|| name.clone());
            let Ok(rewritten) = normalize_skill_md(&file.content, &nested_name) else {
                return false;
            };
            file.content = rewritten.into();
            true
        });
        Ok(self.with_file(SKILL_MD, skill_md))
    }
}

/// Replaces the variable for a plugin's folder in `text`, which is a file of the skill in `folder`.
pub fn with_plugin_root(text: &str, folder: &Path) -> String {
    let root = folder.join(PLUGIN_FILES_DIR);
    let root = root.to_string_lossy();
    text.replace(&format!("${{{PLUGIN_ROOT_VARIABLE}}}"), &root)
        .replace(&format!("${PLUGIN_ROOT_VARIABLE}"), &root)
}

/// Returns whether `path` stays inside the skill's folder and out of any `.git` folder.
fn is_safe_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".." | ".git") && !part.contains('\0'))
}

/// Returns the name of the enclosing folder if `path` is a `SKILL.md` in a subfolder.
fn nested_skill_folder(path: &str) -> Option<&str> {
    let mut parts = path.rsplit('/');
    let file_name = parts.next()?;
    if file_name != SKILL_MD {
        return None;
    }
    parts.next()
}

fn normalize_skill_md(content: &[u8], name: &Name) -> Result<String> {
    let source = text::decode(content)?;
    let agent_keys = [];
    SkillMd::parse(&source)?.render(name, &agent_keys)
}

/// Returns whether `path` has the name of a file that usually holds credentials.
pub fn may_hold_secrets(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_sample =
        [".example", ".sample", ".template"].iter().any(|suffix| name.ends_with(suffix));
    let is_env_file = name == ".env" || name.starts_with(".env.");
    let is_credentials_file = [".netrc", ".npmrc", ".pypirc"].contains(&name);
    !is_sample && (is_env_file || is_credentials_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample_skill() -> SkillFiles {
        SkillFiles::default().with_file(SKILL_MD, "Ship it.").with_file("run.sh", "true")
    }

    #[test]
    fn the_version_covers_paths_contents_and_executable_bits() {
        let mut made_executable = sample_skill();
        made_executable.0.get_mut("run.sh").unwrap().executable = true;
        let edited = sample_skill().with_file("run.sh", "false");
        let with_extra_file = sample_skill().with_file("a", "");

        for changed in [made_executable, edited, with_extra_file] {
            assert_ne!(changed.version(), sample_skill().version());
        }
    }

    #[test]
    fn a_nested_skill_md_is_normalized_or_left_out() {
        let nested_source = "---\nname: In Ner\ndescription: a: b\n---\nSteps.\n";
        let skill = sample_skill()
            .with_file("In Ner/SKILL.md", nested_source)
            .with_file("empty/SKILL.md", "");

        let files =
            skill.normalized(&"outer".parse().unwrap(), Path::new("/outer"), &[]).unwrap().0;

        let rewritten = String::from_utf8_lossy(&files["In Ner/SKILL.md"].content);
        assert_eq!(rewritten, "---\nname: in-ner\ndescription: \"a: b\"\n---\nSteps.\n");
        assert!(!files.contains_key("empty/SKILL.md"));
    }

    #[test]
    fn no_path_leaves_the_folder() {
        assert!(sample_skill().validate().is_ok());
        for path in ["../x", "/etc/x", "a/../../x", ".git/config", ""] {
            assert!(sample_skill().with_file(path, "").validate().is_err(), "{path}");
        }
    }
}
