//! A BM25 index in plain tables.
//!
//! Documents stand on shelves, and a search sees only the shelves that it names: both its results
//! and its word statistics. One project's notes therefore never slow or skew another's search,
//! and every database ranks alike. Neither holds for a database's own full-text index.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use sqlx::AssertSqlSafe;

use super::{Db, insert_all, placeholders, value_rows};
use crate::error::Result;
use crate::model::{limits, terms};

// BM25's saturation and length weights, at the values usual for short passages.
const K1: f64 = 0.9;
const B: f64 = 0.4;

/// Terms removed by one statement.
const BATCH: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shelf(i64);

impl Shelf {
    pub fn named(parts: &[&str]) -> Self {
        let digest = Sha256::digest(parts.join("\0"));
        Self(digest.iter().take(8).fold(0, |id, byte| (id << 8) | i64::from(*byte)))
    }
}

/// Indexes documents that are not on the shelf yet, each given as its id and its text.
pub async fn add(db: &mut Db, shelf: Shelf, texts: &[(&str, &str)]) -> Result<()> {
    let (mut postings, mut documents) = (Vec::new(), Vec::new());
    for (document, text) in texts {
        let mut counts = BTreeMap::<String, i64>::new();
        for term in terms::of_document(text) {
            *counts.entry(term).or_default() += 1;
        }
        let length: i64 = counts.values().sum();
        let terms = Vec::from_iter(counts.keys().map(String::as_str)).join(" ");
        documents.push((*document, terms, length));
        postings.extend(counts.into_iter().map(|(term, count)| (term, *document, count, length)));
    }
    // In the table's own order, each of its pages is written once.
    postings.sort_unstable();

    let into = "search_postings (shelf, term, document, occurrences, length)";
    insert_all(db, into, &postings, |query, (term, document, count, length)| {
        query.bind(shelf.0).bind(term).bind(*document).bind(count).bind(length)
    })
    .await?;
    let into = "search_documents (shelf, document, terms, length)";
    insert_all(db, into, &documents, |query, (document, terms, length)| {
        query.bind(shelf.0).bind(*document).bind(terms).bind(length)
    })
    .await?;
    tally(db, shelf, documents.len() as i64, documents.iter().map(|(.., length)| length).sum())
        .await
}

/// Takes a document off the shelf, if it is there.
pub async fn remove(db: &mut Db, shelf: Shelf, document: &str) -> Result<()> {
    let removed: Option<(String, i64)> = sqlx::query_as(
        "DELETE FROM search_documents WHERE shelf = $1 AND document = $2 RETURNING terms, length",
    )
    .bind(shelf.0)
    .bind(document)
    .fetch_optional(&mut *db)
    .await?;
    let Some((terms, length)) = removed else { return Ok(()) };

    for batch in terms.split(' ').collect::<Vec<_>>().chunks(BATCH) {
        let sql = format!(
            "DELETE FROM search_postings WHERE shelf = $1 AND document = $2 AND term IN ({})",
            placeholders(3, batch.len()),
        );
        let query = sqlx::query(AssertSqlSafe(sql)).bind(shelf.0).bind(document);
        batch.iter().fold(query, |query, term| query.bind(*term)).execute(&mut *db).await?;
    }
    tally(db, shelf, -1, -length).await
}

/// Takes every document off the shelf.
pub async fn clear(db: &mut Db, shelf: Shelf) -> Result<()> {
    for table in ["search_postings", "search_documents", "search_shelves"] {
        sqlx::query(AssertSqlSafe(format!("DELETE FROM {table} WHERE shelf = $1")))
            .bind(shelf.0)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

/// Moves every document from one shelf to another.
pub async fn merge(db: &mut Db, from: Shelf, into: Shelf) -> Result<()> {
    for sql in [
        "UPDATE search_postings SET shelf = $2 WHERE shelf = $1",
        "UPDATE search_documents SET shelf = $2 WHERE shelf = $1",
    ] {
        sqlx::query(sql).bind(from.0).bind(into.0).execute(&mut *db).await?;
    }
    let moved =
        sqlx::query_as("DELETE FROM search_shelves WHERE shelf = $1 RETURNING documents, length");
    let (documents, length) =
        moved.bind(from.0).fetch_optional(&mut *db).await?.unwrap_or_default();
    tally(db, into, documents, length).await
}

async fn tally(db: &mut Db, shelf: Shelf, documents: i64, length: i64) -> Result<()> {
    sqlx::query(
        "INSERT INTO search_shelves (shelf, documents, length) VALUES ($1, $2, $3)
         ON CONFLICT (shelf) DO UPDATE
         SET documents = search_shelves.documents + $2, length = search_shelves.length + $3",
    )
    .bind(shelf.0)
    .bind(documents)
    .bind(length)
    .execute(db)
    .await?;
    Ok(())
}

/// The documents that best match `query`, best first. Among equals the greater id wins.
pub async fn rank(db: &mut Db, shelves: &[Shelf], query: &str, limit: u32) -> Result<Vec<String>> {
    limits::QUERY.check(query.len())?;
    let terms = terms::of_query(query);
    if terms.is_empty() {
        return Ok(Vec::new());
    }
    let shelves = shelves.iter().map(|shelf| shelf.0.to_string()).collect::<Vec<_>>().join(", ");

    let sql = format!("SELECT documents, length FROM search_shelves WHERE shelf IN ({shelves})");
    let sizes: Vec<(i64, i64)> = sqlx::query_as(AssertSqlSafe(sql)).fetch_all(&mut *db).await?;
    let documents = sizes.iter().map(|(documents, _)| documents).sum::<i64>() as f64;
    let length = sizes.iter().map(|(_, length)| length).sum::<i64>() as f64;

    let sql = format!(
        "WITH wanted (term) AS (VALUES {})
         SELECT term, (SELECT COUNT(*) FROM search_postings p WHERE shelf IN ({shelves}) AND p.term = wanted.term)
         FROM wanted",
        value_rows(1, terms.len(), 1),
    );
    let counting =
        terms.iter().fold(sqlx::query_as(AssertSqlSafe(sql)), |query, term| query.bind(term));
    let mut frequencies: Vec<(String, i64)> = counting.fetch_all(&mut *db).await?;
    frequencies.retain(|(_, frequency)| *frequency > 0);
    if frequencies.is_empty() {
        return Ok(Vec::new());
    }

    // CROSS JOIN makes SQLite start from the terms, and not scan the shelf.
    let sql = format!(
        "WITH wanted (term, weight) AS (VALUES {})
         SELECT p.document FROM wanted CROSS JOIN search_postings p
         WHERE p.shelf IN ({shelves}) AND p.term = wanted.term
         GROUP BY p.document
         ORDER BY SUM(wanted.weight * p.occurrences / (p.occurrences + $1 + $2 * p.length)) DESC, p.document DESC
         LIMIT $3",
        value_rows(4, frequencies.len(), 2),
    );
    let mut ranking = sqlx::query_scalar(AssertSqlSafe(sql))
        .bind(K1 * (1.0 - B))
        .bind(K1 * B * documents / length)
        .bind(i64::from(limit));
    for (term, frequency) in frequencies {
        let frequency = frequency as f64;
        ranking =
            ranking.bind(term).bind(((documents - frequency + 0.5) / (frequency + 0.5)).ln_1p());
    }
    Ok(ranking.fetch_all(db).await?)
}
