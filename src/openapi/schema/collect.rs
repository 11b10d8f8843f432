//! Reduces a document's schemas to the keywords that matter for a request.
//!
//! Any other keyword is dropped and allows any value. The API itself has to enforce it.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{COMBINATORS, StoredDefinitions, array_items};
use crate::model::text;

/// The keywords that are kept if their value is a boolean, a number or a short string.
const SCALAR_KEYWORDS: [&str; 15] = [
    "format",
    "default",
    "example",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
];
/// The keywords that are kept if they are true.
const FLAGS: [&str; 4] = ["nullable", "readOnly", "deprecated", "uniqueItems"];
/// The maximum number of choices in an `enum` that is kept.
const MAX_ENUM_CHOICES: usize = 1000;
/// A string has to be shorter than this to be kept as a default, a pattern or an `enum` choice.
const LONG_STRING_BYTES: usize = 400;
const MAX_DESCRIPTION_CHARS: usize = 1000;
/// The size above which an input's schema becomes a definition, so that operations stay small.
const MAX_INLINE_BYTES: usize = 400;

/// Gathers the definitions that an API's inputs need.
#[derive(Default)]
pub struct SchemaCollector {
    definitions: StoredDefinitions,
    /// The name of the definition for each reference of the document that has been seen.
    names: HashMap<String, String>,
    /// The references whose schemas have not been read yet, each with the name of its definition.
    pending: Vec<(String, String)>,
    stored_bytes: usize,
}

impl SchemaCollector {
    /// Returns the text under which an input's schema is stored.
    pub fn add_input_schema(&mut self, schema: &Value) -> String {
        let json = self.reduce(schema).to_string();
        if json.len() <= MAX_INLINE_BYTES {
            return json;
        }
        let name = text::short_digest([&json]);
        let reference = json!({"$ref": name}).to_string();
        self.store(name, json);
        reference
    }

    /// Returns a reference whose schema is still needed, and the name to give [`Self::define`].
    pub fn next_pending(&mut self) -> Option<(String, String)> {
        self.pending.pop()
    }

    pub fn define(&mut self, name: String, schema: &Value) {
        let json = self.reduce(schema).to_string();
        self.store(name, json);
    }

    /// Returns the total size of the definitions so far.
    pub fn stored_bytes(&self) -> usize {
        self.stored_bytes
    }

    pub fn finish(self) -> StoredDefinitions {
        self.definitions
    }

    fn store(&mut self, name: String, json: String) {
        let size = name.len() + json.len();
        if self.definitions.insert(name, json).is_none() {
            self.stored_bytes += size;
        }
    }

    /// Returns a copy of `schema` with only the keywords that are kept.
    fn reduce(&mut self, schema: &Value) -> Value {
        let mut kept = Map::new();
        if let Some(reference) = schema["$ref"].as_str() {
            kept.insert("$ref".to_owned(), self.name_for(reference).into());
        }
        copy_own_keywords(schema, &mut kept);

        if let Some(properties) = schema["properties"].as_object() {
            let reduced = properties.iter().map(|(name, field)| (name.clone(), self.reduce(field)));
            kept.insert("properties".to_owned(), reduced.collect());
        }
        for keyword in ["items", "additionalProperties"] {
            if schema[keyword].is_object() {
                kept.insert(keyword.to_owned(), self.reduce(&schema[keyword]));
            }
        }
        for keyword in COMBINATORS {
            let subschemas = array_items(&schema[keyword]);
            if !subschemas.is_empty() {
                let reduced = subschemas.iter().map(|subschema| self.reduce(subschema));
                kept.insert(keyword.to_owned(), reduced.collect());
            }
        }
        kept.into()
    }

    /// Returns the name of the definition for a reference. It is a number, because the reference
    /// itself may have a path on this machine.
    fn name_for(&mut self, reference: &str) -> String {
        if let Some(name) = self.names.get(reference) {
            return name.clone();
        }
        let name = self.names.len().to_string();
        self.names.insert(reference.to_owned(), name.clone());
        self.pending.push((reference.to_owned(), name.clone()));
        // What it takes to remember a reference counts too, as a document can have very many.
        self.stored_bytes += 2 * reference.len() + size_of::<[String; 4]>();
        name
    }
}

/// Copies the keywords that hold no schema.
fn copy_own_keywords(schema: &Value, kept: &mut Map<String, Value>) {
    let mut keep = |keyword: &str, value: Value| kept.insert(keyword.to_owned(), value);
    // Swagger 2 has a type for a file, and OpenAPI 3.1 names the file's media type.
    let is_file = schema["type"] == "file"
        || schema["format"] == "binary"
        || (schema["contentMediaType"] == "application/octet-stream"
            && schema["contentEncoding"].is_null());
    if is_file {
        keep("type", "string".into());
        keep("format", "binary".into());
    } else if schema["type"].is_string() || schema["type"].is_array() {
        keep("type", schema["type"].clone());
    }
    if let Some(description) = schema["description"].as_str().filter(|text| !text.is_empty()) {
        let description = text::truncate(description.trim(), MAX_DESCRIPTION_CHARS);
        keep("description", text::one_line(&description).into());
    }
    for keyword in SCALAR_KEYWORDS.into_iter().filter(|name| is_short_scalar(&schema[name])) {
        keep(keyword, schema[keyword].clone());
    }
    for flag in FLAGS.into_iter().filter(|flag| schema[flag] == true) {
        keep(flag, true.into());
    }
    if schema["x-nullable"] == true {
        keep("nullable", true.into());
    }
    if let Some(choices) = enum_choices(schema) {
        keep("enum", choices.into());
    }
    if !array_items(&schema["required"]).is_empty() {
        keep("required", schema["required"].clone());
    }
}

/// Returns the values that the schema's `enum` or `const` allows, if they are small enough to keep.
fn enum_choices(schema: &Value) -> Option<Vec<Value>> {
    if let Some(choices) = schema["enum"].as_array()
        && choices.len() <= MAX_ENUM_CHOICES
        && choices.iter().all(|choice| choice.is_null() || is_short_scalar(choice))
    {
        return Some(choices.clone());
    }
    let constant = &schema["const"];
    is_short_scalar(constant).then(|| vec![constant.clone()])
}

/// Returns whether `value` is a boolean, a number or a short string.
fn is_short_scalar(value: &Value) -> bool {
    match value {
        Value::Bool(_) | Value::Number(_) => true,
        Value::String(text) => text.len() < LONG_STRING_BYTES,
        Value::Null | Value::Array(_) | Value::Object(_) => false,
    }
}
