//! Keeps the events that this process has just committed, so that their readers need no query.
//!
//! It keeps no prompts, which are the only events that can change. It may lack what another process
//! has added since, so an entry is used only for a moment.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::model::event::Event;
use crate::model::ids::SessionId;
use crate::model::session::{Session, StoredEvent};

/// The time for which an entry is used. It is the longest that a reader may be late for an event
/// which another process has added.
const TIME_TO_LIVE: Duration = Duration::from_millis(250);
/// The number of events that are kept of one session, and the size of the largest.
const MAX_EVENTS: usize = 16;
const MAX_EVENT_BYTES: usize = 4096;
/// The time between two removals of the expired entries.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct RecentEvents(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    entries: HashMap<SessionId, Entry>,
    swept_at: Option<Instant>,
}

/// The last events of a session with a running turn. They have no gaps.
#[derive(Debug)]
struct Entry {
    owner: String,
    revision: u64,
    event_count: u64,
    events: VecDeque<StoredEvent>,
    expires_at: Instant,
}

/// All the events that a session has after a reader's cursor. There may be none.
pub struct RecentPage {
    pub events: Vec<StoredEvent>,
    pub event_count: u64,
    /// The time from which the database has to be asked instead.
    pub expires_at: Instant,
}

impl RecentEvents {
    /// Adds the `events` that were committed with `session`, which has a running turn.
    pub fn add(&self, owner: &str, session: &Session, events: Vec<StoredEvent>) {
        let now = Instant::now();
        let mut state = self.lock();
        if state.swept_at.is_none_or(|swept_at| now >= swept_at + SWEEP_INTERVAL) {
            state.entries.retain(|_, entry| entry.expires_at > now);
            state.swept_at = Some(now);
        }

        let count_before = session.event_count - events.len() as u64;
        let previous = state.entries.remove(&session.id);
        let continued = previous.filter(|entry| entry.event_count == count_before);
        let mut kept_events = continued.map(|entry| entry.events).unwrap_or_default();
        for event in events {
            if kept_events.len() == MAX_EVENTS {
                kept_events.pop_front();
            }
            // A prompt is erased if its user withdraws it.
            let is_prompt = matches!(event.event, Event::Prompt { .. });
            if is_prompt || event.event.approx_bytes() > MAX_EVENT_BYTES {
                kept_events.clear();
            } else {
                kept_events.push_back(event);
            }
        }
        let entry = Entry {
            owner: owner.to_owned(),
            revision: session.revision,
            event_count: session.event_count,
            events: kept_events,
            expires_at: now + TIME_TO_LIVE,
        };
        state.entries.insert(session.id.clone(), entry);
    }

    pub fn remove(&self, id: &SessionId) {
        self.lock().entries.remove(id);
    }

    /// Returns the events after the number `after`, if they are all here and the reader has the
    /// session's current `revision`.
    pub fn page(
        &self,
        owner: &str,
        id: &SessionId,
        revision: u64,
        after: u64,
    ) -> Option<RecentPage> {
        let state = self.lock();
        let entry = state.entries.get(id)?;
        if entry.owner != owner || entry.revision != revision || entry.expires_at <= Instant::now()
        {
            return None;
        }
        let unread_count = usize::try_from(entry.event_count.checked_sub(after)?).ok()?;
        let first_unread = entry.events.len().checked_sub(unread_count)?;
        Some(RecentPage {
            events: entry.events.range(first_unread..).cloned().collect(),
            event_count: entry.event_count,
            expires_at: entry.expires_at,
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
