//! The Workers page, which shows the user's workers, their agents, and each agent's quota usage.

use axum::extract::Query;
use maud::{Markup, html};

use super::PageResult;
use super::components::{Tone, badge, heading, progress_bar, relative_time, url_with_query};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::folder_task::no_worker_notice;
use super::layout::NavSection;
use super::paging::ListQuery;
use super::sessions::{agent_title, tunnels_panel};
use crate::agent::Engine;
use crate::model::model_catalog::ModelCatalogStatus;
use crate::model::quota::QuotaUsage;
use crate::model::text;
use crate::model::worker::{AgentInfo, Worker};
use crate::ops::tunnels::{CloseTunnel, ListTunnels};
use crate::ops::workers::{ListWorkers, RemoveWorker};

/// Renders the user's workers in order of name, with the live ones first.
pub async fn list(user: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    let mut workers = user.call(ListWorkers).await?;
    workers.sort_by_key(|worker| (!worker.is_live, worker.info.name.to_lowercase()));
    let has_live_worker = workers.iter().any(|worker| worker.is_live);
    let tunnels = user.call(ListTunnels { session: None }).await?;
    let searched_text = |worker: &Worker| format!("{} {}", worker.info.name, worker.info.root);
    let cards =
        |workers: &[Worker]| html! { @for worker in workers { (worker_card(&user, worker)) } };
    let content = html! {
        (heading("Workers", "The machines that run your sessions.", html! {}))
        // `app.js` reloads the `#fresh` element periodically.
        div #fresh.stack {
            @if !has_live_worker { (no_worker_notice(&user)) }
            (query.render("/workers", "workers", workers, searched_text, cards))
            (tunnels_panel(&user, "/workers", &tunnels))
        }
    };
    Ok(user.render_page(NavSection::Workers, "Workers", content))
}

/// Removes a worker or closes a tunnel, and redirects back to the list.
pub async fn submit(form: VerifiedForm) -> PageResult {
    let result = match form.text("do").as_str() {
        "remove" => form.user.call(RemoveWorker { worker: form.text("worker") }).await,
        "close" => form.user.call(CloseTunnel { id: form.text("tunnel"), key: None }).await,
        _ => return Err(form.unknown_action()),
    };
    ok_if_gone(result)?;
    redirect("/workers")
}

fn worker_card(user: &BrowserUser, worker: &Worker) -> Markup {
    let Worker { info, capabilities, is_live, seen_at, .. } = worker;
    let real_agents: Vec<&AgentInfo> =
        capabilities.agents.iter().filter(|agent| agent.name != Engine::Mock.name()).collect();
    html! {
        section.card.stack id={ "w" (info.id) } {
            div.line {
                div.grow {
                    h2.title {
                        bdi { (info.name) }
                        " "
                        @if *is_live {
                            (badge(Tone::Good, "live"))
                        } @else {
                            (badge(Tone::Plain, "away"))
                        }
                    }
                    p.muted {
                        "Version " (capabilities.version) " · " bdi { (info.root) }
                        @if !is_live { " · last seen " (relative_time(*seen_at)) }
                    }
                }
                @if *is_live {
                    @let url = url_with_query("/sessions/new", &[("worker", info.id.as_str())]);
                    a.button.quiet href=(url) { "New session" }
                } @else {
                    (user.action_form(
                        "/workers",
                        &[("do", "remove"), ("worker", info.id.as_str())],
                        "Take this worker off the list? It comes back if it is started again.",
                        html! { button.quiet { "Remove" } },
                    ))
                }
            }
            @if real_agents.is_empty() {
                p.muted { "This worker has no agent installed except " code { "mock" } "." }
            }
            div.agents {
                @for agent in real_agents { (agent_summary(agent)) }
            }
        }
    }
}

/// Renders an agent's name, the number of its models, and its quota usage.
fn agent_summary(agent: &AgentInfo) -> Markup {
    let AgentInfo { name, models, usage } = agent;
    html! {
        div {
            h3 { (agent_title(name)) }
            p.muted {
                @match models {
                    None => "Its models are not known yet",
                    Some(catalog) if catalog.models.is_empty() => "It lists no models",
                    Some(catalog) => {
                        (text::plural(catalog.models.len(), "model"))
                        @if catalog.status == ModelCatalogStatus::Fallback {
                            ", from a fallback list"
                        }
                    }
                }
            }
            @if let Some(usage) = usage { (quota_usage(usage)) }
        }
    }
}

/// Renders a progress bar for each quota window, and the time at which the usage was fetched.
fn quota_usage(usage: &QuotaUsage) -> Markup {
    html! {
        @for window in &usage.windows {
            div.quota {
                div.line {
                    span.grow { (window.name) }
                    (format!("{:.0}% used", window.used_percent))
                }
                (progress_bar(&window.name, window.used_percent))
                @if let Some(resets_at) = window.resets_at {
                    p.muted { "Resets " (relative_time(resets_at)) }
                } @else if let Some(reset_description) = &window.resets {
                    p.muted { "Resets " (reset_description) }
                }
            }
        }
        p.muted title=[&usage.reason] {
            @if usage.windows.is_empty() {
                "Quota unknown"
            } @else {
                "Asked " (relative_time(usage.fetched_at))
            }
        }
    }
}
