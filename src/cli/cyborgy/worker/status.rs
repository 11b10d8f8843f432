//! Implements the commands that inspect workers: `cyborgy worker status`, `list` and `logs`.
//!
//! A runtime is the binary that the manager runs as the worker. It is either the manager's own
//! binary or a release that the server advertises. The wanted runtime is the one that the manager
//! should be running. It becomes the active runtime once its worker has registered.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::cli::Exit;
use crate::cli::cyborgy::comma_separated;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::{IoContext, Result};
use crate::model::text::{self, format_time};
use crate::model::worker::Worker;
use crate::ops::workers::ListWorkers;
use crate::worker::{
    FenceRecord, Launcher, ManagerRecord, ManagerState, QuarantinedRuntime, Runtime,
};

/// The interval at which `cyborgy worker logs --follow` checks the log for new lines.
const LOG_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The state of this machine's worker, as `status`, `start` and `restart` print it with `--json`.
#[derive(Serialize)]
pub struct WorkerStatusReport {
    id: String,
    /// A one-word summary, such as "running", "stopped" or "restarted".
    status: &'static str,
    /// The manager, if one is running.
    #[serde(flatten)]
    pub manager: Option<ManagerStatus>,
    /// The worker process, if the manager has started one.
    running: Option<WorkerProcessStatus>,
    /// The runtime that the manager wants to run, or `None` if no manager is running.
    wanted: Option<RuntimeStatus>,
    /// The failures of the wanted runtime, unless that runtime has become the active one.
    quarantine: Vec<QuarantineStatus>,
    /// The record that a worker leaves when another one registers in its place.
    fence: Option<FenceRecord>,
}

/// The state of the manager, which is the process that starts and supervises the worker.
#[derive(Serialize)]
pub struct ManagerStatus {
    name: String,
    root: String,
    pid: u32,
    /// The path of the log file, or `None` if the manager runs in the foreground.
    log: Option<String>,
    started_at: Timestamp,
    /// The sequence number of the worker's registration, or `None` if it has not registered yet.
    generation: Option<u64>,
}

/// The reason for running the runtime that is wanted. Only the JSON has it, as it goes without saying.
const IS_WANTED: &str = "it is the wanted one";

/// A runtime, with the reason why it is running, wanted or in quarantine.
#[derive(Serialize)]
struct RuntimeStatus {
    version: String,
    /// Whether the runtime is the manager's own binary, as opposed to an advertised release.
    is_own: bool,
    reason: String,
}

/// The worker process, and the runtime that it runs.
#[derive(Serialize)]
struct WorkerProcessStatus {
    #[serde(flatten)]
    runtime: RuntimeStatus,
    pid: u32,
    program: PathBuf,
}

/// A runtime that has failed, and that is not tried again before `retry_at`.
#[derive(Serialize)]
struct QuarantineStatus {
    #[serde(flatten)]
    runtime: RuntimeStatus,
    failures: u32,
    retry_at: Timestamp,
}

impl WorkerStatusReport {
    /// Builds a report from the launcher's files. `record` describes the running manager, if any.
    pub fn new(
        status: &'static str,
        record: Option<ManagerRecord>,
        launcher: &Launcher<'_>,
    ) -> Result<Self> {
        let state = launcher.read_state()?;
        let manager_version =
            record.as_ref().map_or(env!("CARGO_PKG_VERSION"), |record| &record.version);

        let worker = record.as_ref().and_then(|record| record.worker.clone());
        let running = worker.map(|worker| {
            let reason = explain_running_runtime(&worker.runtime, &state);
            WorkerProcessStatus {
                runtime: RuntimeStatus::new(&worker.runtime, reason, manager_version),
                pid: worker.pid,
                program: worker.program,
            }
        });
        let wanted = if record.is_some() {
            Some(RuntimeStatus::new(&state.wanted, &state.wanted_reason, manager_version))
        } else {
            None
        };
        // Only the entries that hold back the wanted runtime are shown. The manager keeps the
        // others just to count the earlier failures of a runtime that fails again.
        let quarantine = state
            .quarantine
            .iter()
            .filter(|entry| entry.runtime == state.wanted && state.wanted != state.active)
            .map(|entry| QuarantineStatus::new(entry, manager_version))
            .collect();

        Ok(Self {
            id: launcher.scope.clone(),
            status,
            running,
            wanted,
            quarantine,
            fence: FenceRecord::read(&launcher.fence_path())?,
            manager: record.map(|record| ManagerStatus::from_record(record, launcher)),
        })
    }

