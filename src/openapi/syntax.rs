//! Parses the text of an OpenAPI document, in JSON or YAML, into a JSON value.
//!
//! YAML is parsed leniently, so that one unusual scalar in an example does not make the whole API
//! unusable.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::model::limits;

/// Parses `source` as JSON if it starts with `{`, and as YAML otherwise.
pub fn parse(source: &str) -> Result<Value> {
    let syntax_error = |cause: String| Error::invalid(cause).hint("correct the document");
    if source.trim_start().starts_with('{') {
        return serde_json::from_str(source).map_err(|error| syntax_error(error.to_string()));
    }

    // The parser's budget is scaled to the largest document that is accepted. It allows one parser
    // event for every 4 bytes of that document, and one node for every 8.
    let max_document_bytes = limits::OPENAPI_BYTES.max;
    let max_events = max_document_bytes / 4;
    let max_nodes = max_document_bytes / 8;
    let options = serde_saphyr::options! {
        with_snippet: false,
        strict_booleans: true,
        null_as_string: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! {
            max_events: max_events,
            max_nodes: max_nodes,
            enforce_alias_anchor_ratio: false,
        },
    };
    let LenientValue(document) = serde_saphyr::from_str_with_options(source, options)
        .map_err(|error| syntax_error(error.to_string()))?;
    Ok(document)
}

/// A JSON value that, unlike [`Value`] itself, can be deserialized from an integer of any size.
/// An integer that does not fit in 64 bits becomes a float.
struct LenientValue(Value);

impl<'de> Deserialize<'de> for LenientValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LenientVisitor).map(Self)
    }
}

struct LenientVisitor;

impl<'de> Visitor<'de> for LenientVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("YAML")
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::from(flag))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::from(text))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::from(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::from(number))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::from(number))
    }

    fn visit_i128<E>(self, number: i128) -> Result<Value, E> {
        Ok(Value::from(number as f64))
    }

    fn visit_u128<E>(self, number: u128) -> Result<Value, E> {
        Ok(Value::from(number as f64))
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(LenientValue(item)) = access.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, LenientValue(value))) = access.next_entry()? {
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}
