//! What the worker tells the store of its agents.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OnceCell, watch};

use crate::agent::{self, Agent, Engine, Survey};
use crate::backend::Site;
use crate::error::Result;
use crate::model::worker::{Facts, Offer};
use crate::ops::workers::{Badge, DescribeWorker};

/// As long as a model catalog is cached.
const SURVEY_HOLDS: Duration = Duration::from_secs(15 * 60);

/// Which agents there are. It starts none of them, so a worker registers at once.
pub fn installed(site: &Site, version: &str) -> Facts {
    let names = agents(site).map(|agent| agent.name).chain([Engine::Mock.name()]);
    let offers = names.map(|name| Offer { name: name.to_owned(), models: None, usage: None });
    Facts { version: version.to_owned(), agents: offers.collect() }
}

/// The agents of this machine.
pub struct Stock {
    site: Site,
    /// For each of `agent::ALL`, set once it has been started.
    has_started: [OnceCell<()>; agent::ALL.len()],
    pub has_worked: Notify,
}

impl Stock {
    pub fn of(site: &Site) -> Self {
        Self { site: site.clone(), has_started: Default::default(), has_worked: Notify::new() }
    }

    /// An agent sets up its files when it first starts, and OpenCode fails if two do so at once.
    /// So one start comes before all others: the one that asks for its models.
    pub async fn first_start(&self, name: &str) {
        for (&agent, once) in
            agent::ALL.iter().zip(&self.has_started).filter(|(agent, _)| agent.name == name)
        {
            once.get_or_init(|| async {
                _ = self.ask(move |survey| survey.cached_models(agent, &[])).await
            })
            .await;
        }
    }

    /// Adds models and usage, an agent at a time. Asking starts every agent, so an idle worker does not ask again.
    pub async fn keep_current(
        self: Arc<Self>,
        mut facts: Facts,
        badge: watch::Receiver<Badge>,
    ) -> Result<()> {
        loop {
            for agent in agents(&self.site) {
                self.first_start(agent.name).await;
                let models = self.ask(move |survey| survey.cached_models(agent, &[])).await;
                let usage = self.ask(move |survey| survey.usage(agent)).await;
                let latest = installed(&self.site, &facts.version);
                let mut known = std::mem::replace(&mut facts, latest).agents;
                known.insert(0, Offer { name: agent.name.to_owned(), models, usage });
                for offer in &mut facts.agents {
                    known
                        .iter()
                        .find(|known| known.name == offer.name)
                        .into_iter()
                        .for_each(|known| offer.clone_from(known));
                }
                let describe =
                    DescribeWorker { worker: badge.borrow().clone(), facts: facts.clone() };
                if let Err(error) = self.site.client()?.insist(describe, SURVEY_HOLDS).await {
                    tracing::warn!(
                        "cannot report the models and usage of {}: {}",
                        agent.name,
                        error.message
                    );
                }
            }
            tokio::time::sleep(SURVEY_HOLDS).await;
            self.has_worked.notified().await;
        }
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(Survey<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let site = self.site.clone();
        tokio::task::spawn_blocking(move || question(Survey::of(&site.env, &site.dirs))).await.ok()
    }
}

fn agents(site: &Site) -> impl Iterator<Item = &'static Agent> {
    agent::ALL.into_iter().filter(|agent| agent.locate(&site.env).is_ok())
}
