//! Implements `cyborgy sessions adopt`, which turns a conversation from the history into a session.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::path::Path;

use clap::Args;

use super::start::{FirstTurn, NewSessionArgs, read_prompt};
use crate::agent::Engine;
use crate::cli::cyborgy::history;
use crate::cli::{Exit, Ui, engine_parser};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::history::{Conversation, Filter, History};
use crate::model::event::Event;
use crate::model::limits;
use crate::ops::sessions::AdoptedConversation;
use crate::ops::workers::ListWorkers;
use crate::sys::caller;

#[derive(Debug, Args)]
pub struct AdoptArgs {
    /// `last`, or a conversation's id from `cyborgy history`
    id: String,
    /// What the agent is to do next; with none, the session waits for `sessions send`
    #[arg(value_name = "PROMPT")]
    words: Vec<String>,
    /// The agent to carry on with [default: the conversation's own, which resumes it]
    #[arg(long, value_parser = engine_parser())]
    agent: Option<Engine>,
    #[command(flatten)]
    setup: NewSessionArgs,
}

pub async fn run(args: AdoptArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let AdoptArgs { id, words, agent, setup } = args;
    let (conversation, events) = {
        let history = history::open(app, ui)?;
        let conversation = history::find(&history, &id, app)?;
        let events = read_recent_events(&history, &conversation)?;
        (conversation, events)
    };
    if let Some(session) = &conversation.session {
        return Err(Error::conflict(format!(
            "that conversation is part of the session {session} already"
        ))
        .hint(format!("run `cyborgy sessions send {session} PROMPT`, or name another by its id")));
    }
    let own_engine: Engine = conversation.agent.parse()?;
    let engine = agent.unwrap_or(own_engine);

    // The session works where the conversation did, unless `--dir` says otherwise.
    let own_folder = conversation.folder.as_deref().map(Path::new).filter(|folder| folder.is_dir());
    let folder = own_folder.filter(|_| !setup.has_folder()).unwrap_or(app.env.cwd()?);
    let app = &app.in_folder(folder, app.role.clone());
    let mut overrides = setup.to_overrides(engine, app)?;
    let is_in_same_place =
        own_folder.is_some() && overrides.worker.is_none() && !setup.moves_work();
    if overrides.worker.is_none() {
        overrides.worker = Some(find_local_worker(app).await?);
    }

    let native_id =
        conversation.resumable_id().filter(|_| is_in_same_place && engine == own_engine);
    ui.status(format!("Adopting {}", history::heading(&conversation)));
    let adopted = AdoptedConversation { native_id: native_id.map(str::to_owned), events };
    let prompt = if words.is_empty() { None } else { Some(read_prompt(&words, ui)?) };
    let first_turn = FirstTurn { prompt, adopted: Some(adopted), ..FirstTurn::default() };
    let session = setup.create_session(overrides, first_turn, app).await?;
    // Otherwise the session has only a copy, and the conversation stays the terminal's own.
    if let Some(native_id) = native_id {
        let is_run = false;
        crate::history::link_to_session(app, &conversation.agent, native_id, &session.id, is_run)?;
    }
    setup.report_start(&session, app, ui).await
}

/// Returns the first prompt of a conversation, and as many of its last events as a session takes.
fn read_recent_events(history: &History, conversation: &Conversation) -> Result<Vec<Event>> {
    let mut first_prompt = None;
    let mut events = VecDeque::new();
    let mut total_bytes = 0;
    history.read(conversation, &Filter::default(), |timed| {
        if first_prompt.is_none() && matches!(timed.event, Event::Prompt { .. }) {
            first_prompt = Some(timed.event);
            return ControlFlow::Continue(());
        }
        total_bytes += timed.event.approx_bytes();
        events.push_back(timed.event);
        while total_bytes > limits::PROMPT_BYTES.max || events.len() >= limits::ADOPTED_EVENTS.max {
            total_bytes -= events.pop_front().map_or(0, |event| event.approx_bytes());
        }
        ControlFlow::Continue(())
    })?;
    Ok(first_prompt.into_iter().chain(events).collect())
}

/// Returns the id of this machine's worker, which is the only one that has the agent's transcript.
async fn find_local_worker(app: &AppContext) -> Result<String> {
    let device = caller::device_id(&app.dirs)?;
    let workers = app.call(ListWorkers).await?;
    let local = workers.iter().find(|worker| worker.is_live && worker.info.device == device);
    local.map(|worker| worker.info.id.to_string()).ok_or_else(|| {
        Error::not_found("no worker is running on this machine").hint("run `cyborgy worker start`")
    })
}
