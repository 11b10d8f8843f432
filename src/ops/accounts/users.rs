//! Defines the operations with which a server's owners invite, reset, list and remove users.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

use super::{TokenKind, begin_authenticated_write, issue_token};
use crate::error::{Error, Result};
use crate::model::access::{AccessLevel, TokenGrant};
use crate::model::name::Name;
use crate::model::text;
use crate::model::time::UnixMicros;
use crate::ops::{Op, OpContext, now_micros, sessions, tombstones};
use crate::store::Db;

/// The number of days for which a [`PasswordLink`] is valid.
pub const LINK_LIFETIME_DAYS: u64 = 7;

/// The description of a user that is shown to the server's owners.
#[derive(Debug, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    /// Whether the user is an owner of the server, as opposed to a member.
    pub is_owner: bool,
    pub status: UserStatus,
}

/// The state of a user's account.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UserStatus {
    /// The user has not chosen a password since they were invited or reset.
    Invited,
    /// The user has a password and can sign in.
    Active,
    /// An owner has removed the user.
    Removed,
}

/// A row of the `users` table.
#[derive(FromRow, Serialize, Deserialize)]
pub struct UserRow {
    pub name: String,
    pub is_owner: i64,
    /// The hash of the user's password, if they have one.
    pub password: Option<String>,
    /// The time at which the user was removed.
    pub removed_at: Option<UnixMicros>,
}

impl UserRow {
    fn into_user(self) -> User {
        let status = if self.removed_at.is_some() {
            UserStatus::Removed
        } else if self.password.is_some() {
            UserStatus::Active
        } else {
            UserStatus::Invited
        };
        User { name: self.name, is_owner: self.is_owner != 0, status }
    }
}

/// A single-use link to the page on which a user chooses a password.
#[derive(Serialize, Deserialize)]
pub struct PasswordLink {
    /// The path of the link, which contains its secret.
    pub path: String,
    /// The address that the server was last started with, or `None` if it has never been started.
    pub server: Option<String>,
}

/// An operation that creates a user and returns the link at which they choose a password.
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
            let message = format!("there is, or was, a user named `{name}`");
            let hint = format!(
                "for the same person, run `cyborgy users reset {name}`; for another, choose \
                 another name"
            );
            return Err(Error::conflict(message).hint(hint));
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

/// An operation that revokes a user's password and tokens, stops their worker sessions, and returns
/// a link at which they choose a new password. It also reinstates a user who was removed.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResetUser {
    pub name: Name,
    /// Whether to fail for a removed user, for a caller who has not seen the removal.
    #[serde(default)]
    pub refuses_removed: bool,
}

impl Op for ResetUser {
    const NAME: &'static str = "users/reset";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = PasswordLink;

    async fn run(self, cx: &OpContext<'_>) -> Result<PasswordLink> {
        let name = self.name.as_str();
        let mut db = begin_authenticated_write(cx.store, cx.principal).await?;
        if get(&mut db, name).await?.removed_at.is_some() && self.refuses_removed {
            return Err(Error::conflict(format!("{name} has been removed meanwhile"))
                .hint("open the page again to let them back in"));
        }
        sqlx::query("UPDATE users SET removed_at = NULL WHERE name = $1")
            .bind(name)
            .execute(&mut *db)
            .await?;
        revoke_all_access(&mut db, name).await?;
        let link = create_password_link(&mut db, name).await?;
        db.commit().await?;

        sessions::stop_all(cx, name).await?;
        Ok(link)
    }
}

/// An operation that lists all users by name, including the removed ones.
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
        Ok(rows.into_iter().map(UserRow::into_user).collect())
    }
}

