//! Gets an OpenAPI document, and makes the request that registers it.

use std::path::Path;

use reqwest::redirect::Policy;
use url::Url;

use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::openapi::{self, ApiSpec};
use crate::model::{limits, release_target, text};
use crate::ops::apis::AddApi;
use crate::sys::{fs, http};

pub struct ApiRegistration {
    pub name: Name,
    pub base_url: Option<String>,
    pub auth_header: Option<String>,
    pub secret: Option<String>,
    pub force: bool,
    pub allows_http: bool,
}

impl ApiRegistration {
    /// Also answers the operations that cannot be called.
    pub fn load_file(self, path: &Path) -> Result<(AddApi, Vec<String>)> {
        let source = fs::read_text(path, limits::OPENAPI_BYTES)?;
        self.of(&source, None).map_err(|error| error.with_context(path.display()))
    }

    pub async fn load_url(self, address: &str) -> Result<(AddApi, Vec<String>)> {
        let url = Url::parse(address)
            .ok()
            .filter(release_target::is_http_url)
            .ok_or_else(|| Error::invalid("the document's address is no http or https URL"))?;
        let name = format!("the document at {}", url.origin().ascii_serialization());
        let response =
            http::client(Policy::default())?.get(url).send().await.map_err(http::request_error)?;
        if !response.status().is_success() {
            return Err(Error::failed(format!("{name} answered {}", response.status()))
                .hint("check its address, or save it to a file"));
        }
        // A relative server is relative to where the document really is, and takes no login from there.
        let mut place = response.url().clone();
        let _ = (place.set_username(""), place.set_password(None));
        let source = http::read_body(response, limits::OPENAPI_BYTES, |_| ())
            .await
            .and_then(|bytes| text::decode(&bytes));
        source
            .and_then(|source| self.of(&source, Some(&place)))
            .map_err(|error| error.with_context(name))
    }

    fn of(self, source: &str, place: Option<&Url>) -> Result<(AddApi, Vec<String>)> {
        let Self { name, base_url, auth_header: header, secret, force, allows_http } = self;
        let ApiSpec { title, base_url: base, operations, skipped } = openapi::parse_spec(
            source,
            place,
            base_url.as_deref(),
            header.as_deref().unwrap_or_default(),
        )?;
        Ok((
            AddApi { name, title, base_url: base, header, secret, operations, force, allows_http },
            skipped,
        ))
    }
}
