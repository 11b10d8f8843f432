//! Reads the content of a message, which the agents save in much the same ways.

use serde_json::Value;

use crate::prompt::{brief, handover};

/// The largest number of tokens that one record is believed to have used.
const MAX_TOKEN_COUNT: u64 = 1 << 36;

/// The types of the parts that hold a message's text.
const TEXT_TYPES: [&str; 3] = ["text", "input_text", "output_text"];
const TOOL_CALL_TYPES: [&str; 4] = ["tool_use", "tool_call", "tool-call", "toolCall"];

/// The tags around the text that an agent adds to what the user has written.
const INJECTED_TAGS: [&str; 28] = [
    "additional_data",
    "attached_files",
    "bash-stderr",
    "bash-stdout",
    "command-message",
    "current_datetime",
    "environment_context",
    "git_status",
    "hook_context",
    "ide_opened_file",
    "ide_selection",
    "local-command-caveat",
    "local-command-stderr",
    "local-command-stdout",
    "reminder",
    "session_context",
    "skill",
    "state_snapshot",
    "subagent_notification",
    "system-reminder",
    "system_reminder",
    "task-notification",
    "timestamp",
    "turn_aborted",
    "user-prompt-submit-hook",
    "user_info",
    "user_instructions",
    "user_shell_command",
];
/// The tags that an agent puts around what the user has written.
const WRAPPING_TAGS: [&str; 4] = ["bash-input", "command-args", "command-name", "user_query"];
/// The starts of the texts that an agent writes in the user's name.
const INJECTED_PREFIXES: [&str; 3] = [
    "# AGENTS.md instructions",
    "[Request interrupted by user",
    "Caveat: The messages below were generated",
];

/// Returns the parts of `content`, which may be a list of them or a single one.
pub fn parts(content: &Value) -> &[Value] {
    content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice)
}

/// Returns the text of a part, unless that is a model's reasoning or no text at all.
pub fn text_of(part: &Value) -> Option<&str> {
    let is_text = part["type"].as_str().is_none_or(|kind| TEXT_TYPES.contains(&kind));
    let text = part["text"].as_str().filter(|_| is_text && part["thought"] != true);
    part.as_str().or(text)
}

/// Returns the texts of the parts of `content`.
pub fn texts(content: &Value) -> impl Iterator<Item = &str> {
    parts(content).iter().filter_map(text_of)
}

pub fn is_tool_call(part: &Value) -> bool {
    part["type"].as_str().is_some_and(|kind| TOOL_CALL_TYPES.contains(&kind))
}

/// Returns the first of the fields `names` that `object` has, or else null.
pub fn first_of<'a>(object: &'a Value, names: &[&str]) -> &'a Value {
    let mut fields = names.iter().map(|name| &object[*name]);
    fields.find(|field| !field.is_null()).unwrap_or(&Value::Null)
}

/// Returns `value` if it is a text, and otherwise an empty text.
pub fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns `value` if it is a plausible number of tokens, and otherwise zero.
pub fn count(value: &Value) -> u64 {
    value.as_u64().filter(|count| *count <= MAX_TOKEN_COUNT).unwrap_or(0)
}

/// Returns what the user has written of a prompt. Text is added only at its start or its end, so
/// the same tags in the middle are the user's own.
pub fn without_injected_text(prompt: &str) -> String {
    let mut rest = prompt.trim();
    let mut written_parts = Vec::new();
    while !INJECTED_PREFIXES.iter().any(|prefix| rest.starts_with(prefix)) {
        if let Some((_, after)) = split_leading_element(rest, &INJECTED_TAGS) {
            rest = after;
        } else if let Some((inner, after)) = split_leading_element(rest, &WRAPPING_TAGS) {
            written_parts.push(without_cyborgys_text(inner));
            rest = after;
        } else {
            written_parts.push(without_cyborgys_text(without_trailing_reminders(rest)));
            break;
        }
    }
    written_parts.retain(|part| !part.is_empty());
    written_parts.join(" ")
}

/// If `text` starts with an element that has one of `tags`, returns its content and what follows it.
fn split_leading_element<'a>(text: &'a str, tags: &[&str]) -> Option<(&'a str, &'a str)> {
    let after_bracket = text.strip_prefix('<')?;
    let tag = tags.iter().find(|tag| {
        after_bracket.strip_prefix(**tag).is_some_and(|rest| rest.starts_with(['>', ' ']))
    })?;
    let (_, rest) = after_bracket.split_once('>')?;
    let (inner, after) = rest.split_once(&format!("</{tag}>"))?;
    Some((inner.trim(), after.trim_start()))
}

fn without_trailing_reminders(mut text: &str) -> &str {
    while let Some(rest) = text.strip_suffix("</system-reminder>")
        && let Some((before, _)) = rest.rsplit_once("<system-reminder>")
    {
        text = before.trim_end();
    }
    text
}

/// Removes the instructions, the handover and the notes that Cyborgy puts around a prompt.
fn without_cyborgys_text(text: &str) -> &str {
    let preface = split_leading_element(text, &["instructions"]);
    let own_preface = preface.filter(|(inner, _)| brief::is_own_prompt(inner));
    let text = own_preface.map_or(text, |(_, after)| after);
    brief::strip_prompt_notes(handover::strip_from_prompt(text))
}
