//! The web app. Pages are rendered here from ops and work with plain forms; `app.js` makes them live.

mod account;
mod apis;
mod browser;
mod cybos;
mod device;
mod files;
mod layout;
mod markdown;
mod memory;
mod parts;
mod roles;
mod sessions;
mod skills;
mod tokens;
mod users;
mod visitor;
mod workers;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use maud::{Markup, html};

use self::layout::page;
use self::parts::complaint;
use super::{App, failure};
use crate::error::{Error, Kind};
use crate::model::limits;

/// These read a body only from someone who is signed in. A form's encoding can triple a prompt.
const FORM_BYTES: usize = 4 * limits::PROMPT.max;

pub fn routes() -> Router<Arc<App>> {
    let signed_in = Router::new()
        .route("/", get(sessions::list))
        .route("/pipelines", get(sessions::list_pipelines))
        .route("/sessions/new", get(sessions::new_form).post(sessions::start))
        .route("/sessions/{id}", get(sessions::show).post(sessions::steer))
        .route("/sessions/{id}/stream", get(sessions::stream))
        .route("/sessions/{id}/changes", get(sessions::changes))
        .route("/files/{id}", get(files::preview))
        .route("/files/{id}/image", get(files::image))
        .route("/files/{id}/download", get(files::download))
        .route("/workers", get(workers::list))
        .route("/memory", get(memory::list).post(memory::change))
        .route("/skills", get(skills::list))
        .route("/skills/{name}", get(skills::show).post(skills::change))
        .route("/roles", get(roles::list).post(roles::create))
        .route("/roles/{name}", get(roles::show).post(roles::change))
        .route("/cybos", get(cybos::list))
        .route("/cybos/{slug}", get(cybos::show).post(cybos::change))
        .route("/apis", get(apis::list).post(apis::change))
        .route("/tunnels/{id}", get(sessions::enter_tunnel))
        .route("/tokens", get(tokens::list).post(tokens::change))
        .route("/users", get(users::list).post(users::change))
        .layer(DefaultBodyLimit::max(FORM_BYTES));
    Router::new()
        .route("/sign-in", post(account::sign_in))
        .route("/sign-out", post(account::sign_out))
        .route("/join/{secret}", get(account::ask_password).post(account::set_password))
        .route("/device", get(device::ask).post(device::decide))
        .merge(layout::assets())
        .merge(signed_in)
        .fallback(async || Trouble(Error::not_found("there is no such page")))
}

/// An error as a page.
pub struct Trouble(Error);

type Page<T = Response> = Result<T, Trouble>;

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Trouble {
    fn into_response(self) -> Response {
        let title = if self.0.kind == Kind::NotFound { "Not found" } else { "That did not work" };
        refusal(
            &self.0,
            page(
                title,
                html! { (complaint(Some(&self.0))) p { a href="/" { "Back to your sessions" } } },
            ),
        )
    }
}

/// A page that shows `error`, with its status.
fn refusal(error: &Error, page: Markup) -> Response {
    (failure::status(error), page).into_response()
}
