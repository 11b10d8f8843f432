//! The user's workers, with their agents and how much quota those have used.

use maud::{Markup, html};

use super::PageResult;
use super::components::{Tone, badge, heading, progress_bar, relative_time, url_with_query};
use super::extractors::BrowserUser;
use super::layout::NavSection;
use super::sessions::{agent_title, no_worker_notice};
use crate::agent::Engine;
use crate::model::model_catalog::ModelCatalogStatus;
use crate::model::text;
use crate::model::worker::{AgentInfo, Worker};
use crate::ops::workers::ListWorkers;

pub async fn list(visitor: BrowserUser) -> PageResult<Markup> {
    let mut workers = visitor.call(ListWorkers).await?;
    workers.sort_by_key(|worker| (!worker.is_live, worker.info.name.to_lowercase()));
    let content = html! {
        (heading("Workers", "The machines that run your sessions.", html! {}))
        div #fresh.stack {
            @if !workers.iter().any(|worker| worker.is_live) { (no_worker_notice(&visitor)) }
            @for worker in &workers { (card(worker)) }
        }
    };
    Ok(visitor.render_page(NavSection::Workers, "Workers", content))
}

fn card(Worker { info: place, capabilities: facts, is_live, seen_at, .. }: &Worker) -> Markup {
    let agents =
        Vec::from_iter(facts.agents.iter().filter(|offer| offer.name != Engine::Mock.name()));
    html! {
        section.card.stack {
            div.line {
                div.grow {
                    h2.title {
                        bdi { (place.name) }
                        " "
                        @if *is_live { (badge(Tone::Good, "live")) } @else {
                            (badge(Tone::Plain, "away"))
                        }
                    }
                    p.muted {
                        "Version " (facts.version) " · " bdi { (place.root) }
                        @if !is_live { " · last seen " (relative_time(*seen_at)) }
                    }
                }
                @if *is_live {
                    a.button.quiet href=(url_with_query(
                        "/sessions/new",
                        &[("worker", &place.id)],
                    )) { "New session" }
                }
            }
            @if agents.is_empty() { p.muted { "It has no agent installed but " code { "mock" } "." } }
            div.agents { @for offer in agents { (agent(offer)) } }
        }
    }
}

fn agent(AgentInfo { name, models, usage }: &AgentInfo) -> Markup {
    html! {
        div {
            h3 { (agent_title(name)) }
            p.muted { @match models {
                None => "Its models are not known yet",
                Some(catalog) if catalog.models.is_empty() => "It lists no models",
                Some(catalog) => {
                    (text::plural(catalog.models.len(), "model"))
                    @if catalog.status == ModelCatalogStatus::Fallback { ", from a fallback list" }
                }
            } }
            @if let Some(usage) = usage {
                @for window in &usage.windows {
                    div.quota {
                        div.line {
                            span.grow { (window.name) }
                            (format!("{:.0}% used", window.used_percent))
                        }
                        (progress_bar(&window.name, window.used_percent))
                        @if let Some(time) = window.resets_at { p.muted { "Resets " (relative_time(time)) } }
                        @else if let Some(words) = &window.resets { p.muted { "Resets " (words) } }
                    }
                }
                p.muted title=[&usage.reason] {
                    @if usage.windows.is_empty() { "Quota unknown" } @else {
                        "Asked " (relative_time(usage.fetched_at))
                    }
                }
            }
        }
    }
}
