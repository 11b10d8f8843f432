//! Asks an agent's program a question: briefly, under a deadline, and leaving no process behind.
//!
//! Probes block, and each runs on a thread of its own.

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

#[derive(Debug, Clone)]
pub struct Probe<'a> {
    pub env: &'a Env,
    pub program: PathBuf,
    /// A folder of our own, so that no project's hooks or servers start and none is written to.
    pub working_dir: PathBuf,
    pub deadline: Instant,
}

impl Probe<'_> {
    /// What the program prints, on stdout, if it succeeds.
    pub fn output(&self, args: &[&str]) -> Result<String> {
        self.spawn_piped(args, Framing::Lines)?.wait_with_output().map(|(stdout, _)| stdout)
    }

    pub fn version(&self) -> Result<String> {
        let (stdout, stderr) =
            self.spawn_piped(&["--version"], Framing::Lines)?.wait_with_output()?;
        let line = stdout
            .lines()
            .chain(stderr.lines())
            .find(|line| line.contains(|c: char| c.is_ascii_digit()));
        line.map(|line| line.trim().to_owned()).ok_or_else(garbled)
    }

    pub fn output_json(&self, args: &[&str]) -> Result<Value> {
        serde_json::from_str(&self.output(args)?).map_err(|_| garbled())
    }

    pub fn spawn_piped(&self, args: &[&str], framing: Framing) -> Result<PipeProbe> {
        PipeProbe::spawn(self.command(args), framing, self.deadline)
    }

    pub fn spawn_terminal(&self, args: &[&str]) -> Result<TerminalProbe> {
        self.spawn_terminal_with_env(&[], args)
    }

    pub fn spawn_terminal_with_env(
        &self,
        variables: &[(&str, &str)],
        args: &[&str],
    ) -> Result<TerminalProbe> {
        let mut command = self.command(args);
        command.envs(variables.iter().copied());
        TerminalProbe::spawn(command, self.deadline)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = guard::command(&self.program);
        command.env_clear().envs(self.env.vars());
        // A probe must not open a browser to sign in.
        command.args(args).current_dir(&self.working_dir).envs([
            ("NO_COLOR", "1"),
            ("NO_BROWSER", "true"),
            ("BROWSER", "false"),
        ]);
        command
    }
}

/// The items of a JSON array; of anything else, none.
pub fn array_items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn garbled() -> Error {
    Error::failed("its answer could not be read")
}

/// What a reader yields, taken on another thread so that waiting for it can time out.
struct Stream {
    chunks: Receiver<Vec<u8>>,
    deadline: Instant,
}

enum Next {
    Chunk(Vec<u8>),
    Quiet,
    End,
}

impl Stream {
    fn new(mut reader: impl Read + Send + 'static, deadline: Instant) -> Self {
        let (sender, chunks) = mpsc::sync_channel(4);
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            // A terminal reports its end as an error.
            while let Ok(length @ 1..) = reader.read(&mut buffer)
                && sender.send(buffer[..length].to_vec()).is_ok()
            {}
        });
        Self { chunks, deadline }
    }

    fn next(&self, patience: Duration) -> Result<Next> {
        let left = self.deadline.checked_duration_since(Instant::now());
        let left = left.ok_or_else(|| Error::failed("it did not answer in time"))?;
        Ok(match self.chunks.recv_timeout(patience.min(left)) {
            Ok(chunk) => Next::Chunk(chunk),
            Err(RecvTimeoutError::Timeout) => Next::Quiet,
            Err(RecvTimeoutError::Disconnected) => Next::End,
        })
    }
}
