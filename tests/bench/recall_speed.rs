//! Measures how long `recall` takes over many notes, and compares it with SQLite's full-text search
//! (FTS5).

use std::path::Path;

use rig::{McpClient, Server, World};
use serde_json::json;

use crate::Target;
use crate::recall::{Collection, Fts5, load_collections, words};
use crate::timing::{percentile, time_ms};

const NOTE_COUNT: usize = 100_000;

/// Times every question of the labelled data on the local store, on PostgreSQL and with FTS5.
pub fn measure(data_path: &Path) -> Vec<Target> {
    let collections = load_collections(data_path);
    let notes = generate_notes(&collections);

    let server = Server::start_on_postgres(&rig::new_database());
    let local_world = World::with_local_store();
    let postgres_world = server.new_client("bench");
    let mut local_mcp = import_and_connect(&local_world, &notes);
    let mut postgres_mcp = import_and_connect(&postgres_world, &notes);
    let mut fts5 = Fts5::from_texts(&notes);

    let mut fts5_times = Vec::new();
    let mut local_times = Vec::new();
    let mut postgres_times = Vec::new();
    for question in collections.iter().flat_map(|collection| &collection.questions) {
        fts5_times.push(time_fts5_ms(&mut fts5, &question.query));
        local_times.push(time_recall_ms(&mut local_mcp, &question.query));
        postgres_times.push(time_recall_ms(&mut postgres_mcp, &question.query));
    }

    let fts5_p95_ms = percentile(fts5_times, 95);
    vec![
        latency_target("embedded", local_times, fts5_p95_ms),
        latency_target("through a server on PostgreSQL", postgres_times, fts5_p95_ms),
    ]
}

/// Returns [`NOTE_COUNT`] texts, made by repeating the memories of the collections.
pub fn generate_notes(collections: &[Collection]) -> Vec<String> {
    let memories = collections.iter().flat_map(|collection| &collection.memories).cycle();
    // The number makes each copy distinct, because equal texts would be stored as one note.
    memories
        .take(NOTE_COUNT)
        .enumerate()
        .map(|(number, memory)| format!("{} #{number}", memory.text))
        .collect()
}

/// Imports the notes into the world's store, and then connects to its MCP server.
pub fn import_and_connect(world: &World, notes: &[String]) -> McpClient {
    let to_line = |text| json!({"text": text}).to_string() + "\n";
    world.write("notes.jsonl", notes.iter().map(to_line).collect::<String>());
    world.run_ok("cyborgy memory import ../notes.jsonl");
    world.connect_mcp()
}

/// Times a query without its stop words, as Cyborgy drops those too.
pub fn time_fts5_ms(fts5: &mut Fts5, query: &str) -> f64 {
    let stop_words = include_str!("../../src/model/stop_words.txt");
    let is_kept = |word: &&str| {
        !stop_words.split_whitespace().any(|stop_word| word.eq_ignore_ascii_case(stop_word))
    };
    let kept_words: Vec<_> = words(query).filter(is_kept).collect();
    time_ms(|| fts5.search_top_ten(kept_words.into_iter()))
}

pub fn time_recall_ms(mcp: &mut McpClient, query: &str) -> f64 {
    let arguments = json!({"query": query, "limit": 10});
    time_ms(|| mcp.call("recall", arguments))
}

/// Builds the result for one backend, which has to be at least twice as fast as FTS5.
fn latency_target(backend: &str, times_ms: Vec<f64>, fts5_p95_ms: f64) -> Target {
    let p95_ms = percentile(times_ms, 95);
    let speedup = fts5_p95_ms / p95_ms;
    Target {
        description: format!("`recall` over 100,000 notes at p95, {backend}"),
        result: format!("{p95_ms:.1} ms"),
        compared_with: format!("FTS5, no stop words: {fts5_p95_ms:.1} ms ({speedup:.1}×)"),
        target: "half of FTS5",
        is_met: 2.0 * p95_ms <= fts5_p95_ms,
    }
}
