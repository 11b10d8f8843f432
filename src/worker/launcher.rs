//! Keeps one manager for each scope, and signals none but that one.
//!
//! ```text
//! launcher/             locked by whoever starts or stops a manager, so they take turns
//! launcher/SCOPE.json   the record: its pid and start time, and whether its worker has registered
//! launcher/SCOPE.lock   locked by the manager for as long as it lives
//! launcher/SCOPE.state  which runtime is active, and which have failed
//! launcher/SCOPE.fence  left by a worker that was fenced
//! launcher/SCOPE.log
//! ```
//!
//! The record says whom to signal. The lock shows a manager that the record cannot vouch for, such
//! as one in another container, and then nothing is started or signalled.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::{ManagerState, Runtime, WorkerSettings, ipc, settings};
use crate::backend::AppContext;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::limits;
use crate::sys::fs;
use crate::sys::process::{self, ProcessId};

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(45);
/// It ends its agents first, and tells the store.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// Past this, a start sets the log aside as `SCOPE.log.1`.
const LOG_BYTES: u64 = 8 << 20;

pub struct Launcher<'a> {
    site: &'a AppContext,
    pub scope: String,
    folder: PathBuf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ManagerRecord {
    scope: String,
    #[serde(flatten)]
    pub process: ProcessId,
    #[serde(rename = "boot")]
    boot_id: String,
    pub name: String,
    pub root: PathBuf,
    /// Then it has no log of ours.
    pub is_foreground: bool,
    pub started_at: Timestamp,
    /// `None` while no worker of its has registered.
    pub generation: Option<u64>,
    /// The manager's own.
    pub version: String,
    pub worker: Option<RunningWorker>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunningWorker {
    pub pid: u32,
    pub version: String,
    pub program: PathBuf,
    pub runtime: Runtime,
}

/// The scope, as held by its manager.
pub struct ManagerLock {
    pub record: ManagerRecord,
    path: PathBuf,
    _lock: File,
}

impl<'a> Launcher<'a> {
    pub fn new(site: &'a AppContext) -> Result<Self> {
        Ok(Self { site, scope: settings::scope_id(site)?, folder: site.dirs.home.join("launcher") })
    }

    /// Keeps other launchers waiting until it is dropped. All that changes anything needs it.
    pub fn lock(&self) -> Result<File> {
        fs::lock_dir(&self.folder)
    }

    pub fn log_path(&self) -> PathBuf {
        self.file("log")
    }

    pub fn fence_path(&self) -> PathBuf {
        self.file("fence")
    }

    /// A corrupt one is not taken for an empty one, which would let an older release in.
    pub fn read_state(&self) -> Result<ManagerState> {
        let path = self.file("state");
        let text = fs::read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)?;
        serde_json::from_str(text.as_deref().unwrap_or("{}")).map_err(|error| {
            Error::invalid(format!("{} is corrupt: {error}", path.display()))
                .hint("inspect it, and remove it to start from this binary")
        })
    }

    pub fn save_state(&self, state: &ManagerState) -> Result<()> {
        fs::write_atomic(&self.file("state"), &serde_json::to_vec_pretty(state)?)
    }

    /// Lifts the fence and every quarantine. No manager may be running.
    pub fn clear_fence(&self) -> Result<()> {
        self.save_state(&ManagerState { quarantine: Vec::new(), ..self.read_state()? })?;
        if self.fence_path().exists() { fs::remove(&self.fence_path()) } else { Ok(()) }
    }

    /// The manager, if one verifiably runs. It fails if that cannot be told.
    pub fn running_manager(&self) -> Result<Option<ManagerRecord>> {
        let (record, path) = (self.read_record()?, self.file("json"));
        let boot = process::boot_id()?;
        if let Some(record) =
            record.filter(|record| record.boot_id == boot && record.process.is_running())
        {
            return Ok(Some(record));
        }
        self.try_life_lock()?.map(|_| None).ok_or_else(|| {
            Error::conflict(format!(
                "{} is ambiguous: it names no process that runs here, yet a worker holds this \
                 scope",
                path.display()
            ))
            .hint(format!(
                "stop the process that has {} open; it may be in another container",
                self.file("lock").display()
            ))
        })
    }

    /// The pids of managers in this folder that have another scope, as after a login to another server.
    pub fn other_manager_pids(&self) -> Vec<u32> {
        let paths = fs::list_dir(&self.folder)
            .into_iter()
            .filter(|path| path.extension() == Some("json".as_ref()));
        let records = paths.filter_map(|path| {
            serde_json::from_str::<ManagerRecord>(
                &fs::read_text(&path, limits::CONFIG_FILE_BYTES).ok()?,
            )
            .ok()
        });
        records
            .filter(|record| record.scope != self.scope && record.process.is_running())
            .map(|record| record.process.pid)
            .collect()
    }

    /// Starts a manager in the background, and waits until its worker has registered.
    pub fn start(&self, settings: &WorkerSettings) -> Result<ManagerRecord> {
        let (path, place) = (self.log_path(), &settings.info);
        if path.metadata().is_ok_and(|log| log.len() > LOG_BYTES) {
            std::fs::rename(&path, self.file("log.1")).io_context("set aside", &path)?;
        }
        let mut log = File::options()
            .create(true)
            .read(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .io_context("write", &path)?;
        let earlier = log.seek(SeekFrom::End(0)).io_context("read", &path)?;

        let mut command = Command::new(self.site.env.executable()?);
        command
            .env_clear()
            .envs(self.site.env.with_cwd(place.root.as_ref()).vars())
            .current_dir(&place.root);
        ipc::configure_worker_command(&mut command, "manage", self.site, settings);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.try_clone().io_context("write", &path)?);
        let mut child = command.spawn().io_context("start a worker in", place.root.as_ref())?;

        let registered = self.await_child(&mut child);
        if registered.is_err() {
            let _ = child.kill().and_then(|()| child.wait());
        }
        registered.map_err(|error| {
            let mut said = String::new();
            let _ = log
                .seek(SeekFrom::Start(earlier))
                .and_then(|_| log.take(4096).read_to_string(&mut said));
            Error { message: format!("{}\n{}", error.message, said.trim_end()), ..error }
        })
    }

    /// For a worker that someone else has started.
    pub fn await_registration(&self, record: ManagerRecord) -> Result<ManagerRecord> {
        self.await_record(record.process.pid, || record.process.is_running())
    }

    /// Answers the worker that was stopped. A stale record is cleared, and its pid left alone.
    pub fn stop(&self) -> Result<Option<ManagerRecord>> {
        let running = self.running_manager()?;
        if let Some(ManagerRecord { process, .. }) = &running {
            let is_gone_after = |signal| -> Result<bool> {
                process.signal(signal).and(process.signal(Signal::CONT))?;
                holds_within(STOP_TIMEOUT, || Ok(!process.is_running()))
            };
            if !is_gone_after(Signal::TERM)? && !is_gone_after(Signal::KILL)? {
                return Err(Error::failed(format!(
                    "the worker, pid {}, does not end",
                    process.pid
                ))
                .hint("check its disk, and try again"));
            }
        }
        let path = self.file("json");
        if path.exists() {
            fs::remove(&path)?;
        }
        Ok(running)
    }

    /// Makes this process the scope's manager. Whoever has started it holds [`Self::lock`].
    pub fn acquire(&self, settings: &WorkerSettings, is_foreground: bool) -> Result<ManagerLock> {
        let lock = self
            .try_life_lock()?
            .ok_or_else(|| Error::conflict("another worker holds this scope"))?;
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
            worker: None,
        };
        let tenure = ManagerLock { record, path: self.file("json"), _lock: lock };
        tenure.save().map(|()| tenure)
    }

    /// The record as it stands, whether or not its process runs.
    pub fn read_record(&self) -> Result<Option<ManagerRecord>> {
        let path = self.file("json");
        let inspect = "inspect it; if no worker of this profile runs, remove it";
        let Some(text) = fs::read_text_if_exists(&path, limits::CONFIG_FILE_BYTES)
            .map_err(|error| error.hint(inspect))?
        else {
            return Ok(None);
        };
        match serde_json::from_str::<ManagerRecord>(&text) {
            Ok(record) if record.scope == self.scope => Ok(Some(record)),
            Ok(_) => Err(Error::invalid(format!(
                "{} is ambiguous: it is the record of another scope",
                path.display()
            ))
            .hint(inspect)),
            Err(error) => {
                Err(Error::invalid(format!("{} is corrupt: {error}", path.display())).hint(inspect))
            }
        }
    }

    fn await_child(&self, child: &mut Child) -> Result<ManagerRecord> {
        self.await_record(child.id(), || matches!(child.try_wait(), Ok(None)))
    }

    fn await_record(&self, pid: u32, mut is_alive: impl FnMut() -> bool) -> Result<ManagerRecord> {
        let mut registered = None;
        let is_settled = holds_within(REGISTRATION_TIMEOUT, || {
            let is_its =
                |record: &ManagerRecord| record.process.pid == pid && record.process.is_running();
            registered =
                self.read_record()?.filter(|record| is_its(record) && record.generation.is_some());
            Ok(registered.is_some() || !is_alive())
        })?;
        let (kind, cause) = if is_settled {
            (ErrorKind::Failed, "has exited before it registered")
        } else {
            (ErrorKind::Unavailable, "has not registered in time")
        };
        registered.ok_or_else(|| {
            Error::new(kind, format!("the worker, pid {pid}, {cause}"))
                .hint("run `cyborgy worker logs` to see why")
        })
    }

    /// `None` if a worker has it.
    fn try_life_lock(&self) -> Result<Option<File>> {
        let path = self.file("lock");
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .io_context("open", &path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).io_context("lock", &path),
        }
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.scope))
    }
}

impl ManagerLock {
    pub fn update(&mut self, change: impl FnOnce(&mut ManagerRecord)) -> Result<()> {
        change(&mut self.record);
        self.save()
    }

    fn save(&self) -> Result<()> {
        fs::write_atomic(&self.path, &serde_json::to_vec_pretty(&self.record)?)
    }
}

fn holds_within(limit: Duration, mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > limit {
            return Ok(false);
        }
        std::thread::sleep(LOOK_EVERY);
    }
    Ok(true)
}
