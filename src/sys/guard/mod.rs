//! Runs a program so that nothing it starts outlives this process, even if this process is killed.
//!
//! A parent-death signal reaches only the direct child, and a process group misses any descendant
//! that starts its own session. A second copy of this binary, the guard, therefore runs between
//! this process and the program. The guard is a subreaper, so orphaned descendants become its
//! children. The guard terminates them all when the program exits, when this process sends it
//! SIGTERM, or when this process dies. It also puts the program into the sandbox, if there is one.

mod confinement;
mod subreaper;

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{self as os, Pid, Signal};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

pub use self::confinement::landlock_abi;
pub use self::subreaper::run;
use super::access_policy::AccessPolicy;
use super::env::Env;
use super::process;

/// The `argv[0]` that makes this binary run as a guard.
pub const ARGV0: &str = "cyborgy-guard";

/// The argument that ends the guard's own arguments. The program follows it.
const END_OF_POLICY: &str = "--";

/// The number of bytes at the end of stderr that are kept to explain why a program exited.
const MAX_STDERR_TAIL_BYTES: usize = 1 << 16;
const READ_BUFFER_BYTES: usize = 4096;
const SMOKE_TEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SMOKE_TEST_OUTPUT_BYTES: u64 = 1 << 20;

/// Returns a command that runs `program` under a guard.
///
/// The spawning thread has to outlive the guard, because Linux sends the parent-death
/// signal when that thread exits.
pub fn command(program: &Path) -> Command {
    command_with_policy(None, program)
}

/// Returns a command like [`command`], whose program is confined if `env` has an access policy.
pub fn command_in(env: &Env, program: &Path) -> Command {
    command_with_policy(env.access_policy.as_ref(), program)
}

fn command_with_policy(policy: Option<&AccessPolicy>, program: &Path) -> Command {
    let mut command = Command::new(process::PROC_SELF_EXE);
    command.arg0(ARGV0).arg(std::process::id().to_string());
    command.args(policy.map(AccessPolicy::to_args).unwrap_or_default());
    command.arg(END_OF_POLICY).arg(program);
    command
}

/// A running guard. Dropping it terminates the program and all its descendants, and blocks until
/// they have exited.
#[derive(Debug)]
pub struct GuardedChild(pub Child);

impl GuardedChild {
    /// Spawns a thread that drains stderr and returns its tail. Returns `None` if stderr is not
    /// piped.
    fn spawn_stderr_reader(&mut self) -> Option<JoinHandle<String>> {
        let stderr = self.0.stderr.take()?;
        Some(std::thread::spawn(|| read_tail(stderr)))
    }
}

impl Drop for GuardedChild {
    fn drop(&mut self) {
        // The signal cannot hit another process, because a child's pid is not reused until the
        // child has been reaped.
        if let Ok(None) = self.0.try_wait() {
            let _ = os::kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

/// A running guard whose program communicates over pipes.
///
/// The guard keeps the pipes open until every descendant is gone, so the end of stdout means that
/// all of them have exited. A descendant that inherited a pipe cannot block the reader forever,
/// because the guard terminates it when the program exits.
pub struct PipedChild {
    guard: GuardedChild,
    stderr_reader: Option<JoinHandle<String>>,
}

impl PipedChild {
    /// Spawns a guarded command, and returns the child with the pipes to its stdin and stdout.
    pub fn spawn(mut command: Command) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut guard = GuardedChild(command.spawn()?);
        let stdin = guard.0.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let stdout = guard.0.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let stderr_reader = guard.spawn_stderr_reader();
        Ok((Self { guard, stderr_reader }, stdin, stdout))
    }

    /// Waits for the program to exit, and returns its exit code and the tail of its stderr. This
    /// blocks, so call it only after stdout has ended.
    pub fn wait(&mut self) -> (Option<i32>, String) {
        let exit_code = self.guard.0.wait().ok().and_then(|status| status.code());
        let stderr = join_stderr_reader(self.stderr_reader.take());
        (exit_code, stderr)
    }
}

/// Reads `stderr` to its end, and returns the last [`MAX_STDERR_TAIL_BYTES`] of it.
fn read_tail(mut stderr: impl Read) -> String {
    let mut tail = VecDeque::new();
    let mut buffer = [0; READ_BUFFER_BYTES];
    while let Ok(length) = stderr.read(&mut buffer)
        && length > 0
    {
        tail.extend(&buffer[..length]);
        let excess = tail.len().saturating_sub(MAX_STDERR_TAIL_BYTES);
        tail.drain(..excess);
    }
    String::from_utf8_lossy(tail.make_contiguous()).into_owned()
}

/// Waits for the thread that reads stderr, and returns its text. Without one, the text is empty.
fn join_stderr_reader(reader: Option<JoinHandle<String>>) -> String {
    reader.and_then(|reader| reader.join().ok()).unwrap_or_default()
}

/// Runs a guarded command, and returns up to `max_bytes` of its stdout, or else why it failed.
///
/// A program that prints more than `max_bytes` may be terminated early, which counts as success.
/// Dropping the future terminates the program too.
pub async fn output(command: &mut Command, max_bytes: u64) -> Result<Vec<u8>, String> {
    capture_stdout(command, max_bytes).await.map_err(|error| error.to_string())
}

async fn capture_stdout(command: &mut Command, max_bytes: u64) -> io::Result<Vec<u8>> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut guard = GuardedChild(command.spawn()?);
    let stderr_reader = guard.spawn_stderr_reader();
    let stdout_pipe = guard.0.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let stdout_pipe = pipe::Receiver::from_owned_fd(stdout_pipe.into())?;

    // One byte more than the limit shows that there is more output than is wanted.
    let mut stdout = Vec::new();
    stdout_pipe.take(max_bytes.saturating_add(1)).read_to_end(&mut stdout).await?;
    if stdout.len() as u64 > max_bytes {
        stdout.pop();
        return Ok(stdout);
    }
    // The guard holds the pipe until it exits, so this does not block for long.
    let status = guard.0.wait()?;
    if !status.success() {
        let stderr = join_stderr_reader(stderr_reader);
        return Err(io::Error::other(describe_exit(status.code(), &stderr)));
    }
    Ok(stdout)
}

/// Runs a guarded command that should succeed quickly. If it fails or times out, returns why.
pub async fn run_health_check(command: &mut Command) -> Result<(), String> {
    let run = output(command, MAX_SMOKE_TEST_OUTPUT_BYTES);
    match tokio::time::timeout(SMOKE_TEST_TIMEOUT, run).await {
        Ok(Ok(_stdout)) => Ok(()),
        Ok(Err(cause)) => Err(cause),
        Err(_timed_out) => Err("it hangs".to_owned()),
    }
}

/// Describes how a program exited, and quotes the most informative line of its `stderr`: the first
/// line that looks like an error, or else the last line.
pub fn describe_exit(code: Option<i32>, stderr: &str) -> String {
    let summary = match code {
        Some(code) => format!("it exited with code {code}"),
        None => "it was killed".to_owned(),
    };
    let mut lines = stderr.lines().map(str::trim).filter(|line| !line.is_empty());
    let first_error_line = lines
        .clone()
        .find(|line| line.to_lowercase().contains("error") || line.starts_with("fatal:"));
    let last_line = lines.next_back();
    match first_error_line.or(last_line) {
        Some(cause) => format!("{summary}: {cause}"),
        None => summary,
    }
}
