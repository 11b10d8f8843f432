//! What a user does with a session. Each request can be repeated, and then changes nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::Row;

use super::table;
use super::txn::{PlanChange, SessionTxn};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::cybo::ModelChoice;
use crate::model::event::Event;
use crate::model::limits;
use crate::model::mask::Secrets;
use crate::model::name::Name;
use crate::model::session::{
    self, ApprovalPolicy, Session, SessionKind, SessionSettings, TurnTask,
};
use crate::model::worker::{self, FolderArg};
use crate::ops::{ERASE_TIMEOUT, Op, OpContext, cybos, roles, tunnels, workers};
use crate::store::{Db, EraseMode};

/// Where and with what the user wants a turn to run. What is left out stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TurnOverrides {
    pub agent: Option<String>,
    pub model: Option<ModelChoice>,
    /// Its name or id.
    pub worker: Option<String>,
    pub folder: Option<FolderArg>,
    /// The user's own, whose worker is preferred.
    pub device: Option<String>,
    /// The user's current folder, which is the default on a worker of that device.
    pub cwd: Option<String>,
    /// The workspace of the repository that the user is in, if they are in one.
    pub repository: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StartSession {
    pub id: String,
    /// With none, the session waits for its first.
    pub prompt: Option<String>,
    /// The prompt with the secrets hidden that only the sender knows.
    pub masked_prompt: Option<String>,
    pub overrides: TurnOverrides,
    pub role: Option<Name>,
    pub cybo: Option<Name>,
    pub has_worktree: bool,
    pub approve: ApprovalPolicy,
    pub fallbacks: Vec<String>,
    pub context_limit: Option<u64>,
}

impl Op for StartSession {
    const NAME: &'static str = "sessions/start";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Session;

    async fn run(self, cx: &OpContext<'_>) -> Result<Session> {
        let Self {
            id,
            prompt,
            masked_prompt,
            overrides: wish,
            role,
            cybo,
            has_worktree,
            approve,
            fallbacks,
            context_limit,
        } = self;
        prompt.as_deref().map_or(Ok(()), check_prompt)?;
        limits::FALLBACKS_PER_SESSION.check(fallbacks.len())?;
        let mut db = cx.store.write().await?;
        if let Some((session, _)) = table::find(&mut db, cx.user, &id).await? {
            return Ok(session);
        }
        if let Some(role) = &role {
            roles::get(&mut db, role).await?;
        }
        let stored = match &cybo {
            Some(slug) => Some(
                cybos::find(&mut db, slug).await?.ok_or_else(|| cybos::not_found_error(slug))?,
            ),
            None => None,
        };
        let mut plan = SessionSettings {
            role,
            cybo,
            has_worktree,
            approval_policy: approve,
            fallbacks,
            context_limit,
            ..SessionSettings::default()
        };
        wish.grant(&mut db, cx, &plan).await?.apply(&mut plan);

        let cybo_name = stored.as_ref().map(|cybo| &cybo.name);
        let title =
            masked_prompt.as_ref().or(prompt.as_ref()).or(cybo_name).cloned().unwrap_or_default();
        let title = session::title_from_prompt(&Secrets::default().masked(&title));
        let mut ledger =
            SessionTxn::create(&mut db, cx, id.clone(), SessionKind::Worker, title, plan).await?;
        if let Some(cybo) = stored {
            table::set_persona(&mut db, &id, cybo.prompt()).await?;
        }
        if let Some(prompt) = prompt {
            ledger
                .enqueue_turn(
                    &mut db,
                    &id,
                    TurnTask::Prompt(prompt),
                    masked_prompt,
                    PlanChange::default(),
                )
                .await?;
        }
        ledger.commit(db, cx.store).await
    }
}

/// Answers the turn's number.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendTurn {
    pub session: String,
    pub id: String,
    pub task: TurnTask,
    /// The prompt with the secrets hidden that only the sender knows.
    pub masked_prompt: Option<String>,
    pub overrides: TurnOverrides,
}

impl Op for SendTurn {
    const NAME: &'static str = "sessions/send";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = u32;

