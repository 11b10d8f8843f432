//! Records a run as a session, beside the run: nothing here can fail it or hold it up.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::ending::Ending;
use super::journal::{Entry, Screen, Status};
use super::plan::Plan;
use crate::backend::{Recorder, Site};
use crate::error::{Error, Result};
use crate::model::event::{Event, Outcome, StageState};
use crate::model::session::Kind;
use crate::model::text;

/// Of what agents and commands put out, for each attempt and in all. The logs have the whole.
const ATTEMPT_BYTES: usize = 256 << 10;
const RUN_BYTES: usize = 8 << 20;
const EVENT_BYTES: usize = 16 << 10;
const EVENT_OVERHEAD: usize = 128;
const LAST_WORDS: Duration = Duration::from_secs(2);

/// A screen that passes all on to another.
pub struct Recording<'a> {
    screen: &'a dyn Screen,
    events: mpsc::UnboundedSender<Event>,
    courier: JoinHandle<Result<()>>,
    left_of_attempt: Cell<usize>,
    left_of_run: Cell<usize>,
}

impl<'a> Recording<'a> {
    pub fn start(plan: &Plan, objective: &str, screen: &'a dyn Screen) -> Self {
        let (mut objective, (events, queue)) = (objective.to_owned(), mpsc::unbounded_channel());
        plan.site.env.secrets().hide(&mut objective);
        let title = if objective.is_empty() { "A pipeline run" } else { &objective }.to_owned();
        let _ = events.send(Event::Pipeline {
            stages: plan.pipeline.stages.iter().map(|stage| stage.name.clone()).collect(),
        });
        if !objective.is_empty() {
            let _ = events.send(Event::Prompt { text: objective });
        }
        let courier = tokio::spawn(carry(plan.site.clone(), title, queue));
        Self { screen, events, courier, left_of_attempt: 0.into(), left_of_run: RUN_BYTES.into() }
    }

    pub async fn finish(self, ending: Result<&Ending, &Error>) {
        let outcome = match ending {
            Ok(Ending::Interrupted) => Outcome::Cancelled,
            Ok(ending) if ending.exit_code() == 0 => Outcome::Completed,
            Ok(ending) => {
                Outcome::failed(ending.error().map_or(ending.name(), |error| &error.message))
            }
            Err(error) => Outcome::failed(&error.message),
        };
        let _ = self.events.send(Event::TurnEnded { outcome });
        drop(self.events);
        let cause = match tokio::time::timeout(LAST_WORDS, self.courier).await {
            Ok(Ok(Ok(()))) => return,
            Ok(Ok(Err(error))) => error.message,
            Ok(Err(_)) | Err(_) => "the store did not answer in time".to_owned(),
        };
        let message = format!("this run is not, or not wholly, recorded as a session: {cause}");
        self.screen.entry(&Entry { stage: None, status: Status::Warning, message });
    }
}

impl Screen for Recording<'_> {
    fn entry(&self, entry: &Entry<'_>) {
        self.screen.entry(entry);
        let state = match entry.status {
            Status::Running => Some(StageState::Running),
            Status::Success => Some(StageState::Passed),
            Status::Failed | Status::Interrupted => Some(StageState::Failed),
            Status::SessionResumed | Status::MaxIterationsExceeded | Status::Warning => None,
            Status::RunStarted
            | Status::ArtifactValidated
            | Status::Approved
            | Status::Routing
            | Status::RunEnded => return,
        };
        if state == Some(StageState::Running) {
            self.left_of_attempt.set(ATTEMPT_BYTES.min(self.left_of_run.get()));
        }
        let text = text::abridge(&entry.message, EVENT_BYTES);
        let _ = self.events.send(match entry.stage.zip(state) {
            Some((name, state)) => Event::Stage { name: name.to_owned(), state, text },
            None => Event::Notice { text },
        });
    }

    fn event(&self, event: &Event) {
        self.screen.event(event);
        // The agent's turn is not the session's, and nobody is asked about its requests.
        let is_shown = !matches!(
            event,
            Event::TurnEnded { .. } | Event::ApprovalRequest { .. } | Event::Conversation { .. }
        );
        if !is_shown || (self.left_of_attempt.get() == 0 && !matches!(event, Event::Tokens(_))) {
            return;
        }
        let mut event = event.clone();
        event.abridge(EVENT_BYTES);
        let had_room = self.left_of_attempt.get() > 0;
        for left in [&self.left_of_attempt, &self.left_of_run] {
            left.set(left.get().saturating_sub(event.size() + EVENT_OVERHEAD));
        }
        let _ = self.events.send(event);
        if had_room && self.left_of_attempt.get() == 0 {
            let _ = self.events.send(Event::Notice {
                text: "the rest of this output is only in .cybervisor/logs".to_owned(),
            });
        }
    }
}

async fn carry(site: Site, title: String, mut queue: mpsc::UnboundedReceiver<Event>) -> Result<()> {
    let recorder = Recorder::open(&site, Kind::Pipeline, &title).await?;
    while let Some(event) = queue.recv().await {
        recorder.record(event).await;
    }
    recorder.flush().await
}
