//! Defines the state that a manager saves to disk: which runtime is active, and which have failed.

use std::fmt;

use jiff::Timestamp;
use semver::Version;
use serde::{Deserialize, Serialize};

use crate::model::release_target::PinnedRelease;
use crate::model::time::timestamp_as_millis;

/// A version of the program that a worker can run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    /// The manager's own binary, which is the last resort.
    #[default]
    Own,
    /// A release that the server has advertised.
    Release(PinnedRelease),
}

impl Runtime {
    /// Returns the version of a release, or `None` for the manager's own binary.
    pub fn version(&self) -> Option<&Version> {
        match self {
            Self::Own => None,
            Self::Release(release) => Some(&release.version),
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own => f.write_str("the manager's own binary"),
            Self::Release(release) => write!(f, "release {}", release.version),
        }
    }
}

/// The state that is saved to disk, and so outlives the manager process.
///
/// `serde(rename)` keeps the JSON keys that are used in saved state files.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ManagerState {
    /// The runtime that workers are started from, except during an update.
    pub active: Runtime,
    /// The runtime that a rollback returns to.
    pub previous: Runtime,
    /// The newest version that has been active and was not rolled back. No older version is
    /// installed.
    #[serde(rename = "floor")]
    pub min_version: Option<Version>,
    /// The value of `min_version` that a rollback restores.
    #[serde(rename = "previous_floor")]
    pub previous_min_version: Option<Version>,
    /// The digest of the last release target that the server advertised.
    #[serde(rename = "advert")]
    pub release_target_digest: String,
    /// The runtimes that have failed, with the most recent failure first.
    pub quarantine: Vec<QuarantinedRuntime>,
    /// The runtime that should be active.
    pub wanted: Runtime,
    /// The explanation of `wanted` that is shown to the user.
    #[serde(rename = "why_wanted")]
    pub wanted_reason: String,
}

impl ManagerState {
    /// Makes `runtime` the active runtime, and remembers what a rollback has to restore.
    pub fn activate(&mut self, runtime: Runtime) {
        self.previous_min_version = self.min_version.clone();
        // The manager's own binary has the version `None`, which is less than any `Some`, so it
        // leaves the minimum unchanged.
        self.min_version = self.min_version.take().max(runtime.version().cloned());
        // There is no rollback from the manager's own binary, so no previous release is kept.
        self.previous = if runtime == Runtime::Own { Runtime::Own } else { self.active.clone() };
        self.active = runtime;
    }

    /// Lets every quarantined runtime be tried again at `deadline` at the latest.
    pub fn end_quarantines_by(&mut self, deadline: Timestamp) {
        for entry in &mut self.quarantine {
            entry.retry_at = entry.retry_at.min(deadline);
        }
    }
}

/// A runtime that has failed, and is not tried again for a while.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuarantinedRuntime {
    pub runtime: Runtime,
    /// The cause of the latest failure.
    pub reason: String,
    /// The number of times that the runtime has been quarantined.
    pub failures: u32,
    /// The time from which the runtime may be tried again.
    #[serde(with = "timestamp_as_millis")]
    pub retry_at: Timestamp,
}
