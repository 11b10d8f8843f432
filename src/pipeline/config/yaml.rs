//! Parses YAML into a tree that keeps line numbers, and keeps each scalar as the text that was
//! typed.
//!
//! Values such as `no`, `1.10` or a date therefore stay what their author meant, and the code that
//! reads the tree decides what is a number.

use std::fmt;
use std::ops::Range;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

/// A YAML value and its position in the source.
#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    /// The number of the line on which the value starts, counting from 1.
    pub line: usize,
    /// The byte range of the value in the source, if the value is a scalar.
    pub span: Range<usize>,
    pub value: Value,
}

/// The content of a [`Node`]. Every scalar other than null is text.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<MapEntry>),
}

/// One key of a map, with its value.
#[derive(Debug, Clone, PartialEq)]
pub struct MapEntry {
    pub key: String,
    /// The number of the line that the key is on.
    pub line: usize,
    pub node: Node,
}

/// An error in the YAML syntax. It includes no snippet of the source, which may contain a secret.
#[derive(Debug)]
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
}

/// Parses a YAML document.
///
/// The YAML library limits the nesting depth and the expansion of aliases. It also rejects a key
/// that occurs twice.
pub fn parse(source: &str) -> Result<Node, SyntaxError> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    match serde_saphyr::from_str_with_options(source, options) {
        Ok(raw) => Ok(Node::from_raw(raw, source)),
        Err(error) => Err(SyntaxError {
            line: error.location().map_or(1, |location| location.line() as usize),
            message: error.render_with_formatter(&UserMessageFormatter),
        }),
    }
}

/// Formats `text` as a YAML scalar on one line, in quotes unless it is certain not to need them.
pub fn quote_scalar(text: &str) -> String {
    let is_safe_unquoted = text.starts_with(char::is_alphabetic)
        && text.ends_with(char::is_alphanumeric)
        && text.chars().all(|c| c.is_alphanumeric() || " _-".contains(c))
        && !text.eq_ignore_ascii_case("null");
    if is_safe_unquoted {
        return text.to_owned();
    }
    // A JSON string is also a double-quoted YAML scalar.
    serde_json::Value::from(text).to_string()
}

impl Node {
    fn from_raw(raw: Spanned<RawValue>, source: &str) -> Self {
        let line = raw.defined.line() as usize;
        let span = byte_range(&raw);
        let value = match raw.value {
            RawValue::Null => Value::Null,
            RawValue::Text(text) => Value::Text(text),
            RawValue::NumberOrBool => Value::Text(source_text(source, span.clone())),
            RawValue::List(items) => {
                Value::List(items.into_iter().map(|item| Self::from_raw(item, source)).collect())
            }
            RawValue::Map(pairs) => {
                let entries =
                    pairs.into_iter().map(|(key, value)| MapEntry::from_raw(key, value, source));
                Value::Map(entries.collect())
            }
        };
        Self { line, span, value }
    }

    /// Returns the text of a scalar, or `None` for null, a list or a map.
    pub fn text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    /// Returns the items of a list, or an empty slice for any other value.
    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    /// Returns the entries of a map, or an empty slice for any other value.
    pub fn entries(&self) -> &[MapEntry] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    /// Formats any value as a readable outline, with a dash before each item of a list and the key
    /// before each value of a map.
    pub fn to_outline(&self) -> String {
        let lines: Vec<_> = match &self.value {
            Value::Null => return String::new(),
            Value::Text(text) => return text.trim().to_owned(),
            Value::List(items) => items
                .iter()
                .map(Self::to_nested_outline)
                .filter(|outline| !outline.is_empty())
                .map(|outline| format!("- {outline}"))
                .collect(),
            Value::Map(entries) => entries.iter().map(MapEntry::to_outline).collect(),
        };
        lines.join("\n")
    }

    /// Returns the outline with every line after the first indented by one level.
    fn to_nested_outline(&self) -> String {
        self.to_outline().replace('\n', "\n  ")
    }
}

impl MapEntry {
    fn from_raw(raw_key: Spanned<RawValue>, raw_value: Spanned<RawValue>, source: &str) -> Self {
        let line = raw_key.defined.line() as usize;
        let key = match raw_key.value {
            RawValue::Text(text) => text,
            _ => source_text(source, byte_range(&raw_key)),
        };
        Self { key, line, node: Node::from_raw(raw_value, source) }
    }

