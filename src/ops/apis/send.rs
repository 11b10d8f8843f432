//! Sends the HTTP request of a call, with its credential, its redirects and its retries.

use std::time::Duration;

use reqwest::header::{
    ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HeaderMap, HeaderName, LOCATION, RETRY_AFTER,
};
use reqwest::multipart::{Form, Part};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use url::Url;

use super::credential::Credential;
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::openapi::{ApiOperation, ApiRequest, FormPart, KeyPlace, RequestBody};
use crate::sys::http::{self, sensitive_header_value};

/// The delay before each retry. The number of delays is also the limit on retries.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// The HTTP statuses that indicate a temporary failure, after which a safe request is retried.
const RETRYABLE_STATUSES: [u16; 4] = [429, 502, 503, 504];
const MAX_REDIRECTS: usize = 5;
/// The longest `Retry-After` that is waited for. After a longer one, the caller gets the answer.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(5);

/// Sends a request, following redirects and retrying after temporary failures.
///
/// A redirect is followed only if it stays within the API's base URL. An operation that is not safe
/// is sent a second time only if the API has refused an old OAuth token, and so has done nothing.
pub async fn send(
    operation: &ApiOperation,
    request: &ApiRequest,
    base_url: &Url,
    credential: &mut Credential<'_>,
) -> Result<Response> {
    let client = http::client_for(&ServerAddress::of_url(base_url)?)?;
    let mut url = request.url(base_url);
    let mut retry_delays = RETRY_DELAYS.into_iter();
    let mut redirect_count = 0;
    loop {
        let result = build(&client, operation, request, &url, credential)?.send().await;
        let status = result.as_ref().ok().map(Response::status);
        if status == Some(StatusCode::UNAUTHORIZED) && credential.renew().await? {
            continue;
        }
        if !operation.is_safe() {
            return result.map_err(http::request_error);
        }

        if let Ok(response) = &result
            && let Some(target) = redirect_target(response, &url)
            && is_within_base_url(&target, base_url)
            && redirect_count < MAX_REDIRECTS
        {
            redirect_count += 1;
            url = target;
            continue;
        }

        let is_retryable =
            status.is_none_or(|status| RETRYABLE_STATUSES.contains(&status.as_u16()));
        let asked_delay = result.as_ref().map_or(Duration::ZERO, retry_after);
        if is_retryable
            && asked_delay <= MAX_RETRY_AFTER
            && let Some(delay) = retry_delays.next()
        {
            tokio::time::sleep(delay.max(asked_delay)).await;
            continue;
        }
        return result.map_err(http::request_error);
    }
}

/// Returns `request` for `url`, with the credential in it.
fn build(
    client: &Client,
    operation: &ApiOperation,
    request: &ApiRequest,
    url: &Url,
    credential: &Credential<'_>,
) -> Result<RequestBuilder> {
    let answer_type = operation.answer_type.as_deref().unwrap_or("application/json");
    let mut headers = HeaderMap::new();
    headers.insert(ACCEPT, sensitive_header_value(&format!("{answer_type}, */*;q=0.5"))?);
    for (name, value) in &request.headers {
        headers.insert(parse_header_name(name)?, sensitive_header_value(value)?);
    }

    let mut url = url.clone();
    let mut body = request.body.clone();
    let mut cookies = Vec::new();
    for (place, value) in credential.values() {
        match place {
            KeyPlace::Header(name) => {
                headers.insert(parse_header_name(&name)?, sensitive_header_value(&value)?);
            }
            KeyPlace::Query(name) => set_query_parameter(&mut url, &name, &value),
            KeyPlace::Cookie(name) => cookies.push(format!("{name}={value}")),
            KeyPlace::FormField(name) => set_form_field(&mut body, name, value),
        }
    }
    if !cookies.is_empty() {
        headers.insert(COOKIE, sensitive_header_value(&cookies.join("; "))?);
    }

    let method = Method::from_bytes(operation.method.as_bytes()).unwrap_or_default();
    let usually_has_body = [Method::POST, Method::PUT, Method::PATCH].contains(&method);
    let builder = client.request(method, url).headers(headers);
    Ok(match body {
        Some(RequestBody::Bytes { media_type, bytes }) => {
            builder.header(CONTENT_TYPE, media_type).body(bytes)
        }
        Some(RequestBody::Form(fields)) => builder.form(&fields),
        Some(RequestBody::Multipart(parts)) => builder.multipart(multipart_form(parts)?),
        // Some servers reject these methods without a content length, even if there is no body.
        None if usually_has_body => builder.header(CONTENT_LENGTH, 0),
        None => builder,
    })
}

/// Makes `value` the only one of the query parameter `name`. A redirect may have repeated it.
fn set_query_parameter(url: &mut Url, name: &str, value: &str) {
    let others: Vec<_> = url.query_pairs().into_owned().filter(|(own, _)| own != name).collect();
    url.query_pairs_mut().clear().extend_pairs(others).append_pair(name, value);
}

fn set_form_field(body: &mut Option<RequestBody>, name: String, value: String) {
    match body.get_or_insert(RequestBody::Form(Vec::new())) {
        RequestBody::Form(fields) => {
            fields.retain(|(own, _)| *own != name);
            fields.push((name, value));
        }
        RequestBody::Multipart(parts) => {
            parts.retain(|part| part.name != name);
            parts.push(FormPart::text(name, value));
        }
        RequestBody::Bytes { .. } => {}
    }
}

fn multipart_form(parts: Vec<FormPart>) -> Result<Form> {
    let mut form = Form::new();
    for FormPart { name, file_name, media_type, bytes } in parts {
        let mut part = Part::bytes(bytes);
        if let Some(file_name) = file_name {
            part = part.file_name(file_name);
        }
        if let Some(media_type) = media_type {
            part = part.mime_str(&media_type).map_err(http::request_error)?;
        }
        form = form.part(name, part);
    }
    Ok(form)
}

fn parse_header_name(name: &str) -> Result<HeaderName> {
    name.parse().map_err(|_| Error::invalid(format!("`{name}` is not the name of a header")))
}

/// Returns how long the response asks to wait. A date, which is rare, counts as a long time.
fn retry_after(response: &Response) -> Duration {
    let Some(value) = response.headers().get(RETRY_AFTER) else { return Duration::ZERO };
    let seconds = value.to_str().ok().and_then(|text| text.trim().parse().ok());
    seconds.map_or(Duration::MAX, Duration::from_secs)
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
