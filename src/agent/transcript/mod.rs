//! Reads the transcripts in which agents save their conversations.
//!
//! Each agent describes its format in its own `transcript.rs`. A reader never writes to the agent's
//! files, takes what it recognizes, and passes over the rest.

mod checksum;
pub(super) mod content;
mod lines;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::checksum::PrefixChecksum;
pub(super) use self::lines::{LineReader, read_lines};
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::{limits, text};
use crate::sys::env::Env;
use crate::sys::file_tree::{self, FoundFile};
use crate::sys::fs;

/// A Unix time above this is in milliseconds. As seconds, it would be after the year 5000.
const MAX_UNIX_SECONDS: i64 = 100_000_000_000;

/// How to find and read the transcripts of one agent.
#[derive(Debug)]
pub struct TranscriptFormat {
    /// Calls a function with each transcript on this machine.
    pub list: fn(&Env, &mut Visitor<'_>) -> Result<()>,
    /// Reads on from a cursor. A long transcript takes several calls.
    pub read: fn(&Transcript, &Cursor) -> Result<Excerpt>,
    /// The argument that resumes the conversation whose id follows it.
    pub resume_arg: &'static str,
}

/// A function that is called with each transcript.
pub type Visitor<'a> = dyn FnMut(Transcript) + 'a;

/// One saved conversation.
#[derive(Debug, Clone)]
pub struct Transcript {
    /// The name that tells it from the agent's other transcripts, even if its file is moved.
    pub name: String,
    pub path: PathBuf,
    pub modified_at: Timestamp,
    /// The size of its file, or zero if it is in a database.
    pub size: u64,
}

/// The place up to which a transcript has been read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The number of bytes, or of messages, that have been read.
    pub offset: u64,
    /// The checksum of the bytes that have been read, which shows whether a file has been edited.
    checksum: PrefixChecksum,
    /// The id of the message that was read last, which does the same for a database.
    pub(super) last_read: String,
    /// The time of the last record that had one.
    pub(super) time: Option<Timestamp>,
    /// What the agent's reader has to remember. It never holds text of the conversation.
    pub(super) state: Value,
}

/// What one call has read of a transcript.
#[derive(Debug, Default)]
pub struct Excerpt {
    /// Whether this is the start of the transcript, and so replaces all that was read before.
    pub is_start: bool,
    pub details: Details,
    /// The prompts, the answers, the tool calls and the errors that ended a turn.
    pub events: Vec<TimedEvent>,
    pub usage: Vec<UsageRecord>,
    /// The number of records that were damaged or too large.
    pub skipped_count: u64,
    /// The place from which to read on.
    pub cursor: Cursor,
    /// Whether there is more to read right now.
    pub has_more: bool,
    /// The time of the record that is being read.
    time: Timestamp,
}

/// What a transcript says about its conversation. An excerpt has only what its own records say.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Details {
    /// The id by which the agent resumes the conversation.
    pub native_id: Option<String>,
    /// The folder in which the conversation began.
    pub folder: Option<String>,
    /// Whether another conversation has started this one, and given it its task.
    pub is_subagent: bool,
    /// The id of the conversation that has started this one.
    pub parent_id: Option<String>,
    /// The id of the conversation that this one continues without repeating it.
    pub forked_from_id: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TimedEvent {
    pub at: Timestamp,
    pub event: Event,
}

/// What one call to a model has used.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct UsageRecord {
    /// A text that identifies the call. Repeated lines and forks give the same one again.
    pub key: String,
    pub at: Timestamp,
    pub model: String,
    pub tokens: TokenCounts,
    pub cost_usd: Option<f64>,
    /// If set, the cost is the running total of the series with this name, which a fork inherits.
    pub cost_series: Option<String>,
}

/// Numbers of tokens. No token is in two of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenCounts {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

impl Transcript {
    /// Calls `visit` with each regular file up to `max_depth` levels below `dir` for which `name_of`
    /// returns a name. No link is followed, as a sandboxed agent could make one to a hidden file.
    pub(super) fn visit_files(
        dir: &Path,
        max_depth: usize,
        name_of: fn(&Path) -> Option<&str>,
        visit: &mut Visitor<'_>,
    ) {
        let mut visit_file = |FoundFile { name, path, size, modified_at }| {
            visit(Self { name, path, modified_at, size });
        };
        file_tree::visit_files(dir, max_depth, &name_of, &mut visit_file);
    }

    /// Returns a text that changes whenever the transcript does.
    pub fn version(&self) -> String {
        format!("{} {}", self.size, self.modified_at.as_nanosecond())
    }

    /// Returns whether this may be a copy of the file at `path` from before that had `length` bytes.
    pub fn is_shorter_copy_of(&self, path: &Path, length: u64) -> bool {
        // A transcript in a database has no size.
        self.size > 0 && self.size < length && self.is_copy_of(path)
    }

    /// Returns whether this may be a copy of the file at `path`, in another folder.
    fn is_copy_of(&self, path: &Path) -> bool {
        self.path != path && self.path.file_name() == path.file_name()
    }

    /// Returns whether this holds a later state of its conversation than `other` does.
    pub fn is_later_than(&self, other: &Self) -> bool {
        // Agents append, so of two copies the longer is the later, whenever it was copied.
        if self.is_copy_of(&other.path) && self.size != other.size {
            return self.size > other.size;
        }
        self.modified_at > other.modified_at
    }
}

