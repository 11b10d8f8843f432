//! Defines what a page can ask a worker to do in a folder, outside any session.
//!
//! These are the jobs that need a machine's files, or its access to Git hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::name::Name;
use super::sandbox::SandboxSettings;

/// What a worker is to do in a folder.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FolderTask {
    /// Check that a session could work there.
    Check { needs_repository: bool },
    /// Start a pipeline run, which then goes on by itself.
    StartRun(Box<NewRun>),
    /// Install the skills at `source`, which is a path or the address of a Git repository.
    InstallSkills { source: String, name: Option<Name>, global: bool, force: bool },
    /// Fetch a stored skill from its source again. Without a name, fetch all that have a source.
    UpdateSkills { name: Option<Name>, force: bool },
    /// Turn a conversation in the machine's history into a session.
    AdoptConversation { id: String, agent: Option<String>, approves_all: bool },
    /// Trust the items with these digests, and then list all that needs trust there.
    Trust { digests: BTreeSet<String> },
    /// Withdraw all trust there, and then list all that needs it.
    RevokeTrust,
}

impl FolderTask {
    /// Returns whether doing the task twice would start two sessions.
    pub fn starts_session(&self) -> bool {
        matches!(self, Self::StartRun(_) | Self::AdoptConversation { .. })
    }
}

/// The task of a pipeline run, and the options of `cybervisor run` that cannot change later.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NewRun {
    /// The secret that identifies the run's session.
    pub session_key: String,
    pub prompt: String,
    pub config: Option<String>,
    pub start_stage: Option<String>,
    pub has_worktree: bool,
    pub options: RunOptions,
}

/// The options that `cybervisor run` and `cybervisor resume` have in common.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunOptions {
    pub agent: Option<String>,
    pub model: Option<String>,
    pub role: Option<Name>,
    pub fallbacks: Vec<String>,
    pub checks: Vec<String>,
    pub skips_checks: bool,
    pub end_after: Option<String>,
    pub max_visits: Option<u32>,
    pub stage_timeout: Option<Duration>,
    pub stall_timeout: Option<Duration>,
    pub waits_for_reset: bool,
    pub budget: Budget,
    pub sandbox: SandboxSettings,
}

/// Something that runs, or is fetched, only if the user has agreed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TrustSummary {
    pub title: String,
    /// All that it would run or fetch.
    pub detail: String,
    /// A digest that changes whenever the item does.
    pub digest: String,
    pub is_trusted: bool,
}
