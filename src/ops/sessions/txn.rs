//! A session's row in a write transaction: the only code that numbers events and ends turns.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::table::{SessionRows, find, insert, is_authorized, not_found_error};
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::event::{Event, TurnOutcome};
use crate::model::mask::Secrets;
use crate::model::session::{
    self, Lease, Session, SessionKind, SessionSettings, SessionStatus, TurnTask,
};
use crate::model::turns::TurnQueue;
use crate::model::worker::WorkerInfo;
use crate::ops::{OpContext, timestamp_from_micros};
use crate::store::{Db, Store, Transaction, bulk_query};

pub struct SessionTxn {
    pub now_micros: i64,
    pub session: Session,
    pub turns: TurnQueue,
    /// Others to wake.
    pub wake_topics: Vec<String>,
    /// Each with its number and its turn.
    unsaved: Vec<(u64, u32, String)>,
    /// The turns that have ended, and are yet to be cleared away.
    ended: Vec<u32>,
    /// What its worker was to do when we began.
    order: Option<(String, Assignment)>,
    /// And when its lease was to lapse.
    due_at: Option<i64>,
}

/// What a turn changes of the plan, from that turn on.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PlanChange {
    pub agent: Option<String>,
    /// With the agent that it was meant for, as a fallback may have taken over by then.
    pub model: Option<(String, ModelChoice)>,
    pub worker: Option<WorkerInfo>,
    pub folder: Option<String>,
}

/// All that a worker has to know of a session whose turn runs or waits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub session: String,
    pub turn: u32,
    pub is_claimed: bool,
    pub is_stopped: bool,
    pub decisions: BTreeMap<String, bool>,
}

