//! Measures how quickly a worker responds to a prompt, and its CPU and memory use while idle.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rig::{Server, World};

use crate::Target;
use crate::timing::{percentile, time_to_exit_ms};

/// The number of prompts that are sent to each worker.
const SEND_COUNT: usize = 200;
/// The time for which the workers are left idle. It covers two long polls for assignments, and the
/// lease renewals that go with them.
const IDLE_DURATION: Duration = Duration::from_secs(45);

const MAX_LATENCY_MS: f64 = 50.0;
const MAX_IDLE_MEMORY_MIB: f64 = 20.0;
const MAX_IDLE_CPU_PERCENT: f64 = 0.5;

/// The zero-based index of `utime` among the fields of `/proc/PID/stat`. The next field is `stime`.
const UTIME_FIELD_INDEX: usize = 13;

/// Measures one worker that uses the local store and one that uses a server.
pub fn measure() -> Vec<Target> {
    let server = Server::start();
    let local_world = World::with_local_store();
    let remote_world = server.new_client("bench --full");
    let worlds = [("embedded", &local_world), ("through a server", &remote_world)];
    let _workers = worlds.map(|(_, world)| world.start_worker(""));

    let mut targets = Vec::new();
    for (backend, world) in worlds {
        targets.push(measure_latency(backend, world));
    }

    let initial_ticks = worlds.map(|(_, world)| cpu_ticks(world));
    std::thread::sleep(IDLE_DURATION);
    for ((backend, world), ticks_before) in worlds.into_iter().zip(initial_ticks) {
        let idle_ticks = cpu_ticks(world) - ticks_before;
        targets.push(measure_idle_cost(backend, world, idle_ticks));
    }
    targets
}

/// Measures the time from spawning `sessions send --wait` until it prints the agent's first text.
/// For comparison, it also times `sessions show`, which does not involve the worker.
fn measure_latency(backend: &str, world: &World) -> Target {
    let id = world.run_ok("cyborgy sessions start --agent mock hello");
    let mut send_times = Vec::new();
    let mut show_times = Vec::new();
    for _ in 0..SEND_COUNT {
        let start = Instant::now();
        let mut send_process = world
            .command_line(&format!("cyborgy sessions send {id} --wait hello"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdout = BufReader::new(send_process.stdout.take().unwrap());
        assert!(stdout.fill_buf().unwrap().starts_with(b"The mock"));
        send_times.push(start.elapsed().as_secs_f64() * 1000.0);
        assert!(send_process.wait().unwrap().success());

        let show_command = world.command_line(&format!("cyborgy sessions show {id}"));
        show_times.push(time_to_exit_ms(show_command));
    }

    let send_p95_ms = percentile(send_times, 95);
    let show_p95_ms = percentile(show_times, 95);
    Target {
        description: format!("Send to first event at p95, {backend}"),
        result: format!("{send_p95_ms:.1} ms"),
        compared_with: format!("our `sessions show`: {show_p95_ms:.1} ms"),
        target: "50 ms",
        is_met: send_p95_ms < MAX_LATENCY_MS,
    }
}

/// Reads an idle worker's memory use, and reports it together with its CPU use. `idle_ticks` is the
/// CPU time that the worker and its manager used during [`IDLE_DURATION`].
fn measure_idle_cost(backend: &str, world: &World, idle_ticks: f64) -> Target {
    // A tick is a hundredth of a second, so one tick per second is one percent of a core.
    let cpu_percent = idle_ticks / IDLE_DURATION.as_secs_f64();

    let status = world.run_json("cyborgy worker status");
    let worker_pid = &status["running"]["pid"];
    let worker_smaps = std::fs::read_to_string(format!("/proc/{worker_pid}/smaps_rollup")).unwrap();
    let worker_rss = smaps_field_mib(&worker_smaps, "Rss");
    let total_mib =
        |field| sum_over_processes(world, "smaps_rollup", |smaps| smaps_field_mib(smaps, field));
    let total_rss = total_mib("Rss");
    let total_pss = total_mib("Pss");

    Target {
        description: format!("Idle worker after {SEND_COUNT} turns, {backend}"),
        result: format!("{worker_rss:.1} MiB, {cpu_percent:.2}% of a core"),
        compared_with: format!("with its manager: RSS {total_rss:.1} MiB, PSS {total_pss:.1} MiB"),
        target: "20 MiB, 0.5%",
        is_met: worker_rss < MAX_IDLE_MEMORY_MIB && cpu_percent < MAX_IDLE_CPU_PERCENT,
    }
}

/// Returns the user and system CPU time that the world's processes have used, in clock ticks.
fn cpu_ticks(world: &World) -> f64 {
    sum_over_processes(world, "stat", |stat| {
        stat.split(' ').skip(UTIME_FIELD_INDEX).take(2).map(parse_number).sum()
    })
}

/// Returns one of the sizes in the text of `/proc/PID/smaps_rollup`, in MiB.
fn smaps_field_mib(smaps: &str, field: &str) -> f64 {
    let (_, after_label) = smaps.split_once(&format!("\n{field}:")).unwrap();
    let size_kib = parse_number(after_label.split_whitespace().next().unwrap());
    size_kib / 1024.0
}

/// Reads `/proc/PID/<file_name>` for each of the world's processes, and returns the sum of the
/// values that `parse` extracts.
fn sum_over_processes(world: &World, file_name: &str, parse: impl Fn(&str) -> f64) -> f64 {
    let proc_dirs = world.proc_dirs();
    assert!(!proc_dirs.is_empty(), "the worker has gone");
    let mut total = 0.0;
    for proc_dir in proc_dirs {
        let text = std::fs::read_to_string(proc_dir.join(file_name)).unwrap();
        total += parse(&text);
    }
    total
}

fn parse_number(text: &str) -> f64 {
    text.parse().unwrap()
}
