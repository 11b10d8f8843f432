//! A session's row in a write transaction: the only code that numbers events and ends turns.

use serde::{Deserialize, Serialize};
use sqlx::{Any, Transaction};

use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::event::Event;
use crate::model::session::{self, Kind, Plan, Session, Status, Task};
use crate::model::turns::Turns;
use crate::model::worker::Place;
use crate::ops::{Context, timestamp};
use crate::store::{Db, placeholders};

/// PostgreSQL and SQLite both take this many rows of parameters.
const EVENTS_A_STATEMENT: usize = 200;

pub struct Ledger<'a> {
    cx: &'a Context<'a>,
    pub db: Transaction<'static, Any>,
    pub now: i64,
    pub session: Session,
    pub turns: Turns,
    /// Others to wake.
    pub topics: Vec<String>,
    /// Each with its number and its turn.
    unsaved: Vec<(u64, u32, String)>,
    /// What its worker was to do when we began.
    order: Option<(String, Order)>,
}

/// What a turn changes of the plan, from that turn on.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Change {
    pub agent: Option<String>,
    /// With the agent that it was meant for, as a fallback may have taken over by then.
    pub model: Option<(String, ModelChoice)>,
    pub worker: Option<Place>,
    pub folder: Option<String>,
}

/// All that a worker has to know of a session whose turn runs or waits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub session: String,
    pub turn: u32,
    pub is_claimed: bool,
    pub is_stopped: bool,
    pub decisions: std::collections::BTreeMap<String, bool>,
}

impl<'a> Ledger<'a> {
    /// Any lease that has lapsed is ended first.
    pub async fn open(cx: &'a Context<'a>, id: &str) -> Result<Self> {
        let mut db = cx.store.write().await?;
        let (session, turns) = find(&mut db, cx.user, id).await?.ok_or_else(|| missing(id))?;
        let now = cx.store.now(&mut db).await?;
        let mut ledger = Self {
            cx,
            db,
            now,
            order: order(&session, &turns),
            session,
            turns,
            topics: Vec::new(),
            unsaved: Vec::new(),
        };
        ledger.settle().await?;
        Ok(ledger)
    }

    pub async fn create(
        cx: &'a Context<'a>,
        mut db: Transaction<'static, Any>,
        id: String,
        kind: Kind,
        title: String,
        plan: Plan,
    ) -> Result<Self> {
        let now = cx.store.now(&mut db).await?;
        let (session, turns) =
            (Session::new(id, kind, title, plan, timestamp(now)?), Turns::default());
        if !insert(&mut db, cx.user, &session, &turns).await? {
            return Err(Error::conflict("a session has this id already"));
        }
        Ok(Self {
            cx,
            db,
            now,
            session,
            turns,
            topics: Vec::new(),
            unsaved: Vec::new(),
            order: None,
        })
    }

