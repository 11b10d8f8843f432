//! Finds the role that applies to a caller.

use super::OpContext;
use crate::error::Result;
use crate::model::name::Name;
use crate::store::{Db, decode_text};

/// Returns the name of the role that the caller has chosen. If the caller has chosen none, returns
/// the name of the role that is assigned to the caller's workspace.
pub async fn effective_role_name(db: &mut Db, cx: &OpContext<'_>) -> Result<Option<Name>> {
    if let Some(chosen_role) = &cx.caller.role {
        return Ok(Some(chosen_role.clone()));
    }
    let assigned_role: Option<String> =
        sqlx::query_scalar("SELECT role FROM assigned_roles WHERE owner = $1 AND workspace = $2")
            .bind(cx.user)
            .bind(cx.workspace())
            .fetch_optional(db)
            .await?;
    assigned_role.map(|role| decode_text(&role, "the assigned role")).transpose()
}
