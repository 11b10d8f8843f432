//! Decides what is kept of a conversation's events, and splits that into blocks.
//!
//! A block is a run of events, compressed together. Its passages are the short pieces of its text
//! that a search finds, so that a long message is not found by words that are far apart in it.

use serde_json::Value;

use crate::agent::transcript::TimedEvent;
use crate::model::event::{Event, TurnOutcome};
use crate::model::mask::Secrets;
use crate::model::text;

/// The number of a passage among all that the index has ever had.
pub type PassageNumber = u32;

/// The size of text, and the number of events, at which a block ends. Larger blocks compress better,
/// but a search unpacks up to three for each hit.
pub const BLOCK_TEXT_BYTES: usize = 16 << 10;
const BLOCK_EVENTS: usize = 256;
/// The size to which a prompt or an answer is cut.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// The size to which a command or an error is cut.
const MAX_DETAIL_BYTES: usize = 2000;
const MAX_PASSAGE_BYTES: usize = 1000;

/// The fields of a tool's input that hold a command, or the name of a file.
const KEPT_FIELDS: [&str; 10] = [
    "command",
    "cmd",
    "file_path",
    "filePath",
    "path",
    "absolute_path",
    "dir_path",
    "notebook_path",
    "target_file",
    "target_directory",
];
const PATCH_START: &str = "*** Begin Patch";

/// Returns what is kept of an event, with its secrets masked, or `None` if nothing is.
pub fn keep(mut event: Event, secrets: &Secrets) -> Option<Event> {
    // Secrets are masked before a text is cut, or a part of one could be left.
    match &mut event {
        Event::Prompt { text } | Event::Text { text } | Event::Notice { text } => {
            secrets.mask(text);
            event.truncate_middle(MAX_MESSAGE_BYTES);
        }
        Event::ToolCall { name, input, .. } => {
            let summary = secrets.masked(&summarize_input(input)?);
            *input = text::truncate_middle(&summary, MAX_DETAIL_BYTES).into();
            *name = text::truncate_middle(&secrets.masked(name), MAX_DETAIL_BYTES);
        }
        Event::TurnEnded { outcome: TurnOutcome::Failed { reason, .. } } => {
            *reason = text::truncate_middle(&secrets.masked(reason), MAX_DETAIL_BYTES);
        }
        _ => return None,
    }
    Some(event)
}

/// Returns the command in a tool's input, or the files that it names. It leaves out their contents.
fn summarize_input(input: &Value) -> Option<String> {
    let patch = ["input", "patch", "patchText"].iter().find_map(|name| input.get(name));
    let field = KEPT_FIELDS.iter().find_map(|name| input.get(name)).or(patch).unwrap_or(input);
    let summary = match field {
        Value::String(text) => text.clone(),
        Value::Array(words) => words.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" "),
        _ => return None,
    };
    let Some((command, patch)) = summary.split_once(PATCH_START) else { return Some(summary) };
    let headers = patch.lines().filter_map(|line| line.strip_prefix("*** ")?.split_once(" File: "));
    let files: Vec<_> = headers.map(|(_action, file)| file).collect();
    Some(format!("{command}{}", files.join(" ")))
}

/// Returns the text of a kept event by which it can be found.
pub fn searchable_text(event: &Event) -> &str {
    match event {
        Event::Prompt { text } | Event::Text { text } => text,
        Event::ToolCall { input, .. } => input.as_str().unwrap_or_default(),
        _ => "",
    }
}

/// Splits kept events into the runs that become blocks.
pub fn split_into_blocks(events: &[TimedEvent]) -> impl Iterator<Item = &[TimedEvent]> {
    let mut text_bytes = 0;
    let mut event_count = 0;
    events.split_inclusive(move |timed| {
        text_bytes += searchable_text(&timed.event).len();
        event_count += 1;
        let is_full = text_bytes >= BLOCK_TEXT_BYTES || event_count >= BLOCK_EVENTS;
        if is_full {
            text_bytes = 0;
            event_count = 0;
        }
        is_full
    })
}

/// Returns the passages of a block in their order, each with its event.
///
/// The index refers to a passage by its place here, so a change needs a new format of the index.
pub fn passages(events: &[TimedEvent]) -> impl Iterator<Item = (&TimedEvent, &str)> {
    events.iter().flat_map(|timed| {
        let mut rest = searchable_text(&timed.event);
        std::iter::from_fn(move || {
            let (passage, after) = rest.split_at(passage_length(rest));
            rest = after;
            (!passage.is_empty()).then_some((timed, passage))
        })
    })
}

/// Returns the length of the first passage of `text`. It ends at a line or a word if it can.
fn passage_length(text: &str) -> usize {
    if text.len() <= MAX_PASSAGE_BYTES {
        return text.len();
    }
    let longest = &text[..text.floor_char_boundary(MAX_PASSAGE_BYTES)];
    let last_break =
        |separator| longest.rfind(separator).filter(|end| *end > MAX_PASSAGE_BYTES / 2);
    last_break('\n').or(last_break(' ')).map_or(longest.len(), |end| end + 1)
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tool_call_keeps_its_command_or_its_files_and_no_content() {
        let patch =
            "*** Begin Patch\n*** Update File: a.rs\n+CONTENT\n*** Add File: b.rs\n+CONTENT";
        for (input, summary) in [
            (json!({"command": ["bash", "-lc", "ls"]}), Some("bash -lc ls")),
            (json!({"file_path": "a.rs", "content": "CONTENT"}), Some("a.rs")),
            (json!(patch), Some("a.rs b.rs")),
            (json!({"patchText": patch}), Some("a.rs b.rs")),
            (json!({"query": "CONTENT"}), None),
        ] {
            assert_eq!(summarize_input(&input).as_deref(), summary);
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn the_passages_of_the_blocks_have_all_the_text(
            texts in prop::collection::vec(("[a 字\n]{1,5}", prop_oneof![1..3_usize, 1..9000_usize]), 0..12),
        ) {
            let to_event = |(piece, count): &(String, usize)| {
                let event = keep(Event::Text { text: piece.repeat(*count) }, &Secrets::default());
                TimedEvent { at: Timestamp::UNIX_EPOCH, event: event.unwrap() }
            };
            let events: Vec<_> = texts.iter().map(to_event).collect();
            let mut joined = String::new();
            for block in split_into_blocks(&events) {
                joined.extend(passages(block).map(|(_, passage)| passage));
            }
            let all_text: String = events.iter().map(|timed| searchable_text(&timed.event)).collect();
            prop_assert_eq!(joined, all_text);
        }
    }
}
