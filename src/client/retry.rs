//! Retries calls to a store that is unavailable, with exponential backoff.

use std::time::{Duration, Instant};

use crate::error::{ErrorKind, Result};
use crate::sys;

const INITIAL_DELAY: Duration = Duration::from_millis(50);
/// The longest delay between attempts. It is short compared with a lease, so that a server which
/// comes back before a lease expires is also reached before then.
const MAX_DELAY: Duration = Duration::from_secs(3);
/// The number of times that the delay may double, which keeps the multiplier from overflowing.
const MAX_DOUBLINGS: u32 = 16;
/// The smallest share of a delay that is left after jitter has shortened it.
const MIN_JITTERED_PERCENT: u32 = 50;

/// Calls `attempt` until it returns anything but an [`ErrorKind::Unavailable`] error, or until
/// `timeout` has passed, and returns its last result. A running attempt is never interrupted.
pub async fn retry<T, F: Future<Output = Result<T>>>(
    timeout: Duration,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let started_at = Instant::now();
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) if error.kind != ErrorKind::Unavailable => return Err(error),
            Err(error) if started_at.elapsed() >= timeout => return Err(error),
            Err(_) => {}
        }
        backoff.sleep().await;
    }
}

/// The state of an exponential backoff with jitter.
#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Returns whether [`Self::sleep`] has been called, which means that an attempt has failed.
    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    /// Counts a failure, and sleeps about twice as long as the last time, up to a limit.
    ///
    /// The delay is randomised, so that many clients do not all retry at the same moment.
    pub async fn sleep(&mut self) {
        let multiplier = 1 << self.failures.min(MAX_DOUBLINGS);
        let delay = INITIAL_DELAY.saturating_mul(multiplier).min(MAX_DELAY);
        self.failures = self.failures.saturating_add(1);

        let random = sys::random_u32().unwrap_or(0);
        let percent = MIN_JITTERED_PERCENT + random % (100 - MIN_JITTERED_PERCENT);
        tokio::time::sleep(delay * percent / 100).await;
    }
}