    /// Prints the report as labelled fields. `registered` is the store's record of this worker,
    /// which has the list of its agents.
    fn print(&self, registered: Option<&Worker>, ui: &Ui) -> Result<()> {
        let mut fields = Vec::new();
        if let Some(manager) = &self.manager {
            fields.push(("Worker", format!("{} ({})", manager.name, self.id)));
        }
        fields.push(("Status", self.status.to_owned()));
        if let Some(manager) = &self.manager {
            let started_at = format_time(manager.started_at);
            fields.push(("Manager", format!("pid {}, since {started_at}", manager.pid)));
        }
        if let Some(process) = &self.running {
            let runtime = &process.runtime;
            let is_wanted = runtime.reason == IS_WANTED;
            let text = if is_wanted { runtime.version.clone() } else { runtime.describe() };
            fields.push(("Running", text));
            fields.push(("Process", format!("pid {}, {}", process.pid, process.program.display())));
        }
        if let Some(wanted) = &self.wanted {
            fields.push(("Wanted", wanted.describe()));
        }
        // `Ui::fields` leaves out a field that is empty, but still aligns the values to its label.
        // This label is the longest, so the alignment is the same whichever fields are present.
        let quarantined = self.quarantine.iter().map(QuarantineStatus::describe);
        fields.push(("Quarantine", comma_separated(quarantined)));
        if let Some(fence) = &self.fence {
            fields.push(("Fence", fence.reason()));
        }
        if let Some(manager) = &self.manager {
            fields.push(("Root", manager.root.clone()));
        }
        if let Some(worker) = registered {
            fields.push(("Agents", agent_names(worker)));
        }
        if let Some(manager) = &self.manager
            && let Some(log) = &manager.log
        {
            fields.push(("Log", log.clone()));
        }
        ui.fields(&fields)
    }
}

/// Returns the reason why the worker process is running `runtime`.
fn explain_running_runtime(runtime: &Runtime, state: &ManagerState) -> &'static str {
    if *runtime != state.active {
        return "it is a candidate, and has yet to register";
    }
    if state.active == state.wanted {
        return IS_WANTED;
    }
    let now = Timestamp::now();
    let is_wanted_quarantined =
        state.quarantine.iter().any(|entry| entry.runtime == state.wanted && now < entry.retry_at);
    if is_wanted_quarantined {
        return "the wanted one is in quarantine";
    }
    "it serves until the wanted one is ready and no turn runs"
}

impl ManagerStatus {
    /// Builds the status from the record that the manager keeps on disk.
    pub fn from_record(record: ManagerRecord, launcher: &Launcher<'_>) -> Self {
        let log = if record.is_foreground {
            None
        } else {
            Some(launcher.log_path().display().to_string())
        };
        Self {
            name: record.name,
            root: record.root.display().to_string(),
            pid: record.process.pid,
            log,
            started_at: record.started_at,
            generation: record.generation,
        }
    }

    /// Returns one line with the worker's name and root, the manager's pid, and where it logs.
    pub fn describe(&self) -> String {
        let log = match &self.log {
            Some(path) => format!("log {path}"),
            None => "in the foreground".to_owned(),
        };
        format!("the worker `{}` in {}, pid {}, {log}", self.name, self.root, self.pid)
    }
}

impl RuntimeStatus {
    /// Describes `runtime`. The manager's own binary is reported with `manager_version`.
    fn new(runtime: &Runtime, reason: &str, manager_version: &str) -> Self {
        let version = match runtime.version() {
            Some(version) => version.to_string(),
            None => manager_version.to_owned(),
        };
        Self { version, is_own: *runtime == Runtime::Own, reason: reason.to_owned() }
    }

    fn describe(&self) -> String {
        let origin = if self.is_own { " (installed here)" } else { "" };
        format!("{}{origin}: {}", self.version, self.reason)
    }
}

