//! Reduces a JSON Schema to a small subset, and validates values against that subset.
//!
//! A keyword outside the subset is dropped and allows any value. The API itself has to enforce such
//! a keyword.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::MAX_SHOWN_SCHEMA_BYTES;
use crate::model::text;

/// The maximum number of levels of nesting that are kept in a schema.
pub const MAX_DEPTH: usize = 6;
/// The maximum number of subschemas in a compacted schema. References can expand a small document
/// enormously, so each schema is cut to a depth at which it stays within this number.
const MAX_SUBSCHEMAS: usize = 400;
/// The maximum number of choices in an `enum` that is kept.
const MAX_ENUM_CHOICES: usize = 100;
/// A string has to be shorter than this to be kept as a default, a format or an `enum` choice.
const LONG_STRING_BYTES: usize = 200;
const MAX_DESCRIPTION_CHARS: usize = 120;
/// The number of outer levels of a schema whose descriptions are always kept.
const ALWAYS_DESCRIBED_LEVELS: usize = 2;
/// The maximum number of steps in a chain of references. It stops a cycle of references.
const MAX_REF_HOPS: usize = 16;
/// The keywords that combine several subschemas in a compacted schema.
const COMBINATORS: [&str; 2] = ["allOf", "anyOf"];

/// Follows `$ref` from `value` until it reaches a value that is not a reference, and returns that.
///
/// Returns `None` if a reference points outside `document` or to nothing, or if the chain is too
/// long.
pub fn resolve_ref<'a>(document: &'a Value, mut value: &'a Value) -> Option<&'a Value> {
    for _ in 0..MAX_REF_HOPS {
        let Some(reference) = value["$ref"].as_str() else { return Some(value) };
        let fragment = reference.strip_prefix('#')?;
        let pointer = percent_decode_str(fragment).decode_utf8_lossy();
        value = document.pointer(&pointer)?;
    }
    None
}

/// Returns the items of `value`, or no items if it is not an array.
pub fn array_items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        _ => &[],
    }
}

/// Returns a copy of `schema` with its references resolved and only the supported keywords. If the
/// copy would have too many subschemas, it is made again with fewer levels.
pub fn compact(document: &Value, schema: &Value) -> Value {
    for depth in [MAX_DEPTH, 3, 2, 1, 0] {
        let mut compactor = Compactor {
            document,
            subschemas_left: MAX_SUBSCHEMAS,
            description_bytes: 0,
            ancestors: Vec::new(),
        };
        if let Some(compacted) = compactor.compact(schema, depth) {
            return compacted;
        }
    }
    json!({})
}

/// The state of one attempt to compact a schema to a given depth.
struct Compactor<'a> {
    document: &'a Value,
    /// The number of subschemas that may still be visited before the attempt fails.
    subschemas_left: usize,
    /// The total size of the descriptions that have been kept so far.
    description_bytes: usize,
    /// The schemas that enclose the current one, outermost first.
    ancestors: Vec<&'a Value>,
}

impl<'a> Compactor<'a> {
    /// Compacts `schema` and `depth` levels below it. Returns `None` if there are too many
    /// subschemas.
    fn compact(&mut self, schema: &'a Value, depth: usize) -> Option<Value> {
        self.subschemas_left = self.subschemas_left.checked_sub(1)?;
        let is_nullable = has_flag(self.document, schema, "nullable");
        let Some(schema) = resolve_ref(self.document, schema).filter(|schema| schema.is_object())
        else {
            return Some(json!({}));
        };

        let mut compacted = Map::new();
        copy_type(schema, is_nullable, &mut compacted);
        for keyword in ["format", "default", "minimum", "maximum"] {
            if is_short_scalar(&schema[keyword]) {
                compacted.insert(keyword.to_owned(), schema[keyword].clone());
            }
        }
        if let Some(choices) = enum_choices(schema) {
            compacted.insert("enum".to_owned(), choices.into());
        }
        self.copy_description(schema, &mut compacted);

        // A schema that contains itself is expanded only once.
        if depth > 0 && !self.is_ancestor(schema) {
            self.ancestors.push(schema);
            self.copy_subschemas(schema, depth - 1, &mut compacted)?;
            self.ancestors.pop();
        }
        Some(compacted.into())
    }

    fn is_ancestor(&self, schema: &Value) -> bool {
        self.ancestors.iter().any(|ancestor| std::ptr::eq(*ancestor, schema))
    }

    /// Adds a shortened description to `compacted`. A deeply nested description is kept only while
    /// the descriptions so far total less than [`MAX_SHOWN_SCHEMA_BYTES`].
    fn copy_description(&mut self, schema: &Value, compacted: &mut Map<String, Value>) {
        let should_keep = self.ancestors.len() < ALWAYS_DESCRIBED_LEVELS
            || self.description_bytes < MAX_SHOWN_SCHEMA_BYTES;
        if should_keep && let Some(text) = schema["description"].as_str() {
            let description = short_description(text);
            self.description_bytes += description.len();
            compacted.insert("description".to_owned(), description.into());
        }
    }

