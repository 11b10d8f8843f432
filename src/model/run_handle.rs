//! Says where a pipeline run is, so that its page can act on it.

use serde::{Deserialize, Serialize};

/// What a worker needs in order to act on a run, and the actions that make sense.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunHandle {
    pub id: String,
    /// The id of the machine that has the run.
    pub device: String,
    /// The folder in which the run was started.
    pub folder: String,
    pub is_resumable: bool,
    /// Whether the run has changed a file, or may have.
    pub has_changes: bool,
    pub is_undone: bool,
    /// The branch of the run's own worktree, once the run has committed its work there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<RunBranch>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunBranch {
    pub name: String,
    /// The commit from which the branch was made.
    pub base_commit: Option<String>,
}
