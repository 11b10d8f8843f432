//! Records a run as a session in the store. A store that is slow or fails never affects the run.

use std::cell::Cell;
use std::time::Duration;

use super::plan::RunPlan;
use crate::error::{Error, Result};
use crate::model::event::{Event, StageState, TurnOutcome};
use crate::model::session::SessionKind;
use crate::model::text;
use crate::pipeline::graph::outcome::RunOutcome;
use crate::pipeline::run_dir::journal::{JournalEntry, JournalStatus, RunReporter};
use crate::pipeline::run_dir::record::RunRecord;
use crate::session::Recorder;
use crate::sys;

/// How much of the output of agents and commands is recorded for one attempt. The logs have it all.
const MAX_ATTEMPT_BYTES: usize = 256 << 10;
/// How much of that output is recorded for all attempts together.
const MAX_RUN_BYTES: usize = 8 << 20;
const MAX_EVENT_BYTES: usize = 16 << 10;
/// The number of bytes that each event adds to those totals, in addition to its text.
const EVENT_OVERHEAD_BYTES: usize = 128;
/// How long the end of a run waits for the store to save the last events.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

/// A reporter that passes everything on to another one, and also records it in the run's session.
pub struct RecordingReporter<'a> {
    inner: &'a dyn RunReporter,
    recorder: Recorder,
    attempt_bytes_left: Cell<usize>,
    run_bytes_left: Cell<usize>,
}

impl<'a> RecordingReporter<'a> {
    /// Opens the run's session. A resumed run adds a turn to the session that it already has.
    pub fn start(
        plan: &RunPlan,
        record: &mut RunRecord,
        inner: &'a dyn RunReporter,
    ) -> Result<Self> {
        let is_new_session = record.session_key.is_none();
        let session_key = record.session_key.get_or_insert(sys::new_id()?).clone();
        let objective = plan.app.env.secrets().masked(&record.objective);
        let title = if objective.is_empty() { "A pipeline run" } else { &objective };
        let recorder = Recorder::open(&plan.app, SessionKind::Pipeline, title, session_key)?;

        let stages = plan.pipeline.stages.iter().map(|stage| stage.name.clone()).collect();
        recorder.record_or_drop(Event::Pipeline { stages });
        if is_new_session && !objective.is_empty() {
            recorder.record_or_drop(Event::Prompt { text: objective });
        }
        Ok(Self {
            inner,
            recorder,
            // This allowance is set when an attempt starts.
            attempt_bytes_left: Cell::new(0),
            run_bytes_left: Cell::new(MAX_RUN_BYTES),
        })
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// Ends the session's turn with the run's result, and warns if the store lacks any of the run.
    pub async fn finish(&self, result: Result<&RunOutcome, &Error>) {
        let outcome = match result {
            Ok(RunOutcome::Interrupted) => TurnOutcome::Cancelled,
            Ok(outcome) if outcome.exit_code() == 0 => TurnOutcome::Completed,
            Ok(outcome) => {
                TurnOutcome::failed(outcome.error().map_or(outcome.name(), |error| &error.message))
            }
            Err(error) => TurnOutcome::failed(&error.message),
        };
        if let Err(error) = self.recorder.finish_within(outcome, FINISH_TIMEOUT).await {
            let cause = error.message;
            let message = format!("this run is not, or not wholly, recorded as a session: {cause}");
            let warning = JournalEntry { stage: None, status: JournalStatus::Warning, message };
            self.inner.on_journal_entry(&warning);
        }
    }
}

impl RunReporter for RecordingReporter<'_> {
    fn on_journal_entry(&self, entry: &JournalEntry<'_>) {
        self.inner.on_journal_entry(entry);
        let stage_state = match entry.status {
            JournalStatus::Running => Some(StageState::Running),
            JournalStatus::Success => Some(StageState::Passed),
            JournalStatus::Failed | JournalStatus::Interrupted => Some(StageState::Failed),
            JournalStatus::RepairRequested
            | JournalStatus::MaxIterationsExceeded
            | JournalStatus::Checked
            | JournalStatus::Notice
            | JournalStatus::Warning => None,
            JournalStatus::RunStarted
            | JournalStatus::ArtifactValidated
            | JournalStatus::Approved
            | JournalStatus::Routing
            | JournalStatus::RunEnded => return,
        };
        if stage_state == Some(StageState::Running) {
            self.attempt_bytes_left.set(MAX_ATTEMPT_BYTES.min(self.run_bytes_left.get()));
        }

        let text = text::truncate_middle(&entry.message, MAX_EVENT_BYTES);
        let event = match (entry.stage, stage_state) {
            (Some(name), Some(state)) => Event::Stage { name: name.to_owned(), state, text },
            _ => Event::Notice { text },
        };
        self.recorder.record_or_drop(event);
    }

    fn on_event(&self, event: &Event) {
        self.inner.on_event(event);
        // The whole run is one turn of the session, so the agent's own turns and conversations are
        // left out. So are its approval requests, which no user is asked to answer.
        let is_private_to_agent = matches!(
            event,
            Event::TurnEnded { .. } | Event::ApprovalRequest { .. } | Event::Conversation { .. }
        );
        let had_room = self.attempt_bytes_left.get() > 0;
        // Token counts are always recorded, so that the session shows the run's whole cost.
        if is_private_to_agent || !(had_room || matches!(event, Event::Tokens(_))) {
            return;
        }

        let mut event = event.clone();
        event.truncate_middle(MAX_EVENT_BYTES);
        let size = event.approx_bytes() + EVENT_OVERHEAD_BYTES;
        self.attempt_bytes_left.update(|left| left.saturating_sub(size));
        self.run_bytes_left.update(|left| left.saturating_sub(size));
        self.recorder.record_or_drop(event);
        if had_room && self.attempt_bytes_left.get() == 0 {
            let text = "the rest of this output is only in .cybervisor/logs".to_owned();
            self.recorder.record_or_drop(Event::Notice { text });
        }
    }
}
