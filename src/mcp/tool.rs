//! What it takes to be a tool.

use std::pin::Pin;

use rmcp::model::ToolAnnotations;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::session::LocalServerState;
use crate::backend::{AppContext, BackendClient};
use crate::error::{Error, Result};

/// All that a tool can reach.
pub struct ToolContext<'a> {
    pub client: BackendClient<'a>,
    /// `None` for an agent on another machine, which has no business with this one's files or ports.
    pub local: Option<(&'a AppContext, &'a LocalServerState)>,
}

/// A tool's arguments. The comments on their fields are what the model reads.
pub trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;
    const DESCRIPTION: &'static str;
    const EFFECT: ToolEffect;

    fn call(self, desk: &ToolContext<'_>) -> impl Future<Output = Result<Value>> + Send;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ToolEffect {
    ReadOnly,
    /// It takes nothing away, and each call adds something.
    Additive,
    /// It can take something away, though repeating it changes nothing more.
    Destructive,
    /// It reaches other systems, and may change anything there.
    OpenWorld,
}

type Call<'a> = Pin<Box<dyn Future<Output = Result<Value>> + Send + 'a>>;

/// A tool as a row of the server's table.
pub struct ToolEntry {
    pub name: &'static str,
    pub describe: fn() -> rmcp::model::Tool,
    pub call: for<'a> fn(&'a ToolContext<'a>, Value) -> Call<'a>,
}

impl ToolEntry {
    pub const fn new<T: Tool>() -> Self {
        Self { name: T::NAME, describe: describe::<T>, call: call::<T> }
    }
}

fn call<'a, T: Tool>(desk: &'a ToolContext<'a>, mut arguments: Value) -> Call<'a> {
    Box::pin(async move {
        let schema = describe::<T>().input_schema;
        for (name, value) in arguments.as_object_mut().into_iter().flatten() {
            let kind =
                schema.get("properties").and_then(|properties| properties[name]["type"].as_str());
            restore_type(value, kind.unwrap_or_default());
        }
        let arguments: T = serde_json::from_value(arguments).map_err(|error| {
            Error::from(error).hint(format!("follow the input schema of `{}`", T::NAME))
        })?;
        arguments.call(desk).await
    })
}

/// Gives an argument the type of its schema. Some clients send lists, objects and numbers as JSON
/// in a string, or a numeric string as a number, and their model cannot change that.
fn restore_type(value: &mut Value, kind: &str) {
    let restored = match (kind, &*value) {
        ("string", Value::Number(number)) => Some(number.to_string().into()),
        ("array", Value::String(text)) if !text.trim_start().starts_with('[') && text != "null" => {
            Some(text.split(',').map(str::trim).collect())
        }
        ("array" | "object" | "integer" | "boolean", Value::String(text)) => {
            serde_json::from_str(text).ok()
        }
        _ => None,
    };
    if let Some(restored) = restored {
        *value = restored;
    }
}

fn describe<T: Tool>() -> rmcp::model::Tool {
    let generator =
        SchemaSettings::draft07().with_transform(RecursiveTransform(simplify)).into_generator();
    let mut schema = generator.into_root_schema_for::<T>();
    let schema = schema.ensure_object();
    schema.retain(|key, _| !matches!(key.as_str(), "$schema" | "title" | "description"));
    schema.entry("properties").or_insert(json!({}));

    let annotations = ToolAnnotations::new()
        .read_only(T::EFFECT == ToolEffect::ReadOnly)
        .destructive(matches!(T::EFFECT, ToolEffect::Destructive | ToolEffect::OpenWorld))
        .idempotent(matches!(T::EFFECT, ToolEffect::ReadOnly | ToolEffect::Destructive))
        .open_world(T::EFFECT == ToolEffect::OpenWorld);
    rmcp::model::Tool::new(T::NAME, T::DESCRIPTION, std::mem::take(schema)).annotate(annotations)
}

/// Leaves out what some models' APIs refuse: `null` as a second type, and formats like `uint32`.
fn simplify(schema: &mut Schema) {
    schema.remove("format");
    if let Some(Value::Array(options)) = schema.get_mut("enum") {
        options.retain(|option| !option.is_null());
    }
    if let Some(Value::Array(types)) = schema.get("type").cloned() {
        schema.insert("type".to_owned(), types.into_iter().find(|name| name != "null").into());
    }
}
