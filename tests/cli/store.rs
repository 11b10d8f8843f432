//! The store under concurrency, kills and damage.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::sync::Barrier;
use std::thread;

use rig::{RunExt, World};
use serde_json::json;
use sqlx::Connection;

const STORE: &str = "home/.cyborgy/store.db";

/// Changes the store behind the product's back.
fn tamper(world: &World, sql: &'static str) {
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(world.path(STORE));
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        let mut db = sqlx::SqliteConnection::connect_with(&options).await.unwrap();
        sqlx::raw_sql(sql).execute(&mut db).await.unwrap();
        db.close().await.unwrap();
    });
}

fn send_notes(mcp: &mut rig::McpClient, prefix: &str, count: usize) {
    for note in 0..count {
        mcp.send(
            "tools/call",
            json!({"name": "remember", "arguments": {"text": format!("{prefix} note {note}")}}),
        );
    }
}

#[test]
fn eight_servers_writing_at_once_from_first_use_keep_every_note() {
    let world = World::new();
    let start = Barrier::new(8);
    thread::scope(|scope| {
        for writer in 0..8 {
            let (mut mcp, start) = (world.connect_mcp(), &start);
            scope.spawn(move || {
                start.wait();
                for note in 0..100 {
                    mcp.call("remember", json!({"text": format!("writer {writer} note {note}")}));
                }
            });
        }
    });
    assert_eq!(
        world.json_column("cyborgy memory list", "text").into_iter().collect::<BTreeSet<_>>().len(),
        800
    );
    assert_eq!(world.json_column("cyborgy memory search writer --limit 1000", "id").len(), 800);
}

#[test]
fn commands_that_start_together_on_a_new_machine_agree() {
    for _ in 0..3 {
        let world = World::new();
        let ids: BTreeSet<_> = thread::scope(|scope| {
            let adds: Vec<_> =
                (0..12).map(|_| scope.spawn(|| world.run_ok("cyborgy memory add same"))).collect();
            adds.into_iter().map(|add| add.join().unwrap()).collect()
        });
        assert_eq!(ids.len(), 1);
    }
}

#[test]
fn a_kill_in_mid_write_loses_no_acknowledged_note() {
    let world = World::new();
    let mut acknowledged = BTreeSet::new();
    let mut interrupted = 0;
    for round in 0..12 {
        let mut mcp = world.connect_mcp();
        send_notes(&mut mcp, &format!("round {round}"), 150);
        let mut answers = 0;
        while let Some(answer) = mcp.receive() {
            acknowledged
                .insert(answer["result"]["structuredContent"]["id"].as_str().unwrap().to_owned());
            answers += 1;
            if answers == 1 + 3 * round {
                mcp.process.kill().unwrap();
            }
        }
        interrupted += usize::from(answers < 150);
    }
    assert!(interrupted > 0, "no kill came while writes were under way");

    let stored: BTreeSet<_> = world.json_column("cyborgy memory list", "id").into_iter().collect();
    assert!(acknowledged.is_subset(&stored));
    // A note that was not acknowledged is there whole, index included, or not at all.
    let recent: BTreeSet<_> =
        world.json_column("cyborgy memory search note --limit 1000", "id").into_iter().collect();
    assert_eq!(recent.len(), stored.len().min(1000));
}

#[test]
fn overlapping_calls_are_all_answered_even_if_stdin_closes() {
    let world = World::new();
    let mut mcp = world.connect_mcp();
    send_notes(&mut mcp, "parallel", 50);
    drop(mcp.process.stdin.take());
    let answers: Vec<_> = std::iter::from_fn(|| mcp.receive()).collect();
    assert_eq!(answers.iter().filter(|answer| answer["result"]["isError"] == false).count(), 50);
    assert_eq!(world.json_column("cyborgy memory list", "id").len(), 50);
}

#[test]
fn a_note_can_be_restored_for_thirty_days() {
    let world = World::new();
    let [recent, old] =
        ["recent", "old"].map(|text| world.run_ok(&format!("cyborgy memory add {text}")));
    world.run_ok(&format!("cyborgy memory forget {recent}"));
    world.run_ok(&format!("cyborgy memory forget {old}"));
    tamper(
        &world,
        "UPDATE memories SET forgotten_at = forgotten_at - 86400000000 * IIF(text = 'old', 31, 29)",
    );
    world.run_ok(&format!("cyborgy memory restore {recent}"));
    world.run(&format!("cyborgy memory restore {old}")).assert_failure(1, "no memory here");
}

