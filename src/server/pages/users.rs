//! The Users page, on which an owner invites, resets and removes users.

use axum::extract::Query;
use axum::response::IntoResponse;
use maud::{Markup, html};

use super::PageResult;
use super::components::{Tone, badge, heading, secret_card};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use super::paging::ListQuery;
use crate::model::name::Name;
use crate::ops::accounts::users::{
    InviteUser, LINK_LIFETIME_DAYS, ListUsers, RemoveUser, ResetUser, User, UserStatus,
};

/// Renders the list of users.
pub async fn list(viewer: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    users_page(&viewer, &query, html! {}).await
}

/// Invites, resets or removes a user. After an invitation or a reset, the page shows the link with
/// which that user sets their password.
pub async fn submit(form: VerifiedForm) -> PageResult {
    let viewer = &form.user;
    let name: Name = form.text("name").trim().parse()?;
    let title = format!("The link for {name}");
    let link = match form.text("do").as_str() {
        "invite" => {
            let is_owner = form.is_ticked("owner");
            viewer.call(InviteUser { name, is_owner }).await?
        }
        action @ ("reset" | "reinstate") => {
            viewer.call(ResetUser { name, refuses_removed: action == "reset" }).await?
        }
        action @ ("remove" | "unshare") => {
            viewer.call(RemoveUser { name, unshare: action == "unshare" }).await?;
            return redirect("/users");
        }
        _ => return Err(form.unknown_action()),
    };

    let instructions = format!(
        "Send it to them. It sets their password, once, within {LINK_LIFETIME_DAYS} days, and is \
         not shown again."
    );
    let url = format!("{}{}", viewer.browser.request_info.base_url, link.path);
    let page =
        users_page(viewer, &ListQuery::default(), secret_card(&title, &instructions, &url)).await?;
    Ok(page.into_response())
}

/// Renders the page with `notice`, which may be empty, at the top.
async fn users_page(viewer: &BrowserUser, query: &ListQuery, notice: Markup) -> PageResult<Markup> {
    let users = viewer.call(ListUsers).await?;
    let rows =
        |users: &[User]| html! { ul.rows { @for user in users { (user_row(viewer, user)) } } };
    let content = html! {
        (heading(
            "Users",
            "They share the skills, roles and cybos. Sessions are private, and so are notes, \
             except in a project that their author shares.",
            html! {},
        ))
        div.stack {
            (notice)
            (invite_form(viewer))
            (query.render("/users", "users", users, |user| user.name.clone(), rows))
        }
    };
    Ok(viewer.render_page(NavSection::Users, "Users", content))
}

fn invite_form(viewer: &BrowserUser) -> Markup {
    html! {
        details.card {
            summary { "Invite someone" }
            form.stack method="post" {
                (viewer.csrf_field())
                label {
                    "Name"
                    input name="name" required autocapitalize="none" autocomplete="off";
                }
                label.check {
                    input type="checkbox" name="owner";
                    "As an owner, who can invite and remove users"
                }
                div.buttons { button name="do" value="invite" { "Make a link" } }
            }
        }
    }
}

/// Renders `user` as an item of the list. The viewer's own item has no Remove button.
fn user_row(viewer: &BrowserUser, user: &User) -> Markup {
    let User { name, is_owner, status } = user;
    let action_button = |action, label: &str, confirmation: &str| {
        let button = html! { button.quiet aria-label={ (label) ": " (name) } { (label) } };
        viewer.action_form("/users", &[("do", action), ("name", name)], confirmation, button)
    };
    html! {
        li {
            div.grow {
                p.title {
                    (name) " "
                    @match status {
                        UserStatus::Invited => (badge(Tone::Warning, "invited")),
                        UserStatus::Removed => (badge(Tone::Plain, "removed")),
                        UserStatus::Active => {}
                    }
                }
                p.muted { @if *is_owner { "Owner" } @else { "Member" } }
            }
            @if *status == UserStatus::Removed {
                (action_button(
                    "reinstate",
                    "Let back in",
                    "Let this user back in, with their private notes?",
                ))
                (action_button("unshare", "Unshare", "Make the notes that this user has shared private?"))
            } @else {
                (action_button(
                    "reset",
                    "New link",
                    "End this user's password and tokens, and make a new link?",
                ))
                @if *name != viewer.principal.user {
                    (action_button(
                        "remove",
                        "Remove",
                        "Remove this user, and end their password and tokens?",
                    ))
                }
            }
        }
    }
}
