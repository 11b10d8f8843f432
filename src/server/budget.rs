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

/// The right to make an answer that may be large.
pub struct LargeAnswer {
    _making: Permit,
}

impl LargeAnswer {
    pub async fn begin() -> Self {
        Self { _making: MAKING_AN_ANSWER.acquire().await.ok() }
    }

    /// Waits until there is room for the body, which then keeps its share until it has been sent.
    pub async fn finish(self, bytes: Vec<u8>) -> Bytes {
        let permit = reserve(&ANSWER_BYTES, bytes.len()).await;
        Bytes::from_owner(Body { bytes, _permit: permit })
    }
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
    if bytes <= SMALL_BYTES {
        return None;
    }
    budget.acquire_many(bytes.min(BUDGET_BYTES) as u32).await.ok()
}
