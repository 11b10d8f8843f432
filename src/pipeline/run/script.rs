//! Runs a stage's command or a lifecycle hook in a shell, and leaves none of its processes behind.

use std::io::{PipeReader, Read};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tokio::sync::mpsc;

use crate::error::IoContext;
use crate::model::duration;
use crate::model::event::Event;
use crate::model::mask::EventMasker;
use crate::pipeline::graph::outcome::AttemptError;
use crate::pipeline::run_dir::journal::AttemptLog;
use crate::sys::env::{self, Env};
use crate::sys::guard::{self, GuardedChild};

/// The shell's options. They make a script fail as soon as one of its commands fails, even a
/// command whose output is piped into another.
const SHELL_OPTIONS: [&str; 4] = ["-e", "-o", "pipefail", "-c"];
/// The size of the largest chunk of output that is read at once.
const READ_BUFFER_BYTES: usize = 64 * 1024;
/// The number of chunks of output that may wait to be logged before the reader thread blocks.
const MAX_QUEUED_CHUNKS: usize = 2;
/// The exit code that is reported for a process that a signal has killed.
const SIGNAL_EXIT_CODE: i32 = -1;

/// Runs `script`, logs its output with secrets masked, and returns its exit code.
///
/// Fails if the script prints nothing for `stall_timeout`. Dropping the future kills the script.
pub async fn run(
    script: &str,
    env_vars: Vec<(String, String)>,
    env: &Env,
    stall_timeout: Duration,
    attempt_log: &AttemptLog<'_>,
) -> Result<i32, AttemptError> {
    let shell = find_shell(env);
    let (output_reader, output_writer) = std::io::pipe().io_context("start", &shell)?;
    // The guard is a helper process that ends the shell and everything that the shell started.
    let mut command = guard::command(&shell);
    command.args(SHELL_OPTIONS).arg(script).env_remove(env::VERIFIER_KEY).stdin(Stdio::null());
    for (name, value) in env_vars {
        // An environment variable cannot hold a NUL character.
        command.env(name, value.replace('\0', ""));
    }
    command.stdout(output_writer.try_clone().io_context("start", &shell)?);
    command.stderr(output_writer);
    let mut child = GuardedChild(command.spawn().io_context("start", &shell)?);
    // `command` holds this process's copies of the pipe's write end, and the reader sees the end of
    // the output only once every copy is closed.
    drop(command);

    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHUNKS);
    std::thread::spawn(move || forward_output(output_reader, sender));

    let mut masker = EventMasker::new(env.secrets());
    loop {
        let Ok(chunk) = tokio::time::timeout(stall_timeout, receiver.recv()).await else {
            let reason = format!("it printed nothing for {}", duration::describe(stall_timeout));
            return Err(AttemptError::Retryable(reason));
        };
        let Some(text) = chunk else { break };
        for event in masker.push(Event::Text { text }) {
            attempt_log.log_and_report_event(&event)?;
        }
    }
    for event in masker.finish() {
        attempt_log.log_and_report_event(&event)?;
    }
    // The guard keeps the output pipe open until it exits, so this blocking wait returns promptly.
    let status = child.0.wait().io_context("wait for", &shell)?;
    Ok(status.code().unwrap_or(SIGNAL_EXIT_CODE))
}

/// Decodes a script's output as UTF-8 and sends it in chunks, until the output ends or the receiver
/// is dropped. This blocks, so it runs on its own thread.
fn forward_output(mut output: PipeReader, sender: mpsc::Sender<String>) {
    // A streaming decoder handles a character that is split between two reads.
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    let mut buffer = vec![0; READ_BUFFER_BYTES];
    while let Ok(length) = output.read(&mut buffer)
        && length > 0
    {
        let Some(capacity) = decoder.max_utf8_buffer_length(length) else { return };
        let mut text = String::with_capacity(capacity);
        let is_last_chunk = false;
        let _ = decoder.decode_to_string(&buffer[..length], &mut text, is_last_chunk);
        if sender.blocking_send(text).is_err() {
            return;
        }
    }
}

/// Returns the path of Bash, or of `sh` if Bash is not installed. A container image without Bash
/// has BusyBox, whose `sh` also supports `pipefail`.
fn find_shell(env: &Env) -> PathBuf {
    which::which_in("bash", env.var("PATH"), "/")
        .or_else(|_| which::which("/bin/bash"))
        .unwrap_or_else(|_| "/bin/sh".into())
}
