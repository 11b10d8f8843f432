//! Reads Claude Code's transcripts: `projects/FOLDER/ID.jsonl`, and `ID/subagents/*.jsonl` there.

use std::path::Path;

use memchr::memmem;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent::transcript::content::{self, as_text};
use crate::agent::transcript::{
    self, Cursor, Excerpt, LineReader, TokenCounts, Transcript, TranscriptFormat, set_once,
};
use crate::error::Result;

pub const FORMAT: TranscriptFormat = TranscriptFormat {
    list: |env, visit| {
        let projects_dir = super::config_dir(env)?.join("projects");
        Transcript::visit_files(&projects_dir, MAX_DEPTH, name_of, visit);
        Ok(())
    },
    read,
    resume_arg: "--resume",
};

/// The depth of the transcripts of a workflow's subagents.
const MAX_DEPTH: usize = 6;
const TOKEN_FIELDS: [&str; 4] =
    ["input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];

#[derive(Default, Serialize, Deserialize)]
struct Reader;

/// Returns the name of a transcript. A subagent's id is short enough to occur twice, so its name
/// starts at the folder of its parent.
fn name_of(path: &Path) -> Option<&str> {
    let stem = transcript::jsonl_stem(path)?;
    let Some(subagents_dir) = find_subagents_dir(path) else { return Some(stem) };
    let project_dir = subagents_dir.ancestors().nth(2)?;
    path.strip_prefix(project_dir).ok()?.to_str()
}

/// Returns the `subagents` folder that a subagent's transcript is in, if it is in one.
fn find_subagents_dir(path: &Path) -> Option<&Path> {
    if !is_subagent_file(path) {
        return None;
    }
    path.ancestors().find(|dir| dir.ends_with("subagents"))
}

fn is_subagent_file(path: &Path) -> bool {
    transcript::jsonl_stem(path).is_some_and(|stem| stem.starts_with("agent-"))
}

fn read(transcript: &Transcript, cursor: &Cursor) -> Result<Excerpt> {
    let mut excerpt = transcript::read_lines::<Reader>(transcript, cursor)?;
    let details = &mut excerpt.details;
    // Older releases keep a subagent's file beside that of its parent, whose id its lines have.
    if is_subagent_file(&transcript.path) {
        let subagents_dir = find_subagents_dir(&transcript.path);
        let parent_id = subagents_dir.and_then(|dir| transcript::ancestor_name(dir, 1));
        details.parent_id = parent_id.map(str::to_owned).or(details.native_id.take());
        details.is_subagent = true;
    }
    // A fork's lines may have the id of the conversation from which they were copied.
    details.native_id = transcript::jsonl_stem(&transcript.path).map(str::to_owned);
    Ok(excerpt)
}

impl LineReader for Reader {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt) {
        excerpt.set_time(&line["timestamp"]);
        set_once(&mut excerpt.details.native_id, &line["sessionId"]);
        set_once(&mut excerpt.details.folder, content::first_of(line, &["cwd", "project"]));
        let content = &line["message"]["content"];
        match as_text(&line["type"]) {
            "user" if line["isMeta"] == true || line["isCompactSummary"] == true => {}
            "user" => excerpt.add_prompt(content),
            "assistant" if line["isApiErrorMessage"] == true => excerpt.add_error(content),
            "assistant" if line["message"]["model"] == "<synthetic>" => {}
            "assistant" => {
                excerpt.add_answer(content);
                add_usage(line, excerpt);
            }
            // This is a prompt that the user has sent while the agent was at work.
            "attachment" if line["attachment"]["type"] == "queued_command" => {
                excerpt.add_prompt(&line["attachment"]["prompt"]);
            }
            "tool_use" => excerpt.add_tool_call(&line["name"], &line["input"]),
            "cost-state" if line["hasUnknownModelCost"] != true => add_cost_totals(line, excerpt),
            _ => {}
        }
    }

    /// Skips the results of tools, which are most of a transcript. A quote inside a JSON string is
    /// escaped, so no text of the conversation can match here.
    fn can_skip(line: &[u8]) -> bool {
        let contains = |needle: &[u8]| memmem::find(line, needle).is_some();
        contains(br#""type":"tool_result""#)
            && !contains(br#""type":"text""#)
            && !contains(br#""role":"assistant""#)
    }
}

/// Adds the usage of a message. Each part of the message has a line that repeats it.
fn add_usage(line: &Value, excerpt: &mut Excerpt) {
    let message = &line["message"];
    let message_id = message["id"].as_str().unwrap_or(as_text(&line["uuid"]));
    let request_id = as_text(content::first_of(line, &["requestId", "requestRef"]));
    let tokens = TokenCounts::from_fields(&message["usage"], TOKEN_FIELDS);
    let key = format!("{message_id} {request_id}");
    excerpt.add_usage(key, as_text(&message["model"]), tokens, &line["costUSD"]);
}

fn add_cost_totals(line: &Value, excerpt: &mut Excerpt) {
    for (model, usage) in line["modelUsage"].as_object().into_iter().flatten() {
        // A suffix such as `[1m]` selects a context size, and is not in the messages' model.
        let (name, _) = model.split_once('[').unwrap_or((model, ""));
        if let Some(total_usd) = usage["costUSD"].as_f64() {
            excerpt.add_cost_total(&format!("{} {model}", line["startTime"]), name, total_usd);
        }
    }
}
