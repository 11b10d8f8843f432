//! Parses a Markdown or JSON Lines file into notes.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag};
use serde::Deserialize;

use super::memory::{MemoryScope, NewNote};
use super::{limits, text};
use crate::error::{Error, Result};

/// The maximum length of a heading, or of a list's introduction, that each note below it repeats.
const MAX_CONTEXT_CHARS: usize = 200;
/// The estimated memory that a note uses in addition to its text.
const NOTE_OVERHEAD_BYTES: usize = 100;

/// One line of a JSON Lines file. The type's name appears in serde's error messages.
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

/// The format of a file of notes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Markdown,
    JsonLines,
}

impl Format {
    /// Returns the format that the extension of `path` indicates. For a `.txt` file or a file with no
    /// extension, it is guessed from the content.
    pub fn detect(path: &Path, content: &str) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let looks_like_json = content.trim_start_matches(['[', ' ', '\t', '\n']).starts_with('{');
        match extension.as_str() {
            "jsonl" | "ndjson" | "json" => Ok(Self::JsonLines),
            "" | "txt" if looks_like_json => Ok(Self::JsonLines),
            "" | "txt" => Ok(Self::Markdown),
            _ if is_markdown(path) => Ok(Self::Markdown),
            _ => Err(Error::invalid("the file is neither Markdown nor JSON Lines")
                .hint("if the file is in one of those formats, end its name in `.md` or `.jsonl`")),
        }
    }

    pub fn parse(self, content: &str) -> Result<Vec<NewNote>> {
        match self {
            Self::Markdown => from_markdown(content),
            Self::JsonLines => from_json_lines(content),
        }
    }
}

