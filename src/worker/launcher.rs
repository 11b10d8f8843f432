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

use super::{Runtime, Settings, State, link, settings};
use crate::backend::Site;
use crate::error::{Error, IoContext, Kind, Result};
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
    site: &'a Site,
    pub scope: String,
    folder: PathBuf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    scope: String,
    #[serde(flatten)]
    pub process: ProcessId,
    boot: String,
    pub name: String,
    pub root: PathBuf,
    /// Then it has no log of ours.
    pub is_foreground: bool,
    pub started_at: Timestamp,
    /// `None` while no worker of its has registered.
    pub generation: Option<u64>,
    /// The manager's own.
    pub version: String,
    pub worker: Option<Running>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Running {
    pub pid: u32,
    pub version: String,
    pub program: PathBuf,
    pub runtime: Runtime,
}

/// The scope, as held by its manager.
pub struct Tenure {
    pub record: Record,
    path: PathBuf,
    _lock: File,
}

impl<'a> Launcher<'a> {
    pub fn of(site: &'a Site) -> Result<Self> {
        Ok(Self { site, scope: settings::scope(site)?, folder: site.dirs.home.join("launcher") })
    }

    /// Keeps other launchers waiting until it is dropped. All that changes anything needs it.
    pub fn lock(&self) -> Result<File> {
        fs::lock_dir(&self.folder)
    }

    pub fn log(&self) -> PathBuf {
        self.file("log")
    }

    pub fn fence(&self) -> PathBuf {
        self.file("fence")
    }

    /// A corrupt one is not taken for an empty one, which would let an older release in.
    pub fn state(&self) -> Result<State> {
        let path = self.file("state");
        let text = fs::read_text_if_exists(&path, limits::CONFIG)?;
        serde_json::from_str(text.as_deref().unwrap_or("{}")).map_err(|error| {
            Error::invalid(format!("{} is corrupt: {error}", path.display()))
                .hint("inspect it, and remove it to start from this binary")
        })
    }

    pub fn save_state(&self, state: &State) -> Result<()> {
        fs::replace(&self.file("state"), &serde_json::to_vec_pretty(state)?)
    }

    /// Lifts the fence and every quarantine. No manager may be running.
    pub fn pardon(&self) -> Result<()> {
        self.save_state(&State { quarantine: Vec::new(), ..self.state()? })?;
        if self.fence().exists() { fs::remove(&self.fence()) } else { Ok(()) }
    }

    /// The manager, if one verifiably runs. It fails if that cannot be told.
    pub fn running(&self) -> Result<Option<Record>> {
        let (record, path) = (self.record()?, self.file("json"));
        let boot = process::boot_id()?;
        if let Some(record) =
            record.filter(|record| record.boot == boot && record.process.is_running())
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
    pub fn others(&self) -> Vec<u32> {
        let paths = fs::entries(&self.folder)
            .into_iter()
            .filter(|path| path.extension() == Some("json".as_ref()));
        let records = paths.filter_map(|path| {
            serde_json::from_str::<Record>(&fs::read_text(&path, limits::CONFIG).ok()?).ok()
        });
        records
            .filter(|record| record.scope != self.scope && record.process.is_running())
            .map(|record| record.process.pid)
            .collect()
    }

    /// Starts a manager in the background, and waits until its worker has registered.
    pub fn start(&self, settings: &Settings) -> Result<Record> {
        let (path, place) = (self.log(), &settings.place);
        if path.metadata().is_ok_and(|log| log.len() > LOG_BYTES) {
            std::fs::rename(&path, self.file("log.1")).cannot("set aside", &path)?;
        }
        let mut log = File::options()
            .create(true)
            .read(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .cannot("write", &path)?;
        let earlier = log.seek(SeekFrom::End(0)).cannot("read", &path)?;

        let mut command = Command::new(self.site.env.executable()?);
        command
            .env_clear()
            .envs(self.site.env.in_folder(place.root.as_ref()).vars())
            .current_dir(&place.root);
        link::instruct(&mut command, "manage", self.site, settings);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.try_clone().cannot("write", &path)?);
        let mut child = command.spawn().cannot("start a worker in", place.root.as_ref())?;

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
    pub fn await_registration(&self, record: Record) -> Result<Record> {
        self.await_record(record.process.pid, || record.process.is_running())
    }

    /// Answers the worker that was stopped. A stale record is cleared, and its pid left alone.
    pub fn stop(&self) -> Result<Option<Record>> {
        let running = self.running()?;
        if let Some(Record { process, .. }) = &running {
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
    pub fn occupy(&self, settings: &Settings, is_foreground: bool) -> Result<Tenure> {
        let lock = self
            .try_life_lock()?
            .ok_or_else(|| Error::conflict("another worker holds this scope"))?;
        let record = Record {
            scope: self.scope.clone(),
            process: ProcessId::current()?,
            boot: process::boot_id()?,
            name: settings.place.name.clone(),
            root: settings.place.root.clone().into(),
            is_foreground,
            started_at: Timestamp::now(),
            generation: None,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            worker: None,
        };
        let tenure = Tenure { record, path: self.file("json"), _lock: lock };
        tenure.save().map(|()| tenure)
    }

    /// The record as it stands, whether or not its process runs.
    pub fn record(&self) -> Result<Option<Record>> {
        let path = self.file("json");
        let inspect = "inspect it; if no worker of this profile runs, remove it";
        let Some(text) =
            fs::read_text_if_exists(&path, limits::CONFIG).map_err(|error| error.hint(inspect))?
        else {
            return Ok(None);
        };
        match serde_json::from_str::<Record>(&text) {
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

    fn await_child(&self, child: &mut Child) -> Result<Record> {
        self.await_record(child.id(), || matches!(child.try_wait(), Ok(None)))
    }

    fn await_record(&self, pid: u32, mut is_alive: impl FnMut() -> bool) -> Result<Record> {
        let mut registered = None;
        let is_settled = holds_within(REGISTRATION_TIMEOUT, || {
            let is_its = |record: &Record| record.process.pid == pid && record.process.is_running();
            registered =
                self.record()?.filter(|record| is_its(record) && record.generation.is_some());
            Ok(registered.is_some() || !is_alive())
        })?;
        let (kind, cause) = if is_settled {
            (Kind::Failed, "has exited before it registered")
        } else {
            (Kind::Unavailable, "has not registered in time")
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
            .cannot("open", &path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).cannot("lock", &path),
        }
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.scope))
    }
}

impl Tenure {
    pub fn update(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        change(&mut self.record);
        self.save()
    }

    fn save(&self) -> Result<()> {
        fs::replace(&self.path, &serde_json::to_vec_pretty(&self.record)?)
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
