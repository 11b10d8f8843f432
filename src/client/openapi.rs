//! Loads an OpenAPI document from a file or a URL, and builds the operation that registers it.
//!
//! The document may refer to other files, but only to those in its own folder or at its own origin.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use reqwest::redirect::Policy;
use reqwest::{Client, Response};
use tokio::runtime::Handle;
use url::Url;

use crate::error::{Error, IoContext, Result};
use crate::model::name::Name;
use crate::model::{limits, release_target, text};
use crate::openapi::{self, Auth, SpecOptions};
use crate::ops::apis::AddApi;
use crate::sys::{fs, http};

/// The user's choices for an API that is being registered.
pub struct ApiRegistration {
    /// The name to register the API under.
    pub name: Name,
    /// The URL to send requests to, in place of the server that the document names.
    pub base_url: Option<String>,
    /// The way to send the credential, in place of the one that the document names.
    pub auth: Option<Auth>,
    /// The credential that is sent with each request to the API.
    pub secret: Option<String>,
    /// Whether to replace an API that has the same name.
    pub force: bool,
    /// Whether the secret may be sent to another machine over plain HTTP.
    pub allows_http: bool,
}

/// An API whose document has been read.
pub struct LoadedApi {
    /// The operation that registers it.
    pub add: AddApi,
    /// The other ways to send the credential that the document offers.
    pub other_auths: Vec<Auth>,
    /// A message for each operation that is left out, because it cannot be called.
    pub skipped: Vec<String>,
    /// A message for each reason why a schema could not be read.
    pub unread_schemas: BTreeSet<String>,
}

impl ApiRegistration {
    /// Reads the document at `path`.
    pub async fn load_file(self, path: &Path) -> Result<LoadedApi> {
        let text = fs::read_text(path, limits::OPENAPI_BYTES)?;
        // A pipe has no folder, and then the document can refer to no other file.
        let real_path = path.canonicalize().unwrap_or(path.to_owned());
        let folder = real_path.parent().filter(|_| real_path.is_file()).map(PathBuf::from);
        let url = Url::from_file_path(&real_path)
            .map_err(|()| Error::invalid(format!("{} is not an absolute path", path.display())))?;
        let read_file = move |url: &Url| read_file_in(folder.as_deref(), url);
        self.parse(text, url, read_file).await.map_err(|error| error.with_context(path.display()))
    }

    /// Reads a document that has been uploaded. It can refer to no other file.
    pub async fn load_text(self, text: String) -> Result<LoadedApi> {
        limits::OPENAPI_BYTES.check(text.len())?;
        let url = Url::from_file_path("/document")
            .map_err(|()| Error::failed("the document cannot be given an address"))?;
        self.parse(text, url, |_| Err(Error::invalid("it was not uploaded with the document")))
            .await
    }

    /// Downloads the document at `address`.
    pub async fn load_url(self, address: &str) -> Result<LoadedApi> {
        let url = Url::parse(address)
            .ok()
            .filter(release_target::is_http_url)
            .ok_or_else(|| Error::invalid("the document's address is not an http or https URL"))?;
        // Errors name only the origin, because the rest of the URL may contain a secret.
        let description = format!("the document at {}", url.origin().ascii_serialization());
        let response = get(&http::client(Policy::default())?, url).await;
        let result = async { self.load_response(response?).await }.await;
        result.map_err(|error| error.with_context(description))
    }

    async fn load_response(self, response: Response) -> Result<LoadedApi> {
        // A relative URL in the document is resolved against the document's own URL after any
        // redirects. It must not inherit a user name, a password or a query from that URL.
        let mut url = response.url().clone();
        let _ = url.set_username("");
        let _ = url.set_password(None);
        url.set_query(None);
        url.set_fragment(None);
        let text = read_text(response).await?;

        let origin = url.origin();
        let client = http::client(Policy::none())?;
        let runtime = Handle::current();
        let read_file = move |url: &Url| {
            if url.origin() != origin {
                return Err(Error::invalid("it is not at the document's origin"));
            }
            runtime.block_on(async { read_text(get(&client, url.clone()).await?).await })
        };
        self.parse(text, url, read_file).await
    }

    /// Parses the document on a thread that may block, and combines it with the user's choices.
    async fn parse(
        self,
        text: String,
        url: Url,
        mut read_file: impl FnMut(&Url) -> Result<String> + Send + 'static,
    ) -> Result<LoadedApi> {
        let Self { name, base_url, auth, secret, force, allows_http } = self;
        let parse = move || {
            let options =
                SpecOptions { base_url: base_url.as_deref(), auth, credential: secret.as_deref() };
            let spec = openapi::parse_spec(text, url, &mut read_file, options)?;
            let add = AddApi {
                name,
                title: spec.title,
                base_url: spec.base_url,
                auth: spec.auth,
                secret,
                operations: spec.operations,
                definitions: spec.definitions,
                force,
                allows_http,
            };
            Ok(LoadedApi {
                add,
                other_auths: spec.other_auths,
                skipped: spec.skipped,
                unread_schemas: spec.unread_schemas,
            })
        };
        let result = tokio::task::spawn_blocking(parse).await;
        result.map_err(|error| Error::failed("reading it was cut off").with_source(error))?
    }
}

/// Reads the file at `url`, if it is in `folder` even after links have been followed.
fn read_file_in(folder: Option<&Path>, url: &Url) -> Result<String> {
    let outside_error = || Error::invalid("it is not in the document's folder");
    let path = url.to_file_path().ok().filter(|_| url.scheme() == "file");
    let path = fs::canonicalize_lenient(&path.ok_or_else(outside_error)?);
    if !folder.is_some_and(|folder| path.starts_with(folder)) {
        return Err(outside_error());
    }
    if !path.metadata().io_context("read", &path)?.is_file() {
        return Err(Error::invalid("it is not a regular file"));
    }
    fs::read_text(&path, limits::OPENAPI_BYTES)
}

async fn get(client: &Client, url: Url) -> Result<Response> {
    let response = client.get(url).send().await.map_err(http::request_error)?;
    if !response.status().is_success() {
        let message = format!("the server answered {}", response.status());
        return Err(Error::failed(message).hint("check its address, or save it to a file"));
    }
    Ok(response)
}

async fn read_text(response: Response) -> Result<String> {
    text::decode(&http::read_body(response, limits::OPENAPI_BYTES, |_| ()).await?)
}
