//! Ranks documents by a fusion of their words' BM25 score and their vector's cosine.

use std::collections::BTreeSet;

use sentence_model::vector;
use sqlx::Row;

use super::partition::{DocumentKey, Partition};
use super::vectors;
use super::words::WordScores;
use crate::error::Result;
use crate::model::prompt_match::WeighedPrompt;
use crate::model::{exact_words, limits, tokenizer};
use crate::store::{Db, bulk_query};

/// The least number of documents that each kind of score proposes, if the two are fused.
const MIN_WORD_CANDIDATES: usize = 40;
const MIN_VECTOR_CANDIDATES: usize = 120;
/// What the best match by words gains, on the scale of a cosine.
const WORD_WEIGHT: f64 = 0.4;
/// The cosine from which a document is found although it has none of the query's words.
const MIN_COSINE: f64 = 0.25;

/// What to search for.
pub struct Query<'a> {
    pub text: &'a str,
    /// The id of a model, and the vector that it has made of the query.
    pub meaning: Option<(i64, vector::Query)>,
    /// Whether a rare word also finds the longer words that start with it.
    pub matches_prefixes: bool,
}

/// A document that a search has found.
pub struct Match {
    pub id: String,
    /// The BM25 score, which is zero if the document has none of the query's words.
    pub word_score: f64,
    /// The cosine with the query, if both have a vector.
    pub cosine: Option<f64>,
    /// Whether the document would be a strong match if the query were a prompt.
    pub is_strong: bool,
    /// The document's terms, with a space between them.
    terms: String,
}

/// Returns up to `limit` documents in `partitions` that match `query`, the best first. Among documents
/// with the same score, the newer one wins.
pub async fn rank(
    db: &mut Db,
    partitions: &[Partition],
    query: &Query<'_>,
    limit: u32,
) -> Result<Vec<Match>> {
    limits::QUERY_BYTES.check(query.text.len())?;
    let limit = limit as usize;
    let terms = tokenizer::tokenize_query(query.text);
    let words = WordScores::compute(db, partitions, &terms, query.matches_prefixes).await?;

    let mut keys = BTreeSet::new();
    let mut comparable = Vec::new();
    if let Some((model, vector)) = &query.meaning {
        comparable = vectors::partitions_of_model(db, partitions, *model).await?;
        keys.extend(
            vectors::nearest(db, &comparable, vector, limit.max(MIN_VECTOR_CANDIDATES)).await?,
        );
        keys.extend(words.best_of_each_partition(limit.max(MIN_WORD_CANDIDATES)));
    } else {
        keys.extend(words.best_of_each_partition(limit));
    }

    let mut matches = load_matches(db, &Vec::from_iter(keys), &words, query, &comparable).await?;
    matches.retain(|found| found.word_score > 0.0 || found.cosine >= Some(MIN_COSINE));
    matches.sort_by(|a, b| b.word_score.total_cmp(&a.word_score).then(b.id.cmp(&a.id)));
    if query.meaning.is_some() {
        matches = fuse(matches, query.text);
    }
    matches.truncate(limit);
    let prompt = WeighedPrompt { text: query.text, term_weights: words.term_weights };
    for found in &mut matches {
        found.is_strong =
            prompt.matches_strongly(&Vec::from_iter(found.terms.split(' ')), found.cosine);
    }
    Ok(matches)
}

