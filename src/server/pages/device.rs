//! Approving a `cyborgy login`.

use axum::Form;
use axum::extract::Query;
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::account::sign_in_page;
use super::browser::Browser;
use super::{Page, complaint, page, refusal};
use crate::error::Error;
use crate::ops::accounts::device;
use crate::server::State;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    user_code: String,
    proof: String,
    decision: String,
}

pub async fn ask(
    app: State,
    browser: Browser,
    Query(Fields { user_code, .. }): Query<Fields>,
) -> Page {
    let Some(principal) = browser.user() else {
        return Ok(sign_in_page(
            "",
            &format!("/device?user_code={}", device::spelled(&user_code)),
            None,
        )
        .into_response());
    };
    if !user_code.contains(char::is_alphanumeric) {
        return Ok(code_page(None).into_response());
    }
    let name = match device::waiting(&app.store, &principal.user, &user_code).await {
        Ok(name) => name,
        Err(error) => return Ok(refusal(&error, code_page(Some(&error)))),
    };
    let approval = page(
        "Approve this login?",
        html! {
            p {
                "A machine that calls itself " strong { bdi { (name) } }
                " asks to act as " strong { (principal.user) }
                ", with all your rights."
            }
            p.code { (device::spelled(&user_code)) }
            p {
                "Approve only if you have just run " code { "cyborgy login" }
                " yourself, and it shows this code."
            }
            form.choices method="post" action="/device" {
                (browser.proof())
                input type="hidden" name="user_code" value=(user_code);
                button name="decision" value="approve" { "Approve" }
                button.quiet name="decision" value="deny" { "Deny" }
            }
        },
    );
    Ok(approval.into_response())
}

pub async fn decide(app: State, browser: Browser, Form(fields): Form<Fields>) -> Page<Markup> {
    let is_approved = fields.decision == "approve";
    device::decide(&app.store, browser.sender(&fields.proof)?, &fields.user_code, is_approved)
        .await?;
    Ok(match is_approved {
        true => page("Approved", html! { p { "You can go back to your terminal." } }),
        false => page("Denied", html! { p { "That machine gets no access." } }),
    })
}

fn code_page(error: Option<&Error>) -> Markup {
    page(
        "Log in a machine",
        html! {
            (complaint(error))
            form action="/device" {
                label {
                    "The code in your terminal" input name="user_code" autocomplete="off" autocapitalize="characters" required autofocus;
                }
                button { "Continue" }
            }
        },
    )
}
