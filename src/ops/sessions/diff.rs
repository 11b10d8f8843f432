//! Stores and reads the Git diff of a session's folder.
//!
//! The worker uploads the diff, so that it can be read even while the worker is offline.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::txn::SessionTxn;
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::ids::SessionId;
use crate::model::session::{self, Lease};
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::ops::{Op, OpContext};

/// Replaces the stored diff of a session. Only the holder of the session's lease, which is the
/// process that runs the current turn, may do this.
#[derive(Clone, Serialize, Deserialize)]
pub struct SaveDiff {
    pub lease: Lease,
    pub diff: String,
    /// The commit that is checked out at the end of the turn, or `None` for a diff during the turn.
    pub head_commit: Option<String>,
}

impl Op for SaveDiff {
    const NAME: &'static str = "sessions/save-diff";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        limits::DIFF_BYTES.check(self.diff.len())?;
        text::reject_nul(&self.diff)?;

        session::validate_commit(self.head_commit.as_deref())?;
        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &self.lease.session).await?;
        txn.check_lease(&self.lease)?;
        txn.session.head_commit = self.head_commit;
        sqlx::query(
            "INSERT INTO diffs (session, diff, taken_at) VALUES ($1, $2, $3)
             ON CONFLICT (session) DO UPDATE SET diff = $2, taken_at = $3",
        )
        .bind(&self.lease.session)
        .bind(self.diff)
        .bind(txn.now)
        .execute(&mut *db)
        .await?;
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}

/// Returns the stored diff of a session and the time at which it was taken, if there is one.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetDiff {
    pub session: SessionId,
}

impl Op for GetDiff {
    const NAME: &'static str = "sessions/diff";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<(String, Timestamp)>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let row: Option<(String, UnixMicros)> = sqlx::query_as(
            "SELECT diff, taken_at FROM diffs JOIN sessions ON id = diffs.session
             WHERE owner = $1 AND id = $2",
        )
        .bind(cx.user)
        .bind(&self.session)
        .fetch_optional(cx.store.read_pool())
        .await?;
        let Some((diff, taken_at)) = row else { return Ok(None) };
        Ok(Some((diff, taken_at.to_timestamp()?)))
    }
}
