//! Runs a program so that nothing it starts outlives us, even if we are killed.
//!
//! A parent-death signal reaches only the direct child, and a process group misses whatever starts
//! its own session. So this binary stands in between, as a subreaper: orphans become its children,
//! and it ends them all when the program exits, when we ask, or when we die.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{self as os, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::process;
use crate::error::{Error, IoContext, Result};

/// The argv[0] under which this binary is a guard.
pub const NAME: &str = "cyborgy-guard";

/// How long processes have to tidy up before they are killed.
const GRACE: Duration = Duration::from_millis(500);
const TRY_OUT_TIMEOUT: Duration = Duration::from_secs(30);

/// A command that runs `program` under a guard. The thread that spawns it has to outlive it.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(process::THIS_PROGRAM);
    command.arg0(NAME).arg(std::process::id().to_string()).arg(program);
    command
}

/// A guard that runs. Dropping it ends the program and all its descendants, and waits for that.
#[derive(Debug)]
pub struct Guarded(pub Child);

impl Drop for Guarded {
    fn drop(&mut self) {
        // Until we have waited for our child, no other process can have its pid.
        if let Ok(None) = self.0.try_wait() {
            let _ = os::kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

/// Runs a guarded command, and answers the start of its stdout or else why it failed. Dropping this future ends it.
pub async fn output(command: &mut Command, max_bytes: u64) -> Result<Vec<u8>, String> {
    let run = async {
        let memory =
            || rustix::fs::memfd_create(NAME, rustix::fs::MemfdFlags::CLOEXEC).map(File::from);
        let (stdout, stderr) = (memory()?, memory()?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let mut child = Guarded(command.spawn()?);
        let status = loop {
            match child.0.try_wait()? {
                Some(status) => break status,
                None if stdout.metadata()?.len() > max_bytes => break ExitStatus::default(),
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        };
        drop(child);
        let (mut file, mut said) = (if status.success() { stdout } else { stderr }, Vec::new());
        file.rewind()
            .and_then(|()| file.take(max_bytes).read_to_end(&mut said))
            .map(|_| (status, said))
    };
    match run.await.map_err(|error| error.to_string())? {
        (status, said) if status.success() => Ok(said),
        (status, said) => Err(describe_exit(status.code(), &String::from_utf8_lossy(&said))),
    }
}

/// Likewise, for a command that should succeed at once.
pub async fn try_out(command: &mut Command) -> Result<(), String> {
    let ended = tokio::time::timeout(TRY_OUT_TIMEOUT, output(command, 1 << 20)).await;
    ended.unwrap_or(Err("it hangs".to_owned())).map(drop)
}

/// Says why a program ended, with the line of its stderr that tells most.
pub fn describe_exit(code: Option<i32>, stderr: &str) -> String {
    let mut lines = stderr.lines().map(str::trim).filter(|line| !line.is_empty());
    let cause =
        lines.clone().find(|line| line.to_lowercase().contains("error")).or(lines.next_back());
    format!(
        "it exited with code {}{}",
        code.unwrap_or(-1),
        cause.map(|line| format!(": {line}")).unwrap_or_default()
    )
}

/// The guard's `main`, given its parent's pid and the command. It answers the program's exit code.
pub fn run(args: &[OsString]) -> Result<u8> {
    let [parent, program, args @ ..] = args else {
        return Err(Error::usage("Cyborgy starts this by itself"));
    };
    let program = Path::new(program);
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM]).cannot("guard", program)?;
    os::set_child_subreaper(Some(os::getpid())).cannot("guard", program)?;
    os::set_parent_process_death_signal(Some(Signal::TERM)).cannot("guard", program)?;
    if *parent != *Pid::as_raw(os::getppid()).to_string() {
        return Ok(1);
    }
    // In a session of its own, the program can use no terminal but one that it was given.
    if os::setsid().is_ok() {
        let _ = os::ioctl_tiocsctty(std::io::stdin());
    }

    process::restore_huge_pages();
    let mut child = Command::new(program).args(args).spawn().cannot("start", program)?;
    let mut status = None;
    for signal in signals.forever() {
        status = child.try_wait().ok().flatten();
        if status.is_some() || signal != SIGCHLD {
            break;
        }
    }
    end_descendants();
    Ok(status
        .and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)))
        .unwrap_or(143) as u8)
}

/// Signals only our own children, whose pids cannot be reused. Their children become ours in turn.
fn end_descendants() {
    let start = Instant::now();
    let mut asked = Vec::new();
    loop {
        match os::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => continue,
            Ok(None) => {}
            Err(_) => return,
        }
        for child in process::children().into_iter().filter_map(Pid::from_raw) {
            if start.elapsed() > GRACE {
                // What became another user's is beyond our reach, and waiting would never end.
                if os::kill_process(child, Signal::KILL).is_err() && start.elapsed() > 4 * GRACE {
                    return;
                }
            } else if !asked.contains(&child) {
                let _ = os::kill_process(child, Signal::TERM);
                asked.push(child);
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
