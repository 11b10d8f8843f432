//! Finds out what each installed agent offers: its version, models and quota.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Agent;
use super::probe::Probe;
use crate::error::{Error, ErrorKind, Result};
use crate::model::model_catalog::{self, Model, ModelCatalog};
use crate::model::quota::{self, QuotaUsage, QuotaWindow};
use crate::model::{limits, text};
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;
use crate::sys::fs;

pub const MODEL_CATALOG_TTL: Duration = Duration::from_mins(15);
const REASON_CHARS: usize = 200;

/// One way to learn an agent's models.
#[derive(Debug)]
pub struct ModelSource {
    pub label: &'static str,
    pub kind: ModelSourceKind,
    pub read: fn(&Probe<'_>) -> Result<Vec<Model>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelSourceKind {
    Scriptable,
    Interactive,
    /// It does not depend on the account.
    Fallback,
}

#[derive(Debug)]
pub struct UsageSource {
    pub label: &'static str,
    pub read: fn(&Probe<'_>) -> Result<Vec<QuotaWindow>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Prober<'a> {
    pub env: &'a Env,
    pub dirs: &'a Dirs,
    /// For each agent.
    pub timeout: Duration,
}

impl<'a> Prober<'a> {
    pub fn new(env: &'a Env, dirs: &'a Dirs) -> Self {
        Self { env, dirs, timeout: Duration::from_secs(45) }
    }

    /// Asks all agents at once, so that one that hangs costs only its own deadline.
    pub fn map_parallel<T: Send>(
        &self,
        agents: &[&'static Agent],
        ask: impl Fn(&Self, &'static Agent) -> T + Sync,
    ) -> Vec<T> {
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                agents.iter().map(|agent| scope.spawn(|| ask(self, agent))).collect();
            threads
                .into_iter()
                .map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        })
    }

    pub fn version(&self, agent: &Agent) -> Result<String> {
        let version = self
            .probe(agent)?
            .version()
            .map_err(|error| Error::failed(self.reason(&error.message)))?;
        Ok(self.reason(&version))
    }

    /// The catalog from the last 15 minutes, or else a fresh one.
    pub fn cached_models(&self, agent: &Agent, excluded: &[ModelSourceKind]) -> ModelCatalog {
        let cached = self.cache_file(agent, excluded).and_then(|path| {
            Ok(serde_json::from_str::<ModelCatalog>(&fs::read_text(
                &path,
                limits::CONFIG_FILE_BYTES,
            )?)?)
        });
        let is_fresh = |catalog: &ModelCatalog| {
            Timestamp::now()
                .duration_since(catalog.fetched_at)
                .try_into()
                .is_ok_and(|age: Duration| age < MODEL_CATALOG_TTL)
        };
        cached.ok().filter(is_fresh).unwrap_or_else(|| self.fetch_models(agent, excluded))
    }

    /// Tries the agent's sources in order, and keeps the first list that one gives.
    pub fn fetch_models(&self, agent: &Agent, excluded: &[ModelSourceKind]) -> ModelCatalog {
        let catalog = |status, source: Option<&str>, reasons: &[String], models| ModelCatalog {
            tool: agent.name.to_owned(),
            status,
            source: source.map(str::to_owned),
            reason: (!reasons.is_empty()).then(|| reasons.join("; ")),
            fetched_at: Timestamp::now(),
            models,
        };
        let probe = match self.probe(agent) {
            Ok(probe) => probe,
            Err(error) if error.kind == ErrorKind::AgentMissing => {
                return catalog(
                    model_catalog::ModelCatalogStatus::Unavailable,
                    None,
                    &[error.message],
                    Vec::new(),
                );
            }
            Err(error) => {
                return catalog(
                    model_catalog::ModelCatalogStatus::Error,
                    None,
                    &[error.message],
                    Vec::new(),
                );
            }
        };

        let mut reasons = Vec::new();
        let mut sources =
            agent.model_sources.iter().filter(|source| !excluded.contains(&source.kind)).peekable();
        while let Some(source) = sources.next() {
            // A source that hangs leaves some time for the next.
            let spare = if sources.peek().is_some() {
                probe.deadline.saturating_duration_since(Instant::now()) / 5
            } else {
                Duration::ZERO
            };
            match (source.read)(&Probe { deadline: probe.deadline - spare, ..probe.clone() }) {
                Ok(mut models) if !models.is_empty() => {
                    let mut seen = BTreeSet::new();
                    models.retain(|model| seen.insert(model.id.clone()));
                    let status = if source.kind == ModelSourceKind::Fallback {
                        model_catalog::ModelCatalogStatus::Fallback
                    } else {
                        model_catalog::ModelCatalogStatus::Ok
                    };
                    let catalog = catalog(status, Some(source.label), &reasons, models);
                    if let Err(error) = self.cache(agent, excluded, &catalog) {
                        tracing::warn!(%error, "cannot cache a model catalog");
                    }
                    return catalog;
                }
                Ok(_) => reasons.push(format!("{}: it listed no models", source.label)),
                Err(error) => {
                    reasons.push(format!("{}: {}", source.label, self.reason(&error.message)))
                }
            }
        }
        if reasons.is_empty() {
            return catalog(
                model_catalog::ModelCatalogStatus::Unknown,
                None,
                &["its only sources were ruled out".to_owned()],
                Vec::new(),
            );
        }
        catalog(model_catalog::ModelCatalogStatus::Error, None, &reasons, Vec::new())
    }

    pub fn fetch_usage(&self, agent: &'static Agent) -> QuotaUsage {
        let silent = || Error::failed("it reports no quota");
        let windows = self
            .probe(agent)
            .and_then(|probe| (agent.usage_source.as_ref().ok_or_else(silent)?.read)(&probe));
        let (status, reason, windows) = match windows {
            Ok(windows) if windows.is_empty() => (
                quota::QuotaStatus::Unknown,
                Some("it reports no quota for this account".to_owned()),
                windows,
            ),
            Ok(windows) => (quota::QuotaStatus::Known, None, windows),
            Err(error) if error.kind == ErrorKind::AgentMissing => {
                (quota::QuotaStatus::Unavailable, Some(error.message), Vec::new())
            }
            Err(error) => {
                (quota::QuotaStatus::Unknown, Some(self.reason(&error.message)), Vec::new())
            }
        };
        let source = agent.usage_source.as_ref().map(|source| source.label.to_owned());
        QuotaUsage {
            name: agent.name.to_owned(),
            status,
            source,
            reason,
            fetched_at: Timestamp::now(),
            windows,
        }
    }

    fn probe(&self, agent: &Agent) -> Result<Probe<'_>> {
        let program = agent.find_executable(self.env)?;
        agent.sync_home(self.dirs).iter().for_each(|news| tracing::warn!(news));
        let folder = self.dirs.cache.join("probe").join(agent.name);
        fs::create_private_dir(&folder)?;
        Ok(Probe {
            env: self.env,
            program,
            working_dir: folder,
            deadline: Instant::now() + self.timeout,
        })
    }

    /// An agent's own words, fit to show and to cache.
    fn reason(&self, message: &str) -> String {
        let mut message = message.to_owned();
        self.env.secrets().mask(&mut message);
        text::truncate(&text::one_line(&message), REASON_CHARS).into_owned()
    }

    fn cache(
        &self,
        agent: &Agent,
        excluded: &[ModelSourceKind],
        catalog: &ModelCatalog,
    ) -> Result<()> {
        let path = self.cache_file(agent, excluded)?;
        fs::create_private_dir(path.parent().unwrap_or(&path))?;
        fs::write_atomic(&path, serde_json::to_string(catalog)?.as_bytes())
    }

    /// Another program, or another choice of sources, gives another catalog.
    fn cache_file(&self, agent: &Agent, excluded: &[ModelSourceKind]) -> Result<PathBuf> {
        let key =
            text::short_digest([format!("{:?} {excluded:?}", agent.find_executable(self.env)?)]);
        Ok(self.dirs.cache.join("models").join(format!("{}-{key}.json", agent.name)))
    }
}
