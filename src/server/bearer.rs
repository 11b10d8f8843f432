//! Authenticates a program's request by its bearer token.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::HeaderValue;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;

use super::App;
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::Principal;
use crate::ops::accounts::auth;

/// An extractor for the principal that a request's bearer token belongs to. The token is checked
/// before any of the body is read.
pub struct Bearer(pub Principal);

/// An extractor for a request's bearer token, which has not been checked yet.
pub struct Token(String);

impl FromRequestParts<Arc<App>> for Bearer {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let token = Token::from_request_parts(parts, app).await?;
        Ok(Self(authenticate(app, &token).await?))
    }
}

impl FromRequestParts<Arc<App>> for Token {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<App>) -> Result<Self> {
        // The header is removed from the request, so that no later code can log the token.
        let header = parts.headers.remove(AUTHORIZATION);
        match header.as_ref().and_then(parse_bearer_token) {
            Some(token) => Ok(Self(token.to_owned())),
            None => Err(unauthenticated_error("the server needs a token")),
        }
    }
}

/// Returns the principal that `token` belongs to.
pub async fn authenticate(app: &App, token: &Token) -> Result<Principal> {
    auth::authenticate_bearer(&app.store, &token.0).await?.ok_or_else(|| {
        unauthenticated_error(
            "the server does not know this token: it is revoked, expired or another server's",
        )
    })
}

/// Returns the token in an `Authorization` header, or `None` if its scheme is not `Bearer`.
fn parse_bearer_token(header: &HeaderValue) -> Option<&str> {
    let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") { Some(token.trim()) } else { None }
}

fn unauthenticated_error(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message)
        .hint("run `cyborgy login`, or set CYBORGY_TOKEN to a token from `cyborgy tokens create`")
}
