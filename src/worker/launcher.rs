//! Starts and stops the one manager process of each scope, and never signals any other process.
//!
//! A manager keeps one worker running. A scope is a worker's identity (see [`settings::scope_id`]),
//! and a runtime is a version of the program that a worker can run. A worker is fenced (locked out)
//! when another worker registers with the same identity.
//!
//! ```text
//! launcher/             locked by whoever starts or stops a manager, so only one does at a time
//! launcher/SCOPE.json   the manager's record: its pid and start time, and whether its worker has
//!                       registered
//! launcher/SCOPE.lock   locked by the manager for as long as it runs
//! launcher/SCOPE.state  which runtime is active, and which runtimes have failed
//! launcher/SCOPE.fence  written by a worker that was fenced
//! launcher/SCOPE.log    the log of a manager that runs in the background
//! ```
//!
//! The record says which process to signal. The lock reveals a manager that cannot be verified
//! through the record, such as one in another container. In that case no process is started or
//! signalled.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ManagerState, Runtime, WorkerSettings, ipc, settings};
use crate::client::{AppContext, Backend, STORE_FORMAT};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::limits;
use crate::sys::fs;
use crate::sys::process::{self, ProcessId, Signal};

/// The folder in Cyborgy's home that holds the files of every scope.
const LAUNCHER_DIR: &str = "launcher";
/// How long to wait for a manager's worker to register.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(45);
/// How long to wait for a manager to exit after a signal. Its worker needs time to stop its agents
/// and to tell the store.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The size above which the log is rotated to `SCOPE.log.1` when a manager is started.
const MAX_LOG_BYTES: u64 = 8 << 20;
/// The most log text that is added to the error when a manager fails to start.
const MAX_LOG_EXCERPT_BYTES: u64 = 4096;
/// The permissions of a file that only its owner may read and write.
const PRIVATE_FILE_MODE: u32 = 0o600;

/// The handle for starting, stopping and inspecting the manager of one scope.
pub struct Launcher<'a> {
    app: &'a AppContext,
    /// The id of the scope, from [`settings::scope_id`].
    pub scope: String,
    /// The `launcher` folder, which holds the files of every scope.
    dir: PathBuf,
}

/// What a manager records about itself and its worker in `SCOPE.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ManagerRecord {
    scope: String,
    /// The manager's process.
    #[serde(flatten)]
    pub process: ProcessId,
    /// The boot during which `process` was started. Saved records call it `boot`.
    #[serde(rename = "boot")]
    boot_id: String,
    /// The worker's name.
    pub name: String,
    /// The worker's root folder.
    pub root: PathBuf,
    /// Whether the manager runs in the foreground, in which case it does not write to `SCOPE.log`.
    pub is_foreground: bool,
    /// The time at which the manager started.
    pub started_at: Timestamp,
    /// The generation of the worker's registration, or `None` while no worker is registered.
    pub generation: Option<u64>,
    /// The manager's own version, which may differ from its worker's.
    pub version: String,
    /// The store format that the manager's own binary uses. Release 0.1.0 did not record it, which
    /// reads as 0.
    #[serde(default)]
    store_format: usize,
    /// The worker process, if one is running.
    pub worker: Option<RunningWorker>,
}

/// A worker process that a manager has started.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunningWorker {
    pub pid: u32,
    pub version: String,
    /// The path of the worker's executable.
    pub program: PathBuf,
    /// The runtime that `program` belongs to.
    pub runtime: Runtime,
}

/// A manager's exclusive lock on its scope. Dropping this value releases the lock.
pub struct ManagerLock {
    /// The manager's record. Change it through [`Self::update`], which also saves it.
    pub record: ManagerRecord,
    record_path: PathBuf,
    _lock: File,
}

impl<'a> Launcher<'a> {
    /// Creates the launcher for the scope that `app` belongs to.
    pub fn new(app: &'a AppContext) -> Result<Self> {
        Ok(Self { app, scope: settings::scope_id(app)?, dir: app.dirs.home.join(LAUNCHER_DIR) })
    }

