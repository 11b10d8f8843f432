//! What the holder of a lease does: it takes one, and lets its agent in.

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

/// Answers `None` if the turn is not, or no longer, this worker's to take.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimTurn {
    pub worker: WorkerEpoch,
    pub lease: Lease,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ClaimedTurn {
    pub session: Session,
    pub task: TurnTask,
    pub persona: Option<String>,
}

impl Op for ClaimTurn {
    const NAME: &'static str = "sessions/claim";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<ClaimedTurn>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<ClaimedTurn>> {
        let Self { worker, lease: Lease { session: id, epoch, key } } = self;
        let mut db = cx.store.write().await?;
        let mut ledger = SessionTxn::open(&mut db, cx, &id).await?;
        let length = workers::lease_micros(&mut db, cx, &worker).await?;
        let place = ledger.session.settings.worker.clone().filter(|place| place.id == worker.id);
        let Some((length, place)) = length.zip(place) else { return Ok(None) };
        let Some(claimed) = ledger.turns.claim(epoch, &key, length, ledger.now_micros) else {
            return Ok(None);
        };
        if claimed == ClaimResult::Acquired {
            let agent = ledger.session.settings.agent.clone();
            ledger.record_event(&Event::TurnStarted { agent, worker: place.name })?;
        }
        let query = sqlx::query_as(
            "SELECT task, prompt FROM turns LEFT JOIN personas USING (session)
             WHERE session = $1 AND number = $2",
        );
        let (task, persona): (String, _) =
            query.bind(&id).bind(i64::from(epoch)).fetch_one(&mut *db).await?;
        let task = serde_json::from_str(&task)?;
        Ok(Some(ClaimedTurn { task, persona, session: ledger.commit(db, cx.store).await? }))
    }
}

/// Begins a session that the caller runs by itself, in one turn.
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
        limits::LABEL_BYTES.check(title.len()).and(limits::PATH_BYTES.check(folder.len()))?;
        let mut db = cx.store.write().await?;
        if table::find(&mut db, cx.user, &lease.session)
            .await?
            .is_some_and(|(_, turns)| turns.is_leased_with(&lease.key))
        {
            return Ok(());
        }
        let agent = cx.caller.agent.clone().unwrap_or_default();
        let plan = SessionSettings {
            agent,
            folder: folder.clone(),
            role: cx.caller.role.clone(),
            ..SessionSettings::default()
        };
        let mut ledger =
            SessionTxn::create(&mut db, cx, lease.session, kind, text::one_line(&title), plan)
                .await?;
        (ledger.session.work_folder, ledger.session.workspace) =
            (Some(folder), Some(cx.workspace().to_owned()));
        let turn = ledger.turns.enqueue();
        ledger.turns.claim(
            turn,
            &lease.key,
            Lease::DEFAULT_TTL.as_micros() as i64,
            ledger.now_micros,
        );
        ledger.commit(db, cx.store).await.map(drop)
    }
}

/// Notes where the agent works, and answers a token for it that lasts as long as the lease.
#[derive(Clone, Serialize, Deserialize)]
pub struct IssueAgentToken {
    pub lease: Lease,
    pub workspace: String,
    pub folder: String,
    /// That of an agent which has stayed since the last turn, to be good again.
    pub token: Option<String>,
}

impl Op for IssueAgentToken {
    const NAME: &'static str = "sessions/admit-agent";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = String;

    async fn run(self, cx: &OpContext<'_>) -> Result<String> {
        access::validate_workspace_id(&self.workspace)
            .and(limits::PATH_BYTES.check(self.folder.len()))?;
        let secret = self.token.map_or_else(accounts::new_secret, Ok)?;
        let mut db = cx.store.write().await?;
        let mut ledger = SessionTxn::open(&mut db, cx, &self.lease.session).await?;
        ledger.renew_lease(&self.lease, 0, 0)?;
        (ledger.session.work_folder, ledger.session.workspace) =
            (Some(self.folder), Some(self.workspace));
        let update = sqlx::query("UPDATE sessions SET agent_token = $2 WHERE id = $1");
        update
            .bind(&self.lease.session)
            .bind(accounts::hash_secret(&secret))
            .execute(&mut *db)
            .await?;
        ledger.commit(db, cx.store).await.map(|_| secret)
    }
}

/// The agent that holds `secret`, while its turn runs.
pub async fn authenticate_agent(store: &Store, secret: &str) -> Result<Option<Principal>> {
    let (mut db, digest) = (store.read_pool().acquire().await?, accounts::hash_secret(secret));
    let query = sqlx::query_as(
        "SELECT owner, session FROM sessions JOIN users ON name = owner
         WHERE agent_token = $1 AND due_at > $2 AND removed_at IS NULL",
    );
    let now = store.now_micros(&mut db).await?;
    let found: Option<(String, String)> =
        query.bind(&digest).bind(now).fetch_optional(&mut *db).await?;
    let Some((user, session)) = found else { return Ok(None) };
    let Session { id, workspace, settings: plan, .. } = serde_json::from_str(&session)?;
    let grant = TokenGrant { is_full: false, workspace, role: plan.role, session: Some(id) };
    Ok(Some(Principal { user, is_owner: false, token: Some(accounts::token_id(&digest)), grant }))
}
