//! The operations that act on a pipeline run after it has stopped.

use serde::{Deserialize, Serialize};

use super::maintenance_table::{self, MaintenanceKind, MaintenanceTask, RunAction};
use super::txn::SessionTxn;
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::{Event, TurnOutcome};
use crate::model::ids::SessionId;
use crate::model::limits;
use crate::model::run_handle::RunHandle;
use crate::model::session::{SessionKind, SessionStatus};
use crate::model::worker::WorkerInfo;
use crate::ops::{Op, OpContext, worker_table};

/// Asks a worker on a run's machine to resume, undo or merge that run, and returns the worker.
/// [`super::AwaitMaintenance`] returns the result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ControlRun {
    pub session: SessionId,
    /// The number of turns that the user has seen. Resuming and undoing add one, so neither is
    /// done twice.
    pub seen_turns: u32,
    pub action: RunAction,
}

impl Op for ControlRun {
    const NAME: &'static str = "sessions/control-run";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = WorkerInfo;

    async fn run(self, cx: &OpContext<'_>) -> Result<WorkerInfo> {
        if let RunAction::Resume { answer, .. } = &self.action {
            limits::REPLY_BYTES.check(answer.len())?;
        }
        limits::PROMPT_BYTES.check(serde_json::to_string(&self.action)?.len())?;
        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &self.session).await?;
        let Some(run) = txn.session.run_handle().cloned() else {
            return Err(Error::conflict("this session does not say where its run is")
                .hint("use `cybervisor` in the run's folder"));
        };
        let kind = MaintenanceKind::ControlRun;
        if txn.session.turn_count != self.seen_turns
            || maintenance_table::is_pending(&mut db, &self.session, kind, txn.now).await?
        {
            return Err(Error::conflict("the run has just been resumed or undone")
                .hint("open its page again"));
        }
        txn.ensure_not_busy()?;

        let mut workers = worker_table::list(&mut db, cx).await?.into_iter();
        let Some(worker) = workers.find(|one| one.is_live && one.info.device == run.device) else {
            return Err(Error::conflict("no worker is running on the machine that has this run")
                .hint(format!(
                    "run `cyborgy worker start` there, or use `cybervisor` in {}",
                    run.folder
                )));
        };
        let task =
            MaintenanceTask::ControlRun { folder: run.folder, run_id: run.id, action: self.action };
        maintenance_table::request(
            &mut db,
            cx.user,
            &self.session,
            &worker.info.id,
            &task,
            txn.now,
        )
        .await?;
        txn.wake_topics.push(worker.info.id.to_string());
        txn.commit(db, cx.store).await?;
        Ok(worker.info)
    }
}

/// Adds a turn to a run's session which says that the run has been undone, or brought back.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordRunUndo {
    /// The secret that identifies the session, as in [`super::OpenSession`].
    pub session_key: String,
    pub run: RunHandle,
    /// The run's report as it is now, in Markdown.
    pub report: String,
}

impl Op for RecordRunUndo {
    const NAME: &'static str = "sessions/record-undo";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let events = [
            Event::Pipeline { stages: Vec::new(), run: Some(self.run) },
            Event::Report { text: self.report },
        ];
        for event in &events {
            limits::EVENT_BYTES.check(event.approx_bytes())?;
        }
        let mut db = cx.store.write().await?;
        let mut txn = SessionTxn::open(&mut db, cx, &SessionId::for_key(&self.session_key)).await?;
        if txn.session.kind != SessionKind::Pipeline {
            return Err(Error::conflict("that session is not a pipeline run"));
        }
        txn.ensure_not_busy()?;
        let outcome = txn.session.outcome.clone().unwrap_or(TurnOutcome::Interrupted);
        // An undo is no news to the user who has asked for it, and so sends no notification.
        txn.session.status = SessionStatus::Ended;
        txn.add_ended_turn(&events, outcome)?;
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}
