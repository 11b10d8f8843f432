//! A run on stderr, and its closing summary.

use std::cell::Cell;
use std::time::Duration;

use serde_json::json;

use crate::cli::console::describe_call;
use crate::cli::ui::{Format, Ui};
use crate::error::Result;
use crate::model::duration;
use crate::model::event::Event;
use crate::pipeline::{AUDIT_LOG, Ending, Entry, Record, Screen, Status, Tally};

/// Before each line of an agent's, so that none can pass for ours or for a command to a CI runner.
const MARGIN: &str = "  | ";

/// How long the run waits for whoever reads stderr.
const PATIENCE: Duration = Duration::from_secs(3);
/// Even with control characters spelled out, this fits what a ready pipe takes.
const PIECE_BYTES: usize = 600;

pub struct Terminal<'a> {
    ui: &'a Ui,
    is_quiet: bool,
    is_mid_line: Cell<bool>,
    is_unread: Cell<bool>,
}

impl<'a> Terminal<'a> {
    pub fn new(ui: &'a Ui, is_quiet: bool) -> Self {
        Self { ui, is_quiet, is_mid_line: Cell::new(false), is_unread: Cell::new(false) }
    }

    pub fn sum_up(&self, record: &Record, ending: &Ending, format: Format) -> Result<()> {
        let total = record.total();
        let rows = record.stages.iter().chain([&total]).map(row);
        self.ui.status(format!(
            "\n{}\n",
            Ui::columns(
                ["STAGE", "AGENT", "RESULT", "ATTEMPTS", "TIME", "TOKENS IN", "OUT", "COST"],
                rows
            )
        ));
        let was_mocked = record.stages.iter().any(|stage| stage.agent == "mock");
        match ending {
            Ending::Completed if was_mocked => self.ui.status(format!(
                "The pipeline ran to its end, but the mock does no work. The log is {AUDIT_LOG}."
            )),
            Ending::Completed => {
                self.ui.status(format!("The pipeline succeeded. The log is {AUDIT_LOG}."))
            }
            Ending::Paused(next) => self.ui.status(format!(
                "Stopped before `{next}`, as asked. `cybervisor resume` goes on from there."
            )),
            Ending::Interrupted => {
                self.ui.status("Interrupted. `cybervisor resume` goes on from here.")
            }
            Ending::Unsatisfied(error) | Ending::Failed(error) | Ending::UsageLimited(error) => {
                self.ui.error(error)
            }
        }
        let summary = json!({
            "id": record.id, "ending": ending.name(), "exit_code": ending.exit_code(),
            "error": ending.error().map(|error| &error.message), "stages": record.stages, "total": total,
        });
        self.ui.json(format, &summary)
    }

    /// A write that blocks would stop the brakes too, so what nobody reads is left to the logs.
    fn is_read(&self) -> bool {
        let is_read =
            self.ui.is_heard_within(if self.is_unread.get() { Duration::ZERO } else { PATIENCE });
        if self.is_unread.replace(!is_read) && is_read {
            self.ui.aside(
                "\n(some output is missing here, as nobody was reading; the logs have it)\n",
            );
            self.is_mid_line.set(false);
        }
        is_read
    }

    fn end_line(&self) {
        if self.is_mid_line.take() && self.is_read() {
            self.ui.aside("\n");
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
            self.ui.aside(piece);
            rest = after;
        }
    }
}

impl Screen for Terminal<'_> {
    fn entry(&self, Entry { stage, status, message }: &Entry<'_>) {
        let stage = stage.map(|stage| format!("[{stage}] ")).unwrap_or_default();
        let line = format!("{stage}{}", message.replace('\n', &format!("\n{MARGIN}")));
        self.end_line();
        match status {
            _ if !self.is_read() => {}
            Status::Warning | Status::MaxIterationsExceeded => self.ui.warn(line),
            Status::RunStarted
            | Status::Running
            | Status::SessionResumed
            | Status::Approved
            | Status::Success
            | Status::Failed
            | Status::Interrupted => self.ui.status(line),
            Status::ArtifactValidated | Status::Routing | Status::RunEnded => {}
        }
    }

    fn event(&self, event: &Event) {
        let remark = match event {
            _ if self.is_quiet => return,
            Event::Text { text } => return self.quote(text),
            Event::ToolCall { name, input, .. } => describe_call(name, input),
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

fn row(tally: &Tally) -> [String; 8] {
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
