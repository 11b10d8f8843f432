//! Scores documents against a query with BM25.

use super::tokenizer;

/// The term frequency saturation parameter, at the customary value for short passages.
pub const K1: f64 = 0.9;
/// The length normalization parameter, at the customary value for short passages.
pub const B: f64 = 0.4;

/// The totals over all the documents in a search.
#[derive(Default)]
pub struct CorpusStats {
    pub document_count: f64,
    /// The number of terms in all documents together.
    pub total_length: f64,
}

impl CorpusStats {
    /// Returns the weight of a term that occurs in `document_frequency` documents.
    pub fn term_weight(&self, document_frequency: usize) -> f64 {
        let frequency = document_frequency as f64;
        ((self.document_count - frequency + 0.5) / (frequency + 0.5)).ln_1p()
    }

    /// Returns what a term with `weight` adds to the score of a document of `length` terms.
    pub fn score(&self, weight: f64, occurrences: usize, length: usize) -> f64 {
        let occurrences = occurrences as f64;
        // This is `B` times the document's length relative to the mean length.
        let length_penalty = B * length as f64 * self.document_count / self.total_length;
        let damping = K1 * (1.0 - B + length_penalty);
        weight * occurrences / (occurrences + damping)
    }
}

/// Returns the score of each of `texts`, which are too few to be worth an index.
pub fn score_all<'a>(texts: impl Iterator<Item = &'a str>, query: &str) -> Vec<f64> {
    let documents: Vec<_> = texts.map(tokenizer::tokenize_document).collect();
    let corpus = CorpusStats {
        document_count: documents.len() as f64,
        total_length: documents.iter().map(Vec::len).sum::<usize>() as f64,
    };
    let mut scores = vec![0.0; documents.len()];
    for term in tokenizer::tokenize_query(query) {
        let count_in = |terms: &Vec<String>| terms.iter().filter(|own| **own == term).count();
        let counts: Vec<_> = documents.iter().map(count_in).collect();
        let weight = corpus.term_weight(counts.iter().filter(|count| **count > 0).count());
        for (index, count) in counts.into_iter().enumerate().filter(|(_, count)| *count > 0) {
            scores[index] += corpus.score(weight, count, documents[index].len());
        }
    }
    scores
}

/// Merges the `unranked` items that match `query` into `ranked`, which keeps its order.
pub fn merge<T>(
    ranked: Vec<T>,
    unranked: Vec<T>,
    query: &str,
    text_of: impl Fn(&T) -> String,
) -> Vec<T> {
    if unranked.is_empty() {
        return ranked;
    }
    let texts: Vec<_> = ranked.iter().chain(&unranked).map(text_of).collect();
    let mut scores = score_all(texts.iter().map(String::as_str), query).into_iter();
    let mut ranked: Vec<_> = ranked.into_iter().zip(scores.by_ref()).collect();
    // An item that was ranked by its meaning is at least as good as those after it.
    let mut best_later_score = 0.0;
    for (_, score) in ranked.iter_mut().rev() {
        *score = score.max(best_later_score);
        best_later_score = *score;
    }
    let mut matches: Vec<_> =
        unranked.into_iter().zip(scores).filter(|item| item.1 > 0.0).collect();
    matches.sort_by(|a, b| b.1.total_cmp(&a.1));

    let mut merged = Vec::new();
    let mut matches = matches.into_iter().peekable();
    for (item, score) in ranked {
        while let Some((better, _)) = matches.next_if(|(_, other_score)| *other_score >= score) {
            merged.push(better);
        }
        merged.push(item);
    }
    merged.extend(matches.map(|(item, _)| item));
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_the_order_of_the_ranked_and_drops_what_does_not_match() {
        let ranked = vec!["deploy on a Friday night", "deploy"];
        let unranked =
            vec!["lunch", "deploy to staging", "staging is far away from the rest of us"];
        let merged = merge(ranked, unranked, "deploy staging", ToString::to_string);
        assert_eq!(merged[0], "deploy to staging");
        assert_eq!(merged.len(), 4);
        let position = |text| merged.iter().position(|own| *own == text);
        assert!(position("deploy on a Friday night") < position("deploy"));
    }
}
