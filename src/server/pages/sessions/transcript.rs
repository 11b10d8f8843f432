//! Turns a session's events into the blocks of HTML that its page shows.
//!
//! A block's id is the number of its first event. Some blocks grow: a text when its next piece
//! arrives, and a tool call when its result arrives. Reading the events again from
//! [`Transcript::cursor`] produces the same blocks with the same ids. A page that replaces blocks
//! by id therefore has no gaps and no duplicates, however often it reconnects.

use std::collections::BTreeMap;

use anstream::adapter::strip_str;
use jiff::Timestamp;
use maud::{Markup, html};
use serde_json::Value;

use super::new::agent_title;
use crate::model::approval::{describe_decision, format_fields};
use crate::model::event::{Event, StageState, TurnOutcome};
use crate::model::session::StoredEvent;
use crate::model::text;
use crate::server::pages::components::{Tone, badge, render_inline_code};
use crate::server::pages::markdown;

/// The size at which a text continues in a new block. There is a limit because the whole block is
/// sent again each time that it grows.
const MAX_TEXT_BLOCK_BYTES: usize = 48 << 10;
/// The higher limit that applies while a text ends inside a fenced code block.
const MAX_TEXT_BLOCK_BYTES_IN_CODE: usize = 8 * MAX_TEXT_BLOCK_BYTES;
/// The size limit for showing a prompt, or a tool's input or output. The middle of a longer one is
/// left out.
const MAX_SHOWN_BYTES: usize = 16 << 10;
/// The length to which a tool's name and input are each shortened in the summary line of a call.
const MAX_SUMMARY_CHARS: usize = 200;
/// The names that agents use for the input field that best summarizes a tool call, in order of
/// preference.
const SUMMARY_FIELDS: [&str; 9] =
    ["command", "cmd", "file_path", "filePath", "path", "pattern", "query", "url", "text"];

/// Groups a session's events into blocks, and tracks which blocks have to be sent to the page.
#[derive(Default)]
pub struct Transcript {
    /// The blocks that have not been rendered yet or that may still grow, by id.
    blocks: BTreeMap<u64, Block>,
    /// The id of the text or thinking block that is open, which means that it may still grow.
    open_text: Option<u64>,
    /// The block id of each tool call that has no result yet, by the call's id.
    open_calls: BTreeMap<String, u64>,
    /// The number of the last event that has been read.
    last_event_number: u64,
    is_pipeline: bool,
}

/// One item of the transcript, such as a prompt, a text or a tool call.
struct Block {
    turn: u32,
    time: Timestamp,
    /// The block's first event. The later pieces of a text are appended to it.
    event: Event,
    /// The result, if the block is a tool call that has finished.
    result: Option<ToolResult>,
    /// The id of the request for approval, if the block is a tool call that has needed one.
    request_id: Option<String>,
    is_denied: bool,
    /// Whether the block is new or has grown since the last [`Transcript::take_changes`].
    has_changed: bool,
}

struct ToolResult {
    output: String,
    is_error: bool,
}

impl Transcript {
    /// Creates a transcript for the events that come after the one numbered `cursor`.
    pub fn starting_after(cursor: u64, is_pipeline: bool) -> Self {
        Self { last_event_number: cursor, is_pipeline, ..Self::default() }
    }

    /// Adds the next event, which starts a new block, extends an open one, or is not shown.
    pub fn push(&mut self, entry: StoredEvent) {
        let StoredEvent { number, turn, time, event } = entry;
        self.last_event_number = number;
        if self.try_extend_open_text(&event) {
            return;
        }
        match &event {
            Event::Text { .. } | Event::Thinking { .. } => self.open_text = Some(number),
            Event::Conversation { .. }
            | Event::Tokens(_)
            | Event::Unknown(_)
            | Event::Pipeline { .. }
            | Event::TurnStarted { .. } => return,
            // The request and its buttons are in a panel. The transcript has only the decision.
            Event::ApprovalRequest { id, input, .. } => {
                self.open_text = None;
                self.note_request(id, input);
                return;
            }
            Event::ToolResult { id, output, is_error } => {
                self.open_text = None;
                self.finish_call(id, output, *is_error);
                return;
            }
            Event::ToolCall { id, .. } => {
                self.open_text = None;
                self.open_calls.insert(id.clone(), number);
            }
            Event::TurnEnded { .. } | Event::Rollover { .. } | Event::Stage { .. } => {
                self.open_text = None;
                self.open_calls.clear();
            }
            Event::Decision { id, is_allowed, .. } => {
                self.open_text = None;
                for block in
                    self.blocks.values_mut().filter(|block| block.request_id.as_ref() == Some(id))
                {
                    block.is_denied = !is_allowed;
                    block.has_changed = true;
                }
            }
            Event::Notice { .. } | Event::Report { .. } | Event::File { .. } => {
                self.open_text = None;
            }
            // The user can send a prompt in the middle of the agent's text, which stays open.
            Event::Prompt { .. } => {}
        }
        let block = Block {
            turn,
            time,
            event,
            result: None,
            request_id: None,
            is_denied: false,
            has_changed: true,
        };
        self.blocks.insert(number, block);
    }

