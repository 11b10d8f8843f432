//! Identifies, signals and reaps processes, and replaces this process with another program.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, fs, io};

pub use rustix::process::Signal;
use rustix::process::{
    Pid, Resource, Rlimit, WaitId, WaitIdOptions, WaitOptions, getrlimit, setrlimit,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::error::{Error, IoContext, Result};

/// A path to the running executable. It works even after another file has replaced the executable.
pub const PROC_SELF_EXE: &str = "/proc/self/exe";

/// How long a file counts as in use when its owner cannot be checked, for example because the owner
/// is in another container.
const UNKNOWN_OWNER_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 60 * 60);

// These are the numbers of fields in `/proc/PID/stat`, counted from 1 as in proc(5).
const STAT_STATE_FIELD: usize = 3;
const STAT_PARENT_PID_FIELD: usize = 4;
const STAT_GROUP_FIELD: usize = 5;
const STAT_THREAD_COUNT_FIELD: usize = 20;
const STAT_START_TIME_FIELD: usize = 22;

const OWNER_WRITE_BIT: u32 = 0o200;

/// The number that a shell adds to a signal's number to get the exit code of a killed process.
const SIGNAL_EXIT_CODE_BASE: i32 = 128;

/// The identity of a process. It differs from that of any later process with the same pid, and it
/// stays the same across `exec`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    /// The inode of the pid namespace. Containers that share a folder each have their own pids.
    pid_namespace: u64,
    /// The pid within that namespace.
    pub pid: u32,
    /// The time at which the process started, in clock ticks since boot.
    start_time: u64,
}

/// Whether a process is running, as far as an observer can tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Liveness {
    Running,
    Exited,
    /// The process belongs to another pid namespace, which the observer cannot inspect.
    Unknown,
}

impl ProcessId {
    /// Returns the identity of this process.
    pub fn current() -> Result<Self> {
        Self::read("self", std::process::id())
    }

    /// Returns the identity of a child process that has not been reaped yet.
    pub fn from_child(child: &Child) -> Result<Self> {
        Self::read(child.id(), child.id())
    }

    /// Reads the identity of the process at `/proc/{proc_entry}`, which is in our pid namespace.
    fn read(proc_entry: impl fmt::Display, pid: u32) -> Result<Self> {
        let namespace_path = Path::new("/proc/self/ns/pid");
        let pid_namespace = fs::metadata(namespace_path).io_context("read", namespace_path)?.ino();
        let start_time = start_time(&proc_entry)
            .ok_or_else(|| Error::failed(format!("cannot read /proc/{proc_entry}/stat")))?;
        Ok(Self { pid_namespace, pid, start_time })
    }

    /// Parses the text that the `Display` implementation writes.
    fn parse(text: &str) -> Option<Self> {
        let (pid_namespace, rest) = text.split_once('-')?;
        let (pid, start_time) = rest.split_once('-')?;
        Some(Self {
            pid_namespace: pid_namespace.parse().ok()?,
            pid: pid.parse().ok()?,
            start_time: start_time.parse().ok()?,
        })
    }

    /// Returns whether the process that a file or folder is named after may still be using it.
    ///
    /// `self` is the current process. If it cannot check the owner, the age of `path` decides.
    pub fn owner_may_be_alive(&self, path: &Path) -> bool {
        let owner = path.file_stem().and_then(|name| Self::parse(name.to_str()?));
        match owner.map(|owner| owner.liveness(self)) {
            Some(Liveness::Running) => true,
            Some(Liveness::Unknown) | None => super::fs::age(path) < UNKNOWN_OWNER_TIMEOUT,
            Some(Liveness::Exited) => false,
        }
    }

    /// Returns whether the process is known to be running. This is always `false` for a process in
    /// another pid namespace.
    pub fn is_running(&self) -> bool {
        Self::current().is_ok_and(|current| self.liveness(&current) == Liveness::Running)
    }

    /// Sends `signal` to the process. Does nothing if the process has exited, even if another
    /// process has taken its pid.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let Some(pid) = i32::try_from(self.pid).ok().and_then(Pid::from_raw) else { return Ok(()) };
        if !self.is_running() {
            return Ok(());
        }
        match rustix::process::kill_process(pid, signal) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => Ok(()),
            Err(error) => {
                Err(Error::failed(format!("cannot signal process {}: {error}", self.pid))
                    .with_source(error))
            }
        }
    }

    /// Returns the state of this process as seen by `observer`, which is the current process.
    fn liveness(&self, observer: &Self) -> Liveness {
        if self.pid_namespace != observer.pid_namespace {
            return Liveness::Unknown;
        }
        if self == observer {
            return Liveness::Running;
        }
        let is_same_process = start_time(self.pid) == Some(self.start_time);
        if is_same_process && !is_zombie(self.pid) { Liveness::Running } else { Liveness::Exited }
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.pid_namespace, self.pid, self.start_time)
    }
}

/// Replaces this process with `command`, which then owns the terminal, the signals and the exit
/// code. Returns only if that fails.
pub fn exec(command: &mut Command) -> Error {
    restore_huge_pages();
    let error = command.exec();
    Error::failed(format!("cannot start {}: {error}", command.get_program().display()))
        .hint("reinstall it")
        .with_source(error)
}

