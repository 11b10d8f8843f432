//! Removes the sessions that have been unused for longer than their user wants to keep them.

use std::num::NonZero;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::control::RemoveSession;
use crate::error::{ErrorKind, Result};
use crate::model::access::AccessLevel;
use crate::ops::{Op, OpContext};

const DAY: Duration = Duration::from_hours(24);
/// The number of one user's sessions that one round of housekeeping removes.
const BATCH_SIZE: i64 = 100;

/// Sets the number of days for which the user's sessions are kept. `None` keeps them for good.
#[derive(Debug, Serialize, Deserialize)]
pub struct SetRetention {
    pub days: Option<NonZero<u16>>,
}

impl Op for SetRetention {
    const NAME: &'static str = "sessions/set-retention";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        sqlx::query("DELETE FROM retention WHERE owner = $1")
            .bind(cx.user)
            .execute(&mut *db)
            .await?;
        if let Some(days) = self.days {
            let insert = sqlx::query("INSERT INTO retention (owner, days) VALUES ($1, $2)");
            insert.bind(cx.user).bind(i64::from(days.get())).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    }
}

/// Returns what [`SetRetention`] has set.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetRetention;

impl Op for GetRetention {
    const NAME: &'static str = "sessions/retention";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<u32>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<u32>> {
        let query = sqlx::query_scalar("SELECT days FROM retention WHERE owner = $1");
        let days: Option<i64> = query.bind(cx.user).fetch_optional(cx.store.read_pool()).await?;
        Ok(days.and_then(|days| days.try_into().ok()))
    }
}

/// Removes some of the user's expired sessions. One with a worktree stays, as that may hold work.
pub async fn remove_expired(cx: &OpContext<'_>) -> Result<()> {
    let Some(days) = GetRetention.run(cx).await? else { return Ok(()) };
    let mut db = cx.store.read().await?;
    let cutoff = cx.store.now_micros(&mut db).await? - DAY * days;
    let sql = "SELECT id FROM sessions WHERE owner = $1 AND updated_at < $2 AND has_worktree = 0
               AND due_at IS NULL AND busy_worker IS NULL LIMIT $3";
    let query = sqlx::query_scalar(sql).bind(cx.user).bind(cutoff).bind(BATCH_SIZE);
    let ids: Vec<String> = query.fetch_all(&mut *db).await?;
    drop(db);
    for session in ids {
        match (RemoveSession { session }).run(cx).await {
            // Another replica has removed it, or it has just been sent a prompt.
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {}
            result => result?,
        }
    }
    Ok(())
}
