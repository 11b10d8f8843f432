//! A BM25 index in plain tables.
//!
//! Documents stand on shelves, and a search sees only the shelves that it names: both its results
//! and its word statistics. One project's notes therefore never slow or skew another's search,
//! and every database ranks alike. Neither holds for a database's own full-text index.
//!
//! A shelf numbers its documents. One row holds a term's postings for a block of those numbers, as
//! text that SQL can add to and cut from, so a search fetches a few long strings and scores them here.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Row};

use super::{Db, bulk_query};
use crate::error::Result;
use crate::model::{limits, tokenizer};

// BM25's saturation and length weights, at the values usual for short passages.
const K1: f64 = 0.9;
const B: f64 = 0.4;

/// Documents to a block. A write copies the row of each of its terms, so they stay short.
const BLOCK: i64 = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Partition(i64);

impl Partition {
    pub fn from_key_parts(parts: &[&str]) -> Self {
        let digest = Sha256::digest(parts.join("\0"));
        Self(digest.iter().take(8).fold(0, |id, byte| (id << 8) | i64::from(*byte)))
    }
}

/// One term in one document. Its length is repeated here to spare ranking a join.
struct Posting {
    number: usize,
    occurrences: usize,
    length: usize,
}

impl Posting {
    /// With a mark at both ends, none is part of another.
    fn text(&self) -> String {
        format!("<{} {} {}>", self.number, self.occurrences, self.length)
    }

    fn all_in(text: &str) -> impl Iterator<Item = Self> {
        let (mut fields, mut field) = ([0_usize; 3], 0);
        text.bytes().filter_map(move |byte| {
            match byte {
                b'<' => (fields, field) = ([0; 3], 0),
                b' ' => field = (field + 1) % 3,
                b'>' => {
                    let [number, occurrences, length] = fields;
                    return Some(Self { number, occurrences, length });
                }
                digit => {
                    fields[field] = fields[field].wrapping_mul(10).wrapping_add((digit & 15).into())
                }
            }
            None
        })
    }
}

/// Indexes documents that are not on the shelf yet, each given as its id and its text.
pub async fn add(db: &mut Db, shelf: Partition, texts: Vec<(String, String)>) -> Result<()> {
    let documents =
        texts.into_iter().map(|(id, text)| (id, tokenizer::tokenize_document(&text).join(" ")));
    shelve(db, shelf, documents.collect()).await
}

/// Each document is its id and its terms.
async fn shelve(db: &mut Db, shelf: Partition, documents: Vec<(String, String)>) -> Result<()> {
    let count @ 1.. = documents.len() as i64 else { return Ok(()) };
    let next: i64 = sqlx::query_scalar(
        "INSERT INTO search_shelves AS old (shelf, documents, length, next) VALUES ($1, $2, $3, \
         $2)
         ON CONFLICT (shelf) DO UPDATE
         SET documents = old.documents + $2, length = old.length + $3, next = old.next + $2
         RETURNING next",
    )
    .bind(shelf.0)
    .bind(count)
    .bind(documents.iter().map(|(_, terms)| length(terms) as i64).sum::<i64>())
    .fetch_one(&mut *db)
    .await?;
    let documents = Vec::from_iter((next - count..).zip(documents));
    let sql = "INSERT INTO search_documents (shelf, number, id, terms) VALUES (?, ?, ?, ?)";
    bulk_query(db, sql, &documents, |query, (number, (id, terms))| {
        query.bind(shelf.0).bind(number).bind(id).bind(terms)
    })
    .await?;

    let sql = "INSERT INTO search_postings AS old (shelf, term, block, postings)
               VALUES (?, ?, ?, ?)
               ON CONFLICT (shelf, term, block) DO UPDATE
               SET postings = old.postings || excluded.postings";
    let numbered = documents.iter().map(|(number, (_, terms))| (*number, &**terms));
    for_blocks(db, sql, shelf, &blocks(numbered)).await
}

