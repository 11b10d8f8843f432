//! Inviting and removing users, which is the owners' job.

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;

use super::{TokenKind, begin_authenticated_write, issue_token};
use crate::error::{Error, Result};
use crate::model::access::{AccessLevel, TokenGrant};
use crate::model::name::Name;
use crate::model::text;
use crate::ops::{Op, OpContext, now_micros, tombstones};
use crate::store::Db;

pub const LINK_LIFETIME_DAYS: i64 = 7;

#[derive(Debug, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub is_owner: bool,
    pub status: UserStatus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UserStatus {
    Invited,
    Active,
    Removed,
}

#[derive(FromRow, Serialize, Deserialize)]
pub struct UserRow {
    pub name: String,
    pub is_owner: i64,
    pub password: Option<String>,
    pub removed_at: Option<i64>,
}

/// A link at which a user chooses a password.
#[derive(Serialize, Deserialize)]
pub struct PasswordLink {
    pub path: String,
    /// The address that the server last started with.
    pub server: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InviteUser {
    pub name: Name,
    pub is_owner: bool,
}

impl Op for InviteUser {
    const NAME: &'static str = "users/invite";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = PasswordLink;

    async fn run(self, cx: &OpContext<'_>) -> Result<PasswordLink> {
        let name = self.name.as_str();
        let mut db = begin_authenticated_write(cx.store, cx.principal).await?;
        if find(&mut db, name).await?.is_some() {
            return Err(Error::conflict(format!("there is, or was, a user named `{name}`")).hint(
                format!(
                    "for the same person, run `cyborgy users reset {name}`; for another, choose \
                     another name"
                ),
            ));
        }
        sqlx::query("INSERT INTO users (name, is_owner) VALUES ($1, $2)")
            .bind(name)
            .bind(i64::from(self.is_owner))
            .execute(&mut *db)
            .await?;
        let link = create_password_link(&mut db, name).await?;
        db.commit().await?;
        Ok(link)
    }
}

/// Ends a user's password and tokens, and makes a link for a new password. It lets a removed user back in.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResetUser {
    pub name: Name,
}

impl Op for ResetUser {
    const NAME: &'static str = "users/reset";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = PasswordLink;

    async fn run(self, cx: &OpContext<'_>) -> Result<PasswordLink> {
        let name = self.name.as_str();
        let mut db = begin_authenticated_write(cx.store, cx.principal).await?;
        get(&mut db, name).await?;
        sqlx::query("UPDATE users SET removed_at = NULL WHERE name = $1")
            .bind(name)
            .execute(&mut *db)
            .await?;
        end_access(&mut db, name).await?;
        let link = create_password_link(&mut db, name).await?;
        db.commit().await?;
        crate::ops::sessions::stop_all(cx, name).await?;
        Ok(link)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListUsers;

impl Op for ListUsers {
    const NAME: &'static str = "users/list";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = Vec<User>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<User>> {
        let rows: Vec<UserRow> = sqlx::query_as("SELECT * FROM users ORDER BY name")
            .fetch_all(cx.store.read_pool())
            .await?;
        let user = |row: UserRow| {
            let status = match (row.removed_at, row.password) {
                (Some(_), _) => UserStatus::Removed,
                (None, Some(_)) => UserStatus::Active,
                (None, None) => UserStatus::Invited,
            };
            User { name: row.name, is_owner: row.is_owner != 0, status }
        };
        Ok(rows.into_iter().map(user).collect())
    }
}

/// Takes away a user's password and tokens.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveUser {
    pub name: Name,
    /// What they have shared stays shared without it.
    pub unshare: bool,
}

impl Op for RemoveUser {
    const NAME: &'static str = "users/remove";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let name = self.name.as_str();
        if name == cx.user {
            return Err(Error::conflict("you cannot remove yourself")
                .hint("invite another with `--owner`, and have them do it"));
        }
        let mut db = begin_authenticated_write(cx.store, cx.principal).await?;
        get(&mut db, name).await?;
        let remove = sqlx::query("UPDATE users SET removed_at = $2 WHERE name = $1");
        remove.bind(name).bind(now_micros()).execute(&mut *db).await?;
        end_access(&mut db, name).await?;
        if self.unshare {
            let sql = "DELETE FROM shared_workspaces WHERE owner = $1 RETURNING workspace";
            tombstones::delete_and_record(&mut db, sql, name, &[]).await?;
        }
        Ok(db.commit().await?)
    }
}

/// Ends everything by which someone can act as this user.
async fn end_access(db: &mut Db, name: &str) -> Result<()> {
    if let Some(hash) = get(db, name).await?.password {
        tombstones::add(db, name, &text::digest([hash])).await?;
    }
    for sql in [
        "UPDATE users SET password = NULL WHERE name = $1",
        "UPDATE sessions SET agent_token = NULL WHERE owner = $1 AND agent_token IS NOT NULL",
        "DELETE FROM devices WHERE decided_by = $1",
        "DELETE FROM tunnels WHERE owner = $1",
    ] {
        sqlx::query(sql).bind(name).execute(&mut *db).await?;
    }
    tombstones::delete_and_record(
        db,
        "DELETE FROM tokens WHERE owner = $1 RETURNING digest",
        name,
        &[],
    )
    .await
}

pub(super) async fn create_password_link(db: &mut Db, name: &str) -> Result<PasswordLink> {
    let secret = issue_token(
        db,
        name,
        TokenKind::Link,
        "sign-in link",
        &TokenGrant::default(),
        Some(SignedDuration::from_hours(24 * LINK_LIFETIME_DAYS)),
    )
    .await?;
    let server = sqlx::query_scalar("SELECT value FROM server_facts WHERE name = 'address'")
        .fetch_optional(db)
        .await?;
    Ok(PasswordLink { path: format!("/join/{secret}"), server })
}

async fn get(db: &mut Db, name: &str) -> Result<UserRow> {
    find(db, name).await?.ok_or_else(|| {
        Error::not_found(format!("no user is named `{name}`"))
            .hint("run `cyborgy users list` to see them")
    })
}

pub async fn find(db: &mut Db, name: &str) -> Result<Option<UserRow>> {
    Ok(sqlx::query_as("SELECT * FROM users WHERE name = $1").bind(name).fetch_optional(db).await?)
}

/// Adds a user from a dump, and answers whether that changed anything. A new store has its first
/// user already, with no password.
pub async fn restore(db: &mut Db, mut user: UserRow) -> Result<bool> {
    if let Some(hash) = &user.password
        && tombstones::exists(db, &user.name, &text::digest([hash])).await?
    {
        user.password = None;
    }
    let insert = sqlx::query(
        "INSERT INTO users (name, is_owner, password, removed_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT (name) DO UPDATE SET password = $3, removed_at = $4
         WHERE users.password IS NULL AND users.removed_at IS NULL
             AND ($3 IS NOT NULL OR $4 IS NOT NULL)",
    );
    let insert =
        insert.bind(user.name).bind(user.is_owner).bind(user.password).bind(user.removed_at);
    Ok(insert.execute(db).await?.rows_affected() > 0)
}
