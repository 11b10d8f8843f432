//! Reads PI's transcripts: `sessions/FOLDER/TIME_ID.jsonl`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent::transcript::content::as_text;
use crate::agent::transcript::{
    self, Excerpt, LineReader, TokenCounts, Transcript, TranscriptFormat, set_once,
};

pub const FORMAT: TranscriptFormat = TranscriptFormat {
    list: |env, visit| {
        let sessions_dir = super::config_dir(env)?.join("sessions");
        Transcript::visit_files(&sessions_dir, MAX_DEPTH, transcript::jsonl_stem, visit);
        Ok(())
    },
    read: transcript::read_lines::<Reader>,
    resume_arg: "--session",
};

const MAX_DEPTH: usize = 2;
const TOKEN_FIELDS: [&str; 4] = ["input", "output", "cacheRead", "cacheWrite"];

#[derive(Default, Serialize, Deserialize)]
struct Reader;

impl LineReader for Reader {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt) {
        excerpt.set_time(&line["timestamp"]);
        if line["type"] == "session" {
            set_once(&mut excerpt.details.native_id, &line["id"]);
            set_once(&mut excerpt.details.folder, &line["cwd"]);
        }
        // A compaction has no message. Its summary only restates the lines above, but has its usage.
        let message = line.get("message").unwrap_or(line);
        match as_text(&message["role"]) {
            "user" => excerpt.add_prompt(&message["content"]),
            "assistant" => {
                excerpt.add_answer(&message["content"]);
                excerpt.add_error(&message["errorMessage"]);
            }
            "bashExecution" => excerpt.add_tool_call(&"bash".into(), &message["command"]),
            _ => {}
        }

        let usage = &message["usage"];
        if usage.is_object() {
            let key = format!("{} {}", line["id"], line["timestamp"]);
            let tokens = TokenCounts::from_fields(usage, TOKEN_FIELDS);
            excerpt.add_usage(key, as_text(&message["model"]), tokens, &usage["cost"]["total"]);
        }
    }
}
