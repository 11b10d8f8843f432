//! The skill tools.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Effect, Tool};
use crate::backend::Site;
use crate::error::{Error, Result};
use crate::launch;
use crate::model::name::Name;
use crate::model::skill::SKILL_MD;
use crate::model::{limits, text, tool};
use crate::ops::skills::{self as ops, GetSkillFiles};
use crate::ops::workspace::GetWorkspace;

const MAX_MATCHES: u32 = 10;
const MAX_LISTED_FILES: usize = 200;

#[derive(Deserialize, JsonSchema)]
pub struct SearchSkills {
    /// The task or topic, in a few words.
    query: String,
}

impl Tool for SearchSkills {
    const NAME: &'static str = tool::SEARCH_SKILLS;
    const DESCRIPTION: &'static str =
        "Find this workspace's skills for a task, including those that your list leaves out.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, site: &Site) -> Result<Value> {
        let found = site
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
    const NAME: &'static str = tool::LOAD_SKILL;
    const DESCRIPTION: &'static str = "Read a skill's instructions, or another of its files. The \
        answer also gives the folder where its scripts can be run from.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, site: &Site) -> Result<Value> {
        let client = site.client()?;
        // An agent's own list shows the name after the plugin's, as in `cyborgy-workspace:pdf`.
        let wanted = self.name.rsplit(':').next().and_then(Name::nearest);
        let skills = client.call(GetWorkspace).await?.skills;
        let skill =
            skills.iter().find(|skill| Some(&skill.name) == wanted.as_ref()).ok_or_else(|| {
                Error::not_found(format!("this workspace has no skill named `{}`", self.name))
                    .hint("find one with `search_skills`")
            })?;
        let name = &skill.name;
        let files = client
            .call(GetSkillFiles { name: name.clone(), version: skill.version.clone() })
            .await?;

        let path = self.file.as_deref().unwrap_or(SKILL_MD).trim_start_matches("./");
        let file = files.0.get(path).ok_or_else(|| {
            Error::not_found(format!("skill `{name}` has no file `{path}`"))
                .hint("load it with no `file` to see its files")
        })?;
        let folder = launch::skill_folder(&client, &site.dirs, skill).await?;
        let content =
            limits::PROMPT.check(file.content.len()).and_then(|()| text::decode(&file.content));
        let content = content.map_err(|error| {
            error.within(path).hint(format!("use it at {}", folder.join(path).display()))
        })?;
        let listed: Vec<_> = files.0.keys().take(MAX_LISTED_FILES).collect();
        Ok(
            json!({"name": name, "file": path, "content": content, "folder": folder.to_string_lossy(), "files": listed}),
        )
    }
}
