//! Stores the events of a running turn.
//!
//! They are sent by the process that runs the turn, which holds the turn's lease: the exclusive,
//! expiring right to write its events. Each request renews the lease, so it is also the lease's
//! heartbeat. A retry here is the holder's repeat of an upload of events.
//!
//! A busy server commits the events of many sessions in one transaction.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::table::SessionRows;
use super::txn::SessionTxn;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::Event;
use crate::model::limits;
use crate::model::session::Lease;
use crate::ops::{Op, OpContext};
use crate::store::{BatchedQuery, Store};

/// Appends events to the running turn, and renews its lease. Each event is stored once, however
/// often the request is retried. Returns whether the user has stopped the turn.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordEvents {
    pub lease: Lease,
    /// The number of events that were sent under this lease before this request.
    pub offset: u64,
    pub events: Vec<Event>,
}

impl Op for RecordEvents {
    const NAME: &'static str = "sessions/record";
    const ACCESS: AccessLevel = AccessLevel::Authenticated;
    const IS_FREQUENT: bool = true;
    type Output = bool;

    async fn run(self, cx: &OpContext<'_>) -> Result<bool> {
        for event in &self.events {
            if let Event::Unknown(unknown) = event {
                let message = format!("the server cannot read an event of type `{}`", unknown.kind);
                return Err(Error::invalid(message).hint("use the same release as the server"));
            }
            limits::EVENT_BYTES.check(event.approx_bytes())?;
        }
        // This is checked up front, so that no request fails halfway through the transaction that
        // it shares with others.
        if let Some((_, all_but_last)) = self.events.split_last()
            && all_but_last.iter().any(|event| matches!(event, Event::TurnEnded { .. }))
        {
            return Err(Error::invalid("an event came after the end of its turn"));
        }
        cx.store.batched(EventWrite { user: cx.user.to_owned(), request: self }).await
    }
}

impl RecordEvents {
    /// Renews the lease, and records those of the events that the session does not have yet.
    fn apply(&self, txn: &mut SessionTxn) -> Result<bool> {
        let already_stored =
            txn.renew_lease_and_record_write(&self.lease, self.offset, self.events.len())?;
        for event in self.events.iter().skip(already_stored) {
            txn.record_event(event)?;
        }
        Ok(txn.turns.is_stopped())
    }
}

/// One user's request to store events, as part of a batch.
struct EventWrite {
    user: String,
    request: RecordEvents,
}

impl BatchedQuery for EventWrite {
    type Output = bool;

    async fn run_batch(store: &Store, writes: &[Self]) -> Result<Vec<Result<bool>>> {
        let mut db = store.write().await?;
        let session_ids: Vec<_> = writes.iter().map(|write| &write.request.lease.session).collect();
        let rows = SessionRows::read_through(&store.session_cache, &mut db, &session_ids).await?;
        let now = store.now_micros(&mut db).await?;

        // There is one `SessionTxn` for each session, and all of them share the one database
        // transaction `db`. There is one outcome for each write, in order.
        let mut txns: Vec<SessionTxn> = Vec::with_capacity(writes.len());
        let mut txn_indexes = HashMap::new();
        let mut outcomes = Vec::new();
        for Self { user, request } in writes {
            let session_id = &request.lease.session;
            let row = match rows.get(user, session_id) {
                Ok(row) => row,
                Err(error) => {
                    outcomes.push(Err(error));
                    continue;
                }
            };
            // A retry can land in the same batch as the original request, and has to see the
            // original's changes. So each session is opened only once, and `row` is unused if the
            // session is already open.
            let index = *txn_indexes.entry(session_id).or_insert(txns.len());
            if index == txns.len() {
                let lease_key = Some(&request.lease.key);
                txns.push(SessionTxn::from_row(&mut db, store, user, row, now, lease_key).await?);
            }
            outcomes.push(request.apply(&mut txns[index]));
        }
        let extra_wake_topics = Vec::new();
        SessionTxn::commit_all(&mut txns, db, store, extra_wake_topics).await?;
        for txn in txns {
            store.session_cache.insert(txn.session, txn.turns);
        }
        Ok(outcomes)
    }
}
