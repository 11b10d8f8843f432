//! Represents an HTTP API as the list of operations in its OpenAPI document. Each operation can
//! validate a caller's inputs and build the HTTP request for them.

mod document;
#[cfg(test)]
mod fuzz;
mod request;
mod schema;
mod syntax;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use self::document::parse_spec;
pub use self::request::{ApiRequest, validate_base_url};

/// The size that an operation's input schema should not exceed in a search result. The most deeply
/// nested parts of a larger schema are left out first.
const MAX_SHOWN_SCHEMA_BYTES: usize = 2500;

/// One HTTP method on one path of an API.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApiOperation {
    /// The name by which callers refer to the operation. It is unique within the API.
    pub id: String,
    /// The HTTP method, in uppercase.
    pub method: String,
    /// The path below the API's base URL, with a `{name}` placeholder for each path parameter.
    pub path: String,
    /// The document's summary and description of the operation, shortened to one line.
    pub summary: String,
    pub tags: Vec<String>,
    pub inputs: Vec<OperationInput>,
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
    /// The input's JSON Schema, with all references resolved. It is kept as JSON text, because a
    /// parsed tree would take twenty times as much memory.
    pub schema: String,
}

impl OperationInput {
    /// Parses the stored schema. Text that does not parse gives null, which allows any value.
    fn schema(&self) -> Value {
        serde_json::from_str(&self.schema).unwrap_or_default()
    }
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

    /// Returns the text under which the operation is indexed for search.
    pub fn searchable_text(&self) -> String {
        format!("{} {} {} {}", self.id, self.path, self.summary, self.tags.join(" "))
    }

    /// Returns one JSON Schema for all of the operation's inputs, for a language model to read.
    ///
    /// The schema has as many levels of nesting as [`MAX_SHOWN_SCHEMA_BYTES`] allows, but at least
    /// one.
    pub fn input_schema(&self) -> Value {
        for depth in (2..=schema::MAX_DEPTH).rev() {
            let candidate = self.input_schema_to_depth(depth);
            if candidate.to_string().len() <= MAX_SHOWN_SCHEMA_BYTES {
                return candidate;
            }
        }
        self.input_schema_to_depth(1)
    }

    fn input_schema_to_depth(&self, depth: usize) -> Value {
        let properties: Map<String, Value> = self
            .inputs
            .iter()
            .map(|input| (input.key.clone(), schema::prune_to_depth(&input.schema(), depth)))
            .collect();
        let required: Vec<_> =
            self.inputs.iter().filter(|input| input.is_required).map(|input| &input.key).collect();
        json!({"type": "object", "properties": properties, "required": required})
    }
}
