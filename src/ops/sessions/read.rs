//! Lists a user's sessions, and looks one up by its id.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::expiry::expire_leases;
use super::table;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::SessionId;
use crate::model::session::{Session, SessionKind, SessionStatus};
use crate::ops::{Op, OpContext};

/// Lists the user's sessions: first those that wait for the user, then the most recently updated.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListSessions {
    /// The maximum number of sessions to return.
    pub limit: u32,
    /// If set, only sessions of this kind are listed.
    pub kind: Option<SessionKind>,
}

/// The result of [`ListSessions`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SessionList {
    pub sessions: Vec<Session>,
    /// One error for each session that cannot be read. The error names the session.
    pub damaged: Vec<Error>,
}

impl Op for ListSessions {
    const NAME: &'static str = "sessions/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = SessionList;

    async fn run(self, cx: &OpContext<'_>) -> Result<SessionList> {
        expire_leases(cx).await?;
        // A session that waits for the user may be too old to be among the latest. Such a session
        // always has a running turn (`due_at`) or a queued turn (`busy_worker`), so all such
        // sessions are read too. An empty `$3` matches every kind.
        let mut db = cx.store.read().await?;
        let ids: Vec<SessionId> = sqlx::query_scalar(
            "SELECT id FROM sessions WHERE owner = $1 AND $3 IN ('', kind) AND due_at IS NOT NULL
             UNION
             SELECT id FROM sessions
             WHERE owner = $1 AND $3 IN ('', kind) AND busy_worker IS NOT NULL
             UNION
             SELECT id FROM (
                 SELECT id FROM sessions WHERE owner = $1 AND $3 IN ('', kind)
                 ORDER BY sorted_at DESC LIMIT $2
             ) AS latest",
        )
        .bind(cx.user)
        .bind(i64::from(self.limit))
        .bind(self.kind.map_or("", SessionKind::name))
        .fetch_all(&mut *db)
        .await?;

        let mut list = SessionList::default();
        for row in table::get_many(&mut db, cx.user, &ids).await? {
            match row {
                Ok((session, _)) => list.sessions.push(session),
                Err(error) => list.damaged.push(error),
            }
        }
        list.sessions.sort_by_key(|session| {
            let waits_for_user = session.status == SessionStatus::Waiting;
            Reverse((waits_for_user, session.updated_at))
        });
        list.sessions.truncate(self.limit as usize);
        Ok(list)
    }
}

/// Returns one of the user's sessions.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GetSession {
    /// The session's id, or a unique prefix of it.
    pub id: String,
}

impl Op for GetSession {
    const NAME: &'static str = "sessions/get";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Session;

    async fn run(self, cx: &OpContext<'_>) -> Result<Session> {
        let mut db = cx.store.read().await?;
        let id = table::resolve_id_prefix(&mut db, cx.user, &self.id).await?;
        let (session, turns) = table::get(&mut db, cx.user, &id).await?;
        let has_expired = match turns.next_expiry() {
            Some(expiry) => expiry <= cx.store.now_micros(&mut db).await?,
            None => false,
        };
        if !has_expired {
            return Ok(session);
        }
        // A single command has one connection, which the write needs.
        drop(db);
        expire_leases(cx).await?;
        let mut db = cx.store.read().await?;
        let (session, _) = table::get(&mut db, cx.user, &id).await?;
        Ok(session)
    }
}
