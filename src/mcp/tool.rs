//! Defines the [`Tool`] trait, and derives a tool's MCP definition and argument parsing from it.

use std::pin::Pin;

use rmcp::model::ToolAnnotations;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::local_state::LocalServerState;
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, Result};
use crate::model::role;
use crate::model::workspace::Workspace;
use crate::ops::workspace::GetWorkspace;
use crate::project::Project;

/// Everything that a tool can use during a call.
pub struct ToolContext<'a> {
    pub client: BackendClient<'a>,
    /// Access to this machine. It is `None` for an agent that connects over HTTP, which must not
    /// use this machine's files or ports.
    pub local: Option<(&'a AppContext, &'a LocalServerState)>,
}

impl ToolContext<'_> {
    /// Returns the project in which a local agent works. A project file that cannot be read counts as
    /// missing, as it did for the launch, which has said so.
    pub fn project(&self) -> Result<Option<Project<'_>>> {
        let Some((app, _)) = self.local else { return Ok(None) };
        let folder = app.env.cwd()?;
        Ok(Some(Project::find(app, folder).unwrap_or_else(|_| Project::without_file(app, folder))))
    }

    /// Returns the agent's workspace, with what the project adds to it for a local agent.
    pub async fn workspace(&self) -> Result<Workspace> {
        if let Some(project) = self.project()? {
            let (workspace, _problems) = project.workspace(&self.client).await?;
            return Ok(workspace);
        }
        let mut workspace = self.client.call(GetWorkspace).await?;
        if let Some(name) = &self.client.caller.role
            && workspace.role.is_none()
        {
            return Err(role::unknown_role_error(name));
        }
        // A skill's folder is on its user's machine, and must not be looked for on this one.
        for skill in &mut workspace.skills {
            skill.source = None;
        }
        Ok(workspace)
    }
}

/// An MCP tool. The implementing type holds the tool's arguments, and the doc comments on its
/// fields are the argument descriptions that the model reads.
pub trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &'static str;
    /// The description of the tool that the model reads.
    const DESCRIPTION: &'static str;
    const EFFECT: ToolEffect;

    /// Runs the tool with these arguments, and returns its output as JSON.
    fn call(self, context: &ToolContext<'_>) -> impl Future<Output = Result<Value>> + Send;
}

/// The kind of side effect that a tool has. Clients see it as the tool's MCP annotations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ToolEffect {
    /// The tool changes nothing.
    ReadOnly,
    /// The tool removes nothing, and each call adds something.
    Additive,
    /// The tool can remove something, but it is idempotent.
    Destructive,
    /// The tool reaches other systems, and may change anything there.
    OpenWorld,
}

type ToolFuture<'a> = Pin<Box<dyn Future<Output = Result<Value>> + Send + 'a>>;

/// A [`Tool`] with its type erased, so that the server can keep all tools in one table.
pub struct ToolEntry {
    pub name: &'static str,
    /// A function that returns the tool's description, input schema and annotations.
    pub describe: fn() -> rmcp::model::Tool,
    /// A function that parses the JSON arguments and runs the tool.
    pub call: for<'a> fn(&'a ToolContext<'a>, Value) -> ToolFuture<'a>,
}

impl ToolEntry {
    /// Returns the entry for the tool `T`.
    pub const fn new<T: Tool>() -> Self {
        Self { name: T::NAME, describe: describe::<T>, call: parse_and_call::<T> }
    }
}

fn parse_and_call<'a, T: Tool>(context: &'a ToolContext<'a>, arguments: Value) -> ToolFuture<'a> {
    Box::pin(async move {
        let tool = parse_arguments::<T>(arguments)?;
        tool.call(context).await
    })
}

/// Deserializes a tool's arguments, after converting each to the type that its schema gives it.
fn parse_arguments<T: Tool>(mut arguments: Value) -> Result<T> {
    let schema = describe::<T>().input_schema;
    if let Some(properties) = schema.get("properties")
        && let Some(arguments) = arguments.as_object_mut()
    {
        // Some models fill in every argument, with an empty string for those that they do not mean.
        arguments.retain(|_, value| value.as_str().is_none_or(|text| !text.trim().is_empty()));
        for (name, value) in arguments {
            let schema_type = properties[name]["type"].as_str().unwrap_or_default();
            coerce_to_schema_type(value, schema_type);
        }
    }
    serde_path_to_error::deserialize(arguments).map_err(|error| {
        Error::invalid(error.to_string()).hint(format!("follow the input schema of `{}`", T::NAME))
    })
}

/// Converts an argument to its JSON Schema type, or leaves it alone if that is not possible.
///
/// Some clients send arrays, objects and numbers as JSON inside a string, or send a numeric string
/// as a number. The model cannot change that, so an error would not help.
fn coerce_to_schema_type(value: &mut Value, schema_type: &str) {
    let coerced = match (schema_type, &*value) {
        ("string", Value::Number(number)) => Some(number.to_string().into()),
        // A string that is neither a JSON array nor `null` is taken as a comma-separated list.
        ("array", Value::String(text)) if !text.trim_start().starts_with('[') && text != "null" => {
            Some(text.split(',').map(str::trim).collect())
        }
        ("array" | "object" | "integer" | "boolean", Value::String(text)) => {
            serde_json::from_str(text).ok()
        }
        _ => None,
    };
    if let Some(coerced) = coerced {
        *value = coerced;
    }
}

/// Returns the tool's definition as the server lists it.
fn describe<T: Tool>() -> rmcp::model::Tool {
    let generator = SchemaSettings::draft07()
        .with_transform(RecursiveTransform(simplify_schema))
        .into_generator();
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

/// Removes the parts of a schema that some model APIs reject: formats such as `uint32`, and `null`
/// as an enum value or as a second type.
fn simplify_schema(schema: &mut Schema) {
    schema.remove("format");
    if let Some(Value::Array(options)) = schema.get_mut("enum") {
        options.retain(|option| !option.is_null());
    }
    if let Some(Value::Array(types)) = schema.get("type").cloned() {
        let non_null_type = types.into_iter().find(|name| name != "null");
        schema.insert("type".to_owned(), non_null_type.into());
    }
}
