//! Finding sessions.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::table;
use super::txn::expire_leases;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::session::{Session, SessionKind, SessionStatus};
use crate::ops::{Op, OpContext};

/// Those that wait for the user first, and then the latest.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListSessions {
    pub limit: u32,
    pub kind: Option<SessionKind>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SessionList {
    pub sessions: Vec<Session>,
    /// Names each session that cannot be read.
    pub damaged: Vec<Error>,
}

impl Op for ListSessions {
    const NAME: &'static str = "sessions/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = SessionList;

    async fn run(self, cx: &OpContext<'_>) -> Result<SessionList> {
        expire_leases(cx).await?;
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
        let query = query
            .bind(cx.user)
            .bind(i64::from(self.limit))
            .bind(self.kind.map_or("", SessionKind::name));
        let mut list = SessionList::default();
        for row in query.fetch_all(cx.store.read_pool()).await? {
            match table::parse(&row) {
                Ok((session, _)) => list.sessions.push(session),
                Err(error) => list.damaged.push(error),
            }
        }
        list.sessions.sort_by_key(|session| {
            Reverse((session.status == SessionStatus::Waiting, session.updated_at))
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
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Session;

    async fn run(self, cx: &OpContext<'_>) -> Result<Session> {
        expire_leases(cx).await?;
        let row =
            table::get_by_id_prefix(&mut *cx.store.read_pool().acquire().await?, cx.user, &self.id)
                .await?;
        Ok(table::parse(&row)?.0)
    }
}
