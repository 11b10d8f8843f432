//! The pages that list sessions and pipeline runs.
//!
//! `app.js` reloads each page's `#fresh` element periodically.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::panels::{status_badge, title};
use crate::error::Result;
use crate::model::session::{Session, SessionKind, SessionStatus};
use crate::model::text;
use crate::ops::sessions::{CountWaitingSessions, ListSessions, SessionFilter};
use crate::ops::workers::ListWorkers;
use crate::server::pages::PageResult;
use crate::server::pages::components::{
    empty_state, heading, hidden_field, project_label, project_url, relative_time, search_box,
    select_option, url_with_query,
};
use crate::server::pages::extractors::BrowserUser;
use crate::server::pages::folder_task::no_worker_notice;
use crate::server::pages::layout::NavSection;

const PAGE_SIZE: u32 = 50;
/// The length to which the summary of an approval request is shortened.
const MAX_REQUEST_SUMMARY_CHARS: usize = 120;
/// The value and the label of each choice in the menu of statuses.
const STATUS_CHOICES: [(&str, &str); 6] = [
    ("", "Any status"),
    ("waiting", "Needs you"),
    ("running", "Running"),
    ("queued", "Queued"),
    ("idle", "Idle"),
    ("ended", "Ended"),
];

/// The query string of both lists. See [`SessionFilter`] for the first four fields.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListQuery {
    q: String,
    status: String,
    workspace: String,
    skip: u32,
    /// Whether each session has a box with which it is chosen for deletion.
    select: bool,
}

impl ListQuery {
    fn is_filtered(&self) -> bool {
        self.skip > 0
            || [&self.q, &self.status, &self.workspace].iter().any(|text| !text.is_empty())
    }

    /// Returns the address of the same list, with other values for the last two fields.
    fn url(&self, path: &str, skip: u32, select: bool) -> String {
        let filter =
            [("q", self.q.as_str()), ("status", &self.status), ("workspace", &self.workspace)];
        let position = [("skip", skip.to_string()), ("select", select.to_string())];
        let position = position.each_ref().map(|(name, value)| (*name, value.as_str()));
        url_with_query(path, &[&filter[..], &position].concat())
    }

    async fn fetch(&self, user: &BrowserUser, kind: Option<SessionKind>) -> Result<Vec<Session>> {
        let filter = SessionFilter {
            text: self.q.clone(),
            workspace: self.workspace.clone(),
            status: self.status.clone(),
            skip: self.skip,
        };
        Ok(user.call(ListSessions { limit: PAGE_SIZE, kind, filter }).await?.sessions)
    }
}

/// Returns the number of sessions that wait for the user, which `app.js` puts in the tab's title.
pub async fn count_waiting(user: BrowserUser) -> PageResult<String> {
    Ok(user.call(CountWaitingSessions).await?.to_string())
}

/// Renders the home page, which lists the latest sessions. Those that wait for the user come first.
pub async fn list(user: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    let sessions = query.fetch(&user, None).await?;
    // Only a user who has no session yet is told to start a worker.
    let needs_worker =
        sessions.is_empty() && !user.call(ListWorkers).await?.iter().any(|worker| worker.is_live);
    let placeholder = if needs_worker {
        no_worker_notice(&user)
    } else {
        empty_state(
            "No sessions yet",
            "Start one with the button above, or from a terminal:",
            &[user.cli_command("sessions start --agent claude \"Fix the flaky test\"")],
        )
    };
    let content = html! {
        (heading("Sessions", "", html! { a.button href="/sessions/new" { "New session" } }))
        (render_list(&user, "/", &query, sessions, placeholder))
    };
    Ok(user.render_page(NavSection::Sessions, "Sessions", content))
}

/// Renders the list of the latest pipeline runs.
pub async fn list_pipelines(
    user: BrowserUser,
    Query(query): Query<ListQuery>,
) -> PageResult<Markup> {
    let runs = query.fetch(&user, Some(SessionKind::Pipeline)).await?;
    let placeholder = empty_state(
        "No runs yet",
        "Start one with the button above, or from a terminal:",
        &[user.login_command(), "cybervisor \"Add rate limiting\"".to_owned()],
    );
    let content = html! {
        (heading(
            "Pipelines",
            "Each run of `cybervisor`, with the route that it took.",
            html! { a.button href="/pipelines/new" { "New run" } },
        ))
        (render_list(&user, "/pipelines", &query, runs, placeholder))
    };
    Ok(user.render_page(NavSection::Pipelines, "Pipelines", content))
}

