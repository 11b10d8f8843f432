//! The Tokens page, which lists and revokes the user's own tokens, logins and signed-in browsers,
//! and creates tokens.

use std::num::NonZero;

use axum::extract::Query;
use axum::response::IntoResponse;
use maud::{Markup, html};

use super::PageResult;
use super::components::{Tone, badge, heading, relative_time, secret_card, select_option};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::layout::NavSection;
use super::paging::ListQuery;
use crate::model::access::TokenGrant;
use crate::model::role::Role;
use crate::model::workspace_id;
use crate::ops::accounts::TokenKind;
use crate::ops::accounts::tokens::{CreateToken, ListTokens, RevokeToken, Token};
use crate::ops::roles::ListRoles;

/// Renders the list of the user's tokens.
pub async fn list(user: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    tokens_page(&user, &query, html! {}).await
}

/// Creates or revokes a token.
pub async fn submit(form: VerifiedForm) -> PageResult {
    match form.text("do").as_str() {
        "create" => create_token(&form).await,
        "revoke" => {
            ok_if_gone(form.user.call(RevokeToken { token: form.text("id") }).await)?;
            redirect("/tokens")
        }
        _ => Err(form.unknown_action()),
    }
}

/// Creates a token, and renders the page with its secret. There is no redirect, because this
/// response is the only place where the secret is ever shown.
async fn create_token(form: &VerifiedForm) -> PageResult {
    let grant = TokenGrant {
        is_full: form.is_ticked("full"),
        workspace: form.non_empty("workspace").as_deref().map(workspace_id::normalize_id),
        role: form.parsed("role")?,
    };
    let days = form.number("days")?.map(NonZero::<u32>::get);
    let name = form.text("name").trim().parse()?;
    let created = form.user.call(CreateToken { name, grant, days }).await?;

    let notice = secret_card(
        &format!("Your token {}", created.name),
        "Copy it now, as it is not shown again. Use it as `CYBORGY_TOKEN`.",
        &created.token,
    );
    let page = tokens_page(&form.user, &ListQuery::default(), notice).await?;
    Ok(page.into_response())
}

/// Renders the page with `notice`, which may be empty, at the top.
async fn tokens_page(user: &BrowserUser, query: &ListQuery, notice: Markup) -> PageResult<Markup> {
    let mut tokens = user.call(ListTokens).await?;
    tokens.reverse();
    let rows =
        |tokens: &[Token]| html! { ul.rows { @for token in tokens { (token_row(user, token)) } } };
    let roles = user.call(ListRoles).await?;
    let login_command = user.login_command();
    let subtitle =
        format!("All that can act as you. To log in a machine, run `{login_command}` there.");
    let content = html! {
        (heading("Tokens", &subtitle, html! {}))
        div.stack {
            (notice)
            (create_token_form(user, &roles))
            (query.render("/tokens", "tokens", tokens, |token| token.name.clone(), rows))
        }
    };
    Ok(user.render_page(NavSection::Tokens, "Tokens", content))
}

fn create_token_form(user: &BrowserUser, roles: &[Role]) -> Markup {
    html! {
        details.card {
            summary { "Create a token" }
            form.stack method="post" {
                (user.csrf_field())
                div.pair {
                    label {
                        "Name"
                        input name="name" required placeholder="ci" autocapitalize="none";
                    }
                    label {
                        "Days until it expires"
                        input type="number" name="days" min="1" placeholder="Never";
                    }
                    label {
                        "Only this workspace"
                        input name="workspace" placeholder="github.com/acme/app"
                            autocapitalize="none";
                    }
                    label {
                        "Only this role"
                        select name="role" {
                            (select_option("", "Any", ""))
                            @for role in roles {
                                (select_option(role.name.as_str(), role.name.as_str(), ""))
                            }
                        }
                    }
                }
                label.check {
                    input type="checkbox" name="full";
                    "With all my rights, as a worker needs"
                }
                div.buttons { button name="do" value="create" { "Create token" } }
            }
        }
    }
}

fn token_row(user: &BrowserUser, token: &Token) -> Markup {
    let Token { id, name, kind, grant, created_at, expires_at } = token;
    let rights = match kind {
        TokenKind::Link => "Sets your password".to_owned(),
        TokenKind::Login | TokenKind::Created | TokenKind::Browser => grant.describe_rights(),
    };
    let is_this_browser = user.principal.token.as_ref() == Some(id);
    let revoke_button = html! { button.quiet aria-label={ "Revoke " (name) } { "Revoke" } };
    html! {
        li {
            div.grow {
                p.title {
                    bdi { (name) }
                    " "
                    @if is_this_browser {
                        (badge(Tone::Busy, "this one"))
                    } @else if *kind == TokenKind::Login {
                        (badge(Tone::Plain, "login"))
                    }
                }
                p.muted.sentence {
                    (rights) " · made " (relative_time(*created_at))
                    @if let Some(expires_at) = expires_at {
                        " · expires " (relative_time(*expires_at))
                    }
                }
            }
            (user.action_form(
                "/tokens",
                &[("do", "revoke"), ("id", id)],
                "Revoke this token? Whatever uses it stops working at once.",
                revoke_button,
            ))
        }
    }
}
