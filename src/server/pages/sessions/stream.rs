//! Streams the changes to a session's page, as server-sent events that carry rendered HTML.
//!
//! A stream ends when a long poll returns no event, and after a minute in any case. The page then
//! opens a new stream, so it soon notices if its user is signed out or its server is gone.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::extract::{Path, Query};
use axum::response::IntoResponse;
use axum::response::sse::{self, Sse};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use super::panels::{self, MAX_FILES_SHOWN};
use super::transcript::Transcript;
use crate::error::Result;
use crate::model::event::Event;
use crate::model::session::{SessionKind, StoredEvent};
use crate::ops::files::ListFiles;
use crate::ops::sessions::{ListOpenPrompts, ReadEvents, SessionPage};
use crate::ops::tunnels::ListTunnels;
use crate::server::pages::PageResult;
use crate::server::pages::extractors::BrowserUser;

/// The age at which a stream ends, even if events are still arriving.
const MAX_STREAM_DURATION: Duration = Duration::from_secs(60);
/// The pause after each message. The events that arrive during it are sent as one batch.
const BATCH_INTERVAL: Duration = Duration::from_millis(30);

/// The query string of a stream.
#[derive(Deserialize)]
pub struct StreamQuery {
    /// The page's [`Transcript::cursor`]. The stream starts after the event with this number.
    after: u64,
}

/// Opens a stream of the changes to a session's page.
pub async fn stream(
    user: BrowserUser,
    Path(session): Path<String>,
    Query(StreamQuery { after }): Query<StreamQuery>,
) -> PageResult {
    let read_events = ReadEvents { after, ..ReadEvents::new(session.parse()?) };
    let first_batch = user.call(read_events.clone()).await?.into_page(None)?;
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            // An error only ends the stream. The page learns of the error from its next request.
            _ = send_changes(&user, read_events, first_batch, &sender) => {}
            () = sender.closed() => {}
        }
    });
    let events = futures_util::stream::poll_fn(move |cx| {
        receiver.poll_recv(cx).map(|event| event.map(Ok::<_, Infallible>))
    });
    // This header tells nginx not to buffer the events.
    let headers = [("x-accel-buffering", "no")];
    Ok((headers, Sse::new(events)).into_response())
}

/// Sends a message for `batch`, and then one for each later batch of events, until the stream ends.
///
/// A message has the new cursor, and the HTML of the transcript blocks and panels that changed.
async fn send_changes(
    user: &BrowserUser,
    mut read_events: ReadEvents,
    mut batch: SessionPage,
    sender: &mpsc::Sender<sse::Event>,
) -> Result<()> {
    let started_at = Instant::now();
    let mut previous_panels: Vec<String> = Vec::new();
    let mut files = Vec::new();
    let mut tunnels = Vec::new();
    let mut open_prompts = Vec::new();
    let is_pipeline = batch.session.kind == SessionKind::Pipeline;
    let mut transcript = Transcript::starting_after(read_events.after, is_pipeline);
    loop {
        let SessionPage { entries, session, has_live_worker } = batch;
        let is_first_batch = previous_panels.is_empty();
        if is_first_batch || entries.iter().any(may_change_files) {
            let list_files =
                ListFiles { session: Some(session.id.clone()), limit: MAX_FILES_SHOWN };
            files = user.call(list_files).await?;
        }
        if is_first_batch || entries.iter().any(may_change_tunnels) {
            tunnels = user.call(ListTunnels { session: Some(session.id.clone()) }).await?;
        }
        if is_first_batch || entries.iter().any(may_change_queue) {
            open_prompts = user.call(ListOpenPrompts { session: session.id.clone() }).await?;
        }
        for entry in entries {
            read_events.after = entry.number;
            transcript.push(entry);
        }

        let current_panels = [
            panels::status_bar(&session),
            panels::pending_requests(user, &session, has_live_worker),
            panels::queue(user, &session, &open_prompts, has_live_worker),
            panels::stop_button(&session),
            panels::details(user, &session),
            panels::sent_files(&session, &files),
            super::tunnels::panel(user, &format!("/sessions/{}", session.id), &tunnels),
        ]
        .map(|panel| panel.into_string());
        let changed_blocks = transcript.take_changes();
        let mut html: String =
            changed_blocks.into_iter().map(|block| block.into_string()).collect();
        for panel in &current_panels {
            if !previous_panels.contains(panel) {
                html.push_str(panel);
            }
        }

        let message = json!({ "after": transcript.cursor(), "html": html }).to_string();
        let is_disconnected = sender.send(sse::Event::default().data(message)).await.is_err();
        if is_disconnected || started_at.elapsed() > MAX_STREAM_DURATION {
            return Ok(());
        }
        previous_panels = current_panels.into();

        read_events.long_poll = true;
        read_events.known_revision = Some(session.revision);
        tokio::time::sleep(BATCH_INTERVAL).await;
        batch = user.call(read_events.clone()).await?.into_page(Some(&session))?;
        if batch.entries.is_empty() {
            return Ok(());
        }
    }
}

/// Returns whether the session's files have to be listed again after this event.
fn may_change_files(entry: &StoredEvent) -> bool {
    matches!(entry.event, Event::File { .. })
}

/// Returns whether the session's tunnels have to be listed again after this event. Tunnels have no
/// event of their own, so this looks for the events that may accompany a change.
fn may_change_tunnels(entry: &StoredEvent) -> bool {
    matches!(entry.event, Event::Notice { .. } | Event::TurnEnded { .. })
}

/// Returns whether the session's queued prompts have to be listed again after this event.
fn may_change_queue(entry: &StoredEvent) -> bool {
    matches!(entry.event, Event::Prompt { .. } | Event::Notice { .. } | Event::TurnEnded { .. })
}
