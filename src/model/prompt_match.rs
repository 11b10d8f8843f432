//! Decides whether a note matches a prompt well enough to be sent to an agent that has not asked for it.

use std::collections::{BTreeMap, BTreeSet};

use super::bm25::CorpusStats;
use super::{exact_words, tokenizer};

/// The cosine from which a note matches a prompt strongly, and that below which it never does.
const STRONG_COSINE: f64 = 0.45;
const WEAK_COSINE: f64 = 0.3;
/// The share of a prompt's weight that a note has to have, if it is matched by its words.
const STRONG_WORD_SHARE: f64 = 0.3;
/// The number of a prompt's words that such a note has to have. A long note has some by chance, and
/// needs one more for each so many terms of its own.
const MIN_SHARED_WORDS: usize = 2;
const TERMS_PER_CHANCE_MATCH: usize = 60;
/// The number of terms of a long prompt that the share is taken of. A short note could never have a
/// large share of all of them.
const MAX_WEIGHED_TERMS: usize = 16;
/// The number of documents with none of a prompt's terms that are assumed for its weights. Among a
/// handful of documents, every term that occurs at all would otherwise count as a common one.
const PADDING_DOCUMENTS: f64 = 50.0;

/// Returns the weight of a prompt's term that is in `frequency` of `document_count` documents.
pub fn term_weight(frequency: usize, document_count: f64) -> f64 {
    let document_count = document_count + PADDING_DOCUMENTS;
    CorpusStats { document_count, ..CorpusStats::default() }.term_weight(frequency)
}

/// A prompt, with the [`term_weight`] of each of its terms.
pub struct WeighedPrompt<'a> {
    pub text: &'a str,
    pub term_weights: BTreeMap<String, f64>,
}

impl<'a> WeighedPrompt<'a> {
    /// Weighs a prompt against `documents`, each of which is a list of terms.
    pub fn among(text: &'a str, documents: &[Vec<String>]) -> Self {
        let weigh = |term: String| {
            let frequency = documents.iter().filter(|terms| terms.contains(&term)).count();
            (term, term_weight(frequency, documents.len() as f64))
        };
        let term_weights = tokenizer::tokenize_query(text).into_iter().map(weigh).collect();
        Self { text, term_weights }
    }

    /// Returns whether the note with these terms is a strong match. Its `cosine` with the prompt is
    /// known only if both have a vector.
    pub fn matches_strongly(&self, note_terms: &[impl AsRef<str>], cosine: Option<f64>) -> bool {
        let distinct_terms: BTreeSet<_> = note_terms.iter().map(AsRef::as_ref).collect();
        let shares_an_identifier = self.shares_an_identifier(&distinct_terms);
        let prompt_terms = self.term_weights.keys().map(String::as_str);
        if !shares_an_identifier && exact_words::has_another_code(prompt_terms, &distinct_terms) {
            return false;
        }
        let matches_by_words =
            shares_an_identifier || self.shares_enough_words(&distinct_terms, note_terms.len());
        match cosine {
            Some(cosine) => cosine >= STRONG_COSINE || (cosine >= WEAK_COSINE && matches_by_words),
            None => matches_by_words,
        }
    }

    fn shares_an_identifier(&self, note_terms: &BTreeSet<&str>) -> bool {
        let is_in_note = |word: &str| {
            let terms = tokenizer::tokenize_query(word);
            terms.iter().all(|term| note_terms.contains(term.as_str()))
        };
        // A bare number, such as a year or a count, is in too many texts by chance.
        let is_bare_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit());
        exact_words::identifiers(self.text).any(|word| !is_bare_number(word) && is_in_note(word))
    }

    fn shares_enough_words(&self, note_terms: &BTreeSet<&str>, note_length: usize) -> bool {
        let shared: Vec<_> = self
            .term_weights
            .iter()
            .filter(|(term, _)| note_terms.contains(term.as_str()))
            .collect();
        let word_count = shared.iter().filter(|(term, _)| !tokenizer::is_stop_word(term)).count();
        let needed_word_count = MIN_SHARED_WORDS + note_length / TERMS_PER_CHANCE_MATCH;

        let term_count = self.term_weights.len().max(1);
        let mean_weight = self.term_weights.values().sum::<f64>() / term_count as f64;
        let prompt_weight = mean_weight * term_count.min(MAX_WEIGHED_TERMS) as f64;
        let shared_weight: f64 = shared.iter().map(|(_, weight)| *weight).sum();
        word_count >= needed_word_count && shared_weight >= STRONG_WORD_SHARE * prompt_weight
    }
}
