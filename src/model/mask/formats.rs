//! Recognizes secrets by their format. This catches the secrets that are not in any known
//! environment variable.
//!
//! A match never contains a space or a character that a shell would interpret. Masking a match in
//! an approval request therefore cannot hide a command from the user.

use std::ops::Range;

use super::{
    MIN_KEY_RUN_BYTES, MIN_SECRET_BYTES, is_placeholder_value, offsets_of, strip_escape_letter,
};

/// The well-known key formats. Each entry has the key's prefix, the minimum number of characters
/// after the prefix, and the name to show in place of the key. The first entry that matches wins.
const KEY_FORMATS: [(&str, usize, &str); 29] = [
    ("sk-ant-", 20, "ANTHROPIC_KEY"),
    ("sk-", 20, "API_KEY"),
    ("xai-", 32, "XAI_KEY"),
    ("gsk_", 32, "GROQ_KEY"),
    ("AIza", 30, "GOOGLE_KEY"),
    ("ya29.", 30, "GOOGLE_TOKEN"),
    ("AKIA", 16, "AWS_KEY_ID"),
    ("ASIA", 16, "AWS_KEY_ID"),
    ("ghp_", 20, "GITHUB_TOKEN"),
    ("gho_", 20, "GITHUB_TOKEN"),
    ("ghu_", 20, "GITHUB_TOKEN"),
    ("ghs_", 20, "GITHUB_TOKEN"),
    ("ghr_", 20, "GITHUB_TOKEN"),
    ("github_pat_", 20, "GITHUB_TOKEN"),
    ("glpat-", 20, "GITLAB_TOKEN"),
    ("xoxb-", 20, "SLACK_TOKEN"),
    ("xoxp-", 20, "SLACK_TOKEN"),
    ("xapp-", 20, "SLACK_TOKEN"),
    ("sk_live_", 16, "STRIPE_KEY"),
    ("sk_test_", 16, "STRIPE_KEY"),
    ("rk_live_", 16, "STRIPE_KEY"),
    ("whsec_", 24, "WEBHOOK_SECRET"),
    ("npm_", 32, "NPM_TOKEN"),
    ("pypi-", 50, "PYPI_TOKEN"),
    ("hf_", 30, "HUGGING_FACE_TOKEN"),
    ("SG.", 40, "SENDGRID_KEY"),
    ("dop_v1_", 32, "DIGITALOCEAN_TOKEN"),
    ("cyb_", 32, "CYBORGY_TOKEN"),
    ("eyJ", 40, "JWT"),
];
/// The length of the shortest key in [`KEY_FORMATS`], including its prefix.
const MIN_KEY_BYTES: usize = 20;

/// The text between a URL's scheme and its authority.
const SCHEME_SEPARATOR: &str = "://";
/// The word `Bearer ` without its first letter, so that `bearer ` matches too.
const BEARER_SUFFIX: &str = "earer ";
const PEM_BEGIN: &str = "-----BEGIN";
/// The text in the label of a PEM block that marks it as a private key.
const PEM_PRIVATE_KEY_LABEL: &str = "PRIVATE KEY";
const PEM_END: &str = "-----END";
/// The minimum length of a run of base64 that is masked inside a private key's PEM block.
const MIN_PEM_LINE_BYTES: usize = 20;
/// The assumed maximum length of a key, and of a private key's PEM block.
const MAX_SECRET_BYTES: usize = 8 << 10;

/// How far after a program's name its password is looked for.
const MAX_COMMAND_BYTES: usize = 512;
/// The programs that take a password as an argument. Each has its option, and whether a user's name
/// and a `:` come before the password.
const PASSWORD_OPTIONS: [(&str, &str, bool); 4] = [
    ("curl ", " -u ", true),
    ("curl ", " --user ", true),
    ("mysql", " -p", false),
    ("mariadb", " -p", false),
];

