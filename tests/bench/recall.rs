//! Search quality on labelled data, beside SQLite's own full-text search.
//!
//! Each line of the data is `{memories: [{id, text}], questions: [{query, evidence: [id]}]}`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use rig::{Server, World};
use serde::Deserialize;
use serde_json::json;
use sqlx::Connection;

use crate::Target;

#[derive(Deserialize)]
struct Collection {
    memories: Vec<Memory>,
    questions: Vec<Question>,
}

#[derive(Deserialize)]
struct Memory {
    id: String,
    text: String,
}

#[derive(Deserialize)]
struct Question {
    query: String,
    evidence: BTreeSet<String>,
}

impl Question {
    fn share_found(&self, found: &BTreeSet<String>) -> f64 {
        self.evidence.intersection(found).count() as f64 / self.evidence.len() as f64
    }
}

pub fn measure(data: &Path) -> [Target; 2] {
    let data = fs::read_to_string(data).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (mut world, mut client, server) =
        (World::new(), World::new(), Server::on_postgres(&rig::new_database()));
    client.set("CYBORGY_API_URL", &server.url);
    client.set("CYBORGY_TOKEN", server.token("bench"));
    let (mut ours, mut on_postgres, mut baseline) = (Vec::new(), Vec::new(), Vec::new());
    for (number, line) in data.lines().enumerate() {
        let collection: Collection = serde_json::from_str(line).unwrap();
        for (world, shares) in [(&mut world, &mut ours), (&mut client, &mut on_postgres)] {
            world.set("CYBORGY_WORKSPACE", format!("collection-{number}"));
            shares.extend(through_mcp(world, &collection));
        }
        baseline.extend(runtime.block_on(through_fts5(&collection)));
    }

    let questions = ours.len();
    let [ours, on_postgres, baseline] =
        [ours, on_postgres, baseline].map(|shares| shares.iter().sum::<f64>() / questions as f64);
    [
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

async fn through_fts5(collection: &Collection) -> Vec<f64> {
    let mut db = sqlx::SqliteConnection::connect("sqlite::memory:").await.unwrap();
    let create =
        "CREATE VIRTUAL TABLE notes USING fts5(id UNINDEXED, text, tokenize = 'porter unicode61')";
    sqlx::query(create).execute(&mut db).await.unwrap();
    for memory in &collection.memories {
        sqlx::query("INSERT INTO notes VALUES ($1, $2)")
            .bind(&memory.id)
            .bind(&memory.text)
            .execute(&mut db)
            .await
            .unwrap();
    }

    let mut shares = Vec::new();
    for question in &collection.questions {
        let words =
            question.query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let any_word = words.map(|word| format!("\"{word}\"")).collect::<Vec<_>>().join(" OR ");
        let search =
            sqlx::query_scalar("SELECT id FROM notes WHERE notes MATCH $1 ORDER BY rank LIMIT 10");
        let found: Vec<String> = search.bind(any_word).fetch_all(&mut db).await.unwrap();
        shares.push(question.share_found(&found.into_iter().collect()));
    }
    shares
}
