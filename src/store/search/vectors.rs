//! Stores the documents' vectors, and finds those that are near a query.
//!
//! Writing a document never makes its vector. Each partition notes which model its vectors are from,
//! and how far that model has got, so the rest can be filled in at any later time and by any process.

use sentence_model::vector::{self, Query};
use sqlx::Row;

use super::partition::{DocumentKey, Partition};
use crate::error::Result;
use crate::store::{Db, bulk_query};

/// The number of documents whose sketches share one row.
const DOCUMENTS_PER_BLOCK: i64 = 128;

/// The number of tokens that a document is assumed to have beyond its terms, for its punctuation.
const EXTRA_TOKENS_PER_DOCUMENT: usize = 8;

/// The first documents of a partition that have no vector yet.
#[derive(PartialEq, Eq)]
pub struct Batch {
    pub partition: Partition,
    /// The number of the first document that has no vector.
    start: i64,
    /// The number, the id and the terms of each document. If there is none, none is left.
    documents: Vec<(i64, String, String)>,
    /// The number from which the next batch starts.
    end: i64,
}

impl Batch {
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.documents.iter().map(|(_, id, _)| id.as_str())
    }

    /// Keeps the first documents, until they have at least `token_count` tokens, and returns how many
    /// tokens those have. The count is an estimate, which stands for the work of embedding them.
    pub fn truncate_at_tokens(&mut self, token_count: usize) -> usize {
        let mut total = 0;
        for (index, (number, _, terms)) in self.documents.iter().enumerate() {
            total += EXTRA_TOKENS_PER_DOCUMENT + terms.split(' ').count();
            if total >= token_count {
                self.end = number + 1;
                self.documents.truncate(index + 1);
                break;
            }
        }
        total
    }
}

/// Returns the partitions that lack vectors from `model`, the nearest to done first.
pub async fn unfinished_partitions(db: &mut Db, model: i64) -> Result<Vec<Partition>> {
    let sql = "SELECT shelf FROM search_shelves WHERE vector_model <> $1 OR vector_next < next
               ORDER BY CASE WHEN vector_model = $1 THEN next - vector_next ELSE next END";
    let shelves: Vec<i64> = sqlx::query_scalar(sql).bind(model).fetch_all(db).await?;
    Ok(shelves.into_iter().map(Partition).collect())
}

/// Returns the number of documents in the whole store that have no vector from `model`.
pub async fn count_missing(db: &mut Db, model: i64) -> Result<u64> {
    let sql = "SELECT count(*) FROM search_shelves CROSS JOIN search_documents
               WHERE search_documents.shelf = search_shelves.shelf
                   AND number >= CASE WHEN vector_model = $1 THEN vector_next ELSE 0 END";
    let count: i64 = sqlx::query_scalar(sql).bind(model).fetch_one(db).await?;
    Ok(count.cast_unsigned())
}

/// Returns up to `limit` documents that lack a vector from `model`, or `None` if none does.
pub async fn next_batch(
    db: &mut Db,
    partition: Partition,
    model: i64,
    limit: usize,
) -> Result<Option<Batch>> {
    let sql = "SELECT CASE WHEN vector_model = $2 THEN vector_next ELSE 0 END, next
               FROM search_shelves WHERE shelf = $1";
    let query = sqlx::query_as(sql).bind(partition.0).bind(model);
    let progress: Option<(i64, i64)> = query.fetch_optional(&mut *db).await?;
    let Some((start, next)) = progress.filter(|(start, next)| start < next) else {
        return Ok(None);
    };

    let sql = "SELECT number, id, terms FROM search_documents WHERE shelf = $1 AND number >= $2
               ORDER BY number LIMIT $3";
    let query = sqlx::query_as(sql).bind(partition.0).bind(start).bind(limit as i64);
    let documents: Vec<(i64, String, String)> = query.fetch_all(db).await?;
    let end = documents.last().map_or(next, |(number, ..)| number + 1);
    Ok(Some(Batch { partition, start, documents, end }))
}

