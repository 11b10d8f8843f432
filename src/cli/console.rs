//! The user's side of a turn: its events on the screen, approvals from the keyboard, and Ctrl-C.

use std::io::{self, IsTerminal};

use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::sync::mpsc;

use super::terminal_input::{LineInput, TerminalInput};
use super::ui::{OutputFormat, Ui};
use crate::agent::Conversation;
use crate::error::Result;
use crate::model::event::{Event, TurnOutcome};
use crate::model::text;
use crate::sys::signals;

const CALL_CHARS: usize = 160;
const PROMPT_BYTES: usize = 2000;

pub struct Console<'a> {
    ui: &'a Ui,
    format: OutputFormat,
    signals: mpsc::UnboundedReceiver<i32>,
    /// `None` when nobody is there to ask.
    keyboard: Option<TerminalInput>,
    /// Whether the answer so far ends inside a line.
    is_mid_line: bool,
    /// The signal that cancelled the last turn, if one did.
    pub received_signal: Option<i32>,
}

/// How a turn went.
pub struct TurnReport {
    pub outcome: TurnOutcome,
    pub conversation_id: Option<String>,
    /// Whether the agent got far enough to have a record of the turn.
    pub has_output: bool,
    pub was_denied: bool,
    pub cost_usd: f64,
}

impl<'a> Console<'a> {
    /// From here on, Ctrl-C is ours to handle.
    pub fn open(ui: &'a Ui, format: OutputFormat) -> Result<Self> {
        let (sender, signals) = mpsc::unbounded_channel();
        signals::spawn_handler(&[SIGINT, SIGTERM], move |signal| _ = sender.send(signal))?;
        let keyboard = (io::stdin().is_terminal() || io::stderr().is_terminal())
            .then(TerminalInput::open)
            .flatten();
        Ok(Self { ui, format, signals, keyboard, is_mid_line: false, received_signal: None })
    }

    /// Asks for a line. `None` at the end of input, or after a signal.
    pub async fn read_line(&mut self, prompt: &str) -> Option<String> {
        let keyboard = self.keyboard.as_mut()?;
        tokio::select! {
            typed = keyboard.read_line(prompt) => match typed {
                LineInput::Line(line) => return Some(line),
                LineInput::Interrupt => self.received_signal = Some(SIGINT),
                LineInput::Eof => {}
            },
            signal = self.signals.recv() => self.received_signal = signal,
        }
        None
    }

    pub async fn run_turn(
        &mut self,
        conversation: &mut Conversation,
        prompt: String,
    ) -> Result<TurnReport> {
        self.received_signal = None;
        conversation.send(prompt)?;
        let mut report = TurnReport {
            outcome: TurnOutcome::Cancelled,
            conversation_id: None,
            has_output: false,
            was_denied: false,
            cost_usd: 0.0,
        };
        loop {
            let event = tokio::select! {
                biased;
                signal = self.signals.recv() => {
                    self.received_signal = signal;
                    conversation.cancel();
                    continue;
                }
                event = conversation.next_event() => event,
            };
            let Some(event) = event else { return Ok(report) };
            self.print_event(&event)?;
            match event {
                Event::Conversation { id } => report.conversation_id = Some(id),
                Event::Text { .. } | Event::ToolCall { .. } => report.has_output = true,
                Event::ApprovalRequest { id, tool, input } if self.received_signal.is_none() => {
                    let allow = self.approve(&tool, &input).await;
                    report.was_denied |= !allow;
                    if self.received_signal.is_some() {
                        conversation.cancel()
                    } else {
                        conversation.answer_approval(&id, allow)
                    }
                }
                Event::Tokens(tokens) => report.cost_usd += tokens.cost_usd.unwrap_or(0.0),
                Event::TurnEnded { outcome } => report.outcome = outcome,
                Event::Prompt { .. }
                | Event::TurnStarted { .. }
                | Event::File { .. }
                | Event::Pipeline { .. }
                | Event::Stage { .. }
                | Event::Rollover { .. }
                | Event::Decision { .. }
                | Event::ApprovalRequest { .. }
                | Event::Thinking { .. }
                | Event::ToolResult { .. }
                | Event::Notice { .. } => {}
            }
        }
    }

    pub fn print_event(&mut self, event: &Event) -> Result<()> {
        if self.format.json {
            return self.ui.json_line(event);
        }
        let remark = match event {
            Event::Text { text } => {
                self.is_mid_line = !text.ends_with('\n');
                return self.ui.stream(text);
            }
            Event::Conversation { .. }
            | Event::TurnStarted { .. }
            | Event::Pipeline { .. }
            | Event::Thinking { .. }
            | Event::ToolResult { .. }
            | Event::Tokens(_) => return Ok(()),
            Event::ApprovalRequest { .. } | Event::TurnEnded { .. } => return self.end_line(),
            Event::Notice { text } => return self.end_line().map(|()| self.ui.warn(text)),
            Event::Prompt { text } => {
                format!(
                    "> {}",
                    text::truncate_middle(text.trim(), PROMPT_BYTES).replace('\n', "\n> ")
                )
            }
            Event::File { id, name, size } => self.ui.rewrite_commands(&format!(
                "· sent you {name} ({}): `cyborgy files get {id}`",
                text::format_bytes(*size)
            )),
            Event::Stage { name, text, .. } => format!("{name}: {text}"),
            Event::ToolCall { name, input, .. } => format_tool_call_short(name, input),
            Event::Decision { is_allowed, .. } => {
                format!("· {}", if *is_allowed { "allowed" } else { "denied" })
            }
            Event::Rollover { reason, agent } => {
                format!("Rollover: {reason}, so {agent} carries on in a fresh conversation.")
            }
        };
        self.end_line().map(|()| self.ui.write_stderr(&format!("{remark}\n")))
    }

    pub fn end_line(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_mid_line) { self.ui.stream("\n") } else { Ok(()) }
    }

    /// Puts a request to the user, and answers whether there is one to ask.
    pub fn request_approval(&self, tool: &str, input: &Value) -> bool {
        let Some(keyboard) = self.keyboard.as_ref().filter(|keyboard| keyboard.is_foreground())
        else {
            return false;
        };
        keyboard.discard_typeahead();
        self.ui.write_stderr(&format!("{}\nAllow? [y/N] ", format_tool_call(tool, input)));
        true
    }

    /// Waits for the answer, if something `is_asked`. `None` after a signal.
    pub async fn read_approval(&mut self, is_asked: bool) -> Option<bool> {
        let typed = async {
            match self.keyboard.as_ref().filter(|_| is_asked) {
                Some(keyboard) => keyboard.read_plain_line().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            line = typed => return Some(["y", "yes"].contains(&&*line.trim().to_lowercase())),
            signal = self.signals.recv() => self.received_signal = signal,
        }
        None
    }

    async fn approve(&mut self, tool: &str, input: &Value) -> bool {
        if self.request_approval(tool, input) {
            return self.read_approval(true).await == Some(true);
        }
        self.ui.warn(format!(
            "denied {}, as there is no terminal to ask on; `--approve all` allows every tool",
            text::truncate(tool, CALL_CHARS)
        ));
        false
    }
}

/// A tool call, on one short line.
pub fn format_tool_call_short(tool: &str, input: &Value) -> String {
    format!("· {}", text::truncate(&text::one_line(&format_tool_call(tool, input)), CALL_CHARS))
}

pub fn format_tool_call(tool: &str, input: &Value) -> String {
    let is_empty = input.is_null() || input.as_object().is_some_and(|fields| fields.is_empty());
    if is_empty { tool.to_owned() } else { format!("{tool} {input}") }
}
