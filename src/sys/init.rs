//! Acts as a minimal init process when this program is PID 1 in a container.
//!
//! The kernel makes PID 1 reap every orphan, and discards the signals for which PID 1 has no
//! handler. A wrapper (the command that launches an agent's CLI) loses its handlers when it calls
//! `exec` to become the agent. PID 1 therefore only reaps orphans and forwards signals, and runs
//! the real command as its child.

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

/// The `si_code` of a signal that the kernel sent, as it does for Ctrl-C on a terminal.
const SI_KERNEL: i32 = 0x80;

/// Returns whether this is the first process of its PID namespace.
pub fn is_pid_1() -> bool {
    os::getpid().is_init()
}

/// Runs this program again as a child, with `args` as its whole argv. Forwards signals and reaps
/// orphans until the child exits, and returns its exit code.
pub fn supervise(args: &[OsString]) -> Result<u8> {
    let program = Path::new(PROC_SELF_EXE);
    let handled_signals = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new(handled_signals).io_context("supervise", program)?;

    let mut command = Command::new(program);
    if let [argv0, other_args @ ..] = args {
        command.arg0(argv0).args(other_args);
    }
    let child = command.spawn().io_context("start", program)?;
    let child_pid = Pid::from_child(&child);

    for info in signals.forever() {
        // The child shares this terminal, so it has already received a signal that was typed there.
        let is_from_terminal =
            [SIGINT, SIGQUIT].contains(&info.si_signo) && info.si_code == SI_KERNEL;
        if let Some(signal) = Signal::from_named_raw(info.si_signo)
            && signal != Signal::CHILD
            && !is_from_terminal
        {
            let _ = os::kill_process(child_pid, signal);
        }
        if let Some(exit_code) = process::reap_children(child_pid) {
            return Ok(exit_code);
        }
    }
    // The stream of signals never ends, so this is not reached.
    Ok(1)
}
