//! Starts, resumes, undoes or merges a pipeline run for its page.

use std::path::Path;
use std::time::Duration;

use super::context::WorkerContext;
use super::own_command::OwnCommand;
use crate::error::Result;
use crate::model::folder_task::{NewRun, RunOptions};
use crate::model::ids::SessionId;
use crate::ops::sessions::{GetSession, MaintenanceReport, RunAction};
use crate::session;
use crate::sys::env;

const PROGRAM: &str = "cybervisor";

/// Starts `run` in `dir`, unless an earlier request has.
pub async fn start(worker: &WorkerContext, dir: &Path, run: &NewRun) -> Result<MaintenanceReport> {
    let session = SessionId::for_key(&run.session_key);
    let has_begun = async || count_turns(worker, &session).await.is_ok();
    let mut report = MaintenanceReport::default();
    if !has_begun().await {
        let mut cybervisor = OwnCommand::new(worker, dir, PROGRAM, &run.prompt)?;
        cybervisor.command.args(["run", "--quiet"]).args(option_args(&run.options));
        cybervisor.command.args(run.config.iter().map(|file| format!("--config={file}")));
        cybervisor
            .command
            .args(run.start_stage.iter().map(|stage| format!("--start-stage={stage}")));
        cybervisor.command.args(run.has_worktree.then_some("--worktree"));
        cybervisor.command.env(env::RUN_SESSION_KEY, &run.session_key);
        report.notices = cybervisor.start_run(&has_begun).await?;
    }
    report.new_session = has_begun().await.then(|| session.clone());
    Ok(report)
}

/// Does `action`. A run that is resumed goes on by itself.
pub async fn perform(
    worker: &WorkerContext,
    session: &SessionId,
    folder: &str,
    run_id: &str,
    action: &RunAction,
) -> Result<MaintenanceReport> {
    let dir = worker.settings.resolve_allowed_dir(Path::new(folder))?;
    let run_arg = format!("--run={run_id}");
    let mut report = MaintenanceReport::default();
    match action {
        RunAction::Undo { is_undone } => {
            let mut cybervisor = OwnCommand::new(worker, &dir, PROGRAM, "")?;
            cybervisor.command.args(["undo", &run_arg, &format!("--undone={is_undone}")]);
            report.notices.push(cybervisor.run().await?.stderr);
        }
        RunAction::Resume { answer, options } => {
            let turns_before = count_turns(worker, session).await?;
            let mut cybervisor = OwnCommand::new(worker, &dir, PROGRAM, answer)?;
            cybervisor
                .command
                .args(["resume", "-", "--quiet", &run_arg])
                .args(option_args(options));
            let has_begun =
                async || count_turns(worker, session).await.is_ok_and(|count| count > turns_before);
            report.notices = cybervisor.start_run(has_begun).await?;
        }
        RunAction::Merge { branch, message } => {
            report.merge =
                Some(session::merge_branch(&worker.app.env, branch, &dir, message).await?);
        }
    }
    Ok(report)
}

fn option_args(options: &RunOptions) -> Vec<String> {
    let seconds = |timeout: Duration| timeout.as_secs_f64();
    let mut args = Vec::new();
    args.extend(options.agent.iter().map(|agent| format!("--agent={agent}")));
    args.extend(options.model.iter().map(|model| format!("--model={model}")));
    args.extend(options.role.iter().map(|role| format!("--role={role}")));
    args.extend(options.fallbacks.iter().map(|agent| format!("--fallback={agent}")));
    args.extend(options.checks.iter().map(|command| format!("--check={command}")));
    args.extend(options.end_after.iter().map(|stage| format!("--end-after={stage}")));
    args.extend(options.max_visits.map(|count| format!("--max-visits={count}")));
    args.extend(options.stage_timeout.map(|time| format!("--stage-timeout={}", seconds(time))));
    args.extend(options.stall_timeout.map(|time| format!("--stall-timeout={}", seconds(time))));
    args.extend(options.budget.max_cost_usd.map(|usd| format!("--max-cost={usd}")));
    args.extend(options.budget.max_tokens.map(|count| format!("--max-tokens={count}")));
    args.extend(options.sandbox.write.iter().map(|path| format!("--allow-write={path}")));
    for (flag, is_set) in [
        ("--no-check", options.skips_checks),
        ("--wait-for-reset", options.waits_for_reset),
        ("--no-sandbox", options.sandbox.is_disabled),
    ] {
        if is_set {
            args.push(flag.to_owned());
        }
    }
    args
}

async fn count_turns(worker: &WorkerContext, session: &SessionId) -> Result<u32> {
    Ok(worker.client.as_client().call(GetSession { id: session.to_string() }).await?.turn_count)
}
