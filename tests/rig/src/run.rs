//! Runs commands to completion and waits for conditions, both with a timeout.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use wait_timeout::ChildExt;

/// The longest time to wait for a process. Its only purpose is to turn a hang into a test failure.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(180);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls `condition` until it is true, and returns whether that happened. Gives up after half of
/// `HANG_TIMEOUT`.
pub fn eventually(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < HANG_TIMEOUT / 2 {
        if condition() {
            return true;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    false
}

/// Kills a child process and waits for it to exit. Errors are ignored, so `drop` can call this.
pub(crate) fn kill_and_reap(process: &mut Child) {
    if process.kill().is_ok() {
        let _ = process.wait();
    }
}

/// An extension to [`Command`] that runs it to completion and captures its output.
pub trait RunExt {
    /// Runs the command with `input` as its stdin. Kills it and panics if it hangs.
    fn run_with_input(&mut self, input: &[u8]) -> RunOutput;

    /// Runs the command with an empty stdin. Kills it and panics if it hangs.
    fn run(&mut self) -> RunOutput {
        self.run_with_input(b"")
    }
}

impl RunExt for Command {
    fn run_with_input(&mut self, input: &[u8]) -> RunOutput {
        // Unlike pipes, files do not have to be written or drained while the command runs.
        let mut stdin = tempfile::tempfile().unwrap();
        let stdout = tempfile::tempfile().unwrap();
        let stderr = tempfile::tempfile().unwrap();
        stdin.write_all(input).unwrap();
        stdin.rewind().unwrap();
        self.stdin(stdin).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());

        let program = self.get_program().to_owned();
        let mut child =
            self.spawn().unwrap_or_else(|error| panic!("cannot start {program:?}: {error}"));
        let has_exited = child.wait_timeout(HANG_TIMEOUT).unwrap().is_some();
        // This does nothing if the child has already exited.
        child.kill().unwrap();

        let output = RunOutput {
            status: child.wait().unwrap(),
            stdout: read_from_start(stdout),
            stderr: read_from_start(stderr),
        };
        assert!(has_exited, "{program:?} hung:\n{output}");
        output
    }
}

/// Returns the whole contents of `file`, with invalid UTF-8 replaced.
fn read_from_start(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The exit status and the output of a command that has finished.
#[derive(Debug)]
pub struct RunOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl RunOutput {
    /// Asserts that the command exited with code 0.
    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }

    /// Asserts that the command exited with `code`, and that its stderr contains `message`.
    #[track_caller]
    pub fn assert_failure(self, code: i32, message: &str) -> Self {
        assert!(
            self.status.code() == Some(code) && self.stderr.contains(message),
            "wanted exit {code} and {message:?}:\n{self}"
        );
        self
    }

    /// Returns the arguments that the stand-in agent (`tests/rig/stand-in`) was started with.
    pub fn agent_args(&self) -> Vec<&str> {
        // The stand-in prints its pid and then each argument, and ends each with a NUL. The first
        // field and whatever follows the last NUL are therefore not arguments.
        let mut args: Vec<_> = self.stdout.split('\0').skip(1).collect();
        args.pop();
        args
    }

    /// Finds the stand-in agent's last argument that starts with `prefix`, and returns the rest of
    /// that argument.
    #[track_caller]
    pub fn agent_arg(&self, prefix: &str) -> &str {
        let value = self.agent_args().into_iter().rev().find_map(|arg| arg.strip_prefix(prefix));
        value.unwrap_or_else(|| panic!("no argument starts with {prefix}:\n{self}"))
    }
}

impl fmt::Display for RunOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            if !text.is_empty() {
                write!(f, "--- {name}\n{text}")?;
            }
        }
        Ok(())
    }
}
