//! The operations that acquire the lease on a turn, and that give the turn's agent a token.

use serde::{Deserialize, Serialize};

use super::table;
use super::txn::SessionTxn;
use crate::error::{Error, Result};
use crate::model::access::{self, AccessLevel, Principal, TokenGrant};
use crate::model::event::Event;
use crate::model::session::{Lease, Session, SessionKind, SessionSettings, TurnTask};
use crate::model::turns::ClaimResult;
use crate::model::{limits, text};
use crate::ops::workers::{self, WorkerEpoch};
use crate::ops::{Op, OpContext, accounts};
use crate::store::Store;

/// Acquires the lease on a queued turn for a worker.
///
/// Returns `None` if the turn is not, or is no longer, available to this worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimTurn {
    pub worker: WorkerEpoch,
    /// The lease to acquire. The worker generates its key, so a retry finds the lease already held.
    pub lease: Lease,
}

/// Everything that a worker needs to run a turn that it has claimed.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClaimedTurn {
    pub session: Session,
    pub task: TurnTask,
    /// The prompt of the session's cybo, as it was when the session started.
    pub persona: Option<String>,
}

impl Op for ClaimTurn {
    const NAME: &'static str = "sessions/claim";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<ClaimedTurn>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<ClaimedTurn>> {
        let Self { worker, lease } = self;
        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &lease.session).await?;
        let Some(lease_micros) = workers::lease_micros(&mut db, cx, &worker).await? else {
            return Ok(None);
        };
        let worker_name = match &txn.session.settings.worker {
            Some(assigned_worker) if assigned_worker.id == worker.id => {
                assigned_worker.name.clone()
            }
            _ => return Ok(None),
        };
        let claim = txn.turns.claim(lease.epoch, &lease.key, lease_micros, txn.now_micros);
        match claim {
            Some(ClaimResult::Acquired) => {
                let agent = txn.session.settings.agent.clone();
                txn.record_event(&Event::TurnStarted { agent, worker: worker_name })?;
            }
            // This is a retry, and the first request has recorded the start of the turn.
            Some(ClaimResult::AlreadyHeld) => {}
            None => return Ok(None),
        }

        let (task_json, persona): (String, Option<String>) = sqlx::query_as(
            "SELECT task, prompt FROM turns LEFT JOIN personas USING (session)
             WHERE session = $1 AND number = $2",
        )
        .bind(&lease.session)
        .bind(i64::from(lease.epoch))
        .fetch_one(&mut *db)
        .await?;
        let task = serde_json::from_str(&task_json)?;
        let session = txn.commit(db, cx.store).await?;
        Ok(Some(ClaimedTurn { session, task, persona }))
    }
}

/// Creates a session that the caller runs itself, without a worker. The session has a single turn,
/// and the caller holds the lease on it.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenSession {
    pub lease: Lease,
    pub kind: SessionKind,
    pub title: String,
    pub folder: String,
}

impl Op for OpenSession {
    const NAME: &'static str = "sessions/open";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let Self { lease, kind, title, folder } = self;
        if kind == SessionKind::Worker {
            return Err(Error::invalid("a worker's session begins with `sessions/start`"));
        }
        limits::LABEL_BYTES.check(title.len())?;
        limits::PATH_BYTES.check(folder.len())?;

        let mut db = cx.store.write().await?;
        if let Some((_, turns)) = table::find(&mut db, cx.user, &lease.session).await?
            && turns.is_leased_with(&lease.key)
        {
            // This is a retry of a request that succeeded.
            return Ok(());
        }

        let settings = SessionSettings {
            agent: cx.caller.agent.clone().unwrap_or_default(),
            folder: folder.clone(),
            role: cx.caller.role.clone(),
            ..SessionSettings::default()
        };
        let title = text::one_line(&title);
        let mut txn = SessionTxn::create(&mut db, cx, lease.session, kind, title, settings).await?;
        txn.session.work_folder = Some(folder);
        txn.session.workspace = Some(cx.workspace().to_owned());

        let turn = txn.turns.enqueue();
        let lease_micros = Lease::DEFAULT_TTL.as_micros() as i64;
        txn.turns.claim(turn, &lease.key, lease_micros, txn.now_micros);
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}

/// Records the workspace and the folder in which a session's agent works. Returns a token for the
/// agent, which is valid for as long as the lease.
#[derive(Clone, Serialize, Deserialize)]
pub struct IssueAgentToken {
    pub lease: Lease,
    pub workspace: String,
    pub folder: String,
    /// The token of an agent process that is still running from the previous turn. If set, this
    /// token becomes valid again and no new one is generated.
    pub token: Option<String>,
}

impl Op for IssueAgentToken {
    const NAME: &'static str = "sessions/admit-agent";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = String;

    async fn run(self, cx: &OpContext<'_>) -> Result<String> {
        access::validate_workspace_id(&self.workspace)?;
        limits::PATH_BYTES.check(self.folder.len())?;
        let token = match self.token {
            Some(token) => token,
            None => accounts::new_secret()?,
        };

        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &self.lease.session).await?;
        // Renewing with no events checks that the caller still holds the lease.
        txn.renew_lease(&self.lease, 0, 0)?;
        txn.session.work_folder = Some(self.folder);
        txn.session.workspace = Some(self.workspace);
        sqlx::query("UPDATE sessions SET agent_token = $2 WHERE id = $1")
            .bind(&self.lease.session)
            .bind(accounts::hash_secret(&token))
            .execute(&mut *db)
            .await?;
        txn.commit(db, cx.store).await?;
        Ok(token)
    }
}

/// Returns the principal of the agent whose token is `secret`. Returns `None` if there is no such
/// token, if the agent's turn is no longer running, or if the session's user has been removed.
pub async fn authenticate_agent(store: &Store, secret: &str) -> Result<Option<Principal>> {
    let mut db = store.read_pool().acquire().await?;
    let digest = accounts::hash_secret(secret);
    let now = store.now_micros(&mut db).await?;
    let row: Option<(String, String)> = sqlx::query_as(
        "SELECT owner, session FROM sessions JOIN users ON name = owner
         WHERE agent_token = $1 AND due_at > $2 AND removed_at IS NULL",
    )
    .bind(&digest)
    .bind(now)
    .fetch_optional(&mut *db)
    .await?;
    let Some((user, session_json)) = row else { return Ok(None) };

    let Session { id, workspace, settings, .. } = serde_json::from_str(&session_json)?;
    let grant = TokenGrant { is_full: false, workspace, role: settings.role, session: Some(id) };
    Ok(Some(Principal { user, is_owner: false, token: Some(accounts::token_id(&digest)), grant }))
}
