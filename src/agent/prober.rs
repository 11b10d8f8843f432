//! Queries each installed agent for its version, its models and its quota usage.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Agent;
use super::probe::Probe;
use crate::error::{Error, ErrorKind, Result};
use crate::model::model_catalog::{Model, ModelCatalog, ModelCatalogStatus};
use crate::model::quota::{QuotaStatus, QuotaUsage, QuotaWindow};
use crate::model::{limits, text};
use crate::sys::dirs::Dirs;
use crate::sys::env::Env;
use crate::sys::fs;

/// The time for which a cached model catalog is used instead of asking the agent again.
pub const MODEL_CATALOG_TTL: Duration = Duration::from_mins(15);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(45);
/// The length at which an agent's error message or version is truncated.
const MAX_MESSAGE_CHARS: usize = 200;

/// One way to find out which models an agent offers.
#[derive(Debug)]
pub struct ModelSource {
    /// The name under which the source is shown to the user.
    pub label: &'static str,
    /// The kind of source. Callers can exclude sources by kind.
    pub kind: ModelSourceKind,
    /// The function that lists the models.
    pub read: fn(&Probe<'_>) -> Result<Vec<Model>>,
}

/// The method by which a [`ModelSource`] gets its list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelSourceKind {
    /// The source runs a command or makes a protocol request that needs no terminal.
    Scriptable,
    /// The source reads the agent's interactive screen.
    Interactive,
    /// The source gives a generic list, which does not depend on the user's account.
    Fallback,
}

/// A way to find out how much of its quota an agent's account has used.
#[derive(Debug)]
pub struct UsageSource {
    /// The name under which the source is shown to the user.
    pub label: &'static str,
    /// The function that reads the usage of each quota window.
    pub read: fn(&Probe<'_>) -> Result<Vec<QuotaWindow>>,
}

/// The settings with which agents are queried.
#[derive(Debug, Clone, Copy)]
pub struct Prober<'a> {
    /// The environment in which agents are looked up and run.
    pub env: &'a Env,
    /// Cyborgy's folders, whose cache holds the catalogs and the probes' working folders.
    pub dirs: &'a Dirs,
    /// The time that each agent has to answer one query.
    pub timeout: Duration,
}

impl<'a> Prober<'a> {
    /// Creates a prober with the default timeout.
    pub fn new(env: &'a Env, dirs: &'a Dirs) -> Self {
        Self { env, dirs, timeout: DEFAULT_TIMEOUT }
    }

