//! Streams a session's events to the terminal.
//!
//! Events are read from a cursor, so a lost connection neither skips nor repeats any of them. The
//! retries here repeat store calls, and never a turn.

use std::collections::BTreeSet;

use serde::Serialize;

use super::RETRY_TIMEOUT;
use super::show::{self, release_hint};
use crate::cli::Exit;
use crate::cli::console::{Console, TypedReply, format_request};
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{BackendClient, Backoff};
use crate::error::{Error, ErrorKind, Result};
use crate::model::approval::{PendingApproval, Request};
use crate::model::event::{Event, TurnOutcome};
use crate::model::ids::SessionId;
use crate::model::session::{Session, SessionKind, SessionStatus, StoredEvent};
use crate::ops::sessions::{DecideApproval, ReadEvents, SessionPage};

/// The exit status when stdout has lost its reader, which is 128 + SIGPIPE as in a shell. It is
/// not a success, because the outcome of the turn is still unknown.
const EXIT_BROKEN_PIPE: Exit = Exit::Code(141);

/// The point at which [`follow`] stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FollowUntil {
    /// Show only the turn with this number, and stop when it ends.
    Turn(u32),
    /// Show every turn, and stop when no turn is left to run.
    Idle,
}

/// A cursor that reads a session's events, one page at a time.
struct EventReader<'a> {
    client: &'a BackendClient<'a>,
    ui: &'a Ui,
    /// The request for the next page. Its `after` field is the position of the cursor.
    request: ReadEvents,
    /// The session as of the last page. The store sends it again only when it has changed.
    session: Option<Session>,
    /// The reason why the turn had not started as of the last page. It is kept so that the same
    /// warning is not printed for every page.
    last_warning: Option<String>,
}

/// One line of the `--json` output.
#[derive(Serialize)]
struct EventLine<'a> {
    session: &'a SessionId,
    #[serde(flatten)]
    entry: &'a StoredEvent,
}

