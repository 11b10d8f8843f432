//! Handles text that YAML would drop from an artifact (a stage's YAML result file).
//!
//! Agents write lines such as `Findings: Fix issue #12` without quotes. They mean the whole line,
//! but YAML reads `#12` as a comment. A comment that follows an unquoted value is restored to that
//! value. Other dropped text is only detected, so that the agent can be asked to quote it.

use std::ops::Range;

use super::yaml::{Node, Value};

/// The characters that make YAML drop text from a value. They start a comment, an anchor and a tag.
const YAML_MARKERS: [char; 3] = ['#', '&', '!'];

/// Finds each unquoted text value under `node` that has a comment after it on the same line, and
/// appends the comment to the value. `source` is the document that `node` was parsed from.
///
/// The value's span is extended too, so [`first_line_with_dropped_text`] does not report the text.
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

    // An unquoted value on one line is parsed exactly as it is written, so a one-line value that
    // parsing has changed was quoted. So was a value that directly follows a quotation mark.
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

    // Comments on the status line, or before the first other field, cannot belong to a value that
    // later stages receive, so they are allowed.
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
    // Any marker at the start of a value is taken as text. Elsewhere, only a `#` with no space
    // after it is text, as in `#12` or `##`, whereas `# note` is a real comment.
    let is_hash_without_space =
        from_marker.strip_prefix('#').is_some_and(|after| !after.starts_with(char::is_whitespace));
    // YAML drops nothing inside quotes, but keys have no spans, so a quoted key is detected here.
    let is_in_quoted_key = before.trim_start().starts_with('"') && before.matches('"').count() == 1;
    starts_word && (starts_value || is_hash_without_space) && !is_in_quoted_key
}

/// Returns whether `offset` is in one of the spans, which have to be sorted by their start.
fn is_in_any_span(sorted_spans: &[Range<usize>], offset: usize) -> bool {
    // The spans do not overlap, so only the last span that starts by `offset` can contain it.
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
