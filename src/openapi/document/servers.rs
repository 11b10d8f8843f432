//! Finds an API's address among the servers that its document lists.

use serde_json::Value;
use url::Url;

use crate::error::{Error, Result};
use crate::model::limits;
use crate::openapi::operation::to_unquoted_string;
use crate::openapi::route::validate_base_url;
use crate::openapi::schema::array_items;

/// The address at which an API is called, and how that relates to the document's servers.
pub struct Servers {
    pub base_url: Url,
    /// The server of the operations that name none, unless it is not a valid URL.
    pub default_url: Option<Url>,
    /// The address against which a relative server is resolved.
    document_url: Option<Url>,
    /// Whether the user has chosen the server that some operations name as their own.
    is_operations_server: bool,
}

impl Servers {
    /// `default_servers` is the document's list of servers, and `chosen_url` the user's own address.
    pub fn new(
        default_servers: &Value,
        document_url: &Url,
        chosen_url: Option<&str>,
        is_operations_server: bool,
    ) -> Result<Self> {
        let invalid = |cause| Error::invalid(cause).hint("give `--base-url https://HOST/PATH`");
        let document_url = Some(document_url.clone()).filter(|url| url.scheme() != "file");
        let default_server = server_text(&default_servers[0]).unwrap_or_else(|| "/".to_owned());
        let default_url =
            Url::options().base_url(document_url.as_ref()).parse(&default_server).ok();
        let base_url = match chosen_url {
            Some(url) => Url::parse(url).map_err(|_| invalid("the base address is not a URL"))?,
            None => default_url.clone().ok_or(invalid(
                "the document does not give the API's host, so it needs a base address",
            ))?,
        };
        validate_base_url(&base_url)?;
        Ok(Self { base_url, default_url, document_url, is_operations_server })
    }

    /// Fails if an operation with this list of servers is not at the API's address. If the user has
    /// chosen an address that is not in the document, every operation is taken to be there.
    pub fn check_operation(&self, servers: &Value) -> Result<(), String> {
        let is_base_url = |url: &Url| {
            url.as_str().trim_end_matches('/') == self.base_url.as_str().trim_end_matches('/')
        };
        let is_default = self.default_url.as_ref().is_some_and(is_base_url);
        if !is_default && !self.is_operations_server {
            return Ok(());
        }
        let texts: Vec<_> = array_items(servers).iter().filter_map(server_text).collect();
        if !is_default && texts.is_empty() {
            return Err("it is at the document's main address".to_owned());
        }
        let parser = Url::options().base_url(self.document_url.as_ref().or(Some(&self.base_url)));
        let is_here = |text: &String| parser.parse(text).is_ok_and(|url| is_base_url(&url));
        match texts.first() {
            Some(other) if !texts.iter().any(is_here) => Err(format!(
                "it is at another address; to call it, add a second API with `--base-url {other}`"
            )),
            _ => Ok(()),
        }
    }

    /// Resolves the URL of an OAuth server. One that is on the document's own server follows the
    /// API to the address that the user has chosen.
    pub fn resolve_token_url(&self, text: &str) -> Option<Url> {
        let url = self.base_url.join(text).ok()?;
        let is_on_default_server =
            self.default_url.as_ref().is_some_and(|default| default.origin() == url.origin());
        if !is_on_default_server {
            return Some(url);
        }
        let mut moved = self.base_url.clone();
        moved.set_path(url.path());
        moved.set_query(url.query());
        Some(moved)
    }
}

/// Returns whether `url` is that of one of `servers`.
pub fn is_listed(url: Option<&str>, servers: &Value) -> bool {
    let mut texts = array_items(servers).iter().filter_map(server_text);
    url.is_some_and(|url| texts.any(|text| text.trim_end_matches('/') == url.trim_end_matches('/')))
}

/// Returns a server's URL, with each `{variable}` replaced by its default.
fn server_text(server: &Value) -> Option<String> {
    let mut pieces = server["url"].as_str()?.split('{');
    let mut url = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}').unwrap_or_default();
        // Repeated variables could make the URL enormous, so expansion stops at the size limit for
        // a path. An unknown or unexpanded `{variable}` stays in the URL, and `validate_base_url`
        // then rejects the URL.
        if url.len() < limits::PATH_BYTES.max
            && let Some(variable) = server["variables"].get(name)
        {
            url.push_str(&to_unquoted_string(&variable["default"]));
            url.push_str(rest);
        } else {
            url.push('{');
            url.push_str(piece);
        }
    }
    Some(url)
}
