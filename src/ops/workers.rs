//! Workers: they register, say what they offer, and wait for orders. Each is private to its owner.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use tokio::time::Instant;

use super::sessions::table;
pub use super::sessions::txn::Assignment;
use super::sessions::txn::{self, SessionTxn, expire_leases};
use super::{Op, OpContext, timestamp_from_micros};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::session::{self, Session};
use crate::model::turns::TurnQueue;
use crate::model::worker::{Capabilities, Worker, WorkerInfo};
use crate::model::{limits, text};
use crate::store::{BatchedQuery, Db, Store, bulk_query};

pub const LEASE_SECONDS_RANGE: RangeInclusive<u64> = 2..=600;
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// Containers come and go, each a worker of its own.
const REMEMBERED_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// One registration of a worker.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerEpoch {
    pub id: String,
    pub generation: u64,
}

/// Fences the worker's earlier registration, whose turns are then interrupted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RegisterWorker {
    pub info: WorkerInfo,
    pub capabilities: Capabilities,
    /// Minted by the process, so that it does not fence itself if it has to ask again.
    pub instance: String,
    pub lease_seconds: u64,
    pub restart: Option<RestartInfo>,
}

/// A worker that a manager starts again by itself must not take its identity back from a newer one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RestartInfo {
    pub manager: String,
    /// That of the manager's last worker. `None` for its first, which someone has asked for.
    pub generation: Option<u64>,
}

/// The registration that has taken a worker's place.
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
        let Self { info: place, capabilities: facts, instance, lease_seconds, restart: lineage } =
            self;
        let (manager, last) = lineage
            .map_or((instance.clone(), None), |lineage| (lineage.manager, lineage.generation));
        session::validate_id(&place.id)
            .and(session::validate_id(&instance))
            .and(session::validate_id(&manager))?;
        limits::LABEL_BYTES.check(place.name.len() + place.device.len())?;
        limits::PATH_BYTES.check(place.root.len().max(place.home.len()))?;
        let lease = lease_seconds.clamp(*LEASE_SECONDS_RANGE.start(), *LEASE_SECONDS_RANGE.end())
            as i64
            * 1_000_000;

        let mut db = cx.store.write().await?;
        let now = cx.store.now_micros(&mut db).await?;
        let newer = sqlx::query_as(
            "SELECT generation, place FROM workers
             WHERE owner = $1 AND id = $2 AND manager <> $3 AND generation > $4",
        );
        let newer = newer
            .bind(cx.user)
            .bind(&place.id)
            .bind(&manager)
            .bind(last.map_or(i64::MAX, |last| last as i64));
        if let Some((generation, place)) = newer.fetch_optional(&mut *db).await? {
            return ReplacementWorker::of(generation, place).map(Err);
        }
        let generation: i64 = sqlx::query_scalar(
            "INSERT INTO workers (owner, id, generation, instance, lease, seen_at, live_until,
             place, facts, manager)
             VALUES ($1, $2, 1, $3, $4, $5, $6, $7, $8, $9)
             ON CONFLICT (owner, id) DO UPDATE SET
                 generation = workers.generation + CASE workers.instance WHEN $3 THEN 0 ELSE 1 END,
                 instance = $3, lease = $4, seen_at = $5, live_until = $6, place = $7, facts = $8,
                 manager = $9
             RETURNING generation",
        )
        .bind(cx.user)
        .bind(&place.id)
        .bind(instance)
        .bind(lease)
        .bind(now)
        .bind(now + lease)
        .bind(serde_json::to_string(&place)?)
        .bind(facts_json(&facts)?)
        .bind(manager)
        .fetch_one(&mut *db)
        .await?;
        let forget = sqlx::query("DELETE FROM workers WHERE owner = $1 AND seen_at < $2");
        forget
            .bind(cx.user)
            .bind(now - REMEMBERED_FOR.as_micros() as i64)
            .execute(&mut *db)
            .await?;

        // Its earlier registration's leases would lapse in any case. This spares their users the wait.
        let mut orphans = Vec::new();
        for (session, mut turns) in busy_sessions(&mut db, cx, &place.id).await? {
            turns.revoke_lease();
            orphans.push(SessionTxn::from_row(&mut db, (session, turns), now).await?);
        }
        SessionTxn::commit_all(&mut orphans, db, cx.store, vec![place.id.clone()]).await?;
        Ok(Ok(WorkerEpoch { id: place.id, generation: generation as u64 }))
    }
}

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
        self.worker.query(sql, cx).bind(facts_json(&self.capabilities)?).execute(&mut *db).await?;
        Ok(db.commit().await?)
    }
}

