//! The MCP server, through which agents reach memory, skills and the workspace.

mod memory;
mod skills;
mod tool;
mod workspace;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};

use self::tool::Entry;
use crate::backend::Site;
use crate::error::{Error, Result};

const TOOLS: [Entry; 6] = [
    Entry::of::<memory::Remember>(),
    Entry::of::<memory::Recall>(),
    Entry::of::<memory::Forget>(),
    Entry::of::<skills::SearchSkills>(),
    Entry::of::<skills::LoadSkill>(),
    Entry::of::<workspace::GetWorkspace>(),
];

const INSTRUCTIONS: &str = "The memory, skills and role that all agents on this project share. \
    Use `recall` before a task, and `remember` for what a later session should know.";

/// Serves on stdin and stdout until stdin closes. Only a tool call opens the store.
pub async fn serve(site: Site, instructions: Option<String>) -> Result<()> {
    let server =
        Server { site, instructions: instructions.unwrap_or_else(|| INSTRUCTIONS.to_owned()) };
    let failed = |error: &dyn std::error::Error| {
        Error::failed(format!("the MCP connection failed: {error}"))
    };
    match server.serve(rmcp::transport::stdio()).await {
        Ok(running) => running.waiting().await.map(drop).map_err(|error| failed(&error)),
        // A client may leave after a lone `server/discover`, or before it.
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(failed(&error)),
    }
}

struct Server {
    site: Site,
    instructions: String,
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new(
                self.site.profile.program(),
                env!("CARGO_PKG_VERSION"),
            ))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(TOOLS.iter().map(|tool| (tool.describe)()).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some(tool) = TOOLS.iter().find(|tool| tool.name == request.name) else {
            return Err(ErrorData::invalid_params(
                format!("no tool is named `{}`", request.name),
                None,
            ));
        };
        // Some models fill in every optional argument, with an empty string if need be.
        let mut arguments = request.arguments.unwrap_or_default();
        arguments.retain(|_, value| value != "");
        let result = match (tool.call)(&self.site, Value::Object(arguments)).await {
            Ok(output) => CallToolResult::structured(output),
            Err(Error { message, hint, .. }) => {
                CallToolResult::structured_error(json!({"error": message, "hint": hint}))
            }
        };
        Ok(result.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tool::PRE_APPROVED;

    #[test]
    fn wrappers_approve_tools_that_exist() {
        assert!(PRE_APPROVED.iter().all(|name| TOOLS.iter().any(|tool| tool.name == *name)));
    }
}