    fn to_outline(&self) -> String {
        let separator = if self.node.text().is_some() { " " } else { "\n  " };
        format!("{}:{separator}{}", self.key, self.node.to_nested_outline())
    }
}

fn byte_range(raw: &Spanned<RawValue>) -> Range<usize> {
    let span = raw.defined.span();
    let start = span.byte_offset().unwrap_or_default() as usize;
    let length = span.byte_len().unwrap_or_default() as usize;
    start..start + length
}

fn source_text(source: &str, range: Range<usize>) -> String {
    source.get(range).unwrap_or_default().to_owned()
}

/// A value as the YAML library delivers it, before it is converted to a [`Node`].
enum RawValue {
    Null,
    Text(String),
    /// A scalar that YAML reads as a number or a boolean. The parsed value is discarded, and the
    /// text is taken from the source instead.
    NumberOrBool,
    List(Vec<Spanned<RawValue>>),
    Map(Vec<(Spanned<RawValue>, Spanned<RawValue>)>),
}

impl<'de> Deserialize<'de> for RawValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawValueVisitor)
    }
}

struct RawValueVisitor;

impl<'de> Visitor<'de> for RawValueVisitor {
    type Value = RawValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a map")
    }

    fn visit_unit<E>(self) -> Result<RawValue, E> {
        Ok(RawValue::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<RawValue, E> {
        Ok(RawValue::Text(text.to_owned()))
    }

    fn visit_bool<E>(self, _: bool) -> Result<RawValue, E> {
        Ok(RawValue::NumberOrBool)
    }

    fn visit_i64<E>(self, _: i64) -> Result<RawValue, E> {
        Ok(RawValue::NumberOrBool)
    }

    fn visit_u64<E>(self, _: u64) -> Result<RawValue, E> {
        Ok(RawValue::NumberOrBool)
    }

    fn visit_i128<E>(self, _: i128) -> Result<RawValue, E> {
        Ok(RawValue::NumberOrBool)
    }

    fn visit_u128<E>(self, _: u128) -> Result<RawValue, E> {
        Ok(RawValue::NumberOrBool)
    }

    fn visit_f64<E>(self, _: f64) -> Result<RawValue, E> {
        Ok(RawValue::NumberOrBool)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<RawValue, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element()? {
            items.push(item);
        }
        Ok(RawValue::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<RawValue, A::Error> {
        let mut pairs = Vec::new();
        while let Some(pair) = access.next_entry()? {
            pairs.push(pair);
        }
        Ok(RawValue::Map(pairs))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn scalars_keep_the_text_that_was_typed() {
        let source = concat!(
            "é: &n 1.10\n",
            "no: [yes, 010, 2026-01-02, 1e999, *n, 99999999999999999999999]\n",
            "404: ~\n",
            "True: {<<: {a: Off}}",
        );
        let expected = concat!(
            "é: 1.10\n",
            "no:\n",
            "  - yes\n",
            "  - 010\n",
            "  - 2026-01-02\n",
            "  - 1e999\n",
            "  - 1.10\n",
            "  - 99999999999999999999999\n",
            "404:\n",
            "  \n",
            "True:\n",
            "  a: Off",
        );
        assert_eq!(parse(source).unwrap().to_outline(), expected);
        assert_eq!(parse("# nothing\n").unwrap().value, Value::Null);
    }

    #[test]
    fn bombs_are_refused() {
        // This is the "billion laughs" attack: each level refers nine times to the one before it.
        let mut nested_aliases = "a0: &a0 x\n".to_owned();
        for level in 1..=12 {
            let references = format!("*a{},", level - 1).repeat(9);
            nested_aliases.push_str(&format!("a{level}: &a{level} [{references}]\n"));
        }
        assert!(parse(&nested_aliases).is_err());

        let large_scalar = "x".repeat(1 << 20);
        let repeated_scalar = format!("a: &a {large_scalar}\nb: [{}]", "*a,".repeat(1000));
        assert!(parse(&repeated_scalar).is_err());

        let deeply_nested = "[".repeat(100_000);
        assert!(parse(&deeply_nested).is_err());
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_quoted_scalar_parses_back_to_the_same_text(text in "null|[a-z1 :#'\"\\\\é\n-]{0,8}") {
            let quoted = quote_scalar(&text);
            let document = parse(&format!("{quoted}: {quoted}")).unwrap();
            let entry = &document.entries()[0];
            prop_assert_eq!(&entry.key, &text);
            prop_assert_eq!(entry.node.text(), Some(text.as_str()));
        }
    }
}
