//! Finding out who someone is: by a token, a password or a link.

use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use jiff::SignedDuration;
use sqlx::FromRow;
use tokio::sync::Semaphore;

use super::users::{self, Link};
use super::{Kind, after, digest, issue, tokens};
use crate::error::{self, Error, Result};
use crate::model::access::{FIRST_USER, Grant, Principal};
use crate::model::address::Address;
use crate::model::limits;
use crate::model::name::Name;
use crate::ops::{now, sessions, set_server_fact, withdrawn};
use crate::store::{Db, Store};

pub const BROWSER_LIFETIME: SignedDuration = SignedDuration::from_hours(30 * 24);
pub const MIN_PASSWORD_CHARS: usize = 10;
const THROTTLE_MINUTES: i64 = 15;
const GUESSES_FOR_A_USER: i64 = 10;
/// An office shares one address.
const REQUESTS_FROM_A_PEER: i64 = 200;

/// Each hash takes 19 MiB.
static HASHERS: Semaphore = Semaphore::const_new(2);

/// Notes the server's address, and answers a link for its first owner if no owner has a password yet.
pub async fn open(store: &Store, address: &Address) -> Result<Option<Link>> {
    let mut db = store.write().await?;
    set_server_fact(&mut db, "address", &address.to_string()).await?;
    let query = sqlx::query(
        "SELECT name FROM users WHERE is_owner = 1 AND (password IS NOT NULL OR (name = $1 AND removed_at IS NOT NULL))",
    );
    let link = match query.bind(FIRST_USER).fetch_optional(&mut *db).await? {
        Some(_) => None,
        None => Some(users::link(&mut db, FIRST_USER).await?),
    };
    db.commit().await?;
    Ok(link)
}

/// Whose `secret` is, if it is a live token of one of these kinds.
pub async fn authenticate(
    store: &Store,
    secret: &str,
    kinds: &[Kind],
) -> Result<Option<Principal>> {
    holder(&mut *store.pool().acquire().await?, secret, kinds).await
}

/// Whose `secret` is, if it is one that a program may bear: a user's token, or an agent's.
pub async fn bearer(store: &Store, secret: &str) -> Result<Option<Principal>> {
    match authenticate(store, secret, &[Kind::Login, Kind::Created]).await? {
        None => sessions::agent_with(store, secret).await,
        user => Ok(user),
    }
}

async fn holder(db: &mut Db, secret: &str, kinds: &[Kind]) -> Result<Option<Principal>> {
    #[derive(FromRow)]
    struct Found {
        #[sqlx(flatten)]
        token: tokens::Row,
        is_owner: i64,
    }
    let query = sqlx::query_as(
        "SELECT tokens.*, is_owner FROM tokens JOIN users ON users.name = owner
         WHERE digest = $1 AND removed_at IS NULL AND (expires_at IS NULL OR expires_at > $2)",
    );
    let Some(Found { token, is_owner }) =
        query.bind(digest(secret)).bind(now()).fetch_optional(db).await?
    else {
        return Ok(None);
    };
    let (user, token) = (token.owner.clone(), token.into_token()?);
    Ok(kinds.contains(&token.kind).then_some(Principal {
        user,
        is_owner: is_owner != 0,
        token: Some(token.id),
        grant: token.grant,
    }))
}

/// Answers the secret for a browser's cookie. An unknown name takes as long as a wrong password.
pub async fn sign_in(store: &Store, name: &str, password: String, peer: &str) -> Result<String> {
    let wrong = || Error::new(error::Kind::Unauthenticated, "the name or the password is wrong");
    let name: Name = name.trim().to_lowercase().parse().map_err(|_| wrong())?;
    limits::PASSWORD.check(password.len())?;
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
pub async fn redeem(store: &Store, link: &str, password: String) -> Result<String> {
    authenticate(store, link, &[Kind::Link]).await?.ok_or_else(spent_link)?;
    limits::PASSWORD.check(password.len())?;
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
    let Principal { user, .. } =
        holder(&mut db, link, &[Kind::Link]).await?.ok_or_else(spent_link)?;
    sqlx::query("UPDATE users SET password = $2 WHERE name = $1")
        .bind(&user)
        .bind(hash)
        .execute(&mut *db)
        .await?;
    let sql = "DELETE FROM tokens WHERE owner = $1 AND kind <> 'created' RETURNING digest";
    withdrawn::delete(&mut db, sql, &user, &[]).await?;
    let secret = admit(&mut db, &user).await?;
    db.commit().await?;
    Ok(secret)
}

pub fn spent_link() -> Error {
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
    issue(db, user, Kind::Browser, "browser", &Grant::FULL, Some(BROWSER_LIFETIME)).await
}

async fn with_argon2<T: Send + 'static>(
    work: impl FnOnce(Argon2<'_>) -> T + Send + 'static,
) -> Result<T> {
    let turn = HASHERS.acquire().await;
    let hashing = tokio::task::spawn_blocking(move || (work(Argon2::default()), turn).0);
    hashing.await.map_err(|error| Error::failed(error.to_string()))
}

pub(super) async fn throttle_peer(store: &Store, peer: &str) -> Result<()> {
    throttle(store, &format!("peer {peer}"), REQUESTS_FROM_A_PEER).await
}

/// Counts an attempt before it is made, so that many at once cannot all slip under the limit.
pub(super) async fn throttle(store: &Store, subject: &str, allowed: i64) -> Result<()> {
    // Whoever is over the limit does not get to queue with the writers.
    let counted =
        sqlx::query_scalar("SELECT count FROM attempts WHERE subject = $1 AND expires_at > $2");
    let mut count: i64 = counted
        .bind(subject)
        .bind(now())
        .fetch_optional(store.pool())
        .await?
        .map_or(1, |count: i64| count + 1);
    if count <= allowed {
        let mut db = store.write().await?;
        sqlx::query("DELETE FROM attempts WHERE expires_at <= $1")
            .bind(now())
            .execute(&mut *db)
            .await?;
        let counting = sqlx::query_scalar(
            "INSERT INTO attempts (subject, count, expires_at) VALUES ($1, 1, $2)
             ON CONFLICT (subject) DO UPDATE SET count = attempts.count + 1 RETURNING count",
        );
        count = counting
            .bind(subject)
            .bind(after(SignedDuration::from_mins(THROTTLE_MINUTES)))
            .fetch_one(&mut *db)
            .await?;
        db.commit().await?;
    }
    match count <= allowed {
        true => Ok(()),
        false => Err(Error::new(error::Kind::Throttled, "there have been too many attempts")
            .hint(format!("try again in {THROTTLE_MINUTES} minutes"))),
    }
}
