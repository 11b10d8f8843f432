//! A skill: a versioned Agent Skills folder.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::name::Name;
use super::skill_md::SkillMd;
use super::source::SkillSource;
use super::{limits, text};
use crate::error::{Error, Result};

pub const SKILL_MD: &str = "SKILL.md";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skill {
    pub name: Name,
    pub description: String,
    pub version: String,
    /// Where `update` fetches it from. A skill that was only ever pushed has none.
    pub source: Option<SkillSource>,
    /// Why the caller's workspace has it; empty if it is only stored.
    pub enabled: Vec<EnabledBy>,
    pub updated_at: Timestamp,
}

/// A skill that a launch has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveSkill {
    pub name: Name,
    pub description: String,
    pub version: String,
    #[serde(rename = "via")]
    pub enabled_by: EnabledBy,
    /// Its author wants it used only when the user asks for it.
    #[serde(rename = "on_request")]
    pub disable_model_invocation: bool,
}

/// What enables a skill, the most specific first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EnabledBy {
    Role,
    Workspace,
    Global,
}

impl EnabledBy {
    pub fn label(self) -> &'static str {
        match self {
            Self::Role => "role",
            Self::Workspace => "workspace",
            Self::Global => "global",
        }
    }
}

/// The contents of a folder, by relative path with `/` between its parts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkillFiles(pub BTreeMap<String, SkillFileData>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkillFileData {
    #[serde(with = "hex")]
    pub content: Vec<u8>,
    pub executable: bool,
}

impl SkillFiles {
    pub fn with_file(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.0
            .insert(path.to_owned(), SkillFileData { content: content.into(), executable: false });
        self
    }

    /// A hash of the paths, contents and run bits.
    pub fn version(&self) -> String {
        text::short_digest(self.0.iter().flat_map(|(path, file)| {
            [path.as_bytes(), if file.executable { b"x" } else { b"-" }, &file.content]
        }))
    }

    /// Checks that these files are a skill that is safe to write out, and reads its `SKILL.md`.
    pub fn validate(&self) -> Result<SkillMd> {
        limits::SKILL_FILES.check(self.0.len())?;
        limits::SKILL_BYTES.check(self.0.values().map(|file| file.content.len()).sum())?;
        let is_plain =
            |part: &str| !matches!(part, "" | "." | ".." | ".git") && !part.contains('\0');
        if let Some(path) = self.0.keys().find(|path| !path.split('/').all(is_plain)) {
            return Err(Error::invalid(format!("`{path}` is not a path inside the skill")));
        }
        let file = self.0.get(SKILL_MD).ok_or_else(|| Error::invalid("there is no SKILL.md"))?;
        SkillMd::parse(&text::decode(&file.content)?)
    }

    /// The skill as agents get it: every `SKILL.md` follows the specification. Some agents also load
    /// one that is further down, so one there that cannot be read is left out.
    pub fn normalized(mut self, name: &Name) -> Result<Self> {
        let skill_md = self.validate()?.render(name)?;
        self.0.retain(|path, file| {
            let mut parts = path.rsplit('/');
            let (Some(SKILL_MD), Some(folder)) = (parts.next(), parts.next()) else { return true };
            let name = Name::slugify(folder).unwrap_or_else(|| name.clone());
            let inner =
                text::decode(&file.content).and_then(|text| SkillMd::parse(&text)?.render(&name));
            inner.map(|inner| file.content = inner.into()).is_ok()
        });
        Ok(self.with_file(SKILL_MD, skill_md))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skill() -> SkillFiles {
        SkillFiles::default().with_file(SKILL_MD, "Ship it.").with_file("run.sh", "true")
    }

    #[test]
    fn the_version_covers_paths_contents_and_run_bits() {
        let mut executable = skill();
        executable.0.get_mut("run.sh").unwrap().executable = true;
        for changed in
            [executable, skill().with_file("run.sh", "false"), skill().with_file("a", "")]
        {
            assert_ne!(changed.version(), skill().version());
        }
    }

    #[test]
    fn a_skill_inside_a_skill_conforms_too() {
        let inner = "---\nname: In Ner\ndescription: a: b\n---\nSteps.\n";
        let outer = skill().with_file("In Ner/SKILL.md", inner).with_file("empty/SKILL.md", "");
        let files = outer.normalized(&"outer".parse().unwrap()).unwrap().0;
        let inner = String::from_utf8_lossy(&files["In Ner/SKILL.md"].content);
        assert_eq!(inner, "---\nname: in-ner\ndescription: \"a: b\"\n---\nSteps.\n");
        assert!(!files.contains_key("empty/SKILL.md"));
    }

    #[test]
    fn no_path_leaves_the_folder() {
        assert!(skill().validate().is_ok());
        for path in ["../x", "/etc/x", "a/../../x", ".git/config", ""] {
            assert!(skill().with_file(path, "").validate().is_err(), "{path}");
        }
    }
}
