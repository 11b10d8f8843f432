//! Measures search quality on labelled data, and compares it with SQLite's full-text search (FTS5).
//!
//! Each line of the data is `{memories: [{id, text}], questions: [{query, evidence: [id]}]}`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rig::{McpClient, Server, World};
use serde::Deserialize;
use serde_json::json;
use sqlx::{Connection, SqliteConnection};
use tokio::runtime::Runtime;

use crate::Target;
use crate::timing::time_to_exit_ms;

/// For each known data set: a part of its file's name, and the lowest mean recall@10 that meets the
/// target by words alone and with the model. Any other set has to do as well as FTS5.
const TARGETS: [(&str, [&str; 2]); 3] = [
    ("locomo", ["0.641", "0.68"]),
    ("hadoop", ["0.615", "0.66"]),
    ("askubuntu", ["0.704", "0.82"]),
];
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

/// Measures the mean recall@10 on SQLite and PostgreSQL, with the model and without, and with FTS5.
pub fn measure(data_path: &Path) -> Vec<Target> {
    let collections = load_collections(data_path);
    let server = Server::start_on_postgres(&rig::new_database());
    let mut sqlite_world = World::with_local_store();
    let mut postgres_world = server.new_client("bench");
    let sqlite_ids = store_all(&mut sqlite_world, &collections);
    let postgres_ids = store_all(&mut postgres_world, &collections);
    let fts5_recall = mean(&Vec::from_iter(collections.iter().flat_map(score_with_fts5)));
    let name = data_path.file_stem().unwrap().to_str().unwrap();
    let known = TARGETS.iter().find(|(part, _)| name.contains(part));

    let mut targets = Vec::new();
    for (index, method) in ["by words", "with the model"].into_iter().enumerate() {
        if index == 1 {
            install_model(&sqlite_world);
        }
        let recall = score_all(&mut sqlite_world, &collections, &sqlite_ids);
        let target = known.map(|(_, minimums)| minimums[index]);
        let minimum = target.map_or(fts5_recall, |minimum| minimum.parse().unwrap());
        targets.push(Target {
            description: format!("recall@10 on `{name}`, {method}"),
            result: format!("{recall:.3}"),
            compared_with: format!("FTS5, Porter, words ORed: {fts5_recall:.3}"),
            target: target.unwrap_or("no worse"),
            is_met: (recall * 1000.0).round() / 1000.0 >= minimum,
        });
        if index == 0 {
            let postgres_recall = score_all(&mut postgres_world, &collections, &postgres_ids);
            targets.push(Target {
                description: "The same through a server on PostgreSQL".to_owned(),
                result: format!("{postgres_recall:.3}"),
                compared_with: format!("SQLite: {recall:.3}"),
                target: "within 0.02",
                is_met: (recall - postgres_recall).abs() <= MAX_BACKEND_DIFFERENCE,
            });
        }
    }
    targets
}

/// Installs the model that `scripts/bench` has downloaded, which makes the vectors of all notes.
pub fn install_model(world: &World) {
    let mut command = world.command_line("cyborgy memory model install --from");
    command.arg(crate::peer_dir("CYBORGY_TEST_MODEL"));
    time_to_exit_ms(command);
}

fn mean(scores: &[f64]) -> f64 {
    scores.iter().sum::<f64>() / scores.len() as f64
}

/// The id in the data of each stored note, by the note's id.
type DataIds = BTreeMap<String, String>;

/// Connects to the MCP server of a collection's own workspace, so that it sees only that collection.
fn connect(world: &mut World, collection_index: usize) -> McpClient {
    world.set_env("CYBORGY_WORKSPACE", format!("collection-{collection_index}"));
    world.connect_mcp()
}

fn store_all(world: &mut World, collections: &[Collection]) -> DataIds {
    let mut data_ids = DataIds::new();
    for (index, collection) in collections.iter().enumerate() {
        let mut mcp = connect(world, index);
        for memory in &collection.memories {
            // Memories with the same text are stored as one note, which counts only as the first.
            let note = mcp.call("remember", json!({"text": memory.text}));
            data_ids.entry(note["id"].to_string()).or_insert(memory.id.clone());
        }
    }
    data_ids
}

/// Asks every question through the MCP server, and returns the mean recall@10.
fn score_all(world: &mut World, collections: &[Collection], data_ids: &DataIds) -> f64 {
    let mut scores = Vec::new();
    for (index, collection) in collections.iter().enumerate() {
        let mut mcp = connect(world, index);
        for question in &collection.questions {
            let result = mcp.call("recall", json!({"query": question.query, "limit": 10}));
            let notes = result["memories"].as_array().unwrap();
            let found_ids =
                notes.iter().map(|note| data_ids[&note["id"].to_string()].clone()).collect();
            scores.push(question.recall(&found_ids));
        }
    }
    mean(&scores)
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
