//! A session's page, and the handler of its forms.
//!
//! The page reads only the latest events, so its cost does not grow with the session's length.

use std::collections::BTreeSet;

use axum::extract::{Path, Query};
use axum::response::IntoResponse;
use maud::{Markup, html};
use serde::Deserialize;

use super::new::{self, agent_title};
use super::panels::{self, MAX_FILES_SHOWN};
use super::transcript::Transcript;
use super::{budget, remove, requests, run_actions};
use crate::agent::Engine;
use crate::error::Result;
use crate::model::event::Event;
use crate::model::ids::{SessionId, WorkerId};
use crate::model::session::{Session, SessionKind, StoredEvent};
use crate::model::worker::Worker;
use crate::ops::files::ListFiles;
use crate::ops::sessions::{
    ClearStandingApprovals, GetSession, ListOpenPrompts, ReadEvents, ReleaseHeldTurns, SendTurn,
    SessionPage, StopSession, TurnOverrides, WithdrawTurn,
};
use crate::ops::tunnels::{CloseTunnel, ListTunnels};
use crate::ops::workers::ListWorkers;
use crate::server::pages::PageResult;
use crate::server::pages::components::{heading, render_inline_code, select_option, text_field};
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use crate::server::pages::layout::NavSection;

/// The approximate number of transcript blocks on a page.
const TARGET_BLOCKS_PER_PAGE: usize = 60;
/// The maximum number of batches of events that are read for one page.
const MAX_READS_PER_PAGE: usize = 8;
/// The total size of events beyond which no further batch is read for a page.
const MAX_EVENT_BYTES_PER_PAGE: usize = 512 << 10;

/// The query string of a session's page.
#[derive(Deserialize)]
pub struct HistoryQuery {
    /// If set, the page shows only the events with a lower number, and gets no live updates.
    before: Option<u64>,
}

/// Renders a session's page: part of its transcript, its panels, and the form that sends a prompt.
pub async fn show(
    user: BrowserUser,
    Path(id): Path<String>,
    Query(HistoryQuery { before }): Query<HistoryQuery>,
) -> PageResult<Markup> {
    let id: SessionId = id.parse()?;
    // No event comes after `u64::MAX`, so this reads only the session's state.
    let read_state = ReadEvents { after: u64::MAX, ..ReadEvents::new(id.clone()) };
    let SessionPage { session, has_live_worker, .. } =
        user.call(read_state).await?.into_page(None)?;
    let is_pipeline = session.kind == SessionKind::Pipeline;

    // Events are numbered from 1, and the page ends just before `end_number`.
    let end_number = before.unwrap_or(u64::MAX).min(session.event_count + 1);
    let entries = read_entries_before(&user, &id, end_number).await?;
    let first_number = entries.first().map_or(end_number.max(1), |entry| entry.number);
    let mut transcript = Transcript::starting_after(first_number - 1, is_pipeline);
    let is_live = before.is_none();
    let open_prompts = user.call(ListOpenPrompts { session: id.clone() }).await?;
    // A prompt that was queued long ago belongs below the latest events.
    let is_off_the_page = |prompt: &&StoredEvent| {
        is_live && prompt.number < first_number && Some(prompt.turn) > session.current_turn
    };
    for entry in open_prompts.iter().filter(is_off_the_page).cloned().chain(entries) {
        transcript.push(entry);
    }

    let files = user.call(ListFiles { session: Some(id.clone()), limit: MAX_FILES_SHOWN }).await?;
    let tunnels = user.call(ListTunnels { session: Some(id.clone()) }).await?;
    let stream_path = is_live.then(|| format!("/sessions/{id}/stream"));
    let is_changes_page = false;
    let content = html! {
        (panels::header(&session, is_changes_page))
        div.session {
            aside #about.stack aria-label="About this session" {
                (super::tunnels::panel(&user, &format!("/sessions/{id}"), &tunnels))
                (panels::sent_files(&session, &files))
                (panels::details(&user, &session))
            }
            div.talk {
                h2.unseen { "Conversation" }
                @if first_number > 1 {
                    p.more { a href={ "?before=" (first_number) } { "Earlier" } }
                }
                ol #transcript data-stream=[stream_path] data-after=(transcript.cursor()) {
                    @for block in transcript.take_changes() { (block) }
                }
                @if is_live {
                    (panels::pending_requests(&user, &session, has_live_worker))
                    (panels::queue(&user, &session, &open_prompts, has_live_worker))
                    @match session.kind {
                        SessionKind::Worker => (prompt_form(&user, &session).await?),
                        SessionKind::Launch => p.muted {
                            "This agent was started from a terminal, so only its files are here."
                        },
                        SessionKind::Pipeline => {}
                    }
                } @else {
                    p.more { a href={ "/sessions/" (id) } { "Back to the latest" } }
                }
            }
        }
    };
    let section = if is_pipeline { NavSection::Pipelines } else { NavSection::Sessions };
    Ok(user.render_page(section, panels::title(&session), content))
}

