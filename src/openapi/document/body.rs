//! Converts an operation's request body to an input, with one form for each useful media type.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::parameters::parse_style;
use super::security::Security;
use crate::openapi::auth::KeyPlace;
use crate::openapi::media_type::{self, BodyEncoding};
use crate::openapi::operation::{ApiOperation, InputLocation, OperationInput};
use crate::openapi::schema::{SchemaCollector, array_items};

/// The number of media types that are kept for one body.
const MAX_FORMATS: usize = 12;

/// One media type that the document lists for a body.
struct Format {
    media_type: String,
    encoding: BodyEncoding,
    schema: Value,
    /// The styles of a form's fields.
    field_encodings: Value,
}

/// Adds the input `body` to `operation`, if it takes one. If that has several media types, returns
/// the input with which a caller can choose one.
pub fn add(
    operation: &mut ApiOperation,
    mut body: Value,
    security: &Security,
    schemas: &mut SchemaCollector,
) -> Option<OperationInput> {
    let is_required = body["required"] == true;
    let Value::Object(content) = body.get_mut("content")?.take() else { return None };
    let mut formats = useful_formats(content, &operation.method);
    let has_no_fields =
        formats.first()?.schema["properties"].as_object().is_some_and(Map::is_empty);
    if operation.is_safe() && has_no_fields {
        return None;
    }
    if let Some(name) = security.key_parameter()
        && formats[0].encoding.is_form()
        && remove_field(&mut formats[0].schema, name)
    {
        operation.key_parameters.push(KeyPlace::FormField(name.to_owned()));
    }

    let media_types: Vec<_> = formats.iter().map(|format| format.media_type.clone()).collect();
    let mut inputs = formats.into_iter().map(|format| format.into_input(is_required, schemas));
    operation.inputs.extend(inputs.next());
    operation.other_bodies.extend(inputs);
    if media_types.len() == 1 {
        return None;
    }
    let description = "The body's type. If it is left out, the body's shape decides.";
    let schema = json!({"type": "string", "enum": media_types, "description": description});
    Some(OperationInput::new("content_type", InputLocation::MediaType, false, schema.to_string()))
}

/// Returns the formats with the preferred one first, without those that only spell the same data
/// differently.
fn useful_formats(content: Map<String, Value>, method: &str) -> Vec<Format> {
    let formats = content.into_iter().map(|(name, definition)| Format::new(name, definition));
    let mut formats: Vec<_> = formats.filter(Format::has_sendable_type).collect();
    formats.sort_by_key(|format| (format.encoding, format.media_type.contains('*')));
    let Some(preferred) = formats.first().map(|format| format.encoding) else { return formats };
    let other_formats = formats.split_off(1);
    formats.extend(other_formats.into_iter().filter(|format| {
        let name = media_type::essence(&format.media_type);
        match format.encoding {
            // Some frameworks list a patch type for every body.
            _ if name.contains("patch") => method == "PATCH",
            BodyEncoding::Multipart => true,
            BodyEncoding::Raw => {
                !name.ends_with("xml") || !(preferred.is_json() || preferred.is_form())
            }
            _ => false,
        }
    }));
    formats.truncate(MAX_FORMATS);

    let has_choice = formats.len() > 1;
    for format in &mut formats {
        if format.media_type.contains('*') && format.encoding.is_json() {
            media_type::JSON.clone_into(&mut format.media_type);
        }
        // Documents often give all their patch types one schema, which is that of an object.
        if format.encoding == BodyEncoding::JsonPatch && format.schema["type"] != "array" {
            let schemas = [json_patch_schema(), format.schema.take()];
            format.schema =
                if has_choice { json_patch_schema() } else { json!({"anyOf": schemas}) };
        }
    }
    formats
}

impl Format {
    fn new(media_type: String, mut definition: Value) -> Self {
        let mut take = |key| definition.get_mut(key).map(Value::take).unwrap_or_default();
        let mut schema = take("schema");
        let is_text_or_file = schema["type"] == "string" || schema["type"] == "file";
        let mut encoding = BodyEncoding::of(&media_type);
        if media_type::essence(&media_type) == "*/*" && !is_text_or_file {
            encoding = BodyEncoding::OtherJson;
        }
        if encoding == BodyEncoding::Raw {
            schema = json!({"format": "binary", "description": schema["description"]});
        }
        Self { media_type, encoding, schema, field_encodings: take("encoding") }
    }

    fn has_sendable_type(&self) -> bool {
        self.media_type.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ')
    }

    fn into_input(self, is_required: bool, schemas: &mut SchemaCollector) -> OperationInput {
        let mut styles = BTreeMap::new();
        for (field, settings) in self.field_encodings.as_object().into_iter().flatten() {
            if !settings["style"].is_null() || !settings["explode"].is_null() {
                styles.insert(field.clone(), parse_style(settings));
            }
        }
        let location = InputLocation::Body { media_type: self.media_type, styles };
        OperationInput::new("body", location, is_required, schemas.add_input_schema(&self.schema))
    }
}

/// Removes a field from an object's schema. Returns whether that field was required.
fn remove_field(schema: &mut Value, name: &str) -> bool {
    let Some(Value::Object(fields)) = schema.get_mut("properties") else { return false };
    fields.shift_remove(name);
    let required = array_items(&schema["required"]);
    let others: Vec<_> = required.iter().filter(|other| *other != name).cloned().collect();
    let was_required = others.len() < required.len();
    schema["required"] = others.into();
    was_required
}

/// Returns the schema of a JSON Patch (RFC 6902).
fn json_patch_schema() -> Value {
    let operations = ["add", "remove", "replace", "move", "copy", "test"];
    let pointer = json!({"type": "string"});
    let fields = json!({"op": {"enum": operations}, "path": pointer, "from": pointer, "value": {}});
    let change = json!({"type": "object", "properties": fields, "required": ["op", "path"]});
    json!({"type": "array", "items": change})
}
