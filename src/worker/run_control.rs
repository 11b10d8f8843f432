//! Starts, resumes or undoes a pipeline run for its page, by running `cybervisor`.

use std::path::Path;

use super::context::WorkerContext;
use super::own_command::OwnCommand;
use crate::error::Result;
use crate::model::budget::Budget;
use crate::model::folder_task::NewRun;
use crate::model::ids::SessionId;
use crate::ops::sessions::{GetSession, MaintenanceReport, RunAction};
use crate::sys::env;

const PROGRAM: &str = "cybervisor";

/// Starts `run` in `dir`, unless an earlier request has.
pub async fn start(worker: &WorkerContext, dir: &Path, run: &NewRun) -> Result<MaintenanceReport> {
    let session = SessionId::for_key(&run.session_key);
    let has_begun = async || count_turns(worker, &session).await.is_ok();
    let mut report = MaintenanceReport::default();
    if !has_begun().await {
        let mut cybervisor = OwnCommand::new(worker, dir, PROGRAM, &run.prompt)?;
        cybervisor.command.args(["run", "--quiet"]).args(run_args(run));
        cybervisor.command.env(env::RUN_SESSION_KEY, &run.session_key);
        report.notices = cybervisor.start_run(&has_begun).await?;
    }
    report.new_session = has_begun().await.then(|| session.clone());
    Ok(report)
}

/// Does `action`, and returns what the user should know. A run that is resumed goes on by itself.
pub async fn perform(
    worker: &WorkerContext,
    session: &SessionId,
    folder: &str,
    run_id: &str,
    action: &RunAction,
) -> Result<Vec<String>> {
    let dir = worker.settings.resolve_allowed_dir(Path::new(folder))?;
    let run_arg = format!("--run={run_id}");
    match action {
        RunAction::Undo { is_undone } => {
            let mut cybervisor = OwnCommand::new(worker, &dir, PROGRAM, "")?;
            cybervisor.command.args(["undo", &run_arg, &format!("--undone={is_undone}")]);
            Ok(vec![cybervisor.run().await?.stderr])
        }
        RunAction::Resume { answer, budget } => {
            let turns_before = count_turns(worker, session).await?;
            let mut cybervisor = OwnCommand::new(worker, &dir, PROGRAM, answer)?;
            cybervisor.command.args(["resume", "-", "--quiet", &run_arg]).args(budget_args(budget));
            let has_begun =
                async || count_turns(worker, session).await.is_ok_and(|count| count > turns_before);
            cybervisor.start_run(has_begun).await
        }
    }
}

fn run_args(run: &NewRun) -> Vec<String> {
    let mut args = budget_args(&run.budget);
    args.extend(run.config.iter().map(|file| format!("--config={file}")));
    args.extend(run.agent.iter().map(|agent| format!("--agent={agent}")));
    args.extend(run.model.iter().map(|model| format!("--model={model}")));
    args.extend(run.role.iter().map(|role| format!("--role={role}")));
    args.extend(run.fallback.iter().map(|agent| format!("--fallback={agent}")));
    args.extend(run.checks.iter().map(|command| format!("--check={command}")));
    args.extend(run.sandbox.write.iter().map(|path| format!("--allow-write={path}")));
    for (flag, is_set) in [
        ("--no-check", run.skips_checks),
        ("--worktree", run.has_worktree),
        ("--wait-for-reset", run.waits_for_reset),
        ("--no-sandbox", run.sandbox.is_disabled),
    ] {
        if is_set {
            args.push(flag.to_owned());
        }
    }
    args
}

fn budget_args(budget: &Budget) -> Vec<String> {
    let mut args = Vec::new();
    args.extend(budget.max_cost_usd.map(|usd| format!("--max-cost={usd}")));
    args.extend(budget.max_tokens.map(|count| format!("--max-tokens={count}")));
    args
}

async fn count_turns(worker: &WorkerContext, session: &SessionId) -> Result<u32> {
    Ok(worker.client.as_client().call(GetSession { id: session.to_string() }).await?.turn_count)
}
