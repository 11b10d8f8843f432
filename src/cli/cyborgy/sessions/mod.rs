//! Implements `cyborgy sessions`, which starts, inspects and controls agent sessions.

mod adopt;
mod decide;
mod follow;
mod merge;
mod show;
pub mod start;

use std::time::Duration;

use clap::{Args, Subcommand};

use self::follow::FollowUntil;
use self::start::{SendArgs, StartArgs};
use crate::cli::Exit;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, BackendClient};
use crate::error::{Error, ErrorKind, Result};
use crate::history;
use crate::model::event::TurnOutcome;
use crate::model::session::Session;
use crate::model::text;
use crate::ops::sessions::{
    AwaitMaintenance, ClearStandingApprovals, GetRetention, GetSession, ListOpenPrompts,
    ListSessions, MaintenanceKind, MaintenanceState, ReleaseHeldTurns, RemoveSession,
    RemoveWorktree, SessionFilter, SetRetention, StopSession, WithdrawTurn,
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
    Approve {
        #[command(flatten)]
        request: decide::RequestArgs,
        /// Also allow the same command, or edits to the same files, for the rest of the session
        #[arg(long)]
        always: bool,
        /// Answer the agent's question; give one for each question, in order
        #[arg(long, value_name = "TEXT", conflicts_with = "always")]
        answer: Vec<String>,
    },
    /// Refuse it
    Deny {
        #[command(flatten)]
        request: decide::RequestArgs,
        /// Tell the agent why, or what to do instead
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Take back all that `approve --always` has allowed in a session
    AskAgain(SessionIdArgs),
    /// Print what a session has changed, as its worker last saw it
    Diff {
        #[command(flatten)]
        session: SessionIdArgs,
        /// Only list the files, with the numbers of added and removed lines
        #[arg(long)]
        stat: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Commit the work in a session's worktree, and merge it into the branch of its folder
    Merge {
        #[command(flatten)]
        session: SessionIdArgs,
        /// The commit's message [default: the session's title]
        #[arg(long, short, value_name = "TEXT")]
        message: Option<String>,
        /// On a conflict, ask the session's agent to resolve it
        #[arg(long)]
        resolve: bool,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Show or set how long your unused sessions are kept
    Retention {
        /// The number of days after a session's last event, or 0 to keep them for good
        days: Option<u16>,
    },
    /// Take back one prompt that is still queued
    Withdraw {
        #[command(flatten)]
        session: SessionIdArgs,
        /// The number of its turn [default: the last]
        turn: Option<u32>,
    },
    /// List your sessions: those that need you, and then the latest
    List {
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: u32,
        /// Show only those with this text in their title, folder or agent
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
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

/// Runs a subcommand of `cyborgy sessions`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let client = &app.client()?;
    match command {
        Command::Start(args) => return start::start(args, app, ui).await,
        Command::Send(args) => return start::send(args, app, ui).await,
        Command::Adopt(args) => return adopt::run(args, app, ui).await,
        Command::Approve { request, always, answer } => {
            decide::approve(request, always, answer, client, ui).await?;
        }
        Command::Deny { request, reason } => decide::deny(request, reason, client, ui).await?,
        Command::AskAgain(args) => {
            let session = args.fetch_session(client).await?;
            client.call(ClearStandingApprovals { session: session.id }).await?;
            ui.status("The agent has to ask about everything again.");
        }
        Command::Diff { session, stat, format } => {
            merge::print_diff(&session.fetch_session(client).await?, stat, format, client, ui)
                .await?;
        }
        Command::Merge { session, message, resolve, format } => {
            let session = session.fetch_session(client).await?;
            merge::merge(&session, message, resolve, format, client, ui).await?;
        }
        Command::Retention { days } => {
            if let Some(days) = days {
                client.call(SetRetention { days: std::num::NonZero::new(days) }).await?;
            }
            ui.line(match client.call(GetRetention).await? {
                Some(days) => format!(
                    "Sessions are removed after {} unused.",
                    text::plural(days as usize, "day")
                ),
                None => "Sessions are kept for good.".to_owned(),
            })?;
        }
        Command::Withdraw { session, turn } => {
            let session = session.fetch_session(client).await?;
            let open_prompts = client.call(ListOpenPrompts { session: session.id.clone() }).await?;
            let turn = turn.or(open_prompts.last().map(|prompt| prompt.turn));
            let turn = turn.ok_or_else(|| Error::not_found("the session has no queued prompt"))?;
            client.call(WithdrawTurn { session: session.id, turn }).await?;
            ui.status(format!("Withdrew the prompt of turn {turn}."));
        }
        Command::List { limit, search, format } => {
            let filter =
                SessionFilter { text: search.unwrap_or_default(), ..SessionFilter::default() };
            let list = client.call(ListSessions { limit, kind: None, filter }).await?;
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
    let state = wait_for_maintenance(session, MaintenanceKind::RemoveWorktree, client).await?;
    let is_offline = matches!(state, MaintenanceState::WorkerOffline);
    match state.into_report(session.settings.worker_name()) {
        Ok(report) => {
            for notice in report.notices {
                ui.warn(notice);
            }
        }
        Err(error) if is_offline && force => {
            ui.warn(format!("{}, so {folder} stays", error.message))
        }
        Err(error) if is_offline => {
            return Err(error.hint("or add `--force` to remove just the session"));
        }
        Err(error) => return Err(error),
    }
    Ok(())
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
    let call = |request| client.call_with_retry(request, RETRY_TIMEOUT);
    AwaitMaintenance::until_settled(session, kind, call).await
}
