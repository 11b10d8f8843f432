//! An HTTP API as we keep it: the operations of an OpenAPI document, each able to check its inputs and build its request.

mod document;
mod request;
mod schema;
mod syntax;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use self::document::{ApiSpec, parse_spec};
pub use self::request::{ApiRequest, validate_base_url};

/// The size of an operation's inputs as a search shows them. Past it, the deepest parts go first.
const SHOWN_BYTES: usize = 2500;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApiOperation {
    pub id: String,
    pub method: String,
    /// Below the API's base address, with `{name}` for each parameter in it.
    pub path: String,
    pub summary: String,
    pub tags: Vec<String>,
    pub inputs: Vec<OperationInput>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OperationInput {
    /// What a caller names it: its own name, unless another has that.
    pub key: String,
    #[serde(rename = "place")]
    pub location: InputLocation,
    pub is_required: bool,
    /// JSON, with no reference left in it. As a tree it would take twenty times the memory.
    pub schema: String,
}

impl OperationInput {
    fn schema(&self) -> Value {
        serde_json::from_str(&self.schema).unwrap_or_default()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputLocation {
    Path(String),
    Header(String),
    Query {
        name: String,
        style: ParamStyle,
    },
    /// `styles` are those of a form's fields.
    Body {
        media_type: String,
        styles: BTreeMap<String, ParamStyle>,
    },
}

/// How a list or an object is written in a query or a form.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ParamStyle {
    Repeated,
    JoinedBy(char),
    Brackets,
    Json,
}

impl ApiOperation {
    /// Whether it only reads, and so may be repeated.
    pub fn is_safe(&self) -> bool {
        ["GET", "HEAD"].contains(&&*self.method)
    }

    pub fn searchable_text(&self) -> String {
        format!("{} {} {} {}", self.id, self.path, self.summary, self.tags.join(" "))
    }

    /// A JSON Schema of all its inputs, for a model to read.
    pub fn input_schema(&self) -> Value {
        let required = Vec::from_iter(
            self.inputs.iter().filter(|input| input.is_required).map(|input| &input.key),
        );
        let at = |depth| {
            let properties = Map::from_iter(
                self.inputs
                    .iter()
                    .map(|input| (input.key.clone(), schema::pruned(&input.schema(), depth))),
            );
            json!({"type": "object", "properties": properties, "required": required})
        };
        (2..=schema::MAX_DEPTH)
            .rev()
            .map(at)
            .find(|shown| shown.to_string().len() <= SHOWN_BYTES)
            .unwrap_or_else(|| at(1))
    }
}
