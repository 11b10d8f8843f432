//! Ends the turns whose leases have expired. A lease is the exclusive right to run a turn.

use super::table::SessionRows;
use super::txn::SessionTxn;
use crate::error::Result;
use crate::model::ids::SessionId;
use crate::ops::OpContext;

/// Ends the turns of the user's sessions whose leases have expired.
///
/// Operations call this before they read sessions, because housekeeping calls it only once a
/// minute, and many stores have no process that does housekeeping.
pub async fn expire_leases(cx: &OpContext<'_>) -> Result<()> {
    // The block releases the read connection before any write begins.
    let expired_session_ids: Vec<SessionId> = {
        let mut db = cx.store.read_pool().acquire().await?;
        let now = cx.store.now_micros(&mut db).await?;
        sqlx::query_scalar("SELECT id FROM sessions WHERE owner = $1 AND due_at <= $2")
            .bind(cx.user)
            .bind(now)
            .fetch_all(&mut *db)
            .await?
    };
    for session_id in expired_session_ids {
        // Boxing keeps this function's future small. That matters because it is part of the future
        // of every long poll, and thousands of those can be waiting at once.
        Box::pin(expire_lease(cx, &session_id)).await?;
    }
    Ok(())
}

/// Opens a session and commits it, which ends its turn if the lease has expired.
async fn expire_lease(cx: &OpContext<'_>, session_id: &SessionId) -> Result<()> {
    let mut db = cx.store.write().await?;
    let rows = SessionRows::read(&mut db, &[session_id]).await?;
    // The session may have been removed in the meantime, and a damaged session must not keep the
    // other leases from expiring.
    let Ok(row) = rows.get(cx.user, session_id) else { return Ok(()) };
    let now = cx.store.now_micros(&mut db).await?;
    let txn = SessionTxn::from_row(&mut db, cx.store, cx.user, row, now, None).await?;
    txn.commit(db, cx.store).await?;
    Ok(())
}
