//! Masks (redacts) secrets in text before it is shown or stored, even if a secret arrives split
//! across several streamed events.
//!
//! Three kinds of text count as a secret:
//!
//! - the value of an environment variable whose name suggests a secret;
//! - a value that the text itself assigns to such a name;
//! - text in a well-known key format.
//!
//! Each secret is replaced by `[hidden:NAME]`, so that a reader can tell what was there.

mod assignments;
mod formats;
mod names;

use std::cmp::Reverse;
use std::ops::Range;

use serde_json::{Map, Value};

pub use self::names::is_secret_name;
use super::event::{Event, TurnOutcome};

/// The minimum length of a secret. A shorter value is usually a flag or a count, and masking it
/// would garble ordinary text.
const MIN_SECRET_BYTES: usize = 8;
/// The minimum number of consecutive letters and digits in a key. It separates real keys from
/// names such as `sk-learn-pipeline-notes`.
const MIN_KEY_RUN_BYTES: usize = 12;

/// The default passwords of local services and examples. They are not masked, because they are not
/// secret and also occur as ordinary words.
const PLACEHOLDER_VALUES: [&str; 16] = [
    "changeme",
    "development",
    "disabled",
    "example",
    "keycloak",
    "localhost",
    "mariadb",
    "minioadmin",
    "password",
    "placeholder",
    "postgres",
    "postgresql",
    "production",
    "rabbitmq",
    "secret",
    "wordpress",
];
/// The amount of already released (passed on) text that is scanned again with the next piece of a
/// stream. That text may hold the name, such as `PASSWORD=`, that marks the next piece as a secret.
const LOOKBEHIND_BYTES: usize = 128;

/// The part of an assigned value that is masked.
#[derive(Debug, Clone, Copy)]
enum MaskExtent {
    /// The whole value is masked.
    Whole,
    /// The value is masked only up to the first character that a shell would interpret. This is
    /// used for approval requests, in which masking must never hide a command from the user.
    ShellSafePrefix,
}

/// The secret values of known environment variables, sorted with the longest first.
///
/// The default has no values, so it masks only the secrets that can be recognized from the text.
#[derive(Debug, Clone, Default)]
pub struct Secrets(Vec<Secret>);

/// One spelling of a secret, and the name of the variable that holds it.
#[derive(Debug, Clone)]
struct Secret {
    name: String,
    value: String,
}

/// Returns the secret that an environment variable holds, if any. That is the whole value if the
/// name suggests a secret, and otherwise the password in a URL.
pub fn extract_secret<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    if is_secret_name(name) {
        return Some(value);
    }
    let (_scheme, after_scheme) = value.split_once("://")?;
    let authority = after_scheme.split('/').next()?;
    let (login, _host) = authority.rsplit_once('@')?;
    let (user, password) = login.split_once(':')?;
    // A local database's password is often the same as its user name, which is not a secret.
    (password != user).then_some(password)
}

/// Returns whether `value` is one of the [`PLACEHOLDER_VALUES`], in any letter case.
pub fn is_placeholder_value(value: &str) -> bool {
    PLACEHOLDER_VALUES.iter().any(|placeholder| placeholder.eq_ignore_ascii_case(value))
}

/// Returns `word` without its first letter if that letter belongs to an escape such as `\n`.
/// `before` is the text that precedes the word.
fn strip_escape_letter<'a>(before: &str, word: &'a str) -> &'a str {
    if !before.ends_with('\\') {
        return word;
    }
    word.strip_prefix(['n', 'r', 't']).unwrap_or(word)
}

