//! Measures Cyborgy beside its peer. `scripts/bench` builds both and runs this.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::print_stdout,
    reason = "a benchmark prints, and fails by panicking"
)]

mod extensions;
mod load;
mod pipeline;
mod recall;
mod recall_speed;
mod scale;
mod speed;
mod timing;
mod worker;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

fn main() -> ExitCode {
    rig::World::assert_offline();
    let peer =
        |name| PathBuf::from(std::env::var_os(name).expect("run this through scripts/bench"));
    let data = std::env::args_os().nth(1);
    let with_data = |measure: fn(&Path) -> Vec<Target>| {
        data.as_ref().map(|data| measure(Path::new(data))).unwrap_or_default()
    };
    let parts: [(&str, &dyn Fn() -> Vec<Target>); 8] = [
        ("speed", &|| speed::measure(&peer("CYBORGY_BENCH_CYBORGY"))),
        ("pipeline", &|| pipeline::measure(&peer("CYBORGY_BENCH_CYBERVISOR")).into()),
        ("worker", &worker::measure),
        ("extensions", &extensions::measure),
        ("recall", &|| with_data(recall::measure)),
        ("recall_speed", &|| with_data(recall_speed::measure)),
        ("load", &load::measure),
        ("scale", &scale::measure),
    ];
    let only = std::env::var("CYBORGY_BENCH_ONLY").ok();
    let is_chosen =
        |part| only.as_ref().is_none_or(|only| only.split(',').any(|name| name == part));
    let chosen = parts.into_iter().filter(|(part, _)| is_chosen(*part));
    let targets = Vec::from_iter(chosen.flat_map(|(_, measure)| measure()));
    assert!(!targets.is_empty(), "CYBORGY_BENCH_ONLY names no part that can run");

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
