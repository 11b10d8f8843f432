//! Decides from a variable's name whether its value is a secret.

use heck::ToShoutySnakeCase;

/// These count only as a whole part of a name, so `KEYCLOAK_REALM` holds no secret.
const SECRET_PARTS: [&str; 3] = ["KEY", "KEYS", "CREDS"];
/// These also count at the end of a part, as in `PGPASSWORD`.
const SECRET_ENDINGS: [&str; 13] = [
    "TOKEN",
    "SECRET",
    "SECRETS",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "CREDENTIAL",
    "CREDENTIALS",
    "APIKEY",
    "ACCESSKEY",
    "SECRETKEY",
    "PRIVATEKEY",
    "SSHPASS",
];
/// These count only as the last of several parts. `PWD` alone is the current folder.
const SECRET_LAST_PARTS: [&str; 5] = ["AUTH", "PASS", "PAT", "PWD", "TOKENS"];
/// A name that ends in one of these describes a secret, as `KEY_VAULT_NAME` does, and holds none.
const DESCRIPTIVE_LAST_PARTS: [&str; 6] = ["NAME", "PATH", "FILE", "DIR", "TYPE", "ENV"];

pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_shouty_snake_case();
    let parts: Vec<&str> = name
        .split('_')
        .map(|part| part.trim_end_matches(|c: char| c.is_ascii_digit()))
        .filter(|part| !part.is_empty())
        .collect();
    let Some(last) = parts.last() else { return false };
    if DESCRIPTIVE_LAST_PARTS.contains(last) {
        return false;
    }
    if parts.len() > 1 && SECRET_LAST_PARTS.contains(last) {
        return true;
    }
    parts.iter().any(|part| {
        SECRET_PARTS.contains(part) || SECRET_ENDINGS.iter().any(|ending| part.ends_with(ending))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_parts_of_a_name_count() {
        let secret = "API_KEY DEPLOY_TOKEN PGPASSWORD npm_config__authToken OPENAI_KEY2 MYSQL_PWD \
                      GH_PAT_2 STRIPE_APIKEY SECRET_KEY_BASE";
        for name in secret.split(' ') {
            assert!(is_secret_name(name), "{name}");
        }
        let plain = "KEYCLOAK_REALM MONKEY TOKENIZERS_PARALLELISM SECRETARY PWD GIT_AUTHOR_NAME \
                     KEY_VAULT_NAME SSH_KEY_PATH XKB_KEYMAP";
        for name in plain.split(' ') {
            assert!(!is_secret_name(name), "{name}");
        }
    }
}