impl Secrets {
    /// Collects the secrets from environment variables, which are given as names and values.
    pub fn from_env_vars<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut secrets = Vec::new();
        for (name, value) in variables {
            let Some(secret) = extract_secret(name, value) else { continue };
            // A value may be printed one line at a time, or without the whitespace around it.
            for variant in secret.lines().chain([secret]).map(str::trim) {
                if variant.len() < MIN_SECRET_BYTES || is_placeholder_value(variant) {
                    continue;
                }
                // Tool results often hold JSON, in which a secret is written with escapes.
                let json_string = Value::from(variant).to_string();
                let json_escaped = &json_string[1..json_string.len() - 1];
                secrets.push(Secret { name: name.to_owned(), value: variant.to_owned() });
                secrets.push(Secret { name: name.to_owned(), value: json_escaped.to_owned() });
            }
        }
        secrets.sort_by_key(|secret| (Reverse(secret.value.len()), secret.value.clone()));
        secrets.dedup_by(|a, b| a.value == b.value);
        Self(secrets)
    }

    /// Masks the secrets in `text` in place.
    pub fn mask(&self, text: &mut String) {
        self.mask_text(text, MaskExtent::Whole);
    }

    /// Returns a copy of `text` with the secrets masked.
    pub fn masked(&self, text: &str) -> String {
        let mut text = text.to_owned();
        self.mask(&mut text);
        text
    }

    /// Masks the secrets in a command that the user is asked to agree to. This never hides a part of
    /// the command that a shell would interpret.
    pub fn mask_command(&self, command: &mut String) {
        self.mask_text(command, MaskExtent::ShellSafePrefix);
    }

    /// Masks the secrets in every string and every key of a JSON value, in place.
    pub fn mask_json(&self, value: &mut Value) {
        self.mask_value(value, MaskExtent::Whole);
    }

    fn mask_text(&self, text: &mut String, extent: MaskExtent) {
        let lookbehind_bytes = 0;
        self.mask_with_lookbehind(text, lookbehind_bytes, extent);
    }

    /// Masks the secrets in `text`, and removes its first `lookbehind_bytes`. Those bytes are only
    /// there to help recognize a secret in the rest.
    fn mask_with_lookbehind(&self, text: &mut String, lookbehind_bytes: usize, extent: MaskExtent) {
        let matches = self.find_matches(text, extent);
        if matches.is_empty() {
            text.drain(..lookbehind_bytes);
            return;
        }
        let mut masked = String::with_capacity(text.len());
        let mut position = lookbehind_bytes;
        for (range, name) in matches {
            // A match that starts in the lookbehind or inside the previous match is removed, but
            // gets no `[hidden:NAME]` of its own.
            if range.start >= position {
                masked.push_str(&text[position..range.start]);
                masked.extend(["[hidden:", name, "]"]);
            }
            position = position.max(range.end);
        }
        masked.push_str(&text[position..]);
        *text = masked;
    }

    /// Returns the range and name of each secret in `text`, ordered by start and then with the
    /// longest first. The ranges may overlap.
    fn find_matches<'a>(
        &'a self,
        text: &'a str,
        extent: MaskExtent,
    ) -> Vec<(Range<usize>, &'a str)> {
        let mut matches = Vec::new();
        for Secret { name, value } in &self.0 {
            for start in offsets_of(value, text) {
                matches.push((start..start + value.len(), name.as_str()));
            }
        }
        matches.extend(assignments::find(text, extent));
        matches.extend(formats::find(text));
        // The sort is stable, so if two matches have the same range, the environment variable's
        // name comes first and is the one that is shown.
        matches.sort_by_key(|(range, _)| (range.start, Reverse(range.end)));
        matches
    }

    fn mask_value(&self, value: &mut Value, extent: MaskExtent) {
        match value {
            Value::String(text) => self.mask_text(text, extent),
            Value::Array(items) => {
                for item in items {
                    self.mask_value(item, extent);
                }
            }
            Value::Object(fields) => {
                // A key cannot be changed in place, so the object is rebuilt.
                let mut masked = Map::with_capacity(fields.len());
                for (mut key, mut value) in std::mem::take(fields) {
                    self.mask_text(&mut key, extent);
                    self.mask_value(&mut value, extent);
                    masked.insert(key, value);
                }
                *fields = masked;
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    /// Returns the offset from which `text` has to be held back, because more text could turn that
    /// suffix into a secret. Returns the length of `text` if all of it can be released.
    fn holdback_start(&self, text: &str) -> usize {
        let mut holdback = self.partial_value_start(text).min(formats::partial_match_start(text));
        if let Some(value_start) = assignments::partial_match_start(&text[..holdback]) {
            holdback = value_start;
        }
        // The released part must not end inside a key, which would then not match its format.
        holdback = formats::partial_match_start(&text[..holdback]);

        // A complete secret that reaches into the suffix has to be held back with it.
        self.values()
            .flat_map(|value| text.match_indices(value))
            .map(|(start, value)| start..start + value.len())
            .filter(|range| range.contains(&holdback))
            .map(|range| range.start)
            .min()
            .unwrap_or(holdback)
    }

    /// Returns the start of the longest suffix of `text` that is an incomplete known value, or the
    /// length of `text` if there is no such suffix.
    fn partial_value_start(&self, text: &str) -> usize {
        let longest_value_bytes = self.values().next().map_or(0, String::len);
        let earliest = text.len().saturating_sub(longest_value_bytes);
        let is_incomplete_value = |suffix: &str| {
            self.values().any(|value| value.len() > suffix.len() && value.starts_with(suffix))
        };
        (earliest..text.len())
            .find(|start| text.get(*start..).is_some_and(is_incomplete_value))
            .unwrap_or(text.len())
    }

    /// Returns the known secret values, longest first.
    fn values(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|secret| &secret.value)
    }
}

/// A filter that masks the secrets in a stream of events.
///
/// An agent's text arrives in pieces, so the masker holds back the end of the text for as long as
/// it could be the start of a secret.
#[derive(Debug, Default)]
pub struct EventMasker {
    secrets: Secrets,
    text: StreamBuffer,
    thinking: StreamBuffer,
}

/// The amount of buffered text to release.
#[derive(Debug, Clone, Copy)]
enum ReleaseMode {
    /// More text may follow, so a suffix that could become a secret is held back.
    SafePrefix,
    /// The text is complete, so nothing is held back.
    Everything,
}

/// The buffered part of one streamed text.
#[derive(Debug, Default)]
struct StreamBuffer {
    /// The end of the released text, followed by all the text that is held back. It is not masked.
    buffer: String,
    /// The number of bytes at the start of `buffer` that have already been released.
    released_bytes: usize,
}

impl StreamBuffer {
    /// Returns the next part of the text with its secrets masked, or `None` if nothing is ready.
    fn release(&mut self, secrets: &Secrets, mode: ReleaseMode) -> Option<String> {
        let end = match mode {
            ReleaseMode::SafePrefix => secrets.holdback_start(&self.buffer),
            ReleaseMode::Everything => self.buffer.len(),
        };
        if end <= self.released_bytes {
            return None;
        }
        let mut text = self.buffer[..end].to_owned();
        secrets.mask_with_lookbehind(&mut text, self.released_bytes, MaskExtent::Whole);

        let lookbehind_start = self.buffer.ceil_char_boundary(end.saturating_sub(LOOKBEHIND_BYTES));
        self.buffer.drain(..lookbehind_start);
        self.released_bytes = end - lookbehind_start;

        if text.is_empty() { None } else { Some(text) }
    }
}

impl EventMasker {
    /// Creates a masker for a new stream.
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, ..Self::default() }
    }

    /// Accepts the next event, and returns the masked events that are ready to be passed on.
    pub fn push(&mut self, mut event: Event) -> Vec<Event> {
        let secrets = &self.secrets;
        match &mut event {
            Event::Text { text } => {
                self.text.buffer.push_str(text);
                return self.release(ReleaseMode::SafePrefix);
            }
            Event::Thinking { text } => {
                self.thinking.buffer.push_str(text);
                return self.release(ReleaseMode::SafePrefix);
            }
            // These events may arrive in the middle of a sentence, so they do not end the text.
            Event::Conversation { .. } | Event::Tokens(_) => return vec![event],
            // These events do not come from an agent, so they are not masked.
            Event::Prompt { .. }
            | Event::TurnStarted { .. }
            | Event::File { .. }
            | Event::Pipeline { .. }
            | Event::Report { .. }
            | Event::Stage { .. }
            | Event::Rollover { .. }
            | Event::Decision { .. }
            | Event::Unknown(_) => {}
            Event::ApprovalRequest { tool, input, .. } => {
                secrets.mask_text(tool, MaskExtent::ShellSafePrefix);
                secrets.mask_value(input, MaskExtent::ShellSafePrefix);
            }
            Event::ToolCall { name, input, .. } => {
                secrets.mask(name);
                secrets.mask_json(input);
            }
            Event::ToolResult { output: text, .. } | Event::Notice { text } => secrets.mask(text),
            Event::TurnEnded { outcome } => match outcome {
                TurnOutcome::Failed { reason, .. }
                | TurnOutcome::UsageLimited { reason, .. }
                | TurnOutcome::OverBudget { reason }
                | TurnOutcome::Unresolved { reason }
                | TurnOutcome::NotSignedIn { reason } => secrets.mask(reason),
                TurnOutcome::Completed
                | TurnOutcome::Cancelled
                | TurnOutcome::Interrupted
                | TurnOutcome::Paused { .. }
                | TurnOutcome::Unknown(_) => {}
            },
        }
        // This event ends the streamed text. Any later text is a new one, with no lookbehind.
        let mut events = self.release(ReleaseMode::Everything);
        self.text = StreamBuffer::default();
        self.thinking = StreamBuffer::default();
        events.push(event);
        events
    }

    /// Returns the text that is still held back. Call it if the stream ends without a final event.
    pub fn finish(mut self) -> Vec<Event> {
        self.release(ReleaseMode::Everything)
    }

    /// Returns the buffered text that is ready as events, with the agent's thinking first.
    fn release(&mut self, mode: ReleaseMode) -> Vec<Event> {
        let mut events = Vec::new();
        if let Some(text) = self.thinking.release(&self.secrets, mode) {
            events.push(Event::Thinking { text });
        }
        if let Some(text) = self.text.release(&self.secrets, mode) {
            events.push(Event::Text { text });
        }
        events
    }
}