    async fn run(self, cx: &OpContext<'_>) -> Result<u32> {
        if let TurnTask::Prompt(prompt) = &self.task {
            check_prompt(prompt)?;
        }
        let mut db = cx.store.write().await?;
        let mut ledger = steerable(&mut db, cx, &self.session).await?;
        let sent =
            sqlx::query_scalar::<_, i64>("SELECT number FROM turns WHERE session = $1 AND id = $2");
        if let Some(number) =
            sent.bind(&self.session).bind(&self.id).fetch_optional(&mut *db).await?
        {
            return Ok(number as u32);
        }
        let change = match self.task {
            TurnTask::Prompt(_) => {
                let plan = ledger.plan_after_queued_turns(&mut db).await?;
                self.overrides.grant(&mut db, cx, &plan).await?
            }
            TurnTask::RemoveWorktree { .. } => PlanChange::default(),
        };
        let turn =
            ledger.enqueue_turn(&mut db, &self.id, self.task, self.masked_prompt, change).await?;
        ledger.commit(db, cx.store).await.map(|_| turn)
    }
}

/// Answers whether this was the first answer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DecideApproval {
    pub session: String,
    pub request: String,
    pub is_allowed: bool,
}

impl Op for DecideApproval {
    const NAME: &'static str = "sessions/decide";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = bool;

    async fn run(self, cx: &OpContext<'_>) -> Result<bool> {
        let Self { session, request: id, is_allowed } = self;
        let mut db = cx.store.write().await?;
        let mut ledger = steerable(&mut db, cx, &session).await?;
        match ledger.session.decisions.get(&id) {
            Some(earlier) if *earlier == is_allowed => return Ok(false),
            Some(true) => return Err(Error::conflict("this request was allowed already")),
            Some(false) => return Err(Error::conflict("this request was denied already")),
            None => {}
        }
        if ledger.turns.is_stopped()
            || !ledger.session.approvals.iter().any(|request| request.id == id)
        {
            return Err(Error::not_found(
                "no such request waits: it has expired with its turn, or the id is wrong",
            )
            .hint(format!("run `cyborgy sessions show {session}` to see what waits")));
        }
        ledger.record_event(&Event::Decision { id, is_allowed })?;
        ledger.commit(db, cx.store).await.map(|_| true)
    }
}

/// Lets the prompts run that were held behind a turn which did not complete. Returns how many there were.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReleaseHeldTurns {
    pub session: String,
}

impl Op for ReleaseHeldTurns {
    const NAME: &'static str = "sessions/release";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = u32;

    async fn run(self, cx: &OpContext<'_>) -> Result<u32> {
        let mut db = cx.store.write().await?;
        let mut ledger = steerable(&mut db, cx, &self.session).await?;
        let held = ledger.turns.paused_count();
        ledger.turns.unpause();
        ledger.wake_topics.push(self.session);
        ledger.commit(db, cx.store).await?;
        Ok(held)
    }
}

/// Cancels the turn that runs and those that wait, and closes its tunnels. The session stays usable.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StopSession {
    pub session: String,
}

impl Op for StopSession {
    const NAME: &'static str = "sessions/stop";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Session;

    async fn run(self, cx: &OpContext<'_>) -> Result<Session> {
        let mut db = cx.store.write().await?;
        let mut ledger = steerable(&mut db, cx, &self.session).await?;
        ledger.turns.stop();
        ledger.wake_topics = tunnels::close_for_session(&mut db, &self.session).await?;
        ledger.end_abandoned_turns()?;
        ledger.commit(db, cx.store).await
    }
}

/// Stops every session of `owner` that has a turn to run, as someone else may have sent it.
pub async fn stop_all(cx: &OpContext<'_>, owner: &str) -> Result<()> {
    let cx = OpContext { user: owner, ..*cx };
    let rows = sqlx::query("SELECT id, session, turns FROM session_rows WHERE owner = $1");
    for row in rows.bind(owner).fetch_all(cx.store.read_pool()).await? {
        let Ok((session, turns)) = table::parse(&row) else { continue };
        if session.kind == SessionKind::Worker && turns.current().is_some() {
            StopSession { session: session.id }.run(&cx).await?;
        }
    }
    Ok(())
}

/// Erases its record, also a damaged one. A worktree is its worker's to remove, in a turn before this.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RemoveSession {
    pub session: String,
}