/// Says that the worker is gone, so that no session is started on it.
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
        self.worker.query(sql, cx).execute(&mut *db).await?;
        Ok(db.commit().await?)
    }
}

/// Keeps the worker live, and waits until its orders differ from those that it has.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PollAssignments {
    pub worker: WorkerEpoch,
    /// The [`digest`] of those.
    pub known_digest: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PollResponse {
    /// All of them, not just what has changed, so that a lost answer loses nothing.
    Assignments(Vec<Assignment>),
    Fenced(ReplacementWorker),
    /// The store has no such registration, as after a restore.
    Unknown,
}

impl Op for PollAssignments {
    const NAME: &'static str = "workers/await-orders";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = PollResponse;

    fn max_wait(&self) -> Duration {
        LONGEST_WAIT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<PollResponse> {
        let (started, id) = (Instant::now(), &self.worker.id);
        session::validate_id(id)?;
        let mut listener = cx.store.listen(id).await?;
        expire_leases(cx).await?;
        let mut is_first = true;
        loop {
            let mut db = cx.store.read().await?;
            let query = sqlx::query_as(
                "SELECT generation, lease, live_until, place FROM workers
                 WHERE owner = $1 AND id = $2",
            );
            let row: Option<(i64, i64, i64, String)> =
                query.bind(cx.user).bind(id).fetch_optional(&mut *db).await?;
            let Some((generation, lease, live_until, place)) =
                row.filter(|row| row.0 as u64 >= self.worker.generation)
            else {
                return Ok(PollResponse::Unknown);
            };
            if generation as u64 > self.worker.generation {
                return ReplacementWorker::of(generation, place).map(PollResponse::Fenced);
            }
            let (orders, now) =
                (orders(&mut db, cx, id).await?, cx.store.now_micros(&mut db).await?);
            drop(db);

            // Only a request shows that the worker is there. One that waits may have outlived it.
            if std::mem::take(&mut is_first) && live_until - now < lease * 3 / 4 {
                let (owner, worker) = (cx.user.to_owned(), self.worker.clone());
                cx.store.batched(Pulse { owner, worker, time: now }).await?;
            }
            let until = started + LONGEST_WAIT.min(Duration::from_micros(lease as u64 / 3));
            // If a wake-up was lost, the worker's next request finds the news.
            if assignments_digest(&orders)? != self.known_digest
                || !listener.wait_with_jitter(until).await
            {
                return Ok(PollResponse::Assignments(orders));
            }
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListWorkers;

impl Op for ListWorkers {
    const NAME: &'static str = "workers/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<Worker>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Worker>> {
        list(&mut *cx.store.read().await?, cx).await
    }
}

pub fn assignments_digest(orders: &[Assignment]) -> Result<String> {
    Ok(text::short_digest([serde_json::to_string(orders)?]))
}

pub(super) async fn list(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Worker>> {
    let now = cx.store.now_micros(db).await?;
    let query = sqlx::query_as("SELECT * FROM workers WHERE owner = $1 ORDER BY id");
    let rows: Vec<Row> = query.bind(cx.user).fetch_all(db).await?;
    rows.into_iter().map(|row| row.into_worker(now)).collect()
}

pub(super) async fn find(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<Option<Worker>> {
    let now = cx.store.now_micros(db).await?;
    let query = sqlx::query_as("SELECT * FROM workers WHERE owner = $1 AND id = $2");
    let row: Option<Row> = query.bind(cx.user).bind(id).fetch_optional(db).await?;
    row.map(|row| row.into_worker(now)).transpose()
}

#[derive(FromRow)]
struct Row {
    generation: i64,
    seen_at: i64,
    live_until: i64,
    place: String,
    facts: String,
}

impl Row {
    fn into_worker(self, now: i64) -> Result<Worker> {
        Ok(Worker {
            info: serde_json::from_str(&self.place)?,
            generation: self.generation as u64,
            is_live: self.live_until > now,
            seen_at: timestamp_from_micros(self.seen_at)?,
            capabilities: serde_json::from_str(&self.facts)?,
        })
    }
}

pub(super) async fn is_live(db: &mut Db, owner: &str, id: &str, now: i64) -> Result<bool> {
    let query =
        sqlx::query("SELECT id FROM workers WHERE owner = $1 AND id = $2 AND live_until > $3");
    Ok(query.bind(owner).bind(id).bind(now).fetch_optional(db).await?.is_some())
}

/// In microseconds. `None` if that registration is not the latest.
pub(super) async fn lease_micros(
    db: &mut Db,
    cx: &OpContext<'_>,
    worker: &WorkerEpoch,
) -> Result<Option<i64>> {
    let sql = "SELECT lease FROM workers WHERE owner = $1 AND id = $2 AND generation = $3";
    let row = worker.query(sql, cx).fetch_optional(db).await?;
    row.map(|row| sqlx::Row::try_get(&row, 0)).transpose().map_err(Error::from)
}

/// What has waited longest comes first.
async fn orders(db: &mut Db, cx: &OpContext<'_>, worker: &str) -> Result<Vec<Assignment>> {
    let mut sessions = busy_sessions(db, cx, worker).await?;
    sessions.sort_by_key(|(session, turns)| {
        ((!turns.is_leased()).then_some(session.updated_at), session.id.clone())
    });
    Ok(sessions
        .iter()
        .filter_map(|(session, turns)| txn::current_assignment(session, turns))
        .map(|(_, order)| order)
        .collect())
}

async fn busy_sessions(
    db: &mut Db,
    cx: &OpContext<'_>,
    worker: &str,
) -> Result<Vec<(Session, TurnQueue)>> {
    let sql = "SELECT id, session, turns FROM session_rows WHERE owner = $1 AND busy_worker = $2";
    let rows = sqlx::query(sql).bind(cx.user).bind(worker).fetch_all(db).await?;
    // A damaged session must not keep the worker from the others.
    Ok(rows.iter().filter_map(|row| table::parse(row).ok()).collect())
}

fn facts_json(facts: &Capabilities) -> Result<String> {
    let json = serde_json::to_string(facts)?;
    limits::CONFIG_FILE_BYTES.check(json.len()).map(|()| json)
}

impl ReplacementWorker {
    fn of(generation: i64, place: String) -> Result<Self> {
        Ok(Self {
            name: serde_json::from_str::<WorkerInfo>(&place)?.name,
            generation: generation as u64,
        })
    }
}

impl WorkerEpoch {
    /// Binds the owner, the id and the generation.
    fn query(
        &self,
        sql: &'static str,
        cx: &OpContext<'_>,
    ) -> sqlx::query::Query<'static, sqlx::Any, sqlx::any::AnyArguments> {
        sqlx::query(sql).bind(cx.user).bind(&self.id).bind(self.generation as i64)
    }
}

/// Says that a worker is there. After an outage, a whole fleet does so at once.
struct Pulse {
    owner: String,
    worker: WorkerEpoch,
    time: i64,
}

impl BatchedQuery for Pulse {
    type Output = ();

    async fn run_batch(store: &Store, pulses: &[Self]) -> Result<Vec<Result<()>>> {
        // A request that was under way when the worker signed off does not bring it back.
        let sql = "WITH pulse (owner, id, generation, time) AS (VALUES (?, ?, ?, ?))
                   UPDATE workers AS w SET seen_at = time, live_until = time + lease FROM pulse
                   WHERE w.owner = pulse.owner AND w.id = pulse.id
                   AND w.generation = pulse.generation AND live_until > 0";
        let mut db = store.write().await?;
        bulk_query(&mut db, sql, pulses, |query, Self { owner, worker, time }| {
            query.bind(owner).bind(&worker.id).bind(worker.generation as i64).bind(time)
        })
        .await?;
        db.commit().await?;
        Ok(vec![Ok(()); pulses.len()])
    }
}
