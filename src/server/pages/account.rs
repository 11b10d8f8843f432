//! Signing in and out, and choosing a password.

use axum::Form;
use axum::extract::Path;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::browser::BrowserSession;
use super::{PageResult, error_alert, error_response, standalone_page};
use crate::error::{Error, ErrorKind};
use crate::model::address::safe_redirect_path;
use crate::ops::accounts::{self, auth};
use crate::server::AppState;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AccountForm {
    name: String,
    password: String,
    proof: String,
    /// The page that the user had asked for.
    next: String,
}

pub fn sign_in_page(name: &str, next: &str, error: Option<&Error>) -> Markup {
    standalone_page(
        "Sign in",
        html! {
            (error_alert(error))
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

pub async fn sign_in(
    app: AppState,
    browser: BrowserSession,
    Form(fields): Form<AccountForm>,
) -> PageResult {
    let next = safe_redirect_path(&fields.next);
    Ok(
        match auth::sign_in(
            &app.store,
            &fields.name,
            fields.password,
            &browser.request_info.peer_ip,
        )
        .await
        {
            Ok(secret) => browser.redirect_with_cookie(Some(&secret), next),
            Err(error)
                if matches!(error.kind, ErrorKind::Unauthenticated | ErrorKind::Throttled) =>
            {
                error_response(&error, sign_in_page(&fields.name, next, Some(&error)))
            }
            Err(error) => Err(error)?,
        },
    )
}

pub async fn sign_out(
    app: AppState,
    browser: BrowserSession,
    Form(fields): Form<AccountForm>,
) -> PageResult {
    auth::sign_out(&app.store, browser.verify_csrf_token(&fields.proof)?).await?;
    Ok(browser.redirect_with_cookie(None, "/"))
}

/// Looking at a link does not use it up, as chat programs look at every link.
pub async fn password_form(app: AppState, Path(link): Path<String>) -> PageResult {
    Ok(password_page(&app, &link, None).await?.into_response())
}

pub async fn set_password(
    app: AppState,
    Path(link): Path<String>,
    browser: BrowserSession,
    Form(fields): Form<AccountForm>,
) -> PageResult {
    Ok(match auth::redeem_link(&app.store, &link, fields.password).await {
        Ok(secret) => browser.redirect_with_cookie(Some(&secret), "/"),
        Err(error) => error_response(&error, password_page(&app, &link, Some(&error)).await?),
    })
}

async fn password_page(app: &AppState, link: &str, error: Option<&Error>) -> PageResult<Markup> {
    let principal = auth::authenticate(&app.store, link, &[accounts::TokenKind::Link])
        .await?
        .ok_or_else(auth::link_expired_error)?;
    Ok(standalone_page(
        "Choose a password",
        html! {
            (error_alert(error))
            form method="post" {
                label {
                    "Your name here" input value=(principal.user) autocomplete="username" readonly;
                }
                label {
                    "Password, of " (auth::MIN_PASSWORD_CHARS) " characters or more"
                    input type="password" name="password" autocomplete="new-password" minlength=(
                        auth::MIN_PASSWORD_CHARS
                    ) required autofocus;
                }
                button { "Save and sign in" }
            }
        },
    ))
}
