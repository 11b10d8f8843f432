//! Finds what a project has stored under an earlier workspace id, and moves it to the current id.
//!
//! A private note never moves into a workspace that its author shares, unless the author explicitly
//! asks for that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use crate::error::{Error, Result};
use crate::model::access::{self, AccessLevel};
use crate::model::text;
use crate::model::time::UnixMicros;
use crate::model::workspace::WorkspaceSummary;
use crate::ops::sharing::is_shared;
use crate::ops::{Op, OpContext, memory};
use crate::store::Db;

/// Summarizes every workspace in which the user has notes, enabled skills or a role, or which the
/// user shares.
#[derive(Debug, Serialize, Deserialize)]
pub struct SummarizeWorkspaces;

impl Op for SummarizeWorkspaces {
    const NAME: &'static str = "workspace/summarize";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Vec<WorkspaceSummary>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<WorkspaceSummary>> {
        let mut db = cx.store.read().await?;
        summarize(&mut db, cx, None).await
    }
}

/// Summarizes the earlier workspaces of the caller's folder that still have notes, enabled skills
/// or a role.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListUnmergedWorkspaces;

impl Op for ListUnmergedWorkspaces {
    const NAME: &'static str = "workspace/left-behind";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<WorkspaceSummary>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<WorkspaceSummary>> {
        let mut db = cx.store.read().await?;
        unmerged_workspaces(&mut db, cx).await
    }
}

/// Moves the user's notes, enabled skills and role from another workspace into the caller's.
/// Returns a summary of what the other workspace had before the move.
#[derive(Debug, Serialize, Deserialize)]
pub struct MergeWorkspace {
    /// The id of the workspace to move everything out of.
    pub old: String,
    /// Whether to move private notes even if the team can then read them.
    pub publish: bool,
}

impl Op for MergeWorkspace {
    const NAME: &'static str = "workspace/merge";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = WorkspaceSummary;

    async fn run(self, cx: &OpContext<'_>) -> Result<WorkspaceSummary> {
        let Self { old, publish } = self;
        let list_hint = "run `cyborgy workspace list` to see the others";
        access::validate_workspace_id(&old)?;
        if old == cx.workspace() {
            return Err(Error::usage(format!("{old} is the current workspace")).hint(list_hint));
        }

        let mut db = cx.store.write().await?;
        let Some(summary) = summarize(&mut db, cx, Some(&old)).await?.pop() else {
            let message = format!("you have nothing in the workspace {old}");
            return Err(Error::not_found(message).hint(list_hint));
        };
        let has_private_notes = summary.notes > 0 && !summary.is_shared;
        let would_publish =
            has_private_notes && is_shared(&mut db, cx.user, cx.workspace()).await?;
        if would_publish && !publish {
            let notes = text::plural(summary.notes, "private note");
            let message =
                format!("you share this workspace, so your team would read the {notes} of {old}");
            return Err(Error::conflict(message).hint("if you want that, add `--publish`"));
        }

        ensure_no_server_is_lost(&mut db, cx, &old).await?;

        memory::move_workspace(&mut db, cx, &old).await?;
        move_settings(&mut db, cx, &old).await?;
        db.commit().await?;
        Ok(summary)
    }
}

/// Moves what the caller's folder stored under `former_id`, while it had no Git origin, to the
/// workspace of the folder's origin. The notes are left where they are if the user shares that
/// workspace.
pub async fn migrate_from_former_id(cx: &OpContext<'_>, former_id: &str) -> Result<()> {
    // This runs before every operation, so it opens a write transaction only if something can move.
    if former_id == cx.workspace() || !can_migrate(cx, former_id).await? {
        return Ok(());
    }
    let mut db = cx.store.write().await?;
    if !is_shared(&mut db, cx.user, cx.workspace()).await? {
        memory::move_workspace(&mut db, cx, former_id).await?;
    }
    move_settings(&mut db, cx, former_id).await?;
    db.commit().await?;
    Ok(())
}

/// Returns whether something can be moved automatically out of the workspace `former_id`. All of
/// these conditions have to hold:
///
/// - It has an enabled skill, a role, an MCP server, or notes that the move would not share.
/// - None of its notes is older than the caller's folder. Such a note shows that the workspace
///   belonged to another project at the same path.
/// - Either this folder is known to have had that id, or the workspace has a note. By the
///   previous condition, that note was written after this folder was created.
async fn can_migrate(cx: &OpContext<'_>, former_id: &str) -> Result<bool> {
    let identity = &cx.caller.workspace;
    let folder_created_at = identity.folder_created_at.map_or(UnixMicros::EPOCH, UnixMicros::from);
    let row = sqlx::query(
        "SELECT owner FROM (
             SELECT owner FROM memories WHERE owner = $1 AND workspace = $2
               AND NOT EXISTS (SELECT 1 FROM shared_workspaces WHERE owner = $1 AND workspace = $3)
             UNION ALL SELECT owner FROM enabled_skills WHERE owner = $1 AND workspace = $2
             UNION ALL SELECT owner FROM assigned_roles WHERE owner = $1 AND workspace = $2
             UNION ALL SELECT owner FROM mcp_servers WHERE owner = $1 AND workspace = $2
             LIMIT 1
         ) AS movable
         WHERE NOT EXISTS (
             SELECT 1 FROM memories WHERE owner = $1 AND workspace = $2 AND created_at < $4
         )
         AND ($5 = 1 OR EXISTS (SELECT 1 FROM memories WHERE owner = $1 AND workspace = $2))",
    )
    .bind(cx.user)
    .bind(former_id)
    .bind(cx.workspace())
    .bind(folder_created_at)
    .bind(i64::from(identity.was_seen_before))
    .fetch_optional(cx.store.read_pool())
    .await?;
    Ok(row.is_some())
}

