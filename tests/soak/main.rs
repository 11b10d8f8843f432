//! Runs the whole system under random faults, and then checks that nothing was lost, duplicated or
//! left running. `scripts/soak` runs this.
//!
//! The seed determines the faults and their durations. What a process is doing when a fault hits it
//! depends on the scheduler, so a run cannot be repeated exactly.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::print_stdout,
    reason = "a test prints, and fails by panicking"
)]

mod checks;
mod clients;
mod faults;
mod project;
mod webhook;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rig::{RunExt, Server, World, eventually};
use serde_json::Value;

use crate::clients::Client;
use crate::faults::{FAULT_KIND_COUNT, FaultCounts};
use crate::webhook::Webhook;

const WORKER_COUNT: usize = 3;
const SESSION_COUNT: usize = 6;
const NOTE_WRITER_COUNT: usize = 2;

/// The duration of the workers' leases. Some faults are shorter than this, and some are longer.
const LEASE_SECONDS: u64 = 4;

/// The percentage of responses that the proxy drops.
///
/// A retry can duplicate a write only if the first attempt was committed and its response was lost.
/// Killing a server rarely hits that short window, so the proxy causes the case directly.
const DROPPED_RESPONSE_PERCENT: u8 = 3;

/// Whether the proxy drops responses. It does so only while faults are being injected.
static IS_DROPPING_RESPONSES: AtomicBool = AtomicBool::new(false);

/// What the clients and the fault injectors report when they stop.
struct Observations {
    fault_counts: FaultCounts,
    /// The notes that were acknowledged.
    notes: Vec<String>,
    /// The prompts that were acknowledged, for each session.
    prompts: Vec<Vec<String>>,
    /// The events that a reader saw, for each session.
    seen_events: Vec<Vec<Value>>,
    /// The prompts of the sessions with a budget that were acknowledged.
    budgeted_prompts: Vec<String>,
    undone_run_count: usize,
}

fn main() {
    World::assert_offline();
    let seconds = numeric_arg(1);
    let seed = numeric_arg(2);
    println!("Seed {seed}, {seconds} seconds");

    let database_url = rig::new_database();
    let mut replicas =
        [Server::start_on_postgres(&database_url), Server::start_on_postgres(&database_url)];
    let mut rng = Rng::with_seed(seed);
    let proxy_url = start_lossy_proxy(&replicas, rng.fork());

    let user = new_machine(&replicas[0], &proxy_url, "user");
    let hosts: Vec<_> = (0..WORKER_COUNT)
        .map(|index| new_machine(&replicas[0], &proxy_url, &format!("host-{index}")))
        .collect();
    let mut workers = Vec::new();
    for (index, host) in hosts.iter().enumerate() {
        workers.push(host.start_worker(&format!("--name w{index}")));
    }
    let mut pipeline_host = new_machine(&replicas[0], &proxy_url, "pipeline-host");
    project::create(&mut pipeline_host);
    let webhook = Webhook::start(&user);
    let session_ids = start_sessions(&user);

    let deadline = Instant::now() + Duration::from_secs(seconds);
    IS_DROPPING_RESPONSES.store(true, Ordering::Relaxed);
    let observed =
        run_under_faults(&mut replicas, &hosts, &user, &pipeline_host, &session_ids, rng, deadline);
    IS_DROPPING_RESPONSES.store(false, Ordering::Relaxed);

    let fault_counts = &observed.fault_counts;
    let fault_count: usize = fault_counts.values().sum();
    println!(
        "{fault_count} faults: {fault_counts:?}, and {DROPPED_RESPONSE_PERCENT}% of the answers lost"
    );
    assert_eq!(fault_counts.len(), FAULT_KIND_COUNT, "a kind of fault never struck");
    assert_sessions_recover(&hosts, &user, &session_ids);
    assert_store_matches(&observed, &hosts, &user, &session_ids, &webhook);

    drop(workers);
    for replica in &mut replicas {
        replica.kill();
    }
    let replica_worlds = replicas.iter().map(|replica| &replica.world);
    for world in hosts.iter().chain([&user, &pipeline_host]).chain(replica_worlds) {
        assert!(eventually(|| world.processes().is_empty()), "left: {:?}", world.processes());
    }

    let note_count = observed.notes.len();
    let prompt_count: usize = observed.prompts.iter().map(Vec::len).sum();
    let event_count: usize = observed.seen_events.iter().map(Vec::len).sum();
    assert!(note_count > 0 && prompt_count > 0 && event_count > 0, "the clients got nothing done");
    assert!(observed.undone_run_count > 0, "no run changed a file");
    println!("Checkpoints: {} runs were undone exactly", observed.undone_run_count);
    println!("Acknowledged and kept: {note_count} notes and {prompt_count} prompts");
    println!("Readers saw {event_count} events once and in order. No process is left");
}

/// Returns the command-line argument at `position`, which must be a number.
fn numeric_arg(position: usize) -> u64 {
    let number = std::env::args().nth(position).and_then(|arg| arg.parse().ok());
    number.expect("run this through scripts/soak")
}

/// Starts a proxy in front of the replicas that drops some of their responses, and returns its URL.
fn start_lossy_proxy(replicas: &[Server], mut rng: Rng) -> String {
    let urls: Vec<_> = replicas.iter().map(|replica| replica.url.as_str()).collect();
    let should_drop_response = move || {
        IS_DROPPING_RESPONSES.load(Ordering::Relaxed) && rng.u8(..100) < DROPPED_RESPONSE_PERCENT
    };
    rig::http::lossy_proxy(&urls, "", should_drop_response)
}

