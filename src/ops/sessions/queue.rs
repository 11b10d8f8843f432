//! The operations that list and withdraw the prompts which wait behind a session's current turn.

use serde::{Deserialize, Serialize};

use super::control::open_worker_session;
use super::events::EventRow;
use super::txn::QueuedTask;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::SessionId;
use crate::model::session::StoredEvent;
use crate::ops::{Op, OpContext};
use crate::store::decode_json;

/// The number of queued prompts that are listed.
const MAX_LISTED_PROMPTS: i64 = 100;

/// Returns the `Prompt` event of each turn that has not ended and has not been withdrawn, in order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListOpenPrompts {
    pub session: SessionId,
}

impl Op for ListOpenPrompts {
    const NAME: &'static str = "sessions/open-prompts";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<StoredEvent>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<StoredEvent>> {
        let mut db = cx.store.read().await?;
        let (_, turns) = super::table::get(&mut db, cx.user, &self.session).await?;
        let sql = "SELECT task FROM turns WHERE session = $1 AND number > $2 AND task IS NOT NULL
                   ORDER BY number LIMIT $3";
        let query = sqlx::query_scalar(sql)
            .bind(&self.session)
            .bind(i64::from(turns.last_ended_or_stopped()));
        let tasks: Vec<String> = query.bind(MAX_LISTED_PROMPTS).fetch_all(&mut *db).await?;
        let mut prompts = Vec::new();
        for json in tasks {
            let task: QueuedTask = decode_json(&json, "a queued turn")?;
            let Some(number) = task.event_number.filter(|_| !task.is_withdrawn) else { continue };
            let query = sqlx::query_as("SELECT * FROM events WHERE session = $1 AND number = $2");
            let row: EventRow =
                query.bind(&self.session).bind(number.cast_signed()).fetch_one(&mut *db).await?;
            prompts.push(row.into_stored_event()?);
        }
        Ok(prompts)
    }
}

/// Withdraws one prompt that no agent has been given yet. The turns after it still run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WithdrawTurn {
    pub session: SessionId,
    pub turn: u32,
}

impl Op for WithdrawTurn {
    const NAME: &'static str = "sessions/withdraw";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        let mut txn = open_worker_session(&mut db, cx, &self.session).await?;
        if !(1..=txn.turns.sent_count()).contains(&self.turn) {
            return Err(Error::not_found(format!("the session has no turn {}", self.turn)));
        }
        let has_started = txn.turns.current().is_none_or(|current| {
            self.turn < current || (self.turn == current && txn.turns.is_leased())
        });
        if has_started {
            return Err(Error::conflict("that prompt is no longer queued")
                .hint("if the agent is working on it, stop the session"));
        }
        txn.withdraw_turn(&mut db, self.turn).await?;
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}
