//! Search quality on labelled data, beside SQLite's own full-text search.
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

#[derive(Deserialize)]
pub struct Collection {
    pub memories: Vec<Memory>,
    pub questions: Vec<Question>,
}

#[derive(Deserialize)]
pub struct Memory {
    id: String,
    pub text: String,
}

#[derive(Deserialize)]
pub struct Question {
    pub query: String,
    evidence: BTreeSet<String>,
}

impl Question {
    fn share_found(&self, found: &BTreeSet<String>) -> f64 {
        self.evidence.intersection(found).count() as f64 / self.evidence.len() as f64
    }
}

pub fn load_collections(data: &Path) -> Vec<Collection> {
    let data = std::fs::read_to_string(data).unwrap();
    data.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn measure(data: &Path) -> Vec<Target> {
    let server = Server::on_postgres(&rig::new_database());
    let (mut world, mut client) = (World::new(), server.client("bench"));
    let (mut ours, mut on_postgres, mut baseline) = (Vec::new(), Vec::new(), Vec::new());
    for (number, collection) in collections(data).into_iter().enumerate() {
        for (world, shares) in [(&mut world, &mut ours), (&mut client, &mut on_postgres)] {
            world.set("CYBORGY_WORKSPACE", format!("collection-{number}"));
            shares.extend(through_mcp(world, &collection));
        }
        baseline.extend(through_fts5(&collection));
    }

    let questions = ours.len();
    let [ours, on_postgres, baseline] =
        [ours, on_postgres, baseline].map(|shares| shares.iter().sum::<f64>() / questions as f64);
    vec![
        Target {
            measure: format!("recall@10, {questions} questions"),
            ours: format!("{ours:.3}"),
            peer: format!("FTS5, Porter, words ORed: {baseline:.3}"),
            target: "0.63",
            is_met: ours >= 0.63,
        },
        Target {
            measure: "recall@10 through a server on PostgreSQL".to_owned(),
            ours: format!("{on_postgres:.3}"),
            peer: format!("SQLite: {ours:.3}"),
            target: "within 0.02",
            is_met: (ours - on_postgres).abs() <= 0.02,
        },
    ]
}

fn through_mcp(world: &World, collection: &Collection) -> Vec<f64> {
    let mut mcp = world.mcp();
    // Equal texts become one note, which counts only as the first of them.
    let mut labels = BTreeMap::new();
    for memory in &collection.memories {
        labels
            .entry(mcp.call("remember", json!({"text": memory.text}))["id"].to_string())
            .or_insert(&memory.id);
    }
    let mut share = |question: &Question| {
        let answer = mcp.call("recall", json!({"query": question.query, "limit": 10}));
        let notes = answer["memories"].as_array().unwrap().iter();
        question.share_found(&notes.map(|note| labels[&note["id"].to_string()].clone()).collect())
    };
    collection.questions.iter().map(&mut share).collect()
}

fn through_fts5(Collection { memories, questions }: &Collection) -> Vec<f64> {
    let mut fts5 = Fts5::of(&Vec::from_iter(memories.iter().map(|memory| memory.text.clone())));
    let share = |question: &Question| {
        let found = fts5.best_ten(words(&question.query)).into_iter();
        question.share_found(&found.map(|index| memories[index as usize].id.clone()).collect())
    };
    questions.iter().map(share).collect()
}

pub fn words(query: &str) -> impl Iterator<Item = &str> {
    query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// In memory, with Porter's stemmer.
pub struct Fts5(Runtime, SqliteConnection);

impl Fts5 {
    pub fn from_texts(texts: &[String]) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut db = runtime.block_on(SqliteConnection::connect("sqlite::memory:")).unwrap();
        let fill = sqlx::query(
            "CREATE VIRTUAL TABLE notes USING fts5(text, tokenize = 'porter unicode61');
             INSERT INTO notes (rowid, text) SELECT key, value FROM json_each($1);
             INSERT INTO notes (notes) VALUES ('optimize')",
        );
        runtime.block_on(fill.bind(json!(texts).to_string()).execute(&mut db)).unwrap();
        Self(runtime, db)
    }

    /// The indexes of the texts that best match any of the words.
    pub fn search_top_ten<'a>(&mut self, words: impl Iterator<Item = &'a str>) -> Vec<i64> {
        let any = Vec::from_iter(words.map(|word| format!("\"{word}\""))).join(" OR ");
        let sql = "SELECT rowid FROM notes WHERE notes MATCH $1 ORDER BY rank LIMIT 10";
        self.0.block_on(sqlx::query_scalar(sql).bind(any).fetch_all(&mut self.1)).unwrap()
    }
}
