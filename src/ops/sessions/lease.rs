//! The operations that acquire the lease on a turn, and that say where the turn's agent works.
//!
//! A lease is the exclusive, expiring right to write a turn's events. Its holder is the process
//! that runs the turn. A retry here is a client's repeat of a call to the store.

use serde::{Deserialize, Serialize};

use super::table;
use super::txn::{QueuedTask, SessionTxn};
use crate::error::{Error, Result};
use crate::model::access::{self, AccessLevel};
use crate::model::event::Event;
use crate::model::ids::{LeaseKey, SessionId};
use crate::model::session::{self, Lease, Session, SessionKind, SessionSettings};
use crate::model::turns::ClaimResult;
use crate::model::{limits, text};
use crate::ops::worker_table::{self, WorkerEpoch};
use crate::ops::{Op, OpContext};
use crate::store::{Db, decode_json};

/// Acquires the lease on a queued turn for a worker.
///
/// Returns `None` if the turn is not, or is no longer, available to this worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimTurn {
    pub worker: WorkerEpoch,
    /// The number of the turn.
    pub turn: u32,
    /// The lease to acquire. The worker generates its key, so a retry finds the lease already held.
    pub lease: Lease,
}

/// Everything that a worker needs to run a turn that it has claimed.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClaimedTurn {
    pub session: Session,
    pub prompt: String,
    /// The prompt of the session's cybo (a saved persona), as it was when the session started.
    pub persona: Option<String>,
    /// The commit that was checked out at the end of the last turn, if that is known.
    pub previous_head_commit: Option<String>,
}

impl Op for ClaimTurn {
    const NAME: &'static str = "sessions/claim";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<ClaimedTurn>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<ClaimedTurn>> {
        let Self { worker, turn, lease } = self;
        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &lease.session).await?;
        let Some(lease_length) = worker_table::lease_length(&mut db, cx, &worker).await? else {
            return Ok(None);
        };
        let worker_name = match &txn.session.settings.worker {
            Some(assigned_worker) if assigned_worker.id == worker.id => {
                assigned_worker.name.clone()
            }
            _ => return Ok(None),
        };
        // The agent may move `HEAD`, so it is unknown until the turn stores its final diff.
        let previous_head_commit = txn.session.head_commit.take();
        match txn.turns.claim(turn, &lease.key, lease_length, txn.now) {
            Some(ClaimResult::Acquired) => {
                let agent = txn.session.settings.agent.clone();
                txn.record_event(&Event::TurnStarted { agent, worker: worker_name })?;
            }
            // This is a retry, and the first request has recorded the start of the turn.
            Some(ClaimResult::AlreadyHeld) => {}
            None => return Ok(None),
        }

        let (task_json, persona): (String, _) = sqlx::query_as(
            "SELECT turns.task, personas.prompt FROM turns LEFT JOIN personas USING (session)
             WHERE session = $1 AND number = $2",
        )
        .bind(&lease.session)
        .bind(i64::from(turn))
        .fetch_one(&mut *db)
        .await?;
        let QueuedTask { prompt, .. } =
            decode_json(&task_json, format_args!("turn {turn} of session {}", lease.session))?;
        let session = txn.commit(db, cx.store).await?;
        Ok(Some(ClaimedTurn { session, prompt, persona, previous_head_commit }))
    }
}

/// Begins a turn of a session that the caller runs itself, without a worker, and gives the caller
/// the lease on it. The session is created if it does not exist.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenSession {
    /// The secret from which [`SessionId::for_key`] derives the session's id. Knowing only the id
    /// is therefore not enough to take a session over.
    pub session_key: String,
    pub lease_key: LeaseKey,
    pub kind: SessionKind,
    pub title: String,
    pub folder: String,
    /// The session of the agent that has started this one, if an agent did.
    pub parent: Option<SessionId>,
}

impl Op for OpenSession {
    const NAME: &'static str = "sessions/open";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        if self.kind == SessionKind::Worker {
            return Err(Error::invalid("a worker's session begins with `sessions/start`"));
        }
        self.lease_key.require_generated()?;
        limits::LABEL_BYTES.check(self.title.len())?;
        limits::PATH_BYTES.check(self.folder.len())?;
        text::reject_nul(&self.folder)?;

        let id = SessionId::for_key(&self.session_key);
        let mut db = cx.store.write().await?;
        let mut txn = match table::find(&mut db, cx.user, &id).await? {
            // This is a retry of a request that succeeded.
            Some((_, turns)) if turns.is_leased_with(&self.lease_key) => return Ok(()),
            Some((session, mut turns)) if session.kind == self.kind => {
                // The caller is resuming the session, so any earlier run that still has the lease
                // must have been killed.
                turns.revoke_lease();
                let now = cx.store.now_micros(&mut db).await?;
                SessionTxn::from_row(&mut db, cx.store, cx.user, (session, turns), now, None)
                    .await?
            }
            Some(_) | None => self.create_session(&mut db, cx, id).await?,
        };
        txn.session.work_folder = Some(self.folder);
        txn.session.workspace = Some(cx.workspace().to_owned());

        let turn = txn.turns.enqueue();
        txn.turns.claim(turn, &self.lease_key, Lease::DEFAULT_TTL, txn.now);
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}

impl OpenSession {
    async fn create_session(
        &self,
        db: &mut Db,
        cx: &OpContext<'_>,
        id: SessionId,
    ) -> Result<SessionTxn> {
        let settings = SessionSettings {
            agent: cx.caller.agent.clone().unwrap_or_default(),
            folder: self.folder.clone(),
            role: cx.caller.role.clone(),
            ..SessionSettings::default()
        };
        let title = text::one_line(&self.title);
        let mut txn = SessionTxn::create(db, cx, id, self.kind, title, settings).await?;
        txn.session.parent = self.parent.clone();
        Ok(txn)
    }
}

/// Records where a session's agent works, how it is confined there, and which commit its changes
/// are compared with.
#[derive(Clone, Serialize, Deserialize)]
pub struct SetWorkFolder {
    pub lease: Lease,
    pub workspace: String,
    pub folder: String,
    pub base_commit: Option<String>,
    /// The value for [`Session::sandbox_status`].
    #[serde(default)]
    pub sandbox_status: Option<String>,
}

impl SetWorkFolder {
    /// Returns whether the request differs from what `session` already has.
    pub fn would_change(&self, session: &Session) -> bool {
        session.workspace.as_ref() != Some(&self.workspace)
            || session.work_folder.as_ref() != Some(&self.folder)
            || session.base_commit != self.base_commit
            || session.sandbox_status != self.sandbox_status
    }
}

impl Op for SetWorkFolder {
    const NAME: &'static str = "sessions/set-work-folder";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        access::validate_workspace_id(&self.workspace)?;
        limits::PATH_BYTES.check(self.folder.len())?;
        text::reject_nul(&self.folder)?;
        session::validate_commit(self.base_commit.as_deref())?;
        if let Some(status) = &self.sandbox_status {
            limits::COMMAND_BYTES.check(status.len())?;
            text::reject_nul(status)?;
        }

        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &self.lease.session).await?;
        txn.check_lease(&self.lease)?;
        txn.session.work_folder = Some(self.folder);
        txn.session.workspace = Some(self.workspace);
        txn.session.base_commit = self.base_commit;
        txn.session.sandbox_status = self.sandbox_status;
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}