    /// Ties a request for approval to the open call with the same input, or else to the latest one.
    fn note_request(&mut self, request_id: &str, request_input: &Value) {
        let rank = |block_id: &&u64| {
            let event = self.blocks.get(block_id).map(|block| &block.event);
            (
                matches!(event, Some(Event::ToolCall { input, .. }) if input == request_input),
                **block_id,
            )
        };
        let block_id = self.open_calls.values().max_by_key(rank).copied();
        if let Some(block) = block_id.and_then(|id| self.blocks.get_mut(&id)) {
            block.request_id = Some(request_id.to_owned());
        }
    }

    /// Appends `event` to the open text or thinking block, if the two are of the same kind and the
    /// block has room. Returns whether `event` was appended.
    fn try_extend_open_text(&mut self, event: &Event) -> bool {
        let Some(block_id) = self.open_text else { return false };
        let Some(block) = self.blocks.get_mut(&block_id) else { return false };
        match (&mut block.event, event) {
            (Event::Text { text }, Event::Text { text: next_piece })
            | (Event::Thinking { text }, Event::Thinking { text: next_piece })
                if can_grow(text) =>
            {
                text.push_str(next_piece);
                block.has_changed = true;
                true
            }
            _ => false,
        }
    }

    /// Adds a result to the block of its tool call. Ignores a result whose call is not open.
    fn finish_call(&mut self, call_id: &str, output: &str, is_error: bool) {
        if let Some(block_id) = self.open_calls.remove(call_id)
            && let Some(block) = self.blocks.get_mut(&block_id)
        {
            let output = text::truncate_middle(&strip_str(output).to_string(), MAX_SHOWN_BYTES);
            block.result = Some(ToolResult { output, is_error });
            block.has_changed = true;
        }
    }

    /// Returns the number of the event after which a page that reconnects has to resume. That is
    /// the event before the first block that may still grow, or else the last event.
    pub fn cursor(&self) -> u64 {
        let open_block_ids = self.open_calls.values().copied().chain(self.open_text);
        match open_block_ids.min() {
            Some(first_open_id) => first_open_id - 1,
            None => self.last_event_number,
        }
    }

    /// Renders the blocks that are new or have grown since the last call. Afterwards, the
    /// transcript keeps only the blocks that may still grow.
    pub fn take_changes(&mut self) -> Vec<Markup> {
        let mut changed_blocks: Vec<(&u64, &Block)> =
            self.blocks.iter().filter(|(_, block)| block.has_changed).collect();
        // Sorting by turn puts a queued prompt below the running turn. `app.js` keeps this order.
        changed_blocks.sort_by_key(|(_, block)| block.turn);
        let mut items = Vec::new();
        for (id, block) in changed_blocks {
            if let Some(content) = block.render(self.is_pipeline) {
                items.push(html! { li id={ "e" (id) } data-turn=(block.turn) { (content) } });
            }
        }

        for block in self.blocks.values_mut() {
            block.has_changed = false;
        }
        self.blocks.retain(|id, _| {
            self.open_text == Some(*id) || self.open_calls.values().any(|open_id| open_id == id)
        });
        items
    }
}

