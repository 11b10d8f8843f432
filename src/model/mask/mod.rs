//! Hides secrets in text before it is shown or stored, also when one arrives in pieces.
//!
//! A secret is the value of a variable with a secret's name, a value that a text gives such a name, or
//! text in a well-known key format.
//! It is replaced by `[hidden:NAME]`, so that a reader can tell what was there.

mod assignments;
mod formats;
mod names;

use std::cmp::Reverse;

use serde_json::Value;

use self::names::is_secret_name;
use super::event::{Event, TurnOutcome};

/// A shorter value is a switch or a count, and hiding it would garble ordinary text.
const MIN_SECRET_BYTES: usize = 8;
/// A key has a run of this many letters and digits. A name such as `sk-learn-pipeline-notes` does not.
const KEY_RUN: usize = 12;

/// These are the passwords of local services and examples. They are ordinary words too, and no secret.
const STOCK_VALUES: [&str; 16] = [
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
/// This much of a stream is read again with its next piece, as it may name the value that follows.
const CONTEXT_BYTES: usize = 128;

/// How much of an assigned value is hidden.
#[derive(Debug, Clone, Copy)]
enum Extent {
    Whole,
    /// Only what no shell acts on. A request for approval must not be able to hide a command.
    Inert,
}

/// The default knows no variables, and so hides only the well-known formats.
#[derive(Debug, Clone, Default)]
pub struct Secrets(Vec<Secret>);

#[derive(Debug, Clone)]
struct Secret {
    name: String,
    value: String,
}

/// Returns the secret that a variable holds: all of its value, or the password of a URL.
pub fn extract_secret<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    if is_secret_name(name) {
        return Some(value);
    }
    let authority = value.split_once("://")?.1.split('/').next()?;
    let (user, password) = authority.rsplit_once('@')?.0.split_once(':')?;
    (password != user).then_some(password)
}

fn is_stock_value(value: &str) -> bool {
    STOCK_VALUES.iter().any(|stock| stock.eq_ignore_ascii_case(value))
}

/// Returns `word` without the letter that ends an escape such as `\n`, if `before` starts one.
fn without_escape<'a>(before: &str, word: &'a str) -> &'a str {
    word.strip_prefix(['n', 'r', 't']).filter(|_| before.ends_with('\\')).unwrap_or(word)
}

