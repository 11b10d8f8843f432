//! Lists a user's sessions, and looks one up by its id.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use super::expiry::expire_leases;
use super::table;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::SessionId;
use crate::model::limits;
use crate::model::session::{Session, SessionKind, SessionStatus};
use crate::ops::{Op, OpContext};
use crate::store::Db;

/// Lists the user's sessions: first those that wait for the user, then the most recently updated.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListSessions {
    /// The maximum number of sessions to return.
    pub limit: u32,
    /// If set, only sessions of this kind are listed.
    pub kind: Option<SessionKind>,
    #[serde(default)]
    pub filter: SessionFilter,
}

/// A choice among a user's sessions. An empty text matches every session.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionFilter {
    /// A text that the title, the folder or the agent's name has, in any letter case.
    pub text: String,
    /// The id of a workspace.
    pub workspace: String,
    /// The name of a [`SessionStatus`].
    pub status: String,
    /// The number of matching sessions to pass over, among those that have no turn left.
    pub skip: u32,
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
        let mut db = cx.store.read().await?;
        let ids = self.select_ids(&mut db, cx.user).await?;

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

impl ListSessions {
    async fn select_ids(&self, db: &mut Db, owner: &str) -> Result<Vec<SessionId>> {
        let SessionFilter { text, workspace, status, skip } = &self.filter;
        for part in [text, workspace, status] {
            limits::QUERY_BYTES.check(part.len())?;
            crate::model::text::reject_nul(part)?;
        }
        // A plain comparison lets the database use its index of workspaces.
        let in_workspace = if workspace.is_empty() { "$5 = ''" } else { "workspace = $5" };
        let searched = "lower(title || ' ' || folder || ' ' || agent)";
        let matching = format!(
            "SELECT id FROM sessions WHERE owner = $1 AND $3 IN ('', kind) AND $6 IN ('', status)
             AND {in_workspace} AND ($4 = '' OR replace({searched}, lower($4), '') <> {searched})"
        );
        // A session that waits for the user may be too old to be among the latest. Such a session
        // always has a running turn (`due_at`) or a queued turn (`busy_worker`), so the first page
        // has all such sessions too.
        let sql = format!(
            "{matching} AND $7 = 0 AND due_at IS NOT NULL
             UNION {matching} AND $7 = 0 AND busy_worker IS NOT NULL
             UNION SELECT id FROM (
                 {matching} AND due_at IS NULL AND busy_worker IS NULL
                 ORDER BY sorted_at DESC LIMIT $2 OFFSET $7
             ) AS latest"
        );
        let query = sqlx::query_scalar(AssertSqlSafe(sql))
            .bind(owner)
            .bind(i64::from(self.limit))
            .bind(self.kind.map_or("", SessionKind::name))
            .bind(text.trim())
            .bind(workspace)
            .bind(status)
            .bind(i64::from(*skip));
        Ok(query.fetch_all(db).await?)
    }
}

/// Returns the number of the user's sessions that wait for them.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountWaitingSessions;

impl Op for CountWaitingSessions {
    const NAME: &'static str = "sessions/count-waiting";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = i64;

    async fn run(self, cx: &OpContext<'_>) -> Result<i64> {
        expire_leases(cx).await?;
        let sql = "SELECT COUNT(*) FROM sessions
                   WHERE owner = $1 AND busy_worker IS NOT NULL AND status = 'waiting'";
        Ok(sqlx::query_scalar(sql).bind(cx.user).fetch_one(cx.store.read_pool()).await?)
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
