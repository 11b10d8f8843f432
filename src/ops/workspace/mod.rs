//! The operations that read a workspace's role, skills and notes, and that share its notes.

mod merge;

use serde::{Deserialize, Serialize};

pub(super) use self::merge::migrate_from_former_id;
pub use self::merge::{ListUnmergedWorkspaces, MergeWorkspace, SummarizeWorkspaces};
use super::effective_role::effective_role_name;
use super::memory::{self, ListMemories};
use super::sharing::{share, sharers};
use super::skills::enabled;
use super::{Op, OpContext, instructions, mcp_servers, roles, tombstones};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::instructions::Instructions;
use crate::model::mcp_server::ActiveServer;
use crate::model::memory::Memory;
use crate::model::role::Role;
use crate::model::workspace::{Workspace, WorkspaceSummary};
use crate::prompt::brief::{self, SkillCatalog};
use crate::store::Db;

/// Returns the caller's workspace, with the role that is in effect and all the enabled skills.
///
/// A chosen role that the store does not have is left out, as the project file may define it.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetWorkspace;

impl Op for GetWorkspace {
    const NAME: &'static str = "workspace/get";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Workspace;

    async fn run(self, cx: &OpContext<'_>) -> Result<Workspace> {
        PreviewWorkspace { max_skills: u32::MAX }.run(cx).await
    }
}

/// Returns what [`GetWorkspace`] does, but with only the first `max_skills` skills.
#[derive(Debug, Serialize, Deserialize)]
pub struct PreviewWorkspace {
    pub max_skills: u32,
}

impl Op for PreviewWorkspace {
    const NAME: &'static str = "workspace/preview";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Workspace;

    async fn run(self, cx: &OpContext<'_>) -> Result<Workspace> {
        let mut db = cx.store.read().await?;
        let role = effective_role(&mut db, cx).await?;
        let role_name = role.as_ref().map(|role| &role.name);
        let skills = enabled::list_first(&mut db, cx, role_name, self.max_skills).await?;
        Ok(Workspace { id: cx.workspace().to_owned(), role, skills })
    }
}

/// Returns the briefing, which is everything that launching an agent needs from the store, in a
/// single request.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GetBriefing {
    /// The files that the agent gets in another way, so that their imported notes are left out.
    pub known_files: Vec<String>,
}

/// The result of [`GetBriefing`].
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Briefing {
    pub role: Option<Role>,
    pub catalog: SkillCatalog,
    /// The pinned notes, followed by the newest of the others.
    pub notes: Vec<Memory>,
    pub instructions: Vec<Instructions>,
    pub mcp_servers: Vec<ActiveServer>,
    /// The earlier workspaces of the caller's folder that still have notes, skills or a role.
    pub unmerged_workspaces: Vec<WorkspaceSummary>,
}

impl Op for GetBriefing {
    const NAME: &'static str = "workspace/briefing";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Briefing;

    /// In an outage, the briefing that was fetched for another agent is far better than none.
    fn cache_key(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Briefing> {
        let mut db = cx.store.read().await?;
        let role = effective_role(&mut db, cx).await?;
        let role_name = role.as_ref().map(|role| &role.name);
        let catalog = enabled::catalog(&mut db, cx, role_name).await?;
        let notes = pinned_and_newest_notes(&mut db, cx, self.known_files).await?;
        let instructions = instructions::list(&mut db, cx).await?;
        let mcp_servers = mcp_servers::list(&mut db, cx, role_name).await?;
        let unmerged_workspaces = merge::unmerged_workspaces(&mut db, cx).await?;
        Ok(Briefing { role, catalog, notes, instructions, mcp_servers, unmerged_workspaces })
    }
}

/// Returns up to [`brief::MAX_NOTES`] pinned notes, followed by up to as many of the newest others.
async fn pinned_and_newest_notes(
    db: &mut Db,
    cx: &OpContext<'_>,
    excluded_sources: Vec<String>,
) -> Result<Vec<Memory>> {
    let request =
        ListMemories { limit: Some(brief::MAX_NOTES), excluded_sources, ..ListMemories::default() };
    let mut notes = memory::list(db, cx, &request).await?;
    // Pinned notes are listed first and count towards the limit. If there are any, the others are
    // read with a limit of their own, so that the pinned ones cannot crowd them out.
    if notes.iter().any(|note| note.pinned) {
        notes.retain(|note| note.pinned);
        let unpinned_request = ListMemories { unpinned: true, ..request };
        notes.extend(memory::list(db, cx, &unpinned_request).await?);
    }
    Ok(notes)
}

/// Starts or stops sharing the user's notes in the caller's workspace with the team. Returns the
/// number of notes that the user has there.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShareWorkspace {
    pub is_shared: bool,
}

