//! Implements `cyborgy sessions`, which starts, inspects and controls agent sessions.

mod adopt;
mod follow;
mod show;
pub mod start;

use std::time::Duration;

use clap::{Args, Subcommand};

use self::follow::FollowUntil;
use self::start::{SendArgs, StartArgs};
use crate::cli::Exit;
use crate::cli::console::format_tool_call_short;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, ErrorKind, Result};
use crate::history;
use crate::model::event::TurnOutcome;
use crate::model::session::Session;
use crate::model::text;
use crate::ops::sessions::{
    AwaitMaintenance, DecideApproval, GetSession, ListSessions, MaintenanceKind, MaintenanceState,
    ReleaseHeldTurns, RemoveSession, RemoveWorktree, StopSession,
};

/// How long a store call that is safe to repeat is retried, in case the server is restarting.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a worker is given to end a warm agent, which is an agent process that is kept running
/// between turns. The worker gives the agent less than two seconds to exit.
const END_AGENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Start an agent on a worker, and print the session's id
    Start(StartArgs),
    /// Send a session its next prompt, which runs after those before it
    Send(SendArgs),
    /// Turn a conversation from an agent's terminal into a session on this machine's worker
    Adopt(adopt::AdoptArgs),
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
        session: SessionIdArgs,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Print what has happened, and follow it until no turn is left; exit with the last one's outcome
    Attach {
        #[command(flatten)]
        session: SessionIdArgs,
        /// Leave out the events up to this number
        #[arg(long, value_name = "N", default_value_t = 0)]
        after: u64,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Run the prompts that are held, as the turn before them did not complete
    Release(SessionIdArgs),
    /// Cancel the turn that runs and those that wait, and end the agent; the session stays usable
    Stop(SessionIdArgs),
    /// Delete a session, and its worktree if that holds no uncommitted work
    Remove {
        #[command(flatten)]
        session: SessionIdArgs,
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

/// The user's response to an approval request.
#[derive(PartialEq)]
enum Decision {
    Allow,
    Deny,
}

/// Runs a subcommand of `cyborgy sessions`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let client = &app.client()?;
    match command {
        Command::Start(args) => return start::start(args, app, ui).await,
        Command::Send(args) => return start::send(args, app, ui).await,
        Command::Adopt(args) => return adopt::run(args, app, ui).await,
        Command::Approve(args) => decide_approval(args, Decision::Allow, client, ui).await?,
        Command::Deny(args) => decide_approval(args, Decision::Deny, client, ui).await?,
        Command::List { limit, format } => {
            let list = client.call(ListSessions { limit, kind: None }).await?;
            ui.show(format, &list.sessions, |sessions| show::print_table(sessions, ui))?;
            for error in &list.damaged {
                ui.warn(format!("{}; `cyborgy doctor` says how to remove it", error.message));
            }
        }
        Command::Show { session: args, format } => {
            let session = args.fetch_session(client).await?;
            ui.show(format, &session, |session| show::print_details(session, ui))?;
        }
        Command::Attach { session: args, after, format } => {
            let session = args.fetch_session(client).await?;
            return follow::follow(&session.id, after, FollowUntil::Idle, format, client, ui).await;
        }
        Command::Release(args) => {
            let session = args.fetch_session(client).await?;
            let released_count = client.call(ReleaseHeldTurns { session: session.id }).await?;
            match released_count {
                0 => ui.status("No prompt was held."),
                count => ui.status(format!("Released {}.", text::plural(count as usize, "prompt"))),
            }
        }
        Command::Stop(args) => {
            let session = args.fetch_session(client).await?;
            stop(&session, client, ui).await?;
            let had_warm_agent = wait_for_warm_agent_to_end(&session, client, ui).await?;
            let was_running = session.status.is_busy() || had_warm_agent;
            ui.status(if was_running { "Stopped." } else { "Nothing was running." });
        }
        Command::Remove { session: args, force } => match args.fetch_session(client).await {
            Ok(session) => {
                let id = session.id.to_string();
                remove(session, force, client, ui).await?;
                history::remove_session(app, &id).await?;
            }
            Err(error) if error.kind == ErrorKind::Damaged && force => {
                client.call(RemoveSession { session: args.id }).await?;
                ui.status(
                    "Removed the damaged session. If it had a worktree, that stays; \
                     `git worktree list` shows it.",
                );
            }
            Err(error) => return Err(error),
        },
    }
    Ok(Exit::SUCCESS)
}

impl SessionIdArgs {
    /// Returns the session whose id is, or starts with, the one that the user gave.
    async fn fetch_session(&self, client: &BackendClient<'_>) -> Result<Session> {
        client.call_with_retry(GetSession { id: self.id.clone() }, RETRY_TIMEOUT).await
    }
}

/// Allows or refuses the approval request that `args` names, or else the only pending one.
async fn decide_approval(
    args: DecisionArgs,
    decision: Decision,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let Session { id: session_id, approvals, .. } = args.session.fetch_session(client).await?;
    let hint = format!("run `cyborgy sessions show {session_id}` to see the pending requests");
    let request_id = match (args.request, approvals.as_slice()) {
        (Some(request_id), _) => request_id,
        (None, [only_request]) => only_request.id.clone(),
        (None, []) => {
            return Err(Error::not_found("this session has no pending request").hint(hint));
        }
        (None, _) => {
            return Err(Error::usage("several requests are pending, so name one").hint(hint));
        }
    };
    let is_allowed = decision == Decision::Allow;
    let decide = DecideApproval { session: session_id, request: request_id.clone(), is_allowed };
    client.call_with_retry(decide, RETRY_TIMEOUT).await?;

    let verb = if is_allowed { "Allowed" } else { "Denied" };
    match approvals.iter().find(|request| request.id == request_id) {
        Some(request) => {
            let tool_call = format_tool_call_short(&request.tool, &request.input);
            ui.status(format!("{verb} {tool_call}"));
        }
        None => ui.status(format!("{verb} already.")),
    }
    Ok(())
}

/// Cancels a session's turns. Returns once the agent has exited, or once the lease (the worker's
/// time-limited claim on the running turn) has expired.
async fn stop(session: &Session, client: &BackendClient<'_>, ui: &Ui) -> Result<()> {
    let stopping = client.call(StopSession { session: session.id.clone() }).await?;
    if !stopping.status.is_busy() {
        return Ok(());
    }
    let outcomes = follow::wait_for_turn_end(&stopping, stopping.turn_count, client, ui).await?;
    if outcomes.contains(&TurnOutcome::Interrupted) {
        ui.warn(format!(
            "the worker `{}` did not answer. If it is only paused or cut off, the agent runs \
             until it notices",
            show::worker_label(session)
        ));
    }
    Ok(())
}

/// Deletes a session and its worktree. With `force`, a busy session is stopped first.
async fn remove(session: Session, force: bool, client: &BackendClient<'_>, ui: &Ui) -> Result<()> {
    let was_busy = session.status.is_busy();
    if force && was_busy {
        stop(&session, client, ui).await?;
    }
    let is_idle = force || !was_busy;
    let may_have_worktree = session.settings.has_worktree && session.turn_count > 0;
    if is_idle && may_have_worktree {
        remove_worktree(&session, force, client, ui).await?;
    }
    client.call(RemoveSession { session: session.id.to_string() }).await?;
    wait_for_warm_agent_to_end(&session, client, ui).await?;
    ui.status(format!("Removed session {}.", session.id));
    Ok(())
}

/// Asks the worker to remove the session's worktree, and waits for the result.
async fn remove_worktree(
    session: &Session,
    force: bool,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<()> {
    let request = RemoveWorktree { session: session.id.clone(), force };
    client.call_with_retry(request, RETRY_TIMEOUT).await?;

    let folder = session.work_folder.as_deref().unwrap_or("its worktree");
    match wait_for_maintenance(session, MaintenanceKind::RemoveWorktree, client).await? {
        MaintenanceState::Finished(result) => {
            for notice in result?.notices {
                ui.warn(notice);
            }
            Ok(())
        }
        MaintenanceState::WorkerOffline => {
            let worker = show::worker_label(session);
            let message =
                format!("the worker `{worker}` is not running, so {folder} cannot be removed");
            if force {
                ui.warn(format!("{message}, and stays"));
                return Ok(());
            }
            let hint =
                "run `cyborgy worker start` there, or add `--force` to remove just the session";
            Err(Error::conflict(message).hint(hint))
        }
        MaintenanceState::Pending | MaintenanceState::NotRequested => {
            Err(Error::failed(format!("the removal of {folder} was cut short")).hint("try again"))
        }
    }
}

/// Waits for the worker to end the session's warm agent, which stopping or removing the session has
/// already requested. Returns whether an agent was ended, and warns if the worker does not respond.
async fn wait_for_warm_agent_to_end(
    session: &Session,
    client: &BackendClient<'_>,
    ui: &Ui,
) -> Result<bool> {
    let waiting = wait_for_maintenance(session, MaintenanceKind::EndAgent, client);
    let Ok(state) = tokio::time::timeout(END_AGENT_TIMEOUT, waiting).await else {
        ui.warn(format!(
            "the worker `{}` did not answer. If the agent is still running, the worker ends it \
             on reconnecting",
            show::worker_label(session)
        ));
        return Ok(false);
    };
    match state? {
        MaintenanceState::Finished(result) => Ok(result?.has_ended_agent),
        MaintenanceState::Pending
        | MaintenanceState::WorkerOffline
        | MaintenanceState::NotRequested => Ok(false),
    }
}

/// Waits while the worker has a maintenance task of this kind pending for the session, and returns
/// the task's last state.
async fn wait_for_maintenance(
    session: &Session,
    kind: MaintenanceKind,
    client: &BackendClient<'_>,
) -> Result<MaintenanceState> {
    let Some(worker) = session.settings.worker_id() else {
        return Ok(MaintenanceState::NotRequested);
    };
    let request = AwaitMaintenance { session: session.id.clone(), kind, worker: worker.clone() };
    loop {
        match client.call_with_retry(request.clone(), RETRY_TIMEOUT).await? {
            MaintenanceState::Pending => {}
            state => return Ok(state),
        }
    }
}