impl QuarantineStatus {
    fn new(entry: &QuarantinedRuntime, manager_version: &str) -> Self {
        Self {
            runtime: RuntimeStatus::new(&entry.runtime, &entry.reason, manager_version),
            failures: entry.failures,
            retry_at: entry.retry_at,
        }
    }

    fn describe(&self) -> String {
        let failures = text::plural(self.failures as usize, "failure");
        let retry_at = format_time(self.retry_at);
        format!("{} ({failures}; next try at {retry_at})", self.runtime.describe())
    }
}

/// Prints the state of this machine's worker. The exit status is 1 if no manager is running.
pub async fn show(
    format: OutputFormat,
    launcher: &Launcher<'_>,
    app: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    let launcher_lock = launcher.lock()?;
    let record = launcher.running_manager()?;
    drop(launcher_lock);

    let registered = if record.is_some() {
        // The launcher's scope id is also the worker's id in the store.
        find_registered_worker(&launcher.scope, app, ui).await
    } else {
        None
    };
    let is_live = registered.as_ref().is_some_and(|worker| worker.is_live);
    let label = match &record {
        None if launcher.fence_path().exists() => "fenced",
        None => "stopped",
        Some(ManagerRecord { generation: None, .. }) => "starting",
        Some(_) if is_live => "running",
        Some(_) => "disconnected",
    };
    let report = WorkerStatusReport::new(label, record, launcher)?;
    ui.show(format, &report, |report| report.print(registered.as_ref(), ui))?;

    if report.manager.is_some() {
        return Ok(Exit::SUCCESS);
    }
    if report.fence.is_some() {
        ui.status("`cyborgy worker restart` lifts the fence.");
    } else {
        ui.status("No worker is running. Start one with `cyborgy worker start`.");
    }
    Ok(Exit::Code(1))
}

/// Returns the store's record of the worker with this id. A failure to read the store is only a
/// warning, because the rest of the status comes from local files.
async fn find_registered_worker(id: &str, app: &AppContext, ui: &Ui) -> Option<Worker> {
    match app.call(ListWorkers).await {
        Ok(workers) => workers.into_iter().find(|worker| worker.info.id.as_str() == id),
        Err(error) => {
            ui.warn(&error.message);
            None
        }
    }
}

/// Prints the user's workers on every machine.
pub async fn list(format: OutputFormat, app: &AppContext, ui: &Ui) -> Result<()> {
    let workers = app.call(ListWorkers).await?;
    ui.show(format, &workers, |workers| print_table(workers, ui))
}

fn print_table(workers: &[Worker], ui: &Ui) -> Result<()> {
    let rows = workers.iter().map(|worker| {
        let state = if worker.is_live {
            "live".to_owned()
        } else {
            format!("last seen {}", format_time(worker.seen_at))
        };
        [
            worker.info.id.to_string(),
            worker.info.name.clone(),
            state,
            worker.capabilities.version.clone(),
            worker.info.root.clone(),
            agent_names(worker),
        ]
    });
    ui.table(
        ["ID", "NAME", "STATE", "VERSION", "ROOT", "AGENTS"],
        rows,
        "No workers. Start one with `cyborgy worker start`.",
    )
}

/// Prints the worker's log. With `follow`, keeps printing new lines until stdout loses its reader.
pub async fn print_log(follow: bool, launcher: &Launcher<'_>, ui: &Ui) -> Result<()> {
    let path = launcher.log_path();
    let hint = "only a worker in the background has a log; start one with `cyborgy worker start`";
    let file =
        File::open(&path).io_context("read", &path).map_err(|error| error.replace_hint(hint))?;
    let mut reader = BufReader::new(file);
    loop {
        let mut line = Vec::new();
        let bytes_read = reader.read_until(b'\n', &mut line).io_context("read", &path)?;
        if bytes_read > 0 {
            ui.stream(&String::from_utf8_lossy(&line))?;
        } else if follow && ui.is_stdout_open() {
            tokio::time::sleep(LOG_POLL_INTERVAL).await;
        } else {
            return Ok(());
        }
    }
}

/// Returns the names of the agents that a worker can run, separated by commas.
fn agent_names(worker: &Worker) -> String {
    comma_separated(worker.capabilities.agents.iter().map(|agent| &agent.name))
}
