//! A run on stderr, and its closing summary.

use std::cell::Cell;
use std::time::Duration;

use serde_json::json;

use crate::cli::console::format_tool_call_short;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::model::duration;
use crate::model::event::Event;
use crate::pipeline::{
    AUDIT_LOG, JournalEntry, JournalStatus, RunOutcome, RunRecord, RunReporter, StageStats,
};

/// Before each line of an agent's, so that none can pass for ours or for a command to a CI runner.
const MARGIN: &str = "  | ";

/// How long the run waits for whoever reads stderr.
const PATIENCE: Duration = Duration::from_secs(3);
/// Even with control characters spelled out, this fits what a ready pipe takes.
const PIECE_BYTES: usize = 600;

pub struct TerminalReporter<'a> {
    ui: &'a Ui,
    is_quiet: bool,
    is_mid_line: Cell<bool>,
    is_unread: Cell<bool>,
}

impl<'a> TerminalReporter<'a> {
    pub fn new(ui: &'a Ui, is_quiet: bool) -> Self {
        Self { ui, is_quiet, is_mid_line: Cell::new(false), is_unread: Cell::new(false) }
    }

    pub fn print_summary(
        &self,
        record: &RunRecord,
        ending: &RunOutcome,
        format: OutputFormat,
    ) -> Result<()> {
        let total = record.total_stats();
        let rows = record.stage_stats.iter().chain([&total]).map(row);
        self.ui.status(format!(
            "\n{}\n",
            Ui::format_table(
                ["STAGE", "AGENT", "RESULT", "ATTEMPTS", "TIME", "TOKENS IN", "OUT", "COST"],
                rows
            )
        ));
        let was_mocked = record.stage_stats.iter().any(|stage| stage.agent == "mock");
        match ending {
            RunOutcome::Completed if was_mocked => self.ui.status(format!(
                "The pipeline ran to its end, but the mock does no work. The log is {AUDIT_LOG}."
            )),
            RunOutcome::Completed => {
                self.ui.status(format!("The pipeline succeeded. The log is {AUDIT_LOG}."))
            }
            RunOutcome::Paused(next) => self.ui.status(format!(
                "Stopped before `{next}`, as asked. `cybervisor resume` goes on from there."
            )),
            RunOutcome::Interrupted => {
                self.ui.status("Interrupted. `cybervisor resume` goes on from here.")
            }
            RunOutcome::Unresolved(error)
            | RunOutcome::Failed(error)
            | RunOutcome::UsageLimited(error) => self.ui.error(error),
        }
        let summary = json!({
            "id": record.id, "ending": ending.name(), "exit_code": ending.exit_code(),
            "error": ending.error().map(|error| &error.message), "stages": record.stage_stats, "total": total,
        });
        self.ui.json_if_requested(format, &summary)
    }

    /// A write that blocks would stop the brakes too, so what nobody reads is left to the logs.
    fn is_read(&self) -> bool {
        let is_read = self.ui.is_stderr_writable_within(if self.is_unread.get() {
            Duration::ZERO
        } else {
            PATIENCE
        });
        if self.is_unread.replace(!is_read) && is_read {
            self.ui.write_stderr(
                "\n(some output is missing here, as nobody was reading; the logs have it)\n",
            );
            self.is_mid_line.set(false);
        }
        is_read
    }

    fn end_line(&self) {
        if self.is_mid_line.take() && self.is_read() {
            self.ui.write_stderr("\n");
        }
    }

    fn quote(&self, text: &str) {
        let mut quoted = String::with_capacity(text.len() + MARGIN.len());
        for line in text.split_inclusive('\n') {
            let margin = if self.is_mid_line.replace(!line.ends_with('\n')) { "" } else { MARGIN };
            match line.strip_suffix("\r\n") {
                Some(line) => quoted.extend([margin, line, "\n"]),
                None => quoted.extend([margin, line]),
            }
        }
        let mut rest = &*quoted;
        while !rest.is_empty() && self.is_read() {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            self.ui.write_stderr(piece);
            rest = after;
        }
    }
}

impl RunReporter for TerminalReporter<'_> {
    fn on_entry(&self, JournalEntry { stage, status, message }: &JournalEntry<'_>) {
        let stage = stage.map(|stage| format!("[{stage}] ")).unwrap_or_default();
        let line = format!("{stage}{}", message.replace('\n', &format!("\n{MARGIN}")));
        self.end_line();
        match status {
            _ if !self.is_read() => {}
            JournalStatus::Warning | JournalStatus::MaxIterationsExceeded => self.ui.warn(line),
            JournalStatus::RunStarted
            | JournalStatus::Running
            | JournalStatus::RepairRequested
            | JournalStatus::Approved
            | JournalStatus::Success
            | JournalStatus::Failed
            | JournalStatus::Interrupted => self.ui.status(line),
            JournalStatus::ArtifactValidated | JournalStatus::Routing | JournalStatus::RunEnded => {
            }
        }
    }

    fn on_event(&self, event: &Event) {
        let remark = match event {
            _ if self.is_quiet => return,
            Event::Text { text } => return self.quote(text),
            Event::ToolCall { name, input, .. } => format_tool_call_short(name, input),
            Event::Notice { text } => format!("({text})"),
            Event::Prompt { .. }
            | Event::TurnStarted { .. }
            | Event::File { .. }
            | Event::Pipeline { .. }
            | Event::Stage { .. }
            | Event::Rollover { .. }
            | Event::Decision { .. }
            | Event::Conversation { .. }
            | Event::Thinking { .. }
            | Event::ToolResult { .. }
            | Event::ApprovalRequest { .. }
            | Event::Tokens(_)
            | Event::TurnEnded { .. } => return,
        };
        self.end_line();
        self.quote(&format!("{remark}\n"));
    }
}

fn row(tally: &StageStats) -> [String; 8] {
    let count = |count: Option<u64>| count.map_or("-".to_owned(), |count| count.to_string());
    [
        tally.name.clone(),
        tally.agent.clone(),
        tally.result.clone(),
        tally.attempts.to_string(),
        duration::describe(Duration::try_from_secs_f64(tally.seconds).unwrap_or_default()),
        count(tally.usage.input_tokens),
        count(tally.usage.output_tokens),
        tally.usage.cost_usd.map_or("-".to_owned(), |cost| format!("${cost:.2}")),
    ]
}