impl Block {
    /// Renders the block's content. Returns `None` if there is nothing to show for its event.
    fn render(&self, is_pipeline: bool) -> Option<Markup> {
        let content = match &self.event {
            Event::Prompt { text } => html! {
                div.prompt {
                    span.unseen { "You: " }
                    (text::truncate_middle(text, MAX_SHOWN_BYTES))
                }
                p.caption { (local_time(self.time)) }
            },
            // A pipeline's text may be a command's output, which Markdown rendering would alter.
            Event::Text { text } if is_pipeline => html! { pre { (strip_str(text)) } },
            Event::Report { text } => {
                html! { section.card.report { (markdown::render(text, markdown::LineBreaks::Reflowed)) } }
            }
            Event::Text { text } => markdown::render(text, markdown::LineBreaks::Kept),
            Event::Thinking { text } => html! {
                details.fold {
                    summary { span.muted { "Thinking" } }
                    pre { (text) }
                }
            },
            Event::ToolCall { name, input, .. } => {
                render_tool_call(name, input, self.result.as_ref(), self.is_denied)
            }
            Event::Decision { is_allowed, reply, always, .. } => {
                let decision = describe_decision(*is_allowed, reply, always.as_deref());
                let tone = if *is_allowed { Tone::Good } else { Tone::Bad };
                status_line(
                    tone,
                    html! { "You " (render_inline_code(&text::escape_control(&decision))) },
                )
            }
            Event::Notice { text } => status_line(Tone::Warning, html! { (text) }),
            Event::Rollover { reason, agent } => {
                let message = html! {
                    (agent_title(agent)) " carries on in a fresh conversation, as " (reason) "."
                };
                status_line(Tone::Busy, message)
            }
            Event::File { id, name, size } => {
                let message = html! {
                    "Sent you "
                    a href={ "/files/" (id) } { bdi { (text::escape_control(name)) } }
                    " (" (text::format_bytes(*size)) ")"
                };
                status_line(Tone::Busy, message)
            }
            Event::Stage { name, state: StageState::Running, text } => html! {
                h2.stage {
                    bdi { (name) }
                    span.muted { (text) " · " (local_time(self.time)) }
                }
            },
            Event::Stage { state: StageState::Passed, text, .. } => {
                status_line(Tone::Good, html! { (text) })
            }
            Event::Stage { state: StageState::Unresolved, text, .. } => {
                status_line(Tone::Warning, html! { (text) })
            }
            Event::Stage { state: StageState::Failed, text, .. } => {
                status_line(Tone::Bad, html! { (text) })
            }
            Event::TurnEnded { outcome: TurnOutcome::Completed } => return None,
            Event::TurnEnded { outcome } => render_incomplete_turn(outcome, is_pipeline),
            Event::Conversation { .. }
            | Event::Tokens(_)
            | Event::Unknown(_)
            | Event::Pipeline { .. }
            | Event::TurnStarted { .. }
            | Event::ApprovalRequest { .. }
            | Event::ToolResult { .. } => return None,
        };
        Some(content)
    }
}

/// Renders a time in UTC, which `app.js` changes to the user's own time zone.
fn local_time(time: Timestamp) -> Markup {
    html! { time.local datetime=(time.strftime("%FT%TZ")) { (time.strftime("%F %R UTC")) } }
}

/// Renders a short message with a coloured bar at its side.
fn status_line(tone: Tone, message: Markup) -> Markup {
    html! { p class={ "remark " (tone.css_class()) } { (message) } }
}

/// Renders a tool call as a summary line, which expands to show the input and the output.
fn render_tool_call(
    name: &str,
    input: &Value,
    result: Option<&ToolResult>,
    is_denied: bool,
) -> Markup {
    // An MCP tool has a name like `mcp__server__tool`, of which only the last part is shown.
    let short_name = name.rsplit("__").next().unwrap_or(name);
    let is_error = result.is_some_and(|result| result.is_error);
    let output = result.map_or("", |result| &result.output);
    html! {
        details.fold {
            summary {
                b.clip title=(text::truncate(name, MAX_SUMMARY_CHARS)) {
                    (text::truncate(short_name, MAX_SUMMARY_CHARS))
                }
                code.clip { (text::truncate(&summarize_input(input), MAX_SUMMARY_CHARS)) }
                @if is_denied { (badge(Tone::Plain, "denied")) } @else if is_error { (badge(Tone::Bad, "error")) }
            }
            pre { (text::truncate_middle(&format_tool_input(input), MAX_SHOWN_BYTES)) }
            @if !output.is_empty() { pre.output { (output) } }
        }
    }
}

/// Renders a sentence that says why a turn did not complete.
fn render_incomplete_turn(outcome: &TurnOutcome, is_pipeline: bool) -> Markup {
    let subject = match outcome {
        TurnOutcome::UsageLimited { .. } | TurnOutcome::NotSignedIn { .. } => "The agent ",
        _ if is_pipeline => "The run ",
        _ => "The turn ",
    };
    let has_not_failed =
        matches!(outcome, TurnOutcome::Paused { .. } | TurnOutcome::Unresolved { .. });
    let tone = if has_not_failed { Tone::Warning } else { Tone::Bad };
    status_line(tone, html! { (subject) (render_inline_code(&outcome.to_string())) })
}

/// Returns whether more may be appended to a block that holds `text`.
fn can_grow(text: &str) -> bool {
    if text.len() < MAX_TEXT_BLOCK_BYTES {
        return true;
    }
    // If the text were split inside a code block, the rest of the code would be rendered as prose.
    text.len() < MAX_TEXT_BLOCK_BYTES_IN_CODE && ends_inside_code_block(text)
}

