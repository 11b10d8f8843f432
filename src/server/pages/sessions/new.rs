//! Starting a session.

use std::num::NonZero;

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use crate::agent::{self, Engine};
use crate::error::{Error, Result};
use crate::model::models::Status;
use crate::model::session::Approval;
use crate::model::worker::{Offer, Typed, Worker};
use crate::ops::cybos::{FindCybo, ListCybos};
use crate::ops::roles::ListRoles;
use crate::ops::sessions::{StartSession, Wish};
use crate::ops::workers::ListWorkers;
use crate::server::pages::Page;
use crate::server::pages::layout::Section;
use crate::server::pages::parts::{empty, heading, option};
use crate::server::pages::visitor::{Posted, Visitor, see};
use crate::sys;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Chosen {
    cybo: String,
    worker: String,
}

/// Each `data-if` names the choices under which `app.js` offers an option. Without it, all are offered.
pub async fn new_form(visitor: Visitor, Query(chosen): Query<Chosen>) -> Page<Markup> {
    let mut workers = visitor.call(ListWorkers).await?;
    workers.retain(|worker| worker.is_live);
    let (cybos, roles) = (visitor.call(ListCybos).await?, visitor.call(ListRoles).await?);
    let cybo = cybos.iter().find(|cybo| cybo.slug.as_str() == chosen.cybo);
    let engine = cybo.and_then(|cybo| Engine::of(Some(cybo)).ok()).map_or("", Engine::name);
    let agents = |chosen: &str| {
        html! {
            @for worker in &workers { @for offer in &worker.facts.agents {
                option value=(offer.name) data-if={
                    "worker=" (worker.place.id)
                } selected[offer.name == chosen] { (agent_title(&offer.name)) }
            } }
        }
    };
    let form = html! {
        form.card.stack method="post" {
            (visitor.proof())
            input type="hidden" name="once" value=(sys::new_id()?);
            label {
                "Task" textarea name="prompt" rows="5" required autofocus placeholder="What should the agent do?" {}
            }
            div.pair {
                label { "Worker" select name="worker" { @for Worker { place, .. } in &workers {
                    (option(&place.id, &format!("{} · {}", place.name, place.root), &chosen.worker))
                } } }
                label {
                    "Folder" input name="folder" placeholder="The worker's root, or a path from there" autocapitalize="none" spellcheck="false";
                }
                label { "Agent" select name="agent" { (agents(engine)) } }
                label { "Model" select name="model" {
                    (option("", "Default", ""))
                    @for worker in &workers {
                        @for offer in &worker.facts.agents { (models(worker, offer)) }
                    }
                } }
                label { "Cybo" select name="cybo" {
                    (option("", "None", &chosen.cybo))
                    @for cybo in &cybos { (option(cybo.slug.as_str(), &cybo.name, &chosen.cybo)) }
                } }
                label { "Role" select name="role" {
                    (option("", "The workspace's", ""))
                    @for role in &roles { (option(role.name.as_str(), role.name.as_str(), "")) }
                } }
            }
            details {
                summary { "More options" }
                div.pair {
                    label {
                        "At a usage limit, hand over to" select name="fallback" {
                            (option("", "No other agent", "")) (agents(""))
                        }
                    }
                    label {
                        "Context limit, in tokens" input type="number" name="context_limit" min="1" placeholder="A share of the agent's window";
                    }
                    label.check {
                        input type="checkbox" name="worktree"; "Work in a Git worktree of its own"
                    }
                    label.check {
                        input type="checkbox" name="approve_all"; "Allow every tool without asking"
                    }
                }
            }
            div.buttons { button { "Start session" } }
        }
    };
    let content = html! {
        (heading("New session", "", html! {}))
        @if workers.is_empty() { div #fresh { (no_worker(&visitor)) } } @else { (form) }
    };
    Ok(visitor.page(Section::Sessions, "New session", content))
}

pub async fn start(form: Posted) -> Page {
    let (visitor, cybo) = (&form.visitor, form.parsed("cybo")?);
    let engine: Engine =
        form.parsed("agent")?.ok_or_else(|| Error::invalid("no agent is chosen"))?;
    let stored = match cybo.clone() {
        Some(slug) => visitor.call(FindCybo { slug }).await?,
        None => None,
    };
    let cybos_model = stored.map(|cybo| cybo.model).filter(|model| engine.runs(model));
    let start = StartSession {
        id: form.text("once"),
        prompt: Some(form.text("prompt")),
        masked_prompt: None,
        wish: Wish {
            model: form.given("model").map(|model| engine.model_named(&model)).or(cybos_model),
            ..wish(&form)?
        },
        role: form.parsed("role")?,
        cybo,
        has_worktree: form.given("worktree").is_some(),
        approve: if form.given("approve_all").is_some() { Approval::All } else { Approval::Ask },
        fallbacks: Vec::from_iter(form.given("fallback")),
        context_limit: form.number("context_limit")?.map(NonZero::<u64>::get),
    };
    see(&format!("/sessions/{}", visitor.call(start).await?.id))
}

pub fn wish(form: &Posted) -> Result<Wish> {
    Ok(Wish {
        agent: form.parsed::<Engine>("agent")?.map(|engine| engine.name().to_owned()),
        worker: form.given("worker"),
        folder: form.given("folder").map(|path| Typed { path, at: None }),
        ..Wish::default()
    })
}

pub fn no_worker(visitor: &Visitor) -> Markup {
    let commands = [visitor.login_command(), visitor.command("worker start")];
    empty(
        "No worker is running",
        "Agents run on your own machines. On one that has them, in a project's folder:",
        &commands,
    )
}

pub fn agent_title(name: &str) -> &str {
    agent::named(name).map_or(name, |agent| agent.title)
}

fn models(worker: &Worker, Offer { name, models, .. }: &Offer) -> Markup {
    html! {
        @if let Some(catalog) = models.as_ref().filter(|catalog| !catalog.models.is_empty()) {
            @let (note, mark) = if catalog.status == Status::Fallback {
                (": a fallback list, which your account may not match", " (fallback)")
            }
            else { ("", "") };
            optgroup label={ (agent_title(name)) (note) } data-if={
                "worker=" (worker.place.id) "&agent=" (name)
            } {
                @for model in &catalog.models {
                    option value=(model.id) { (model.display_name) (mark) }
                }
            }
        }
    }
}
