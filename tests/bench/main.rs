//! Measures Cyborgy beside its peer. `scripts/bench` builds both and runs this.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::print_stdout,
    reason = "a benchmark prints, and fails by panicking"
)]

mod extensions;
mod pages;
mod pipeline;
mod recall;
mod speed;
mod worker;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

fn main() -> ExitCode {
    rig::World::assert_offline();
    let peer =
        |name| PathBuf::from(std::env::var_os(name).expect("run this through scripts/bench"));
    let mut targets = speed::measure(&peer("CYBORGY_BENCH_CYBORGY"));
    targets.extend(pipeline::measure(&peer("CYBORGY_BENCH_CYBERVISOR")));
    targets.extend(worker::measure());
    targets.push(pages::measure());
    targets.extend(extensions::measure());
    targets.extend(
        std::env::args_os().nth(1).into_iter().flat_map(|data| recall::measure(Path::new(&data))),
    );

    println!("| Measure | Cyborgy | Compared with | Target | Met |\n|---|---|---|---|---|");
    for Target { measure, ours, peer, target, is_met } in &targets {
        println!(
            "| {measure} | {ours} | {peer} | {target} | {} |",
            if *is_met { "yes" } else { "NO" }
        );
    }
    if targets.iter().all(|target| target.is_met) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

struct Target {
    measure: String,
    ours: String,
    peer: String,
    target: &'static str,
    is_met: bool,
}
