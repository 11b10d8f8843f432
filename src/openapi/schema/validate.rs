//! Checks the types, choices, ranges and required fields of a value.
//!
//! It is lenient where a full validator would refuse what real APIs take. The API judges the rest.

use serde_json::{Map, Value};

use super::{Definitions, array_items, file_path};
use crate::openapi::operation::to_unquoted_string;

/// The number of schemas that one check applies. Combinations can make that grow exponentially, and
/// whatever is left after this many is accepted.
const MAX_STEPS: usize = 200_000;
/// The maximum nesting of schemas. It stops a schema that combines itself.
const MAX_NESTING: usize = 100;

/// The form in which a value is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notation {
    Json,
    /// The value has only the fields to change, and null removes one.
    MergePatch,
    /// The value becomes the text of a URL, a header or a form, where `7`, `"7"` and `[7]` look alike.
    Text,
}

impl Definitions {
    /// Validates `value`. The error describes the first problem, and refers to the value as `name`.
    pub fn validate(
        &self,
        schema: &Value,
        value: &Value,
        name: &str,
        notation: Notation,
    ) -> Result<(), String> {
        let mut validator =
            Validator { definitions: self, notation, steps_left: MAX_STEPS, nesting: 0 };
        validator.check(schema, value, name)
    }
}

struct Validator<'a> {
    definitions: &'a Definitions,
    notation: Notation,
    steps_left: usize,
    nesting: usize,
}

impl Validator<'_> {
    fn check(&mut self, reference: &Value, value: &Value, name: &str) -> Result<(), String> {
        let schema = self.definitions.resolve(reference);
        let is_allowed_null = value.is_null()
            && (self.notation == Notation::MergePatch
                || self.definitions.has_flag(reference, "nullable")
                || allowed_types(schema).contains(&"null"));
        let has_given_up = self.steps_left == 0 || self.nesting >= MAX_NESTING;
        // Documents describe a file in too many ways to check it against its schema.
        if schema.is_null() || is_allowed_null || has_given_up || file_path(value).is_some() {
            return Ok(());
        }
        self.steps_left -= 1;
        let reading = self.read_as_text(schema, value);
        let value = reading.as_ref().unwrap_or(value);
        check_own_keywords(schema, value, name)?;

        self.nesting += 1;
        let result = self.check_subschemas(schema, value, name);
        self.nesting -= 1;
        result
    }

    /// Returns another value that has the same text as `value`, if only that has the schema's type.
    fn read_as_text(&self, schema: &Value, value: &Value) -> Option<Value> {
        let is_scalar = !value.is_array() && !value.is_object();
        if self.notation != Notation::Text || !is_scalar || has_allowed_type(schema, value) {
            return None;
        }
        let text = to_unquoted_string(value);
        let parsed = serde_json::from_str(&text).ok();
        let scalar = parsed.filter(|parsed: &Value| parsed.is_number() || parsed.is_boolean());
        let mut readings =
            scalar.into_iter().chain([text.into(), Value::Array(vec![value.clone()])]);
        readings.find(|reading| has_allowed_type(schema, reading))
    }

    fn check_subschemas(
        &mut self,
        schema: &Value,
        value: &Value,
        name: &str,
    ) -> Result<(), String> {
        if let Some(fields) = value.as_object() {
            self.check_fields(schema, fields, name)?;
        }
        if let Some(item_schema) = schema.get("items") {
            for (index, item) in array_items(value).iter().enumerate() {
                self.check(item_schema, item, &format!("{name}[{index}]"))?;
            }
        }
        for subschema in array_items(&schema["allOf"]) {
            self.check(subschema, value, name)?;
        }
        // In real documents the alternatives of a `oneOf` often overlap, so one match is enough.
        self.check_any_of(array_items(&schema["oneOf"]), value, name)?;
        self.check_any_of(array_items(&schema["anyOf"]), value, name)
    }

    /// Checks that an object has every required field, and validates each field that it has.
    fn check_fields(
        &mut self,
        schema: &Value,
        fields: &Map<String, Value>,
        name: &str,
    ) -> Result<(), String> {
        let Some(properties) = schema["properties"].as_object() else { return Ok(()) };
        for required in array_items(&schema["required"]).iter().filter_map(Value::as_str) {
            // A field that this schema does not declare may be read-only in the one that does.
            let is_writable = properties
                .get(required)
                .is_some_and(|field| !self.definitions.has_flag(field, "readOnly"));
            if is_writable
                && self.notation != Notation::MergePatch
                && !fields.contains_key(required)
            {
                return Err(format!("`{name}.{required}` is missing"));
            }
        }
        for (field, field_schema) in properties {
            if let Some(value) = fields.get(field) {
                self.check(field_schema, value, &format!("{name}.{field}"))?;
            }
        }
        Ok(())
    }

    /// Checks that `value` matches one of `alternatives`, unless there are none. If it matches none,
    /// the error is that of the first alternative which has the value's type.
    fn check_any_of(
        &mut self,
        alternatives: &[Value],
        value: &Value,
        name: &str,
    ) -> Result<(), String> {
        let mut errors = Vec::new();
        for alternative in alternatives {
            let Err(error) = self.check(alternative, value, name) else { return Ok(()) };
            let has_other_type = !has_allowed_type(self.definitions.resolve(alternative), value);
            errors.push((has_other_type, error));
        }
        match errors.into_iter().min_by_key(|(has_other_type, _)| *has_other_type) {
            Some((_, error)) => Err(error),
            None => Ok(()),
        }
    }
}

fn check_own_keywords(schema: &Value, value: &Value, name: &str) -> Result<(), String> {
    if !has_allowed_type(schema, value) {
        return Err(format!("`{name}` has to be of type {}", allowed_types(schema).join(" or ")));
    }
    let choices = array_items(&schema["enum"]);
    // Some documents put the choices for a list's items on the list itself.
    let has_choices = !choices.is_empty() && !value.is_array();
    if has_choices && !choices.iter().any(|choice| matches_choice(value, choice)) {
        return Err(format!("`{name}` has to be one of {}", schema["enum"]));
    }
    if let Some(limit) = violated_bound(schema, value) {
        return Err(format!("`{name}` cannot go past {limit}"));
    }
    Ok(())
}

fn has_allowed_type(schema: &Value, value: &Value) -> bool {
    let types = allowed_types(schema);
    types.is_empty() || types.iter().any(|type_name| has_type(value, type_name))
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
