//! `cyborgy worker status`, `list` and `logs`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::backend::AppContext;
use crate::cli::Exit;
use crate::cli::cyborgy::comma_separated;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{IoContext, Result};
use crate::model::text;
use crate::model::text::format_time;
use crate::model::worker::Worker;
use crate::ops::workers::ListWorkers;
use crate::worker::{
    FenceRecord, Launcher, ManagerRecord, ManagerState, QuarantinedRuntime, Runtime,
};

#[derive(Serialize)]
pub struct WorkerStatusReport {
    id: String,
    status: &'static str,
    #[serde(flatten)]
    pub manager: Option<ManagerStatus>,
    running: Option<Running>,
    wanted: Option<Choice>,
    quarantine: Vec<Failure>,
    fence: Option<FenceRecord>,
}

#[derive(Serialize)]
pub struct ManagerStatus {
    name: String,
    root: String,
    pid: u32,
    log: Option<String>,
    started_at: Timestamp,
    generation: Option<u64>,
}

#[derive(Serialize)]
struct Choice {
    version: String,
    /// Whether it is the manager's own binary, and not an advertised release.
    is_own: bool,
    reason: String,
}

#[derive(Serialize)]
struct Running {
    #[serde(flatten)]
    choice: Choice,
    pid: u32,
    program: PathBuf,
}

#[derive(Serialize)]
struct Failure {
    #[serde(flatten)]
    choice: Choice,
    failures: u32,
    retry_at: Timestamp,
}

impl WorkerStatusReport {
    pub fn new(
        status: &'static str,
        record: Option<ManagerRecord>,
        launcher: &Launcher<'_>,
    ) -> Result<Self> {
        let ManagerState { active, wanted, wanted_reason: why_wanted, quarantine, .. } =
            launcher.read_state()?;
        let own = record.as_ref().map_or(env!("CARGO_PKG_VERSION"), |record| &record.version);
        let choice = |runtime: &Runtime, reason: &str| Choice {
            version: runtime.version().map_or(own.to_owned(), ToString::to_string),
            is_own: *runtime == Runtime::Own,
            reason: reason.to_owned(),
        };
        let running = record.as_ref().and_then(|record| record.worker.clone()).map(|worker| {
            let is_held = |entry: &QuarantinedRuntime| {
                entry.runtime == wanted && Timestamp::now().as_millisecond() < entry.retry_at
            };
            let reason = if worker.runtime != active {
                "it is a candidate, and has yet to register"
            } else if active == wanted {
                "it is the wanted one"
            } else if quarantine.iter().any(is_held) {
                "the wanted one is in quarantine"
            } else {
                "it serves until the wanted one is ready and no turn runs"
            };
            Running {
                choice: choice(&worker.runtime, reason),
                pid: worker.pid,
                program: worker.program,
            }
        });
        let failure = |entry: &QuarantinedRuntime| Failure {
            choice: choice(&entry.runtime, &entry.reason),
            failures: entry.failures,
            retry_at: Timestamp::from_millisecond(entry.retry_at).unwrap_or_default(),
        };
        Ok(Self {
            id: launcher.scope.clone(),
            status,
            running,
            wanted: record.is_some().then(|| choice(&wanted, &why_wanted)),
            // The others are remembered only so that a relapse counts for more.
            quarantine: quarantine
                .iter()
                .filter(|entry| entry.runtime == wanted && wanted != active)
                .map(failure)
                .collect(),
            fence: FenceRecord::read(&launcher.fence_path())?,
            manager: record.map(|record| ManagerStatus::from_record(record, launcher)),
        })
    }
}

impl ManagerStatus {
    pub fn from_record(record: ManagerRecord, launcher: &Launcher<'_>) -> Self {
        let ManagerRecord { name, root, process, is_foreground, started_at, generation, .. } =
            record;
        let log = (!is_foreground).then(|| launcher.log_path().display().to_string());
        Self {
            name,
            root: root.display().to_string(),
            pid: process.pid,
            log,
            started_at,
            generation,
        }
    }

    pub fn describe(&self) -> String {
        let log =
            self.log.as_ref().map_or("in the foreground".to_owned(), |log| format!("log {log}"));
        format!("the worker `{}` in {}, pid {}, {log}", self.name, self.root, self.pid)
    }
}

