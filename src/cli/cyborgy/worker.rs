//! `cyborgy worker`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::json;

use super::comma_separated;
use crate::backend::Site;
use crate::cli::Exit;
use crate::cli::ui::{Format, Ui};
use crate::error::{Error, IoContext, Result};
use crate::model::worker::Worker;
use crate::ops::workers::ListWorkers;
use crate::worker::{self, Ending, Launcher, Record, Settings};

/// So that a service manager can tell a fence from a crash. It is `EX_CONFIG`.
const FENCED: u8 = 78;

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Start this machine's worker, unless it runs, and wait until it has registered
    Start {
        #[command(flatten)]
        identity: Identity,
        /// Run it in this process and log to stderr, as for a container or systemd
        #[arg(long, conflicts_with = "json")]
        foreground: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Stop it; turns that run are interrupted
    Stop,
    /// Stop it and start it again, by default with the name and root that it had
    Restart {
        #[command(flatten)]
        identity: Identity,
        #[command(flatten)]
        format: Format,
    },
    /// Show whether it runs; exit 1 if not
    Status(Format),
    /// Print its log
    Logs {
        /// Keep printing what is added
        #[arg(long, short)]
        follow: bool,
    },
    /// List your workers on every machine
    List(Format),
    /// What `start` runs in the background
    #[command(hide = true)]
    Run(Identity),
}