impl Secrets {
    /// Collects the secrets that these variables hold.
    pub fn from_env_vars<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut secrets = Vec::new();
        for (name, value) in variables {
            let Some(secret) = extract_secret(name, value) else { continue };
            // A value may be shown without its padding, or a line at a time.
            let forms = secret.lines().chain([secret]).map(str::trim);
            for form in forms.filter(|form| form.len() >= MIN_SECRET_BYTES && !is_stock_value(form))
            {
                // Tool results often hold JSON, in which a secret is spelled with escapes.
                let quoted = Value::from(form).to_string();
                for value in [form, &quoted[1..quoted.len() - 1]] {
                    secrets.push(Secret { name: name.to_owned(), value: value.to_owned() });
                }
            }
        }
        secrets.sort_by_key(|secret| (Reverse(secret.value.len()), secret.value.clone()));
        secrets.dedup_by(|a, b| a.value == b.value);
        Self(secrets)
    }

    pub fn mask(&self, text: &mut String) {
        self.hide_after(0, text, Extent::Whole);
    }

    /// Returns a copy of `text` with the secrets hidden.
    pub fn masked(&self, text: &str) -> String {
        let mut text = text.to_owned();
        self.mask(&mut text);
        text
    }

    pub fn mask_json(&self, value: &mut Value) {
        self.hide_in_value(value, Extent::Whole);
    }

    /// Hides the secrets in `text`, and removes its first `context` bytes, which are only read.
    fn hide_after(&self, context: usize, text: &mut String, extent: Extent) {
        let mut found = Vec::new();
        for Secret { name, value } in &self.0 {
            found.extend(text.match_indices(value).map(|(at, _)| (at..at + value.len(), &**name)));
        }
        found.extend(assignments::find(text, extent));
        found.extend(formats::find(text));
        if found.is_empty() {
            text.drain(..context);
            return;
        }
        // The sort is stable, so of two equal matches the variable gives the name.
        found.sort_by_key(|(range, _)| (range.start, Reverse(range.end)));
        let mut masked = String::with_capacity(text.len());
        let mut end = context;
        for (range, name) in found {
            if range.start >= end {
                masked.extend([&text[end..range.start], "[hidden:", name, "]"]);
            }
            end = end.max(range.end);
        }
        *text = masked + &text[end..];
    }

    fn hide_in_value(&self, value: &mut Value, extent: Extent) {
        match value {
            Value::String(text) => self.hide_after(0, text, extent),
            Value::Array(items) => {
                for item in items {
                    self.hide_in_value(item, extent);
                }
            }
            Value::Object(fields) => {
                let hidden = std::mem::take(fields).into_iter().map(|(mut key, mut value)| {
                    self.hide_after(0, &mut key, extent);
                    self.hide_in_value(&mut value, extent);
                    (key, value)
                });
                *fields = hidden.collect();
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    /// Returns where the longest end of `text` starts that more text could turn into a secret.
    fn open_end(&self, text: &str) -> usize {
        let values = || self.0.iter().map(|secret| &secret.value);
        let earliest = text.len().saturating_sub(values().next().map_or(0, String::len));
        let is_open = |start: &usize| {
            text.get(*start..).is_some_and(|end| {
                values().any(|secret| secret.len() > end.len() && secret.starts_with(end))
            })
        };
        let open = (earliest..text.len()).find(is_open).unwrap_or(text.len());
        let open = open.min(formats::partial_match_start(text));
        let open = assignments::partial_match_start(&text[..open]).unwrap_or(open);
        // The released part must not end inside a key, which its format would then not match.
        let open = formats::partial_match_start(&text[..open]);
        // A whole secret that reaches into that end has to wait with it.
        let whole = values().flat_map(|secret| text.match_indices(secret));
        whole
            .filter(|(start, secret)| (*start..start + secret.len()).contains(&open))
            .map(|(start, _)| start)
            .min()
            .unwrap_or(open)
    }
}

/// Masks a stream of events. It holds back the end of a text for as long as that may be a secret.
#[derive(Debug, Default)]
pub struct EventMasker {
    secrets: Secrets,
    text: Stream,
    thinking: Stream,
}

#[derive(Debug, Default)]
struct Stream {
    /// The last of what has been released, and then all that is held back.
    buffer: String,
    released: usize,
}

impl Stream {
    /// Returns the masked text that is ready, or with `all` everything.
    fn release(&mut self, secrets: &Secrets, all: bool) -> Option<String> {
        let end = if all { self.buffer.len() } else { secrets.open_end(&self.buffer) };
        if end <= self.released {
            return None;
        }
        let mut text = self.buffer[..end].to_owned();
        secrets.hide_after(self.released, &mut text, Extent::Whole);
        let forgotten = self.buffer.ceil_char_boundary(end.saturating_sub(CONTEXT_BYTES));
        self.buffer.drain(..forgotten);
        self.released = end - forgotten;
        Some(text).filter(|text| !text.is_empty())
    }
}

impl EventMasker {
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, ..Self::default() }
    }

    /// Takes the next event, and gives those that are ready.
    pub fn push(&mut self, mut event: Event) -> Vec<Event> {
        let secrets = &self.secrets;
        match &mut event {
            Event::Text { text } => {
                self.text.buffer.push_str(text);
                return self.release(false);
            }
            Event::Thinking { text } => {
                self.thinking.buffer.push_str(text);
                return self.release(false);
            }
            // These may come in the middle of a sentence.
            Event::Conversation { .. } | Event::Tokens(_) => return vec![event],
            // No agent says these.
            Event::Prompt { .. }
            | Event::TurnStarted { .. }
            | Event::File { .. }
            | Event::Pipeline { .. }
            | Event::Stage { .. }
            | Event::Rollover { .. }
            | Event::Decision { .. } => {}
            Event::ApprovalRequest { tool, input, .. } => {
                secrets.hide_after(0, tool, Extent::Inert);
                secrets.hide_in_value(input, Extent::Inert);
            }
            Event::ToolCall { name, input, .. } => {
                secrets.mask(name);
                secrets.mask_json(input);
            }
            Event::ToolResult { output: text, .. } | Event::Notice { text } => secrets.mask(text),
            Event::TurnEnded { outcome } => match outcome {
                TurnOutcome::Failed { reason }
                | TurnOutcome::UsageLimited { reason, .. }
                | TurnOutcome::NotSignedIn { reason } => secrets.mask(reason),
                TurnOutcome::Completed | TurnOutcome::Cancelled | TurnOutcome::Interrupted => {}
            },
        }
        let mut events = self.release(true);
        // The next text is no continuation of this one.
        self.text = Stream::default();
        self.thinking = Stream::default();
        events.push(event);
        events
    }

    /// Gives what was held back, at the end of a stream that has no last event.
    pub fn finish(mut self) -> Vec<Event> {
        self.release(true)
    }

    fn release(&mut self, all: bool) -> Vec<Event> {
        let thinking =
            self.thinking.release(&self.secrets, all).map(|text| Event::Thinking { text });
        let text = self.text.release(&self.secrets, all).map(|text| Event::Text { text });
        thinking.into_iter().chain(text).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_long_values_of_secret_names_are_hidden() {
        let variables = [
            ("API_KEY", "hunter\"2hunter2"),
            ("MAX_TOKENS", "4096"),
            ("GIT_AUTHOR_NAME", "Some Author"),
            ("PWD", "/some/folder"),
            ("POSTGRES_PASSWORD", "postgres"),
        ];
        let call = |input| Event::ToolCall { id: "1".into(), name: "shell".into(), input };
        let events = EventMasker::new(Secrets::from_env_vars(variables)).push(call(json!({
            "a": ["hunter\"2hunter2 hunter\\\"2hunter2"],
            "b": "4096 Some Author /some/folder postgres",
        })));
        assert_eq!(
            events,
            [call(
                json!({"a": ["[hidden:API_KEY] [hidden:API_KEY]"], "b": "4096 Some Author /some/folder postgres"})
            )]
        );
    }

    #[test]
    fn the_password_of_a_url_is_a_secret() {
        let mut text = "postgres://app:long-p@ssword@db/app".to_owned();
        Secrets::from_env_vars([("DATABASE_URL", &*text.clone())]).mask(&mut text);
        assert_eq!(text, "postgres://app:[hidden:DATABASE_URL]@db/app");
    }

    #[test]
    fn well_known_formats_are_hidden_once_and_ordinary_text_is_not() {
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
        let ordinary = "task-abcdefghijklmnopqrstuvwx sk-learn-pipeline-notes-v2 SORT_KEY=created_at \
                        postgres://postgres:postgres@db A_TOKEN=$(cat file1) A_KEY=/etc/key1.pem";
        assert_eq!(Secrets::default().masked(ordinary), ordinary);
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_secret_gets_through_in_pieces(
            parts in prop::collection::vec("sk-éabcdsk|sk-éabcdsk-long|sk-é|x | ghp_[a-z0-9]{24} | C_KEY=a1[a-z]{12} | password: \"a1[a-z]{8}\" | A_PASS='[a-c &]{9}' | Bearer 1[a-z]{12} | db://u:[a-z]{9}@h ", 0..8),
            size in 1..7usize,
        ) {
            let secrets = Secrets::from_env_vars([("A_KEY", "sk-éabcdsk"), ("B_KEY", "sk-éabcdsk-long")]);
            let mut whole = parts.concat();
            let chars: Vec<_> = whole.chars().collect();
            let pieces = chars.chunks(size).map(|piece| Event::Text { text: piece.iter().collect() });
            let mut masker = EventMasker::new(secrets.clone());
            let events = pieces.chain([
                Event::TurnEnded { outcome: TurnOutcome::Completed }
            ]).flat_map(|event| masker.push(event));
            let streamed: String = events.filter_map(
                |event| if let Event::Text { text } = event { Some(text) } else { None }
            ).collect();
            secrets.mask(&mut whole);
            prop_assert_eq!(streamed, whole);
        }
    }
}
