//! The files that the user's global `GEMINI.md` imports with `@path`.
//!
//! Gemini follows an import only inside the file's own tree, and from a substitute home every link
//! leads out of that. So we read them by the same rules, and pass them on with our own context.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Parser, Tag};
use serde_json::Value;

use crate::agent::probe::array_items;
use crate::model::limits;
use crate::sys::{fs, git};

const MAX_DEPTH: usize = 5;

pub fn read_global_imports(home: &Path, settings: &Value) -> String {
    let folder = home.join(".gemini");
    let configured = &settings["context"]["fileName"];
    let names =
        array_items(configured).chain([configured]).filter_map(Value::as_str).chain(["GEMINI.md"]);
    let (tree, mut seen, mut imported) =
        (fs::canonicalize_lenient(&git::project_root(&folder)), BTreeSet::new(), String::new());

    let mut files: Vec<(PathBuf, usize)> = names.map(|name| (folder.join(name), 0)).collect();
    while let Some((file, depth)) = files.pop() {
        let real = fs::canonicalize_lenient(&file);
        let is_allowed = depth == 0 || real.starts_with(&tree);
        let Some(text) = (is_allowed && seen.insert(real))
            .then(|| fs::read_text(&file, limits::PROMPT_BYTES).ok())
            .flatten()
        else {
            continue;
        };
        if depth > 0 {
            imported += &format!(
                "# From {}, which the user's global instructions import\n{text}\n\n",
                file.display()
            );
        }
        if depth < MAX_DEPTH {
            files.extend(
                paths(&text)
                    .into_iter()
                    .rev()
                    .map(|path| (file.with_file_name("").join(path), depth + 1)),
            );
        }
    }
    imported
}

/// Each `@path` that starts a word outside code.
fn paths(text: &str) -> Vec<&str> {
    let events = Parser::new(text).into_offset_iter();
    let code: Vec<_> = events
        .filter(|(event, _)| matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_))))
        .map(|(_, range)| range)
        .collect();
    let marks = text.match_indices('@').map(|(at, _)| at);
    let marks = marks.filter(|at| {
        text[..*at].chars().next_back().is_none_or(char::is_whitespace)
            && !code.iter().any(|range| range.contains(at))
    });
    marks.filter_map(|at| text[at + 1..].split(char::is_whitespace).next()).collect()
}
