//! Runs a turn in the user's terminal: prints its events, asks for approvals and handles Ctrl-C.

use std::io::{self, IsTerminal};

use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::sync::mpsc;

use super::terminal_input::{LineInput, TerminalInput};
use super::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::approval::{Decision, PendingApproval, Reply, describe_decision};
use crate::model::event::Event;
use crate::model::text;
use crate::session::{TurnCommand, TurnObserver};
use crate::sys::signals;

/// The length at which the one-line summary of a tool call is truncated.
const MAX_TOOL_CALL_CHARS: usize = 160;
/// The size beyond which the middle of a prompt is left out when it is printed.
const MAX_PRINTED_PROMPT_BYTES: usize = 2000;

/// The terminal on which the user follows a conversation and responds to it.
pub struct Console<'a> {
    ui: &'a Ui,
    format: OutputFormat,
    signals: mpsc::UnboundedReceiver<i32>,
    /// The terminal's input, or `None` if there is no terminal on which to ask the user.
    terminal: Option<TerminalInput>,
    /// Whether the agent's text that has been printed so far lacks a final newline.
    is_mid_line: bool,
    /// The signal that cancelled the last turn or interrupted a wait for input, if one did.
    pub received_signal: Option<i32>,
}

impl<'a> Console<'a> {
    /// Opens the console. From then on, Ctrl-C and SIGTERM go to the console instead of ending the
    /// process.
    pub fn open(ui: &'a Ui, format: OutputFormat) -> Result<Self> {
        let (signal_sender, signals) = mpsc::unbounded_channel();
        signals::spawn_handler(&[SIGINT, SIGTERM], move |signal| {
            let _ = signal_sender.send(signal);
        })?;
        let is_interactive = io::stdin().is_terminal() || io::stderr().is_terminal();
        let terminal = if is_interactive { TerminalInput::open() } else { None };
        Ok(Self { ui, format, signals, terminal, is_mid_line: false, received_signal: None })
    }

    /// Returns whether there is a terminal, and so presumably a person who reads warnings.
    pub fn is_attended(&self) -> bool {
        self.terminal.is_some()
    }

    /// Shows `prompt` and reads a line. Returns `None` at the end of input, after a signal, or if
    /// there is no terminal.
    pub async fn read_line(&mut self, prompt: &str) -> Option<String> {
        let terminal = self.terminal.as_mut()?;
        tokio::select! {
            input = terminal.read_line(prompt) => match input {
                LineInput::Line(line) => Some(line),
                LineInput::Interrupt => {
                    self.received_signal = Some(SIGINT);
                    None
                }
                LineInput::Eof => None,
            },
            signal = self.signals.recv() => {
                self.received_signal = signal;
                None
            }
        }
    }

    /// Prints an event. In JSON format, every event is one line on stdout. Otherwise the agent's
    /// text goes to stdout, and the other events that concern the user go to stderr.
    pub fn print_event(&mut self, event: &Event) -> Result<()> {
        if self.format.json {
            return self.ui.json_line(event);
        }
        match event {
            Event::Text { text } => {
                self.is_mid_line = !text.ends_with('\n');
                self.ui.stream(text)
            }
            Event::Conversation { .. }
            | Event::TurnStarted { .. }
            | Event::Pipeline { .. }
            | Event::Report { .. }
            | Event::Thinking { .. }
            | Event::ToolResult { .. }
            | Event::Tokens(_)
            | Event::Unknown(_) => Ok(()),
            Event::ApprovalRequest { .. } | Event::TurnEnded { .. } => self.end_line(),
            Event::Notice { text } => {
                self.end_line()?;
                self.ui.warn(text);
                Ok(())
            }
            Event::Prompt { text } => {
                let prompt = text::truncate_middle(text.trim(), MAX_PRINTED_PROMPT_BYTES);
                self.print_status(&format!("> {}", prompt.replace('\n', "\n> ")))
            }
            Event::File { id, name, size } => {
                let size = text::format_bytes(*size);
                let message = format!("· sent you {name} ({size}): `cyborgy files get {id}`");
                self.print_status(&self.ui.rewrite_commands(&message))
            }
            Event::Stage { name, text, .. } => self.print_status(&format!("{name}: {text}")),
            Event::ToolCall { name, input, .. } => {
                self.print_status(&format_tool_call_short(name, input))
            }
            Event::Decision { is_allowed, reply, always, .. } => self.print_status(&format!(
                "· {}",
                describe_decision(*is_allowed, reply, always.as_deref())
            )),
            // A rollover replaces the conversation with a new one that starts from a summary.
            Event::Rollover { reason, agent } => {
                let message =
                    format!("Rollover: {reason}, so {agent} carries on in a fresh conversation.");
                self.print_status(&message)
            }
        }
    }

