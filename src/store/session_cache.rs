//! Remembers the sessions whose events this process has just stored.
//!
//! Reading a session's whole row costs more than all the rest of storing an event. An entry may be
//! out of date, so whoever takes one has to compare it with the stored row's version first.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::model::ids::SessionId;
use crate::model::session::Session;
use crate::model::turns::TurnQueue;

/// The number of entries at which the cache is emptied. A turn that ends on another replica, or by
/// the expiry of its lease, leaves its entry behind.
const MAX_ENTRIES: usize = 4096;

/// The sessions with a running turn, each as this process last committed it.
#[derive(Debug, Default)]
pub struct SessionCache(Mutex<HashMap<SessionId, (Session, TurnQueue)>>);

impl SessionCache {
    /// Removes and returns a session's entry. A transaction that fails thus leaves nothing behind.
    pub fn take(&self, id: &SessionId) -> Option<(Session, TurnQueue)> {
        self.lock().remove(id)
    }

    /// Remembers a session that has been committed, if it has a running turn.
    pub fn insert(&self, session: Session, turns: TurnQueue) {
        if !turns.is_leased() {
            return;
        }
        let mut entries = self.lock();
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(session.id.clone(), (session, turns));
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<SessionId, (Session, TurnQueue)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
