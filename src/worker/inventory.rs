//! What the worker tells the store of its agents.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::sleep;

use crate::agent::{self, Agent, Engine, Prober};
use crate::backend::AppContext;
use crate::error::Result;
use crate::model::worker::{AgentInfo, Capabilities};
use crate::ops::workers::{UpdateCapabilities, WorkerEpoch};

/// How often we look whether an agent has come or gone.
const PATH_CHECKS: Duration = Duration::from_secs(10);

/// Which agents there are. It starts none of them, so a worker registers at once.
pub fn detect_capabilities(site: &AppContext, version: &str) -> Capabilities {
    let names = agents(site).map(|agent| agent.name).chain([Engine::Mock.name()]);
    let offers = names.map(|name| AgentInfo { name: name.to_owned(), models: None, usage: None });
    Capabilities { version: version.to_owned(), agents: offers.collect() }
}

/// The agents of this machine.
pub struct AgentInventory {
    site: AppContext,
    /// For each of `agent::ALL`, set once it has been started.
    has_started: [OnceCell<()>; agent::ALL_AGENTS.len()],
    pub session_finished: Notify,
}

impl AgentInventory {
    pub fn new(site: &AppContext) -> Self {
        Self {
            site: site.clone(),
            has_started: Default::default(),
            session_finished: Notify::new(),
        }
    }

    /// An agent sets up its files when it first starts, and OpenCode fails if two do so at once.
    /// So one start comes before all others: the one that asks for its models.
    pub async fn ensure_initialized(&self, name: &str) {
        for (&agent, once) in
            agent::ALL_AGENTS.iter().zip(&self.has_started).filter(|(agent, _)| agent.name == name)
        {
            once.get_or_init(|| async {
                _ = self.ask(move |survey| survey.cached_models(agent, &[])).await
            })
            .await;
        }
    }

    /// Adds models and usage, an agent at a time. Asking starts every agent, so an idle worker asks
    /// again only when one is installed or removed.
    pub async fn refresh_loop(
        self: Arc<Self>,
        mut facts: Capabilities,
        badge: watch::Receiver<WorkerEpoch>,
    ) -> Result<()> {
        loop {
            let mut latest = detect_capabilities(&self.site, &facts.version);
            for offer in &mut latest.agents {
                if let Some(known) = facts.agents.iter().find(|known| known.name == offer.name) {
                    offer.clone_from(known);
                }
            }
            if std::mem::replace(&mut facts, latest) != facts {
                self.describe(&facts, &badge).await?;
            }
            for index in 0..facts.agents.len() {
                let Some(agent) = agent::find_by_name(&facts.agents[index].name) else { continue };
                self.ensure_initialized(agent.name).await;
                let offer = &mut facts.agents[index];
                offer.models = self.ask(move |survey| survey.cached_models(agent, &[])).await;
                offer.usage = self.ask(move |survey| survey.fetch_usage(agent)).await;
                self.describe(&facts, &badge).await?;
            }
            let is_stale = async {
                sleep(agent::MODEL_CATALOG_TTL).await;
                self.session_finished.notified().await
            };
            tokio::select! {
                () = is_stale => {}
                () = self.agents_change(&facts) => {}
            }
        }
    }

    async fn agents_change(&self, facts: &Capabilities) {
        let names = |facts: &Capabilities| {
            Vec::from_iter(facts.agents.iter().map(|offer| offer.name.clone()))
        };
        while names(&detect_capabilities(&self.site, &facts.version)) == names(facts) {
            sleep(PATH_CHECKS).await;
        }
    }

    async fn describe(
        &self,
        facts: &Capabilities,
        badge: &watch::Receiver<WorkerEpoch>,
    ) -> Result<()> {
        let describe =
            UpdateCapabilities { worker: badge.borrow().clone(), capabilities: facts.clone() };
        if let Err(error) =
            self.site.client()?.call_with_retry(describe, agent::MODEL_CATALOG_TTL).await
        {
            tracing::warn!("cannot report our agents: {}", error.message);
        }
        Ok(())
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(Prober<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let site = self.site.clone();
        tokio::task::spawn_blocking(move || question(Prober::new(&site.env, &site.dirs))).await.ok()
    }
}

fn agents(site: &AppContext) -> impl Iterator<Item = &'static Agent> {
    agent::ALL_AGENTS.into_iter().filter(|agent| agent.find_executable(&site.env).is_ok())
}
