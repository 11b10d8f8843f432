//! Resumes or undoes a pipeline run for its page, by running `cybervisor` as the user would.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::context::WorkerContext;
use crate::error::{Error, IoContext, Result};
use crate::model::ids::SessionId;
use crate::model::{limits, text};
use crate::ops::sessions::{GetSession, RunAction};
use crate::sys::fs;

/// The time between two looks at whether `cybervisor` has got under way, or has exited.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a resumed run may take to show up in its session.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// The size to which the messages of `cybervisor` are cut.
const MAX_MESSAGE_BYTES: usize = 4000;

/// Does `action`, and returns what the user should know. A run that is resumed goes on by itself.
pub async fn perform(
    worker: &WorkerContext,
    session: &SessionId,
    folder: &str,
    run_id: &str,
    action: &RunAction,
) -> Result<Vec<String>> {
    let dir = worker.settings.resolve_allowed_dir(Path::new(folder))?;
    let turns_before = count_turns(worker, session).await?;
    // Unlike a pipe, a file never blocks a run that outlives this worker.
    let stderr = temp_file_with("")?;
    let mut command = build_command(worker, &dir, run_id, action)?;
    command.stderr(stderr.try_clone().io_context("write", &dir)?);
    let mut child = command.spawn().io_context("start `cybervisor` in", &dir)?;

    let started_at = tokio::time::Instant::now();
    loop {
        let exit_status = child.try_wait().io_context("wait for `cybervisor` in", &dir)?;
        if let RunAction::Resume { .. } = action {
            // A store that fails here must not leave the child without anyone to reap it.
            let has_begun =
                count_turns(worker, session).await.is_ok_and(|count| count > turns_before);
            let is_late = exit_status.is_none() && started_at.elapsed() > START_TIMEOUT;
            if has_begun || is_late {
                reap_in_background(child);
                let notice = is_late.then(|| {
                    "`cybervisor resume` is running, but has not reported to this server".to_owned()
                });
                return Ok(Vec::from_iter(notice));
            }
        }
        match exit_status {
            Some(status) if status.success() => return Ok(vec![read_messages(stderr)?]),
            Some(_) => return Err(Error::conflict(read_messages(stderr)?)),
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

fn build_command(
    worker: &WorkerContext,
    dir: &Path,
    run_id: &str,
    action: &RunAction,
) -> Result<Command> {
    let run_env = worker.app_for(dir).env.with_cwd(dir);
    let mut command = Command::new(run_env.executable()?);
    command.env_clear().envs(run_env.vars()).current_dir(dir).process_group(0);
    command.envs(worker.credential_vars.iter().cloned());
    command.args(["run-as", "cybervisor"]).stdout(Stdio::null());
    match action {
        RunAction::Undo { is_undone } => {
            command.args(["undo", &format!("--undone={is_undone}")]).stdin(Stdio::null());
        }
        RunAction::Resume { answer, budget } => {
            // Other users can read a command line, so the answer goes to stdin.
            command.args(["resume", "-", "--quiet"]).stdin(temp_file_with(answer)?);
            command.args(budget.max_cost_usd.map(|usd| format!("--max-cost={usd}")));
            command.args(budget.max_tokens.map(|count| format!("--max-tokens={count}")));
        }
    }
    command.arg(format!("--run={run_id}"));
    Ok(command)
}

async fn count_turns(worker: &WorkerContext, session: &SessionId) -> Result<u32> {
    Ok(worker.client.as_client().call(GetSession { id: session.to_string() }).await?.turn_count)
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

fn read_messages(mut stderr: File) -> Result<String> {
    let name = Path::new("the messages of `cybervisor`");
    stderr.rewind().io_context("read", name)?;
    let bytes = fs::read_limited(stderr, name, limits::AGENT_OUTPUT_BYTES)?;
    let messages = String::from_utf8_lossy(&bytes);
    Ok(text::truncate_middle(messages.trim().trim_start_matches("error: "), MAX_MESSAGE_BYTES))
}

fn reap_in_background(mut child: Child) {
    std::thread::spawn(move || child.wait());
}
