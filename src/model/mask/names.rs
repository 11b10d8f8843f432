//! Decides from a variable's name whether its value is a secret.
//!
//! A name is converted to `UPPER_SNAKE_CASE` and split at the underscores into parts, which are
//! compared with the word lists below.

use heck::ToShoutySnakeCase;

/// Three-letter fragments, one of which occurs in every secret name. Checking for them first rules
/// out most names cheaply.
const SECRET_FRAGMENTS: [&[u8; 3]; 8] =
    [b"KEY", b"TOK", b"SEC", b"PAS", b"PWD", b"PAT", b"AUT", b"CRE"];
/// Words that indicate a secret when a part ends with them. `PGPASSWORD` matches, and `TOKENIZERS`
/// does not.
const SECRET_SUFFIXES: [&str; 6] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "SSHPASS"];
/// Words that may indicate a secret when a part ends with them, but that also name other things.
const AMBIGUOUS_SUFFIXES: [&str; 6] =
    ["KEY", "KEYS", "CREDS", "CREDENTIAL", "CREDENTIALS", "SECRETS"];
/// Ordinary words that happen to end with `KEY` or `KEYS`. They are ignored.
const ORDINARY_WORDS: [&str; 8] =
    ["MONKEY", "DONKEY", "TURKEY", "HOCKEY", "JOCKEY", "WHISKEY", "HOTKEY", "HOTKEYS"];
/// Words that indicate a secret when they come just before a final `KEY`, as in `API_KEY`.
const SECRET_KEY_KINDS: [&str; 9] =
    ["API", "SECRET", "ACCESS", "PRIVATE", "MASTER", "AUTH", "SIGNING", "ENCRYPTION", "LICENSE"];
/// Words that indicate a secret only as the last of several parts. `PWD` alone is the working
/// directory.
const SECRET_LAST_PARTS: [&str; 2] = ["PASS", "PWD"];
/// Words that may indicate a secret, but only as the last of several parts.
const AMBIGUOUS_LAST_PARTS: [&str; 3] = ["AUTH", "PAT", "TOKENS"];
/// Last parts which show that a variable only describes a secret, as `KEY_VAULT_NAME` does.
const DESCRIPTIVE_LAST_PARTS: [&str; 11] = [
    "NAME",
    "NAMESPACE",
    "PATH",
    "FILE",
    "DIR",
    "TYPE",
    "ENV",
    "REGION",
    "HOST",
    "LENGTH",
    "PREFIX",
];

/// How strongly a name suggests that its value is a secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    /// The name is almost only used for secrets, as `DB_PASSWORD` is.
    Likely,
    /// The name is ambiguous. For example, `STRIPE_KEY` has the same form as `CACHE_KEY`.
    Possible,
}

/// Returns whether a variable with this name is likely to hold a secret, or possibly holds one.
pub fn is_secret_name(name: &str) -> bool {
    certainty(name).is_some()
}

/// Returns how strongly `name` suggests a secret, or `None` if it does not suggest one at all.
pub fn certainty(name: &str) -> Option<Certainty> {
    if !contains_secret_fragment(name) {
        return None;
    }
    let name = name.to_shouty_snake_case();
    // Trailing digits are dropped, so that `OPENAI_KEY2` is treated like `OPENAI_KEY`.
    let parts: Vec<&str> = name
        .split('_')
        .map(|part| part.trim_end_matches(|c: char| c.is_ascii_digit()))
        .filter(|part| !part.is_empty() && !ORDINARY_WORDS.contains(part))
        .collect();
    let last_part = parts.last()?;
    if DESCRIPTIVE_LAST_PARTS.contains(last_part) {
        return None;
    }
    let has_several_parts = parts.len() > 1;

    let ends_with_secret_word = ends_with_any(last_part, &SECRET_SUFFIXES)
        || (has_several_parts && SECRET_LAST_PARTS.contains(last_part));
    // The parts are joined, so that both `API_KEY` and `APIKEY` match.
    let is_secret_kind_of_key = parts
        .concat()
        .strip_suffix("KEY")
        .is_some_and(|before_key| ends_with_any(before_key, &SECRET_KEY_KINDS));
    if ends_with_secret_word || is_secret_kind_of_key {
        return Some(Certainty::Likely);
    }

    let has_suggestive_part = parts.iter().any(|part| {
        ends_with_any(part, &SECRET_SUFFIXES) || ends_with_any(part, &AMBIGUOUS_SUFFIXES)
    });
    let ends_with_ambiguous_word = has_several_parts && AMBIGUOUS_LAST_PARTS.contains(last_part);
    if has_suggestive_part || ends_with_ambiguous_word {
        return Some(Certainty::Possible);
    }
    None
}

/// Returns whether `name` contains one of the [`SECRET_FRAGMENTS`], in any letter case.
fn contains_secret_fragment(name: &str) -> bool {
    name.as_bytes().array_windows().any(|letters: &[u8; 3]| {
        let uppercase = letters.map(|letter| letter.to_ascii_uppercase());
        SECRET_FRAGMENTS.contains(&&uppercase)
    })
}

fn ends_with_any(text: &str, suffixes: &[&str]) -> bool {
    suffixes.iter().any(|suffix| text.ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_names_are_distinguished_from_similar_ordinary_names() {
        let secret_names = "API_KEY DEPLOY_TOKEN PGPASSWORD npm_config__authToken OPENAI_KEY2 \
                            MYSQL_PWD GH_PAT_2 STRIPE_APIKEY SECRET_KEY_BASE TS_AUTHKEY";
        for name in secret_names.split(' ') {
            assert!(is_secret_name(name), "{name}");
        }
        let ordinary_names = "KEYCLOAK_REALM MONKEY TOKENIZERS_PARALLELISM SECRETARY PWD \
                              GIT_AUTHOR_NAME KEY_VAULT_NAME SSH_KEY_PATH XKB_KEYMAP \
                              SECRET_NAMESPACE";
        for name in ordinary_names.split(' ') {
            assert!(!is_secret_name(name), "{name}");
        }
    }
}
