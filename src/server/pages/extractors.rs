//! The extractors for a signed-in user and for a form that the user has submitted.
//!
//! A handler that takes either extractor never runs for a signed-out browser.

use std::str::FromStr;
use std::sync::Arc;

use axum::Form;
use axum::extract::{FromRequest, FromRequestParts, Multipart, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::account::sign_in_page;
use super::browser::BrowserSession;
use super::layout::{NavSection, html_document, logo_link, nav_menu};
use super::{PageError, PageResult};
use crate::client::{AppContext, Backend, SharedClient};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::{AccessLevel, DEFAULT_OWNER, Principal};
use crate::model::limits::Limit;
use crate::model::name::Name;
use crate::model::workspace::Caller;
use crate::model::{limits, text};
use crate::ops::{self, Op};
use crate::server::api::content_length;
use crate::server::{App, memory_budget};
use crate::sys;

/// The placeholder workspace id for pages that are not about any project, which is most of them.
pub const NO_WORKSPACE: &str = "web:none";

/// The signed-in user who made the request. Pages run operations ("ops") as this user.
pub struct BrowserUser {
    app: Arc<App>,
    pub browser: BrowserSession,
    pub principal: Principal,
}

/// A submitted form whose CSRF token has been checked, so it came from one of this server's pages.
pub struct VerifiedForm {
    /// The user who submitted the form.
    pub user: BrowserUser,
    /// The name and value of each field. A name can occur several times.
    fields: Vec<(String, String)>,
    /// The name of the file that was uploaded, if any.
    file_name: String,
    _upload_permit: memory_budget::Permit,
}

impl FromRequestParts<Arc<App>> for BrowserUser {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, Response> {
        let browser = BrowserSession::from_request_parts(parts, app)
            .await
            .map_err(IntoResponse::into_response)?;
        let Some(principal) = browser.user().cloned() else {
            return Err(signed_out_response(parts));
        };
        Ok(Self { app: app.clone(), browser, principal })
    }
}

/// Returns the response for a signed-out browser: the sign-in page if it asked for a page, and an
/// error if it submitted a form.
fn signed_out_response(request: &Parts) -> Response {
    if [Method::GET, Method::HEAD].contains(&request.method) {
        let next = request.uri.path_and_query().map_or("/", |path| path.as_str());
        // The sign-in page is the normal home page of a signed-out browser, and not an error.
        let status = if next == "/" { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
        return (status, sign_in_page("", next, None)).into_response();
    }
    let error = Error::new(ErrorKind::Unauthenticated, "you are signed out")
        .hint("sign in on another tab, and open this page again");
    PageError(error).into_response()
}

impl FromRequest<Arc<App>> for VerifiedForm {
    type Rejection = Response;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Response> {
        // The user is authenticated first, so that a signed-out browser's body is never read.
        let (mut parts, body) = request.into_parts();
        let user = BrowserUser::from_request_parts(&mut parts, app).await?;

        let error_page = |error| PageError(error).into_response();
        let content_type = parts.headers.get(CONTENT_TYPE);
        let has_files =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"multipart/"));
        let request = Request::from_parts(parts, body);
        let form = if has_files {
            Self::read_upload(user, request).await
        } else {
            Self::read_fields(user, request).await
        };
        let form = form.map_err(error_page)?;
        let csrf_token = form.text("csrf_token");
        form.user.browser.verify_csrf_token(&csrf_token).map_err(error_page)?;
        Ok(form)
    }
}

impl VerifiedForm {
    async fn read_fields(user: BrowserUser, request: Request) -> Result<Self> {
        let Form(fields) = Form::from_request(request, &())
            .await
            .map_err(|error| unreadable_form_error(error.status(), limits::PROMPT_BYTES))?;
        Ok(Self { user, fields, file_name: String::new(), _upload_permit: None })
    }

