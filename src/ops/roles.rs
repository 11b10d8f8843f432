//! Roles, and which one a workspace has.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Op, OpContext, apis, now_micros, skills};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::{limits, text};
use crate::store::Db;

#[derive(Debug, Serialize, Deserialize)]
pub struct CreateRole(pub Role);

impl Op for CreateRole {
    const NAME: &'static str = "roles/create";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Role;

    fn access(&self) -> AccessLevel {
        if self.0.apis.is_empty() { Self::ACCESS } else { AccessLevel::Owner }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Role> {
        let name = &self.0.name;
        let mut db = cx.store.write().await?;
        if find(&mut db, name).await?.is_some() {
            return Err(Error::conflict(format!("a role named `{name}` exists"))
                .hint(format!("run `cyborgy roles edit {name}` to change it")));
        }
        let role = save(&mut db, cx.user, now_micros(), self.0).await?;
        db.commit().await?;
        Ok(role)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EditRole {
    pub name: Name,
    pub instructions: Option<String>,
    pub add_skills: BTreeSet<Name>,
    pub remove_skills: BTreeSet<Name>,
    pub add_apis: BTreeSet<Name>,
    pub remove_apis: BTreeSet<Name>,
    /// The [`Role::digest`] of what was edited, which has to be the stored one still.
    pub base_digest: Option<String>,
}

impl Op for EditRole {
    const NAME: &'static str = "roles/edit";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Role;

    fn access(&self) -> AccessLevel {
        if self.add_apis.is_empty() && self.remove_apis.is_empty() {
            Self::ACCESS
        } else {
            AccessLevel::Owner
        }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Role> {
        let mut db = cx.store.write().await?;
        let mut role = get(&mut db, &self.name).await?;
        super::check_base_digest(self.base_digest.as_deref(), &role.digest())?;
        if let Some(skill) = self.remove_skills.difference(&role.skills).next() {
            return Err(Error::not_found(format!("role `{}` has no skill `{skill}`", role.name))
                .hint(format!("run `cyborgy roles show {}` to see its skills", role.name)));
        }
        if let Some(api) = self.remove_apis.difference(&role.apis).next() {
            return Err(Error::not_found(format!("role `{}` is not granted `{api}`", role.name))
                .hint(format!("run `cyborgy roles show {}` to see its APIs", role.name)));
        }
        role.apis = &(&role.apis - &self.remove_apis) | &self.add_apis;
        role.skills = &(&role.skills - &self.remove_skills) | &self.add_skills;
        role.instructions = self.instructions.unwrap_or(role.instructions);
        let role = save(&mut db, cx.user, now_micros(), role).await?;
        db.commit().await?;
        Ok(role)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetRole {
    pub name: Name,
}

impl Op for GetRole {
    const NAME: &'static str = "roles/get";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Role;

    async fn run(self, cx: &OpContext<'_>) -> Result<Role> {
        get(&mut *cx.store.read().await?, &self.name).await
    }
}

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
            roles.push(get(&mut db, &name.parse()?).await?);
        }
        Ok(roles)
    }
}

/// Deletes a role, and answers how many workspaces it was assigned to.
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
        get(&mut db, &self.name).await?;
        let unassigned = sqlx::query("DELETE FROM assigned_roles WHERE role = $1")
            .bind(name)
            .execute(&mut *db)
            .await?;
        sqlx::query("DELETE FROM roles WHERE name = $1").bind(name).execute(&mut *db).await?;
        db.commit().await?;
        Ok(unassigned.rows_affected() as usize)
    }
}

/// Gives the workspace a role, or none, and answers which it had.
#[derive(Debug, Serialize, Deserialize)]
pub struct AssignRole {
    pub name: Option<Name>,
}

impl Op for AssignRole {
    const NAME: &'static str = "roles/assign";
    const ACCESS: AccessLevel = AccessLevel::Unscoped;
    type Output = Option<Name>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Option<Name>> {
        let mut db = cx.store.write().await?;
        let previous: Option<String> = sqlx::query_scalar(
            "DELETE FROM assigned_roles WHERE owner = $1 AND workspace = $2 RETURNING role",
        )
        .bind(cx.user)
        .bind(cx.workspace())
        .fetch_optional(&mut *db)
        .await?;
        if let Some(name) = &self.name {
            get(&mut db, name).await?;
            sqlx::query("INSERT INTO assigned_roles (owner, workspace, role) VALUES ($1, $2, $3)")
                .bind(cx.user)
                .bind(cx.workspace())
                .bind(name.as_str())
                .execute(&mut *db)
                .await?;
        }
        db.commit().await?;
        previous.map(Name::try_from).transpose()
    }
}

/// The role that the caller chose, or else the workspace's.
pub(super) async fn effective_role_name(db: &mut Db, cx: &OpContext<'_>) -> Result<Option<Name>> {
    if cx.caller.role.is_some() {
        return Ok(cx.caller.role.clone());
    }
    let assigned: Option<String> =
        sqlx::query_scalar("SELECT role FROM assigned_roles WHERE owner = $1 AND workspace = $2")
            .bind(cx.user)
            .bind(cx.workspace())
            .fetch_optional(db)
            .await?;
    assigned.map(Name::try_from).transpose()
}

pub(super) async fn get(db: &mut Db, name: &Name) -> Result<Role> {
    find(db, name).await?.ok_or_else(|| {
        Error::not_found(format!("no role is named `{name}`"))
            .hint("run `cyborgy roles list` to see yours")
    })
}

pub(super) async fn find(db: &mut Db, name: &Name) -> Result<Option<Role>> {
    let row: Option<(String, String, Option<String>, Option<String>)> = sqlx::query_as(
        "SELECT instructions, author, (SELECT string_agg(skill, ' ') FROM role_skills
         WHERE role = $1),
                (SELECT string_agg(api, ' ') FROM role_apis WHERE role = $1) FROM roles
                WHERE name = $1",
    )
    .bind(name.as_str())
    .fetch_optional(db)
    .await?;
    let Some((instructions, author, skills, apis)) = row else { return Ok(None) };
    let names = |list: Option<String>| {
        list.unwrap_or_default().split_whitespace().map(str::parse).collect::<Result<_>>()
    };
    Ok(Some(Role {
        name: name.clone(),
        instructions,
        skills: names(skills)?,
        apis: names(apis)?,
        author: Some(author),
    }))
}

pub(super) async fn save(db: &mut Db, author: &str, time: i64, mut role: Role) -> Result<Role> {
    limits::PROMPT_BYTES.check(role.instructions.len())?;
    text::reject_nul(&role.instructions)?;
    role.instructions = text::unix_newlines(role.instructions.trim());

    let name = role.name.as_str();
    sqlx::query(
        "INSERT INTO roles (name, instructions, author, updated_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT (name) DO UPDATE SET instructions = $2, author = $3, updated_at = $4",
    )
    .bind(name)
    .bind(&role.instructions)
    .bind(author)
    .bind(time)
    .execute(&mut *db)
    .await?;
    sqlx::query("DELETE FROM role_skills WHERE role = $1").bind(name).execute(&mut *db).await?;
    for skill in &role.skills {
        skills::ensure_exists(db, skill).await?;
        sqlx::query("INSERT INTO role_skills (role, skill) VALUES ($1, $2)")
            .bind(name)
            .bind(skill.as_str())
            .execute(&mut *db)
            .await?;
    }
    apis::set_role_grants(db, &role.name, &role.apis).await?;
    Ok(Role { author: Some(author.to_owned()), ..role })
}
