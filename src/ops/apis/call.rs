//! Calls an operation of an extension API over HTTP.
//!
//! The API's credential is added to the request here, and is redacted from the response and from
//! any error, so that the caller never sees the credential.
//!
//! The retry here is of API calls. It applies only to safe operations, which are those that only
//! read data (GET and HEAD).

use std::time::Duration;

use jiff::Timestamp;
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION,
};
use reqwest::{Client, Method, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use super::log::{self, ApiCallRecord};
use super::{ApiPermission, ApiRow, redact};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::address::ServerAddress;
use crate::model::name::Name;
use crate::model::{event, limits};
use crate::openapi::{ApiOperation, ApiRequest};
use crate::ops::effective_role::effective_role_name;
use crate::ops::{Op, OpContext};
use crate::sys::{self, http};

/// The time allowed for a whole call, including all its retries and redirects.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The size at which a response body is truncated.
const MAX_BODY_BYTES: usize = 64 << 10;
/// The delay before each retry. The number of delays is also the limit on retries.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// The HTTP statuses that indicate a temporary failure, after which a safe request is retried.
const RETRYABLE_STATUSES: [u16; 4] = [429, 502, 503, 504];
const MAX_REDIRECTS: usize = 5;
/// The number of decimal digits that always survive being parsed as an `f64`.
const MAX_EXACT_DIGITS: usize = 15;

/// An operation that calls an extension API and records the call in the log.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallApi {
    pub api: Name,
    /// The id of the API operation to call.
    pub operation: String,
    /// The operation's parameters and request body, by name.
    pub inputs: Map<String, Value>,
    /// Whether the call comes from an agent that could not ask its user for approval. Such a call
    /// may only read.
    #[serde(default)]
    pub is_unapproved: bool,
}

/// The response of an extension API, with the credential redacted.
#[derive(Debug, Serialize, Deserialize)]
pub struct ApiResponse {
    pub status: u16,
    /// The body as parsed JSON. It is a string instead if the body is not JSON, or if parsing would
    /// change it.
    pub body: Value,
    /// Whether the body was truncated because it is too long.
    pub is_cut: bool,
    /// The `Location` header, which names a newly created resource or the target of a redirect that
    /// was not followed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
}

impl ApiResponse {
    /// Returns the body for a person to read. JSON is pretty-printed.
    pub fn text(&self) -> String {
        match self.body.as_str() {
            Some(text) => text.to_owned(),
            None => format!("{:#}", self.body),
        }
    }
}

impl Op for CallApi {
    const NAME: &'static str = "apis/call";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ApiResponse;

