//! Reads the user's standing instructions for a launch.

use std::path::Path;

use crate::agent::LoadedSetup;
use crate::error::Result;
use crate::model::instructions::Instructions;
use crate::model::limits;
use crate::project::Problems;
use crate::prompt::brief;
use crate::sys::env::Env;
use crate::sys::markdown_imports;

/// Returns the texts of a file of instructions, and of each file that it imports.
pub fn read_instructions(env: &Env, path: &Path) -> Result<Vec<String>> {
    let may_follow = |_: &Path| true;
    let files = markdown_imports::read(env, path, limits::INSTRUCTIONS_BYTES, &may_follow)?;
    let texts: Vec<_> = files.into_iter().map(|file| file.text).collect();
    let total_bytes = texts.iter().map(String::len).sum();
    limits::INSTRUCTIONS_BYTES
        .check(total_bytes)
        .map_err(|error| error.with_context(path.display()))?;
    Ok(texts)
}

/// Renders the instructions that the agent does not load by itself, or else an empty string. A file
/// that is on this machine counts as it is now.
pub(super) fn render(
    env: &Env,
    stored: &[Instructions],
    loaded: &LoadedSetup,
    problems: &mut Problems,
) -> String {
    let mut texts: Vec<String> = Vec::new();
    for Instructions { name, text } in stored {
        let current = match env.expand_home(name) {
            Ok(path) if path.is_file() => read_instructions(env, &path),
            _ => Ok(vec![text.clone()]),
        };
        let current = current.unwrap_or_else(|error| {
            problems.add(error);
            Vec::new()
        });
        for text in current {
            let is_known = loaded.has_instructions(&text)
                || texts.iter().any(|other| other.trim() == text.trim());
            if !is_known && !text.trim().is_empty() {
                texts.push(text);
            }
        }
    }
    let rendered = brief::render_user_instructions(&texts);
    if rendered.is_empty() { rendered } else { env.secrets().masked(&rendered) }
}
