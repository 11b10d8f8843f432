//! Tells a usage limit and a missing login from other errors, where an agent gives only text.
//!
//! A wrong guess switches agents or makes a run wait, so only a status code in its usual place, or
//! a whole phrase that model vendors use, counts. Everything else is an ordinary failure.

/// A number is an HTTP status only at the start of the text, or after one of these words.
const BEFORE_STATUS: [&str; 8] =
    ["http", "status", "statuscode", "code", "error", "answered", "returned", "failed"];
/// A number before one of these is a count.
const UNITS: [&str; 7] = ["files", "lines", "bytes", "tests", "items", "tokens", "ms"];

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

/// These show a fault in the agent or on its machine, whatever else the text says.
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

pub struct ErrorText {
    words: Vec<String>,
}

impl ErrorText {
    pub fn new(text: &str) -> Self {
        let text = text.to_lowercase();
        let tokens = text.split(|c: char| c.is_whitespace() || "\"'`,{}()[]".contains(c));
        let mut words = Vec::new();
        for token in tokens {
            if token.starts_with("http/") {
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

    pub fn is_usage_limit(&self) -> bool {
        self.matches(&USAGE_LIMIT_STATUSES, &USAGE_LIMIT_PHRASES)
    }

    pub fn is_missing_login(&self) -> bool {
        self.matches(&SIGN_IN_STATUSES, &SIGN_IN_PHRASES)
    }

    fn matches(&self, statuses: &[&str], phrases: &[&str]) -> bool {
        let has_status = self.words.iter().enumerate().any(|(at, word)| {
            statuses.contains(&word.as_str())
                && (at == 0 || BEFORE_STATUS.contains(&&*self.words[at - 1]))
                && !self.words.get(at + 1).is_some_and(|next| UNITS.contains(&next.as_str()))
        });
        (has_status || self.has_any(phrases)) && !self.has_any(&CRASH_PHRASES)
    }

    fn has_any(&self, phrases: &[&str]) -> bool {
        let text = format!(" {} ", self.words.join(" "));
        phrases.iter().any(|phrase| text.contains(&format!(" {phrase} ")))
    }
}

/// Returns whether `token` names a file or an address, as `cli.js:429:17` and `quota.json` do.
fn is_path(token: &str) -> bool {
    let token = token.trim_matches(['.', ':']);
    token.contains(['/', '.'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_status_or_a_whole_phrase_counts() {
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
            assert!(!error.is_usage_limit() && !error.is_missing_login(), "{text}");
        }
    }
}
