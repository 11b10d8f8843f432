//! Finding sessions.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::ledger::settle_all;
use super::table;
use crate::error::Result;
use crate::model::access::Access;
use crate::model::session::{Kind, Session, Status};
use crate::ops::{Context, Op};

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
        // However long ago one began to wait, it holds a lease or keeps a worker busy.
        let query = sqlx::query(
            "SELECT id, session, turns FROM sessions WHERE id IN (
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
        let rows = table::parse_sound(&query.fetch_all(cx.store.pool()).await?);
        let mut sessions = Vec::from_iter(rows.into_iter().map(|(session, _)| session));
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
        settle_all(cx).await?;
        let row =
            table::starting_with(&mut *cx.store.pool().acquire().await?, cx.user, &self.id).await?;
        Ok(table::parse(&row)?.0)
    }
}
