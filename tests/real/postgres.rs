//! Tests what is specific to PostgreSQL: several server replicas on one database, and moving a
//! store there from SQLite. `scripts/test` also runs the scenarios of `tests/cli` on PostgreSQL.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rig::http::{proxy, send};
use rig::{McpClient, MockHttpServer, RunExt, Server, World, eventually, new_database};
use serde_json::{Value, json};

use crate::sessions::world_with_agents;

/// Returns a machine that uses the server at `url`, in the workspace `app`.
fn new_client(url: &str, token: &str) -> World {
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_API_URL", url);
    world.set_env("CYBORGY_TOKEN", token);
    world.set_env("CYBORGY_WORKSPACE", "app");
    world
}

fn execute_sql(database_url: &str, sql: &str) {
    let world = World::with_local_store();
    world.command("/usr/bin/psql").args([database_url, "--command", sql]).run().assert_success();
}

#[test]
fn replicas_start_concurrently_and_serialize_their_writes() {
    let database_url = new_database();
    let replicas: [Server; 6] = thread::scope(|scope| {
        let threads =
            std::array::from_fn(|_| scope.spawn(|| Server::start_on_postgres(&database_url)));
        threads.map(|thread| thread.join().unwrap())
    });

    // All the replicas add the same note at once, and it must be stored only once.
    let token = replicas[0].create_token("t");
    let add_note =
        |replica: &Server| new_client(&replica.url, &token).run_ok("cyborgy memory add same");
    let note_ids = thread::scope(|scope| {
        let threads = replicas.each_ref().map(|replica| scope.spawn(|| add_note(replica)));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(BTreeSet::from(note_ids).len(), 1);

    // A replica recovers after the database closes all its connections.
    let readiness_status = || send("GET", &format!("{}/readyz", replicas[1].url), &[], "").status;
    execute_sql(
        &database_url,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
         WHERE datname = current_database() AND pid <> pg_backend_pid()",
    );
    assert!(eventually(|| readiness_status() == 200));
    add_note(&replicas[1]);

    // Once the store has a newer format, running replicas are not ready and new ones do not start.
    execute_sql(&database_url, "INSERT INTO migrations VALUES (99)");
    assert_eq!(readiness_status(), 503);
    let url_with_password = database_url.replace("postgres@", "postgres:THE_SECRET@");
    let mut serve = replicas[0].world.command_line("cyborgy serve --listen 127.0.0.1:0");
    serve.env("CYBORGY_DATABASE_URL", url_with_password);
    let output = serve.run().assert_failure(1, "the store has format 99");
    assert!(!output.stderr.contains("THE_SECRET"));
}

#[test]
fn killing_a_replica_under_load_loses_no_acknowledged_write() {
    const WRITERS: usize = 6;
    const KILLS: usize = 5;
    const MIN_WRITES_BETWEEN_KILLS: usize = 30;

    let database_url = new_database();
    let mut victim = Server::start_on_postgres(&database_url);
    let survivor = Server::start_on_postgres(&database_url);
    let proxy_url = proxy(&[&victim.url, &survivor.url], "");
    let world = new_client(&proxy_url, &survivor.create_token("t"));

    let write_count = AtomicUsize::new(0);
    let kill_count = AtomicUsize::new(0);
    let write_until_last_kill = |writer: usize| {
        let mut mcp = world.connect_mcp();
        let mut results = Vec::new();
        while kill_count.load(Ordering::Relaxed) < KILLS {
            let text = format!("note {writer} {}", results.len());
            results.push(mcp.try_call("remember", json!({"text": text})));
            write_count.fetch_add(1, Ordering::Relaxed);
        }
        results
    };
    let results: Vec<_> = thread::scope(|scope| {
        let mut writers = Vec::new();
        for writer in 0..WRITERS {
            writers.push(scope.spawn(move || write_until_last_kill(writer)));
        }
        for _ in 0..KILLS {
            let threshold = write_count.load(Ordering::Relaxed) + MIN_WRITES_BETWEEN_KILLS;
            assert!(eventually(|| write_count.load(Ordering::Relaxed) > threshold));
            victim.kill();
            victim.restart();
            kill_count.fetch_add(1, Ordering::Relaxed);
        }
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    assert!(results.iter().any(Result::is_err), "no kill came while a write was under way");

    let stored_ids = BTreeSet::from_iter(world.json_column("cyborgy memory list", "id"));
    for acknowledged in results.iter().flatten() {
        assert!(stored_ids.contains(acknowledged["id"].as_str().unwrap()));
    }
    let indexed_ids = world.json_column("cyborgy memory search note --limit 1000", "id");
    assert_eq!(indexed_ids.len(), stored_ids.len().min(1000));
}

/// Returns a phrase of three to nine words that depends only on `seed`. The words include a path,
/// identifiers, accents and Chinese, which the two databases must search alike.
fn sample_phrase(seed: usize) -> String {
    const WORDS: [&str; 11] = [
        "redis",
        "Deploying",
        "src/main.rs",
        "用户身份",
        "naïve",
        "parseConfig",
        "tests",
        "a_b",
        "Zürich",
        "port-6380",
        "the",
    ];
    let words: Vec<_> =
        (2..5 + seed % 7).map(|step| WORDS[(seed * step + seed / step) % WORDS.len()]).collect();
    words.join(" ")
}

/// Returns a machine whose SQLite store has 600 notes, four skills, a role and a second user.
fn seeded_sqlite_world() -> World {
    let mut world = World::with_local_store();
    world.set_env("CYBORGY_WORKSPACE", "app");
    let notes: String =
        (0..600).map(|number| format!("- {} {number}\n", sample_phrase(number))).collect();
    world.write("notes.md", notes);
    for name in ["a-b", "ab", "a", "a1"] {
        world.write_skill(&format!("skills/{name}"), "A skill.");
    }
    for args in [
        "memory import ../notes.md",
        "skills install ../skills",
        "roles create r --skill ab",
        "roles assign r",
        "workspace share",
        "users invite ana",
    ] {
        world.run_ok(&format!("cyborgy {args}"));
    }
    world
}

/// Returns the notes that the `recall` tool finds for `query`.
fn recall(mcp: &mut McpClient, query: &str) -> Vec<Value> {
    let result = mcp.call("recall", json!({"query": query}));
    result["memories"].as_array().unwrap().clone()
}

#[test]
fn a_store_moved_from_sqlite_gives_nearly_the_same_search_results() {
    let sqlite = seeded_sqlite_world();
    let database_url = new_database();
    let token = sqlite.run_ok("cyborgy tokens create t");
    let dump = sqlite.run_ok("cyborgy export");

    // The dump is imported twice, to check that the second import adds nothing.
    for expected_summary in ["Added 600 notes", "Added nothing"] {
        let mut import = sqlite.command_line("cyborgy import - --database");
        let output = import.arg(&database_url).run_with_input(dump.as_bytes()).assert_success();
        assert!(output.stderr.starts_with(expected_summary), "{output}");
    }
    assert_eq!(sqlite.run_ok(&format!("cyborgy export --database {database_url}")), dump);

    let server = Server::start_on_postgres(&database_url);
    let postgres = new_client(&server.url, &token);
    assert_eq!(postgres.run_ok("cyborgy skills list"), sqlite.run_ok("cyborgy skills list"));

    let mut sqlite_mcp = sqlite.connect_mcp();
    let mut postgres_mcp = postgres.connect_mcp();
    let mut common_results = 0;
    for number in 0..50 {
        let query = sample_phrase(number * 13);
        let sqlite_notes = recall(&mut sqlite_mcp, &query);
        let postgres_notes = recall(&mut postgres_mcp, &query);
        common_results += sqlite_notes.iter().filter(|note| postgres_notes.contains(note)).count();
    }
    assert!(common_results >= 490, "only {common_results} of 500 results are the same");
}

#[test]
fn replicas_send_each_notification_once_and_serve_a_merge_and_the_pages() {
    let database_url = new_database();
    let mut replicas = [(); 3].map(|()| Server::start_on_postgres(&database_url));
    let token = replicas[0].create_token("desk --full");
    let world = world_with_agents(&[], Some((&replicas[0], &token))).0.with_scripted_claude();
    let webhook = MockHttpServer::start(|_, stream| MockHttpServer::reply(stream, "200 OK", ""));
    world.run_ok(&format!("cyborgy notify set --webhook {}", webhook.url()));
    world.run_ok("cyborgy sessions retention 9");
    world.write("home/script", "echo more >>README.md");
    let worker = world.start_worker("--name desk");
    let id = world.run_ok("cyborgy sessions start --agent claude --worktree SCRIPT");
    world.run_ok(&format!("cyborgy sessions attach {id}"));
    for _ in 1..10 {
        world.run_ok(&format!("cyborgy sessions send {id} --wait again"));
    }
    let count = AtomicUsize::new(0);
    let count_requests = || {
        count.fetch_add(webhook.take_requests().len(), Ordering::SeqCst);
        count.load(Ordering::SeqCst)
    };
    assert!(eventually(|| count_requests() >= 10));

    assert_eq!(world.run_json(&format!("cyborgy sessions merge {id}"))["result"], "merged");
    world.run_ok("cyborgy roles create reviewer");
    drop(worker);
    world.run_ok("cyborgy worker remove desk");
    let browser = replicas[2].join_as_owner();
    for (path, text) in [
        ("/?q=script&status=idle", "SCRIPT"),
        ("/waiting", "0"),
        ("/projects", "/project?id="),
        ("/roles/reviewer", "used by nothing yet"),
        ("/account", "value=\"9\""),
    ] {
        assert!(browser.page(&replicas[2], path).contains(text), "{path}");
    }
    assert_eq!(count_requests(), 10);
}