    /// Reads a form that can have a file. The text of the file is the value of its field.
    async fn read_upload(user: BrowserUser, request: Request) -> Result<Self> {
        let permit = memory_budget::reserve_request(content_length(&request)).await;
        let to_error = |status| unreadable_form_error(status, limits::UPLOAD_BYTES);
        let mut parts = Multipart::from_request(request, &())
            .await
            .map_err(|error| to_error(error.status()))?;
        let mut fields = Vec::new();
        let mut file_name = String::new();
        while let Some(field) =
            parts.next_field().await.map_err(|error| to_error(error.status()))?
        {
            let name = field.name().unwrap_or_default().to_owned();
            let source = field.file_name().unwrap_or(&name).to_owned();
            if field.file_name().is_some() {
                file_name.clone_from(&source);
            }
            let bytes = field.bytes().await.map_err(|error| to_error(error.status()))?;
            limits::UPLOAD_BYTES.check(bytes.len())?;
            fields.push((name, text::decode(&bytes).map_err(|error| error.with_context(source))?));
        }
        Ok(Self { user, fields, file_name, _upload_permit: permit })
    }

    /// Returns the name and the text of the file that was uploaded in the field `file`.
    pub fn take_file(&mut self) -> Result<(String, String)> {
        let field = self.fields.iter_mut().find(|(name, _)| name == "file");
        match field {
            Some((_, content)) if !self.file_name.is_empty() => {
                Ok((self.file_name.clone(), std::mem::take(content)))
            }
            _ => Err(Error::invalid("no file is chosen")),
        }
    }

    /// Returns whether the box with this name is ticked.
    pub fn is_ticked(&self, name: &str) -> bool {
        self.non_empty(name).is_some()
    }
}

fn unreadable_form_error(status: StatusCode, limit: Limit) -> Error {
    if status == StatusCode::PAYLOAD_TOO_LARGE {
        return limit.error();
    }
    Error::invalid("the form did not arrive whole").hint("send it again")
}

impl BrowserUser {
    /// Returns the context of the server's machine, if that machine and its history are this user's.
    pub fn own_machine(&self) -> Option<&AppContext> {
        let is_first_owner = self.principal.is_owner && self.principal.user == DEFAULT_OWNER;
        self.app.owners_machine.as_ref().filter(|_| is_first_owner && self.principal.grant.is_full)
    }

    /// Runs `op` as this user, outside any workspace.
    pub async fn call<O: Op + 'static>(&self, op: O) -> Result<O::Output> {
        self.call_in_workspace(NO_WORKSPACE, op).await
    }

    /// Runs `op` as this user, in the workspace with this id.
    pub async fn call_in_workspace<O: Op + 'static>(
        &self,
        workspace: &str,
        op: O,
    ) -> Result<O::Output> {
        self.run_op(new_caller(workspace, None), op).await
    }

    /// Runs `op` as this user with the given role, outside any workspace.
    pub async fn call_with_role<O: Op + 'static>(
        &self,
        role: Option<Name>,
        op: O,
    ) -> Result<O::Output> {
        self.run_op(new_caller(NO_WORKSPACE, role), op).await
    }

    /// Returns a client that acts as this user in `workspace`, for code that commands use too. Such
    /// code has to run detached, so that a browser which disconnects cuts off no transaction.
    pub fn client_in(&self, workspace: &str) -> SharedClient {
        let backend = Backend::for_principal(&self.app.store, self.principal.clone());
        SharedClient { backend: Arc::new(backend), caller: new_caller(workspace, None) }
    }

    /// Fails unless the user has this level of access. Operations check access themselves, so only
    /// a page that does more than call operations needs this.
    pub fn require_access(&self, access: AccessLevel) -> Result<()> {
        self.principal.authorize(access, new_caller(NO_WORKSPACE, None))?;
        Ok(())
    }

    /// Runs `op` in a task of its own, so that it finishes even if the browser disconnects.
    async fn run_op<O: Op + 'static>(&self, caller: Caller, op: O) -> Result<O::Output> {
        let store = self.app.store.clone();
        let principal = self.principal.clone();
        sys::run_detached(async move { ops::run(&store, &principal, &caller, op).await }).await
    }

    /// Renders the hidden field that carries the CSRF token. Every form that posts needs it.
    pub fn csrf_field(&self) -> Markup {
        self.browser.csrf_field()
    }

    /// Renders the hidden fields of a form that has to act only once, however often it is sent.
    pub fn idempotent_form_fields(&self) -> Result<Markup> {
        Ok(html! {
            (self.csrf_field())
            input type="hidden" name="idempotency_key" value=(sys::new_id()?);
        })
    }

    /// Returns a command line for the user to type: the program's name, followed by `args`.
    pub fn cli_command(&self, args: &str) -> String {
        format!("{} {args}", self.app.profile.program())
    }

    /// Returns the command line that logs a machine in to this server.
    pub fn login_command(&self) -> String {
        self.cli_command(&format!("login {}", self.browser.request_info.base_url))
    }

    /// Renders a form that shows a single button, and posts `hidden_fields` to `path`.
    ///
    /// Unless `confirmation` is empty, the browser asks the user that question before it posts.
    pub fn action_form(
        &self,
        path: &str,
        hidden_fields: &[(&str, &str)],
        confirmation: &str,
        button: Markup,
    ) -> Markup {
        let confirmation = if confirmation.is_empty() { None } else { Some(confirmation) };
        html! {
            form.action method="post" action=(path) data-confirm=[confirmation] {
                (self.csrf_field())
                @for (name, value) in hidden_fields {
                    input type="hidden" name=(name) value=(value);
                }
                (button)
            }
        }
    }
}

