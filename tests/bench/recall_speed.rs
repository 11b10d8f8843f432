//! How long `recall` takes over many notes, beside SQLite's own full-text search.

use std::path::Path;

use rig::{Server, World};
use serde_json::json;

use crate::Target;
use crate::recall::{Fts5, collections, words};
use crate::timing::{milliseconds, percentile};

const NOTES: usize = 100_000;

pub fn measure(data: &Path) -> Vec<Target> {
    let collections = collections(data);
    let texts = collections.iter().flat_map(|collection| &collection.memories).cycle();
    // The number keeps the copies from becoming one note.
    let notes = Vec::from_iter(texts.zip(0..NOTES).map(|(note, n)| format!("{} #{n}", note.text)));
    let file: String = notes.iter().map(|text| json!({"text": text}).to_string() + "\n").collect();

    let server = Server::on_postgres(&rig::new_database());
    let worlds = [World::embedded(), server.client("bench")];
    let mut tools = worlds.each_ref().map(|world| {
        world.write("notes.jsonl", &file);
        world.ok("cyborgy memory import ../notes.jsonl");
        world.mcp()
    });
    let mut fts5 = Fts5::of(&notes);

    // Ours are the words that the product leaves out.
    let source = std::fs::read_to_string(rig::project("src/model/stop_words.txt")).unwrap();
    let is_kept =
        |word: &&str| !source.split_whitespace().any(|stop| word.eq_ignore_ascii_case(stop));
    let (mut times, mut baseline) = ([Vec::new(), Vec::new()], Vec::new());
    for question in collections.iter().flat_map(|collection| &collection.questions) {
        baseline.push(milliseconds(|| fts5.best_ten(words(&question.query).filter(is_kept))));
        for (mcp, times) in tools.iter_mut().zip(&mut times) {
            let query = json!({"query": question.query, "limit": 10});
            times.push(milliseconds(|| mcp.call("recall", query)));
        }
    }

    let baseline = percentile(baseline, 95);
    let target = |(place, times)| {
        let time = percentile(times, 95);
        Target {
            measure: format!("`recall` over 100,000 notes at p95, {place}"),
            ours: format!("{time:.1} ms"),
            peer: format!("FTS5, no stop words: {baseline:.1} ms ({:.1}×)", baseline / time),
            target: "half of FTS5",
            is_met: 2.0 * time <= baseline,
        }
    };
    ["embedded", "through a server on PostgreSQL"].into_iter().zip(times).map(target).collect()
}
