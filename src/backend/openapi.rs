//! Gets an OpenAPI document, and makes the request that registers it.

use std::path::Path;

use reqwest::redirect::Policy;
use url::Url;

use crate::error::{Error, Result};
use crate::model::name::Name;
use crate::model::openapi::{self, Document};
use crate::model::{advert, limits, text};
use crate::ops::apis::AddApi;
use crate::sys::{fs, http};

pub struct Registration {
    pub name: Name,
    pub base_url: Option<String>,
    pub header: Option<String>,
    pub secret: Option<String>,
    pub force: bool,
    pub allows_http: bool,
}

impl Registration {
    /// Also answers the operations that cannot be called.
    pub fn read(self, path: &Path) -> Result<(AddApi, Vec<String>)> {
        let source = fs::read_text(path, limits::OPENAPI)?;
        self.of(&source, None).map_err(|error| error.within(path.display()))
    }

    pub async fn fetch(self, address: &str) -> Result<(AddApi, Vec<String>)> {
        let url = Url::parse(address)
            .ok()
            .filter(advert::is_web)
            .ok_or_else(|| Error::invalid("the document's address is no http or https URL"))?;
        let name = format!("the document at {}", url.origin().ascii_serialization());
        let response =
            http::client(Policy::default())?.get(url).send().await.map_err(http::failure)?;
        if !response.status().is_success() {
            return Err(Error::failed(format!("{name} answered {}", response.status()))
                .hint("check its address, or save it to a file"));
        }
        // A relative server is relative to where the document really is, and takes no login from there.
        let mut place = response.url().clone();
        let _ = (place.set_username(""), place.set_password(None));
        let source = http::body(response, limits::OPENAPI, |_| ())
            .await
            .and_then(|bytes| text::decode(&bytes));
        source.and_then(|source| self.of(&source, Some(&place))).map_err(|error| error.within(name))
    }

    fn of(self, source: &str, place: Option<&Url>) -> Result<(AddApi, Vec<String>)> {
        let Self { name, base_url, header, secret, force, allows_http } = self;
        let Document { title, base, operations, skipped } = openapi::read(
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
