//! The form that starts a session, and its handler.
//!
//! Some options in the form have a `data-if` attribute, such as `worker=ID&agent=NAME`. `app.js`
//! offers such an option only while the named fields have those values. Without JavaScript, every
//! option is offered.

use std::num::NonZero;

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::budget;
use crate::agent::{self, Engine};
use crate::error::{Error, Result};
use crate::model::folder_task::FolderTask;
use crate::model::model_catalog::ModelCatalogStatus;
use crate::model::role::Role;
use crate::model::sandbox::SandboxSettings;
use crate::model::session::ApprovalPolicy;
use crate::model::worker::{AgentInfo, FolderArg, Worker};
use crate::ops::cybos::{FindCybo, ListCybos};
use crate::ops::roles::ListRoles;
use crate::ops::sessions::{
    AwaitMaintenance, MaintenanceKind, MaintenanceState, StartSession, TurnOverrides,
};
use crate::server::pages::PageResult;
use crate::server::pages::components::{checkbox, heading, select_option};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, redirect};
use crate::server::pages::folder_task::{Place, live_workers, no_worker_notice};
use crate::server::pages::layout::NavSection;

/// The query string of the form's page, with which a link can preselect options.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NewSessionQuery {
    /// The slug of the cybo (saved persona) to select.
    cybo: String,
    #[serde(flatten)]
    place: Place,
}

/// Renders the form that starts a session, or a notice if no worker is live.
pub async fn new_form(
    user: BrowserUser,
    Query(query): Query<NewSessionQuery>,
) -> PageResult<Markup> {
    let workers = live_workers(&user).await?;
    let cybos = user.call(ListCybos).await?;
    let roles = user.call(ListRoles).await?;

    // Preselecting a cybo also preselects its agent.
    let selected_cybo = cybos.iter().find(|cybo| cybo.slug.as_str() == query.cybo);
    let cybo_engine = selected_cybo.and_then(|cybo| Engine::for_cybo(Some(cybo)).ok());
    let selected_agent = cybo_engine.map_or("", Engine::name);

    let form = html! {
        form.card.stack method="post" {
            (user.idempotent_form_fields()?)
            label {
                "Task"
                textarea name="prompt" rows="5" required autofocus
                    placeholder="What should the agent do?" {}
            }
            div.pair {
                (query.place.fields(&workers))
                label {
                    "Agent"
                    select name="agent" { (agent_options(&workers, selected_agent)) }
                }
                label { "Model" (model_select(&workers)) }
                label {
                    "Cybo"
                    select name="cybo" {
                        (select_option("", "None", &query.cybo))
                        @for cybo in &cybos {
                            (select_option(cybo.slug.as_str(), &cybo.name, &query.cybo))
                        }
                    }
                }
                (role_field(&roles))
            }
            (more_options(&workers))
            div.buttons.pinned { button { "Start session" } }
        }
    };
    let content = html! {
        (heading("New session", "", html! {}))
        // `app.js` polls for `#fresh`, and reloads the page once a live worker makes it vanish.
        @if workers.is_empty() {
            div #fresh { (no_worker_notice(&user)) }
        } @else {
            (form)
        }
    };
    Ok(user.render_page(NavSection::Sessions, "New session", content))
}

/// Starts a session from the submitted form, and redirects to its page.
pub async fn start(form: VerifiedForm) -> PageResult {
    let user = &form.user;
    let cybo_slug = form.parsed("cybo")?;
    let engine: Engine =
        form.parsed("agent")?.ok_or_else(|| Error::invalid("no agent is chosen"))?;
    let cybo = match cybo_slug.clone() {
        Some(slug) => user.call(FindCybo { slug }).await?,
        None => None,
    };

    // If the form names no model, the cybo's model is used, provided that the agent supports it.
    let form_model = form.non_empty("model").map(|model| engine.parse_model(&model));
    let cybo_model = cybo.map(|cybo| cybo.model).filter(|model| engine.supports_model(model));
    let overrides = TurnOverrides { model: form_model.or(cybo_model), ..parse_overrides(&form)? };

    let approves_all = form.is_ticked("approve_all");
    let start_session = StartSession {
        is_project_role: false,
        adopted: None,
        id: form.idempotent_id()?,
        prompt: Some(form.text("prompt")),
        masked_prompt: None,
        overrides,
        role: form.parsed("role")?,
        cybo: cybo_slug,
        has_worktree: form.is_ticked("worktree"),
        approve: if approves_all { ApprovalPolicy::AllowAll } else { ApprovalPolicy::Ask },
        fallbacks: Vec::from_iter(form.non_empty("fallback")),
        context_limit: form.number("context_limit")?.map(NonZero::<u64>::get),
        parent: None,
    };
    check_folder(&form, start_session.has_worktree).await?;
    let session = user.call(start_session).await?;
    redirect(&format!("/sessions/{}", session.id))
}

