//! The long poll with which a worker waits for its assignments.
//!
//! A poll is also the heartbeat that keeps the worker live for the length of one lease. A lease is
//! the worker's expiring right to run a turn, and is renewed separately.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use sqlx_macros::FromRow;
use tokio::time::Instant;

use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::ids::WorkerId;
use crate::model::session::Session;
use crate::model::text;
use crate::model::time::{UnixMicros, duration_from_micros};
use crate::model::turns::TurnQueue;
use crate::model::worker::WorkerInfo;
use crate::ops::sessions::assignment::{Assignment, current_assignment};
use crate::ops::sessions::expiry::expire_leases;
use crate::ops::sessions::{MaintenanceJob, maintenance_table, table};
use crate::ops::worker_table::WorkerEpoch;
use crate::ops::{Op, OpContext};
use crate::store::{BatchedQuery, Db, Store, bulk_query, decode_json};

const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(20);
/// The minimum number of polls in the length of one lease. Polls are what keeps a worker live, so
/// each has to return well before the lease runs out.
const MIN_POLLS_PER_LEASE: u32 = 3;

/// Waits until a worker's assignments differ from those that it already has, or until the poll
/// times out. The request also serves as the heartbeat that keeps the worker live.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PollAssignments {
    pub worker: WorkerEpoch,
    /// The [`assignments_digest`] of the assignments that the worker already has.
    pub known_digest: String,
}

/// All that a worker has to do.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WorkerAssignments {
    pub turns: Vec<Assignment>,
    pub maintenance: Vec<MaintenanceJob>,
}

/// The result of [`PollAssignments`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PollResponse {
    /// All of the worker's assignments. Sending only the changes would lose them whenever a
    /// response is lost.
    Assignments(WorkerAssignments),
    /// A newer registration has replaced this one.
    Fenced(ReplacementWorker),
    /// The store has no such registration, for example because it was restored from a backup.
    Unknown,
}

impl Op for PollAssignments {
    const NAME: &'static str = "workers/poll";
    const ACCESS: AccessLevel = AccessLevel::Account;
    const IS_FREQUENT: bool = true;
    type Output = PollResponse;

    fn max_wait(&self) -> Duration {
        LONG_POLL_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<PollResponse> {
        let started = Instant::now();
        let worker_id = &self.worker.id;
        let mut listener = cx.store.listen(worker_id.as_str()).await?;

        let mut is_first_pass = true;
        loop {
            let query = StatusQuery { owner: cx.user.to_owned(), worker_id: worker_id.clone() };
            let Some((status, now)) = cx.store.batched(query).await? else {
                return Ok(PollResponse::Unknown);
            };
            if self.worker.generation > status.generation as u64 {
                return Ok(PollResponse::Unknown);
            }
            if self.worker.generation < status.generation as u64 {
                let replacement =
                    ReplacementWorker::from_columns(status.generation, &status.place)?;
                return Ok(PollResponse::Fenced(replacement));
            }

            // Boxing keeps this future small, as thousands of them may be waiting.
            if status.next_expiry.is_some_and(|expiry| expiry <= now) {
                Box::pin(expire_leases(cx)).await?;
            }
            let mut assignments = WorkerAssignments::default();
            if status.work_count > 0 {
                assignments = Box::pin(read_assignments(cx, worker_id, now)).await?;
            }

            // Only the arrival of a request shows that the worker is alive. On a later pass, the
            // worker may have died while its request was waiting.
            let lease_length = duration_from_micros(status.lease);
            if is_first_pass && should_record_heartbeat(status.live_until, lease_length, now) {
                let heartbeat =
                    Heartbeat { owner: cx.user.to_owned(), worker: self.worker.clone(), time: now };
                cx.store.batched(heartbeat).await?;
            }
            is_first_pass = false;

            if assignments_digest(&assignments)? != self.known_digest {
                return Ok(PollResponse::Assignments(assignments));
            }
            let max_poll_time = lease_length / MIN_POLLS_PER_LEASE;
            let deadline = started + LONG_POLL_TIMEOUT.min(max_poll_time);
            let was_woken = listener.wait_with_jitter(deadline).await;
            if !was_woken {
                // The assignments are not read again. If a wake-up was lost, the worker's next
                // request finds the change.
                return Ok(PollResponse::Assignments(assignments));
            }
        }
    }
}

/// Returns whether more than a quarter of a lease has passed since the worker was last recorded as
/// live. Until then, a poll needs no write.
fn should_record_heartbeat(
    live_until: UnixMicros,
    lease_length: Duration,
    now: UnixMicros,
) -> bool {
    let time_left = live_until.saturating_duration_since(now);
    time_left < lease_length * 3 / 4
}

/// The newer registration that has replaced a worker.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplacementWorker {
    pub name: String,
    pub generation: u64,
}

impl ReplacementWorker {
    pub(super) fn from_columns(generation: i64, info_json: &str) -> Result<Self> {
        let info: WorkerInfo = decode_json(info_json, "a worker's description")?;
        Ok(Self { name: info.name, generation: generation as u64 })
    }
}

/// A query for the status of one worker. It is all that the poll of an idle worker needs.
struct StatusQuery {
    owner: String,
    worker_id: WorkerId,
}