/// Returns whether the name of `path` is that of a Markdown file.
pub fn is_markdown(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["md", "markdown", "mdc", "mdx"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// Parses a file that has one JSON object on each line. Blank lines are skipped.
pub fn from_json_lines(source: &str) -> Result<Vec<NewNote>> {
    if source.trim_start().starts_with('[') {
        return Err(Error::invalid("the file holds a JSON array, and not one object on each line")
            .hint("convert it, as with `jq -c '.[]'`"));
    }
    let mut notes = Vec::new();
    for (index, line) in source.lines().enumerate() {
        if line.trim().is_empty() {
            continue;
        }
        let note = parse_json_line(line)
            .map_err(|error| error.with_context(format!("line {}", index + 1)))?;
        notes.push(note);
    }
    Ok(notes)
}

fn parse_json_line(line: &str) -> Result<NewNote> {
    let parsed = serde_json::from_str::<Line>(line).map_err(|error| {
        // The parser sees one line at a time, so its line number is always 1 and would mislead.
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        Error::invalid(cause).hint(r#"write one object on each line: {"text": "…"}"#)
    })?;
    NewNote::from(parsed).normalized()
}

/// Parses a Markdown file into one note for each paragraph and each top-level bullet.
///
/// A note is recalled on its own, and its meaning can depend on what surrounds it: "Use unwrap"
/// means the opposite under the heading "Never". Each note therefore repeats its headings and the
/// line that introduces its list. A code block or a table stays with the text before it, a label
/// stays with the text after it, and a numbered list stays whole, as its order has a meaning.
pub fn from_markdown(source: &str) -> Result<Vec<NewNote>> {
    split_markdown(source)?.into_iter().collect()
}

/// Returns each note of a Markdown file, or the reason why that one is not valid.
pub fn split_markdown(source: &str) -> Result<Vec<Result<NewNote>>> {
    limits::IMPORT_MARKDOWN_BYTES.check(source.len())?;

    // The front matter is blanked out, so that the lines keep their numbers.
    let (front_matter, body) = source.split_at(front_matter_length(source));
    let source = &("\n".repeat(front_matter.matches('\n').count()) + body);
    let mut collector = DraftCollector::default();
    let mut blocks = top_level_blocks(source).into_iter().peekable();
    while let Some((kind, range)) = blocks.next() {
        let offset = range.start;
        let content = source[range].trim_end();
        let next_kind = blocks.peek().map(|(kind, _)| *kind);
        collector.add_block(kind, offset, content, next_kind)?;
    }

    let mut notes = Vec::with_capacity(collector.drafts.len());
    for Draft { offset, text } in collector.drafts {
        let note = NewNote::new(text).normalized().map_err(|error| {
            let line_number = source[..offset].matches('\n').count() + 1;
            error.with_context(format!("line {line_number}"))
        });
        notes.push(note);
    }
    Ok(notes)
}

/// The text of a note that has not been validated yet.
struct Draft {
    /// The offset in the file at which the note starts. An error uses it to name the line.
    offset: usize,
    text: String,
}

/// The state that is carried from one Markdown block to the next while notes are collected.
#[derive(Default)]
struct DraftCollector {
    drafts: Vec<Draft>,
    /// The level and title of each heading that the current block is under, outermost first.
    headings: Vec<(HeadingLevel, String)>,
    /// The text that introduces the current list, such as "Never:".
    list_introduction: Option<String>,
    /// The paragraphs that belong in front of the next block, each followed by a line break.
    label: String,
    /// Whether there is a previous block and it is not a heading.
    follows_text: bool,
    /// The estimated total size of the notes from [`Self::add_note`]. It has its own limit, because
    /// repeating the headings can make the notes far larger than the file.
    estimated_note_bytes: usize,
}

impl DraftCollector {
    /// Processes the block that starts at `offset`. `next_kind` is the kind of the block after it.
    fn add_block(
        &mut self,
        kind: BlockKind,
        offset: usize,
        content: &str,
        next_kind: Option<BlockKind>,
    ) -> Result<()> {
        let precedes_list_item = next_kind == Some(BlockKind::ListItem);
        match kind {
            BlockKind::Heading(level) => self.add_heading(level, offset, content, next_kind),
            BlockKind::Paragraph if precedes_list_item => {
                self.add_list_introduction(offset, content);
            }
            BlockKind::Paragraph if introduces(content, next_kind) => {
                self.label += content;
                self.label += "\n";
            }
            BlockKind::Paragraph | BlockKind::NumberedList => self.add_note(offset, content)?,
            BlockKind::ListItem => self.add_note(offset, strip_list_marker(content))?,
            BlockKind::CodeOrTable => self.add_code_or_table(offset, content)?,
        }
        self.follows_text = !matches!(kind, BlockKind::Heading(_));
        if !precedes_list_item {
            self.list_introduction = None;
        }
        Ok(())
    }

    /// Starts a new section. A heading with nothing under it becomes a note of its own, because no
    /// other note would repeat it.
    fn add_heading(
        &mut self,
        level: HeadingLevel,
        offset: usize,
        content: &str,
        next_kind: Option<BlockKind>,
    ) {
        self.headings.retain(|(outer_level, _)| *outer_level < level);
        // A rule right under a paragraph makes all of its lines a heading.
        let lines = content.rsplit_once('\n').map_or(content, |(lines, _underline)| lines);
        let title = text::one_line(lines);
        let title = title.trim_matches(['#', ' ', ':']);
        let has_body = match next_kind {
            Some(BlockKind::Heading(next_level)) => next_level > level,
            Some(_) => true,
            None => false,
        };
        let is_too_long_to_repeat = title.chars().count() > MAX_CONTEXT_CHARS;
        if (!has_body || is_too_long_to_repeat) && is_meaningful_title(title) {
            let text = context_prefix(&self.headings, None) + title;
            self.drafts.push(Draft { offset, text });
        }
        self.headings.push((level, title.to_owned()));
    }

    /// Remembers the paragraph before a list, so that each item can repeat it. A paragraph that is
    /// too long to repeat in full also becomes a note of its own.
    fn add_list_introduction(&mut self, offset: usize, content: &str) {
        let content = &(std::mem::take(&mut self.label) + content);
        let paragraph = text::one_line(content);
        let introduction = shorten_introduction(&paragraph);
        if introduction != paragraph {
            let text = context_prefix(&self.headings, None) + content;
            self.drafts.push(Draft { offset, text });
        }
        self.list_introduction = Some(introduction.to_owned());
    }

    /// Appends a code block or a table to the note before it, or makes it a note of its own if it
    /// does not follow any text.
    fn add_code_or_table(&mut self, offset: usize, content: &str) -> Result<()> {
        if self.follows_text
            && let Some(previous) = self.drafts.last_mut()
        {
            previous.text.push_str("\n\n");
            previous.text.push_str(content);
            return Ok(());
        }
        self.add_note(offset, content)
    }

    /// Adds a note made of the current headings, the list's introduction and `content`.
    fn add_note(&mut self, offset: usize, content: &str) -> Result<()> {
        if content.is_empty() {
            return Ok(());
        }
        let label = std::mem::take(&mut self.label);
        let prefix = context_prefix(&self.headings, self.list_introduction.as_deref()) + &label;
        self.estimated_note_bytes += prefix.len() + content.len() + NOTE_OVERHEAD_BYTES;
        limits::IMPORT_EXPANDED_BYTES.check(self.estimated_note_bytes)?;
        self.drafts.push(Draft { offset, text: prefix + content });
        Ok(())
    }
}

/// The kinds of Markdown block that are treated differently on import.
#[derive(Debug, Clone, Copy, PartialEq)]
enum BlockKind {
    Heading(HeadingLevel),
    /// A paragraph, or any other block that is treated as plain text, such as a quotation.
    Paragraph,
    /// One item of a list with bullets.
    ListItem,
    NumberedList,
    CodeOrTable,
}

/// Returns whether `paragraph` only says what the next block is about, as a bold label does.
fn introduces(paragraph: &str, next_kind: Option<BlockKind>) -> bool {
    let is_bold = ["**", "__"].iter().any(|marker| {
        let inside = paragraph.strip_prefix(marker).and_then(|rest| rest.strip_suffix(marker));
        inside.is_some_and(|inside| !inside.contains(marker) && !inside.ends_with(['.', '!']))
    });
    let is_label = is_bold || paragraph.trim_end_matches(['*', '_']).ends_with(':');
    next_kind == Some(BlockKind::NumberedList)
        || (is_label && next_kind == Some(BlockKind::Paragraph))
}

/// Returns the length of the front matter at the start of `source`. Text between two `---` lines is
/// front matter only if it looks like YAML's fields, and is otherwise prose between two rules.
pub fn front_matter_length(source: &str) -> usize {
    let mut lines = source.split_inclusive('\n');
    let Some(opening) = lines.next().filter(|line| line.trim_end() == "---") else { return 0 };
    let mut length = opening.len();
    for line in lines {
        length += line.len();
        if line.trim_end() == "---" {
            return length;
        }
        let is_key = |key: &str| key.starts_with(char::is_lowercase) && !key.contains(' ');
        let is_field = line.split_once(':').is_some_and(|(key, _)| is_key(key));
        let is_first = length == opening.len() + line.len();
        let continues_field = !is_first && line.starts_with([' ', '\t', '\n', '-', '#']);
        if !is_field && !continues_field {
            break;
        }
    }
    0
}

/// Returns the kind and range of each top-level block. A list with bullets is replaced by its items,
/// and HTML comments are left out.
fn top_level_blocks(source: &str) -> Vec<(BlockKind, Range<usize>)> {
    let options = Options::ENABLE_TABLES;
    let mut blocks = Vec::new();
    let mut depth = 0;
    let mut is_in_numbered_list = false;
    for (event, range) in Parser::new_ext(source, options).into_offset_iter() {
        match event {
            Event::Start(tag) => {
                if depth == 0 {
                    is_in_numbered_list = matches!(tag, Tag::List(Some(_)));
                }
                // The order of the arms matters: `(0, _)` takes every other top-level block.
                let kind = match (depth, tag) {
                    (0, Tag::Heading { level, .. }) => Some(BlockKind::Heading(level)),
                    (0, Tag::CodeBlock(_) | Tag::Table(_)) => Some(BlockKind::CodeOrTable),
                    (0, Tag::List(Some(_))) => Some(BlockKind::NumberedList),
                    (0, Tag::List(None)) => None,
                    (0, Tag::HtmlBlock) if is_html_comment(&source[range.clone()]) => None,
                    (0, _) => Some(BlockKind::Paragraph),
                    (1, Tag::Item) if !is_in_numbered_list => Some(BlockKind::ListItem),
                    _ => None,
                };
                if let Some(kind) = kind {
                    blocks.push((kind, range));
                }
                depth += 1;
            }
            Event::End(_) => depth -= 1,
            _ => {}
        }
    }
    blocks
}

/// Returns whether `html` is a single comment with nothing after it.
fn is_html_comment(html: &str) -> bool {
    let Some(rest) = html.trim().strip_prefix("<!--") else {
        return false;
    };
    rest.split_once("-->").is_some_and(|(_, after)| after.is_empty())
}

/// Returns the part of a list's introduction that each item repeats. That is the whole of a short
/// paragraph. For a long one, it is the last sentence, cut to its last [`MAX_CONTEXT_CHARS`]
/// characters or so at a word boundary.
fn shorten_introduction(paragraph: &str) -> &str {
    let Some((tail_start, _)) = paragraph.char_indices().nth_back(MAX_CONTEXT_CHARS) else {
        return paragraph;
    };
    let tail = &paragraph[tail_start..];
    if let Some((_, last_sentence)) = tail.rsplit_once(". ") {
        return last_sentence;
    }
    // The tail may start in the middle of a word, so its first word is dropped.
    tail.split_once(' ').map_or(tail, |(_, whole_words)| whole_words)
}

/// Returns whether a heading's title is neither empty nor just a file name, such as `CLAUDE.md`.
fn is_meaningful_title(title: &str) -> bool {
    let is_file_name = !title.contains(' ') && title.to_lowercase().ends_with(".md");
    !title.is_empty() && !is_file_name
}

/// Returns the text of a list item without its bullet.
fn strip_list_marker(item: &str) -> &str {
    match item.trim_start().split_once(char::is_whitespace) {
        Some((_marker, rest)) => rest.trim_start(),
        None => "",
    }
}

/// Returns the text that goes before a note's own content, such as `Style > Rust: Never: `.
fn context_prefix(headings: &[(HeadingLevel, String)], list_introduction: Option<&str>) -> String {
    let titles: Vec<_> = headings
        .iter()
        .filter(|(_, title)| is_meaningful_title(title))
        .map(|(_, title)| text::truncate(title, MAX_CONTEXT_CHARS))
        .collect();
    let mut prefix = titles.join(" > ");
    if !titles.is_empty() {
        prefix.push_str(": ");
    }
    if let Some(introduction) = list_introduction {
        prefix.push_str(introduction);
        prefix.push(' ');
    }
    prefix
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn note_texts(markdown: &str) -> Vec<String> {
        from_markdown(markdown).unwrap().into_iter().map(|note| note.text).collect()
    }

    #[test]
    fn a_note_keeps_its_headings_list_introduction_and_code() {
        let markdown = "---\ntitle: x\n---\n# CLAUDE.md\n\nA queue service.\n\n<!-- generated \
                        -->\n\n## Style\n### Rust\n**Never:**\n- use unwrap\n- print\n  - even in \
                        tests\n\nFormat first.\n\n## Build\nRun this:\n\n```sh\n# not a \
                        heading\nmake\n```\n\n1. Then test\n";
        assert_eq!(
            note_texts(markdown),
            [
                "A queue service.",
                "Style > Rust: **Never:** use unwrap",
                "Style > Rust: **Never:** print\n  - even in tests",
                "Style > Rust: Format first.",
                "Build: Run this:\n\n```sh\n# not a heading\nmake\n```",
                "Build: 1. Then test",
            ]
        );
    }

    #[test]
    fn no_rule_is_dropped_or_loses_its_negation() {
        let markdown = format!(
            "# Never commit to main\n# Git\n**Do not**\n- rebase\n\n{}Avoid these.\n- amend",
            "Long. ".repeat(40)
        );
        let notes = note_texts(&markdown);
        assert_eq!(
            [&notes[0], &notes[1], &notes[3]],
            ["Never commit to main", "Git: **Do not** rebase", "Git: Avoid these. amend"]
        );
        assert!(notes[2].starts_with("Git: Long."));
    }

    #[test]
    fn order_labels_and_prose_between_rules_are_kept() {
        for (markdown, expected) in [
            ("Precedence:\n1. flags\n2. file\n", vec!["Precedence:\n1. flags\n2. file"]),
            (
                "**Deploys**\n\nNot on Fridays.\n\nOther.",
                vec!["**Deploys**\nNot on Fridays.", "Other."],
            ),
            (
                "---\nUse tabs. Note: always.\n\n---\nMore.",
                vec!["Use tabs. Note: always.", "More."],
            ),
            ("---\nUse tabs,\nnot spaces.\n---\nMore.", vec!["Use tabs, not spaces.: More."]),
            ("---\npaths:\n- a\n---\nRule.", vec!["Rule."]),
        ] {
            assert_eq!(note_texts(markdown), expected);
        }
    }

    #[test]
    fn an_invalid_json_line_is_reported_with_its_line_number() {
        let error =
            from_json_lines("{\"text\": \"a\", \"id\": 1}\n\n{\"note\": \"b\"}\n").unwrap_err();
        assert_eq!(error.message, "line 3: missing field `text` at column 13");
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn every_line_of_markdown_ends_up_in_a_note(
            line_markup in prop::collection::vec(
                ("(# |## |- |  - |1\\. |> |    |\n|\n---\n|)", "(:|)"),
                1..12,
            ),
        ) {
            let lines: Vec<String> = line_markup
                .iter()
                .enumerate()
                .map(|(index, (prefix, suffix))| format!("{prefix}word{index}x{suffix}"))
                .collect();
            let notes = note_texts(&format!("Start\n\n{}\n", lines.join("\n"))).concat();
            for index in 0..lines.len() {
                prop_assert!(notes.contains(&format!("word{index}x")), "{index} in {notes:?}");
            }
        }

        #[test]
        fn any_text_is_parsed_without_a_panic(source in "[-#`>|<!*:é用1. \n\t]{0,60}") {
            let notes = from_markdown(&source).unwrap();
            prop_assert!(notes.iter().all(|note| !note.text.is_empty()));
        }
    }
}