fn ends_inside_code_block(text: &str) -> bool {
    let fence_count = text.lines().filter(|line| line.starts_with("```")).count();
    fence_count % 2 == 1
}

/// Formats the whole of a tool's input, as one `key: value` entry for each field.
///
/// Strings are shown without JSON quoting. Control characters are escaped, so that they cannot
/// reorder the text on the screen.
fn format_tool_input(input: &Value) -> String {
    let formatted = match input {
        Value::Object(fields) => format_fields(fields),
        Value::String(text) => text.clone(),
        _ => format!("{input:#}"),
    };
    text::escape_control(&formatted).into_owned()
}

/// Summarizes a tool's input on one line: the first of the [`SUMMARY_FIELDS`] that it has, or else
/// the whole input.
fn summarize_input(input: &Value) -> String {
    let summary = match SUMMARY_FIELDS.iter().find_map(|field| input[field].as_str()) {
        Some(value) => value.to_owned(),
        None => format_tool_input(input),
    };
    text::escape_control(&text::one_line(&summary)).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What the simulated stream does after an event.
    #[derive(Debug, Clone, Copy, PartialEq)]
    enum StreamAction {
        Wait,
        Send,
        SendAndReconnect,
    }

    fn any_stream_action() -> impl Strategy<Value = StreamAction> {
        prop_oneof![
            1 => Just(StreamAction::SendAndReconnect),
            1 => Just(StreamAction::Send),
            2 => Just(StreamAction::Wait),
        ]
    }

    fn any_event() -> impl Strategy<Value = Event> {
        // Some pieces of text fill a block, and there are few call ids, so that results match.
        let text_size = prop::sample::select(vec![1, 1, 1, MAX_TEXT_BLOCK_BYTES]);
        let call_id = || (0..3u8).prop_map(|id| id.to_string());
        let tool_call = |id| Event::ToolCall { id, name: "d".to_owned(), input: Value::Null };
        let tool_result =
            |id: String| Event::ToolResult { output: id.clone(), id, is_error: false };
        prop_oneof![
            5 => text_size.prop_map(|size| Event::Text { text: "a".repeat(size) }),
            2 => Just(Event::Thinking { text: "b".to_owned() }),
            1 => Just(Event::Prompt { text: "c".to_owned() }),
            1 => Just(Event::Tokens(Default::default())),
            1 => Just(Event::TurnEnded { outcome: TurnOutcome::Cancelled }),
            2 => call_id().prop_map(tool_call),
            2 => call_id().prop_map(tool_result),
        ]
    }

    /// Returns a block's opening `li` tag, which has its id.
    fn opening_tag(block: &str) -> Option<&str> {
        block.split('>').next()
    }

    /// Updates `page` as `app.js` does: a block replaces the one with its id, or else is appended.
    fn apply_changes(page: &mut Vec<String>, changes: Vec<Markup>) {
        for block in changes.into_iter().map(Markup::into_string) {
            match page.iter_mut().find(|existing| opening_tag(existing) == opening_tag(&block)) {
                Some(existing) => *existing = block,
                None => page.push(block),
            }
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config {
            cases: 64,
            ..crate::model::proptest_config()
        })]

        #[test]
        fn a_page_that_reconnects_at_any_point_matches_a_page_loaded_at_once(
            steps in prop::collection::vec((any_event(), any_stream_action()), 0..30),
        ) {
            let stored_event = |number: u64| {
                let (event, _) = &steps[number as usize - 1];
                StoredEvent { number, turn: 1, time: Default::default(), event: event.clone() }
            };
            let mut full_transcript = Transcript::default();
            let mut live_transcript = Transcript::default();
            let mut streamed_page = Vec::new();
            for (number, (_, action)) in (1..).zip(&steps) {
                full_transcript.push(stored_event(number));
                // After a reconnection, the stream reads every event since the cursor again.
                for unread_number in live_transcript.last_event_number + 1..=number {
                    live_transcript.push(stored_event(unread_number));
                }
                let is_last_event = number as usize == steps.len();
                if *action != StreamAction::Wait || is_last_event {
                    apply_changes(&mut streamed_page, live_transcript.take_changes());
                }
                if *action == StreamAction::SendAndReconnect {
                    live_transcript = Transcript::starting_after(live_transcript.cursor(), false);
                }
            }

            let mut loaded_page = Vec::new();
            apply_changes(&mut loaded_page, full_transcript.take_changes());
            prop_assert!(streamed_page == loaded_page);
        }
    }
}
