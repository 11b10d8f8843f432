//! Keeps the log of calls to extension APIs, including the calls that were refused.
//!
//! The log holds neither inputs nor responses, because they may be private.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::ids::SessionId;
use crate::model::name::Name;
use crate::model::time::UnixMicros;
use crate::ops::{Op, OpContext, now_micros};
use crate::store::{Db, decode_json};

/// The length of time for which a call stays in the log.
const RETENTION_PERIOD: Duration = Duration::from_hours(90 * 24);

/// The log entry for one call to an extension API.
#[derive(Debug, Serialize, Deserialize)]
pub struct ApiCallRecord {
    pub id: String,
    pub called_at: Timestamp,
    pub user: String,
    pub workspace: String,
    /// The role that was in effect for the call.
    pub role: Option<Name>,
    pub agent: Option<String>,
    /// The id of the session whose agent made the call, if the call came from within a turn.
    pub session: Option<SessionId>,
    pub api: Name,
    pub operation: String,
    /// The HTTP status that the API returned, or else one of `refused`, `invalid`, `failed` and
    /// `unfinished`.
    pub result: String,
}

/// An operation that lists logged calls, newest first. An owner of the server sees the calls of all
/// users, and a member sees only their own.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListApiCalls {
    pub limit: u32,
    /// The number of calls to pass over.
    #[serde(default)]
    pub skip: u32,
}

impl Op for ListApiCalls {
    const NAME: &'static str = "apis/log";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<ApiCallRecord>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<ApiCallRecord>> {
        // An empty filter matches the calls of all users.
        let user_filter = if cx.principal.is_owner { "" } else { cx.user };
        let rows: Vec<String> = sqlx::query_scalar(
            "SELECT record FROM api_calls WHERE $1 IN ('', owner) ORDER BY called_at DESC
             LIMIT $2 OFFSET $3",
        )
        .bind(user_filter)
        .bind(i64::from(self.limit))
        .bind(i64::from(self.skip))
        .fetch_all(cx.store.read_pool())
        .await?;
        rows.iter().map(|json| decode_json(json, "a logged API call")).collect()
    }
}

/// Deletes the records that are past the retention period.
pub async fn purge_old_calls(db: &mut Db) -> Result<()> {
    let cutoff = now_micros() - RETENTION_PERIOD;
    sqlx::query("DELETE FROM api_calls WHERE called_at < $1").bind(cutoff).execute(db).await?;
    Ok(())
}

/// Inserts or updates a record, and deletes the records that are past the retention period.
pub async fn save(cx: &OpContext<'_>, record: &ApiCallRecord) -> Result<()> {
    let mut db = cx.store.write().await?;
    let called_at = UnixMicros::from(record.called_at);
    purge_old_calls(&mut db).await?;
    sqlx::query(
        "INSERT INTO api_calls (id, owner, called_at, record) VALUES ($1, $2, $3, $4)
         ON CONFLICT (id) DO UPDATE SET record = $4",
    )
    .bind(&record.id)
    .bind(cx.user)
    .bind(called_at)
    .bind(serde_json::to_string(record)?)
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    Ok(())
}
