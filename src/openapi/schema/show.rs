//! Writes out a schema for a reader, with its references filled in, within a given size.

use serde_json::{Map, Value};

use super::{COMBINATORS, Definitions, FILE_FIELD, array_items};
use crate::model::text;

/// The keyword that marks a schema of which a part was left out.
const CUT_MARK: &str = "cut";
/// The amounts of detail that are tried, from the most to the least. Each is the number of levels of
/// fields that are shown, and the number of those that keep their descriptions.
const DETAIL_LEVELS: [(usize, usize); 13] = [
    (16, 16),
    (8, 8),
    (8, 4),
    (6, 3),
    (5, 3),
    (5, 2),
    (4, 2),
    (3, 2),
    (2, 2),
    (2, 1),
    (2, 0),
    (1, 1),
    (1, 0),
];
/// A description may take this share of the whole size, but always [`MIN_DESCRIPTION_CHARS`].
const DESCRIPTIONS_PER_SCHEMA: usize = 100;
const MIN_DESCRIPTION_CHARS: usize = 100;
/// An `enum` may take this share of the whole size.
const ENUMS_PER_SCHEMA: usize = 16;
/// The maximum nesting of schemas, which also counts lists and combinations.
const MAX_NESTING: usize = 40;
/// The size of the quotes, colon, comma and brackets around one keyword or field.
const PUNCTUATION_BYTES: usize = 6;

/// A schema with no references.
pub struct ShownSchema {
    pub schema: Value,
    /// Whether a part was left out. Each such part has `"cut": true`.
    pub is_cut: bool,
}

impl Definitions {
    /// Returns `schema` in as much detail as fits in `max_bytes` of JSON.
    pub fn show(&self, schema: &Value, max_bytes: usize) -> ShownSchema {
        for (field_levels, described_levels) in DETAIL_LEVELS {
            let mut writer = Writer {
                definitions: self,
                field_levels,
                described_levels,
                max_bytes,
                bytes_left: max_bytes,
                ancestors: Vec::new(),
                is_cut: false,
            };
            if let Some(schema) = writer.write(schema, 0) {
                return ShownSchema { schema, is_cut: writer.is_cut };
            }
        }
        ShownSchema { schema: serde_json::json!({CUT_MARK: true}), is_cut: true }
    }
}

/// One attempt to write out a schema. Its methods return `None` once the size is used up.
struct Writer<'a> {
    definitions: &'a Definitions,
    field_levels: usize,
    described_levels: usize,
    max_bytes: usize,
    bytes_left: usize,
    /// The schemas that enclose the current one, outermost first.
    ancestors: Vec<&'a Value>,
    is_cut: bool,
}

impl<'a> Writer<'a> {
    /// Writes a schema that is nested in `level` levels of fields.
    fn write(&mut self, reference: &'a Value, level: usize) -> Option<Value> {
        self.spend(PUNCTUATION_BYTES)?;
        let schema = self.definitions.resolve(reference);
        let mut shown = Map::new();
        // A keyword beside a `$ref` takes the place of the definition's.
        self.write_own_keywords(schema, level, &mut shown)?;
        if !std::ptr::eq(reference, schema) {
            self.write_own_keywords(reference, level, &mut shown)?;
        }

        // A schema that contains itself is written only once.
        let is_repeated = self.ancestors.iter().any(|ancestor| std::ptr::eq(*ancestor, schema));
        let is_missing = schema.is_null();
        if is_missing || is_repeated || self.ancestors.len() >= MAX_NESTING {
            self.mark_as_cut(&mut shown)?;
        } else {
            self.ancestors.push(schema);
            self.write_fields(schema, level, &mut shown)?;
            self.write_other_subschemas(schema, level, &mut shown)?;
            self.ancestors.pop();
        }
        Some(shown.into())
    }

    fn write_own_keywords(
        &mut self,
        schema: &Value,
        level: usize,
        shown: &mut Map<String, Value>,
    ) -> Option<()> {
        let is_described = level <= self.described_levels;
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            match keyword.as_str() {
                "$ref" | "readOnly" => {}
                "properties" | "required" | "items" | "additionalProperties" => {}
                keyword if COMBINATORS.contains(&keyword) => {}
                "description" | "example" if !is_described => {}
                "description" => {
                    let max_chars =
                        MIN_DESCRIPTION_CHARS.max(self.max_bytes / DESCRIPTIONS_PER_SCHEMA);
                    let description = text::truncate(value.as_str().unwrap_or_default(), max_chars);
                    self.add(shown, keyword, description.into())?;
                }
                "enum" if level > 0 && value.to_string().len() > self.max_enum_bytes() => {
                    self.mark_as_cut(shown)?;
                }
                "format" if value == "binary" => {
                    let format = format!("binary: text, or {{\"{FILE_FIELD}\": PATH}}");
                    self.add(shown, keyword, format.into())?;
                }
                _ => self.add(shown, keyword, value.clone())?,
            }
        }
        Some(())
    }

    /// Writes the fields that a request may set, which are those that are not read-only.
    fn write_fields(
        &mut self,
        schema: &'a Value,
        level: usize,
        shown: &mut Map<String, Value>,
    ) -> Option<()> {
        let definitions = self.definitions;
        let is_writable = |field: &Value| !definitions.has_flag(field, "readOnly");
        if let Some(properties) = schema["properties"].as_object() {
            if level >= self.field_levels && !properties.is_empty() {
                return self.mark_as_cut(shown);
            }
            self.spend("properties".len() + PUNCTUATION_BYTES)?;
            let mut fields = Map::new();
            for (name, field) in properties.iter().filter(|(_, field)| is_writable(field)) {
                self.spend(Value::from(name.as_str()).to_string().len())?;
                fields.insert(name.clone(), self.write(field, level + 1)?);
            }
            shown.insert("properties".to_owned(), fields.into());
        }
        if let Some(required) = schema["required"].as_array() {
            let names = required.iter().filter_map(Value::as_str);
            let names = names.filter(|name| is_writable(&schema["properties"][name]));
            self.add(shown, "required", names.collect())?;
        }
        Some(())
    }

    fn write_other_subschemas(
        &mut self,
        schema: &'a Value,
        level: usize,
        shown: &mut Map<String, Value>,
    ) -> Option<()> {
        for keyword in ["items", "additionalProperties"] {
            if let Some(subschema) = schema.get(keyword) {
                self.spend(keyword.len() + PUNCTUATION_BYTES)?;
                shown.insert(keyword.to_owned(), self.write(subschema, level)?);
            }
        }
        for keyword in COMBINATORS.into_iter().filter(|keyword| schema[keyword].is_array()) {
            self.spend(keyword.len() + PUNCTUATION_BYTES)?;
            let subschemas = array_items(&schema[keyword]).iter();
            let written: Option<Value> = subschemas.map(|one| self.write(one, level)).collect();
            shown.insert(keyword.to_owned(), written?);
        }
        Some(())
    }

    fn max_enum_bytes(&self) -> usize {
        self.max_bytes / ENUMS_PER_SCHEMA
    }

    fn mark_as_cut(&mut self, shown: &mut Map<String, Value>) -> Option<()> {
        self.is_cut = true;
        self.add(shown, CUT_MARK, true.into())
    }

    fn add(&mut self, shown: &mut Map<String, Value>, keyword: &str, value: Value) -> Option<()> {
        self.spend(keyword.len() + value.to_string().len() + PUNCTUATION_BYTES)?;
        shown.insert(keyword.to_owned(), value);
        Some(())
    }

    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.bytes_left = self.bytes_left.checked_sub(bytes)?;
        Some(())
    }
}
