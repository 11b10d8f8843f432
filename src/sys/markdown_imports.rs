//! Reads a Markdown file of instructions, together with the files that it imports with `@path`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Parser, Tag};

use super::env::Env;
use super::fs;
use crate::error::Result;
use crate::model::limits::Limit;

/// The maximum length of a chain of nested imports.
const MAX_DEPTH: usize = 5;

/// One file that has been read.
#[derive(Debug, Clone)]
pub struct MarkdownFile {
    /// Its absolute path, with no links.
    pub path: PathBuf,
    /// Its text, without the lines that hold nothing but an import which was followed.
    pub text: String,
}

impl MarkdownFile {
    /// Returns whether both are one file, or have the same text.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.path == other.path || self.text.trim() == other.text.trim()
    }
}

/// Returns the file at `path`, followed by each file that it imports, directly or indirectly. An
/// import is followed only if it names a file, and `may_follow` accepts that file's real path.
pub fn read(
    env: &Env,
    path: &Path,
    limit: Limit,
    may_follow: &dyn Fn(&Path) -> bool,
) -> Result<Vec<MarkdownFile>> {
    let mut files = Vec::new();
    let mut visited = BTreeSet::new();
    let mut pending = vec![(path.to_owned(), 0)];
    while let Some((path, depth)) = pending.pop() {
        let real_path = fs::canonicalize_lenient(&path);
        if !visited.insert(real_path.clone()) {
            continue;
        }
        let mut text = fs::read_text(&path, limit)?;
        let mut imports = Vec::new();
        for name in find_import_paths(&text) {
            let import = path.with_file_name("").join(env.expand_home(name)?);
            if depth < MAX_DEPTH
                && import.is_file()
                && may_follow(&fs::canonicalize_lenient(&import))
            {
                imports.push((format!("@{name}"), import));
            }
        }
        if !imports.is_empty() {
            let is_import = |line: &&str| imports.iter().any(|(written, _)| line.trim() == written);
            // An empty line stays, so that the others keep their numbers.
            text = text
                .split_inclusive('\n')
                .map(|line| if is_import(&line) { "\n" } else { line })
                .collect();
        }
        // The imports are pushed in reverse, so that they are popped in the order of the text.
        pending.extend(imports.into_iter().rev().map(|(_, import)| (import, depth + 1)));
        files.push(MarkdownFile { path: real_path, text });
    }
    Ok(files)
}

/// Returns the path of each `@path` in `markdown` that starts a word and is outside code.
fn find_import_paths(markdown: &str) -> Vec<&str> {
    let starts_word =
        |index: &usize| markdown[..*index].chars().next_back().is_none_or(char::is_whitespace);
    let mut starts: Vec<_> =
        markdown.match_indices('@').map(|(index, _)| index).filter(starts_word).collect();
    if starts.is_empty() {
        return Vec::new();
    }
    let code_ranges: Vec<_> = Parser::new(markdown)
        .into_offset_iter()
        .filter(|(event, _)| matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_))))
        .map(|(_, range)| range)
        .collect();
    starts.retain(|start| {
        let next_range = code_ranges.get(code_ranges.partition_point(|range| range.end <= *start));
        !next_range.is_some_and(|range| range.contains(start))
    });
    starts
        .into_iter()
        .filter_map(|start| markdown[start + 1..].split(char::is_whitespace).next())
        .collect()
}