#[test]
fn a_token_ends_with_its_days() {
    let server = rig::Server::start();
    let client = server.new_client("ci --days 1");
    client.run_ok("cyborgy memory list");
    tamper(&server.world, "UPDATE tokens SET expires_at = expires_at - 86400000000");
    client.run("cyborgy memory list").assert_failure(1, "it is revoked, expired");
}

#[test]
fn a_newer_store_is_refused() {
    let world = World::new();
    world.run_ok("cyborgy memory add note");
    tamper(&world, "INSERT INTO migrations VALUES (99)");
    assert_output!(world.run("cyborgy memory list"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/home/.cyborgy/store.db: the store has format 99, and this version of Cyborgy knows only format 2
    hint: upgrade Cyborgy
    ");
}

#[test]
fn a_damaged_store_is_named_and_left_alone() {
    let world = World::new();
    let garbage = "not a database ".repeat(100);
    world.write("home/.cyborgy/store.db", &garbage);
    assert_output!(world.run("cyborgy memory add note"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/home/.cyborgy/store.db: the store failed: file is not a database
    hint: restore store.db from a backup, or move it aside to start afresh
    ");
    assert!(
        world
            .connect_mcp()
            .try_call("recall", json!({"query": "x"}))
            .unwrap_err()
            .contains("store.db")
    );
    assert_eq!(world.read("home/.cyborgy/store.db"), garbage);
}

#[test]
fn one_damaged_session_hides_no_other_and_stops_no_worker() {
    let world = World::new();
    let _worker = world.start_worker("");
    let start = |prompt| world.run_ok(&format!("cyborgy sessions start --agent mock {prompt}"));
    let [damaged, _] = ["first", "second"].map(start).map(|id| (world.events(&id), id).1);
    tamper(
        &world,
        "UPDATE sessions SET session = '{', due_at = 1, busy_worker = (SELECT id FROM workers)
         WHERE session LIKE '%\"title\":\"first\"%'",
    );
    assert_eq!(world.json_column("cyborgy sessions list", "title"), ["second"]);
    world.run(&format!("cyborgy sessions show {damaged}")).assert_failure(1, "is damaged");
    assert!(world.run_ok("cyborgy sessions start --agent mock --wait third").contains("third"));
}

#[test]
fn a_damaged_cache_is_made_again() {
    let world = World::new();
    world.install_stand_in("claude");
    world.write_skill("ship", "Ships it.");
    world.run_ok("cyborgy skills install ../ship");
    let skill = || {
        let ran = world.command_line("cyborgy claude").run().assert_success();
        world.read(format!("{}/skills/ship/SKILL.md", ran.agent_arg("--plugin-dir=")))
    };
    let (whole, cache) = (skill(), world.path("home/.cache"));
    for path in rig::snapshot_tree(&cache).into_keys().map(|path| cache.join(path)) {
        if path.is_file() {
            std::fs::remove_file(&path).and_then(|()| std::fs::write(&path, "")).unwrap();
        }
    }
    assert_eq!(skill(), whole);
}

#[test]
fn no_backup_is_replaced_by_that_of_a_damaged_or_emptied_store() {
    let world = World::new();
    world.write(
        "notes.md",
        (0..3000).map(|number| format!("- note {number}\n")).collect::<String>(),
    );
    world.run_ok("cyborgy memory import ../notes.md");
    let export = "cyborgy export --output backup";
    world.write("app/backup", "An older one, which anyone may read.");
    world.run_ok(export);
    assert_eq!(world.path("app/backup").metadata().unwrap().mode() & 0o777, 0o600);
    let (backup, mut store) = (world.read("app/backup"), std::fs::read(world.path(STORE)).unwrap());
    // A page of the search index, which no export reads.
    let place = store.windows(6).position(|bytes| bytes == b"<999 1").unwrap() / 4096 * 4096;
    store[place..place + 4096].fill(0);
    for (bytes, cause) in
        [(store, "store.db: the store "), (Vec::new(), "store.db: the store is empty")]
    {
        world.write(STORE, bytes);
        world.run(export).assert_failure(1, cause);
        assert!(world.read("app/backup") == backup);
    }
}

#[test]
fn a_damaged_device_id_is_named_and_hides_no_note() {
    let world = World::new();
    world.run_ok("cyborgy memory add note");
    let id = world.read("home/.cyborgy/device-id");
    for damage in ["", "garbage here", "\0\0\0"] {
        world.write("home/.cyborgy/device-id", damage);
        world.run("cyborgy memory list").assert_failure(1, "device-id is damaged");
    }
    let dump = world.command_line("cyborgy export").env("CYBORGY_WORKSPACE", "any").run().stdout;
    assert!(dump.contains(&format!("local:{}:", id.trim())));
}
