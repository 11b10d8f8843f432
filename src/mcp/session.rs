//! Tracks the session that an agent works in, and defines the tool that reads its history.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Tool, ToolContext, ToolEffect};
use crate::error::{Error, Result};
use crate::model::event::Event;
use crate::model::ids::{LeaseKey, SessionId};
use crate::model::tool_names;
use crate::ops::sessions::ReadEvents;
use crate::sys::env;

/// The size of a page of history. It is small, so that most of the model's context stays free for
/// other work.
const MAX_PAGE_BYTES: usize = 24_000;
/// The size to which a prompt or a reply in the history is truncated.
const MAX_MESSAGE_BYTES: usize = 3 * MAX_PAGE_BYTES;
/// The size to which any other event in the history, such as a tool result, is truncated.
const MAX_OTHER_EVENT_BYTES: usize = 4_000;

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
            known_revision: None,
        };
        let known_session = None;
        let page = context.client.call(request).await?.into_page(known_session)?;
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
    !matches!(
        event,
        Event::Thinking { .. } | Event::Tokens(_) | Event::Conversation { .. } | Event::Unknown(_)
    )
}

/// Returns the id of the agent's session, and the key of the session's lease (the right to write
/// its events) if this process holds the lease. Opens a session for a local agent that has none
/// yet.
pub async fn current_id_and_lease_key(
    context: &ToolContext<'_>,
) -> Result<(SessionId, Option<LeaseKey>)> {
    let Some((app, state)) = context.local else {
        return Err(Error::not_found("an agent that connects over HTTP has no session")
            .hint("start the agent through `cyborgy`"));
    };
    // The `session::Runner` that started the agent holds the lease on this session. It adds the
    // lease's key to each store operation that it forwards for the agent.
    if let Some(session) = app.env.var_string(env::SESSION) {
        return Ok((session.parse()?, None));
    }
    let lease = state.lease(app).await?;
    Ok((lease.session, Some(lease.key)))
}