    fn max_wait(&self) -> Duration {
        CALL_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<ApiResponse> {
        limits::LABEL_BYTES.check(self.operation.len())?;
        limits::API_INPUT_BYTES.check(serde_json::to_string(&self.inputs)?.len())?;
        let mut db = cx.store.read().await?;
        let role = effective_role_name(&mut db, cx).await?;
        drop(db);

        // The record is saved before the call is made, so that no call is missing from the log.
        let mut record = ApiCallRecord::begin(cx, &self, role.clone())?;
        log::save(cx, &record).await?;

        let result = self.authorize_and_call(cx, role.as_ref()).await;

        // The API may already have acted, so the caller must get the result even if the log cannot
        // be updated.
        record.set_result(&result);
        if let Err(error) = log::save(cx, &record).await {
            tracing::error!(error = error.message, "cannot record how a call ended");
        }
        result
    }
}

impl CallApi {
    /// Looks up the API operation, checks that the caller may call it, and calls it.
    async fn authorize_and_call(
        &self,
        cx: &OpContext<'_>,
        role: Option<&Name>,
    ) -> Result<ApiResponse> {
        let mut db = cx.store.read().await?;
        let api = super::get(&mut db, &self.api).await?;
        let operation = super::get_operation(&mut db, &api.name, &self.operation).await?;
        let granted_roles = super::granted_roles(&mut db, &api.name).await?;
        if !ApiPermission::for_role(role, &granted_roles).permits(operation.is_safe()) {
            return Err(not_granted_error(&api, &operation, role));
        }
        // The database connection must not be held while waiting for the API.
        drop(db);

        if self.is_unapproved && !operation.is_safe() {
            return Err(unapproved_error(&operation));
        }
        call_operation(cx, &api, &operation, &self.inputs).await
    }
}

/// Returns the error for a caller whose role, or lack of one, does not permit the operation.
fn not_granted_error(api: &ApiRow, operation: &ApiOperation, role: Option<&Name>) -> Error {
    let message = match role {
        Some(role) => format!("the role `{role}` is not granted `{}`", api.name),
        None => format!(
            "`{}` changes something, which requires a role that is granted `{}`",
            operation.id, api.name
        ),
    };
    let role_name = role.map_or("ROLE", Name::as_str);
    let hint = format!("an owner can run `cyborgy roles edit {role_name} --api {}`", api.name);
    Error::new(ErrorKind::Forbidden, message).hint(hint)
}

/// Returns the error for an operation that needs the user's approval when nobody can be asked.
fn unapproved_error(operation: &ApiOperation) -> Error {
    let message =
        format!("`{}` changes something, and nobody can be asked to approve it", operation.id);
    let hint = "the user can start the agent on a terminal, or through `cybo --approve all`";
    Error::new(ErrorKind::Forbidden, message).hint(hint)
}

/// Builds the HTTP request, sends it with the API's credential and reads the response, all within
/// [`CALL_TIMEOUT`].
async fn call_operation(
    cx: &OpContext<'_>,
    api: &ApiRow,
    operation: &ApiOperation,
    inputs: &Map<String, Value>,
) -> Result<ApiResponse> {
    let base_url = api.parse_base_url()?;
    let request = operation.build_request(&base_url, inputs)?;

    // An API with no credential has an empty secret, for which nothing is redacted.
    let mut secret = String::new();
    let mut credential = None;
    if let Some(sealed) = &api.sealed {
        secret = cx.store.unseal(sealed, &api.credential_scope())?;
        credential = Some(credential_header(api, &secret)?);
    }

    let send_and_read = async {
        let response = send_with_retries(operation, request, &base_url, credential).await?;
        read_response(response, &secret).await
    };
    let error = match tokio::time::timeout(CALL_TIMEOUT, send_and_read).await {
        Ok(Ok(response)) => return Ok(response),
        Ok(Err(error)) => error,
        Err(_) => {
            Error::failed(format!("no response came within {} seconds", CALL_TIMEOUT.as_secs()))
        }
    };

    let message = redact::redact_credential(&error.message, &secret);
    let hint = if operation.is_safe() {
        "try again later"
    } else {
        "check whether the call took effect before you try again"
    };
    Err(Error { message, ..error }.with_context(format!("the API `{}`", api.name)).hint(hint))
}

/// Returns the scheme, host and port of an API's base URL.
pub fn origin_address(base_url: &Url) -> Result<ServerAddress> {
    base_url.origin().ascii_serialization().parse()
}

/// Returns the HTTP header that carries `secret` to the API, or fails if it cannot be sent in one.
///
/// The secret is sent as a bearer token, unless the API names a header for it.
pub fn credential_header(api: &ApiRow, secret: &str) -> Result<(HeaderName, HeaderValue)> {
    limits::CREDENTIAL_BYTES.check(secret.len())?;
    let (name, value) = match &api.header {
        Some(name) => (parse_header_name(name)?, secret.to_owned()),
        None => (AUTHORIZATION, format!("Bearer {secret}")),
    };
    if secret.is_empty() {
        return Err(Error::invalid("the credential is empty").hint("pipe in the key"));
    }
    let mut value = match HeaderValue::from_str(&value) {
        Ok(value) if secret.is_ascii() => value,
        _ => {
            return Err(Error::invalid("the credential has to be one line of ASCII")
                .hint("pipe in just the key"));
        }
    };
    value.set_sensitive(true);
    Ok((name, value))
}

fn parse_header_name(name: &str) -> Result<HeaderName> {
    name.parse().map_err(|_| {
        Error::invalid("`--header` takes just a header's name").hint("write it as in X-Api-Key")
    })
}

/// Sends a request, following redirects and retrying after temporary failures.
///
/// Only a safe operation is ever sent more than once, and a redirect is followed only if it stays
/// within the API's base URL.
async fn send_with_retries(
    operation: &ApiOperation,
    mut request: ApiRequest,
    base_url: &Url,
    credential: Option<(HeaderName, HeaderValue)>,
) -> Result<Response> {
    let client = http::client_for(&origin_address(base_url)?)?;
    let method = Method::from_bytes(operation.method.as_bytes()).unwrap_or_default();
    let mut retry_delays = RETRY_DELAYS.into_iter();
    let mut redirect_count = 0;
    loop {
        let result = send_once(&client, &method, &request, credential.as_ref()).await;
        if !operation.is_safe() {
            return result.map_err(http::request_error);
        }

        if let Ok(response) = &result
            && let Some(target) = redirect_target(response, &request.url)
            && is_within_base_url(&target, base_url)
            && redirect_count < MAX_REDIRECTS
        {
            redirect_count += 1;
            request.url = target;
            continue;
        }

        let is_retryable = match &result {
            Ok(response) => RETRYABLE_STATUSES.contains(&response.status().as_u16()),
            Err(_) => true,
        };
        if is_retryable && let Some(delay) = retry_delays.next() {
            tokio::time::sleep(delay).await;
            continue;
        }
        return result.map_err(http::request_error);
    }
}

async fn send_once(
    client: &Client,
    method: &Method,
    request: &ApiRequest,
    credential: Option<&(HeaderName, HeaderValue)>,
) -> reqwest::Result<Response> {
    let mut builder = client
        .request(method.clone(), request.url.clone())
        .header(ACCEPT, "application/json, */*;q=0.5");
    for (name, value) in &request.headers {
        builder = builder.header(name, value);
    }
    if let Some(credential) = credential {
        // `headers` replaces any header of the same name, whereas `header` would add a second one.
        builder = builder.headers(HeaderMap::from_iter([credential.clone()]));
    }
    if let Some(body) = &request.body {
        builder = builder.body(body.clone());
    }
    builder.send().await
}

/// Returns the URL that a response redirects to, or `None` if it is not a valid redirect.
fn redirect_target(response: &Response, request_url: &Url) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    request_url.join(location).ok()
}

