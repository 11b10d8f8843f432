//! Splits text into search terms.
//!
//! The store and the history keep these terms in their indexes, so any change to the output needs
//! migrations that rebuild those.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use heck::ToSnakeCase;
use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::text::is_unspaced_script;

/// The length at which a term is cut off. Longer terms are hashes or encoded data, and a prefix
/// identifies those well enough.
const MAX_TERM_CHARS: usize = 48;

/// The number of words whose terms are remembered. Most of any text is its commonest words.
const MAX_CACHED_WORDS: usize = 50_000;
/// The length of the longest word whose terms are remembered. A longer one is rarely repeated.
const MAX_CACHED_WORD_BYTES: usize = 80;

/// Common English words that carry little meaning, and the endings of contractions.
static STOP_WORDS: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("stop_words.txt").split_whitespace().collect());

/// Returns every term of a document, including repeats.
pub fn tokenize_document(text: &str) -> Vec<String> {
    extract_terms(text).into_iter().map(|term| term.text).collect()
}

/// Returns the distinct terms to search for. Weak terms, such as stop words, are used only if the
/// query has no others.
pub fn tokenize_query(text: &str) -> BTreeSet<String> {
    let (weak_terms, strong_terms): (Vec<_>, Vec<_>) =
        extract_terms(text).into_iter().partition(|term| term.is_weak);
    let terms = if strong_terms.is_empty() { weak_terms } else { strong_terms };
    terms.into_iter().map(|term| term.text).collect()
}

/// Returns whether a lowercase word is a common English one that carries little meaning.
pub fn is_stop_word(word: &str) -> bool {
    STOP_WORDS.contains(word)
}

/// A tokenizer for much text. Tokenizing a word takes far longer than looking it up.
#[derive(Default)]
pub struct CachingTokenizer {
    terms_by_word: HashMap<Box<str>, Box<str>>,
}

