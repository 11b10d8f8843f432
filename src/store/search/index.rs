//! Writes a full-text index, which is kept in plain SQL tables.
//!
//! Each document belongs to a partition, which the schema calls a `shelf`. A search takes both its
//! results and its term statistics only from the partitions that it names. One project's notes
//! therefore never slow down or skew another project's search, and SQLite and PostgreSQL rank
//! alike. A database's built-in full-text index guarantees neither.
//!
//! A partition numbers its documents consecutively. Their postings are packed into long rows, so a
//! search fetches only a few strings, and scores them in this process.

use foldhash::HashMap;
use sqlx::AssertSqlSafe;
use tokio::task::JoinHandle;

use super::partition::Partition;
use super::postings::Posting;
use super::vectors;
use crate::error::{Error, Result};
use crate::model::tokenizer::CachingTokenizer;
use crate::store::{Db, bulk_query};

const USUAL_POSTING_BYTES: usize = 4;

/// Indexes documents that are not in `partition` yet. Each is given as its id and its text.
pub async fn add(db: &mut Db, partition: Partition, texts: Vec<(String, String)>) -> Result<()> {
    begin_add(db, partition, texts).await?.finish(db).await
}

/// Documents that another thread is preparing for the index.
#[must_use]
pub struct PendingDocuments {
    partition: Partition,
    prepared: JoinHandle<PreparedDocuments>,
}

struct PreparedDocuments {
    /// The number, the id and the space-separated terms of each document.
    documents: Vec<(i64, String, String)>,
    blocks: Vec<PostingBlock>,
}

/// Begins what [`add`] does. The caller can write its own rows while the texts are being split.
pub async fn begin_add(
    db: &mut Db,
    partition: Partition,
    mut texts: Vec<(String, String)>,
) -> Result<PendingDocuments> {
    let first_number = reserve_numbers(db, partition, texts.len()).await?;
    let prepared = tokio::task::spawn_blocking(move || {
        let mut tokenizer = CachingTokenizer::default();
        for (_, text) in &mut texts {
            *text = tokenizer.terms_of(text);
            // The last term has no space after it.
            text.pop();
        }
        PreparedDocuments::new(first_number, texts)
    });
    Ok(PendingDocuments { partition, prepared })
}

impl PendingDocuments {
    pub async fn finish(self, db: &mut Db) -> Result<()> {
        let prepared = self.prepared.await;
        let prepared =
            prepared.map_err(|error| Error::failed("indexing was cut off").with_source(error))?;
        prepared.insert(db, self.partition).await
    }
}

/// Reserves a number for each of `count` new documents, and returns the first.
async fn reserve_numbers(db: &mut Db, partition: Partition, count: usize) -> Result<i64> {
    if count == 0 {
        return Ok(0);
    }
    let sql = "INSERT INTO search_shelves AS old (shelf, documents, length, next)
               VALUES ($1, $2, 0, $2)
               ON CONFLICT (shelf) DO UPDATE SET documents = old.documents + $2, next = old.next + $2
               RETURNING next - $2";
    Ok(sqlx::query_scalar(sql).bind(partition.0).bind(count as i64).fetch_one(db).await?)
}

impl PreparedDocuments {
    /// Numbers documents, each given as its id and its space-separated terms, and builds their postings.
    fn new(first_number: i64, documents: Vec<(String, String)>) -> Self {
        let numbered = (first_number..).zip(documents);
        let documents: Vec<_> = numbered.map(|(number, (id, terms))| (number, id, terms)).collect();
        let blocks = build_posting_blocks(
            documents.iter().map(|(number, _, terms)| (*number, terms.as_str())),
        );
        Self { documents, blocks }
    }

    async fn insert(self, db: &mut Db, partition: Partition) -> Result<()> {
        let length: usize = self.documents.iter().map(|(_, _, terms)| count_terms(terms)).sum();
        let sql = "UPDATE search_shelves SET length = length + $2 WHERE shelf = $1";
        sqlx::query(sql).bind(partition.0).bind(length as i64).execute(&mut *db).await?;

        let sql = "INSERT INTO search_documents (shelf, number, id, terms) VALUES (?, ?, ?, ?)";
        bulk_query(db, sql, &self.documents, |query, (number, id, terms)| {
            query.bind(partition.0).bind(number).bind(id).bind(terms)
        })
        .await?;
        add_postings(db, partition, self.blocks).await
    }
}

/// Writes the postings of documents that are stored in the partition `shelf`, and have none yet.
pub async fn fill_postings(db: &mut Db, shelf: i64, documents: &[(i64, String)]) -> Result<()> {
    let documents = documents.iter().map(|(number, terms)| (*number, terms.as_str()));
    add_postings(db, Partition(shelf), build_posting_blocks(documents)).await
}

async fn add_postings(db: &mut Db, partition: Partition, blocks: Vec<PostingBlock>) -> Result<()> {
    let sql = "INSERT INTO search_postings AS old (shelf, term, block, postings)
               VALUES (?, ?, ?, ?)
               ON CONFLICT (shelf, term, block) DO UPDATE
               SET postings = old.postings || excluded.postings";
    execute_for_blocks(db, sql, partition, &blocks).await
}