    /// Locks the launcher folder. Other launchers wait until the returned file is dropped.
    ///
    /// Hold this lock while starting or stopping a manager, or otherwise changing its files.
    pub fn lock(&self) -> Result<File> {
        fs::lock_dir(&self.dir)
    }

    /// Returns the path of the log that a background manager writes to.
    pub fn log_path(&self) -> PathBuf {
        self.scope_file("log")
    }

    /// Returns the path at which a fenced worker leaves its record.
    pub fn fence_path(&self) -> PathBuf {
        self.scope_file("fence")
    }

    /// Reads the manager's saved state, or returns the default state if none is saved.
    ///
    /// A corrupt file is an error. Treating it as empty would forget the minimum version, and so
    /// allow an older release to be installed.
    pub fn read_state(&self) -> Result<ManagerState> {
        let path = self.scope_file("state");
        let json = fs::read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)?;
        serde_json::from_str(json.as_deref().unwrap_or("{}")).map_err(|error| {
            Error::invalid(format!("{} is corrupt: {error}", path.display()))
                .with_source(error)
                .hint("inspect it, and remove it to start from this binary")
        })
    }

    /// Saves the manager's state atomically.
    pub fn save_state(&self, state: &ManagerState) -> Result<()> {
        fs::write_atomic(&self.scope_file("state"), &serde_json::to_vec_pretty(state)?)
    }

    /// Removes the fence record, and lets every failed (quarantined) runtime be tried again. No
    /// manager may be running.
    pub fn clear_fence_and_quarantine(&self) -> Result<()> {
        let mut state = self.read_state()?;
        state.quarantine.clear();
        self.save_state(&state)?;

        let fence_path = self.fence_path();
        if fence_path.exists() {
            fs::remove(&fence_path)?;
        }
        Ok(())
    }

    /// Returns the record of the running manager, or `None` if no manager is running.
    ///
    /// Fails if the scope is locked but the record is missing or its process is not running here.
    pub fn running_manager(&self) -> Result<Option<ManagerRecord>> {
        if let Some(record) = self.read_record()?
            && record.is_running()?
        {
            return Ok(Some(record));
        }
        let is_scope_free = self.try_lock_scope()?.is_some();
        if is_scope_free {
            return Ok(None);
        }
        let message = format!(
            "{} is ambiguous: it names no process that runs here, yet a worker holds this scope",
            self.record_path().display()
        );
        let hint = format!(
            "stop the process that has {} open; it may be in another container",
            self.scope_file("lock").display()
        );
        Err(Error::conflict(message).hint(hint))
    }

    /// Fails if a worker of an older release is running on the embedded store. This release
    /// migrates the store, after which that worker can neither start a turn nor record one.
    pub fn check_worker_can_use_store(app: &'a AppContext) -> Result<()> {
        let Backend::Local { .. } = *app.backend else { return Ok(()) };
        // Every command makes this check, and most users have never started a worker.
        if !app.dirs.home.join(LAUNCHER_DIR).exists() {
            return Ok(());
        }
        // A record that cannot be read is reported by the commands that need it.
        let Ok(Some(record)) = Self::new(app)?.read_record() else { return Ok(()) };
        if record.store_format >= STORE_FORMAT || !record.is_running()? {
            return Ok(());
        }
        let message = format!(
            "the worker, pid {}, runs an older release, which cannot share the store with this one",
            record.process.pid
        );
        let hint = if record.is_foreground {
            "restart the worker where it was started, such as with systemctl"
        } else {
            "run `cyborgy worker restart`, which interrupts any turn that is running"
        };
        Err(Error::conflict(message).hint(hint))
    }

    /// Returns the pids of the running managers of other scopes in the launcher folder. A login to
    /// another server, for example, leaves such a manager behind.
    pub fn other_manager_pids(&self) -> Vec<u32> {
        let read_record = |path: PathBuf| -> Option<ManagerRecord> {
            let json = fs::read_text(&path, limits::CONFIG_FILE_BYTES).ok()?;
            serde_json::from_str(&json).ok()
        };
        fs::list_dir(&self.dir)
            .into_iter()
            .filter(|path| path.extension() == Some("json".as_ref()))
            .filter_map(read_record)
            .filter(|record| record.scope != self.scope && record.process.is_running())
            .map(|record| record.process.pid)
            .collect()
    }

    /// Starts a manager in the background, and waits until its worker has registered.
    ///
    /// If the worker does not register, kills the manager and adds what it has logged to the error.
    pub fn start(&self, settings: &WorkerSettings) -> Result<ManagerRecord> {
        let mut log = self.rotate_and_open_log()?;
        let log_offset = log.seek(SeekFrom::End(0)).io_context("read", &self.log_path())?;
        let mut manager = self.spawn_manager(settings, &log)?;

        let pid = manager.id();
        let is_alive = || matches!(manager.try_wait(), Ok(None));
        let error = match self.poll_for_registration(pid, is_alive) {
            Ok(record) => return Ok(record),
            Err(error) => error,
        };
        if manager.kill().is_ok() {
            let _ = manager.wait();
        }
        let excerpt = read_log_excerpt(log, log_offset);
        Err(Error { message: format!("{}\n{}", error.message, excerpt.trim_end()), ..error })
    }

    /// Opens the log for reading and appending, after rotating it if it has grown too large.
    fn rotate_and_open_log(&self) -> Result<File> {
        let path = self.log_path();
        if path.metadata().is_ok_and(|metadata| metadata.len() > MAX_LOG_BYTES) {
            std::fs::rename(&path, self.scope_file("log.1")).io_context("set aside", &path)?;
        }
        File::options()
            .create(true)
            .read(true)
            .append(true)
            .mode(PRIVATE_FILE_MODE)
            .open(&path)
            .io_context("write", &path)
    }

    /// Spawns `worker manage` in the worker's root folder, with `log` as its stderr.
    fn spawn_manager(&self, settings: &WorkerSettings, log: &File) -> Result<Child> {
        let root = &settings.info.root;
        let mut command = Command::new(self.app.env.executable()?);
        command.env_clear().envs(self.app.env.with_cwd(root.as_ref()).vars()).current_dir(root);
        ipc::configure_worker_command(&mut command, "manage", self.app, settings);
        let stderr = log.try_clone().io_context("write", &self.log_path())?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr);
        command.spawn().io_context("start a worker in", root.as_ref())
    }

    /// Waits until the manager in `record`, which another process started, has a registered worker.
    pub fn await_registration(&self, record: ManagerRecord) -> Result<ManagerRecord> {
        self.poll_for_registration(record.process.pid, || record.process.is_running())
    }

    /// Stops the running manager and returns its record, or returns `None` if none is running.
    ///
    /// A stale record is removed, and the pid in it is not signalled.
    pub fn stop(&self) -> Result<Option<ManagerRecord>> {
        let running = self.running_manager()?;
        if let Some(record) = &running {
            terminate(&record.process)?;
        }
        let record_path = self.record_path();
        if record_path.exists() {
            fs::remove(&record_path)?;
        }
        Ok(running)
    }

    /// Makes this process the scope's manager. The caller, or the process that spawned it, must
    /// hold [`Self::lock`].
    pub fn acquire(&self, settings: &WorkerSettings, is_foreground: bool) -> Result<ManagerLock> {
        let Some(lock_file) = self.try_lock_scope()? else {
            return Err(Error::conflict("another worker holds this scope"));
        };
        let record = ManagerRecord {
            scope: self.scope.clone(),
            process: ProcessId::current()?,
            boot_id: process::boot_id()?,
            name: settings.info.name.clone(),
            root: settings.info.root.clone().into(),
            is_foreground,
            started_at: Timestamp::now(),
            generation: None,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            store_format: STORE_FORMAT,
            worker: None,
        };
        let lock = ManagerLock { record, record_path: self.record_path(), _lock: lock_file };
        lock.save()?;
        Ok(lock)
    }

    /// Reads the manager's record, whether or not its process is still running.
    pub fn read_record(&self) -> Result<Option<ManagerRecord>> {
        let path = self.record_path();
        let hint = "inspect it; if no worker of this profile runs, remove it";
        let json = fs::read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)
            .map_err(|error| error.replace_hint(hint))?;
        let Some(json) = json else { return Ok(None) };

        let record: ManagerRecord = serde_json::from_str(&json).map_err(|error| {
            Error::invalid(format!("{} is corrupt: {error}", path.display()))
                .with_source(error)
                .hint(hint)
        })?;
        if record.scope != self.scope {
            let message =
                format!("{} is ambiguous: it is the record of another scope", path.display());
            return Err(Error::invalid(message).hint(hint));
        }
        Ok(Some(record))
    }

    /// Polls the record until it shows that the manager `pid` has a registered worker, and returns
    /// the record. Fails if `is_alive` returns false first, or after [`REGISTRATION_TIMEOUT`].
    fn poll_for_registration(
        &self,
        pid: u32,
        mut is_alive: impl FnMut() -> bool,
    ) -> Result<ManagerRecord> {
        let is_registered = |record: &ManagerRecord| {
            record.process.pid == pid && record.process.is_running() && record.generation.is_some()
        };
        let mut registered = None;
        let ended_in_time = poll_until(REGISTRATION_TIMEOUT, || {
            registered = self.read_record()?.filter(is_registered);
            Ok(registered.is_some() || !is_alive())
        })?;
        if let Some(record) = registered {
            return Ok(record);
        }

        let (kind, cause) = if ended_in_time {
            (ErrorKind::Failed, "has exited before it registered")
        } else {
            (ErrorKind::Unavailable, "has not registered in time")
        };
        let message = format!("the worker, pid {pid}, {cause}");
        Err(Error::new(kind, message).hint("run `cyborgy worker logs` to see why"))
    }

    /// Locks `SCOPE.lock` without waiting. Returns `None` if a manager holds the lock.
    fn try_lock_scope(&self) -> Result<Option<File>> {
        let path = self.scope_file("lock");
        let file = File::options()
            .create(true)
            .append(true)
            .mode(PRIVATE_FILE_MODE)
            .open(&path)
            .io_context("open", &path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).io_context("lock", &path),
        }
    }

    fn record_path(&self) -> PathBuf {
        self.scope_file("json")
    }

    /// Returns the path of `SCOPE.EXTENSION` in the launcher folder.
    fn scope_file(&self, extension: &str) -> PathBuf {
        self.dir.join(format!("{}.{extension}", self.scope))
    }
}

