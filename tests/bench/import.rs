//! Compares `memory import` with filling a plain SQLite table that has a full-text index (FTS5).

use std::path::Path;

use rig::World;
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::Target;
use crate::recall::load_collections;
use crate::recall_speed::generate_notes;
use crate::timing::{medians_of_rounds, time_ms, time_to_exit_ms};

const NOTE_COUNT: usize = 50_000;
const ROUNDS: usize = 5;
/// A workspace id of the usual length. Every note repeats it.
const WORKSPACE: &str = "github.com/acme/billing";

pub fn measure(data_path: &Path) -> Vec<Target> {
    let notes = &generate_notes(&load_collections(data_path))[..NOTE_COUNT];
    let lines: String = notes.iter().map(|text| json!({"text": text}).to_string() + "\n").collect();
    let text_bytes = notes.iter().map(String::len).sum::<usize>() as f64;

    let medians = medians_of_rounds(0, ROUNDS, || {
        let mut world = World::with_local_store();
        world.set_env("CYBORGY_WORKSPACE", WORKSPACE);
        world.write("notes.jsonl", &lines);
        let own_ms = time_to_exit_ms(world.command_line("cyborgy memory import ../notes.jsonl"));
        let plain_ms = time_ms(|| fill_plain_table(&world));
        let size_ratio = |file| world.path(file).metadata().unwrap().len() as f64 / text_bytes;
        vec![own_ms, plain_ms, size_ratio("home/.cyborgy/store.db"), size_ratio("plain.db")]
    });
    let [own_ms, plain_ms, own_size, plain_size] = medians.try_into().unwrap();
    vec![
        Target {
            description: "`memory import` of 50,000 notes".to_owned(),
            result: format!("{own_ms:.0} ms"),
            compared_with: format!(
                "a table with FTS5: {plain_ms:.0} ms ({:.1}×)",
                own_ms / plain_ms
            ),
            target: "3×",
            is_met: own_ms <= 3.0 * plain_ms,
        },
        Target {
            description: "The store that has them".to_owned(),
            result: format!("{own_size:.1}× their text"),
            compared_with: format!("that table: {plain_size:.1}×"),
            target: "5×",
            is_met: own_size <= 5.0,
        },
    ]
}

/// Reads the same file, and stores its notes in one transaction.
fn fill_plain_table(world: &World) {
    let db = Connection::open(world.path("plain.db")).unwrap();
    db.execute_batch(
        "PRAGMA journal_mode = WAL;
         BEGIN;
         CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT);
         CREATE VIRTUAL TABLE words
         USING fts5(text, content = notes, content_rowid = id, tokenize = 'porter unicode61')",
    )
    .unwrap();
    let mut insert = db.prepare("INSERT INTO notes (text) VALUES (?)").unwrap();
    for line in world.read("notes.jsonl").lines() {
        let note: Value = serde_json::from_str(line).unwrap();
        insert.execute([note["text"].as_str()]).unwrap();
    }
    db.execute_batch("INSERT INTO words (words) VALUES ('rebuild'); COMMIT").unwrap();
}
