//! Reads Codex's transcripts: `sessions/YEAR/MONTH/DAY/rollout-*.jsonl`, and the archived ones.

use memchr::memmem;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config;
use crate::agent::transcript::content::{self, as_text};
use crate::agent::transcript::{
    self, Excerpt, LineReader, TokenCounts, Transcript, TranscriptFormat, set_once,
};

pub const FORMAT: TranscriptFormat = TranscriptFormat {
    list: |env, visit| {
        let home = config::home_dir(env)?;
        for dir in ["sessions", "archived_sessions"] {
            Transcript::visit_files(&home.join(dir), MAX_DEPTH, transcript::jsonl_stem, visit);
        }
        Ok(())
    },
    read: transcript::read_lines::<Reader>,
    resume_arg: "resume",
};

const MAX_DEPTH: usize = 4;
const TOKEN_FIELDS: [&str; 4] =
    ["input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens"];
/// The number of bytes at the start of a line in which its types are.
const HEAD_BYTES: usize = 160;

#[derive(Default, Serialize, Deserialize)]
struct Reader {
    model: String,
    /// The id of the turn, or in older releases of the oldest conversation that this one repeats.
    /// It is the same where a fork repeats a line.
    origin: String,
    has_read_header: bool,
    /// Whether the file has a record for each model call, which makes its running totals needless.
    has_usage_records: bool,
}

impl LineReader for Reader {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt) {
        excerpt.set_time(content::first_of(line, &["timestamp", "created_at"]));
        let payload = &line["payload"];
        match as_text(&line["type"]) {
            "session_meta" => self.read_header(payload, excerpt),
            "turn_context" => {
                self.model = as_text(&payload["model"]).to_owned();
                if let Some(turn_id) = payload["turn_id"].as_str() {
                    self.origin = turn_id.to_owned();
                }
            }
            "response_item" => {
                // A message that the user has not typed has no place in the order of their input.
                let metadata = &line["metadata"];
                let is_injected = payload["role"] == "user"
                    && metadata["history_sequence"].is_number()
                    && metadata["user_input_order"].is_null();
                if !is_injected {
                    read_item(payload, excerpt);
                }
            }
            "token_usage_record" => {
                self.has_usage_records = true;
                let total = &payload["thread_token_usage"]["total_tokens"];
                let key = format!("{} {} {total}", payload["turn_id"], payload["response_id"]);
                let model = payload["model"].as_str().unwrap_or(&self.model);
                excerpt.add_usage(key, model, token_counts(&payload["usage"]), &Value::Null);
            }
            "event_msg" => self.read_event(payload, excerpt),
            // The first releases wrote the header and the items without an envelope.
            "" if line["id"].is_string() && line["role"].is_null() => {
                self.read_header(line, excerpt)
            }
            _ => read_item(line, excerpt),
        }
    }

    /// Skips the results of tools, which are most of a transcript.
    fn can_skip(line: &[u8]) -> bool {
        let head = &line[..line.len().min(HEAD_BYTES)];
        let markers = [&br#"_call_output""#[..], br#""item_completed""#, br#""exec_command_end""#];
        markers.iter().any(|marker| memmem::find(head, marker).is_some())
    }
}

impl Reader {
    /// Reads the line that describes a conversation. A fork may repeat that of its parent after its own.
    fn read_header(&mut self, header: &Value, excerpt: &mut Excerpt) {
        self.origin = as_text(content::first_of(header, &["forked_from_id", "id"])).to_owned();
        if std::mem::replace(&mut self.has_read_header, true) {
            return;
        }
        let details = &mut excerpt.details;
        set_once(&mut details.native_id, &header["id"]);
        set_once(&mut details.folder, &header["cwd"]);
        let subagent = &header["source"]["subagent"];
        details.is_subagent = !subagent.is_null();
        set_once(&mut details.parent_id, &subagent["thread_spawn"]["parent_thread_id"]);
        set_once(&mut details.forked_from_id, &header["history_base"]["thread_id"]);
    }

    fn read_event(&self, event: &Value, excerpt: &mut Excerpt) {
        match as_text(&event["type"]) {
            "token_count" if !self.has_usage_records => {
                // The same count is repeated whenever the rate limits change.
                let info = &event["info"];
                let key = format!("{} {}", self.origin, info["total_token_usage"]["total_tokens"]);
                let tokens = token_counts(&info["last_token_usage"]);
                excerpt.add_usage(key, &self.model, tokens, &Value::Null);
            }
            "error" => excerpt.add_error(&event["message"]),
            "task_complete" => excerpt.add_error(&event["error"]["message"]),
            _ => {}
        }
    }
}

fn read_item(item: &Value, excerpt: &mut Excerpt) {
    let content = content::first_of(item, &["content", "message"]);
    match (as_text(&item["type"]), as_text(&item["role"])) {
        ("message" | "", "user") => excerpt.add_prompt(content),
        ("message" | "", "assistant") => excerpt.add_answer(content),
        ("function_call" | "custom_tool_call" | "local_shell_call" | "tool_call", _) => {
            let name = item.get("name").unwrap_or(&item["function"]["name"]);
            excerpt.add_tool_call(name, content::first_of(item, &["arguments", "input", "action"]));
        }
        _ => {}
    }
}

fn token_counts(usage: &Value) -> TokenCounts {
    TokenCounts::from_fields(usage, TOKEN_FIELDS).with_cache_out_of_input()
}