    /// Compacts the schemas that are nested in `schema`, and adds them to `compacted`. Returns
    /// `None` if there are too many subschemas.
    fn copy_subschemas(
        &mut self,
        schema: &'a Value,
        depth: usize,
        compacted: &mut Map<String, Value>,
    ) -> Option<()> {
        if let Some(properties) = schema["properties"].as_object() {
            let properties = self.compact_writable_properties(properties, depth)?;
            // A required property that is not among these may be declared in another schema, and
            // may be read-only there. It is therefore not required here.
            let required: Vec<Value> = array_items(&schema["required"])
                .iter()
                .filter(|name| name.as_str().is_some_and(|name| properties.contains_key(name)))
                .cloned()
                .collect();
            if !required.is_empty() {
                compacted.insert("required".to_owned(), required.into());
            }
            compacted.insert("properties".to_owned(), properties.into());
        }
        if schema["items"].is_object() {
            compacted.insert("items".to_owned(), self.compact(&schema["items"], depth)?);
        }
        // In real documents the alternatives of a `oneOf` often overlap, so it is treated as an
        // `anyOf`, which needs only one of them to match.
        for (keyword, stored_as) in [("allOf", "allOf"), ("anyOf", "anyOf"), ("oneOf", "anyOf")] {
            let mut subschemas = Vec::new();
            for subschema in array_items(&schema[keyword]) {
                subschemas.push(self.compact(subschema, depth)?);
            }
            if !subschemas.is_empty() {
                compacted.insert(stored_as.to_owned(), subschemas.into());
            }
        }
        Some(())
    }

    /// Compacts the properties that a request may set, which are those that are not read-only.
    /// Returns `None` if there are too many subschemas.
    fn compact_writable_properties(
        &mut self,
        properties: &'a Map<String, Value>,
        depth: usize,
    ) -> Option<Map<String, Value>> {
        let mut writable = Map::new();
        for (name, property) in properties {
            if !has_flag(self.document, property, "readOnly") {
                writable.insert(name.clone(), self.compact(property, depth)?);
            }
        }
        Some(writable)
    }
}

