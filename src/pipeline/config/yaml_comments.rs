//! Recovers or detects text in an artifact that YAML would drop as a comment.
//!
//! Agents write lines such as `Findings: Fix issue #12` without quotes. They mean the whole line,
//! but YAML reads `#12` as a comment.

use std::ops::Range;

use super::yaml::{Node, Value};

/// The characters that make YAML drop text from a value. They start a comment, an anchor and a tag.
const YAML_MARKERS: [char; 3] = ['#', '&', '!'];

/// Appends to each unquoted text value under `node` the comment that follows it on the same line.
/// `source` is the document that `node` was parsed from.
pub fn restore_trailing_comments(node: &mut Node, source: &str) {
    match &mut node.value {
        Value::Text(text) => {
            if let Some(comment) = trailing_comment(text, &node.span, source) {
                text.push_str(comment.trim_end());
                node.span.end += comment.len();
            }
        }
        Value::List(items) => {
            for item in items {
                restore_trailing_comments(item, source);
            }
        }
        Value::Map(entries) => {
            for entry in entries {
                restore_trailing_comments(&mut entry.node, source);
            }
        }
        Value::Null => {}
    }
}

/// Returns the rest of the line after the value at `span`, if the value is unquoted and a comment
/// follows it. `parsed_text` is the value as YAML has parsed it.
fn trailing_comment<'a>(
    parsed_text: &str,
    span: &Range<usize>,
    source: &'a str,
) -> Option<&'a str> {
    let before = source.get(..span.start)?;
    let source_text = source.get(span.clone())?;
    let after = source.get(span.end..)?;

    // An unquoted value on one line is parsed exactly as it is written.
    let was_changed_by_parsing = source_text != parsed_text && !source_text.contains('\n');
    if was_changed_by_parsing || before.ends_with(['"', '\'']) {
        return None;
    }
    let rest_of_line = after.split('\n').next().unwrap_or_default();
    let is_comment =
        rest_of_line.starts_with([' ', '\t']) && rest_of_line.trim_start().starts_with('#');
    if is_comment { Some(rest_of_line) } else { None }
}

/// Returns the number of the first line on which YAML drops text that may be part of a value.
pub fn first_line_with_dropped_text(root: &Node, source: &str) -> Option<usize> {
    let mut text_spans = Vec::new();
    collect_text_spans(root, &mut text_spans);
    text_spans.sort_by_key(|span| span.start);

    // Comments before the first field or on the status line are not part of what is passed on.
    let fields = root.entries().iter().filter(|entry| !entry.key.eq_ignore_ascii_case("status"));
    let first_field_line = fields.map(|entry| entry.line).min()?;

    let mut line_offset = 0;
    for (index, line) in source.split_inclusive('\n').enumerate() {
        let line_number = index + 1;
        let is_status_line = line.to_lowercase().starts_with("status:");
        if line_number >= first_field_line && !is_status_line {
            for (column, _) in line.match_indices(YAML_MARKERS) {
                if is_marker_meant_as_text(line, column)
                    && !is_in_any_span(&text_spans, line_offset + column)
                {
                    return Some(line_number);
                }
            }
        }
        line_offset += line.len();
    }
    None
}

/// Returns whether the marker at the byte offset `column` of `line` looks like part of a value.
fn is_marker_meant_as_text(line: &str, column: usize) -> bool {
    let (before, from_marker) = line.split_at(column);
    let starts_word = before.is_empty() || before.ends_with([' ', '\t']);
    let starts_value =
        !before.is_empty() && (before.trim().is_empty() || before.trim_end().ends_with([':', '-']));
    // Except at the start of a value, a `#` that is followed by a space is a real comment, whereas
    // `#12` or `##` is text.
    let is_hash_without_space =
        from_marker.strip_prefix('#').is_some_and(|after| !after.starts_with(char::is_whitespace));
    let is_in_quoted_key = before.trim_start().starts_with('"') && before.matches('"').count() == 1;
    starts_word && (starts_value || is_hash_without_space) && !is_in_quoted_key
}

/// Returns whether `offset` is in one of the spans, which have to be sorted by their start.
fn is_in_any_span(sorted_spans: &[Range<usize>], offset: usize) -> bool {
    let started_count = sorted_spans.partition_point(|span| span.start <= offset);
    sorted_spans[..started_count].last().is_some_and(|span| span.contains(&offset))
}

/// Adds the byte range of every text value under `node` to `spans`.
fn collect_text_spans(node: &Node, spans: &mut Vec<Range<usize>>) {
    if node.text().is_some() {
        spans.push(node.span.clone());
    }
    for item in node.items() {
        collect_text_spans(item, spans);
    }
    for entry in node.entries() {
        collect_text_spans(&entry.node, spans);
    }
}
