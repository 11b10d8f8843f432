//! Signing in and out, and choosing a password.

use axum::Form;
use axum::extract::Path;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::session::Browser;
use super::{Page, complaint, page, refusal};
use crate::error::{Error, Kind};
use crate::ops::accounts::{self, device, gate};
use crate::server::State;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    name: String,
    password: String,
    proof: String,
    /// That of the login which the user has come to approve.
    user_code: Option<String>,
}

pub async fn home(app: State, browser: Browser) -> Markup {
    let Some(principal) = browser.user() else { return sign_in_page("", None, None) };
    let program = app.profile.program();
    page(
        "You are signed in",
        html! {
            p { "You are " strong { (principal.user) } ", " @if principal.is_owner { "an owner" } @else { "a member" } " of this server. To use it from a machine, run there:" }
            pre { (program) " login " (browser.visit.address) }
            @if principal.is_owner {
                p { "Then invite your team:" }
                pre { (program) " users invite NAME" }
            }
            form method="post" action="/sign-out" { (browser.proof()) button.quiet { "Sign out" } }
        },
    )
}

pub fn sign_in_page(name: &str, user_code: Option<&str>, error: Option<&Error>) -> Markup {
    page(
        "Sign in",
        html! {
            (complaint(error))
            form method="post" action="/sign-in" {
                @if let Some(code) = user_code { input type="hidden" name="user_code" value=(code); }
                label { "Name" input name="name" value=(name) autocomplete="username" autocapitalize="none" required autofocus; }
                label { "Password" input type="password" name="password" autocomplete="current-password" required; }
                button { "Sign in" }
            }
            p.aside { "With no password, ask an owner of this server for a link." }
        },
    )
}

pub async fn sign_in(app: State, browser: Browser, Form(fields): Form<Fields>) -> Page {
    let next = fields
        .user_code
        .as_deref()
        .map_or("/".to_owned(), |code| format!("/device?user_code={}", device::spelled(code)));
    Ok(match gate::sign_in(&app.store, &fields.name, fields.password, &browser.visit.peer).await {
        Ok(secret) => browser.redirect_with(Some(&secret), &next),
        Err(error) if matches!(error.kind, Kind::Unauthenticated | Kind::Throttled) => {
            refusal(&error, sign_in_page(&fields.name, fields.user_code.as_deref(), Some(&error)))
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
                label { "Your name here" input value=(principal.user) autocomplete="username" readonly; }
                label {
                    "Password, of " (gate::MIN_PASSWORD_CHARS) " characters or more"
                    input type="password" name="password" autocomplete="new-password" minlength=(gate::MIN_PASSWORD_CHARS) required autofocus;
                }
                button { "Save and sign in" }
            }
        },
    ))
}
