//! The guard's own process.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{self as os, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::error::{Error, IoContext, Result};
use crate::sys::process;

/// How long processes have to tidy up before they are killed.
const GRACE: Duration = Duration::from_millis(500);

/// The guard's `main`, given its parent's pid and the command. It answers the program's exit code.
pub fn run(args: &[OsString]) -> Result<u8> {
    let [parent, program, args @ ..] = args else {
        return Err(Error::usage("Cyborgy starts this by itself"));
    };
    let program = Path::new(program);
    let mut signals =
        Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM]).io_context("guard", program)?;
    os::set_child_subreaper(Some(os::getpid())).io_context("guard", program)?;
    os::set_parent_process_death_signal(Some(Signal::TERM)).io_context("guard", program)?;
    if *parent != *Pid::as_raw(os::getppid()).to_string() {
        return Ok(1);
    }
    // In a session of its own, the program can use no terminal but one that it was given.
    if os::setsid().is_ok() {
        let _ = os::ioctl_tiocsctty(std::io::stdin());
    }

    process::restore_huge_pages();
    let child =
        Pid::from_child(&Command::new(program).args(args).spawn().io_context("start", program)?);
    let mut code = None;
    for signal in signals.forever() {
        code = process::reap_children(child);
        if code.is_some() || signal != SIGCHLD {
            break;
        }
    }
    end_descendants();
    Ok(code.unwrap_or(143))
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
        for child in process::child_pids().into_iter().filter_map(Pid::from_raw) {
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