/// Fails if the worker says that the session could not work in its folder. If the worker is slow to
/// answer, the session starts, and its first turn then reports any such error.
async fn check_folder(form: &VerifiedForm, needs_repository: bool) -> Result<()> {
    let Ok(request) = Place::from_form(form).request(form, FolderTask::Check { needs_repository })
    else {
        // The store then picks a worker by its name, or by itself.
        return Ok(());
    };
    let session = request.id.clone();
    let worker = form.user.call(request).await?.id;
    let wait = AwaitMaintenance { session, kind: MaintenanceKind::InFolder, worker };
    match form.user.call(wait).await? {
        MaintenanceState::Finished(Err(error)) => Err(error),
        _ => Ok(()),
    }
}

pub fn parse_sandbox(form: &VerifiedForm) -> SandboxSettings {
    SandboxSettings {
        is_disabled: form.is_ticked("no_sandbox"),
        write: form.lines("allow_write"),
        ..SandboxSettings::default()
    }
}

/// Reads the agent, worker, folder, budget and sandbox for a turn from a form. A blank field overrides nothing.
pub fn parse_overrides(form: &VerifiedForm) -> Result<TurnOverrides> {
    let engine: Option<Engine> = form.parsed("agent")?;
    Ok(TurnOverrides {
        agent: engine.map(|engine| engine.name().to_owned()),
        worker: form.non_empty("worker"),
        folder: form.non_empty("folder").map(|path| FolderArg { path, device_and_cwd: None }),
        budget: budget::parse(form)?,
        sandbox: parse_sandbox(form),
        ..TurnOverrides::default()
    })
}

/// Returns an agent's display name, or `name` itself if no agent has that name.
pub fn agent_title(name: &str) -> &str {
    agent::find_by_name(name).map_or(name, |agent| agent.display_name)
}

/// Renders a menu of all agents, for a form that knows no worker. `default` labels the empty choice.
pub fn agent_field(default: &str, selected_name: &str) -> Markup {
    html! {
        label {
            "Agent"
            select name="agent" {
                (select_option("", default, selected_name))
                @for name in Engine::names() { (select_option(name, agent_title(name), selected_name)) }
            }
        }
    }
}

pub fn role_field(roles: &[Role]) -> Markup {
    html! {
        label {
            "Role"
            select name="role" {
                (select_option("", "The workspace's", ""))
                @for role in roles { (select_option(role.name.as_str(), role.name.as_str(), "")) }
            }
        }
    }
}

fn fallback_field(workers: &[Worker]) -> Markup {
    html! {
        label {
            "At a usage limit, hand over to"
            select name="fallback" {
                (select_option("", "No other agent", ""))
                (agent_options(workers, ""))
            }
        }
    }
}

pub fn sandbox_fields() -> Markup {
    html! {
        label {
            "Further paths that the sandbox may write to"
            textarea name="allow_write" rows="2" placeholder="One on each line"
                autocapitalize="none" spellcheck="false" {}
        }
        (checkbox("no_sandbox", "Do without the sandbox"))
    }
}

/// Renders an option for each agent of each worker.
pub fn agent_options(workers: &[Worker], selected_agent: &str) -> Markup {
    html! {
        @for worker in workers {
            @for agent in &worker.capabilities.agents {
                option value=(agent.name) data-if={ "worker=" (worker.info.id) }
                    selected[agent.name == selected_agent]
                {
                    (agent_title(&agent.name))
                }
            }
        }
    }
}

pub fn model_select(workers: &[Worker]) -> Markup {
    html! {
        select name="model" {
            (select_option("", "Default", ""))
            @for worker in workers {
                @for agent in &worker.capabilities.agents { (model_options(worker, agent)) }
            }
        }
    }
}

/// Renders the models of one agent on one worker as a group of options, or nothing if none are
/// known.
fn model_options(worker: &Worker, agent: &AgentInfo) -> Markup {
    let Some(catalog) = &agent.models else { return html! {} };
    if catalog.models.is_empty() {
        return html! {};
    }
    let is_fallback = catalog.status == ModelCatalogStatus::Fallback;
    let group_suffix =
        if is_fallback { ": a fallback list, which your account may not match" } else { "" };
    let model_suffix = if is_fallback { " (fallback)" } else { "" };
    html! {
        optgroup label={ (agent_title(&agent.name)) (group_suffix) }
            data-if={ "worker=" (worker.info.id) "&agent=" (agent.name) }
        {
            @for model in &catalog.models {
                option value=(model.id) { (model.display_name) (model_suffix) }
            }
        }
    }
}

/// Renders the collapsed "More options" part of the form.
fn more_options(workers: &[Worker]) -> Markup {
    html! {
        details {
            summary { "More options" }
            div.pair {
                (fallback_field(workers))
                label {
                    "Context limit, in tokens"
                    input type="number" name="context_limit" min="1"
                        placeholder="A share of the agent's window";
                }
                (budget::fields())
                (checkbox("worktree", "Work in a Git worktree of its own"))
                (checkbox("approve_all", "Allow every tool without asking, in a sandbox"))
                (sandbox_fields())
            }
        }
    }
}