/// Reads a file that is a single JSON document.
pub(super) fn read_document(path: &Path) -> Result<Value> {
    let json = fs::read_text(path, limits::TRANSCRIPT_RECORD_BYTES)?;
    serde_json::from_str(&json).map_err(|error| Error::from(error).with_context(path.display()))
}

/// Returns the name of a JSON Lines file without its extension, and `None` for any other file.
pub(super) fn jsonl_stem(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()?.strip_suffix(".jsonl")
}

/// Returns the name of the folder that is `levels` above `path`.
pub(super) fn ancestor_name(path: &Path, levels: usize) -> Option<&str> {
    path.ancestors().nth(levels)?.file_name()?.to_str()
}

impl Excerpt {
    /// Returns an empty excerpt that begins at `cursor`.
    pub(super) fn new(transcript: &Transcript, cursor: Cursor) -> Self {
        let time = cursor.time.unwrap_or(transcript.modified_at);
        Self { is_start: cursor.offset == 0, cursor, time, ..Self::default() }
    }

    /// Takes `value` as the time of what follows, if it is an RFC 3339 time or a Unix time.
    pub(super) fn set_time(&mut self, value: &Value) {
        let time = match (value.as_str(), value.as_i64()) {
            (Some(text), _) => text.parse().ok(),
            (_, Some(number)) if number > MAX_UNIX_SECONDS => {
                Timestamp::from_millisecond(number).ok()
            }
            (_, Some(number)) if number > 0 => Timestamp::from_second(number).ok(),
            _ => None,
        };
        if let Some(time) = time {
            self.time = time;
            self.cursor.time = Some(time);
        }
    }

    pub(super) fn add(&mut self, event: Event) {
        self.events.push(TimedEvent { at: self.time, event });
    }

    /// Adds what the user has written in `content`, which may be a text or a list of parts.
    pub(super) fn add_prompt(&mut self, content: &Value) {
        let parts: Vec<_> = content::texts(content).map(content::without_injected_text).collect();
        let parts: Vec<_> =
            parts.iter().map(|part| part.trim()).filter(|part| !part.is_empty()).collect();
        if !parts.is_empty() {
            self.add(Event::Prompt { text: parts.join("\n") });
        }
    }

    /// Adds the texts and the tool calls in the `content` of a model's message.
    pub(super) fn add_answer(&mut self, content: &Value) {
        for part in content::parts(content) {
            if let Some(text) = content::text_of(part).filter(|text| !text.trim().is_empty()) {
                self.add(Event::Text { text: text.to_owned() });
            } else if content::is_tool_call(part) {
                self.add_tool_call(&part["name"], content::first_of(part, &["input", "arguments"]));
            }
        }
    }

    /// Adds a tool call. Its `input` may be JSON, or a text that holds JSON.
    pub(super) fn add_tool_call(&mut self, name: &Value, input: &Value) {
        let parsed = input.as_str().and_then(|text| serde_json::from_str(text).ok());
        let name = name.as_str().unwrap_or("tool").to_owned();
        let input = parsed.unwrap_or_else(|| input.clone());
        self.add(Event::ToolCall { id: String::new(), name, input });
    }

    /// Adds the error with which a turn has ended, such as a usage limit.
    pub(super) fn add_error(&mut self, message: &Value) {
        if let Some(reason) = content::texts(message).next() {
            self.add(Event::TurnEnded { outcome: TurnOutcome::failed(text::one_line(reason)) });
        }
    }

    /// Adds the usage of the model call that `key` identifies, unless it has used nothing. Agents
    /// report a `cost` of zero for a model whose price they do not know.
    pub(super) fn add_usage(
        &mut self,
        key: String,
        model: &str,
        tokens: TokenCounts,
        cost: &Value,
    ) {
        if tokens != TokenCounts::default() {
            let cost_usd = cost.as_f64().filter(|cost| *cost > 0.0);
            let model = model.to_owned();
            self.usage.push(UsageRecord {
                key,
                at: self.time,
                model,
                tokens,
                cost_usd,
                cost_series: None,
            });
        }
    }

    /// Adds the running total of what `model` has cost in the conversation that `series` names.
    pub(super) fn add_cost_total(&mut self, series: &str, model: &str, total_usd: f64) {
        let series = format!("{series} {model}");
        self.usage.push(UsageRecord {
            key: format!("{series} {total_usd} {}", self.time),
            at: self.time,
            model: model.to_owned(),
            tokens: TokenCounts::default(),
            cost_usd: Some(total_usd),
            cost_series: Some(series),
        });
    }
}

/// Sets `field` to `value` if that is a text, unless an earlier record has set it.
pub(super) fn set_once(field: &mut Option<String>, value: &Value) {
    if field.is_none() {
        *field = value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    }
}

impl TokenCounts {
    /// Reads the counts from the fields of `usage` that `names` gives, in the order of this struct.
    pub(super) fn from_fields(usage: &Value, names: [&str; 4]) -> Self {
        let [input, output, cache_read, cache_write] =
            names.map(|name| content::count(&usage[name]));
        Self { input, output, cache_read, cache_write }
    }

    /// Corrects the counts of an agent whose input includes the tokens of the cache.
    pub(super) fn with_cache_out_of_input(self) -> Self {
        Self { input: self.input.saturating_sub(self.cache_read + self.cache_write), ..self }
    }

    pub fn total(&self) -> u64 {
        self.input + self.output + self.cache_read + self.cache_write
    }
}

impl std::ops::AddAssign for TokenCounts {
    fn add_assign(&mut self, other: Self) {
        self.input += other.input;
        self.output += other.output;
        self.cache_read += other.cache_read;
        self.cache_write += other.cache_write;
    }
}
