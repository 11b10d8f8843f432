//! Where a run tells what happens: the audit log, a log for each attempt, and the screen.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::record::UsageTotals;
use super::run_dir::{AUDIT_LOG, RunDir};
use crate::error::{IoContext, Result};
use crate::model::event::Event;
use crate::model::mask::Secrets;

/// Shows a run as it goes.
pub trait RunReporter {
    fn on_entry(&self, entry: &JournalEntry<'_>);
    /// What an agent or a script puts out.
    fn on_event(&self, event: &Event);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum JournalStatus {
    RunStarted,
    Running,
    /// A turn did not pass, and the conversation goes on with the reason.
    #[serde(rename = "SessionResumed")]
    RepairRequested,
    ArtifactValidated,
    Approved,
    Success,
    Failed,
    Interrupted,
    Routing,
    MaxIterationsExceeded,
    Warning,
    RunEnded,
}

pub struct JournalEntry<'a> {
    pub stage: Option<&'a str>,
    pub status: JournalStatus,
    pub message: String,
}

pub struct Journal<'a> {
    pub run_id: String,
    pub run_dir: &'a RunDir,
    pub reporter: &'a dyn RunReporter,
    pub secrets: Secrets,
}

impl Journal<'_> {
    pub fn log(&self, status: JournalStatus, message: impl Into<String>) -> Result<()> {
        self.log_with_details(None, status, message, json!({}))
    }

    /// `details` is an object, whose fields join those that every record has.
    pub fn log_with_details(
        &self,
        stage: Option<&str>,
        status: JournalStatus,
        message: impl Into<String>,
        details: Value,
    ) -> Result<()> {
        let mut entry = JournalEntry { stage, status, message: message.into() };
        self.secrets.mask(&mut entry.message);
        self.reporter.on_entry(&entry);

        let mut record = json!({
            "timestamp": Timestamp::now(), "run_id": self.run_id,
            "stage_name": stage, "status": status, "message": entry.message,
        });
        details
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| record[key] = value.clone());
        // Opened each time, as an agent may have cleaned the work tree.
        self.append(&self.run_dir.append_to(AUDIT_LOG)?, AUDIT_LOG, record)
    }

    fn append(&self, mut file: &File, name: &str, mut record: Value) -> Result<()> {
        self.secrets.mask_json(&mut record);
        file.write_all(format!("{record}\n").as_bytes()).io_context("write", name.as_ref())
    }
}

/// The log of one attempt: its prompts, and the events that followed.
pub struct AttemptLog<'a> {
    journal: &'a Journal<'a>,
    pub path: PathBuf,
    file: File,
    usage: &'a Cell<UsageTotals>,
}

impl<'a> AttemptLog<'a> {
    /// What the events cost is added to `usage`.
    pub fn open(
        journal: &'a Journal<'a>,
        path: PathBuf,
        usage: &'a Cell<UsageTotals>,
    ) -> Result<Self> {
        Ok(Self { journal, file: journal.run_dir.append_to(&path)?, path, usage })
    }

    pub fn log_prompt(&self, text: &str) -> Result<()> {
        self.journal.append(
            &self.file,
            &self.path.to_string_lossy(),
            json!({"type": "prompt", "text": text}),
        )
    }

    /// The event has to be masked already.
    pub fn log_and_report_event(&self, event: &Event) -> Result<()> {
        self.journal.reporter.on_event(event);
        self.log_event(event)
    }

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
