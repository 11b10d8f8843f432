//! The forms that have a worker fetch skills. The server itself fetches nothing.

use maud::{Markup, html};

use super::components::{checkbox, heading, result_card, text_field};
use super::extractors::{BrowserUser, VerifiedForm};
use super::folder_task::{Place, live_workers, no_worker_notice, worker_field};
use super::layout::NavSection;
use super::{PageResult, skill_editor};
use crate::error::{Error, Result};
use crate::model::folder_task::FolderTask;
use crate::model::name::Name;
use crate::model::source::{SkillSource, without_credentials};

/// Renders the page that adds skills: from a source, or written on the spot.
pub async fn show(user: BrowserUser) -> PageResult<Markup> {
    add_page(&user, &Place::default(), html! {}).await
}

/// Installs the skills at the form's source, or updates all skills, and renders the page with the result.
pub async fn install(form: VerifiedForm) -> PageResult<Markup> {
    if form.text("do") == "update" {
        let result_card = update(None, &form).await?;
        return add_page(&form.user, &Place::from_form(&form), result_card).await;
    }
    let source = form.text("source").trim().to_owned();
    if source.is_empty() {
        return Err(Error::invalid("no address or folder is given").into());
    }
    // The source is stored with the task, and becomes an argument on the worker.
    if source.contains('@') && source.contains("://") && without_credentials(&source) != source {
        let error = Error::invalid("the address has a password or a token");
        return Err(error.hint("leave that out; the worker's Git uses its own access").into());
    }
    let global = form.is_ticked("global");
    let task = FolderTask::InstallSkills {
        source,
        name: form.parsed("name")?,
        global,
        force: form.is_ticked("force"),
    };
    let place = Place::from_form(&form);
    let report = place.run(&form, task).await?;
    let title = format!("In {}", report.folder);
    add_page(&form.user, &place, result_card(&title, &report.notices)).await
}

/// Fetches a skill, or all of them, from its source again, and returns a card with the result.
pub async fn update(name: Option<Name>, form: &VerifiedForm) -> Result<Markup> {
    let task = FolderTask::UpdateSkills { name, force: form.is_ticked("force") };
    let report = Place::from_form(form).run(form, task).await?;
    Ok(result_card("The worker reports", &report.notices))
}

/// Renders where a skill is from, and the form that fetches it from there again.
pub async fn source_section(user: &BrowserUser, source: &SkillSource) -> Result<Markup> {
    let workers = live_workers(user).await?;
    Ok(html! {
        section {
            h2 { "Source" }
            p { code { (source) } }
            @if workers.is_empty() {
                p.muted { "Updating it here needs a running " a href="/workers" { "worker" } "." }
            } @else {
                details {
                    summary { "Update from there" }
                    form.stack method="post" {
                        (user.idempotent_form_fields()?)
                        (worker_field(&workers, ""))
                        (checkbox("force", "Force it, also over an edit or a restored version"))
                        div.buttons { button.quiet name="do" value="update" { "Update" } }
                    }
                }
            }
        }
    })
}

async fn add_page(user: &BrowserUser, place: &Place, result_card: Markup) -> PageResult<Markup> {
    let workers = live_workers(user).await?;
    let content = html! {
        (heading("Add skills", "", html! {}))
        div.stack {
            (result_card)
            @if workers.is_empty() {
                (no_worker_notice(user))
            } @else {
                form.card.stack method="post" action="/add-skills" {
                    h2.title { "Install from a repository or a folder" }
                    (user.idempotent_form_fields()?)
                    label {
                        "A Git address, owner/repo on GitHub, or a path on the worker"
                        input name="source" required autocapitalize="none" spellcheck="false";
                    }
                    div.pair { (place.fields(&workers)) }
                    p.muted { "The skills are enabled for the project in that folder." }
                    (text_field("name", "Another name, for a single skill", "Its own"))
                    (checkbox("global", "Enable them in all my workspaces instead"))
                    (checkbox("force", "Force them over different skills that have the same names"))
                    div.buttons { button { "Install" } }
                }
                form.card.stack method="post" action="/add-skills" {
                    h2.title { "Update all skills from their sources" }
                    (user.idempotent_form_fields()?)
                    (worker_field(&workers, &place.worker))
                    div.buttons { button.quiet name="do" value="update" { "Update all" } }
                }
            }
            (skill_editor::new_skill_form(user))
        }
    };
    Ok(user.render_page(NavSection::Skills, "Add skills", content))
}
