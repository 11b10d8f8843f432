//! Reads Copilot's transcripts: `session-state/ID/events.jsonl`, or `ID.jsonl` in older releases.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent::transcript::content::as_text;
use crate::agent::transcript::{
    self, Excerpt, LineReader, TokenCounts, Transcript, TranscriptFormat, set_once,
};

pub const FORMAT: TranscriptFormat = TranscriptFormat {
    list: |env, visit| {
        let sessions_dir = super::home_dir(env)?.join(SESSIONS_DIR);
        Transcript::visit_files(&sessions_dir, MAX_DEPTH, name_of, visit);
        Ok(())
    },
    read: transcript::read_lines::<Reader>,
    resume_arg: "--resume",
};

const SESSIONS_DIR: &str = "session-state";
const MAX_DEPTH: usize = 2;
const TOKEN_FIELDS: [&str; 4] =
    ["inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens"];

#[derive(Default, Serialize, Deserialize)]
struct Reader {
    /// Whether the file has a record for each model call, which makes its totals needless.
    has_usage_records: bool,
}

fn name_of(path: &Path) -> Option<&str> {
    match (transcript::ancestor_name(path, 1)?, transcript::jsonl_stem(path)?) {
        (SESSIONS_DIR, id) | (id, "events") => Some(id),
        _ => None,
    }
}

impl LineReader for Reader {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt) {
        excerpt.set_time(&line["timestamp"]);
        let data = &line["data"];
        match as_text(&line["type"]) {
            "session.start" => {
                set_once(&mut excerpt.details.native_id, &data["sessionId"]);
                set_once(&mut excerpt.details.folder, &data["context"]["cwd"]);
            }
            // A prompt with a source comes from a skill, and one with an agent's id is for a subagent.
            "user.message" if as_text(&data["source"]).starts_with("skill") => {}
            "user.message" if line["agentId"].is_null() => excerpt.add_prompt(&data["content"]),
            "assistant.message" => {
                excerpt.add_answer(&data["content"]);
                for call in data["toolRequests"].as_array().into_iter().flatten() {
                    excerpt.add_tool_call(&call["name"], &call["arguments"]);
                }
            }
            "session.error" => excerpt.add_error(&data["message"]),
            "session.usage_record" => {
                self.has_usage_records = true;
                let usage = &data["usage"];
                add_usage(line["id"].to_string(), as_text(&usage["model"]), usage, excerpt);
            }
            "session.shutdown" if !self.has_usage_records => {
                // These totals grow when the conversation is resumed, and the largest counts.
                for (model, metrics) in data["modelMetrics"].as_object().into_iter().flatten() {
                    let key = format!("{} {model}", data["sessionStartTime"]);
                    add_usage(key, model, &metrics["usage"], excerpt);
                }
            }
            _ => {}
        }
    }
}

fn add_usage(key: String, model: &str, usage: &Value, excerpt: &mut Excerpt) {
    let tokens = TokenCounts::from_fields(usage, TOKEN_FIELDS).with_cache_out_of_input();
    // Copilot's `cost` counts premium requests, and not dollars.
    excerpt.add_usage(key, model, tokens, &Value::Null);
}
