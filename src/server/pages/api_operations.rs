//! The page of one extension API, which lists its operations and lets an owner replace its key.

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use super::PageResult;
use super::components::{heading, url_with_query};
use super::extractors::{BrowserUser, VerifiedForm};
use super::layout::NavSection;
use super::paging::Page;
use crate::model::name::Name;
use crate::ops::apis::{GetApi, SetApiKey};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PageQuery {
    page: u32,
}

pub async fn list(
    user: BrowserUser,
    Path(name): Path<String>,
    Query(query): Query<PageQuery>,
) -> PageResult<Markup> {
    api_page(&user, name.parse()?, query.page, "").await
}

pub async fn set_key(Path(name): Path<String>, form: VerifiedForm) -> PageResult<Markup> {
    let name: Name = name.parse()?;
    let secret = form.text("secret").trim().to_owned();
    form.user.call(SetApiKey { name: name.clone(), secret, allows_http: false }).await?;
    api_page(&form.user, name, 0, "The credential is replaced.").await
}

async fn api_page(
    user: &BrowserUser,
    name: Name,
    page_index: u32,
    notice: &str,
) -> PageResult<Markup> {
    let (api, operations) = user.call(GetApi { name }).await?;
    let page = Page::new(operations, page_index);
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
            ul.rows hidden[page.items.is_empty()] {
                @for operation in &page.items {
                    li.note {
                        a.cover href=(url_with_query("/apis", &[("q", &operation.id)])) { (operation.id) }
                        p { code { (operation.method) " " (operation.path) } }
                        p.muted { (operation.summary) }
                    }
                }
            }
            (page.links(&format!("/apis/{}", api.name), &[]))
        }
    };
    Ok(user.render_page(NavSection::Apis, &api.name, content))
}