/// Performs the action of a form on a session's page, and redirects back to that page. The
/// `remove` action redirects to the list of sessions instead.
pub async fn control(Path(session): Path<String>, form: VerifiedForm) -> PageResult {
    let user = &form.user;
    let page_path = format!("/sessions/{session}");
    match form.text("do").as_str() {
        "send" => {
            budget::ensure_room(&session, &form).await?;
            // A comment on a line of the diff has that line as its subject.
            let subject = form.non_empty("subject").map(|subject| subject + "\n\n");
            let send_turn = SendTurn {
                session: session.parse()?,
                id: form.idempotent_id()?,
                prompt: subject.unwrap_or_default() + &form.text("prompt"),
                masked_prompt: None,
                overrides: parse_overrides(&session, &form).await?,
            };
            user.call(send_turn).await?;
        }
        "allow" | "always" | "deny" => requests::decide(session, &form).await?,
        "ask-again" => user.call(ClearStandingApprovals { session: session.parse()? }).await?,
        "withdraw" => {
            let turn = form.number("turn")?.unwrap_or(0);
            user.call(WithdrawTurn { session: session.parse()?, turn }).await?;
        }
        "close" => ok_if_gone(user.call(CloseTunnel { id: form.text("tunnel"), key: None }).await)?,
        // This runs the queued prompts that were held back for the user to confirm.
        "release" => {
            user.call(ReleaseHeldTurns { session: session.parse()? }).await?;
        }
        "stop" => {
            user.call(StopSession { session: session.parse()? }).await?;
        }
        "resume" | "undo" | "redo" => {
            let notices = run_actions::submit(session.parse()?, &form).await?;
            if !notices.is_empty() {
                let content = html! {
                    (heading("Done", "", html! { a.button href=(page_path) { "Back to the run" } }))
                    @for notice in &notices { p.card.text role="status" { (render_inline_code(notice)) } }
                };
                return Ok(user
                    .render_page(NavSection::Pipelines, "Done", content)
                    .into_response());
            }
        }
        "remove" => {
            remove::remove(user, &session, form.is_ticked("force")).await?;
            return redirect("/");
        }
        _ => return Err(form.unknown_action()),
    }
    redirect(&page_path)
}

/// Reads what a message changes of its session's settings.
async fn parse_overrides(session: &str, form: &VerifiedForm) -> Result<TurnOverrides> {
    let mut overrides = new::parse_overrides(form)?;
    if let Some(model) = form.non_empty("model") {
        let session = form.user.call(GetSession { id: session.to_owned() }).await?;
        let engine: Engine = overrides.agent.as_ref().unwrap_or(&session.settings.agent).parse()?;
        overrides.model = Some(engine.parse_model(&model));
    }
    Ok(overrides)
}

/// Returns the events for one page, which ends just before the event numbered `end_number`.
///
/// The events are read backward in batches. Where possible the page begins at one of the
/// [`page_start_indexes`], so that no text is cut in two.
async fn read_entries_before(
    user: &BrowserUser,
    session_id: &SessionId,
    end_number: u64,
) -> Result<Vec<StoredEvent>> {
    let mut entries: Vec<StoredEvent> = Vec::new();
    let mut total_bytes = 0;
    for _ in 0..MAX_READS_PER_PAGE {
        let before = entries.first().map_or(end_number, |entry| entry.number);
        let read_batch = ReadEvents { before: Some(before), ..ReadEvents::new(session_id.clone()) };
        let batch = user.call(read_batch).await?.into_page(None)?.entries;
        total_bytes += batch.iter().map(|entry| entry.event.approx_bytes()).sum::<usize>();
        let has_reached_first_event = batch.first().is_none_or(|entry| entry.number == 1);
        // The batch is older than everything read so far, so it goes at the front.
        entries.splice(..0, batch);

        let start_indexes = page_start_indexes(&entries);
        if start_indexes.len() > TARGET_BLOCKS_PER_PAGE {
            let start = start_indexes[start_indexes.len() - TARGET_BLOCKS_PER_PAGE];
            return Ok(entries.split_off(start));
        }
        if has_reached_first_event {
            return Ok(entries);
        }
        if total_bytes > MAX_EVENT_BYTES_PER_PAGE {
            break;
        }
    }
    let start = page_start_indexes(&entries).first().copied().unwrap_or(0);
    Ok(entries.split_off(start))
}

