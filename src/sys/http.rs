//! Builds HTTP clients, reads response bodies, and converts request errors.
//!
//! Loading the TLS root certificates takes milliseconds, so build a client only when it is needed.

use std::time::Duration;

use reqwest::header::HeaderValue;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, ClientBuilder, Response};
use url::Url;

use crate::error::{Error, ErrorKind, Result};
use crate::model::address::{self, ServerAddress};
use crate::model::limits::Limit;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const STREAM_READ_TIMEOUT: Duration = Duration::from_hours(24);
/// The time for which an idle connection is kept for reuse. It is well under a server's own idle
/// timeout, so that no request is written to a connection that the server is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// Builds a client for requests to any host.
pub fn client(redirect_policy: Policy) -> Result<Client> {
    with_root_certs(base_builder()).redirect(redirect_policy).build().map_err(request_error)
}

/// Builds a client for responses that may stay silent for long. It follows no redirects.
pub fn streaming_client() -> Result<Client> {
    let builder = with_root_certs(base_builder()).read_timeout(STREAM_READ_TIMEOUT);
    builder.redirect(Policy::none()).build().map_err(request_error)
}

/// Builds a client for the server at `address` only. It follows no redirects, and bypasses any
/// proxy if the server is on this machine.
pub fn client_for(address: &ServerAddress) -> Result<Client> {
    let mut builder = if address.is_https() {
        with_root_certs(base_builder())
    } else {
        // Plain HTTP needs no root certificates, so none are loaded.
        base_builder().tls_certs_only([])
    };
    if address.is_loopback() {
        builder = builder.no_proxy();
    }
    builder.redirect(Policy::none()).build().map_err(request_error)
}

/// Builds a client for the host of `url`, and fails unless all its addresses are public.
///
/// The client connects only to the addresses that were checked, with no proxy and no redirect.
pub async fn public_client_for(url: &Url) -> Result<Client> {
    let host = url.host_str().unwrap_or_default();
    let lookup =
        tokio::net::lookup_host(format!("{host}:{}", url.port_or_known_default().unwrap_or(0)));
    let not_found = |error| Error::failed(format!("cannot find {host}: {error}"));
    let addresses: Vec<_> = lookup.await.map_err(not_found)?.collect();
    if !addresses.iter().all(|socket| address::is_public_ip(socket.ip())) {
        let message =
            format!("{host} is a private address, which only an owner may have the server call");
        return Err(Error::new(ErrorKind::Forbidden, message));
    }
    let builder = with_root_certs(base_builder()).no_proxy().resolve_to_addrs(host, &addresses);
    builder.redirect(Policy::none()).build().map_err(request_error)
}

/// Returns a builder with the user agent and the timeouts that all clients share.
fn base_builder() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("cyborgy/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
}

/// Trusts Mozilla's root certificates in addition to the machine's, because a container may have
/// none of its own.
fn with_root_certs(builder: ClientBuilder) -> ClientBuilder {
    let mozilla_roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS
        .iter()
        .filter_map(|root| Certificate::from_der(root).ok());
    builder.tls_certs_merge(mozilla_roots)
}

/// Returns a header's value that no library will log.
pub fn sensitive_header_value(text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|_| Error::invalid("a header's value has a control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Reads the body of `response`, and fails as soon as it exceeds `limit`. After each chunk,
/// `on_progress` is called with the number of bytes read so far.
pub async fn read_body(
    mut response: Response,
    limit: Limit,
    on_progress: impl Fn(u64),
) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(request_error)? {
        body.extend(chunk);
        limit.check(body.len())?;
        on_progress(body.len() as u64);
    }
    Ok(body)
}

/// Converts a request's error into one that names the root cause and the URL's origin. The rest of
/// the URL is left out, because it may hold a secret.
pub fn request_error(error: reqwest::Error) -> Error {
    let prefix = match error.url() {
        Some(url) => format!("the connection to {} failed: ", url.origin().ascii_serialization()),
        None => String::new(),
    };
    let error = error.without_url();
    Error::failed(prefix + &root_cause(&error)).with_source(error)
}

/// Returns the message of the innermost source of `error`. Remove the URL from `error` first,
/// because an error that has no source quotes it.
pub fn root_cause(error: &reqwest::Error) -> String {
    let mut cause: &dyn std::error::Error = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}
