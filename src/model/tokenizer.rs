//! Turns text into search terms.
//!
//! The store keeps these terms, so a change to them needs a migration that indexes again.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use heck::ToSnakeCase;
use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;
use unicode_script::{Script, UnicodeScript};

/// Longer terms are hashes and encoded data, which their start identifies well enough.
const MAX_TERM_CHARS: usize = 48;

/// English function words, and the ends of contractions.
static STOP_WORDS: LazyLock<BTreeSet<&str>> =
    LazyLock::new(|| include_str!("stop_words.txt").split_whitespace().collect());

/// Every term of a document, with repeats.
pub fn tokenize_document(text: &str) -> Vec<String> {
    split(text).into_iter().map(|term| term.text).collect()
}

/// The terms that tell most about a query. Weak ones count only when it has no others.
pub fn tokenize_query(text: &str) -> BTreeSet<String> {
    let (weak, strong): (Vec<_>, Vec<_>) = split(text).into_iter().partition(|term| term.weak);
    if strong.is_empty() { weak } else { strong }.into_iter().map(|term| term.text).collect()
}

struct Term {
    text: String,
    /// A stop word, bare punctuation, or one character of a longer unspaced phrase.
    weak: bool,
}

impl Term {
    fn new(text: &str, weak: bool) -> Self {
        Self { text: text.chars().take(MAX_TERM_CHARS).collect(), weak }
    }

    fn stemmed(word: &str) -> Self {
        let word: String = word.chars().take(MAX_TERM_CHARS).collect();
        let weak = STOP_WORDS.contains(&*word);
        Self::new(&Stemmer::create(Algorithm::English).stem(&word), weak)
    }
}

fn split(text: &str) -> Vec<Term> {
    let mut terms = Vec::new();
    let text = without_accents(text);
    for chunk in text.split(|c: char| c.is_whitespace() || c.is_control() || "'’".contains(c)) {
        let chars: Vec<char> = chunk.chars().collect();
        if !chars.is_empty() && !chars.iter().any(|c| c.is_alphanumeric()) {
            terms.push(Term::new(chunk, true));
            continue;
        }
        for run in chars.chunk_by(|a, b| is_unspaced_script(*a) == is_unspaced_script(*b)) {
            if run.iter().copied().any(is_unspaced_script) {
                push_characters(run, &mut terms);
            } else {
                push_words(&String::from_iter(run), &mut terms);
            }
        }
    }
    terms
}

/// Without spaces there are no words to find, so each character and each pair is a term.
fn push_characters(run: &[char], terms: &mut Vec<Term>) {
    terms.extend(run.iter().map(|c| Term::new(&c.to_string(), run.len() > 1)));
    terms.extend(run.windows(2).map(|pair| Term::new(&String::from_iter(pair), false)));
}

/// Gives the parts of an identifier or path, and joins neighbours so that an exact match ranks
/// first: `parse_config`, `ParseConfig` and `parse-config` all give `parse config parseconfig`.
fn push_words(run: &str, terms: &mut Vec<Term>) {
    let mut parts = Vec::new();
    for identifier in
        run.split(|c: char| !(c.is_alphanumeric() || c == '_' || is_combining_mark(c)))
    {
        let first = parts.len();
        let snake = identifier.to_snake_case();
        parts.extend(
            snake
                .split('_')
                .flat_map(word_and_number)
                .filter(|part| !part.is_empty())
                .map(plain_letters),
        );
        if parts.len() - first > 2 {
            terms.push(Term::stemmed(&parts[first..].concat()));
        }
    }
    // `C++` and `C#` are not `C`.
    let symbols = run.split(|c: char| !(c.is_alphanumeric() || "+#".contains(c)));
    let symbols =
        symbols.filter(|word| word.starts_with(char::is_alphabetic) && word.ends_with(['+', '#']));
    terms.extend(symbols.map(|word| Term::new(&word.to_lowercase(), false)));
    terms.extend(parts.iter().map(|part| Term::stemmed(part)));
    terms.extend(parts.windows(2).map(|pair| Term::stemmed(&pair.concat())));
}

/// Splits `oauth2` and `sha256`, but not a hash or `s3`.
fn word_and_number(part: &str) -> [&str; 2] {
    let word = part.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_word = word.len() > 1 && word.chars().all(char::is_alphabetic);
    part.split_at(if is_word { word.len() } else { part.len() }).into()
}

pub fn is_unspaced_script(c: char) -> bool {
    use Script::{Han, Hangul, Hiragana, Katakana, Khmer, Lao, Myanmar, Thai, Tibetan};
    // Korean has spaces, but joins particles to its words. `ー` belongs to both kana scripts.
    !c.is_ascii()
        && (c == 'ー'
            || matches!(
                c.script(),
                Han | Hiragana | Katakana | Hangul | Thai | Lao | Khmer | Myanmar | Tibetan
            ))
}

/// Drops the marks that people leave out when they type: European accents, and Hebrew and Arabic
/// vowel points. The marks of other scripts tell words apart, so they stay.
fn without_accents(text: &str) -> String {
    let is_optional = |c: char| {
        is_combining_mark(c) && matches!(c, '\u{300}'..='\u{36f}' | '\u{591}'..='\u{6ff}')
    };
    text.nfkd().filter(|c| !is_optional(*c)).nfc().collect()
}

/// Spells out the lower-case letters that Unicode does not decompose.
fn plain_letters(word: &str) -> String {
    let mut plain = String::with_capacity(word.len());
    for c in word.chars() {
        match c {
            'ß' => plain.push_str("ss"),
            'æ' => plain.push_str("ae"),
            'œ' => plain.push_str("oe"),
            'ø' => plain.push('o'),
            'ł' => plain.push('l'),
            'đ' => plain.push('d'),
            'ı' => plain.push('i'),
            'ς' => plain.push('σ'),
            _ => plain.push(c),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn finds(query: &str, document: &str) -> bool {
        let (wanted, held) = (tokenize_query(query), tokenize_document(document));
        !wanted.is_empty() && wanted.iter().all(|term| held.contains(term))
    }

    #[test]
    fn queries_find_their_other_spellings() {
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
    fn weak_terms_give_way_to_strong_ones() {
        assert_eq!(tokenize_query("where is the cache - and why?"), tokenize_query("cache"));
        assert!(!finds("C++", "plan C, or C#"));
        assert_eq!(tokenize_query("用户"), BTreeSet::from(["用户".to_owned()]));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_text_holds_every_term_of_its_own_query(before in ".{0,30}", query in ".{0,30}") {
            let held = tokenize_document(&format!("{before} {query}"));
            for term in tokenize_query(&query) {
                prop_assert!(held.contains(&term), "{term:?}");
                prop_assert!(!term.is_empty() && !term.contains('\0'));
            }
        }
    }
}