/// Returns the indexes at which a page can begin, in ascending order. These are the prompts, tool
/// calls and stage events, except where a page would separate a tool call from its result.
fn page_start_indexes(entries: &[StoredEvent]) -> Vec<usize> {
    let mut indexes = Vec::new();
    // The scan runs backward, so it sees each result before the call that it belongs to.
    let mut unmatched_results = BTreeSet::new();
    for (index, entry) in entries.iter().enumerate().rev() {
        match &entry.event {
            Event::ToolResult { id, .. } => {
                unmatched_results.insert(id);
            }
            Event::ToolCall { id, .. } => {
                unmatched_results.remove(id);
            }
            Event::TurnStarted { .. } | Event::Stage { .. } => unmatched_results.clear(),
            _ => {}
        }
        let can_start_page = matches!(
            entry.event,
            Event::Prompt { .. } | Event::ToolCall { .. } | Event::Stage { .. }
        );
        if can_start_page && unmatched_results.is_empty() {
            indexes.push(index);
        }
    }
    indexes.reverse();
    indexes
}

/// Renders the form that sends the next prompt, and the form that its Stop button submits.
async fn prompt_form(user: &BrowserUser, session: &Session) -> Result<Markup> {
    let mut workers = user.call(ListWorkers).await?;
    let current_worker_id = session.settings.worker_id();
    // The session can move to any live worker, unless a worktree ties it to its current worker.
    let can_change_worker = !session.settings.has_worktree;
    workers.retain(|worker| {
        Some(&worker.info.id) == current_worker_id || (worker.is_live && can_change_worker)
    });

    let page_path = format!("/sessions/{}", session.id);
    Ok(html! {
        form #stopping method="post" action=(page_path) data-stay {
            (user.csrf_field())
            input type="hidden" name="do" value="stop";
        }
        form.composer method="post" action=(page_path) data-stay {
            (user.idempotent_form_fields()?)
            input type="hidden" name="do" value="send";
            textarea name="prompt" rows="2" required aria-label="Your next message"
                placeholder="Send a message" aria-keyshortcuts="Control+Enter" {}
            div.buttons {
                (agent_select(&workers, current_worker_id))
                (worker_select(&workers, current_worker_id))
                span.grow {}
                (panels::stop_button(session))
                button.quiet type="button" popovertarget="turn-options" aria-label="Options for this message" { "⋯" }
                button title="Ctrl+Enter" { "Send" }
            }
            div.card #turn-options popover {
                div.stack {
                    (text_field("model", "Model", "As before"))
                    (budget::fields())
                    (new::sandbox_fields())
                    button.quiet type="button" popovertarget="turn-options" { "Done" }
                }
            }
        }
    })
}

/// Renders the menu of agents for the next turn. `app.js` shows only the selected worker's agents.
fn agent_select(workers: &[Worker], current_worker_id: Option<&WorkerId>) -> Markup {
    html! {
        select name="agent" aria-label="Agent" {
            (select_option("", "Same agent", ""))
            @for worker in workers {
                // In the menu of workers, the current worker has an empty value.
                @let worker_id = &worker.info.id;
                @let worker_value = if Some(worker_id) == current_worker_id { "" } else { worker_id.as_str() };
                @for agent in &worker.capabilities.agents {
                    option value=(agent.name) data-if={ "worker=" (worker_value) } {
                        (agent_title(&agent.name))
                    }
                }
            }
        }
    }
}

/// Renders the menu of workers for the next turn. It is hidden if there is no other worker.
fn worker_select(workers: &[Worker], current_worker_id: Option<&WorkerId>) -> Markup {
    let other_workers: Vec<&Worker> =
        workers.iter().filter(|worker| Some(&worker.info.id) != current_worker_id).collect();
    html! {
        select name="worker" aria-label="Worker" hidden[other_workers.is_empty()] {
            (select_option("", "Same worker", ""))
            @for worker in &other_workers {
                (select_option(worker.info.id.as_str(), &worker.info.name, ""))
            }
        }
    }
}
