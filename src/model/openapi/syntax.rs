//! The text of a document, as JSON. No odd scalar in an example may cost the user the whole API.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::model::limits;

pub fn parse(source: &str) -> Result<Value> {
    let unreadable = |cause: String| Error::invalid(cause).hint("correct the document");
    if source.trim_start().starts_with('{') {
        return serde_json::from_str(source).map_err(|error| unreadable(error.to_string()));
    }
    let most = limits::OPENAPI_BYTES.max;
    let options = serde_saphyr::options! {
        with_snippet: false,
        strict_booleans: true,
        null_as_string: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! {
            max_events: most / 4,
            max_nodes: most / 8,
            enforce_alias_anchor_ratio: false,
        },
    };
    let Lenient(document) = serde_saphyr::from_str_with_options(source, options)
        .map_err(|error| unreadable(error.to_string()))?;
    Ok(document)
}

/// Unlike a [`Value`], it takes an integer of any size.
struct Lenient(Value);

impl<'de> Deserialize<'de> for Lenient {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

macro_rules! scalars {
    ($($visit:ident($kind:ty) as $json:ty),*) => {$(
        fn $visit<E>(self, scalar: $kind) -> Result<Value, E> {
            Ok((scalar as $json).into())
        }
    )*};
}

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("YAML")
    }

    scalars! {
        visit_bool(bool) as bool,
        visit_str(&str) as &str,
        visit_i64(i64) as i64,
        visit_u64(u64) as u64,
        visit_f64(f64) as f64,
        visit_i128(i128) as f64,
        visit_u128(u128) as f64
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Lenient(item)) = access.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Lenient(value))) = access.next_entry()? {
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}
