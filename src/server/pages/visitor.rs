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
use super::browser::Browser;
use super::{Page, Trouble};
use crate::error::{Error, Kind, Result};
use crate::model::access::{Access, Principal};
use crate::model::name::Name;
use crate::model::workspace::Caller;
use crate::model::{limits, text};
use crate::ops::{self, Op};
use crate::server::App;
use crate::sys;

/// Most pages are about no project.
pub const NO_WORKSPACE: &str = "web:none";

pub struct Visitor {
    app: Arc<App>,
    pub browser: Browser,
    pub principal: Principal,
}

/// Its proof has been checked, so it is from one of our pages.
pub struct Posted {
    pub visitor: Visitor,
    fields: Vec<(String, String)>,
}

impl FromRequestParts<Arc<App>> for Visitor {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Response> {
        let browser =
            Browser::from_request_parts(parts, app).await.map_err(IntoResponse::into_response)?;
        match browser.user().cloned() {
            Some(principal) => Ok(Self { app: app.clone(), browser, principal }),
            None if [Method::GET, Method::HEAD].contains(&parts.method) => {
                let next = parts.uri.path_and_query().map_or("/", |path| path.as_str());
                let status = if next == "/" { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
                Err((status, sign_in_page("", next, None)).into_response())
            }
            None => {
                let error = Error::new(Kind::Unauthenticated, "you are signed out")
                    .hint("sign in on another tab, and open this page again");
                Err(Trouble(error).into_response())
            }
        }
    }
}

impl FromRequest<Arc<App>> for Posted {
    type Rejection = Response;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let visitor = Visitor::from_request_parts(&mut parts, app).await?;
        let refused = |error| Trouble(error).into_response();
        let Form(fields) = Form::from_request(Request::from_parts(parts, body), app)
            .await
            .map_err(|rejection| {
                refused(match rejection.status() {
                    StatusCode::PAYLOAD_TOO_LARGE => {
                        Error::new(Kind::TooLarge, limits::PROMPT.to_string())
                    }
                    _ => Error::invalid("the form did not arrive whole").hint("send it again"),
                })
            })?;
        let posted = Self { visitor, fields };
        posted.visitor.browser.sender(&posted.text("proof")).map_err(refused)?;
        Ok(posted)
    }
}

impl Visitor {
    pub async fn call<O: Op + 'static>(&self, op: O) -> Result<O::Output> {
        self.call_in(NO_WORKSPACE, op).await
    }

    pub async fn call_in<O: Op + 'static>(&self, workspace: &str, op: O) -> Result<O::Output> {
        self.run(caller(workspace, None), op).await
    }

    pub async fn call_as<O: Op + 'static>(&self, role: Option<Name>, op: O) -> Result<O::Output> {
        self.run(caller(NO_WORKSPACE, role), op).await
    }

    /// For a page that does more than call ops, which check this by themselves.
    pub fn require(&self, access: Access) -> Result<()> {
        self.principal.admit(access, caller(NO_WORKSPACE, None)).map(drop)
    }

    async fn run<O: Op + 'static>(&self, caller: Caller, op: O) -> Result<O::Output> {
        let (store, principal) = (self.app.store.clone(), self.principal.clone());
        sys::detached(async move { ops::run(&store, &principal, &caller, op).await }).await
    }

    pub fn proof(&self) -> Markup {
        self.browser.proof()
    }

    /// A command for the user to type.
    pub fn command(&self, args: &str) -> String {
        format!("{} {args}", self.app.profile.program())
    }

    pub fn login_command(&self) -> String {
        self.command(&format!("login {}", self.browser.visit.address))
    }

    /// A form that is a single button. `confirm` is asked first, unless it is empty.
    pub fn action(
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
                (self.proof())
                @for (name, value) in fields { input type="hidden" name=(name) value=(value); }
                (button)
            }
        }
    }
}

impl Posted {
    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(move |(field, _)| field == name).map(|(_, value)| &**value)
    }

    /// Browsers send each line's end as CRLF.
    pub fn text(&self, name: &str) -> String {
        text::unix_newlines(self.all(name).next().unwrap_or_default())
    }

    /// `None` if it was left blank.
    pub fn given(&self, name: &str) -> Option<String> {
        Some(self.text(name).trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub fn parsed<T: FromStr<Err = Error>>(&self, name: &str) -> Result<Option<T>> {
        self.given(name).as_deref().map(str::parse).transpose()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| Error::invalid(format!("`{text}` is not a whole number above zero")))
        };
        self.given(name).map(parse).transpose()
    }

    pub fn unknown_action(&self) -> Trouble {
        Error::invalid("this form asks for something that the server does not know")
            .hint("open the page again")
            .into()
    }
}

fn caller(workspace: &str, role: Option<Name>) -> Caller {
    Caller { role, ..Caller::in_workspace(workspace) }
}

pub fn see(path: &str) -> Page {
    Ok(Redirect::to(path).into_response())
}
