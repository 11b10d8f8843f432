//! The messages of the OAuth device flow (RFC 8628), and the client's side of that flow.

use std::time::Duration;

use reqwest::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::RemoteBackend;
use crate::error::{Error, ErrorKind, Result};

/// The path of the endpoint that starts a login.
pub const AUTHORIZATION_PATH: &str = "/oauth/device_authorization";
/// The path of the endpoint that the client polls for its token.
pub const TOKEN_PATH: &str = "/oauth/token";
/// The `grant_type` that marks a token request as part of the device flow.
pub const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:device_code";
const CLIENT_ID_FIELD: (&str, &str) = ("client_id", "cyborgy");
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The time that is added to the polling interval whenever the server replies `slow_down`.
const SLOW_DOWN_INCREMENT: Duration = Duration::from_secs(5);

/// The server's response to a request to start a login.
#[derive(Serialize, Deserialize)]
pub struct DeviceAuthorization {
    /// The secret with which the client polls for its token.
    pub device_code: String,
    /// The short code that the user confirms in the browser.
    pub user_code: String,
    /// The address of the page on which the user enters the code.
    pub verification_uri: String,
    /// The address of the same page, with the code filled in.
    pub verification_uri_complete: String,
    /// The number of seconds until both codes expire.
    pub expires_in: u32,
    /// The number of seconds that the client has to wait between polls.
    pub interval: u32,
}

/// Starts a login, and returns the codes that the user and the client need to complete it.
pub async fn request_authorization(
    remote: &RemoteBackend,
    device_name: &str,
) -> Result<DeviceAuthorization> {
    let form = [CLIENT_ID_FIELD, ("device_name", device_name)];
    let request = remote.post_request(AUTHORIZATION_PATH)?.form(&form);
    let (status, body) = remote.send(request, REQUEST_TIMEOUT).await?;
    if status != StatusCode::OK {
        return Err(remote.error_from_response(status, &body));
    }
    remote.parse_response(&body)
}

/// Polls until the user approves the login, and returns the token. Fails if the user denies it or
/// the code expires.
///
/// Connection failures and server errors are retried, so a login survives a restart of the server.
pub async fn poll_for_token(
    remote: &RemoteBackend,
    authorization: &DeviceAuthorization,
) -> Result<String> {
    let deadline = Instant::now() + Duration::from_secs(authorization.expires_in.into());
    let mut interval = Duration::from_secs(authorization.interval.into()).max(MIN_POLL_INTERVAL);
    let form =
        [CLIENT_ID_FIELD, ("grant_type", GRANT_TYPE), ("device_code", &authorization.device_code)];
    while Instant::now() < deadline {
        sleep(interval).await;
        let request = remote.post_request(TOKEN_PATH)?.form(&form);
        let Ok((status, body)) = remote.send(request, REQUEST_TIMEOUT).await else {
            continue;
        };
        let response: Value = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(token) = response["access_token"].as_str() {
            return Ok(token.to_owned());
        }
        match response["error"].as_str() {
            Some("authorization_pending") => {}
            Some("slow_down") => interval += SLOW_DOWN_INCREMENT,
            Some("access_denied") => return Err(login_error("the login was denied")),
            Some("expired_token") => break,
            _ if status.is_server_error() => {}
            _ => return Err(remote.error_from_response(status, &body)),
        }
    }
    Err(login_error("the code expired before it was approved"))
}

fn login_error(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message).hint("run `cyborgy login` again")
}
