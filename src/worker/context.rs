//! The state that all the jobs of a worker share.

use std::path::Path;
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
use crate::sys::{env, git};

/// How long a worker that is stopping waits for the store to accept its last requests.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

/// What every turn and maintenance task of a worker can use.
pub struct WorkerContext {
    pub app: AppContext,
    pub client: SharedClient,
    /// The variables that give access to the store, which `app` lacks. Only `cybervisor` gets them,
    /// and keeps them from its agents itself.
    pub credential_vars: Vec<(&'static str, String)>,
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
    /// Returns the context for work in `dir`. A workspace that the worker was given by name applies
    /// only to the project at its root.
    pub fn app_for(&self, dir: &Path) -> AppContext {
        let mut app = self.app.clone();
        if git::project_root(dir) != git::project_root(Path::new(&self.settings.info.root)) {
            app.env.unset(env::WORKSPACE);
        }
        app
    }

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