/// Returns the offset of each occurrence of `needle` in `text`.
fn offsets_of<'a>(needle: &'a str, text: &'a str) -> impl Iterator<Item = usize> + 'a {
    // Nearly every text has none, and `contains` tells that many times faster than a search does.
    let matches = text.contains(needle).then(|| text.match_indices(needle));
    matches.into_iter().flatten().map(|(offset, _)| offset)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_long_values_of_variables_with_secret_names_are_masked() {
        let variables = [
            ("API_KEY", "hunter\"2hunter2"),
            ("MAX_TOKENS", "4096"),
            ("GIT_AUTHOR_NAME", "Some Author"),
            ("PWD", "/some/folder"),
            ("POSTGRES_PASSWORD", "postgres"),
        ];
        let tool_call = |input| Event::ToolCall { id: "1".into(), name: "shell".into(), input };
        let mut masker = EventMasker::new(Secrets::from_env_vars(variables));
        let events = masker.push(tool_call(json!({
            "a": ["hunter\"2hunter2 hunter\\\"2hunter2"],
            "b": "4096 Some Author /some/folder postgres",
        })));
        let expected = tool_call(json!({
            "a": ["[hidden:API_KEY] [hidden:API_KEY]"],
            "b": "4096 Some Author /some/folder postgres",
        }));
        assert_eq!(events, [expected]);
    }

    #[test]
    fn the_password_of_a_url_is_a_secret() {
        let url = "postgres://app:long-p@ssword@db/app";
        let secrets = Secrets::from_env_vars([("DATABASE_URL", url)]);
        assert_eq!(secrets.masked(url), "postgres://app:[hidden:DATABASE_URL]@db/app");
    }

    #[test]
    fn well_known_formats_are_masked_once_and_ordinary_text_is_not() {
        let random = "aB3".repeat(12);
        let pem = |body: &str| {
            format!("-----BEGIN RSA PRIVATE KEY-----\n{body}\n-----END RSA PRIVATE KEY-----")
        };
        for (text, masked) in [
            (format!("Use ghp_{random}."), "Use [hidden:GITHUB_TOKEN].".to_owned()),
            (format!("-sk-ant-api03-{random}"), "-[hidden:ANTHROPIC_KEY]".to_owned()),
            (format!("+DB_PASSWORD='{random}'"), "+DB_PASSWORD='[hidden:DB_PASSWORD]'".to_owned()),
            (format!("redis://:{random}@db"), "redis://:[hidden:URL_PASSWORD]@db".to_owned()),
            (format!("a\\nghp_{random}"), "a\\n[hidden:GITHUB_TOKEN]".to_owned()),
            (format!("Bearer {random}"), "Bearer [hidden:BEARER_TOKEN]".to_owned()),
            (pem(&random), pem("[hidden:PRIVATE_KEY]")),
        ] {
            assert_eq!(Secrets::default().masked(&text), masked);
            assert_eq!(Secrets::default().masked(&masked), masked);
        }
        let ordinary = "task-abcdefghijklmnopqrstuvwx sk-learn-pipeline-notes-v2 \
                        SORT_KEY=created_at postgres://postgres:postgres@db \
                        A_TOKEN=$(cat file1) A_KEY=/etc/key1.pem";
        assert_eq!(Secrets::default().masked(ordinary), ordinary);
    }

    /// A regex for one part of a streamed text. It generates the two known values, a prefix of
    /// them, ordinary text, and each kind of secret that is recognized from the text alone.
    const TEXT_PART_REGEX: &str = concat!(
        "sk-éabcdsk|sk-éabcdsk-long|sk-é|x ",
        "| ghp_[a-z0-9]{24} ",
        "| C_KEY=a1[a-z]{12} ",
        "| password: \"a1[a-z]{8}\" ",
        "| A_PASS='[a-c &]{9}' ",
        "| Bearer 1[a-z]{12} ",
        "| db://u:[a-z]{9}@h ",
    );

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        /// Masking a text as a stream of small pieces gives the same result as masking it at once.
        #[test]
        fn no_secret_gets_through_in_pieces(
            parts in prop::collection::vec(TEXT_PART_REGEX, 0..8),
            piece_chars in 1..7usize,
        ) {
            let variables = [("A_KEY", "sk-éabcdsk"), ("B_KEY", "sk-éabcdsk-long")];
            let secrets = Secrets::from_env_vars(variables);
            let whole_text = parts.concat();
            let chars: Vec<_> = whole_text.chars().collect();

            let mut masker = EventMasker::new(secrets.clone());
            let mut events = Vec::new();
            for piece in chars.chunks(piece_chars) {
                events.extend(masker.push(Event::Text { text: piece.iter().collect() }));
            }
            events.extend(masker.push(Event::TurnEnded { outcome: TurnOutcome::Completed }));

            let mut streamed = String::new();
            for event in events {
                if let Event::Text { text } = event {
                    streamed.push_str(&text);
                }
            }
            prop_assert_eq!(streamed, secrets.masked(&whole_text));
        }
    }
}
