//! Rate-limits attempts to guess passwords and codes.
//!
//! The counts are kept in the store, so that all replicas of the server share them.

use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};
use crate::ops::now_micros;
use crate::store::Store;

/// The time from a subject's first attempt until its count is reset. A subject is the key under
/// which attempts are counted, such as a user name or a network address.
const THROTTLE_WINDOW_MINUTES: u64 = 15;
/// The number of attempts that one network address may make in each window. The limit is high
/// because a whole office can share one address.
const MAX_ATTEMPTS_PER_PEER: i64 = 200;

/// Counts an attempt from the network address `peer`, and fails if it has made too many.
pub(super) async fn throttle_peer(store: &Store, peer: &str) -> Result<()> {
    throttle(store, &format!("peer {peer}"), MAX_ATTEMPTS_PER_PEER).await
}

/// Counts an attempt under the key `subject`, and fails if that makes more than `max_attempts` in
/// the current window.
///
/// Call this before making the attempt, so that many concurrent attempts cannot all slip under the
/// limit.
pub(super) async fn throttle(store: &Store, subject: &str, max_attempts: i64) -> Result<()> {
    // Reading first means that a subject that has reached its limit costs no write transaction.
    let earlier_attempts = read_attempt_count(store, subject).await?;
    if earlier_attempts >= max_attempts {
        return Err(too_many_attempts_error());
    }
    let attempts = record_attempt(store, subject).await?;
    if attempts > max_attempts {
        return Err(too_many_attempts_error());
    }
    Ok(())
}

async fn read_attempt_count(store: &Store, subject: &str) -> Result<i64> {
    let count: Option<i64> =
        sqlx::query_scalar("SELECT count FROM attempts WHERE subject = $1 AND expires_at > $2")
            .bind(subject)
            .bind(now_micros())
            .fetch_optional(store.read_pool())
            .await?;
    Ok(count.unwrap_or(0))
}

/// Deletes all expired counts, adds one to the count of `subject`, and returns its new count.
async fn record_attempt(store: &Store, subject: &str) -> Result<i64> {
    let mut db = store.write().await?;
    sqlx::query("DELETE FROM attempts WHERE expires_at <= $1")
        .bind(now_micros())
        .execute(&mut *db)
        .await?;
    let window_end = now_micros() + Duration::from_mins(THROTTLE_WINDOW_MINUTES);
    let count = sqlx::query_scalar(
        "INSERT INTO attempts (subject, count, expires_at) VALUES ($1, 1, $2)
         ON CONFLICT (subject) DO UPDATE SET count = attempts.count + 1 RETURNING count",
    )
    .bind(subject)
    .bind(window_end)
    .fetch_one(&mut *db)
    .await?;
    db.commit().await?;
    Ok(count)
}

fn too_many_attempts_error() -> Error {
    Error::new(ErrorKind::Throttled, "there have been too many attempts")
        .hint(format!("try again in {THROTTLE_WINDOW_MINUTES} minutes"))
}