#[derive(Debug, Args)]
pub struct Identity {
    /// What you call it in `--worker` [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// The folder of sessions that name none [default: the current one]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

pub async fn run(command: Command, site: &Site, ui: &Ui) -> Result<Exit> {
    let launcher = &Launcher::of(site)?;
    match command {
        Command::Start { identity, foreground: true, .. } => {
            return serve(identity, true, launcher, site, ui).await;
        }
        Command::Run(identity) => return serve(identity, false, launcher, site, ui).await,
        Command::Start { identity, format, .. } => {
            let _turn = launcher.lock()?;
            match launcher.running()? {
                Some(record) => report(
                    "already-running",
                    &launcher.await_registration(record)?,
                    launcher,
                    format,
                    ui,
                )?,
                None => report(
                    "started",
                    &launcher.start(&prepare(identity, site).await?)?,
                    launcher,
                    format,
                    ui,
                )?,
            }
        }
        Command::Restart { identity, format } => {
            restart(identity, format, launcher, site, ui).await?
        }
        Command::Stop => match launcher.lock().and_then(|_turn| launcher.stop())? {
            Some(record) => ui.status(format!(
                "Stopped the worker `{}`, pid {}.",
                record.name, record.process.pid
            )),
            None => ui.status("No worker is running."),
        },
        Command::Status(format) => return status(format, launcher, site, ui).await,
        Command::Logs { follow } => print_log(follow, launcher, ui).await?,
        Command::List(format) => ui.show(format, &site.call(ListWorkers).await?, |workers| {
            let rows = workers.iter().map(|worker| {
                let Worker { place, facts, .. } = worker;
                [
                    place.id.clone(),
                    place.name.clone(),
                    liveness(worker),
                    facts.version.clone(),
                    place.root.clone(),
                    agents(worker),
                ]
            });
            ui.table(
                ["ID", "NAME", "STATE", "VERSION", "ROOT", "AGENTS"],
                rows,
                "No workers. Start one with `cyborgy worker start`.",
            )
        })?,
    }
    Ok(Exit::SUCCESS)
}

/// Finds what would keep a worker from registering, while there is a terminal to say it on.
async fn prepare(Identity { name, root }: Identity, site: &Site) -> Result<Settings> {
    let settings = Settings::read(site, name, root.as_deref())?;
    site.call(ListWorkers).await.map(|_| settings)
}

async fn restart(
    identity: Identity,
    format: Format,
    launcher: &Launcher<'_>,
    site: &Site,
    ui: &Ui,
) -> Result<()> {
    let _turn = launcher.lock()?;
    if let Some(record) = launcher.running()?.filter(|record| record.is_foreground) {
        return Err(Error::conflict(format!(
            "the worker, pid {}, runs in the foreground",
            record.process.pid
        ))
        .hint("restart it where it was started, such as with systemctl"));
    }
    let (name, root) = launcher.record()?.map(|record| (record.name, record.root)).unzip();
    // Before the stop, so that a mistake leaves the old worker running.
    let settings =
        prepare(Identity { name: identity.name.or(name), root: identity.root.or(root) }, site)
            .await?;
    launcher.stop()?;
    report("restarted", &launcher.start(&settings)?, launcher, format, ui)
}

async fn serve(
    identity: Identity,
    is_foreground: bool,
    launcher: &Launcher<'_>,
    site: &Site,
    ui: &Ui,
) -> Result<Exit> {
    let settings = Settings::read(site, identity.name, identity.root.as_deref())?;
    let mut tenure = if is_foreground {
        let _turn = launcher.lock()?;
        if let Some(record) = launcher.running()? {
            return Err(Error::conflict(format!(
                "already-running: {}",
                describe(&record, launcher)
            ))
            .hint("run `cyborgy worker stop` first"));
        }
        launcher.occupy(&settings, true)?
    } else {
        // Out of reach of the terminal's Ctrl-C and hang-up.
        let _ = rustix::process::setsid();
        launcher.occupy(&settings, false)?
    };
    match worker::serve(site, settings, |generation| tenure.registered(generation)).await? {
        Ending::Stopped => {
            tracing::info!("stopped");
            Ok(Exit::SUCCESS)
        }
        Ending::Fenced { name, generation } => {
            let message = format!(
                "this worker is fenced: `{name}` has registered with its identity, as generation {generation}"
            );
            ui.error(
                &Error::conflict(message)
                    .hint("if that is a copy of this home, remove the copy's `device-id`"),
            );
            Ok(Exit::Code(FENCED))
        }
    }
}

fn report(
    status: &str,
    record: &Record,
    launcher: &Launcher<'_>,
    format: Format,
    ui: &Ui,
) -> Result<()> {
    ui.status(format!("{status}: {}", describe(record, launcher)));
    ui.show(format, &as_json(status, record, launcher), |_| Ok(()))
}

fn describe(record: &Record, launcher: &Launcher<'_>) -> String {
    let log = log_of(record, launcher)
        .map_or("in the foreground".to_owned(), |log| format!("log {}", log.display()));
    format!(
        "the worker `{}` in {}, pid {}, {log}",
        record.name,
        record.root.display(),
        record.process.pid
    )
}

fn log_of(record: &Record, launcher: &Launcher<'_>) -> Option<PathBuf> {
    (!record.is_foreground).then(|| launcher.log())
}

fn as_json(status: &str, record: &Record, launcher: &Launcher<'_>) -> serde_json::Value {
    json!({
        "id": launcher.scope,
        "status": status,
        "name": record.name,
        "root": record.root,
        "pid": record.process.pid,
        "log": log_of(record, launcher).as_deref().map(std::path::Path::to_string_lossy),
        "started_at": record.started_at,
        "generation": record.generation,
    })
}

async fn status(format: Format, launcher: &Launcher<'_>, site: &Site, ui: &Ui) -> Result<Exit> {
    let Some(record) = launcher.lock().and_then(|_turn| launcher.running())? else {
        ui.status("No worker is running. Start one with `cyborgy worker start`.");
        return ui
            .show(format, &json!({"id": launcher.scope, "status": "stopped"}), |_| Ok(()))
            .map(|()| Exit::Code(1));
    };
    let workers = site.call(ListWorkers).await.inspect_err(|error| ui.warn(&error.message));
    let listed =
        workers.unwrap_or_default().into_iter().find(|worker| worker.place.id == launcher.scope);
    let status = if listed.as_ref().is_some_and(|worker| worker.is_live) {
        "running"
    } else {
        "disconnected"
    };
    ui.show(format, &as_json(status, &record, launcher), |_| {
        ui.fields(&[
            ("Worker", format!("{} ({})", record.name, launcher.scope)),
            ("Status", status.to_owned()),
            ("Pid", record.process.pid.to_string()),
            ("Since", record.started_at.strftime("%F %R UTC").to_string()),
            ("Root", record.root.display().to_string()),
            ("Agents", listed.as_ref().map(agents).unwrap_or_default()),
            (
                "Log",
                log_of(&record, launcher).map(|log| log.display().to_string()).unwrap_or_default(),
            ),
        ])
    })?;
    Ok(Exit::SUCCESS)
}

async fn print_log(follow: bool, launcher: &Launcher<'_>, ui: &Ui) -> Result<()> {
    let path = launcher.log();
    let no_log = "only a worker in the background has a log; start one with `cyborgy worker start`";
    let mut log = BufReader::new(
        File::open(&path).cannot("read", &path).map_err(|error| error.hint(no_log))?,
    );
    loop {
        let mut line = Vec::new();
        match log.read_until(b'\n', &mut line).cannot("read", &path)? {
            0 if follow && ui.is_read() => tokio::time::sleep(Duration::from_millis(200)).await,
            0 => return Ok(()),
            _ => ui.stream(&String::from_utf8_lossy(&line))?,
        }
    }
}

fn liveness(worker: &Worker) -> String {
    if worker.is_live {
        "live".to_owned()
    } else {
        format!("last seen {}", worker.seen_at.strftime("%F %R UTC"))
    }
}

fn agents(worker: &Worker) -> String {
    comma_separated(worker.facts.agents.iter().map(|offer| &offer.name))
}
