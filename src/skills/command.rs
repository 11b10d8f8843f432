//! Turns a slash command, which is a single file, into a skill.

use std::path::Path;

use serde_json::Value;

use crate::config_edit::toml_text;
use crate::error::{Error, Result};
use crate::model::skill::SKILL_MD;
use crate::model::skill_md::SkillMd;

/// Returns whether the name of `path` is that of a slash command: Markdown, or Gemini's TOML.
pub fn is_command_file(path: &Path) -> bool {
    let is_skill_md = path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(SKILL_MD));
    !is_skill_md && (has_extension(path, "md") || has_extension(path, "toml"))
}

/// Returns the `SKILL.md` for the command in the file `path`, which holds `text`.
pub(super) fn to_skill_md(path: &Path, text: String) -> Result<String> {
    if has_extension(path, "toml") {
        let command = toml_text::parse(&text)?;
        let Some(prompt) = command["prompt"].as_str() else {
            return Err(Error::invalid("the command has no `prompt`").hint("add one"));
        };
        let description = command["description"].as_str().unwrap_or_default();
        return Ok(user_only_skill_md(description, &prompt.replace("{{args}}", "$ARGUMENTS")));
    }
    // Codex and PI call their commands prompts, and never let the model start one.
    if path.parent().is_some_and(|folder| folder.ends_with("prompts")) {
        let SkillMd { description, body, .. } = SkillMd::parse(&text)?;
        return Ok(user_only_skill_md(&description, &body));
    }
    Ok(text)
}

fn user_only_skill_md(description: &str, body: &str) -> String {
    let quoted = Value::from(description);
    format!("---\ndescription: {quoted}\ndisable-model-invocation: true\n---\n{body}")
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}
