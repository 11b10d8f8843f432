//! The pages that list sessions and pipeline runs.
//!
//! `app.js` reloads each page's `#fresh` element periodically.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::new::no_worker_notice;
use super::panels::{status_badge, title};
use super::transcript::call_summary;
use crate::model::session::{Session, SessionKind, SessionStatus};
use crate::model::text;
use crate::ops::sessions::ListSessions;
use crate::ops::workers::ListWorkers;
use crate::server::pages::PageResult;
use crate::server::pages::components::{empty_state, heading, relative_time};
use crate::server::pages::extractors::BrowserUser;
use crate::server::pages::layout::NavSection;

/// The number of sessions that a list shows at first.
const DEFAULT_LIMIT: u32 = 50;
/// The factor by which the "Show older ones" link raises the limit.
const LIMIT_GROWTH_FACTOR: u32 = 4;
/// The length to which the summary of an approval request is shortened.
const MAX_REQUEST_SUMMARY_CHARS: usize = 120;

/// The query string of both lists.
#[derive(Deserialize)]
pub struct LimitQuery {
    /// The maximum number of sessions to show.
    limit: Option<u32>,
}

/// Renders the home page, which lists the latest sessions. Those that wait for the user come first.
pub async fn list(user: BrowserUser, Query(query): Query<LimitQuery>) -> PageResult<Markup> {
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    let sessions = user.call(ListSessions { limit, kind: None }).await?.sessions;
    let (waiting, others): (Vec<_>, Vec<_>) =
        sessions.iter().partition(|session| session.status == SessionStatus::Waiting);
    // Only a user who has no session yet is told to start a worker.
    let needs_worker = sessions.is_empty() && {
        let workers = user.call(ListWorkers).await?;
        !workers.iter().any(|worker| worker.is_live)
    };

    let content = html! {
        (heading("Sessions", "", html! { a.button href="/sessions/new" { "New session" } }))
        div #fresh.stack {
            @if !waiting.is_empty() {
                section { h2 { "Needs you" } (session_list(&waiting)) }
            }
            @if !others.is_empty() {
                section { h2 { "Latest" } (session_list(&others)) }
            }
            (show_older_link(&sessions, limit))
            @if needs_worker {
                (no_worker_notice(&user))
            } @else if sessions.is_empty() {
                (empty_state(
                    "No sessions yet",
                    "Start one with the button above, or from a terminal:",
                    &[user.cli_command("sessions start --agent claude \"Fix the flaky test\"")],
                ))
            }
        }
    };
    let page_title = if waiting.is_empty() {
        "Sessions".to_owned()
    } else {
        format!("({}) Sessions", waiting.len())
    };
    Ok(user.render_page(NavSection::Sessions, &page_title, content))
}

/// Renders the list of the latest pipeline runs.
pub async fn list_pipelines(
    user: BrowserUser,
    Query(query): Query<LimitQuery>,
) -> PageResult<Markup> {
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    let runs = user.call(ListSessions { limit, kind: Some(SessionKind::Pipeline) }).await?.sessions;
    let content = html! {
        (heading("Pipelines", "Each run of `cybervisor`, with the route that it took.", html! {}))
        div #fresh.stack {
            @if runs.is_empty() {
                (empty_state(
                    "No runs yet",
                    "Log in, and run a pipeline in any project:",
                    &[user.login_command(), "cybervisor \"Add rate limiting\"".to_owned()],
                ))
            } @else {
                (session_list(&Vec::from_iter(&runs)))
                (show_older_link(&runs, limit))
            }
        }
    };
    Ok(user.render_page(NavSection::Pipelines, "Pipelines", content))
}

fn session_list(sessions: &[&Session]) -> Markup {
    html! {
        ul.rows {
            @for session in sessions { (session_row(session)) }
        }
    }
}

fn session_row(session: &Session) -> Markup {
    html! {
        li {
            div.grow {
                a.cover href={ "/sessions/" (session.id) } { bdi { (title(session)) } }
                p.muted.clip { bdi { (describe_location(session)) } }
                @if let Some(request) = session.approvals.first() {
                    @let summary = call_summary(&request.tool, &request.input);
                    p.clip { code { (text::truncate(&summary, MAX_REQUEST_SUMMARY_CHARS)) } }
                }
            }
            div.end {
                (status_badge(session))
                span.muted { (relative_time(session.updated_at)) }
            }
        }
    }
}

/// Describes what runs a session and in which folder, as in `claude on laptop · /src/app`.
fn describe_location(session: &Session) -> String {
    let settings = &session.settings;
    let runner = match (&session.kind, &settings.worker) {
        (SessionKind::Pipeline, _) => "Pipeline".to_owned(),
        (_, Some(worker)) => format!("{} on {}", settings.agent, worker.name),
        (_, None) => "Launched from a terminal".to_owned(),
    };
    format!("{runner} · {}", settings.folder)
}

/// Renders a link to a longer list if `sessions` has reached `limit`, and otherwise nothing.
fn show_older_link(sessions: &[Session], limit: u32) -> Markup {
    let next_limit = limit.saturating_mul(LIMIT_GROWTH_FACTOR);
    html! {
        @if sessions.len() == limit as usize {
            p { a href={ "?limit=" (next_limit) } { "Show older ones" } }
        }
    }
}
