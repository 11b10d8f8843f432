//! Implements the guard process, which starts a program and terminates all of its descendants.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{self as os, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{END_OF_POLICY, confinement};
use crate::error::{Error, IoContext, Result};
use crate::sys::access_policy::AccessPolicy;
use crate::sys::process;

/// The time that processes get to clean up after SIGTERM, before they are sent SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// The time after which the guard stops waiting for a process that it lacks permission to kill.
const GIVE_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// The time between two checks for remaining children.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The exit code that a shell reports for a process that was ended by SIGTERM.
const SIGTERM_EXIT_CODE: u8 = 143;

/// The guard's command line, which is `PARENT_PID [POLICY…] -- PROGRAM [ARGS…]`.
struct GuardArgs<'a> {
    expected_parent_pid: &'a OsString,
    policy: Option<AccessPolicy>,
    program: &'a Path,
    program_args: &'a [OsString],
}

impl<'a> GuardArgs<'a> {
    fn parse(args: &'a [OsString]) -> Option<Self> {
        let (expected_parent_pid, args) = args.split_first()?;
        let (policy_args, args) = args.split_at(args.iter().position(|arg| arg == END_OF_POLICY)?);
        let [_end_of_policy, program, program_args @ ..] = args else { return None };
        let policy = match policy_args {
            [] => None,
            _ => Some(AccessPolicy::from_args(policy_args)?),
        };
        Some(Self { expected_parent_pid, policy, program: program.as_ref(), program_args })
    }
}

/// Runs the guard, and returns the program's exit code.
pub fn run(args: &[OsString]) -> Result<u8> {
    let Some(args) = GuardArgs::parse(args) else {
        return Err(Error::usage("the guard process is only meant to be started by Cyborgy"));
    };
    let GuardArgs { expected_parent_pid, policy, program, program_args } = args;
    let mut signals =
        Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM]).io_context("guard", program)?;
    os::set_child_subreaper(Some(os::getpid())).io_context("guard", program)?;
    os::set_parent_process_death_signal(Some(Signal::TERM)).io_context("guard", program)?;
    // If the parent died before the death signal was set up, that signal will never arrive.
    let parent_pid = Pid::as_raw(os::getppid()).to_string();
    if *expected_parent_pid != *parent_pid {
        return Ok(1);
    }
    // In a new session, the program has no controlling terminal unless it was given one as stdin.
    if os::setsid().is_ok() {
        let _ = os::ioctl_tiocsctty(std::io::stdin());
    }

    process::restore_huge_pages();
    let mut command = Command::new(program);
    command.args(program_args);
    let spawned = match &policy {
        Some(policy) => confinement::spawn(&mut command, policy),
        None => command.spawn(),
    };
    let child = spawned.io_context("start", program)?;
    let child_pid = Pid::from_child(&child);

    // Wait until the program exits, or until any signal other than SIGCHLD asks the guard to stop.
    let mut exit_code = None;
    for signal in signals.forever() {
        exit_code = process::reap_children(child_pid);
        if exit_code.is_some() || signal != SIGCHLD {
            break;
        }
    }
    terminate_descendants();
    Ok(exit_code.unwrap_or(SIGTERM_EXIT_CODE))
}

/// Terminates and reaps all descendants: with SIGTERM first, and with SIGKILL after the grace
/// period.
///
/// Only direct children are signalled, because their pids cannot be reused before they are reaped.
/// When a child dies, its own children become the guard's and are signalled in a later round.
fn terminate_descendants() {
    let start = Instant::now();
    let mut sent_sigterm = Vec::new();
    loop {
        match os::wait(WaitOptions::NOHANG) {
            // A child was reaped, and there may be more to reap.
            Ok(Some(_)) => continue,
            // The remaining children are still running.
            Ok(None) => {}
            // No children are left.
            Err(_) => return,
        }
        for child in process::child_pids().into_iter().filter_map(Pid::from_raw) {
            if start.elapsed() > GRACE_PERIOD {
                // A process that switched to another user cannot be killed, and waiting for it
                // might never end.
                let is_unkillable = os::kill_process(child, Signal::KILL).is_err();
                if is_unkillable && start.elapsed() > GIVE_UP_TIMEOUT {
                    return;
                }
            } else if !sent_sigterm.contains(&child) {
                let _ = os::kill_process(child, Signal::TERM);
                sent_sigterm.push(child);
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
