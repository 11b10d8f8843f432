//! The pages for people: plain forms, and no script.

mod account;
mod device;
mod session;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use maud::{DOCTYPE, Markup, html};

use super::{App, failure};
use crate::error::Error;

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/", get(account::home))
        .route("/sign-in", post(account::sign_in))
        .route("/sign-out", post(account::sign_out))
        .route("/join/{secret}", get(account::ask_password).post(account::set_password))
        .route("/device", get(device::ask).post(device::decide))
        .route("/style.css", get(([(CONTENT_TYPE, "text/css")], include_str!("style.css"))))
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
        refusal(
            &self.0,
            page(
                "That did not work",
                html! { (complaint(Some(&self.0))) p { a href="/" { "Start again" } } },
            ),
        )
    }
}

/// A page that shows `error`, with its status.
fn refusal(error: &Error, page: Markup) -> Response {
    (failure::status(error), page).into_response()
}

fn page(title: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Cyborgy" }
                link rel="stylesheet" href="/style.css";
            }
            body { main { p.brand { "Cyborgy" } h1 { (title) } (content) } }
        }
    }
}

fn complaint(error: Option<&Error>) -> Markup {
    html! {
        @if let Some(error) = error {
            div.error role="alert" {
                @for sentence in [&error.message].into_iter().chain(&error.hint) {
                    p { @for (index, part) in sentence.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } "." }
                }
            }
        }
    }
}