/// Returns the range of each secret in `text`, with the name to show for it. Ranges may overlap.
pub fn find(text: &str) -> Vec<(Range<usize>, &str)> {
    // If two matches have the same range, the first one's name is shown. Keys come first, because a
    // name such as `GITHUB_TOKEN` says more than `URL_PASSWORD` or `BEARER_TOKEN`.
    let mut matches = find_private_key_lines(text);
    for run in find_runs(text, MIN_KEY_BYTES, is_key_char) {
        matches.extend(match_prefixed_key(text, run));
    }
    matches.extend(find_passwords_in_commands(text));
    for offset in offsets_of(SCHEME_SEPARATOR, text) {
        if let Some(password) = match_url_password(text, offset + SCHEME_SEPARATOR.len()) {
            matches.push(password);
        }
    }
    for offset in offsets_of(BEARER_SUFFIX, text) {
        if let Some(token) = match_bearer_token(text, offset + BEARER_SUFFIX.len()) {
            matches.push(token);
        }
    }
    matches
}

/// Returns the start of the suffix of `text` that more text could turn into a secret, or the length
/// of `text` if there is no such suffix.
pub fn partial_match_start(text: &str) -> usize {
    let tail_start = text.ceil_char_boundary(text.len().saturating_sub(MAX_SECRET_BYTES));
    let tail = &text[tail_start..];
    if let Some(block_start) = tail.rfind(PEM_BEGIN)
        && !tail[block_start..].contains(PEM_END)
    {
        return tail_start + block_start;
    }

    let before_last_word = tail.trim_end_matches(|c: char| c.is_ascii_graphic());
    let last_word = &tail[before_last_word.len()..];
    let is_bearer_token = before_last_word.ends_with(BEARER_SUFFIX);
    let is_url = last_word.contains(SCHEME_SEPARATOR);
    if ends_with_partial_key(last_word) || is_bearer_token || is_url {
        return text.len() - last_word.len();
    }
    text.len()
}

/// Returns whether `word` ends with what could be the start of a known key or of a PEM block.
fn ends_with_partial_key(word: &str) -> bool {
    let before_token = word.trim_end_matches(is_key_char);
    let token = strip_escape_letter(before_token, &word[before_token.len()..]);
    if token.is_empty() {
        return false;
    }
    let may_have_prefix = |prefix: &str| prefix.starts_with(token) || token.starts_with(prefix);
    may_have_prefix(PEM_BEGIN) || KEY_FORMATS.iter().any(|(prefix, ..)| may_have_prefix(prefix))
}

/// Matches the token of an `Authorization: Bearer` header. The token begins at `start`.
fn match_bearer_token(text: &str, start: usize) -> Option<(Range<usize>, &str)> {
    let is_token_char = |c: char| is_key_char(c) || "+/=".contains(c);
    let token = text[start..].split(|c| !is_token_char(c)).next()?;
    // A full stop after the token belongs to the sentence.
    let token = token.trim_end_matches('.');
    let is_secret =
        token.len() >= MIN_KEY_RUN_BYTES && token.contains(|c: char| c.is_ascii_digit());
    is_secret.then_some((start..start + token.len(), "BEARER_TOKEN"))
}

/// Matches the password of a URL whose authority (`user:password@host`) begins at `start`.
fn match_url_password(text: &str, start: usize) -> Option<(Range<usize>, &str)> {
    let is_authority_char = |c: char| c.is_ascii_alphanumeric() || "_-+=.:@%^!~".contains(c);
    let authority = text[start..].split(|c| !is_authority_char(c)).next()?;
    let (login, _host) = authority.rsplit_once('@')?;
    let (user, password) = login.split_once(':')?;
    // A local database's password is often the same as its user name, which is not a secret.
    if password.len() < MIN_SECRET_BYTES || password == user || is_placeholder_value(password) {
        return None;
    }
    let password_start = start + user.len() + 1;
    Some((password_start..password_start + password.len(), "URL_PASSWORD"))
}

/// Matches one of the [`KEY_FORMATS`] against `run`, which is a range of key characters in `text`.
fn match_prefixed_key(text: &str, run: Range<usize>) -> Option<(Range<usize>, &str)> {
    let token = strip_escape_letter(&text[..run.start], &text[run.clone()]);
    // A diff puts a hyphen before a removed line, and a sentence puts a full stop after a key.
    let token = token.trim_start_matches('-');
    let start = run.end - token.len();
    let token = token.trim_end_matches('.');

    let (_, _, name) = KEY_FORMATS.iter().find(|(prefix, min_length, _)| {
        token.strip_prefix(prefix).is_some_and(|rest| rest.len() >= *min_length)
    })?;
    let has_long_part = token.split(['-', '_', '.']).any(|part| part.len() >= MIN_KEY_RUN_BYTES);
    has_long_part.then_some((start..start + token.len(), *name))
}

