//! Defines the two tools with which an agent finds and calls any operation of the team's HTTP APIs.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::error::Result;
use crate::model::tool_names;
use crate::ops::apis as ops;

/// The maximum number of operations that one search returns.
const MAX_SEARCH_RESULTS: u32 = 6;

#[derive(Deserialize, JsonSchema)]
pub struct SearchApis {
    /// A few words for what the operation should do.
    query: String,
}

impl Tool for SearchApis {
    const NAME: &'static str = tool_names::SEARCH_APIS;
    const DESCRIPTION: &'static str = "Find operations of the team's HTTP APIs that you may call, \
                                       each with the schema of its inputs.";
    const EFFECT: ToolEffect = ToolEffect::ReadOnly;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let search = ops::SearchApis { query: self.query, limit: MAX_SEARCH_RESULTS };
        let operations = context.client.call(search).await?;
        Ok(json!({"operations": operations}))
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct CallApi {
    api: String,
    operation: String,
    /// Its parameters by name, and `body`.
    inputs: Option<Map<String, Value>>,
    // Cyborgy's extension for PI sets this when there is no user to ask for approval. The server
    // then refuses any operation that changes something.
    #[serde(default)]
    #[schemars(skip)]
    is_unapproved: bool,
}

impl Tool for CallApi {
    const NAME: &'static str = tool_names::CALL_API;
    const DESCRIPTION: &'static str = "Call an operation that `search_apis` has found. Its \
                                       credential is added for you. Gives the status and up to 64 \
                                       KiB of the body.";
    const EFFECT: ToolEffect = ToolEffect::OpenWorld;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let request = ops::CallApi {
            api: self.api.parse()?,
            operation: self.operation,
            inputs: self.inputs.unwrap_or_default(),
            is_unapproved: self.is_unapproved,
        };
        let response = context.client.call(request).await?;
        Ok(serde_json::to_value(response)?)
    }
}
