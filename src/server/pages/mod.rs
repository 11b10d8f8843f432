//! The web app: its routes, and the page that shows an error.
//!
//! The server renders each page from the results of operations. Pages work with plain HTML forms,
//! and `app.js` adds live updates.

mod account;
mod api_operations;
mod api_registration;
mod apis;
mod backup;
mod browser;
mod components;
mod cybos;
mod device;
mod extractors;
mod files;
mod folder_task;
mod history;
mod history_filter;
mod instructions;
mod layout;
mod markdown;
mod mcp_servers;
mod memory;
mod note_import;
mod paging;
mod project_merge;
mod projects;
mod roles;
mod sessions;
mod settings;
mod skill_editor;
mod skill_install;
mod skills;
mod tokens;
mod trust;
mod usage;
mod users;
mod workers;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use maud::{Markup, html};

use self::components::error_alert;
use self::layout::standalone_page;
use super::{App, error_response};
use crate::error::{Error, ErrorKind};
use crate::model::limits;

/// The size limit of a signed-in user's form. URL encoding can triple the size of the longest
/// prompt, and the rest is room for the other fields. The routes with this limit read no body from
/// a signed-out browser.
const MAX_FORM_BYTES: usize = 4 * limits::PROMPT_BYTES.max;
/// The size limit of a form that uploads a file.
const MAX_UPLOAD_BYTES: usize = limits::UPLOAD_BYTES.max + MAX_FORM_BYTES;

/// Returns all the routes of the web app.
pub fn routes() -> Router<Arc<App>> {
    let upload_limit = DefaultBodyLimit::max(MAX_UPLOAD_BYTES);
    let signed_in = Router::new()
        .route("/", get(sessions::list).post(sessions::remove_selected))
        .route("/waiting", get(sessions::count_waiting))
        .route("/projects", get(projects::list))
        .route("/project", get(projects::show).post(projects::submit))
        .route("/project/merge", get(project_merge::show).post(project_merge::submit))
        .route("/trust", get(trust::show).post(trust::submit))
        .route("/export", get(backup::download))
        .route("/account", get(settings::show).post(settings::submit))
        .route("/pipelines", get(sessions::list_pipelines))
        .route("/pipelines/new", get(sessions::new_run_form).post(sessions::start_run))
        .route("/sessions/new", get(sessions::new_form).post(sessions::start))
        .route("/sessions/{id}", get(sessions::show).post(sessions::control))
        .route("/sessions/{id}/stream", get(sessions::stream))
        .route("/sessions/{id}/changes", get(sessions::changes).post(sessions::merge))
        .route("/files/{id}", get(files::preview))
        .route("/files/{id}/image", get(files::image))
        .route("/files/{id}/download", get(files::download))
        .route("/workers", get(workers::list).post(workers::submit))
        .route("/history", get(history::list).post(history::forget_all))
        .route("/history/{id}", get(history::show).post(history::submit))
        .route("/usage", get(usage::show))
        .route("/memory", get(memory::list).post(memory::submit))
        .route("/skills", get(skills::list).post(skill_editor::create))
        .route("/add-skills", get(skill_install::show).post(skill_install::install))
        .route("/skills/{name}/edit", get(skill_editor::show).post(skill_editor::submit))
        .route("/skills/{name}", get(skills::show).post(skills::submit))
        .route("/roles", get(roles::list).post(roles::create))
        .route("/roles/{name}", get(roles::show).post(roles::submit))
        .route("/cybos", get(cybos::list).post(cybos::create))
        .route("/cybos/{slug}", get(cybos::show).post(cybos::submit))
        .route("/apis", get(apis::list).post(apis::submit))
        .route("/apis/{name}", get(api_operations::list).post(api_operations::set_key))
        .route("/tunnels/{id}", get(sessions::enter_tunnel))
        .route("/tokens", get(tokens::list).post(tokens::submit))
        .route("/users", get(users::list).post(users::submit))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .route("/add-api", post(apis::add).layer(upload_limit))
        .route("/import-notes", post(memory::import).layer(upload_limit))
        .route("/import", post(settings::import).layer(upload_limit));
    Router::new()
        .route("/sign-in", post(account::sign_in))
        .route("/sign-out", post(account::sign_out))
        .route("/join/{secret}", get(account::password_form).post(account::set_password))
        .route("/device", get(device::approval_form).post(device::submit_decision))
        .merge(layout::asset_routes())
        .merge(signed_in)
        .fallback(async || PageError(Error::not_found("there is no such page")))
}

/// An error that is shown to the user as an HTML page.
pub struct PageError(Error);

/// The result of a page's handler.
type PageResult<T = Response> = Result<T, PageError>;

impl From<Error> for PageError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for PageError {
    fn into_response(self) -> Response {
        let Self(error) = self;
        let title =
            if error.kind == ErrorKind::NotFound { "Not found" } else { "That did not work" };
        let content = html! {
            (error_alert(Some(&error)))
            div.buttons {
                // `app.js` shows this button, if there is a page to go back to.
                button data-back hidden { "Go back" }
                a.button.quiet href="/" { "Your sessions" }
            }
        };
        error_response(&error, standalone_page(title, content))
    }
}

/// Returns a response that has the HTTP status code for `error`, and `page` as its body.
fn error_response(error: &Error, page: Markup) -> Response {
    (error_response::status_code(error), page).into_response()
}
