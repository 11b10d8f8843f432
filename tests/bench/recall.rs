//! Measures search quality on labelled data, and compares it with SQLite's full-text search (FTS5).
//!
//! Each line of the data is `{memories: [{id, text}], questions: [{query, evidence: [id]}]}`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rig::{Server, World};
use serde::Deserialize;
use serde_json::json;
use sqlx::{Connection, SqliteConnection};
use tokio::runtime::Runtime;

use crate::Target;

/// The lowest mean recall@10 that meets the target.
const MIN_RECALL: f64 = 0.63;
/// The most by which the mean recall@10 on PostgreSQL may differ from that on SQLite.
const MAX_BACKEND_DIFFERENCE: f64 = 0.02;

/// One line of the data: a set of notes, and the questions to ask about them.
#[derive(Deserialize)]
pub struct Collection {
    pub memories: Vec<Memory>,
    pub questions: Vec<Question>,
}

/// A note to store and search.
#[derive(Deserialize)]
pub struct Memory {
    /// The id by which questions refer to the note. The store generates a different one.
    id: String,
    pub text: String,
}

/// A search query and the notes that it should find.
#[derive(Deserialize)]
pub struct Question {
    pub query: String,
    /// The ids of the notes that are relevant to the query.
    evidence: BTreeSet<String>,
}

impl Question {
    /// Returns the fraction of the relevant notes that are among `found_ids`.
    fn recall(&self, found_ids: &BTreeSet<String>) -> f64 {
        let relevant_found = self.evidence.intersection(found_ids).count();
        relevant_found as f64 / self.evidence.len() as f64
    }
}

/// Reads the labelled data, which has one collection on each line.
pub fn load_collections(data_path: &Path) -> Vec<Collection> {
    let text = std::fs::read_to_string(data_path).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Measures the mean recall@10 on SQLite, on PostgreSQL and with FTS5.
pub fn measure(data_path: &Path) -> Vec<Target> {
    let server = Server::start_on_postgres(&rig::new_database());
    let mut sqlite_world = World::new();
    let mut postgres_world = server.new_client("bench");

    let mut sqlite_scores = Vec::new();
    let mut postgres_scores = Vec::new();
    let mut fts5_scores = Vec::new();
    for (index, collection) in load_collections(data_path).into_iter().enumerate() {
        // Each collection has its own workspace, so that a search sees only that collection.
        let workspace = format!("collection-{index}");
        sqlite_world.set_env("CYBORGY_WORKSPACE", &workspace);
        sqlite_scores.extend(score_with_mcp(&sqlite_world, &collection));
        postgres_world.set_env("CYBORGY_WORKSPACE", &workspace);
        postgres_scores.extend(score_with_mcp(&postgres_world, &collection));
        fts5_scores.extend(score_with_fts5(&collection));
    }

    let question_count = sqlite_scores.len();
    let sqlite_recall = mean(&sqlite_scores);
    let postgres_recall = mean(&postgres_scores);
    let fts5_recall = mean(&fts5_scores);
    vec![
        Target {
            description: format!("recall@10, {question_count} questions"),
            result: format!("{sqlite_recall:.3}"),
            compared_with: format!("FTS5, Porter, words ORed: {fts5_recall:.3}"),
            target: "0.63",
            is_met: sqlite_recall >= MIN_RECALL,
        },
        Target {
            description: "recall@10 through a server on PostgreSQL".to_owned(),
            result: format!("{postgres_recall:.3}"),
            compared_with: format!("SQLite: {sqlite_recall:.3}"),
            target: "within 0.02",
            is_met: (sqlite_recall - postgres_recall).abs() <= MAX_BACKEND_DIFFERENCE,
        },
    ]
}

fn mean(scores: &[f64]) -> f64 {
    scores.iter().sum::<f64>() / scores.len() as f64
}

/// Stores and searches the collection through the MCP server. Returns each question's recall@10.
fn score_with_mcp(world: &World, collection: &Collection) -> Vec<f64> {
    let mut mcp = world.connect_mcp();

    // Memories with the same text are stored as one note, which counts only as the first of them.
    let mut data_ids_by_note_id = BTreeMap::new();
    for memory in &collection.memories {
        let note = mcp.call("remember", json!({"text": memory.text}));
        data_ids_by_note_id.entry(note["id"].to_string()).or_insert(&memory.id);
    }

    let mut scores = Vec::new();
    for question in &collection.questions {
        let result = mcp.call("recall", json!({"query": question.query, "limit": 10}));
        let notes = result["memories"].as_array().unwrap();
        let found_ids =
            notes.iter().map(|note| data_ids_by_note_id[&note["id"].to_string()].clone()).collect();
        scores.push(question.recall(&found_ids));
    }
    scores
}

/// Indexes and searches the collection with FTS5. Returns each question's recall@10.
fn score_with_fts5(collection: &Collection) -> Vec<f64> {
    let Collection { memories, questions } = collection;
    let texts: Vec<_> = memories.iter().map(|memory| memory.text.clone()).collect();
    let mut fts5 = Fts5::from_texts(&texts);

    let mut scores = Vec::new();
    for question in questions {
        let indexes = fts5.search_top_ten(words(&question.query));
        let found_ids = indexes.iter().map(|&index| memories[index as usize].id.clone()).collect();
        scores.push(question.recall(&found_ids));
    }
    scores
}

/// Splits a query into runs of letters and digits.
pub fn words(query: &str) -> impl Iterator<Item = &str> {
    query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// An in-memory FTS5 index that uses the Porter stemmer.
pub struct Fts5 {
    runtime: Runtime,
    db: SqliteConnection,
}

impl Fts5 {
    /// Builds an index in which each text's row id is its position in `texts`.
    pub fn from_texts(texts: &[String]) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut db = runtime.block_on(SqliteConnection::connect("sqlite::memory:")).unwrap();
        let build_index = sqlx::query(
            "CREATE VIRTUAL TABLE notes USING fts5(text, tokenize = 'porter unicode61');
             INSERT INTO notes (rowid, text) SELECT key, value FROM json_each($1);
             INSERT INTO notes (notes) VALUES ('optimize')",
        );
        let texts_json = json!(texts).to_string();
        runtime.block_on(build_index.bind(texts_json).execute(&mut db)).unwrap();
        Self { runtime, db }
    }

    /// Returns the positions of the ten texts that best match any of the words.
    pub fn search_top_ten<'a>(&mut self, words: impl Iterator<Item = &'a str>) -> Vec<i64> {
        let quoted_words: Vec<_> = words.map(|word| format!("\"{word}\"")).collect();
        let sql = "SELECT rowid FROM notes WHERE notes MATCH $1 ORDER BY rank LIMIT 10";
        let query = sqlx::query_scalar(sql).bind(quoted_words.join(" OR "));
        self.runtime.block_on(query.fetch_all(&mut self.db)).unwrap()
    }
}
