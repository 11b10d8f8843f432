//! Following a session from a cursor, so that a lost connection loses and repeats nothing.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{RETRY_TIMEOUT, show};
use crate::backend::{BackendClient, Backoff};
use crate::cli::Exit;
use crate::cli::console::{Console, format_tool_call};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, ErrorKind, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::session::{PendingApproval, Session, SessionStatus, StoredEvent};
use crate::ops::sessions::{DecideApproval, ReadEvents, ReadEventsResponse};

/// As after SIGPIPE. It is no success, as we do not know how the turn will end.
const UNREAD: Exit = Exit::Code(141);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FollowUntil {
    /// Only this turn is shown.
    Turn(u32),
    Idle,
}

struct Pages<'a> {
    client: &'a BackendClient<'a>,
    ui: &'a Ui,
    read: ReadEvents,
    /// Why the turn waits, as last said.
    warning: Option<String>,
}

#[derive(Serialize)]
struct Line<'a> {
    session: &'a str,
    #[serde(flatten)]
    entry: &'a StoredEvent,
}

/// A signal ends only the following: the session goes on.
pub async fn follow(
    id: &str,
    after: u64,
    until: FollowUntil,
    format: OutputFormat,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<Exit> {
    let (mut console, mut pages) = (Console::open(ui, format)?, Pages::new(id, after, client, ui));
    let (mut asked, mut question) = (BTreeSet::new(), None::<String>);
    loop {
        let ReadEventsResponse { entries, session, .. } = tokio::select! {
            page = pages.next() => page?,
            answer = console.read_approval(question.is_some()) => match (answer, question.take()) {
                (Some(is_allowed), Some(request)) => {
                    let decided = client.call_with_retry(
                        DecideApproval { session: id.to_owned(), request: request.clone(), is_allowed },
                        RETRY_TIMEOUT,
                    ).await;
                    if let Err(error) = decided {
                        ui.warn(error.message);
                        asked.remove(&request);
                    }
                    pages.read.long_poll = false;
                    continue;
                }
                _ => {
                    console.end_line()?;
                    ui.status(format!(
                        "The session goes on. To end its turn, run `cyborgy sessions stop {id}`."
                    ));
                    return Ok(Exit::INTERRUPTED);
                }
            },
        };
        if question
            .take_if(|open| !session.approvals.iter().any(|request| request.id == *open))
            .is_some()
        {
            ui.status("\nThat request no longer waits.");
        }

        for entry in entries
            .iter()
            .filter(|entry| until == FollowUntil::Idle || until == FollowUntil::Turn(entry.turn))
        {
            match &entry.event {
                _ if format.json => ui.json_line(&Line { session: id, entry })?,
                Event::Prompt { .. } if until != FollowUntil::Idle => {}
                event => console.print_event(event)?,
            }
            match &entry.event {
                Event::TurnEnded { outcome } if until != FollowUntil::Idle => {
                    return judge(outcome, &session);
                }
                // The last is judged below.
                Event::TurnEnded { outcome }
                    if *outcome != TurnOutcome::Completed && entry.number < session.event_count =>
                {
                    ui.warn(format!("turn {} {outcome}", entry.turn));
                }
                _ => {}
            }
        }
        if pages.read.after < session.event_count {
            continue;
        }
        if let Some(held) = session.describe_held() {
            console.end_line()?;
            return Err(Error::failed(held).hint(release_hint(id)));
        }
        if !session.status.is_busy() {
            let outcome = session.known_outcome();
            return outcome.map_or(Ok(Exit::SUCCESS), |outcome| judge(outcome, &session));
        }
        if !ui.is_stdout_open() {
            return Ok(UNREAD);
        }
        // Also those of an earlier turn, which ours waits for.
        for request in &session.approvals {
            if question.is_none() && asked.insert(request.id.clone()) {
                console.end_line()?;
                question = console
                    .request_approval(&request.tool, &request.input)
                    .then(|| request.id.clone());
                if question.is_none() {
                    ui.status(approval_hint(id, request));
                }
            }
        }
    }
}

/// Waits, showing only that turn's notices, for the end of a turn that had not ended as of `session`. Answers all the outcomes up to its own.
pub async fn wait_for_turn_end(
    session: &Session,
    turn: u32,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<Vec<TurnOutcome>> {
    let (mut pages, mut outcomes) =
        (Pages::new(&session.id, session.event_count, client, ui), Vec::new());
    loop {
        for entry in pages.next().await?.entries {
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

pub fn release_hint(session: &str) -> String {
    format!(
        "run what is held with `cyborgy sessions release {session}`, or drop it with `cyborgy sessions stop {session}`"
    )
}

/// Shows a request whole, as its end may be what decides its effect.
pub fn approval_hint(
    session: &str,
    PendingApproval { id, tool, input }: &PendingApproval,
) -> String {
    format!(
        "Waiting for you · {}\n  Allow it: `cyborgy sessions approve {session} {id}`\n  \
         Refuse it: `cyborgy sessions deny {session} {id}`",
        format_tool_call(tool, input)
    )
}

/// What to say of a turn that waits for a worker which is not there.
pub fn worker_offline_warning(
    ReadEventsResponse { session, has_live_worker, .. }: &ReadEventsResponse,
) -> Option<String> {
    (session.status == SessionStatus::Queued && !has_live_worker).then(|| {
        format!(
            "the worker `{}` is not running, and the turn waits for it. Run `cyborgy worker \
             start` there; or `cyborgy sessions stop {}`, and send again with `--worker`",
            show::worker_label(session),
            session.id
        )
    })
}

fn judge(outcome: &TurnOutcome, session: &Session) -> Result<Exit> {
    let (id, agent) = (&session.id, &session.settings.agent);
    let (subject, hint) = match outcome {
        TurnOutcome::Completed => return Ok(Exit::SUCCESS),
        TurnOutcome::Failed { .. } | TurnOutcome::Cancelled => ("the turn", None),
        TurnOutcome::Interrupted => (
            "the turn",
            Some(format!(
                "its worker stopped or lost the store, and it is not run again unasked; go on \
                 with `cyborgy sessions send {id} PROMPT`"
            )),
        ),
        TurnOutcome::UsageLimited { .. } => (
            &**agent,
            Some(format!("go on with another: `cyborgy sessions send {id} --agent AGENT PROMPT`")),
        ),
        TurnOutcome::NotSignedIn { .. } => (
            &**agent,
            Some(format!(
                "run `{agent}` on the machine of `{}` to sign in",
                show::worker_label(session)
            )),
        ),
    };
    Err(Error { hint, ..Error::failed(format!("{subject} {outcome}")) })
}

impl<'a> Pages<'a> {
    fn new(session: &str, after: u64, client: &'a BackendClient<'a>, ui: &'a Ui) -> Self {
        let read = ReadEvents { session: session.to_owned(), after, ..ReadEvents::default() };
        Self { client, ui, read, warning: None }
    }

    /// The first comes at once, and each later one when there is news. Dropping this future loses nothing.
    async fn next(&mut self) -> Result<ReadEventsResponse> {
        let mut backoff = Backoff::default();
        let page = loop {
            match self.client.call(self.read.clone()).await {
                Err(error) if error.kind == ErrorKind::Unavailable => {
                    if !backoff.has_failed() {
                        self.ui.warn(format!("{}; trying again until it is back", error.message));
                    }
                    backoff.sleep().await;
                }
                page => break page?,
            }
        };
        self.read.after = page
            .entries
            .last()
            .map_or(self.read.after, |entry| entry.number)
            .min(page.session.event_count);
        if page.entries.is_empty() && self.read.after < page.session.event_count {
            return Err(Error::failed(format!(
                "the store lacks this session's events after number {}",
                self.read.after
            ))
            .hint("import the whole of the dump that it came from"));
        }
        let has_waited =
            std::mem::replace(&mut self.read.long_poll, true) && page.entries.is_empty();
        let is_full = has_waited && page.session.status == SessionStatus::Queued;
        let full = "the turn has not begun: its worker runs `worker.max_turns` others, or is \
                    changing its runtime";
        let warning = worker_offline_warning(&page).or(is_full.then(|| full.to_owned()));
        if warning != self.warning {
            warning.iter().for_each(|warning| self.ui.warn(warning));
            self.warning = warning;
        }
        Ok(page)
    }
}
