//! Reads the notes in a Markdown or JSON Lines file.

use std::collections::BTreeSet;
use std::ops::Range;

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag};
use serde::Deserialize;

use super::memory::{MemoryScope, NewNote};
use super::{limits, text};
use crate::error::{Error, Result};

/// How much of a heading or a list's introduction each note under it repeats.
const CONTEXT_CHARS: usize = 200;
/// What a note takes in memory beside its text.
const NOTE_OVERHEAD: usize = 100;

#[derive(Deserialize)]
struct Line {
    text: String,
    scope: Option<MemoryScope>,
    tags: Option<BTreeSet<String>>,
    pinned: Option<bool>,
}

impl From<Line> for NewNote {
    fn from(Line { text, scope, tags, pinned }: Line) -> Self {
        Self { text, scope, tags: tags.unwrap_or_default(), pinned: pinned.unwrap_or_default() }
    }
}

pub fn from_json_lines(source: &str) -> Result<Vec<NewNote>> {
    if source.trim_start().starts_with('[') {
        return Err(Error::invalid("it holds a JSON array, and not one object on each line")
            .hint("convert it, as with `jq -c '.[]'`"));
    }
    let lines = source.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    lines
        .map(|(line, number)| {
            let note = serde_json::from_str::<Line>(line).map(NewNote::from).map_err(|error| {
                let cause = error.to_string().replace(" at line 1 column ", " at column ");
                Error::invalid(cause).hint(r#"write one object on each line: {"text": "…"}"#)
            });
            note.and_then(NewNote::normalized)
                .map_err(|error| error.with_context(format!("line {number}")))
        })
        .collect()
}

/// Makes a note of each paragraph and top-level list item.
///
/// A note is recalled alone, and "Use unwrap" means the opposite under "Never". So it repeats its
/// headings and the line that introduces its list, and code stays with the text before it.
pub fn from_markdown(source: &str) -> Result<Vec<NewNote>> {
    limits::IMPORT_MARKDOWN_BYTES.check(source.len())?;
    let mut drafts: Vec<(usize, String)> = Vec::new();
    let mut headings: Vec<(HeadingLevel, String)> = Vec::new();
    let mut blocks = blocks(source).into_iter().peekable();
    let mut introduction = None;
    let mut follows_text = false;
    // Each note repeats its headings, so the notes can be far larger than the file.
    let mut bytes = 0;

    while let Some((kind, range)) = blocks.next() {
        let content = source[range.clone()].trim_end();
        let next = blocks.peek().map(|(kind, _)| *kind);
        match (kind, drafts.last_mut()) {
            (Block::Heading(level), _) => {
                headings.retain(|(outer, _)| *outer < level);
                let title =
                    content.lines().next().unwrap_or_default().trim_matches(['#', ' ', ':']);
                let has_body =
                    next.is_some_and(|next| !matches!(next, Block::Heading(next) if next <= level));
                if !has_body && says_something(title) {
                    drafts.push((range.start, context(&headings, None) + title));
                }
                headings.push((level, title.to_owned()));
            }
            (Block::Paragraph, _) if next == Some(Block::Item) => {
                let paragraph = text::one_line(content);
                let lead = last_words(&paragraph);
                if lead != paragraph {
                    drafts.push((range.start, context(&headings, None) + content));
                }
                introduction = Some(lead.to_owned());
            }
            (Block::Figure, Some((_, draft))) if follows_text => {
                draft.push_str("\n\n");
                draft.push_str(content);
            }
            (Block::Paragraph | Block::Item | Block::Figure, _) => {
                let content = if kind == Block::Item { without_marker(content) } else { content };
                if !content.is_empty() {
                    let context = context(&headings, introduction.as_deref());
                    bytes += context.len() + content.len() + NOTE_OVERHEAD;
                    limits::IMPORT_EXPANDED_BYTES.check(bytes)?;
                    drafts.push((range.start, context + content));
                }
            }
        }
        follows_text = !matches!(kind, Block::Heading(_));
        if next != Some(Block::Item) {
            introduction = None;
        }
    }

    let line = |offset: usize| format!("line {}", source[..offset].matches('\n').count() + 1);
    drafts
        .into_iter()
        .map(|(offset, text)| {
            NewNote::new(text).normalized().map_err(|e| e.with_context(line(offset)))
        })
        .collect()
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Block {
    Heading(HeadingLevel),
    Paragraph,
    Item,
    /// Code or a table.
    Figure,
}

/// The top-level blocks, with each list opened into its items.
fn blocks(source: &str) -> Vec<(Block, Range<usize>)> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_YAML_STYLE_METADATA_BLOCKS;
    let is_comment = |html: &str| {
        let inside = html.trim().strip_prefix("<!--");
        inside.and_then(|rest| rest.split_once("-->")).is_some_and(|(_, after)| after.is_empty())
    };
    let mut blocks = Vec::new();
    let mut depth = 0;
    for (event, range) in Parser::new_ext(source, options).into_offset_iter() {
        match event {
            Event::Start(tag) => {
                let block = match (depth, tag) {
                    (0, Tag::Heading { level, .. }) => Some(Block::Heading(level)),
                    (0, Tag::CodeBlock(_) | Tag::Table(_)) => Some(Block::Figure),
                    (0, Tag::List(_)) => None,
                    // Only at the top is this front matter; lower down it is text between rules.
                    (0, Tag::MetadataBlock(_)) if range.start == 0 => None,
                    (0, Tag::HtmlBlock) if is_comment(&source[range.clone()]) => None,
                    (0, _) => Some(Block::Paragraph),
                    (1, Tag::Item) => Some(Block::Item),
                    _ => None,
                };
                blocks.extend(block.map(|block| (block, range)));
                depth += 1;
            }
            Event::End(_) => depth -= 1,
            _ => {}
        }
    }
    blocks
}

/// A short paragraph whole; of a long one, its last sentence or as much of that as fits.
fn last_words(paragraph: &str) -> &str {
    let Some((start, _)) = paragraph.char_indices().nth_back(CONTEXT_CHARS) else {
        return paragraph;
    };
    let tail = &paragraph[start..];
    tail.rsplit_once(". ").or_else(|| tail.split_once(' ')).map_or(tail, |(_, last)| last)
}

/// A title such as `CLAUDE.md` only names the file.
fn says_something(title: &str) -> bool {
    let names_a_file = !title.contains(' ') && title.to_lowercase().ends_with(".md");
    !title.is_empty() && !names_a_file
}

fn without_marker(item: &str) -> &str {
    item.trim_start().split_once(char::is_whitespace).map_or("", |(_, rest)| rest.trim_start())
}

fn context(headings: &[(HeadingLevel, String)], introduction: Option<&str>) -> String {
    let titles = headings.iter().map(|(_, title)| title).filter(|title| says_something(title));
    let titles: Vec<_> = titles.map(|title| text::truncate(title, CONTEXT_CHARS)).collect();
    let mut context = if titles.is_empty() { String::new() } else { titles.join(" > ") + ": " };
    context.extend(introduction.map(|line| format!("{line} ")));
    context
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn texts(markdown: &str) -> Vec<String> {
        from_markdown(markdown).unwrap().into_iter().map(|note| note.text).collect()
    }

    #[test]
    fn a_note_keeps_what_it_needs_to_stand_alone() {
        let markdown = "---\ntitle: x\n---\n# CLAUDE.md\n\nA queue service.\n\n<!-- generated \
                        -->\n\n## Style\n### Rust\n**Never:**\n- use unwrap\n- print\n  - even in \
                        tests\n\nFormat first.\n\n## Build\nRun this:\n\n```sh\n# not a \
                        heading\nmake\n```\n\n1. Then test\n";
        assert_eq!(
            texts(markdown),
            [
                "A queue service.",
                "Style > Rust: **Never:** use unwrap",
                "Style > Rust: **Never:** print\n  - even in tests",
                "Style > Rust: Format first.",
                "Build: Run this:\n\n```sh\n# not a heading\nmake\n```",
                "Build: Then test",
            ]
        );
    }

    #[test]
    fn no_rule_is_dropped_or_turned_around() {
        let markdown = format!(
            "# Never commit to main\n# Git\n**Do not**\n- rebase\n\n{}Avoid these.\n- amend",
            "Long. ".repeat(40)
        );
        let notes = texts(&markdown);
        assert_eq!(
            [&notes[0], &notes[1], &notes[3]],
            ["Never commit to main", "Git: **Do not** rebase", "Git: Avoid these. amend"]
        );
        assert!(notes[2].starts_with("Git: Long."));
    }

    #[test]
    fn a_bad_json_line_is_named() {
        let error =
            from_json_lines("{\"text\": \"a\", \"id\": 1}\n\n{\"note\": \"b\"}\n").unwrap_err();
        assert_eq!(error.message, "line 3: missing field `text` at column 13");
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_text_is_lost(lines in prop::collection::vec(
            ("(# |## |- |  - |1\\. |> |    |\n|\n---\n|)", "(:|)"),
            1..12,
        )) {
            let lines = lines.iter().enumerate().map(
                |(n, (start, end))| format!("{start}word{n}x{end}")
            );
            let lines: Vec<String> = lines.collect();
            let notes = texts(&format!("Start\n\n{}\n", lines.join("\n"))).concat();
            for n in 0..lines.len() {
                prop_assert!(notes.contains(&format!("word{n}x")), "{n} in {notes:?}");
            }
        }

        #[test]
        fn any_text_is_read_without_a_panic(source in "[-#`>|<!*:é用1. \n\t]{0,60}") {
            prop_assert!(from_markdown(&source).unwrap().iter().all(|note| !note.text.is_empty()));
        }
    }
}