/// Takes a document off the shelf, if it is there.
pub async fn remove(db: &mut Db, shelf: Partition, id: &str) -> Result<()> {
    let sql = "DELETE FROM search_documents WHERE shelf = $1 AND id = $2 RETURNING number, terms";
    let removed: Option<(i64, String)> =
        sqlx::query_as(sql).bind(shelf.0).bind(id).fetch_optional(&mut *db).await?;
    let Some((number, terms)) = removed else { return Ok(()) };

    let gone = blocks([(number, &*terms)].into_iter());
    for sql in [
        "DELETE FROM search_postings
         WHERE (shelf, term, block, postings) IN (SELECT * FROM (VALUES (?, ?, ?, ?)) AS gone)",
        "WITH gone (shelf, term, block, posting) AS (VALUES (?, ?, ?, ?))
         UPDATE search_postings AS p SET postings = replace(postings, posting, '') FROM gone
         WHERE p.shelf = gone.shelf AND p.term = gone.term AND p.block = gone.block",
    ] {
        for_blocks(db, sql, shelf, &gone).await?;
    }
    let sql = "UPDATE search_shelves SET documents = documents - 1, length = length - $2
               WHERE shelf = $1";
    sqlx::query(sql).bind(shelf.0).bind(length(&terms) as i64).execute(db).await?;
    Ok(())
}

/// Takes every document off the shelf.
pub async fn clear(db: &mut Db, shelf: Partition) -> Result<()> {
    for table in ["search_postings", "search_documents", "search_shelves"] {
        sqlx::query(AssertSqlSafe(format!("DELETE FROM {table} WHERE shelf = $1")))
            .bind(shelf.0)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

/// Moves every document from one shelf to another.
pub async fn merge(db: &mut Db, from: Partition, into: Partition) -> Result<()> {
    let query = sqlx::query_as("SELECT id, terms FROM search_documents WHERE shelf = $1");
    let documents = query.bind(from.0).fetch_all(&mut *db).await?;
    clear(db, from).await?;
    shelve(db, into, documents).await
}

/// The ids of the documents that best match `query`, best first. Among equals the newer wins.
pub async fn rank(
    db: &mut Db,
    shelves: &[Partition],
    query: &str,
    limit: u32,
) -> Result<Vec<String>> {
    limits::QUERY_BYTES.check(query.len())?;
    let sql =
        "SELECT shelf, documents, length, next FROM search_shelves WHERE shelf IN (VALUES (?))";
    let (mut scores, mut documents, mut length) = (BTreeMap::new(), 0.0, 0.0);
    for row in bulk_query(db, sql, shelves, |query, shelf| query.bind(shelf.0)).await? {
        let column = |index| row.try_get::<i64, _>(index);
        (documents, length) = (documents + column(1)? as f64, length + column(2)? as f64);
        scores.insert(column(0)?, vec![0.0; column(3)? as usize]);
    }

    let shelves = Vec::from_iter(scores.keys().copied());
    for term in tokenizer::tokenize_query(query) {
        let sql = "WITH wanted (shelf, term) AS (VALUES (?, ?))
                   SELECT shelf, (
                       SELECT COALESCE(string_agg(postings, ''), '') FROM search_postings p
                       WHERE p.shelf = wanted.shelf AND p.term = wanted.term
                   ) FROM wanted";
        let mut postings = Vec::new();
        for row in
            bulk_query(db, sql, &shelves, |query, shelf| query.bind(shelf).bind(&term)).await?
        {
            let found = Vec::from_iter(Posting::all_in(row.try_get(1)?));
            postings.push((row.try_get::<i64, _>(0)?, found));
        }
        let frequency = postings.iter().map(|(_, found)| found.len()).sum::<usize>() as f64;
        let weight = ((documents - frequency + 0.5) / (frequency + 0.5)).ln_1p();
        for (shelf, found) in postings {
            let scores = scores.entry(shelf).or_default();
            for posting in found {
                let occurrences = posting.occurrences as f64;
                let damping = K1 * (1.0 - B + B * posting.length as f64 * documents / length);
                if let Some(score) = scores.get_mut(posting.number) {
                    *score += weight * occurrences / (occurrences + damping);
                }
            }
        }
    }
    best(db, &scores, limit as usize).await
}

/// `scores` has a shelf's by their documents' numbers.
async fn best(db: &mut Db, scores: &BTreeMap<i64, Vec<f64>>, limit: usize) -> Result<Vec<String>> {
    let mut finalists = Vec::new();
    for (shelf, scores) in scores {
        let mut hits = Vec::from_iter((0_i64..).zip(scores).filter(|(_, score)| **score > 0.0));
        if hits.len() > limit {
            hits.select_nth_unstable_by(limit, |a, b| b.1.total_cmp(a.1).then(b.0.cmp(&a.0)));
            hits.truncate(limit);
        }
        finalists.extend(hits.into_iter().map(|(number, score)| (*shelf, number, *score)));
    }
    let sql = "WITH finalists (shelf, number, score) AS (VALUES (?, ?, ?))
               SELECT score, id FROM finalists f CROSS JOIN search_documents d
               WHERE d.shelf = f.shelf AND d.number = f.number";
    let rows = bulk_query(db, sql, &finalists, |query, (shelf, number, score)| {
        query.bind(shelf).bind(number).bind(score)
    });
    let mut ranked = Vec::<(f64, String)>::new();
    for row in rows.await? {
        ranked.push((row.try_get(0)?, row.try_get(1)?));
    }
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
    Ok(ranked.into_iter().take(limit).map(|(_, id)| id).collect())
}

/// The postings of a term in a block.
type Block<'a> = ((&'a str, i64), String);

