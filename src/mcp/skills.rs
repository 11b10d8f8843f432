//! Defines the tools with which an agent searches for skills and reads them.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::error::{Error, Result};
use crate::launch;
use crate::model::chunks::FileChunks;
use crate::model::name::Name;
use crate::model::skill::SKILL_MD;
use crate::model::{limits, text, tool_names};
use crate::ops::skills::{self as ops, GetSkillFile, SkillFile};
use crate::ops::workspace::GetWorkspace;

/// The maximum number of skills that one search returns.
const MAX_SEARCH_RESULTS: u32 = 10;
/// The maximum number of a skill's files that `load_skill` lists.
const MAX_LISTED_FILES: usize = 200;

#[derive(Deserialize, JsonSchema)]
pub struct SearchSkills {
    /// The task or topic, in a few words.
    query: String,
}

impl Tool for SearchSkills {
    const NAME: &'static str = tool_names::SEARCH_SKILLS;
    const DESCRIPTION: &'static str =
        "Find this workspace's skills for a task, including those that your list leaves out.";
    const EFFECT: ToolEffect = ToolEffect::ReadOnly;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let search =
            ops::SearchSkills { query: self.query, limit: MAX_SEARCH_RESULTS, for_agent: true };
        let matches = context.client.call(search).await?;
        let skills: Vec<_> = matches
            .iter()
            .map(|skill| json!({"name": skill.name, "description": skill.description}))
            .collect();
        Ok(json!({"skills": skills}))
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct LoadSkill {
    name: String,
    /// A path inside the skill. Default SKILL.md.
    file: Option<String>,
}

impl Tool for LoadSkill {
    const NAME: &'static str = tool_names::LOAD_SKILL;
    const DESCRIPTION: &'static str = "Read a skill's instructions, or another of its files. The \
                                       answer also gives the folder, if there is one, where its \
                                       scripts can be run from.";
    const EFFECT: ToolEffect = ToolEffect::ReadOnly;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let client = &context.client;
        // An agent may put the plugin's name before the skill's, as in `cyborgy-workspace:pdf`.
        let wanted_name = self.name.rsplit(':').next().and_then(Name::slugify);
        let skills = client.call(GetWorkspace).await?.skills;
        let Some(skill) = skills.iter().find(|skill| Some(&skill.name) == wanted_name.as_ref())
        else {
            let message = format!("this workspace has no skill named `{}`", self.name);
            return Err(Error::not_found(message).hint("find one with `search_skills`"));
        };

        let name = &skill.name;
        let path = self.file.as_deref().unwrap_or(SKILL_MD).trim_start_matches("./");
        let version = skill.version.clone();
        let request = GetSkillFile { name: name.clone(), version, path: path.to_owned() };
        let SkillFile { sizes, pieces: chunks } = client.call(request).await?;
        let Some(&size) = sizes.get(path) else {
            return Err(Error::not_found(format!("skill `{name}` has no file `{path}`"))
                .hint("load it with no `file` to see its files"));
        };

        let folder = match context.local {
            Some((app, _)) => Some(launch::materialize_skill(client, &app.dirs, skill).await?),
            None => None,
        };
        let content = decode_text(chunks, size).map_err(|error| {
            let hint = match &folder {
                Some(folder) => format!("use it at {}", folder.join(path).display()),
                None => format!("fetch it with `cyborgy skills pull {name}`"),
            };
            error.with_context(path).replace_hint(hint)
        })?;
        let listed_files: Vec<_> = sizes.keys().take(MAX_LISTED_FILES).collect();
        Ok(json!({
            "name": name,
            "file": path,
            "content": content,
            "folder": folder.as_deref().map(Path::to_string_lossy),
            "files": listed_files,
        }))
    }
}

/// Returns the text of a file of `size` bytes. Fails if the file is too large for a prompt, or is
/// not text.
fn decode_text(chunks: FileChunks, size: usize) -> Result<String> {
    limits::PROMPT_BYTES.check(size)?;
    text::decode(&chunks.concat())
}
