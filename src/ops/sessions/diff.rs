//! The Git diff of a session's folder. Its worker sends it, so it can be read when that is away.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::txn::SessionTxn;
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::session::{self, Lease};
use crate::model::{limits, text};
use crate::ops::{Op, OpContext, timestamp_from_micros};

#[derive(Clone, Serialize, Deserialize)]
pub struct SaveDiff {
    pub lease: Lease,
    pub diff: String,
}

impl Op for SaveDiff {
    const NAME: &'static str = "sessions/save-diff";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        limits::EVENT_BYTES.check(self.diff.len()).and(text::reject_nul(&self.diff))?;
        let mut db = cx.store.write().await?;
        let mut ledger = SessionTxn::open(&mut db, cx, &self.lease.session).await?;
        ledger.renew_lease(&self.lease, 0, 0)?;
        sqlx::query(
            "INSERT INTO diffs (session, diff, taken_at) VALUES ($1, $2, $3)
             ON CONFLICT (session) DO UPDATE SET diff = $2, taken_at = $3",
        )
        .bind(&self.lease.session)
        .bind(self.diff)
        .bind(ledger.now_micros)
        .execute(&mut *db)
        .await?;
        ledger.commit(db, cx.store).await.map(drop)
    }
}

/// With the time at which it was taken.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetDiff {
    pub session: String,
}

impl Op for GetDiff {
    const NAME: &'static str = "sessions/diff";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Option<(String, Timestamp)>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        session::validate_id(&self.session)?;
        let query = sqlx::query_as(
            "SELECT diff, taken_at FROM diffs JOIN sessions ON id = diffs.session
             WHERE owner = $1 AND id = $2",
        );
        let row: Option<(String, i64)> =
            query.bind(cx.user).bind(&self.session).fetch_optional(cx.store.read_pool()).await?;
        row.map(|(diff, time)| Ok((diff, timestamp_from_micros(time)?))).transpose()
    }
}
