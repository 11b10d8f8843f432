//! Splices one entry into or out of TOML, leaving every other byte in place.
//!
//! toml_edit's own editing regroups dotted keys, and deletes the comments above a table with it.

use std::ops::Range;

use serde::Serialize;
use serde_json::{Map, Value};
use toml_edit::{Document, Item, Key, TableLike};

use crate::error::{Error, Result};

/// An error gives the line but does not quote it, as it may hold a key.
pub fn parse_document(text: &str) -> Result<Document<String>> {
    Document::parse(text.to_owned()).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        Error::invalid(error.message())
            .with_context(format!("line {}", before.matches('\n').count() + 1))
    })
}

pub fn parse(text: &str) -> Result<Value> {
    toml_edit::de::from_document(parse_document(text)?)
        .map_err(|error| Error::invalid(error.message()))
}

/// Adds `table.name`, which must not exist.
pub fn append(text: &str, table: &str, name: &str, entry: &Map<String, Value>) -> Result<String> {
    let inline = |value: &Value| {
        value
            .serialize(toml_edit::ser::ValueSerializer::new())
            .map_err(|error| Error::failed(error.to_string()))
    };
    let inline_table = parse_document(text)?
        .get(table)
        .and_then(Item::as_inline_table)
        .and_then(|outer| Some((outer.span()?, outer.is_empty())));
    if let Some((span, is_empty)) = inline_table {
        let (before, after) = text.split_at(span.start + 1);
        let comma = if is_empty { "" } else { "," };
        return Ok(format!(
            "{before}{} = {}{comma}{after}",
            Key::new(name),
            inline(&Value::Object(entry.clone()))?
        ));
    }

    let lines =
        entry.iter().map(|(key, value)| Ok(format!("{} = {}\n", Key::new(key), inline(value)?)));
    let gap = match text.chars().next_back() {
        None => "",
        Some('\n') => "\n",
        Some(_) => "\n\n",
    };
    Ok(format!("{text}{gap}[{table}.{}]\n{}", Key::new(name), lines.collect::<Result<String>>()?))
}

/// Removes `table.name`, if it is there. Comments on lines of their own stay.
pub fn remove(text: &str, table: &str, name: &str) -> Result<String> {
    let document = parse_document(text)?;
    let Some(outer) = document.get(table) else { return Ok(text.to_owned()) };
    let Some((key, item)) = outer.as_table_like().and_then(|outer| outer.get_key_value(name))
    else {
        return Ok(text.to_owned());
    };

    let mut ranges = Vec::new();
    if outer.is_inline_table() {
        let span = key.span().zip(item.span()).map(|(key, value)| key.start..value.end);
        ranges.extend(span.map(|span| with_comma(text, span)));
    } else {
        collect_lines(text, key, item, &mut ranges);
    }
    ranges.sort_by_key(|range| range.start);
    let mut edited = text.to_owned();
    ranges.into_iter().rev().for_each(|range| edited.replace_range(range, ""));
    Ok(edited)
}

/// The lines of an item's header, with the empty line above it, and of all its values.
fn collect_lines(text: &str, key: &Key, item: &Item, ranges: &mut Vec<Range<usize>>) {
    let line_start = |offset: usize| text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    let line_end = |offset: usize| {
        text[offset..].find('\n').map_or(text.len(), |newline| offset + newline + 1)
    };
    match (item.as_table(), item.span()) {
        (Some(table), span) => {
            if let Some(span) = span.filter(|_| !table.is_implicit() && !table.is_dotted()) {
                let start = line_start(span.start);
                ranges.push(
                    start - usize::from(text[..start].ends_with("\n\n"))..line_end(span.start),
                );
            }
            let children =
                table.iter().filter_map(|(name, _)| TableLike::get_key_value(table, name));
            children.for_each(|(key, item)| collect_lines(text, key, item, ranges));
        }
        (None, value) => ranges.extend(
            key.span().zip(value).map(|(key, value)| line_start(key.start)..line_end(value.end)),
        ),
    }
}

fn with_comma(text: &str, span: Range<usize>) -> Range<usize> {
    match (
        text[span.end..].trim_start().strip_prefix(','),
        text[..span.start].trim_end().strip_suffix(','),
    ) {
        (Some(rest), _) => span.start..text.len() - rest.len(),
        (None, Some(before)) => before.len()..span.end,
        (None, None) => span,
    }
}