impl SessionTxn {
    /// Any lease that has lapsed is ended first.
    pub async fn open(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<Self> {
        let row = find(db, cx.user, id).await?.ok_or_else(|| not_found_error(id))?;
        let now = cx.store.now_micros(db).await?;
        Self::from_row(db, row, now).await
    }

    /// For the session's user, its agent, or the holder of this key of its lease.
    pub async fn open_authorized(
        db: &mut Db,
        cx: &OpContext<'_>,
        id: &str,
        key: Option<&str>,
    ) -> Result<Self> {
        let ledger = Self::open(db, cx, id).await?;
        let is_admitted = is_authorized(cx.principal, &ledger.session, &ledger.turns, key);
        is_admitted.then_some(ledger).ok_or_else(|| not_found_error(id))
    }

    /// Opens a row that this transaction has read.
    pub async fn from_row(
        db: &mut Db,
        (session, turns): (Session, TurnQueue),
        now: i64,
    ) -> Result<Self> {
        let (topics, unsaved, ended) = Default::default();
        let (order, due_at) = (current_assignment(&session, &turns), turns.next_expiry());
        let mut ledger = Self {
            now_micros: now,
            session,
            turns,
            wake_topics: topics,
            unsaved,
            ended,
            order,
            due_at,
        };
        ledger.end_abandoned_turns()?;
        ledger.advance(db).await?;
        Ok(ledger)
    }

    pub async fn create(
        db: &mut Db,
        cx: &OpContext<'_>,
        id: String,
        kind: SessionKind,
        title: String,
        plan: SessionSettings,
    ) -> Result<Self> {
        let now = cx.store.now_micros(db).await?;
        let session = Session::new(id, kind, title, plan, timestamp_from_micros(now)?);
        if !insert(db, cx.user, &session, &TurnQueue::default()).await? {
            return Err(Error::conflict("a session has this id already"));
        }
        Self::from_row(db, (session, TurnQueue::default()), now).await
    }

    /// Renews a lease, and answers how many of these `count` events the session has already.
    pub fn renew_lease(&mut self, lease: &Lease, first: u64, count: usize) -> Result<usize> {
        let stored =
            self.turns.record_write(lease.epoch, &lease.key, first, count as u64, self.now_micros);
        stored.map(|stored| stored as usize).ok_or_else(|| {
            Error::conflict(format!(
                "the store refuses this write: the lease on turn {} has passed",
                lease.epoch
            ))
        })
    }

    /// Adds a turn to those that wait, and returns its number. Its agent gets the prompt as it was
    /// typed, which is kept only until the turn ends. The event has the `masked` one.
    pub async fn enqueue_turn(
        &mut self,
        db: &mut Db,
        id: &str,
        task: TurnTask,
        masked: Option<String>,
        change: PlanChange,
    ) -> Result<u32> {
        session::validate_id(id)?;
        let turn = self.turns.enqueue();
        sqlx::query(
            "INSERT INTO turns (session, number, id, task, change) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(&self.session.id)
        .bind(i64::from(turn))
        .bind(id)
        .bind(serde_json::to_string(&task)?)
        .bind(serde_json::to_string(&change)?)
        .execute(db)
        .await?;
        match task {
            TurnTask::Prompt(typed) => {
                let text = Secrets::default().masked(&masked.unwrap_or(typed));
                self.append(turn, &Event::Prompt { text })?
            }
            TurnTask::RemoveWorktree { .. } => self.session.maintenance_turn = Some(turn),
        }
        if self.turns.current() == Some(turn) {
            self.begin_turn(change);
        }
        Ok(turn)
    }

    /// Applies the change of the turn that has become the current one, so that a cancel can undo it.
    fn begin_turn(&mut self, change: PlanChange) {
        let before = self.session.settings.clone();
        change.apply(&mut self.session.settings);
        self.session.settings_before_turn =
            (before != self.session.settings).then(|| Box::new(before));
    }

    /// The plan as it will be once all that waits has run.
    pub async fn plan_after_queued_turns(&self, db: &mut Db) -> Result<SessionSettings> {
        let waiting = sqlx::query_scalar(
            "SELECT change FROM turns WHERE session = $1 AND number > $2 ORDER BY number",
        );
        let current = self.turns.current().unwrap_or(u32::MAX);
        let after = i64::from(current.max(self.turns.last_ended_or_stopped()));
        let changes: Vec<String> = waiting.bind(&self.session.id).bind(after).fetch_all(db).await?;
        let restored =
            self.session.settings_before_turn.as_deref().filter(|_| self.turns.is_stopped());
        let mut plan = restored.unwrap_or(&self.session.settings).clone();
        for change in changes {
            serde_json::from_str::<PlanChange>(&change)?.apply(&mut plan);
        }
        Ok(plan)
    }

    /// Adds an event to the turn that runs, which a `TurnEnded` ends.
    pub fn record_event(&mut self, event: &Event) -> Result<()> {
        let turn = self.turns.current().filter(|_| self.turns.is_leased());
        let turn = turn.ok_or_else(|| Error::invalid("an event came after the end of its turn"))?;
        self.append(turn, event)?;
        if let Event::TurnEnded { outcome } = event {
            self.turns.end_turn();
            if *outcome != TurnOutcome::Completed && self.session.maintenance_turn != Some(turn) {
                self.turns.pause();
            }
            self.ended.push(turn);
            self.end_abandoned_turns()?;
        }
        Ok(())
    }

    /// Ends the turns that nobody else will.
    pub fn end_abandoned_turns(&mut self) -> Result<()> {
        while let Some((turn, outcome)) = self.turns.expire_next(self.now_micros) {
            self.append(turn, &Event::TurnEnded { outcome })?;
            self.ended.push(turn);
        }
        Ok(())
    }

    pub async fn commit(self, db: Transaction, store: &Store) -> Result<Session> {
        let mut ledgers = [self];
        Self::commit_all(&mut ledgers, db, store, Vec::new()).await?;
        let [ledger] = ledgers;
        Ok(ledger.session)
    }

    /// Commits, and wakes the readers and the workers to whom that is news, and `topics`.
    pub async fn commit_all(
        ledgers: &mut [Self],
        mut db: Transaction,
        store: &Store,
        mut topics: Vec<String>,
    ) -> Result<()> {
        let (mut events, mut rows) = (Vec::new(), Vec::new());
        for ledger in ledgers {
            ledger.advance(&mut db).await?;
            let worker = ledger.sum_up()?;
            topics.append(&mut ledger.wake_topics);
            let ledger = &*ledger;
            events.extend(ledger.unsaved.iter().map(|event| (ledger, event)));
            let (session, turns) = (&ledger.session, &ledger.turns);
            let json = (serde_json::to_string(session)?, serde_json::to_string(turns)?);
            rows.push((ledger, json, worker));
        }

        let sql = "INSERT INTO events (session, time, number, turn, event) VALUES (?, ?, ?, ?, ?)";
        bulk_query(&mut db, sql, &events, |query, (ledger, (number, turn, event))| {
            let query = query.bind(&ledger.session.id).bind(ledger.now_micros);
            query.bind(*number as i64).bind(i64::from(*turn)).bind(event)
        })
        .await?;
        // A session that is held is listed whatever its `updated_at`, so that can wait for the lease to move.
        let (steady, moved): (Vec<_>, Vec<_>) =
            rows.into_iter().partition(|(ledger, _, worker)| {
                let is_same_worker =
                    ledger.order.as_ref().map(|(worker, _)| worker) == worker.as_ref();
                ledger.turns.is_leased()
                    && ledger.turns.next_expiry() == ledger.due_at
                    && is_same_worker
            });
        let sql = "WITH new (id, session, turns) AS (VALUES (?, ?, ?))
                   UPDATE sessions SET session = new.session, turns = new.turns
                   FROM new WHERE sessions.id = new.id";
        bulk_query(&mut db, sql, &steady, |query, (ledger, (session, turns), _)| {
            query.bind(&ledger.session.id).bind(session).bind(turns)
        })
        .await?;
        let sql = "WITH new (id, session, turns, busy_worker, due_at,
                   updated_at) AS (VALUES (?, ?, ?, ?, ?, ?))
                   UPDATE sessions SET session = new.session, turns = new.turns,
                       busy_worker = new.busy_worker, due_at = new.due_at,
                       updated_at = new.updated_at
                   FROM new WHERE sessions.id = new.id";
        bulk_query(&mut db, sql, &moved, |query, (ledger, (session, turns), worker)| {
            let query = query.bind(&ledger.session.id).bind(session).bind(turns).bind(worker);
            query.bind(ledger.turns.next_expiry()).bind(ledger.session.updated_at.as_microsecond())
        })
        .await?;
        store.commit_and_wake(db, &topics).await
    }

    /// Brings the session and the topics up to date, and answers the worker that it keeps busy.
    fn sum_up(&mut self) -> Result<Option<String>> {
        let Self { session, turns, wake_topics: topics, order: before, .. } = self;
        let after = current_assignment(session, turns);
        if !self.unsaved.is_empty() {
            session.updated_at = timestamp_from_micros(self.now_micros)?;
            topics.push(session.id.clone());
        }
        if *before != after {
            topics.extend(before.iter().chain(&after).map(|(worker, _)| worker.clone()));
        }
        session.current_turn = turns.current();
        session.status = status(session, turns);
        session.turn_count = turns.sent_count();
        session.held_turns = turns.paused_count();
        Ok(turns.current().and(session.settings.worker_id()).map(str::to_owned))
    }

    fn append(&mut self, turn: u32, event: &Event) -> Result<()> {
        self.session.apply_event(turn, event);
        self.unsaved.push((self.session.event_count, turn, serde_json::to_string(event)?));
        Ok(())
    }

    /// Clears away what the turns that have ended needed, and makes ready for the next.
    async fn advance(&mut self, db: &mut Db) -> Result<()> {
        if self.ended.is_empty() {
            return Ok(());
        }
        let id = &self.session.id;
        for ended in self.ended.drain(..).map(i64::from) {
            let revoke = sqlx::query("UPDATE sessions SET agent_token = NULL WHERE id = $1");
            revoke.bind(id).execute(&mut *db).await?;
            let clear =
                sqlx::query("UPDATE turns SET task = NULL WHERE session = $1 AND number = $2");
            clear.bind(id).bind(ended).execute(&mut *db).await?;
        }
        // The turns in between were cancelled before they began, and change nothing.
        let Some(current) = self.turns.current() else { return Ok(()) };
        let query =
            sqlx::query_scalar("SELECT change FROM turns WHERE session = $1 AND number = $2");
        let change: Option<String> =
            query.bind(id).bind(i64::from(current)).fetch_optional(db).await?;
        if let Some(change) = change {
            self.begin_turn(serde_json::from_str(&change)?);
        }
        Ok(())
    }
}

impl PlanChange {
    pub fn apply(self, plan: &mut SessionSettings) {
        self.agent.iter().for_each(|agent| plan.switch_agent(agent));
        if let Some((_, model)) = self.model.filter(|(agent, _)| *agent == plan.agent) {
            plan.model = model;
        }
        self.folder.into_iter().for_each(|folder| plan.folder = folder);
        plan.worker = self.worker.or(plan.worker.take());
    }
}

/// Ends those of the user's leases that have lapsed. Nothing runs on a timer: whoever looks does this first.
pub async fn expire_leases(cx: &OpContext<'_>) -> Result<()> {
    let lapsed: Vec<String> = {
        let mut db = cx.store.read_pool().acquire().await?;
        let (now, query) = (
            cx.store.now_micros(&mut db).await?,
            "SELECT id FROM sessions WHERE owner = $1 AND due_at <= $2",
        );
        sqlx::query_scalar(query).bind(cx.user).bind(now).fetch_all(&mut *db).await?
    };
    for id in lapsed {
        // On the heap, as thousands of ops wait with this future inside them.
        Box::pin(settle(cx, &id)).await?;
    }
    Ok(())
}

async fn settle(cx: &OpContext<'_>, id: &String) -> Result<()> {
    let mut db = cx.store.write().await?;
    // It may have been removed meanwhile, and one that is damaged must not hold up the rest.
    if let Ok(row) = SessionRows::read(&mut db, &[id]).await?.get(cx.user, id) {
        let now = cx.store.now_micros(&mut db).await?;
        SessionTxn::from_row(&mut db, row, now).await?.commit(db, cx.store).await?;
    }
    Ok(())
}

/// With the worker that it is for.
pub fn current_assignment(session: &Session, turns: &TurnQueue) -> Option<(String, Assignment)> {
    let order = Assignment {
        session: session.id.clone(),
        turn: turns.current().filter(|_| turns.paused_count() == 0)?,
        is_claimed: turns.is_leased(),
        is_stopped: turns.is_stopped(),
        decisions: session.decisions.clone(),
    };
    Some((session.settings.worker_id()?.to_owned(), order))
}

fn status(session: &Session, turns: &TurnQueue) -> SessionStatus {
    match (turns.current(), turns.is_leased()) {
        (Some(_), true) if session.approvals.is_empty() => SessionStatus::Running,
        (Some(_), true) => SessionStatus::Waiting,
        (Some(_), false) if turns.paused_count() > 0 => SessionStatus::Waiting,
        (Some(_), false) => SessionStatus::Queued,
        (None, _) if session.kind == SessionKind::Worker => SessionStatus::Idle,
        (None, _) => SessionStatus::Ended,
    }
}
