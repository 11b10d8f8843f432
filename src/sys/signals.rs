//! Signals that we handle ourselves.

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::error::{Error, Result};

/// From now on, these signals call `handle`, on a thread of its own.
pub fn spawn_handler(signals: &[i32], handle: impl FnMut(i32) + Send + 'static) -> Result<()> {
    let mut caught = Signals::new(signals)
        .map_err(|error| Error::failed(format!("cannot catch signals: {error}")))?;
    std::thread::spawn(move || caught.forever().for_each(handle));
    Ok(())
}

/// Likewise for the signals that ask a program to stop.
pub fn on_shutdown(mut handle: impl FnMut() + Send + 'static) -> Result<()> {
    let hangup = Some(SIGHUP).filter(|signal| !is_ignored(*signal));
    spawn_handler(&Vec::from_iter([SIGINT, SIGTERM].into_iter().chain(hangup)), move |_| handle())
}

/// Whether we were started to ignore it, as `nohup` does with SIGHUP.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
