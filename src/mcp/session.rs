//! The session that an agent works in, and the tool that reads it.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::backend::tunnel::TunnelHandle;
use crate::backend::{AppContext, EventRecorder};
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::session::{Lease, SessionKind};
use crate::model::tool_names;
use crate::ops::accounts::tokens::WhoAmI;
use crate::ops::sessions::ReadEvents;
use crate::sys::env;

/// A page has to leave a model room for its work.
const PAGE_BYTES: usize = 24_000;
const TOOL_BYTES: usize = 4_000;

/// What lasts as long as this server.
#[derive(Default)]
pub struct LocalServerState {
    /// The session of an agent that no worker runs. We begin it on first need, and hold its lease.
    session: Mutex<Option<EventRecorder>>,
    pub tunnels: Mutex<Vec<TunnelHandle>>,
}

impl LocalServerState {
    /// A lease that has lapsed, as when the machine slept, has ended its session, so another begins.
    async fn lease(&self, site: &AppContext) -> Result<Lease> {
        let mut held = self.session.lock().await;
        if let Some(recorder) = held.as_ref().filter(|recorder| !recorder.is_lease_lost()) {
            return Ok(recorder.lease.clone());
        }
        let folder = site.env.cwd()?.file_name().unwrap_or_default().to_string_lossy();
        let title =
            format!("{} in {folder}", site.client()?.caller.agent.as_deref().unwrap_or("An agent"));
        Ok(held
            .insert(EventRecorder::open_session(site, SessionKind::Launch, &title).await?)
            .lease
            .clone())
    }

    /// Spares the session the wait for its lease to lapse.
    pub async fn shutdown(&self) {
        for tunnel in self.tunnels.lock().await.drain(..) {
            tunnel.close().await;
        }
        if let Some(recorder) = self.session.lock().await.take() {
            recorder.record(Event::TurnEnded { outcome: TurnOutcome::Completed }).await;
            let _ = timeout(Lease::DEFAULT_TTL / 60, recorder.flush()).await;
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct SessionHistory {
    /// The `next_cursor` of the page before. Leave it out for the first page.
    cursor: Option<u64>,
}

impl Tool for SessionHistory {
    const NAME: &'static str = tool_names::SESSION_HISTORY;
    const DESCRIPTION: &'static str = "Read this session's record, oldest first and a page at a \
                                       time. It has the earlier turns that are no longer in your \
                                       context.";
    const EFFECT: ToolEffect = ToolEffect::ReadOnly;

    async fn call(self, desk: &ToolContext<'_>) -> Result<Value> {
        let (session, key) = current_id_and_lease_key(desk).await?;
        let read = ReadEvents {
            session,
            after: self.cursor.unwrap_or(0),
            before: None,
            long_poll: false,
            max_bytes: Some(PAGE_BYTES),
            lease_key: key,
        };
        let page = desk.client.call(read).await?;
        let next = page
            .entries
            .last()
            .map(|entry| entry.number)
            .filter(|last| *last < page.session.event_count);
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
            entry.event.truncate_middle(if is_said { 3 * PAGE_BYTES } else { TOOL_BYTES });
        }
        Ok(json!({"session": page.session.id, "events": events, "next_cursor": next}))
    }
}

/// The session's id, and the key of its lease if we hold that.
pub async fn current_id_and_lease_key(desk: &ToolContext<'_>) -> Result<(String, Option<String>)> {
    match desk.local {
        Some((site, launch)) => match site.env.var_string(env::SESSION) {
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