/// Adds the schema's `type` to `compacted`. A nullable schema with a single type gets `null` as a
/// second type, and one with no type keeps the `nullable` flag.
fn copy_type(schema: &Value, is_nullable: bool, compacted: &mut Map<String, Value>) {
    let declared_type = &schema["type"];
    if declared_type.is_string() && is_nullable {
        compacted.insert("type".to_owned(), json!([declared_type, "null"]));
    } else if declared_type.is_string() || declared_type.is_array() {
        compacted.insert("type".to_owned(), declared_type.clone());
    } else if is_nullable {
        compacted.insert("nullable".to_owned(), true.into());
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

/// Returns whether a boolean keyword such as `readOnly` is true for `schema` or for a member of its
/// `allOf`. The keyword may be next to a `$ref`, or in the schema that the `$ref` points to.
fn has_flag(document: &Value, schema: &Value, flag: &str) -> bool {
    let sets_flag = |candidate: &Value| {
        candidate[flag] == true
            || resolve_ref(document, candidate).is_some_and(|target| target[flag] == true)
    };
    array_items(&schema["allOf"]).iter().any(sets_flag) || sets_flag(schema)
}

/// Returns whether a compacted schema declares the property `field`, either directly or in one of
/// the subschemas that it combines.
pub fn has_field(schema: &Value, field: &str) -> bool {
    if schema["properties"].get(field).is_some() {
        return true;
    }
    COMBINATORS
        .iter()
        .flat_map(|keyword| array_items(&schema[keyword]))
        .any(|subschema| has_field(subschema, field))
}

/// Shortens a description to one line of at most [`MAX_DESCRIPTION_CHARS`].
pub fn short_description(text: &str) -> String {
    text::one_line(&text::truncate(text.trim(), MAX_DESCRIPTION_CHARS))
}

/// Returns a copy of a compacted schema that has at most `depth` levels of subschemas.
pub fn prune_to_depth(schema: &Value, depth: usize) -> Value {
    let mut kept = Map::new();
    if let Some(keywords) = schema.as_object() {
        for (keyword, value) in keywords {
            if let Some(value) = prune_keyword(keyword, value, depth) {
                kept.insert(keyword.clone(), value);
            }
        }
    }
    Value::Object(kept)
}

/// Returns the value of one keyword cut to `depth` levels, or `None` if the keyword is left out.
fn prune_keyword(keyword: &str, value: &Value, depth: usize) -> Option<Value> {
    let prune_subschema = |subschema: &Value| prune_to_depth(subschema, depth - 1);
    match keyword {
        "properties" | "items" | "allOf" | "anyOf" | "required" | "description" if depth == 0 => {
            None
        }
        "properties" => {
            let properties = value
                .as_object()?
                .iter()
                .map(|(name, property)| (name.clone(), prune_subschema(property)));
            Some(Value::Object(properties.collect()))
        }
        "items" => Some(prune_subschema(value)),
        _ if COMBINATORS.contains(&keyword) => {
            let subschemas = value.as_array()?.iter().map(prune_subschema);
            Some(Value::Array(subschemas.collect()))
        }
        _ => Some(value.clone()),
    }
}

/// Validates `value` against a compacted schema. The error describes the first problem, and refers
/// to the value as `name`.
pub fn validate(schema: &Value, value: &Value, name: &str) -> Result<(), String> {
    let types = allowed_types(schema);
    if value.is_null() && (schema["nullable"] == true || types.contains(&"null")) {
        return Ok(());
    }
    if !types.is_empty() && !types.iter().any(|type_name| has_type(value, type_name)) {
        return Err(format!("`{name}` has to be of type {}", types.join(" or ")));
    }
    let choices = array_items(&schema["enum"]);
    if !choices.is_empty() && !choices.iter().any(|choice| matches_choice(value, choice)) {
        return Err(format!("`{name}` has to be one of {}", schema["enum"]));
    }
    if let Some(limit) = violated_bound(schema, value) {
        return Err(format!("`{name}` cannot go past {limit}"));
    }
    if let Some(fields) = value.as_object() {
        validate_fields(schema, fields, name)?;
    }
    for (index, item) in array_items(value).iter().enumerate() {
        validate(&schema["items"], item, &format!("{name}[{index}]"))?;
    }
    for subschema in array_items(&schema["allOf"]) {
        validate(subschema, value, name)?;
    }
    validate_any_of(array_items(&schema["anyOf"]), value, name)
}

/// Returns the names in the schema's `type`, which is either one name or a list of them.
fn allowed_types(schema: &Value) -> Vec<&str> {
    match &schema["type"] {
        Value::String(type_name) => vec![type_name.as_str()],
        Value::Array(type_names) => type_names.iter().filter_map(Value::as_str).collect(),
        _ => Vec::new(),
    }
}

/// Returns whether `value` is of the named type. A type name that is not known allows any value.
fn has_type(value: &Value, type_name: &str) -> bool {
    match type_name {
        "string" => value.is_string(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "number" => value.is_number(),
        "boolean" => value.is_boolean(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        "null" => value.is_null(),
        _ => true,
    }
}

/// Returns whether `value` equals one choice of an `enum`.
///
/// In YAML, a choice that is meant as a string is often written as a number. A string therefore
/// also matches a choice that has the same spelling or the same numeric value.
fn matches_choice(value: &Value, choice: &Value) -> bool {
    choice == value
        || value.as_str() == Some(&choice.to_string())
        || numeric_value(choice).is_some_and(|number| numeric_value(value) == Some(number))
}

/// Returns the value of a number, or of a string that holds a number.
fn numeric_value(value: &Value) -> Option<f64> {
    match value {
        Value::String(text) => text.parse().ok(),
        _ => value.as_f64(),
    }
}

/// Returns the schema's `minimum` or `maximum` if `value` is a number that lies beyond it.
fn violated_bound(schema: &Value, value: &Value) -> Option<f64> {
    let number = value.as_f64()?;
    if let Some(minimum) = schema["minimum"].as_f64()
        && number < minimum
    {
        return Some(minimum);
    }
    if let Some(maximum) = schema["maximum"].as_f64()
        && number > maximum
    {
        return Some(maximum);
    }
    None
}

/// Checks that an object has every required field, and validates each field that it has.
fn validate_fields(schema: &Value, fields: &Map<String, Value>, name: &str) -> Result<(), String> {
    for required in array_items(&schema["required"]).iter().filter_map(Value::as_str) {
        if !fields.contains_key(required) {
            return Err(format!("`{name}.{required}` is missing"));
        }
    }
    for (field, value) in fields {
        validate(&schema["properties"][field], value, &format!("{name}.{field}"))?;
    }
    Ok(())
}

/// Checks that `value` matches at least one of `alternatives`, unless there are none. If it matches
/// none of them, the first alternative's error is returned.
fn validate_any_of(alternatives: &[Value], value: &Value, name: &str) -> Result<(), String> {
    let Some((first, others)) = alternatives.split_first() else {
        return Ok(());
    };
    if others.iter().any(|alternative| validate(alternative, value, name).is_ok()) {
        return Ok(());
    }
    validate(first, value, name)
}
