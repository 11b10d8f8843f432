//! Runs one of Cyborgy's own commands in a folder, as the user would in a terminal.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tokio::time::Instant;

use super::context::WorkerContext;
use crate::error::{Error, IoContext, Result};
use crate::model::{limits, text};
use crate::sys::fs;

/// The time between two looks at whether the command has got under way, or has exited.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a command is waited for. The server ends the page's request a minute later.
const TIMEOUT: Duration = Duration::from_secs(240);
/// The size to which the messages of a command are cut.
const MAX_MESSAGE_BYTES: usize = 4000;

/// A command that is ready for its arguments.
pub struct OwnCommand {
    pub command: Command,
    // Unlike a pipe, a file never blocks a run that outlives this worker.
    stdout: File,
    stderr: File,
}

/// What a command that has succeeded has printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl OwnCommand {
    /// Prepares to run the entry point `program` in `dir`. Other users can read a command line, so
    /// what the user has written belongs in `stdin`.
    pub fn new(worker: &WorkerContext, dir: &Path, program: &str, stdin: &str) -> Result<Self> {
        let env = worker.app_for(dir).env.with_cwd(dir);
        let stdout = temp_file_with("")?;
        let stderr = temp_file_with("")?;
        let mut command = Command::new(env.executable()?);
        command.env_clear().envs(env.vars()).current_dir(dir).process_group(0);
        command.envs(worker.credential_vars.iter().cloned());
        command.args(["run-as", program]).stdin(temp_file_with(stdin)?);
        command.stdout(stdout.try_clone().io_context("write", dir)?);
        command.stderr(stderr.try_clone().io_context("write", dir)?);
        Ok(Self { command, stdout, stderr })
    }

    /// Runs the command to its end. If it fails, its messages are the error.
    pub async fn run(self) -> Result<Printed> {
        self.run_until(async || false).await
    }

    /// Starts a run, and leaves it to itself once `has_begun` is true. Returns what the user should know.
    pub async fn start_run(self, has_begun: impl AsyncFn() -> bool) -> Result<Vec<String>> {
        let messages = self.run_until(has_begun).await?.stderr;
        Ok(Vec::from_iter(Some(messages).filter(|messages| !messages.is_empty())))
    }

    async fn run_until(mut self, has_begun: impl AsyncFn() -> bool) -> Result<Printed> {
        let program = Path::new("Cyborgy");
        let mut child = self.command.spawn().io_context("start", program)?;
        let deadline = Instant::now() + TIMEOUT;
        let notice = loop {
            let exit_status = child.try_wait().io_context("wait for", program)?;
            if has_begun().await {
                break "";
            }
            match exit_status {
                Some(status) if status.success() => {
                    let stdout = read_output(self.stdout)?;
                    return Ok(Printed { stdout, stderr: read_output(self.stderr)? });
                }
                Some(_) => return Err(Error::conflict(read_output(self.stderr)?)),
                None if Instant::now() > deadline => {
                    break "The worker is still at it, and has reported nothing yet. Do not start it again.";
                }
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        };
        std::thread::spawn(move || child.wait());
        Ok(Printed { stdout: String::new(), stderr: notice.to_owned() })
    }
}

/// Returns a file with no name that holds `content`, to be read from its start.
fn temp_file_with(content: &str) -> Result<File> {
    let create = || {
        let mut file = tempfile::tempfile()?;
        file.write_all(content.as_bytes())?;
        file.rewind().map(|()| file)
    };
    create().io_context("write", Path::new("a temporary file"))
}

fn read_output(mut file: File) -> Result<String> {
    let name = Path::new("the output of a command");
    file.rewind().io_context("read", name)?;
    let bytes = fs::read_limited(file, name, limits::AGENT_OUTPUT_BYTES)?;
    let output = String::from_utf8_lossy(&bytes);
    Ok(text::truncate_middle(output.trim().trim_start_matches("error: "), MAX_MESSAGE_BYTES))
}