/// Reads the documents with these keys. Only the vectors in the `comparable` partitions count.
async fn load_matches(
    db: &mut Db,
    keys: &[DocumentKey],
    words: &WordScores,
    query: &Query<'_>,
    comparable: &[Partition],
) -> Result<Vec<Match>> {
    let sql = "WITH wanted (shelf, number) AS (VALUES (?, ?))
               SELECT wanted.shelf, wanted.number, id, terms, (
                   SELECT vector FROM search_vectors
                   WHERE search_vectors.shelf = wanted.shelf AND search_vectors.number = wanted.number
               ) FROM wanted CROSS JOIN search_documents
               WHERE search_documents.shelf = wanted.shelf AND search_documents.number = wanted.number";
    let rows =
        bulk_query(db, sql, keys, |sql, (partition, number)| sql.bind(partition.0).bind(number))
            .await?;
    let mut matches = Vec::new();
    for row in rows {
        let partition = Partition(row.try_get(0)?);
        let mut cosine = None;
        if let Some((_, vector)) = &query.meaning
            && comparable.contains(&partition)
        {
            let quantized: Option<&[u8]> = row.try_get(4)?;
            cosine = quantized.map(|quantized| f64::from(vector.cosine(quantized)));
        }
        matches.push(Match {
            id: row.try_get(2)?,
            word_score: words.of((partition, row.try_get(1)?)),
            cosine,
            is_strong: false,
            terms: row.try_get(3)?,
        });
    }
    Ok(matches)
}

/// Reorders matches that are in the order of their words, by words and meaning together.
///
/// The model knows little of identifiers and of other scripts than Latin. A document that has one of
/// the query's identifiers, or that is in such a script, therefore never moves down.
fn fuse(by_words: Vec<Match>, query: &str) -> Vec<Match> {
    let best_word_score =
        by_words.first().map_or(0.0, |found| found.word_score).max(f64::MIN_POSITIVE);
    let best_cosine = by_words.iter().filter_map(|found| found.cosine).fold(0.0, f64::max);
    let fused_score = |found: &Match| {
        let word_share = found.word_score / best_word_score;
        // A document that has no vector yet is taken to be as near in meaning as it is in words.
        found.cosine.unwrap_or(best_cosine * word_share) + WORD_WEIGHT * word_share
    };
    let identifiers: Vec<_> =
        exact_words::identifiers(query).map(tokenizer::tokenize_query).collect();
    let keeps_its_place = |found: &Match| {
        let has_term = |term: &String| found.terms.split(' ').any(|own| own == term);
        let has_identifier = identifiers.iter().any(|terms| terms.iter().all(has_term));
        found.word_score > 0.0 && (has_identifier || exact_words::has_other_script(&found.terms))
    };

    let mut order: Vec<usize> = (0..by_words.len()).collect();
    order.sort_by(|a, b| fused_score(&by_words[*b]).total_cmp(&fused_score(&by_words[*a])));
    for (word_rank, _) in by_words.iter().enumerate().filter(|(_, found)| keeps_its_place(found)) {
        if let Some(distance) = order[word_rank..].iter().position(|index| *index == word_rank) {
            order[word_rank..=word_rank + distance].rotate_right(1);
        }
    }
    let mut slots: Vec<_> = by_words.into_iter().map(Some).collect();
    order.into_iter().filter_map(|index| slots[index].take()).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::super::{add, merge, remove};
    use super::*;
    use crate::model::bm25::{B as BM25_B, K1 as BM25_K1};
    use crate::store::tests::temp_store;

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
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn fusing_never_moves_a_document_with_the_identifier_down(
            documents in prop::collection::vec((any::<bool>(), prop::option::of(0.0..1.0)), 0..30),
        ) {
            let to_match = |(rank, (has_code, cosine)): (usize, &(bool, Option<f64>))| Match {
                id: rank.to_string(),
                word_score: 100.0 - rank as f64,
                cosine: *cosine,
                is_strong: false,
                terms: if *has_code { "borrow e0502" } else { "borrow" }.to_owned(),
            };
            let fused = fuse(documents.iter().enumerate().map(to_match).collect(), "why E0502?");
            prop_assert_eq!(fused.len(), documents.len());
            for (rank, found) in fused.iter().enumerate().filter(|(_, found)| found.terms.contains("e0502")) {
                prop_assert!(rank <= found.id.parse().unwrap());
            }
        }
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
                let query = Query { text: &query, meaning: None, matches_prefixes: false };
                let ranked = rank(&mut db, &partitions, &query, limit).await?;
                let ranked_ids: Vec<_> = ranked.into_iter().map(|found| found.id).collect();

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
