//! What the holder of a lease does: it takes one, lets its agent in, and records what happens.

use serde::{Deserialize, Serialize};

use super::ledger::{self, Ledger};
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
        let mut ledger = Ledger::open(cx, &id).await?;
        let length = workers::lease_length(&mut ledger.db, cx, &worker).await?;
        let place = ledger.session.plan.worker.clone().filter(|place| place.id == worker.id);
        let Some((length, place)) = length.zip(place) else { return Ok(None) };
        let Some(claimed) = ledger.turns.claim(epoch, &key, length, ledger.now) else {
            return Ok(None);
        };
        if claimed == Claimed::Now {
            let agent = ledger.session.plan.agent.clone();
            ledger.record(&Event::TurnStarted { agent, worker: place.name }).await?;
        }
        let query = sqlx::query_as(
            "SELECT task, prompt FROM turns LEFT JOIN personas USING (session) WHERE session = $1 AND number = $2",
        );
        let (task, persona): (String, _) =
            query.bind(&id).bind(i64::from(epoch)).fetch_one(&mut *ledger.db).await?;
        Ok(Some(Job { task: serde_json::from_str(&task)?, persona, session: ledger.save().await? }))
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
        if ledger::find(&mut db, cx.user, &lease.session)
            .await?
            .is_some_and(|(_, turns)| turns.is_held_with(&lease.key))
        {
            return Ok(());
        }
        let agent = cx.caller.agent.clone().unwrap_or_default();
        let plan =
            Plan { agent, folder: folder.clone(), role: cx.caller.role.clone(), ..Plan::default() };
        let mut ledger =
            Ledger::create(cx, db, lease.session, kind, text::one_line(&title), plan).await?;
        (ledger.session.work_folder, ledger.session.workspace) =
            (Some(folder), Some(cx.workspace().to_owned()));
        let turn = ledger.turns.send();
        ledger.turns.claim(turn, &lease.key, Lease::USUAL.as_micros() as i64, ledger.now);
        ledger.save().await.map(drop)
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
        let ((mut ledger, _), secret) =
            (held(cx, &self.lease, 0, 0).await?, self.token.map_or_else(accounts::new_secret, Ok)?);
        (ledger.session.work_folder, ledger.session.workspace) =
            (Some(self.folder), Some(self.workspace));
        let update = sqlx::query("UPDATE sessions SET agent_token = $2 WHERE id = $1");
        update
            .bind(&self.lease.session)
            .bind(accounts::digest(&secret))
            .execute(&mut *ledger.db)
            .await?;
        ledger.save().await.map(|_| secret)
    }
}

/// Stores each event once, however often it is sent, and renews the lease.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordEvents {
    pub lease: Lease,
    /// How many events were sent under this lease before these.
    pub first: u64,
    pub events: Vec<Event>,
}

impl Op for RecordEvents {
    const NAME: &'static str = "sessions/record";
    const ACCESS: Access = Access::Identity;
    type Output = ();

    async fn run(self, cx: &Context<'_>) -> Result<()> {
        self.events.iter().try_for_each(|event| limits::EVENT.check(event.size()))?;
        let (mut ledger, stored) = held(cx, &self.lease, self.first, self.events.len()).await?;
        for event in self.events.iter().skip(stored) {
            ledger.record(event).await?;
        }
        ledger.save().await.map(drop)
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

/// The session with its lease renewed, and how many of these `count` events it has already.
pub(super) async fn held<'a>(
    cx: &'a Context<'a>,
    lease: &Lease,
    first: u64,
    count: usize,
) -> Result<(Ledger<'a>, usize)> {
    let mut ledger = Ledger::open(cx, &lease.session).await?;
    match ledger.turns.write(lease.epoch, &lease.key, first, count as u64, ledger.now) {
        Some(stored) => Ok((ledger, stored as usize)),
        None => {
            ledger.save().await?;
            Err(Error::conflict(format!(
                "the store refuses this write: the lease on turn {} has passed",
                lease.epoch
            )))
        }
    }
}
