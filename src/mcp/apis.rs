//! Defines the two tools with which an agent finds and calls any operation of the team's HTTP APIs.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::client::sendable_file::read_api_files;
use crate::error::{Error, Result};
use crate::model::tool_names;
use crate::ops::apis as ops;

/// The maximum number of operations that one search returns.
const MAX_SEARCH_RESULTS: u32 = 6;
/// The size within which one operation is returned.
const MAX_OPERATION_BYTES: usize = 32 << 10;

#[derive(Deserialize, JsonSchema)]
pub struct SearchApis {
    /// A few words for what the operation should do.
    query: Option<String>,
    api: Option<String>,
    operation: Option<String>,
    /// A part of that operation's inputs, such as `body.items`.
    field: Option<String>,
}

impl Tool for SearchApis {
    const NAME: &'static str = tool_names::SEARCH_APIS;
    const DESCRIPTION: &'static str = "Find operations of the team's HTTP APIs that you may call, \
                                       each with the schema of its inputs. To see what is marked \
                                       `cut`, give `api` and `operation`: that gives up to 32 KiB \
                                       of it, or of its `field`.";
    const EFFECT: ToolEffect = ToolEffect::ReadOnly;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let Self { query, api, operation, field } = self;
        if let (Some(api), Some(operation)) = (&api, operation) {
            let api = api.parse()?;
            let get =
                ops::GetApiOperation { api, operation, field, max_bytes: MAX_OPERATION_BYTES };
            return Ok(json!({"operations": [context.client.call(get).await?]}));
        }
        let Some(query) = query else {
            return Err(Error::invalid("there is nothing to look for")
                .hint("give a `query`, or both `api` and `operation`"));
        };
        let api = api.map(|name| name.parse()).transpose()?;
        let search = ops::SearchApis { query, api, limit: MAX_SEARCH_RESULTS };
        Ok(serde_json::to_value(context.client.call(search).await?)?)
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct CallApi {
    api: String,
    operation: String,
    /// Its parameters by name, and `body`. A file in the body is `{"$file": PATH}`.
    inputs: Option<Map<String, Value>>,
    // Cyborgy's extension for PI sets this when there is no user to ask for approval. The server
    // then refuses any operation that changes something.
    #[serde(default)]
    #[schemars(skip)]
    is_unapproved: bool,
    // A body beside `inputs` would otherwise be dropped, and the call would still be made.
    #[serde(flatten)]
    #[schemars(skip)]
    other_arguments: Map<String, Value>,
}

impl Tool for CallApi {
    const NAME: &'static str = tool_names::CALL_API;
    const DESCRIPTION: &'static str = "Call an operation that `search_apis` has found. Its \
                                       credential is added for you. Gives the status and up to 64 \
                                       KiB of the body. If `next_inputs` is there, call \
                                       again with those for the next page.";
    const EFFECT: ToolEffect = ToolEffect::OpenWorld;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        if let Some((name, _)) = self.other_arguments.iter().find(|(_, value)| !value.is_null()) {
            return Err(Error::invalid(format!("`{}` has no argument `{name}`", Self::NAME))
                .hint("put the operation's parameters and its `body` inside `inputs`"));
        }
        let inputs = self.inputs.unwrap_or_default();
        let files = match context.local {
            Some((app, _)) => read_api_files(&inputs, app)?,
            // The call then refuses any file, as the server cannot read the agent's.
            None => BTreeMap::new(),
        };
        let request = ops::CallApi {
            api: self.api.parse()?,
            operation: self.operation,
            inputs,
            files,
            is_unapproved: self.is_unapproved,
        };
        let response = context.client.call(request).await?;
        Ok(serde_json::to_value(response)?)
    }
}