/// Summarizes the earlier workspaces of the caller's folder that still have notes, enabled skills
/// or a role.
pub async fn unmerged_workspaces(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<WorkspaceSummary>> {
    let mut summaries = Vec::new();
    for id in &cx.caller.workspace.previous_ids {
        summaries.extend(summarize(db, cx, Some(id)).await?);
    }
    summaries.retain(|summary| {
        summary.notes + summary.skills + summary.mcp_servers > 0 || summary.role.is_some()
    });
    Ok(summaries)
}

/// Fails if both workspaces have different MCP servers with one name, as only one could be kept.
async fn ensure_no_server_is_lost(db: &mut Db, cx: &OpContext<'_>, old_id: &str) -> Result<()> {
    let sql = "SELECT name FROM mcp_servers AS a JOIN mcp_servers AS b USING (owner, role, name)
               WHERE owner = $1 AND a.workspace = $2 AND b.workspace = $3
                   AND a.definition <> b.definition";
    let query = sqlx::query_scalar(sql).bind(cx.user).bind(old_id).bind(cx.workspace());
    let Some::<String>(name) = query.fetch_optional(db).await? else { return Ok(()) };
    let message = format!("nothing was merged: each workspace has its own MCP server `{name}`");
    Err(Error::conflict(message).hint("remove the one that you do not want, and merge again"))
}

/// Moves the enabled skills, the role and the MCP servers of the workspace `old_id` to the caller's
/// workspace. If both have a role, or a server with the same name, the caller's keeps its own.
async fn move_settings(db: &mut Db, cx: &OpContext<'_>, old_id: &str) -> Result<()> {
    let tables = [
        ("enabled_skills", "skill"),
        ("assigned_roles", "role"),
        ("mcp_servers", "role, name, author, definition"),
    ];
    for (table, columns) in tables {
        let copy_sql = format!(
            "INSERT INTO {table}
             SELECT owner, $3, {columns} FROM {table} WHERE owner = $1 AND workspace = $2
             ON CONFLICT DO NOTHING"
        );
        sqlx::query(AssertSqlSafe(copy_sql))
            .bind(cx.user)
            .bind(old_id)
            .bind(cx.workspace())
            .execute(&mut *db)
            .await?;

        let delete_sql = format!("DELETE FROM {table} WHERE owner = $1 AND workspace = $2");
        sqlx::query(AssertSqlSafe(delete_sql)).bind(cx.user).bind(old_id).execute(&mut *db).await?;
    }
    Ok(())
}

/// Summarizes what the user has in the workspace `only_id`, or with `None`, in every workspace.
/// A workspace in which the user has nothing is left out.
async fn summarize(
    db: &mut Db,
    cx: &OpContext<'_>,
    only_id: Option<&str>,
) -> Result<Vec<WorkspaceSummary>> {
    // Without an id, `$2` is empty and the comparison matches every real workspace. It skips the
    // rows with an empty id, which apply everywhere and belong to no workspace.
    let condition = if only_id.is_some() {
        "owner = $1 AND workspace = $2"
    } else {
        "owner = $1 AND workspace > $2"
    };
    let sql = format!(
        "SELECT workspace, 'notes', COUNT(*), '' FROM memories
             WHERE {condition} AND forgotten_at IS NULL GROUP BY workspace
         UNION ALL SELECT workspace, 'skills', COUNT(*), '' FROM enabled_skills
             WHERE {condition} GROUP BY workspace
         UNION ALL SELECT workspace, 'servers', COUNT(*), '' FROM mcp_servers
             WHERE {condition} GROUP BY workspace
         UNION ALL SELECT workspace, 'role', 0, role FROM assigned_roles WHERE {condition}
         UNION ALL SELECT workspace, 'shared', 0, '' FROM shared_workspaces WHERE {condition}"
    );
    let rows: Vec<(String, String, i64, String)> = sqlx::query_as(AssertSqlSafe(sql))
        .bind(cx.user)
        .bind(only_id.unwrap_or_default())
        .fetch_all(db)
        .await?;

    // Each row sets one field of a workspace's summary, and its second column says which.
    let mut summaries_by_id = BTreeMap::new();
    for (id, field, count, role) in rows {
        let summary = summaries_by_id
            .entry(id.clone())
            .or_insert(WorkspaceSummary { id, ..WorkspaceSummary::default() });
        match field.as_str() {
            "notes" => summary.notes = count as usize,
            "skills" => summary.skills = count as usize,
            "servers" => summary.mcp_servers = count as usize,
            "role" => summary.role = Some(role),
            _ => summary.is_shared = true,
        }
    }
    Ok(summaries_by_id.into_values().collect())
}
