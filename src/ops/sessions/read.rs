//! Finding sessions.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::ledger::settle_all;
use super::table;
use crate::error::{Error, Result};
use crate::model::access::Access;
use crate::model::session::{Kind, Session, Status};
use crate::ops::{Context, Op};

/// Those that wait for the user first, and then the latest.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListSessions {
    pub limit: u32,
    pub kind: Option<Kind>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SessionList {
    pub sessions: Vec<Session>,
    /// Names each session that cannot be read.
    pub damaged: Vec<Error>,
}

impl Op for ListSessions {
    const NAME: &'static str = "sessions/list";
    const ACCESS: Access = Access::Account;
    type Output = SessionList;

    async fn run(self, cx: &Context<'_>) -> Result<SessionList> {
        settle_all(cx).await?;
        // However long ago one began to wait, it holds a lease or keeps a worker busy.
        let query = sqlx::query(
            "SELECT id, session, turns FROM session_rows WHERE id IN (
                 SELECT id FROM sessions
                 WHERE owner = $1 AND $3 IN ('', kind) AND due_at IS NOT NULL
                UNION SELECT id FROM sessions
                      WHERE owner = $1 AND $3 IN ('', kind) AND busy_worker IS NOT NULL
                UNION SELECT id FROM (
                     SELECT id FROM sessions WHERE owner = $1 AND $3 IN ('', kind)
                     ORDER BY updated_at DESC LIMIT $2
                 ) AS latest
             )",
        );
        let query =
            query.bind(cx.user).bind(i64::from(self.limit)).bind(self.kind.map_or("", Kind::name));
        let mut list = SessionList::default();
        for row in query.fetch_all(cx.store.pool()).await? {
            match table::parse(&row) {
                Ok((session, _)) => list.sessions.push(session),
                Err(error) => list.damaged.push(error),
            }
        }
        list.sessions.sort_by_key(|session| {
            Reverse((session.status == Status::Waiting, session.updated_at))
        });
        list.sessions.truncate(self.limit as usize);
        Ok(list)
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
        settle_all(cx).await?;
        let row =
            table::starting_with(&mut *cx.store.pool().acquire().await?, cx.user, &self.id).await?;
        Ok(table::parse(&row)?.0)
    }
}
