//! Defines what a page can ask a worker to do in a folder, outside any session.
//!
//! These are the jobs that need a machine's files, or its access to Git hosts.

use std::collections::BTreeSet;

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
    /// Install the skills at `source`, which is a folder or the address of a Git repository.
    InstallSkills { source: String, global: bool, force: bool },
    /// Fetch a stored skill from its source again.
    UpdateSkill { name: Name, force: bool },
    /// Turn a conversation in the machine's history into a session.
    AdoptConversation { id: String },
    /// Trust the items with these digests, and then list all that needs trust there.
    Trust { digests: BTreeSet<String> },
    /// Withdraw all trust there, and then list all that needs it.
    RevokeTrust,
}

/// The task and the options of a pipeline run. Each option is that of `cybervisor run`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NewRun {
    /// The secret that identifies the run's session.
    pub session_key: String,
    pub prompt: String,
    pub config: Option<String>,
    pub agent: Option<String>,
    pub model: Option<String>,
    pub role: Option<Name>,
    pub fallback: Option<String>,
    pub checks: Vec<String>,
    pub skips_checks: bool,
    pub has_worktree: bool,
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
