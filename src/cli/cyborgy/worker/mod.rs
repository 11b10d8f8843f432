//! Implements `cyborgy worker`, which starts, stops and inspects this machine's worker.
//!
//! The manager is the process that starts and supervises the worker. A worker is fenced when
//! another worker registers in its place, and stays stopped until `restart` clears the fence. A
//! worker binary that has failed is quarantined, which delays the next attempt to run it.

mod status;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use self::status::{ManagerStatus, WorkerStatusReport};
use crate::cli::Exit;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, Backend, DatabaseLocation};
use crate::error::{Error, ErrorKind, Result};
use crate::model::text;
use crate::ops::workers::{ListWorkers, RemoveWorker};
use crate::release::TrustedKeys;
use crate::sys::config::Config;
use crate::sys::process;
use crate::worker::{
    self, FENCED_EXIT_CODE, FenceRecord, Launcher, ManagerLock, ManagerOutcome, ManagerRecord,
    WorkerRunArgs, WorkerSettings,
};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Start this machine's worker, unless it runs, and wait until it has registered
    Start(StartArgs),
    /// Stop it; turns that run are interrupted
    Stop,
    /// Stop it, lift its fence and quarantines, and start it, by default with the running one's name and root
    Restart(StartArgs),
    /// Show whether it runs, and which version; exit 1 if it does not
    Status(OutputFormat),
    /// Print its log
    Logs {
        /// Keep printing what is added
        #[arg(long, short)]
        follow: bool,
    },
    /// List your workers on every machine
    List(OutputFormat),
    /// Take a worker that is gone off that list
    Remove {
        /// Its name or id
        worker: String,
    },
    /// The manager that `start` leaves in the background
    #[command(hide = true)]
    Manage(WorkerIdentityArgs),
    /// Succeed if this binary could be the worker
    #[command(hide = true)]
    Check(WorkerIdentityArgs),
    /// The worker, as its manager runs it
    #[command(hide = true)]
    Run {
        #[command(flatten)]
        identity: WorkerIdentityArgs,
        #[command(flatten)]
        run_args: WorkerRunArgs,
    },
}

#[derive(Debug, Args)]
pub struct StartArgs {
    #[command(flatten)]
    identity: WorkerIdentityArgs,
    /// Stay in the foreground and log to stderr, as for a container or systemd
    #[arg(long, conflicts_with = "json")]
    foreground: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Debug, Args)]
pub struct WorkerIdentityArgs {
    /// What you call it in `--worker` [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// The folder of sessions that name none [default: the current one]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Use the embedded store, whatever the config says
    #[arg(long, hide = true)]
    embedded: bool,
}

/// The subcommand that [`start`] runs for.
#[derive(PartialEq)]
enum StartMode {
    Start,
    Restart,
}

/// Runs a subcommand of `cyborgy worker`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<Exit> {
    // With the embedded store, an agent may inspect the worker. It may not stop the worker, because
    // that would also end the agent, halfway through a restart.
    let controls_worker =
        matches!(command, Command::Start(_) | Command::Stop | Command::Restart(_));
    let backend = if controls_worker { app.through_runner().backend } else { app.backend.clone() };
    if let Backend::Runner(_) = *backend {
        let message = "an agent that Cyborgy runs cannot manage workers";
        return Err(Error::new(ErrorKind::Forbidden, message).hint("ask your user to run this"));
    }
    let app = &select_context(&command, app);
    let launcher = &Launcher::new(app)?;
    if matches!(command, Command::Start(_) | Command::Stop | Command::Status(_)) {
        for pid in launcher.other_manager_pids() {
            ui.warn(format!("a worker for another store runs here too; `kill {pid}` stops it"));
        }
    }
    if matches!(command, Command::Start(_) | Command::Status(_) | Command::List(_)) {
        Launcher::check_worker_can_use_store(app)?;
    }
    match command {
        Command::Start(args) => return start(args, StartMode::Start, launcher, app, ui).await,
        Command::Restart(args) => return start(args, StartMode::Restart, launcher, app, ui).await,
        Command::Stop => stop(launcher, ui)?,
        Command::Status(format) => return status::show(format, launcher, app, ui).await,
        Command::Logs { follow } => status::print_log(follow, launcher, ui).await?,
        Command::List(format) => status::list(format, app, ui).await?,
        Command::Remove { worker } => {
            app.call(RemoveWorker { worker: worker.clone() }).await?;
            ui.status(format!("Removed the worker {worker}."));
        }
        Command::Manage(identity) => {
            // A new Unix session keeps the terminal's Ctrl-C and hang-up from reaching the manager.
            process::detach_from_terminal();
            let settings = identity.read_settings(app)?;
            let is_foreground = false;
            let manager_lock = launcher.acquire(&settings, is_foreground)?;
            return run_manager(manager_lock, &settings, launcher, app, ui).await;
        }
        Command::Check(identity) => {
            // To be the worker, this binary has to accept the settings and reach the store.
            let settings_result = identity.read_settings(app);
            let store_result = app.call(ListWorkers).await;
            settings_result?;
            store_result?;
        }
        Command::Run { identity, run_args } => {
            let settings = identity.read_settings(app)?;
            let was_fenced =
                worker::serve(app, settings, run_args, |report| ui.json_line(report)).await?;
            if was_fenced {
                return Ok(Exit::Code(FENCED_EXIT_CODE));
            }
        }
    }
    Ok(Exit::SUCCESS)
}

