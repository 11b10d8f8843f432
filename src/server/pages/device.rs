//! Serves the pages on which a user approves or denies a `cyborgy login`.

use axum::Form;
use axum::extract::Query;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::account::sign_in_page;
use super::browser::BrowserSession;
use super::{PageResult, error_alert, error_response, standalone_page};
use crate::error::Error;
use crate::ops::accounts::device;
use crate::server::AppState;

/// The fields of the approval form. The page's query string has only `user_code`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DeviceApprovalForm {
    /// The code that `cyborgy login` shows in the terminal.
    user_code: String,
    /// The CSRF token.
    csrf_token: String,
    /// The value of the button that was pressed. Anything but `approve` denies the login.
    decision: String,
}

/// Asks the user to approve the login with the given code. A signed-out user is first asked to sign
/// in, and a user who gave no code is asked to enter one.
pub async fn approval_form(
    app: AppState,
    browser: BrowserSession,
    Query(query): Query<DeviceApprovalForm>,
) -> PageResult {
    let user_code = &query.user_code;
    let Some(principal) = browser.user() else {
        let next_path = format!("/device?user_code={}", device::normalize_user_code(user_code));
        return Ok(sign_in_page("", &next_path, None).into_response());
    };
    if !user_code.contains(char::is_alphanumeric) {
        return Ok(code_entry_page(None).into_response());
    }
    let device_name =
        match device::pending_device_name(&app.store, &principal.user, user_code).await {
            Ok(name) => name,
            Err(error) => return Ok(error_response(&error, code_entry_page(Some(&error)))),
        };
    let content = html! {
        p {
            "A machine that calls itself " strong { bdi { (device_name) } }
            " asks to act as " strong { (principal.user) }
            ", with all your rights."
        }
        p.code { (device::normalize_user_code(user_code)) }
        p {
            "Approve only if you have just run " code { "cyborgy login" }
            " yourself, and it shows this code."
        }
        form.choices method="post" action="/device" {
            (browser.csrf_field())
            input type="hidden" name="user_code" value=(user_code);
            button name="decision" value="approve" { "Approve" }
            button.quiet name="decision" value="deny" { "Deny" }
        }
    };
    Ok(standalone_page("Approve this login?", content).into_response())
}

/// Records that the user has approved or denied the login, and shows a confirmation.
pub async fn submit_decision(
    app: AppState,
    browser: BrowserSession,
    Form(form): Form<DeviceApprovalForm>,
) -> PageResult<Markup> {
    let principal = browser.verify_csrf_token(&form.csrf_token)?;
    let is_approved = form.decision == "approve";
    device::decide(&app.store, principal, &form.user_code, is_approved).await?;
    if is_approved {
        Ok(standalone_page("Approved", html! { p { "You can go back to your terminal." } }))
    } else {
        Ok(standalone_page("Denied", html! { p { "That machine gets no access." } }))
    }
}

/// Renders the page that asks for the code from the user's terminal.
fn code_entry_page(error: Option<&Error>) -> Markup {
    let content = html! {
        (error_alert(error))
        form action="/device" {
            label {
                "The code in your terminal"
                input name="user_code" autocomplete="off" autocapitalize="characters"
                    required autofocus;
            }
            button { "Continue" }
        }
    };
    standalone_page("Log in a machine", content)
}