impl Choice {
    fn describe(&self) -> String {
        format!(
            "{}{}: {}",
            self.version,
            if self.is_own { " (the manager's own binary)" } else { "" },
            self.reason
        )
    }
}

pub async fn show(
    format: OutputFormat,
    launcher: &Launcher<'_>,
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    let record = launcher.lock().and_then(|_turn| launcher.running_manager())?;
    let workers = match record {
        Some(_) => site
            .call(ListWorkers)
            .await
            .inspect_err(|error| ui.warn(&error.message))
            .unwrap_or_default(),
        None => Vec::new(),
    };
    let listed = workers.into_iter().find(|worker| worker.info.id == launcher.scope);
    let word = match &record {
        None if launcher.fence_path().exists() => "fenced",
        None => "stopped",
        Some(ManagerRecord { generation: None, .. }) => "starting",
        Some(_) if listed.as_ref().is_some_and(|worker| worker.is_live) => "running",
        Some(_) => "disconnected",
    };
    let status = WorkerStatusReport::new(word, record, launcher)?;
    ui.show(
        format,
        &status,
        |WorkerStatusReport { id, manager, running, wanted, quarantine, fence, .. }| {
            let of_manager = |show: &dyn Fn(&ManagerStatus) -> String| {
                manager.as_ref().map(show).unwrap_or_default()
            };
            let failure = |Failure { choice, failures, retry_at }: &Failure| {
                format!(
                    "{} ({}; next try at {})",
                    choice.describe(),
                    text::plural(*failures as usize, "failure"),
                    format_time(*retry_at)
                )
            };
            ui.fields(&[
                ("Worker", of_manager(&|manager| format!("{} ({id})", manager.name))),
                ("Status", word.to_owned()),
                (
                    "Manager",
                    of_manager(&|manager| {
                        format!("pid {}, since {}", manager.pid, format_time(manager.started_at))
                    }),
                ),
                (
                    "Running",
                    comma_separated(running.as_ref().map(|running| running.choice.describe())),
                ),
                (
                    "Process",
                    comma_separated(running.as_ref().map(|running| {
                        format!("pid {}, {}", running.pid, running.program.display())
                    })),
                ),
                ("Wanted", comma_separated(wanted.as_ref().map(Choice::describe))),
                ("Quarantine", comma_separated(quarantine.iter().map(failure))),
                ("Fence", comma_separated(fence.as_ref().map(FenceRecord::reason))),
                ("Root", of_manager(&|manager| manager.root.clone())),
                ("Agents", listed.as_ref().map(agents).unwrap_or_default()),
                ("Log", of_manager(&|manager| manager.log.clone().unwrap_or_default())),
            ])
        },
    )?;
    match (&status.manager, &status.fence) {
        (Some(_), _) => return Ok(Exit::SUCCESS),
        (None, Some(_)) => ui.status("`cyborgy worker restart` lifts the fence."),
        (None, None) => ui.status("No worker is running. Start one with `cyborgy worker start`."),
    }
    Ok(Exit::Code(1))
}

pub async fn list(format: OutputFormat, site: &AppContext, ui: &Ui) -> Result<()> {
    ui.show(format, &site.call(ListWorkers).await?, |workers| {
        let rows = workers.iter().map(|worker| {
            let Worker { info: place, capabilities: facts, is_live, seen_at, .. } = worker;
            let state = if *is_live {
                "live".to_owned()
            } else {
                format!("last seen {}", format_time(*seen_at))
            };
            [
                place.id.clone(),
                place.name.clone(),
                state,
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
    })
}

pub async fn print_log(follow: bool, launcher: &Launcher<'_>, ui: &Ui) -> Result<()> {
    let path = launcher.log_path();
    let no_log = "only a worker in the background has a log; start one with `cyborgy worker start`";
    let mut log = BufReader::new(
        File::open(&path).io_context("read", &path).map_err(|error| error.hint(no_log))?,
    );
    loop {
        let mut line = Vec::new();
        match log.read_until(b'\n', &mut line).io_context("read", &path)? {
            0 if follow && ui.is_stdout_open() => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            0 => return Ok(()),
            _ => ui.stream(&String::from_utf8_lossy(&line))?,
        }
    }
}

fn agents(worker: &Worker) -> String {
    comma_separated(worker.capabilities.agents.iter().map(|offer| &offer.name))
}
