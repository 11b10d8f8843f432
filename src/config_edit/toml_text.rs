//! Adds one entry to a TOML file or removes one from it, leaving every other byte in place.
//!
//! The text is spliced directly, because editing through `toml_edit` regroups dotted keys, and
//! deletes the comments above a table together with the table.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use toml_edit::{Document, Item, Key, TableLike};

use crate::error::{Error, Result};

/// Parses TOML into a document that knows the position of each item.
///
/// An error gives the line number but does not quote the line, which may contain an API key.
pub fn parse_document(text: &str) -> Result<Document<String>> {
    Document::parse(text.to_owned()).map_err(|error| error_at(text, error.span(), error.message()))
}

/// Parses TOML into a `T`. An error gives the line number, and keeps the hints of `T`'s own checks.
pub fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T> {
    let document = parse_document(text)?;
    toml_edit::de::from_document(document)
        .map_err(|error| error_at(text, error.span(), error.message()))
}

fn error_at(text: &str, span: Option<Range<usize>>, message: &str) -> Error {
    let before_error = span.and_then(|span| text.get(..span.start)).unwrap_or_default();
    let line_number = before_error.matches('\n').count() + 1;
    // An error from a check reaches the parser as the text that it displays.
    let mut parts = message.split("\nhint: ");
    let error = Error::invalid(parts.next().unwrap_or_default());
    parts.fold(error, Error::hint).with_context(format!("line {line_number}"))
}

/// Parses TOML into a JSON value.
pub fn parse(text: &str) -> Result<Value> {
    let document = parse_document(text)?;
    toml_edit::de::from_document(document).map_err(|error| Error::invalid(error.message()))
}

/// Returns `text` with `entry` added as `table.name`, which must not exist yet.
pub fn append(text: &str, table: &str, name: &str, entry: &Map<String, Value>) -> Result<String> {
    let document = parse_document(text)?;
    let key = Key::new(name);

    // TOML does not allow a later header to extend an inline table, so the entry goes inside it.
    if let Some(parent) = document.get(table).and_then(Item::as_inline_table)
        && let Some(span) = parent.span()
    {
        let (through_open_brace, rest) = text.split_at(span.start + 1);
        let value = to_inline_toml(&Value::Object(entry.clone()))?;
        let comma = if parent.is_empty() { "" } else { "," };
        return Ok(format!("{through_open_brace}{key} = {value}{comma}{rest}"));
    }

    // An empty line separates the new table from any text above it.
    let separator = match text.chars().next_back() {
        None => "",
        Some('\n') => "\n",
        Some(_) => "\n\n",
    };
    let mut edited = format!("{text}{separator}[{table}.{key}]\n");
    for (field, value) in entry {
        let line = format!("{} = {}\n", Key::new(field), to_inline_toml(value)?);
        edited.push_str(&line);
    }
    Ok(edited)
}

fn to_inline_toml(value: &Value) -> Result<toml_edit::Value> {
    value
        .serialize(toml_edit::ser::ValueSerializer::new())
        .map_err(|error| Error::failed(error.to_string()))
}

/// Returns `text` without `table.name`, if that exists. Comments on lines of their own are kept.
pub fn remove(text: &str, table: &str, name: &str) -> Result<String> {
    let document = parse_document(text)?;
    let Some(parent) = document.get(table) else {
        return Ok(text.to_owned());
    };
    let Some((key, item)) = parent.as_table_like().and_then(|parent| parent.get_key_value(name))
    else {
        return Ok(text.to_owned());
    };

    let mut ranges = Vec::new();
    if !parent.is_inline_table() {
        collect_line_ranges(text, key, item, &mut ranges);
    } else if let Some(span) = key_value_span(key, item) {
        ranges.push(extend_over_comma(text, span));
    }

    // Deleting from the end keeps the offsets of the earlier ranges valid.
    ranges.sort_by_key(|range| range.start);
    let mut edited = text.to_owned();
    for range in ranges.into_iter().rev() {
        edited.replace_range(range, "");
    }
    Ok(edited)
}

/// Collects the byte ranges of the lines that define `item`. For a table, these are its header, an
/// empty line above the header, and the lines of everything in the table.
fn collect_line_ranges(text: &str, key: &Key, item: &Item, ranges: &mut Vec<Range<usize>>) {
    let Some(table) = item.as_table() else {
        if let Some(span) = key_value_span(key, item) {
            ranges.push(line_start(text, span.start)..line_end(text, span.end));
        }
        return;
    };

    let has_header = !table.is_implicit() && !table.is_dotted();
    if has_header && let Some(span) = item.span() {
        let mut start = line_start(text, span.start);
        let follows_empty_line = text[..start].ends_with("\n\n");
        if follows_empty_line {
            start -= 1;
        }
        ranges.push(start..line_end(text, span.start));
    }
    for (name, _) in table.iter() {
        if let Some((child_key, child)) = TableLike::get_key_value(table, name) {
            collect_line_ranges(text, child_key, child, ranges);
        }
    }
}

/// Returns the byte range from the start of `key` to the end of its value.
fn key_value_span(key: &Key, value: &Item) -> Option<Range<usize>> {
    Some(key.span()?.start..value.span()?.end)
}

/// Returns the offset at which the line that contains `offset` starts.
fn line_start(text: &str, offset: usize) -> usize {
    text[..offset].rfind('\n').map_or(0, |newline| newline + 1)
}

/// Returns the offset just past the line that contains `offset`, including its newline.
fn line_end(text: &str, offset: usize) -> usize {
    text[offset..].find('\n').map_or(text.len(), |newline| offset + newline + 1)
}

/// Extends the span of an entry in an inline table over the comma after it, or else over the comma
/// before it, so that the table stays valid when the span is deleted.
fn extend_over_comma(text: &str, span: Range<usize>) -> Range<usize> {
    if let Some(after_comma) = text[span.end..].trim_start().strip_prefix(',') {
        return span.start..text.len() - after_comma.len();
    }
    if let Some(before_comma) = text[..span.start].trim_end().strip_suffix(',') {
        return before_comma.len()..span.end;
    }
    span
}
