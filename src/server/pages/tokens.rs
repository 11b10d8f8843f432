//! The user's own tokens, logins and browsers.

use std::num::NonZero;

use axum::response::IntoResponse;
use maud::{Markup, html};

use super::PageResult;
use super::components::{Tone, badge, heading, relative_time, secret_card, select_option};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use crate::model::access::TokenGrant;
use crate::model::workspace;
use crate::ops::accounts::TokenKind;
use crate::ops::accounts::tokens::{CreateToken, ListTokens, RevokeToken, Token};
use crate::ops::roles::ListRoles;

pub async fn list(visitor: BrowserUser) -> PageResult<Markup> {
    page(&visitor, html! {}).await
}

pub async fn submit(form: VerifiedForm) -> PageResult {
    let visitor = &form.user;
    match &*form.text("do") {
        "create" => {
            let workspace = form.non_empty("workspace").as_deref().map(workspace::normalize_id);
            let grant = TokenGrant {
                is_full: form.non_empty("full").is_some(),
                workspace,
                role: form.parsed("role")?,
                session: None,
            };
            let days = form.number("days")?.map(NonZero::<u32>::get);
            let new = visitor
                .call(CreateToken { name: form.text("name").trim().parse()?, grant, days })
                .await?;
            let news = secret_card(
                &format!("Your token {}", new.name),
                "Copy it now, as it is not shown again. Use it as `CYBORGY_TOKEN`.",
                &new.token,
            );
            Ok(page(visitor, news).await?.into_response())
        }
        "revoke" => visitor
            .call(RevokeToken { token: form.text("id") })
            .await
            .map(|_| redirect("/tokens"))?,
        _ => Err(form.unknown_action()),
    }
}

async fn page(visitor: &BrowserUser, news: Markup) -> PageResult<Markup> {
    let (tokens, roles) = (visitor.call(ListTokens).await?, visitor.call(ListRoles).await?);
    let content = html! {
        (heading(
            "Tokens",
            &format!(
                "All that can act as you. To log in a machine, run `{}` there.",
                visitor.login_command(),
            ),
            html! {},
        ))
        div.stack {
            (news)
            details.card {
                summary { "Create a token" }
                form.stack method="post" {
                    (visitor.csrf_field())
                    div.pair {
                        label {
                            "Name" input name="name" required placeholder="ci" autocapitalize="none";
                        }
                        label {
                            "Days until it expires" input type="number" name="days" min="1" placeholder="Never";
                        }
                        label {
                            "Only this workspace" input name="workspace" placeholder="github.com/acme/app" autocapitalize="none";
                        }
                        label {
                            "Only this role" select name="role" {
                                (select_option("", "Any", ""))
                                @for role in &roles {
                                    (select_option(role.name.as_str(), role.name.as_str(), ""))
                                }
                            }
                        }
                    }
                    label.check {
                        input type="checkbox" name="full"; "With all my rights, as a worker needs"
                    }
                    div.buttons { button name="do" value="create" { "Create token" } }
                }
            }
            ul.rows { @for token in tokens.iter().rev() { (row(visitor, token)) } }
        }
    };
    Ok(visitor.render_page(NavSection::Tokens, "Tokens", content))
}

fn row(
    visitor: &BrowserUser,
    Token { id, name, kind, grant, created_at, expires_at }: &Token,
) -> Markup {
    let rights = match kind {
        TokenKind::Link => "Sets your password".to_owned(),
        TokenKind::Login | TokenKind::Created | TokenKind::Browser => grant.describe_rights(),
    };
    let button = html! { button.quiet aria-label={ "Revoke " (name) } { "Revoke" } };
    html! {
        li {
            div.grow {
                p.title {
                    bdi { (name) }
                    " "
                    @if visitor.principal.token.as_ref() == Some(id) {
                        (badge(Tone::Busy, "this one"))
                    } @else if *kind == TokenKind::Login { (badge(Tone::Plain, "login")) }
                }
                p.muted.sentence {
                    (rights) " · made " (relative_time(*created_at))
                    @if let Some(time) = expires_at { " · expires " (relative_time(*time)) }
                }
            }
            (visitor.action_form(
                "/tokens",
                &[("do", "revoke"), ("id", id)],
                "Revoke it? Whatever uses it stops working at once.",
                button,
            ))
        }
    }
}
