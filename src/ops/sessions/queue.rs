//! The operations that list and withdraw the prompts which wait behind a session's current turn.

use serde::{Deserialize, Serialize};

use super::control::open_worker_session;
use super::events::EventRow;
use super::settings_change::SettingsChange;
use super::txn::{QueuedTask, SessionTxn};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::Event;
use crate::model::ids::SessionId;
use crate::model::session::StoredEvent;
use crate::ops::{Op, OpContext};
use crate::store::{Db, decode_json};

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
        let sql =
            "SELECT number, task FROM turns WHERE session = $1 AND number > $2 AND task IS NOT NULL
                   ORDER BY number LIMIT $3";
        let query =
            sqlx::query_as(sql).bind(&self.session).bind(i64::from(turns.last_ended_or_stopped()));
        let tasks: Vec<(i64, String)> = query.bind(MAX_LISTED_PROMPTS).fetch_all(&mut *db).await?;
        let mut prompts = Vec::new();
        for (turn, json) in tasks {
            let task: QueuedTask = decode_json(&json, "a queued turn")?;
            if task.is_withdrawn {
                continue;
            }
            let number = prompt_event_number(&mut db, &self.session, turn as u32, &task).await?;
            let query = sqlx::query_as("SELECT * FROM events WHERE session = $1 AND number = $2");
            let row: EventRow = query.bind(&self.session).bind(number).fetch_one(&mut *db).await?;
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
        withdraw(&mut db, &mut txn, self.turn).await?;
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}

/// Takes back a turn that has not been claimed, and erases its prompt, so that no agent finds that in
/// the session's history. Does nothing if the turn is withdrawn already.
async fn withdraw(db: &mut Db, txn: &mut SessionTxn, turn: u32) -> Result<()> {
    let id = &txn.session.id;
    let query = sqlx::query_scalar("SELECT task FROM turns WHERE session = $1 AND number = $2");
    let json: String = query.bind(id).bind(i64::from(turn)).fetch_one(&mut *db).await?;
    let task: QueuedTask = decode_json(&json, "a queued turn")?;
    if task.is_withdrawn {
        return Ok(());
    }

    let placeholder = Event::Notice { text: "a prompt was queued here".to_owned() };
    sqlx::query("UPDATE events SET event = $3 WHERE session = $1 AND number = $2")
        .bind(id)
        .bind(prompt_event_number(db, id, turn, &task).await?)
        .bind(serde_json::to_string(&placeholder)?)
        .execute(&mut *db)
        .await?;
    let withdrawn_task = QueuedTask { is_withdrawn: true, ..QueuedTask::default() };
    sqlx::query("UPDATE turns SET task = $3, change = $4 WHERE session = $1 AND number = $2")
        .bind(id)
        .bind(i64::from(turn))
        .bind(serde_json::to_string(&withdrawn_task)?)
        .bind(serde_json::to_string(&SettingsChange::default())?)
        .execute(db)
        .await?;

    let text = format!("the prompt of turn {turn} was withdrawn");
    txn.append_event(turn, &Event::Notice { text })?;
    if turn > txn.turns.stopped_through {
        txn.turns.withdrawn_count += 1;
    }
    if txn.turns.current() == Some(turn) {
        txn.end_withdrawn_turn(turn)?;
    }
    Ok(())
}

/// Returns the number of a queued turn's `Prompt` event. A task from store format 1 lacks it.
async fn prompt_event_number(
    db: &mut Db,
    session: &SessionId,
    turn: u32,
    task: &QueuedTask,
) -> Result<i64> {
    if let Some(number) = task.event_number {
        return Ok(number.cast_signed());
    }
    let sql = "SELECT min(number) FROM events WHERE session = $1 AND turn = $2";
    Ok(sqlx::query_scalar(sql).bind(session).bind(i64::from(turn)).fetch_one(db).await?)
}
