//! Changes a session inside a write transaction. This is the only code that numbers events and ends
//! turns.
//!
//! A lease is the exclusive, expiring right to write a turn's events. Its holder is the process
//! that runs the turn. A topic is a name, such as a session's id, on which long polls wait to be
//! woken.

use serde::{Deserialize, Serialize};

use super::assignment::{Assignment, current_assignment};
use super::maintenance_table::{self, MaintenanceKind, MaintenanceTask};
use super::settings_change::SettingsChange;
use super::table::{self, Snapshot};
use crate::error::{Error, Result};
use crate::model::approval::Reply;
use crate::model::event::{Event, TurnOutcome};
use crate::model::ids::{LeaseKey, SessionId, TurnId, WorkerId};
use crate::model::mask::Secrets;
use crate::model::session::{
    Lease, Session, SessionKind, SessionSettings, SessionStatus, StoredEvent,
};
use crate::model::time::UnixMicros;
use crate::model::turns::TurnQueue;
use crate::ops::OpContext;
use crate::ops::notify::outbox;
use crate::store::{Db, Store, Transaction, bulk_query, decode_json};

/// A session that has been read in a write transaction. Changes to it and its new events are kept
/// in memory until [`Self::commit`] or [`Self::commit_all`] writes them.
pub struct SessionTxn {
    /// The time at which the session was opened, by the store's clock.
    pub now: UnixMicros,
    owner: String,
    pub session: Session,
    pub turns: TurnQueue,
    /// The topics whose listeners are woken after the commit. The commit itself adds the topics of
    /// the session and its worker, if something has changed for them.
    pub wake_topics: Vec<String>,
    unsaved_events: Vec<StoredEvent>,
    /// The turns that have ended, and whose stored prompts ([`QueuedTask`]) have not been cleared
    /// yet.
    ended_turns: Vec<u32>,
    /// The result of [`current_assignment`] when the session was opened.
    initial_assignment: Option<(WorkerId, Assignment)>,
    /// The id of the session's worker when the session was opened.
    initial_worker_id: Option<WorkerId>,
    /// The session as it was read, so that only what has changed is written.
    snapshot: Snapshot,
}

/// The JSON in the `task` column of a turn that has not ended.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QueuedTask {
    /// The prompt as it was typed, with no secret masked.
    pub prompt: String,
    /// The number of the turn's `Prompt` event.
    pub event_number: Option<u64>,
    /// Whether the user has taken the prompt back. The turn then ends as soon as it is the next.
    pub is_withdrawn: bool,
}

impl SessionTxn {
    /// Opens one of the user's sessions. If its lease has expired, that turn is ended first.
    pub async fn open(db: &mut Db, cx: &OpContext<'_>, id: &SessionId) -> Result<Self> {
        let row = table::get(db, cx.user, id).await?;
        let now = cx.store.now_micros(db).await?;
        Self::from_row(db, cx.store, cx.user, row, now, None).await
    }

    /// Opens a session as [`Self::open`] does, but only for a caller with full access, the holder of
    /// its lease, or that holder's agent. For any other caller, the session is not found.
    pub async fn open_authorized(
        db: &mut Db,
        cx: &OpContext<'_>,
        id: &SessionId,
        lease_key: Option<&LeaseKey>,
    ) -> Result<Self> {
        let row = table::get(db, cx.user, id).await?;
        let now = cx.store.now_micros(db).await?;
        let lease_key = cx.lease_key(lease_key);
        let txn = Self::from_row(db, cx.store, cx.user, row, now, lease_key).await?;
        let holds_lease = lease_key.is_some_and(|key| txn.turns.is_leased_with(key));
        if !cx.has_full_access() && !holds_lease {
            return Err(table::not_found_error(id.as_str()));
        }
        Ok(txn)
    }

    /// Opens a session whose row was read in this same transaction. If its lease has expired, that
    /// turn is ended first. `callers_lease_key` is the key that the caller has shown, if any.
    pub async fn from_row(
        db: &mut Db,
        store: &Store,
        owner: &str,
        (session, turns): (Session, TurnQueue),
        now: UnixMicros,
        callers_lease_key: Option<&LeaseKey>,
    ) -> Result<Self> {
        let initial_assignment = current_assignment(&session, &turns);
        let initial_worker_id = session.settings.worker_id().cloned();
        let snapshot = Snapshot::take(&session, &turns)?;
        let mut txn = Self {
            now,
            owner: owner.to_owned(),
            session,
            turns,
            wake_topics: Vec::new(),
            unsaved_events: Vec::new(),
            ended_turns: Vec::new(),
            initial_assignment,
            initial_worker_id,
            snapshot,
        };
        txn.expire_or_extend_lease(store, callers_lease_key)?;
        txn.advance_past_ended_turns(db).await?;
        Ok(txn)
    }