/// Returns a context for the embedded store if an internal subcommand was given `--embedded`, and
/// otherwise a copy of `app`.
fn select_context(command: &Command, app: &AppContext) -> AppContext {
    let uses_embedded_store = match command {
        Command::Manage(identity) | Command::Check(identity) | Command::Run { identity, .. } => {
            identity.embedded
        }
        _ => false,
    };
    if !uses_embedded_store {
        return app.clone();
    }
    let database = DatabaseLocation::Sqlite(app.dirs.store_path());
    app.with_backend(Backend::local(database, &app.env, &app.dirs))
}

fn stop(launcher: &Launcher<'_>, ui: &Ui) -> Result<()> {
    let launcher_lock = launcher.lock()?;
    let stopped = launcher.stop()?;
    drop(launcher_lock);
    match stopped {
        Some(record) => {
            ui.status(format!("Stopped the worker `{}`, pid {}.", record.name, record.process.pid));
        }
        None => ui.status("No worker is running."),
    }
    Ok(())
}

/// Starts the worker's manager, in the background or in this process. For a restart, first stops
/// the running manager and clears the fence and the quarantines.
async fn start(
    args: StartArgs,
    mode: StartMode,
    launcher: &Launcher<'_>,
    app: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    let StartArgs { mut identity, foreground, format } = args;
    let is_restart = mode == StartMode::Restart;
    let launcher_lock = launcher.lock()?;
    let running = launcher.running_manager()?;
    if is_restart {
        if let Some(record) = running
            && record.is_foreground
        {
            let message = format!("the worker, pid {}, runs in the foreground", record.process.pid);
            let hint = "restart it where it was started, such as with systemctl";
            return Err(Error::conflict(message).hint(hint));
        }
        if let Some(previous) = launcher.read_record()? {
            identity.name = identity.name.or(Some(previous.name));
            identity.root = identity.root.or(Some(previous.root));
        }
    } else if let Some(record) = running {
        if foreground {
            let manager = ManagerStatus::from_record(record, launcher);
            let message = format!("already-running: {}", manager.describe());
            return Err(Error::conflict(message).hint("run `cyborgy worker stop` first"));
        }
        if let Some(name) = identity.name.filter(|name| *name != record.name) {
            let command = format!("cyborgy worker restart --name {}", text::shell_quote(&name));
            ui.warn(format!("the running worker keeps its name; to rename it, run `{command}`"));
        }
        let registered = launcher.await_registration(record)?;
        return report_started("already-running", registered, launcher, format, ui);
    } else if let Some(fence) = FenceRecord::read(&launcher.fence_path())? {
        if foreground {
            return Ok(report_fenced(&fence, ui));
        }
        return Err(fence.to_error());
    }

    // Anything that would keep the worker from registering is checked now, while there is still a
    // terminal to report it on, and before a restart stops the running worker.
    let settings = identity.read_settings(app)?;
    TrustedKeys::new(&Config::read_for_releases(&app.env)?)?;
    launcher.read_state()?;
    if let Err(error) = app.call(ListWorkers).await {
        // A worker in the foreground may start while the store is unavailable.
        let can_start_anyway = foreground && error.kind == ErrorKind::Unavailable;
        if !can_start_anyway {
            return Err(error);
        }
    }

    if is_restart {
        launcher.stop()?;
        launcher.clear_fence_and_quarantine()?;
    }
    if foreground {
        let manager_lock = launcher.acquire(&settings, foreground)?;
        // Other commands, such as `worker stop`, need this lock while the manager runs.
        drop(launcher_lock);
        return run_manager(manager_lock, &settings, launcher, app, ui).await;
    }
    let record = launcher.start(&settings)?;
    let label = if is_restart { "restarted" } else { "started" };
    report_started(label, record, launcher, format, ui)
}

/// Runs the manager in this process, and converts its outcome to the command's result.
async fn run_manager(
    manager_lock: ManagerLock,
    settings: &WorkerSettings,
    launcher: &Launcher<'_>,
    app: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    match worker::run_manager(app, settings, launcher, manager_lock).await? {
        ManagerOutcome::Stopped => Ok(Exit::SUCCESS),
        ManagerOutcome::Failed(cause) => {
            Err(Error::failed(format!("the worker cannot start ({cause})")))
        }
        ManagerOutcome::Fenced => match FenceRecord::read(&launcher.fence_path())? {
            Some(fence) => Ok(report_fenced(&fence, ui)),
            None => Ok(Exit::Code(FENCED_EXIT_CODE)),
        },
    }
}

/// Prints that the worker is fenced, and returns the exit status that is reserved for this case.
fn report_fenced(fence: &FenceRecord, ui: &Ui) -> Exit {
    ui.error(&fence.to_error());
    Exit::Code(FENCED_EXIT_CODE)
}

/// Prints the result of `start` or `restart`. `label` says what happened, such as "started".
fn report_started(
    label: &'static str,
    record: ManagerRecord,
    launcher: &Launcher<'_>,
    format: OutputFormat,
    ui: &Ui,
) -> Result<Exit> {
    let report = WorkerStatusReport::new(label, Some(record), launcher)?;
    if let Some(manager) = &report.manager {
        ui.status(format!("{label}: {}", manager.describe()));
    }
    ui.json_if_requested(format, &report)?;
    Ok(Exit::SUCCESS)
}

impl WorkerIdentityArgs {
    /// Reads the worker's settings, using the name and the root from these options if given.
    fn read_settings(self, app: &AppContext) -> Result<WorkerSettings> {
        WorkerSettings::read(app, self.name, self.root.as_deref())
    }
}
