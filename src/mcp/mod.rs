//! The MCP server, through which agents reach memory, skills and the workspace.

mod apis;
mod files;
mod memory;
mod session;
mod skills;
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

use self::session::LocalServerState;
use self::tool::{ToolContext, ToolEntry};
use crate::backend::{AppContext, Backend, BackendClient};
use crate::error::{Error, Result};
use crate::launch;
use crate::model::limits;
use crate::model::profile::Profile;
use crate::model::workspace::Caller;
use crate::sys::env;

const TOOLS: [ToolEntry; 13] = [
    ToolEntry::new::<memory::Remember>(),
    ToolEntry::new::<memory::Recall>(),
    ToolEntry::new::<memory::Forget>(),
    ToolEntry::new::<skills::SearchSkills>(),
    ToolEntry::new::<skills::LoadSkill>(),
    ToolEntry::new::<workspace::GetWorkspace>(),
    ToolEntry::new::<session::SessionHistory>(),
    ToolEntry::new::<files::SendFileToUser>(),
    ToolEntry::new::<files::ShowFile>(),
    ToolEntry::new::<apis::SearchApis>(),
    ToolEntry::new::<apis::CallApi>(),
    ToolEntry::new::<tunnels::OpenTunnel>(),
    ToolEntry::new::<tunnels::CloseTunnel>(),
];

const INSTRUCTIONS: &str = "The memory, skills and role that all agents on this project share. \
                            Use `recall` before a task, and `remember` for what a later session \
                            should know.";

/// Serves on stdin and stdout until stdin closes. Only a tool call opens the store.
pub async fn serve(site: AppContext, instructions: Option<String>) -> Result<()> {
    if site.env.var(env::STALE_CACHE).is_some() {
        let site = site.clone();
        tokio::spawn(async move { launch::sync_skills(&site).await.map(drop) });
    }
    let (profile, instructions) =
        (site.profile, instructions.unwrap_or_else(|| INSTRUCTIONS.to_owned()));
    let launch = Arc::<LocalServerState>::default();
    let server = Server { seat: Seat::Here(site, launch.clone()), profile, instructions };
    let failed = |error: &dyn std::error::Error| {
        Error::failed(format!("the MCP connection failed: {error}"))
    };
    let served = match server.serve(rmcp::transport::stdio()).await {
        Ok(running) => running.waiting().await.map(drop).map_err(|error| failed(&error)),
        // A client may leave after a lone `server/discover`, or before it.
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(failed(&error)),
    };
    launch.shutdown().await;
    served
}

/// Answers one request of streamable HTTP. It keeps no session, so any replica can take the next.
pub async fn handle_http(
    backend: Backend,
    caller: Caller,
    profile: Profile,
    request: Request,
) -> Response<impl HttpBody<Data = Bytes, Error = Infallible>> {
    let backend = Arc::new(backend);
    let server = move || {
        Ok(Server {
            seat: Seat::Elsewhere(backend.clone(), caller.clone()),
            profile,
            instructions: INSTRUCTIONS.to_owned(),
        })
    };
    // The server has checked the Host and the Origin already, by its own addresses.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts()
        .with_max_request_body_bytes(limits::PROMPT_BYTES.max);
    StreamableHttpService::new(server, Arc::new(NeverSessionManager::default()), config)
        .handle(request)
        .await
}

struct Server {
    seat: Seat,
    profile: Profile,
    instructions: String,
}

/// Where the agent runs.
enum Seat {
    Here(AppContext, Arc<LocalServerState>),
    Elsewhere(Arc<Backend>, Caller),
}

impl Seat {
    fn desk(&self) -> Result<ToolContext<'_>> {
        let mut desk = match self {
            Self::Here(site, launch) => {
                ToolContext { client: site.client()?, local: Some((site, launch)) }
            }
            Self::Elsewhere(backend, caller) => ToolContext {
                client: BackendClient { backend, caller: caller.clone() },
                local: None,
            },
        };
        desk.client.caller.is_tool_call = true;
        Ok(desk)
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
        let calling = async { (tool.call)(&self.seat.desk()?, Value::Object(arguments)).await };
        let result = match calling.await {
            Ok(output) => CallToolResult::structured(output),
            Err(Error { message, hint, .. }) => {
                let hint = hint.map(|hint| self.profile.rewrite_commands(&hint));
                CallToolResult::structured_error(json!({"error": message, "hint": hint}))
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
        let asking = TOOLS.iter().map(|tool| tool.name).filter(|name| !PRE_APPROVED.contains(name));
        assert_eq!(Vec::from_iter(asking), ["call_api", "open_tunnel"]);
        assert!(PRE_APPROVED.iter().all(|name| TOOLS.iter().any(|tool| tool.name == *name)));
    }
}
