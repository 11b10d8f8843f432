//! `cyborgy worker`.

mod status;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use self::status::{Manager, Status};
use crate::backend::{Backend, Database, Site};
use crate::cli::Exit;
use crate::cli::ui::{Format, Ui};
use crate::error::{Error, Kind, Result};
use crate::ops::workers::ListWorkers;
use crate::release::Trust;
use crate::sys::config::Config;
use crate::worker::{self, Brief, Ending, FENCED, Fence, Launcher, Record, Settings, Tenure};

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
    Status(Format),
    /// Print its log
    Logs {
        /// Keep printing what is added
        #[arg(long, short)]
        follow: bool,
    },
    /// List your workers on every machine
    List(Format),
    /// The manager that `start` leaves in the background
    #[command(hide = true)]
    Manage(Identity),
    /// Succeed if this binary could be the worker
    #[command(hide = true)]
    Check(Identity),
    /// The worker, as its manager runs it
    #[command(hide = true)]
    Run {
        #[command(flatten)]
        identity: Identity,
        #[command(flatten)]
        brief: Brief,
    },
}

#[derive(Debug, Args)]
pub struct StartArgs {
    #[command(flatten)]
    identity: Identity,
    /// Stay in the foreground and log to stderr, as for a container or systemd
    #[arg(long, conflicts_with = "json")]
    foreground: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Args)]
pub struct Identity {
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

pub async fn run(command: Command, site: &Site, ui: &Ui) -> Result<Exit> {
    let site = &match &command {
        Command::Manage(identity) | Command::Check(identity) | Command::Run { identity, .. }
            if identity.embedded =>
        {
            site.with_backend(Backend::direct(Database::Sqlite(site.dirs.store()), &site.env))
        }
        _ => site.clone(),
    };
    let launcher = &Launcher::of(site)?;
    if matches!(command, Command::Start(_) | Command::Stop | Command::Status(_)) {
        for pid in launcher.others() {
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
            return manage(launcher.occupy(&settings, false)?, &settings, launcher, site, ui).await;
        }
        Command::Check(identity) => {
            identity.settings(site).and(site.call(ListWorkers).await).map(drop)?
        }
        Command::Run { identity, brief } => {
            let is_fenced =
                worker::serve(site, identity.settings(site)?, brief, |report| ui.json_line(report))
                    .await?;
            return Ok(Exit::Code(if is_fenced { FENCED } else { 0 }));
        }
    }
    Ok(Exit::SUCCESS)
}

async fn start(
    args: StartArgs,
    is_restart: bool,
    launcher: &Launcher<'_>,
    site: &Site,
    ui: &Ui,
) -> Result<Exit> {
    let StartArgs { mut identity, foreground, format } = args;
    let turn = launcher.lock()?;
    match launcher.running()? {
        Some(record) if is_restart && record.is_foreground => {
            return Err(Error::conflict(format!(
                "the worker, pid {}, runs in the foreground",
                record.process.pid
            ))
            .hint("restart it where it was started, such as with systemctl"));
        }
        Some(record) if !is_restart && foreground => {
            let message = format!("already-running: {}", Manager::of(record, launcher).describe());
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
            let (name, root) = launcher.record()?.map(|record| (record.name, record.root)).unzip();
            identity =
                Identity { name: identity.name.or(name), root: identity.root.or(root), ..identity };
        }
        _ => match Fence::read(&launcher.fence())? {
            Some(fence) if foreground => return Ok(fenced(&fence, ui)),
            Some(fence) => return Err(fence.error()),
            None => {}
        },
    }

    // What would keep it from registering is found while there is a terminal, and before any stop.
    let settings = identity.settings(site)?;
    Trust::new(&Config::of_releases(&site.env)?).and(launcher.state())?;
    match site.call(ListWorkers).await {
        Err(error) if !(foreground && error.kind == Kind::Unavailable) => return Err(error),
        _ if is_restart => launcher.stop().and_then(|_| launcher.pardon())?,
        _ => {}
    }
    if foreground {
        let tenure = launcher.occupy(&settings, true)?;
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
    tenure: Tenure,
    settings: &Settings,
    launcher: &Launcher<'_>,
    site: &Site,
    ui: &Ui,
) -> Result<Exit> {
    match worker::manage(site, settings, launcher, tenure).await? {
        Ending::Stopped => Ok(Exit::SUCCESS),
        Ending::Failed(cause) => Err(Error::failed(format!("the worker cannot start ({cause})"))),
        Ending::Fenced => {
            Ok(Fence::read(&launcher.fence())?
                .map_or(Exit::Code(FENCED), |fence| fenced(&fence, ui)))
        }
    }
}

fn fenced(fence: &Fence, ui: &Ui) -> Exit {
    ui.error(&fence.error());
    Exit::Code(FENCED)
}

fn report(
    word: &'static str,
    record: Record,
    launcher: &Launcher<'_>,
    format: Format,
    ui: &Ui,
) -> Result<Exit> {
    let status = Status::of(word, Some(record), launcher)?;
    status.manager.iter().for_each(|manager| ui.status(format!("{word}: {}", manager.describe())));
    ui.json(format, &status).map(|()| Exit::SUCCESS)
}

impl Identity {
    fn settings(self, site: &Site) -> Result<Settings> {
        Settings::read(site, self.name, self.root.as_deref())
    }
}
