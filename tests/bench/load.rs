//! One server under a fleet. The workers and readers are threads that send what real ones do.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rig::{Line, Server, numbers_after};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Target;
use crate::timing::{peak_mebibytes, percentile};

const WORKERS: usize = 1000;
const SESSIONS: usize = 200;
/// Between the events of one session. All together are a little over the target.
const PAUSE: Duration = Duration::from_millis(39);
/// Enough for every worker to renew its registration meanwhile.
const EVENTS: u32 = 770;
/// The prompt, and the start of the turn.
const FIRST_EVENTS: u64 = 2;

pub fn measure() -> Vec<Target> {
    // The server has to raise its own limit.
    let files = getrlimit(Resource::Nofile);
    let limit = |current| setrlimit(Resource::Nofile, Rlimit { current, ..files }).unwrap();
    let under_load = |database, start: &dyn Fn() -> Server| {
        limit(Some(1024));
        let server = start();
        limit(files.maximum);
        run(database, server)
    };
    vec![
        under_load("SQLite", &Server::start),
        under_load("PostgreSQL", &|| Server::on_postgres(&rig::new_database())),
    ]
}

fn run(database: &str, mut server: Server) -> Target {
    let (url, owner) = (&server.url.clone(), server.token("bench --full"));
    let mut line = Line::open(url, &owner);
    let workers = Vec::from_iter((0..WORKERS).map(|number| register(&mut line, number)));
    let (token, badge) = &workers[WORKERS - 1];
    let (lease, first) = (&claim(&mut line, badge), Instant::now());
    let alone = thread::scope(|scope| {
        scope.spawn(|| write(Line::open(url, token), lease, first, EVENTS / 10));
        percentile(read(Line::open(url, &owner), &lease["session"], first, EVENTS / 10), 95)
    });
    let connections = &AtomicUsize::new(0);

    thread::scope(|scope| {
        for (token, badge) in &workers {
            let release = json!({"known": null, "waits": true}).to_string();
            let waits: [Box<dyn FnOnce(Line) + Send>; 2] = [
                Box::new(move |line| await_orders(line, badge)),
                Box::new(move |mut line| while line.send("release/await", &release).is_ok() {}),
            ];
            for wait in waits {
                let line = Line::open(url, token);
                connections.fetch_add(1, Ordering::Relaxed);
                scope.spawn(move || {
                    wait(line);
                    connections.fetch_sub(1, Ordering::Relaxed);
                });
            }
        }
        let busy = &workers[..SESSIONS];
        let leases = Vec::from_iter(busy.iter().map(|(_, badge)| claim(&mut line, badge)));

        let start = Instant::now() + Duration::from_secs(1);
        let streams = (0..).zip(busy).zip(leases).map(|((number, (token, _)), lease)| {
            let (writer, reader) = (Line::open(url, token), Line::open(url, &owner));
            let first = start + PAUSE * number / SESSIONS as u32;
            let session = lease["session"].clone();
            let reading = scope.spawn(move || read(reader, &session, first, EVENTS));
            (scope.spawn(move || write(writer, &lease, first, EVENTS)), reading)
        });
        let joined = Vec::from_iter(streams).into_iter().map(|(w, r)| (w.join(), r.join()));
        let (joined, seconds) = (Vec::from_iter(joined), start.elapsed().as_secs_f64());
        let peak = peak_mebibytes(server.process.id());
        let connected = connections.load(Ordering::Relaxed) / 2;
        // This ends the waits, also where a stream has failed.
        server.kill();

        let delays = joined.into_iter().flat_map(|(written, read)| written.and(read).unwrap());
        let delays = Vec::from_iter(delays);
        let (rate, delay) = (delays.len() as f64 / seconds, percentile(delays, 95));
        Target {
            measure: format!("{connected} workers and {SESSIONS} streaming sessions, {database}"),
            ours: format!("{rate:.0} events a second, {delay:.0} ms at p95, {peak:.0} MiB"),
            peer: format!("one session alone: {alone:.1} ms"),
            target: "5,000, 100 ms, 150 MiB",
            is_met: connected == WORKERS && rate >= 5000.0 && delay < 100.0 && peak < 150.0,
        }
    })
}

/// Answers its token and its badge.
fn register(line: &mut Line, number: usize) -> (String, Value) {
    let (id, name) = (format!("{number:016x}"), format!("worker-{number}"));
    let token = line.call("tokens/create", &json!({"name": name, "grant": {"is_full": true}}));
    let place = json!({"id": id, "name": name, "device": id, "root": "/srv/app", "home": "/srv"});
    let facts = json!({"version": "0", "agents": [{"name": "mock"}]});
    let worker = json!({"info": place, "capabilities": facts, "instance": id, "lease_seconds": 60});
    let badge = line.call("workers/register", &worker)["Ok"].take();
    (token["token"].as_str().unwrap().to_owned(), badge)
}

fn await_orders(mut line: Line, badge: &Value) {
    let mut known = String::new();
    let op = |known: &str| json!({"worker": badge, "known_digest": known}).to_string();
    while let Ok(news) = line.send("workers/await-orders", &op(&known)) {
        let orders = serde_json::from_str::<Value>(&news).unwrap()["assignments"].to_string();
        let hasher = Sha256::new().chain_update((orders.len() as u64).to_be_bytes());
        known = hex::encode(&hasher.chain_update(orders).finalize()[..8]);
    }
}

/// Starts a session on this worker, and answers the lease on its turn.
fn claim(line: &mut Line, badge: &Value) -> Value {
    let id = badge["id"].as_str().unwrap().replacen('0', "f", 1);
    let start = json!({
        "id": id, "prompt": "Fix the flaky test", "overrides": {"agent": "mock", "worker": badge["id"]},
        "has_worktree": false, "approve": "all", "fallbacks": [],
    });
    line.call("sessions/start", &start);
    let lease = json!({"session": id, "epoch": 1, "key": id});
    assert!(line.call("sessions/claim", &json!({"worker": badge, "lease": lease})).is_object());
    lease
}

/// As a worker does, it sends in one request what has come during the last.
fn write(mut line: Line, lease: &Value, first: Instant, count: u32) {
    let output = "x".repeat(200);
    let event =
        format!(r#"{{"type":"tool_result","id":"c","output":"{output}","is_error":false}}"#);
    let (lease, mut sent) = (lease.to_string(), 0);
    while sent < count {
        thread::sleep((first + PAUSE * sent).saturating_duration_since(Instant::now()));
        let due = count.min(first.elapsed().div_duration_f64(PAUSE) as u32 + 1);
        let events = vec![&*event; (due - sent) as usize].join(",");
        let op = format!(r#"{{"lease":{lease},"offset":{sent},"events":[{events}]}}"#);
        line.send("sessions/record", &op).unwrap();
        sent = due;
    }
}

/// The milliseconds from when each event was due at its worker until it was read.
fn read(mut line: Line, session: &Value, first: Instant, count: u32) -> Vec<f64> {
    let (session, mut delays) = (session.to_string(), Vec::new());
    while delays.len() < count as usize {
        let after = FIRST_EVENTS + delays.len() as u64;
        let op = format!(r#"{{"session":{session},"after":{after},"long_poll":true}}"#);
        let numbers = numbers_after(&line.send("sessions/events", &op).unwrap(), r#""number":"#);
        assert!(!numbers.is_empty(), "the stream has dried up");
        for number in numbers {
            assert_eq!(number, FIRST_EVENTS + delays.len() as u64 + 1);
            delays.push((first + PAUSE * delays.len() as u32).elapsed().as_secs_f64() * 1000.0);
        }
    }
    delays
}
