//! The general retry helper, which repeats a call to an unavailable store with exponential backoff.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::error::{ErrorKind, Result};

const INITIAL_DELAY: Duration = Duration::from_millis(25);
/// The longest delay between attempts, before jitter adds up to as much again. It is short compared
/// with a lease (a process's time-limited claim on a turn), so that a lease can still be renewed in
/// time when the server comes back.
const MAX_DELAY: Duration = Duration::from_millis(1500);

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
    /// The delays that are yet to come, or `None` before the first failure.
    delays: Option<ExponentialBackoff>,
}

impl Backoff {
    /// Returns whether [`Self::sleep`] has been called, which means that an attempt has failed.
    pub fn has_failed(&self) -> bool {
        self.delays.is_some()
    }

    /// Counts a failure, and sleeps about twice as long as the last time, up to a limit.
    ///
    /// The delay is randomised, so that many clients do not all retry at the same moment.
    pub async fn sleep(&mut self) {
        let delays = self.delays.get_or_insert_with(|| {
            ExponentialBuilder::new()
                .with_min_delay(INITIAL_DELAY)
                .with_max_delay(MAX_DELAY)
                .with_jitter()
                .without_max_times()
                .build()
        });
        tokio::time::sleep(delays.next().unwrap_or(MAX_DELAY)).await;
    }
}