#[derive(FromRow)]
struct Status {
    /// The position of the query in its batch.
    query_index: i64,
    generation: i64,
    lease: i64,
    live_until: UnixMicros,
    place: String,
    /// The number of the worker's busy sessions and unfinished maintenance tasks.
    work_count: i64,
    /// The earliest time at which a lease of its owner's expires.
    next_expiry: Option<UnixMicros>,
}

impl BatchedQuery for StatusQuery {
    /// The status and the store's time, if there is such a worker.
    type Output = Option<(Status, UnixMicros)>;

    async fn run_batch(store: &Store, queries: &[Self]) -> Result<Vec<Result<Self::Output>>> {
        let sql = "WITH wanted (query_index, wanted_owner, wanted_id) AS (VALUES (?, ?, ?))
                   SELECT query_index, generation, lease, live_until, place,
                       (SELECT count(*) FROM sessions
                        WHERE sessions.owner = wanted_owner AND busy_worker = wanted_id)
                       + (SELECT count(*) FROM maintenance
                          WHERE maintenance.owner = wanted_owner AND worker = wanted_id
                              AND result IS NULL) AS work_count,
                       (SELECT min(due_at) FROM sessions
                        WHERE sessions.owner = wanted_owner AND due_at IS NOT NULL) AS next_expiry
                   FROM wanted CROSS JOIN workers WHERE owner = wanted_owner AND id = wanted_id";
        let mut db = store.read_pool().acquire().await?;
        let numbered_queries = Vec::from_iter((0_i64..).zip(queries));
        let rows = bulk_query(&mut db, sql, &numbered_queries, |sql, (index, query)| {
            sql.bind(index).bind(&query.owner).bind(&query.worker_id)
        });
        let rows = rows.await?;
        let now = store.now_micros(&mut db).await?;

        let mut results = Vec::from_iter(queries.iter().map(|_| Ok(None)));
        for row in rows {
            let status = Status::from_row(&row)?;
            let index = status.query_index as usize;
            results[index] = Ok(Some((status, now)));
        }
        Ok(results)
    }
}

async fn read_assignments(
    cx: &OpContext<'_>,
    worker_id: &WorkerId,
    now: UnixMicros,
) -> Result<WorkerAssignments> {
    let mut db = cx.store.read().await?;
    Ok(WorkerAssignments {
        turns: list_assignments(&mut db, cx, worker_id).await?,
        maintenance: maintenance_table::list_for_worker(&mut db, cx.user, worker_id, now).await?,
    })
}

/// Returns a digest of the assignments, with which a worker says which ones it already has.
pub fn assignments_digest(assignments: &WorkerAssignments) -> Result<String> {
    let json = serde_json::to_string(assignments)?;
    Ok(text::short_digest([json]))
}

/// Returns a worker's assignments: first the running turns, then the queued turns, starting with
/// the one that has waited longest.
async fn list_assignments(
    db: &mut Db,
    cx: &OpContext<'_>,
    worker_id: &WorkerId,
) -> Result<Vec<Assignment>> {
    let mut sessions = busy_sessions(db, cx, worker_id).await?;
    sessions.sort_by_key(|(session, turns)| {
        // `None` sorts before `Some`, which puts the running turns first.
        let queued_since = if turns.is_leased() { None } else { Some(session.updated_at) };
        (queued_since, session.id.clone())
    });
    let assignments = sessions
        .iter()
        .filter_map(|(session, turns)| current_assignment(session, turns))
        .map(|(_worker_id, assignment)| assignment)
        .collect();
    Ok(assignments)
}

/// Returns the sessions that have a running or queued turn on this worker.
pub(super) async fn busy_sessions(
    db: &mut Db,
    cx: &OpContext<'_>,
    worker_id: &WorkerId,
) -> Result<Vec<(Session, TurnQueue)>> {
    let sql = "SELECT id FROM sessions WHERE owner = $1 AND busy_worker = $2";
    let ids = sqlx::query_scalar(sql).bind(cx.user).bind(worker_id).fetch_all(&mut *db).await?;
    let rows = table::get_many(db, cx.user, &ids).await?;
    // A damaged session is skipped, so that it does not keep the worker from running the others.
    Ok(rows.into_iter().flatten().collect())
}

/// A write that records that a worker is alive. Heartbeats are batched, because after an outage a
/// whole fleet of workers sends them at once.
struct Heartbeat {
    owner: String,
    worker: WorkerEpoch,
    /// When the worker was seen, by the store's clock.
    time: UnixMicros,
}

impl BatchedQuery for Heartbeat {
    type Output = ();

    async fn run_batch(store: &Store, heartbeats: &[Self]) -> Result<Vec<Result<()>>> {
        // `MarkWorkerOffline` sets `live_until` to 0. The last condition keeps a poll that was
        // already under way from making that worker live again.
        let sql = "WITH heartbeat (owner, id, generation, time) AS (VALUES (?, ?, ?, ?))
                   UPDATE workers AS worker SET seen_at = time, live_until = time + lease
                   FROM heartbeat
                   WHERE worker.owner = heartbeat.owner AND worker.id = heartbeat.id
                       AND worker.generation = heartbeat.generation AND live_until > 0";
        let mut db = store.write().await?;
        bulk_query(&mut db, sql, heartbeats, |query, Self { owner, worker, time }| {
            query.bind(owner).bind(&worker.id).bind(worker.generation as i64).bind(time)
        })
        .await?;
        db.commit().await?;
        Ok(vec![Ok(()); heartbeats.len()])
    }
}
