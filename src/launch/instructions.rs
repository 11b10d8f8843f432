//! Reads the user's standing instructions for a launch.

use std::path::Path;

use crate::agent::LoadedSetup;
use crate::error::Result;
use crate::model::instructions::Instructions;
use crate::model::limits;
use crate::project::Problems;
use crate::prompt::brief;
use crate::sys::env::Env;
use crate::sys::markdown_imports::{self, MarkdownFile};

/// Returns a file of instructions, and each file that it imports.
pub fn read_instructions(env: &Env, path: &Path) -> Result<Vec<MarkdownFile>> {
    let may_follow = |_: &Path| true;
    let files = markdown_imports::read(env, path, limits::INSTRUCTIONS_BYTES, &may_follow)?;
    let total_bytes = files.iter().map(|file| file.text.len()).sum();
    limits::INSTRUCTIONS_BYTES
        .check(total_bytes)
        .map_err(|error| error.with_context(path.display()))?;
    Ok(files)
}

/// Renders the instructions that the agent does not load by itself, or else an empty string. A file
/// that is on this machine counts as it is now.
pub(super) fn render(
    env: &Env,
    stored: &[Instructions],
    loaded: &LoadedSetup,
    problems: &mut Problems,
) -> String {
    let mut files: Vec<MarkdownFile> = Vec::new();
    for Instructions { name, text } in stored {
        let current = match env.expand_home(name) {
            Ok(path) if path.is_file() => read_instructions(env, &path),
            _ => Ok(vec![MarkdownFile { path: name.into(), text: text.clone() }]),
        };
        let current = current.unwrap_or_else(|error| {
            problems.add(error);
            Vec::new()
        });
        for file in current.into_iter().filter(|file| !file.text.trim().is_empty()) {
            if !loaded.has_instructions(&file) && !files.iter().any(|other| other.is_same_as(&file))
            {
                files.push(file);
            }
        }
    }
    if files.is_empty() {
        return String::new();
    }
    env.secrets().masked(&brief::render_user_instructions(files.iter().map(|file| &*file.text)))
}
