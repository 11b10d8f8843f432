//! Tells which parts of a text have to be matched by their letters, as a sentence model that has
//! learned English prose knows little of them.

use std::collections::BTreeSet;

use unicode_script::{Script, UnicodeScript};

/// The length from which a word in capitals counts as a code, such as `ENOENT`, and not as an
/// abbreviation, such as `PDF`.
const MIN_CAPITAL_CODE_CHARS: usize = 5;
/// The number of digits from which a term such as `e4012` counts as a code.
const MIN_CODE_DIGITS: usize = 3;

/// Returns the words of `text` that are identifiers, paths, options or error codes.
pub fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    let is_one_word = text.split_whitespace().nth(1).is_none();
    text.split_whitespace().filter_map(move |chunk| {
        let word = chunk.trim_matches(|c: char| !c.is_alphanumeric());
        let is_option = chunk.starts_with("--") && !word.is_empty();
        let is_exact_query = is_one_word && word.contains(['-', '.']);
        (is_option || is_exact_query || is_identifier(word)).then_some(word)
    })
}

fn is_identifier(word: &str) -> bool {
    // A short version, such as `22.04`, mostly says where a problem is, and not what it is.
    if word.matches('.').count() == 1 && !word.contains(char::is_alphabetic) {
        return false;
    }
    // One hyphen is common in prose.
    let is_kebab_case = word.matches('-').count() > 1;
    let has_digits = word.len() > 2 && word.contains(|c: char| c.is_ascii_digit());
    let is_joined = word.len() > 3 && (word.contains(['_', '/', '.']) || word.contains("::"));
    let is_camel_case = word
        .as_bytes()
        .windows(2)
        .any(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let is_capital_code =
        word.len() >= MIN_CAPITAL_CODE_CHARS && word.bytes().all(|byte| byte.is_ascii_uppercase());
    has_digits || is_joined || is_kebab_case || is_camel_case || is_capital_code
}

/// Returns whether `terms` have a code of the same kind as one in `wanted_terms`, but not that one, as
/// with `e4012` and `e5000`. A sentence model takes two such codes for nearly the same.
pub fn has_another_code<'a>(
    wanted_terms: impl IntoIterator<Item = &'a str>,
    terms: &BTreeSet<&str>,
) -> bool {
    let missing = wanted_terms.into_iter().filter(|term| !terms.contains(term));
    missing.filter_map(code_kind).any(|kind| terms.iter().any(|term| code_kind(term) == Some(kind)))
}

/// Returns the letters with which a code starts, such as `cve` for `cve202144228`.
fn code_kind(term: &str) -> Option<&str> {
    let letters = term.trim_end_matches(|c: char| c.is_ascii_digit());
    (!letters.is_empty() && term.len() - letters.len() >= MIN_CODE_DIGITS).then_some(letters)
}

/// Returns whether `text` has a letter that is not Latin.
pub fn has_other_script(text: &str) -> bool {
    let is_other =
        |c: char| c.is_alphabetic() && !matches!(c.script(), Script::Latin | Script::Common);
    !text.is_ascii() && text.contains(is_other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_are_told_from_prose() {
        let text = "Why does parseConfig() in src/main.rs give E0502, ENOENT or 404 with --force, e.g. on 22.04 with 2 PDF files?";
        assert_eq!(
            Vec::from_iter(identifiers(text)),
            ["parseConfig", "src/main.rs", "E0502", "ENOENT", "404", "force"]
        );
        let text = "a read-only x-trace-key for 10.2.0.17";
        assert_eq!(Vec::from_iter(identifiers(text)), ["x-trace-key", "10.2.0.17"]);
        assert_eq!(Vec::from_iter(identifiers(" read-only ")), ["read-only"]);
        assert!(has_other_script("redis 缓存") && !has_other_script("Straße — café 🎉"));
    }
}
