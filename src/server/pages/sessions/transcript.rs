//! A session's events as the blocks that a page shows.
//!
//! A block is named after its first event, and some grow: a text by its next piece, a call by its
//! result. Reading again from [`Transcript::cursor`] gives the same blocks under the same names, so a
//! page that puts each in its name's place has no gap and no repeat, however often it reconnects.

use std::collections::BTreeMap;

use maud::{Markup, html};
use serde_json::Value;

use super::new::agent_title;
use crate::model::event::{Event, StageState, TurnOutcome};
use crate::model::session::StoredEvent;
use crate::model::text;
use crate::server::pages::components::{Tone, badge, render_inline_code};
use crate::server::pages::markdown;

/// A text is sent whole each time that it grows, so past this it goes on in a new block.
const TEXT_BYTES: usize = 48 << 10;
const SHOWN_BYTES: usize = 16 << 10;
const SUMMARY_CHARS: usize = 200;
/// The fields that tell most about a call, as agents name them.
const TELLING_FIELDS: [&str; 9] =
    ["command", "cmd", "file_path", "filePath", "path", "pattern", "query", "url", "text"];

#[derive(Default)]
pub struct Transcript {
    blocks: BTreeMap<u64, Block>,
    /// The text or the thought that may still grow.
    open_text: Option<u64>,
    /// The calls that have no result yet, by their id.
    open_calls: BTreeMap<String, u64>,
    last: u64,
    is_pipeline: bool,
}

struct Block {
    turn: u32,
    event: Event,
    result: Option<(String, bool)>,
    has_changed: bool,
}

impl Transcript {
    pub fn starting_after(cursor: u64, is_pipeline: bool) -> Self {
        Self { last: cursor, is_pipeline, ..Self::default() }
    }

    pub fn push(&mut self, StoredEvent { number, turn, event, .. }: StoredEvent) {
        self.last = number;
        match (self.open_text.and_then(|open| self.blocks.get_mut(&open)), &event) {
            (
                Some(Block { event: Event::Text { text }, has_changed, .. }),
                Event::Text { text: more },
            )
            | (
                Some(Block { event: Event::Thinking { text }, has_changed, .. }),
                Event::Thinking { text: more },
            ) if has_room(text) => {
                text.push_str(more);
                return *has_changed = true;
            }
            (_, Event::Text { .. } | Event::Thinking { .. }) => self.open_text = Some(number),
            // A request is shown beside its buttons, and then only its decision.
            (
                _,
                Event::Conversation { .. }
                | Event::Tokens(_)
                | Event::Pipeline { .. }
                | Event::TurnStarted { .. },
            ) => return,
            (_, Event::ApprovalRequest { .. }) => return self.open_text = None,
            (_, Event::ToolResult { id, output, is_error }) => {
                self.open_text = None;
                if let Some(call) =
                    self.open_calls.remove(id).and_then(|call| self.blocks.get_mut(&call))
                {
                    (call.result, call.has_changed) =
                        (Some((text::truncate_middle(output, SHOWN_BYTES), *is_error)), true);
                }
                return;
            }
            (_, Event::ToolCall { id, .. }) => {
                self.open_text = None;
                self.open_calls.insert(id.clone(), number);
            }
            (_, Event::TurnEnded { .. } | Event::Rollover { .. } | Event::Stage { .. }) => {
                (self.open_text, self.open_calls) = Default::default();
            }
            (_, Event::Notice { .. } | Event::Decision { .. } | Event::File { .. }) => {
                self.open_text = None
            }
            // It may be sent in the middle of an answer.
            (_, Event::Prompt { .. }) => {}
        }
        self.blocks.insert(number, Block { turn, event, result: None, has_changed: true });
    }

    /// The event before the first block that may still grow.
    pub fn cursor(&self) -> u64 {
        self.open_calls.values().chain(&self.open_text).min().map_or(self.last, |first| first - 1)
    }

