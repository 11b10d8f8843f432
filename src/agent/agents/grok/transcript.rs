//! Reads Grok's transcripts: `sessions/FOLDER/ID/updates.jsonl`, with `summary.json` beside it.
//!
//! `chat_history.jsonl` has no times and no usage, and loses what is compacted. It is read only
//! where there are no updates.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent::transcript::content::{self, as_text};
use crate::agent::transcript::{
    self, Cursor, Excerpt, LineReader, TokenCounts, Transcript, TranscriptFormat, set_once,
};
use crate::error::Result;

pub const FORMAT: TranscriptFormat = TranscriptFormat {
    list: |env, visit| {
        let sessions_dir = super::home_dir(env)?.join("sessions");
        Transcript::visit_files(&sessions_dir, MAX_DEPTH, name_of, visit);
        Ok(())
    },
    read,
    resume_arg: "--resume",
};

const MAX_DEPTH: usize = 3;
const UPDATES_FILE: &str = "updates.jsonl";
const PROMPT_CHUNK: &str = "user_message_chunk";
const ANSWER_CHUNK: &str = "agent_message_chunk";
const TOKEN_FIELDS: [&str; 4] =
    ["inputTokens", "outputTokens", "cachedReadTokens", "cacheCreationTokens"];

#[derive(Default, Serialize, Deserialize)]
struct Reader {
    /// The kind of the last chunks, and their text so far.
    #[serde(skip)]
    chunks: Option<(&'static str, String)>,
}

fn name_of(path: &Path) -> Option<&str> {
    let is_transcript = path.ends_with(UPDATES_FILE)
        || (path.ends_with("chat_history.jsonl") && !path.with_file_name(UPDATES_FILE).exists());
    transcript::ancestor_name(path, 1).filter(|_| is_transcript)
}

fn read(transcript: &Transcript, cursor: &Cursor) -> Result<Excerpt> {
    let summary = transcript::read_document(&transcript.path.with_file_name("summary.json"));
    let summary = summary.unwrap_or_default();
    // This is the time of the lines that have none of their own.
    let modified_at = as_text(&summary["updated_at"]).parse().unwrap_or(transcript.modified_at);
    let dated = Transcript { modified_at, ..transcript.clone() };
    let mut excerpt = transcript::read_lines::<Reader>(&dated, cursor)?;
    let details = &mut excerpt.details;
    details.native_id = Some(transcript.name.clone());
    set_once(&mut details.folder, &summary["info"]["cwd"]);
    if as_text(&summary["session_kind"]).starts_with("subagent") {
        details.is_subagent = true;
        set_once(&mut details.parent_id, &summary["parent_session_id"]);
    }
    Ok(excerpt)
}

impl LineReader for Reader {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt) {
        let update = &line["params"]["update"];
        let kind = as_text(&update["sessionUpdate"]);
        match self.chunks.take_if(|(chunk_kind, _)| *chunk_kind != kind) {
            Some((PROMPT_CHUNK, text)) => excerpt.add_prompt(&text.into()),
            Some((_, text)) => excerpt.add_answer(&text.into()),
            None => {}
        }
        excerpt.set_time(&line["timestamp"]);
        // A fork gives the lines that it copies a new time, but leaves this one as it was.
        excerpt.set_time(&line["params"]["_meta"]["agentTimestampMs"]);

        if let Some(chunk_kind) =
            [PROMPT_CHUNK, ANSWER_CHUNK].into_iter().find(|name| *name == kind)
        {
            let (_, text) = self.chunks.get_or_insert((chunk_kind, String::new()));
            text.extend(content::texts(&update["content"]));
        } else if kind == "tool_call" {
            excerpt.add_tool_call(&update["title"], &update["rawInput"]);
        } else if kind == "turn_completed" {
            for (model, usage) in update["usage"]["modelUsage"].as_object().into_iter().flatten() {
                let tokens =
                    TokenCounts::from_fields(usage, TOKEN_FIELDS).with_cache_out_of_input();
                let key = format!("{} {model}", update["prompt_id"]);
                excerpt.add_usage(key, model, tokens, &Value::Null);
            }
        } else {
            read_chat_message(line, excerpt);
        }
    }

    fn is_inside_text(&self) -> bool {
        self.chunks.is_some()
    }
}

fn read_chat_message(message: &Value, excerpt: &mut Excerpt) {
    match as_text(&message["type"]) {
        "user" if message["synthetic_reason"].is_null() => {
            // This message describes the machine and the project, and is not always marked.
            let is_context = |text: &str| text.starts_with("<user_info>");
            if !content::texts(&message["content"]).all(is_context) {
                excerpt.add_prompt(&message["content"]);
            }
        }
        "assistant" => {
            excerpt.add_answer(&message["content"]);
            for call in message["tool_calls"].as_array().into_iter().flatten() {
                excerpt.add_tool_call(&call["name"], &call["arguments"]);
            }
        }
        _ => {}
    }
}
