//! Measures one server under the load of many workers and streaming sessions.
//!
//! The workers and readers are threads of this process, which send the same requests as real ones.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rig::{OpConnection, Server, numbers_after};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Target;
use crate::timing::{peak_memory_mib, percentile};

const WORKER_COUNT: usize = 1000;
const SESSION_COUNT: usize = 200;
/// The time between the events of one session. All sessions together then send slightly more than
/// the target rate.
const EVENT_INTERVAL: Duration = Duration::from_millis(39);
/// The number of events in each session. Sending them takes long enough for every worker to renew
/// its registration.
const EVENTS_PER_SESSION: u32 = 770;
/// The number of events that a session has before its worker sends any: the prompt, and the start
/// of the turn.
const INITIAL_EVENT_COUNT: u64 = 2;
/// The long polls that each worker keeps open: one for assignments and one for the release target.
const LONG_POLLS: [fn(OpConnection, &Worker); 2] = [poll_assignments, poll_release_target];
/// The soft limit on open files with which the server is started. It is too low for this load.
const SERVER_OPEN_FILE_LIMIT: u64 = 1024;

/// A simulated worker that has registered with the server.
struct Worker {
    token: String,
    /// The worker's id and generation, as the server has returned them.
    epoch: Value,
}

/// Runs the load benchmark on SQLite and on PostgreSQL.
pub fn measure() -> Vec<Target> {
    let sqlite = measure_server("SQLite", start_with_low_file_limit(Server::start));
    let start_on_postgres = || Server::start_on_postgres(&rig::new_database());
    let postgres = measure_server("PostgreSQL", start_with_low_file_limit(start_on_postgres));
    vec![sqlite, postgres]
}

/// Starts a server with a low limit on open files, so that it has to raise the limit itself. Then
/// raises the limit of this process, which needs as many connections.
fn start_with_low_file_limit(start: impl FnOnce() -> Server) -> Server {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: Some(SERVER_OPEN_FILE_LIMIT), maximum }).unwrap();
    let server = start();
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    server
}

/// Measures the event rate, the event delay and the memory of `server` under the full load.
fn measure_server(database_name: &str, mut server: Server) -> Target {
    let url = server.url.clone();
    let owner_token = server.create_token("bench --full");
    let mut owner = OpConnection::open(&url, &owner_token);
    let workers: Vec<Worker> =
        (0..WORKER_COUNT).map(|index| register_worker(&mut owner, index)).collect();

    let last_worker = &workers[WORKER_COUNT - 1];
    let baseline_lease = start_and_claim_session(&mut owner, last_worker);
    let baseline_ms = single_session_p95_ms(&url, &owner_token, last_worker, &baseline_lease);

    let open_long_polls = &AtomicUsize::new(0);
    thread::scope(|scope| {
        for worker in &workers {
            for long_poll in LONG_POLLS {
                let connection = OpConnection::open(&url, &worker.token);
                open_long_polls.fetch_add(1, Ordering::Relaxed);
                scope.spawn(move || {
                    long_poll(connection, worker);
                    open_long_polls.fetch_sub(1, Ordering::Relaxed);
                });
            }
        }
        let busy_workers = &workers[..SESSION_COUNT];
        let leases: Vec<Value> =
            busy_workers.iter().map(|worker| start_and_claim_session(&mut owner, worker)).collect();

        let start = Instant::now() + Duration::from_secs(1);
        let mut threads = Vec::new();
        for (index, (worker, lease)) in busy_workers.iter().zip(leases).enumerate() {
            let write_connection = OpConnection::open(&url, &worker.token);
            let read_connection = OpConnection::open(&url, &owner_token);
            // The sessions are staggered evenly over one interval.
            let first_due = start + EVENT_INTERVAL * index as u32 / SESSION_COUNT as u32;
            let session = lease["session"].clone();
            let reader = scope.spawn(move || {
                read_events(read_connection, &session, first_due, EVENTS_PER_SESSION)
            });
            let writer = scope.spawn(move || {
                write_events(write_connection, &lease, first_due, EVENTS_PER_SESSION)
            });
            threads.push((writer, reader));
        }
        let results: Vec<_> =
            threads.into_iter().map(|(writer, reader)| (writer.join(), reader.join())).collect();
        let seconds = start.elapsed().as_secs_f64();
        let peak_mib = peak_memory_mib(server.process.id());
        let connected = open_long_polls.load(Ordering::Relaxed) / LONG_POLLS.len();
        // Killing the server ends the long polls. It comes before the results are unwrapped,
        // because the scope waits for all its threads even after a panic.
        server.kill();

        let mut delays_ms = Vec::new();
        for (write_result, read_result) in results {
            write_result.unwrap();
            delays_ms.extend(read_result.unwrap());
        }
        let rate = delays_ms.len() as f64 / seconds;
        let p95_ms = percentile(delays_ms, 95);
        Target {
            description: format!(
                "{connected} workers and {SESSION_COUNT} streaming sessions, {database_name}"
            ),
            result: format!("{rate:.0} events a second, {p95_ms:.0} ms at p95, {peak_mib:.0} MiB"),
            compared_with: format!("one session alone: {baseline_ms:.1} ms"),
            target: "5,000, 100 ms, 150 MiB",
            is_met: connected == WORKER_COUNT
                && rate >= 5000.0
                && p95_ms < 100.0
                && peak_mib < 150.0,
        }
    })
}

