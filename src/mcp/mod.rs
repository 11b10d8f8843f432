//! Implements the MCP server, through which agents use memory, skills and the workspace.

mod apis;
mod files;
mod history;
mod local_state;
mod memory;
mod session;
mod skills;
pub mod third_party;
mod tool;
mod tunnels;
mod workspace;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::extract::Request;
use axum::http::Response;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};

use self::local_state::LocalServerState;
use self::tool::{ToolContext, ToolEntry};
use crate::client::{AppContext, Backend, BackendClient};
use crate::error::{Error, Result};
use crate::error_log;
use crate::launch;
use crate::model::limits;
use crate::model::profile::Profile;
use crate::model::workspace::Caller;
use crate::sys::env;

/// All tools, in the order in which the server lists them.
const TOOLS: [ToolEntry; 14] = [
    ToolEntry::new::<memory::Remember>(),
    ToolEntry::new::<memory::Recall>(),
    ToolEntry::new::<memory::Forget>(),
    ToolEntry::new::<skills::SearchSkills>(),
    ToolEntry::new::<skills::LoadSkill>(),
    ToolEntry::new::<workspace::GetWorkspace>(),
    ToolEntry::new::<session::SessionHistory>(),
    ToolEntry::new::<history::SearchHistory>(),
    ToolEntry::new::<files::SendFileToUser>(),
    ToolEntry::new::<files::ShowFile>(),
    ToolEntry::new::<apis::SearchApis>(),
    ToolEntry::new::<apis::CallApi>(),
    ToolEntry::new::<tunnels::OpenTunnel>(),
    ToolEntry::new::<tunnels::CloseTunnel>(),
];

/// The instructions that the server gives a client, unless the launch supplies its own.
const DEFAULT_INSTRUCTIONS: &str = "\
    The memory, skills and role that all agents on this project share. Use `recall` before a \
    task, and `remember` for what a later session should know.";

/// Serves MCP on stdin and stdout until stdin closes. The store is not opened until a tool call
/// needs it.
pub async fn serve(app: AppContext, instructions: Option<String>) -> Result<()> {
    if app.env.var(env::STALE_CACHE).is_some() {
        // The command that launched the agent could not wait for the Cyborgy server, so the cached
        // skills are refreshed here, in the background.
        let app = app.clone();
        tokio::spawn(async move {
            let _ = launch::refresh_cache(&app).await;
        });
    }

    let profile = app.profile;
    let mut instructions = instructions.unwrap_or_else(|| DEFAULT_INSTRUCTIONS.to_owned());
    let mut tools: &[ToolEntry] = &TOOLS;
    if app.env.var(env::NO_TOOLS).is_some() {
        instructions.clear();
        tools = &[];
    }
    let state = Arc::<LocalServerState>::default();
    let location = AgentLocation::Local(app, state.clone());
    let result = tokio::select! {
        result = serve_stdio(Server { location, profile, instructions, tools }) => result,
        () = state.stop_signal.notified() => Ok(()),
    };
    state.shutdown().await;
    result
}

/// Runs `server` on stdin and stdout until the client disconnects.
async fn serve_stdio(server: Server) -> Result<()> {
    let service = match server.serve(rmcp::transport::stdio()).await {
        Ok(service) => service,
        // A client may disconnect before it sends anything, or after only `server/discover`.
        Err(ServerInitializeError::ConnectionClosed(_)) => return Ok(()),
        Err(error) => return Err(connection_error(error)),
    };
    service.waiting().await.map_err(connection_error)?;
    Ok(())
}

fn connection_error(error: impl std::error::Error) -> Error {
    Error::failed(format!("the MCP connection failed: {error}"))
}

/// Handles one request of MCP's streamable HTTP transport. It keeps no MCP session between
/// requests, so any replica of the server can handle the next one.
pub async fn handle_http(
    backend: Backend,
    caller: Caller,
    profile: Profile,
    request: Request,
) -> Response<impl HttpBody<Data = Bytes, Error = Infallible>> {
    let backend = Arc::new(backend);
    let new_server = move || {
        Ok(Server {
            location: AgentLocation::Remote(backend.clone(), caller.clone()),
            profile,
            instructions: DEFAULT_INSTRUCTIONS.to_owned(),
            tools: &TOOLS,
        })
    };
    // The library's host check is disabled because the HTTP server has already checked the Host and
    // Origin headers against its own addresses.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts()
        .with_max_request_body_bytes(limits::PROMPT_BYTES.max);
    StreamableHttpService::new(new_server, Arc::new(NeverSessionManager::default()), config)
        .handle(request)
        .await
}

/// The handler of one agent's MCP requests.
struct Server {
    location: AgentLocation,
    profile: Profile,
    instructions: String,
    tools: &'static [ToolEntry],
}

/// Where the agent runs, relative to this process.
enum AgentLocation {
    /// The agent runs on this machine, and talks to this process over stdio.
    Local(AppContext, Arc<LocalServerState>),
    /// The agent connects over HTTP, and may run on any machine.
    Remote(Arc<Backend>, Caller),
}

impl Server {
    async fn run_tool(&self, tool: &ToolEntry, arguments: Value) -> Result<Value> {
        let context = self.tool_context()?;
        (tool.call)(&context, arguments).await
    }

    fn tool_context(&self) -> Result<ToolContext<'_>> {
        let mut context = match &self.location {
            AgentLocation::Local(app, state) => {
                ToolContext { client: app.client()?, local: Some((app, state)) }
            }
            AgentLocation::Remote(backend, caller) => ToolContext {
                client: BackendClient { backend, caller: caller.clone() },
                local: None,
            },
        };
        context.client.caller.is_tool_call = true;
        Ok(context)
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new(
                self.profile.program(),
                env!("CARGO_PKG_VERSION"),
            ))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(
            self.tools.iter().map(|tool| (tool.describe)()).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some(tool) = self.tools.iter().find(|tool| tool.name == request.name) else {
            return Err(ErrorData::invalid_params(
                format!("no tool is named `{}`", request.name),
                None,
            ));
        };
        let arguments = request.arguments.unwrap_or_default();
        let result = match self.run_tool(tool, Value::Object(arguments)).await {
            Ok(output) => CallToolResult::structured(output),
            Err(error) => {
                error_log::log_sources(&error);
                let hint = error.joined_hints().map(|hint| self.profile.rewrite_commands(&hint));
                CallToolResult::structured_error(json!({"error": error.message, "hint": hint}))
            }
        };
        Ok(result.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tool_names::PRE_APPROVED;

    #[test]
    fn wrappers_approve_all_tools_but_those_that_reach_out() {
        let tool_names = TOOLS.map(|tool| tool.name);
        let needing_approval: Vec<_> =
            tool_names.into_iter().filter(|name| !PRE_APPROVED.contains(name)).collect();
        assert_eq!(needing_approval, ["call_api", "open_tunnel"]);
        assert!(PRE_APPROVED.iter().all(|name| tool_names.contains(name)));
    }
}