    /// The blocks that are new or have grown. Only those that may still grow are kept.
    pub fn take_changes(&mut self) -> Vec<Markup> {
        let mut changed = Vec::from_iter(self.blocks.iter().filter(|(_, block)| block.has_changed));
        // A prompt that waits stays below the turn that runs. `app.js` keeps this order.
        changed.sort_by_key(|(_, block)| block.turn);
        let item = |(number, block): (&u64, &Block)| {
            Some(html! {
                li id={ "e" (number) } data-turn=(block.turn) {
                    (block.render(self.is_pipeline)?)
                }
            })
        };
        let changes = changed.into_iter().filter_map(item).collect();
        self.blocks.values_mut().for_each(|block| block.has_changed = false);
        self.blocks.retain(|number, _| {
            self.open_text == Some(*number) || self.open_calls.values().any(|call| call == number)
        });
        changes
    }
}

impl Block {
    fn render(&self, is_pipeline: bool) -> Option<Markup> {
        let remark = |tone: Tone, content: Markup| {
            html! {
                p class={ "remark " (tone.css_class()) } { (content) }
            }
        };
        Some(match &self.event {
            Event::Prompt { text } => {
                html! { div.prompt { span.unseen { "You: " } (text::truncate_middle(text, SHOWN_BYTES)) } }
            }
            // It may be a command's output, which Markdown would change.
            Event::Text { text } if is_pipeline => html! { pre { (text) } },
            Event::Text { text } => markdown::render(text, markdown::LineBreaks::Kept),
            Event::Thinking { text } => {
                html! { details.fold { summary { span.muted { "Thinking" } } pre { (text) } } }
            }
            Event::ToolCall { name, input, .. } => html! {
                details.fold {
                    summary {
                        b.clip title=(text::truncate(name, SUMMARY_CHARS)) {
                            (text::truncate(name.rsplit("__").next().unwrap_or(name), SUMMARY_CHARS))
                        }
                        code.clip { (text::truncate(&gist(input), SUMMARY_CHARS)) }
                        @if let Some((_, true)) = self.result { (badge(Tone::Bad, "error")) }
                    }
                    pre { (text::truncate_middle(&format_tool_input(input), SHOWN_BYTES)) }
                    @if let Some((output, _)) = self.result.as_ref().filter(
                        |(output, _)| !output.is_empty()
                    ) { pre.output { (output) } }
                }
            },
            Event::Decision { is_allowed: true, .. } => {
                remark(Tone::Good, html! { "You allowed it." })
            }
            Event::Decision { is_allowed: false, .. } => {
                remark(Tone::Bad, html! { "You denied it." })
            }
            Event::Notice { text } => remark(Tone::Warning, html! { (text) }),
            Event::Rollover { reason, agent } => remark(
                Tone::Busy,
                html! { (agent_title(agent)) " carries on in a fresh conversation, as " (reason) "." },
            ),
            Event::File { id, name, size } => remark(
                Tone::Busy,
                html! {
                    "Sent you " a href={ "/files/" (id) } { bdi { (text::escape_control(name)) } }
                    " (" (text::format_bytes(*size)) ")"
                },
            ),
            Event::Stage { name, state: StageState::Running, text } => {
                html! { h2.stage { bdi { (name) } span.muted { (text) } } }
            }
            Event::Stage { state: StageState::Passed, text, .. } => {
                remark(Tone::Good, html! { (text) })
            }
            Event::Stage { state: StageState::Failed, text, .. } => {
                remark(Tone::Bad, html! { (text) })
            }
            Event::TurnEnded { outcome: TurnOutcome::Completed } => return None,
            Event::TurnEnded { outcome } => {
                let subject = match outcome {
                    TurnOutcome::UsageLimited { .. } | TurnOutcome::NotSignedIn { .. } => {
                        "The agent "
                    }
                    _ if is_pipeline => "The run ",
                    _ => "The turn ",
                };
                remark(Tone::Bad, html! { (subject) (render_inline_code(&outcome.to_string())) })
            }
            Event::Conversation { .. }
            | Event::Tokens(_)
            | Event::Pipeline { .. }
            | Event::TurnStarted { .. }
            | Event::ApprovalRequest { .. }
            | Event::ToolResult { .. } => return None,
        })
    }
}

