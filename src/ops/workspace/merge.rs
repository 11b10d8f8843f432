//! Finds what a project has left under an earlier identity, and moves it to the current one.
//!
//! A note never moves into a workspace that its author shares, unless the author asks for just that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;

use super::is_shared;
use crate::error::{Error, Result};
use crate::model::access::{self, AccessLevel};
use crate::model::text;
use crate::model::workspace::WorkspaceSummary;
use crate::ops::{Op, OpContext, memory};
use crate::store::Db;

/// Lists the workspaces in which the user has anything.
#[derive(Debug, Serialize, Deserialize)]
pub struct SummarizeWorkspaces;

impl Op for SummarizeWorkspaces {
    const NAME: &'static str = "workspace/summarize";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Vec<WorkspaceSummary>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<WorkspaceSummary>> {
        summarize(&mut *cx.store.read().await?, cx, None).await
    }
}

/// Lists the caller's earlier workspaces that still hold something.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListUnmergedWorkspaces;

impl Op for ListUnmergedWorkspaces {
    const NAME: &'static str = "workspace/left-behind";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<WorkspaceSummary>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<WorkspaceSummary>> {
        unmerged_workspaces(&mut *cx.store.read().await?, cx).await
    }
}

/// Moves the user's notes, skills and role from another workspace into the caller's. Returns what that held.
#[derive(Debug, Serialize, Deserialize)]
pub struct MergeWorkspace {
    pub old: String,
    /// Moves private notes even where that lets the team read them.
    pub publish: bool,
}

impl Op for MergeWorkspace {
    const NAME: &'static str = "workspace/merge";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = WorkspaceSummary;

    async fn run(self, cx: &OpContext<'_>) -> Result<WorkspaceSummary> {
        let Self { old, publish } = self;
        let hint = "run `cyborgy workspace list` to see the others";
        access::validate_workspace_id(&old)?;
        if old == cx.workspace() {
            return Err(Error::usage(format!("{old} is this very workspace")).hint(hint));
        }
        let mut db = cx.store.write().await?;
        let Some(summary) = summarize(&mut db, cx, Some(&old)).await?.pop() else {
            return Err(
                Error::not_found(format!("you have nothing in a workspace {old}")).hint(hint)
            );
        };
        let would_publish = summary.notes > 0
            && !summary.is_shared
            && is_shared(&mut db, cx.user, cx.workspace()).await?;
        if would_publish && !publish {
            let notes = text::plural(summary.notes, "private note");
            let message =
                format!("you share this workspace, so your team would read the {notes} of {old}");
            return Err(Error::conflict(message).hint("if you want that, add `--publish`"));
        }
        memory::move_workspace(&mut db, cx, &old).await?;
        move_settings(&mut db, cx, &old).await?;
        db.commit().await?;
        Ok(summary)
    }
}

/// Moves what a folder stored while it had no origin to the workspace of its origin.
pub async fn migrate_from_former_id(cx: &OpContext<'_>, former: &str) -> Result<()> {
    // This runs before every op, so it takes no turn to write unless something can move. A note that
    // is older than the folder shows that the workspace was another project's, at the same path.
    let movable = sqlx::query(
        "SELECT owner FROM (
             SELECT owner FROM memories WHERE owner = $1 AND workspace = $2
               AND NOT EXISTS (SELECT 1 FROM shared_workspaces WHERE owner = $1 AND workspace = $3)
             UNION ALL SELECT owner FROM enabled_skills WHERE owner = $1 AND workspace = $2
             UNION ALL SELECT owner FROM assigned_roles WHERE owner = $1 AND workspace = $2
             LIMIT 1
         ) AS movable WHERE NOT EXISTS (
             SELECT 1 FROM memories WHERE owner = $1 AND workspace = $2 AND created_at < $4
         ) AND ($5 = 1 OR EXISTS (SELECT 1 FROM memories WHERE owner = $1 AND workspace = $2))",
    );
    let born_at = cx.caller.workspace.folder_created_at.map_or(0, |time| time.as_microsecond());
    let movable = movable.bind(cx.user).bind(former).bind(cx.workspace()).bind(born_at);
    let movable = movable.bind(i64::from(cx.caller.workspace.was_seen_before));
    if former == cx.workspace() || movable.fetch_optional(cx.store.read_pool()).await?.is_none() {
        return Ok(());
    }
    let mut db = cx.store.write().await?;
    if !is_shared(&mut db, cx.user, cx.workspace()).await? {
        memory::move_workspace(&mut db, cx, former).await?;
    }
    move_settings(&mut db, cx, former).await?;
    Ok(db.commit().await?)
}

pub async fn unmerged_workspaces(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<WorkspaceSummary>> {
    let mut summaries = Vec::new();
    for id in &cx.caller.workspace.previous_ids {
        summaries.extend(summarize(db, cx, Some(id)).await?);
    }
    summaries.retain(|summary| summary.notes + summary.skills > 0 || summary.role.is_some());
    Ok(summaries)
}

/// Where both workspaces have a role, the current one keeps its own.
async fn move_settings(db: &mut Db, cx: &OpContext<'_>, old: &str) -> Result<()> {
    for (table, column) in [("enabled_skills", "skill"), ("assigned_roles", "role")] {
        let rows = format!("FROM {table} WHERE owner = $1 AND workspace = $2");
        let copy =
            format!("INSERT INTO {table} SELECT owner, $3, {column} {rows} ON CONFLICT DO NOTHING");
        sqlx::query(AssertSqlSafe(copy))
            .bind(cx.user)
            .bind(old)
            .bind(cx.workspace())
            .execute(&mut *db)
            .await?;
        sqlx::query(AssertSqlSafe(format!("DELETE {rows}")))
            .bind(cx.user)
            .bind(old)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

/// Summarizes the workspace `id`, or with `None` all of them, if the user has anything there.
async fn summarize(
    db: &mut Db,
    cx: &OpContext<'_>,
    id: Option<&str>,
) -> Result<Vec<WorkspaceSummary>> {
    // The empty id stands for what applies everywhere, which is no workspace.
    let wanted = if id.is_some() {
        "owner = $1 AND workspace = $2"
    } else {
        "owner = $1 AND workspace > $2"
    };
    let sql = format!(
        "SELECT workspace, 'notes', COUNT(*), '' FROM memories WHERE {wanted} AND forgotten_at IS NULL GROUP BY workspace
         UNION ALL SELECT workspace, 'skills', COUNT(*), '' FROM enabled_skills WHERE {wanted} GROUP BY workspace
         UNION ALL SELECT workspace, 'role', 0, role FROM assigned_roles WHERE {wanted}
         UNION ALL SELECT workspace, 'shared', 0, '' FROM shared_workspaces WHERE {wanted}"
    );
    let query = sqlx::query_as(AssertSqlSafe(sql)).bind(cx.user).bind(id.unwrap_or_default());
    let rows: Vec<(String, String, i64, String)> = query.fetch_all(db).await?;
    let mut summaries = BTreeMap::new();
    for (id, part, count, role) in rows {
        let summary = summaries
            .entry(id.clone())
            .or_insert(WorkspaceSummary { id, ..WorkspaceSummary::default() });
        match &*part {
            "notes" => summary.notes = count as usize,
            "skills" => summary.skills = count as usize,
            "role" => summary.role = Some(role),
            _ => summary.is_shared = true,
        }
    }
    Ok(summaries.into_values().collect())
}
