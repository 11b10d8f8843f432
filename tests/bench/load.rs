//! Measures one server under the load of many workers and streaming sessions.
//!
//! The workers and readers are threads of this process, which send the same ops as real ones.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use rig::{OpConnection, OpStream, Server, numbers_after};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Target;
use crate::timing::{peak_memory_mib, percentile};

/// The numbers of workers and of streaming sessions, each with the server's target.
const FLEETS: [Fleet; 2] = [
    Fleet { workers: 1000, sessions: 200, max_mib: 150.0, target: "5,000, 100 ms, 150 MiB" },
    Fleet { workers: 5000, sessions: 800, max_mib: 300.0, target: "20,000, 100 ms, 300 MiB" },
];
/// The rate that has to be stored for each session.
const MIN_EVENTS_PER_SECOND: f64 = 25.0;
/// The pace of the target. All sessions together send slightly more than the target rate, for long
/// enough that every worker renews its registration.
const TARGET_PACE: Pace = Pace { interval: Duration::from_millis(39), event_count: 770 };
/// The pace at which the server saturates. Events are then due faster than it can store them.
const OVERLOAD_PACE: Pace = Pace { interval: Duration::from_millis(4), event_count: 500 };
/// The size of each thread's stack. The default would need too much address space for so many.
const STACK_BYTES: usize = 256 << 10;
/// The number of events that a session has before its worker sends any: the prompt, and the start
/// of the turn.
const INITIAL_EVENT_COUNT: u64 = 2;
/// The long polls that each worker keeps open: one for assignments and one for the release target.
const LONG_POLLS: [fn(Client, &Worker); 2] = [poll_assignments, poll_release_target];
const MAX_STREAMED_OP_BYTES: usize = 32_000;
/// The soft limit on open files with which the server is started. It is too low for this load.
const SERVER_OPEN_FILE_LIMIT: u64 = 1024;

#[derive(Clone, Copy)]
struct Fleet {
    workers: usize,
    sessions: usize,
    max_mib: f64,
    target: &'static str,
}

/// How a session sends its events.
#[derive(Clone, Copy)]
struct Pace {
    /// The time between two events.
    interval: Duration,
    event_count: u32,
}

/// What the readers of all sessions have seen.
struct Streamed {
    events_per_second: f64,
    p95_ms: f64,
}

/// A simulated worker that has registered with the server.
struct Worker {
    token: String,
    /// The worker's id and generation, as the server has returned them.
    epoch: Value,
}

/// The connection of a worker, a manager or a reader.
struct Client {
    stream: OpStream,
    url: String,
    token: String,
}

impl Client {
    fn open(url: &str, token: &str) -> Self {
        Self {
            stream: OpStream::open(url, token).unwrap(),
            url: url.to_owned(),
            token: token.to_owned(),
        }
    }

    /// Runs an op on the stream, or as a request if it or its output is too large for that.
    fn call(&mut self, name: &str, op: &str) -> std::io::Result<String> {
        if op.len() <= MAX_STREAMED_OP_BYTES {
            match self.stream.call(name, op) {
                Err(error) if error.to_string().ends_with(" use-request ") => {}
                result => return result,
            }
        }
        OpConnection::open(&self.url, &self.token).send(name, op)
    }
}

