//! Turns text into the terms of the index, with the tokenizer that notes use.

use std::collections::HashMap;

use crate::model::tokenizer;

/// The number of words whose terms are remembered. Most of any text is its commonest words.
const MAX_CACHED_WORDS: usize = 50_000;
/// The length of the longest word whose terms are remembered. A longer one is rarely repeated.
const MAX_CACHED_WORD_BYTES: usize = 80;
/// The distance from an ASCII character to its full-width form.
const FULL_WIDTH_OFFSET: u32 = 0xfee0;

/// A tokenizer for much text. Tokenizing a word takes far longer than looking it up.
#[derive(Default)]
pub struct CachingTokenizer {
    terms_by_word: HashMap<Box<str>, Box<str>>,
}

impl CachingTokenizer {
    /// Returns the terms of `text`, each followed by a space.
    pub fn terms_of(&mut self, text: &str) -> String {
        let mut terms = String::with_capacity(text.len());
        for word in text.split_ascii_whitespace() {
            if let Some(known_terms) = self.terms_by_word.get(word) {
                terms.push_str(known_terms);
                continue;
            }
            let start = terms.len();
            for term in tokenizer::tokenize_document(word) {
                terms.extend(escape(&term).chain([' ']));
            }
            if self.terms_by_word.len() >= MAX_CACHED_WORDS {
                self.terms_by_word.clear();
            }
            if word.len() <= MAX_CACHED_WORD_BYTES {
                self.terms_by_word.insert(word.into(), terms[start..].into());
            }
        }
        terms
    }
}

/// Returns the characters of `term` as the index has them. SQLite would split a term such as `c++`
/// at ASCII punctuation, so that becomes its full-width form, which the tokenizer never produces.
pub fn escape(term: &str) -> impl Iterator<Item = char> {
    term.chars().map(|c| {
        let full_width = char::from_u32(u32::from(c) + FULL_WIDTH_OFFSET);
        full_width.filter(|_| c.is_ascii_punctuation()).unwrap_or(c)
    })
}
