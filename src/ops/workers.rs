//! The operations with which workers register, report their capabilities and poll for assignments.
//!
//! A worker is private to its owner. Each registration of a worker has a higher generation than the
//! one before, and fences it: the older one can no longer claim turns or receive assignments.
//!
//! The heartbeat here is a worker's poll, which keeps the worker live for the length of one lease.
//! A lease is the worker's expiring right to run a turn, and is renewed separately.
//!
//! In the `workers` table, the `place` column holds a [`WorkerInfo`] as JSON, and the `facts`
//! column holds [`Capabilities`] as JSON.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub use super::sessions::assignment::Assignment;
use super::sessions::assignment::current_assignment;
use super::sessions::expiry::expire_leases;
use super::sessions::txn::SessionTxn;
use super::sessions::{MaintenanceJob, maintenance_table, table};
pub use super::worker_table::WorkerEpoch;
use super::{Op, OpContext, worker_table};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::{InstanceId, WorkerId};
use crate::model::session::Session;
use crate::model::time::{UnixMicros, duration_from_micros, duration_to_micros};
use crate::model::turns::TurnQueue;
use crate::model::worker::{Capabilities, Worker, WorkerInfo};
use crate::model::{limits, text};
use crate::store::{BatchedQuery, Db, Store, bulk_query, decode_json};

/// The lease lengths that a worker may ask for. A length outside this range is clamped to it.
pub const LEASE_SECONDS_RANGE: RangeInclusive<u64> = 2..=600;
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(20);
/// The minimum number of polls in the length of one lease. Polls are what keeps a worker live, so
/// each has to return well before the lease runs out.
const MIN_POLLS_PER_LEASE: u32 = 3;

/// Registers a worker. This fences the worker's previous registration, and interrupts the turns
/// that it was running.
///
/// Returns the new registration. If the store refuses it, as described at [`RestartInfo`], returns
/// the registration that has replaced this worker.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RegisterWorker {
    pub info: WorkerInfo,
    pub capabilities: Capabilities,
    /// An id that the worker process generates, so that it does not fence itself when it retries.
    pub instance: InstanceId,
    /// How long the worker's leases are valid without being renewed.
    pub lease_seconds: u64,
    /// The manager that started this worker, if there is one.
    pub restart: Option<RestartInfo>,
}

/// What a worker tells the store about the manager that started it.
///
/// A manager is the parent process that restarts a worker automatically. A restarted worker must
/// not take the identity back from a newer registration under another manager, so the store refuses
/// to register it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RestartInfo {
    /// An id that the manager process generates.
    pub manager: InstanceId,
    /// The generation of the manager's previous worker. This is `None` for its first worker, which
    /// a user has asked for, and which therefore always takes over.
    pub generation: Option<u64>,
}

/// The newer registration that has replaced a worker.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplacementWorker {
    pub name: String,
    pub generation: u64,
}

impl Op for RegisterWorker {
    const NAME: &'static str = "workers/register";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Result<WorkerEpoch, ReplacementWorker>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        self.validate()?;
        let mut db = cx.store.write().await?;
        let now = cx.store.now_micros(&mut db).await?;
        if let Some(replacement) = self.find_replacement(&mut db, cx).await? {
            return Ok(Err(replacement));
        }
        let generation = self.upsert(&mut db, cx, now).await?;

        // The leases of the previous registration would expire anyway. Revoking them now spares
        // the user the wait.
        let id = self.info.id;
        let mut txns = Vec::new();
        for (session, mut turns) in busy_sessions(&mut db, cx, &id).await? {
            turns.revoke_lease();
            txns.push(SessionTxn::from_row(&mut db, cx.store, (session, turns), now, None).await?);
        }
        // Waking the worker's topic tells a poll of the previous registration that it is fenced.
        SessionTxn::commit_all(&mut txns, db, cx.store, vec![id.to_string()]).await?;
        Ok(Ok(WorkerEpoch { id, generation }))
    }
}

