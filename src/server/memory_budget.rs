//! Bounds the memory that large requests and answers take together. Small ones never wait.

use axum::body::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

/// A worker's batch of events is smaller, so no upload holds up a lease.
const SMALL_BYTES: usize = 4 << 20;
const BUDGET_BYTES: usize = 64 << 20;

static REQUEST_BYTES: Semaphore = Semaphore::const_new(BUDGET_BYTES);
static ANSWER_BYTES: Semaphore = Semaphore::const_new(BUDGET_BYTES);
/// An answer's size is known only once it is made, so those that may be large are made one at a time.
static MAKING_AN_ANSWER: Semaphore = Semaphore::const_new(1);

/// A share of a budget, which is returned when this is dropped.
pub type Permit = Option<SemaphorePermit<'static>>;

/// Waits until there is room for a request's body. One of unknown length needs all of it.
pub async fn reserve_request(length: Option<usize>) -> Permit {
    reserve(&REQUEST_BYTES, length.unwrap_or(BUDGET_BYTES)).await
}

/// Makes an answer that may be large. Its body keeps a share of the budget until it has been sent.
/// `make` has to be safe to repeat, and returns the body beside whatever else its caller needs.
pub async fn build_large_response<T, E, F>(make: impl Fn() -> F) -> Result<(T, Bytes), E>
where
    F: Future<Output = Result<(T, Vec<u8>), E>>,
{
    let making = MAKING_AN_ANSWER.acquire().await;
    let (details, bytes) = make().await?;
    let size = bytes.len();
    if let Ok(permit) = ANSWER_BYTES.try_acquire_many(share(size)) {
        return Ok((details, Bytes::from_owner(Body { bytes, _permit: Some(permit) })));
    }
    // While it waits for slow readers, it must neither take memory nor hold up the small answers.
    drop(bytes);
    drop(making);
    let permit = reserve(&ANSWER_BYTES, size).await;
    let (details, bytes) = make().await?;
    Ok((details, Bytes::from_owner(Body { bytes, _permit: permit })))
}

struct Body {
    bytes: Vec<u8>,
    _permit: Permit,
}

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

async fn reserve(budget: &'static Semaphore, bytes: usize) -> Permit {
    match share(bytes) {
        0 => None,
        share => budget.acquire_many(share).await.ok(),
    }
}

/// Returns how much of a budget this many bytes take.
fn share(bytes: usize) -> u32 {
    if bytes <= SMALL_BYTES { 0 } else { bytes.min(BUDGET_BYTES) as u32 }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    async fn answer(size: usize) -> Bytes {
        let make = || async { Ok::<_, ()>(((), vec![0; size])) };
        build_large_response(make).await.unwrap().1
    }

    #[test]
    fn a_large_answer_waits_for_a_slow_reader_and_a_small_one_does_not() {
        let being_sent = answer(BUDGET_BYTES - 1).now_or_never().unwrap();
        let mut waiting = pin!(answer(SMALL_BYTES + 1));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert!(answer(3).now_or_never().is_some());
        drop(being_sent);
        assert_eq!(waiting.now_or_never().unwrap().len(), SMALL_BYTES + 1);
    }
}