    /// Adds a turn to those that wait, and answers its number.
    pub async fn send(&mut self, id: &str, task: Task, change: Change) -> Result<u32> {
        session::check_id(id)?;
        let turn = self.turns.send();
        sqlx::query(
            "INSERT INTO turns (session, number, id, task, change) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(&self.session.id)
        .bind(i64::from(turn))
        .bind(id)
        .bind(serde_json::to_string(&task)?)
        .bind(serde_json::to_string(&change)?)
        .execute(&mut *self.db)
        .await?;
        match task {
            Task::Prompt(text) => self.append(turn, &Event::Prompt { text })?,
            Task::RemoveWorktree { .. } => self.session.chore = Some(turn),
        }
        if self.turns.current() == Some(turn) {
            change.apply(&mut self.session.plan);
        }
        Ok(turn)
    }

    /// The plan as it will be once all that waits has run.
    pub async fn last_plan(&mut self) -> Result<Plan> {
        let waiting = sqlx::query_scalar(
            "SELECT change FROM turns WHERE session = $1 AND number > $2 ORDER BY number",
        );
        let current = i64::from(self.turns.current().unwrap_or(u32::MAX));
        let changes: Vec<String> =
            waiting.bind(&self.session.id).bind(current).fetch_all(&mut *self.db).await?;
        let mut plan = self.session.plan.clone();
        for change in changes {
            serde_json::from_str::<Change>(&change)?.apply(&mut plan);
        }
        Ok(plan)
    }

    /// Adds an event to the turn that runs, which a `TurnEnded` ends.
    pub async fn record(&mut self, event: &Event) -> Result<()> {
        let turn = self.turns.current().filter(|_| self.turns.is_held());
        let turn = turn.ok_or_else(|| Error::invalid("an event came after the end of its turn"))?;
        self.append(turn, event)?;
        if let Event::TurnEnded { .. } = event {
            self.turns.end();
            self.advance(turn).await?;
            self.settle().await?;
        }
        Ok(())
    }

    /// Ends the turns that nobody else will.
    pub async fn settle(&mut self) -> Result<()> {
        while let Some((turn, outcome)) = self.turns.settle(self.now) {
            self.append(turn, &Event::TurnEnded { outcome })?;
            self.advance(turn).await?;
        }
        Ok(())
    }

    /// Commits, and wakes the readers and the workers to whom that is news.
    pub async fn save(self) -> Result<Session> {
        let Self { cx, mut db, now, mut session, turns, mut topics, unsaved, order: before } = self;
        for events in unsaved.chunks(EVENTS_A_STATEMENT) {
            let rows: Vec<_> = (0..events.len())
                .map(|row| format!("($1, $2, {})", placeholders(3 + 3 * row, 3)))
                .collect();
            let sql = format!(
                "INSERT INTO events (session, time, number, turn, event) VALUES {}",
                rows.join(", ")
            );
            let query = sqlx::query(sqlx::AssertSqlSafe(sql))
                .persistent(events.len() <= 4)
                .bind(&session.id)
                .bind(now);
            let query = events.iter().fold(query, |query, (number, turn, event)| {
                query.bind(*number as i64).bind(i64::from(*turn)).bind(event)
            });
            query.execute(&mut *db).await?;
        }

        let after = order(&session, &turns);
        if !unsaved.is_empty() {
            session.updated_at = timestamp(now)?;
            topics.push(session.id.clone());
        }
        if before != after {
            topics.extend(before.iter().chain(&after).map(|(worker, _)| worker.clone()));
        }
        session.current_turn = turns.current();
        (session.status, session.turns) = (status(&session, &turns), turns.sent());
        sqlx::query(
            "UPDATE sessions SET session = $2, turns = $3, busy_worker = $4, due_at = $5, updated_at = $6 WHERE id = $1",
        )
        .bind(&session.id)
        .bind(serde_json::to_string(&session)?)
        .bind(serde_json::to_string(&turns)?)
        .bind(after.map(|(worker, _)| worker))
        .bind(turns.due_at())
        .bind(session.updated_at.as_microsecond())
        .execute(&mut *db)
        .await?;
        cx.store.commit_and_wake(db, &topics).await?;
        Ok(session)
    }

    fn append(&mut self, turn: u32, event: &Event) -> Result<()> {
        self.session.note(turn, event);
        self.unsaved.push((self.session.events, turn, serde_json::to_string(event)?));
        Ok(())
    }

    /// Clears away what the turn that has ended needed, and makes ready for the next.
    async fn advance(&mut self, ended: u32) -> Result<()> {
        let (id, db) = (&self.session.id, &mut *self.db);
        sqlx::query("UPDATE sessions SET agent_token = NULL WHERE id = $1")
            .bind(id)
            .execute(&mut *db)
            .await?;
        let clear = sqlx::query("UPDATE turns SET task = NULL WHERE session = $1 AND number = $2");
        clear.bind(id).bind(i64::from(ended)).execute(&mut *db).await?;
        let next = sqlx::query_scalar::<_, String>(
            "SELECT change FROM turns WHERE session = $1 AND number = $2",
        );
        if let Some(change) = next.bind(id).bind(i64::from(ended) + 1).fetch_optional(db).await? {
            serde_json::from_str::<Change>(&change)?.apply(&mut self.session.plan);
        }
        Ok(())
    }
}

impl Change {
    pub fn apply(self, plan: &mut Plan) {
        self.agent.iter().for_each(|agent| plan.hand_to(agent));
        if let Some((_, model)) = self.model.filter(|(agent, _)| *agent == plan.agent) {
            plan.model = model;
        }
        self.folder.into_iter().for_each(|folder| plan.folder = folder);
        plan.worker = self.worker.or(plan.worker.take());
    }
}

/// Ends those of the user's leases that have lapsed. Nothing runs on a timer: whoever looks does this first.
pub async fn settle_all(cx: &Context<'_>) -> Result<()> {
    let lapsed: Vec<String> = {
        let mut db = cx.store.pool().acquire().await?;
        let (now, query) = (
            cx.store.now(&mut db).await?,
            "SELECT id FROM sessions WHERE owner = $1 AND due_at <= $2",
        );
        sqlx::query_scalar(query).bind(cx.user).bind(now).fetch_all(&mut *db).await?
    };
    for id in lapsed {
        Ledger::open(cx, &id).await?.save().await?;
    }
    Ok(())
}

pub async fn find(db: &mut Db, owner: &str, id: &str) -> Result<Option<(Session, Turns)>> {
    session::check_id(id)?;
    let query = sqlx::query_as("SELECT session, turns FROM sessions WHERE id = $1 AND owner = $2");
    query.bind(id).bind(owner).fetch_optional(db).await?.map(parse).transpose()
}

/// To a caller whom it does not [admit](admits), a session is missing.
pub async fn find_admitted(
    db: &mut Db,
    cx: &Context<'_>,
    id: &str,
    key: Option<&str>,
) -> Result<(Session, Turns)> {
    let found = find(db, cx.user, id).await?;
    found.filter(|(session, turns)| admits(cx, session, turns, key)).ok_or_else(|| missing(id))
}

pub fn parse((session, turns): (String, String)) -> Result<(Session, Turns)> {
    Ok((serde_json::from_str(&session)?, serde_json::from_str(&turns)?))
}

/// Answers whether its id was free.
pub async fn insert(db: &mut Db, owner: &str, session: &Session, turns: &Turns) -> Result<bool> {
    session::check_id(&session.id)?;
    let inserted = sqlx::query(
        "INSERT INTO sessions (id, owner, session, turns, due_at, updated_at, kind) VALUES ($1, $2, $3, $4, $5, $6, $7)
         ON CONFLICT DO NOTHING",
    )
    .bind(&session.id)
    .bind(owner)
    .bind(serde_json::to_string(session)?)
    .bind(serde_json::to_string(turns)?)
    .bind(turns.due_at())
    .bind(session.updated_at.as_microsecond())
.bind(session.kind.name())
    .execute(db)
    .await?;
    Ok(inserted.rows_affected() > 0)
}

pub async fn set_persona(db: &mut Db, session: &str, prompt: String) -> Result<()> {
    let insert = sqlx::query("INSERT INTO personas (session, prompt) VALUES ($1, $2)");
    insert.bind(session).bind(prompt).execute(db).await?;
    Ok(())
}

/// With the worker that it is for.
pub fn order(session: &Session, turns: &Turns) -> Option<(String, Order)> {
    let order = Order {
        session: session.id.clone(),
        turn: turns.current()?,
        is_claimed: turns.is_held(),
        is_stopped: turns.is_stopped(),
        decisions: session.decisions.clone(),
    };
    Some((session.plan.worker_id()?.to_owned(), order))
}

/// Whether the caller is the session's user, its agent, or the holder of its lease.
pub fn admits(cx: &Context<'_>, session: &Session, turns: &Turns, key: Option<&str>) -> bool {
    let grant = &cx.principal.grant;
    grant.is_full
        || grant.session.as_ref() == Some(&session.id)
        || key.is_some_and(|key| turns.is_held_with(key))
}

pub fn missing(id: &str) -> Error {
    Error::not_found(format!("you have no session `{id}`"))
        .hint("run `cyborgy sessions list` to see yours")
}

fn status(session: &Session, turns: &Turns) -> Status {
    match (turns.current(), turns.is_held()) {
        (Some(_), true) if session.approvals.is_empty() => Status::Running,
        (Some(_), true) => Status::Waiting,
        (Some(_), false) => Status::Queued,
        (None, _) if session.kind == Kind::Worker => Status::Idle,
        (None, _) => Status::Ended,
    }
}
