//! YAML as a tree that knows its lines, and whose scalars are the text that was typed.
//!
//! So `no`, `1.10` and a date stay what their author meant, and the reader decides what is a number.

use std::fmt;
use std::ops::Range;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    pub line: usize,
    /// The bytes of the source that spell a scalar.
    pub span: Range<usize>,
    pub value: Value,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<MapEntry>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct MapEntry {
    pub key: String,
    pub line: usize,
    pub node: Node,
}

/// It never quotes the source, which may hold a secret.
#[derive(Debug)]
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
}

/// The library's budgets bound depth and aliases. It also refuses a key that occurs twice.
pub fn parse(source: &str) -> Result<Node, SyntaxError> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    match serde_saphyr::from_str_with_options(source, options) {
        Ok(parsed) => Ok(Node::of(parsed, source)),
        Err(error) => Err(SyntaxError {
            line: error.location().map_or(1, |location| location.line() as usize),
            message: error.render_with_formatter(&UserMessageFormatter),
        }),
    }
}

/// `text` as a scalar on one line, quoted if it has to be.
pub fn quote_scalar(text: &str) -> String {
    let is_plain = text.starts_with(char::is_alphabetic)
        && text.ends_with(char::is_alphanumeric)
        && text.chars().all(|c| c.is_alphanumeric() || " _-".contains(c))
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

impl Node {
    fn of(parsed: Spanned<Parsed>, source: &str) -> Self {
        let (line, span) = (parsed.defined.line() as usize, span_of(&parsed));
        let entry = |(key, value): (Spanned<Parsed>, _)| MapEntry {
            line: key.defined.line() as usize,
            key: match key.value {
                Parsed::Text(text) => text,
                _ => source.get(span_of(&key)).unwrap_or_default().to_owned(),
            },
            node: Self::of(value, source),
        };
        let value = match parsed.value {
            Parsed::Null => Value::Null,
            Parsed::Text(text) => Value::Text(text),
            Parsed::Typed => Value::Text(source.get(span.clone()).unwrap_or_default().to_owned()),
            Parsed::List(items) => {
                Value::List(items.into_iter().map(|item| Self::of(item, source)).collect())
            }
            Parsed::Map(entries) => Value::Map(entries.into_iter().map(entry).collect()),
        };
        Self { line, span, value }
    }

    pub fn text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    pub fn entries(&self) -> &[MapEntry] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    /// Any value as text for a reader: lists with dashes, maps with their keys.
    pub fn to_outline(&self) -> String {
        let below = |node: &Self| node.to_outline().replace('\n', "\n  ");
        let lines: Vec<_> = match &self.value {
            Value::Null => Vec::new(),
            Value::Text(text) => return text.trim().to_owned(),
            Value::List(items) => {
                let items = items.iter().map(below).filter(|item| !item.is_empty());
                items.map(|item| format!("- {item}")).collect()
            }
            Value::Map(entries) => {
                let line = |MapEntry { key, node, .. }: &MapEntry| {
                    format!("{key}:{}{}", node.text().map_or("\n  ", |_| " "), below(node))
                };
                entries.iter().map(line).collect()
            }
        };
        lines.join("\n")
    }
}

fn span_of(parsed: &Spanned<Parsed>) -> Range<usize> {
    let span = parsed.defined.span();
    let start = span.byte_offset().unwrap_or_default() as usize;
    start..start + span.byte_len().unwrap_or_default() as usize
}

enum Parsed {
    Null,
    Text(String),
    /// What YAML takes for a number or a boolean.
    Typed,
    List(Vec<Spanned<Parsed>>),
    Map(Vec<(Spanned<Parsed>, Spanned<Parsed>)>),
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Parsed;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a map")
    }

    fn visit_unit<E>(self) -> Result<Parsed, E> {
        Ok(Parsed::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Parsed, E> {
        Ok(Parsed::Text(text.to_owned()))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Parsed, E> {
        Ok(Parsed::Typed)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Parsed, E> {
        Ok(Parsed::Typed)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Parsed, E> {
        Ok(Parsed::Typed)
    }

    fn visit_i128<E>(self, _: i128) -> Result<Parsed, E> {
        Ok(Parsed::Typed)
    }

    fn visit_u128<E>(self, _: u128) -> Result<Parsed, E> {
        Ok(Parsed::Typed)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Parsed, E> {
        Ok(Parsed::Typed)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Parsed, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Parsed::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Parsed, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Parsed::Map)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn scalars_are_what_was_typed() {
        let source = "é: &n 1.10\nno: [yes, 010, 2026-01-02, 1e999, *n, \
                      99999999999999999999999]\n404: ~\nTrue: {<<: {a: Off}}";
        assert_eq!(
            parse(source).unwrap().to_outline(),
            "é: 1.10\nno:\n  - yes\n  - 010\n  - 2026-01-02\n  - 1e999\n  - 1.10\n  - \
             99999999999999999999999\n404:\n  \nTrue:\n  a: Off"
        );
        assert_eq!(parse("# nothing\n").unwrap().value, Value::Null);
    }

    #[test]
    fn bombs_are_refused() {
        let level = |n| format!("a{}: &a{} [{}]\n", n + 1, n + 1, format!("*a{n},").repeat(9));
        let laughs: String = (0..12).map(level).collect();
        assert!(parse(&format!("a0: &a0 x\n{laughs}")).is_err());
        let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(1000));
        assert!(parse(&wide).is_err());
        assert!(parse(&"[".repeat(100_000)).is_err());
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_scalar_is_read_back(text in "null|[a-z1 :#'\"\\\\é\n-]{0,8}") {
            let read = parse(&format!("{}: {}", quote_scalar(&text), quote_scalar(&text))).unwrap();
            prop_assert_eq!(
                (&*read.entries()[0].key, read.entries()[0].node.text()),
                (&*text, Some(&*text)),
            );
        }
    }
}
