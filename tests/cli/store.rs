//! Tests the store under concurrent writes, killed processes and damaged data.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Barrier;
use std::thread;

use rig::{McpClient, RunExt, Server, World};
use serde_json::json;
use sqlx::Connection;
use sqlx::sqlite::SqliteConnectOptions;

/// The path of the SQLite store, relative to the root of a world.
const STORE_PATH: &str = "home/.cyborgy/store.db";

/// Runs `sql` directly on the store's file, without going through Cyborgy.
fn execute_sql(world: &World, sql: &'static str) {
    let options = SqliteConnectOptions::new().filename(world.path(STORE_PATH));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let mut db = sqlx::SqliteConnection::connect_with(&options).await.unwrap();
        sqlx::raw_sql(sql).execute(&mut db).await.unwrap();
        db.close().await.unwrap();
    });
}

/// Sends `count` calls of the `remember` tool, without waiting for their responses.
fn send_remember_calls(mcp: &mut McpClient, prefix: &str, count: usize) {
    for number in 0..count {
        let text = format!("{prefix} note {number}");
        mcp.send("tools/call", json!({"name": "remember", "arguments": {"text": text}}));
    }
}

/// Runs a command that lists objects, and returns the distinct values of one of their fields.
fn distinct_values(world: &World, line: &str, field: &str) -> BTreeSet<String> {
    world.json_column(line, field).into_iter().collect()
}

#[test]
fn mcp_servers_that_write_concurrently_to_a_new_store_lose_no_note() {
    const WRITER_COUNT: usize = 8;
    const NOTES_PER_WRITER: usize = 100;

    let world = World::new();
    let start_barrier = Barrier::new(WRITER_COUNT);
    thread::scope(|scope| {
        for writer in 0..WRITER_COUNT {
            let mut mcp = world.connect_mcp();
            let start_barrier = &start_barrier;
            scope.spawn(move || {
                start_barrier.wait();
                for note in 0..NOTES_PER_WRITER {
                    mcp.call("remember", json!({"text": format!("writer {writer} note {note}")}));
                }
            });
        }
    });

    let listed_texts = distinct_values(&world, "cyborgy memory list", "text");
    assert_eq!(listed_texts.len(), WRITER_COUNT * NOTES_PER_WRITER);
    let found_ids = world.json_column("cyborgy memory search writer --limit 1000", "id");
    assert_eq!(found_ids.len(), WRITER_COUNT * NOTES_PER_WRITER);
}

