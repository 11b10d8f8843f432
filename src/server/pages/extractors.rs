//! Someone who is signed in, and a form that they have sent. No page of the app runs without one.

use std::str::FromStr;
use std::sync::Arc;

use axum::Form;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::account::sign_in_page;
use super::browser::BrowserSession;
use super::{PageError, PageResult};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::{AccessLevel, Principal};
use crate::model::name::Name;
use crate::model::workspace::Caller;
use crate::model::{limits, text};
use crate::ops::{self, Op};
use crate::server::App;
use crate::sys;

/// Most pages are about no project.
pub const NO_WORKSPACE: &str = "web:none";

pub struct BrowserUser {
    app: Arc<App>,
    pub browser: BrowserSession,
    pub principal: Principal,
}

/// Its proof has been checked, so it is from one of our pages.
pub struct VerifiedForm {
    pub user: BrowserUser,
    fields: Vec<(String, String)>,
}

impl FromRequestParts<Arc<App>> for BrowserUser {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Response> {
        let browser = BrowserSession::from_request_parts(parts, app)
            .await
            .map_err(IntoResponse::into_response)?;
        match browser.user().cloned() {
            Some(principal) => Ok(Self { app: app.clone(), browser, principal }),
            None if [Method::GET, Method::HEAD].contains(&parts.method) => {
                let next = parts.uri.path_and_query().map_or("/", |path| path.as_str());
                let status = if next == "/" { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
                Err((status, sign_in_page("", next, None)).into_response())
            }
            None => {
                let error = Error::new(ErrorKind::Unauthenticated, "you are signed out")
                    .hint("sign in on another tab, and open this page again");
                Err(PageError(error).into_response())
            }
        }
    }
}

impl FromRequest<Arc<App>> for VerifiedForm {
    type Rejection = Response;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let visitor = BrowserUser::from_request_parts(&mut parts, app).await?;
        let refused = |error| PageError(error).into_response();
        let Form(fields) = Form::from_request(Request::from_parts(parts, body), app)
            .await
            .map_err(|rejection| {
                refused(match rejection.status() {
                    StatusCode::PAYLOAD_TOO_LARGE => {
                        Error::new(ErrorKind::TooLarge, limits::PROMPT_BYTES.to_string())
                    }
                    _ => Error::invalid("the form did not arrive whole").hint("send it again"),
                })
            })?;
        let posted = Self { user: visitor, fields };
        posted.user.browser.verify_csrf_token(&posted.text("proof")).map_err(refused)?;
        Ok(posted)
    }
}

impl BrowserUser {
    pub async fn call<O: Op + 'static>(&self, op: O) -> Result<O::Output> {
        self.call_in_workspace(NO_WORKSPACE, op).await
    }

    pub async fn call_in_workspace<O: Op + 'static>(
        &self,
        workspace: &str,
        op: O,
    ) -> Result<O::Output> {
        self.run(caller(workspace, None), op).await
    }

    pub async fn call_with_role<O: Op + 'static>(
        &self,
        role: Option<Name>,
        op: O,
    ) -> Result<O::Output> {
        self.run(caller(NO_WORKSPACE, role), op).await
    }

    /// For a page that does more than call ops, which check this by themselves.
    pub fn require_access(&self, access: AccessLevel) -> Result<()> {
        self.principal.authorize(access, caller(NO_WORKSPACE, None)).map(drop)
    }

    async fn run<O: Op + 'static>(&self, caller: Caller, op: O) -> Result<O::Output> {
        let (store, principal) = (self.app.store.clone(), self.principal.clone());
        sys::run_detached(async move { ops::run(&store, &principal, &caller, op).await }).await
    }

    pub fn csrf_field(&self) -> Markup {
        self.browser.csrf_field()
    }

    /// A command for the user to type.
    pub fn cli_command(&self, args: &str) -> String {
        format!("{} {args}", self.app.profile.program())
    }

    pub fn login_command(&self) -> String {
        self.cli_command(&format!("login {}", self.browser.request_info.base_url))
    }

    /// A form that is a single button. `confirm` is asked first, unless it is empty.
    pub fn action_form(
        &self,
        path: &str,
        fields: &[(&str, &str)],
        confirm: &str,
        button: Markup,
    ) -> Markup {
        html! {
            form.action method="post" action=(path) data-confirm=[
                (!confirm.is_empty()).then_some(confirm)
            ] {
                (self.csrf_field())
                @for (name, value) in fields { input type="hidden" name=(name) value=(value); }
                (button)
            }
        }
    }
}

impl VerifiedForm {
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(move |(field, _)| field == name).map(|(_, value)| &**value)
    }

    /// Browsers send each line's end as CRLF.
    pub fn text(&self, name: &str) -> String {
        text::unix_newlines(self.values(name).next().unwrap_or_default())
    }

    /// `None` if it was left blank.
    pub fn non_empty(&self, name: &str) -> Option<String> {
        Some(self.text(name).trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub fn parsed<T: FromStr<Err = Error>>(&self, name: &str) -> Result<Option<T>> {
        self.non_empty(name).as_deref().map(str::parse).transpose()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| Error::invalid(format!("`{text}` is not a whole number above zero")))
        };
        self.non_empty(name).map(parse).transpose()
    }

    pub fn unknown_action(&self) -> PageError {
        Error::invalid("this form asks for something that the server does not know")
            .hint("open the page again")
            .into()
    }
}

fn caller(workspace: &str, role: Option<Name>) -> Caller {
    Caller { role, ..Caller::in_workspace(workspace) }
}

pub fn redirect(path: &str) -> PageResult {
    Ok(Redirect::to(path).into_response())
}
