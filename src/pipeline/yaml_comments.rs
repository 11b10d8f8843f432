//! Keeps the text of an artifact that YAML would drop as a comment.
//!
//! Agents write `Findings: Fix issue #12` with no quotes, and mean all of it.

use std::ops::Range;

use crate::model::yaml::{Node, Value};

/// Gives each unquoted text under `node` the rest of its line. `source` is what it was parsed from.
pub fn restore_trailing_comments(node: &mut Node, source: &str) {
    match &mut node.value {
        Value::Text(text) => {
            let Some((before, typed, after)) = split(source, &node.span) else { return };
            if typed != text.as_str() && !typed.contains('\n') || before.ends_with(['"', '\'']) {
                return;
            }
            let rest = after.split('\n').next().unwrap_or_default();
            if rest.starts_with([' ', '\t']) && rest.trim_start().starts_with('#') {
                text.push_str(rest.trim_end());
                node.span.end += rest.len();
            }
        }
        Value::List(items) => {
            items.iter_mut().for_each(|item| restore_trailing_comments(item, source))
        }
        Value::Map(entries) => {
            entries.iter_mut().for_each(|entry| restore_trailing_comments(&mut entry.node, source))
        }
        Value::Null => {}
    }
}

/// Returns the number of the first line on which YAML drops text that may be part of a value.
pub fn first_line_with_dropped_text(root: &Node, source: &str) -> Option<usize> {
    let mut texts = Vec::new();
    collect_spans(root, &mut texts);
    texts.sort_by_key(|span| span.start);
    let is_in_text = |at: usize| {
        let earlier = texts.partition_point(|span| span.start <= at);
        texts[..earlier].last().is_some_and(|span| span.contains(&at))
    };
    // A comment before the first field, or after the status, is no part of what is handed on.
    let fields = root.entries().iter().filter(|entry| !entry.key.eq_ignore_ascii_case("status"));
    let first_field = fields.map(|entry| entry.line).min()?;
    let mut start = 0;
    for (index, line) in source.split_inclusive('\n').enumerate() {
        let is_status = line.to_lowercase().starts_with("status:");
        let is_dropped = |(at, mark): (usize, &str)| {
            let before = &line[..at];
            let starts_word = before.is_empty() || before.ends_with([' ', '\t']);
            let starts_value = !before.is_empty()
                && (before.trim().is_empty() || before.trim_end().ends_with([':', '-']));
            // Elsewhere, a `#` with a space after it is a real comment, and `#12` or `##` is text.
            let is_text = mark == "#" && !line[at + 1..].starts_with(char::is_whitespace);
            let is_in_quoted_key =
                before.trim_start().starts_with('"') && before.matches('"').count() == 1;
            starts_word && (starts_value || is_text) && !is_in_quoted_key && !is_in_text(start + at)
        };
        let is_after_first_field = index + 1 >= first_field;
        if is_after_first_field && !is_status && line.match_indices(['#', '&', '!']).any(is_dropped)
        {
            return Some(index + 1);
        }
        start += line.len();
    }
    None
}

fn split<'a>(source: &'a str, span: &Range<usize>) -> Option<(&'a str, &'a str, &'a str)> {
    Some((source.get(..span.start)?, source.get(span.clone())?, source.get(span.end..)?))
}

fn collect_spans(node: &Node, spans: &mut Vec<Range<usize>>) {
    if node.text().is_some() {
        spans.push(node.span.clone());
    }
    let children = node.items().iter().chain(node.entries().iter().map(|entry| &entry.node));
    children.for_each(|child| collect_spans(child, spans));
}
