//! The routes for programs, which take a bearer token and never a cookie.

use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Deserialize;

use super::monitoring::{OpName, UserName};
use super::{App, AppState, memory_budget};
use crate::backend::Backend;
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::{AccessLevel, Principal};
use crate::model::limits;
use crate::model::workspace::{self, Caller, WorkspaceIdentity};
use crate::ops::accounts::auth;
use crate::ops::registry;
use crate::sys;

/// Whose token the request bears. It is checked before any of the body is read.
pub struct Bearer(Principal);

impl FromRequestParts<Arc<App>> for Bearer {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> Result<Self> {
        // Taken out, so that nothing further in can log it.
        let header = request.headers.remove(AUTHORIZATION);
        let secret = header
            .as_ref()
            .and_then(|header| header.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let refusal = |message| {
            Error::new(ErrorKind::Unauthenticated, message).hint(
                "run `cyborgy login`, or set CYBORGY_TOKEN to a token from `cyborgy tokens create`",
            )
        };
        let (_, secret) = secret.ok_or_else(|| refusal("the server needs a token"))?;
        let principal = auth::authenticate_bearer(&app.store, secret.trim()).await?;
        principal.map(Self).ok_or_else(|| {
            refusal(
                "the server does not know this token: it is revoked, expired or another server's",
            )
        })
    }
}

pub async fn handle_op(
    app: AppState,
    Bearer(principal): Bearer,
    Path(name): Path<String>,
    request: Request,
) -> Response {
    let user = Extension(UserName(principal.user.clone()));
    (user, run(&app, principal, &name, request).await).into_response()
}

async fn run(app: &App, principal: Principal, name: &str, request: Request) -> Result<Response> {
    let entry = registry::HANDLERS.iter().find(|entry| entry.name == name);
    let entry = entry.ok_or_else(|| {
        Error::not_found("the server does not have this operation").hint("upgrade the server")
    })?;
    let header = request.headers().get(CONTENT_LENGTH);
    let length: Option<usize> = header.and_then(|length| length.to_str().ok()?.parse().ok());
    limits::REQUEST_BYTES.check(length.unwrap_or(0))?;
    let permit = memory_budget::reserve_request(length).await;
    let body = read_body(request.into_body(), length.unwrap_or(0)).await?;
    let start = |body: &[u8]| (entry.run)(app.store.clone(), principal.clone(), body);
    let answer = if entry.has_large_response {
        let make = || async { start(&body).await.map(|json| ((), json)) };
        memory_budget::build_large_response(make).await.map(|((), json)| json)
    } else {
        let running = start(&body);
        drop(body);
        sys::run_detached(async move {
            let json = running.await;
            // The op has held what the request brought until now.
            drop(permit);
            json.map(Bytes::from)
        })
        .await
    };
    let answer = answer.map(|json| ([(CONTENT_TYPE, "application/json")], json));
    Ok((Extension(OpName(entry.name)), answer).into_response())
}

/// Reads a body into one buffer of the announced size, so that it is never in memory twice.
async fn read_body(body: Body, length: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length);
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| Error::invalid("the request broke off"))?;
        limits::REQUEST_BYTES.check(bytes.len() + chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// An agent elsewhere has no folder here, so the address says whom it works for.
#[derive(Deserialize)]
pub struct McpQuery {
    workspace: Option<String>,
    role: Option<String>,
    agent: Option<String>,
}

pub async fn handle_mcp(
    app: AppState,
    Bearer(principal): Bearer,
    Query(whose): Query<McpQuery>,
    request: Request,
) -> Result<Response> {
    let named = whose.workspace.as_deref().map(workspace::normalize_id);
    let id = named.or(principal.grant.workspace.clone()).ok_or_else(|| {
        Error::usage("no workspace is named").hint(
            "add `?workspace=ID` to the address; `cyborgy workspace show` gives a project's id",
        )
    })?;
    let caller = Caller {
        workspace: WorkspaceIdentity::from_id(id),
        is_tool_call: true,
        role: whose.role.map(|role| role.parse()).transpose()?,
        agent: whose.agent,
    };
    let caller = principal.authorize(AccessLevel::Workspace, caller)?;
    let user = Extension(UserName(principal.user.clone()));
    let answering = crate::mcp::handle_http(
        Backend::for_principal(&app.store, principal),
        caller,
        app.profile,
        request,
    );
    Ok((user, answering.await.map(Body::new)).into_response())
}
