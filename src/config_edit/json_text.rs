//! Sets or removes one property in JSON text that may have comments, leaving all other bytes alone.
//!
//! The edits are made directly on the text. An editable syntax tree could also do the job, but it
//! would spread a one-line object over several lines.

use std::ops::Range;

use jsonc_parser::ast::{Object, ObjectProp, Value as Node};
use jsonc_parser::common::Ranged;
use jsonc_parser::tokens::{Token, TokenAndRange};
use jsonc_parser::{CollectOptions, ParseOptions};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// One level of indentation, for a text that has no indented line to copy it from.
const DEFAULT_INDENT_UNIT: &str = "  ";

/// Parses `text` into a JSON value. Returns `None` if it holds only whitespace and comments.
pub fn parse(text: &str) -> Result<Option<Value>> {
    let (root, _) = parse_syntax(text)?;
    Ok(root.map(Value::from))
}

/// Returns `text` with `value` set at `path`. Missing objects along the path are created.
pub fn set(text: &str, path: &[&str], value: &Value) -> Result<String> {
    let (root, tokens) = parse_syntax(text)?;
    let Some(root) = root else {
        // The text has no value yet, so an empty object is added after any comments.
        let separator = if text.is_empty() { "" } else { "\n" };
        return set(&format!("{text}{separator}{{}}\n"), path, value);
    };
    let indent_unit = detect_indent_unit(text);

    let mut node = &root;
    for (depth, key) in path.iter().enumerate() {
        let Some(object) = node.as_object() else {
            return Err(Error::invalid(format!("`{}` is not an object", path[..depth].join("."))));
        };
        let Some(index) = property_index(object, key) else {
            let nested = nest_under(&path[depth + 1..], value);
            return append_property(text, &tokens, object, key, &nested, indent_unit);
        };
        node = &object.properties[index].value;
    }

    if Value::from(node.clone()) == *value {
        return Ok(text.to_owned());
    }
    Ok(format!("{}{value}{}", &text[..node.start()], &text[node.end()..]))
}

/// Wraps `value` in one object for each key of `path`, with the first key outermost.
fn nest_under(path: &[&str], value: &Value) -> Value {
    let mut nested = value.clone();
    for key in path.iter().rev() {
        nested = json!({*key: nested});
    }
    nested
}

/// Returns `text` with a new property at the end of `object`, laid out like the existing ones.
fn append_property(
    text: &str,
    tokens: &[TokenAndRange<'_>],
    object: &Object<'_>,
    key: &str,
    value: &Value,
    indent_unit: &str,
) -> Result<String> {
    let closing_brace = object.end() - 1;
    // The new property goes after any trailing comment, so that the comment stays next to the
    // property that it describes.
    let insert_offset = text[..closing_brace].trim_end().len();
    let object_indent = leading_indent(text_from_line_start(text, object.start()));
    let last_property = object.properties.last();

    let is_one_line =
        last_property.is_some() && !text[object.start()..closing_brace].contains('\n');
    let property = if is_one_line {
        format!(" {}: {value}", json!(key))
    } else {
        let indent = match last_property.and_then(|last| property_indent(text, last)) {
            Some(indent) => indent.to_owned(),
            None => format!("{object_indent}{indent_unit}"),
        };
        let unindented = format!("\n{}: {}", json!(key), pretty_print(value, indent_unit)?);
        unindented.replace('\n', &format!("\n{indent}"))
    };

    let (before, after) = text.split_at(insert_offset);
    let edited = match last_property {
        // The object was `{}`, so its closing brace moves to a line of its own.
        None if after.starts_with('}') => format!("{before}{property}\n{object_indent}{after}"),
        None => format!("{before}{property}{after}"),
        // The object uses a trailing comma, so the new property gets one too.
        Some(last) if comma_after(tokens, last.end()).is_some() => {
            format!("{before}{property},{after}")
        }
        // The separating comma has to go before any comment that follows the last property.
        Some(last) => {
            let (through_last_property, comments) = before.split_at(last.end());
            format!("{through_last_property},{comments}{property}{after}")
        }
    };
    Ok(edited)
}

/// Returns `text` without the property at `path`, its comma and the whitespace before it. The text
/// is returned unchanged if it has no such property.
pub fn remove(text: &str, path: &[&str]) -> Result<String> {
    let (root, tokens) = parse_syntax(text)?;
    let Some((object, index)) = root.as_ref().and_then(|root| find_property(root, path)) else {
        return Ok(text.to_owned());
    };
    let property = &object.properties[index];
    let following_comma = comma_after(&tokens, property.end());
    let range = removal_range(text, object, property, following_comma);

    // The edits are made from right to left, so that the remaining offsets stay valid.
    let mut edited = text.to_owned();
    if let Some(comma) = following_comma {
        edited.remove(comma);
    }
    edited.replace_range(range, "");
    // A last property has no comma of its own, so the comma before it is removed instead.
    if following_comma.is_none()
        && index > 0
        && let Some(comma) = comma_after(&tokens, object.properties[index - 1].end())
    {
        edited.remove(comma);
    }
    Ok(edited)
}

/// Returns the object that holds the property at `path`, and the property's index in that object.
fn find_property<'a>(root: &'a Node<'a>, path: &[&str]) -> Option<(&'a Object<'a>, usize)> {
    let (key, parent_keys) = path.split_last()?;
    let mut object = root.as_object()?;
    for parent_key in parent_keys {
        let index = property_index(object, parent_key)?;
        object = object.properties[index].value.as_object()?;
    }
    let index = property_index(object, key)?;
    Some((object, index))
}

