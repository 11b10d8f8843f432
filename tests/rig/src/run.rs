//! Runs a command to its end, under a deadline.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use wait_timeout::ChildExt;

/// Only there to turn a hang into a failure.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(180);

/// Whether `condition` comes to hold.
pub fn eventually(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < HANG_TIMEOUT / 2 {
        if condition() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    false
}

pub trait RunExt {
    fn run_with_input(&mut self, input: &[u8]) -> RunOutput;

    fn run(&mut self) -> RunOutput {
        self.run_with_input(b"")
    }
}

impl RunExt for Command {
    fn run_with_input(&mut self, input: &[u8]) -> RunOutput {
        let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
        self.stdin(stdin).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());

        let program = self.get_program().to_owned();
        let mut child =
            self.spawn().unwrap_or_else(|error| panic!("cannot start {program:?}: {error}"));
        let in_time = child.wait_timeout(HANG_TIMEOUT).unwrap().is_some();
        child.kill().unwrap();
        let ran =
            RunOutput { status: child.wait().unwrap(), stdout: text(stdout), stderr: text(stderr) };
        assert!(in_time, "{program:?} hung:\n{ran}");
        ran
    }
}

fn text(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[derive(Debug)]
pub struct RunOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl RunOutput {
    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }

    /// Asserts the exit code, and that stderr holds `message`.
    #[track_caller]
    pub fn assert_failure(self, code: i32, message: &str) -> Self {
        assert!(
            self.status.code() == Some(code) && self.stderr.contains(message),
            "wanted exit {code} and {message:?}:\n{self}"
        );
        self
    }

    /// The arguments that the stand-in agent was given.
    pub fn agent_args(&self) -> Vec<&str> {
        let mut fields: Vec<_> = self.stdout.split('\0').skip(1).collect();
        fields.pop();
        fields
    }

    /// What follows `prefix` in the last of those arguments that starts with it.
    #[track_caller]
    pub fn agent_arg(&self, prefix: &str) -> &str {
        let found = self.agent_args().into_iter().rev().find_map(|arg| arg.strip_prefix(prefix));
        found.unwrap_or_else(|| panic!("no argument starts with {prefix}:\n{self}"))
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
