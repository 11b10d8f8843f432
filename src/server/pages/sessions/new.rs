//! Starting a session.

use std::num::NonZero;

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use crate::agent::{self, Engine};
use crate::error::{Error, Result};
use crate::model::model_catalog::ModelCatalogStatus;
use crate::model::session::ApprovalPolicy;
use crate::model::worker::{AgentInfo, FolderArg, Worker};
use crate::ops::cybos::{FindCybo, ListCybos};
use crate::ops::roles::ListRoles;
use crate::ops::sessions::{StartSession, TurnOverrides};
use crate::ops::workers::ListWorkers;
use crate::server::pages::PageResult;
use crate::server::pages::components::{empty_state, heading, select_option};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, redirect};
use crate::server::pages::layout::NavSection;
use crate::sys;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NewSessionQuery {
    cybo: String,
    worker: String,
}

/// Each `data-if` names the choices under which `app.js` offers an option. Without it, all are offered.
pub async fn new_form(
    visitor: BrowserUser,
    Query(chosen): Query<NewSessionQuery>,
) -> PageResult<Markup> {
    let mut workers = visitor.call(ListWorkers).await?;
    workers.retain(|worker| worker.is_live);
    let (cybos, roles) = (visitor.call(ListCybos).await?, visitor.call(ListRoles).await?);
    let cybo = cybos.iter().find(|cybo| cybo.slug.as_str() == chosen.cybo);
    let engine = cybo.and_then(|cybo| Engine::for_cybo(Some(cybo)).ok()).map_or("", Engine::name);
    let agents = |chosen: &str| {
        html! {
            @for worker in &workers { @for offer in &worker.capabilities.agents {
                option value=(offer.name) data-if={
                    "worker=" (worker.info.id)
                } selected[offer.name == chosen] { (agent_title(&offer.name)) }
            } }
        }
    };
    let form = html! {
        form.card.stack method="post" {
            (visitor.csrf_field())
            input type="hidden" name="once" value=(sys::new_id()?);
            label {
                "Task" textarea name="prompt" rows="5" required autofocus placeholder="What should the agent do?" {}
            }
            div.pair {
                label { "Worker" select name="worker" { @for Worker { info: place, .. } in &workers {
                    (select_option(&place.id, &format!("{} · {}", place.name, place.root), &chosen.worker))
                } } }
                label {
                    "Folder" input name="folder" placeholder="The worker's root, or a path from there" autocapitalize="none" spellcheck="false";
                }
                label { "Agent" select name="agent" { (agents(engine)) } }
                label { "Model" select name="model" {
                    (select_option("", "Default", ""))
                    @for worker in &workers {
                        @for offer in &worker.capabilities.agents { (models(worker, offer)) }
                    }
                } }
                label { "Cybo" select name="cybo" {
                    (select_option("", "None", &chosen.cybo))
                    @for cybo in &cybos { (select_option(cybo.slug.as_str(), &cybo.name, &chosen.cybo)) }
                } }
                label { "Role" select name="role" {
                    (select_option("", "The workspace's", ""))
                    @for role in &roles { (select_option(role.name.as_str(), role.name.as_str(), "")) }
                } }
            }
            details {
                summary { "More options" }
                div.pair {
                    label {
                        "At a usage limit, hand over to" select name="fallback" {
                            (select_option("", "No other agent", "")) (agents(""))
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
        @if workers.is_empty() { div #fresh { (no_worker_notice(&visitor)) } } @else { (form) }
    };
    Ok(visitor.render_page(NavSection::Sessions, "New session", content))
}

pub async fn start(form: VerifiedForm) -> PageResult {
    let (visitor, cybo) = (&form.user, form.parsed("cybo")?);
    let engine: Engine =
        form.parsed("agent")?.ok_or_else(|| Error::invalid("no agent is chosen"))?;
    let stored = match cybo.clone() {
        Some(slug) => visitor.call(FindCybo { slug }).await?,
        None => None,
    };
    let cybos_model = stored.map(|cybo| cybo.model).filter(|model| engine.supports_model(model));
    let start = StartSession {
        id: form.text("once"),
        prompt: Some(form.text("prompt")),
        masked_prompt: None,
        overrides: TurnOverrides {
            model: form.non_empty("model").map(|model| engine.parse_model(&model)).or(cybos_model),
            ..parse_overrides(&form)?
        },
        role: form.parsed("role")?,
        cybo,
        has_worktree: form.non_empty("worktree").is_some(),
        approve: if form.non_empty("approve_all").is_some() {
            ApprovalPolicy::All
        } else {
            ApprovalPolicy::Ask
        },
        fallbacks: Vec::from_iter(form.non_empty("fallback")),
        context_limit: form.number("context_limit")?.map(NonZero::<u64>::get),
    };
    redirect(&format!("/sessions/{}", visitor.call(start).await?.id))
}

pub fn parse_overrides(form: &VerifiedForm) -> Result<TurnOverrides> {
    Ok(TurnOverrides {
        agent: form.parsed::<Engine>("agent")?.map(|engine| engine.name().to_owned()),
        worker: form.non_empty("worker"),
        folder: form.non_empty("folder").map(|path| FolderArg { path, device_and_cwd: None }),
        ..TurnOverrides::default()
    })
}

pub fn no_worker_notice(visitor: &BrowserUser) -> Markup {
    let commands = [visitor.login_command(), visitor.cli_command("worker start")];
    empty_state(
        "No worker is running",
        "Agents run on your own machines. On one that has them, in a project's folder:",
        &commands,
    )
}

pub fn agent_title(name: &str) -> &str {
    agent::find_by_name(name).map_or(name, |agent| agent.display_name)
}

fn models(worker: &Worker, AgentInfo { name, models, .. }: &AgentInfo) -> Markup {
    html! {
        @if let Some(catalog) = models.as_ref().filter(|catalog| !catalog.models.is_empty()) {
            @let (note, mark) = if catalog.status == ModelCatalogStatus::Fallback {
                (": a fallback list, which your account may not match", " (fallback)")
            }
            else { ("", "") };
            optgroup label={ (agent_title(name)) (note) } data-if={
                "worker=" (worker.info.id) "&agent=" (name)
            } {
                @for model in &catalog.models {
                    option value=(model.id) { (model.display_name) (mark) }
                }
            }
        }
    }
}
