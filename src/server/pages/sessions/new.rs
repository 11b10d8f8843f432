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
use crate::model::ids::WorkerId;
use crate::model::model_catalog::ModelCatalogStatus;
use crate::model::sandbox::SandboxSettings;
use crate::model::session::ApprovalPolicy;
use crate::model::worker::{AgentInfo, FolderArg, Worker};
use crate::ops::cybos::{FindCybo, ListCybos};
use crate::ops::roles::ListRoles;
use crate::ops::sessions::{
    AwaitMaintenance, CheckFolder, MaintenanceKind, MaintenanceState, StartSession, TurnOverrides,
};
use crate::ops::workers::ListWorkers;
use crate::server::pages::PageResult;
use crate::server::pages::components::{empty_state, heading, select_option};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, redirect};
use crate::server::pages::layout::NavSection;
use crate::sys;

/// The query string of the form's page, with which a link can preselect options.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NewSessionQuery {
    /// The slug of the cybo (saved persona) to select.
    cybo: String,
    /// The id of the worker to select.
    worker: String,
    folder: String,
}

/// Renders the form that starts a session, or a notice if no worker is live.
pub async fn new_form(
    user: BrowserUser,
    Query(query): Query<NewSessionQuery>,
) -> PageResult<Markup> {
    let mut workers = user.call(ListWorkers).await?;
    workers.retain(|worker| worker.is_live);
    let cybos = user.call(ListCybos).await?;
    let roles = user.call(ListRoles).await?;

    // Preselecting a cybo also preselects its agent.
    let selected_cybo = cybos.iter().find(|cybo| cybo.slug.as_str() == query.cybo);
    let cybo_engine = selected_cybo.and_then(|cybo| Engine::for_cybo(Some(cybo)).ok());
    let selected_agent = cybo_engine.map_or("", Engine::name);

    let idempotency_key = sys::new_id()?;
    let form = html! {
        form.card.stack method="post" {
            (user.csrf_field())
            input type="hidden" name="idempotency_key" value=(idempotency_key);
            label {
                "Task"
                textarea name="prompt" rows="5" required autofocus
                    placeholder="What should the agent do?" {}
            }
            div.pair {
                label { "Worker" (worker_select(&workers, &query.worker)) }
                label {
                    "Folder"
                    input name="folder" value=(query.folder) placeholder="The worker's root"
                        autocapitalize="none" spellcheck="false";
                }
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
                label {
                    "Role"
                    select name="role" {
                        (select_option("", "The workspace's", ""))
                        @for role in &roles {
                            (select_option(role.name.as_str(), role.name.as_str(), ""))
                        }
                    }
                }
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
    let overrides = TurnOverrides {
        model: form_model.or(cybo_model),
        sandbox: parse_sandbox(&form),
        ..parse_overrides(&form)?
    };

    let approves_all = form.non_empty("approve_all").is_some();
    let start_session = StartSession {
        is_project_role: false,
        adopted: None,
        id: form.idempotent_id()?,
        prompt: Some(form.text("prompt")),
        masked_prompt: None,
        overrides,
        role: form.parsed("role")?,
        cybo: cybo_slug,
        has_worktree: form.non_empty("worktree").is_some(),
        approve: if approves_all { ApprovalPolicy::AllowAll } else { ApprovalPolicy::Ask },
        fallbacks: Vec::from_iter(form.non_empty("fallback")),
        context_limit: form.number("context_limit")?.map(NonZero::<u64>::get),
        parent: None,
    };
    check_folder(user, &start_session).await?;
    let session = user.call(start_session).await?;
    redirect(&format!("/sessions/{}", session.id))
}

/// Fails if the worker says that the session could not work in its folder. If the worker is slow to
/// answer, the session starts, and its first turn then reports any such error.
async fn check_folder(user: &BrowserUser, start: &StartSession) -> Result<()> {
    let overrides = &start.overrides;
    let Some(Ok(worker)) = overrides.worker.as_deref().map(str::parse::<WorkerId>) else {
        return Ok(());
    };
    let root = || FolderArg { path: ".".to_owned(), device_and_cwd: None };
    let check = CheckFolder {
        session: start.id.clone(),
        worker: worker.clone(),
        folder: overrides.folder.clone().unwrap_or_else(root),
        needs_repository: start.has_worktree,
    };
    user.call(check).await?;
    let wait =
        AwaitMaintenance { session: start.id.clone(), kind: MaintenanceKind::CheckFolder, worker };
    match user.call(wait).await? {
        MaintenanceState::Finished(Err(error)) => Err(error),
        _ => Ok(()),
    }
}

fn parse_sandbox(form: &VerifiedForm) -> SandboxSettings {
    SandboxSettings {
        is_disabled: form.non_empty("no_sandbox").is_some(),
        write: form.lines("allow_write"),
        ..SandboxSettings::default()
    }
}

/// Reads the agent, worker, folder and budget for a turn from a form. A blank field overrides nothing.
pub fn parse_overrides(form: &VerifiedForm) -> Result<TurnOverrides> {
    let engine: Option<Engine> = form.parsed("agent")?;
    Ok(TurnOverrides {
        agent: engine.map(|engine| engine.name().to_owned()),
        worker: form.non_empty("worker"),
        folder: form.non_empty("folder").map(|path| FolderArg { path, device_and_cwd: None }),
        budget: budget::parse(form)?,
        ..TurnOverrides::default()
    })
}

/// Renders the notice that no worker is running, with the commands that start one.
pub fn no_worker_notice(user: &BrowserUser) -> Markup {
    let commands = [user.login_command(), user.cli_command("worker start")];
    empty_state(
        "No worker is running",
        "Agents run on your own machines. On one that has them, in a project's folder:",
        &commands,
    )
}

/// Returns an agent's display name, or `name` itself if no agent has that name.
pub fn agent_title(name: &str) -> &str {
    agent::find_by_name(name).map_or(name, |agent| agent.display_name)
}

fn worker_select(workers: &[Worker], selected_id: &str) -> Markup {
    html! {
        select name="worker" {
            @for worker in workers {
                @let label = format!("{} · {}", worker.info.name, worker.info.root);
                (select_option(worker.info.id.as_str(), &label, selected_id))
            }
        }
    }
}

/// Renders an option for each agent of each worker.
fn agent_options(workers: &[Worker], selected_agent: &str) -> Markup {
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

fn model_select(workers: &[Worker]) -> Markup {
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
                label {
                    "At a usage limit, hand over to"
                    select name="fallback" {
                        (select_option("", "No other agent", ""))
                        (agent_options(workers, ""))
                    }
                }
                label {
                    "Context limit, in tokens"
                    input type="number" name="context_limit" min="1"
                        placeholder="A share of the agent's window";
                }
                (budget::fields())
                label.check {
                    input type="checkbox" name="worktree";
                    "Work in a Git worktree of its own"
                }
                label.check {
                    input type="checkbox" name="approve_all";
                    "Allow every tool without asking, in a sandbox"
                }
                label {
                    "Further paths that the sandbox may write to"
                    textarea name="allow_write" rows="2" placeholder="One on each line"
                        autocapitalize="none" spellcheck="false" {}
                }
                label.check {
                    input type="checkbox" name="no_sandbox";
                    "Do without the sandbox"
                }
            }
        }
    }
}
