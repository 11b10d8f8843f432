//! Turns text into the terms of the index, with the tokenizer that notes use.

use crate::model::tokenizer::CachingTokenizer;

/// The distance from an ASCII character to its full-width form.
const FULL_WIDTH_OFFSET: u32 = 0xfee0;

pub fn new_tokenizer() -> CachingTokenizer {
    CachingTokenizer::new(|term, terms| terms.extend(escape(term)))
}

/// Returns the characters of `term` as the index has them. SQLite would split a term such as `c++`
/// at ASCII punctuation, so that becomes its full-width form, which the tokenizer never produces.
pub fn escape(term: &str) -> impl Iterator<Item = char> {
    term.chars().map(|c| {
        let full_width = char::from_u32(u32::from(c) + FULL_WIDTH_OFFSET);
        full_width.filter(|_| c.is_ascii_punctuation()).unwrap_or(c)
    })
}