/// Code would turn into prose if its block were cut.
fn has_room(text: &str) -> bool {
    text.len() < TEXT_BYTES
        || (text.len() < 8 * TEXT_BYTES
            && text.lines().filter(|line| line.starts_with("```")).count() % 2 == 1)
}

pub fn call_summary(tool: &str, input: &Value) -> String {
    format!("{tool} {}", gist(input))
}

/// All of an input, with texts as they are and nothing that could reorder them on the screen.
pub fn format_tool_input(input: &Value) -> String {
    let plain = |value: &Value| value.as_str().map_or_else(|| format!("{value:#}"), str::to_owned);
    let text = match input.as_object() {
        // A further line is indented, so that it cannot pass for another field.
        Some(fields) => Vec::from_iter(
            fields
                .iter()
                .map(|(key, value)| format!("{key}: {}", plain(value)).replace('\n', "\n  ")),
        )
        .join("\n"),
        None => plain(input),
    };
    text::escape_control(&text).into_owned()
}

fn gist(input: &Value) -> String {
    let telling = TELLING_FIELDS.iter().find_map(|field| input[field].as_str());
    text::escape_control(&text::one_line(
        &telling.map_or_else(|| format_tool_input(input), str::to_owned),
    ))
    .into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn event() -> impl Strategy<Value = Event> {
        let id = || (0..3u8).prop_map(|id| id.to_string());
        prop_oneof![
            5 => prop::sample::select(vec![1, 1, 1, TEXT_BYTES]).prop_map(|size| Event::Text {
                text: "a".repeat(size)
            }),
            2 => Just(Event::Thinking { text: "b".to_owned() }),
            1 => Just(Event::Prompt { text: "c".to_owned() }),
            1 => Just(Event::Tokens(Default::default())),
            1 => Just(Event::TurnEnded { outcome: TurnOutcome::Cancelled }),
            2 => id().prop_map(|id| Event::ToolCall { id, name: "d".to_owned(), input: Value::Null }),
            2 => id().prop_map(|id| Event::ToolResult { output: id.clone(), id, is_error: false }),
        ]
    }

    /// As `app.js` does.
    fn patch(page: &mut Vec<String>, changes: Vec<Markup>) {
        for block in changes.into_iter().map(Markup::into_string) {
            match page.iter_mut().find(|shown| shown.split('>').next() == block.split('>').next()) {
                Some(shown) => *shown = block,
                None => page.push(block),
            }
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 64, ..crate::model::proptest_config() })]

        #[test]
        fn a_page_that_reconnects_anywhere_ends_up_as_one_that_is_loaded_whole(events in prop::collection::vec(
            (event(), 0..4u8),
            0..30,
        )) {
            let entry = |number: u64| StoredEvent {
                number,
                turn: 1,
                time: Default::default(),
                event: events[number as usize - 1].0.clone(),
            };
            let (mut whole, mut live) = (Transcript::default(), Transcript::default());
            let (mut loaded, mut streamed) = (Vec::new(), Vec::new());
            for (number, (_, dice)) in (1..).zip(&events) {
                whole.push(entry(number));
                (live.last + 1..=number).for_each(|number| live.push(entry(number)));
                if *dice < 2 || number as usize == events.len() {
                    patch(&mut streamed, live.take_changes());
                }
                if *dice == 0 {
                    live = Transcript::starting_after(live.cursor(), false);
                }
            }
            patch(&mut loaded, whole.take_changes());
            prop_assert!(streamed == loaded);
        }
    }
}
