//! A user's own tokens.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sqlx::FromRow;

use super::{TokenKind, hash_secret, issue_token, token_id};
use crate::error::{Error, Result};
use crate::model::access::{self, AccessLevel, Principal, TokenGrant};
use crate::model::name::Name;
use crate::ops::{Op, OpContext, now_micros, roles, timestamp_from_micros, tombstones};
use crate::store::Db;

const MAX_DAYS: u32 = 3650;

#[derive(Debug, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    pub name: String,
    pub kind: TokenKind,
    #[serde(flatten)]
    pub grant: TokenGrant,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, FromRow, Serialize, Deserialize)]
pub struct TokenRow {
    pub digest: String,
    pub owner: String,
    pub kind: String,
    pub name: String,
    pub is_full: i64,
    pub workspace: Option<String>,
    pub role: Option<String>,
    pub created_at: i64,
    pub expires_at: Option<i64>,
}

impl TokenRow {
    /// Answers whether it is new.
    pub async fn insert(self, db: &mut Db) -> Result<bool> {
        let insert = sqlx::query(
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
        .bind(self.expires_at);
        Ok(insert.execute(db).await?.rows_affected() > 0)
    }

    pub(super) fn into_token(self) -> Result<Token> {
        Ok(Token {
            id: token_id(&self.digest),
            name: self.name,
            kind: serde_json::from_value(self.kind.into())?,
            grant: TokenGrant {
                is_full: self.is_full != 0,
                workspace: self.workspace,
                role: self.role.map(Name::try_from).transpose()?,
                session: None,
            },
            created_at: timestamp_from_micros(self.created_at)?,
            expires_at: self.expires_at.map(timestamp_from_micros).transpose()?,
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WhoAmI;

impl Op for WhoAmI {
    const NAME: &'static str = "tokens/who-am-i";
    const ACCESS: AccessLevel = AccessLevel::Identity;
    type Output = Principal;

    async fn run(self, cx: &OpContext<'_>) -> Result<Principal> {
        Ok(cx.principal.clone())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CreateToken {
    pub name: Name,
    pub grant: TokenGrant,
    pub days: Option<u32>,
}

/// It has no `Debug`, which would show the secret.
#[derive(Serialize, Deserialize)]
pub struct NewToken {
    pub id: String,
    pub name: Name,
    pub token: String,
}

impl Op for CreateToken {
    const NAME: &'static str = "tokens/create";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = NewToken;

    async fn run(self, cx: &OpContext<'_>) -> Result<NewToken> {
        let Self { name, grant, days } = self;
        grant.workspace.as_deref().map_or(Ok(()), access::validate_workspace_id)?;
        if days.is_some_and(|days| !(1..=MAX_DAYS).contains(&days)) {
            return Err(Error::usage(format!("a token lasts from 1 to {MAX_DAYS} days"))
                .hint("give no days for one that never expires"));
        }
        if grant.is_full && grant.is_scoped() {
            return Err(Error::usage("a full token could make itself one without limits")
                .hint("leave out `--full`"));
        }
        let mut db = super::begin_authenticated_write(cx.store, cx.principal).await?;
        if let Some(role) = &grant.role {
            roles::get(&mut db, role).await?;
        }
        if list(&mut db, cx)
            .await?
            .iter()
            .any(|token| token.kind == TokenKind::Created && token.name == name.as_str())
        {
            return Err(Error::conflict(format!("you have a token named `{name}`"))
                .hint(format!("choose another name, or run `cyborgy tokens revoke {name}`")));
        }
        let lifetime = days.map(|days| SignedDuration::from_hours(24 * i64::from(days)));
        let token =
            issue_token(&mut db, cx.user, TokenKind::Created, name.as_str(), &grant, lifetime)
                .await?;
        db.commit().await?;
        Ok(NewToken { id: token_id(&hash_secret(&token)), name, token })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListTokens;

impl Op for ListTokens {
    const NAME: &'static str = "tokens/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<Token>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<Token>> {
        list(&mut *cx.store.read().await?, cx).await
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RevokeToken {
    /// Its id, or its name if only one has that.
    pub token: String,
}

impl Op for RevokeToken {
    const NAME: &'static str = "tokens/revoke";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Token;

    async fn run(self, cx: &OpContext<'_>) -> Result<Token> {
        let mut db = cx.store.write().await?;
        let mut meant = list(&mut db, cx).await?;
        meant.retain(|token| token.id == self.token || token.name == self.token);
        // What was typed is not repeated, as it may be the secret itself.
        let token = match (meant.pop(), meant.is_empty()) {
            (Some(token), true) => token,
            (Some(_), false) => {
                return Err(Error::conflict("several of your tokens have that name")
                    .hint("give an id from `cyborgy tokens list`"));
            }
            (None, _) => {
                return Err(Error::not_found("you have no token with that name or id")
                    .hint("run `cyborgy tokens list` to see yours"));
            }
        };
        delete(&mut db, cx.user, &token.id).await?;
        db.commit().await?;
        Ok(token)
    }
}

/// Revokes the token that asks.
#[derive(Debug, Serialize, Deserialize)]
pub struct LogOut;

impl Op for LogOut {
    const NAME: &'static str = "tokens/log-out";
    const ACCESS: AccessLevel = AccessLevel::Identity;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        super::auth::sign_out(cx.store, cx.principal).await
    }
}

async fn list(db: &mut Db, cx: &OpContext<'_>) -> Result<Vec<Token>> {
    let query = sqlx::query_as(
        "SELECT * FROM tokens WHERE owner = $1 AND (expires_at IS NULL OR expires_at > $2)
         ORDER BY created_at",
    );
    let rows: Vec<TokenRow> = query.bind(cx.user).bind(now_micros()).fetch_all(db).await?;
    rows.into_iter().map(TokenRow::into_token).collect()
}

pub(super) async fn delete(db: &mut Db, owner: &str, id: &str) -> Result<()> {
    let sql = "DELETE FROM tokens WHERE owner = $1 AND substr(digest, 1, 12) = $2 RETURNING digest";
    tombstones::delete_and_record(db, sql, owner, &[id]).await
}
