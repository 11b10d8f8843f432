//! What only PostgreSQL has: replicas. The scenarios of `tests/cli` run on it too; see `scripts/test`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rig::http::{proxy, send};
use rig::{Run, Server, World, eventually, new_database};
use serde_json::json;

fn client(url: &str, token: &str) -> World {
    let mut world = World::embedded();
    for (name, value) in
        [("CYBORGY_API_URL", url), ("CYBORGY_TOKEN", token), ("CYBORGY_WORKSPACE", "app")]
    {
        world.set(name, value);
    }
    world
}

fn psql(database: &str, sql: &str) {
    World::embedded().command("/usr/bin/psql").args([database, "--command", sql]).run().succeeded();
}

#[test]
fn replicas_start_together_and_take_turns_to_write() {
    let database = new_database();
    let replicas = thread::scope(|scope| {
        [(); 6]
            .map(|()| scope.spawn(|| Server::on_postgres(&database)))
            .map(|start| start.join().unwrap())
    });
    let token = replicas[0].token("t");
    let add = |replica: &Server| client(&replica.url, &token).ok("cyborgy memory add same");
    let ids = thread::scope(|scope| {
        replicas
            .each_ref()
            .map(|replica| scope.spawn(|| add(replica)))
            .map(|add| add.join().unwrap())
    });
    assert_eq!(BTreeSet::from(ids).len(), 1);

    let ready = || send("GET", &format!("{}/readyz", replicas[1].url), &[], "").status;
    psql(
        &database,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()",
    );
    assert!(eventually(|| ready() == 200));
    add(&replicas[1]);
    psql(&database, "INSERT INTO migrations VALUES (99)");
    assert_eq!(ready(), 503);
    let refused = replicas[0]
        .world
        .line("cyborgy serve --listen 127.0.0.1:0")
        .env("CYBORGY_DATABASE_URL", database.replace("postgres@", "postgres:THE_SECRET@"))
        .run();
    assert!(!refused.failed(1, "the store has format 99").stderr.contains("THE_SECRET"));
}

#[test]
fn killing_a_replica_under_load_loses_no_acknowledged_write() {
    let database = new_database();
    let [mut victim, survivor] = [&database; 2].map(|database| Server::on_postgres(database));
    let world = client(&proxy(&[&victim.url, &survivor.url], ""), &survivor.token("t"));
    let (done, kills) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let write =
        |writer: usize| {
            let (mut mcp, mut answers) = (world.mcp(), Vec::new());
            while kills.load(Ordering::Relaxed) < 5 {
                answers.push(mcp.try_call(
                    "remember",
                    json!({"text": format!("note {writer} {}", answers.len())}),
                ));
                done.fetch_add(1, Ordering::Relaxed);
            }
            answers
        };
    let answers: Vec<_> = thread::scope(|scope| {
        let writers: Vec<_> = (0..6).map(|writer| scope.spawn(move || write(writer))).collect();
        for _ in 0..5 {
            let before = done.load(Ordering::Relaxed);
            assert!(eventually(|| done.load(Ordering::Relaxed) > before + 30));
            victim.kill();
            victim.restart();
            kills.fetch_add(1, Ordering::Relaxed);
        }
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    assert!(answers.iter().any(Result::is_err), "no kill came while a write was under way");

    let stored = BTreeSet::from_iter(world.column("cyborgy memory list", "id"));
    assert!(answers.iter().flatten().all(|answer| stored.contains(answer["id"].as_str().unwrap())));
    assert_eq!(
        world.column("cyborgy memory search note --limit 1000", "id").len(),
        stored.len().min(1000)
    );
}

#[test]
fn a_store_moves_from_sqlite_and_searches_alike() {
    let (mut sqlite, database) = (World::embedded(), new_database());
    sqlite.set("CYBORGY_WORKSPACE", "app");
    let words = [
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
    let note = |number: usize| {
        (2..5 + number % 7)
            .map(|step| words[(number * step + number / step) % words.len()])
            .collect::<Vec<_>>()
            .join(" ")
    };
    sqlite.write(
        "notes.md",
        (0..600).map(|number| format!("- {} {number}\n", note(number))).collect::<String>(),
    );
    for name in ["a-b", "ab", "a", "a1"] {
        sqlite.write_skill(&format!("skills/{name}"), "A skill.");
    }
    for line in [
        "memory import ../notes.md",
        "skills install ../skills",
        "roles create r --skill ab",
        "roles assign r",
        "workspace share",
        "users invite ana",
    ] {
        sqlite.ok(&format!("cyborgy {line}"));
    }
    let (token, dump) = (sqlite.ok("cyborgy tokens create t"), sqlite.ok("cyborgy export"));
    for added in ["Added 600 notes", "Added nothing"] {
        let ran = sqlite
            .line("cyborgy import - --database")
            .arg(&database)
            .run_with_input(dump.as_bytes())
            .succeeded();
        assert!(ran.stderr.starts_with(added), "{ran}");
    }
    assert_eq!(sqlite.ok(&format!("cyborgy export --database {database}")), dump);

    let server = Server::on_postgres(&database);
    let postgres = client(&server.url, &token);
    assert_eq!(postgres.ok("cyborgy skills list"), sqlite.ok("cyborgy skills list"));
    let [mut one, mut other] = [&sqlite, &postgres].map(World::mcp);
    let mut shared = 0;
    for query in (0..50).map(|number| json!({"query": note(number * 13)})) {
        let [ours, theirs] = [&mut one, &mut other]
            .map(|mcp| mcp.call("recall", query.clone())["memories"].as_array().unwrap().clone());
        shared += ours.iter().filter(|note| theirs.contains(note)).count();
    }
    assert!(shared >= 490, "only {shared} of 500 results are the same");
}
