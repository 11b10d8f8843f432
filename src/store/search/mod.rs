//! Implements a BM25 full-text index in plain SQL tables.
//!
//! Each document belongs to a partition, which the schema calls a `shelf`. A search takes both its
//! results and its term statistics only from the partitions that it names. One project's notes
//! therefore never slow down or skew another project's search, and SQLite and PostgreSQL rank
//! alike. A database's built-in full-text index guarantees neither.
//!
//! A partition numbers its documents consecutively. A posting records that a term occurs in a
//! document. One row holds a term's postings for a block of document numbers, as text that SQL can
//! append to and cut from. A search therefore fetches only a few long strings, and scores them in
//! this process.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Row};

use super::{Db, bulk_query};
use crate::error::Result;
use crate::model::bm25::CorpusStats;
use crate::model::{limits, tokenizer};

/// The number of documents whose postings for a term share one row. Adding or removing a document
/// copies the row of each of its terms, so the rows have to stay short.
const DOCUMENTS_PER_BLOCK: i64 = 128;

/// The id of a group of documents that are indexed and searched together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Partition(i64);

impl Partition {
    /// Derives a partition's id from the SHA-256 digest of `parts`.
    pub fn from_key_parts(parts: &[&str]) -> Self {
        let digest = Sha256::digest(parts.join("\0"));
        let mut id_bytes = [0; size_of::<i64>()];
        id_bytes.copy_from_slice(&digest[..size_of::<i64>()]);
        Self(i64::from_be_bytes(id_bytes))
    }
}

/// The record that one term occurs in one document.
struct Posting {
    document_number: usize,
    occurrences: usize,
    /// The number of terms in the document. Every posting repeats it, so ranking needs no join.
    document_length: usize,
}

impl Posting {
    /// Returns the stored form, `<number occurrences length>`. The delimiters at both ends ensure
    /// that no posting is a substring of another, so SQL's `replace` can remove exactly one.
    fn encode(&self) -> String {
        format!("<{} {} {}>", self.document_number, self.occurrences, self.document_length)
    }

    /// Parses a concatenation of encoded postings. Damaged text gives wrong numbers, never a panic.
    fn decode_all(text: &str) -> Vec<Self> {
        let mut postings = Vec::new();
        let mut fields = [0_usize; 3];
        let mut field_index = 0;
        for byte in text.bytes() {
            match byte {
                b'<' => {
                    fields = [0; 3];
                    field_index = 0;
                }
                b' ' => field_index = (field_index + 1) % fields.len(),
                b'>' => {
                    let [document_number, occurrences, document_length] = fields;
                    postings.push(Self { document_number, occurrences, document_length });
                }
                _ => {
                    // The low four bits of an ASCII digit are its value.
                    let digit = usize::from(byte & 0x0f);
                    fields[field_index] = fields[field_index].wrapping_mul(10).wrapping_add(digit);
                }
            }
        }
        postings
    }
}

/// Indexes documents that are not in `partition` yet. Each is given as its id and its text.
pub async fn add(db: &mut Db, partition: Partition, texts: Vec<(String, String)>) -> Result<()> {
    let documents = texts
        .into_iter()
        .map(|(id, text)| (id, tokenizer::tokenize_document(&text).join(" ")))
        .collect();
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

    let sql = "INSERT INTO search_postings AS old (shelf, term, block, postings)
               VALUES (?, ?, ?, ?)
               ON CONFLICT (shelf, term, block) DO UPDATE
               SET postings = old.postings || excluded.postings";
    let blocks = build_posting_blocks(
        numbered_documents.iter().map(|(number, (_, terms))| (*number, terms.as_str())),
    );
    execute_for_blocks(db, sql, partition, &blocks).await
}

