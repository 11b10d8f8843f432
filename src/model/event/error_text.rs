//! Recognizes a usage limit or a missing login in an error that an agent reports only as text.
//!
//! A false match would switch agents or make a run wait for no reason. So only two things match: a
//! number in the position of an HTTP status, and a whole phrase that model vendors use. Everything
//! else is an ordinary failure.

/// The words that introduce an HTTP status. A number counts as a status only after one of these, or
/// at the start of the text.
const WORDS_BEFORE_STATUS: [&str; 8] =
    ["http", "status", "statuscode", "code", "error", "answered", "returned", "failed"];
/// The words that show that the number before them is a count, and not an HTTP status.
const UNIT_WORDS: [&str; 7] = ["files", "lines", "bytes", "tests", "items", "tokens", "ms"];

const USAGE_LIMIT_STATUSES: [&str; 2] = ["402", "429"];
const USAGE_LIMIT_PHRASES: [&str; 21] = [
    "rate limit hit",
    "rate limit of",
    "hit your limit",
    "monthly quota",
    "daily quota",
    "usage limit",
    "rate limit error",
    "rate limit exceeded",
    "rate limit reached",
    "rate limited",
    "hit a rate limit",
    "too many requests",
    "quota exceeded",
    "quota exhausted",
    "exceeded your current quota",
    "exhausted your",
    "insufficient quota",
    "out of quota",
    "no quota",
    "credit balance",
    "resource exhausted",
];

const SIGN_IN_STATUSES: [&str; 1] = ["401"];
const SIGN_IN_PHRASES: [&str; 23] = [
    "token has expired",
    "signing in again",
    "missing credentials",
    "invalid bearer token",
    "unauthorized",
    "unauthenticated",
    "not authenticated",
    "authentication required",
    "authentication failed",
    "authentication error",
    "invalid api key",
    "invalid x api key",
    "incorrect api key",
    "no api key",
    "missing api key",
    "api key is missing",
    "api key not valid",
    "invalid credentials",
    "not logged in",
    "not signed in",
    "login required",
    "please log in",
    "please sign in",
];

/// The phrases that show a fault in the agent or on its machine. They override any other match.
const CRASH_PHRASES: [&str; 12] = [
    "enoent",
    "eacces",
    "cannot find module",
    "cannot parse",
    "failed to parse",
    "typeerror",
    "referenceerror",
    "syntaxerror",
    "rangeerror",
    "panicked",
    "traceback",
    "disk quota",
];

/// An error message, split into words for matching.
pub struct ErrorText {
    words: Vec<String>,
}

impl ErrorText {
    /// Splits `text` into lowercase words. A file name or an address becomes the single word
    /// `path`, so that its parts cannot match a status or a phrase.
    pub fn new(text: &str) -> Self {
        let text = text.to_lowercase();
        let tokens = text.split(|c: char| c.is_whitespace() || "\"'`,{}()[]".contains(c));
        let mut words = Vec::new();
        for token in tokens {
            if token.starts_with("http/") {
                // A protocol version such as `HTTP/1.1` is not a path, and may introduce a status.
                words.push("http".to_owned());
            } else if is_path(token) {
                words.push("path".to_owned());
            } else {
                let parts = token.split(|c: char| !c.is_alphanumeric());
                words.extend(parts.filter(|part| !part.is_empty()).map(str::to_owned));
            }
        }
        Self { words }
    }

    /// Returns whether the error reports a rate limit, or an exhausted quota or balance.
    pub fn is_usage_limit(&self) -> bool {
        self.matches(&USAGE_LIMIT_STATUSES, &USAGE_LIMIT_PHRASES)
    }

    /// Returns whether the error reports missing, invalid or expired credentials.
    pub fn is_missing_login(&self) -> bool {
        self.matches(&SIGN_IN_STATUSES, &SIGN_IN_PHRASES)
    }

    /// Returns whether the text has one of the statuses or phrases, and no sign of a crash.
    fn matches(&self, statuses: &[&str], phrases: &[&str]) -> bool {
        let has_match = self.has_any_status(statuses) || self.has_any_phrase(phrases);
        has_match && !self.has_any_phrase(&CRASH_PHRASES)
    }

    fn has_any_status(&self, statuses: &[&str]) -> bool {
        let mut words = self.words.iter().enumerate();
        words.any(|(index, word)| {
            statuses.contains(&word.as_str()) && self.is_status_position(index)
        })
    }

    /// Returns whether the neighbouring words show that a number at `index` is an HTTP status.
    fn is_status_position(&self, index: usize) -> bool {
        let is_introduced =
            index == 0 || WORDS_BEFORE_STATUS.contains(&self.words[index - 1].as_str());
        let next_word = self.words.get(index + 1);
        let is_count = next_word.is_some_and(|word| UNIT_WORDS.contains(&word.as_str()));
        is_introduced && !is_count
    }

    fn has_any_phrase(&self, phrases: &[&str]) -> bool {
        // The surrounding spaces make a phrase match only whole words.
        let text = format!(" {} ", self.words.join(" "));
        phrases.iter().any(|phrase| text.contains(&format!(" {phrase} ")))
    }
}

/// Returns whether `token` looks like a file name or an address, as `cli.js:429:17` and
/// `quota.json` do.
fn is_path(token: &str) -> bool {
    let token = token.trim_matches(['.', ':']);
    token.contains(['/', '.'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_http_status_or_a_whole_phrase_is_recognized() {
        for text in [
            "429 The script says no.",
            "HTTP/1.1 429",
            "Request failed (429)",
            "Provider returned 429",
            "This request would exceed your organization's rate limit of 30,000 input tokens",
            "exceeded retry limit, last status: 429",
            r#"{"type":"rate_limit_error"} for this API key"#,
            "You exceeded your current quota, see https://example.com/limits.",
        ] {
            assert!(ErrorText::new(text).is_usage_limit(), "{text}");
        }
        for text in ["HTTP 401: bad x-api-key", "Authentication required", "Invalid API key."] {
            assert!(ErrorText::new(text).is_missing_login(), "{text}");
        }
        for text in [
            "TypeError at cli.js:429:17",
            "cannot parse quota.json",
            "Error: Cannot find module 'too-many-requests'",
            "Error: 429 files could not be indexed",
            "cannot open rate_limit_error.log or credentials.json",
            "cannot reach 127.0.0.1:402",
            "failed at line 429, after 401 ms",
            "EDQUOT: disk quota exceeded",
            "ReferenceError: unauthorized is not defined",
            "the login module has no key `quota`",
        ] {
            let error = ErrorText::new(text);
            assert!(!error.is_usage_limit(), "{text}");
            assert!(!error.is_missing_login(), "{text}");
        }
    }
}