/// Runs the load benchmark on SQLite and on PostgreSQL.
pub fn measure() -> Vec<Target> {
    let start_on_postgres = || Server::start_on_postgres(&rig::new_database());
    let mut targets = Vec::new();
    for fleet in FLEETS {
        targets.extend(measure_server("SQLite", start_with_low_file_limit(Server::start), fleet));
        let server = start_with_low_file_limit(start_on_postgres);
        targets.extend(measure_server("PostgreSQL", server, fleet));
    }
    targets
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
fn measure_server(database_name: &str, mut server: Server, fleet: Fleet) -> [Target; 2] {
    let url = &server.url.clone();
    let owner_token = &server.create_token("bench --full");
    let mut owner = OpConnection::open(url, owner_token);
    let workers: Vec<Worker> =
        (0..fleet.workers).map(|index| register_worker(&mut owner, index)).collect();
    let (lone_worker, others) = workers.split_at(1);
    let (target_workers, others) = others.split_at(fleet.sessions);
    let short_pace = Pace { event_count: TARGET_PACE.event_count / 10, ..TARGET_PACE };
    let baseline = stream_sessions(url, owner_token, lone_worker, short_pace);

    let open_long_polls = &AtomicUsize::new(0);
    thread::scope(|scope| {
        for worker in &workers {
            for long_poll in LONG_POLLS {
                let connection = Client::open(url, &worker.token);
                open_long_polls.fetch_add(1, Ordering::Relaxed);
                spawn(scope, move || {
                    long_poll(connection, worker);
                    open_long_polls.fetch_sub(1, Ordering::Relaxed);
                });
            }
        }
        let process_id = server.process.id();
        let measuring = scope.spawn(move || {
            let at_target = stream_sessions(url, owner_token, target_workers, TARGET_PACE);
            let peak_mib = peak_memory_mib(process_id);
            let connected = open_long_polls.load(Ordering::Relaxed) / LONG_POLLS.len();
            let overloaded =
                stream_sessions(url, owner_token, &others[..fleet.sessions], OVERLOAD_PACE);
            (at_target, peak_mib, connected, overloaded)
        });
        let result = measuring.join();
        // Killing the server ends the long polls. It comes before the result is unwrapped, because the
        // scope waits for all its threads even after a panic.
        server.kill();
        let (Streamed { events_per_second, p95_ms }, peak_mib, connected, overloaded) =
            result.unwrap();

        let target = Target {
            description: format!(
                "{connected} workers and {} streaming sessions, {database_name}",
                fleet.sessions
            ),
            result: format!(
                "{events_per_second:.0} events a second, {p95_ms:.0} ms at p95, {peak_mib:.0} MiB"
            ),
            compared_with: format!("one session alone: {:.1} ms", baseline.p95_ms),
            target: fleet.target,
            is_met: connected == fleet.workers
                && events_per_second >= MIN_EVENTS_PER_SECOND * fleet.sessions as f64
                && p95_ms < 100.0
                && peak_mib < fleet.max_mib,
        };
        let saturation = Target {
            description: "The rate at which that server saturates".to_owned(),
            result: format!("{:.0} events a second", overloaded.events_per_second),
            compared_with: format!(
                "offered: {:.0}",
                fleet.sessions as f64 / OVERLOAD_PACE.interval.as_secs_f64()
            ),
            target: "none",
            is_met: true,
        };
        [target, saturation]
    })
}

/// Starts a session on each of `workers`, and has each send its events to a reader.
fn stream_sessions(url: &str, owner_token: &str, workers: &[Worker], pace: Pace) -> Streamed {
    let mut owner = OpConnection::open(url, owner_token);
    let leases: Vec<Value> =
        workers.iter().map(|worker| start_and_claim_session(&mut owner, worker)).collect();
    let start = Instant::now() + Duration::from_secs(2);
    let delays_ms: Vec<f64> = thread::scope(|scope| {
        let mut readers = Vec::new();
        for (index, (worker, lease)) in workers.iter().zip(&leases).enumerate() {
            let write_connection = Client::open(url, &worker.token);
            let read_connection = Client::open(url, owner_token);
            // The sessions are staggered evenly over one interval.
            let first_due = start + pace.interval * index as u32 / workers.len() as u32;
            let session = &lease["session"];
            readers
                .push(spawn(scope, move || read_events(read_connection, session, first_due, pace)));
            spawn(scope, move || write_events(write_connection, lease, first_due, pace));
        }
        readers.into_iter().flat_map(|reader| reader.join().unwrap()).collect()
    });
    let events_per_second = delays_ms.len() as f64 / start.elapsed().as_secs_f64();
    Streamed { events_per_second, p95_ms: percentile(delays_ms, 95) }
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).unwrap()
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
fn poll_assignments(mut connection: Client, worker: &Worker) {
    let mut known_digest = String::new();
    loop {
        let op = json!({"worker": worker.epoch, "known_digest": known_digest}).to_string();
        let Ok(body) = connection.call("workers/poll", &op) else { return };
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
fn poll_release_target(mut connection: Client, _worker: &Worker) {
    let op = json!({"known": null, "waits": true}).to_string();
    while connection.call("release/await", &op).is_ok() {}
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

/// Records the events, of which the first is due at `first_due`.
///
/// Like a real worker, it sends the events that became due during one request as the next batch.
fn write_events(mut connection: Client, lease: &Value, first_due: Instant, pace: Pace) {
    let Pace { interval, event_count: count } = pace;
    let output = "x".repeat(200);
    let event =
        format!(r#"{{"type":"tool_result","id":"c","output":"{output}","is_error":false}}"#);
    let lease = lease.to_string();
    let mut sent_count = 0;
    while sent_count < count {
        let next_due = first_due + interval * sent_count;
        thread::sleep(next_due.saturating_duration_since(Instant::now()));

        let elapsed_intervals = first_due.elapsed().div_duration_f64(interval) as u32;
        let due_count = count.min(elapsed_intervals + 1);
        let batch = vec![event.as_str(); (due_count - sent_count) as usize].join(",");
        let op = format!(r#"{{"lease":{lease},"offset":{sent_count},"events":[{batch}]}}"#);
        connection.call("sessions/record", &op).unwrap();
        sent_count = due_count;
    }
}

/// Reads the events of a session. Returns the delay of each in milliseconds, from when it was
/// due at its worker until it was read.
///
/// Like a real reader, it names the revision of the session that it has, and so is sent the session
/// again only when that has changed.
fn read_events(
    mut connection: Client,
    session: &Value,
    first_due: Instant,
    pace: Pace,
) -> Vec<f64> {
    let Pace { interval, event_count: count } = pace;
    let session = session.to_string();
    let mut known_revision = Value::Null;
    let mut delays_ms = Vec::new();
    while delays_ms.len() < count as usize {
        let after = INITIAL_EVENT_COUNT + delays_ms.len() as u64;
        let cursor = format!(r#""after":{after},"known_revision":{known_revision}"#);
        let op = format!(r#"{{"session":{session},{cursor},"long_poll":true}}"#);
        let response = connection.call("sessions/events", &op).unwrap();
        if let Some(revision) = numbers_after(&response, r#""revision":"#).pop() {
            known_revision = revision.into();
        }
        assert!(known_revision.is_number(), "the first page has no session: {response}");
        let event_numbers = numbers_after(&response, r#""number":"#);
        assert!(!event_numbers.is_empty(), "the stream has dried up");
        for event_number in event_numbers {
            let index = delays_ms.len();
            assert_eq!(event_number, INITIAL_EVENT_COUNT + index as u64 + 1);
            let due = first_due + interval * index as u32;
            delays_ms.push(due.elapsed().as_secs_f64() * 1000.0);
        }
    }
    delays_ms
}