/// An operation that marks a user as removed, and revokes their password and tokens.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveUser {
    pub name: Name,
    /// Whether to also stop sharing the workspaces that the user has shared. Otherwise they stay
    /// shared.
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
                .hint("invite another user with `--owner`, and have them remove you"));
        }
        let mut db = begin_authenticated_write(cx.store, cx.principal).await?;
        // This fails if the user does not exist.
        get(&mut db, name).await?;
        sqlx::query("UPDATE users SET removed_at = $2 WHERE name = $1")
            .bind(name)
            .bind(now_micros())
            .execute(&mut *db)
            .await?;
        revoke_all_access(&mut db, name).await?;
        if self.unshare {
            let sql = "DELETE FROM shared_workspaces WHERE owner = $1 RETURNING workspace";
            tombstones::delete_and_record(&mut db, sql, name, &[]).await?;
        }
        db.commit().await?;
        Ok(())
    }
}

/// Revokes everything with which someone can act as this user: the password, the device logins that
/// they approved or denied, their tunnels and their tokens.
///
/// The password and the tokens leave tombstones, so that an older dump cannot bring them back.
async fn revoke_all_access(db: &mut Db, name: &str) -> Result<()> {
    let user = get(db, name).await?;
    if let Some(password_hash) = user.password {
        tombstones::add(db, name, &text::digest([password_hash])).await?;
    }
    for sql in [
        "UPDATE users SET password = NULL WHERE name = $1",
        "DELETE FROM devices WHERE decided_by = $1",
        "DELETE FROM tunnels WHERE owner = $1",
    ] {
        sqlx::query(sql).bind(name).execute(&mut *db).await?;
    }
    let delete_tokens = "DELETE FROM tokens WHERE owner = $1 RETURNING digest";
    tombstones::delete_and_record(db, delete_tokens, name, &[]).await
}

/// Issues a token with which the user can set a password once, and returns the link that holds it.
pub(super) async fn create_password_link(db: &mut Db, name: &str) -> Result<PasswordLink> {
    let grant = TokenGrant::default();
    let lifetime = Duration::from_hours(24 * LINK_LIFETIME_DAYS);
    let secret =
        issue_token(db, name, TokenKind::Link, "sign-in link", &grant, Some(lifetime)).await?;
    let server = sqlx::query_scalar("SELECT value FROM server_facts WHERE name = 'address'")
        .fetch_optional(db)
        .await?;
    Ok(PasswordLink { path: format!("/join/{secret}"), server })
}

/// Returns the user with this name, or fails if there is none.
async fn get(db: &mut Db, name: &str) -> Result<UserRow> {
    find(db, name).await?.ok_or_else(|| {
        Error::not_found(format!("no user is named `{name}`"))
            .hint("run `cyborgy users list` to see them")
    })
}

/// Returns the user with this name, even if they have been removed, or `None` if there is none.
pub async fn find(db: &mut Db, name: &str) -> Result<Option<UserRow>> {
    let query = sqlx::query_as("SELECT * FROM users WHERE name = $1").bind(name);
    Ok(query.fetch_optional(db).await?)
}

/// Adds a user from a dump, and returns whether that changed the store.
///
/// A password that was revoked in this store is not restored. A stored user is updated only if they
/// have no password and have not been removed. That case matters because a new store already has
/// its first user, with no password.
pub async fn restore(db: &mut Db, mut user: UserRow) -> Result<bool> {
    if let Some(password_hash) = &user.password
        && tombstones::exists(db, &user.name, &text::digest([password_hash])).await?
    {
        user.password = None;
    }
    let upserted = sqlx::query(
        "INSERT INTO users (name, is_owner, password, removed_at) VALUES ($1, $2, $3, $4)
         ON CONFLICT (name) DO UPDATE SET password = $3, removed_at = $4
         WHERE users.password IS NULL AND users.removed_at IS NULL
             AND ($3 IS NOT NULL OR $4 IS NOT NULL)",
    )
    .bind(user.name)
    .bind(user.is_owner)
    .bind(user.password)
    .bind(user.removed_at)
    .execute(db)
    .await?;
    Ok(upserted.rows_affected() > 0)
}
