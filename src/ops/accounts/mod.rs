//! Users and their secrets.
//!
//! [`users`] and [`tokens`] hold operations. [`gate`] and [`device`] are what comes before any:
//! the server calls them for someone who has no token yet.

pub mod auth;
pub mod device;
mod throttle;
pub mod tokens;
pub mod users;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::now_micros;
use crate::error::{self, Error, Result};
use crate::model::access::{Principal, TokenGrant};
use crate::model::name::Name;
use crate::model::text;
use crate::store::{Db, Store, Transaction};
use crate::sys;

/// One kind never passes for another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenKind {
    /// From `cyborgy login`.
    Login,
    /// From `cyborgy tokens create`.
    Created,
    /// A browser's cookie.
    Browser,
    /// In a link that sets a password, once.
    Link,
}

impl TokenKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Login => "login",
            Self::Created => "created",
            Self::Browser => "browser",
            Self::Link => "link",
        }
    }
}

/// The prefix lets scanners know a token that has leaked.
pub(super) fn new_secret() -> Result<String> {
    Ok(format!("cyb_{}", hex::encode(sys::random_bytes::<32>()?)))
}

/// A secret has 256 random bits, so a fast hash is enough.
pub(super) fn hash_secret(secret: &str) -> String {
    text::digest([secret])
}

/// What people call a token by.
pub(super) fn token_id(digest: &str) -> String {
    digest.chars().take(12).collect()
}

fn micros_from_now(lifetime: SignedDuration) -> i64 {
    now_micros().saturating_add(lifetime.as_micros().try_into().unwrap_or(i64::MAX))
}

/// Begins a write that lets someone in. The principal's token is checked again inside it, or a
/// request that raced with `users reset` could leave a new token behind.
async fn begin_authenticated_write(store: &Store, principal: &Principal) -> Result<Transaction> {
    let mut db = store.write().await?;
    if let Some(id) = &principal.token {
        let query =
            sqlx::query("SELECT owner FROM tokens WHERE owner = $1 AND substr(digest, 1, 12) = $2");
        if query.bind(&principal.user).bind(id).fetch_optional(&mut *db).await?.is_none() {
            let error =
                Error::new(error::ErrorKind::Unauthenticated, "your token has just been revoked");
            return Err(error.hint("sign in again"));
        }
    }
    Ok(db)
}

/// Stores a new token, and answers its secret.
async fn issue_token(
    db: &mut Db,
    owner: &str,
    kind: TokenKind,
    name: &str,
    grant: &TokenGrant,
    lifetime: Option<SignedDuration>,
) -> Result<String> {
    let secret = new_secret()?;
    sqlx::query("DELETE FROM tokens WHERE expires_at < $1")
        .bind(now_micros())
        .execute(&mut *db)
        .await?;
    let token = tokens::TokenRow {
        digest: hash_secret(&secret),
        owner: owner.to_owned(),
        kind: kind.name().to_owned(),
        name: name.to_owned(),
        is_full: grant.is_full.into(),
        workspace: grant.workspace.clone(),
        role: grant.role.as_ref().map(Name::to_string),
        created_at: now_micros(),
        expires_at: lifetime.map(micros_from_now),
    };
    token.insert(db).await.map(|_| secret)
}
