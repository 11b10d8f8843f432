//! The operation that asks a worker to do something in a folder, outside any session.

use serde::{Deserialize, Serialize};

use super::maintenance_table::{self, MaintenanceKind, MaintenanceTask};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::folder_task::FolderTask;
use crate::model::ids::{SessionId, WorkerId};
use crate::model::limits;
use crate::model::worker::{FolderArg, WorkerInfo};
use crate::ops::{Op, OpContext, worker_table};

/// Asks a worker to do `task` in a folder, and returns the worker. [`super::AwaitMaintenance`]
/// returns the result. If a request is repeated, a session is still started only once.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RequestFolderTask {
    /// The id under which the task is stored. No session needs to have it.
    pub id: SessionId,
    pub worker: WorkerId,
    pub folder: FolderArg,
    pub task: FolderTask,
}

impl Op for RequestFolderTask {
    const NAME: &'static str = "sessions/folder-task";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = WorkerInfo;

    async fn run(self, cx: &OpContext<'_>) -> Result<WorkerInfo> {
        limits::PATH_BYTES.check(self.folder.path.len())?;
        limits::PROMPT_BYTES.check(serde_json::to_string(&self.task)?.len())?;
        let mut db = cx.store.write().await?;
        let Some(worker) = worker_table::find(&mut db, cx, &self.worker).await? else {
            return Err(Error::not_found("that worker has been removed").hint("choose another"));
        };
        let now = cx.store.now_micros(&mut db).await?;
        let kind = MaintenanceKind::InFolder;
        if self.task.starts_session()
            && maintenance_table::is_pending_or_done(&mut db, cx.user, &self.id, kind, now).await?
        {
            return Ok(worker.info);
        }
        let folder = worker.info.resolve_folder(&self.folder);
        let task = MaintenanceTask::InFolder { folder, task: self.task };
        maintenance_table::request(&mut db, cx.user, &self.id, &self.worker, &task, now).await?;
        cx.store.commit_and_wake(db, &[self.worker.into()]).await?;
        Ok(worker.info)
    }
}
