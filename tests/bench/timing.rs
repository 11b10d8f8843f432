//! How times and sizes are taken.

use std::process::{Command, Stdio};
use std::time::Instant;

const WARM_UP_ROUNDS: usize = 3;
const ROUNDS: usize = 60;

/// Each round takes one sample of everything, so that a busy moment hits all alike.
pub fn medians(round: impl Fn() -> Vec<f64>) -> Vec<f64> {
    let rounds: Vec<_> = (0..WARM_UP_ROUNDS + ROUNDS).map(|_| round()).collect();
    let samples = |column: usize| rounds[WARM_UP_ROUNDS..].iter().map(move |round| round[column]);
    (0..rounds[0].len()).map(|column| percentile(samples(column).collect(), 50)).collect()
}

pub fn percentile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() * percent / 100]
}

pub fn time_ms<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1000.0
}

pub fn time_to_exit_ms(mut command: Command) -> f64 {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    milliseconds(|| assert!(command.status().unwrap().success(), "{command:?}"))
}

pub fn peak_memory_mib(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix(" kB"));
    peak.unwrap().trim().parse::<f64>().unwrap() / 1024.0
}