impl Op for RemoveSession {
    const NAME: &'static str = "sessions/remove";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    fn max_wait(&self) -> Duration {
        ERASE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        let row = table::get_by_id_prefix(&mut db, cx.user, &self.session).await?;
        let id: String = row.try_get("id")?;
        if table::parse(&row).is_ok() {
            let SessionTxn { session, turns, .. } = SessionTxn::open(&mut db, cx, &id).await?;
            if turns.current().is_some() {
                let hint = match session.kind {
                    SessionKind::Worker => format!("run `cyborgy sessions stop {id}` first"),
                    SessionKind::Launch | SessionKind::Pipeline => {
                        "end it where it was started".to_owned()
                    }
                };
                return Err(Error::conflict("the session is still at work").hint(hint));
            }
        }
        let mut topics = tunnels::close_for_session(&mut db, &id).await?;
        sqlx::query("DELETE FROM sessions WHERE id = $1").bind(&id).execute(&mut *db).await?;
        topics.push(id);
        cx.store.commit_and_wake(db, &topics).await?;
        cx.store.erase_deleted(EraseMode::Quick).await
    }
}

impl TurnOverrides {
    /// Checks it against the workers that there are. `plan` has no worker yet in a new session.
    async fn grant(
        self,
        db: &mut Db,
        cx: &OpContext<'_>,
        plan: &SessionSettings,
    ) -> Result<PlanChange> {
        let Self { agent, model, worker: named, folder, device, cwd, repository } = self;
        let next_agent = agent.as_deref().unwrap_or(&plan.agent);
        let worker = match plan.worker.as_ref().filter(|_| named.is_none()) {
            // It need not be live: the turn waits for it.
            Some(own) => workers::find(db, cx, &own.id).await?.ok_or_else(|| {
                let name = &own.name;
                Error::not_found(format!("this store does not know the session's worker, `{name}`"))
                    .hint("name one with `--worker`; `cyborgy worker list` shows yours")
            })?,
            None => {
                let workers = workers::list(db, cx).await?;
                worker::select_worker(workers, named.as_deref(), next_agent, device.as_deref())?
            }
        };
        let fallbacks = plan.fallbacks.iter().filter(|_| plan.worker.is_none()).map(String::as_str);
        [next_agent]
            .into_iter()
            .chain(fallbacks)
            .try_for_each(|agent| worker.require_agent(agent))?;

        let place = worker.info;
        let folder = match (folder, &plan.worker) {
            (Some(typed), _) => place.resolve_folder(&typed),
            (None, Some(old)) => place.translate_folder(old, &plan.folder)?,
            (None, None) => match cwd.filter(|_| device.as_ref() == Some(&place.device)) {
                Some(cwd) => cwd,
                None => place.root_for(repository.as_deref())?,
            },
        };
        limits::PATH_BYTES.check(folder.len())?;
        limits::LABEL_BYTES.check(model.as_ref().map_or(0, |model| model.label().len()))?;
        if let Some(old) = plan.worker.as_ref().filter(|old| {
            plan.has_worktree && (old.device != place.device || folder != plan.folder)
        }) {
            return Err(Error::conflict(format!(
                "the session's work is in a worktree on `{}`, and would be left behind",
                old.name
            ))
            .hint("push its branch, and start a new session in the other place"));
        }
        let model = model.map(|model| (next_agent.to_owned(), model));
        Ok(PlanChange { agent, model, worker: Some(place), folder: Some(folder) })
    }
}

async fn steerable(db: &mut Db, cx: &OpContext<'_>, id: &str) -> Result<SessionTxn> {
    let ledger = SessionTxn::open(db, cx, id).await?;
    match ledger.session.kind {
        SessionKind::Worker => Ok(ledger),
        SessionKind::Launch | SessionKind::Pipeline => {
            Err(Error::conflict("no worker runs this session, so it can only be read")
                .hint("steer it where it was started"))
        }
    }
}

fn check_prompt(prompt: &str) -> Result<()> {
    if prompt.trim().is_empty() {
        return Err(Error::usage("the prompt is empty").hint("say what the agent is to do"));
    }
    limits::PROMPT_BYTES.check(prompt.len())
}
