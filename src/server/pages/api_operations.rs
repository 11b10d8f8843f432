//! The page of one extension API, which lists its operations and lets an owner replace its key.

use axum::extract::{Path, Query};
use maud::{Markup, html};

use super::PageResult;
use super::components::{heading, url_with_query};
use super::extractors::{BrowserUser, VerifiedForm};
use super::layout::NavSection;
use super::paging::ListQuery;
use crate::model::name::Name;
use crate::ops::apis::{GetApi, SetApiKey};

pub async fn list(
    user: BrowserUser,
    Path(name): Path<String>,
    Query(query): Query<ListQuery>,
) -> PageResult<Markup> {
    api_page(&user, name.parse()?, &query, "").await
}

pub async fn set_key(Path(name): Path<String>, form: VerifiedForm) -> PageResult<Markup> {
    let name: Name = name.parse()?;
    let secret = form.text("secret").trim().to_owned();
    form.user.call(SetApiKey { name: name.clone(), secret, allows_http: false }).await?;
    api_page(&form.user, name, &ListQuery::default(), "The credential is replaced.").await
}

async fn api_page(
    user: &BrowserUser,
    name: Name,
    query: &ListQuery,
    notice: &str,
) -> PageResult<Markup> {
    let (api, operations) = user.call(GetApi { name }).await?;
    let path = format!("/apis/{}", api.name);
    let content = html! {
        (heading(&api.name, &format!("{} at {}", api.title, api.base_url), html! {}))
        div.stack {
            @if !notice.is_empty() { p.card.reveal role="status" { (notice) } }
            @if user.principal.is_owner {
                form.search method="post" {
                    (user.csrf_field())
                    input type="password" name="secret" required autocomplete="new-password"
                        aria-label="A new credential" placeholder="A new credential";
                    button.quiet { "Replace" }
                }
            }
            (query.render(
                &path,
                "operations",
                operations,
                |operation| format!("{} {} {}", operation.id, operation.path, operation.summary),
                |operations| html! {
                    ul.rows {
                        @for operation in operations {
                            li.note {
                                a.cover href=(url_with_query("/apis", &[("q", &operation.id)])) { (operation.id) }
                                p { code { (operation.method) " " (operation.path) } }
                                p.muted { (operation.summary) }
                            }
                        }
                    }
                },
            ))
        }
    };
    Ok(user.render_page(NavSection::Apis, &api.name, content))
}
