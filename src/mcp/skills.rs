//! The skill tools.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::error::{Error, Result};
use crate::launch;
use crate::model::name::Name;
use crate::model::skill::SKILL_MD;
use crate::model::{limits, text, tool_names};
use crate::ops::skills::{self as ops, GetSkillFile, SkillFile};
use crate::ops::workspace::GetWorkspace;

const MAX_MATCHES: u32 = 10;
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

    async fn call(self, desk: &ToolContext<'_>) -> Result<Value> {
        let found = desk
            .client
            .call(ops::SearchSkills { query: self.query, limit: MAX_MATCHES, for_agent: true })
            .await?;
        let skills =
            found.iter().map(|skill| json!({"name": skill.name, "description": skill.description}));
        Ok(json!({"skills": skills.collect::<Vec<_>>()}))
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

    async fn call(self, desk: &ToolContext<'_>) -> Result<Value> {
        let client = &desk.client;
        // An agent's own list shows the name after the plugin's, as in `cyborgy-workspace:pdf`.
        let wanted = self.name.rsplit(':').next().and_then(Name::slugify);
        let skills = client.call(GetWorkspace).await?.skills;
        let skill =
            skills.iter().find(|skill| Some(&skill.name) == wanted.as_ref()).ok_or_else(|| {
                Error::not_found(format!("this workspace has no skill named `{}`", self.name))
                    .hint("find one with `search_skills`")
            })?;
        let name = &skill.name;
        let path = self.file.as_deref().unwrap_or(SKILL_MD).trim_start_matches("./");
        let version = skill.version.clone();
        let SkillFile { sizes, pieces } = client
            .call(GetSkillFile { name: name.clone(), version, path: path.to_owned() })
            .await?;
        let size = sizes.get(path).ok_or_else(|| {
            Error::not_found(format!("skill `{name}` has no file `{path}`"))
                .hint("load it with no `file` to see its files")
        })?;
        let folder = match desk.local.map(|(site, _)| &site.dirs) {
            Some(dirs) => Some(launch::materialize_skill(client, dirs, skill).await?),
            None => None,
        };
        let content =
            limits::PROMPT_BYTES.check(*size).and_then(|()| text::decode(&pieces.concat()));
        let content = content.map_err(|error| {
            let place =
                folder.as_ref().map(|folder| format!("use it at {}", folder.join(path).display()));
            error.with_context(path).hint(
                place.unwrap_or_else(|| format!("fetch it with `cyborgy skills pull {name}`")),
            )
        })?;
        let listed: Vec<_> = sizes.keys().take(MAX_LISTED_FILES).collect();
        Ok(json!({
            "name": name,
            "file": path,
            "content": content,
            "folder": folder.as_deref().map(Path::to_string_lossy),
            "files": listed,
        }))
    }
}
