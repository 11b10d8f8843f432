//! Serves the two endpoints of the OAuth device flow (RFC 8628), which `cyborgy login` uses.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Form, Json};
use serde::Deserialize;
use serde_json::json;

use super::AppState;
use super::origin_guard::RequestInfo;
use crate::client::device_flow::{DeviceAuthorization, GRANT_TYPE};
use crate::error::Result;
use crate::ops::accounts::device::{self, DeviceCodes, DevicePoll};

/// The form fields of both endpoints. Each endpoint reads only the fields that it needs.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DeviceFlowForm {
    /// The fallback for `device_name`. Clients are not registered, so the id has no other use.
    client_id: String,
    /// The name that is shown to the user who approves the login.
    device_name: Option<String>,
    grant_type: String,
    device_code: String,
}

/// Starts a login, and returns its codes and the URL at which the user approves it.
pub async fn authorize(
    app: AppState,
    Extension(request_info): Extension<RequestInfo>,
    Form(form): Form<DeviceFlowForm>,
) -> Result<Json<DeviceAuthorization>> {
    let device_name = form.device_name.unwrap_or(form.client_id);
    let DeviceCodes { device_code, user_code } =
        device::begin(&app.store, &device_name, &request_info.peer_ip).await?;
    let verification_uri = format!("{}/device", request_info.base_url);
    Ok(Json(DeviceAuthorization {
        verification_uri_complete: format!("{verification_uri}?user_code={user_code}"),
        verification_uri,
        device_code,
        user_code,
        expires_in: device::CODE_LIFETIME.as_secs() as u32,
        interval: device::POLL_INTERVAL.as_secs() as u32,
    }))
}

/// Responds to a client's poll with the access token, or with the reason why there is none.
pub async fn token(app: AppState, Form(form): Form<DeviceFlowForm>) -> Result<Response> {
    if form.grant_type != GRANT_TYPE {
        return Ok(oauth_error("unsupported_grant_type"));
    }
    let response = match device::poll(&app.store, &form.device_code).await? {
        DevicePoll::Granted(token) => {
            Json(json!({"access_token": token, "token_type": "Bearer"})).into_response()
        }
        DevicePoll::Pending => oauth_error("authorization_pending"),
        DevicePoll::SlowDown => oauth_error("slow_down"),
        DevicePoll::Denied => oauth_error("access_denied"),
        DevicePoll::Expired => oauth_error("expired_token"),
    };
    Ok(response)
}

/// Returns an error response with one of the error codes that OAuth defines.
fn oauth_error(code: &str) -> Response {
    (StatusCode::BAD_REQUEST, Json(json!({"error": code}))).into_response()
}
