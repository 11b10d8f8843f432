//! Records what happens in a run: in the audit log, in a log for each attempt, and on the screen.
//!
//! The audit log is also called the journal, and an attempt's log is also called its transcript.

use std::cell::Cell;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::record::{RunRecord, UNFINISHED_RESULT, UsageTotals};
use super::{AUDIT_LOG, RunDir, attempt_log_path};
use crate::error::{IoContext, Result};
use crate::model::event::Event;
use crate::model::mask::Secrets;

/// An observer that shows the progress of a run as it happens.
pub trait RunReporter {
    /// Receives each entry of the audit log, with the secrets in its message masked.
    fn on_journal_entry(&self, entry: &JournalEntry<'_>);
    /// Receives the output of an agent or a script.
    fn on_event(&self, event: &Event);
}

/// The kind of an entry in the audit log. `serde(rename)` keeps the name that existing logs use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum JournalStatus {
    RunStarted,
    /// An attempt has started.
    Running,
    /// A turn did not pass, so the agent is told why in the same conversation.
    #[serde(rename = "SessionResumed")]
    RepairRequested,
    /// The stage's artifact (its YAML result file) meets its contract.
    ArtifactValidated,
    /// The verifier has approved the stage's work.
    Approved,
    /// One of the run's checks has been run.
    Checked,
    /// Something has happened that the user should know of, such as a change of agent.
    Notice,
    /// An attempt has passed.
    Success,
    /// An attempt has passed with a status that is not a success, as when a review asks for changes.
    #[serde(rename = "Success")]
    Unresolved,
    /// An attempt has failed.
    Failed,
    /// An attempt was cut short, for example by the user or by a usage limit.
    Interrupted,
    /// The run moves on to its next stage.
    Routing,
    /// A stage's iteration cap has overridden its route.
    MaxIterationsExceeded,
    Warning,
    RunEnded,
}

/// The part of an audit log entry that is passed to the [`RunReporter`].
pub struct JournalEntry<'a> {
    /// The name of the stage, or `None` if the entry is about the whole run.
    pub stage: Option<&'a str>,
    pub status: JournalStatus,
    pub message: String,
}

/// The writer of a run's audit log. It also passes each entry to the reporter.
pub struct Journal<'a> {
    pub run_id: String,
    pub run_dir: &'a RunDir,
    pub reporter: &'a dyn RunReporter,
    /// The secrets that are masked in entries and in logged prompts.
    pub secrets: Secrets,
}

impl Journal<'_> {
    /// Logs an entry about the whole run.
    pub fn log(&self, status: JournalStatus, message: impl Into<String>) -> Result<()> {
        self.log_with_details(None, status, message, json!({}))
    }

    /// Reports an entry, and appends it to the audit log. The fields of the JSON object `details`
    /// are added to those that every record has.
    pub fn log_with_details(
        &self,
        stage: Option<&str>,
        status: JournalStatus,
        message: impl Into<String>,
        details: Value,
    ) -> Result<()> {
        let mut entry = JournalEntry { stage, status, message: message.into() };
        self.secrets.mask(&mut entry.message);
        self.reporter.on_journal_entry(&entry);

        let mut record = json!({
            "timestamp": Timestamp::now(),
            "run_id": self.run_id,
            "stage_name": stage,
            "status": status,
            "message": entry.message,
        });
        if let Value::Object(fields) = details {
            for (key, value) in fields {
                record[key] = value;
            }
        }
        // The file is opened for each entry, because an agent may have deleted it while cleaning
        // the work tree.
        let file = self.run_dir.append_to(AUDIT_LOG)?;
        self.append_masked(&file, AUDIT_LOG, record)
    }

    /// Masks the secrets in `record`, and appends it to `file` as one line of JSON. `path` is only
    /// used in the error message.
    fn append_masked(&self, mut file: &File, path: &str, mut record: Value) -> Result<()> {
        self.secrets.mask_json(&mut record);
        let line = format!("{record}\n");
        file.write_all(line.as_bytes()).io_context("write", path.as_ref())
    }
}

/// The log of one attempt, which holds its prompts and the events that followed them.
pub struct AttemptLog<'a> {
    journal: &'a Journal<'a>,
    /// The path of the log file, relative to the project's root.
    pub path: PathBuf,
    file: File,
    /// The running total of the usage that the logged events report.
    usage: &'a Cell<UsageTotals>,
}

impl<'a> AttemptLog<'a> {
    /// Opens the log at `path` for appending. The usage that its events report is added to `usage`.
    pub fn open(
        journal: &'a Journal<'a>,
        path: PathBuf,
        usage: &'a Cell<UsageTotals>,
    ) -> Result<Self> {
        let file = journal.run_dir.append_to(&path)?;
        Ok(Self { journal, path, file, usage })
    }

    /// Returns the total of the usage that the logged events have reported.
    pub fn usage(&self) -> UsageTotals {
        self.usage.get()
    }

    /// Logs a prompt, with its secrets masked.
    pub fn log_prompt(&self, text: &str) -> Result<()> {
        let record = json!({"type": "prompt", "text": text});
        self.journal.append_masked(&self.file, &self.path.to_string_lossy(), record)
    }

    /// Passes `event` to the reporter, and logs it. Its secrets must already be masked.
    pub fn log_and_report_event(&self, event: &Event) -> Result<()> {
        self.journal.reporter.on_event(event);
        self.log_event(event)
    }

    /// Logs `event` without passing it to the reporter. Its secrets must already be masked.
    pub fn log_event(&self, event: &Event) -> Result<()> {
        if let Event::Tokens(tokens) = event {
            let mut usage = self.usage.get();
            usage += (*tokens).into();
            self.usage.set(usage);
        }
        let mut line = serde_json::to_vec(event)?;
        line.push(b'\n');
        (&self.file).write_all(&line).io_context("write", &self.path)
    }
}

/// Adds to `record` the usage of an attempt that is under way or was killed. The record gets an
/// attempt's usage only when the attempt ends, but its log has every report at once.
pub fn add_unfinished_usage(record: &mut RunRecord, project: &Path) {
    const TOKENS_LINE_START: &[u8] = br#"{"type":"tokens""#;
    let attempt_number = record.total_stats().attempts;
    let is_unfinished = record.result.is_none();
    let next_stage = record.progress.next_stage.as_ref().filter(|_| is_unfinished);
    let Some(stats) = record
        .stage_stats
        .iter_mut()
        .find(|stats| Some(&stats.name) == next_stage && stats.result == UNFINISHED_RESULT)
    else {
        return;
    };
    let path = project.join(attempt_log_path(&record.id, attempt_number, &stats.name));
    // Opening something like a named pipe would block forever.
    let Some(file) = path.is_file().then(|| File::open(path).ok()).flatten() else { return };
    for line in BufReader::new(file).split(b'\n').map_while(Result::ok) {
        if line.starts_with(TOKENS_LINE_START)
            && let Ok(Event::Tokens(tokens)) = serde_json::from_slice(&line)
        {
            stats.usage += tokens.into();
        }
    }
    // With another result, the same usage is not added again if this record is saved.
    stats.result = "unfinished".to_owned();
}