/// Removes the document `id` from `partition`, if it is there.
pub async fn remove(db: &mut Db, partition: Partition, id: &str) -> Result<()> {
    let sql = "DELETE FROM search_documents WHERE shelf = $1 AND id = $2 RETURNING number, terms";
    let removed: Option<(i64, String)> =
        sqlx::query_as(sql).bind(partition.0).bind(id).fetch_optional(&mut *db).await?;
    let Some((number, terms)) = removed else { return Ok(()) };
    vectors::remove(db, partition, number).await?;
    let blocks = build_posting_blocks(std::iter::once((number, terms.as_str())));

    // Delete the rows that hold only this document's posting.
    let sql = "DELETE FROM search_postings
               WHERE (shelf, term, block, postings)
                   IN (SELECT * FROM (VALUES (?, ?, ?, ?)) AS removed)";
    execute_for_blocks(db, sql, partition, &blocks).await?;

    // Cut its posting out of the rows that it shares with other documents.
    let sql = "WITH removed (shelf, term, block, posting) AS (VALUES (?, ?, ?, ?))
               UPDATE search_postings AS existing SET postings = replace(postings, posting, '')
               FROM removed
               WHERE existing.shelf = removed.shelf
                   AND existing.term = removed.term
                   AND existing.block = removed.block";
    execute_for_blocks(db, sql, partition, &blocks).await?;

    let sql = "UPDATE search_shelves SET documents = documents - 1, length = length - $2
               WHERE shelf = $1";
    sqlx::query(sql).bind(partition.0).bind(count_terms(&terms) as i64).execute(db).await?;
    Ok(())
}

/// Removes every document from `partition`.
pub async fn clear(db: &mut Db, partition: Partition) -> Result<()> {
    for table in [
        "search_postings",
        "search_vectors",
        "search_sketches",
        "search_documents",
        "search_shelves",
    ] {
        let sql = format!("DELETE FROM {table} WHERE shelf = $1");
        sqlx::query(AssertSqlSafe(sql)).bind(partition.0).execute(&mut *db).await?;
    }
    Ok(())
}

/// Moves every document from the partition `source` to the partition `target`.
pub async fn merge(db: &mut Db, source: Partition, target: Partition) -> Result<()> {
    let sql = "SELECT id, terms FROM search_documents WHERE shelf = $1";
    let documents = sqlx::query_as(sql).bind(source.0).fetch_all(&mut *db).await?;
    clear(db, source).await?;
    let first_number = reserve_numbers(db, target, documents.len()).await?;
    PreparedDocuments::new(first_number, documents).insert(db, target).await
}

/// A term and a block number, followed by the term's encoded postings in that block.
type PostingBlock = (String, i64, String);

/// Builds the postings for `documents`, each given as its number and its space-separated terms, in
/// the order of their numbers.
///
/// The blocks are sorted like the table's primary key, so that each database page is written once.
fn build_posting_blocks<'a>(documents: impl Iterator<Item = (i64, &'a str)>) -> Vec<PostingBlock> {
    let mut postings_by_term = HashMap::<&str, Vec<Posting>>::default();
    for (number, terms) in documents {
        let document_number = number as usize;
        let document_length = count_terms(terms);
        for term in terms.split_terminator(' ') {
            let postings = postings_by_term.entry(term).or_default();
            match postings.last_mut() {
                Some(last) if last.document_number == document_number => last.occurrences += 1,
                _ => postings.push(Posting { document_number, occurrences: 1, document_length }),
            }
        }
    }
    let mut postings_by_term = Vec::from_iter(postings_by_term);
    postings_by_term.sort_unstable_by_key(|(term, _)| *term);

    let mut blocks = Vec::new();
    for (term, postings) in postings_by_term {
        for same_block in postings.chunk_by(|a, b| a.block() == b.block()) {
            let mut row = String::with_capacity(USUAL_POSTING_BYTES * same_block.len());
            for posting in same_block {
                posting.append_to(&mut row);
            }
            blocks.push((term.to_owned(), same_block[0].block(), row));
        }
    }
    blocks
}

/// Runs `sql` for all `blocks`. Its placeholders stand for the partition, the term, the block
/// number and the postings.
async fn execute_for_blocks(
    db: &mut Db,
    sql: &'static str,
    partition: Partition,
    blocks: &[PostingBlock],
) -> Result<()> {
    bulk_query(db, sql, blocks, |query, (term, block_number, postings)| {
        query.bind(partition.0).bind(term).bind(block_number).bind(postings)
    })
    .await?;
    Ok(())
}

/// Returns the number of terms in a space-separated list.
fn count_terms(terms: &str) -> usize {
    if terms.is_empty() { 0 } else { memchr::memchr_iter(b' ', terms.as_bytes()).count() + 1 }
}