impl VerifiedForm {
    /// Returns the value of every field with this name, such as the ticked boxes of a group.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields
            .iter()
            .filter(move |(field_name, _)| field_name == name)
            .map(|(_, value)| value.as_str())
    }

    /// Returns a field's value, or an empty string if the field is missing. Browsers send line
    /// endings as CRLF, and this converts them to LF.
    pub fn text(&self, name: &str) -> String {
        let value = self.values(name).next().unwrap_or_default();
        text::unix_newlines(value)
    }

    /// Returns a field's trimmed value, or `None` if the field is missing or was left blank.
    pub fn non_empty(&self, name: &str) -> Option<String> {
        let value = self.text(name).trim().to_owned();
        if value.is_empty() { None } else { Some(value) }
    }

    /// Returns the lines of a text area that are not blank, trimmed.
    pub fn lines(&self, name: &str) -> Vec<String> {
        let text = self.text(name);
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect()
    }

    /// Returns an id that is the same whenever this form is sent again unchanged. A page that the
    /// browser has kept has its old key, but then gets a new id for a new prompt.
    pub fn idempotent_id<T: FromStr<Err = Error>>(&self) -> Result<T> {
        text::short_digest(self.fields.iter().map(|(_, value)| value)).parse()
    }

    /// Parses a field's value. Returns `None` if the field is missing or was left blank.
    pub fn parsed<T: FromStr<Err = Error>>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.non_empty(name) else { return Ok(None) };
        Ok(Some(value.parse()?))
    }

    /// Parses a field's value as `T`, which should be a `NonZero` integer type. Returns `None` if
    /// the field is missing or was left blank.
    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.non_empty(name) else { return Ok(None) };
        let number = value
            .parse()
            .map_err(|_| Error::invalid(format!("`{value}` is not a whole number above zero")))?;
        Ok(Some(number))
    }

    /// Returns the error for a form whose `do` field names an action that the page does not have.
    pub fn unknown_action(&self) -> PageError {
        Error::invalid("this form asks for something that the server does not know")
            .hint("open the page again")
            .into()
    }
}

fn new_caller(workspace: &str, role: Option<Name>) -> Caller {
    Caller { role, ..Caller::in_workspace(workspace) }
}

/// Counts the removal of something that is gone as a success, as after a double tap.
pub fn ok_if_gone<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(error) if error.kind != ErrorKind::NotFound => Err(error),
        Ok(_) | Err(_) => Ok(()),
    }
}

/// Returns a `303 See Other` response that sends the browser to `path`.
pub fn redirect(path: &str) -> PageResult {
    Ok(Redirect::to(path).into_response())
}

impl BrowserUser {
    /// Renders a full page: `content` beside the navigation menu, with `current_section` marked.
    pub fn render_page(&self, current_section: NavSection, title: &str, content: Markup) -> Markup {
        let body = html! {
            a.skip href="#main" { "Skip to the content" }
            header.rail {
                (logo_link())
                button.quiet.narrow popovertarget="menu" { "Menu" }
                div #menu popover {
                    (nav_menu(current_section, self.principal.is_owner, self.own_machine().is_some()))
                    form.who method="post" action="/sign-out" {
                        (self.csrf_field())
                        span { (self.principal.user) }
                        button.plain { "Sign out" }
                    }
                }
            }
            main #main { (content) }
        };
        html_document(title, body)
    }
}
