//! Signing in and out, and choosing a password.

use axum::Form;
use axum::extract::Path;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::browser::Browser;
use super::{Page, complaint, page, refusal};
use crate::error::{Error, Kind};
use crate::model::address::local_path;
use crate::ops::accounts::{self, gate};
use crate::server::State;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    name: String,
    password: String,
    proof: String,
    /// The page that the user had asked for.
    next: String,
}

pub fn sign_in_page(name: &str, next: &str, error: Option<&Error>) -> Markup {
    page(
        "Sign in",
        html! {
            (complaint(error))
            form method="post" action="/sign-in" {
                input type="hidden" name="next" value=(next);
                label {
                    "Name" input name="name" value=(name) autocomplete="username" autocapitalize="none" required autofocus;
                }
                label {
                    "Password" input type="password" name="password" autocomplete="current-password" required;
                }
                button { "Sign in" }
            }
            p.muted { "With no password, ask an owner of this server for a link." }
        },
    )
}

pub async fn sign_in(app: State, browser: Browser, Form(fields): Form<Fields>) -> Page {
    let next = local_path(&fields.next);
    Ok(match gate::sign_in(&app.store, &fields.name, fields.password, &browser.visit.peer).await {
        Ok(secret) => browser.redirect_with(Some(&secret), next),
        Err(error) if matches!(error.kind, Kind::Unauthenticated | Kind::Throttled) => {
            refusal(&error, sign_in_page(&fields.name, next, Some(&error)))
        }
        Err(error) => Err(error)?,
    })
}

pub async fn sign_out(app: State, browser: Browser, Form(fields): Form<Fields>) -> Page {
    gate::sign_out(&app.store, browser.sender(&fields.proof)?).await?;
    Ok(browser.redirect_with(None, "/"))
}

/// Looking at a link does not use it up, as chat programs look at every link.
pub async fn ask_password(app: State, Path(link): Path<String>) -> Page {
    Ok(password_page(&app, &link, None).await?.into_response())
}

pub async fn set_password(
    app: State,
    Path(link): Path<String>,
    browser: Browser,
    Form(fields): Form<Fields>,
) -> Page {
    Ok(match gate::redeem(&app.store, &link, fields.password).await {
        Ok(secret) => browser.redirect_with(Some(&secret), "/"),
        Err(error) => refusal(&error, password_page(&app, &link, Some(&error)).await?),
    })
}

async fn password_page(app: &State, link: &str, error: Option<&Error>) -> Page<Markup> {
    let principal = gate::authenticate(&app.store, link, &[accounts::Kind::Link])
        .await?
        .ok_or_else(gate::spent_link)?;
    Ok(page(
        "Choose a password",
        html! {
            (complaint(error))
            form method="post" {
                label {
                    "Your name here" input value=(principal.user) autocomplete="username" readonly;
                }
                label {
                    "Password, of " (gate::MIN_PASSWORD_CHARS) " characters or more"
                    input type="password" name="password" autocomplete="new-password" minlength=(
                        gate::MIN_PASSWORD_CHARS
                    ) required autofocus;
                }
                button { "Save and sign in" }
            }
        },
    ))
}