    /// Prints a message to stderr, starting on a new line.
    fn print_status(&mut self, message: &str) -> Result<()> {
        self.end_line()?;
        self.ui.write_stderr(&format!("{message}\n"));
        Ok(())
    }

    /// Prints a newline if the agent's text has stopped in the middle of a line.
    pub fn end_line(&mut self) -> Result<()> {
        if !self.is_mid_line {
            return Ok(());
        }
        self.is_mid_line = false;
        self.ui.stream("\n")
    }

    /// Asks the user whether to allow a tool call, without waiting for the reply. Returns `false`
    /// if nobody can be asked, because there is no terminal or this process is in the background.
    pub fn request_approval(&self, request: &PendingApproval, choices: &str) -> bool {
        let Some(terminal) = &self.terminal else {
            return false;
        };
        if !terminal.is_foreground() {
            return false;
        }
        // Keys that were pressed before the question appeared must not count as the reply.
        terminal.discard_typeahead();
        self.ui.write_stderr_as_diff(&format!("{}\n", format_request(request)));
        self.ui.write_stderr(&format!("Allow? {choices} "));
        true
    }

    /// Waits for the reply to [`Self::request_approval`], and returns it, or `None` after a
    /// signal. If `is_pending` is false, no question has been asked, so
    /// this waits only for a signal.
    pub async fn read_approval(&mut self, is_pending: bool) -> Option<TypedReply> {
        let read_reply = async {
            match &self.terminal {
                Some(terminal) if is_pending => terminal.read_plain_line().await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            reply = read_reply => Some(TypedReply::parse(&reply)),
            signal = self.signals.recv() => {
                self.received_signal = signal;
                None
            }
        }
    }

    /// Asks the user about a tool call. It is denied if nobody can be asked, or if a signal arrives
    /// first.
    async fn ask_for_approval(&mut self, request: &PendingApproval) -> Decision {
        if self.request_approval(request, "[y/N, or n and a reason]") {
            let is_pending = true;
            let reply = self.read_approval(is_pending).await;
            return reply.map(|reply| reply.decision).unwrap_or_default();
        }
        let tool = text::truncate(&request.tool, MAX_TOOL_CALL_CHARS);
        self.ui.warn(format!(
            "denied {tool}, as there is no terminal to ask on; `--approve all` allows every tool"
        ));
        Decision::plain(false)
    }
}

/// The console prints a turn's events, asks for approvals, and cancels the turn on a signal.
impl TurnObserver for Console<'_> {
    async fn on_event(&mut self, event: &Event) -> Result<()> {
        self.print_event(event)
    }

    async fn on_approval_request(&mut self, request: PendingApproval) -> Option<TurnCommand> {
        let decision = self.ask_for_approval(&request).await;
        // A signal may have arrived while the user was being asked.
        if self.received_signal.is_some() {
            return Some(TurnCommand::Cancel);
        }
        Some(TurnCommand::Decide { request_id: request.id, decision })
    }

    async fn next_command(&mut self) -> TurnCommand {
        self.received_signal = self.signals.recv().await;
        TurnCommand::Cancel
    }
}

/// Formats a tool call as one short line, with a leading bullet.
pub fn format_tool_call_short(tool: &str, input: &Value) -> String {
    let line = text::one_line(&format_tool_call(tool, input));
    format!("· {}", text::truncate(&line, MAX_TOOL_CALL_CHARS))
}

/// Formats a tool call in full: the tool's name, and its input as JSON unless that is empty.
fn format_tool_call(tool: &str, input: &Value) -> String {
    let is_empty = input.is_null() || input.as_object().is_some_and(|fields| fields.is_empty());
    if is_empty { tool.to_owned() } else { format!("{tool} {input}") }
}

/// Formats a request for approval in full. It is never shortened, because its last part may be what
/// decides its effect.
pub fn format_request(request: &PendingApproval) -> String {
    let view = request.view();
    format!("The agent {}:\n{}", view.headline(), view.to_text())
}

/// What the user has typed when asked about a request.
pub struct TypedReply {
    pub decision: Decision,
    /// Whether such requests are to be allowed for the rest of the session.
    pub is_always: bool,
}

impl TypedReply {
    /// Reads `y`, `a`, or `n` with a reason after it. Anything else is a denial.
    fn parse(line: &str) -> Self {
        let line = line.trim();
        let word = line.to_lowercase();
        let is_always = word == "a" || word == "always";
        let is_allowed = is_always || word == "y" || word == "yes";
        let reason = line
            .split_once([' ', ','])
            .filter(|(word, _)| ["n", "no"].contains(&&*word.to_lowercase()));
        let reply = Reply {
            reason: reason.map(|(_, reason)| reason.trim().to_owned()),
            ..Reply::default()
        };
        Self { decision: Decision { is_allowed, reply }, is_always }
    }
}
