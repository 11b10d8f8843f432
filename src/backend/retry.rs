//! Pauses between attempts to reach a store that is away.

use std::time::{Duration, Instant};

use crate::error::{ErrorKind, Result};
use crate::sys;

const FIRST: Duration = Duration::from_millis(50);
/// Short beside a lease, so that a server which is back in time is reached in time.
const LONGEST: Duration = Duration::from_secs(3);

/// Tries again while the store is away, for up to `patience`.
pub async fn retry<T, F: Future<Output = Result<T>>>(
    patience: Duration,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let (started, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        match attempt().await {
            Err(error) if error.kind == ErrorKind::Unavailable && started.elapsed() < patience => {}
            answer => return answer,
        }
        backoff.sleep().await;
    }
}

#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    /// Each pause is about twice the last. Chance keeps a fleet from returning all at once.
    pub async fn sleep(&mut self) {
        let pause = FIRST.saturating_mul(1 << self.failures.min(16)).min(LONGEST);
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(pause * (50 + sys::random_u32().unwrap_or(0) % 50) / 100).await;
    }
}
