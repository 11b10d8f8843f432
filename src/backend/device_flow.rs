//! The device flow of RFC 8628: its messages, and the terminal's side of it.

use std::time::Duration;

use reqwest::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::RemoteBackend;
use crate::error::{Error, ErrorKind, Result};

pub const AUTHORIZATION_PATH: &str = "/oauth/device_authorization";
pub const TOKEN_PATH: &str = "/oauth/token";
pub const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:device_code";
const CLIENT_ID: (&str, &str) = ("client_id", "cyborgy");
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub struct DeviceAuthorization {
    pub device_code: String,
    pub user_code: String,
    pub verification_uri: String,
    pub verification_uri_complete: String,
    pub expires_in: u32,
    pub interval: u32,
}

pub async fn request_authorization(
    remote: &RemoteBackend,
    device_name: &str,
) -> Result<DeviceAuthorization> {
    let request =
        remote.post_request(AUTHORIZATION_PATH)?.form(&[CLIENT_ID, ("device_name", device_name)]);
    match remote.send(request, PATIENCE).await? {
        (StatusCode::OK, answer) => remote.parse_response(&answer),
        (status, body) => Err(remote.error_from_response(status, &body)),
    }
}

/// Waits for the user's decision, also through a restart of the server, and answers the token.
pub async fn poll_for_token(
    remote: &RemoteBackend,
    authorization: &DeviceAuthorization,
) -> Result<String> {
    let deadline = Instant::now() + Duration::from_secs(authorization.expires_in.into());
    let mut interval = Duration::from_secs(authorization.interval.max(1).into());
    let refused = |message: &str| {
        Err(Error::new(ErrorKind::Unauthenticated, message).hint("run `cyborgy login` again"))
    };
    while Instant::now() < deadline {
        sleep(interval).await;
        let request = remote.post_request(TOKEN_PATH)?.form(&[
            CLIENT_ID,
            ("grant_type", GRANT_TYPE),
            ("device_code", &authorization.device_code),
        ]);
        let Ok((status, body)) = remote.send(request, PATIENCE).await else { continue };
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        match (answer["access_token"].as_str(), answer["error"].as_str()) {
            (Some(token), _) => return Ok(token.to_owned()),
            (_, Some("authorization_pending")) => {}
            (_, Some("slow_down")) => interval += Duration::from_secs(5),
            (_, Some("access_denied")) => return refused("the login was denied"),
            (_, Some("expired_token")) => break,
            _ if status.is_server_error() => {}
            _ => return Err(remote.error_from_response(status, &body)),
        }
    }
    refused("the code expired before it was approved")
}
