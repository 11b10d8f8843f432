//! The session that an agent works in, and the tool that reads it.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::tool::{Desk, Effect, Tool};
use crate::backend::tunnel::Opened;
use crate::backend::{Recorder, Site};
use crate::error::{Error, Result};
use crate::model::event::{Event, Outcome};
use crate::model::session::{Kind, Lease};
use crate::model::tool;
use crate::ops::accounts::tokens::WhoAmI;
use crate::ops::sessions::ReadEvents;
use crate::sys::env;

/// A page has to leave a model room for its work.
const PAGE_BYTES: usize = 24_000;
const TOOL_BYTES: usize = 4_000;

/// What lasts as long as this server.
#[derive(Default)]
pub struct Launch {
    /// The session of an agent that no worker runs. We begin it on first need, and hold its lease.
    session: Mutex<Option<Recorder>>,
    pub tunnels: Mutex<Vec<Opened>>,
}

impl Launch {
    /// A lease that has lapsed, as when the machine slept, has ended its session, so another begins.
    async fn lease(&self, site: &Site) -> Result<Lease> {
        let mut held = self.session.lock().await;
        if let Some(recorder) = held.as_ref().filter(|recorder| !recorder.is_lost()) {
            return Ok(recorder.lease.clone());
        }
        let folder = site.env.cwd()?.file_name().unwrap_or_default().to_string_lossy();
        let title =
            format!("{} in {folder}", site.client()?.caller.agent.as_deref().unwrap_or("An agent"));
        Ok(held.insert(Recorder::open(site, Kind::Launch, &title).await?).lease.clone())
    }

    /// Spares the session the wait for its lease to lapse.
    pub async fn end(&self) {
        for tunnel in self.tunnels.lock().await.drain(..) {
            tunnel.close().await;
        }
        if let Some(recorder) = self.session.lock().await.take() {
            recorder.record(Event::TurnEnded { outcome: Outcome::Completed }).await;
            let _ = timeout(Lease::USUAL / 60, recorder.flush()).await;
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct SessionHistory {
    /// The `next_cursor` of the page before. Leave it out for the first page.
    cursor: Option<u64>,
}

impl Tool for SessionHistory {
    const NAME: &'static str = tool::SESSION_HISTORY;
    const DESCRIPTION: &'static str = "Read this session's record, oldest first and a page at a \
                                       time. It has the earlier turns that are no longer in your \
                                       context.";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, desk: &Desk<'_>) -> Result<Value> {
        let (session, key) = current(desk).await?;
        let read = ReadEvents {
            session,
            after: self.cursor.unwrap_or(0),
            before: None,
            waits: false,
            bytes: Some(PAGE_BYTES),
            key,
        };
        let page = desk.client.call(read).await?;
        let next = page
            .entries
            .last()
            .map(|entry| entry.number)
            .filter(|last| *last < page.session.events);
        let mut events = page.entries;
        events.retain(|entry| {
            !matches!(
                entry.event,
                Event::Thinking { .. } | Event::Tokens(_) | Event::Conversation { .. }
            )
        });
        // A prompt that still waits is not the agent's to act on.
        events
            .retain(|entry| page.session.current_turn.is_none_or(|current| entry.turn <= current));
        for entry in &mut events {
            let is_said = matches!(entry.event, Event::Prompt { .. } | Event::Text { .. });
            entry.event.abridge(if is_said { 3 * PAGE_BYTES } else { TOOL_BYTES });
        }
        Ok(json!({"session": page.session.id, "events": events, "next_cursor": next}))
    }
}

/// The session's id, and the key of its lease if we hold that.
pub async fn current(desk: &Desk<'_>) -> Result<(String, Option<String>)> {
    match desk.here {
        Some((site, launch)) => match site.env.text(env::SESSION) {
            Some(session) => Ok((session, None)),
            None => launch.lease(site).await.map(|lease| (lease.session, Some(lease.key))),
        },
        None => {
            desk.client.call(WhoAmI).await?.grant.session.map(|session| (session, None)).ok_or_else(
                || {
                    Error::not_found("an agent that connects over HTTP has no session")
                        .hint("start the agent through `cyborgy`")
                },
            )
        }
    }
}
