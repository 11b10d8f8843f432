//! Does a maintenance task for a session, and reports its result to the store.

use std::path::Path;

use super::context::WorkerContext;
use super::{folder_task, run_control};
use crate::client::Backoff;
use crate::error::{ErrorKind, Result};
use crate::ops::sessions::{FinishMaintenance, MaintenanceJob, MaintenanceReport, MaintenanceTask};
use crate::session::{self, Worktree};

/// Runs `job`. If the worker stops first, the task stays assigned, and the next worker repeats it.
pub async fn run(worker: &WorkerContext, job: MaintenanceJob) {
    let work = async {
        let mut result = perform(worker, &job).await;
        mask_secrets(worker, &mut result);
        let worker_id = worker.epoch.borrow().id.clone();
        let mut finish = FinishMaintenance { worker: worker_id, job: job.clone(), result };
        // Someone may be waiting for the result, so the report is retried after any error.
        let mut backoff = Backoff::default();
        while let Err(error) = worker.client.as_client().call(finish.clone()).await {
            if !backoff.has_failed() {
                tracing::warn!(session = %job.session, "cannot report a task: {}", error.message);
            }
            if !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Failed) {
                // The store would refuse the same result again, for example for its size.
                finish.result = Err(error.with_context("the worker's result was refused"));
            }
            backoff.sleep().await;
        }
    };
    tokio::select! {
        () = work => {}
        () = worker.wait_for_shutdown_timeout() => {}
    }
}

/// Ends the session's idle agent, which every task needs, and then does the rest of the task.
async fn perform(worker: &WorkerContext, job: &MaintenanceJob) -> Result<MaintenanceReport> {
    let mut report = MaintenanceReport::default();
    if let Some(agent) = worker.warm_agents.take(&job.session).await {
        agent.close().await;
        report.has_ended_agent = true;
    }
    match &job.task {
        MaintenanceTask::EndAgent => {}
        MaintenanceTask::RemoveWorktree { source_folder, force } => {
            let worktree = Worktree::for_session(&worker.app, &job.session);
            report.notices = worktree.remove(Path::new(source_folder), *force).await?;
        }
        MaintenanceTask::Merge { source_folder, base_commit, message } => {
            let worktree = Worktree::for_session(&worker.app, &job.session);
            let source = Path::new(source_folder);
            let outcome = session::merge(
                &worker.app.env,
                worktree.path(),
                source,
                base_commit.as_deref(),
                message,
            )
            .await?;
            report.merge = Some(outcome);
        }
        MaintenanceTask::InFolder { folder, task } => {
            report = folder_task::perform(worker, folder, task).await?;
        }
        MaintenanceTask::ControlRun { folder, run_id, action } => {
            report = run_control::perform(worker, &job.session, folder, run_id, action).await?;
        }
    }
    Ok(report)
}

/// Masks the worker's secrets in a result, which may quote Git.
fn mask_secrets(worker: &WorkerContext, result: &mut Result<MaintenanceReport>) {
    let secrets = worker.app.env.secrets();
    match result {
        Ok(report) => {
            for notice in &mut report.notices {
                secrets.mask(notice);
            }
            for item in &mut report.trust_items {
                secrets.mask_command(&mut item.detail);
            }
        }
        Err(error) => secrets.mask(&mut error.message),
    }
}
