//! Defines the operations that manage roles and assign them to workspaces.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

use super::{Op, OpContext, apis, now_micros, skills};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::role::{self, Role};
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::store::{Db, decode_text};

/// An operation that creates a role and returns it as stored. Only an owner of the server may
/// create a role that is granted APIs.
#[derive(Debug, Serialize, Deserialize)]
pub struct CreateRole(pub Role);

impl Op for CreateRole {
    const NAME: &'static str = "roles/create";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Role;

    fn access(&self) -> AccessLevel {
        let Self(role) = self;
        if role.apis.is_empty() { Self::ACCESS } else { AccessLevel::Owner }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Role> {
        let Self(role) = self;
        let name = &role.name;
        let mut db = cx.store.write().await?;
        if find(&mut db, name).await?.is_some() {
            return Err(Error::conflict(format!("a role named `{name}` exists"))
                .hint(format!("run `cyborgy roles edit {name}` to change it")));
        }
        let saved = save(&mut db, cx.user, now_micros(), role).await?;
        db.commit().await?;
        Ok(saved)
    }
}

/// An operation that changes a role and returns it as stored. Only an owner of the server may
/// change which APIs a role is granted.
#[derive(Debug, Serialize, Deserialize)]
pub struct EditRole {
    pub name: Name,
    /// The new instructions, or `None` to keep the stored ones.
    pub instructions: Option<String>,
    pub add_skills: BTreeSet<Name>,
    pub remove_skills: BTreeSet<Name>,
    pub add_apis: BTreeSet<Name>,
    pub remove_apis: BTreeSet<Name>,
    /// The [`Role::digest`] of the version that was edited. If it is given, the operation fails if
    /// the stored role has changed since then.
    pub base_digest: Option<String>,
}

impl Op for EditRole {
    const NAME: &'static str = "roles/edit";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Role;

    fn access(&self) -> AccessLevel {
        let changes_apis = !self.add_apis.is_empty() || !self.remove_apis.is_empty();
        if changes_apis { AccessLevel::Owner } else { Self::ACCESS }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Role> {
        let mut db = cx.store.write().await?;
        let mut role = get(&mut db, &self.name).await?;
        super::check_base_digest(self.base_digest.as_deref(), &role.digest())?;
        self.check_removals(&role)?;

        role.apis.retain(|api| !self.remove_apis.contains(api));
        role.apis.extend(self.add_apis);
        role.skills.retain(|skill| !self.remove_skills.contains(skill));
        role.skills.extend(self.add_skills);
        if let Some(instructions) = self.instructions {
            role.instructions = instructions;
        }
        let saved = save(&mut db, cx.user, now_micros(), role).await?;
        db.commit().await?;
        Ok(saved)
    }
}

impl EditRole {
    /// Fails if the edit removes a skill or an API that the role does not have.
    fn check_removals(&self, role: &Role) -> Result<()> {
        let name = &role.name;
        if let Some(skill) = self.remove_skills.difference(&role.skills).next() {
            return Err(Error::not_found(format!("role `{name}` has no skill `{skill}`"))
                .hint(format!("run `cyborgy roles show {name}` to see its skills")));
        }
        if let Some(api) = self.remove_apis.difference(&role.apis).next() {
            return Err(Error::not_found(format!("role `{name}` is not granted `{api}`"))
                .hint(format!("run `cyborgy roles show {name}` to see its APIs")));
        }
        Ok(())
    }
}

/// An operation that returns the role with this name, or fails if there is none.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetRole {
    pub name: Name,
}

impl Op for GetRole {
    const NAME: &'static str = "roles/get";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Role;

    async fn run(self, cx: &OpContext<'_>) -> Result<Role> {
        let mut db = cx.store.read().await?;
        get(&mut db, &self.name).await
    }
}

/// An operation that lists all roles, ordered by name.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListRoles;

impl Op for ListRoles {
    const NAME: &'static str = "roles/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<Role>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Role>> {
        let mut db = cx.store.read().await?;
        let names: Vec<String> =
            sqlx::query_scalar("SELECT name FROM roles ORDER BY name").fetch_all(&mut *db).await?;
        let mut roles = Vec::new();
        for name in names {
            let name: Name = decode_text(&name, "a role's name")?;
            roles.push(get(&mut db, &name).await?);
        }
        Ok(roles)
    }
}

/// An operation that returns the numbers of workspaces, MCP servers and tokens that have a role,
/// among all users.
#[derive(Debug, Serialize, Deserialize)]
pub struct CountRoleUses {
    pub name: Name,
}

impl Op for CountRoleUses {
    const NAME: &'static str = "roles/count-uses";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = (i64, i64, i64);

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let sql = "SELECT (SELECT COUNT(*) FROM assigned_roles WHERE role = $1),
                          (SELECT COUNT(*) FROM mcp_servers WHERE role = $1),
                          (SELECT COUNT(*) FROM tokens WHERE role = $1)";
        Ok(sqlx::query_as(sql).bind(self.name.as_str()).fetch_one(cx.store.read_pool()).await?)
    }
}

/// An operation that deletes a role and returns the number of workspaces it was assigned to.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveRole {
    pub name: Name,
}

impl Op for RemoveRole {
    const NAME: &'static str = "roles/remove";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = usize;

