//! Limits the total memory of large request and response bodies. Small bodies do not count against
//! the budget, and never wait for room in it.

use axum::body::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

/// The size up to which a body is exempt from the budget. A worker's batch of events is smaller, so
/// a large upload never delays such a batch, which also renews the worker's claim on its turn.
const MAX_SMALL_BODY_BYTES: usize = 4 << 20;
/// The size of the budget for requests, and of the separate budget for responses.
const BUDGET_BYTES: usize = 64 << 20;

/// The budget for request bodies, with one permit per byte.
static REQUEST_BUDGET: Semaphore = Semaphore::const_new(BUDGET_BYTES);
/// The budget for response bodies, with one permit per byte.
static RESPONSE_BUDGET: Semaphore = Semaphore::const_new(BUDGET_BYTES);
/// The lock under which a response that may be large is first built. Its size is unknown until it
/// has been built, so such responses are built one at a time.
static RESPONSE_BUILD_LOCK: Semaphore = Semaphore::const_new(1);

/// A reservation in a budget, which is released on drop. A small body needs none.
pub type Permit = Option<SemaphorePermit<'static>>;

/// Waits until the budget has room for a request's body, and reserves that room. A body of unknown
/// length needs the whole budget.
pub async fn reserve_request(content_length: Option<usize>) -> Permit {
    reserve(&REQUEST_BUDGET, content_length.unwrap_or(BUDGET_BYTES)).await
}

/// Builds a response body that may be large. The body holds its reservation until it has been sent.
///
/// `build` returns any details that the caller needs, and the body. It must be safe to call twice,
/// because a body that does not fit in the budget is discarded and built again when there is room.
pub async fn build_large_response<T, E, F>(build: impl Fn() -> F) -> Result<(T, Bytes), E>
where
    F: Future<Output = Result<(T, Vec<u8>), E>>,
{
    let build_guard = RESPONSE_BUILD_LOCK.acquire().await;
    let (details, bytes) = build().await?;
    let size = bytes.len();
    if let Ok(permit) = RESPONSE_BUDGET.try_acquire_many(permits_needed(size)) {
        let body = ReservedBody { bytes, _permit: Some(permit) };
        return Ok((details, Bytes::from_owner(body)));
    }

    // Slow readers are holding the budget. While this request waits for them, it must not use
    // memory or block small responses.
    drop(bytes);
    drop(build_guard);
    let permit = reserve(&RESPONSE_BUDGET, size).await;
    let (details, bytes) = build().await?;
    let body = ReservedBody { bytes, _permit: permit };
    Ok((details, Bytes::from_owner(body)))
}

/// A response body that releases its reservation when it is dropped.
struct ReservedBody {
    bytes: Vec<u8>,
    _permit: Permit,
}

impl AsRef<[u8]> for ReservedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Waits until `budget` has room for a body of `size` bytes, and reserves that room.
async fn reserve(budget: &'static Semaphore, size: usize) -> Permit {
    let permits = permits_needed(size);
    if permits == 0 {
        return None;
    }
    budget.acquire_many(permits).await.ok()
}

/// Returns the number of permits for a body of `size` bytes. The number is capped at the whole
/// budget, because a larger reservation could never succeed.
fn permits_needed(size: usize) -> u32 {
    if size <= MAX_SMALL_BODY_BYTES { 0 } else { size.min(BUDGET_BYTES) as u32 }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    async fn build_body(size: usize) -> Bytes {
        let build = || async { Ok::<_, ()>(((), vec![0; size])) };
        let ((), body) = build_large_response(build).await.unwrap();
        body
    }

    #[test]
    fn a_large_response_waits_for_a_slow_reader_and_a_small_one_does_not() {
        let unsent_body = build_body(BUDGET_BYTES - 1).now_or_never().unwrap();

        let mut large_response = pin!(build_body(MAX_SMALL_BODY_BYTES + 1));
        assert!(large_response.as_mut().now_or_never().is_none());
        assert!(build_body(3).now_or_never().is_some());

        drop(unsent_body);
        assert_eq!(large_response.now_or_never().unwrap().len(), MAX_SMALL_BODY_BYTES + 1);
    }
}
