//! Serves the pages that list, create, edit and delete stored cybos. A cybo is a saved persona for an
//! agent, and its "soul" is its free-form instructions.
//!
//! An edit changes only the store, and never the files from which the cybo was imported.

use axum::extract::{Path, Query};
use maud::{Markup, html};

use super::PageResult;
use super::components::{empty_state, heading, text_area};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::layout::NavSection;
use super::paging::ListQuery;
use super::sessions::agent_field;
use crate::agent::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::name::Name;
use crate::model::text;
use crate::ops::cybos::{self, FindCybo, ImportCybo, ListCybos, RemoveCybo};

/// The length to which a cybo's summary, which is its role and description, is truncated.
const MAX_SUMMARY_CHARS: usize = 240;
/// The length up to which an avatar counts as an emoji. One emoji may consist of several `char`s.
const MAX_EMOJI_CHARS: usize = 8;

/// Shows all stored cybos.
pub async fn list(user: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    let cybos = user.call(ListCybos).await?;
    let searched_text = |cybo: &Cybo| format!("{} {} {}", cybo.slug, cybo.name, summary(cybo));
    let rows = |cybos: &[Cybo]| html! { ul.rows { @for cybo in cybos { (cybo_row(cybo)) } } };
    let content = html! {
        (heading("Cybos", "Reusable personalities, which any agent can take on.", html! {}))
        div.stack {
            details.card {
                summary { "Add a cybo" }
                form.stack method="post" {
                    (user.csrf_field())
                    label { "Name" input name="name" required placeholder="Atlas"; }
                    div.buttons { button { "Create cybo" } }
                }
            }
            @if cybos.is_empty() {
                (empty_state(
                    "No cybos yet",
                    "Add one above, or make one in a folder and copy it here:",
                    &["cybo init".to_owned(), user.cli_command("cybo import")],
                ))
            } @else {
                (query.render("/cybos", "cybos", cybos, searched_text, rows))
            }
        }
    };
    Ok(user.render_page(NavSection::Cybos, "Cybos", content))
}

/// Stores a cybo that has only a name, and redirects to its page. A repeated form leads there too.
pub async fn create(form: VerifiedForm) -> PageResult {
    let name = form.text("name").trim().to_owned();
    let slug = Name::slugify(&name).ok_or_else(|| Error::invalid("a cybo needs a name"))?;
    let cybo = Cybo {
        slug: slug.clone(),
        name,
        role: None,
        description: None,
        avatar: None,
        model: ModelChoice::default(),
        engine: None,
        soul: None,
        author: None,
    };
    match form.user.call(ImportCybo { cybo, force: false, base_digest: None }).await {
        Ok(_) => redirect(&format!("/cybos/{slug}")),
        Err(error) if error.kind == ErrorKind::Conflict => {
            let error = Error::conflict(format!("there is a cybo `{slug}` already"));
            Err(error.hint("choose another name").into())
        }
        Err(error) => Err(error.into()),
    }
}

/// Shows the form for editing or deleting one cybo.
pub async fn show(user: BrowserUser, Path(slug): Path<String>) -> PageResult<Markup> {
    let cybo = load_cybo(&user, slug.parse()?).await?;
    let description = cybo.description.as_deref().unwrap_or_default();
    let soul = cybo.soul.as_deref().unwrap_or_default();
    let content = html! {
        (heading(
            &cybo.name,
            "Saving changes the stored cybo. Its `soul.md` on disk stays as it is.",
            spawn_button(&cybo, "button"),
        ))
        div.stack {
            form.card.stack method="post" {
                (user.csrf_field())
                input type="hidden" name="base_digest" value=(cybo.digest());
                div.pair {
                    label { "Name" input name="name" value=(cybo.name) required; }
                    label { "Role" input name="role" value=[&cybo.role]; }
                    (agent_field("PI, the default", cybo.engine.as_deref().unwrap_or_default()))
                    label {
                        "Model, as PROVIDER or PROVIDER/MODEL"
                        input name="model" value=(cybo.model.label()) autocapitalize="none";
                    }
                }
                label { "Description" (text_area("description", 2, description)) }
                label { "Soul" (text_area("soul", 14, soul)) }
                div.buttons.pinned { button name="do" value="save" { "Save" } }
            }
            (user.action_form(
                &format!("/cybos/{}", cybo.slug),
                &[("do", "delete")],
                "Delete this cybo from the store, for the whole team?",
                html! { button.plain.danger { "Delete cybo" } },
            ))
        }
    };
    Ok(user.render_page(NavSection::Cybos, &cybo.name, content))
}