/// Removes the document `id` from `partition`, if it is there.
pub async fn remove(db: &mut Db, partition: Partition, id: &str) -> Result<()> {
    let sql = "DELETE FROM search_documents WHERE shelf = $1 AND id = $2 RETURNING number, terms";
    let removed: Option<(i64, String)> =
        sqlx::query_as(sql).bind(partition.0).bind(id).fetch_optional(&mut *db).await?;
    let Some((number, terms)) = removed else { return Ok(()) };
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
    for table in ["search_postings", "search_documents", "search_shelves"] {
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

/// The score of every document in a search. The key is a partition's id, and each list is indexed
/// by document number.
type ScoresByPartition = BTreeMap<i64, Vec<f64>>;

/// Returns the ids of up to `limit` documents in `partitions` that match `query`, the best first.
/// Among documents with the same score, the newer one wins.
pub async fn rank(
    db: &mut Db,
    partitions: &[Partition],
    query: &str,
    limit: u32,
) -> Result<Vec<String>> {
    limits::QUERY_BYTES.check(query.len())?;

    let sql =
        "SELECT shelf, documents, length, next FROM search_shelves WHERE shelf IN (VALUES (?))";
    let rows = bulk_query(db, sql, partitions, |query, partition| query.bind(partition.0)).await?;
    let mut scores = ScoresByPartition::new();
    let mut corpus = CorpusStats::default();
    for row in rows {
        corpus.document_count += row.try_get::<i64, _>(1)? as f64;
        corpus.total_length += row.try_get::<i64, _>(2)? as f64;
        let partition_id: i64 = row.try_get(0)?;
        let next_number: i64 = row.try_get(3)?;
        scores.insert(partition_id, vec![0.0; next_number as usize]);
    }

    let partition_ids: Vec<i64> = scores.keys().copied().collect();
    for term in tokenizer::tokenize_query(query) {
        let postings = fetch_postings(db, &partition_ids, &term).await?;
        add_term_scores(&mut scores, postings, &corpus);
    }
    top_document_ids(db, &scores, limit as usize).await
}

/// Returns the id of each partition together with its postings for `term`.
async fn fetch_postings(
    db: &mut Db,
    partition_ids: &[i64],
    term: &str,
) -> Result<Vec<(i64, Vec<Posting>)>> {
    let sql = "WITH wanted (shelf, term) AS (VALUES (?, ?))
               SELECT shelf, (
                   SELECT COALESCE(string_agg(postings, ''), '') FROM search_postings
                   WHERE search_postings.shelf = wanted.shelf AND search_postings.term = wanted.term
               ) FROM wanted";
    let rows = bulk_query(db, sql, partition_ids, |query, id| query.bind(id).bind(term)).await?;
    let mut postings_by_partition = Vec::new();
    for row in rows {
        let postings = Posting::decode_all(row.try_get(1)?);
        let partition_id: i64 = row.try_get(0)?;
        postings_by_partition.push((partition_id, postings));
    }
    Ok(postings_by_partition)
}

/// Adds one term's BM25 score to each document that contains the term.
fn add_term_scores(
    scores: &mut ScoresByPartition,
    postings_by_partition: Vec<(i64, Vec<Posting>)>,
    corpus: &CorpusStats,
) {
    let document_frequency = postings_by_partition.iter().map(|(_, postings)| postings.len()).sum();
    let weight = corpus.term_weight(document_frequency);
    for (partition_id, postings) in postings_by_partition {
        let partition_scores = scores.entry(partition_id).or_default();
        for posting in postings {
            if let Some(score) = partition_scores.get_mut(posting.document_number) {
                *score += corpus.score(weight, posting.occurrences, posting.document_length);
            }
        }
    }
}

/// Returns the ids of up to `limit` documents with the highest positive scores, the best first.
async fn top_document_ids(
    db: &mut Db,
    scores: &ScoresByPartition,
    limit: usize,
) -> Result<Vec<String>> {
    // Only the best `limit` documents of each partition can be among the best overall.
    let mut candidates = Vec::new();
    for (partition_id, partition_scores) in scores {
        let mut hits: Vec<(i64, &f64)> =
            (0..).zip(partition_scores).filter(|(_, score)| **score > 0.0).collect();
        if hits.len() > limit {
            hits.select_nth_unstable_by(limit, |(number_a, score_a), (number_b, score_b)| {
                score_b.total_cmp(score_a).then(number_b.cmp(number_a))
            });
            hits.truncate(limit);
        }
        candidates.extend(hits.into_iter().map(|(number, score)| (*partition_id, number, *score)));
    }

    let sql = "WITH candidates (shelf, number, score) AS (VALUES (?, ?, ?))
               SELECT score, id FROM candidates CROSS JOIN search_documents
               WHERE search_documents.shelf = candidates.shelf
                   AND search_documents.number = candidates.number";
    let rows = bulk_query(db, sql, &candidates, |query, (partition_id, number, score)| {
        query.bind(partition_id).bind(number).bind(score)
    })
    .await?;
    let mut ranked: Vec<(f64, String)> = Vec::new();
    for row in rows {
        ranked.push((row.try_get(0)?, row.try_get(1)?));
    }
    ranked.sort_by(|(score_a, id_a), (score_b, id_b)| {
        score_b.total_cmp(score_a).then(id_b.cmp(id_a))
    });
    Ok(ranked.into_iter().take(limit).map(|(_, id)| id).collect())
}

/// A term and a block number, followed by the term's encoded postings in that block.
type PostingBlock<'a> = ((&'a str, i64), String);