/// Each document is its number and its terms. In the table's own order, each of its pages is written once.
fn blocks<'a>(documents: impl Iterator<Item = (i64, &'a str)>) -> Vec<Block<'a>> {
    let mut blocks = BTreeMap::<_, String>::new();
    for (number, terms) in documents {
        let mut terms = Vec::from_iter(terms.split_terminator(' '));
        terms.sort_unstable();
        for same in terms.chunk_by(|a, b| a == b) {
            let posting =
                Posting { number: number as usize, occurrences: same.len(), length: terms.len() };
            blocks.entry((same[0], number / BLOCK)).or_default().push_str(&posting.text());
        }
    }
    blocks.into_iter().collect()
}

async fn for_blocks(
    db: &mut Db,
    sql: &'static str,
    shelf: Partition,
    blocks: &[Block<'_>],
) -> Result<()> {
    let running = bulk_query(db, sql, blocks, |query, ((term, block), postings)| {
        query.bind(shelf.0).bind(*term).bind(block).bind(postings)
    });
    running.await.map(drop)
}

fn length(terms: &str) -> usize {
    terms.split_terminator(' ').count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::tests::scratch;
    use super::*;

    /// Every document that has a term of the query, with its score by the textbook's formula.
    fn by_the_book(documents: &BTreeMap<String, String>, query: &str) -> BTreeMap<String, f64> {
        let all = Vec::from_iter(
            documents.iter().map(|(id, text)| (id, tokenizer::tokenize_document(text))),
        );
        let mean = all.iter().map(|(_, terms)| terms.len() as f64).sum::<f64>() / all.len() as f64;
        let mut scores = BTreeMap::new();
        for term in tokenizer::tokenize_query(query) {
            let having = Vec::from_iter(all.iter().filter(|(_, terms)| terms.contains(&term)));
            let rarity = ((all.len() as f64 + 1.0) / (having.len() as f64 + 0.5)).ln();
            for (id, terms) in having {
                let count = terms.iter().filter(|own| **own == term).count() as f64;
                *scores.entry((*id).clone()).or_default() +=
                    rarity * count / (count + K1 * (1.0 - B + B * terms.len() as f64 / mean));
            }
        }
        scores
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..crate::model::proptest_config() })]

        #[test]
        fn ranks_by_the_book_after_removals_and_a_merge(
            texts in prop::collection::vec(("((red|blue|port|x1|x11) ){0,6}", 0..5), 0..400),
            query in "((red|blue|port|x1|none) ){1,3}",
            limit in 0..40_u32,
        ) {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
            let (kept, found, left) = runtime.block_on(async {
                let (_folder, store) = scratch().await;
                let (mut db, mut kept) = (store.write().await?, BTreeMap::new());
                let shelves = ["a", "b", "c"].map(|name| Partition::from_key_parts(&[name]));
                for (id, (text, _)) in texts.iter().enumerate() {
                    add(&mut db, shelves[id % 3], vec![(id.to_string(), text.clone())]).await?;
                }
                merge(&mut db, shelves[2], shelves[0]).await?;
                let shelf = |id: usize| shelves[id % 3 % 2];
                for (id, (text, fate)) in texts.iter().enumerate() {
                    match fate {
                        0 => remove(&mut db, shelf(id), &id.to_string()).await?,
                        _ => _ = kept.insert(id.to_string(), text.clone()),
                    }
                }
                let found = rank(&mut db, &shelves, &query, limit).await?;
                for id in 0..texts.len() {
                    remove(&mut db, shelf(id), &id.to_string()).await?;
                }
                let left = sqlx::query("SELECT term FROM search_postings").fetch_all(&mut *db);
                Result::<_>::Ok((kept, found, left.await?.len()))
            })?;

            let scores = by_the_book(&kept, &query);
            let mut expected = Vec::from_iter(scores.values().copied());
            expected.sort_by(|a, b| b.total_cmp(a));
            prop_assert_eq!((found.len(), left), (expected.len().min(limit as usize), 0));
            for (id, expected) in found.iter().zip(expected) {
                prop_assert!((scores[id] - expected).abs() < 1e-9);
            }
        }
    }
}