/// Prints the events of session `id` that follow event number `after`, and asks the user about its
/// approval requests. The result reflects the outcome of the last turn that was followed.
///
/// A signal such as Ctrl-C ends only this command. The session keeps running.
pub async fn follow(
    id: &SessionId,
    after: u64,
    until: FollowUntil,
    format: OutputFormat,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<Exit> {
    let mut console = Console::open(ui, format)?;
    let mut reader = EventReader::new(id, after, client, ui);
    // This holds the ids of the approval requests that the user has already been shown.
    let mut shown_requests = BTreeSet::new();
    // This is the id of the approval request that the terminal is waiting for an answer to.
    let mut prompted_request: Option<String> = None;
    loop {
        let SessionPage { entries, session, .. } = tokio::select! {
            page = reader.next_page() => page?,
            decision = console.read_approval(prompted_request.is_some()) => {
                let answered_request = prompted_request.take().zip(decision);
                let Some((request_id, TypedReply { decision, is_always })) = answered_request else {
                    // A signal arrived instead of a decision.
                    console.end_line()?;
                    ui.status(reader.describe_how_to_stop());
                    return Ok(Exit::INTERRUPTED);
                };
                let decide = DecideApproval {
                    session: id.clone(),
                    request: request_id.clone(),
                    decision,
                    is_always,
                };
                if let Err(error) = client.call_with_retry(decide, RETRY_TIMEOUT).await {
                    ui.warn(error.message);
                    // If the request is still pending, the user is asked again.
                    shown_requests.remove(&request_id);
                }
                // Another request may already be pending, so do not wait for a new event.
                reader.request.long_poll = false;
                continue;
            }
        };
        if let Some(request_id) = &prompted_request
            && !session.approvals.iter().any(|request| request.id == *request_id)
        {
            prompted_request = None;
            ui.status("\nThat request is no longer pending.");
        }

        let shows_all_turns = until == FollowUntil::Idle;
        for entry in &entries {
            if !shows_all_turns && until != FollowUntil::Turn(entry.turn) {
                continue;
            }
            // A user who follows a single turn has just typed its prompt.
            let is_own_prompt = !shows_all_turns && matches!(entry.event, Event::Prompt { .. });
            if format.json {
                ui.json_line(&EventLine { session: id, entry })?;
            } else if !is_own_prompt {
                console.print_event(&entry.event)?;
            }

            if let Event::TurnEnded { outcome } = &entry.event {
                if !shows_all_turns {
                    return exit_for_outcome(outcome, &session);
                }
                // The outcome of the last turn is reported below, as the command's result.
                let is_last_event = entry.number >= session.event_count;
                if *outcome != TurnOutcome::Completed && !is_last_event {
                    ui.warn(format!("turn {} {outcome}", entry.turn));
                }
            }
        }

        let has_more_events = reader.request.after < session.event_count;
        if has_more_events {
            continue;
        }
        if let Some(message) = session.describe_held() {
            console.end_line()?;
            let is_usage_limit = matches!(session.outcome, Some(TurnOutcome::UsageLimited { .. }));
            let kind = if is_usage_limit { ErrorKind::UsageLimit } else { ErrorKind::Failed };
            return Err(Error::new(kind, message).hint(release_hint(id)));
        }
        if !session.status.is_busy() {
            return match session.known_outcome() {
                Some(outcome) => exit_for_outcome(outcome, &session),
                None => Ok(Exit::SUCCESS),
            };
        }
        if !ui.is_stdout_open() {
            return Ok(EXIT_BROKEN_PIPE);
        }
        if prompted_request.is_none() {
            prompted_request =
                prompt_for_approval(id, &session.approvals, &mut shown_requests, &mut console, ui)?;
        }
    }
}

/// Asks the user about the first pending request that is not in `shown_requests`, and returns its
/// id. If there is no terminal to ask on, prints how to answer each new request instead.
///
/// The requests of an earlier turn are included, because the followed turn waits for that turn.
fn prompt_for_approval(
    session_id: &SessionId,
    pending: &[PendingApproval],
    shown_requests: &mut BTreeSet<String>,
    console: &mut Console<'_>,
    ui: &Ui,
) -> Result<Option<String>> {
    for request in pending {
        let is_new = shown_requests.insert(request.id.clone());
        if !is_new {
            continue;
        }
        console.end_line()?;
        let choices = match request.standing_approval() {
            Some(standing) => {
                format!("[y/N, n and a reason, or a to always allow {}]", standing.name)
            }
            None => "[y/N, or n and a reason]".to_owned(),
        };
        let is_question = matches!(request.view().request, Request::Questions(_));
        let was_asked = !is_question && console.request_approval(request, &choices);
        if was_asked {
            return Ok(Some(request.id.clone()));
        }
        ui.status(approval_hint(session_id, request));
    }
    Ok(None)
}

/// Waits for turn number `turn` to end, and prints only that turn's notices in the meantime. The
/// turn must not have ended yet when `session` was read.
///
/// Returns the outcomes of all the turns that have ended since then, with `turn`'s outcome last.
pub async fn wait_for_turn_end(
    session: &Session,
    turn: u32,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<Vec<TurnOutcome>> {
    let mut reader = EventReader::new(&session.id, session.event_count, client, ui);
    let mut outcomes = Vec::new();
    loop {
        let page = reader.next_page().await?;
        for entry in page.entries {
            match entry.event {
                Event::TurnEnded { outcome } => {
                    outcomes.push(outcome);
                    if entry.turn == turn {
                        return Ok(outcomes);
                    }
                }
                Event::Notice { text } if entry.turn == turn => ui.warn(text),
                _ => {}
            }
        }
    }
}

/// Returns a message that shows an approval request, and the commands that allow or refuse it.
pub fn approval_hint(session_id: &SessionId, request: &PendingApproval) -> String {
    let ids = format!("{session_id} {}", request.id);
    let first_choice = match request.view().request {
        Request::Questions(questions) => {
            format!(
                "Answer it: `cyborgy sessions approve {ids}{}`",
                " --answer TEXT".repeat(questions.len())
            )
        }
        _ => format!("Allow it: `cyborgy sessions approve {ids}`"),
    };
    format!(
        "Waiting for you · {}\n  {first_choice}\n  Refuse it: `cyborgy sessions deny {ids}`",
        format_request(request)
    )
}

/// Returns a warning if the session has a turn queued for a worker that is not running.
pub fn worker_offline_warning(page: &SessionPage) -> Option<String> {
    let session = &page.session;
    if session.status != SessionStatus::Queued || page.has_live_worker {
        return None;
    }
    Some(format!(
        "the worker `{}` is not running, and the turn waits for it. Run `cyborgy worker start` \
         there; or `cyborgy sessions stop {}`, and send again with `--worker`",
        show::worker_label(session),
        session.id
    ))
}

/// Converts a turn's outcome to the command's result. Every outcome but completion is an error.
fn exit_for_outcome(outcome: &TurnOutcome, session: &Session) -> Result<Exit> {
    let id = &session.id;
    let agent = &session.settings.agent;
    let error = match outcome {
        TurnOutcome::Completed | TurnOutcome::Paused { .. } => return Ok(Exit::SUCCESS),
        TurnOutcome::Failed { .. }
            if session.kind == SessionKind::Worker && !outcome.has_hint() =>
        {
            let hint = format!("continue with `cyborgy sessions send {id} PROMPT`");
            Error::failed(format!("the turn {outcome}")).hint(hint)
        }
        TurnOutcome::Failed { .. }
        | TurnOutcome::Unresolved { .. }
        | TurnOutcome::Cancelled
        | TurnOutcome::Unknown(_) => Error::failed(format!("the turn {outcome}")),
        TurnOutcome::Interrupted if session.kind == SessionKind::Pipeline => {
            let hint = format!(
                "if the pipeline is not running, run `cybervisor resume` in {}",
                session.settings.folder
            );
            Error::failed(format!("the run {outcome}")).hint(hint)
        }
        TurnOutcome::Interrupted => {
            let hint = format!(
                "the worker stopped or lost the store, and the turn is not rerun automatically; \
                 continue with `cyborgy sessions send {id} PROMPT`"
            );
            Error::failed(format!("the turn {outcome}")).hint(hint)
        }
        TurnOutcome::UsageLimited { .. } => {
            let hint =
                format!("use another agent: `cyborgy sessions send {id} --agent AGENT PROMPT`");
            Error::new(ErrorKind::UsageLimit, format!("{agent} {outcome}")).hint(hint)
        }
        TurnOutcome::OverBudget { .. } => {
            let options = session.settings.budget.options_to_continue(session.spending());
            let hint = format!("to go on, run `cyborgy sessions send {id} {options} PROMPT`");
            Error::failed(format!("the turn {outcome}")).hint(hint)
        }
        TurnOutcome::NotSignedIn { .. } => {
            let worker = show::worker_label(session);
            let hint = format!("run `{agent}` on the machine of `{worker}` to sign in");
            Error::failed(format!("{agent} {outcome}")).hint(hint)
        }
    };
    Err(error)
}

impl<'a> EventReader<'a> {
    fn new(session_id: &SessionId, after: u64, client: &'a BackendClient<'a>, ui: &'a Ui) -> Self {
        let request = ReadEvents { after, ..ReadEvents::new(session_id.clone()) };
        Self { client, ui, request, session: None, last_warning: None }
    }

    /// Returns the next page of events. Once the reader has them all, it long-polls for new ones.
    ///
    /// This is cancel-safe: no event is lost if the future is dropped.
    async fn next_page(&mut self) -> Result<SessionPage> {
        let page = self.fetch_with_retry().await?;
        self.request.known_revision = Some(page.session.revision);
        self.session = Some(page.session.clone());
        let event_count = page.session.event_count;
        let last_read = page.entries.last().map_or(self.request.after, |entry| entry.number);
        // The cursor is clamped, because `--after` may be past the session's last event.
        self.request.after = last_read.min(event_count);
        if page.entries.is_empty() && self.request.after < event_count {
            let after = self.request.after;
            let message = format!("the store lacks this session's events after number {after}");
            let hint = "import the whole of the dump that it came from";
            return Err(Error::failed(message).hint(hint));
        }

        let poll_was_empty = self.request.long_poll && page.entries.is_empty();
        self.request.long_poll = self.request.after == event_count;
        self.warn_if_turn_is_delayed(&page, poll_was_empty);
        Ok(page)
    }

    /// Returns the message for a user who has stopped following the session.
    fn describe_how_to_stop(&self) -> String {
        let id = &self.request.session;
        match self.session.as_ref().map(|session| session.kind) {
            Some(SessionKind::Launch | SessionKind::Pipeline) => {
                "The session goes on. It can be ended only where it was started.".to_owned()
            }
            Some(SessionKind::Worker) | None => {
                format!("The session goes on. To end its turn, run `cyborgy sessions stop {id}`.")
            }
        }
    }

    /// Sends the request, and retries with backoff for as long as the store is unavailable.
    async fn fetch_with_retry(&self) -> Result<SessionPage> {
        let mut backoff = Backoff::default();
        loop {
            match self.client.call(self.request.clone()).await {
                Err(error) if error.kind == ErrorKind::Unavailable => {
                    if !backoff.has_failed() {
                        self.ui.warn(format!("{}; trying again until it is back", error.message));
                    }
                    backoff.sleep().await;
                }
                result => return result?.into_page(self.session.as_ref()),
            }
        }
    }

    /// Explains why a queued turn has not started, unless the reason is the same as for the last
    /// page. `poll_was_empty` says whether this page is a long poll that returned no events.
    fn warn_if_turn_is_delayed(&mut self, page: &SessionPage, poll_was_empty: bool) {
        let mut warning = worker_offline_warning(page);
        if warning.is_none() && poll_was_empty && page.session.status == SessionStatus::Queued {
            let worker_busy = "the turn has not begun: its worker runs `worker.max_turns` others, \
                               or is changing its runtime";
            warning = Some(worker_busy.to_owned());
        }
        if warning == self.last_warning {
            return;
        }
        if let Some(warning) = &warning {
            self.ui.warn(warning);
        }
        self.last_warning = warning;
    }
}
