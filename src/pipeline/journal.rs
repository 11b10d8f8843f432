//! Where a run tells what happens: the audit log, a log for each attempt, and the screen.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::record::Usage;
use super::workbench::{AUDIT_LOG, Workbench};
use crate::error::{IoContext, Result};
use crate::model::event::Event;
use crate::model::mask::Secrets;

/// Shows a run as it goes.
pub trait Screen {
    fn entry(&self, entry: &Entry<'_>);
    /// What an agent or a script puts out.
    fn event(&self, event: &Event);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Status {
    RunStarted,
    Running,
    /// A turn did not pass, and the conversation goes on with the reason.
    SessionResumed,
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

pub struct Entry<'a> {
    pub stage: Option<&'a str>,
    pub status: Status,
    pub message: String,
}

pub struct Journal<'a> {
    pub run_id: String,
    pub bench: &'a Workbench,
    pub screen: &'a dyn Screen,
    pub secrets: Secrets,
}

impl Journal<'_> {
    pub fn note(&self, status: Status, message: impl Into<String>) -> Result<()> {
        self.write(None, status, message, json!({}))
    }

    /// `details` is an object, whose fields join those that every record has.
    pub fn write(
        &self,
        stage: Option<&str>,
        status: Status,
        message: impl Into<String>,
        details: Value,
    ) -> Result<()> {
        let mut entry = Entry { stage, status, message: message.into() };
        self.secrets.hide(&mut entry.message);
        self.screen.entry(&entry);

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
        self.append(&self.bench.append_to(AUDIT_LOG)?, AUDIT_LOG, record)
    }

    fn append(&self, mut file: &File, name: &str, mut record: Value) -> Result<()> {
        self.secrets.hide_in(&mut record);
        file.write_all(format!("{record}\n").as_bytes()).cannot("write", name.as_ref())
    }
}

/// The log of one attempt: its prompts, and the events that followed.
pub struct Transcript<'a> {
    journal: &'a Journal<'a>,
    pub path: PathBuf,
    file: File,
    usage: &'a Cell<Usage>,
}

impl<'a> Transcript<'a> {
    /// What the events cost is added to `usage`.
    pub fn open(journal: &'a Journal<'a>, path: PathBuf, usage: &'a Cell<Usage>) -> Result<Self> {
        Ok(Self { journal, file: journal.bench.append_to(&path)?, path, usage })
    }

    pub fn prompt(&self, text: &str) -> Result<()> {
        self.journal.append(
            &self.file,
            &self.path.to_string_lossy(),
            json!({"type": "prompt", "text": text}),
        )
    }

    /// The event has to be masked already.
    pub fn event(&self, event: &Event) -> Result<()> {
        self.journal.screen.event(event);
        self.quiet_event(event)
    }

    pub fn quiet_event(&self, event: &Event) -> Result<()> {
        if let Event::Tokens(tokens) = event {
            let mut usage = self.usage.get();
            usage += (*tokens).into();
            self.usage.set(usage);
        }
        let mut line = serde_json::to_vec(event)?;
        line.push(b'\n');
        (&self.file).write_all(&line).cannot("write", &self.path)
    }
}
