//! Manages users, and the passwords and tokens that authenticate them.
//!
//! [`users`] and [`tokens`] contain operations, which need an authenticated caller. [`auth`] and
//! [`device`] do not: the server calls their functions directly, to authenticate a request
//! or to serve someone who has no token yet.

pub mod auth;
pub mod device;
mod throttle;
pub mod tokens;
pub mod users;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::now_micros;
use super::secret::{hash_secret, new_secret};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::{Principal, TokenGrant};
use crate::model::name::Name;
use crate::store::{Db, Store, Transaction};

/// The length of a token's id. SQL that finds a token by its id repeats this number.
const TOKEN_ID_CHARS: usize = 12;

/// The purpose of a token. A token of one kind is never accepted in place of another kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TokenKind {
    /// A token that a terminal got from `cyborgy login`.
    Login,
    /// A token that a user made with `cyborgy tokens create`.
    Created,
    /// The token in a browser's cookie.
    Browser,
    /// The token in a link that sets a password. It can be used only once.
    Link,
}

impl TokenKind {
    /// Returns the kind's name, as it is stored and serialized.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Returns the short id by which people refer to a token, which is the start of its digest.
pub(super) fn token_id(digest: &str) -> String {
    digest.chars().take(TOKEN_ID_CHARS).collect()
}

/// Begins a write transaction for a request that grants someone access.
///
/// The principal's token is checked again inside the transaction. Otherwise, a request that raced
/// with `users reset` could leave a new token behind after the reset had revoked all the others.
async fn begin_authenticated_write(store: &Store, principal: &Principal) -> Result<Transaction> {
    let mut db = store.write().await?;
    let Some(token_id) = &principal.token else {
        return Ok(db);
    };
    let token_exists =
        sqlx::query("SELECT owner FROM tokens WHERE owner = $1 AND substr(digest, 1, 12) = $2")
            .bind(&principal.user)
            .bind(token_id)
            .fetch_optional(&mut *db)
            .await?
            .is_some();
    if !token_exists {
        let error = Error::new(ErrorKind::Unauthenticated, "your token has just been revoked");
        return Err(error.hint("sign in again"));
    }
    Ok(db)
}

/// Stores a new token and returns its secret. The token never expires if `lifetime` is `None`.
/// Every user's expired tokens are deleted first.
async fn issue_token(
    db: &mut Db,
    owner: &str,
    kind: TokenKind,
    name: &str,
    grant: &TokenGrant,
    lifetime: Option<Duration>,
) -> Result<String> {
    let secret = new_secret()?;

    let token = tokens::TokenRow {
        digest: hash_secret(&secret),
        owner: owner.to_owned(),
        kind: kind.name().to_owned(),
        name: name.to_owned(),
        is_full: grant.is_full.into(),
        workspace: grant.workspace.clone(),
        role: grant.role.as_ref().map(Name::to_string),
        created_at: now_micros(),
        expires_at: lifetime.map(|lifetime| now_micros() + lifetime),
    };
    token.insert(db).await?;
    Ok(secret)
}
