//! Approving a `cyborgy login`.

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

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DeviceApprovalForm {
    user_code: String,
    proof: String,
    decision: String,
}

pub async fn approval_form(
    app: AppState,
    browser: BrowserSession,
    Query(DeviceApprovalForm { user_code, .. }): Query<DeviceApprovalForm>,
) -> PageResult {
    let Some(principal) = browser.user() else {
        return Ok(sign_in_page(
            "",
            &format!("/device?user_code={}", device::normalize_user_code(&user_code)),
            None,
        )
        .into_response());
    };
    if !user_code.contains(char::is_alphanumeric) {
        return Ok(code_page(None).into_response());
    }
    let name = match device::pending_device_name(&app.store, &principal.user, &user_code).await {
        Ok(name) => name,
        Err(error) => return Ok(error_response(&error, code_page(Some(&error)))),
    };
    let approval = standalone_page(
        "Approve this login?",
        html! {
            p {
                "A machine that calls itself " strong { bdi { (name) } }
                " asks to act as " strong { (principal.user) }
                ", with all your rights."
            }
            p.code { (device::normalize_user_code(&user_code)) }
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
        },
    );
    Ok(approval.into_response())
}

pub async fn submit_decision(
    app: AppState,
    browser: BrowserSession,
    Form(fields): Form<DeviceApprovalForm>,
) -> PageResult<Markup> {
    let is_approved = fields.decision == "approve";
    device::decide(
        &app.store,
        browser.verify_csrf_token(&fields.proof)?,
        &fields.user_code,
        is_approved,
    )
    .await?;
    Ok(match is_approved {
        true => standalone_page("Approved", html! { p { "You can go back to your terminal." } }),
        false => standalone_page("Denied", html! { p { "That machine gets no access." } }),
    })
}

fn code_page(error: Option<&Error>) -> Markup {
    standalone_page(
        "Log in a machine",
        html! {
            (error_alert(error))
            form action="/device" {
                label {
                    "The code in your terminal" input name="user_code" autocomplete="off" autocapitalize="characters" required autofocus;
                }
                button { "Continue" }
            }
        },
    )
}
