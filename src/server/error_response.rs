//! Converts an [`Error`] into an HTTP response.
//!
//! The body is the error as JSON, so a client shows the same error that a local call would.

use axum::Json;
use axum::http::header::WWW_AUTHENTICATE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};

use crate::error::{Error, ErrorKind};
use crate::error_log;

/// Returns the HTTP status for `error`. Also logs its sources at debug level, and its message if
/// the fault is the server's.
pub fn status_code(error: &Error) -> StatusCode {
    // Only the server's own faults are logged. The message for a rejected request may quote user
    // input.
    if matches!(error.kind, ErrorKind::Failed | ErrorKind::Unavailable | ErrorKind::Damaged) {
        tracing::error!(error = error.message, "a request failed");
    }
    error_log::log_sources(error);
    match error.kind {
        ErrorKind::Usage | ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::Forbidden => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::Throttled | ErrorKind::UsageLimit => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::AgentMissing | ErrorKind::Damaged | ErrorKind::Failed => {
            StatusCode::INTERNAL_SERVER_ERROR
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = (status_code(&self), Json(&self)).into_response();
        if self.kind == ErrorKind::Unauthenticated {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::decode_json;

    #[test]
    fn bad_json_is_the_servers_fault_only_if_it_came_from_the_store() {
        let stored = decode_json::<u8>("{", "a count").unwrap_err();
        assert_eq!(status_code(&stored), StatusCode::INTERNAL_SERVER_ERROR);

        let sent = Error::from(serde_json::from_str::<u8>("{").unwrap_err());
        assert_eq!(status_code(&sent), StatusCode::BAD_REQUEST);
    }
}
