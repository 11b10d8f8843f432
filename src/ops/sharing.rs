//! Records which users share their notes in a workspace.

use super::OpContext;
use crate::error::Result;
use crate::store::Db;

/// Shares the notes that the user `owner` has in a workspace with the server's other users. Returns
/// `false` if they were already shared.
pub async fn share(db: &mut Db, owner: &str, workspace: &str) -> Result<bool> {
    let sql = "INSERT INTO shared_workspaces (owner, workspace) VALUES ($1, $2)
               ON CONFLICT DO NOTHING";
    let inserted = sqlx::query(sql).bind(owner).bind(workspace).execute(db).await?;
    Ok(inserted.rows_affected() > 0)
}

/// Returns whether the user `owner` shares their notes in this workspace.
pub async fn is_shared(db: &mut Db, owner: &str, workspace: &str) -> Result<bool> {
    let sql = "SELECT owner FROM shared_workspaces WHERE owner = $1 AND workspace = $2";
    let row = sqlx::query(sql).bind(owner).bind(workspace).fetch_optional(db).await?;
    Ok(row.is_some())
}

/// Returns the sorted names of the users who share their notes in the caller's workspace.
pub async fn sharers(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<String>> {
    let sql = "SELECT owner FROM shared_workspaces WHERE workspace = $1 ORDER BY owner";
    let users = sqlx::query_scalar(sql).bind(cx.workspace()).fetch_all(db).await?;
    Ok(users)
}
