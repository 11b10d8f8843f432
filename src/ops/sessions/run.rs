//! What the holder of a lease does: it takes one, and lets its agent in.

use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::table;
use crate::error::{Error, Result};
use crate::model::access::{self, Access, Grant, Principal};
use crate::model::event::Event;
use crate::model::session::{Kind, Lease, Plan, Session, Task};
use crate::model::turns::Claimed;
use crate::model::{limits, text};
use crate::ops::workers::{self, Badge};
use crate::ops::{Context, Op, accounts};
use crate::store::Store;

/// Answers `None` if the turn is not, or no longer, this worker's to take.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimTurn {
    pub worker: Badge,
    pub lease: Lease,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub session: Session,
    pub task: Task,
    pub persona: Option<String>,
}

impl Op for ClaimTurn {
    const NAME: &'static str = "sessions/claim";
    const ACCESS: Access = Access::Account;
    type Output = Option<Job>;

    async fn run(self, cx: &Context<'_>) -> Result<Option<Job>> {
        let Self { worker, lease: Lease { session: id, epoch, key } } = self;
        let mut db = cx.store.write().await?;
        let mut ledger = Ledger::open(&mut db, cx, &id).await?;
        let length = workers::lease_length(&mut db, cx, &worker).await?;
        let place = ledger.session.plan.worker.clone().filter(|place| place.id == worker.id);
        let Some((length, place)) = length.zip(place) else { return Ok(None) };
        let Some(claimed) = ledger.turns.claim(epoch, &key, length, ledger.now) else {
            return Ok(None);
        };
        if claimed == Claimed::Now {
            let agent = ledger.session.plan.agent.clone();
            ledger.record(&Event::TurnStarted { agent, worker: place.name })?;
        }
        let query = sqlx::query_as(
            "SELECT task, prompt FROM turns LEFT JOIN personas USING (session)
             WHERE session = $1 AND number = $2",
        );
        let (task, persona): (String, _) =
            query.bind(&id).bind(i64::from(epoch)).fetch_one(&mut *db).await?;
        let task = serde_json::from_str(&task)?;
        Ok(Some(Job { task, persona, session: ledger.save(db, cx.store).await? }))
    }
}

/// Begins a session that the caller runs by itself, in one turn.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenSession {
    pub lease: Lease,
    pub kind: Kind,
    pub title: String,
    pub folder: String,
}

impl Op for OpenSession {
    const NAME: &'static str = "sessions/open";
    const ACCESS: Access = Access::Workspace;
    type Output = ();

    async fn run(self, cx: &Context<'_>) -> Result<()> {
        let Self { lease, kind, title, folder } = self;
        if kind == Kind::Worker {
            return Err(Error::invalid("a worker's session begins with `sessions/start`"));
        }
        limits::LABEL.check(title.len()).and(limits::PATH.check(folder.len()))?;
        let mut db = cx.store.write().await?;
        if table::find(&mut db, cx.user, &lease.session)
            .await?
            .is_some_and(|(_, turns)| turns.is_leased_with(&lease.key))
        {
            return Ok(());
        }
        let agent = cx.caller.agent.clone().unwrap_or_default();
        let plan =
            Plan { agent, folder: folder.clone(), role: cx.caller.role.clone(), ..Plan::default() };
        let mut ledger =
            Ledger::create(&mut db, cx, lease.session, kind, text::one_line(&title), plan).await?;
        (ledger.session.work_folder, ledger.session.workspace) =
            (Some(folder), Some(cx.workspace().to_owned()));
        let turn = ledger.turns.send();
        ledger.turns.claim(turn, &lease.key, Lease::USUAL.as_micros() as i64, ledger.now);
        ledger.save(db, cx.store).await.map(drop)
    }
}

/// Notes where the agent works, and answers a token for it that lasts as long as the lease.
#[derive(Clone, Serialize, Deserialize)]
pub struct AdmitAgent {
    pub lease: Lease,
    pub workspace: String,
    pub folder: String,
    /// That of an agent which has stayed since the last turn, to be good again.
    pub token: Option<String>,
}

impl Op for AdmitAgent {
    const NAME: &'static str = "sessions/admit-agent";
    const ACCESS: Access = Access::Account;
    type Output = String;

    async fn run(self, cx: &Context<'_>) -> Result<String> {
        access::check_workspace(&self.workspace).and(limits::PATH.check(self.folder.len()))?;
        let secret = self.token.map_or_else(accounts::new_secret, Ok)?;
        let mut db = cx.store.write().await?;
        let mut ledger = Ledger::open(&mut db, cx, &self.lease.session).await?;
        ledger.renew(&self.lease, 0, 0)?;
        (ledger.session.work_folder, ledger.session.workspace) =
            (Some(self.folder), Some(self.workspace));
        let update = sqlx::query("UPDATE sessions SET agent_token = $2 WHERE id = $1");
        update.bind(&self.lease.session).bind(accounts::digest(&secret)).execute(&mut *db).await?;
        ledger.save(db, cx.store).await.map(|_| secret)
    }
}

/// The agent that holds `secret`, while its turn runs.
pub async fn agent_with(store: &Store, secret: &str) -> Result<Option<Principal>> {
    let (mut db, digest) = (store.pool().acquire().await?, accounts::digest(secret));
    let query = sqlx::query_as(
        "SELECT owner, session FROM sessions JOIN users ON name = owner
         WHERE agent_token = $1 AND due_at > $2 AND removed_at IS NULL",
    );
    let now = store.now(&mut db).await?;
    let found: Option<(String, String)> =
        query.bind(&digest).bind(now).fetch_optional(&mut *db).await?;
    let Some((user, session)) = found else { return Ok(None) };
    let Session { id, workspace, plan, .. } = serde_json::from_str(&session)?;
    let grant = Grant { is_full: false, workspace, role: plan.role, session: Some(id) };
    Ok(Some(Principal { user, is_owner: false, token: Some(accounts::id_of(&digest)), grant }))
}