impl RegisterWorker {
    /// Returns the id of the worker's manager. A worker without one counts as its own manager.
    fn manager_id(&self) -> &InstanceId {
        match &self.restart {
            Some(restart) => &restart.manager,
            None => &self.instance,
        }
    }

    fn validate(&self) -> Result<()> {
        let info = &self.info;
        limits::LABEL_BYTES.check(info.name.len() + info.device.len())?;
        limits::PATH_BYTES.check(info.root.len().max(info.home.len()))
    }

    /// Returns the registration that another manager has made since this manager's previous one,
    /// if there is any.
    async fn find_replacement(
        &self,
        db: &mut Db,
        cx: &OpContext<'_>,
    ) -> Result<Option<ReplacementWorker>> {
        let previous_generation = self.restart.as_ref().and_then(|restart| restart.generation);
        // A worker that is not an automatic restart always takes over, and no generation is above
        // `i64::MAX`.
        let yields_above = previous_generation.map_or(i64::MAX, |generation| generation as i64);
        let row: Option<(i64, String)> = sqlx::query_as(
            "SELECT generation, place FROM workers
             WHERE owner = $1 AND id = $2 AND manager <> $3 AND generation > $4",
        )
        .bind(cx.user)
        .bind(&self.info.id)
        .bind(self.manager_id())
        .bind(yields_above)
        .fetch_optional(db)
        .await?;
        let Some((generation, info_json)) = row else { return Ok(None) };
        Ok(Some(ReplacementWorker::from_columns(generation, &info_json)?))
    }

    /// Inserts or updates the worker's row, and returns its generation. The generation goes up by
    /// one, unless the same process has made the current registration.
    async fn upsert(&self, db: &mut Db, cx: &OpContext<'_>, now: UnixMicros) -> Result<u64> {
        let lease_seconds =
            self.lease_seconds.clamp(*LEASE_SECONDS_RANGE.start(), *LEASE_SECONDS_RANGE.end());
        let lease_length = Duration::from_secs(lease_seconds);
        let generation: i64 = sqlx::query_scalar(
            "INSERT INTO workers (
                 owner, id, generation, instance, lease, seen_at, live_until, place, facts, manager
             )
             VALUES ($1, $2, 1, $3, $4, $5, $6, $7, $8, $9)
             ON CONFLICT (owner, id) DO UPDATE SET
                 generation = workers.generation + CASE workers.instance WHEN $3 THEN 0 ELSE 1 END,
                 instance = $3, lease = $4, seen_at = $5, live_until = $6, place = $7, facts = $8,
                 manager = $9
             RETURNING generation",
        )
        .bind(cx.user)
        .bind(&self.info.id)
        .bind(&self.instance)
        .bind(duration_to_micros(lease_length))
        .bind(now)
        .bind(now + lease_length)
        .bind(serde_json::to_string(&self.info)?)
        .bind(serialize_capabilities(&self.capabilities)?)
        .bind(self.manager_id())
        .fetch_one(db)
        .await?;
        Ok(generation as u64)
    }
}

/// Replaces the stored capabilities of a worker. Does nothing if the registration is fenced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UpdateCapabilities {
    pub worker: WorkerEpoch,
    pub capabilities: Capabilities,
}

impl Op for UpdateCapabilities {
    const NAME: &'static str = "workers/describe";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let sql = "UPDATE workers SET facts = $4 WHERE owner = $1 AND id = $2 AND generation = $3";
        let mut db = cx.store.write().await?;
        let capabilities_json = serialize_capabilities(&self.capabilities)?;
        self.worker.bind_query(sql, cx).bind(capabilities_json).execute(&mut *db).await?;
        db.commit().await?;
        Ok(())
    }
}

/// Marks a worker as offline, so that no new session is started on it. Does nothing if the
/// registration is fenced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MarkWorkerOffline {
    pub worker: WorkerEpoch,
}

