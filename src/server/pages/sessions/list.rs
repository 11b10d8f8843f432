//! The lists of sessions and of pipeline runs.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::panels::{state, title};
use crate::model::session::{Kind, Session, Status};
use crate::model::text;
use crate::ops::sessions::ListSessions;
use crate::ops::workers::ListWorkers;
use crate::server::pages::Page;
use crate::server::pages::layout::Section;
use crate::server::pages::parts::{empty, heading, when};
use crate::server::pages::visitor::Visitor;

const USUAL_LENGTH: u32 = 50;

#[derive(Deserialize)]
pub struct Length {
    limit: Option<u32>,
}

pub async fn list(visitor: Visitor, Query(length): Query<Length>) -> Page<Markup> {
    let limit = length.limit.unwrap_or(USUAL_LENGTH);
    let sessions = visitor.call(ListSessions { limit, kind: None }).await?.sessions;
    let (waiting, others): (Vec<_>, Vec<_>) =
        sessions.iter().partition(|session| session.status == Status::Waiting);
    let has_worker = !sessions.is_empty()
        || visitor.call(ListWorkers).await?.iter().any(|worker| worker.is_live);
    let content = html! {
        (heading("Sessions", "", html! { a.button href="/sessions/new" { "New session" } }))
        div #fresh.stack {
            @if !waiting.is_empty() { section { h2 { "Needs you" } (rows(&waiting)) } }
            @if !others.is_empty() { section { h2 { "Latest" } (rows(&others)) } }
            (more(&sessions, limit))
            @if !has_worker {
                (super::new::no_worker(&visitor))
            } @else if sessions.is_empty() {
                (empty(
                    "No sessions yet",
                    "Start one with the button above, or from a terminal:",
                    &[visitor.command("sessions start --agent claude \"Fix the flaky test\"")],
                ))
            }
        }
    };
    let title = if waiting.is_empty() {
        "Sessions".to_owned()
    } else {
        format!("({}) Sessions", waiting.len())
    };
    Ok(visitor.page(Section::Sessions, &title, content))
}

pub async fn list_pipelines(visitor: Visitor, Query(length): Query<Length>) -> Page<Markup> {
    let limit = length.limit.unwrap_or(USUAL_LENGTH);
    let runs = visitor.call(ListSessions { limit, kind: Some(Kind::Pipeline) }).await?.sessions;
    let content = html! {
        (heading("Pipelines", "Each run of `cybervisor`, with the route that it took.", html! {}))
        div #fresh.stack {
            @if runs.is_empty() {
                (empty(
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
    Ok(visitor.page(Section::Pipelines, "Pipelines", content))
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
                                    (text::shorten(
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
                    div.end { (state(session)) span.muted { (when(session.updated_at)) } }
                }
            }
        }
    }
}

fn place(Session { plan, kind, .. }: &Session) -> String {
    let who = match (kind, &plan.worker) {
        (Kind::Pipeline, _) => "Pipeline".to_owned(),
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
