//! The user's side of a turn: its events on the screen, approvals from the keyboard, and Ctrl-C.

use std::io::{self, IsTerminal};

use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::sync::mpsc;

use super::keyboard::{Keyboard, Typed};
use super::ui::{Format, Ui};
use crate::agent::Conversation;
use crate::error::Result;
use crate::model::event::{Event, Outcome};
use crate::model::text;
use crate::sys::signals;

const CALL_CHARS: usize = 160;

pub struct Console<'a> {
    ui: &'a Ui,
    format: Format,
    signals: mpsc::UnboundedReceiver<i32>,
    /// `None` when nobody is there to ask.
    keyboard: Option<Keyboard>,
    /// Whether the answer so far ends inside a line.
    is_mid_line: bool,
    /// The signal that cancelled the last turn, if one did.
    pub signal: Option<i32>,
}

/// How a turn went.
pub struct Report {
    pub outcome: Outcome,
    pub conversation: Option<String>,
    /// Whether the agent got far enough to have a record of the turn.
    pub has_answered: bool,
    pub was_denied: bool,
}

impl<'a> Console<'a> {
    /// From here on, Ctrl-C is ours to handle.
    pub fn open(ui: &'a Ui, format: Format) -> Result<Self> {
        let (sender, signals) = mpsc::unbounded_channel();
        signals::catch(&[SIGINT, SIGTERM], move |signal| _ = sender.send(signal))?;
        let keyboard = (io::stdin().is_terminal() || io::stderr().is_terminal())
            .then(Keyboard::open)
            .flatten();
        Ok(Self { ui, format, signals, keyboard, is_mid_line: false, signal: None })
    }

    /// Asks for a line. `None` at the end of input, or after a signal.
    pub async fn read_line(&mut self, prompt: &str) -> Option<String> {
        let keyboard = self.keyboard.as_mut()?;
        tokio::select! {
            typed = keyboard.line(prompt) => match typed {
                Typed::Line(line) => return Some(line),
                Typed::Interrupt => self.signal = Some(SIGINT),
                Typed::End => {}
            },
            signal = self.signals.recv() => self.signal = signal,
        }
        None
    }

    pub async fn run_turn(
        &mut self,
        conversation: &mut Conversation,
        prompt: String,
    ) -> Result<Report> {
        self.signal = None;
        conversation.send(prompt)?;
        let mut report = Report {
            outcome: Outcome::Cancelled,
            conversation: None,
            has_answered: false,
            was_denied: false,
        };
        loop {
            let event = tokio::select! {
                biased;
                signal = self.signals.recv() => {
                    self.signal = signal;
                    conversation.cancel();
                    continue;
                }
                event = conversation.next() => event,
            };
            let Some(event) = event else { return Ok(report) };
            self.show(&event)?;
            match event {
                Event::Conversation { id } => report.conversation = Some(id),
                Event::Text { .. } | Event::ToolCall { .. } => report.has_answered = true,
                Event::ApprovalRequest { id, tool, input } if self.signal.is_none() => {
                    let allow = self.approve(&tool, &input).await;
                    report.was_denied |= !allow;
                    if self.signal.is_some() {
                        conversation.cancel()
                    } else {
                        conversation.answer(&id, allow)
                    }
                }
                Event::TurnEnded { outcome } => report.outcome = outcome,
                Event::ApprovalRequest { .. }
                | Event::Thinking { .. }
                | Event::ToolResult { .. }
                | Event::Tokens(_)
                | Event::Notice { .. } => {}
            }
        }
    }

    fn show(&mut self, event: &Event) -> Result<()> {
        if self.format.json {
            return self.ui.json_line(event);
        }
        match event {
            Event::Text { text } => {
                self.is_mid_line = !text.ends_with('\n');
                return self.ui.stream(text);
            }
            Event::Conversation { .. }
            | Event::Thinking { .. }
            | Event::ToolResult { .. }
            | Event::Tokens(_) => return Ok(()),
            Event::ToolCall { .. }
            | Event::ApprovalRequest { .. }
            | Event::Notice { .. }
            | Event::TurnEnded { .. } => {}
        }
        if std::mem::take(&mut self.is_mid_line) {
            self.ui.stream("\n")?;
        }
        if let Event::ToolCall { name, input, .. } = event {
            self.ui.status(describe_call(name, input));
        } else if let Event::Notice { text } = event {
            self.ui.warn(text);
        }
        Ok(())
    }

    async fn approve(&mut self, tool: &str, input: &Value) -> bool {
        let Some(keyboard) = &mut self.keyboard else {
            self.ui.warn(format!(
                "denied {}, as there is no terminal to ask on; `--approve all` allows every tool",
                text::shorten(tool, CALL_CHARS)
            ));
            return false;
        };
        keyboard.discard_typeahead();
        self.ui.status(describe(tool, input));
        self.read_line("Allow? [y/N] ")
            .await
            .is_some_and(|answer| ["y", "yes"].contains(&&*answer.trim().to_lowercase()))
    }
}

/// A tool call, on one short line.
pub fn describe_call(tool: &str, input: &Value) -> String {
    format!("· {}", text::shorten(&text::one_line(&describe(tool, input)), CALL_CHARS))
}

fn describe(tool: &str, input: &Value) -> String {
    let is_empty = input.is_null() || input.as_object().is_some_and(|fields| fields.is_empty());
    if is_empty { tool.to_owned() } else { format!("{tool} {input}") }
}
