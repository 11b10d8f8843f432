//! Decides from a variable's name whether its value is a secret.

use heck::ToShoutySnakeCase;

/// Every secret's name holds one of these, so most names need no closer look.
const STEMS: [&[u8; 3]; 8] = [b"KEY", b"TOK", b"SEC", b"PAS", b"PWD", b"PAT", b"AUT", b"CRE"];
/// These count at the end of a part, as in `PGPASSWORD`, and so `TOKENIZERS` does not.
const SECRET_ENDINGS: [&str; 6] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "SSHPASS"];
/// These count in the same way, but also name much that is no secret.
const VAGUE_ENDINGS: [&str; 6] = ["KEY", "KEYS", "CREDS", "CREDENTIAL", "CREDENTIALS", "SECRETS"];
const ORDINARY_WORDS: [&str; 8] =
    ["MONKEY", "DONKEY", "TURKEY", "HOCKEY", "JOCKEY", "WHISKEY", "HOTKEY", "HOTKEYS"];
/// A key of one of these kinds is a secret.
const KINDS_OF_KEY: [&str; 9] =
    ["API", "SECRET", "ACCESS", "PRIVATE", "MASTER", "AUTH", "SIGNING", "ENCRYPTION", "LICENSE"];
/// These count only as the last of several parts. `PWD` alone is the current folder.
const SECRET_LAST_PARTS: [&str; 2] = ["PASS", "PWD"];
const VAGUE_LAST_PARTS: [&str; 3] = ["AUTH", "PAT", "TOKENS"];
/// A name that ends in one of these describes a secret, as `KEY_VAULT_NAME` does, and holds none.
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    /// As for `DB_PASSWORD`.
    Likely,
    /// As for `STRIPE_KEY`, which has the same form as `CACHE_KEY`.
    Possible,
}

pub fn is_secret_name(name: &str) -> bool {
    certainty(name).is_some()
}

/// Returns how sure it is that a variable of this name holds a secret, or `None` if it holds none.
pub fn certainty(name: &str) -> Option<Certainty> {
    let is_stem =
        |letters: &[u8; 3]| STEMS.contains(&&letters.map(|letter| letter.to_ascii_uppercase()));
    if !name.as_bytes().array_windows().any(is_stem) {
        return None;
    }
    let name = name.to_shouty_snake_case();
    let parts: Vec<&str> = name
        .split('_')
        .map(|part| part.trim_end_matches(|c: char| c.is_ascii_digit()))
        .filter(|part| !part.is_empty() && !ORDINARY_WORDS.contains(part))
        .collect();
    let last = parts.last().filter(|last| !DESCRIPTIVE_LAST_PARTS.contains(last))?;
    let ends_in = |part: &str, endings: &[&str]| endings.iter().any(|end| part.ends_with(end));
    let is_last_of_several = |words: &[&str]| parts.len() > 1 && words.contains(last);
    let is_secret_key =
        parts.concat().strip_suffix("KEY").is_some_and(|kind| ends_in(kind, &KINDS_OF_KEY));

    if ends_in(last, &SECRET_ENDINGS) || is_last_of_several(&SECRET_LAST_PARTS) || is_secret_key {
        return Some(Certainty::Likely);
    }
    let has_secret_part =
        parts.iter().any(|part| ends_in(part, &SECRET_ENDINGS) || ends_in(part, &VAGUE_ENDINGS));
    (has_secret_part || is_last_of_several(&VAGUE_LAST_PARTS)).then_some(Certainty::Possible)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_parts_of_a_name_count() {
        let secret = "API_KEY DEPLOY_TOKEN PGPASSWORD npm_config__authToken OPENAI_KEY2 MYSQL_PWD \
                      GH_PAT_2 STRIPE_APIKEY SECRET_KEY_BASE TS_AUTHKEY";
        for name in secret.split(' ') {
            assert!(is_secret_name(name), "{name}");
        }
        let plain = "KEYCLOAK_REALM MONKEY TOKENIZERS_PARALLELISM SECRETARY PWD GIT_AUTHOR_NAME \
                     KEY_VAULT_NAME SSH_KEY_PATH XKB_KEYMAP SECRET_NAMESPACE";
        for name in plain.split(' ') {
            assert!(!is_secret_name(name), "{name}");
        }
    }
}
