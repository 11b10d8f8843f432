//! The whole system under faults. `scripts/soak` runs this.
//!
//! The seed fixes the faults and their lengths. Where each strikes is up to the scheduler.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::print_stdout,
    reason = "a test prints, and fails by panicking"
)]

mod checks;
mod clients;
mod faults;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rig::{Run, Server, World, eventually};

const WORKERS: usize = 3;
const SESSIONS: usize = 6;
const WRITERS: usize = 2;
/// Some faults are shorter than this, and some longer.
const LEASE_SECONDS: u64 = 4;
/// A kill alone seldom comes between a commit and its answer, where a repeated write would show.
const LOST_PERCENT: u8 = 3;

static IS_FAULTY: AtomicBool = AtomicBool::new(false);

fn main() {
    World::assert_offline();
    let number = |index| std::env::args().nth(index).and_then(|arg| arg.parse::<u64>().ok());
    let (seconds, seed) = number(1).zip(number(2)).expect("run this through scripts/soak");
    println!("Seed {seed}, {seconds} seconds");

    let database = rig::new_database();
    let mut replicas = [&database; 2].map(|database| Server::on_postgres(database));
    let mut rng = Rng::with_seed(seed);
    let mut luck = rng.fork();
    let loses = move || IS_FAULTY.load(Ordering::Relaxed) && luck.u8(..100) < LOST_PERCENT;
    let url = rig::http::lossy_proxy(&replicas.each_ref().map(|replica| &*replica.url), "", loses);
    let machine = |name: String| {
        let mut world = replicas[0].client(&format!("{name} --full")).with_scripted_claude();
        world.set("CYBORGY_API_URL", &url);
        world.set("CYBORGY_WORKSPACE", "app");
        world.write("home/.cyborgy/config.toml", format!("worker.lease_seconds = {LEASE_SECONDS}"));
        world
    };
    let user = &machine("user".to_owned());
    let hosts = &Vec::from_iter((0..WORKERS).map(|number| machine(format!("host-{number}"))));
    let workers =
        Vec::from_iter((0..).zip(hosts).map(|(n, host)| host.worker(&format!("--name w{n}"))));
    let start =
        |n| format!("cyborgy sessions start --agent claude --worker w{} hello", n % WORKERS);
    let sessions = &Vec::from_iter((0..SESSIONS).map(|number| user.ok(&start(number))));

    let until = Instant::now() + Duration::from_secs(seconds);
    IS_FAULTY.store(true, Ordering::Relaxed);
    let mut client = || clients::Client { world: user, rng: rng.fork(), until };
    let (faults, notes, prompts, views) = thread::scope(|scope| {
        let writers = (0..WRITERS).map(|n| (n, client()));
        let writers =
            Vec::from_iter(writers.map(|(n, client)| scope.spawn(move || client.write_notes(n))));
        let senders = sessions.iter().map(|id| (id, client()));
        let senders =
            Vec::from_iter(senders.map(|(id, client)| scope.spawn(|| client.send_turns(id))));
        let readers = sessions.iter().map(|id| (id, client()));
        let readers = Vec::from_iter(readers.map(|(id, client)| scope.spawn(|| client.follow(id))));
        let (one, other) = (client().rng, client().rng);
        let on_workers = scope.spawn(move || faults::on_workers(hosts, one, until));
        let mut faults = faults::on_servers(&mut replicas, other, until);
        faults.extend(on_workers.join().unwrap());
        (faults, joined(writers).concat(), joined(senders), joined(readers))
    });
    IS_FAULTY.store(false, Ordering::Relaxed);
    println!("Faults: {faults:?}, and {LOST_PERCENT}% of the answers lost");

    assert_eq!(faults.len(), 6, "a kind of fault never struck");

    // Once the faults have stopped, every session has to work again.
    for (number, host) in hosts.iter().enumerate() {
        assert!(eventually(|| faults::start_worker(host, number)));
    }
    for id in sessions {
        let last = format!("cyborgy sessions send {id} --wait hello");
        assert!(eventually(|| user.line(&last).run().status.success()));
    }
    let events = Vec::from_iter(sessions.iter().map(|id| user.events(id)));
    checks::notes(user, &notes);
    for ((events, prompts), view) in events.iter().zip(&prompts).zip(&views) {
        checks::session(events, prompts);
        assert!(events.starts_with(view), "a reader saw other events than the store has");
    }
    checks::turns(hosts, &events.concat());

    drop(workers);
    replicas.iter_mut().for_each(Server::kill);
    for world in hosts.iter().chain([user]).chain(replicas.iter().map(|replica| &replica.world)) {
        assert!(eventually(|| world.processes().is_empty()), "left: {:?}", world.processes());
    }
    let (prompts, seen) = (prompts.concat().len(), views.concat().len());
    assert!(!notes.is_empty() && prompts > 0 && seen > 0, "the clients got nothing done");
    println!("Acknowledged and kept: {} notes and {prompts} prompts", notes.len());
    println!("Readers saw {seen} events once and in order. No process is left");
}

fn joined<T>(threads: Vec<thread::ScopedJoinHandle<'_, T>>) -> Vec<T> {
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

fn nap(rng: &mut Rng, most_milliseconds: u64) {
    thread::sleep(Duration::from_millis(rng.u64(..=most_milliseconds)));
}
