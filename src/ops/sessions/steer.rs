//! What a user does with a session. Each request can be repeated, and then changes nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::Row;

use super::ledger::{Change, Ledger};
use super::table;
use crate::error::{Error, Result};
use crate::model::access::Access;
use crate::model::cybo::ModelChoice;
use crate::model::event::Event;
use crate::model::limits;
use crate::model::mask::Secrets;
use crate::model::name::Name;
use crate::model::session::{self, Approval, Kind, Plan, Session, Task};
use crate::model::worker::{self, Typed};
use crate::ops::{Context, ERASE_TIMEOUT, Op, cybos, roles, tunnels, workers};
use crate::store::{Db, Erasure};

/// Where and with what the user wants a turn to run. What is left out stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Wish {
    pub agent: Option<String>,
    pub model: Option<ModelChoice>,
    /// Its name or id.
    pub worker: Option<String>,
    pub folder: Option<Typed>,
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
    pub wish: Wish,
    pub role: Option<Name>,
    pub cybo: Option<Name>,
    pub has_worktree: bool,
    pub approve: Approval,
    pub fallbacks: Vec<String>,
    pub context_limit: Option<u64>,
}

impl Op for StartSession {
    const NAME: &'static str = "sessions/start";
    const ACCESS: Access = Access::Account;
    type Output = Session;

    async fn run(self, cx: &Context<'_>) -> Result<Session> {
        let Self {
            id,
            prompt,
            masked_prompt,
            wish,
            role,
            cybo,
            has_worktree,
            approve,
            fallbacks,
            context_limit,
        } = self;
        prompt.as_deref().map_or(Ok(()), check_prompt)?;
        limits::FALLBACKS.check(fallbacks.len())?;
        let mut db = cx.store.write().await?;
        if let Some((session, _)) = table::find(&mut db, cx.user, &id).await? {
            return Ok(session);
        }
        if let Some(role) = &role {
            roles::get(&mut db, role).await?;
        }
        let stored = match &cybo {
            Some(slug) => {
                Some(cybos::find(&mut db, slug).await?.ok_or_else(|| cybos::missing(slug))?)
            }
            None => None,
        };
        let mut plan =
            Plan { role, cybo, has_worktree, approve, fallbacks, context_limit, ..Plan::default() };
        wish.grant(&mut db, cx, &plan).await?.apply(&mut plan);

        let cybo_name = stored.as_ref().map(|cybo| &cybo.name);
        let title =
            masked_prompt.as_ref().or(prompt.as_ref()).or(cybo_name).cloned().unwrap_or_default();
        let title = session::title(&Secrets::default().masked(&title));
        let mut ledger = Ledger::create(&mut db, cx, id.clone(), Kind::Worker, title, plan).await?;
        if let Some(cybo) = stored {
            table::set_persona(&mut db, &id, cybo.prompt()).await?;
        }
        if let Some(prompt) = prompt {
            ledger
                .send(&mut db, &id, Task::Prompt(prompt), masked_prompt, Change::default())
                .await?;
        }
        ledger.save(db, cx.store).await
    }
}

/// Answers the turn's number.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SendTurn {
    pub session: String,
    pub id: String,
    pub task: Task,
    /// The prompt with the secrets hidden that only the sender knows.
    pub masked_prompt: Option<String>,
    pub wish: Wish,
}

impl Op for SendTurn {
    const NAME: &'static str = "sessions/send";
    const ACCESS: Access = Access::Account;
    type Output = u32;

    async fn run(self, cx: &Context<'_>) -> Result<u32> {
        if let Task::Prompt(prompt) = &self.task {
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
            Task::Prompt(_) => {
                let plan = ledger.last_plan(&mut db).await?;
                self.wish.grant(&mut db, cx, &plan).await?
            }
            Task::RemoveWorktree { .. } => Change::default(),
        };
        let turn = ledger.send(&mut db, &self.id, self.task, self.masked_prompt, change).await?;
        ledger.save(db, cx.store).await.map(|_| turn)
    }
}

/// Answers whether this was the first answer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Decide {
    pub session: String,
    pub request: String,
    pub is_allowed: bool,
}

impl Op for Decide {
    const NAME: &'static str = "sessions/decide";
    const ACCESS: Access = Access::Account;
    type Output = bool;

    async fn run(self, cx: &Context<'_>) -> Result<bool> {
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
        ledger.record(&Event::Decision { id, is_allowed })?;
        ledger.save(db, cx.store).await.map(|_| true)
    }
}

