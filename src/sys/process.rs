//! Process identity, and `exec`.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::str::FromStr;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::error::{Error, IoContext, Result};

/// The file that is running, even if its path has been given to another since.
pub const PROC_SELF_EXE: &str = "/proc/self/exe";

/// How long we believe in a process of another container.
const UNSEEN_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// A process, told apart from any that later gets its pid. It stays the same across `exec`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    /// Containers that share a folder each number their own processes.
    pid_namespace: u64,
    pub pid: u32,
    start_time: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Liveness {
    Running,
    Gone,
    /// It belongs to another pid namespace, into which we cannot see.
    Unknown,
}

impl ProcessId {
    pub fn current() -> Result<Self> {
        Self::read("self", std::process::id())
    }

    pub fn from_child(child: &Child) -> Result<Self> {
        Self::read(child.id(), child.id())
    }

    fn read(name: impl fmt::Display, pid: u32) -> Result<Self> {
        let namespace = Path::new("/proc/self/ns/pid");
        let pid_namespace = fs::metadata(namespace).io_context("read", namespace)?.ino();
        let start_time = start_time(&name)
            .ok_or_else(|| Error::failed(format!("cannot read /proc/{name}/stat")))?;
        Ok(Self { pid_namespace, pid, start_time })
    }

    fn parse(text: &str) -> Option<Self> {
        let (pid_namespace, rest) = text.split_once('-')?;
        let (pid, start_time) = rest.split_once('-')?;
        Some(Self {
            pid_namespace: pid_namespace.parse().ok()?,
            pid: pid.parse().ok()?,
            start_time: start_time.parse().ok()?,
        })
    }

    /// Whether the process that a file or folder is named after may still be using it.
    pub fn owner_may_be_alive(&self, record: &Path) -> bool {
        let process = record.file_stem().and_then(|name| Self::parse(name.to_str()?));
        match process.map(|process| process.liveness(self)) {
            Some(Liveness::Running) => true,
            Some(Liveness::Unknown) | None => super::fs::age(record) < UNSEEN_FOR,
            Some(Liveness::Gone) => false,
        }
    }

    pub fn is_running(&self) -> bool {
        Self::current().is_ok_and(|us| self.liveness(&us) == Liveness::Running)
    }

    /// Sends nothing unless it is still this very process.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pid =
            i32::try_from(self.pid).ok().and_then(Pid::from_raw).filter(|_| self.is_running());
        match pid.map(|pid| rustix::process::kill_process(pid, signal)) {
            None | Some(Ok(()) | Err(rustix::io::Errno::SRCH)) => Ok(()),
            Some(Err(error)) => {
                Err(Error::failed(format!("cannot signal process {}: {error}", self.pid)))
            }
        }
    }

    fn liveness(&self, observer: &Self) -> Liveness {
        if self.pid_namespace != observer.pid_namespace {
            Liveness::Unknown
        } else if self == observer
            || (start_time(self.pid) == Some(self.start_time) && !has_exited(self.pid))
        {
            Liveness::Running
        } else {
            Liveness::Gone
        }
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.pid_namespace, self.pid, self.start_time)
    }
}

/// Becomes `command`, whose terminal, signals and exit code are then its own. Returns on failure.
pub fn exec(command: &mut Command) -> Error {
    restore_huge_pages();
    let error = command.exec();
    Error::failed(format!("cannot start {}: {error}", command.get_program().display()))
        .hint("reinstall it")
}

/// Our allocator turns huge pages off, and an agent and all its builds would inherit that.
pub fn restore_huge_pages() {
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// Keeps this thread, and those that it starts, on its present core until this is dropped. Threads
/// that only take turns then never wait for another core to wake.
pub struct CpuPinGuard(Option<CpuSet>);

impl CpuPinGuard {
    pub fn pin_to_current_cpu() -> Self {
        let (allowed, mut here) = (sched_getaffinity(None).ok(), CpuSet::new());
        Self(allowed.filter(|_| {
            here.set(sched_getcpu());
            sched_setaffinity(None, &here).is_ok()
        }))
    }
}

impl Drop for CpuPinGuard {
    fn drop(&mut self) {
        let _ = self.0.map(|allowed| sched_setaffinity(None, &allowed));
    }
}

pub fn child_pids() -> Vec<i32> {
    let pids = super::fs::list_dir(Path::new("/proc"))
        .into_iter()
        .filter_map(|path| path.file_name()?.to_str()?.parse().ok());
    pids.filter(|pid| stat_field(pid, 4) == Some(std::process::id())).collect()
}

/// The files that processes run, as far as we may see them.
pub fn running_executables() -> Vec<PathBuf> {
    super::fs::list_dir(Path::new("/proc"))
        .iter()
        .filter_map(|process| process.join("exe").read_link().ok())
        .collect()
}

/// Pids and start times repeat from one boot to the next.
pub fn boot_id() -> Result<String> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    Ok(fs::read_to_string(path).io_context("read", path)?.trim().to_owned())
}

/// Whether only its exit code is left, which nobody has collected.
fn has_exited(pid: u32) -> bool {
    stat_field(pid, 3) == Some('Z') && stat_field(pid, 20) == Some(1)
}

fn start_time(pid: impl fmt::Display) -> Option<u64> {
    stat_field(pid, 22)
}

/// A field of `/proc/PID/stat`. We count from the end of the second, a name that may hold any bytes.
fn stat_field<T: FromStr>(pid: impl fmt::Display, number: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
}

/// Reaps every child that has ended, orphans too. If `child` is one, it answers a shell's exit code for it.
pub fn reap_children(child: Pid) -> Option<u8> {
    let mut ended =
        std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok().flatten());
    let (_, status) = ended.find(|(pid, _)| *pid == child)?;
    Some(status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))? as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_not_our_process() {
        let me = ProcessId::current().unwrap();
        assert_eq!(ProcessId::parse(&me.to_string()).unwrap().liveness(&me), Liveness::Running);
        assert_eq!(ProcessId { start_time: me.start_time + 1, ..me }.liveness(&me), Liveness::Gone);
        assert_eq!(ProcessId { pid_namespace: 1, ..me }.liveness(&me), Liveness::Unknown);
    }
}