impl Op for ShareWorkspace {
    const NAME: &'static str = "workspace/share";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = usize;

    async fn run(self, cx: &OpContext<'_>) -> Result<usize> {
        let mut db = cx.store.write().await?;
        if self.is_shared {
            share(&mut db, cx.user, cx.workspace()).await?;
        } else {
            let sql = "DELETE FROM shared_workspaces WHERE owner = $1 AND workspace = $2
                       RETURNING workspace";
            tombstones::delete_and_record(&mut db, sql, cx.user, &[cx.workspace()]).await?;
        }
        let note_count: i64 = sqlx::query_scalar(
            "SELECT COUNT(*) FROM memories
             WHERE owner = $1 AND workspace = $2 AND forgotten_at IS NULL",
        )
        .bind(cx.user)
        .bind(cx.workspace())
        .fetch_one(&mut *db)
        .await?;
        db.commit().await?;
        Ok(note_count as usize)
    }
}

/// Returns the names of the users who share their notes in the caller's workspace.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetSharers;

impl Op for GetSharers {
    const NAME: &'static str = "workspace/sharers";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<String>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<String>> {
        let mut db = cx.store.read().await?;
        sharers(&mut db, cx).await
    }
}

/// Lists what [`ListWorkspaces`] does, and the workspaces in which the user has sessions, a role or
/// skills.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListProjects;

impl Op for ListProjects {
    const NAME: &'static str = "workspace/projects";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<String>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<String>> {
        let sql = "SELECT workspace FROM sessions WHERE owner = $1 AND workspace > ''
                   UNION SELECT workspace FROM assigned_roles WHERE owner = $1
                   UNION SELECT workspace FROM enabled_skills WHERE owner = $1 AND workspace > ''";
        let mut ids = sqlx::query_scalar(sql).bind(cx.user).fetch_all(cx.store.read_pool()).await?;
        ids.extend(ListWorkspaces.run(cx).await?);
        ids.sort();
        ids.dedup();
        Ok(ids)
    }
}

/// Lists the ids of the workspaces in which the user has notes, or in which anyone shares notes.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListWorkspaces;

impl Op for ListWorkspaces {
    const NAME: &'static str = "workspace/list";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Vec<String>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<String>> {
        // The recursion is a skip scan: each step seeks to the next workspace in the index. A plain
        // `SELECT DISTINCT` would visit every note.
        let ids = sqlx::query_scalar(
            "WITH RECURSIVE with_notes (id) AS (
                 SELECT MIN(workspace) FROM memories
                 WHERE owner = $1 AND workspace > '' AND forgotten_at IS NULL
                 UNION ALL SELECT (
                     SELECT MIN(workspace) FROM memories
                     WHERE owner = $1 AND workspace > with_notes.id AND forgotten_at IS NULL
                 ) FROM with_notes WHERE id IS NOT NULL
             )
             SELECT id FROM with_notes WHERE id IS NOT NULL
             UNION SELECT workspace FROM shared_workspaces ORDER BY 1",
        )
        .bind(cx.user)
        .fetch_all(cx.store.read_pool())
        .await?;
        Ok(ids)
    }
}

/// Returns the role that the caller has chosen, or else the one assigned to the workspace.
async fn effective_role(db: &mut Db, cx: &OpContext<'_>) -> Result<Option<Role>> {
    let Some(name) = effective_role_name(db, cx).await? else { return Ok(None) };
    roles::find(db, &name).await
}