/// Streams one short session with no other load, and returns the 95th percentile of its delays.
fn single_session_p95_ms(url: &str, owner_token: &str, worker: &Worker, lease: &Value) -> f64 {
    let event_count = EVENTS_PER_SESSION / 10;
    let first_due = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            let write_connection = OpConnection::open(url, &worker.token);
            write_events(write_connection, lease, first_due, event_count);
        });
        let read_connection = OpConnection::open(url, owner_token);
        let delays_ms = read_events(read_connection, &lease["session"], first_due, event_count);
        percentile(delays_ms, 95)
    })
}

/// Creates a token for the worker number `index`, and registers that worker.
fn register_worker(owner: &mut OpConnection, index: usize) -> Worker {
    let id = format!("{index:016x}");
    let name = format!("worker-{index}");
    let created = owner.call("tokens/create", &json!({"name": name, "grant": {"is_full": true}}));
    let registration = json!({
        "info": {"id": id, "name": name, "device": id, "root": "/srv/app", "home": "/srv"},
        "capabilities": {"version": "0", "agents": [{"name": "mock"}]},
        "instance": id,
        "lease_seconds": 60,
    });
    let epoch = owner.call("workers/register", &registration)["Ok"].take();
    Worker { token: created["token"].as_str().unwrap().to_owned(), epoch }
}

/// Long-polls for the worker's assignments until a request fails.
fn poll_assignments(mut connection: OpConnection, worker: &Worker) {
    let mut known_digest = String::new();
    loop {
        let op = json!({"worker": worker.epoch, "known_digest": known_digest}).to_string();
        let Ok(body) = connection.send("workers/poll", &op) else { return };
        let response: Value = serde_json::from_str(&body).unwrap();
        known_digest = assignments_digest(&response["assignments"]);
    }
}

/// Returns the digest that a real worker sends to say which assignments it already has.
fn assignments_digest(assignments: &Value) -> String {
    let json = assignments.to_string();
    let length_prefix = (json.len() as u64).to_be_bytes();
    let digest = Sha256::new().chain_update(length_prefix).chain_update(json).finalize();
    hex::encode(&digest[..8])
}

/// Long-polls for the release target, as a worker's manager does, until a request fails.
fn poll_release_target(mut connection: OpConnection, _worker: &Worker) {
    let op = json!({"known": null, "waits": true}).to_string();
    while connection.send("release/await", &op).is_ok() {}
}

/// Starts a session on `worker` and claims its first turn. Returns the lease on that turn.
fn start_and_claim_session(owner: &mut OpConnection, worker: &Worker) -> Value {
    let worker_id = worker.epoch["id"].as_str().unwrap();
    let session_id = worker_id.replacen('0', "f", 1);
    let start = json!({
        "id": session_id,
        "prompt": "Fix the flaky test",
        "overrides": {"agent": "mock", "worker": worker_id},
        "has_worktree": false,
        "approve": "all",
        "fallbacks": [],
    });
    owner.call("sessions/start", &start);

    let lease = json!({"session": session_id, "key": session_id});
    let claimed =
        owner.call("sessions/claim", &json!({"worker": worker.epoch, "turn": 1, "lease": lease}));
    assert!(claimed.is_object());
    lease
}

/// Records `count` events, of which the first is due at `first_due`.
///
/// Like a real worker, it sends the events that became due during one request as the next batch.
fn write_events(mut connection: OpConnection, lease: &Value, first_due: Instant, count: u32) {
    let output = "x".repeat(200);
    let event =
        format!(r#"{{"type":"tool_result","id":"c","output":"{output}","is_error":false}}"#);
    let lease = lease.to_string();
    let mut sent_count = 0;
    while sent_count < count {
        let next_due = first_due + EVENT_INTERVAL * sent_count;
        thread::sleep(next_due.saturating_duration_since(Instant::now()));

        let elapsed_intervals = first_due.elapsed().div_duration_f64(EVENT_INTERVAL) as u32;
        let due_count = count.min(elapsed_intervals + 1);
        let batch = vec![event.as_str(); (due_count - sent_count) as usize].join(",");
        let op = format!(r#"{{"lease":{lease},"offset":{sent_count},"events":[{batch}]}}"#);
        connection.send("sessions/record", &op).unwrap();
        sent_count = due_count;
    }
}

/// Reads `count` events of a session. Returns the delay of each in milliseconds, from when it was
/// due at its worker until it was read.
///
/// Like a real reader, it names the revision of the session that it has, and so is sent the session
/// again only when that has changed.
fn read_events(
    mut connection: OpConnection,
    session: &Value,
    first_due: Instant,
    count: u32,
) -> Vec<f64> {
    let session = session.to_string();
    let mut known_revision = Value::Null;
    let mut delays_ms = Vec::new();
    while delays_ms.len() < count as usize {
        let after = INITIAL_EVENT_COUNT + delays_ms.len() as u64;
        let cursor = format!(r#""after":{after},"known_revision":{known_revision}"#);
        let op = format!(r#"{{"session":{session},{cursor},"long_poll":true}}"#);
        let response = connection.send("sessions/events", &op).unwrap();
        if let Some(revision) = numbers_after(&response, r#""revision":"#).pop() {
            known_revision = revision.into();
        }
        assert!(known_revision.is_number(), "the first page has no session: {response}");
        let event_numbers = numbers_after(&response, r#""number":"#);
        assert!(!event_numbers.is_empty(), "the stream has dried up");
        for event_number in event_numbers {
            let index = delays_ms.len();
            assert_eq!(event_number, INITIAL_EVENT_COUNT + index as u64 + 1);
            let due = first_due + EVENT_INTERVAL * index as u32;
            delays_ms.push(due.elapsed().as_secs_f64() * 1000.0);
        }
    }
    delays_ms
}
