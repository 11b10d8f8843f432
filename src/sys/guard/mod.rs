//! Runs a program so that nothing it starts outlives us, even if we are killed.
//!
//! A parent-death signal reaches only the direct child, and a process group misses whatever starts
//! its own session. So this binary stands in between, as a subreaper: orphans become its children,
//! and it ends them all when the program exits, when we ask, or when we die.

mod subreaper;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{self as os, Pid, Signal};

pub use self::subreaper::run;
use super::process;

/// The argv[0] under which this binary is a guard.
pub const ARGV0: &str = "cyborgy-guard";

/// How much of the end of stderr is kept, to say why a program exited.
const STDERR_BYTES: usize = 1 << 16;
const TRY_OUT_TIMEOUT: Duration = Duration::from_secs(30);

/// A command that runs `program` under a guard. The thread that spawns it has to outlive it.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(process::PROC_SELF_EXE);
    command.arg0(ARGV0).arg(std::process::id().to_string()).arg(program);
    command
}

/// A guard that runs. Dropping it ends the program and all its descendants, and waits for that.
#[derive(Debug)]
pub struct GuardedChild(pub Child);

impl Drop for GuardedChild {
    fn drop(&mut self) {
        // Until we have waited for our child, no other process can have its pid.
        if let Ok(None) = self.0.try_wait() {
            let _ = os::kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

/// A guard whose program we talk to. It holds the pipes until every descendant is gone, so their end
/// is the end of them all: a child that keeps one open cannot hold us up.
pub struct PipedChild {
    process: GuardedChild,
    stderr: Option<JoinHandle<String>>,
}

impl PipedChild {
    pub fn spawn(mut command: Command) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = GuardedChild(command.spawn()?);
        let pipes = process.0.stdin.take().zip(process.0.stdout.take());
        let (stdin, stdout) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let stderr = process.0.stderr.take().map(|stderr| std::thread::spawn(|| tail(stderr)));
        Ok((Self { process, stderr }, stdin, stdout))
    }

    /// Answers its exit code and the end of its stderr. Only for when stdout has ended.
    pub fn wait(&mut self) -> (Option<i32>, String) {
        let code = self.process.0.wait().ok().and_then(|status| status.code());
        (code, self.stderr.take().and_then(|reader| reader.join().ok()).unwrap_or_default())
    }
}

fn tail(mut stderr: impl Read) -> String {
    let (mut kept, mut buffer) = (VecDeque::new(), [0; 4096]);
    while let Ok(length @ 1..) = stderr.read(&mut buffer) {
        kept.extend(&buffer[..length]);
        kept.drain(..kept.len().saturating_sub(STDERR_BYTES));
    }
    String::from_utf8_lossy(kept.make_contiguous()).into_owned()
}

/// Runs a guarded command, and answers the start of its stdout or else why it failed. Dropping this future ends it.
pub async fn output(command: &mut Command, max_bytes: u64) -> Result<Vec<u8>, String> {
    let run = async {
        let mut stdout =
            File::from(rustix::fs::memfd_create(ARGV0, rustix::fs::MemfdFlags::CLOEXEC)?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(Stdio::piped());
        let mut child = GuardedChild(command.spawn()?);
        let stderr = child.0.stderr.take().map(|stderr| std::thread::spawn(|| tail(stderr)));
        let status = loop {
            match child.0.try_wait()? {
                Some(status) => break status,
                None if stdout.metadata()?.len() > max_bytes => break ExitStatus::default(),
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        };
        drop(child);
        if !status.success() {
            let said = stderr.and_then(|reader| reader.join().ok()).unwrap_or_default();
            return Err(io::Error::other(describe_exit(status.code(), &said)));
        }
        let mut said = Vec::new();
        stdout.rewind().and_then(|()| stdout.take(max_bytes).read_to_end(&mut said)).map(|_| said)
    };
    run.await.map_err(|error| error.to_string())
}

/// Likewise, for a command that should succeed at once.
pub async fn smoke_test(command: &mut Command) -> Result<(), String> {
    let ended = tokio::time::timeout(TRY_OUT_TIMEOUT, output(command, 1 << 20)).await;
    ended.unwrap_or(Err("it hangs".to_owned())).map(drop)
}

/// Says why a program ended, with the line of its stderr that tells most.
pub fn describe_exit(code: Option<i32>, stderr: &str) -> String {
    let mut lines = stderr.lines().map(str::trim).filter(|line| !line.is_empty());
    let is_cause =
        |line: &&str| line.to_lowercase().contains("error") || line.starts_with("fatal:");
    let cause = lines.clone().find(is_cause).or(lines.next_back());
    let end = code.map_or("it was killed".to_owned(), |code| format!("it exited with code {code}"));
    cause.map_or(end.clone(), |cause| format!("{end}: {cause}"))
}
