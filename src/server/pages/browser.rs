//! A browser's session: its cookie, and the proof that a form is from one of our pages.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::header::{COOKIE, SET_COOKIE};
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

pub struct BrowserSession {
    pub request_info: RequestInfo,
    /// Who is signed in, and the proof that their forms carry.
    session: Option<(Principal, String)>,
}

impl FromRequestParts<Arc<App>> for BrowserSession {
    type Rejection = PageError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, PageError> {
        let visit = parts
            .extensions
            .get::<RequestInfo>()
            .cloned()
            .ok_or_else(|| Error::failed("the request did not pass the door"))?;
        let (name, cookies) = (
            cookie_name(&visit),
            parts.headers.get_all(COOKIE).into_iter().filter_map(|cookies| cookies.to_str().ok()),
        );
        let secret = cookies.flat_map(|cookies| cookies.split(';')).find_map(|cookie| {
            cookie.trim().strip_prefix(&name)?.strip_prefix('=').map(str::to_owned)
        });
        let Some(secret) = secret else { return Ok(Self { request_info: visit, session: None }) };
        let principal =
            auth::authenticate(&app.store, &secret, &[accounts::TokenKind::Browser]).await?;
        Ok(Self {
            request_info: visit,
            session: principal.map(|principal| (principal, text::digest(["form", &secret]))),
        })
    }
}

impl BrowserSession {
    pub fn user(&self) -> Option<&Principal> {
        self.session.as_ref().map(|(principal, _)| principal)
    }

    /// The hidden field that every form of a session has.
    pub fn csrf_field(&self) -> Markup {
        html! {
            input type="hidden" name="proof" value=[self.session.as_ref().map(|(_, proof)| proof)];
        }
    }

    /// The user who has sent a form with this `proof`.
    pub fn verify_csrf_token(&self, proof: &str) -> Result<&Principal> {
        // By their digests, so that the time taken tells nothing.
        let session =
            self.session.as_ref().filter(|(_, own)| text::digest([own]) == text::digest([proof]));
        session.map(|(principal, _)| principal).ok_or_else(|| {
            Error::new(ErrorKind::Forbidden, "this form is out of date").hint("open the page again")
        })
    }

    /// Begins the session of `secret`, or with `None` ends it, and goes on to `path`.
    pub fn redirect_with_cookie(&self, secret: Option<&str>, path: &str) -> Response {
        let seconds = secret.map_or(0, |_| auth::BROWSER_TOKEN_LIFETIME.as_secs());
        let secure = if self.request_info.base_url.is_https() { "; Secure" } else { "" };
        let cookie = format!(
            "{}={}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}",
            cookie_name(&self.request_info),
            secret.unwrap_or_default()
        );
        ([(SET_COOKIE, cookie)], Redirect::to(path)).into_response()
    }
}

/// Browsers keep cookies by host alone, and two servers may share one.
fn cookie_name(RequestInfo { base_url: address, .. }: &RequestInfo) -> String {
    format!(
        "{}cyborgy-{:.8}",
        if address.is_https() { "__Host-" } else { "" },
        text::digest([address.to_string()])
    )
}