/// Finds the lines of base64 in the PEM blocks that hold a private key.
fn find_private_key_lines(text: &str) -> Vec<(Range<usize>, &'static str)> {
    let mut lines = Vec::new();
    if !text.contains(PEM_BEGIN) {
        return lines;
    }
    let mut block_start = 0;
    for (index, block) in text.split(PEM_BEGIN).enumerate() {
        let label = block.split('-').next().unwrap_or_default();
        // The piece at index 0 is the text before the first block.
        if index > 0 && label.contains(PEM_PRIVATE_KEY_LABEL) {
            let body = block.split(PEM_END).next().unwrap_or_default();
            let body = &body[..body.floor_char_boundary(MAX_SECRET_BYTES)];
            for run in find_runs(body, MIN_PEM_LINE_BYTES, is_base64_char) {
                lines.push((block_start + run.start..block_start + run.end, "PRIVATE_KEY"));
            }
        }
        block_start += block.len() + PEM_BEGIN.len();
    }
    lines
}

/// Returns the range of each maximal run of characters in `text` that `is_member` accepts, if it has
/// at least `min_bytes`.
///
/// The text is scanned byte by byte, so `is_member` must accept only ASCII characters.
fn find_runs(
    text: &str,
    min_bytes: usize,
    is_member: impl Fn(char) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    let bytes = text.as_bytes();
    let is_gap = move |byte: &u8| !is_member(char::from(*byte));
    let mut start = 0;
    std::iter::from_fn(move || {
        // Looking for a gap from the far end passes over most bytes of ordinary text.
        while let Some(gap) = bytes.get(start..start + min_bytes)?.iter().rposition(&is_gap) {
            start += gap + 1;
        }
        let length = bytes[start..].iter().take_while(|byte| !is_gap(byte)).count();
        let run = start..start + length;
        start = run.end;
        Some(run)
    })
}

/// Returns whether `c` can be part of a key in one of the [`KEY_FORMATS`].
fn is_key_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn is_base64_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "+/=".contains(c)
}

/// Returns the range of each password in a command such as `curl -u NAME:…` or `mysql -p…`.
fn find_passwords_in_commands(text: &str) -> Vec<(Range<usize>, &str)> {
    let mut matches = Vec::new();
    for (program, option, has_user) in PASSWORD_OPTIONS {
        for start in offsets_of(program, text) {
            let command = &text[start..text.floor_char_boundary(start + MAX_COMMAND_BYTES)];
            let command = command.split(['\n', ';', '|', '&']).next().unwrap_or_default();
            let Some((_, rest)) = command.split_once(option) else { continue };
            let mut rest = rest.trim_start_matches(['\'', '"']);
            if has_user {
                rest = rest
                    .split_once(':')
                    .filter(|(user, _)| !user.contains(' '))
                    .map_or("", |(_, rest)| rest);
            }
            let is_password_char = |c: char| c.is_ascii_alphanumeric() || "_-.+/=@%^,".contains(c);
            let password = rest.split(|c| !is_password_char(c)).next().unwrap_or_default();
            if password.len() >= MIN_SECRET_BYTES && !is_placeholder_value(password) {
                let offset = start + command.len() - rest.len();
                matches.push((offset..offset + password.len(), "PASSWORD"));
            }
        }
    }
    matches
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn every_long_run_is_found_whole(text in "[aaab é]{0,60}", min_bytes in 1..6usize) {
            let found: Vec<_> = find_runs(&text, min_bytes, is_key_char).map(|run| &text[run]).collect();
            let runs = text.split(|c| !is_key_char(c));
            let expected: Vec<_> = runs.filter(|run| run.len() >= min_bytes).collect();
            prop_assert_eq!(found, expected);
        }
    }
}
