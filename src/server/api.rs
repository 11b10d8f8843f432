//! Serves operations and MCP to programs. These routes accept a bearer token, and never a cookie.

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, Request};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Deserialize;

use super::bearer::Bearer;
use super::monitoring::{OpName, UserName};
use super::{App, AppState, memory_budget};
use crate::client::Backend;
use crate::error::{Error, Result};
use crate::model::access::{AccessLevel, Principal};
use crate::model::workspace::{Caller, WorkspaceIdentity};
use crate::model::{limits, workspace_id};
use crate::ops::registry;
use crate::sys;

/// Runs the operation ("op") that the path names, and responds with its output or error as JSON.
pub async fn handle_op(
    app: AppState,
    Bearer(principal): Bearer,
    Path(op_name): Path<String>,
    request: Request,
) -> Response {
    let user_name = Extension(UserName(principal.user.clone()));
    let result = run_op(&app, principal, &op_name, request).await;
    (user_name, result).into_response()
}

/// Reads the request's body and runs the operation, both within the memory budget.
async fn run_op(
    app: &App,
    principal: Principal,
    op_name: &str,
    request: Request,
) -> Result<Response> {
    let Some(handler) = registry::find(op_name) else {
        let error = Error::not_found("the server does not have this operation");
        return Err(error.hint("upgrade the server"));
    };
    let declared_length = content_length(&request);
    limits::REQUEST_BYTES.check(declared_length.unwrap_or(0))?;
    let permit = memory_budget::reserve_request(declared_length).await;
    let body = read_body(request.into_body(), declared_length.unwrap_or(0)).await?;

    let start_op = |body: &[u8]| (handler.run)(app.store.clone(), principal.clone(), body);
    let result = if handler.has_large_response {
        // `build_large_response` can return details beside the body. None are needed, hence `()`.
        let build = || async { start_op(&body).await.map(|json| ((), json)) };
        memory_budget::build_large_response(build).await.map(|((), json)| json)
    } else {
        let op_future = start_op(&body);
        // The future owns the parsed request, so the raw bytes can be freed before it runs.
        drop(body);
        sys::run_detached(async move {
            let result = op_future.await;
            // The permit is held until here, because the operation keeps the request in memory.
            drop(permit);
            result.map(Bytes::from)
        })
        .await
    };
    let response = result.map(|json| ([(CONTENT_TYPE, "application/json")], json));
    Ok((Extension(OpName(handler.name)), response).into_response())
}

/// Returns the value of the `Content-Length` header, or `None` if it is missing or malformed.
pub fn content_length(request: &Request) -> Option<usize> {
    let header = request.headers().get(CONTENT_LENGTH)?;
    header.to_str().ok()?.parse().ok()
}

/// Reads a body into one buffer of the declared length, so that it is never in memory twice.
async fn read_body(body: Body, declared_length: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(declared_length);
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| Error::invalid("the request broke off"))?;
        limits::REQUEST_BYTES.check(bytes.len() + chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// The query of the MCP endpoint. A remote agent has no working directory on the server, so it
/// names its workspace, its role and itself in the URL.
#[derive(Deserialize)]
pub struct McpQuery {
    workspace: Option<String>,
    role: Option<String>,
    agent: Option<String>,
}

/// Serves an MCP request for the workspace in the query, or else for the workspace that the token
/// is limited to.
pub async fn handle_mcp(
    app: AppState,
    Bearer(principal): Bearer,
    Query(query): Query<McpQuery>,
    request: Request,
) -> Result<Response> {
    let requested_workspace = query.workspace.as_deref().map(workspace_id::normalize_id);
    let Some(workspace_id) = requested_workspace.or(principal.grant.workspace.clone()) else {
        return Err(Error::usage("no workspace is named").hint(
            "add `?workspace=ID` to the address; `cyborgy workspace show` gives a project's id",
        ));
    };
    let caller = Caller {
        workspace: WorkspaceIdentity::from_id(workspace_id),
        is_tool_call: true,
        agent_scope: None,
        role: query.role.map(|role| role.parse()).transpose()?,
        agent: query.agent,
    };
    let caller = principal.authorize(AccessLevel::Workspace, caller)?;
    let user_name = Extension(UserName(principal.user.clone()));
    let backend = Backend::for_principal(&app.store, principal);
    let response = crate::mcp::handle_http(backend, caller, app.profile, request).await;
    Ok((user_name, response.map(Body::new)).into_response())
}
