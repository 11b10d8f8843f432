//! The server's side of the device flow, in the words of RFC 8628.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Form, Json};
use serde::Deserialize;
use serde_json::json;

use super::AppState;
use super::origin_guard::RequestInfo;
use crate::backend::device_flow::{DeviceAuthorization, GRANT_TYPE};
use crate::error::Result;
use crate::ops::accounts::device::{self, DeviceCodes, DevicePoll};

/// Clients are not registered, so `client_id` only serves as a name.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DeviceFlowForm {
    client_id: String,
    device_name: Option<String>,
    grant_type: String,
    device_code: String,
}

pub async fn authorize(
    app: AppState,
    Extension(visit): Extension<RequestInfo>,
    Form(fields): Form<DeviceFlowForm>,
) -> Result<Json<DeviceAuthorization>> {
    let DeviceCodes { device_code, user_code } =
        device::begin(&app.store, &fields.device_name.unwrap_or(fields.client_id), &visit.peer_ip)
            .await?;
    let verification_uri = format!("{}/device", visit.base_url);
    Ok(Json(DeviceAuthorization {
        verification_uri_complete: format!("{verification_uri}?user_code={user_code}"),
        verification_uri,
        device_code,
        user_code,
        expires_in: device::CODE_LIFETIME.as_secs() as u32,
        interval: device::POLL_INTERVAL.as_secs() as u32,
    }))
}

pub async fn token(app: AppState, Form(fields): Form<DeviceFlowForm>) -> Result<Response> {
    let refusal =
        |error: &str| Ok((StatusCode::BAD_REQUEST, Json(json!({"error": error}))).into_response());
    if fields.grant_type != GRANT_TYPE {
        return refusal("unsupported_grant_type");
    }
    match device::poll(&app.store, &fields.device_code).await? {
        DevicePoll::Granted(token) => {
            Ok(Json(json!({"access_token": token, "token_type": "Bearer"})).into_response())
        }
        DevicePoll::Pending => refusal("authorization_pending"),
        DevicePoll::SlowDown => refusal("slow_down"),
        DevicePoll::Denied => refusal("access_denied"),
        DevicePoll::Expired => refusal("expired_token"),
    }
}
