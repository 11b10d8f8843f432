//! Records a run as a session in the store. A store that is slow or fails never affects the run.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;

use super::plan::RunPlan;
use crate::checkpoint::PatchFormat;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::event::{Event, StageState, TurnOutcome};
use crate::model::session::SessionKind;
use crate::model::text;
use crate::pipeline::graph::outcome::RunOutcome;
use crate::pipeline::report::Report;
use crate::pipeline::run_dir::StartMode;
use crate::pipeline::run_dir::journal::{JournalEntry, JournalStatus, RunReporter};
use crate::pipeline::run_dir::record::RunRecord;
use crate::pipeline::stored_run::{self, StoredRun};
use crate::session::{self, Recorder};
use crate::sys;

/// How much of the output of agents and commands is recorded for one attempt. The logs have it all.
const MAX_ATTEMPT_BYTES: usize = 256 << 10;
/// How much of that output is recorded for all attempts together.
const MAX_RUN_BYTES: usize = 8 << 20;
/// How much of the end of a longer output is recorded too, because that is where its error is.
const MAX_TAIL_BYTES: usize = 32 << 10;
const MAX_EVENT_BYTES: usize = 16 << 10;
/// The number of bytes that each event adds to those totals, in addition to its text.
const EVENT_OVERHEAD_BYTES: usize = 128;
/// How long the end of a run waits for each of the diff, the last events and the notification.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

/// A reporter that passes everything on to another one, and also records it in the run's session.
pub struct RecordingReporter<'a> {
    inner: &'a dyn RunReporter,
    recorder: Recorder,
    attempt_bytes_left: Cell<usize>,
    run_bytes_left: Cell<usize>,
    tail: RefCell<OutputTail>,
}

/// The latest events of an attempt that has used up its allowance.
#[derive(Default)]
struct OutputTail {
    events: VecDeque<Event>,
    size: usize,
    has_dropped_events: bool,
}

impl OutputTail {
    fn push(&mut self, event: Event) {
        self.size += recorded_size(&event);
        self.events.push_back(event);
        while self.size > MAX_TAIL_BYTES
            && let Some(oldest) = self.events.pop_front()
        {
            self.size -= recorded_size(&oldest);
            self.has_dropped_events = true;
        }
    }
}

fn recorded_size(event: &Event) -> usize {
    event.approx_bytes() + EVENT_OVERHEAD_BYTES
}