/// Returns whether `url` has the same origin as `base_url`, has no user name, and has a path at or
/// below the base URL's path.
fn is_within_base_url(url: &Url, base_url: &Url) -> bool {
    if url.origin() != base_url.origin() || !url.username().is_empty() {
        return false;
    }
    // The trailing slashes keep a path such as `/v10` from counting as below `/v1`.
    let path = format!("{}/", url.path());
    let base_path = format!("{}/", base_url.path().trim_end_matches('/'));
    path.starts_with(&base_path)
}

/// Reads a response, redacts `secret` from it, and truncates its body to [`MAX_BODY_BYTES`].
async fn read_response(mut response: Response, secret: &str) -> Result<ApiResponse> {
    let status = response.status().as_u16();
    let location = redacted_header(&response, LOCATION, secret);
    let content_type = redacted_header(&response, CONTENT_TYPE, secret);

    // If the body were cut in the middle of the credential, the start of the credential would not
    // be recognised and redacted. So this reads past the size limit, redacts, and then drops at
    // least a margin that is long enough for the credential in any encoding.
    let margin_bytes = 2 * redact::MAX_ENCODING_EXPANSION * secret.len();
    let read_limit = MAX_BODY_BYTES + 2 * margin_bytes;
    let mut bytes = Vec::new();
    while bytes.len() <= read_limit
        && let Some(chunk) = response.chunk().await.map_err(http::request_error)?
    {
        bytes.extend(chunk);
    }
    let mut text = redact::redact_credential(&String::from_utf8_lossy(&bytes), secret);
    let is_cut = bytes.len() > read_limit || text.len() > MAX_BODY_BYTES;
    if is_cut {
        let kept_bytes = MAX_BODY_BYTES.min(text.len().saturating_sub(margin_bytes));
        text.truncate(text.floor_char_boundary(kept_bytes));
    }

    let body = if looks_binary(&bytes) {
        let content_type = content_type.as_deref().unwrap_or("unknown");
        Value::String(format!("(binary data of type {content_type}, not shown)"))
    } else if !is_cut && let Some(json) = parse_json_losslessly(&text) {
        json
    } else {
        Value::String(text)
    };
    Ok(ApiResponse { status, body, is_cut, location })
}

/// Returns the value of a response header with `secret` redacted from it.
fn redacted_header(response: &Response, name: HeaderName, secret: &str) -> Option<String> {
    let value = response.headers().get(name)?;
    Some(redact::redact_credential(&String::from_utf8_lossy(value.as_bytes()), secret))
}

/// Returns whether `bytes` holds control characters that do not occur in text. Backspace, escape
/// and whitespace characters are accepted as text.
fn looks_binary(bytes: &[u8]) -> bool {
    // The gap from 0x08 to 0x0d is backspace and whitespace, and 0x1b is escape.
    bytes.iter().any(|byte| matches!(byte, 0x00..=0x07 | 0x0e..=0x1a))
}

/// Parses `text` as JSON. Returns `None` if it is not JSON, if it is nested too deeply to be passed
/// on, or if parsing has changed one of its numbers.
fn parse_json_losslessly(text: &str) -> Option<Value> {
    let json: Value = serde_json::from_str(text).ok()?;
    if !event::is_within_depth_limit(&json) {
        return None;
    }
    let reserialized = json.to_string();
    let has_same_numbers = long_numbers(text).eq(long_numbers(&reserialized));
    has_same_numbers.then_some(json)
}

/// Returns the runs of digits and decimal points in `text` that are long enough for parsing to have
/// rounded them.
fn long_numbers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.')
        .filter(|number| number.len() > MAX_EXACT_DIGITS)
}

impl ApiCallRecord {
    /// Creates the record for a call that is about to be made. Its result is `unfinished`.
    fn begin(cx: &OpContext<'_>, call: &CallApi, role: Option<Name>) -> Result<Self> {
        Ok(Self {
            id: sys::new_id()?,
            called_at: Timestamp::now(),
            user: cx.user.to_owned(),
            workspace: cx.workspace().to_owned(),
            role,
            agent: cx.caller.agent.clone(),
            session: cx.agent_lease().map(|lease| lease.session.clone()),
            api: call.api.clone(),
            operation: call.operation.clone(),
            result: "unfinished".to_owned(),
        })
    }

    /// Sets the record's result from the way in which the call ended.
    fn set_result(&mut self, result: &Result<ApiResponse>) {
        self.result = match result {
            Ok(response) => response.status.to_string(),
            Err(error) => match error.kind {
                ErrorKind::Forbidden => "refused".to_owned(),
                ErrorKind::Invalid | ErrorKind::NotFound => "invalid".to_owned(),
                _ => "failed".to_owned(),
            },
        };
    }
}
