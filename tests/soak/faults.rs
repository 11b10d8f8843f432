//! Injects faults into the servers and the workers.
//!
//! The servers have one fault at a time, and so does each worker. They are injected from separate
//! threads, so they can overlap.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rig::{RunExt, Server, World};

use crate::{LEASE_SECONDS, sleep_up_to};

/// The longest time for which a process is paused. It is one and a half leases, so that some pauses
/// let a lease expire and others do not.
const MAX_PAUSE_MILLIS: u64 = 1500 * LEASE_SECONDS;

/// The longest time before a killed replica is restarted.
const MAX_REPLICA_DOWNTIME_MILLIS: u64 = MAX_PAUSE_MILLIS / 2;

/// The longest time before `worker start` is run again after a worker or a manager was killed.
const MAX_WORKER_DOWNTIME_MILLIS: u64 = 1000;

/// The longest time between the end of one fault and the start of the next.
const MAX_FAULT_INTERVAL_MILLIS: u64 = 3000;

/// The longest time to wait for an agent to end a turn.
const WARM_AGENT_TIMEOUT: Duration = Duration::from_secs(3);

/// A kind of fault that the soak test injects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillReplica,
    PauseReplica,
    CrashPostgres,
    PausePostgres,
    KillWorker,
    PauseWorker,
    KillManager,
    KillWarmAgent,
}

const SERVER_FAULTS: [Fault; 4] =
    [Fault::KillReplica, Fault::PauseReplica, Fault::CrashPostgres, Fault::PausePostgres];
const WORKER_FAULTS: [Fault; 4] =
    [Fault::KillWorker, Fault::PauseWorker, Fault::KillManager, Fault::KillWarmAgent];

/// The number of different kinds of fault.
pub const FAULT_KIND_COUNT: usize = SERVER_FAULTS.len() + WORKER_FAULTS.len();

/// The number of times that each kind of fault was injected.
pub type FaultCounts = BTreeMap<Fault, usize>;

/// Kills and pauses random replicas and PostgreSQL, until the deadline.
pub fn inject_server_faults(replicas: &mut [Server], rng: Rng, deadline: Instant) -> FaultCounts {
    inject_in_rounds(SERVER_FAULTS, rng, deadline, |fault, rng| {
        let replica = &mut replicas[rng.usize(..replicas.len())];
        match fault {
            Fault::KillReplica => {
                replica.kill();
                sleep_up_to(rng, MAX_REPLICA_DOWNTIME_MILLIS);
                replica.restart();
            }
            Fault::PauseReplica => {
                replica.signal("STOP");
                sleep_up_to(rng, MAX_PAUSE_MILLIS);
                replica.signal("CONT");
            }
            Fault::PausePostgres => {
                rig::signal_postgres("STOP");
                sleep_up_to(rng, MAX_PAUSE_MILLIS);
                rig::signal_postgres("CONT");
            }
            // The only other server fault is `CrashPostgres`.
            _ => rig::crash_postgres(),
        }
        true
    })
}

/// Kills and pauses a host's worker, and kills its manager and its warm agents, until the deadline.
pub fn inject_worker_faults(
    host: &World,
    host_index: usize,
    rng: Rng,
    deadline: Instant,
) -> FaultCounts {
    inject_in_rounds(WORKER_FAULTS, rng, deadline, |fault, rng| {
        let (subcommand, signal, max_duration_millis) = match fault {
            Fault::KillWarmAgent => return kill_next_warm_agent(host),
            Fault::KillWorker => ("run", "KILL", MAX_WORKER_DOWNTIME_MILLIS),
            Fault::KillManager => ("manage", "KILL", MAX_WORKER_DOWNTIME_MILLIS),
            // The only other worker fault is `PauseWorker`.
            _ => ("run", "STOP", MAX_PAUSE_MILLIS),
        };
        let was_injected = signal_worker_process(host, subcommand, signal);
        sleep_up_to(rng, max_duration_millis);
        signal_worker_process(host, "run", "CONT");

        // Restart the worker if it is down, as systemd would. This fails while the store is
        // unavailable, and is then tried again after the next fault.
        start_worker(host, host_index);
        was_injected
    })
}

/// Has the next agent that ends a turn on `host` die just after it. Returns whether one has.
fn kill_next_warm_agent(host: &World) -> bool {
    let marker = host.write("home/die-when-warm", "");
    let deadline = Instant::now() + WARM_AGENT_TIMEOUT;
    while marker.exists() && Instant::now() < deadline {
        std::thread::sleep(WARM_AGENT_TIMEOUT / 100);
    }
    std::fs::remove_file(marker).is_err()
}

/// Starts the host's worker unless it is already running, and returns whether it is running.
pub fn start_worker(host: &World, host_index: usize) -> bool {
    let output = host.command_line(&format!("cyborgy worker start --name w{host_index}")).run();
    output.status.success()
}

/// Calls `inject` in rounds until the deadline. Each round has every fault once, in a random order.
/// `inject` returns whether it found a process to act on, and only then is the fault counted.
fn inject_in_rounds(
    mut faults: [Fault; 4],
    mut rng: Rng,
    deadline: Instant,
    mut inject: impl FnMut(Fault, &mut Rng) -> bool,
) -> FaultCounts {
    let mut counts = FaultCounts::new();
    while Instant::now() < deadline {
        rng.shuffle(&mut faults);
        for fault in faults {
            sleep_up_to(&mut rng, MAX_FAULT_INTERVAL_MILLIS);
            if inject(fault, &mut rng) {
                *counts.entry(fault).or_default() += 1;
            }
        }
    }
    counts
}

/// Sends a signal to the host's `cyborgy worker SUBCOMMAND` process, and returns whether there was
/// one. The subcommand `run` is the worker itself, and `manage` is its manager.
fn signal_worker_process(host: &World, subcommand: &str, signal: &str) -> bool {
    let proc_dirs = host.proc_dirs();
    let Some(proc_dir) = proc_dirs.iter().find(|dir| runs_worker_subcommand(dir, subcommand))
    else {
        return false;
    };
    let pid = proc_dir.file_name().unwrap().display();
    let kill_command = format!("kill -{signal} {pid}");
    host.command("/bin/sh").args(["-c", &kill_command]).run().status.success()
}

/// Returns whether the process with this `/proc` directory has the arguments `worker SUBCOMMAND`.
fn runs_worker_subcommand(proc_dir: &Path, subcommand: &str) -> bool {
    let command_line = std::fs::read_to_string(proc_dir.join("cmdline")).unwrap_or_default();
    command_line.contains(&format!("\0worker\0{subcommand}\0"))
}
