//! Ends a run's work when the run is interrupted or out of time.

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::pipeline::graph::outcome::RunOutcome;

/// Awaits `work`, unless `interrupted` becomes true first. In that case `work` is dropped, which
/// ends every process that it has started, and the error is the outcome of the run.
pub async fn unless_interrupted<T>(
    interrupted: &watch::Receiver<bool>,
    work: impl Future<Output = T>,
) -> Result<T, RunOutcome> {
    let mut interrupted = interrupted.clone();
    tokio::select! {
        biased;
        _ = interrupted.wait_for(|is_set| *is_set) => Err(RunOutcome::Interrupted),
        result = work => Ok(result),
    }
}

/// Does what [`unless_interrupted`] does, but also drops `work` at `deadline`, and returns `None`.
pub async fn run_until<T>(
    interrupted: &watch::Receiver<bool>,
    deadline: Instant,
    work: impl Future<Output = T>,
) -> Result<Option<T>, RunOutcome> {
    // `timeout_at` would start the work even if the deadline has passed.
    if !*interrupted.borrow() && deadline <= Instant::now() {
        return Ok(None);
    }
    let result = unless_interrupted(interrupted, timeout_at(deadline, work)).await?;
    Ok(result.ok())
}
