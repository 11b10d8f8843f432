//! Reads the files that the user's global `GEMINI.md` imports with `@path`.
//!
//! Gemini follows an import only if it stays inside the directory tree of the importing file. In a
//! substitute home, every link leads out of that tree. So we read the imported files by the same
//! rules, and pass their text on as part of our own prompt.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Parser, Tag};
use serde_json::Value;

use crate::agent::probe::array_items;
use crate::model::limits;
use crate::sys::{fs, git};

/// The maximum length of a chain of nested imports.
const MAX_IMPORT_DEPTH: usize = 5;

/// Returns the text of every file that the user's global instructions import, directly or
/// indirectly, each under a heading that names it. Files that cannot be read are skipped.
///
/// The global instructions themselves are left out, because Gemini still reads those.
pub fn read_global_imports(real_home: &Path, settings: &Value) -> String {
    let gemini_dir = real_home.join(".gemini");
    let allowed_root = fs::canonicalize_lenient(&git::project_root(&gemini_dir));
    let mut visited = BTreeSet::new();
    let mut imported_text = String::new();

    // This stack holds each file to read with its depth. The global instructions have depth 0.
    let mut pending: Vec<(PathBuf, usize)> =
        instruction_file_names(settings).map(|name| (gemini_dir.join(name), 0)).collect();
    while let Some((file, depth)) = pending.pop() {
        let is_import = depth > 0;
        let real_path = fs::canonicalize_lenient(&file);
        if is_import && !real_path.starts_with(&allowed_root) {
            continue;
        }
        if !visited.insert(real_path) {
            continue;
        }
        let Ok(text) = fs::read_text(&file, limits::PROMPT_BYTES) else { continue };

        if is_import {
            imported_text += &format!(
                "# From {}, which the user's global instructions import\n{text}\n\n",
                file.display()
            );
        }
        if depth < MAX_IMPORT_DEPTH {
            let parent_dir = file.with_file_name("");
            // Push in reverse, so that the imports are popped in the order of the text.
            for import_path in find_import_paths(&text).into_iter().rev() {
                pending.push((parent_dir.join(import_path), depth + 1));
            }
        }
    }
    imported_text
}

/// Returns the file names that the global instructions can have: those in the `context.fileName`
/// setting, which is one name or a list of names, and the default name.
fn instruction_file_names(settings: &Value) -> impl Iterator<Item = &str> {
    let setting = &settings["context"]["fileName"];
    let configured_names = array_items(setting).chain([setting]).filter_map(Value::as_str);
    configured_names.chain(["GEMINI.md"])
}

/// Returns the path of each `@path` in `markdown` that starts a word and is outside code.
fn find_import_paths(markdown: &str) -> Vec<&str> {
    let code_ranges: Vec<_> = Parser::new(markdown)
        .into_offset_iter()
        .filter(|(event, _)| matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_))))
        .map(|(_, range)| range)
        .collect();

    let mut paths = Vec::new();
    for (index, _) in markdown.match_indices('@') {
        let starts_word = markdown[..index].chars().next_back().is_none_or(char::is_whitespace);
        if !starts_word || code_ranges.iter().any(|range| range.contains(&index)) {
            continue;
        }
        let after_at_sign = &markdown[index + 1..];
        paths.extend(after_at_sign.split(char::is_whitespace).next());
    }
    paths
}