/// Returns a world that has a new token from `replica`, and reaches the replicas through the proxy.
fn new_machine(replica: &Server, proxy_url: &str, token_name: &str) -> World {
    let mut world = replica.new_client(&format!("{token_name} --full")).with_scripted_claude();
    world.set_env("CYBORGY_API_URL", proxy_url);
    world.set_env("CYBORGY_WORKSPACE", "app");
    world.write("home/.cyborgy/config.toml", format!("worker.lease_seconds = {LEASE_SECONDS}"));
    world
}

/// Starts the sessions, spread evenly over the workers, and returns their ids.
fn start_sessions(user: &World) -> Vec<String> {
    let mut session_ids = Vec::new();
    for index in 0..SESSION_COUNT {
        let worker_index = index % WORKER_COUNT;
        let line = format!("cyborgy sessions start --agent claude --worker w{worker_index} hello");
        session_ids.push(user.run_ok(&line));
    }
    session_ids
}

/// Runs the clients and injects faults, all at the same time, until the deadline.
fn run_under_faults(
    replicas: &mut [Server],
    hosts: &[World],
    user: &World,
    pipeline_host: &World,
    session_ids: &[String],
    mut rng: Rng,
    deadline: Instant,
) -> Observations {
    thread::scope(|scope| {
        let mut new_client = || Client { world: user, rng: rng.fork(), deadline };

        let mut note_writers = Vec::new();
        for index in 0..NOTE_WRITER_COUNT {
            let client = new_client();
            note_writers.push(scope.spawn(move || client.write_notes(index)));
        }
        let mut prompt_senders = Vec::new();
        for id in session_ids {
            let client = new_client();
            prompt_senders.push(scope.spawn(move || client.send_turns(id)));
        }
        let mut readers = Vec::new();
        for id in session_ids {
            let client = new_client();
            readers.push(scope.spawn(move || client.follow(id)));
        }

        let client = new_client();
        let budgeted_sessions = scope.spawn(move || client.start_budgeted_sessions("w0"));
        let client = Client { world: pipeline_host, ..new_client() };
        let pipeline_runs = scope.spawn(move || client.run_and_undo());

        let mut injectors = Vec::new();
        for (index, host) in hosts.iter().enumerate() {
            let rng = rng.fork();
            injectors.push(
                scope.spawn(move || faults::inject_worker_faults(host, index, rng, deadline)),
            );
        }
        let mut fault_counts = faults::inject_server_faults(replicas, rng.fork(), deadline);
        for (fault, count) in join_all(injectors).into_iter().flatten() {
            *fault_counts.entry(fault).or_default() += count;
        }

        Observations {
            fault_counts,
            notes: join_all(note_writers).concat(),
            prompts: join_all(prompt_senders),
            seen_events: join_all(readers),
            budgeted_prompts: budgeted_sessions.join().unwrap(),
            undone_run_count: pipeline_runs.join().unwrap(),
        }
    })
}

/// Asserts that after the faults, every worker starts and every session completes a turn.
fn assert_sessions_recover(hosts: &[World], user: &World, session_ids: &[String]) {
    for (index, host) in hosts.iter().enumerate() {
        assert!(eventually(|| faults::start_worker(host, index)));
    }
    for id in session_ids {
        let line = format!("cyborgy sessions send {id} --wait hello");
        assert!(eventually(|| user.command_line(&line).run().status.success()));
    }
}

/// Asserts that the stored notes and events are consistent, and agree with what the clients saw.
fn assert_store_matches(
    observed: &Observations,
    hosts: &[World],
    user: &World,
    session_ids: &[String],
    webhook: &Webhook,
) {
    let stored_events: Vec<_> = session_ids.iter().map(|id| user.events(id)).collect();
    checks::assert_notes_kept(user, &observed.notes);
    for (index, events) in stored_events.iter().enumerate() {
        checks::assert_session_consistent(events, &observed.prompts[index]);
        let seen_events = &observed.seen_events[index];
        assert!(events.starts_with(seen_events), "a reader saw other events than the store has");
    }
    checks::assert_no_duplicate_turns(hosts, &stored_events.concat());

    let mut sessions = read_budgeted_sessions(user);
    checks::assert_budgets_held(user, &sessions, &observed.budgeted_prompts);
    sessions.extend(session_ids.iter().cloned().zip(stored_events));
    webhook.assert_all_delivered(&sessions);
}

/// Waits until each session with a budget has ended its turn, and returns their events by their ids.
fn read_budgeted_sessions(user: &World) -> BTreeMap<String, Vec<Value>> {
    let mut sessions = BTreeMap::new();
    for id in user.json_column("cyborgy sessions list --search SPEND --limit 1000", "id") {
        user.wait_for_session(&id, |session| session["status"] == "idle");
        let events = user.events(&id);
        sessions.insert(id, events);
    }
    sessions
}

/// Waits for each thread to finish, and returns their results in order.
fn join_all<T>(threads: Vec<ScopedJoinHandle<'_, T>>) -> Vec<T> {
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

/// Sleeps for a random time of at most `max_millis` milliseconds.
fn sleep_up_to(rng: &mut Rng, max_millis: u64) {
    thread::sleep(Duration::from_millis(rng.u64(..=max_millis)));
}
