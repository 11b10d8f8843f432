//! Records a run as a session, beside the run: nothing here can fail it or hold it up.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::journal::{JournalEntry, JournalStatus, RunReporter};
use super::plan::RunPlan;
use crate::client::{AppContext, EventRecorder};
use crate::error::{Error, Result};
use crate::model::event::{Event, StageState, TurnOutcome};
use crate::model::session::SessionKind;
use crate::model::text;
use crate::pipeline::graph::outcome::RunOutcome;

/// Of what agents and commands put out, for each attempt and in all. The logs have the whole.
const ATTEMPT_BYTES: usize = 256 << 10;
const RUN_BYTES: usize = 8 << 20;
const EVENT_BYTES: usize = 16 << 10;
const EVENT_OVERHEAD: usize = 128;
const LAST_WORDS: Duration = Duration::from_secs(2);

/// A screen that passes all on to another.
pub struct RecordingReporter<'a> {
    screen: &'a dyn RunReporter,
    events: mpsc::UnboundedSender<Event>,
    courier: JoinHandle<Result<()>>,
    left_of_attempt: Cell<usize>,
    left_of_run: Cell<usize>,
}

impl<'a> RecordingReporter<'a> {
    pub fn start(plan: &RunPlan, objective: &str, screen: &'a dyn RunReporter) -> Self {
        let (mut objective, (events, queue)) = (objective.to_owned(), mpsc::unbounded_channel());
        plan.app.env.secrets().mask(&mut objective);
        let title = if objective.is_empty() { "A pipeline run" } else { &objective }.to_owned();
        let _ = events.send(Event::Pipeline {
            stages: plan.pipeline.stages.iter().map(|stage| stage.name.clone()).collect(),
        });
        if !objective.is_empty() {
            let _ = events.send(Event::Prompt { text: objective });
        }
        let courier = tokio::spawn(carry(plan.app.clone(), title, queue));
        Self { screen, events, courier, left_of_attempt: 0.into(), left_of_run: RUN_BYTES.into() }
    }

    pub async fn finish(self, ending: Result<&RunOutcome, &Error>) {
        let outcome = match ending {
            Ok(RunOutcome::Interrupted) => TurnOutcome::Cancelled,
            Ok(ending) if ending.exit_code() == 0 => TurnOutcome::Completed,
            Ok(ending) => {
                TurnOutcome::failed(ending.error().map_or(ending.name(), |error| &error.message))
            }
            Err(error) => TurnOutcome::failed(&error.message),
        };
        let _ = self.events.send(Event::TurnEnded { outcome });
        drop(self.events);
        let cause = match tokio::time::timeout(LAST_WORDS, self.courier).await {
            Ok(Ok(Ok(()))) => return,
            Ok(Ok(Err(error))) => error.message,
            Ok(Err(_)) | Err(_) => "the store did not answer in time".to_owned(),
        };
        let message = format!("this run is not, or not wholly, recorded as a session: {cause}");
        self.screen.on_entry(&JournalEntry {
            stage: None,
            status: JournalStatus::Warning,
            message,
        });
    }
}

impl RunReporter for RecordingReporter<'_> {
    fn on_entry(&self, entry: &JournalEntry<'_>) {
        self.screen.on_entry(entry);
        let state = match entry.status {
            JournalStatus::Running => Some(StageState::Running),
            JournalStatus::Success => Some(StageState::Passed),
            JournalStatus::Failed | JournalStatus::Interrupted => Some(StageState::Failed),
            JournalStatus::RepairRequested
            | JournalStatus::MaxIterationsExceeded
            | JournalStatus::Warning => None,
            JournalStatus::RunStarted
            | JournalStatus::ArtifactValidated
            | JournalStatus::Approved
            | JournalStatus::Routing
            | JournalStatus::RunEnded => return,
        };
        if state == Some(StageState::Running) {
            self.left_of_attempt.set(ATTEMPT_BYTES.min(self.left_of_run.get()));
        }
        let text = text::truncate_middle(&entry.message, EVENT_BYTES);
        let _ = self.events.send(match entry.stage.zip(state) {
            Some((name, state)) => Event::Stage { name: name.to_owned(), state, text },
            None => Event::Notice { text },
        });
    }

    fn on_event(&self, event: &Event) {
        self.screen.on_event(event);
        // The agent's turn is not the session's, and nobody is asked about its requests.
        let is_shown = !matches!(
            event,
            Event::TurnEnded { .. } | Event::ApprovalRequest { .. } | Event::Conversation { .. }
        );
        if !is_shown || (self.left_of_attempt.get() == 0 && !matches!(event, Event::Tokens(_))) {
            return;
        }
        let mut event = event.clone();
        event.truncate_middle(EVENT_BYTES);
        let had_room = self.left_of_attempt.get() > 0;
        for left in [&self.left_of_attempt, &self.left_of_run] {
            left.set(left.get().saturating_sub(event.approx_bytes() + EVENT_OVERHEAD));
        }
        let _ = self.events.send(event);
        if had_room && self.left_of_attempt.get() == 0 {
            let _ = self.events.send(Event::Notice {
                text: "the rest of this output is only in .cybervisor/logs".to_owned(),
            });
        }
    }
}

async fn carry(
    site: AppContext,
    title: String,
    mut queue: mpsc::UnboundedReceiver<Event>,
) -> Result<()> {
    let recorder = EventRecorder::open_session(&site, SessionKind::Pipeline, &title).await?;
    while let Some(event) = queue.recv().await {
        recorder.record(event).await;
    }
    recorder.flush().await
}
