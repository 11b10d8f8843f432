//! Defines the tools with which an agent searches for skills and reads them.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::client::BackendClient;
use crate::error::{Error, Result};
use crate::launch;
use crate::model::chunks::FileChunks;
use crate::model::name::Name;
use crate::model::skill::{self, ActiveSkill, SKILL_MD};
use crate::model::{bm25, limits, text, tool_names};
use crate::ops::skills::{self as ops, GetSkillFile, SkillFile};
use crate::skills;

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
        let query = self.query;
        let search =
            ops::SearchSkills { query: query.clone(), limit: MAX_SEARCH_RESULTS, for_agent: true };
        let stored_matches = context.client.call(search).await?;
        let mut skills = context.workspace().await?.skills;
        skills.retain(|skill| !skill.disable_model_invocation);
        let find = |name: &Name| skills.iter().find(|skill| skill.name == *name);
        let ranked: Vec<_> = stored_matches.iter().filter_map(|found| find(&found.name)).collect();
        // The store does not know the project's skills, nor how one has changed in its folder.
        let unranked =
            skills.iter().filter(|skill| skill.source.is_some() && !ranked.contains(skill));
        let searchable_text =
            |skill: &&ActiveSkill| format!("{0} {0} {1}", skill.name, skill.description);
        let mut matches = bm25::merge(ranked.clone(), unranked.collect(), &query, searchable_text);
        matches.truncate(MAX_SEARCH_RESULTS as usize);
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
        let skills = context.workspace().await?.skills;
        let Some(skill) = skills.iter().find(|skill| Some(&skill.name) == wanted_name.as_ref())
        else {
            let message = format!("this workspace has no skill named `{}`", self.name);
            return Err(Error::not_found(message).hint("find one with `search_skills`"));
        };

        let name = &skill.name;
        let path = self.file.as_deref().unwrap_or(SKILL_MD).trim_start_matches("./");
        let SkillFile { sizes, pieces: chunks } = read_file(client, skill, path).await?;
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
        let content = match &folder {
            Some(folder) => skill::with_plugin_root(&content, folder),
            None => content,
        };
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

/// Lists the files of `skill` and reads the one at `path`, from its local folder or else from the store.
async fn read_file(
    client: &BackendClient<'_>,
    skill: &ActiveSkill,
    path: &str,
) -> Result<SkillFile> {
    let Some(source) = &skill.source else {
        let ActiveSkill { name, version, .. } = skill.clone();
        return client.call(GetSkillFile { name, version, path: path.to_owned() }).await;
    };
    let mut files = skills::read_local(source)?.files;
    let sizes = files.0.iter().map(|(path, file)| (path.clone(), file.content.len())).collect();
    files.0.retain(|own_path, _| own_path == path);
    Ok(SkillFile { sizes, pieces: FileChunks::from(&files) })
}

/// Returns the text of a file of `size` bytes. Fails if the file is too large for a prompt, or is
/// not text.
fn decode_text(chunks: FileChunks, size: usize) -> Result<String> {
    limits::PROMPT_BYTES.check(size)?;
    text::decode(&chunks.concat())
}
