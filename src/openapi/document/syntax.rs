//! Turns the text of an OpenAPI document, in JSON or YAML, into JSON text.
//!
//! No tree of the whole document is built, because that takes many times the memory of the text.
//! YAML is read leniently, so that one unusual scalar in an example does not make the API unusable.

use std::fmt;

use serde::Serialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::error::{Error, Result};
use crate::model::limits;

/// Returns `source` if it is JSON, and otherwise converts it from YAML.
pub fn to_json(source: String) -> Result<String> {
    let syntax_error = |cause: String| Error::invalid(cause).hint("correct the document");
    // YAML can start with a brace too, but then hardly with a quoted key.
    let after_brace = source.trim_start().strip_prefix('{');
    if after_brace.is_some_and(|rest| rest.trim_start().starts_with('"')) {
        return match serde_json::from_str::<IgnoredAny>(&source) {
            Ok(_) => Ok(source),
            Err(error) => Err(syntax_error(error.to_string())),
        };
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
    let mut json = Vec::new();
    let result = serde_saphyr::with_deserializer_from_str_with_options(&source, options, |yaml| {
        JsonWriter(&mut json).deserialize(yaml)
    });
    limits::OPENAPI_EXPANDED_BYTES.check(json.len())?;
    result.map_err(|error| syntax_error(error.to_string()))?;
    String::from_utf8(json).map_err(|error| syntax_error(error.to_string()))
}

/// Appends each value that is deserialized to a JSON text.
struct JsonWriter<'a>(&'a mut Vec<u8>);

impl JsonWriter<'_> {
    fn write<E: de::Error>(self, scalar: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut *self.0, &scalar).map_err(E::custom)?;
        // Aliases can make a small document enormous.
        limits::OPENAPI_EXPANDED_BYTES.check(self.0.len()).map_err(E::custom)
    }

    /// Ends a list or an object, in which each item has been followed by a comma.
    fn close(self, bracket: u8) {
        self.0.pop_if(|byte| *byte == b',');
        self.0.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for JsonWriter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for JsonWriter<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("YAML")
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<(), E> {
        self.write(flag)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.write(text)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.write(number)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.write(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.write(number)
    }

    fn visit_i128<E: de::Error>(self, number: i128) -> Result<(), E> {
        self.write(number)
    }

    fn visit_u128<E: de::Error>(self, number: u128) -> Result<(), E> {
        self.write(number)
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.write(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.0.push(b'[');
        while items.next_element_seed(JsonWriter(self.0))?.is_some() {
            self.0.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        self.0.push(b'{');
        while let Some(key) = fields.next_key::<String>()? {
            JsonWriter(self.0).write::<A::Error>(key)?;
            self.0.push(b':');
            fields.next_value_seed(JsonWriter(self.0))?;
            self.0.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}
