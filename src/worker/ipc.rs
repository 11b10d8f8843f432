//! The protocol between a manager and the worker process that it keeps running and up to date.
//!
//! The worker may be a much later release than its manager, so this protocol may only be added to.
//!
//! The manager runs `worker check` and then `worker run`, both set up by
//! [`configure_worker_command`]. It writes [`DRAIN_COMMAND`] to the worker's stdin to drain the
//! worker, and closes that stdin to stop the worker. The worker prints one [`WorkerReport`] per
//! line on its stdout. The heartbeats here are those from the worker to its manager.
//!
//! A worker is fenced (locked out) when another worker registers with the same identity. The fenced
//! worker writes a [`FenceRecord`] to a file, which outlives both the worker and its manager, and
//! exits with [`FENCED_EXIT_CODE`].

use std::io::BufRead;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::WorkerSettings;
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::model::{limits, text};
use crate::sys::process::{self, ProcessId};
use crate::sys::{fs, signals};

/// The exit code of a fenced worker, which is `EX_CONFIG`. It also lets a service manager tell a
/// fence from a crash.
pub const FENCED_EXIT_CODE: u8 = 78;
/// The line that tells a worker to finish its turns and then exit.
pub const DRAIN_COMMAND: &str = "drain";
/// The time between a worker's heartbeats, which show that it has not hung. The first one is sent
/// when the worker starts.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

/// Run as a manager's worker
#[derive(Debug, clap::Args)]
pub struct WorkerRunArgs {
    /// The version that its runtime is signed as
    #[arg(long)]
    pub release: String,
    /// The id that its manager has minted
    #[arg(long)]
    pub manager: String,
    /// The generation (registration number) of that manager's last worker
    #[arg(long = "after")]
    pub previous_generation: Option<u64>,
}

/// A message from a worker to its manager.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WorkerReport {
    /// The worker has registered with the store. `generation` counts its identity's registrations.
    Registered { generation: u64 },
    /// A heartbeat. A report of an unknown type, from a later release, is also read as this.
    #[serde(other)]
    Alive,
}

/// What a worker has been told to do. The variants are ordered by rising urgency.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunState {
    /// The worker accepts and runs turns.
    Serve,
    /// The worker exits once no turn is running, so that another worker can take over.
    Drain,
    /// The worker stops its agents and exits.
    Stop,
}

/// The record that a worker leaves when another worker has registered with its identity.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FenceRecord {
    /// The worker process that was fenced.
    #[serde(flatten)]
    pub process: ProcessId,
    /// The path of the program that the fenced worker ran.
    pub runtime: String,
    /// The time at which the worker learned that it was fenced.
    pub fenced_at: Timestamp,
    /// The name of the worker that has replaced the fenced one.
    pub active_worker: String,
    /// The generation of that replacement's registration.
    pub generation: u64,
}

/// Makes `command` run `worker SUBCOMMAND` with this worker's name, root and store.
///
/// The store is passed explicitly because the config may have changed since this process started.
/// A child that followed the new config would have a different worker identity.
pub fn configure_worker_command(
    command: &mut Command,
    subcommand: &str,
    app: &AppContext,
    settings: &WorkerSettings,
) {
    command.args(["run-as", app.profile.program(), "worker", subcommand]);
    command.arg(format!("--name={}", settings.info.name));
    command.arg(format!("--root={}", settings.info.root));
    match app.backend.remote() {
        Some(remote) => command.envs(remote.env_vars()),
        None => command.arg("--embedded"),
    };
}

impl WorkerRunArgs {
    /// Returns the command-line arguments that parse back into this value.
    pub fn to_args(&self) -> impl Iterator<Item = String> {
        let mut args =
            vec![format!("--release={}", self.release), format!("--manager={}", self.manager)];
        if let Some(generation) = self.previous_generation {
            args.push(format!("--after={generation}"));
        }
        args.into_iter()
    }
}

/// Starts the worker's side of the protocol, and returns a channel that follows the manager's
/// commands and the shutdown signals.
///
/// After this call, the kernel kills this process when its manager dies.
pub fn watch_manager() -> Result<watch::Sender<RunState>> {
    process::die_with_parent().map_err(|error| {
        Error::failed(format!("cannot follow the manager: {error}")).with_source(error)
    })?;
    let run_state = watch::Sender::new(RunState::Serve);

    let signal_sender = run_state.clone();
    signals::on_shutdown(move || {
        signal_sender.send_replace(RunState::Stop);
    })?;

    let command_sender = run_state.clone();
    std::thread::spawn(move || read_manager_commands(&command_sender));
    Ok(run_state)
}

/// Applies the manager's commands to `run_state`, and sets it to `Stop` when stdin closes.
fn read_manager_commands(run_state: &watch::Sender<RunState>) {
    for line in std::io::stdin().lock().lines().map_while(Result::ok) {
        if line == DRAIN_COMMAND {
            // A worker that is already stopping must not go back to draining.
            run_state.send_modify(|state| *state = RunState::Drain.max(*state));
        }
    }
    run_state.send_replace(RunState::Stop);
}

impl FenceRecord {
    /// Reads the record at `path`. Returns `None` if the file does not exist.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let add_hint = |error: Error| {
            error.replace_hint("inspect it; `cyborgy worker restart` lifts the fence")
        };
        let json = fs::read_text_if_exists(path, limits::CONFIG_FILE_BYTES).map_err(add_hint)?;
        let Some(json) = json else { return Ok(None) };
        let record = serde_json::from_str(&json)
            .map_err(|error| add_hint(Error::from(error).with_context(path.display())))?;
        Ok(Some(record))
    }

    /// Writes the record to `path` atomically.
    pub fn write(&self, path: &Path) -> Result<()> {
        fs::write_atomic(path, &serde_json::to_vec_pretty(self)?)
    }

    /// Returns a sentence that says which worker took the identity, and when.
    pub fn reason(&self) -> String {
        format!(
            "`{}` registered with this worker's identity at {}, as generation {}",
            self.active_worker,
            text::format_time(self.fenced_at),
            self.generation
        )
    }

    /// Returns the error that tells the user about the fence and how to lift it.
    pub fn to_error(&self) -> Error {
        Error::conflict(format!("this worker is fenced: {}", self.reason())).hint(
            "if that is a copy of this home, remove the copy's `device-id`; `cyborgy worker \
             restart` takes the identity back",
        )
    }
}
