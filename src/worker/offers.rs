//! What the worker tells the store of its agents.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::sleep;

use crate::agent::{self, Agent, Engine, Survey};
use crate::backend::Site;
use crate::error::Result;
use crate::model::worker::{Facts, Offer};
use crate::ops::workers::{Badge, DescribeWorker};

/// How often we look whether an agent has come or gone.
const PATH_CHECKS: Duration = Duration::from_secs(10);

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

    /// Adds models and usage, an agent at a time. Asking starts every agent, so an idle worker asks
    /// again only when one is installed or removed.
    pub async fn keep_current(
        self: Arc<Self>,
        mut facts: Facts,
        badge: watch::Receiver<Badge>,
    ) -> Result<()> {
        loop {
            let mut latest = installed(&self.site, &facts.version);
            for offer in &mut latest.agents {
                if let Some(known) = facts.agents.iter().find(|known| known.name == offer.name) {
                    offer.clone_from(known);
                }
            }
            if std::mem::replace(&mut facts, latest) != facts {
                self.describe(&facts, &badge).await?;
            }
            for index in 0..facts.agents.len() {
                let Some(agent) = agent::named(&facts.agents[index].name) else { continue };
                self.first_start(agent.name).await;
                let offer = &mut facts.agents[index];
                offer.models = self.ask(move |survey| survey.cached_models(agent, &[])).await;
                offer.usage = self.ask(move |survey| survey.usage(agent)).await;
                self.describe(&facts, &badge).await?;
            }
            let is_stale = async {
                sleep(agent::CATALOG_HOLDS).await;
                self.has_worked.notified().await
            };
            tokio::select! {
                () = is_stale => {}
                () = self.agents_change(&facts) => {}
            }
        }
    }

    async fn agents_change(&self, facts: &Facts) {
        let names =
            |facts: &Facts| Vec::from_iter(facts.agents.iter().map(|offer| offer.name.clone()));
        while names(&installed(&self.site, &facts.version)) == names(facts) {
            sleep(PATH_CHECKS).await;
        }
    }

    async fn describe(&self, facts: &Facts, badge: &watch::Receiver<Badge>) -> Result<()> {
        let describe = DescribeWorker { worker: badge.borrow().clone(), facts: facts.clone() };
        if let Err(error) = self.site.client()?.insist(describe, agent::CATALOG_HOLDS).await {
            tracing::warn!("cannot report our agents: {}", error.message);
        }
        Ok(())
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
