//! Loads an OpenAPI document from a file or a URL, and builds the operation that registers it.

use std::path::Path;

use reqwest::Response;
use reqwest::redirect::Policy;
use url::Url;

use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::{limits, release_target, text};
use crate::openapi;
use crate::ops::apis::AddApi;
use crate::sys::{fs, http};

/// The user's choices for an API that is being registered.
pub struct ApiRegistration {
    /// The name to register the API under.
    pub name: Name,
    /// The URL to send requests to, in place of the server that the document names.
    pub base_url: Option<String>,
    /// The name of the HTTP header that carries the secret.
    pub auth_header: Option<String>,
    /// The credential that is sent with each request to the API.
    pub secret: Option<String>,
    /// Whether to replace an API that has the same name.
    pub force: bool,
    /// Whether the secret may be sent to another machine over plain HTTP.
    pub allows_http: bool,
}

impl ApiRegistration {
    /// Reads the document at `path`. Returns the operation that registers the API, and a message
    /// for each of the document's operations that was skipped because it cannot be called.
    pub fn load_file(self, path: &Path) -> Result<(AddApi, Vec<String>)> {
        let source = fs::read_text(path, limits::OPENAPI_BYTES)?;
        self.parse(&source, None).map_err(|error| error.with_context(path.display()))
    }

    /// Downloads the document at `address`, and returns the same values as [`Self::load_file`].
    pub async fn load_url(self, address: &str) -> Result<(AddApi, Vec<String>)> {
        let url = Url::parse(address)
            .ok()
            .filter(release_target::is_http_url)
            .ok_or_else(|| Error::invalid("the document's address is not an http or https URL"))?;
        // Errors name only the origin, because the rest of the URL may contain a secret.
        let description = format!("the document at {}", url.origin().ascii_serialization());
        let client = http::client(Policy::default())?;
        let response = client.get(url).send().await.map_err(http::request_error)?;
        if !response.status().is_success() {
            let message = format!("{description} answered {}", response.status());
            return Err(Error::failed(message).hint("check its address, or save it to a file"));
        }
        self.load_response(response).await.map_err(|error| error.with_context(description))
    }

    async fn load_response(self, response: Response) -> Result<(AddApi, Vec<String>)> {
        // A relative server URL in the document is resolved against the document's own URL after
        // any redirects. It must not inherit a user name or a password from that URL.
        let mut document_url = response.url().clone();
        let _ = document_url.set_username("");
        let _ = document_url.set_password(None);

        let body = http::read_body(response, limits::OPENAPI_BYTES, |_| ()).await?;
        let source = text::decode(&body)?;
        self.parse(&source, Some(&document_url))
    }

    /// Parses the document's text, and combines it with the user's choices.
    fn parse(self, source: &str, document_url: Option<&Url>) -> Result<(AddApi, Vec<String>)> {
        let auth_header = self.auth_header.as_deref().unwrap_or_default();
        let spec =
            openapi::parse_spec(source, document_url, self.base_url.as_deref(), auth_header)?;
        let add_api = AddApi {
            name: self.name,
            title: spec.title,
            base_url: spec.base_url,
            header: self.auth_header,
            secret: self.secret,
            operations: spec.operations,
            force: self.force,
            allows_http: self.allows_http,
        };
        Ok((add_api, spec.skipped))
    }
}
