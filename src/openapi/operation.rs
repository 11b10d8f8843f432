//! Defines an operation and its inputs, in the form in which they are stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::auth::KeyPlace;

/// One HTTP method on one path of an API.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ApiOperation {
    /// The name by which callers refer to the operation. It is unique within the API.
    pub id: String,
    /// The HTTP method, in uppercase.
    pub method: String,
    /// The path below the API's base URL, with a `{name}` placeholder for each path parameter.
    pub path: String,
    /// The document's summary and description of the operation, shortened to one line.
    pub summary: String,
    /// The document's description, if the summary does not have all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_deprecated: bool,
    pub inputs: Vec<OperationInput>,
    /// The other formats in which the body can be sent, besides the one in `inputs`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_bodies: Vec<OperationInput>,
    /// The query parameters that the document has written into the path.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fixed_query: Vec<(String, String)>,
    /// The media type of the answer, if the API does not offer plain JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_type: Option<String>,
    /// The OAuth scopes that the operation needs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scopes: Vec<String>,
    /// The required parameters in which the document asks for the API's key once more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub key_parameters: Vec<KeyPlace>,
    /// Why the operation cannot be called, if it cannot. It is stored all the same, so that no other
    /// operation's inputs can lead to its path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_out_because: Option<String>,
}

/// The fields of an [`ApiOperation`] by which it is listed and ranked. It is read from the same JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OperationSummary {
    pub id: String,
    pub method: String,
    pub path: String,
    pub summary: String,
    pub tags: Vec<String>,
    #[serde(default)]
    pub is_deprecated: bool,
    #[serde(default, skip_serializing)]
    pub left_out_because: Option<String>,
}

/// A parameter or the request body of an operation. `serde(rename)` keeps a stored JSON key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OperationInput {
    /// The name by which callers refer to the input. It is the parameter's own name, with a number
    /// appended if another input already has that name.
    pub key: String,
    #[serde(rename = "place")]
    pub location: InputLocation,
    pub is_required: bool,
    /// The value that is sent if the caller gives none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<Box<Value>>,
    /// The input's JSON Schema, in which a `$ref` names one of the API's definitions. It is kept as
    /// JSON text, because a parsed tree would take twenty times as much memory.
    pub schema: String,
}

/// The part of an HTTP request that an input is written to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputLocation {
    /// The placeholder with this name in the path.
    Path(String),
    /// The header with this name.
    Header(String),
    /// A parameter in the query string.
    Query { name: String, style: ParamStyle },
    /// The request body. If the body is a form, `styles` has the style of its fields, by name.
    Body { media_type: String, styles: BTreeMap<String, ParamStyle> },
    /// The choice among the media types of the body.
    MediaType,
}

/// The way in which a list or an object is written in a query string or a form.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ParamStyle {
    /// The name is repeated for each item, as in `id=1&id=2`.
    Repeated,
    /// The items are joined by this character, as in `id=1,2`.
    JoinedBy(char),
    /// Each field or index follows the name in brackets, as in `filter[size]=1`.
    Brackets,
    /// The whole value is written as JSON.
    Json,
}

impl ApiOperation {
    /// Returns whether the operation only reads data, which makes it safe to retry.
    pub fn is_safe(&self) -> bool {
        matches!(self.method.as_str(), "GET" | "HEAD")
    }

    /// Returns how many of `operations` can be called.
    pub fn count_callable(operations: &[Self]) -> usize {
        operations.iter().filter(|operation| operation.left_out_because.is_none()).count()
    }

    /// Returns one JSON Schema for all of the operation's inputs.
    pub fn input_schema(&self) -> Value {
        let mut properties = Map::new();
        let mut required = Vec::new();
        for input in &self.inputs {
            let is_body = matches!(input.location, InputLocation::Body { .. });
            let mut schema = if is_body { self.body_schema(input) } else { input.schema() };
            // A parameter may share its schema with a read-only field, but can always be given.
            if let Some(keywords) = schema.as_object_mut() {
                keywords.insert("readOnly".to_owned(), false.into());
            }
            properties.insert(input.key.clone(), schema);
            if input.is_required {
                required.push(&input.key);
            }
        }
        json!({"type": "object", "properties": properties, "required": required})
    }

    /// Returns the schema that covers the body in all of its formats.
    fn body_schema(&self, body: &OperationInput) -> Value {
        let mut schemas = vec![body.schema()];
        for schema in self.other_bodies.iter().map(OperationInput::schema) {
            if !schemas.contains(&schema) {
                schemas.push(schema);
            }
        }
        if schemas.len() == 1 { schemas.remove(0) } else { json!({"anyOf": schemas}) }
    }
}

impl OperationInput {
    /// Returns an input that has no default.
    pub fn new(key: &str, location: InputLocation, is_required: bool, schema: String) -> Self {
        Self { key: key.to_owned(), location, is_required, default: None, schema }
    }

    /// Parses the stored schema. Text that does not parse gives null, which allows any value.
    pub fn schema(&self) -> Value {
        serde_json::from_str(&self.schema).unwrap_or_default()
    }
}

/// Returns a string's own text without quotes, and any other value as JSON.
pub fn to_unquoted_string(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        // JSON does not tell 7 from 7.0, but a server that reads text does.
        Value::Number(number) => number.to_string().trim_end_matches(".0").to_owned(),
        _ => value.to_string(),
    }
}
