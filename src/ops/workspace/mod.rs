//! What a workspace has, and who may read its notes.

mod merge;

use serde::{Deserialize, Serialize};

pub(super) use self::merge::migrate_from_former_id;
pub use self::merge::{ListUnmergedWorkspaces, MergeWorkspace, SummarizeWorkspaces};
use super::memory::{self, ListMemories};
use super::skills::enabled;
use super::{Op, OpContext, roles, tombstones};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::brief::{self, SkillCatalog};
use crate::model::memory::Memory;
use crate::model::role::Role;
use crate::model::workspace::{Workspace, WorkspaceSummary};
use crate::store::Db;

#[derive(Debug, Serialize, Deserialize)]
pub struct GetWorkspace;

impl Op for GetWorkspace {
    const NAME: &'static str = "workspace/get";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Workspace;

    async fn run(self, cx: &OpContext<'_>) -> Result<Workspace> {
        let mut db = cx.store.read().await?;
        let role = role_in_effect(&mut db, cx).await?;
        let skills = enabled::list(&mut db, cx, role.as_ref().map(|role| &role.name)).await?;
        Ok(Workspace { id: cx.workspace().to_owned(), role, skills })
    }
}

/// All that a launch needs from the store, in one trip.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetBriefing;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Briefing {
    pub role: Option<Role>,
    pub catalog: SkillCatalog,
    /// The pinned and newest ones.
    pub notes: Vec<Memory>,
    /// The caller's earlier workspaces that still hold something.
    #[serde(default)]
    pub unmerged_workspaces: Vec<WorkspaceSummary>,
}

impl Op for GetBriefing {
    const NAME: &'static str = "workspace/briefing";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Briefing;

    async fn run(self, cx: &OpContext<'_>) -> Result<Briefing> {
        let mut db = cx.store.read().await?;
        let role = role_in_effect(&mut db, cx).await?;
        let catalog = enabled::catalog(&mut db, cx, role.as_ref().map(|role| &role.name)).await?;
        let first = ListMemories { limit: Some(brief::MAX_NOTES), ..ListMemories::default() };
        let mut notes = memory::list(&mut db, cx, &first).await?;
        // However many are pinned, the newest are wanted too.
        if notes.iter().any(|note| note.pinned) {
            notes.retain(|note| note.pinned);
            notes.extend(
                memory::list(&mut db, cx, &ListMemories { unpinned: true, ..first }).await?,
            );
        }
        let left_behind = merge::unmerged_workspaces(&mut db, cx).await?;
        Ok(Briefing { role, catalog, notes, unmerged_workspaces: left_behind })
    }
}

/// Lets the team read what the user has written in this workspace, or no longer. It answers how many notes that is.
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
        let counting = sqlx::query_scalar(
            "SELECT COUNT(*) FROM memories
             WHERE owner = $1 AND workspace = $2 AND forgotten_at IS NULL",
        );
        let notes: i64 = counting.bind(cx.user).bind(cx.workspace()).fetch_one(&mut *db).await?;
        db.commit().await?;
        Ok(notes as usize)
    }
}

/// The users who share their notes in this workspace.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetSharers;

impl Op for GetSharers {
    const NAME: &'static str = "workspace/sharers";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<String>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<String>> {
        sharers(&mut *cx.store.read().await?, cx).await
    }
}

/// Those in which the user has notes, or in which anyone shares theirs.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListWorkspaces;

impl Op for ListWorkspaces {
    const NAME: &'static str = "workspace/list";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Vec<String>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<String>> {
        // It leaps through the index from one workspace to the next, and reads none of their notes.
        let query = sqlx::query_scalar(
            "WITH RECURSIVE own (id) AS (
                 SELECT MIN(workspace) FROM memories
                 WHERE owner = $1 AND workspace > '' AND forgotten_at IS NULL
                 UNION ALL SELECT (
                     SELECT MIN(workspace) FROM memories
                     WHERE owner = $1 AND workspace > own.id AND forgotten_at IS NULL
                 ) FROM own WHERE id IS NOT NULL
             )
             SELECT id FROM own WHERE id IS NOT NULL
             UNION SELECT workspace FROM shared_workspaces ORDER BY 1",
        );
        Ok(query.bind(cx.user).fetch_all(cx.store.read_pool()).await?)
    }
}

/// Answers whether that is new.
pub(super) async fn share(db: &mut Db, owner: &str, workspace: &str) -> Result<bool> {
    let sql = "INSERT INTO shared_workspaces (owner, workspace) VALUES ($1, $2)
               ON CONFLICT DO NOTHING";
    Ok(sqlx::query(sql).bind(owner).bind(workspace).execute(db).await?.rows_affected() > 0)
}

pub(super) async fn is_shared(db: &mut Db, owner: &str, workspace: &str) -> Result<bool> {
    let query =
        sqlx::query("SELECT owner FROM shared_workspaces WHERE owner = $1 AND workspace = $2");
    Ok(query.bind(owner).bind(workspace).fetch_optional(db).await?.is_some())
}

pub(super) async fn sharers(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<String>> {
    Ok(sqlx::query_scalar(
        "SELECT owner FROM shared_workspaces WHERE workspace = $1 ORDER BY owner",
    )
    .bind(cx.workspace())
    .fetch_all(db)
    .await?)
}

async fn role_in_effect(db: &mut Db, cx: &OpContext<'_>) -> Result<Option<Role>> {
    match roles::effective_role_name(db, cx).await? {
        Some(name) => roles::get(db, &name).await.map(Some),
        None => Ok(None),
    }
}
