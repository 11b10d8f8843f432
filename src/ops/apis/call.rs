//! Calling an operation. The credential is added here, and hidden in all that comes back.

use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue, LOCATION};
use reqwest::{Method, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use super::log::{self, ApiCallRecord};
use super::{ApiPermission, ApiRow};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::model::address::ServerAddress;
use crate::model::name::Name;
use crate::model::openapi::{ApiOperation, ApiRequest};
use crate::model::{event, limits, redact};
use crate::ops::{Op, OpContext, roles};
use crate::sys::http;

/// For all its attempts and redirects.
const TIMEOUT: Duration = Duration::from_secs(30);
const BODY_BYTES: usize = 64 << 10;
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
const PASSING_FAULTS: [u16; 4] = [429, 502, 503, 504];
const REDIRECTS: usize = 5;

#[derive(Debug, Serialize, Deserialize)]
pub struct CallApi {
    pub api: Name,
    pub operation: String,
    pub inputs: Map<String, Value>,
    /// Whether an agent makes it that could not ask its user, so that it may only read.
    #[serde(default)]
    pub is_unapproved: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ApiResponse {
    pub status: u16,
    /// JSON, or a string: other text, and JSON that parsing would change.
    pub body: Value,
    /// Whether the body was longer.
    pub is_cut: bool,
    /// Of a redirect that was not followed, or of what was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
}

impl ApiResponse {
    /// The body, for people to read.
    pub fn text(&self) -> String {
        self.body.as_str().map_or_else(|| format!("{:#}", self.body), str::to_owned)
    }
}

impl Op for CallApi {
    const NAME: &'static str = "apis/call";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ApiResponse;

    fn max_wait(&self) -> Duration {
        TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<ApiResponse> {
        limits::LABEL_BYTES
            .check(self.operation.len())
            .and(limits::API_INPUT_BYTES.check(serde_json::to_string(&self.inputs)?.len()))?;
        let role = roles::effective_role_name(&mut *cx.store.read().await?, cx).await?;
        // Before the call, so that none is made that is not on record.
        let mut call = ApiCallRecord::begin(cx, &self, role.clone())?;
        log::save(cx, &call).await?;
        let answer = self.attempt(cx, role.as_ref()).await;
        call.set_result(&answer);
        // The API has acted by now, so its answer counts for more than our record.
        log::save(cx, &call).await.unwrap_or_else(|error| {
            tracing::error!(error = error.message, "cannot record how a call ended")
        });
        answer
    }
}

impl CallApi {
    async fn attempt(&self, cx: &OpContext<'_>, role: Option<&Name>) -> Result<ApiResponse> {
        let mut db = cx.store.read().await?;
        let api = super::get(&mut db, &self.api).await?;
        let operation = super::get_operation(&mut db, &api.name, &self.operation).await?;
        if !ApiPermission::for_role(role, &super::granted_roles(&mut db, &api.name).await?)
            .permits(operation.is_safe())
        {
            let cause = role.map_or_else(
                || {
                    format!(
                        "`{}` changes something, which takes a role that is granted `{}`",
                        operation.id, api.name
                    )
                },
                |role| format!("the role `{role}` is not granted `{}`", api.name),
            );
            let role = role.map_or("ROLE", Name::as_str);
            return Err(Error::new(ErrorKind::Forbidden, cause)
                .hint(format!("an owner can run `cyborgy roles edit {role} --api {}`", api.name)));
        }
        drop(db);
        if self.is_unapproved && !operation.is_safe() {
            let cause = format!(
                "`{}` changes something, and nobody can be asked to approve it",
                operation.id
            );
            let hint =
                "the user can start the agent on a terminal, or through `cybo --approve all`";
            return Err(Error::new(ErrorKind::Forbidden, cause).hint(hint));
        }

        let base = api.url()?;
        let request = operation.build_request(&base, &self.inputs)?;
        let secret = api
            .sealed
            .as_ref()
            .map(|sealed| cx.store.unseal(sealed, &api.credential_scope()))
            .transpose()?;
        let credential =
            secret.as_ref().map(|secret| credential_header(&api, secret)).transpose()?;
        let exchange = async {
            read(
                send(&operation, request, &base, credential).await?,
                secret.as_deref().unwrap_or_default(),
            )
            .await
        };
        let late =
            |_| Err(Error::failed(format!("it did not answer in {} seconds", TIMEOUT.as_secs())));
        tokio::time::timeout(TIMEOUT, exchange).await.unwrap_or_else(late).map_err(|error| {
            let hint = if operation.is_safe() {
                "try again later"
            } else {
                "check whether it took effect before you try again"
            };
            Error {
                message: redact::redact_credential(
                    &error.message,
                    secret.as_deref().unwrap_or_default(),
                ),
                ..error
            }
            .with_context(format!("the API `{}`", api.name))
            .hint(hint)
        })
    }
}

pub fn origin_address(base: &Url) -> Result<ServerAddress> {
    base.origin().ascii_serialization().parse()
}

pub fn credential_header(api: &ApiRow, secret: &str) -> Result<(HeaderName, HeaderValue)> {
    limits::CREDENTIAL_BYTES.check(secret.len())?;
    let (name, value) = match &api.header {
        Some(name) => (
            name.parse().map_err(|_| {
                Error::invalid("`--header` takes just a header's name")
                    .hint("write it as in X-Api-Key")
            })?,
            secret.to_owned(),
        ),
        None => (AUTHORIZATION, format!("Bearer {secret}")),
    };
    if secret.is_empty() {
        return Err(Error::invalid("the credential is empty").hint("pipe in the key"));
    }
    let value = HeaderValue::from_str(&value).ok().filter(|_| secret.is_ascii());
    let mut value = value.ok_or_else(|| {
        Error::invalid("the credential has to be one line of ASCII").hint("pipe in just the key")
    })?;
    value.set_sensitive(true);
    Ok((name, value))
}

/// Only what is safe is sent twice, by a retry or by a redirect, and only within the API's address.
async fn send(
    operation: &ApiOperation,
    mut request: ApiRequest,
    base: &Url,
    credential: Option<(HeaderName, HeaderValue)>,
) -> Result<Response> {
    let (client, method) = (
        http::client_for(&origin_address(base)?)?,
        Method::from_bytes(operation.method.as_bytes()).unwrap_or_default(),
    );
    let (mut pauses, mut redirects) = (RETRY_PAUSES.into_iter(), 0..REDIRECTS);
    loop {
        let mut attempt = client
            .request(method.clone(), request.url.clone())
            .header(ACCEPT, "application/json, */*;q=0.5");
        attempt = request
            .headers
            .iter()
            .fold(attempt, |attempt, (name, value)| attempt.header(name, value));
        attempt = attempt.headers(credential.clone().into_iter().collect());
        let answer = request
            .body
            .iter()
            .fold(attempt, |attempt, body| attempt.body(body.clone()))
            .send()
            .await;
        if !operation.is_safe() {
            return answer.map_err(http::request_error);
        }
        let is_within = |url: &Url| {
            url.origin() == base.origin()
                && url.username().is_empty()
                && format!("{}/", url.path())
                    .starts_with(&format!("{}/", base.path().trim_end_matches('/')))
        };
        let target =
            answer.as_ref().ok().filter(|answer| answer.status().is_redirection()).and_then(
                |answer| request.url.join(answer.headers().get(LOCATION)?.to_str().ok()?).ok(),
            );
        if let Some(target) =
            target.filter(|target| is_within(target) && redirects.next().is_some())
        {
            request.url = target;
        } else if !answer
            .as_ref()
            .is_ok_and(|answer| !PASSING_FAULTS.contains(&answer.status().as_u16()))
            && let Some(pause) = pauses.next()
        {
            tokio::time::sleep(pause).await;
        } else {
            return answer.map_err(http::request_error);
        }
    }
}

async fn read(mut response: Response, secret: &str) -> Result<ApiResponse> {
    let header = |name| {
        response.headers().get(name).map(|value: &HeaderValue| {
            redact::redact_credential(&String::from_utf8_lossy(value.as_bytes()), secret)
        })
    };
    let (status, location, kind) =
        (response.status().as_u16(), header(LOCATION), header(CONTENT_TYPE));
    // Past the limit, and then dropped, so that no cut leaves the start of the credential unrecognised.
    let (margin, mut bytes) = (2 * redact::MAX_ENCODING_EXPANSION * secret.len(), Vec::new());
    while bytes.len() <= BODY_BYTES + 2 * margin
        && let Some(chunk) = response.chunk().await.map_err(http::request_error)?
    {
        bytes.extend(chunk);
    }
    let mut text = redact::redact_credential(&String::from_utf8_lossy(&bytes), secret);
    let is_cut = bytes.len() > BODY_BYTES + 2 * margin || text.len() > BODY_BYTES;
    if is_cut {
        text.truncate(text.floor_char_boundary(BODY_BYTES.min(text.len().saturating_sub(margin))));
    }
    let body = match serde_json::from_str(&text) {
        _ if bytes.iter().any(|byte| matches!(byte, 0..=7 | 14..=26)) => {
            format!("(binary data of type {}, not shown)", kind.as_deref().unwrap_or("unknown"))
                .into()
        }
        Ok(json)
            if !is_cut && event::is_within_depth_limit(&json) && has_same_numbers(&json, &text) =>
        {
            json
        }
        _ => text.into(),
    };
    Ok(ApiResponse { status, body, is_cut, location })
}

/// One of more than 15 digits may have been rounded.
fn has_same_numbers(json: &Value, source: &str) -> bool {
    fn long(text: &str) -> impl Iterator<Item = &str> {
        text.split(|c: char| !c.is_ascii_digit() && c != '.').filter(|digits| digits.len() > 15)
    }
    long(source).eq(long(&json.to_string()))
}
