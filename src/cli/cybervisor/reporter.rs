//! Prints the progress of a pipeline run on stderr.

use std::cell::Cell;
use std::time::Duration;

use crate::cli::console::format_tool_call_short;
use crate::cli::ui::Ui;
use crate::model::event::Event;
use crate::pipeline::{JournalEntry, JournalStatus, RunReporter};

/// The prefix of each line of an agent's output. It keeps such a line from being mistaken for one
/// of this program's own messages, or for a command to a CI runner.
pub const QUOTE_PREFIX: &str = "  | ";

/// How long the run waits for a blocked stderr before it sends output only to the logs.
const STDERR_TIMEOUT: Duration = Duration::from_secs(3);

/// The most agent output that is written to stderr at once. A pipe that is reported as writable
/// has room for at least 4096 bytes on Linux. Escaping a control character turns one byte into at
/// most six (`\u{1b}`), so a chunk grows to at most 3600 bytes and the write does not block.
const MAX_CHUNK_BYTES: usize = 600;

/// A [`RunReporter`] that prints on stderr, and skips output while stderr is blocked.
pub struct TerminalReporter<'a> {
    ui: &'a Ui,
    /// Whether the output of agents and commands is left out.
    is_quiet: bool,
    /// Whether the quoted output so far ends without a newline.
    is_mid_line: Cell<bool>,
    /// Whether stderr was blocked when it was last polled.
    is_stderr_blocked: Cell<bool>,
}

impl<'a> TerminalReporter<'a> {
    /// Creates a reporter. A quiet one leaves out the output of agents and commands.
    pub fn new(ui: &'a Ui, is_quiet: bool) -> Self {
        Self { ui, is_quiet, is_mid_line: Cell::new(false), is_stderr_blocked: Cell::new(false) }
    }

    /// Returns whether stderr can be written without blocking. If stderr has just become writable
    /// again, first prints a notice that some output was skipped.
    ///
    /// A blocked write would keep the run from enforcing its timeouts, so callers skip their output
    /// when this returns false. The logs still have that output. This waits for up to
    /// [`STDERR_TIMEOUT`], unless the previous call already found stderr blocked.
    fn prepare_stderr_for_write(&self) -> bool {
        let was_blocked = self.is_stderr_blocked.get();
        let timeout = if was_blocked { Duration::ZERO } else { STDERR_TIMEOUT };
        let is_writable = self.ui.is_stderr_writable_within(timeout);
        self.is_stderr_blocked.set(!is_writable);
        if was_blocked && is_writable {
            self.ui.write_stderr(
                "\n(some output was skipped because stderr was blocked; see the logs)\n",
            );
            self.is_mid_line.set(false);
        }
        is_writable
    }

    /// Prints a newline if the quoted output so far ends without one.
    fn end_line(&self) {
        let was_mid_line = self.is_mid_line.replace(false);
        if was_mid_line && self.prepare_stderr_for_write() {
            self.ui.write_stderr("\n");
        }
    }

    /// Prints an agent's output with [`QUOTE_PREFIX`] at the start of each line.
    fn print_quoted(&self, text: &str) {
        let mut quoted = String::with_capacity(text.len() + QUOTE_PREFIX.len());
        for line in text.split_inclusive('\n') {
            if !self.is_mid_line.get() {
                quoted.push_str(QUOTE_PREFIX);
            }
            self.is_mid_line.set(!line.ends_with('\n'));
            match line.strip_suffix("\r\n") {
                Some(content) => quoted.extend([content, "\n"]),
                None => quoted.push_str(line),
            }
        }
        self.write_in_chunks(&quoted);
    }

    /// Writes `text` to stderr, and drops the remainder as soon as stderr is blocked.
    fn write_in_chunks(&self, text: &str) {
        let mut remaining = text;
        while !remaining.is_empty() && self.prepare_stderr_for_write() {
            let chunk_end = remaining.floor_char_boundary(MAX_CHUNK_BYTES);
            let (chunk, rest) = remaining.split_at(chunk_end);
            self.ui.write_stderr(chunk);
            remaining = rest;
        }
    }
}

impl RunReporter for TerminalReporter<'_> {
    fn on_journal_entry(&self, entry: &JournalEntry<'_>) {
        let stage_label = entry.stage.map(|stage| format!("[{stage}] ")).unwrap_or_default();
        let message = entry.message.replace('\n', &format!("\n{QUOTE_PREFIX}"));
        let line = format!("{stage_label}{message}");
        self.end_line();
        if !self.prepare_stderr_for_write() {
            return;
        }
        match entry.status {
            JournalStatus::Warning | JournalStatus::MaxIterationsExceeded => self.ui.warn(line),
            JournalStatus::RunStarted
            | JournalStatus::Running
            | JournalStatus::RepairRequested
            | JournalStatus::Approved
            | JournalStatus::Checked
            | JournalStatus::Notice
            | JournalStatus::Success
            | JournalStatus::Unresolved
            | JournalStatus::Failed
            | JournalStatus::Interrupted => self.ui.status(line),
            JournalStatus::ArtifactValidated | JournalStatus::Routing | JournalStatus::RunEnded => {
            }
        }
    }

    fn on_event(&self, event: &Event) {
        if self.is_quiet {
            return;
        }
        let line = match event {
            Event::Text { text } => {
                self.print_quoted(text);
                return;
            }
            Event::ToolCall { name, input, .. } => format_tool_call_short(name, input),
            Event::Notice { text } => format!("({text})"),
            Event::Prompt { .. }
            | Event::TurnStarted { .. }
            | Event::File { .. }
            | Event::Pipeline { .. }
            | Event::Report { .. }
            | Event::Stage { .. }
            | Event::Rollover { .. }
            | Event::Decision { .. }
            | Event::Conversation { .. }
            | Event::Thinking { .. }
            | Event::ToolResult { .. }
            | Event::ApprovalRequest { .. }
            | Event::Tokens(_)
            | Event::Unknown(_)
            | Event::TurnEnded { .. } => return,
        };
        self.end_line();
        self.print_quoted(&format!("{line}\n"));
    }
}
