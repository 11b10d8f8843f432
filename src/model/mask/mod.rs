//! Hides secrets in text before it is shown or stored, also when one arrives in pieces.
//!
//! A secret is the value of a variable with a secret's name, or text in a well-known key format.
//! It is replaced by `[hidden:NAME]`, so that a reader can tell what was there.

mod formats;
mod names;

use std::cmp::Reverse;

use serde_json::Value;

use self::names::is_secret_name;
use super::event::{Event, Outcome};

/// A shorter value is a switch or a count, and hiding it would garble ordinary text.
const MIN_SECRET_BYTES: usize = 8;

/// The default knows no variables, and so hides only the well-known formats.
#[derive(Debug, Clone, Default)]
pub struct Secrets(Vec<Secret>);

#[derive(Debug, Clone)]
struct Secret {
    name: String,
    value: String,
}

/// Returns the secret that a variable holds: all of its value, or the password of a URL.
pub fn secret_in<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    if is_secret_name(name) {
        return Some(value);
    }
    let authority = value.split_once("://")?.1.split('/').next()?;
    Some(authority.rsplit_once('@')?.0.split_once(':')?.1)
}

impl Secrets {
    /// Collects the secrets that these variables hold.
    pub fn among<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut secrets = Vec::new();
        for (name, value) in variables {
            let Some(secret) = secret_in(name, value) else { continue };
            // A value may be shown without its padding, or a line at a time.
            let forms = secret.lines().chain([secret]).map(str::trim);
            for form in forms.filter(|form| form.len() >= MIN_SECRET_BYTES) {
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

    pub fn hide(&self, text: &mut String) {
        let mut found = Vec::new();
        for Secret { name, value } in &self.0 {
            found.extend(text.match_indices(value).map(|(at, _)| (at..at + value.len(), &**name)));
        }
        found.extend(formats::find(text));
        if found.is_empty() {
            return;
        }
        // The sort is stable, so of two equal matches the variable gives the name.
        found.sort_by_key(|(range, _)| (range.start, Reverse(range.end)));
        let mut masked = String::with_capacity(text.len());
        let mut end = 0;
        for (range, name) in found {
            if range.start >= end {
                masked.extend([&text[end..range.start], "[hidden:", name, "]"]);
            }
            end = end.max(range.end);
        }
        *text = masked + &text[end..];
    }

    /// Returns a copy of `text` with the secrets hidden.
    pub fn masked(&self, text: &str) -> String {
        let mut text = text.to_owned();
        self.hide(&mut text);
        text
    }

    pub fn hide_in(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.hide(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_in(item)),
            Value::Object(fields) => {
                let hidden = std::mem::take(fields).into_iter().map(|(mut key, mut value)| {
                    self.hide(&mut key);
                    self.hide_in(&mut value);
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
        // The released part must not end inside a key, which its format would then not match.
        let open = formats::open_end(text).min(formats::open_end(&text[..open]));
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
pub struct Masker {
    secrets: Secrets,
    text: String,
    thinking: String,
}

impl Masker {
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, ..Self::default() }
    }

    /// Takes the next event, and gives those that are ready.
    pub fn pass(&mut self, mut event: Event) -> Vec<Event> {
        let secrets = &self.secrets;
        match &mut event {
            Event::Text { text } => {
                self.text.push_str(text);
                return self.release(false);
            }
            Event::Thinking { text } => {
                self.thinking.push_str(text);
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
            Event::ToolCall { name, input, .. }
            | Event::ApprovalRequest { tool: name, input, .. } => {
                secrets.hide(name);
                secrets.hide_in(input);
            }
            Event::ToolResult { output: text, .. } | Event::Notice { text } => secrets.hide(text),
            Event::TurnEnded { outcome } => match outcome {
                Outcome::Failed { reason }
                | Outcome::UsageLimited { reason, .. }
                | Outcome::NotSignedIn { reason } => secrets.hide(reason),
                Outcome::Completed | Outcome::Cancelled | Outcome::Interrupted => {}
            },
        }
        let mut events = self.release(true);
        events.push(event);
        events
    }

    /// Gives what was held back, at the end of a stream that has no last event.
    pub fn finish(mut self) -> Vec<Event> {
        self.release(true)
    }

    fn release(&mut self, all: bool) -> Vec<Event> {
        let take = |held: &mut String| {
            let end = if all { held.len() } else { self.secrets.open_end(held) };
            let mut text: String = held.drain(..end).collect();
            self.secrets.hide(&mut text);
            Some(text).filter(|text| !text.is_empty())
        };
        let thinking = take(&mut self.thinking).map(|text| Event::Thinking { text });
        thinking.into_iter().chain(take(&mut self.text).map(|text| Event::Text { text })).collect()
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
        ];
        let call = |input| Event::ToolCall { id: "1".into(), name: "shell".into(), input };
        let events = Masker::new(Secrets::among(variables)).pass(call(json!({
            "a": ["hunter\"2hunter2 hunter\\\"2hunter2"],
            "b": "4096 Some Author /some/folder",
        })));
        assert_eq!(
            events,
            [call(
                json!({"a": ["[hidden:API_KEY] [hidden:API_KEY]"], "b": "4096 Some Author /some/folder"})
            )]
        );
    }

    #[test]
    fn the_password_of_a_url_is_a_secret() {
        let mut text = "postgres://app:long-p@ssword@db/app".to_owned();
        Secrets::among([("DATABASE_URL", &*text.clone())]).hide(&mut text);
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
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn no_secret_gets_through_in_pieces(
            parts in prop::collection::vec("sk-éabcdsk|sk-éabcdsk-long|sk-é|x | ghp_[a-z0-9]{24} | C_KEY=a1[a-z]{8} | db://u:[a-z]{9}@h ", 0..8),
            size in 1..7usize,
        ) {
            let secrets = Secrets::among([("A_KEY", "sk-éabcdsk"), ("B_KEY", "sk-éabcdsk-long")]);
            let mut whole = parts.concat();
            let chars: Vec<_> = whole.chars().collect();
            let pieces = chars.chunks(size).map(|piece| Event::Text { text: piece.iter().collect() });
            let mut masker = Masker::new(secrets.clone());
            let events = pieces.chain([
                Event::TurnEnded { outcome: Outcome::Completed }
            ]).flat_map(|event| masker.pass(event));
            let streamed: String = events.filter_map(
                |event| if let Event::Text { text } = event { Some(text) } else { None }
            ).collect();
            secrets.hide(&mut whole);
            prop_assert_eq!(streamed, whole);
        }
    }
}
