//! Defines a workspace, which is a project with one id that all of its checkouts share.
//!
//! `serde(rename)` keeps the older JSON keys, which other releases send and expect.

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::role::Role;
use super::session::Lease;
use super::skill::ActiveSkill;
use super::text;

/// The context from which an operation is called: the workspace, and the agent if there is one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub workspace: WorkspaceIdentity,
    /// The role that was chosen for this launch, which overrides the workspace's role.
    pub role: Option<Name>,
    /// The name of the calling agent, if it is known.
    pub agent: Option<String>,
    /// Whether the call comes through MCP. An MCP client does not have to give its name, so `agent`
    /// alone does not tell an agent from a person.
    #[serde(default)]
    pub is_tool_call: bool,
    /// The restrictions that apply if a `session::Runner` forwards this call for its agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_scope: Option<AgentScope>,
}

impl Caller {
    /// Returns the caller for a person who names a workspace by its id instead of working in one of
    /// its folders.
    pub fn in_workspace(id: &str) -> Self {
        Self {
            workspace: WorkspaceIdentity::from_id(id.to_owned()),
            role: None,
            agent: None,
            is_tool_call: false,
            agent_scope: None,
        }
    }
}

/// The workspace id of a folder, and the ids that the folder had before.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkspaceIdentity {
    pub id: String,
    /// The path-based ids that this folder had while it, or the folder that it was cloned from, had
    /// no Git origin. The contents of those workspaces move to `id` automatically, with two
    /// exceptions. Notes stay behind if the move would share them with other users, and nothing
    /// moves from a workspace that has a note older than `folder_created_at`.
    #[serde(rename = "formerly")]
    pub auto_merge_ids: Vec<String>,
    /// The creation time of the oldest of the folders that `auto_merge_ids` refer to, if the file
    /// system records it. An older note must be from another project that had the same path.
    #[serde(default)]
    pub folder_created_at: Option<jiff::Timestamp>,
    /// Whether this same folder has been seen with one of `auto_merge_ids`. If not, a workspace in
    /// that list is merged only if it has a note, because only a note's age can show that the
    /// workspace belongs to this folder.
    #[serde(default)]
    pub was_seen_before: bool,
    /// Every id other than `id` that this folder or its path has had. The user is told what those
    /// workspaces still contain.
    #[serde(default)]
    pub previous_ids: Vec<String>,
    /// Whether the folder's id changed so recently that each launch should tell the user about it.
    #[serde(skip)]
    pub id_changed_recently: bool,
}

impl WorkspaceIdentity {
    /// Creates an identity that has no earlier ids.
    pub fn from_id(id: String) -> Self {
        Self {
            id,
            auto_merge_ids: Vec::new(),
            folder_created_at: None,
            was_seen_before: false,
            previous_ids: Vec::new(),
            id_changed_recently: false,
        }
    }
}

/// A summary of what one user has in one workspace.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkspaceSummary {
    pub id: String,
    /// The number of notes.
    pub notes: usize,
    /// The number of enabled skills.
    pub skills: usize,
    #[serde(default)]
    pub mcp_servers: usize,
    pub role: Option<String>,
    /// Whether the user shares their notes in this workspace with the other users.
    pub is_shared: bool,
}

impl WorkspaceSummary {
    /// Describes what the workspace contains, as in `2 notes, the role reviewer`.
    pub fn describe_contents(&self) -> String {
        let mut parts = vec![text::plural(self.notes, "note")];
        if self.skills > 0 {
            parts.push(text::plural(self.skills, "skill"));
        }
        if self.mcp_servers > 0 {
            parts.push(text::plural(self.mcp_servers, "MCP server"));
        }
        if let Some(role) = &self.role {
            parts.push(format!("the role {role}"));
        }
        parts.join(", ")
    }

    /// Returns a message that tells the user that the current folder no longer belongs to this
    /// workspace, and how to merge the two.
    pub fn merge_notice(&self) -> String {
        let quoted_id = shlex::try_quote(&self.id).unwrap_or_default();
        format!(
            "this folder had another workspace, {}, with {}. If that is the same project, run \
             `cyborgy workspace merge {quoted_id}`",
            self.id,
            self.describe_contents()
        )
    }
}

/// The role and the skills that an agent gets when it is launched in a workspace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workspace {
    pub id: String,
    pub role: Option<Role>,
    /// The enabled skills: those of the role, the project file, the workspace and the user.
    pub skills: Vec<ActiveSkill>,
}

/// Marks a call that a `session::Runner` forwards for the agent that it controls. Such a call may
/// use the workspace, the user's memory and the library, but can change neither the library nor the
/// account, whatever the runner's own token allows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentScope {
    /// The runner's lease on the current turn, which gives the agent access to that turn's session.
    pub lease: Option<Lease>,
}