/// Lets the prompts run that were held behind a turn which did not complete. Returns how many there were.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReleaseTurns {
    pub session: String,
}

impl Op for ReleaseTurns {
    const NAME: &'static str = "sessions/release";
    const ACCESS: Access = Access::Account;
    type Output = u32;

    async fn run(self, cx: &Context<'_>) -> Result<u32> {
        let mut db = cx.store.write().await?;
        let mut ledger = steerable(&mut db, cx, &self.session).await?;
        let held = ledger.turns.paused();
        ledger.turns.release();
        ledger.topics.push(self.session);
        ledger.save(db, cx.store).await?;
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
    const ACCESS: Access = Access::Account;
    type Output = Session;

    async fn run(self, cx: &Context<'_>) -> Result<Session> {
        let mut db = cx.store.write().await?;
        let mut ledger = steerable(&mut db, cx, &self.session).await?;
        ledger.turns.stop();
        ledger.topics = tunnels::close_all_of(&mut db, &self.session).await?;
        ledger.settle()?;
        ledger.save(db, cx.store).await
    }
}

/// Stops every session of `owner` that has a turn to run, as someone else may have sent it.
pub async fn stop_all(cx: &Context<'_>, owner: &str) -> Result<()> {
    let cx = Context { user: owner, ..*cx };
    let rows = sqlx::query("SELECT id, session, turns FROM session_rows WHERE owner = $1");
    for row in rows.bind(owner).fetch_all(cx.store.pool()).await? {
        let Ok((session, turns)) = table::parse(&row) else { continue };
        if session.kind == Kind::Worker && turns.current().is_some() {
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
    const ACCESS: Access = Access::Account;
    type Output = ();

    fn wait(&self) -> Duration {
        ERASE_TIMEOUT
    }

    async fn run(self, cx: &Context<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        let row = table::starting_with(&mut db, cx.user, &self.session).await?;
        let id: String = row.try_get("id")?;
        if table::parse(&row).is_ok() {
            let Ledger { session, turns, .. } = Ledger::open(&mut db, cx, &id).await?;
            if turns.current().is_some() {
                let hint = match session.kind {
                    Kind::Worker => format!("run `cyborgy sessions stop {id}` first"),
                    Kind::Launch | Kind::Pipeline => "end it where it was started".to_owned(),
                };
                return Err(Error::conflict("the session is still at work").hint(hint));
            }
        }
        let mut topics = tunnels::close_all_of(&mut db, &id).await?;
        sqlx::query("DELETE FROM sessions WHERE id = $1").bind(&id).execute(&mut *db).await?;
        topics.push(id);
        cx.store.commit_and_wake(db, &topics).await?;
        cx.store.erase_deleted(Erasure::Quick).await
    }
}

impl Wish {
    /// Checks it against the workers that there are. `plan` has no worker yet in a new session.
    async fn grant(self, db: &mut Db, cx: &Context<'_>, plan: &Plan) -> Result<Change> {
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
                worker::choose(workers, named.as_deref(), next_agent, device.as_deref())?
            }
        };
        let fallbacks = plan.fallbacks.iter().filter(|_| plan.worker.is_none()).map(String::as_str);
        [next_agent]
            .into_iter()
            .chain(fallbacks)
            .try_for_each(|agent| worker.require_agent(agent))?;

        let place = worker.place;
        let folder = match (folder, &plan.worker) {
            (Some(typed), _) => place.folder(&typed),
            (None, Some(old)) => place.counterpart(old, &plan.folder)?,
            (None, None) => match cwd.filter(|_| device.as_ref() == Some(&place.device)) {
                Some(cwd) => cwd,
                None => place.root_for(repository.as_deref())?,
            },
        };
        limits::PATH.check(folder.len())?;
        limits::LABEL.check(model.as_ref().map_or(0, |model| model.label().len()))?;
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
        Ok(Change { agent, model, worker: Some(place), folder: Some(folder) })
    }
}

async fn steerable(db: &mut Db, cx: &Context<'_>, id: &str) -> Result<Ledger> {
    let ledger = Ledger::open(db, cx, id).await?;
    match ledger.session.kind {
        Kind::Worker => Ok(ledger),
        Kind::Launch | Kind::Pipeline => {
            Err(Error::conflict("no worker runs this session, so it can only be read")
                .hint("steer it where it was started"))
        }
    }
}

fn check_prompt(prompt: &str) -> Result<()> {
    if prompt.trim().is_empty() {
        return Err(Error::usage("the prompt is empty").hint("say what the agent is to do"));
    }
    limits::PROMPT.check(prompt.len())
}