/// Saves or deletes a cybo, depending on the form's `do` field.
pub async fn submit(Path(slug): Path<String>, form: VerifiedForm) -> PageResult {
    let slug: Name = slug.parse()?;
    match form.text("do").as_str() {
        "save" => save_cybo(slug, &form).await?,
        "delete" => ok_if_gone(form.user.call(RemoveCybo { slug }).await)?,
        _ => return Err(form.unknown_action()),
    }
    redirect("/cybos")
}

/// Updates a stored cybo from the edit form. The `base_digest` field holds the digest that the
/// cybo had when the form was rendered, so that a concurrent change is not overwritten.
async fn save_cybo(slug: Name, form: &VerifiedForm) -> Result<()> {
    let stored_cybo = load_cybo(&form.user, slug).await?;
    let name = form.non_empty("name").ok_or_else(|| Error::invalid("a cybo needs a name"))?;
    // Unlike the other fields, the soul keeps its leading and trailing whitespace.
    let soul = Some(form.text("soul")).filter(|soul| !soul.trim().is_empty());
    let model = match form.non_empty("model") {
        Some(label) if label == stored_cybo.model.label() => stored_cybo.model.clone(),
        Some(label) if label != ModelChoice::default().label() => ModelChoice::parse(&label)
            .ok_or_else(|| Error::invalid("write the model as PROVIDER or PROVIDER/MODEL"))?,
        _ => ModelChoice::default(),
    };
    let engine: Option<Engine> = form.parsed("agent")?;
    let cybo = Cybo {
        name,
        model,
        engine: engine.map(|engine| engine.name().to_owned()),
        role: form.non_empty("role"),
        description: form.non_empty("description"),
        soul,
        ..stored_cybo
    };
    let base_digest = Some(form.text("base_digest"));
    form.user.call(ImportCybo { cybo, force: true, base_digest }).await?;
    Ok(())
}

/// Returns the stored cybo with this slug, or fails if there is none.
async fn load_cybo(user: &BrowserUser, slug: Name) -> Result<Cybo> {
    let cybo = user.call(FindCybo { slug: slug.clone() }).await?;
    cybo.ok_or_else(|| cybos::not_found_error(&slug))
}

fn summary(cybo: &Cybo) -> String {
    let parts = [cybo.role.as_deref(), cybo.description.as_deref()];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

fn cybo_row(cybo: &Cybo) -> Markup {
    html! {
        li {
            span.avatar aria-hidden="true" { (avatar_text(cybo)) }
            div.grow {
                a.cover href={ "/cybos/" (cybo.slug) } { bdi { (cybo.name) } }
                p.muted { (text::truncate(&summary(cybo), MAX_SUMMARY_CHARS)) }
            }
            (spawn_button(cybo, "button quiet"))
        }
    }
}

/// Renders a link to the form that starts a session with this cybo.
fn spawn_button(cybo: &Cybo, css_class: &str) -> Markup {
    html! {
        a class=(css_class)
            href={ "/sessions/new?cybo=" (cybo.slug) }
            aria-label={ "Spawn " (cybo.name) }
        {
            "Spawn"
        }
    }
}

/// Returns the cybo's avatar if it is an emoji, or else the first character of the cybo's name. An
/// avatar may also be a URL, but the web app never loads one.
fn avatar_text(cybo: &Cybo) -> String {
    match &cybo.avatar {
        Some(avatar) if looks_like_emoji(avatar) => avatar.clone(),
        _ => cybo.name.chars().take(1).collect(),
    }
}

fn looks_like_emoji(text: &str) -> bool {
    text.chars().count() <= MAX_EMOJI_CHARS && !text.contains(|c: char| c.is_ascii())
}
