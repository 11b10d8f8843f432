//! How soon a worker answers, and what it costs while idle.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rig::{Server, World};

use crate::Target;
use crate::timing::{percentile, time_to_exit};

const SENDS: usize = 200;
/// Two of its waits for orders, and their renewals.
const IDLE: Duration = Duration::from_secs(45);

pub fn measure() -> Vec<Target> {
    let server = Server::start();
    let (embedded, remote) = (World::embedded(), server.client("bench --full"));
    let worlds = [("embedded", &embedded), ("through a server", &remote)];
    let _workers = worlds.map(|(_, world)| world.worker(""));
    let mut targets = Vec::from(worlds.map(|(backend, world)| latency(backend, world)));

    let ticks = |world: &World| {
        sum_over(world, "stat", |stat| stat.split(' ').skip(13).take(2).map(number).sum())
    };
    let before = worlds.map(|(_, world)| ticks(world));
    std::thread::sleep(IDLE);
    for ((backend, world), before) in worlds.into_iter().zip(before) {
        // A tick is a hundredth of a second.
        let percent = (ticks(world) - before) / IDLE.as_secs_f64();
        let mebibytes = |sizes: &str, field: &str| {
            number(sizes.split(field).nth(1).unwrap().split_whitespace().next().unwrap()) / 1024.0
        };
        let both = |field| sum_over(world, "smaps_rollup", |sizes| mebibytes(sizes, field));
        let pid = &world.json("cyborgy worker status")["running"]["pid"];
        let sizes = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        let (resident, sum, share) = (mebibytes(&sizes, "\nRss:"), both("\nRss:"), both("\nPss:"));
        targets.push(Target {
            measure: format!("Idle worker after {SENDS} turns, {backend}"),
            ours: format!("{resident:.1} MiB, {percent:.2}% of a core"),
            peer: format!("with its manager: RSS {sum:.1} MiB, PSS {share:.1} MiB"),
            target: "20 MiB, 0.5%",
            is_met: resident < 20.0 && percent < 0.5,
        });
    }
    targets
}

/// From starting `sessions send --wait` to reading the first of the agent's text from it.
fn latency(backend: &str, world: &World) -> Target {
    let id = world.ok("cyborgy sessions start --agent mock hello");
    let round = |_| {
        let started = Instant::now();
        let mut send = world
            .line(&format!("cyborgy sessions send {id} --wait hello"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut answer = BufReader::new(send.stdout.take().unwrap());
        assert!(answer.fill_buf().unwrap().starts_with(b"The mock"));
        let elapsed = started.elapsed().as_secs_f64() * 1000.0;
        assert!(send.wait().unwrap().success());
        (elapsed, time_to_exit(world.line(&format!("cyborgy sessions show {id}"))))
    };
    let (sends, shows) = (0..SENDS).map(round).unzip();
    let [send, show] = [sends, shows].map(|samples| percentile(samples, 95));
    Target {
        measure: format!("Send to first event at p95, {backend}"),
        ours: format!("{send:.1} ms"),
        peer: format!("our `sessions show`: {show:.1} ms"),
        target: "50 ms",
        is_met: send < 50.0,
    }
}

fn sum_over(world: &World, file: &str, read: impl Fn(&str) -> f64) -> f64 {
    let processes = world.process_folders();
    assert!(!processes.is_empty(), "the worker has gone");
    processes
        .iter()
        .map(|process| read(&std::fs::read_to_string(process.join(file)).unwrap()))
        .sum()
}

fn number(text: &str) -> f64 {
    text.parse().unwrap()
}
