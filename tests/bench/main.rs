//! Measures Cyborgy against its performance targets and the programs that it is compared with.
//!
//! `scripts/bench` builds those programs and then runs this one.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::print_stdout,
    reason = "a benchmark prints, and fails by panicking"
)]

mod checkpoints;
mod extensions;
mod history;
mod history_corpus;
mod import;
mod load;
mod meaning;
mod pages;
mod pipeline;
mod recall;
mod recall_speed;
mod sandbox;
mod scale;
mod speed;
mod timing;
mod warm;
mod worker;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// One row of the results table: a measurement and the target that it has to meet.
struct Target {
    /// The description of what was measured.
    description: String,
    /// Cyborgy's result.
    result: String,
    /// The result that Cyborgy's is compared with, from another program or from a baseline.
    compared_with: String,
    /// The description of the target.
    target: &'static str,
    is_met: bool,
}

fn main() -> ExitCode {
    rig::World::assert_offline();

    // The search benchmarks need data sets, and are skipped unless the arguments name some.
    let data_paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let with_first_data = |measure: fn(&Path) -> Vec<Target>| {
        data_paths.first().map(|path| measure(path)).unwrap_or_default()
    };
    let benchmarks: [(&str, &dyn Fn() -> Vec<Target>); 15] = [
        ("speed", &|| speed::measure(&peer_dir("CYBORGY_BENCH_CYBORGY"))),
        ("pipeline", &|| pipeline::measure(&peer_dir("CYBORGY_BENCH_CYBERVISOR")).into()),
        ("checkpoints", &checkpoints::measure),
        ("sandbox", &|| sandbox::measure(&peer_dir("CYBORGY_BENCH_SANDBOX_RUNTIME"))),
        ("history", &|| history::measure(&peer_dir("CYBORGY_BENCH_HISTORY_PEERS"))),
        ("worker", &worker::measure),
        ("warm", &warm::measure),
        ("extensions", &extensions::measure),
        ("recall", &|| data_paths.iter().flat_map(|path| recall::measure(path)).collect()),
        ("recall_speed", &|| with_first_data(recall_speed::measure)),
        ("import", &|| with_first_data(import::measure)),
        ("meaning", &|| with_first_data(meaning::measure)),
        ("load", &load::measure),
        ("pages", &pages::measure),
        ("scale", &scale::measure),
    ];

    let mut targets = Vec::new();
    for (name, measure) in benchmarks {
        if is_selected(name) {
            targets.extend(measure());
        }
    }
    assert!(!targets.is_empty(), "CYBORGY_BENCH_ONLY names no part that can run");

    print_table(&targets);
    if targets.iter().all(|target| target.is_met) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the folder in which a program to compare with is installed. `scripts/bench` passes its
/// path in the environment variable `variable`.
fn peer_dir(variable: &str) -> PathBuf {
    std::env::var_os(variable).expect("run this through scripts/bench").into()
}

/// Returns whether `CYBORGY_BENCH_ONLY` lists `benchmark`, or is not set.
fn is_selected(benchmark: &str) -> bool {
    let Ok(selected) = std::env::var("CYBORGY_BENCH_ONLY") else { return true };
    selected.split(',').any(|name| name == benchmark)
}

/// Prints the results as a Markdown table.
fn print_table(targets: &[Target]) {
    println!("| Measure | Cyborgy | Compared with | Target | Met |");
    println!("|---|---|---|---|---|");
    for Target { description, result, compared_with, target, is_met } in targets {
        let verdict = if *is_met { "yes" } else { "NO" };
        println!("| {description} | {result} | {compared_with} | {target} | {verdict} |");
    }
}
