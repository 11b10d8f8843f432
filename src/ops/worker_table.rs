//! Looks up workers and their registrations in the `workers` table.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, Row};
use sqlx_macros::FromRow;

use super::OpContext;
use crate::error::Result;
use crate::model::ids::WorkerId;
use crate::model::time::{UnixMicros, duration_from_micros};
use crate::model::worker::Worker;
use crate::store::{Db, decode_json};

/// The identity of one registration of a worker.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerEpoch {
    pub id: WorkerId,
    /// The number of this registration among those of the worker, counted from 1.
    pub generation: u64,
}

impl WorkerEpoch {
    /// Returns `sql` as a query with `$1` bound to the owner, `$2` to the worker's id, and `$3` to
    /// the generation.
    pub(super) fn bind_query(
        &self,
        sql: &'static str,
        cx: &OpContext<'_>,
    ) -> Query<'static, Any, AnyArguments> {
        sqlx::query(sql).bind(cx.user).bind(&self.id).bind(self.generation as i64)
    }
}

/// The columns of the `workers` table that make up a [`Worker`].
#[derive(FromRow)]
struct WorkerRow {
    generation: i64,
    seen_at: UnixMicros,
    live_until: UnixMicros,
    /// The worker's [`WorkerInfo`] as JSON.
    place: String,
    /// The worker's [`Capabilities`] as JSON.
    facts: String,
}

impl WorkerRow {
    fn into_worker(self, now: UnixMicros) -> Result<Worker> {
        Ok(Worker {
            info: decode_json(&self.place, "a worker's description")?,
            generation: self.generation as u64,
            is_live: self.live_until > now,
            seen_at: self.seen_at.to_timestamp()?,
            capabilities: decode_json(&self.facts, "a worker's capabilities")?,
        })
    }
}

/// Returns all of the user's workers, ordered by id.
pub async fn list(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Worker>> {
    let now = cx.store.now_micros(db).await?;
    let sql = "SELECT * FROM workers WHERE owner = $1 ORDER BY id";
    let rows: Vec<WorkerRow> = sqlx::query_as(sql).bind(cx.user).fetch_all(db).await?;
    rows.into_iter().map(|row| row.into_worker(now)).collect()
}

/// Returns the user's worker with this id, whether or not it is live.
pub async fn find(db: &mut Db, cx: &OpContext<'_>, id: &WorkerId) -> Result<Option<Worker>> {
    let now = cx.store.now_micros(db).await?;
    let sql = "SELECT * FROM workers WHERE owner = $1 AND id = $2";
    let row: Option<WorkerRow> =
        sqlx::query_as(sql).bind(cx.user).bind(id).fetch_optional(db).await?;
    row.map(|row| row.into_worker(now)).transpose()
}

/// Returns whether the owner has a worker with this id that is live at the time `now`.
pub async fn is_live(db: &mut Db, owner: &str, id: &WorkerId, now: UnixMicros) -> Result<bool> {
    let sql = "SELECT id FROM workers WHERE owner = $1 AND id = $2 AND live_until > $3";
    let row = sqlx::query(sql).bind(owner).bind(id).bind(now).fetch_optional(db).await?;
    Ok(row.is_some())
}

/// Returns how long the worker's lease on a turn (its right to run that turn) is valid without
/// renewal. Returns `None` if this registration is not the worker's current one.
pub async fn lease_length(
    db: &mut Db,
    cx: &OpContext<'_>,
    worker: &WorkerEpoch,
) -> Result<Option<Duration>> {
    let sql = "SELECT lease FROM workers WHERE owner = $1 AND id = $2 AND generation = $3";
    let Some(row) = worker.bind_query(sql, cx).fetch_optional(db).await? else { return Ok(None) };
    Ok(Some(duration_from_micros(row.try_get("lease")?)))
}
