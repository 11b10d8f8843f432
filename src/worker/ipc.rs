//! All that passes between a manager and its worker, which may be a much later release. Only add to it.
//!
//! The manager runs `worker check`, and then `worker run`, each as [`instruct`] has it. It writes
//! [`DRAIN`] on the worker's stdin, and closes that to stop it. The worker prints a [`Report`] on each
//! line of its stdout, and leaves a [`Fence`] in a file, where it outlives them both. It then exits with [`FENCED`].

use std::io::BufRead;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::WorkerSettings;
use crate::backend::AppContext;
use crate::error::{Error, Result};
use crate::model::{limits, text};
use crate::sys::process::ProcessId;
use crate::sys::{fs, signals};

/// So that a service manager can tell a fence from a crash, too. It is `EX_CONFIG`.
pub const FENCED_EXIT_CODE: u8 = 78;
pub const DRAIN_COMMAND: &str = "drain";
/// A worker reports when it starts and then this often, if only to show that it does not hang.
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
    /// The generation of that manager's last worker
    #[arg(long)]
    pub after: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WorkerReport {
    Registered {
        generation: u64,
    },
    #[serde(other)]
    Alive,
}

/// What a worker has been told, in rising urgency.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunState {
    Serve,
    /// Exit once no turn runs, for another worker to follow.
    Drain,
    Stop,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FenceRecord {
    /// The worker that was fenced, and the program that it ran.
    #[serde(flatten)]
    pub process: ProcessId,
    pub runtime: String,
    pub fenced_at: Timestamp,
    /// The registration that has taken its place.
    pub active_worker: String,
    pub generation: u64,
}

/// It is held to our own store, whatever the config has come to say, or it would act for another scope.
pub fn configure_worker_command(
    command: &mut Command,
    verb: &str,
    site: &AppContext,
    settings: &WorkerSettings,
) {
    command.args(["run-as", site.profile.program(), "worker", verb]);
    command
        .args([format!("--name={}", settings.info.name), format!("--root={}", settings.info.root)]);
    match site.backend.remote() {
        Some(remote) => command.envs(remote.env_vars()),
        None => command.arg("--embedded"),
    };
}

impl WorkerRunArgs {
    pub fn to_args(&self) -> impl Iterator<Item = String> {
        let args = [format!("--release={}", self.release), format!("--manager={}", self.manager)];
        args.into_iter().chain(self.after.map(|generation| format!("--after={generation}")))
    }
}

/// The worker's end. From now on this process dies with its manager.
pub fn watch_manager() -> Result<watch::Sender<RunState>> {
    set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|error| Error::failed(format!("cannot follow the manager: {error}")))?;
    let duty = watch::Sender::new(RunState::Serve);
    let (signalled, told) = (duty.clone(), duty.clone());
    signals::on_shutdown(move || _ = signalled.send_replace(RunState::Stop))?;
    std::thread::spawn(move || {
        for _ in std::io::stdin()
            .lock()
            .lines()
            .map_while(Result::ok)
            .filter(|line| line == DRAIN_COMMAND)
        {
            told.send_modify(|duty| *duty = RunState::Drain.max(*duty));
        }
        told.send_replace(RunState::Stop);
    });
    Ok(duty)
}

impl FenceRecord {
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let unreadable =
            |error: Error| error.hint("inspect it; `cyborgy worker restart` lifts the fence");
        let text = fs::read_text_if_exists(path, limits::CONFIG_FILE_BYTES).map_err(unreadable)?;
        let fence = text.map(|text| serde_json::from_str(&text)).transpose();
        fence.map_err(|error| unreadable(Error::from(error).with_context(path.display())))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        fs::write_atomic(path, &serde_json::to_vec_pretty(self)?)
    }

    pub fn reason(&self) -> String {
        format!(
            "`{}` registered with this worker's identity at {}, as generation {}",
            self.active_worker,
            text::format_time(self.fenced_at),
            self.generation
        )
    }

    pub fn to_error(&self) -> Error {
        Error::conflict(format!("this worker is fenced: {}", self.reason())).hint(
            "if that is a copy of this home, remove the copy's `device-id`; `cyborgy worker \
             restart` takes the identity back",
        )
    }
}
