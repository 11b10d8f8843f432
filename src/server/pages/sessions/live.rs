//! A session's page, and its forms. It has only the last events, so it costs the same however many there are.

use std::collections::BTreeSet;

use axum::extract::{Path, Query};
use maud::{Markup, html};
use serde::Deserialize;

use super::new::{self, agent_title};
use super::panels::{self, MAX_FILES_SHOWN};
use super::transcript::Transcript;
use crate::error::Result;
use crate::model::event::Event;
use crate::model::session::{Session, SessionKind, StoredEvent, TurnTask};
use crate::ops::files::ListFiles;
use crate::ops::sessions::{
    DecideApproval, ReadEvents, ReleaseHeldTurns, RemoveSession, SendTurn, StopSession,
};
use crate::ops::tunnels::{CloseTunnel, ListTunnels};
use crate::ops::workers::ListWorkers;
use crate::server::pages::PageResult;
use crate::server::pages::components::select_option;
use crate::server::pages::extractors::{BrowserUser, VerifiedForm, redirect};
use crate::server::pages::layout::NavSection;
use crate::sys;

/// A page has about this many blocks, from no more than so many events and bytes.
const BLOCKS: usize = 60;
const READS: usize = 8;
const BYTES: usize = 512 << 10;

#[derive(Deserialize)]
pub struct HistoryQuery {
    /// For an earlier page, which is not live.
    before: Option<u64>,
}

