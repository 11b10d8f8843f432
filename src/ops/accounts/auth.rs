//! Finding out who someone is: by a token, a password or a link.

use std::collections::{BTreeSet, HashMap};

use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use jiff::SignedDuration;
use sqlx::{FromRow, Row};
use tokio::sync::Semaphore;

use super::throttle::{throttle, throttle_peer};
use super::users::{self, PasswordLink};
use super::{TokenKind, hash_secret, issue_token, tokens};
use crate::error::{self, Error, Result};
use crate::model::access::{DEFAULT_OWNER, Principal, TokenGrant};
use crate::model::address::ServerAddress;
use crate::model::limits;
use crate::model::name::Name;
use crate::ops::{now_micros, sessions, set_server_setting, tombstones};
use crate::store::{BatchedQuery, Db, Store, bulk_query};

pub const BROWSER_TOKEN_LIFETIME: SignedDuration = SignedDuration::from_hours(30 * 24);
pub const MIN_PASSWORD_CHARS: usize = 10;
const GUESSES_FOR_A_USER: i64 = 10;

/// Each hash takes 19 MiB.
static HASHERS: Semaphore = Semaphore::const_new(2);

/// Notes the server's address, and answers a link for its first owner if no owner has a password yet.
pub async fn bootstrap(store: &Store, address: &ServerAddress) -> Result<Option<PasswordLink>> {
    let mut db = store.write().await?;
    set_server_setting(&mut db, "address", &address.to_string()).await?;
    let query = sqlx::query(
        "SELECT name FROM users
         WHERE is_owner = 1 AND (password IS NOT NULL OR (name = $1 AND removed_at IS NOT NULL))",
    );
    let link = match query.bind(DEFAULT_OWNER).fetch_optional(&mut *db).await? {
        Some(_) => None,
        None => Some(users::create_password_link(&mut db, DEFAULT_OWNER).await?),
    };
    db.commit().await?;
    Ok(link)
}

/// Whose `secret` is, if it is a live token of one of these kinds.
pub async fn authenticate(
    store: &Store,
    secret: &str,
    kinds: &[TokenKind],
) -> Result<Option<Principal>> {
    let found = store.batched(Lookup { digest: hash_secret(secret) }).await?;
    Ok(found.filter(|(kind, _)| kinds.contains(kind)).map(|(_, holder)| holder))
}

/// Whose `secret` is, if it is one that a program may bear: a user's token, or an agent's.
pub async fn authenticate_bearer(store: &Store, secret: &str) -> Result<Option<Principal>> {
    match authenticate(store, secret, &[TokenKind::Login, TokenKind::Created]).await? {
        None => sessions::authenticate_agent(store, secret).await,
        user => Ok(user),
    }
}

struct Lookup {
    digest: String,
}

impl BatchedQuery for Lookup {
    type Output = Option<(TokenKind, Principal)>;

    async fn run_batch(store: &Store, lookups: &[Self]) -> Result<Vec<Result<Self::Output>>> {
        let digests = BTreeSet::from_iter(lookups.iter().map(|lookup| &lookup.digest));
        let holders =
            holders(&mut *store.read_pool().acquire().await?, &Vec::from_iter(digests)).await?;
        Ok(lookups.iter().map(|lookup| Ok(holders.get(&lookup.digest).cloned())).collect())
    }
}

/// Of those tokens that are live, by their digests.
async fn holders(
    db: &mut Db,
    digests: &[&String],
) -> Result<HashMap<String, (TokenKind, Principal)>> {
    let sql = "SELECT tokens.*, is_owner FROM tokens JOIN users ON users.name = owner
               WHERE digest IN (VALUES (?)) AND removed_at IS NULL";
    let mut holders = HashMap::new();
    for row in bulk_query(db, sql, digests, |query, digest| query.bind(*digest)).await? {
        let (stored, is_owner) =
            (tokens::TokenRow::from_row(&row)?, row.try_get::<i64, _>("is_owner")?);
        if stored.expires_at.is_none_or(|expiry| expiry > now_micros()) {
            let (digest, user) = (stored.digest.clone(), stored.owner.clone());
            let tokens::Token { id, kind, grant, .. } = stored.into_token()?;
            let holder = Principal { user, is_owner: is_owner != 0, token: Some(id), grant };
            holders.insert(digest, (kind, holder));
        }
    }
    Ok(holders)
}