/// Renders the search form and one page of sessions, or `placeholder` for a user who has none.
fn render_list(
    user: &BrowserUser,
    path: &str,
    query: &ListQuery,
    sessions: Vec<Session>,
    placeholder: Markup,
) -> Markup {
    let is_empty = sessions.is_empty();
    let settled_count = sessions.iter().filter(|session| session.current_turn.is_none()).count();
    let next_skip = query.skip.saturating_add(settled_count as u32);
    let older_url =
        (sessions.len() == PAGE_SIZE as usize).then(|| query.url(path, next_skip, query.select));
    let (waiting, others): (Vec<_>, Vec<_>) =
        sessions.into_iter().partition(|session| session.status == SessionStatus::Waiting);
    let groups = html! {
        @for (title, group) in [("Needs you", &waiting), ("Latest", &others)] {
            @if !group.is_empty() { section { h2 { (title) } (session_list(group, query.select)) } }
        }
        @if let Some(url) = older_url { p { a href=(url) { "Show older ones" } } }
    };
    html! {
        div.stack {
            @if !is_empty || query.is_filtered() { (search_form(query)) }
            @if query.select && !is_empty {
                form.stack method="post" action="/" data-confirm="Delete the ticked sessions for good?" {
                    (user.csrf_field())
                    div.buttons {
                        button.quiet.danger { "Delete the ticked ones" }
                        button.quiet type="button" data-tick-all { "Tick all" }
                        a href=(query.url(path, query.skip, false)) { "Cancel" }
                    }
                    (groups)
                }
            } @else {
                div #fresh.stack {
                    @if !is_empty {
                        (groups)
                        p { a href=(query.url(path, query.skip, true)) { "Delete several" } }
                    } @else if query.is_filtered() {
                        (empty_state("Nothing matches", "Titles, folders and agents are searched.", &[]))
                    } @else {
                        (placeholder)
                    }
                }
            }
        }
    }
}

fn search_form(query: &ListQuery) -> Markup {
    html! {
        form.search role="search" {
            (hidden_field("workspace", &query.workspace))
            select.short name="status" aria-label="Status" data-submit {
                @for (value, label) in STATUS_CHOICES { (select_option(value, label, &query.status)) }
            }
            (search_box("Search", &query.q))
        }
        @if !query.workspace.is_empty() {
            p.muted { "Only in " a href=(project_url(&query.workspace)) { (project_label(&query.workspace)) } }
        }
    }
}

/// Renders sessions as links to their pages, or with a box each if they can be selected.
pub fn session_list(sessions: &[Session], is_selectable: bool) -> Markup {
    html! { ul.rows { @for session in sessions { (session_row(session, is_selectable)) } } }
}

fn session_row(session: &Session, is_selectable: bool) -> Markup {
    html! {
        li {
            div.grow {
                @if is_selectable {
                    label.check.cover {
                        input type="checkbox" name="session" value=(session.id);
                        bdi { (title(session)) }
                    }
                } @else {
                    a.cover href={ "/sessions/" (session.id) } { bdi { (title(session)) } }
                }
                p.muted.place {
                    bdi { (describe_runner(session)) " ·" }
                    span.clip { bdi { (session.settings.folder) } }
                }
                @if let Some(request) = session.approvals.first() {
                    @let summary = request.view().summary();
                    p.clip { code { (text::escape_control(&text::truncate(&summary, MAX_REQUEST_SUMMARY_CHARS))) } }
                }
            }
            div.end {
                (status_badge(session))
                span.muted { (relative_time(session.updated_at)) }
            }
        }
    }
}

/// Describes what runs a session, as in `claude on laptop`.
fn describe_runner(session: &Session) -> String {
    match (&session.kind, &session.settings.worker) {
        (SessionKind::Pipeline, _) => "Pipeline".to_owned(),
        (_, Some(worker)) => format!("{} on {}", session.settings.agent, worker.name),
        (_, None) => "From a terminal".to_owned(),
    }
}