    /// Ends the turn if its lease has expired, unless the holder is known to be alive, in which
    /// case the lease is extended. If the caller's turn was already ended in this way and no worker
    /// runs the session, the caller continues in a new turn.
    fn expire_or_extend_lease(
        &mut self,
        store: &Store,
        callers_lease_key: Option<&LeaseKey>,
    ) -> Result<()> {
        // A worker that is late may have been replaced. Nobody can replace the process that runs
        // any other kind of session, so that process may always come back.
        let may_come_back = self.session.kind != SessionKind::Worker;
        let returning_key = callers_lease_key.filter(|_| may_come_back);
        // A holder is alive if it is the caller, or if it still has its lock file on a local store.
        if let Some(key) = self.turns.overdue_lease_key(self.now)
            && (store.is_lease_locked(key) || returning_key == Some(key))
        {
            self.turns.extend_lease(self.now);
        }
        self.end_abandoned_turns()?;

        if let Some(key) = returning_key
            && self.turns.continue_after_expiry(key, self.now)
        {
            let text = "the session was unreachable for a while, and is continuing".to_owned();
            self.record_event(&Event::Notice { text })?;
        }
        Ok(())
    }

    /// Fails if the session has a running or queued turn.
    pub fn ensure_not_busy(&self) -> Result<()> {
        if self.turns.current().is_none() {
            return Ok(());
        }
        let hint = match self.session.kind {
            SessionKind::Worker => {
                format!("let it finish, or run `cyborgy sessions stop {}` first", self.session.id)
            }
            SessionKind::Launch | SessionKind::Pipeline => {
                "end it where it was started; if that process was killed, try again in a minute"
                    .to_owned()
            }
        };
        Err(Error::conflict("the session is still running").hint(hint))
    }

    /// Asks the worker that the session had when it was opened to end the session's warm agent,
    /// which is the process kept running between turns.
    pub async fn end_warm_agent(&mut self, db: &mut Db) -> Result<()> {
        let Some(worker_id) = &self.initial_worker_id else { return Ok(()) };
        let id = &self.session.id;
        let task = MaintenanceTask::EndAgent;
        maintenance_table::request(db, &self.owner, id, worker_id, &task, self.now).await?;
        self.wake_topics.push(worker_id.to_string());
        Ok(())
    }

    /// Renews a lease, and fails if it is no longer valid.
    pub fn check_lease(&mut self, lease: &Lease) -> Result<()> {
        // A write of no events only renews the lease.
        let offset = 0;
        let event_count = 0;
        self.renew_lease_and_record_write(lease, offset, event_count)?;
        Ok(())
    }

    /// Inserts a new session with no turns, and opens it. Fails if the id is already taken.
    pub async fn create(
        db: &mut Db,
        cx: &OpContext<'_>,
        id: SessionId,
        kind: SessionKind,
        title: String,
        settings: SessionSettings,
    ) -> Result<Self> {
        let now = cx.store.now_micros(db).await?;
        let session = Session::new(id, kind, title, settings, now.to_timestamp()?);
        let turns = TurnQueue::default();
        let was_inserted = table::insert(db, cx.user, &session, &turns).await?;
        if !was_inserted {
            return Err(Error::conflict("a session has this id already"));
        }
        Self::from_row(db, cx.store, cx.user, (session, turns), now, None).await
    }

    /// Renews a lease for a write of `event_count` events. `offset` is the number of events that
    /// the holder sent before this write. Fails if the lease is no longer valid.
    ///
    /// Returns how many events at the start of this write the session already has.
    pub fn renew_lease_and_record_write(
        &mut self,
        lease: &Lease,
        offset: u64,
        event_count: usize,
    ) -> Result<usize> {
        match self.turns.record_write(&lease.key, offset, event_count as u64, self.now) {
            Some(already_stored) => Ok(already_stored as usize),
            None => Err(Error::conflict(
                "the store refuses this write: the lease on the turn is no longer valid",
            )),
        }
    }

