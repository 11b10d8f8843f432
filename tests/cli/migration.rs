//! Tests the migration of a store that has the first released format.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;
use std::{io, thread};

use flate2::read::GzDecoder;
use rig::{World, repo_path};
use serde_json::json;

use crate::dump::{execute_sql, with_store};

const STORE: &str = "home/.cyborgy/store.db";
const CURRENT_FORMAT: i64 = 9;

/// Returns a world whose local store is the one that release 0.1.0 has made.
fn world_with_released_store() -> World {
    let world = World::with_local_store();
    let fixture = File::open(repo_path("tests/released/0.1.0/store.db.gz")).unwrap();
    let mut store = File::create(world.write(STORE, "")).unwrap();
    io::copy(&mut GzDecoder::new(fixture), &mut store).unwrap();
    world
}

fn select_number(world: &World, sql: &'static str) -> i64 {
    with_store(world, async |db| sqlx::query_scalar(sql).fetch_one(db).await.unwrap())
}

/// Adds `count` copies of the store's worker session, without its events.
fn add_sessions(world: &World, count: u32) {
    let sql = format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
         INSERT INTO sessions (id, owner, session, turns, kind, updated_at)
         SELECT printf('%016x', n), owner,
             json_set(session, '$.id', printf('%016x', n), '$.title', 'Copy ' || n), turns, kind, n
         FROM numbers, (SELECT * FROM sessions WHERE kind = 'worker' LIMIT 1)"
    );
    execute_sql(world, &sql);
}

#[test]
fn a_kill_during_the_migration_leaves_the_old_format_or_the_new() {
    let world = world_with_released_store();
    add_sessions(&world, 2000);
    let session_count = select_number(&world, "SELECT COUNT(*) FROM sessions");
    let journal_bytes =
        || world.path(format!("{STORE}-wal")).metadata().map_or(0, |file| file.len());

    // The migration is too large for SQLite's cache, so the journal grows while it runs. Each round
    // lets it get further before the kill.
    let mut kills_during_migration = 0;
    for kill_at_bytes in (0..).map(|round| 100_000 << round) {
        let mut command = world.command_line("cyborgy sessions list");
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        while child.try_wait().unwrap().is_none() && journal_bytes() < kill_at_bytes {
            thread::sleep(Duration::from_millis(1));
        }
        child.kill().unwrap();
        child.wait().unwrap();

        let format = select_number(&world, "SELECT MAX(version) FROM migrations");
        if format == CURRENT_FORMAT {
            break;
        }
        assert_eq!(format, 1);
        let sql = "SELECT COUNT(*) FROM sessions WHERE json_valid(session) AND json_valid(turns)";
        assert_eq!(select_number(&world, sql), session_count);
        assert!(select_number(&world, "SELECT SUM(length(content)) FROM blobs") > 600_000);
        kills_during_migration += 1;
    }

    assert!(kills_during_migration > 0, "no kill came in time");
    let titles = world.json_column("cyborgy sessions list --limit 3000", "title");
    assert_eq!(titles.len() as i64, session_count);
    assert!(titles.contains(&"Copy 2000".to_owned()));
}

#[test]
fn sessions_in_every_state_are_migrated_and_a_damaged_one_costs_only_itself() {
    let world = world_with_released_store();
    add_sessions(&world, 4);
    let waiting = json!([{"id": "r2", "tool": "Bash", "input": {"command": "make"}}]);
    let lease = json!({"key": "k", "length": 1, "expires_at": i64::MAX / 2, "written": 3});
    let leased_turns = json!({"sent": 2, "ended": 1, "stopped": 0, "hold": lease});
    execute_sql(
        &world,
        &format!(
            r#"UPDATE sessions SET turns = '{leased_turns}', due_at = {expiry}, session = json_set(
                   session, '$.status', 'waiting', '$.approvals', json('{waiting}'),
                   '$.decisions', json('{{"r1": false}}'), '$.cost_usd', 0.1,
                   '$.title', 'Wörld' || char(0))
               WHERE id = '0000000000000001';
               UPDATE sessions SET turns = '{{"sent": 2, "ended": 1, "stopped": 0, "hold": null}}',
                   session = json_set(session, '$.status', 'queued', '$.chore', 2)
               WHERE id = '0000000000000002';
               UPDATE sessions SET session = substr(session, 1, 50) WHERE id = '0000000000000003';
               UPDATE sessions SET session = CAST(x'7b22c3' AS TEXT) WHERE id = '0000000000000004'"#,
            expiry = lease["expires_at"],
        ),
    );

    let session = world.session("0000000000000001");
    assert_eq!(session["status"], "waiting");
    assert_eq!(session["approvals"], waiting);
    assert_eq!(session["decisions"], json!({"r1": false}));
    assert_eq!(session["cost_usd"], 0.1);
    assert_eq!(session["current_turn"], 2);

    // A worktree's removal that was still queued is cancelled, and does not run as a prompt.
    let session = world.session("0000000000000002");
    assert_eq!(session["status"], "idle");
    assert_eq!(session["outcome"]["status"], "cancelled");

    for id in ["0000000000000003", "0000000000000004"] {
        world.run(&format!("cyborgy sessions show {id}")).assert_failure(1, "is damaged");
        world.run_ok(&format!("cyborgy sessions remove {id} --force"));
    }
    world.run_ok("cyborgy export");
}
