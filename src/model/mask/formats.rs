//! Recognises secrets by their form, for those that no variable of ours holds.
//!
//! A match never holds a space or a character that a shell acts on. So what is hidden in a request
//! for approval cannot be a command.

use std::ops::Range;

use super::{KEY_RUN, MIN_SECRET_BYTES, is_stock_value, without_escape};

/// Each has a key's prefix, the fewest characters that follow it, and the name to show for it.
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
const SHORTEST_KEY_BYTES: usize = 20;

/// The scheme's name, whose first letter may have either case.
const BEARER: &str = "earer ";
const PEM_BEGIN: &str = "-----BEGIN";
const PEM_PRIVATE: &str = "PRIVATE KEY";
const PEM_END: &str = "-----END";
const PEM_LINE_BYTES: usize = 20;
/// No key, and no private key's block, is longer than this.
const MAX_SECRET_BYTES: usize = 8 << 10;

/// Returns where each secret is in `text`, with the name to show for it. Ranges may overlap.
pub fn find(text: &str) -> Vec<(Range<usize>, &str)> {
    // Of two equal matches the first gives the name, and a key's own says more than where it stands.
    let mut found = private_key_lines(text);
    let long_runs = runs(text, is_key_char).filter(|run| run.len() >= SHORTEST_KEY_BYTES);
    found.extend(long_runs.filter_map(|run| prefixed_key(text, run)));
    found.extend(text.match_indices("://").filter_map(|(at, _)| url_password(text, at + 3)));
    found.extend(text.match_indices(BEARER).filter_map(|(at, _)| bearer(text, at + BEARER.len())));
    found
}

/// Returns where the end of `text` starts that more text could turn into a secret.
pub fn partial_match_start(text: &str) -> usize {
    let earliest = text.ceil_char_boundary(text.len().saturating_sub(MAX_SECRET_BYTES));
    let tail = &text[earliest..];
    if let Some(begin) = tail.rfind(PEM_BEGIN).filter(|begin| !tail[*begin..].contains(PEM_END)) {
        return earliest + begin;
    }
    let word = &tail[tail.trim_end_matches(|c: char| c.is_ascii_graphic()).len()..];
    let before_token = word.trim_end_matches(is_key_char);
    let token = without_escape(before_token, &word[before_token.len()..]);
    let may_be_key = |prefix: &str| prefix.starts_with(token) || token.starts_with(prefix);
    let is_open =
        may_be_key(PEM_BEGIN) || KEY_FORMATS.iter().any(|(prefix, ..)| may_be_key(prefix));
    let is_bearer = tail[..tail.len() - word.len()].ends_with(BEARER);
    let is_url = word.contains("://");
    if (is_open && !token.is_empty()) || is_bearer || is_url {
        text.len() - word.len()
    } else {
        text.len()
    }
}

/// Recognises the token of an `Authorization` header, which begins at `start`.
fn bearer(text: &str, start: usize) -> Option<(Range<usize>, &str)> {
    let token = text[start..]
        .split(|c| !is_key_char(c) && !"+/=".contains(c))
        .next()?
        .trim_end_matches('.');
    let is_secret = token.len() >= KEY_RUN && token.contains(|c: char| c.is_ascii_digit());
    is_secret.then_some((start..start + token.len(), "BEARER_TOKEN"))
}

/// Recognises the password of a URL whose authority begins at `start`.
fn url_password(text: &str, start: usize) -> Option<(Range<usize>, &str)> {
    let is_authority_char = |c: char| c.is_ascii_alphanumeric() || "_-+=.:@%^!~".contains(c);
    let authority = text[start..].split(|c| !is_authority_char(c)).next()?;
    let (login, _) = authority.rsplit_once('@')?;
    let (user, password) = login.split_once(':')?;
    // A local database's password is often its user's name, which is no secret.
    let is_secret =
        password.len() >= MIN_SECRET_BYTES && password != user && !is_stock_value(password);
    is_secret.then_some((start + user.len() + 1..start + login.len(), "URL_PASSWORD"))
}

fn prefixed_key(text: &str, run: Range<usize>) -> Option<(Range<usize>, &str)> {
    // A diff puts a hyphen before a line, and a sentence puts a full stop after it.
    let token = without_escape(&text[..run.start], &text[run.clone()]).trim_start_matches('-');
    let start = run.end - token.len();
    let token = token.trim_end_matches('.');
    let (_, _, name) = KEY_FORMATS.iter().find(|(prefix, length, _)| {
        token.strip_prefix(prefix).is_some_and(|rest| rest.len() >= *length)
    })?;
    let is_random = token.split(['-', '_', '.']).any(|part| part.len() >= KEY_RUN);
    is_random.then_some((start..start + token.len(), *name))
}

/// Finds the lines of base64 in PEM blocks that hold a private key.
fn private_key_lines(text: &str) -> Vec<(Range<usize>, &'static str)> {
    let mut lines = Vec::new();
    let mut start = 0;
    for (index, block) in text.split(PEM_BEGIN).enumerate() {
        let title = block.split('-').next().unwrap_or_default();
        if index > 0 && title.contains(PEM_PRIVATE) {
            let body = block.split(PEM_END).next().unwrap_or_default();
            let body = &body[..body.floor_char_boundary(MAX_SECRET_BYTES)];
            let base64 = runs(body, |c| c.is_ascii_alphanumeric() || "+/=".contains(c));
            let long = base64.filter(|run| run.len() >= PEM_LINE_BYTES);
            lines.extend(long.map(|run| (start + run.start..start + run.end, "PRIVATE_KEY")));
        }
        start += block.len() + PEM_BEGIN.len();
    }
    lines
}

/// Returns the longest stretches of `text` whose characters all pass `is_member`, which takes only ASCII.
fn runs(text: &str, is_member: impl Fn(char) -> bool) -> impl Iterator<Item = Range<usize>> {
    let bytes = text.as_bytes();
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + bytes[end..].iter().position(|byte| is_member(char::from(*byte)))?;
        let length = bytes[start..].iter().take_while(|byte| is_member(char::from(**byte))).count();
        end = start + length;
        Some(start..end)
    })
}

fn is_key_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}
