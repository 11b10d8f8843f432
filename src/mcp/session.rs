//! Tracks the session that an agent works in, and defines the tool that reads its history.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::client::tunnel::TunnelHandle;
use crate::client::{AppContext, EventRecorder};
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::session::{Lease, SessionKind};
use crate::model::tool_names;
use crate::ops::accounts::tokens::WhoAmI;
use crate::ops::sessions::ReadEvents;
use crate::sys::env;

/// The size of a page of history. It is small enough to leave the model context for its own work.
const MAX_PAGE_BYTES: usize = 24_000;
/// The size to which a prompt or a reply in the history is truncated.
const MAX_MESSAGE_BYTES: usize = 3 * MAX_PAGE_BYTES;
/// The size to which any other event in the history, such as a tool result, is truncated.
const MAX_OTHER_EVENT_BYTES: usize = 4_000;
/// The time for which shutdown waits for the session's last events to be uploaded.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The state that a local MCP server keeps for as long as it runs.
#[derive(Default)]
pub struct LocalServerState {
    /// The session of an agent that is not run by a worker. The server opens it when a tool first
    /// needs it, and holds its lease.
    session: Mutex<Option<EventRecorder>>,
    /// The tunnels that the agent has opened.
    pub tunnels: Mutex<Vec<TunnelHandle>>,
}

impl LocalServerState {
    /// Returns the lease of this server's session, and opens a session if there is none.
    ///
    /// A lease can expire, for example while the machine sleeps. That ends its session, so a new
    /// session is opened in that case too.
    async fn lease(&self, app: &AppContext) -> Result<Lease> {
        let mut session = self.session.lock().await;
        if let Some(recorder) = session.as_ref()
            && !recorder.is_lease_lost()
        {
            return Ok(recorder.lease.clone());
        }

        let folder_name = app.env.cwd()?.file_name().unwrap_or_default().to_string_lossy();
        let agent_name = app.client()?.caller.agent;
        let title = format!("{} in {folder_name}", agent_name.as_deref().unwrap_or("An agent"));
        let recorder = EventRecorder::open_session(app, SessionKind::Launch, &title).await?;
        let lease = recorder.lease.clone();
        *session = Some(recorder);
        Ok(lease)
    }

    /// Closes the tunnels and ends the session's turn, so that the session does not appear to be
    /// running until its lease expires.
    pub async fn shutdown(&self) {
        for tunnel in self.tunnels.lock().await.drain(..) {
            tunnel.close().await;
        }
        if let Some(recorder) = self.session.lock().await.take() {
            recorder.record(Event::TurnEnded { outcome: TurnOutcome::Completed }).await;
            let _ = timeout(SHUTDOWN_FLUSH_TIMEOUT, recorder.flush()).await;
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

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let (session, lease_key) = current_id_and_lease_key(context).await?;
        let request = ReadEvents {
            session,
            after: self.cursor.unwrap_or(0),
            before: None,
            long_poll: false,
            max_bytes: Some(MAX_PAGE_BYTES),
            lease_key,
        };
        let page = context.client.call(request).await?;
        let last_number = page.entries.last().map(|entry| entry.number);
        let next_cursor = last_number.filter(|number| *number < page.session.event_count);

        let mut entries = page.entries;
        entries.retain(|entry| is_shown_in_history(&entry.event));
        if let Some(current_turn) = page.session.current_turn {
            // The agent must not act on a prompt that is still queued for a later turn.
            entries.retain(|entry| entry.turn <= current_turn);
        }
        for entry in &mut entries {
            let is_message = matches!(entry.event, Event::Prompt { .. } | Event::Text { .. });
            let max_bytes = if is_message { MAX_MESSAGE_BYTES } else { MAX_OTHER_EVENT_BYTES };
            entry.event.truncate_middle(max_bytes);
        }
        Ok(json!({"session": page.session.id, "events": entries, "next_cursor": next_cursor}))
    }
}

fn is_shown_in_history(event: &Event) -> bool {
    !matches!(event, Event::Thinking { .. } | Event::Tokens(_) | Event::Conversation { .. })
}

/// Returns the id of the agent's session, and the key of its lease if this process holds the lease.
/// For a local agent that is not run by a worker, this may open a session.
pub async fn current_id_and_lease_key(
    context: &ToolContext<'_>,
) -> Result<(String, Option<String>)> {
    if let Some((app, state)) = context.local {
        if let Some(session) = app.env.var_string(env::SESSION) {
            return Ok((session, None));
        }
        let lease = state.lease(app).await?;
        return Ok((lease.session, Some(lease.key)));
    }

    // A remote agent has a session only if its token was issued for one.
    let Some(session) = context.client.call(WhoAmI).await?.grant.session else {
        return Err(Error::not_found("an agent that connects over HTTP has no session")
            .hint("start the agent through `cyborgy`"));
    };
    Ok((session, None))
}
