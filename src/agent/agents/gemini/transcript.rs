//! Reads Gemini's transcripts: `tmp/PROJECT/chats/*.jsonl`, and the `*.json` of older releases.
//!
//! A substitute home links to the real `tmp`, so conversations that Cyborgy starts are there too.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::home;
use crate::agent::transcript::content::{self, as_text};
use crate::agent::transcript::{
    self, Cursor, Excerpt, LineReader, TokenCounts, Transcript, TranscriptFormat, set_once,
};
use crate::error::Result;
use crate::model::event::Event;
use crate::model::limits;
use crate::sys::fs;

pub const FORMAT: TranscriptFormat = TranscriptFormat {
    list: |env, visit| {
        let projects = fs::list_dir(&home::real_home(env)?.join(".gemini/tmp"));
        let chats_dirs = projects.iter().map(|dir| dir.join("chats"));
        for dir in chats_dirs.filter(|dir| !dir.is_symlink()) {
            Transcript::visit_files(&dir, MAX_DEPTH, name_of, visit);
        }
        Ok(())
    },
    read,
    resume_arg: "--resume",
};

/// The depth of a subagent's file, which is in a folder that is named after its parent.
const MAX_DEPTH: usize = 2;
const REWIND_NOTICE: &str = "The user has taken back some of the messages above.";

/// Gemini writes a message again whenever it changes. This is what has been read of the last one.
#[derive(Default, Serialize, Deserialize)]
struct Reader {
    message_id: String,
    has_read_content: bool,
    tool_call_count: usize,
}

fn name_of(path: &Path) -> Option<&str> {
    transcript::jsonl_stem(path).or_else(|| path.file_name()?.to_str()?.strip_suffix(".json"))
}

fn read(transcript: &Transcript, cursor: &Cursor) -> Result<Excerpt> {
    let path = &transcript.path;
    let mut excerpt = match transcript::jsonl_stem(path) {
        Some(_) => transcript::read_lines::<Reader>(transcript, cursor)?,
        None => {
            let mut excerpt = Excerpt::new(transcript, Cursor::default());
            Reader::default().read_line(&transcript::read_document(path)?, &mut excerpt);
            excerpt
        }
    };
    let Some(chats_dir) = path.ancestors().find(|dir| dir.ends_with("chats")) else {
        return Ok(excerpt);
    };
    let folder = fs::read_text(&chats_dir.with_file_name(".project_root"), limits::PATH_BYTES);
    excerpt.details.folder = folder.ok().map(|folder| folder.trim_end().to_owned());
    if path.parent() != Some(chats_dir) {
        excerpt.details.is_subagent = true;
        excerpt.details.parent_id = transcript::ancestor_name(path, 1).map(str::to_owned);
    }
    Ok(excerpt)
}

impl LineReader for Reader {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt) {
        set_once(&mut excerpt.details.native_id, &line["sessionId"]);
        excerpt.details.is_subagent |= line["kind"] == "subagent";
        excerpt.set_time(content::first_of(line, &["startTime", "start_time"]));
        if line.get("$rewindTo").is_some() {
            excerpt.add(Event::Notice { text: REWIND_NOTICE.to_owned() });
        }
        // A `$set` or `$patch` record only restates messages that have had a line of their own.
        match content::first_of(line, &["messages", "history"]).as_array() {
            Some(messages) => {
                for message in messages {
                    self.read_message(message, excerpt);
                }
            }
            None => self.read_message(line, excerpt),
        }
    }
}

impl Reader {
    fn read_message(&mut self, message: &Value, excerpt: &mut Excerpt) {
        let Some(role) = content::first_of(message, &["type", "role"]).as_str() else { return };
        let id = as_text(&message["id"]);
        excerpt.set_time(content::first_of(message, &["timestamp", "ts"]));
        // `displayContent` is the prompt without the files that Gemini has pasted into it.
        let content = content::first_of(message, &["displayContent", "content", "parts"]);
        match role {
            "user" => excerpt.add_prompt(content),
            "error" => excerpt.add_error(content),
            "gemini" | "model" => {
                if id.is_empty() || id != self.message_id {
                    *self = Self { message_id: id.to_owned(), ..Self::default() };
                }
                self.read_answer(message, content, excerpt);
            }
            _ => {}
        }
    }

    fn read_answer(&mut self, message: &Value, content: &Value, excerpt: &mut Excerpt) {
        if !self.has_read_content {
            self.has_read_content = content::texts(content).any(|text| !text.is_empty());
            excerpt.add_answer(content);
        }
        let calls = message["toolCalls"].as_array().into_iter().flatten();
        for call in calls.skip(self.tool_call_count) {
            excerpt.add_tool_call(&call["name"], &call["args"]);
            self.tool_call_count += 1;
        }

        let usage = &message["tokens"];
        let mut tokens = TokenCounts::from_fields(usage, ["input", "output", "cached", ""]);
        tokens.input += content::count(&usage["tool"]);
        tokens.output += content::count(&usage["thoughts"]);
        let key = format!("{} {}", message["id"], message["timestamp"]);
        let model = as_text(&message["model"]);
        excerpt.add_usage(key, model, tokens.with_cache_out_of_input(), &Value::Null);
    }
}
