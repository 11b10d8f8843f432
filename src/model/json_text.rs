//! Splices one property into or out of JSON with comments, leaving every other byte in place.
//!
//! A syntax tree that can be edited would do this too, but it spreads a one-line object over lines.

use jsonc_parser::ast::{Object, Value as Node};
use jsonc_parser::common::Ranged;
use jsonc_parser::tokens::{Token, TokenAndRange};
use jsonc_parser::{CollectOptions, ParseOptions};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// The text as data; `None` if it holds only space and comments.
pub fn parse(text: &str) -> Result<Option<Value>> {
    Ok(tree(text)?.0.map(Value::from))
}

/// Sets the value at `path`, creating the objects on the way.
pub fn set(text: &str, path: &[&str], value: &Value) -> Result<String> {
    let (Some(root), tokens) = tree(text)? else {
        return set(
            &format!("{text}{}{{}}\n", if text.is_empty() { "" } else { "\n" }),
            path,
            value,
        );
    };
    let unit = text.lines().map(indent).find(|indent| !indent.is_empty()).unwrap_or("  ");
    let mut node = &root;
    for (depth, key) in path.iter().enumerate() {
        let object = node.as_object().ok_or_else(|| {
            Error::invalid(format!("`{}` is not an object", path[..depth].join(".")))
        })?;
        match property(object, key) {
            Some(index) => node = &object.properties[index].value,
            None => {
                let nested = path[depth + 1..]
                    .iter()
                    .rev()
                    .fold(value.clone(), |inner, key| json!({*key: inner}));
                return append(text, &tokens, object, key, &nested, unit);
            }
        }
    }
    if Value::from(node.clone()) == *value {
        return Ok(text.to_owned());
    }
    Ok(format!("{}{value}{}", &text[..node.start()], &text[node.end()..]))
}

fn append(
    text: &str,
    tokens: &[TokenAndRange<'_>],
    object: &Object<'_>,
    key: &str,
    value: &Value,
    unit: &str,
) -> Result<String> {
    let close = object.end() - 1;
    // After any comment, which so stays with the property that it is about.
    let place = text[..close].trim_end().len();
    let outer = indent(line_at(text, object.start()));
    let last = object.properties.last();

    let is_one_line = last.is_some() && !text[object.start()..close].contains('\n');
    let property = if is_one_line {
        format!(" {}: {value}", json!(key))
    } else {
        let own_line = last
            .map(|last| line_at(text, last.start()))
            .filter(|line| line.trim_start().starts_with('"'));
        let inner =
            own_line.map_or_else(|| format!("{outer}{unit}"), |line| indent(line).to_owned());
        format!("\n{}: {}", json!(key), pretty(value, unit)?).replace('\n', &format!("\n{inner}"))
    };

    let (before, after) = text.split_at(place);
    Ok(match last {
        None if after.starts_with('}') => format!("{before}{property}\n{outer}{after}"),
        None => format!("{before}{property}{after}"),
        Some(last) if comma_after(tokens, last.end()).is_some() => {
            format!("{before}{property},{after}")
        }
        Some(last) => {
            format!("{},{}{property}{after}", &text[..last.end()], &text[last.end()..place])
        }
    })
}

/// Removes the property at `path`, if it is there, with its comma and the space before it.
pub fn remove(text: &str, path: &[&str]) -> Result<String> {
    let (root, tokens) = tree(text)?;
    let found = path.split_last().and_then(|(key, way)| {
        let top = root.as_ref()?.as_object()?;
        let object = way.iter().try_fold(top, |object, key| {
            object.properties[property(object, key)?].value.as_object()
        })?;
        Some((object, property(object, key)?))
    });
    let Some((object, index)) = found else { return Ok(text.to_owned()) };

    let target = &object.properties[index];
    let own_comma = comma_after(&tokens, target.end());
    let mut start = text[..target.start()].trim_end().len();
    let mut end = target.end();
    let rest = &text[own_comma.map_or(end, |comma| comma + 1)..];
    if !rest.trim_start_matches([' ', '\t']).starts_with(['\n', '\r'])
        && text[start..target.start()].contains('\n')
    {
        // What follows on this line must not end up inside a comment on the line before.
        start = target.start();
    } else if text[..start].ends_with('{') && text[end..].trim_start().starts_with('}') {
        end = object.end() - 1;
    }

    let mut edited = text.to_owned();
    if let Some(comma) = own_comma {
        edited.remove(comma);
    }
    edited.replace_range(start..end, "");
    let previous = index.checked_sub(1).filter(|_| own_comma.is_none());
    if let Some(comma) =
        previous.and_then(|previous| comma_after(&tokens, object.properties[previous].end()))
    {
        edited.remove(comma);
    }
    Ok(edited)
}

/// An error gives the line but does not quote it, as it may hold a key.
fn tree(text: &str) -> Result<(Option<Node<'_>>, Vec<TokenAndRange<'_>>)> {
    let options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..ParseOptions::default()
    };
    let parsed = jsonc_parser::parse_to_ast(
        text,
        &CollectOptions { tokens: true, ..CollectOptions::default() },
        &options,
    );
    let parsed = parsed.map_err(|error| {
        Error::invalid(error.kind().to_string())
            .with_context(format!("line {}", error.line_display()))
    })?;
    Ok((parsed.value, parsed.tokens.unwrap_or_default()))
}

/// Of two properties with one name, the last counts.
fn property(object: &Object<'_>, key: &str) -> Option<usize> {
    object.properties.iter().rposition(|property| property.name.as_str() == key)
}

fn comma_after(tokens: &[TokenAndRange<'_>], offset: usize) -> Option<usize> {
    let following = &tokens[tokens.partition_point(|token| token.range.start < offset)..];
    let next = following
        .iter()
        .find(|next| !matches!(next.token, Token::CommentLine(_) | Token::CommentBlock(_)))?;
    (next.token == Token::Comma).then_some(next.range.start)
}

fn pretty(value: &Value, unit: &str) -> Result<String> {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(
        &mut bytes,
        PrettyFormatter::with_indent(unit.as_bytes()),
    ))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The text from the start of the line that holds `offset`.
fn line_at(text: &str, offset: usize) -> &str {
    &text[text[..offset].rfind('\n').map_or(0, |newline| newline + 1)..]
}

fn indent(line: &str) -> &str {
    &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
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

        /// Wherever space and comments stand, an edit has just its effect, and keeps the comments.
        #[test]
        fn any_layout_is_edited_rightly(
            gaps in prop::collection::vec("| |\n  |/\\*c,\\*/| //c,\n", 8),
            comma in ",?",
            key in "[a-d]",
        ) {
            let parts = ["{", "\"a\": 1", ",", "\"b\": {}", ",", "\"c\": \"é\"", &comma, "}"];
            let text: String = parts.iter().zip(&gaps).flat_map(|(part, gap)| [*part, gap]).collect();
            let (mut without, mut with) = (
                json!({"a": 1, "b": {}, "c": "é"}),
                json!({"a": 1, "b": {}, "c": "é"}),
            );
            without.as_object_mut().unwrap().remove(&key);
            with[&key] = json!({"x": 1});
            for (edited, expected) in [
                (remove(&text, &[&key]), without),
                (set(&text, &[&key], &with[&key]), with.clone()),
            ] {
                let edited = edited.unwrap();
                prop_assert_eq!(parse(&edited), Ok(Some(expected)), "{}", edited);
                prop_assert_eq!(edited.matches("c,").count(), text.matches("c,").count());
            }
        }
    }
}
