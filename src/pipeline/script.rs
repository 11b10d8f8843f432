//! Runs a stage's command or a lifecycle hook, and leaves no process of it behind.

use std::io::Read;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tokio::sync::mpsc;

use super::journal::AttemptLog;
use super::outcome::AttemptError;
use crate::error::IoContext;
use crate::model::duration;
use crate::model::event::Event;
use crate::model::mask::EventMasker;
use crate::sys::env::{self, Env};
use crate::sys::guard::{self, GuardedChild};

/// A script fails as soon as one of its commands does, also one that is piped into another.
const SHELL_OPTIONS: [&str; 4] = ["-e", "-o", "pipefail", "-c"];

/// Answers the exit code. Dropping the future ends the script.
pub async fn run(
    script: &str,
    variables: Vec<(String, String)>,
    env: &Env,
    stall: Duration,
    transcript: &AttemptLog<'_>,
) -> Result<i32, AttemptError> {
    let shell = &shell(env);
    let (mut output, output_end) = std::io::pipe().io_context("start", shell)?;
    let mut command = guard::command(shell);
    command.args(SHELL_OPTIONS).arg(script).env_remove(env::VERIFIER_KEY).stdin(Stdio::null());
    command.envs(variables.into_iter().map(|(name, value)| (name, value.replace('\0', ""))));
    command.stdout(output_end.try_clone().io_context("start", shell)?).stderr(output_end);
    let mut process = GuardedChild(command.spawn().io_context("start", shell)?);
    // It holds our copies of the pipe's end, and the output ends only when all are closed.
    drop(command);

    let (sender, mut pieces) = mpsc::channel(2);
    std::thread::spawn(move || {
        let (mut decoder, mut buffer) = (encoding_rs::UTF_8.new_decoder(), vec![0; 1 << 16]);
        while let Ok(length @ 1..) = output.read(&mut buffer) {
            let mut text = String::with_capacity(decoder.max_utf8_buffer_length(length)?);
            let _ = decoder.decode_to_string(&buffer[..length], &mut text, false);
            sender.blocking_send(text).ok()?;
        }
        Some(())
    });

    let mut masker = EventMasker::new(env.secrets());
    let stalled = |_| {
        AttemptError::Retryable(format!("it printed nothing for {}", duration::describe(stall)))
    };
    while let Some(text) = tokio::time::timeout(stall, pieces.recv()).await.map_err(stalled)? {
        masker
            .push(Event::Text { text })
            .iter()
            .try_for_each(|event| transcript.log_and_report_event(event))?;
    }
    masker.finish().iter().try_for_each(|event| transcript.log_and_report_event(event))?;
    Ok(process.0.wait().io_context("wait for", shell)?.code().unwrap_or(-1))
}

/// Returns Bash, or else `sh`: an image without Bash has BusyBox, whose shell knows `pipefail`.
fn shell(env: &Env) -> PathBuf {
    let bash = which::which_in("bash", env.var("PATH"), "/").or_else(|_| which::which("/bin/bash"));
    bash.unwrap_or_else(|_| "/bin/sh".into())
}