impl CachingTokenizer {
    /// Returns the terms that [`tokenize_document`] does, each followed by a space.
    pub fn terms_of(&mut self, text: &str) -> String {
        let mut terms = String::with_capacity(text.len());
        for word in text.split_ascii_whitespace() {
            if let Some(known_terms) = self.terms_by_word.get(word) {
                terms.push_str(known_terms);
                continue;
            }
            let start = terms.len();
            for term in extract_terms(word) {
                terms.push_str(&term.text);
                terms.push(' ');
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

struct Term {
    text: String,
    /// Whether the term says little about what is searched for. That is true of a stop word, of
    /// bare punctuation, and of one character of a longer phrase in a script without spaces.
    is_weak: bool,
}

impl Term {
    fn new(text: &str, is_weak: bool) -> Self {
        Self { text: cut_to_term_length(text).to_owned(), is_weak }
    }

    fn strong(text: &str) -> Self {
        Self::new(text, false)
    }

    fn weak(text: &str) -> Self {
        Self::new(text, true)
    }

    /// Creates a term from the English stem of `word`. The term is weak if `word` is a stop word.
    fn stemmed(word: &str) -> Self {
        let word = cut_to_term_length(word);
        // No English ending has a digit, so numbers and many hashes need no stemmer.
        if word.ends_with(|c: char| c.is_ascii_digit()) {
            return Self::strong(word);
        }
        let stem = Stemmer::create(Algorithm::English).stem(word);
        Self::new(&stem, is_stop_word(word))
    }
}

fn cut_to_term_length(text: &str) -> &str {
    if text.len() <= MAX_TERM_CHARS {
        return text;
    }
    text.char_indices().nth(MAX_TERM_CHARS).map_or(text, |(end, _)| &text[..end])
}

fn extract_terms(text: &str) -> Vec<Term> {
    let mut terms = Vec::new();
    let text = strip_accents(text);
    let is_separator = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '\'' | '’');
    for chunk in text.split(is_separator) {
        let is_punctuation = !chunk.is_empty() && !chunk.contains(char::is_alphanumeric);
        if is_punctuation {
            terms.push(Term::weak(chunk));
            continue;
        }
        if chunk.is_ascii() {
            push_word_terms(chunk, &mut terms);
            continue;
        }
        // A chunk can mix scripts, as in `使用Redis缓存`, and each kind is tokenized differently.
        let chars: Vec<char> = chunk.chars().collect();
        for run in chars.chunk_by(|a, b| is_unspaced_script(*a) == is_unspaced_script(*b)) {
            if run.iter().copied().any(is_unspaced_script) {
                push_character_terms(run, &mut terms);
            } else {
                push_word_terms(&String::from_iter(run), &mut terms);
            }
        }
    }
    terms
}

/// Adds the terms for text in a script without spaces. Its word boundaries are unknown, so each
/// character and each pair of adjacent characters becomes a term.
fn push_character_terms(run: &[char], terms: &mut Vec<Term>) {
    // A single character is a weak term if it is only part of a longer phrase.
    let is_weak = run.len() > 1;
    terms.extend(run.iter().map(|c| Term::new(&c.to_string(), is_weak)));
    terms.extend(run.windows(2).map(|pair| Term::strong(&String::from_iter(pair))));
}

/// Adds a term for each part of a word, identifier or path.
///
/// Adjacent parts are also joined into terms, so that an exact match ranks first. For example,
/// `parse_config`, `ParseConfig` and `parse-config` all give the stems of `parse`, `config` and
/// `parseconfig`.
fn push_word_terms(run: &str, terms: &mut Vec<Term>) {
    let is_identifier_char = |c: char| c.is_alphanumeric() || c == '_' || is_combining_mark(c);
    let mut parts = Vec::new();
    for identifier in run.split(|c| !is_identifier_char(c)) {
        let identifier_start = parts.len();
        let is_snake_case = identifier.is_ascii() && !identifier.contains(char::is_uppercase);
        let snake_case: Cow<'_, str> =
            if is_snake_case { identifier.into() } else { identifier.to_snake_case().into() };
        for part in snake_case.split('_').flat_map(split_trailing_number) {
            if !part.is_empty() {
                parts.push(fold_special_letters(part));
            }
        }
        // Only an identifier of three or more parts needs its own term. Pairs are added below.
        let identifier_parts = &parts[identifier_start..];
        if identifier_parts.len() > 2 {
            terms.push(Term::stemmed(&identifier_parts.concat()));
        }
    }

    // `C++` and `C#` keep their symbols, so that they can be told apart from `C`.
    for word in run.split(|c: char| !(c.is_alphanumeric() || matches!(c, '+' | '#'))) {
        if word.starts_with(char::is_alphabetic) && word.ends_with(['+', '#']) {
            terms.push(Term::strong(&word.to_lowercase()));
        }
    }
    terms.extend(parts.iter().map(|part| Term::stemmed(part)));
    terms.extend(parts.windows(2).map(|pair| Term::stemmed(&pair.concat())));
}

/// Splits a word from the number that follows it, as in `oauth2` and `sha256`. Anything else, such
/// as a hash or `s3`, is returned whole, followed by an empty string.
fn split_trailing_number(part: &str) -> [&str; 2] {
    let word = part.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_word = word.len() > 1 && word.chars().all(char::is_alphabetic);
    if is_word { [word, &part[word.len()..]] } else { [part, ""] }
}

/// Removes the marks that people leave out when they type: European accents, and Hebrew and Arabic
/// vowel points. The marks of other scripts distinguish words, so they are kept.
fn strip_accents(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        return text.into();
    }
    let is_optional_mark = |c: char| {
        is_combining_mark(c) && matches!(c, '\u{300}'..='\u{36f}' | '\u{591}'..='\u{6ff}')
    };
    text.nfkd().filter(|c| !is_optional_mark(*c)).nfc().collect()
}

/// Maps lowercase letters that have no Unicode decomposition to plain ones, such as `ø` to `o`.
fn fold_special_letters(word: &str) -> String {
    if word.is_ascii() {
        return word.to_owned();
    }
    let mut folded = String::with_capacity(word.len());
    for c in word.chars() {
        match c {
            'ß' => folded.push_str("ss"),
            'æ' => folded.push_str("ae"),
            'œ' => folded.push_str("oe"),
            'ø' => folded.push('o'),
            'ł' => folded.push('l'),
            'đ' => folded.push('d'),
            'ı' => folded.push('i'),
            'ς' => folded.push('σ'),
            _ => folded.push(c),
        }
    }
    folded
}

/// Returns the stems of the words that start with `prefix`, if it reaches into their ending. For
/// `configura`, that is `configur`, which is the stem of `configuration`.
pub fn stems_shorter_than(prefix: &str) -> BTreeSet<String> {
    const MIN_COMPLETED_STEM_BYTES: usize = 5;
    const ENDINGS: [&str; 9] =
        ["ation", "ment", "ing", "ability", "able", "ence", "ance", "ization", "ive"];
    let stemmer = Stemmer::create(Algorithm::English);
    let mut stems = BTreeSet::new();
    for ending in ENDINGS {
        for (typed, rest) in (1..ending.len()).map(|length| ending.split_at(length)) {
            if prefix.ends_with(typed) {
                stems.insert(stemmer.stem(&format!("{prefix}{rest}")).into_owned());
            }
        }
    }
    // A very short stem is more likely another word, as `str` is for `stri`.
    stems.retain(|stem| (MIN_COMPLETED_STEM_BYTES..prefix.len()).contains(&stem.len()));
    stems
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns whether `query` has any terms, and `document` contains all of them.
    fn finds(query: &str, document: &str) -> bool {
        let query_terms = tokenize_query(query);
        let document_terms = tokenize_document(document);
        !query_terms.is_empty() && query_terms.iter().all(|term| document_terms.contains(term))
    }

    #[test]
    fn a_query_finds_other_forms_of_its_words() {
        for (query, document) in [
            ("deploying", "We deploy on Fridays"),
            ("parse_config", "ParseConfig panics"),
            ("ParseConfig", "call parse_config() first"),
            ("parse config", "see parse_config"),
            ("parseconfigfile", "see ParseConfigFile"),
            ("http server", "the HTTPServer type"),
            ("main.rs", "edit src/main.rs"),
            ("github", "hosted on GitHub"),
            ("sha256", "uses SHA-256"),
            ("oauth", "the OAuth2Client type"),
            ("c++", "written in C++."),
            ("cafe", "the Café module"),
            ("CAFÉ", "the cafe\u{301} module"),
            ("strasse lodz", "Straße in Łódź"),
            ("ΟΔΟΣ", "η οδός"),
            ("привет", "Привет, мир"),
            ("كتب", "كَتَبَ"),
            ("हिन्दी", "यह हिन्दी है"),
            ("用户身份", "系统必须验证用户身份之后才能登录"),
            ("用户", "系统必须验证用户身份之后才能登录"),
            ("猫", "我的猫很好"),
            ("redis", "使用Redis缓存"),
            ("データベース", "ﾃﾞｰﾀﾍﾞｰｽを初期化する"),
            ("데이터", "데이터베이스를 초기화"),
            ("ฐานข้อมูล", "ต้องสำรองฐานข้อมูลก่อน"),
            ("don't", "Don’t do that"),
            ("AND", "this and that"),
            ("=>", "arms use => here"),
        ] {
            assert!(finds(query, document), "{query} should find {document}");
        }
    }

    #[test]
    fn a_query_with_strong_terms_drops_its_weak_ones() {
        assert_eq!(tokenize_query("where is the cache - and why?"), tokenize_query("cache"));
        assert!(!finds("C++", "plan C, or C#"));
        assert_eq!(tokenize_query("用户"), BTreeSet::from(["用户".to_owned()]));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn the_cache_changes_no_term(text in "([a-cC_+字é\u{301}´.] ?\\PC?\\s?){0,30}") {
            let mut tokenizer = CachingTokenizer::default();
            let expected: String = tokenize_document(&text).iter().map(|term| format!("{term} ")).collect();
            prop_assert_eq!(&tokenizer.terms_of(&text), &expected);
            prop_assert_eq!(&tokenizer.terms_of(&text), &expected);
        }

        #[test]
        fn a_document_that_contains_the_query_has_all_its_terms(
            prefix in ".{0,30}",
            query in ".{0,30}",
        ) {
            let document_terms = tokenize_document(&format!("{prefix} {query}"));
            for term in tokenize_query(&query) {
                prop_assert!(document_terms.contains(&term), "{term:?}");
                prop_assert!(!term.is_empty() && !term.contains('\0'));
            }
        }
    }
}
