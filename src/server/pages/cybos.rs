//! The stored cybos. An edit here changes the store alone, and never the files that one came from.

use axum::extract::Path;
use maud::{Markup, html};

use super::PageResult;
use super::components::{empty_state, heading, text_area};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use crate::error::{Error, Result};
use crate::model::cybo::Cybo;
use crate::model::name::Name;
use crate::model::text;
use crate::ops::cybos::{self, FindCybo, ImportCybo, ListCybos, RemoveCybo};

pub async fn list(visitor: BrowserUser) -> PageResult<Markup> {
    let cybos = visitor.call(ListCybos).await?;
    let content = html! {
        (heading("Cybos", "Reusable personalities, which any agent can take on.", html! {}))
        @if cybos.is_empty() {
            (empty_state(
                "No cybos yet",
                "Make one in a folder, and copy it here:",
                &["cybo init".to_owned(), visitor.cli_command("cybo import")],
            ))
        } @else {
            ul.rows { @for cybo in &cybos { li {
                span.avatar aria-hidden="true" { (avatar(cybo)) }
                div.grow {
                    a.cover href={ "/cybos/" (cybo.slug) } { bdi { (cybo.name) } }
                    p.muted {
                        (text::truncate(
                            &Vec::from_iter(
                                [&cybo.role, &cybo.description].into_iter().flatten().cloned()
                            ).join(" · "),
                            240,
                        ))
                    }
                }
                (spawn_button(cybo, "button quiet"))
            } } }
        }
    };
    Ok(visitor.render_page(NavSection::Cybos, "Cybos", content))
}

pub async fn show(visitor: BrowserUser, Path(slug): Path<String>) -> PageResult<Markup> {
    let cybo = stored(&visitor, slug.parse()?).await?;
    let content = html! {
        (heading(
            &cybo.name,
            "Saving changes the stored cybo. Its `soul.md` on disk stays as it is.",
            spawn_button(&cybo, "button"),
        ))
        div.stack {
            form.card.stack method="post" {
                (visitor.csrf_field())
                input type="hidden" name="basis" value=(cybo.digest());
                div.pair {
                    label { "Name" input name="name" value=(cybo.name) required; }
                    label { "Role" input name="role" value=[&cybo.role]; }
                }
                label {
                    "Description" (text_area(
                        "description",
                        2,
                        cybo.description.as_deref().unwrap_or_default(),
                    ))
                }
                label { "Soul" (text_area("soul", 14, cybo.soul.as_deref().unwrap_or_default())) }
                div.buttons { button name="do" value="save" { "Save" } }
            }
            (visitor.action_form(
                &format!("/cybos/{}", cybo.slug),
                &[("do", "delete")],
                "Delete this cybo from the store, for the whole team?",
                html! { button.plain.danger { "Delete cybo" } },
            ))
        }
    };
    Ok(visitor.render_page(NavSection::Cybos, &cybo.name, content))
}

pub async fn submit(Path(slug): Path<String>, form: VerifiedForm) -> PageResult {
    let (visitor, slug): (_, Name) = (&form.user, slug.parse()?);
    match &*form.text("do") {
        "save" => {
            let old = stored(visitor, slug).await?;

            let name =
                form.non_empty("name").ok_or_else(|| Error::invalid("a cybo needs a name"))?;
            let soul = form.non_empty("soul").map(|_| form.text("soul"));
            let cybo = Cybo {
                name,
                role: form.non_empty("role"),
                description: form.non_empty("description"),
                soul,
                ..old
            };
            visitor
                .call(ImportCybo { cybo, force: true, base_digest: Some(form.text("basis")) })
                .await?;
        }
        "delete" => visitor.call(RemoveCybo { slug }).await?,
        _ => return Err(form.unknown_action()),
    }
    redirect("/cybos")
}

async fn stored(visitor: &BrowserUser, slug: Name) -> Result<Cybo> {
    visitor
        .call(FindCybo { slug: slug.clone() })
        .await?
        .ok_or_else(|| cybos::not_found_error(&slug))
}

fn spawn_button(cybo: &Cybo, class: &str) -> Markup {
    html! {
        a class=(class) href={
            "/sessions/new?cybo=" (cybo.slug)
        } aria-label={ "Spawn " (cybo.name) } { "Spawn" }
    }
}

/// An emoji if it has one. It may also be an address, from which we load nothing.
fn avatar(cybo: &Cybo) -> String {
    let emoji = cybo
        .avatar
        .clone()
        .filter(|avatar| avatar.chars().count() <= 8 && !avatar.contains(|c: char| c.is_ascii()));
    emoji.unwrap_or_else(|| cybo.name.chars().take(1).collect())
}
