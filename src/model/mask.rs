//! Hides secrets in what an agent says, also when one arrives in pieces.

use std::cmp::Reverse;

use serde_json::Value;

use super::event::{Event, Outcome};

pub const HIDDEN: &str = "[hidden]";

#[derive(Debug, Clone, Default)]
pub struct Secrets(Vec<String>);

fn password_in(url: &str) -> Option<&str> {
    let authority = url.split_once("://")?.1.split('/').next()?;
    Some(authority.rsplit_once('@')?.0.split_once(':')?.1)
}

impl Secrets {
    /// The values of those variables whose names suggest a secret, and the password of any that is a URL.
    pub fn among<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        const LAST_WORDS: [&str; 4] = ["AUTH", "PASS", "PAT", "PWD"];
        const SIGNS: [&str; 5] = ["KEY", "TOKEN", "SECRET", "PASSW", "CREDENTIAL"];
        let is_secret = |name: &str| {
            let name = name.to_uppercase();
            SIGNS.iter().any(|sign| name.contains(sign))
                || name.rsplit_once('_').is_some_and(|(_, last)| LAST_WORDS.contains(&last))
        };
        // A value may be shown without its padding, or a line at a time.
        let secrets = variables.into_iter().filter_map(|(name, value)| {
            if is_secret(name) { Some(value) } else { password_in(value) }
        });
        let forms = secrets.flat_map(|value| value.lines().chain([value])).map(str::trim);
        // A short value is a switch or a count, and hiding it would garble ordinary text.
        let mut values: Vec<_> =
            forms.filter(|value| value.len() >= 8).map(str::to_owned).collect();
        // Tool results often hold JSON, in which a secret is spelled with escapes.
        let escaped: Vec<_> = values
            .iter()
            .map(|value| Value::from(&**value).to_string())
            .map(|quoted| quoted[1..quoted.len() - 1].to_owned())
            .collect();
        values.extend(escaped);
        values.sort_by_key(|value| (Reverse(value.len()), value.clone()));
        values.dedup();
        Self(values)
    }

    pub fn hide(&self, text: &mut String) {
        for secret in &self.0 {
            if text.contains(secret) {
                *text = text.replace(secret, HIDDEN);
            }
        }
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

    /// Where the longest end of `text` starts that more text could make a secret of.
    fn open_end(&self, text: &str) -> usize {
        let earliest = text.len().saturating_sub(self.0.first().map_or(0, String::len));
        let is_open = |start: &usize| {
            text.get(*start..).is_some_and(|end| {
                self.0.iter().any(|secret| secret.len() > end.len() && secret.starts_with(end))
            })
        };
        let open = (earliest..text.len()).find(is_open).unwrap_or(text.len());
        // A whole secret that reaches into that end has to wait with it.
        let whole = self.0.iter().flat_map(|secret| text.match_indices(secret));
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
            [call(json!({"a": ["[hidden] [hidden]"], "b": "4096 Some Author /some/folder"}))]
        );
    }

    #[test]
    fn the_password_of_a_url_is_a_secret() {
        let mut text = "postgres://app:long-p@ssword@db/app".to_owned();
        Secrets::among([("DATABASE_URL", &*text.clone())]).hide(&mut text);
        assert_eq!(text, "postgres://app:[hidden]@db/app");
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn no_secret_gets_through_in_pieces(
            parts in prop::collection::vec("sk-éabcdsk|sk-éabcdsk-long|sk-é|x ", 0..8),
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