    /// Adds a turn to the queue, and returns its number.
    ///
    /// The agent receives the prompt as it was typed, and the store keeps that text only until the
    /// turn ends. The `Prompt` event, which is kept, has `masked_prompt` instead if one is given.
    pub async fn enqueue_turn(
        &mut self,
        db: &mut Db,
        turn_id: &TurnId,
        prompt: String,
        masked_prompt: Option<String>,
        change: SettingsChange,
    ) -> Result<u32> {
        // The agent is about to work in the worktree again.
        if self.session.settings.has_worktree {
            let kind = MaintenanceKind::Merge;
            if maintenance_table::is_pending(db, &self.session.id, kind, self.now).await? {
                return Err(Error::conflict("the session's work is being merged")
                    .hint("send that again in a moment"));
            }
            maintenance_table::withdraw_awaited_tasks(db, &self.session.id).await?;
        }
        let event_number = Some(self.session.event_count + 1);
        let task = QueuedTask { prompt, event_number, is_withdrawn: false };
        let turn = self.turns.enqueue();
        sqlx::query(
            "INSERT INTO turns (session, number, id, task, change) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(&self.session.id)
        .bind(i64::from(turn))
        .bind(turn_id)
        .bind(serde_json::to_string(&task)?)
        .bind(serde_json::to_string(&change)?)
        .execute(db)
        .await?;

        let text = Secrets::default().masked(&masked_prompt.unwrap_or(task.prompt));
        self.append_event(turn, &Event::Prompt { text })?;
        if self.turns.current() == Some(turn) {
            self.begin_turn(change);
        }
        Ok(turn)
    }

    /// Ends the current turn, whose prompt has been withdrawn.
    pub(super) fn end_withdrawn_turn(&mut self, turn: u32) -> Result<()> {
        // The session's state is still that of the last turn which ran.
        let outcome = self.session.outcome.take();
        self.append_event(turn, &Event::TurnEnded { outcome: TurnOutcome::Cancelled })?;
        self.session.outcome = outcome;
        if !self.turns.is_stopped() {
            self.turns.withdrawn_count = self.turns.withdrawn_count.saturating_sub(1);
        }
        self.turns.end_turn();
        self.ended_turns.push(turn);
        Ok(())
    }

    /// Allows the waiting requests that the user has allowed for the rest of the session.
    pub fn apply_standing_approvals(&mut self) -> Result<()> {
        if self.session.standing_approvals.is_empty() || self.turns.is_stopped() {
            return Ok(());
        }
        for request in self.session.approvals.clone() {
            let standing = self.session.standing_approval_for(&request);
            if let Some(standing) =
                standing.filter(|one| self.session.standing_approvals.contains(one))
            {
                let always = Some(standing.name);
                let reply = Reply::default();
                self.record_event(&Event::Decision {
                    id: request.id,
                    is_allowed: true,
                    reply,
                    always,
                })?;
            }
        }
        Ok(())
    }

    /// Adds a turn that was taken elsewhere, and has ended. No turn may be running or queued.
    pub fn add_ended_turn(&mut self, events: &[Event], outcome: TurnOutcome) -> Result<()> {
        let turn = self.turns.enqueue();
        for event in events.iter().chain([&Event::TurnEnded { outcome }]) {
            self.append_event(turn, event)?;
        }
        self.turns.end_turn();
        Ok(())
    }

    /// Applies the settings change of the turn that has just become the current one. The previous
    /// settings are saved, so that cancelling the turn can restore them.
    fn begin_turn(&mut self, change: SettingsChange) {
        let previous_settings = self.session.settings.clone();
        change.apply(&mut self.session.settings);
        let has_changed = previous_settings != self.session.settings;
        self.session.settings_before_turn = has_changed.then(|| Box::new(previous_settings));
    }

    /// Returns the settings that the session will have once all its queued turns have run.
    pub async fn settings_after_queued_turns(&self, db: &mut Db) -> Result<SessionSettings> {
        // The current turn's change is already applied, and a stopped turn's change never will be.
        // With no current turn, nothing is queued.
        let current_turn = self.turns.current().unwrap_or(u32::MAX);
        let last_skipped_turn = current_turn.max(self.turns.last_ended_or_stopped());
        let queued_changes: Vec<String> = sqlx::query_scalar(
            "SELECT change FROM turns WHERE session = $1 AND number > $2 ORDER BY number",
        )
        .bind(&self.session.id)
        .bind(i64::from(last_skipped_turn))
        .fetch_all(db)
        .await?;

        // If the current turn is being cancelled, its change is about to be undone.
        let mut settings = match self.session.settings_before_turn.as_deref() {
            Some(previous_settings) if self.turns.is_stopped() => previous_settings.clone(),
            _ => self.session.settings.clone(),
        };
        for change_json in queued_changes {
            let change: SettingsChange = decode_json(&change_json, "a queued turn's settings")?;
            change.apply(&mut settings);
        }
        Ok(settings)
    }

    /// Adds an event to the running turn. An [`Event::TurnEnded`] also ends that turn.
    pub fn record_event(&mut self, event: &Event) -> Result<()> {
        let turn = match self.turns.current() {
            Some(turn) if self.turns.is_leased() => turn,
            _ => return Err(Error::invalid("an event came after the end of its turn")),
        };
        self.append_event(turn, event)?;
        if let Event::ApprovalRequest { .. } = event {
            self.apply_standing_approvals()?;
        }
        if let Event::TurnEnded { outcome } = event {
            self.turns.end_turn();
            // The queued prompts were written on the assumption that this one would succeed.
            if *outcome != TurnOutcome::Completed {
                self.turns.pause_unless_stopped();
            }
            self.ended_turns.push(turn);
            self.end_abandoned_turns()?;
        }
        Ok(())
    }

    /// Ends the turns that no lease holder will end: a turn whose lease has expired, and turns that
    /// were stopped before they were claimed.
    pub fn end_abandoned_turns(&mut self) -> Result<()> {
        while let Some((turn, outcome)) = self.turns.expire_next(self.now) {
            self.append_event(turn, &Event::TurnEnded { outcome })?;
            self.ended_turns.push(turn);
        }
        if self.session.kind == SessionKind::Worker {
            // A late worker may have been replaced, so it must not continue under its old lease.
            self.turns.expired_lease = None;
        }
        Ok(())
    }

    /// Commits this one session as [`Self::commit_all`] does, and returns its new state.
    pub async fn commit(self, db: Transaction, store: &Store) -> Result<Session> {
        let mut txns = [self];
        let extra_wake_topics = Vec::new();
        Self::commit_all(&mut txns, db, store, extra_wake_topics).await?;
        let [txn] = txns;
        Ok(txn.session)
    }

    /// Writes the sessions and their new events, and commits the transaction. Then wakes the
    /// readers and workers for which something has changed, and the listeners on `wake_topics`.
    pub async fn commit_all(
        txns: &mut [Self],
        mut db: Transaction,
        store: &Store,
        mut wake_topics: Vec<String>,
    ) -> Result<()> {
        for txn in txns.iter_mut() {
            txn.advance_past_ended_turns(&mut db).await?;
            if txn.session.settings.worker_id() != txn.initial_worker_id.as_ref() {
                txn.end_warm_agent(&mut db).await?;
            }
            let previous_status = txn.session.status;
            // Only the user ends a hold, and they were told when it began.
            let was_held = txn.session.held_turns > 0;
            txn.update_derived_fields()?;
            if !was_held
                && outbox::add_if_noteworthy(&mut db, previous_status, &txn.session, txn.now)
                    .await?
            {
                wake_topics.push(outbox::TOPIC.to_owned());
            }
            txn.add_wake_topics_for_changes();
            wake_topics.append(&mut txn.wake_topics);
        }
        insert_events(&mut db, txns).await?;
        let changes = txns.iter_mut().map(|txn| (&txn.snapshot, &mut txn.session, &txn.turns));
        table::update_all(&mut db, changes.collect()).await?;
        let publish = || txns.iter_mut().for_each(|txn| txn.publish_events(store));
        store.commit_publish_and_wake(db, &wake_topics, publish).await
    }

    /// Hands the events that have been committed to the readers in this process.
    fn publish_events(&mut self, store: &Store) {
        let events = std::mem::take(&mut self.unsaved_events);
        if self.turns.is_leased() {
            store.recent_events.add(&self.owner, &self.session, events);
        } else {
            store.recent_events.remove(&self.session.id);
        }
    }

    /// Recomputes the fields of the session that follow from its turn queue and its new events.
    fn update_derived_fields(&mut self) -> Result<()> {
        if !self.unsaved_events.is_empty() {
            self.session.updated_at = self.now.to_timestamp()?;
        }
        self.session.current_turn = self.turns.current();
        self.session.status = derive_status(&self.session, &self.turns);
        self.session.turn_count = self.turns.sent_count();
        self.session.held_turns = self.turns.paused_count();
        Ok(())
    }

    /// Adds the session's topic if it has new events. If its assignment has changed, also adds the
    /// topics of the worker that had the assignment and of the worker that has it now.
    fn add_wake_topics_for_changes(&mut self) {
        if !self.unsaved_events.is_empty() {
            self.wake_topics.push(self.session.id.to_string());
        }
        let new_assignment = current_assignment(&self.session, &self.turns);
        if new_assignment == self.initial_assignment {
            return;
        }
        if let Some((worker_id, _)) = &self.initial_assignment {
            self.wake_topics.push(worker_id.to_string());
        }
        if let Some((worker_id, _)) = new_assignment {
            self.wake_topics.push(worker_id.into());
        }
    }

    /// Applies an event to the session, gives it the next number, and keeps it for the commit.
    pub(super) fn append_event(&mut self, turn: u32, event: &Event) -> Result<()> {
        self.session.apply_event(event);
        self.unsaved_events.push(StoredEvent {
            number: self.session.event_count,
            turn,
            time: self.now.to_timestamp()?,
            event: event.clone(),
        });
        Ok(())
    }

    /// If any turns have ended, deletes their tasks (which hold the unmasked prompts), and applies
    /// the settings change of the turn that is now the current one.
    async fn advance_past_ended_turns(&mut self, db: &mut Db) -> Result<()> {
        while !self.ended_turns.is_empty() {
            let session_id = &self.session.id;
            for ended_turn in self.ended_turns.drain(..) {
                sqlx::query("UPDATE turns SET task = NULL WHERE session = $1 AND number = $2")
                    .bind(session_id)
                    .bind(i64::from(ended_turn))
                    .execute(&mut *db)
                    .await?;
            }

            // If several turns have ended, all but the first were cancelled before they began, so
            // their changes are never applied.
            let Some(current_turn) = self.turns.current() else { break };
            let sql = "SELECT task, change FROM turns WHERE session = $1 AND number = $2";
            let query = sqlx::query_as(sql).bind(session_id).bind(i64::from(current_turn));
            let row: Option<(Option<String>, String)> = query.fetch_optional(&mut *db).await?;
            let Some((task_json, change_json)) = row else { break };
            let task: QueuedTask =
                decode_json(task_json.as_deref().unwrap_or("{}"), "a queued turn")?;
            if task.is_withdrawn {
                self.end_withdrawn_turn(current_turn)?;
            } else {
                self.begin_turn(decode_json(&change_json, "a queued turn's settings")?);
            }
        }
        Ok(())
    }
}

async fn insert_events(db: &mut Db, txns: &[SessionTxn]) -> Result<()> {
    let mut events = Vec::new();
    for txn in txns {
        for stored in &txn.unsaved_events {
            events.push((txn, stored, serde_json::to_string(&stored.event)?));
        }
    }
    let sql = "INSERT INTO events (session, time, number, turn, event) VALUES (?, ?, ?, ?, ?)";
    bulk_query(db, sql, &events, |query, (txn, event, json)| {
        query
            .bind(&txn.session.id)
            .bind(txn.now)
            .bind(event.number as i64)
            .bind(i64::from(event.turn))
            .bind(json)
    })
    .await?;
    Ok(())
}

fn derive_status(session: &Session, turns: &TurnQueue) -> SessionStatus {
    if turns.current().is_none() {
        return match session.kind {
            SessionKind::Worker => SessionStatus::Idle,
            SessionKind::Launch | SessionKind::Pipeline => SessionStatus::Ended,
        };
    }
    if turns.is_leased() {
        let needs_approval = !session.approvals.is_empty();
        return if needs_approval { SessionStatus::Waiting } else { SessionStatus::Running };
    }
    let has_held_turns = turns.paused_count() > 0;
    if has_held_turns { SessionStatus::Waiting } else { SessionStatus::Queued }
}