    async fn run(self, cx: &OpContext<'_>) -> Result<usize> {
        let name = self.name.as_str();
        let mut db = cx.store.write().await?;
        // This fails if the role does not exist.
        get(&mut db, &self.name).await?;
        let unassigned = sqlx::query("DELETE FROM assigned_roles WHERE role = $1")
            .bind(name)
            .execute(&mut *db)
            .await?;
        sqlx::query("DELETE FROM mcp_servers WHERE role = $1").bind(name).execute(&mut *db).await?;
        sqlx::query("DELETE FROM roles WHERE name = $1").bind(name).execute(&mut *db).await?;
        db.commit().await?;
        Ok(unassigned.rows_affected() as usize)
    }
}

/// An operation that sets the user's role for the caller's workspace, and returns the name of the
/// role that was assigned before.
#[derive(Debug, Serialize, Deserialize)]
pub struct AssignRole {
    /// The role to assign, or `None` to leave the workspace without a role.
    pub name: Option<Name>,
}

impl Op for AssignRole {
    const NAME: &'static str = "roles/assign";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Option<Name>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<Name>> {
        let mut db = cx.store.write().await?;
        let previous_role: Option<String> = sqlx::query_scalar(
            "DELETE FROM assigned_roles WHERE owner = $1 AND workspace = $2 RETURNING role",
        )
        .bind(cx.user)
        .bind(cx.workspace())
        .fetch_optional(&mut *db)
        .await?;
        if let Some(name) = &self.name {
            // This fails if the role does not exist.
            get(&mut db, name).await?;
            sqlx::query("INSERT INTO assigned_roles (owner, workspace, role) VALUES ($1, $2, $3)")
                .bind(cx.user)
                .bind(cx.workspace())
                .bind(name.as_str())
                .execute(&mut *db)
                .await?;
        }
        db.commit().await?;
        previous_role.map(|role| decode_text(&role, "the assigned role")).transpose()
    }
}

/// Returns the role with this name, or fails if there is none.
pub(super) async fn get(db: &mut Db, name: &Name) -> Result<Role> {
    find(db, name).await?.ok_or_else(|| role::unknown_role_error(name))
}

/// A row of the `roles` table, together with the role's skills and APIs.
#[derive(FromRow)]
struct RoleRow {
    instructions: String,
    author: String,
    /// The names of the role's skills, separated by spaces, or `None` if it has no skills.
    skill_names: Option<String>,
    /// The names of the role's APIs, separated by spaces, or `None` if it is granted no APIs.
    api_names: Option<String>,
}

/// Returns the role with this name, or `None` if there is none.
pub(super) async fn find(db: &mut Db, name: &Name) -> Result<Option<Role>> {
    let row: Option<RoleRow> = sqlx::query_as(
        "SELECT instructions, author,
             (SELECT string_agg(skill, ' ') FROM role_skills WHERE role = $1) AS skill_names,
             (SELECT string_agg(api, ' ') FROM role_apis WHERE role = $1) AS api_names
         FROM roles WHERE name = $1",
    )
    .bind(name.as_str())
    .fetch_optional(db)
    .await?;
    let Some(row) = row else { return Ok(None) };
    Ok(Some(Role {
        name: name.clone(),
        instructions: row.instructions,
        skills: parse_names(row.skill_names.as_deref())?,
        apis: parse_names(row.api_names.as_deref())?,
        author: Some(row.author),
    }))
}

/// Parses a list of names that are separated by spaces. `None` is an empty list.
fn parse_names(names: Option<&str>) -> Result<BTreeSet<Name>> {
    names.unwrap_or_default().split_whitespace().map(str::parse).collect()
}

/// Inserts or replaces a role, and returns it as stored, with its author and with its instructions
/// normalized. Fails if one of its skills or APIs does not exist.
pub(super) async fn save(
    db: &mut Db,
    author: &str,
    updated_at: UnixMicros,
    mut role: Role,
) -> Result<Role> {
    limits::PROMPT_BYTES.check(role.instructions.len())?;
    text::reject_nul(&role.instructions)?;
    role.instructions = text::unix_newlines(role.instructions.trim());

    sqlx::query(
        "INSERT INTO roles (name, instructions, author, updated_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT (name) DO UPDATE SET instructions = $2, author = $3, updated_at = $4",
    )
    .bind(role.name.as_str())
    .bind(&role.instructions)
    .bind(author)
    .bind(updated_at)
    .execute(&mut *db)
    .await?;
    set_role_skills(db, &role.name, &role.skills).await?;
    apis::set_role_grants(db, &role.name, &role.apis).await?;
    Ok(Role { author: Some(author.to_owned()), ..role })
}

/// Replaces the set of skills that a role enables. Fails if one of the skills does not exist.
async fn set_role_skills(db: &mut Db, role: &Name, skill_names: &BTreeSet<Name>) -> Result<()> {
    sqlx::query("DELETE FROM role_skills WHERE role = $1")
        .bind(role.as_str())
        .execute(&mut *db)
        .await?;
    for skill in skill_names {
        skills::ensure_exists(db, skill).await?;
        sqlx::query("INSERT INTO role_skills (role, skill) VALUES ($1, $2)")
            .bind(role.as_str())
            .bind(skill.as_str())
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}