/// Stores one vector for each document of `batch`. Returns false, and stores nothing, if another
/// process has done that meanwhile, or has changed those documents.
pub async fn save(db: &mut Db, batch: &Batch, model: i64, vectors: &[Vec<f32>]) -> Result<bool> {
    let Batch { partition, start, documents, end } = batch;
    if next_batch(db, *partition, model, documents.len()).await?.as_ref() != Some(batch) {
        return Ok(false);
    }
    if *start == 0 {
        // The partition may still have the vectors of another model.
        for sql in [
            "DELETE FROM search_vectors WHERE shelf = $1",
            "DELETE FROM search_sketches WHERE shelf = $1",
        ] {
            sqlx::query(sql).bind(partition.0).execute(&mut *db).await?;
        }
    }

    let rows: Vec<_> = documents.iter().map(|(number, ..)| *number).zip(vectors).collect();
    let sql = "INSERT INTO search_vectors (shelf, number, vector) VALUES (?, ?, ?)";
    bulk_query(db, sql, &rows, |query, (number, vector)| {
        query.bind(partition.0).bind(number).bind(vector::quantize(vector))
    })
    .await?;
    for same_block in rows.chunk_by(|a, b| a.0 / DOCUMENTS_PER_BLOCK == b.0 / DOCUMENTS_PER_BLOCK) {
        let block = same_block[0].0 / DOCUMENTS_PER_BLOCK;
        let mut sketches = read_block(db, *partition, block).await?;
        for (number, vector) in same_block {
            sketches.push(place_in_block(*number));
            sketches.extend(vector::sketch(vector));
        }
        write_block(db, *partition, block, sketches).await?;
    }

    let sql = "UPDATE search_shelves SET vector_model = $2, vector_next = $3 WHERE shelf = $1";
    sqlx::query(sql).bind(partition.0).bind(model).bind(end).execute(db).await?;
    Ok(true)
}

/// Deletes every vector of the store.
pub async fn delete_all(db: &mut Db) -> Result<()> {
    for sql in [
        "DELETE FROM search_vectors",
        "DELETE FROM search_sketches",
        "UPDATE search_shelves SET vector_model = 0, vector_next = 0",
    ] {
        sqlx::query(sql).execute(&mut *db).await?;
    }
    Ok(())
}

/// Deletes a document's vector and its sketch, if it has them.
pub(super) async fn remove(db: &mut Db, partition: Partition, number: i64) -> Result<()> {
    let sql = "DELETE FROM search_vectors WHERE shelf = $1 AND number = $2 RETURNING vector";
    let query = sqlx::query_scalar(sql).bind(partition.0).bind(number);
    let Some(quantized): Option<Vec<u8>> = query.fetch_optional(&mut *db).await? else {
        return Ok(());
    };
    let entry_bytes = 1 + quantized.len().div_ceil(u8::BITS as usize);
    let block = number / DOCUMENTS_PER_BLOCK;
    let sketches = read_block(db, partition, block).await?;
    let others =
        sketches.chunks_exact(entry_bytes).filter(|entry| entry[0] != place_in_block(number));
    write_block(db, partition, block, others.flatten().copied().collect()).await
}

/// Returns those of `partitions` whose vectors are from `model`.
pub(super) async fn partitions_of_model(
    db: &mut Db,
    partitions: &[Partition],
    model: i64,
) -> Result<Vec<Partition>> {
    let sql = "SELECT shelf FROM search_shelves WHERE (shelf, vector_model) IN (SELECT * FROM (VALUES (?, ?)) AS wanted)";
    let rows =
        bulk_query(db, sql, partitions, |query, partition| query.bind(partition.0).bind(model))
            .await?;
    rows.iter().map(|row| Ok(Partition(row.try_get(0)?))).collect()
}

/// Returns up to `limit` documents whose sketches are the nearest to `query`, in no order.
pub(super) async fn nearest(
    db: &mut Db,
    partitions: &[Partition],
    query: &Query,
    limit: usize,
) -> Result<Vec<DocumentKey>> {
    let mut estimates: Vec<(f32, DocumentKey)> = Vec::new();
    for partition in partitions {
        let sql = "SELECT block, sketches FROM search_sketches WHERE shelf = $1";
        for row in sqlx::query(sql).bind(partition.0).fetch_all(&mut *db).await? {
            let first_number = row.try_get::<i64, _>(0)? * DOCUMENTS_PER_BLOCK;
            for entry in row.try_get::<&[u8], _>(1)?.chunks_exact(1 + query.sketch_bytes()) {
                let key = (*partition, first_number + i64::from(entry[0]));
                estimates.push((query.estimate(&entry[1..]), key));
            }
        }
    }
    if estimates.len() > limit {
        estimates.select_nth_unstable_by(limit, |a, b| b.0.total_cmp(&a.0));
        estimates.truncate(limit);
    }
    Ok(estimates.into_iter().map(|(_, key)| key).collect())
}

fn place_in_block(number: i64) -> u8 {
    (number % DOCUMENTS_PER_BLOCK) as u8
}

async fn read_block(db: &mut Db, partition: Partition, block: i64) -> Result<Vec<u8>> {
    let sql = "SELECT sketches FROM search_sketches WHERE shelf = $1 AND block = $2";
    let query = sqlx::query_scalar(sql).bind(partition.0).bind(block);
    Ok(query.fetch_optional(db).await?.unwrap_or_default())
}

async fn write_block(
    db: &mut Db,
    partition: Partition,
    block: i64,
    sketches: Vec<u8>,
) -> Result<()> {
    let sql = "INSERT INTO search_sketches (shelf, block, sketches) VALUES ($1, $2, $3)
               ON CONFLICT (shelf, block) DO UPDATE SET sketches = $3";
    sqlx::query(sql).bind(partition.0).bind(block).bind(sketches).execute(db).await?;
    Ok(())
}
