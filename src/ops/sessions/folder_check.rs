//! The operation that asks a worker about a folder, before a session is started there.

use serde::{Deserialize, Serialize};

use super::maintenance_table::{self, MaintenanceTask};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::{SessionId, WorkerId};
use crate::model::limits;
use crate::model::worker::FolderArg;
use crate::ops::{Op, OpContext, worker_table};

/// Asks a worker whether a session could work in a folder. [`super::AwaitMaintenance`] returns the
/// result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckFolder {
    /// The id that the session is going to have.
    pub session: SessionId,
    pub worker: WorkerId,
    pub folder: FolderArg,
    pub needs_repository: bool,
}

impl Op for CheckFolder {
    const NAME: &'static str = "sessions/check-folder";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        limits::PATH_BYTES.check(self.folder.path.len())?;
        let mut db = cx.store.write().await?;
        let Some(worker) = worker_table::find(&mut db, cx, &self.worker).await? else {
            return Err(Error::not_found("that worker has been removed").hint("choose another"));
        };
        let folder = worker.info.resolve_folder(&self.folder);
        let task = MaintenanceTask::CheckFolder { folder, needs_repository: self.needs_repository };
        let now = cx.store.now_micros(&mut db).await?;
        maintenance_table::request(&mut db, cx.user, &self.session, &self.worker, &task, now)
            .await?;
        cx.store.commit_and_wake(db, &[self.worker.into()]).await
    }
}
