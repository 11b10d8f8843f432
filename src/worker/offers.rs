//! What the worker tells the store of its agents.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::agent::{self, Agent, Engine, Survey};
use crate::backend::Site;
use crate::error::Result;
use crate::model::worker::{Facts, Offer};
use crate::ops::workers::{Badge, DescribeWorker};

/// As long as a model catalog is cached.
const SURVEY_HOLDS: Duration = Duration::from_secs(15 * 60);

/// Which agents there are. It starts none of them, so a worker registers at once.
pub fn installed(site: &Site) -> Facts {
    let names = agents(site).map(|agent| agent.name).chain([Engine::Mock.name()]);
    let offers = names.map(|name| Offer { name: name.to_owned(), models: None, usage: None });
    Facts { version: env!("CARGO_PKG_VERSION").to_owned(), agents: offers.collect() }
}

/// Adds models and usage, an agent at a time. Asking starts every agent, so an idle worker does not ask again.
pub async fn keep_current(
    site: Site,
    badge: watch::Receiver<Badge>,
    has_worked: Arc<Notify>,
) -> Result<()> {
    let mut facts = installed(&site);
    loop {
        let known = std::mem::replace(&mut facts, installed(&site)).agents;
        for offer in &mut facts.agents {
            if let Some(old) = known.iter().find(|old| old.name == offer.name) {
                offer.clone_from(old);
            }
        }
        for agent in agents(&site) {
            let here = site.clone();
            let Ok(surveyed) = tokio::task::spawn_blocking(move || survey(&here, agent)).await
            else {
                continue;
            };
            if let Some(offer) = facts.agents.iter_mut().find(|offer| offer.name == agent.name) {
                *offer = surveyed;
            }
            let describe = DescribeWorker { worker: badge.borrow().clone(), facts: facts.clone() };
            if let Err(error) = site.client()?.insist(describe, SURVEY_HOLDS).await {
                tracing::warn!(
                    "cannot report the models and usage of {}: {}",
                    agent.name,
                    error.message
                );
            }
        }
        tokio::time::sleep(SURVEY_HOLDS).await;
        has_worked.notified().await;
    }
}

fn agents(site: &Site) -> impl Iterator<Item = &'static Agent> {
    agent::ALL.into_iter().filter(|agent| agent.locate(&site.env).is_ok())
}

fn survey(site: &Site, agent: &'static Agent) -> Offer {
    let survey = Survey::of(&site.env, &site.dirs);
    Offer {
        name: agent.name.to_owned(),
        models: Some(survey.cached_models(agent, &[])),
        usage: Some(survey.usage(agent)),
    }
}