pub async fn show(
    visitor: BrowserUser,
    Path(id): Path<String>,
    Query(HistoryQuery { before }): Query<HistoryQuery>,
) -> PageResult<Markup> {
    let now = visitor
        .call(ReadEvents { session: id.clone(), after: u64::MAX, ..ReadEvents::default() })
        .await?;
    let (session, end) =
        (&now.session, before.unwrap_or(u64::MAX).min(now.session.event_count + 1));
    let entries = entries_before(&visitor, &id, end).await?;
    let first = entries.first().map_or(end.max(1), |entry| entry.number);
    let mut transcript =
        Transcript::starting_after(first - 1, session.kind == SessionKind::Pipeline);
    entries.into_iter().for_each(|entry| transcript.push(entry));
    let files =
        visitor.call(ListFiles { session: Some(id.clone()), limit: MAX_FILES_SHOWN }).await?;

    let tunnels = visitor.call(ListTunnels { session: Some(id.clone()) }).await?;
    let is_live = before.is_none();
    let content = html! {
        (panels::header(session, false))
        div.session {
            aside.stack aria-label="About this session" {
                (super::tunnels::panel(&visitor, session, &tunnels))
                (panels::sent_files(session, &files))
                (panels::details(&visitor, session))
            }
            div.talk {
                h2.unseen { "Conversation" }
                @if first > 1 { p.more { a href={ "?before=" (first) } { "Earlier" } } }
                ol #transcript data-stream=[
                    is_live.then(|| format!("/sessions/{id}/stream"))
                ] data-after=(transcript.cursor()) {
                    @for block in transcript.take_changes() { (block) }
                }
                @if is_live {
                    (panels::pending_requests(&visitor, session, now.has_live_worker))
                    p.remark.warning #offline role="status" hidden {
                        "The connection is lost. Trying again…"
                    }
                    @match session.kind {
                        SessionKind::Worker => (composer(&visitor, session).await?),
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
    Ok(visitor.render_page(
        if session.kind == SessionKind::Pipeline {
            NavSection::Pipelines
        } else {
            NavSection::Sessions
        },
        panels::title(session),
        content,
    ))
}

pub async fn control(Path(session): Path<String>, form: VerifiedForm) -> PageResult {
    let (visitor, back) = (&form.user, format!("/sessions/{session}"));
    match &*form.text("do") {
        "send" => {
            let task = TurnTask::Prompt(form.text("prompt"));
            visitor
                .call(SendTurn {
                    session,
                    id: form.text("once"),
                    task,
                    masked_prompt: None,
                    overrides: new::parse_overrides(&form)?,
                })
                .await?;
        }
        verb @ ("allow" | "deny") => {
            _ = visitor
                .call(DecideApproval {
                    session,
                    request: form.text("request"),
                    is_allowed: verb == "allow",
                })
                .await?
        }
        "close" => visitor.call(CloseTunnel { id: form.text("tunnel"), key: None }).await?,
        "release" => _ = visitor.call(ReleaseHeldTurns { session }).await?,
        "stop" => _ = visitor.call(StopSession { session }).await?,
        "remove" => {
            return visitor.call(RemoveSession { session }).await.map(|()| redirect("/"))?;
        }
        _ => return Err(form.unknown_action()),
    }
    redirect(&back)
}

/// It reads backward, and begins at a prompt or a call where it can, so that no text is cut in two.
async fn entries_before(
    visitor: &BrowserUser,
    session: &str,
    end: u64,
) -> Result<Vec<StoredEvent>> {
    let (mut entries, mut bytes) = (Vec::<StoredEvent>::new(), 0);
    for _ in 0..READS {
        let before = entries.first().map_or(end, |entry| entry.number);
        let read = ReadEvents {
            session: session.to_owned(),
            before: Some(before),
            ..ReadEvents::default()
        };
        let page = visitor.call(read).await?.entries;
        bytes += page.iter().map(|entry| entry.event.approx_bytes()).sum::<usize>();
        let is_all = page.first().is_none_or(|entry| entry.number == 1);
        entries.splice(..0, page);
        let starts = starts(&entries);
        if starts.len() > BLOCKS {
            return Ok(entries.split_off(starts[starts.len() - BLOCKS]));
        } else if is_all {
            return Ok(entries);
        } else if bytes > BYTES {
            break;
        }
    }
    Ok(entries.split_off(starts(&entries).first().copied().unwrap_or(0)))
}

/// Where a page can begin without parting a call from its result.
fn starts(entries: &[StoredEvent]) -> Vec<usize> {
    let (mut starts, mut results) = (Vec::new(), BTreeSet::new());
    for (at, entry) in entries.iter().enumerate().rev() {
        match &entry.event {
            Event::ToolResult { id, .. } => _ = results.insert(id),
            Event::ToolCall { id, .. } => _ = results.remove(id),
            Event::TurnStarted { .. } | Event::Stage { .. } => results.clear(),
            _ => {}
        }
        let is_start = matches!(
            entry.event,
            Event::Prompt { .. } | Event::ToolCall { .. } | Event::Stage { .. }
        );
        starts.extend((is_start && results.is_empty()).then_some(at));
    }
    starts.into_iter().rev().collect()
}

async fn composer(visitor: &BrowserUser, session: &Session) -> Result<Markup> {
    let (mut workers, own) =
        (visitor.call(ListWorkers).await?, session.settings.worker_id().unwrap_or_default());
    workers.retain(|worker| {
        worker.info.id == own || (worker.is_live && !session.settings.has_worktree)
    });
    let (path, choice) = (format!("/sessions/{}", session.id), |id: &str| {
        if id == own { String::new() } else { id.to_owned() }
    });
    Ok(html! {
        form #stopping method="post" action=(path) data-stay {
            (visitor.csrf_field()) input type="hidden" name="do" value="stop";
        }
        form.composer method="post" action=(path) data-stay {
            (visitor.csrf_field())
            input type="hidden" name="do" value="send";
            input type="hidden" name="once" value=(sys::new_id()?);
            textarea name="prompt" rows="2" required aria-label="Your next message" placeholder="Send a message" aria-keyshortcuts="Control+Enter" {}
            div.buttons {
                select name="agent" aria-label="Agent" {
                    (select_option("", "Same agent", ""))
                    @for worker in &workers { @for offer in &worker.capabilities.agents {
                        option value=(offer.name) data-if={
                            "worker=" (choice(&worker.info.id))
                        } { (agent_title(&offer.name)) }
                    } }
                }
                select name="worker" aria-label="Worker" hidden[
                    workers.iter().all(|worker| worker.info.id == own)
                ] {
                    (select_option("", "Same worker", ""))
                    @for worker in workers.iter().filter(|worker| worker.info.id != own) {
                        (select_option(&worker.info.id, &worker.info.name, ""))
                    }
                }
                span.grow {}
                (panels::stop_button(session))
                button title="Ctrl+Enter" { "Send" }
            }
        }
    })
}
