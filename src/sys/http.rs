//! The HTTP client. Loading its TLS roots takes milliseconds, so make one only when it is needed.

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Response};

use crate::error::{Error, Result};
use crate::model::limits::Limit;

/// It trusts the machine's roots, and Mozilla's too, as a container may have none.
pub fn client(redirects: Policy) -> Result<Client> {
    let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS
        .iter()
        .flat_map(|root| Certificate::from_der(root));
    let builder = Client::builder().user_agent(concat!("cyborgy/", env!("CARGO_PKG_VERSION")));
    builder.tls_certs_merge(roots).redirect(redirects).build().map_err(failure)
}

pub async fn body(mut response: Response, limit: Limit) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failure)? {
        body.extend(chunk);
        limit.check(body.len())?;
    }
    Ok(body)
}

/// Names the root cause, and no more of the address than its origin: the rest may hold a secret.
pub fn failure(error: reqwest::Error) -> Error {
    let place =
        error.url().map(|url| format!("cannot reach {}: ", url.origin().ascii_serialization()));
    let error = error.without_url();
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Error::failed(
        place.unwrap_or_default() + &causes.last().map(ToString::to_string).unwrap_or_default(),
    )
}
