//! The operations with which workers register, report their capabilities and poll for assignments.
//!
//! A worker is private to its owner. Each registration of a worker has a higher generation than the
//! one before, and fences it: the older one can no longer claim turns or receive assignments.
//!
//! In the `workers` table, the `place` column holds a [`WorkerInfo`] as JSON, and the `facts`
//! column holds [`Capabilities`] as JSON.

mod poll;

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::poll::busy_sessions;
pub use self::poll::{
    PollAssignments, PollResponse, ReplacementWorker, WorkerAssignments, assignments_digest,
};
pub use super::sessions::assignment::Assignment;
use super::sessions::txn::SessionTxn;
pub use super::worker_table::WorkerEpoch;
use super::{Op, OpContext, worker_table};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::InstanceId;
use crate::model::limits;
use crate::model::time::{UnixMicros, duration_to_micros};
use crate::model::worker::{Capabilities, Worker, WorkerInfo};
use crate::store::Db;

/// The lease lengths that a worker may ask for. A length outside this range is clamped to it.
pub const LEASE_SECONDS_RANGE: RangeInclusive<u64> = 2..=600;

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
            txns.push(
                SessionTxn::from_row(&mut db, cx.store, cx.user, (session, turns), now, None)
                    .await?,
            );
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

/// Returns the capabilities as JSON. Fails if the JSON is too large to store.
fn serialize_capabilities(capabilities: &Capabilities) -> Result<String> {
    let json = serde_json::to_string(capabilities)?;
    limits::CONFIG_FILE_BYTES.check(json.len())?;
    Ok(json)
}
