//! Measures what checkpoints cost in a repository of 100,000 files, all of which are read-only.

use std::process::Stdio;
use std::time::Duration;

use rig::World;

use crate::Target;
use crate::timing::{medians_of_rounds, time_ms, time_to_exit_ms};

const FOLDER_COUNT: usize = 1000;
const FILES_PER_FOLDER: usize = 100;
const FILE_BYTES: usize = 4096;
const ROUNDS: usize = 5;
/// The number of moments, spread evenly over a run, at which a signal is tried.
const SIGNAL_MOMENTS: u32 = 10;

const PIPELINE: &str = "stages: [{name: A, read_only_paths: [src], contract: {routes: {ok: }}}]";

/// Runs the checkpoint benchmarks.
pub fn measure() -> Vec<Target> {
    let world = large_repository();
    let median_ms = medians_of_rounds(1, ROUNDS, || {
        let commands = ["cybervisor 'do it'", "git status"];
        commands.map(|line| time_to_exit_ms(world.command_line(line))).into()
    });
    let run_ms = median_ms[0];
    let run_count = ROUNDS + 1;
    let saved_files = rig::snapshot_tree(&world.path("home/.local/share"));
    let saved_bytes: usize = saved_files.values().map(Vec::len).sum();
    let saved_mb = (saved_bytes / run_count) as f64 / 1e6;
    let tree_mb = (FOLDER_COUNT * FILES_PER_FOLDER * FILE_BYTES) as f64 / 1e6;

    let run_time = Duration::from_secs_f64(run_ms / 1000.0);
    let delays = (0..SIGNAL_MOMENTS).map(|moment| run_time * moment / SIGNAL_MOMENTS);
    let signal_ms = delays.map(|delay| time_to_honour_signal_ms(&world, delay)).fold(0.0, f64::max);
    vec![
        Target {
            description: "A whole run with 100,000 read-only files".to_owned(),
            result: format!("{run_ms:.0} ms"),
            compared_with: format!("`git status`: {:.0} ms", median_ms[1]),
            target: "2 s",
            is_met: run_ms < 2000.0,
        },
        Target {
            description: "The checkpoints of that run".to_owned(),
            result: format!("{saved_mb:.0} MB"),
            compared_with: format!("the files: {tree_mb:.0} MB"),
            target: "a tenth of the files",
            is_met: saved_mb * 10.0 < tree_mb,
        },
        Target {
            description: "From SIGTERM to that run's exit, at worst".to_owned(),
            result: format!("{signal_ms:.0} ms"),
            compared_with: "-".to_owned(),
            target: "1 s",
            is_met: signal_ms < 1000.0,
        },
    ]
}

/// Returns a repository whose pipeline has one stage, in which the agent changes one free file.
fn large_repository() -> World {
    let mut world = World::new();
    world.append_to_path("/usr/bin:/bin");
    world.install_sandboxed_agent("echo $n >notes.txt; verdict A ok");
    world.write("app/cybervisor.yaml", PIPELINE);
    for folder in 0..FOLDER_COUNT {
        for file in 0..FILES_PER_FOLDER {
            let path = format!("app/src/module{folder}/file{file}.rs");
            world.write(&path, format!("{path:FILE_BYTES$}"));
        }
    }
    world.run_ok("git init --quiet");
    world.run_ok("git add --all");
    world
        .run_ok("git -c gc.auto=0 -c user.name=Test -c user.email=test@example.com commit -qm all");
    // The disk would otherwise still be busy with these files while the runs are timed.
    world.run_ok("sync");
    world
}

/// Starts a run, sends it SIGTERM after `delay`, and returns how long it then takes to exit.
fn time_to_honour_signal_ms(world: &World, delay: Duration) -> f64 {
    let mut command = world.command_line("cybervisor 'do it'");
    let mut run = command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    std::thread::sleep(delay);
    time_ms(|| {
        world.signal("TERM", run.id().into());
        run.wait().unwrap()
    })
}
