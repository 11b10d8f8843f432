//! Defines the operations with which users create, list and revoke their own tokens.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

use super::{TokenKind, issue_token, token_id};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::{self, AccessLevel, Principal, TokenGrant};
use crate::model::ids;
use crate::model::name::Name;
use crate::model::time::UnixMicros;
use crate::ops::secret::hash_secret;
use crate::ops::{Op, OpContext, now_micros, roles, tombstones};
use crate::store::{Db, Store, decode_text};

/// The longest lifetime that can be requested for a token that expires.
const MAX_LIFETIME_DAYS: u32 = 3650;

/// The description of a token that is shown to its owner. It does not include the secret.
#[derive(Debug, Serialize, Deserialize)]
pub struct Token {
    /// The public identifier of the token, which is the start of its secret's digest.
    pub id: String,
    pub name: String,
    pub kind: TokenKind,
    #[serde(flatten)]
    pub grant: TokenGrant,
    pub created_at: Timestamp,
    /// The time at which the token expires, or `None` if it never does.
    pub expires_at: Option<Timestamp>,
}

/// A row of the `tokens` table.
#[derive(Debug, FromRow, Serialize, Deserialize)]
pub struct TokenRow {
    /// The hash of the token's secret. The secret itself is never stored.
    pub digest: String,
    pub owner: String,
    pub kind: String,
    pub name: String,
    pub is_full: i64,
    pub workspace: Option<String>,
    pub role: Option<String>,
    pub created_at: UnixMicros,
    pub expires_at: Option<UnixMicros>,
}

impl TokenRow {
    /// Inserts the row. Returns `false`, and changes nothing, if the token is already stored.
    pub async fn insert(self, db: &mut Db) -> Result<bool> {
        let inserted = sqlx::query(
            "INSERT INTO tokens
             (digest, owner, kind, name, is_full, workspace, role, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING",
        )
        .bind(self.digest)
        .bind(self.owner)
        .bind(self.kind)
        .bind(self.name)
        .bind(self.is_full)
        .bind(self.workspace)
        .bind(self.role)
        .bind(self.created_at)
        .bind(self.expires_at)
        .execute(db)
        .await?;
        Ok(inserted.rows_affected() > 0)
    }

    /// Converts the row to the description that is shown to the token's owner.
    pub(super) fn into_token(self) -> Result<Token> {
        Ok(Token {
            id: token_id(&self.digest),
            name: self.name,
            kind: decode_text(&self.kind, "a token's kind")?,
            grant: TokenGrant {
                is_full: self.is_full != 0,
                workspace: self.workspace,
                role: self.role.map(|role| decode_text(&role, "a token's role")).transpose()?,
            },
            created_at: self.created_at.to_timestamp()?,
            expires_at: self.expires_at.map(UnixMicros::to_timestamp).transpose()?,
        })
    }
}

/// An operation that returns the calling user and the rights of their token.
#[derive(Debug, Serialize, Deserialize)]
pub struct WhoAmI;

impl Op for WhoAmI {
    const NAME: &'static str = "tokens/who-am-i";
    const ACCESS: AccessLevel = AccessLevel::Authenticated;
    type Output = Principal;

    async fn run(self, cx: &OpContext<'_>) -> Result<Principal> {
        if cx.caller.agent_scope.is_none() {
            return Ok(cx.principal.clone());
        }
        // The call comes through a runner (the code that drives the agent) and carries the runner's
        // token. The agent has fewer rights than that token grants.
        let workspace = Some(cx.workspace().to_owned());
        let grant = TokenGrant { is_full: false, workspace, role: cx.caller.role.clone() };
        Ok(Principal { user: cx.user.to_owned(), is_owner: false, token: None, grant })
    }
}

/// An operation that creates a named token for the calling user.
#[derive(Debug, Serialize, Deserialize)]
pub struct CreateToken {
    pub name: Name,
    pub grant: TokenGrant,
    /// The number of days until the token expires, or `None` for a token that never does.
    pub days: Option<u32>,
}

/// A token that has just been created, together with its secret.
///
/// This type does not implement `Debug`, because that would reveal the secret.
#[derive(Serialize, Deserialize)]
pub struct NewToken {
    pub id: String,
    pub name: Name,
    /// The secret. It cannot be retrieved again, because only its hash is stored.
    pub token: String,
}

impl Op for CreateToken {
    const NAME: &'static str = "tokens/create";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = NewToken;

