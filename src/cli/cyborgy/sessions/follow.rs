//! Following a session from a cursor, so that a lost connection loses and repeats nothing.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{PATIENCE, show};
use crate::backend::{Backoff, Client};
use crate::cli::Exit;
use crate::cli::console::{Console, describe};
use crate::cli::ui::{Format, Ui};
use crate::error::{Error, Kind, Result};
use crate::model::event::{Event, Outcome};
use crate::model::session::{Entry, Request, Session, Status};
use crate::ops::sessions::{Decide, Page, ReadEvents};

/// As after SIGPIPE. It is no success, as we do not know how the turn will end.
const UNREAD: Exit = Exit::Code(141);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// Only this turn is shown.
    Turn(u32),
    Idle,
}

struct Pages<'a> {
    client: &'a Client<'a>,
    ui: &'a Ui,
    read: ReadEvents,
    /// Why the turn waits, as last said.
    warning: Option<String>,
}

#[derive(Serialize)]
struct Line<'a> {
    session: &'a str,
    #[serde(flatten)]
    entry: &'a Entry,
}

/// A signal ends only the following: the session goes on.
pub async fn follow(
    id: &str,
    after: u64,
    until: Until,
    format: Format,
    client: &Client<'_>,
    ui: &Ui,
) -> Result<Exit> {
    let (mut console, mut pages) = (Console::open(ui, format)?, Pages::new(id, after, client, ui));
    let (mut asked, mut question) = (BTreeSet::new(), None::<String>);
    loop {
        let Page { entries, session, .. } = tokio::select! {
            page = pages.next() => page?,
            answer = console.answer(question.is_some()) => match (answer, question.take()) {
                (Some(is_allowed), Some(request)) => {
                    let decided = client.insist(
                        Decide { session: id.to_owned(), request: request.clone(), is_allowed },
                        PATIENCE,
                    ).await;
                    if let Err(error) = decided {
                        ui.warn(error.message);
                        asked.remove(&request);
                    }
                    pages.read.waits = false;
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

        for entry in
            entries.iter().filter(|entry| until == Until::Idle || until == Until::Turn(entry.turn))
        {
            match &entry.event {
                _ if format.json => ui.json_line(&Line { session: id, entry })?,
                Event::Prompt { .. } if until != Until::Idle => {}
                event => console.show(event)?,
            }
            match &entry.event {
                Event::TurnEnded { outcome } if until != Until::Idle => {
                    return judge(outcome, &session);
                }
                // The last is judged below.
                Event::TurnEnded { outcome }
                    if *outcome != Outcome::Completed && entry.number < session.events =>
                {
                    ui.warn(format!("turn {} {outcome}", entry.turn));
                }
                _ => {}
            }
        }
        if pages.read.after < session.events {
            continue;
        }
        if let Some(held) = session.describe_held() {
            console.end_line()?;
            return Err(Error::failed(held).hint(how_to_release(id)));
        }
        if !session.status.is_busy() {
            let outcome = session.known_outcome();
            return outcome.map_or(Ok(Exit::SUCCESS), |outcome| judge(outcome, &session));
        }
        if !ui.is_read() {
            return Ok(UNREAD);
        }
        // Also those of an earlier turn, which ours waits for.
        for request in &session.approvals {
            if question.is_none() && asked.insert(request.id.clone()) {
                console.end_line()?;
                question = console.ask(&request.tool, &request.input).then(|| request.id.clone());
                if question.is_none() {
                    ui.status(how_to_answer(id, request));
                }
            }
        }
    }
}

/// Waits, showing only that turn's notices, for the end of a turn that had not ended as of `session`. Answers all the outcomes up to its own.
pub async fn await_end(
    session: &Session,
    turn: u32,
    client: &Client<'_>,
    ui: &Ui,
) -> Result<Vec<Outcome>> {
    let (mut pages, mut outcomes) =
        (Pages::new(&session.id, session.events, client, ui), Vec::new());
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

pub fn how_to_release(session: &str) -> String {
    format!(
        "run what is held with `cyborgy sessions release {session}`, or drop it with `cyborgy sessions stop {session}`"
    )
}

/// Shows a request whole, as its end may be what decides its effect.
pub fn how_to_answer(session: &str, Request { id, tool, input }: &Request) -> String {
    format!(
        "Waiting for you · {}\n  Allow it: `cyborgy sessions approve {session} {id}`\n  \
         Refuse it: `cyborgy sessions deny {session} {id}`",
        describe(tool, input)
    )
}

/// What to say of a turn that waits for a worker which is not there.
pub fn stranded(Page { session, has_live_worker, .. }: &Page) -> Option<String> {
    (session.status == Status::Queued && !has_live_worker).then(|| {
        format!(
            "the worker `{}` is not running, and the turn waits for it. Run `cyborgy worker \
             start` there; or `cyborgy sessions stop {}`, and send again with `--worker`",
            show::worker(session),
            session.id
        )
    })
}

fn judge(outcome: &Outcome, session: &Session) -> Result<Exit> {
    let (id, agent) = (&session.id, &session.plan.agent);
    let (subject, hint) = match outcome {
        Outcome::Completed => return Ok(Exit::SUCCESS),
        Outcome::Failed { .. } | Outcome::Cancelled => ("the turn", None),
        Outcome::Interrupted => (
            "the turn",
            Some(format!(
                "its worker stopped or lost the store, and it is not run again unasked; go on \
                 with `cyborgy sessions send {id} PROMPT`"
            )),
        ),
        Outcome::UsageLimited { .. } => (
            &**agent,
            Some(format!("go on with another: `cyborgy sessions send {id} --agent AGENT PROMPT`")),
        ),
        Outcome::NotSignedIn { .. } => (
            &**agent,
            Some(format!("run `{agent}` on the machine of `{}` to sign in", show::worker(session))),
        ),
    };
    Err(Error { hint, ..Error::failed(format!("{subject} {outcome}")) })
}

impl<'a> Pages<'a> {
    fn new(session: &str, after: u64, client: &'a Client<'a>, ui: &'a Ui) -> Self {
        let read = ReadEvents { session: session.to_owned(), after, ..ReadEvents::default() };
        Self { client, ui, read, warning: None }
    }

    /// The first comes at once, and each later one when there is news. Dropping this future loses nothing.
    async fn next(&mut self) -> Result<Page> {
        let mut backoff = Backoff::default();
        let page = loop {
            match self.client.call(self.read.clone()).await {
                Err(error) if error.kind == Kind::Unavailable => {
                    if !backoff.has_failed() {
                        self.ui.warn(format!("{}; trying again until it is back", error.message));
                    }
                    backoff.pause().await;
                }
                page => break page?,
            }
        };
        self.read.after = page
            .entries
            .last()
            .map_or(self.read.after, |entry| entry.number)
            .min(page.session.events);
        if page.entries.is_empty() && self.read.after < page.session.events {
            return Err(Error::failed(format!(
                "the store lacks this session's events after number {}",
                self.read.after
            ))
            .hint("import the whole of the dump that it came from"));
        }
        let has_waited = std::mem::replace(&mut self.read.waits, true) && page.entries.is_empty();
        let is_full = has_waited && page.session.status == Status::Queued;
        let full = "the turn has not begun: its worker runs `worker.max_turns` others, or is \
                    changing its runtime";
        let warning = stranded(&page).or(is_full.then(|| full.to_owned()));
        if warning != self.warning {
            warning.iter().for_each(|warning| self.ui.warn(warning));
            self.warning = warning;
        }
        Ok(page)
    }
}