/// Returns the range of `text` that covers `property` and the whitespace to remove with it.
fn removal_range(
    text: &str,
    object: &Object<'_>,
    property: &ObjectProp<'_>,
    following_comma: Option<usize>,
) -> Range<usize> {
    let whitespace_start = text[..property.start()].trim_end().len();
    let rest = match following_comma {
        Some(comma) => &text[comma + 1..],
        None => &text[property.end()..],
    };
    let starts_line = text[whitespace_start..property.start()].contains('\n');
    let ends_line = rest.trim_start_matches([' ', '\t']).starts_with(['\n', '\r']);
    if starts_line && !ends_line {
        // The line break has to stay. Otherwise the rest of this line could end up inside a comment
        // on the previous line.
        return property.start()..property.end();
    }

    let is_alone_in_object = text[..whitespace_start].ends_with('{')
        && text[property.end()..].trim_start().starts_with('}');
    if is_alone_in_object {
        // Everything between the braces is removed, which leaves `{}`.
        return whitespace_start..object.end() - 1;
    }
    whitespace_start..property.end()
}

/// Parses `text` into its root node, if it has one, and its tokens.
///
/// An error gives the line number but does not quote the line, which may hold an API key.
fn parse_syntax(text: &str) -> Result<(Option<Node<'_>>, Vec<TokenAndRange<'_>>)> {
    let parse_options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..ParseOptions::default()
    };
    let collect_options = CollectOptions { tokens: true, ..CollectOptions::default() };
    let parsed =
        jsonc_parser::parse_to_ast(text, &collect_options, &parse_options).map_err(|error| {
            Error::invalid(error.kind().to_string())
                .with_context(format!("line {}", error.line_display()))
        })?;
    Ok((parsed.value, parsed.tokens.unwrap_or_default()))
}

/// Returns the index of the property named `key`. If several have that name, the last one wins.
fn property_index(object: &Object<'_>, key: &str) -> Option<usize> {
    object.properties.iter().rposition(|property| property.name.as_str() == key)
}

/// Returns the offset of the first token after `offset` that is not a comment, if it is a comma.
fn comma_after(tokens: &[TokenAndRange<'_>], offset: usize) -> Option<usize> {
    let first_following = tokens.partition_point(|token| token.range.start < offset);
    let next = tokens[first_following..]
        .iter()
        .find(|next| !matches!(next.token, Token::CommentLine(_) | Token::CommentBlock(_)))?;
    (next.token == Token::Comma).then_some(next.range.start)
}

/// Formats `value` over several lines, with one `indent_unit` for each level of nesting.
fn pretty_print(value: &Value, indent_unit: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let formatter = PrettyFormatter::with_indent(indent_unit.as_bytes());
    value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the indentation of the first indented line, which is taken to be one level.
fn detect_indent_unit(text: &str) -> &str {
    let first_indent = text.lines().map(leading_indent).find(|indent| !indent.is_empty());
    first_indent.unwrap_or(DEFAULT_INDENT_UNIT)
}

/// Returns the indentation of the line that holds `property`, if that line starts with a key.
fn property_indent<'a>(text: &'a str, property: &ObjectProp<'_>) -> Option<&'a str> {
    let line = text_from_line_start(text, property.start());
    line.trim_start().starts_with('"').then(|| leading_indent(line))
}

/// Returns all of `text` from the start of the line that contains `offset`.
fn text_from_line_start(text: &str, offset: usize) -> &str {
    let line_start = text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    &text[line_start..]
}

/// Returns the spaces and tabs at the start of `line`.
fn leading_indent(line: &str) -> &str {
    let content = line.trim_start_matches([' ', '\t']);
    &line[..line.len() - content.len()]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_new_property_is_laid_out_like_its_neighbours() {
        let edited = set("{\n\t\"a\": 1 // why\n}\n", &["b", "c"], &json!([2])).unwrap();
        assert_eq!(
            edited,
            "{\n\t\"a\": 1, // why\n\t\"b\": {\n\t\t\"c\": [\n\t\t\t2\n\t\t]\n\t}\n}\n"
        );
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        /// Each gap between the parts of the object is empty, whitespace or a comment. Every
        /// comment contains `c,`, which is how the comments are counted.
        #[test]
        fn an_edit_changes_only_its_property_and_keeps_comments_in_any_layout(
            gaps in prop::collection::vec("| |\n  |/\\*c,\\*/| //c,\n", 8),
            last_comma in ",?",
            key in "[a-d]",
        ) {
            let parts = ["{", "\"a\": 1", ",", "\"b\": {}", ",", "\"c\": \"é\"", &last_comma, "}"];
            let mut text = String::new();
            for (part, gap) in parts.iter().zip(&gaps) {
                text.push_str(part);
                text.push_str(gap);
            }

            let original = json!({"a": 1, "b": {}, "c": "é"});
            let new_value = json!({"x": 1});
            let mut after_remove = original.clone();
            after_remove.as_object_mut().unwrap().remove(&key);
            let mut after_set = original;
            after_set[&key] = new_value.clone();

            for (edited, expected) in [
                (remove(&text, &[&key]), after_remove),
                (set(&text, &[&key], &new_value), after_set),
            ] {
                let edited = edited.unwrap();
                prop_assert_eq!(parse(&edited), Ok(Some(expected)), "{}", edited);
                prop_assert_eq!(edited.matches("c,").count(), text.matches("c,").count());
            }
        }
    }
}
