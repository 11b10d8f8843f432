//! What this program has to do as the first process of a container.
//!
//! The kernel gives that process every orphan to reap, and drops the signals that it does not
//! handle. A wrapper could handle none after its `exec`. So the first process does only this job,
//! and runs the real one as its child.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{self as os, Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::process::{self, PROC_SELF_EXE};
use crate::error::{IoContext, Result};

/// The `si_code` of a signal that the kernel sent, as it does for a key on the terminal.
const SI_KERNEL: i32 = 0x80;

pub fn is_pid_1() -> bool {
    os::getpid().is_init()
}

/// Runs this program with `args`, and answers its exit code.
pub fn supervise(args: &[OsString]) -> Result<u8> {
    let program = Path::new(PROC_SELF_EXE);
    let caught = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new(caught).io_context("supervise", program)?;
    let mut command = Command::new(program);
    if let [name, args @ ..] = args {
        command.arg0(name).args(args);
    }
    let child = Pid::from_child(&command.spawn().io_context("start", program)?);

    for caught in signals.forever() {
        // The child shares our terminal, and has had its Ctrl-C already.
        let is_typed = [SIGINT, SIGQUIT].contains(&caught.si_signo) && caught.si_code == SI_KERNEL;
        if let Some(signal) = Signal::from_named_raw(caught.si_signo)
            .filter(|signal| *signal != Signal::CHILD && !is_typed)
        {
            let _ = os::kill_process(child, signal);
        }
        if let Some(code) = process::reap_children(child) {
            return Ok(code);
        }
    }
    Ok(1)
}
