//! `cyborgy worker`.

mod status;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use self::status::{ManagerStatus, WorkerStatusReport};
use crate::backend::{AppContext, Backend, DatabaseLocation};
use crate::cli::Exit;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::workers::ListWorkers;
use crate::release::TrustedKeys;
use crate::sys::config::Config;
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
        brief: WorkerRunArgs,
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

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<Exit> {
    let site = &match &command {
        Command::Manage(identity) | Command::Check(identity) | Command::Run { identity, .. }
            if identity.embedded =>
        {
            site.with_backend(Backend::local(
                DatabaseLocation::Sqlite(site.dirs.store_path()),
                &site.env,
            ))
        }
        _ => site.clone(),
    };
    let launcher = &Launcher::new(site)?;
    if matches!(command, Command::Start(_) | Command::Stop | Command::Status(_)) {
        for pid in launcher.other_manager_pids() {
            ui.warn(format!("a worker for another store runs here too; `kill {pid}` stops it"));
        }
    }
    match command {
        Command::Start(args) => return start(args, false, launcher, site, ui).await,
        Command::Restart(args) => return start(args, true, launcher, site, ui).await,
        Command::Stop => match launcher.lock().and_then(|_turn| launcher.stop())? {
            Some(record) => ui.status(format!(
                "Stopped the worker `{}`, pid {}.",
                record.name, record.process.pid
            )),
            None => ui.status("No worker is running."),
        },
        Command::Status(format) => return status::show(format, launcher, site, ui).await,
        Command::Logs { follow } => status::print_log(follow, launcher, ui).await?,
        Command::List(format) => status::list(format, site, ui).await?,
        Command::Manage(identity) => {
            // Out of reach of the terminal's Ctrl-C and hang-up.
            let _ = rustix::process::setsid();
            let settings = identity.settings(site)?;
            return manage(launcher.acquire(&settings, false)?, &settings, launcher, site, ui)
                .await;
        }
        Command::Check(identity) => {
            identity.settings(site).and(site.call(ListWorkers).await).map(drop)?
        }
        Command::Run { identity, brief } => {
            let is_fenced =
                worker::serve(site, identity.settings(site)?, brief, |report| ui.json_line(report))
                    .await?;
            return Ok(Exit::Code(if is_fenced { FENCED_EXIT_CODE } else { 0 }));
        }
    }
    Ok(Exit::SUCCESS)
}

async fn start(
    args: StartArgs,
    is_restart: bool,
    launcher: &Launcher<'_>,
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    let StartArgs { mut identity, foreground, format } = args;
    let turn = launcher.lock()?;
    match launcher.running_manager()? {
        Some(record) if is_restart && record.is_foreground => {
            return Err(Error::conflict(format!(
                "the worker, pid {}, runs in the foreground",
                record.process.pid
            ))
            .hint("restart it where it was started, such as with systemctl"));
        }
        Some(record) if !is_restart && foreground => {
            let message = format!(
                "already-running: {}",
                ManagerStatus::from_record(record, launcher).describe()
            );
            return Err(Error::conflict(message).hint("run `cyborgy worker stop` first"));
        }
        Some(record) if !is_restart => {
            return report(
                "already-running",
                launcher.await_registration(record)?,
                launcher,
                format,
                ui,
            );
        }
        _ if is_restart => {
            let (name, root) =
                launcher.read_record()?.map(|record| (record.name, record.root)).unzip();
            identity = WorkerIdentityArgs {
                name: identity.name.or(name),
                root: identity.root.or(root),
                ..identity
            };
        }
        _ => match FenceRecord::read(&launcher.fence_path())? {
            Some(fence) if foreground => return Ok(fenced(&fence, ui)),
            Some(fence) => return Err(fence.to_error()),
            None => {}
        },
    }

    // What would keep it from registering is found while there is a terminal, and before any stop.
    let settings = identity.settings(site)?;
    TrustedKeys::new(&Config::read_for_releases(&site.env)?).and(launcher.read_state())?;
    match site.call(ListWorkers).await {
        Err(error) if !(foreground && error.kind == ErrorKind::Unavailable) => return Err(error),
        _ if is_restart => launcher.stop().and_then(|_| launcher.clear_fence())?,
        _ => {}
    }
    if foreground {
        let tenure = launcher.acquire(&settings, true)?;
        drop(turn);
        return manage(tenure, &settings, launcher, site, ui).await;
    }
    report(
        if is_restart { "restarted" } else { "started" },
        launcher.start(&settings)?,
        launcher,
        format,
        ui,
    )
}

async fn manage(
    tenure: ManagerLock,
    settings: &WorkerSettings,
    launcher: &Launcher<'_>,
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    match worker::run_manager(site, settings, launcher, tenure).await? {
        ManagerOutcome::Stopped => Ok(Exit::SUCCESS),
        ManagerOutcome::Failed(cause) => {
            Err(Error::failed(format!("the worker cannot start ({cause})")))
        }
        ManagerOutcome::Fenced => Ok(FenceRecord::read(&launcher.fence_path())?
            .map_or(Exit::Code(FENCED_EXIT_CODE), |fence| fenced(&fence, ui))),
    }
}

fn fenced(fence: &FenceRecord, ui: &Ui) -> Exit {
    ui.error(&fence.to_error());
    Exit::Code(FENCED_EXIT_CODE)
}

fn report(
    word: &'static str,
    record: ManagerRecord,
    launcher: &Launcher<'_>,
    format: OutputFormat,
    ui: &Ui,
) -> Result<Exit> {
    let status = WorkerStatusReport::new(word, Some(record), launcher)?;
    status.manager.iter().for_each(|manager| ui.status(format!("{word}: {}", manager.describe())));
    ui.json_if_requested(format, &status).map(|()| Exit::SUCCESS)
}

impl WorkerIdentityArgs {
    fn settings(self, site: &AppContext) -> Result<WorkerSettings> {
        WorkerSettings::read(site, self.name, self.root.as_deref())
    }
}
