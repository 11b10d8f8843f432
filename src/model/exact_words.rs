//! Tells which parts of a text have to be matched by their letters, as a sentence model that has
//! learned English prose knows little of them.

use unicode_script::{Script, UnicodeScript};

/// The length from which a word in capitals counts as a code, such as `ENOENT`, and not as an
/// abbreviation, such as `PDF`.
const MIN_CAPITAL_CODE_CHARS: usize = 5;

/// Returns the words of `text` that are identifiers, paths, options or error codes.
pub fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split_whitespace().filter_map(|chunk| {
        let word = chunk.trim_matches(|c: char| !c.is_alphanumeric());
        let is_option = chunk.starts_with("--") && !word.is_empty();
        (is_option || is_identifier(word)).then_some(word)
    })
}

fn is_identifier(word: &str) -> bool {
    // A version, such as `22.04`, mostly says where a problem is, and not what it is.
    if word.contains('.') && !word.contains(char::is_alphabetic) {
        return false;
    }
    let has_digits = word.len() > 2 && word.contains(|c: char| c.is_ascii_digit());
    let is_joined = word.len() > 3 && (word.contains(['_', '/', '.']) || word.contains("::"));
    let is_camel_case = word
        .as_bytes()
        .windows(2)
        .any(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let is_capital_code =
        word.len() >= MIN_CAPITAL_CODE_CHARS && word.bytes().all(|byte| byte.is_ascii_uppercase());
    has_digits || is_joined || is_camel_case || is_capital_code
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
        assert!(has_other_script("redis 缓存") && !has_other_script("Straße — café 🎉"));
    }
}