/// Builds the postings for `documents`, each given as its number and its space-separated terms.
///
/// The blocks are sorted like the table's primary key, so that each database page is written once.
fn build_posting_blocks<'a>(
    documents: impl Iterator<Item = (i64, &'a str)>,
) -> Vec<PostingBlock<'a>> {
    let mut blocks = BTreeMap::<_, String>::new();
    for (number, terms) in documents {
        let block_number = number / DOCUMENTS_PER_BLOCK;
        let mut terms: Vec<&str> = terms.split_terminator(' ').collect();
        terms.sort_unstable();
        for equal_terms in terms.chunk_by(|a, b| a == b) {
            let posting = Posting {
                document_number: number as usize,
                occurrences: equal_terms.len(),
                document_length: terms.len(),
            };
            blocks.entry((equal_terms[0], block_number)).or_default().push_str(&posting.encode());
        }
    }
    blocks.into_iter().collect()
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::tests::temp_store;
    use super::*;
    use crate::model::bm25::{B as BM25_B, K1 as BM25_K1};

    /// Scores every document that contains a term of `query` with the textbook BM25 formula. Both
    /// maps are keyed by document id.
    fn textbook_scores(texts: &BTreeMap<String, String>, query: &str) -> BTreeMap<String, f64> {
        let documents: Vec<_> =
            texts.iter().map(|(id, text)| (id, tokenizer::tokenize_document(text))).collect();
        let document_count = documents.len() as f64;
        let total_length: f64 = documents.iter().map(|(_, terms)| terms.len() as f64).sum();
        let mean_length = total_length / document_count;

        let mut scores = BTreeMap::new();
        for query_term in tokenizer::tokenize_query(query) {
            let matching: Vec<_> =
                documents.iter().filter(|(_, terms)| terms.contains(&query_term)).collect();
            let inverse_document_frequency =
                ((document_count + 1.0) / (matching.len() as f64 + 0.5)).ln();
            for (id, terms) in matching {
                let occurrences = terms.iter().filter(|term| **term == query_term).count() as f64;
                let damping = BM25_K1 * (1.0 - BM25_B + BM25_B * terms.len() as f64 / mean_length);
                *scores.entry((*id).clone()).or_default() +=
                    inverse_document_frequency * occurrences / (occurrences + damping);
            }
        }
        scores
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..crate::model::proptest_config() })]

        #[test]
        fn ranking_matches_textbook_bm25_after_removals_and_a_merge(
            // Each text comes with a dice roll. The texts that roll 0 are removed again.
            texts in prop::collection::vec(("((red|blue|port|x1|x11) ){0,6}", 0..5), 0..400),
            query in "((red|blue|port|x1|none) ){1,3}",
            limit in 0..40_u32,
        ) {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
            let (kept_texts, ranked_ids, leftover_rows) = runtime.block_on(async {
                let (_temp_dir, store) = temp_store().await;
                let mut db = store.write().await?;

                // Spread the texts over three partitions, and merge the third into the first.
                let partitions = ["a", "b", "c"].map(|name| Partition::from_key_parts(&[name]));
                for (id, (text, _)) in texts.iter().enumerate() {
                    add(&mut db, partitions[id % 3], vec![(id.to_string(), text.clone())]).await?;
                }
                merge(&mut db, partitions[2], partitions[0]).await?;
                let partition_after_merge = |id: usize| partitions[id % 3 % 2];

                let mut kept_texts = BTreeMap::new();
                for (id, (text, roll)) in texts.iter().enumerate() {
                    if *roll == 0 {
                        remove(&mut db, partition_after_merge(id), &id.to_string()).await?;
                    } else {
                        kept_texts.insert(id.to_string(), text.clone());
                    }
                }
                let ranked_ids = rank(&mut db, &partitions, &query, limit).await?;

                // Removing every document has to leave no postings behind.
                for id in 0..texts.len() {
                    remove(&mut db, partition_after_merge(id), &id.to_string()).await?;
                }
                let leftover_rows =
                    sqlx::query("SELECT term FROM search_postings").fetch_all(&mut *db).await?;
                Result::<_>::Ok((kept_texts, ranked_ids, leftover_rows.len()))
            })?;

            let scores = textbook_scores(&kept_texts, &query);
            let mut expected_scores: Vec<f64> = scores.values().copied().collect();
            expected_scores.sort_by(|a, b| b.total_cmp(a));
            prop_assert_eq!(ranked_ids.len(), expected_scores.len().min(limit as usize));
            prop_assert_eq!(leftover_rows, 0);
            for (id, expected_score) in ranked_ids.iter().zip(expected_scores) {
                prop_assert!((scores[id] - expected_score).abs() < 1e-9);
            }
        }
    }
}