impl<'a> RecordingReporter<'a> {
    /// Opens the run's session. A resumed run adds a turn to the session that it already has.
    pub fn start(
        plan: &RunPlan,
        record: &mut RunRecord,
        start_mode: StartMode,
        inner: &'a dyn RunReporter,
    ) -> Result<Self> {
        let is_new_session = start_mode != StartMode::Resumed || record.session_key.is_none();
        let session_key = record.session_key.get_or_insert(sys::new_id()?).clone();
        let objective = plan.app.env.secrets().masked(&record.objective);
        let title = if objective.is_empty() { "A pipeline run" } else { &objective };
        let recorder = Recorder::open(&plan.app, SessionKind::Pipeline, title, session_key)?;

        let stages = plan.pipeline.stages.iter().map(|stage| stage.name.clone()).collect();
        let run = Some(stored_run::run_handle(&plan.app, record, None)?);
        recorder.record_or_drop(Event::Pipeline { stages, run });
        if is_new_session && !objective.is_empty() {
            recorder.record_or_drop(Event::Prompt { text: objective });
        }
        Ok(Self {
            inner,
            recorder,
            // This allowance is set when an attempt starts.
            attempt_bytes_left: Cell::new(0),
            run_bytes_left: Cell::new(MAX_RUN_BYTES),
            tail: RefCell::default(),
        })
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// Interrupts the run when its user stops its session.
    pub async fn interrupt_when_stopped(&self, interrupt: &watch::Sender<bool>) -> Infallible {
        self.recorder.wait_until_stopped().await;
        interrupt.send_replace(true);
        std::future::pending().await
    }

    pub fn record_report(&self, app: &AppContext, record: &RunRecord, report: &Report) {
        self.record_tail();
        let run = stored_run::run_handle(app, record, Some(report)).ok();
        self.recorder.record_or_drop(Event::Pipeline { stages: Vec::new(), run });
        self.recorder.record_or_drop(Event::Report { text: report.to_markdown() });
    }

    /// Stores what the run has changed, for its page.
    pub async fn save_diff(&self, app: &AppContext, record: &RunRecord) {
        let run = StoredRun { app: app.clone(), record: record.clone(), is_superseded: false };
        let saving = async {
            let patch = run.patch(None, PatchFormat::Text).await?;
            session::save_diff(app, &self.recorder, &String::from_utf8_lossy(&patch)).await
        };
        // The page says so if it has no diff, and `finish` reports a store that fails.
        let _ = tokio::time::timeout(FINISH_TIMEOUT, saving).await;
    }

    /// Ends the session's turn with the run's result, and warns if the store lacks any of the run.
    pub async fn finish(&self, app: &AppContext, result: Result<&RunOutcome, &Error>) {
        let outcome = result.map_or_else(|error| TurnOutcome::failed(&error.message), turn_outcome);
        if let Err(error) = self.recorder.finish_within(outcome, FINISH_TIMEOUT).await {
            let cause = error.message;
            let message = format!("this run is not, or not wholly, recorded as a session: {cause}");
            let warning = JournalEntry { stage: None, status: JournalStatus::Warning, message };
            return self.inner.on_journal_entry(&warning);
        }
        // A notification that is not delivered now stays in the outbox.
        let _ = tokio::time::timeout(FINISH_TIMEOUT, app.backend.deliver_notifications()).await;
    }

    /// Records the end of the output that did not fit into the attempt's allowance.
    fn record_tail(&self) {
        let tail = self.tail.take();
        if tail.has_dropped_events {
            let text = "the middle of this output is only in .cybervisor/logs".to_owned();
            self.recorder.record_or_drop(Event::Notice { text });
        }
        tail.events.into_iter().for_each(|event| self.recorder.record_or_drop(event));
    }
}

fn turn_outcome(outcome: &RunOutcome) -> TurnOutcome {
    let reason = outcome.error().map(|error| error.message.clone()).unwrap_or_default();
    match outcome {
        RunOutcome::Completed => TurnOutcome::Completed,
        RunOutcome::Paused(next_stage) => TurnOutcome::Paused { next_stage: next_stage.clone() },
        RunOutcome::Unresolved(_) => TurnOutcome::Unresolved { reason },
        RunOutcome::Failed(_) => TurnOutcome::failed(&reason),
        RunOutcome::OverBudget(_) => {
            // The outcome itself says that the budget is spent, and needs only the amounts.
            let amounts = reason.rsplit(": ").next().unwrap_or_default();
            TurnOutcome::OverBudget { reason: amounts.to_owned() }
        }
        RunOutcome::UsageLimited(_) => TurnOutcome::UsageLimited { reason, resets_at: None },
        RunOutcome::Interrupted => TurnOutcome::Cancelled,
    }
}

impl RunReporter for RecordingReporter<'_> {
    fn on_journal_entry(&self, entry: &JournalEntry<'_>) {
        self.inner.on_journal_entry(entry);
        let stage_state = match entry.status {
            JournalStatus::Running => Some(StageState::Running),
            JournalStatus::Success => Some(StageState::Passed),
            JournalStatus::Unresolved => Some(StageState::Unresolved),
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
        if stage_state.is_some() {
            self.record_tail();
        }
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
        if is_private_to_agent {
            return;
        }

        let mut event = event.clone();
        event.truncate_middle(MAX_EVENT_BYTES);
        // Token counts are always recorded, so that the session shows the run's whole cost.
        if self.attempt_bytes_left.get() == 0 && !matches!(event, Event::Tokens(_)) {
            return self.tail.borrow_mut().push(event);
        }
        let size = recorded_size(&event);
        self.attempt_bytes_left.update(|left| left.saturating_sub(size));
        self.run_bytes_left.update(|left| left.saturating_sub(size));
        self.recorder.record_or_drop(event);
    }
}
