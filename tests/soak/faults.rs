//! What goes wrong. Servers and workers each have one fault at a time, so the two kinds overlap.

use std::collections::BTreeMap;
use std::time::Instant;

use fastrand::Rng;
use rig::{Run, Server, World};

use crate::{LEASE_SECONDS, nap};

const LONGEST_MILLISECONDS: u64 = 1500 * LEASE_SECONDS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillReplica,
    PauseReplica,
    CrashPostgres,
    KillWorker,
    PauseWorker,
    KillManager,
}

/// How often each has struck.
type Tally = BTreeMap<Fault, usize>;

pub fn inject_server_faults(replicas: &mut [Server], rng: Rng, until: Instant) -> Tally {
    let faults = [Fault::KillReplica, Fault::PauseReplica, Fault::CrashPostgres];
    in_rounds(faults, rng, until, |fault, rng| {
        let replica = &mut replicas[rng.usize(..replicas.len())];
        match fault {
            Fault::KillReplica => {
                replica.kill();
                nap(rng, LONGEST_MILLISECONDS / 2);
                replica.restart();
            }
            Fault::PauseReplica => {
                replica.signal("STOP");
                nap(rng, LONGEST_MILLISECONDS);
                replica.signal("CONT");
            }
            _ => rig::crash_postgres(),
        }
        true
    })
}

pub fn inject_worker_faults(hosts: &[World], rng: Rng, until: Instant) -> Tally {
    let faults = [Fault::KillWorker, Fault::PauseWorker, Fault::KillManager];
    in_rounds(faults, rng, until, |fault, rng| {
        let number = rng.usize(..hosts.len());
        let signal = |command, name| signal(&hosts[number], command, name);
        let has_struck = match fault {
            Fault::KillWorker => signal("run", "KILL"),
            Fault::KillManager => signal("manage", "KILL"),
            _ => signal("run", "STOP"),
        };
        nap(rng, if fault == Fault::PauseWorker { LONGEST_MILLISECONDS } else { 1000 });
        signal("run", "CONT");
        // As systemd would. While the store is away, this fails.
        for (number, host) in hosts.iter().enumerate() {
            start_worker(host, number);
        }
        has_struck
    })
}

/// Answers whether it runs.
pub fn start_worker(host: &World, number: usize) -> bool {
    host.line(&format!("cyborgy worker start --name w{number}")).run().status.success()
}

/// Each round has every fault, in a random order. `strike` answers whether it found a victim.
fn in_rounds(
    mut faults: [Fault; 3],
    mut rng: Rng,
    until: Instant,
    mut strike: impl FnMut(Fault, &mut Rng) -> bool,
) -> Tally {
    let mut tally = Tally::new();
    while Instant::now() < until {
        rng.shuffle(&mut faults);
        for fault in faults {
            nap(&mut rng, 3000);
            if strike(fault, &mut rng) {
                *tally.entry(fault).or_default() += 1;
            }
        }
    }
    tally
}

/// Signals the host's `worker COMMAND`, and answers whether there is one.
fn signal(host: &World, command: &str, name: &str) -> bool {
    let is_it = |process: &&std::path::PathBuf| {
        let line = std::fs::read_to_string(process.join("cmdline")).unwrap_or_default();
        line.contains(&format!("\0worker\0{command}\0"))
    };
    host.process_folders().iter().find(is_it).is_some_and(|process| {
        let kill = format!("kill -{name} {}", process.file_name().unwrap().display());
        host.command("/bin/sh").args(["-c", &kill]).run().status.success()
    })
}
