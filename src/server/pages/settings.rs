//! The Account page, on which a user has their own settings, backup and password.

use axum::response::IntoResponse;
use maud::{Markup, html};

use super::components::{heading, select_option};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use super::{PageResult, backup, instructions};
use crate::error::{Error, Result};
use crate::ops::accounts::auth::{ChangePassword, MIN_PASSWORD_CHARS};
use crate::ops::notify::{
    GetNotifyTarget, NotifyStatus, NotifyTarget, SetNotifyTarget, TestNotifyTarget,
};
use crate::ops::sessions::{GetRetention, SetRetention};
use crate::server::AppState;

pub async fn show(user: BrowserUser) -> PageResult<Markup> {
    account_page(&user, html! {}).await
}

/// Imports an uploaded dump, and renders the page with the result.
pub async fn import(mut form: VerifiedForm) -> PageResult<Markup> {
    let result_card = backup::import(&mut form).await?;
    account_page(&form.user, result_card).await
}

pub async fn submit(app: AppState, form: VerifiedForm) -> PageResult {
    let user = &form.user;
    match form.text("do").as_str() {
        "notify" => user.call(SetNotifyTarget { target: Some(parse_webhook(&form)?) }).await?,
        "off" => user.call(SetNotifyTarget { target: None }).await?,
        "retention" => user.call(SetRetention { days: form.number("days")? }).await?,
        "add-instructions" => instructions::add(&form).await?,
        "remove-instructions" => instructions::remove(&form).await?,
        "test" => {
            let notice = format!("Sent a notification to {}.", user.call(TestNotifyTarget).await?);
            let result_card = html! { p.card.reveal role="status" { (notice) } };
            return Ok(account_page(user, result_card).await?.into_response());
        }
        "password" => {
            let change = ChangePassword {
                old_password: form.text("old_password"),
                new_password: form.text("new_password"),
            };
            let browser = &user.browser;
            let secret =
                change.run_for_browser(&app.store, &user.principal.user, &browser.name).await?;
            return Ok(browser.redirect_with_cookie(Some(&secret), "/tokens"));
        }
        _ => return Err(form.unknown_action()),
    }
    redirect("/account")
}

fn parse_webhook(form: &VerifiedForm) -> Result<NotifyTarget> {
    let format = form.text("format").parse().map_err(|_| Error::invalid("choose a service"))?;
    NotifyTarget::parse_webhook(format, &form.text("url"))
}

async fn account_page(user: &BrowserUser, result_card: Markup) -> PageResult<Markup> {
    let status = user.call(GetNotifyTarget).await?;
    let content = html! {
        (heading("Account", "", html! {}))
        div.stack {
            (result_card)
            (notifications_card(user, status.as_ref()))
            (retention_form(user, user.call(GetRetention).await?))
            (instructions::card(user).await?)
            (backup::card(user))
            (password_form(user))
        }
    };
    Ok(user.render_page(NavSection::Account, "Account", content))
}

fn notifications_card(user: &BrowserUser, status: Option<&NotifyStatus>) -> Markup {
    let button = |action, label| {
        user.action_form("/account", &[("do", action)], "", html! { button.quiet { (label) } })
    };
    html! {
        section.card.stack {
            h2.title { "Notifications" }
            @if let Some(status) = status {
                p { "They go to " (status.description) "." }
                @if let Some(cause) = &status.last_error {
                    p.remark.bad { "The last one failed: " (cause) }
                }
                div.buttons { (button("test", "Send a test")) (button("off", "Turn off")) }
            } @else {
                p { "Be told when a session or a run needs you, finishes or fails." }
            }
            form.stack method="post" {
                (user.csrf_field())
                div.pair {
                    label {
                        "Service"
                        select name="format" {
                            (select_option("ntfy", "ntfy", ""))
                            (select_option("slack", "Slack", ""))
                            (select_option("json", "Plain JSON", ""))
                        }
                    }
                    label {
                        "Address of the topic or webhook"
                        input type="url" name="url" required autocomplete="off"
                            placeholder="https://ntfy.sh/TOPIC";
                    }
                }
                div.buttons { button name="do" value="notify" { "Notify me there" } }
            }
        }
    }
}

fn retention_form(user: &BrowserUser, days: Option<u32>) -> Markup {
    html! {
        form.card.stack method="post" {
            h2.title { "Old sessions" }
            (user.csrf_field())
            label {
                "Delete a session or a run after this many days unused"
                input type="number" name="days" min="1" max=(u16::MAX) value=[days] placeholder="Never";
            }
            p.muted { "This starts at once, and cannot be undone. A session with a worktree is kept." }
            div.buttons { button name="do" value="retention" { "Save" } }
        }
    }
}

fn password_form(user: &BrowserUser) -> Markup {
    html! {
        form.card.stack method="post" {
            h2.title { "Password" }
            (user.csrf_field())
            div.pair {
                label {
                    "Current password"
                    input type="password" name="old_password" autocomplete="current-password" required;
                }
                label {
                    "New password, of " (MIN_PASSWORD_CHARS) " characters or more"
                    input type="password" name="new_password" autocomplete="new-password"
                        minlength=(MIN_PASSWORD_CHARS) required;
                }
            }
            p.muted { "Your other browsers are signed out. Machines and tokens keep working." }
            div.buttons { button name="do" value="password" { "Change password" } }
        }
    }
}
