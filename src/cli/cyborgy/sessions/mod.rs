//! `cyborgy sessions`.

mod follow;
mod show;
pub mod start;

use std::time::Duration;

use clap::{Args, Subcommand};

use self::follow::FollowUntil;
use self::start::{SendArgs, StartArgs};
use crate::backend::{AppContext, BackendClient};
use crate::cli::Exit;
use crate::cli::console::format_tool_call_short;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, ErrorKind, Result};
use crate::model::event::TurnOutcome;
use crate::model::session::{Session, TurnTask};
use crate::model::text;
use crate::ops::sessions::{
    DecideApproval, GetSession, ListSessions, ReadEvents, ReleaseHeldTurns, RemoveSession,
    SendTurn, StopSession, TurnOverrides,
};
use crate::sys;

/// How long a request that is safe to repeat waits for a server that is restarting.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Start an agent on a worker, and print the session's id
    Start(StartArgs),
    /// Send a session its next prompt, which runs after those before it
    Send(SendArgs),
    /// Allow what the agent has asked to do
    Approve(DecisionArgs),
    /// Refuse it
    Deny(DecisionArgs),
    /// List your sessions: those that need you, and then the latest
    List {
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Show a session's state, and the requests that wait for you
    Show {
        #[command(flatten)]
        which: SessionIdArgs,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Print what has happened, and follow it until no turn is left; exit with the last one's outcome
    Attach {
        #[command(flatten)]
        which: SessionIdArgs,
        /// Leave out the events up to this number
        #[arg(long, value_name = "N", default_value_t = 0)]
        after: u64,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Run the prompts that are held, as the turn before them did not complete
    Release(SessionIdArgs),
    /// Cancel the turn that runs and those that wait; the session stays usable
    Stop(SessionIdArgs),
    /// Delete a session, and its worktree if that holds no uncommitted work
    Remove {
        #[command(flatten)]
        which: SessionIdArgs,
        /// Stop it first, and discard uncommitted work
        #[arg(long)]
        force: bool,
    },
}

#[derive(Debug, Args)]
pub struct SessionIdArgs {
    /// The session's id, or the start of it
    id: String,
}

#[derive(Debug, Args)]
pub struct DecisionArgs {
    #[command(flatten)]
    session: SessionIdArgs,
    /// The request's id [default: the only one that waits]
    request: Option<String>,
}

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<Exit> {
    let client = &site.client()?;
    match command {
        Command::Start(args) => return start::start(args, site, ui).await,
        Command::Send(args) => return start::send(args, site, ui).await,
        Command::Approve(answer) => decide(answer, true, client, ui).await?,
        Command::Deny(answer) => decide(answer, false, client, ui).await?,
        Command::List { limit, format } => {
            let list = client.call(ListSessions { limit, kind: None }).await?;
            ui.show(format, &list.sessions, |sessions| show::print_table(sessions, ui))?;
            for error in &list.damaged {
                ui.warn(format!("{}; `cyborgy doctor` says how to remove it", error.message));
            }
        }
        Command::Show { which, format } => {
            ui.show(format, &which.fetch_session(client).await?, |session| {
                show::print_details(session, ui)
            })?
        }
        Command::Attach { which, after, format } => {
            return follow::follow(
                &which.fetch_session(client).await?.id,
                after,
                FollowUntil::Idle,
                format,
                client,
                ui,
            )
            .await;
        }
        Command::Release(which) => {
            let session = which.fetch_session(client).await?.id;
            match client.call(ReleaseHeldTurns { session }).await? {
                0 => ui.status("No prompt was held."),
                count => ui.status(format!("Released {}.", text::plural(count as usize, "prompt"))),
            }
        }
        Command::Stop(which) => {
            let session = which.fetch_session(client).await?;
            stop(&session, client, ui).await?;
            ui.status(if session.status.is_busy() { "Stopped." } else { "Nothing was running." });
        }
        Command::Remove { which, force } => match which.fetch_session(client).await {
            Err(error) if error.kind == ErrorKind::Damaged && force => {
                client.call(RemoveSession { session: which.id }).await?;
                ui.status("Removed the damaged session. If it had a worktree, that stays; `git worktree list` shows it.");
            }
            session => remove(session?, force, client, ui).await?,
        },
    }
    Ok(Exit::SUCCESS)
}

impl SessionIdArgs {
    async fn fetch_session(&self, client: &BackendClient<'_>) -> Result<Session> {
        client.call_with_retry(GetSession { id: self.id.clone() }, RETRY_TIMEOUT).await
    }
}

async fn decide(
    DecisionArgs { session: which, request }: DecisionArgs,
    is_allowed: bool,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let Session { id: session, approvals, .. } = which.fetch_session(client).await?;
    let show = format!("run `cyborgy sessions show {session}` to see what waits");
    let request = match (request, &approvals[..]) {
        (Some(request), _) => request,
        (None, [only]) => only.id.clone(),
        (None, []) => return Err(Error::not_found("no request waits in this session").hint(show)),
        (None, _) => return Err(Error::usage("several requests wait, so name one").hint(show)),
    };
    client
        .call_with_retry(
            DecideApproval { session, request: request.clone(), is_allowed },
            RETRY_TIMEOUT,
        )
        .await?;
    let verb = if is_allowed { "Allowed" } else { "Denied" };
    ui.status(match approvals.iter().find(|waiting| waiting.id == request) {
        Some(request) => {
            format!("{verb} {}", format_tool_call_short(&request.tool, &request.input))
        }
        None => format!("{verb} already."),
    });
    Ok(())
}

/// Returns once the agent is gone, or its lease is.
async fn stop(session: &Session, client: &BackendClient<'_>, ui: &Ui) -> Result<()> {
    let stopped = client.call(StopSession { session: session.id.clone() }).await?;
    if stopped.status.is_busy()
        && follow::wait_for_turn_end(&stopped, stopped.turn_count, client, ui)
            .await?
            .contains(&TurnOutcome::Interrupted)
    {
        ui.warn(format!(
            "the worker `{}` did not answer. If it is only paused or cut off, the agent runs \
             until it notices",
            show::worker_label(session)
        ));
    }
    Ok(())
}

async fn remove(session: Session, force: bool, client: &BackendClient<'_>, ui: &Ui) -> Result<()> {
    if force && session.status.is_busy() {
        stop(&session, client, ui).await?;
    }
    if session.settings.has_worktree
        && session.turn_count > 0
        && (force || !session.status.is_busy())
    {
        remove_worktree(&session, force, client, ui).await?;
    }
    client.call(RemoveSession { session: session.id.clone() }).await?;
    ui.status(format!("Removed session {}.", session.id));
    Ok(())
}

/// Only its worker can, so this is a turn like any other.
async fn remove_worktree(
    session: &Session,
    force: bool,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let folder = session.work_folder.as_deref().unwrap_or("its worktree");
    let read = ReadEvents { session: session.id.clone(), after: u64::MAX, ..ReadEvents::default() };
    if !client.call(read).await?.has_live_worker {
        let cause = format!(
            "the worker `{}` is not running, so {folder} cannot be removed",
            show::worker_label(session)
        );
        if force {
            ui.warn(format!("{cause}, and stays"));
            return Ok(());
        }
        return Err(Error::conflict(cause).hint(
            "run `cyborgy worker start` there, or add `--force` to remove just the session",
        ));
    }
    let task = TurnTask::RemoveWorktree { force };
    let removal = SendTurn {
        session: session.id.clone(),
        id: sys::new_id()?,
        task,
        masked_prompt: None,
        overrides: TurnOverrides::default(),
    };
    match follow::wait_for_turn_end(
        session,
        client.call_with_retry(removal, RETRY_TIMEOUT).await?,
        client,
        ui,
    )
    .await?
    .pop()
    {
        Some(TurnOutcome::Completed) => Ok(()),
        Some(TurnOutcome::Failed { reason }) => Err(Error::failed(reason)),
        _ => Err(Error::failed(format!("the removal of {folder} was cut short")).hint("try again")),
    }
}
