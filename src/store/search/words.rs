//! Scores the documents of some partitions against a query's words, with BM25.

use std::collections::{BTreeMap, BTreeSet};

use sqlx::{AssertSqlSafe, Row};

use super::partition::{DocumentKey, Partition};
use super::postings::{Posting, ROW_TEXT_SQL};
use crate::error::Result;
use crate::model::bm25::CorpusStats;
use crate::model::{prefix_match, prompt_match, tokenizer};
use crate::store::{Db, bulk_query};

/// The most rows of postings that are read for one prefix in one partition.
const MAX_PREFIX_ROWS: i64 = 256;

/// The score of every document in a search, and the weight of each of the query's terms.
pub struct WordScores {
    /// Each list is indexed by document number.
    scores: BTreeMap<Partition, Vec<f64>>,
    corpus: CorpusStats,
    pub term_weights: BTreeMap<String, f64>,
}

/// The postings of one term in each partition.
type Postings = Vec<(Partition, Vec<Posting>)>;

impl WordScores {
    pub async fn compute(
        db: &mut Db,
        partitions: &[Partition],
        terms: &BTreeSet<String>,
        matches_prefixes: bool,
    ) -> Result<Self> {
        let mut result = Self::empty(db, partitions).await?;
        let partitions: Vec<_> = result.scores.keys().copied().collect();
        let mut postings_by_term = fetch_postings(db, &partitions, terms).await?;
        for term in terms {
            let postings = postings_by_term.remove(term).unwrap_or_default();
            let document_count = count_documents(&postings);
            let weight = result.corpus.term_weight(document_count);
            result.add(&postings, weight);
            let prompt_weight =
                prompt_match::term_weight(document_count, result.corpus.document_count);
            result.term_weights.insert(term.clone(), prompt_weight);

            if matches_prefixes && prefix_match::applies_to(term, 0..document_count) {
                let longer = fetch_longer_terms(db, &partitions, term, &postings).await?;
                let weight = result.corpus.term_weight(document_count + count_documents(&longer));
                result.add(&longer, prefix_match::WEIGHT * weight);
            }
        }
        Ok(result)
    }

    async fn empty(db: &mut Db, partitions: &[Partition]) -> Result<Self> {
        let sql =
            "SELECT shelf, documents, length, next FROM search_shelves WHERE shelf IN (VALUES (?))";
        let rows =
            bulk_query(db, sql, partitions, |query, partition| query.bind(partition.0)).await?;
        let mut scores = BTreeMap::new();
        let mut corpus = CorpusStats::default();
        for row in rows {
            corpus.document_count += row.try_get::<i64, _>(1)? as f64;
            corpus.total_length += row.try_get::<i64, _>(2)? as f64;
            let next_number: i64 = row.try_get(3)?;
            scores.insert(Partition(row.try_get(0)?), vec![0.0; next_number as usize]);
        }
        Ok(Self { scores, corpus, term_weights: BTreeMap::new() })
    }

    fn add(&mut self, postings: &Postings, weight: f64) {
        for (partition, postings) in postings {
            let scores = self.scores.entry(*partition).or_default();
            for posting in postings {
                if let Some(score) = scores.get_mut(posting.document_number) {
                    *score +=
                        self.corpus.score(weight, posting.occurrences, posting.document_length);
                }
            }
        }
    }

    pub fn of(&self, (partition, number): DocumentKey) -> f64 {
        let score = self.scores.get(&partition).and_then(|scores| scores.get(number as usize));
        score.copied().unwrap_or_default()
    }

    /// Returns up to `limit` documents of each partition, those with the highest positive scores.
    pub fn best_of_each_partition(&self, limit: usize) -> Vec<DocumentKey> {
        let mut best = Vec::new();
        for (partition, scores) in &self.scores {
            let mut hits: Vec<(i64, &f64)> =
                (0..).zip(scores).filter(|(_, score)| **score > 0.0).collect();
            if hits.len() > limit {
                hits.select_nth_unstable_by(limit, |(number_a, score_a), (number_b, score_b)| {
                    score_b.total_cmp(score_a).then(number_b.cmp(number_a))
                });
                hits.truncate(limit);
            }
            best.extend(hits.into_iter().map(|(number, _)| (*partition, number)));
        }
        best
    }
}

fn count_documents(postings: &Postings) -> usize {
    postings.iter().map(|(_, postings)| postings.len()).sum()
}

async fn fetch_postings(
    db: &mut Db,
    partitions: &[Partition],
    terms: &BTreeSet<String>,
) -> Result<BTreeMap<String, Postings>> {
    let mut wanted = Vec::new();
    for partition in partitions {
        wanted.extend(terms.iter().map(|term| (partition.0, term.as_str())));
    }
    let sql = format!(
        "WITH wanted (shelf, term) AS (VALUES (?, ?))
               SELECT shelf, term, (
                   SELECT COALESCE(string_agg({ROW_TEXT_SQL}, ''), '') FROM search_postings
                   WHERE search_postings.shelf = wanted.shelf AND search_postings.term = wanted.term
               ) FROM wanted"
    );
    let rows =
        bulk_query(db, &sql, &wanted, |query, (shelf, term)| query.bind(shelf).bind(*term)).await?;
    let mut by_term = BTreeMap::<String, Postings>::new();
    for row in rows {
        let postings = Posting::decode_rows(row.try_get(2)?);
        by_term.entry(row.try_get(1)?).or_default().push((Partition(row.try_get(0)?), postings));
    }
    Ok(by_term)
}

/// Returns one posting for each document that has a word which starts with `prefix`, and that is not
/// among the `exact` postings.
async fn fetch_longer_terms(
    db: &mut Db,
    partitions: &[Partition],
    prefix: &str,
    exact: &Postings,
) -> Result<Postings> {
    let stems = tokenizer::stems_shorter_than(prefix);
    let stem_postings = fetch_postings(db, partitions, &stems).await?;
    let mut longer = Vec::new();
    for partition in partitions {
        let sql =
            format!("SELECT {ROW_TEXT_SQL} FROM search_postings WHERE shelf = $1 AND term > $2 AND term < $3
             ORDER BY term, block LIMIT $4");
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(partition.0).bind(prefix);
        let query = query.bind(format!("{prefix}{}", char::MAX)).bind(MAX_PREFIX_ROWS);
        let rows: Vec<String> = query.fetch_all(&mut *db).await?;

        let own_exact =
            exact.iter().filter(|(own, _)| own == partition).flat_map(|(_, postings)| postings);
        let mut seen: BTreeSet<_> = own_exact.map(|posting| posting.document_number).collect();
        let mut postings = Posting::decode_rows(&rows.concat());
        for (_, of_stem) in stem_postings.values().flatten().filter(|(own, _)| own == partition) {
            postings.extend_from_slice(of_stem);
        }
        postings.retain(|posting| seen.insert(posting.document_number));
        longer.push((*partition, postings));
    }
    Ok(longer)
}
