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

use super::partition::Partition;
use super::postings::Posting;
use super::vectors;
use crate::error::Result;
use crate::model::tokenizer::CachingTokenizer;
use crate::store::{Db, bulk_query};

/// Indexes documents that are not in `partition` yet. Each is given as its id and its text.
pub async fn add(db: &mut Db, partition: Partition, texts: Vec<(String, String)>) -> Result<()> {
    let mut tokenizer = CachingTokenizer::new(|term, terms| terms.push_str(term));
    let mut documents = Vec::with_capacity(texts.len());
    for (id, text) in texts {
        let mut terms = tokenizer.terms_of(&text);
        // The last term has no space after it.
        terms.pop();
        documents.push((id, terms));
    }
    add_tokenized(db, partition, documents).await
}

/// Indexes documents, each given as its id and its space-separated terms.
async fn add_tokenized(
    db: &mut Db,
    partition: Partition,
    documents: Vec<(String, String)>,
) -> Result<()> {
    if documents.is_empty() {
        return Ok(());
    }
    let document_count = documents.len() as i64;
    let total_length: i64 = documents.iter().map(|(_, terms)| count_terms(terms) as i64).sum();

    // Update the partition's statistics, and reserve a number for each new document.
    let sql = "INSERT INTO search_shelves AS old (shelf, documents, length, next)
               VALUES ($1, $2, $3, $2)
               ON CONFLICT (shelf) DO UPDATE
               SET documents = old.documents + $2, length = old.length + $3, next = old.next + $2
               RETURNING next";
    let next_number: i64 = sqlx::query_scalar(sql)
        .bind(partition.0)
        .bind(document_count)
        .bind(total_length)
        .fetch_one(&mut *db)
        .await?;
    let first_number = next_number - document_count;
    let numbered_documents: Vec<_> = (first_number..).zip(documents).collect();

    let sql = "INSERT INTO search_documents (shelf, number, id, terms) VALUES (?, ?, ?, ?)";
    bulk_query(db, sql, &numbered_documents, |query, (number, (id, terms))| {
        query.bind(partition.0).bind(number).bind(id).bind(terms)
    })
    .await?;

    let documents = numbered_documents.iter().map(|(number, (_, terms))| (*number, terms.as_str()));
    add_postings(db, partition, build_posting_blocks(documents)).await
}

/// Writes the postings of documents that are stored in the partition `shelf`, and have none yet.
pub async fn fill_postings(db: &mut Db, shelf: i64, documents: &[(i64, String)]) -> Result<()> {
    let documents = documents.iter().map(|(number, terms)| (*number, terms.as_str()));
    add_postings(db, Partition(shelf), build_posting_blocks(documents)).await
}

async fn add_postings(
    db: &mut Db,
    partition: Partition,
    blocks: Vec<PostingBlock<'_>>,
) -> Result<()> {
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
    add_tokenized(db, target, documents).await
}

/// A term and a block number, followed by the term's encoded postings in that block.
type PostingBlock<'a> = ((&'a str, i64), String);

/// Builds the postings for `documents`, each given as its number and its space-separated terms.
///
/// The blocks are sorted like the table's primary key, so that each database page is written once.
fn build_posting_blocks<'a>(
    documents: impl Iterator<Item = (i64, &'a str)>,
) -> Vec<PostingBlock<'a>> {
    let mut blocks = HashMap::<_, String>::default();
    for (number, terms) in documents {
        let mut terms: Vec<&str> = terms.split_terminator(' ').collect();
        terms.sort_unstable();
        for equal_terms in terms.chunk_by(|a, b| a == b) {
            let posting = Posting {
                document_number: number as usize,
                occurrences: equal_terms.len(),
                document_length: terms.len(),
            };
            posting.append_to(blocks.entry((equal_terms[0], posting.block())).or_default());
        }
    }
    let mut blocks = Vec::from_iter(blocks);
    blocks.sort_unstable_by_key(|(key, _)| *key);
    blocks
}

/// Runs `sql` for all `blocks`. Its placeholders stand for the partition, the term, the block
/// number and the postings.
async fn execute_for_blocks(
    db: &mut Db,
    sql: &'static str,
    partition: Partition,
    blocks: &[PostingBlock<'_>],
) -> Result<()> {
    bulk_query(db, sql, blocks, |query, ((term, block_number), postings)| {
        query.bind(partition.0).bind(*term).bind(block_number).bind(postings)
    })
    .await?;
    Ok(())
}

/// Returns the number of terms in a space-separated list.
fn count_terms(terms: &str) -> usize {
    terms.split_terminator(' ').count()
}
