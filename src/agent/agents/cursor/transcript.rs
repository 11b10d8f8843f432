//! Reads Cursor's transcripts: `projects/FOLDER/agent-transcripts/ID/ID.jsonl`, and `subagents/`
//! there. They have no times and no usage.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent::transcript::content::as_text;
use crate::agent::transcript::{self, Cursor, Excerpt, LineReader, Transcript, TranscriptFormat};
use crate::error::Result;
use crate::sys::fs;

pub const FORMAT: TranscriptFormat = TranscriptFormat {
    list: |env, visit| {
        let projects = fs::list_dir(&env.user_home()?.join(".cursor/projects"));
        let dirs = projects.iter().map(|dir| dir.join(TRANSCRIPTS_DIR));
        for dir in dirs.filter(|dir| !dir.is_symlink()) {
            Transcript::visit_files(&dir, MAX_DEPTH, transcript::jsonl_stem, visit);
        }
        Ok(())
    },
    read,
    resume_arg: "--resume",
};

const TRANSCRIPTS_DIR: &str = "agent-transcripts";
const MAX_DEPTH: usize = 3;

#[derive(Default, Serialize, Deserialize)]
struct Reader;

fn read(transcript: &Transcript, cursor: &Cursor) -> Result<Excerpt> {
    let mut excerpt = transcript::read_lines::<Reader>(transcript, cursor)?;
    let path = &transcript.path;
    let details = &mut excerpt.details;
    details.native_id = Some(transcript.name.clone());
    if transcript::ancestor_name(path, 1) == Some("subagents") {
        details.is_subagent = true;
        details.parent_id = transcript::ancestor_name(path, 2).map(str::to_owned);
    }
    let transcripts_dir = path.ancestors().find(|dir| dir.ends_with(TRANSCRIPTS_DIR));
    let project_name = transcripts_dir.and_then(|dir| transcript::ancestor_name(dir, 1));
    let folder = project_name.and_then(|name| find_folder(Path::new("/"), &words(name)));
    details.folder = folder.map(|folder| folder.to_string_lossy().into_owned());
    Ok(excerpt)
}

impl LineReader for Reader {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt) {
        match as_text(&line["role"]) {
            "user" => excerpt.add_prompt(&line["message"]["content"]),
            "assistant" => excerpt.add_answer(&line["message"]["content"]),
            _ => {}
        }
    }
}

/// Returns the folder below `dir` whose path has just these words. Cursor names a project by the
/// words of its path, so only the file system can tell which hyphens were slashes.
fn find_folder(dir: &Path, path_words: &[&str]) -> Option<PathBuf> {
    if path_words.is_empty() {
        return Some(dir.to_owned());
    }
    fs::list_dir(dir).iter().find_map(|entry| {
        let name_words = words(entry.file_name()?.to_str()?);
        let rest = path_words.strip_prefix(name_words.as_slice())?;
        if name_words.is_empty() || !entry.is_dir() { None } else { find_folder(entry, rest) }
    })
}

fn words(name: &str) -> Vec<&str> {
    name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect()
}
