//! Limits guesses at what is secret. The count is in the store, so that all replicas share it.

use jiff::SignedDuration;

use super::micros_from_now;
use crate::error::{self, Error, Result};
use crate::ops::now_micros;
use crate::store::Store;

const THROTTLE_MINUTES: i64 = 15;
/// An office shares one address.
const REQUESTS_FROM_A_PEER: i64 = 200;

pub(super) async fn throttle_peer(store: &Store, peer: &str) -> Result<()> {
    throttle(store, &format!("peer {peer}"), REQUESTS_FROM_A_PEER).await
}

/// Counts an attempt before it is made, so that many at once cannot all slip under the limit.
pub(super) async fn throttle(store: &Store, subject: &str, allowed: i64) -> Result<()> {
    // Whoever is over the limit does not get to queue with the writers.
    let counted =
        sqlx::query_scalar("SELECT count FROM attempts WHERE subject = $1 AND expires_at > $2");
    let mut count: i64 = counted
        .bind(subject)
        .bind(now_micros())
        .fetch_optional(store.read_pool())
        .await?
        .map_or(1, |count: i64| count + 1);
    if count <= allowed {
        let mut db = store.write().await?;
        sqlx::query("DELETE FROM attempts WHERE expires_at <= $1")
            .bind(now_micros())
            .execute(&mut *db)
            .await?;
        let counting = sqlx::query_scalar(
            "INSERT INTO attempts (subject, count, expires_at) VALUES ($1, 1, $2)
             ON CONFLICT (subject) DO UPDATE SET count = attempts.count + 1 RETURNING count",
        );
        count = counting
            .bind(subject)
            .bind(micros_from_now(SignedDuration::from_mins(THROTTLE_MINUTES)))
            .fetch_one(&mut *db)
            .await?;
        db.commit().await?;
    }
    match count <= allowed {
        true => Ok(()),
        false => Err(Error::new(error::ErrorKind::Throttled, "there have been too many attempts")
            .hint(format!("try again in {THROTTLE_MINUTES} minutes"))),
    }
}
