//! The state that all the jobs of a worker share.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::inventory::AgentInventory;
use super::ipc::RunState;
use super::settings::WorkerSettings;
use crate::client::{AppContext, SharedClient};
use crate::ops::workers::{WorkerAssignments, WorkerEpoch};
use crate::session::WarmPool;

/// How long a worker that is stopping waits for the store to accept its last requests.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

/// What every turn and maintenance task of a worker can use.
pub struct WorkerContext {
    pub app: AppContext,
    pub client: SharedClient,
    pub settings: WorkerSettings,
    pub inventory: Arc<AgentInventory>,
    pub warm_agents: WarmPool,
    /// The worker's current registration.
    pub epoch: watch::Receiver<WorkerEpoch>,
    /// The turns and maintenance tasks that the store currently assigns to this worker.
    pub assignments: watch::Receiver<WorkerAssignments>,
    pub run_state: watch::Receiver<RunState>,
}

impl WorkerContext {
    /// Waits until the worker is told to stop.
    pub async fn wait_for_stop(&self) {
        let _ = self.run_state.clone().wait_for(|state| *state == RunState::Stop).await;
    }

    /// Waits until the worker is told to stop, and then for [`SHUTDOWN_TIMEOUT`].
    pub async fn wait_for_shutdown_timeout(&self) {
        self.wait_for_stop().await;
        sleep(SHUTDOWN_TIMEOUT).await;
    }
}