    async fn run(self, cx: &OpContext<'_>) -> Result<NewToken> {
        self.validate()?;
        let Self { name, grant, days } = self;

        let mut db = super::begin_authenticated_write(cx.store, cx.principal).await?;
        if let Some(role) = &grant.role {
            // This fails if the role does not exist.
            roles::get(&mut db, role).await?;
        }
        let same_name = sqlx::query(
            "SELECT digest FROM tokens
             WHERE owner = $1 AND name = $2 AND kind = $3 AND (expires_at IS NULL OR expires_at > $4)",
        )
        .bind(cx.user)
        .bind(name.as_str())
        .bind(TokenKind::Created.name())
        .bind(now_micros());
        if same_name.fetch_optional(&mut *db).await?.is_some() {
            return Err(Error::conflict(format!("you have a token named `{name}`"))
                .hint(format!("choose another name, or run `cyborgy tokens revoke {name}`")));
        }

        let lifetime = days.map(|days| Duration::from_hours(24 * u64::from(days)));
        let secret =
            issue_token(&mut db, cx.user, TokenKind::Created, name.as_str(), &grant, lifetime)
                .await?;
        db.commit().await?;
        Ok(NewToken { id: token_id(&hash_secret(&secret)), name, token: secret })
    }
}

impl CreateToken {
    /// Checks the parts of the request that do not depend on the store.
    fn validate(&self) -> Result<()> {
        if let Some(workspace) = &self.grant.workspace {
            access::validate_workspace_id(workspace)?;
        }
        if self.days.is_some_and(|days| !(1..=MAX_LIFETIME_DAYS).contains(&days)) {
            return Err(Error::usage(format!(
                "a token's lifetime must be from 1 to {MAX_LIFETIME_DAYS} days"
            ))
            .hint("leave out the days for a token that never expires"));
        }
        if self.grant.is_full && self.grant.is_scoped() {
            return Err(Error::usage(
                "a full token cannot be limited, because it could create an unlimited token",
            )
            .hint("leave out `--full`"));
        }
        Ok(())
    }
}

/// An operation that lists the calling user's unexpired tokens, oldest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListTokens;

impl Op for ListTokens {
    const NAME: &'static str = "tokens/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<Token>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Token>> {
        let mut db = cx.store.read().await?;
        list_unexpired(&mut db, cx).await
    }
}

/// An operation that revokes one of the calling user's tokens and returns its description.
#[derive(Debug, Serialize, Deserialize)]
pub struct RevokeToken {
    /// The token's id, or its name if no other token of the user has that name.
    pub token: String,
}

impl Op for RevokeToken {
    const NAME: &'static str = "tokens/revoke";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Token;

    async fn run(self, cx: &OpContext<'_>) -> Result<Token> {
        let mut db = cx.store.write().await?;
        let mut matching = list_unexpired(&mut db, cx).await?;
        // A name wins, so that a token called `beef` is not mistaken for the start of an id.
        let is_name = matching.iter().any(|token| token.name == self.token);
        matching.retain(|token| {
            if is_name {
                token.name == self.token
            } else {
                ids::is_prefix_of(&self.token, &token.id)
            }
        });

        // These errors do not repeat what the user typed, because it may be the secret itself.
        if matching.len() > 1 {
            return Err(Error::conflict(
                "several of your tokens have that name, or an id that starts like that",
            )
            .hint("give an id from `cyborgy tokens list`"));
        }
        let Some(token) = matching.pop() else {
            return Err(Error::not_found("you have no token with that name or id")
                .hint("run `cyborgy tokens list` to see yours"));
        };

        delete(&mut db, cx.user, &token.id).await?;
        db.commit().await?;
        Ok(token)
    }
}

/// An operation that revokes the token with which it is called.
#[derive(Debug, Serialize, Deserialize)]
pub struct LogOut;

impl Op for LogOut {
    const NAME: &'static str = "tokens/log-out";
    const ACCESS: AccessLevel = AccessLevel::Authenticated;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        if cx.caller.agent_scope.is_some() {
            let message = "an agent that Cyborgy runs cannot log its user out";
            return Err(Error::new(ErrorKind::Forbidden, message).hint("ask your user to run this"));
        }
        sign_out(cx.store, cx.principal).await
    }
}

/// Returns the calling user's tokens that have not expired, oldest first.
async fn list_unexpired(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Token>> {
    let rows: Vec<TokenRow> = sqlx::query_as(
        "SELECT * FROM tokens WHERE owner = $1 AND (expires_at IS NULL OR expires_at > $2)
         ORDER BY created_at",
    )
    .bind(cx.user)
    .bind(now_micros())
    .fetch_all(db)
    .await?;
    rows.into_iter().map(TokenRow::into_token).collect()
}

/// Deletes the owner's token with this id. A tombstone is left, so that importing an older dump
/// does not bring the token back.
pub(super) async fn delete(db: &mut Db, owner: &str, id: &str) -> Result<()> {
    // A token's id is the first 12 characters of its digest. See `token_id`.
    let sql = "DELETE FROM tokens WHERE owner = $1 AND substr(digest, 1, 12) = $2 RETURNING digest";
    tombstones::delete_and_record(db, sql, owner, &[id]).await
}

/// Revokes the token that `principal` was authenticated with.
pub async fn sign_out(store: &Store, principal: &Principal) -> Result<()> {
    let token_id = principal.token.as_deref().unwrap_or_default();
    let mut db = store.write().await?;
    delete(&mut db, &principal.user, token_id).await?;
    db.commit().await?;
    Ok(())
}
