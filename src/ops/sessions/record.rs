//! Storing events. A busy server commits those of many sessions at once.

use serde::{Deserialize, Serialize};

use super::table::SessionRows;
use super::txn::SessionTxn;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::Event;
use crate::model::limits;
use crate::model::session::{self, Lease};
use crate::ops::{Op, OpContext};
use crate::store::{BatchedQuery, Store};

/// Stores each event once, however often it is sent, and renews the lease.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordEvents {
    pub lease: Lease,
    /// How many events were sent under this lease before these.
    pub offset: u64,
    pub events: Vec<Event>,
}

impl Op for RecordEvents {
    const NAME: &'static str = "sessions/record";
    const ACCESS: AccessLevel = AccessLevel::Identity;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        session::validate_id(&self.lease.session)?;
        self.events.iter().try_for_each(|event| limits::EVENT_BYTES.check(event.approx_bytes()))?;
        // Checked here, so that no write fails half way in a transaction that others share.
        if self.events.iter().rev().skip(1).any(|event| matches!(event, Event::TurnEnded { .. })) {
            return Err(Error::invalid("an event came after the end of its turn"));
        }
        cx.store.batched(Write { user: cx.user.to_owned(), op: self }).await
    }
}

struct Write {
    user: String,
    op: RecordEvents,
}

impl BatchedQuery for Write {
    type Output = ();

    async fn run_batch(store: &Store, writes: &[Self]) -> Result<Vec<Result<()>>> {
        let mut db = store.write().await?;
        let ids = Vec::from_iter(writes.iter().map(|write| &write.op.lease.session));
        let (rows, now) =
            (SessionRows::read(&mut db, &ids).await?, store.now_micros(&mut db).await?);
        let (mut ledgers, mut outcomes) = (Vec::<SessionTxn>::new(), Vec::new());
        for Self { user, op: RecordEvents { lease, offset: first, events } } in writes {
            let row = match rows.get(user, &lease.session) {
                Ok(row) => row,
                Err(error) => {
                    outcomes.push(Err(error));
                    continue;
                }
            };
            // A request that is repeated may be here beside the first.
            let opened = ledgers.iter().position(|ledger| ledger.session.id == lease.session);
            let index = opened.unwrap_or(ledgers.len());
            if opened.is_none() {
                ledgers.push(SessionTxn::from_row(&mut db, row, now).await?);
            }
            let ledger = &mut ledgers[index];
            outcomes.push(ledger.renew_lease(lease, *first, events.len()).and_then(|stored| {
                events.iter().skip(stored).try_for_each(|event| ledger.record_event(event))
            }));
        }
        SessionTxn::commit_all(&mut ledgers, db, store, Vec::new()).await?;
        Ok(outcomes)
    }
}