/// Turns transparent huge pages back on. Our allocator turns them off, and an agent and all the
/// builds that it runs would otherwise inherit that setting.
pub fn restore_huge_pages() {
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// Keeps the current thread, and the threads that it starts, on one CPU core. Threads that only
/// run one after another then never wait for another core to wake up.
pub struct CpuPinGuard {
    /// The cores that the thread may use again once this value is dropped, or `None` if pinning
    /// failed.
    original_cpus: Option<CpuSet>,
}

impl CpuPinGuard {
    /// Pins the current thread to the core that it is running on. A failure is ignored.
    pub fn pin_to_current_cpu() -> Self {
        let Ok(original_cpus) = sched_getaffinity(None) else {
            return Self { original_cpus: None };
        };
        let mut current_cpu = CpuSet::new();
        current_cpu.set(sched_getcpu());
        let is_pinned = sched_setaffinity(None, &current_cpu).is_ok();
        Self { original_cpus: is_pinned.then_some(original_cpus) }
    }
}

impl Drop for CpuPinGuard {
    fn drop(&mut self) {
        if let Some(original_cpus) = &self.original_cpus {
            let _ = sched_setaffinity(None, original_cpus);
        }
    }
}

/// Returns the pids of this process's direct children.
pub fn child_pids() -> Vec<i32> {
    super::fs::list_dir(Path::new("/proc"))
        .into_iter()
        .filter_map(|path| path.file_name()?.to_str()?.parse().ok())
        .filter(|pid| stat_field(pid, STAT_PARENT_PID_FIELD) == Some(std::process::id()))
        .collect()
}

/// Returns the files to which the processes of our process group are writing. One of them has this
/// process's own output if that is redirected, or is piped through a program such as `tee`.
pub fn output_files_of_process_group() -> Vec<PathBuf> {
    let own_group = rustix::process::getpgrp().as_raw_pid();
    let mut files = Vec::new();
    for process_dir in super::fs::list_dir(Path::new("/proc")) {
        let name = process_dir.file_name().unwrap_or_default().to_string_lossy();
        if name.parse::<u32>().is_err() || stat_field(name, STAT_GROUP_FIELD) != Some(own_group) {
            continue;
        }
        for descriptor in super::fs::list_dir(&process_dir.join("fd")) {
            // The mode of a descriptor's link says how the file was opened.
            let mode = descriptor.symlink_metadata().map_or(0, |link| link.mode());
            if mode & OWNER_WRITE_BIT != 0 {
                files.extend(descriptor.read_link().ok().filter(|target| target.is_absolute()));
            }
        }
    }
    files
}

/// Returns the executables of all the processes that we are allowed to inspect.
pub fn running_executables() -> Vec<PathBuf> {
    super::fs::list_dir(Path::new("/proc"))
        .iter()
        .filter_map(|process_dir| process_dir.join("exe").read_link().ok())
        .collect()
}

/// Returns the kernel's id for the current boot. Pids and start times can repeat after a reboot, so
/// a [`ProcessId`] is unique only together with this id.
pub fn boot_id() -> Result<String> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    let text = fs::read_to_string(path).io_context("read", path)?;
    Ok(text.trim().to_owned())
}

/// Returns whether all the threads of a process have exited, but nobody has reaped it yet.
fn is_zombie(pid: u32) -> bool {
    stat_field(pid, STAT_STATE_FIELD) == Some('Z')
        && stat_field(pid, STAT_THREAD_COUNT_FIELD) == Some(1)
}

fn start_time(pid: impl fmt::Display) -> Option<u64> {
    stat_field(pid, STAT_START_TIME_FIELD)
}

/// Returns a field of `/proc/PID/stat`. The field must be the third or a later one.
fn stat_field<T: FromStr>(pid: impl fmt::Display, field_number: usize) -> Option<T> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&bytes);
    // The second field is the program's name in parentheses, which may contain any bytes. The
    // other fields are therefore counted from the name's end, where the state field starts.
    let (_, after_name) = stat.rsplit_once(") ")?;
    let field = after_name.split(' ').nth(field_number - STAT_STATE_FIELD)?;
    field.parse().ok()
}

/// Reaps the children that have exited, including adopted orphans, without blocking.
///
/// If `child` is among them, stops there and returns the exit code that a shell would report.
pub fn reap_children(child: Pid) -> Option<u8> {
    while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
        if pid == child {
            let signal_code =
                status.terminating_signal().map(|signal| SIGNAL_EXIT_CODE_BASE + signal);
            let exit_code = status.exit_status().or(signal_code)?;
            return Some(exit_code as u8);
        }
    }
    None
}

/// Detaches this process from its terminal, by making it the leader of a new session. Does nothing
/// if it already leads a process group.
pub fn detach_from_terminal() {
    let _ = rustix::process::setsid();
}

/// Has the kernel kill this process when the thread that started it exits.
pub fn die_with_parent() -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(())
}

/// Kills this process at once, without giving it a chance to clean up.
pub fn kill_self() {
    let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
}

/// Waits for `leader` to exit, and then sends SIGTERM to the rest of its process group. The caller
/// still has to reap `leader`.
pub fn terminate_group_after_exit(leader: &Child) {
    // `NOWAIT` leaves the leader unreaped, so no other process group can take its id before the
    // signal is sent.
    let group = Pid::from_child(leader);
    let _ = rustix::io::retry_on_intr(|| {
        rustix::process::waitid(WaitId::Pid(group), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
    });
    let _ = rustix::process::kill_process_group(group, Signal::TERM);
}

/// Raises this process's limit on open files as far as it is allowed to.
pub fn raise_open_file_limit() -> io::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_with_a_reused_pid_is_a_different_process() {
        let current = ProcessId::current().unwrap();

        let parsed = ProcessId::parse(&current.to_string()).unwrap();
        assert_eq!(parsed.liveness(&current), Liveness::Running);

        let with_same_pid = ProcessId { start_time: current.start_time + 1, ..current };
        assert_eq!(with_same_pid.liveness(&current), Liveness::Exited);

        let in_other_namespace = ProcessId { pid_namespace: 1, ..current };
        assert_eq!(in_other_namespace.liveness(&current), Liveness::Unknown);
    }
}
