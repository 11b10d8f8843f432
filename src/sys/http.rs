//! The HTTP client. Loading its TLS roots takes milliseconds, so make one only when it is needed.

use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, ClientBuilder, Response};

use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::limits::Limit;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
/// Well under a server's own, so that we never write to a connection which it is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub fn client(redirects: Policy) -> Result<Client> {
    with_roots(builder()).redirect(redirects).build().map_err(request_error)
}

/// For one server alone. No proxy sees what is meant for this machine.
pub fn client_for(address: &ServerAddress) -> Result<Client> {
    let builder =
        if address.is_https() { with_roots(builder()) } else { builder().tls_certs_only([]) };
    let builder = if address.is_loopback() { builder.no_proxy() } else { builder };
    builder.redirect(Policy::none()).build().map_err(request_error)
}

fn builder() -> ClientBuilder {
    let builder = Client::builder().user_agent(concat!("cyborgy/", env!("CARGO_PKG_VERSION")));
    builder
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
}

/// The machine's roots, and Mozilla's too, as a container may have none.
fn with_roots(builder: ClientBuilder) -> ClientBuilder {
    builder.tls_certs_merge(
        webpki_root_certs::TLS_SERVER_ROOT_CERTS
            .iter()
            .flat_map(|root| Certificate::from_der(root)),
    )
}

/// `progress` gets the number of bytes so far.
pub async fn read_body(
    mut response: Response,
    limit: Limit,
    progress: impl Fn(u64),
) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(request_error)? {
        body.extend(chunk);
        limit.check(body.len())?;
        progress(body.len() as u64);
    }
    Ok(body)
}

/// Names the root cause, and no more of the address than its origin: the rest may hold a secret.
pub fn request_error(error: reqwest::Error) -> Error {
    let place = error
        .url()
        .map(|url| format!("the connection to {} failed: ", url.origin().ascii_serialization()));
    Error::failed(place.unwrap_or_default() + &root_cause(error))
}

pub fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