#[test]
fn concurrent_adds_of_the_same_note_on_a_new_machine_return_one_id() {
    const ROUND_COUNT: usize = 3;
    const COMMAND_COUNT: usize = 12;

    for _ in 0..ROUND_COUNT {
        let world = World::new();
        let ids: BTreeSet<_> = thread::scope(|scope| {
            let mut threads = Vec::new();
            for _ in 0..COMMAND_COUNT {
                threads.push(scope.spawn(|| world.run_ok("cyborgy memory add same")));
            }
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(ids.len(), 1);
    }
}

#[test]
fn a_kill_during_writes_loses_no_acknowledged_note() {
    const ROUND_COUNT: usize = 12;
    const NOTES_PER_ROUND: usize = 150;
    const SEARCH_LIMIT: usize = 1000;

    let world = World::new();
    let mut acknowledged_ids = BTreeSet::new();
    let mut interrupted_rounds = 0;
    for round in 0..ROUND_COUNT {
        let mut mcp = world.connect_mcp();
        send_remember_calls(&mut mcp, &format!("round {round}"), NOTES_PER_ROUND);

        // Each round kills the server a little later than the previous one.
        let responses_before_kill = 1 + 3 * round;
        let mut response_count = 0;
        while let Some(response) = mcp.receive() {
            let id = response["result"]["structuredContent"]["id"].as_str().unwrap();
            acknowledged_ids.insert(id.to_owned());
            response_count += 1;
            if response_count == responses_before_kill {
                mcp.process.kill().unwrap();
            }
        }
        if response_count < NOTES_PER_ROUND {
            interrupted_rounds += 1;
        }
    }
    assert!(interrupted_rounds > 0, "no kill came while writes were under way");

    let stored_ids = distinct_values(&world, "cyborgy memory list", "id");
    assert!(acknowledged_ids.is_subset(&stored_ids));

    // A note that was not acknowledged is either stored together with its entries in the search
    // index, or not stored at all.
    let search = format!("cyborgy memory search note --limit {SEARCH_LIMIT}");
    let found_ids = distinct_values(&world, &search, "id");
    assert_eq!(found_ids.len(), stored_ids.len().min(SEARCH_LIMIT));
}

#[test]
fn overlapping_calls_all_get_a_response_even_if_stdin_closes() {
    const CALL_COUNT: usize = 50;

    let world = World::new();
    let mut mcp = world.connect_mcp();
    send_remember_calls(&mut mcp, "parallel", CALL_COUNT);
    drop(mcp.process.stdin.take());

    let mut success_count = 0;
    while let Some(response) = mcp.receive() {
        if response["result"]["isError"] == false {
            success_count += 1;
        }
    }
    assert_eq!(success_count, CALL_COUNT);
    assert_eq!(world.json_column("cyborgy memory list", "id").len(), CALL_COUNT);
}

#[test]
fn a_forgotten_note_can_be_restored_for_thirty_days() {
    let world = World::new();
    let recent_id = world.run_ok("cyborgy memory add recent");
    let old_id = world.run_ok("cyborgy memory add old");
    world.run_ok(&format!("cyborgy memory forget {recent_id}"));
    world.run_ok(&format!("cyborgy memory forget {old_id}"));

    // Backdate the notes by 31 and 29 days. A day is 86400000000 microseconds.
    execute_sql(
        &world,
        "UPDATE memories SET forgotten_at = forgotten_at - 86400000000 * IIF(text = 'old', 31, 29)",
    );
    world.run_ok(&format!("cyborgy memory restore {recent_id}"));
    world.run(&format!("cyborgy memory restore {old_id}")).assert_failure(1, "no note here");
}

#[test]
fn a_token_ends_with_its_days() {
    let server = Server::start();
    let client = server.new_client("ci --days 1");
    client.run_ok("cyborgy memory list");

    // Move the expiry one day earlier. A day is 86400000000 microseconds.
    execute_sql(&server.world, "UPDATE tokens SET expires_at = expires_at - 86400000000");
    client.run("cyborgy memory list").assert_failure(1, "it is revoked, expired");
}

#[test]
fn a_store_with_a_newer_format_is_refused() {
    let world = World::new();
    world.run_ok("cyborgy memory add note");
    execute_sql(&world, "INSERT INTO migrations VALUES (99)");
    assert_output!(world.run("cyborgy memory list"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/home/.cyborgy/store.db: the store has format 99, and this version of Cyborgy knows only format 9
    hint: upgrade Cyborgy
    ");
}

#[test]
fn a_damaged_store_is_reported_and_left_unchanged() {
    let world = World::new();
    let garbage = "not a database ".repeat(100);
    world.write(STORE_PATH, &garbage);
    assert_output!(world.run("cyborgy memory add note"), @"
    exit status: 1
    --- stderr
    error: [WORLD]/home/.cyborgy/store.db: the store failed: file is not a database
    hint: restore store.db from a backup, or move it aside to start afresh
    ");

    let mcp_error = world.connect_mcp().try_call("recall", json!({"query": "x"})).unwrap_err();
    assert!(mcp_error.contains("store.db"));
    assert_eq!(world.read(STORE_PATH), garbage);
}

#[test]
fn a_damaged_session_does_not_hide_other_sessions_or_stop_the_worker() {
    let world = World::new();
    let _worker = world.start_worker("");
    let damaged_id = world.run_ok("cyborgy sessions start --agent mock first");
    let intact_id = world.run_ok("cyborgy sessions start --agent mock second");
    // Reading a session's events waits until its turn has ended.
    world.events(&damaged_id);
    world.events(&intact_id);

    // Besides corrupting a column, mark the session as overdue and as running on the worker.
    execute_sql(
        &world,
        "UPDATE sessions SET worker = '{', due_at = 1, busy_worker = (SELECT id FROM workers)
         WHERE title = 'first'",
    );
    assert_eq!(world.json_column("cyborgy sessions list", "title"), ["second"]);
    world.run(&format!("cyborgy sessions show {damaged_id}")).assert_failure(1, "is damaged");
    assert!(world.run_ok("cyborgy sessions start --agent mock --wait third").contains("third"));
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let world = World::new();
    world.install_stand_in("claude");
    world.write_skill("ship", "Ships it.");
    world.run_ok("cyborgy skills install ../ship");
    let launch_and_read_skill = || {
        let output = world.command_line("cyborgy claude").run().assert_success();
        let plugin_dir = output.agent_arg("--plugin-dir=");
        world.read(format!("{plugin_dir}/skills/ship/SKILL.md"))
    };
    let intact_skill = launch_and_read_skill();

    // Replace every cached file with an empty one.
    let cache_dir = world.path("home/.cache");
    for relative_path in rig::snapshot_tree(&cache_dir).into_keys() {
        let path = cache_dir.join(relative_path);
        if path.is_file() {
            fs::remove_file(&path).unwrap();
            fs::write(&path, "").unwrap();
        }
    }
    assert_eq!(launch_and_read_skill(), intact_skill);
}

#[test]
fn no_backup_is_replaced_by_that_of_a_damaged_or_emptied_store() {
    const SQLITE_PAGE_BYTES: usize = 4096;

    let world = World::new();
    let notes: String = (0..3000).map(|number| format!("- note {number}\n")).collect();
    world.write("notes.md", notes);
    world.run_ok("cyborgy memory import ../notes.md");

    let export = "cyborgy export --output backup";
    world.write("app/backup", "An older one, which anyone may read.");
    world.run_ok(export);
    assert_eq!(world.path("app/backup").metadata().unwrap().mode() & 0o777, 0o600);
    let good_backup = world.read("app/backup");

    // Zero one page of the search index. An export does not read the index, so the damage would
    // not make it fail by itself.
    let mut damaged_store = fs::read(world.path(STORE_PATH)).unwrap();
    // These are the postings of the word "note" in the first three notes.
    let index_entry = b"@@c@Ac@Bc";
    let entry_offset =
        damaged_store.windows(index_entry.len()).position(|bytes| bytes == index_entry).unwrap();
    let page_start = entry_offset / SQLITE_PAGE_BYTES * SQLITE_PAGE_BYTES;
    damaged_store[page_start..page_start + SQLITE_PAGE_BYTES].fill(0);

    for (store_bytes, expected_error) in
        [(damaged_store, "store.db: the store "), (Vec::new(), "store.db: the store is empty")]
    {
        world.write(STORE_PATH, store_bytes);
        world.run(export).assert_failure(1, expected_error);
        assert!(world.read("app/backup") == good_backup);
    }
}

#[test]
fn a_damaged_device_id_is_reported_and_can_be_recovered_from_an_export() {
    let world = World::new();
    world.run_ok("cyborgy memory add note");
    let device_id = world.read("home/.cyborgy/device-id");
    for damaged_content in ["", "garbage here", "\0\0\0"] {
        world.write("home/.cyborgy/device-id", damaged_content);
        world.run("cyborgy memory list").assert_failure(1, "device-id is damaged");
    }

    // An export still works if the workspace is named explicitly, and it has the note's workspace.
    let dump = world.command_line("cyborgy export").env("CYBORGY_WORKSPACE", "any").run().stdout;
    assert!(dump.contains(&format!("local:{}:", device_id.trim())));
}
