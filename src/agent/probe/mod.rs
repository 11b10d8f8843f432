//! Runs an agent's program briefly to query it, under a deadline and leaving no process behind.
//!
//! Probes make blocking calls, so each one runs on a thread of its own.

mod pipe;
mod terminal;

use std::io::Read;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde_json::Value;

pub use self::pipe::{Framing, PipeProbe};
pub use self::terminal::{TerminalProbe, shows_prompt};
use crate::error::{Error, Result};
use crate::sys::env::Env;
use crate::sys::guard;

/// The largest chunk of output that is read at once.
const MAX_CHUNK_BYTES: usize = 64 << 10;
/// The number of chunks that the reader thread may queue before it has to wait.
const MAX_QUEUED_CHUNKS: usize = 4;

/// A program to query, together with the environment and the deadline that it runs under.
#[derive(Debug, Clone)]
pub struct Probe<'a> {
    /// The environment that the program inherits.
    pub env: &'a Env,
    /// The path of the program.
    pub program: PathBuf,
    /// The folder that the program runs in. It belongs to Cyborgy, so that the program neither
    /// starts a project's hooks or servers nor writes to a project.
    pub working_dir: PathBuf,
    /// The time after which waiting for the program's output fails.
    pub deadline: Instant,
}

impl Probe<'_> {
    /// Runs the program to completion and returns its stdout. Fails if the program fails.
    pub fn output(&self, args: &[&str]) -> Result<String> {
        let process = self.spawn_piped(args, Framing::Lines)?;
        let (stdout, _stderr) = process.wait_with_output()?;
        Ok(stdout)
    }

    /// Runs the program with `--version` and returns the first line that contains a digit, looking
    /// at stdout before stderr.
    pub fn version(&self) -> Result<String> {
        let process = self.spawn_piped(&["--version"], Framing::Lines)?;
        let (stdout, stderr) = process.wait_with_output()?;
        let mut lines = stdout.lines().chain(stderr.lines());
        let version = lines
            .find(|line| line.contains(|c: char| c.is_ascii_digit()))
            .ok_or_else(unreadable_output_error)?;
        Ok(version.trim().to_owned())
    }

    /// Runs the program to completion and parses its stdout as JSON.
    pub fn output_json(&self, args: &[&str]) -> Result<Value> {
        let stdout = self.output(args)?;
        serde_json::from_str(&stdout).map_err(|_| unreadable_output_error())
    }

    /// Spawns the program with pipes for its stdin and stdout.
    pub fn spawn_piped(&self, args: &[&str], framing: Framing) -> Result<PipeProbe> {
        PipeProbe::spawn(self.command(args), framing, self.deadline)
    }

    /// Spawns the program on a pseudo-terminal.
    pub fn spawn_terminal(&self, args: &[&str]) -> Result<TerminalProbe> {
        self.spawn_terminal_with_env(&[], args)
    }

    /// Spawns the program on a pseudo-terminal, with additional environment variables.
    pub fn spawn_terminal_with_env(
        &self,
        env_vars: &[(&str, &str)],
        args: &[&str],
    ) -> Result<TerminalProbe> {
        let mut command = self.command(args);
        command.envs(env_vars.iter().copied());
        TerminalProbe::spawn(command, self.deadline)
    }

    /// Builds the command that runs the program under a guard, which is a supervising process that
    /// kills the program and all of its descendants when the probe ends.
    fn command(&self, args: &[&str]) -> Command {
        let mut command = guard::command(&self.program);
        command.args(args).current_dir(&self.working_dir);
        command.env_clear().envs(self.env.vars());
        command.env("NO_COLOR", "1");
        // A probe must not open a browser to sign in.
        command.env("NO_BROWSER", "true").env("BROWSER", "false");
        command
    }
}

/// Iterates over the items of a JSON array. Any other value yields nothing.
pub fn array_items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn unreadable_output_error() -> Error {
    Error::failed("its output could not be parsed")
}

/// A program's output, which a background thread reads so that waiting for it can time out.
struct OutputReader {
    chunks: Receiver<Vec<u8>>,
    deadline: Instant,
}

/// The result of waiting for a program's output.
enum ReadOutcome {
    /// The program wrote these bytes.
    Chunk(Vec<u8>),
    /// The program wrote nothing before the wait timed out.
    TimedOut,
    /// The output has ended.
    Eof,
}

impl OutputReader {
    /// Spawns the thread that reads `source` until it ends or the reader is dropped.
    fn spawn(mut source: impl Read + Send + 'static, deadline: Instant) -> Self {
        let (sender, chunks) = mpsc::sync_channel(MAX_QUEUED_CHUNKS);
        std::thread::spawn(move || {
            let mut buffer = vec![0; MAX_CHUNK_BYTES];
            // A pseudo-terminal reports its end as an error, so an error counts as the end too.
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                if sender.send(buffer[..length].to_vec()).is_err() {
                    break;
                }
            }
        });
        Self { chunks, deadline }
    }

    /// Waits for the next chunk for up to `timeout`, and never past the deadline. Fails if the
    /// deadline has already passed.
    fn read_chunk(&self, timeout: Duration) -> Result<ReadOutcome> {
        let Some(time_left) = self.deadline.checked_duration_since(Instant::now()) else {
            return Err(Error::failed("it did not respond in time"));
        };
        match self.chunks.recv_timeout(timeout.min(time_left)) {
            Ok(chunk) => Ok(ReadOutcome::Chunk(chunk)),
            Err(RecvTimeoutError::Timeout) => Ok(ReadOutcome::TimedOut),
            Err(RecvTimeoutError::Disconnected) => Ok(ReadOutcome::Eof),
        }
    }
}