    /// Runs `query` for all agents at once, and returns the results in the order of `agents`.
    ///
    /// Each agent gets a thread of its own, so an agent that hangs does not block the others.
    pub fn map_parallel<T: Send>(
        &self,
        agents: &[&'static Agent],
        query: impl Fn(&Self, &'static Agent) -> T + Sync,
    ) -> Vec<T> {
        std::thread::scope(|scope| {
            let mut threads = Vec::with_capacity(agents.len());
            for agent in agents {
                threads.push(scope.spawn(|| query(self, agent)));
            }
            let mut results = Vec::with_capacity(threads.len());
            for thread in threads {
                match thread.join() {
                    Ok(result) => results.push(result),
                    Err(panic) => std::panic::resume_unwind(panic),
                }
            }
            results
        })
    }

    /// Returns the version that the agent reports.
    pub fn version(&self, agent: &Agent) -> Result<String> {
        let probe = self.prepare_probe(agent)?;
        match probe.version() {
            Ok(version) => Ok(self.sanitize(&version)),
            Err(error) => Err(Error::failed(self.sanitize(&error.message))),
        }
    }

    /// Returns the cached catalog if it is younger than [`MODEL_CATALOG_TTL`], and otherwise
    /// fetches a new one.
    pub fn cached_models(&self, agent: &Agent, excluded: &[ModelSourceKind]) -> ModelCatalog {
        if let Ok(catalog) = self.read_cache(agent, excluded)
            && is_fresh(&catalog)
        {
            return catalog;
        }
        self.fetch_models(agent, excluded)
    }

    /// Tries the agent's model sources in order, skipping the `excluded` kinds. Returns and caches
    /// the first list that is not empty.
    ///
    /// A failure is reported through the catalog's status and reason.
    pub fn fetch_models(&self, agent: &Agent, excluded: &[ModelSourceKind]) -> ModelCatalog {
        let probe = match self.prepare_probe(agent) {
            Ok(probe) => probe,
            Err(error) if error.kind == ErrorKind::AgentMissing => {
                return empty_catalog(agent, ModelCatalogStatus::Unavailable, &[error.message]);
            }
            Err(error) => return empty_catalog(agent, ModelCatalogStatus::Error, &[error.message]),
        };

        let mut failures = Vec::new();
        let mut sources =
            agent.model_sources.iter().filter(|source| !excluded.contains(&source.kind)).peekable();
        while let Some(source) = sources.next() {
            let mut source_probe = probe.clone();
            if sources.peek().is_some() {
                // Hold back a fifth of the time for the later sources, in case this one hangs.
                let time_left = probe.deadline.saturating_duration_since(Instant::now());
                source_probe.deadline -= time_left / 5;
            }
            match (source.read)(&source_probe) {
                Ok(models) if models.is_empty() => {
                    failures.push(format!("{}: it listed no models", source.label));
                }
                Ok(models) => {
                    let catalog = catalog_from_source(agent, source, models, &failures);
                    if let Err(error) = self.write_cache(agent, excluded, &catalog) {
                        tracing::warn!(%error, "cannot cache a model catalog");
                    }
                    return catalog;
                }
                Err(error) => {
                    failures.push(format!("{}: {}", source.label, self.sanitize(&error.message)));
                }
            }
        }
        if failures.is_empty() {
            let reason = "its only sources were ruled out".to_owned();
            return empty_catalog(agent, ModelCatalogStatus::Unknown, &[reason]);
        }
        empty_catalog(agent, ModelCatalogStatus::Error, &failures)
    }

    /// Asks the agent how much of its quota is used. A failure is reported through the result's
    /// status and reason.
    pub fn fetch_usage(&self, agent: &'static Agent) -> QuotaUsage {
        let (status, reason, windows) = match self.read_quota_windows(agent) {
            Ok(windows) if windows.is_empty() => {
                let reason = "it reports no quota for this account".to_owned();
                (QuotaStatus::Unknown, Some(reason), windows)
            }
            Ok(windows) => (QuotaStatus::Known, None, windows),
            Err(error) if error.kind == ErrorKind::AgentMissing => {
                (QuotaStatus::Unavailable, Some(error.message), Vec::new())
            }
            Err(error) => (QuotaStatus::Unknown, Some(self.sanitize(&error.message)), Vec::new()),
        };
        QuotaUsage {
            name: agent.name.to_owned(),
            status,
            source: agent.usage_source.as_ref().map(|source| source.label.to_owned()),
            reason,
            fetched_at: Timestamp::now(),
            windows,
        }
    }

    fn read_quota_windows(&self, agent: &Agent) -> Result<Vec<QuotaWindow>> {
        // Prepare the probe first, so that a missing agent is reported as missing even if it has no
        // usage source.
        let probe = self.prepare_probe(agent)?;
        let Some(source) = &agent.usage_source else {
            return Err(Error::failed("it reports no quota"));
        };
        (source.read)(&probe)
    }

    /// Finds the agent's program, syncs its home folder and creates the folder that it runs in. The
    /// timeout starts when this returns.
    fn prepare_probe(&self, agent: &Agent) -> Result<Probe<'_>> {
        let program = agent.find_executable(self.env)?;
        for warning in &agent.sync_home(self.dirs) {
            tracing::warn!(warning, "syncing the agent's home folder gave a warning");
        }
        let working_dir = self.dirs.cache.join("probe").join(agent.name);
        fs::create_private_dir(&working_dir)?;
        Ok(Probe { env: self.env, program, working_dir, deadline: Instant::now() + self.timeout })
    }

    /// Makes text from an agent safe to show and to cache, by redacting secrets and shortening it
    /// to one line.
    fn sanitize(&self, message: &str) -> String {
        let mut message = message.to_owned();
        self.env.secrets().mask(&mut message);
        text::truncate(&text::one_line(&message), MAX_MESSAGE_CHARS).into_owned()
    }

    fn read_cache(&self, agent: &Agent, excluded: &[ModelSourceKind]) -> Result<ModelCatalog> {
        let path = self.cache_path(agent, excluded)?;
        let json = fs::read_text(&path, limits::CONFIG_FILE_BYTES)?;
        Ok(serde_json::from_str(&json)?)
    }

    fn write_cache(
        &self,
        agent: &Agent,
        excluded: &[ModelSourceKind],
        catalog: &ModelCatalog,
    ) -> Result<()> {
        let path = self.cache_path(agent, excluded)?;
        fs::create_private_dir(path.parent().unwrap_or(&path))?;
        fs::write_atomic(&path, serde_json::to_string(catalog)?.as_bytes())
    }

    /// Returns the path of the cached catalog. It depends on the program's path and on the excluded
    /// sources, because changing either may change the catalog.
    fn cache_path(&self, agent: &Agent, excluded: &[ModelSourceKind]) -> Result<PathBuf> {
        let program = agent.find_executable(self.env)?;
        let cache_key = text::short_digest([format!("{program:?} {excluded:?}")]);
        Ok(self.dirs.cache.join("models").join(format!("{}-{cache_key}.json", agent.name)))
    }
}

/// Returns whether a catalog is recent enough to reuse. A catalog dated in the future is stale.
fn is_fresh(catalog: &ModelCatalog) -> bool {
    let signed_age = Timestamp::now().duration_since(catalog.fetched_at);
    Duration::try_from(signed_age).is_ok_and(|age| age < MODEL_CATALOG_TTL)
}

/// Builds a catalog without models, whose reason lists the `failures`.
fn empty_catalog(agent: &Agent, status: ModelCatalogStatus, failures: &[String]) -> ModelCatalog {
    let reason = if failures.is_empty() { None } else { Some(failures.join("; ")) };
    ModelCatalog {
        tool: agent.name.to_owned(),
        status,
        source: None,
        reason,
        fetched_at: Timestamp::now(),
        models: Vec::new(),
    }
}

/// Builds a catalog of the models that `source` listed, without duplicates. `failures` says why the
/// sources before it gave no list.
fn catalog_from_source(
    agent: &Agent,
    source: &ModelSource,
    mut models: Vec<Model>,
    failures: &[String],
) -> ModelCatalog {
    let mut seen_ids = BTreeSet::new();
    models.retain(|model| seen_ids.insert(model.id.clone()));
    let status = match source.kind {
        ModelSourceKind::Scriptable | ModelSourceKind::Interactive => ModelCatalogStatus::Ok,
        ModelSourceKind::Fallback => ModelCatalogStatus::Fallback,
    };
    ModelCatalog {
        source: Some(source.label.to_owned()),
        models,
        ..empty_catalog(agent, status, failures)
    }
}