impl Op for MarkWorkerOffline {
    const NAME: &'static str = "workers/sign-off";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let sql =
            "UPDATE workers SET live_until = 0 WHERE owner = $1 AND id = $2 AND generation = $3";
        let mut db = cx.store.write().await?;
        self.worker.bind_query(sql, cx).execute(&mut *db).await?;
        db.commit().await?;
        Ok(())
    }
}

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
    type Output = PollResponse;

    fn max_wait(&self) -> Duration {
        LONG_POLL_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<PollResponse> {
        let started = Instant::now();
        let worker_id = &self.worker.id;
        let mut listener = cx.store.listen(worker_id.as_str()).await?;
        expire_leases(cx).await?;

        let mut is_first_pass = true;
        loop {
            let mut db = cx.store.read().await?;
            let row: Option<(i64, i64, UnixMicros, String)> = sqlx::query_as(
                "SELECT generation, lease, live_until, place FROM workers
                 WHERE owner = $1 AND id = $2",
            )
            .bind(cx.user)
            .bind(worker_id)
            .fetch_optional(&mut *db)
            .await?;
            let Some((stored_generation, lease_micros, live_until, info_json)) = row else {
                return Ok(PollResponse::Unknown);
            };
            let lease_length = duration_from_micros(lease_micros);
            if self.worker.generation > stored_generation as u64 {
                return Ok(PollResponse::Unknown);
            }
            if self.worker.generation < stored_generation as u64 {
                let replacement = ReplacementWorker::from_columns(stored_generation, &info_json)?;
                return Ok(PollResponse::Fenced(replacement));
            }
            let now = cx.store.now_micros(&mut db).await?;
            let assignments = WorkerAssignments {
                turns: list_assignments(&mut db, cx, worker_id).await?,
                maintenance: maintenance_table::list_for_worker(&mut db, cx.user, worker_id, now)
                    .await?,
            };
            drop(db);

            // Only the arrival of a request shows that the worker is alive. On a later pass, the
            // worker may have died while its request was waiting.
            if is_first_pass && should_record_heartbeat(live_until, lease_length, now) {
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

/// Takes a worker that is not running off the list. It is listed again if it is started again.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveWorker {
    /// The worker's id or name. All stopped workers with that name are removed.
    pub worker: String,
}

impl Op for RemoveWorker {
    const NAME: &'static str = "workers/remove";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        let mut workers = worker_table::list(&mut db, cx).await?;
        workers.retain(|worker| {
            [worker.info.id.as_str(), &worker.info.name].contains(&self.worker.as_str())
        });
        if workers.is_empty() {
            return Err(Error::not_found(format!("you have no worker `{}`", self.worker))
                .hint("run `cyborgy worker list`"));
        }
        workers.retain(|worker| !worker.is_live);
        if workers.is_empty() {
            return Err(Error::conflict("that worker is running")
                .hint("run `cyborgy worker stop` there first"));
        }
        for worker in &workers {
            let delete = sqlx::query("DELETE FROM workers WHERE owner = $1 AND id = $2");
            delete.bind(cx.user).bind(&worker.info.id).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    }
}

/// Lists the user's workers, including those that are offline.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListWorkers;

impl Op for ListWorkers {
    const NAME: &'static str = "workers/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<Worker>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Worker>> {
        let mut db = cx.store.read().await?;
        worker_table::list(&mut db, cx).await
    }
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
async fn busy_sessions(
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

/// Returns the capabilities as JSON. Fails if the JSON is too large to store.
fn serialize_capabilities(capabilities: &Capabilities) -> Result<String> {
    let json = serde_json::to_string(capabilities)?;
    limits::CONFIG_FILE_BYTES.check(json.len())?;
    Ok(json)
}

impl ReplacementWorker {
    fn from_columns(generation: i64, info_json: &str) -> Result<Self> {
        let info: WorkerInfo = decode_json(info_json, "a worker's description")?;
        Ok(Self { name: info.name, generation: generation as u64 })
    }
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
