//! What changes on a session's page, as server-sent events of rendered HTML.
//!
//! A stream ends when it falls quiet, and after a minute in any case. The page opens the next, so
//! one that has lost its sign-in or its server does not go on for long.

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
use crate::ops::sessions::{self, ReadEvents};
use crate::ops::tunnels::ListTunnels;
use crate::server::pages::PageResult;
use crate::server::pages::extractors::BrowserUser;

const LIFETIME: Duration = Duration::from_secs(60);
/// What comes meanwhile is sent together.
const FRAME: Duration = Duration::from_millis(30);

#[derive(Deserialize)]
pub struct StreamQuery {
    after: u64,
}

pub async fn stream(
    visitor: BrowserUser,
    Path(session): Path<String>,
    Query(StreamQuery { after }): Query<StreamQuery>,
) -> PageResult {
    let read = ReadEvents { session, after, ..ReadEvents::default() };
    let (first, (sender, mut receiver)) = (visitor.call(read.clone()).await?, mpsc::channel(1));
    tokio::spawn(async move {
        tokio::select! {
            // The page learns of a failure from its next request.
            _ = send_changes(&visitor, read, first, &sender) => {}
            () = sender.closed() => {}
        }
    });
    let events = futures_util::stream::poll_fn(move |cx| {
        receiver.poll_recv(cx).map(|event| event.map(Ok::<_, Infallible>))
    });
    // The header tells nginx not to hold the events back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events)).into_response())
}

async fn send_changes(
    visitor: &BrowserUser,
    mut read: ReadEvents,
    mut page: sessions::ReadEventsResponse,
    sender: &mpsc::Sender<sse::Event>,
) -> Result<()> {
    let (started, mut shown, mut files, mut tunnels) =
        (Instant::now(), Vec::new(), Vec::new(), Vec::new());
    let mut transcript =
        Transcript::starting_after(read.after, page.session.kind == SessionKind::Pipeline);
    loop {
        let sessions::ReadEventsResponse { entries, session, has_live_worker } = page;
        if shown.is_empty() || entries.iter().any(|entry| matches!(entry.event, Event::File { .. }))
        {
            files = visitor
                .call(ListFiles { session: Some(session.id.clone()), limit: MAX_FILES_SHOWN })
                .await?;
        }
        let is_news = |entry: &StoredEvent| {
            matches!(entry.event, Event::Notice { .. } | Event::TurnEnded { .. })
        };
        if shown.is_empty() || entries.iter().any(is_news) {
            tunnels = visitor.call(ListTunnels { session: Some(session.id.clone()) }).await?;
        }
        read.after = entries.last().map_or(read.after, |entry| entry.number);
        entries.into_iter().for_each(|entry| transcript.push(entry));
        let latest = [
            panels::status_bar(&session),
            panels::pending_requests(visitor, &session, has_live_worker),
            panels::stop_button(&session),
            panels::details(visitor, &session),
            panels::sent_files(&session, &files),
            super::tunnels::panel(visitor, &session, &tunnels),
        ]
        .map(|panel| panel.into_string());
        let changed = latest.iter().filter(|panel| !shown.contains(*panel)).cloned();
        let html: String = transcript
            .take_changes()
            .into_iter()
            .map(|block| block.into_string())
            .chain(changed)
            .collect();
        let message = json!({"after": transcript.cursor(), "html": html}).to_string();
        if sender.send(sse::Event::default().data(message)).await.is_err()
            || started.elapsed() > LIFETIME
        {
            return Ok(());
        }

        (shown, read.long_poll) = (latest.into(), true);
        tokio::time::sleep(FRAME).await;
        page = visitor.call(read.clone()).await?;
        if page.entries.is_empty() {
            return Ok(());
        }
    }
}
