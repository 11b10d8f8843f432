//! The lists of sessions and of pipeline runs.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::panels::{status_badge, title};
use crate::model::session::{Session, SessionKind, SessionStatus};
use crate::model::text;
use crate::ops::sessions::ListSessions;
use crate::ops::workers::ListWorkers;
use crate::server::pages::PageResult;
use crate::server::pages::components::{empty_state, heading, relative_time};
use crate::server::pages::extractors::BrowserUser;
use crate::server::pages::layout::NavSection;

const USUAL_LENGTH: u32 = 50;

#[derive(Deserialize)]
pub struct LimitQuery {
    limit: Option<u32>,
}

pub async fn list(visitor: BrowserUser, Query(length): Query<LimitQuery>) -> PageResult<Markup> {
    let limit = length.limit.unwrap_or(USUAL_LENGTH);
    let sessions = visitor.call(ListSessions { limit, kind: None }).await?.sessions;
    let (waiting, others): (Vec<_>, Vec<_>) =
        sessions.iter().partition(|session| session.status == SessionStatus::Waiting);
    let has_worker = !sessions.is_empty()
        || visitor.call(ListWorkers).await?.iter().any(|worker| worker.is_live);
    let content = html! {
        (heading("Sessions", "", html! { a.button href="/sessions/new" { "New session" } }))
        div #fresh.stack {
            @if !waiting.is_empty() { section { h2 { "Needs you" } (rows(&waiting)) } }
            @if !others.is_empty() { section { h2 { "Latest" } (rows(&others)) } }
            (more(&sessions, limit))
            @if !has_worker {
                (super::new::no_worker_notice(&visitor))
            } @else if sessions.is_empty() {
                (empty_state(
                    "No sessions yet",
                    "Start one with the button above, or from a terminal:",
                    &[visitor.cli_command("sessions start --agent claude \"Fix the flaky test\"")],
                ))
            }
        }
    };
    let title = if waiting.is_empty() {
        "Sessions".to_owned()
    } else {
        format!("({}) Sessions", waiting.len())
    };
    Ok(visitor.render_page(NavSection::Sessions, &title, content))
}

pub async fn list_pipelines(
    visitor: BrowserUser,
    Query(length): Query<LimitQuery>,
) -> PageResult<Markup> {
    let limit = length.limit.unwrap_or(USUAL_LENGTH);
    let runs =
        visitor.call(ListSessions { limit, kind: Some(SessionKind::Pipeline) }).await?.sessions;
    let content = html! {
        (heading("Pipelines", "Each run of `cybervisor`, with the route that it took.", html! {}))
        div #fresh.stack {
            @if runs.is_empty() {
                (empty_state(
                    "No runs yet",
                    "Log in, and run a pipeline in any project:",
                    &[visitor.login_command(), "cybervisor \"Add rate limiting\"".to_owned()],
                ))
            } @else {
                (rows(&Vec::from_iter(&runs)))
                (more(&runs, limit))
            }
        }
    };
    Ok(visitor.render_page(NavSection::Pipelines, "Pipelines", content))
}

fn rows(sessions: &[&Session]) -> Markup {
    html! {
        ul.rows {
            @for session in sessions {
                li {
                    div.grow {
                        a.cover href={ "/sessions/" (session.id) } { bdi { (title(session)) } }
                        p.muted.clip { bdi { (place(session)) } }
                        @if let Some(request) = session.approvals.first() {
                            p.clip {
                                code {
                                    (text::truncate(
                                        &super::transcript::call_summary(
                                            &request.tool,
                                            &request.input,
                                        ),
                                        120,
                                    ))
                                }
                            }
                        }
                    }
                    div.end { (status_badge(session)) span.muted { (relative_time(session.updated_at)) } }
                }
            }
        }
    }
}

fn place(Session { settings: plan, kind, .. }: &Session) -> String {
    let who = match (kind, &plan.worker) {
        (SessionKind::Pipeline, _) => "Pipeline".to_owned(),
        (_, Some(worker)) => format!("{} on {}", plan.agent, worker.name),
        (_, None) => "Launched from a terminal".to_owned(),
    };
    format!("{who} · {}", plan.folder)
}

fn more(sessions: &[Session], limit: u32) -> Markup {
    html! {
        @if sessions.len() == limit as usize {
            p { a href={ "?limit=" (limit.saturating_mul(4)) } { "Show older ones" } }
        }
    }
}
