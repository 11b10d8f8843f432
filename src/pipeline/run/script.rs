//! Runs a stage's command, a check or a lifecycle hook in a shell, and leaves none of its processes behind.

use std::io::{PipeReader, Read};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::sync::mpsc;

use crate::client::AppContext;
use crate::error::{IoContext, Result};
use crate::model::event::Event;
use crate::model::mask::EventMasker;
use crate::model::{duration, text};
use crate::pipeline::run_dir::journal::AttemptLog;
use crate::sandbox::Sandbox;
use crate::session::{Recorder, ScriptContext};
use crate::sys::env::Env;
use crate::sys::guard::GuardedChild;
use crate::sys::shell;

/// How much of the end of a script's output is kept, to show why it has failed.
const MAX_TAIL_BYTES: usize = 8 << 10;
/// The size of the largest chunk of output that is read at once.
const READ_BUFFER_BYTES: usize = 64 * 1024;
/// The number of chunks of output that may wait to be logged before the reader thread blocks.
const MAX_QUEUED_CHUNKS: usize = 2;
/// The exit code that is reported for a process that a signal has killed.
const SIGNAL_EXIT_CODE: i32 = -1;

/// The place where scripts run, and where their output goes.
pub struct ScriptRunner<'a> {
    /// The context whose current folder and variables the scripts get.
    pub app: &'a AppContext,
    pub sandbox: Option<&'a Sandbox>,
    /// The recorder of the session in which a sandboxed script's `cyborgy` commands act.
    pub recorder: &'a Recorder,
    pub log: &'a AttemptLog<'a>,
    /// How long a script may print nothing before it is ended.
    pub stall_timeout: Duration,
}

impl ScriptRunner<'_> {
    /// Runs `script` in the sandbox, with `env_vars` added to its variables. However the script
    /// ends, even if the future is dropped, the protected files are then put back.
    pub async fn run(&self, script: &str, env_vars: Vec<(String, String)>) -> Result<ScriptResult> {
        let Some(sandbox) = self.sandbox else {
            return run(script, env_vars, &self.app.env, self.stall_timeout, self.log).await;
        };
        let agent = None;
        let mut protected_files = sandbox.protect(agent)?;
        let context = ScriptContext::new(self.app, sandbox, self.recorder).await?;
        let result = run(script, env_vars, &context.env, self.stall_timeout, self.log).await?;
        protected_files.restore()?;
        if result.exit_code != Some(0) {
            sandbox.note_denials(&result.output_tail);
        }
        Ok(result)
    }
}

/// The way in which a script has ended.
pub struct ScriptResult {
    /// The exit code, or `None` if the script was ended because it printed nothing.
    pub exit_code: Option<i32>,
    /// The end of what the script has printed, with secrets masked.
    pub output_tail: String,
    stall_timeout: Duration,
}

impl ScriptResult {
    /// Describes why the script, which the sentence calls `subject`, has failed. Returns `None` if
    /// it has passed.
    pub fn describe_failure(&self, subject: &str) -> Option<String> {
        match self.exit_code {
            Some(0) => None,
            Some(code) => Some(format!("{subject} exited with code {code}")),
            None => {
                Some(format!("it printed nothing for {}", duration::describe(self.stall_timeout)))
            }
        }
    }

    fn log(&mut self, event: &Event, attempt_log: &AttemptLog<'_>) -> Result<()> {
        if let Event::Text { text } = event {
            self.output_tail += text::last_bytes(text, MAX_TAIL_BYTES);
            let kept_bytes = text::last_bytes(&self.output_tail, MAX_TAIL_BYTES).len();
            self.output_tail.drain(..self.output_tail.len() - kept_bytes);
        }
        attempt_log.log_and_report_event(event)
    }
}

/// Runs `script` in the current folder of `env`, and logs its output with secrets masked.
///
/// The script is ended if it prints nothing for `stall_timeout`, or if the future is dropped.
async fn run(
    script: &str,
    env_vars: Vec<(String, String)>,
    env: &Env,
    stall_timeout: Duration,
    attempt_log: &AttemptLog<'_>,
) -> Result<ScriptResult> {
    let shell = Path::new("the shell");
    let (output_reader, output_writer) = std::io::pipe().io_context("start", shell)?;
    let mut command = shell::command(env, script)?;
    command.stdin(Stdio::null());
    for (name, value) in env_vars {
        // An environment variable cannot hold a NUL character.
        command.env(name, value.replace('\0', ""));
    }
    command.stdout(output_writer.try_clone().io_context("start", shell)?);
    command.stderr(output_writer);
    let mut child = GuardedChild(command.spawn().io_context("start", shell)?);
    // `command` holds this process's copies of the pipe's write end, and the reader sees the end of
    // the output only once every copy is closed.
    drop(command);

    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHUNKS);
    std::thread::spawn(move || forward_output(output_reader, sender));

    let mut masker = EventMasker::new(env.secrets());
    let mut result = ScriptResult { exit_code: None, output_tail: String::new(), stall_timeout };
    let has_stalled = loop {
        let Ok(chunk) = tokio::time::timeout(stall_timeout, receiver.recv()).await else {
            break true;
        };
        let Some(text) = chunk else { break false };
        for event in masker.push(Event::Text { text }) {
            result.log(&event, attempt_log)?;
        }
    };
    for event in masker.finish() {
        result.log(&event, attempt_log)?;
    }
    if !has_stalled {
        // The guard keeps the output pipe open until it exits, so this blocking wait is short.
        let status = child.0.wait().io_context("wait for", shell)?;
        result.exit_code = Some(status.code().unwrap_or(SIGNAL_EXIT_CODE));
    }
    Ok(result)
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
