//! Serves the pages for signing in, signing out and choosing a password.

use axum::Form;
use axum::extract::Path;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::browser::BrowserSession;
use super::{PageResult, error_alert, error_response, standalone_page};
use crate::error::{Error, ErrorKind};
use crate::model::address::safe_redirect_path;
use crate::ops::accounts::{self, auth, tokens};
use crate::server::AppState;

/// The fields of the sign-in, sign-out and password forms. Each form sends only some of them.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AccountForm {
    name: String,
    password: String,
    /// The CSRF token.
    csrf_token: String,
    /// The path of the page that the user asked for before signing in.
    next: String,
}

/// Renders the sign-in page with `name` filled in. After signing in, the user goes to `next_path`.
pub fn sign_in_page(name: &str, next_path: &str, error: Option<&Error>) -> Markup {
    let content = html! {
        (error_alert(error))
        form method="post" action="/sign-in" {
            input type="hidden" name="next" value=(next_path);
            label {
                "Name"
                input name="name" value=(name) autocomplete="username" autocapitalize="none"
                    required autofocus;
            }
            label {
                "Password"
                input type="password" name="password" autocomplete="current-password" required;
            }
            button { "Sign in" }
        }
        p.muted { "With no password, ask an owner of this server for a link." }
    };
    standalone_page("Sign in", content)
}

/// Checks the name and the password, and sets the session cookie. Shows the form again if either
/// is wrong, or if there have been too many attempts.
pub async fn sign_in(
    app: AppState,
    browser: BrowserSession,
    Form(form): Form<AccountForm>,
) -> PageResult {
    let next_path = safe_redirect_path(&form.next);
    let peer_ip = &browser.request_info.peer_ip;
    match auth::sign_in(&app.store, &form.name, form.password, peer_ip, &browser.name).await {
        Ok(session_token) => Ok(browser.redirect_with_cookie(Some(&session_token), next_path)),
        Err(error) if matches!(error.kind, ErrorKind::Unauthenticated | ErrorKind::Throttled) => {
            let page = sign_in_page(&form.name, next_path, Some(&error));
            Ok(error_response(&error, page))
        }
        Err(error) => Err(error.into()),
    }
}

/// Ends the browser's session, and clears its cookie.
pub async fn sign_out(
    app: AppState,
    browser: BrowserSession,
    Form(form): Form<AccountForm>,
) -> PageResult {
    let principal = browser.verify_csrf_token(&form.csrf_token)?;
    tokens::sign_out(&app.store, principal).await?;
    Ok(browser.redirect_with_cookie(None, "/"))
}

/// Shows the form behind a password link. Viewing the form does not use up the link, because chat
/// programs fetch every link that is sent through them.
pub async fn password_form(app: AppState, Path(link_token): Path<String>) -> PageResult {
    let page = password_page(&app, &link_token, None).await?;
    Ok(page.into_response())
}

/// Uses up a password link to set the password, and signs the user in.
pub async fn set_password(
    app: AppState,
    Path(link_token): Path<String>,
    browser: BrowserSession,
    Form(form): Form<AccountForm>,
) -> PageResult {
    match auth::redeem_link(&app.store, &link_token, form.password, &browser.name).await {
        Ok(session_token) => Ok(browser.redirect_with_cookie(Some(&session_token), "/")),
        // The form was sent twice, and the first one has used up the link.
        Err(error) if error.kind == ErrorKind::NotFound => {
            let error = Error::not_found(error.message)
                .hint("if you have just set your password, sign in with it");
            Ok(error_response(&error, sign_in_page("", "/", Some(&error))))
        }
        Err(error) => {
            let page = password_page(&app, &link_token, Some(&error)).await?;
            Ok(error_response(&error, page))
        }
    }
}

/// Renders the form for choosing a password. Fails if the link is not valid.
async fn password_page(
    app: &AppState,
    link_token: &str,
    error: Option<&Error>,
) -> PageResult<Markup> {
    let principal = auth::authenticate(&app.store, link_token, &[accounts::TokenKind::Link])
        .await?
        .ok_or_else(auth::link_expired_error)?;
    let content = html! {
        (error_alert(error))
        form method="post" {
            label {
                "Your name here"
                input value=(principal.user) autocomplete="username" readonly;
            }
            label {
                "Password, of " (auth::MIN_PASSWORD_CHARS) " characters or more"
                input type="password" name="password" autocomplete="new-password"
                    minlength=(auth::MIN_PASSWORD_CHARS) required autofocus;
            }
            button { "Save and sign in" }
        }
    };
    Ok(standalone_page("Choose a password", content))
}
