//! Finds the agents on this machine, and reports them to the store with their models and usage.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::sleep;

use crate::agent::{self, Agent, Engine, Prober};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::worker::{AgentInfo, Capabilities};
use crate::ops::workers::{UpdateCapabilities, WorkerEpoch};

/// The time between checks for an agent that has been installed or removed.
const INSTALL_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Returns the installed agents and the mock agent, without their models and usage.
///
/// No agent is started, so a worker can register without delay.
pub fn detect_capabilities(app: &AppContext, version: &str) -> Capabilities {
    let names = installed_agents(app).map(|agent| agent.name).chain([Engine::Mock.name()]);
    let agents = names.map(|name| AgentInfo { name: name.to_owned(), models: None, usage: None });
    Capabilities { version: version.to_owned(), agents: agents.collect() }
}

/// The worker's view of the agents on this machine.
pub struct AgentInventory {
    app: AppContext,
    /// One cell for each of [`agent::ALL_AGENTS`], which is set after that agent's first start.
    initialized: [OnceCell<()>; agent::ALL_AGENTS.len()],
    /// The signal that a turn has finished, which allows the next refresh of models and usage.
    pub session_finished: Notify,
}

impl AgentInventory {
    /// Creates an inventory in which no agent has been initialized yet.
    pub fn new(app: &AppContext) -> Self {
        Self { app: app.clone(), initialized: Default::default(), session_finished: Notify::new() }
    }

    /// Waits until the agent called `name` has been asked for its models once.
    ///
    /// An agent sets up its files when it first starts, and OpenCode fails if two of its processes
    /// do so at once. The process that lists the models therefore runs alone, before any other.
    pub async fn ensure_initialized(&self, name: &str) {
        for (&agent, initialized) in agent::ALL_AGENTS.iter().zip(&self.initialized) {
            if agent.name != name {
                continue;
            }
            let initialize = || async {
                self.probe(move |prober| prober.cached_models(agent, &[])).await;
            };
            initialized.get_or_init(initialize).await;
        }
    }

    /// Keeps the store up to date with the installed agents, their models and their usage.
    ///
    /// A refresh starts every agent, so an idle worker refreshes only when an agent is installed or
    /// removed. Otherwise a refresh needs both an expired model catalog and a finished turn.
    pub async fn refresh_loop(
        self: Arc<Self>,
        mut capabilities: Capabilities,
        epoch: watch::Receiver<WorkerEpoch>,
    ) -> Result<()> {
        loop {
            let latest = self.detect_again(&capabilities);
            if latest != capabilities {
                capabilities = latest;
                self.report(&capabilities, &epoch).await?;
            }
            self.refresh_models_and_usage(&mut capabilities, &epoch).await?;

            let becomes_stale = async {
                sleep(agent::MODEL_CATALOG_TTL).await;
                self.session_finished.notified().await
            };
            tokio::select! {
                () = becomes_stale => {}
                () = self.wait_for_install_or_removal(&capabilities) => {}
            }
        }
    }

    /// Returns the agents that are installed, with the models and usage that `known` has for them.
    fn detect_again(&self, known: &Capabilities) -> Capabilities {
        let mut latest = detect_capabilities(&self.app, &known.version);
        for info in &mut latest.agents {
            if let Some(known_info) = known.agents.iter().find(|other| other.name == info.name) {
                info.clone_from(known_info);
            }
        }
        latest
    }

    /// Asks one agent at a time for its models and usage, and reports to the store after each.
    async fn refresh_models_and_usage(
        &self,
        capabilities: &mut Capabilities,
        epoch: &watch::Receiver<WorkerEpoch>,
    ) -> Result<()> {
        for index in 0..capabilities.agents.len() {
            let info = &mut capabilities.agents[index];
            let Some(agent) = agent::find_by_name(&info.name) else { continue };
            self.ensure_initialized(agent.name).await;
            info.models = self.probe(move |prober| prober.cached_models(agent, &[])).await;
            info.usage = self.probe(move |prober| prober.fetch_usage(agent)).await;
            self.report(capabilities, epoch).await?;
        }
        Ok(())
    }

    /// Waits until the installed agents differ from those in `known`.
    async fn wait_for_install_or_removal(&self, known: &Capabilities) {
        let agent_names = |capabilities: &Capabilities| -> Vec<String> {
            capabilities.agents.iter().map(|info| info.name.clone()).collect()
        };
        let known_names = agent_names(known);
        while agent_names(&detect_capabilities(&self.app, &known.version)) == known_names {
            sleep(INSTALL_CHECK_INTERVAL).await;
        }
    }

    /// Sends `capabilities` to the store, with retries. A failure to send them is only logged.
    async fn report(
        &self,
        capabilities: &Capabilities,
        epoch: &watch::Receiver<WorkerEpoch>,
    ) -> Result<()> {
        let worker = epoch.borrow().clone();
        let update = UpdateCapabilities { worker, capabilities: capabilities.clone() };
        let client = self.app.client()?;
        if let Err(error) = client.call_with_retry(update, agent::MODEL_CATALOG_TTL).await {
            tracing::warn!("cannot report our agents: {}", error.message);
        }
        Ok(())
    }

    /// Runs `query` on a thread that may block. Returns `None` if it panics or is cancelled.
    async fn probe<T: Send + 'static>(
        &self,
        query: impl FnOnce(Prober<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let app = self.app.clone();
        tokio::task::spawn_blocking(move || query(Prober::new(&app.env, &app.dirs))).await.ok()
    }
}

fn installed_agents(app: &AppContext) -> impl Iterator<Item = &'static Agent> {
    agent::ALL_AGENTS.into_iter().filter(|agent| agent.find_executable(&app.env).is_ok())
}
