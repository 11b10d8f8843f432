//! Handles a browser's session cookie, and the CSRF token that shows a form came from our pages.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::header::{COOKIE, SET_COOKIE, USER_AGENT};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::PageError;
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::Principal;
use crate::model::text;
use crate::ops::accounts::{self, auth};
use crate::server::App;
use crate::server::origin_guard::RequestInfo;

/// The word by which each browser and each system is known in a `User-Agent` header, and its name.
/// The first match counts, because a browser also names those that it imitates.
const BROWSER_NAMES: [(&str, &str); 6] = [
    ("Edg", "Edge"),
    ("Firefox", "Firefox"),
    ("FxiOS", "Firefox"),
    ("Chrome", "Chrome"),
    ("CriOS", "Chrome"),
    ("Safari", "Safari"),
];
const SYSTEM_NAMES: [(&str, &str); 6] = [
    ("iPhone", "iPhone"),
    ("iPad", "iPad"),
    ("Android", "Android"),
    ("Macintosh", "macOS"),
    ("Windows", "Windows"),
    ("Linux", "Linux"),
];

/// An extractor for the session of a browser, whose user may or may not be signed in.
pub struct BrowserSession {
    pub request_info: RequestInfo,
    /// A name by which the user can tell this browser from their others, such as `Safari on iPhone`.
    pub name: String,
    signed_in: Option<SignedInUser>,
}

struct SignedInUser {
    principal: Principal,
    /// The token that every form of this session must send. It is derived from the session token.
    csrf_token: String,
}

impl FromRequestParts<Arc<App>> for BrowserSession {
    type Rejection = PageError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, PageError> {
        let Some(request_info) = parts.extensions.get::<RequestInfo>().cloned() else {
            return Err(Error::failed("the request did not go through the origin guard").into());
        };
        let name = browser_name(parts);
        let Some(session_token) = find_cookie(parts, &cookie_name(&request_info)) else {
            return Ok(Self { request_info, name, signed_in: None });
        };
        let principal =
            auth::authenticate(&app.store, session_token, &[accounts::TokenKind::Browser]).await?;
        let signed_in = principal.map(|principal| SignedInUser {
            principal,
            csrf_token: text::digest(["form", session_token]),
        });
        Ok(Self { request_info, name, signed_in })
    }
}

impl BrowserSession {
    /// Returns the user who is signed in, if any.
    pub fn user(&self) -> Option<&Principal> {
        self.signed_in.as_ref().map(|user| &user.principal)
    }

    /// Renders the hidden field with the CSRF token, which every form of a session must include.
    pub fn csrf_field(&self) -> Markup {
        let csrf_token = self.signed_in.as_ref().map(|user| &user.csrf_token);
        html! {
            input type="hidden" name="csrf_token" value=[csrf_token];
        }
    }

    /// Returns the user who is signed in, if `submitted_token` is the CSRF token of their session.
    pub fn verify_csrf_token(&self, submitted_token: &str) -> Result<&Principal> {
        // Digests are compared, so that the time taken reveals nothing about the token.
        if let Some(user) = &self.signed_in
            && text::digest([&user.csrf_token]) == text::digest([submitted_token])
        {
            return Ok(&user.principal);
        }
        let error = Error::new(ErrorKind::Forbidden, "this form is out of date");
        Err(error.hint("open the page again"))
    }

    /// Returns a redirect to `path` that sets the session cookie to `session_token`, or deletes the
    /// cookie if `session_token` is `None`.
    pub fn redirect_with_cookie(&self, session_token: Option<&str>, path: &str) -> Response {
        let name = cookie_name(&self.request_info);
        let value = session_token.unwrap_or_default();
        let max_age =
            if session_token.is_some() { auth::BROWSER_TOKEN_LIFETIME.as_secs() } else { 0 };
        let secure = if self.request_info.base_url.is_https() { "; Secure" } else { "" };
        let cookie =
            format!("{name}={value}; Path=/; Max-Age={max_age}; HttpOnly; SameSite=Lax{secure}");
        ([(SET_COOKIE, cookie)], Redirect::to(path)).into_response()
    }
}

/// Returns the value of the request's first cookie that is called `name`.
fn find_cookie<'a>(parts: &'a Parts, name: &str) -> Option<&'a str> {
    let headers = parts.headers.get_all(COOKIE).into_iter();
    headers
        .filter_map(|header| header.to_str().ok())
        .flat_map(|header| header.split(';'))
        .find_map(|cookie| cookie.trim().strip_prefix(name)?.strip_prefix('='))
}

/// Returns the name of the session cookie. The name includes a digest of the server's address,
/// because browsers share cookies between all ports of a host, and two servers may share a host.
fn cookie_name(request_info: &RequestInfo) -> String {
    let base_url = &request_info.base_url;
    // Browsers do not let a subdomain, such as a tunnel's, set a `__Host-` cookie for this host.
    let prefix = if base_url.is_https() { "__Host-" } else { "" };
    let address_digest = text::digest([base_url.to_string()]);
    format!("{prefix}cyborgy-{address_digest:.8}")
}

fn browser_name(parts: &Parts) -> String {
    let user_agent = parts.headers.get(USER_AGENT).and_then(|value| value.to_str().ok());
    let find = |names: [(&str, &'static str); 6]| {
        let entry =
            names.into_iter().find(|(word, _)| user_agent.is_some_and(|text| text.contains(word)));
        entry.map(|(_, name)| name)
    };
    let browser = find(BROWSER_NAMES).unwrap_or("browser");
    find(SYSTEM_NAMES).map_or(browser.to_owned(), |system| format!("{browser} on {system}"))
}
