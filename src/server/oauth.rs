//! The server's side of the device flow, in the words of RFC 8628.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Form, Json};
use serde::Deserialize;
use serde_json::json;

use super::State;
use super::door::Visit;
use crate::backend::device_flow::{Authorization, GRANT_TYPE};
use crate::error::Result;
use crate::ops::accounts::device::{self, Codes, Poll};

/// Clients are not registered, so `client_id` only serves as a name.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    client_id: String,
    device_name: Option<String>,
    grant_type: String,
    device_code: String,
}

pub async fn authorize(
    app: State,
    Extension(visit): Extension<Visit>,
    Form(fields): Form<Fields>,
) -> Result<Json<Authorization>> {
    let Codes { device_code, user_code } =
        device::begin(&app.store, &fields.device_name.unwrap_or(fields.client_id), &visit.peer)
            .await?;
    let verification_uri = format!("{}/device", visit.address);
    Ok(Json(Authorization {
        verification_uri_complete: format!("{verification_uri}?user_code={user_code}"),
        verification_uri,
        device_code,
        user_code,
        expires_in: device::LIFETIME.as_secs() as u32,
        interval: device::INTERVAL.as_secs() as u32,
    }))
}

pub async fn token(app: State, Form(fields): Form<Fields>) -> Result<Response> {
    let refusal =
        |error: &str| Ok((StatusCode::BAD_REQUEST, Json(json!({"error": error}))).into_response());
    if fields.grant_type != GRANT_TYPE {
        return refusal("unsupported_grant_type");
    }
    match device::poll(&app.store, &fields.device_code).await? {
        Poll::Granted(token) => {
            Ok(Json(json!({"access_token": token, "token_type": "Bearer"})).into_response())
        }
        Poll::Pending => refusal("authorization_pending"),
        Poll::TooSoon => refusal("slow_down"),
        Poll::Denied => refusal("access_denied"),
        Poll::Expired => refusal("expired_token"),
    }
}