impl ManagerRecord {
    /// Returns whether the manager's process is running on this machine.
    fn is_running(&self) -> Result<bool> {
        Ok(self.boot_id == process::boot_id()? && self.process.is_running())
    }
}

impl ManagerLock {
    /// Applies `change` to the record, and saves it.
    pub fn update(&mut self, change: impl FnOnce(&mut ManagerRecord)) -> Result<()> {
        change(&mut self.record);
        self.save()
    }

    fn save(&self) -> Result<()> {
        fs::write_atomic(&self.record_path, &serde_json::to_vec_pretty(&self.record)?)
    }
}

/// Returns the first [`MAX_LOG_EXCERPT_BYTES`] of `log` after `offset`. Read errors are ignored.
fn read_log_excerpt(mut log: File, offset: u64) -> String {
    let mut excerpt = String::new();
    if log.seek(SeekFrom::Start(offset)).is_ok() {
        let _ = log.take(MAX_LOG_EXCERPT_BYTES).read_to_string(&mut excerpt);
    }
    excerpt
}

/// Sends SIGTERM to a manager and waits for it to exit. Sends SIGKILL if it does not exit in time.
fn terminate(manager: &ProcessId) -> Result<()> {
    for signal in [Signal::TERM, Signal::KILL] {
        let signalled = manager.signal(signal);
        // A suspended process handles SIGTERM only after it has been continued.
        let continued = manager.signal(Signal::CONT);
        signalled?;
        continued?;
        if poll_until(STOP_TIMEOUT, || Ok(!manager.is_running()))? {
            return Ok(());
        }
    }
    let message = format!("the worker, pid {}, does not end", manager.pid);
    Err(Error::failed(message).hint("check its disk, and try again"))
}

/// Polls `condition` until it is true. Returns false if `timeout` passes first.
fn poll_until(timeout: Duration, mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > timeout {
            return Ok(false);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(true)
}
