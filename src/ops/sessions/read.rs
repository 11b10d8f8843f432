//! Reading sessions, and following their events from a cursor.

use std::cmp::Reverse;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, FromRow};
use tokio::time::Instant;

use super::ledger::{self, missing, settle_all};
use crate::error::{Error, Result};
use crate::model::access::Access;
use crate::model::session::{Entry, Kind, Session, Status};
use crate::ops::{Context, Op, timestamp, workers};
use crate::store::Db;

const PAGE_EVENTS: i64 = 500;
const PAGE_BYTES: usize = 1 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// Those that wait for the user first, and then the latest.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListSessions {
    pub limit: u32,
    pub kind: Option<Kind>,
}

impl Op for ListSessions {
    const NAME: &'static str = "sessions/list";
    const ACCESS: Access = Access::Account;
    type Output = Vec<Session>;

    async fn run(self, cx: &Context<'_>) -> Result<Vec<Session>> {
        settle_all(cx).await?;
        // However long ago one began to wait, it holds a lease.
        let query = sqlx::query_scalar(
            "SELECT session FROM sessions WHERE id IN (
                 SELECT id FROM sessions WHERE owner = $1 AND $3 IN ('', kind) AND due_at IS NOT NULL
                 UNION SELECT id FROM (
                     SELECT id FROM sessions WHERE owner = $1 AND $3 IN ('', kind) ORDER BY updated_at DESC LIMIT $2
                 ) AS latest
             )",
        );
        let query =
            query.bind(cx.user).bind(i64::from(self.limit)).bind(self.kind.map_or("", Kind::name));
        let rows: Vec<String> = query.fetch_all(cx.store.pool()).await?;
        let mut sessions = rows
            .iter()
            .map(|session| serde_json::from_str(session))
            .collect::<Result<Vec<Session>, _>>()?;
        sessions.sort_by_key(|session| {
            Reverse((session.status == Status::Waiting, session.updated_at))
        });
        sessions.truncate(self.limit as usize);
        Ok(sessions)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetSession {
    /// Its id, or a start of it that no other has.
    pub id: String,
}

impl Op for GetSession {
    const NAME: &'static str = "sessions/get";
    const ACCESS: Access = Access::Account;
    type Output = Session;

    async fn run(self, cx: &Context<'_>) -> Result<Session> {
        let start = self.id.trim().to_lowercase();
        if start.is_empty() || !start.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(missing(&self.id));
        }
        settle_all(cx).await?;
        let query = sqlx::query_scalar(
            "SELECT session FROM sessions WHERE id >= $2 AND id < $3 AND owner = $1 LIMIT 2",
        );
        let rows: Vec<String> = query
            .bind(cx.user)
            .bind(&start)
            .bind(format!("{start}g"))
            .fetch_all(cx.store.pool())
            .await?;
        match &rows[..] {
            [] => Err(missing(&self.id)),
            [session] => Ok(serde_json::from_str(session)?),
            _ => Err(Error::conflict(format!("several sessions start with `{start}`"))
                .hint("give more of the id")),
        }
    }
}

/// For the session's user, its agent, and the holder of its lease.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReadEvents {
    pub session: String,
    /// The number of the last event that the reader has.
    pub after: u64,
    /// Read backward instead: the page ends just before this event.
    pub before: Option<u64>,
    /// Whether to wait a while for an event, if there is none.
    pub waits: bool,
    /// A smaller page than usual. It always has an event, if there is one.
    pub bytes: Option<usize>,
    /// That of the lease.
    pub key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub entries: Vec<Entry>,
    /// As it was when they were read. It may have more events.
    pub session: Session,
    pub has_live_worker: bool,
}

impl Op for ReadEvents {
    const NAME: &'static str = "sessions/events";
    const ACCESS: Access = Access::Identity;
    type Output = Page;

    fn wait(&self) -> Duration {
        if self.waits { LONGEST_WAIT } else { Duration::ZERO }
    }

    async fn run(self, cx: &Context<'_>) -> Result<Page> {
        let mut listener =
            if self.waits { Some(cx.store.listen(&self.session).await?) } else { None };
        let mut deadline = Instant::now() + self.wait();
        loop {
            let (page, until_lapse) = self.look(cx).await?;
            let left = deadline.saturating_duration_since(Instant::now());
            match &mut listener {
                _ if until_lapse.is_zero() => settle_all(cx).await?,
                Some(listener) if page.entries.is_empty() && !left.is_zero() => {
                    if !listener.wait(left.min(until_lapse)).await {
                        deadline = Instant::now();
                    }
                }
                _ => return Ok(page),
            }
        }
    }
}

impl ReadEvents {
    /// The page, and how long the session's lease has left.
    async fn look(&self, cx: &Context<'_>) -> Result<(Page, Duration)> {
        let mut db = cx.store.read().await?;
        let (session, turns) =
            ledger::find_admitted(&mut db, cx, &self.session, self.key.as_deref()).await?;
        let now = cx.store.now(&mut db).await?;
        let has_live_worker = match session.plan.worker_id() {
            Some(worker) if !turns.is_held() => workers::is_live(&mut db, cx, worker, now).await?,
            _ => turns.is_held(),
        };
        let entries =
            if self.after < session.events { self.entries(&mut db).await? } else { Vec::new() };
        let until_lapse = turns
            .due_at()
            .map_or(Duration::MAX, |due| Duration::from_micros((due - now).max(0) as u64));
        Ok((Page { entries, session, has_live_worker }, until_lapse))
    }

    /// Looks at the sizes first, so that no more is read than fits.
    async fn entries(&self, db: &mut Db) -> Result<Vec<Entry>> {
        let (sql, cursor) = match self.before {
            None => ("number > $2 ORDER BY number", self.after),
            Some(before) => ("number < $2 ORDER BY number DESC", before.min(i64::MAX as u64)),
        };
        let select = |columns: &str| {
            AssertSqlSafe(format!(
                "SELECT {columns} FROM events WHERE session = $1 AND {sql} LIMIT $3"
            ))
        };
        let sizes = sqlx::query_scalar::<_, i64>(select("CAST(octet_length(event) AS BIGINT)"));
        let sizes = sizes
            .bind(&self.session)
            .bind(cursor as i64)
            .bind(PAGE_EVENTS)
            .fetch_all(&mut *db)
            .await?;
        let mut room = self.bytes.unwrap_or(PAGE_BYTES).min(PAGE_BYTES) as i64;
        let fitting = sizes.iter().take_while(|size| {
            room -= **size;
            room >= 0
        });
        let count = fitting.count().max(1) as i64;
        let query = sqlx::query_as(select("*")).bind(&self.session).bind(cursor as i64).bind(count);
        let mut rows: Vec<EventRow> = query.fetch_all(db).await?;
        rows.sort_by_key(|row| row.number);
        rows.into_iter().map(EventRow::into_entry).collect()
    }
}

#[derive(FromRow)]
pub(in crate::ops) struct EventRow {
    session: String,
    number: i64,
    turn: i64,
    time: i64,
    event: String,
}

impl EventRow {
    pub fn into_entry(self) -> Result<Entry> {
        let Self { session, number, turn, time, event } = self;
        let event = serde_json::from_str(&event).map_err(|_| {
            Error::failed(format!(
                "event {number} of session {session} is damaged, or a newer release's"
            ))
        })?;
        Ok(Entry { number: number as u64, turn: turn as u32, time: timestamp(time)?, event })
    }
}
