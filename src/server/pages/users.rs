//! Inviting and removing users, for owners.

use axum::response::IntoResponse;
use maud::{Markup, html};

use super::PageResult;
use super::components::{Tone, badge, heading, secret_card};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use crate::model::name::Name;
use crate::ops::accounts::users::{
    InviteUser, LINK_LIFETIME_DAYS, ListUsers, RemoveUser, ResetUser, User, UserStatus,
};

pub async fn list(visitor: BrowserUser) -> PageResult<Markup> {
    page(&visitor, html! {}).await
}

pub async fn submit(form: VerifiedForm) -> PageResult {
    let (visitor, name): (_, Name) = (&form.user, form.text("name").trim().parse()?);
    let title = format!("The link for {name}");
    let link = match &*form.text("do") {
        "invite" => {
            visitor.call(InviteUser { name, is_owner: form.non_empty("owner").is_some() }).await?
        }
        "reset" => visitor.call(ResetUser { name }).await?,
        "remove" => {
            return visitor
                .call(RemoveUser { name, unshare: false })
                .await
                .map(|()| redirect("/users"))?;
        }
        _ => return Err(form.unknown_action()),
    };
    let text = format!(
        "Send it to them. It sets their password, once, within {LINK_LIFETIME_DAYS} days, and is not shown \
         again."
    );
    let news = secret_card(
        &title,
        &text,
        &format!("{}{}", visitor.browser.request_info.base_url, link.path),
    );
    Ok(page(visitor, news).await?.into_response())
}

async fn page(visitor: &BrowserUser, news: Markup) -> PageResult<Markup> {
    let users = visitor.call(ListUsers).await?;
    let content = html! {
        (heading(
            "Users",
            "They share the skills, roles and cybos. Each one's sessions and notes are private.",
            html! {},
        ))
        div.stack {
            (news)
            details.card {
                summary { "Invite someone" }
                form.stack method="post" {
                    (visitor.csrf_field())
                    label {
                        "Name" input name="name" required autocapitalize="none" autocomplete="off";
                    }
                    label.check {
                        input type="checkbox" name="owner";
                        "As an owner, who can invite and remove users"
                    }
                    div.buttons { button name="do" value="invite" { "Make a link" } }
                }
            }
            ul.rows { @for user in &users { (row(visitor, user)) } }
        }
    };
    Ok(visitor.render_page(NavSection::Users, "Users", content))
}

fn row(visitor: &BrowserUser, User { name, is_owner, status }: &User) -> Markup {
    let action = |verb, label: &str, confirm: &str| {
        visitor.action_form(
            "/users",
            &[("do", verb), ("name", name)],
            confirm,
            html! { button.quiet aria-label={ (label) ": " (name) } { (label) } },
        )
    };
    html! {
        li {
            div.grow {
                p.title { (name) " " @match status {
                    UserStatus::Invited => (badge(Tone::Warning, "invited")),
                    UserStatus::Removed => (badge(Tone::Plain, "removed")),
                    UserStatus::Active => {}
                } }
                p.muted { @if *is_owner { "Owner" } @else { "Member" } }
            }
            @if *status == UserStatus::Removed {
                (action("reset", "Let back in", "Let this user back in, with their private notes?"))
            } @else {
                (action("reset", "New link", "End this user's password and tokens, and make a new link?"))
                @if *name != visitor.principal.user {
                    (action(
                        "remove",
                        "Remove",
                        "Remove this user, and end their password and tokens?",
                    ))
                }
            }
        }
    }
}
