//! Installs handlers for the signals that this program handles itself.

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::error::{Error, Result};

/// Spawns a thread that calls `handler` each time one of `signals` arrives.
pub fn spawn_handler(signals: &[i32], mut handler: impl FnMut(i32) + Send + 'static) -> Result<()> {
    let mut incoming = Signals::new(signals).map_err(|error| {
        Error::failed(format!("cannot catch signals: {error}")).with_source(error)
    })?;
    std::thread::spawn(move || {
        for signal in incoming.forever() {
            handler(signal);
        }
    });
    Ok(())
}

/// Spawns a thread that calls `handler` each time a signal asks this program to stop.
///
/// Those signals are SIGINT, SIGTERM and, unless it is being ignored, SIGHUP.
pub fn on_shutdown(mut handler: impl FnMut() + Send + 'static) -> Result<()> {
    let mut signals = vec![SIGINT, SIGTERM];
    if !is_ignored(SIGHUP) {
        signals.push(SIGHUP);
    }
    spawn_handler(&signals, move |_| handler())
}

/// Returns whether this process ignores `signal`, as it does SIGHUP when `nohup` has started it.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored_mask = status.lines().find_map(|line| {
        let hex_digits = line.strip_prefix("SigIgn:")?.trim();
        u64::from_str_radix(hex_digits, 16).ok()
    });
    // The lowest bit of the mask stands for signal 1.
    ignored_mask.is_some_and(|mask| (mask >> (signal - 1)) & 1 == 1)
}
