//! Helpers that measure time and memory, and summarize the samples.

use std::process::{Command, Stdio};
use std::time::Instant;

/// The number of initial rounds whose samples are discarded.
const WARM_UP_ROUNDS: usize = 3;
const MEASURED_ROUNDS: usize = 60;

/// Calls `run_round` repeatedly, and returns the median of each of the values that it returns.
///
/// Each round takes one sample of everything that is compared, so that a moment in which the
/// machine is busy affects all of them equally.
pub fn medians(run_round: impl Fn() -> Vec<f64>) -> Vec<f64> {
    medians_of_rounds(WARM_UP_ROUNDS, MEASURED_ROUNDS, run_round)
}

/// Does the same as [`medians`], with the given numbers of discarded and of measured rounds.
pub fn medians_of_rounds(
    warm_up_rounds: usize,
    measured_rounds: usize,
    run_round: impl Fn() -> Vec<f64>,
) -> Vec<f64> {
    for _ in 0..warm_up_rounds {
        run_round();
    }
    let rounds: Vec<_> = (0..measured_rounds).map(|_| run_round()).collect();
    let median_of_column = |column: usize| {
        let samples = rounds.iter().map(|round| round[column]).collect();
        percentile(samples, 50)
    };
    let column_count = rounds[0].len();
    (0..column_count).map(median_of_column).collect()
}

/// Returns the sample at the given percentile. `percent` must be less than 100.
pub fn percentile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() * percent / 100]
}

/// Runs `work` and returns how many milliseconds it took.
pub fn time_ms<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1000.0
}

/// Runs a command that must succeed, discarding its output, and returns how many milliseconds it
/// took.
pub fn time_to_exit_ms(mut command: Command) -> f64 {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    time_ms(|| {
        let status = command.status().unwrap();
        assert!(status.success(), "{command:?}");
    })
}

/// Returns the peak resident memory of a running process, in MiB.
pub fn peak_memory_mib(pid: u32) -> f64 {
    try_peak_memory_mib(pid).unwrap()
}

/// Does the same as [`peak_memory_mib`], but returns `None` if the process has exited.
pub fn try_peak_memory_mib(pid: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix(" kB"))?;
    let peak_kib: f64 = field.trim().parse().ok()?;
    Some(peak_kib / 1024.0)
}