/// Answers the secret for a browser's cookie. An unknown name takes as long as a wrong password.
pub async fn sign_in(store: &Store, name: &str, password: String, peer: &str) -> Result<String> {
    let wrong =
        || Error::new(error::ErrorKind::Unauthenticated, "the name or the password is wrong");
    let name: Name = name.trim().to_lowercase().parse().map_err(|_| wrong())?;
    limits::PASSWORD_BYTES.check(password.len())?;
    let subject = format!("user {name}");
    throttle_peer(store, peer).await?;
    throttle(store, &subject, GUESSES_FOR_A_USER).await?;

    let stored =
        users::find(&mut *store.read().await?, name.as_str()).await?.and_then(|user| user.password);
    let hash = stored.clone();
    let is_right = with_argon2(move |argon2| match hash {
        Some(hash) => argon2.verify_password(password.as_bytes(), &*hash).is_ok(),
        None => argon2.hash_password(password.as_bytes()).is_ok_and(|_| false),
    });
    if !is_right.await? {
        return Err(wrong());
    }
    let mut db = store.write().await?;
    // The password may have been changed, or its user removed, while we were hashing.
    if users::find(&mut db, name.as_str()).await?.and_then(|user| user.password) != stored {
        return Err(wrong());
    }
    let secret = admit(&mut db, name.as_str()).await?;
    db.commit().await?;
    Ok(secret)
}

/// Sets the password of a link's user, ends their other links, logins and browser sessions, and signs them in.
pub async fn redeem_link(store: &Store, link: &str, password: String) -> Result<String> {
    authenticate(store, link, &[TokenKind::Link]).await?.ok_or_else(link_expired_error)?;
    limits::PASSWORD_BYTES.check(password.len())?;
    if password.chars().count() < MIN_PASSWORD_CHARS {
        return Err(Error::invalid(format!(
            "a password needs at least {MIN_PASSWORD_CHARS} characters"
        )));
    }
    let hash = with_argon2(move |argon2| {
        argon2.hash_password(password.as_bytes()).map(|hash| hash.to_string())
    })
    .await?;
    let hash = hash.map_err(|error| Error::failed(format!("cannot hash the password: {error}")))?;

    let mut db = store.write().await?;
    let holder = holders(&mut db, &[&hash_secret(link)]).await?.into_values().next();
    let (_, Principal { user, .. }) = holder.ok_or_else(link_expired_error)?;
    sqlx::query("UPDATE users SET password = $2 WHERE name = $1")
        .bind(&user)
        .bind(hash)
        .execute(&mut *db)
        .await?;
    let sql = "DELETE FROM tokens WHERE owner = $1 AND kind <> 'created' RETURNING digest";
    tombstones::delete_and_record(&mut db, sql, &user, &[]).await?;
    let secret = admit(&mut db, &user).await?;
    db.commit().await?;
    Ok(secret)
}

pub fn link_expired_error() -> Error {
    Error::not_found("this link has been used, or has expired")
        .hint("ask an owner to run `cyborgy users reset NAME`")
}

pub async fn sign_out(store: &Store, principal: &Principal) -> Result<()> {
    let mut db = store.write().await?;
    tokens::delete(&mut db, &principal.user, principal.token.as_deref().unwrap_or_default())
        .await?;
    Ok(db.commit().await?)
}

async fn admit(db: &mut Db, user: &str) -> Result<String> {
    sqlx::query("DELETE FROM attempts WHERE subject = $1")
        .bind(format!("user {user}"))
        .execute(&mut *db)
        .await?;
    issue_token(
        db,
        user,
        TokenKind::Browser,
        "browser",
        &TokenGrant::FULL,
        Some(BROWSER_TOKEN_LIFETIME),
    )
    .await
}

async fn with_argon2<T: Send + 'static>(
    work: impl FnOnce(Argon2<'_>) -> T + Send + 'static,
) -> Result<T> {
    let turn = HASHERS.acquire().await;
    let hashing = tokio::task::spawn_blocking(move || (work(Argon2::default()), turn).0);
    hashing.await.map_err(|error| Error::failed(error.to_string()))
}
