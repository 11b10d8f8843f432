//! Authenticates a user by a token, a password or a password link.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Row};
use tokio::sync::Semaphore;

use super::throttle::{throttle, throttle_peer};
use super::users::{self, PasswordLink};
use super::{TokenKind, issue_token, tokens};
use crate::error::{Error, ErrorKind, Result};
use crate::model::access::{AccessLevel, DEFAULT_OWNER, Principal, TokenGrant};
use crate::model::address::ServerAddress;
use crate::model::limits;
use crate::model::name::Name;
use crate::ops::secret::hash_secret;
use crate::ops::{Op, OpContext, now_micros, set_server_setting, tombstones};
use crate::store::{BatchedQuery, Db, Store, Transaction, bulk_query};

/// The time for which a browser stays signed in.
pub const BROWSER_TOKEN_LIFETIME: Duration = Duration::from_hours(30 * 24);
/// The length of the shortest password that a user may choose.
pub const MIN_PASSWORD_CHARS: usize = 10;
/// The number of sign-in attempts that are allowed for one user name in each throttle window.
const MAX_SIGN_IN_ATTEMPTS_PER_USER: i64 = 10;
/// The number of passwords that may be hashed at once. Each Argon2 hash takes 19 MiB of memory.
const MAX_CONCURRENT_HASHES: usize = 2;

static HASHING_PERMITS: Semaphore = Semaphore::const_new(MAX_CONCURRENT_HASHES);

/// Stores the server's address, and returns a link at which the default owner can set a password.
///
/// Returns `None` if an owner already has a password, or if the default owner has been removed.
pub async fn bootstrap(store: &Store, address: &ServerAddress) -> Result<Option<PasswordLink>> {
    let mut db = store.write().await?;
    set_server_setting(&mut db, "address", &address.to_string()).await?;
    let query = sqlx::query(
        "SELECT name FROM users
         WHERE is_owner = 1 AND (password IS NOT NULL OR (name = $1 AND removed_at IS NOT NULL))",
    );
    let is_set_up = query.bind(DEFAULT_OWNER).fetch_optional(&mut *db).await?.is_some();
    let link = if is_set_up {
        None
    } else {
        Some(users::create_password_link(&mut db, DEFAULT_OWNER).await?)
    };
    db.commit().await?;
    Ok(link)
}

/// Returns the principal that `secret` belongs to, if it is a valid token of one of `kinds`.
pub async fn authenticate(
    store: &Store,
    secret: &str,
    kinds: &[TokenKind],
) -> Result<Option<Principal>> {
    let token = store.batched(TokenLookup { digest: hash_secret(secret) }).await?;
    match token {
        Some(token) if kinds.contains(&token.kind) => Ok(Some(token.principal)),
        _ => Ok(None),
    }
}

/// Returns the principal that `secret` belongs to, if it is valid as a bearer token. Only
/// [`TokenKind::Login`] and [`TokenKind::Created`] tokens are.
pub async fn authenticate_bearer(store: &Store, secret: &str) -> Result<Option<Principal>> {
    authenticate(store, secret, &[TokenKind::Login, TokenKind::Created]).await
}

/// A token that has not expired, and whose user has not been removed.
#[derive(Clone)]
struct ValidToken {
    kind: TokenKind,
    principal: Principal,
}

/// A query for the token with this digest. Concurrent lookups are batched into one statement.
struct TokenLookup {
    digest: String,
}

impl BatchedQuery for TokenLookup {
    type Output = Option<ValidToken>;

    async fn run_batch(store: &Store, lookups: &[Self]) -> Result<Vec<Result<Self::Output>>> {
        let distinct_digests: BTreeSet<_> = lookups.iter().map(|lookup| &lookup.digest).collect();
        let digests = Vec::from_iter(distinct_digests);
        let valid_tokens =
            find_valid_tokens(&mut *store.read_pool().acquire().await?, &digests).await?;
        Ok(lookups.iter().map(|lookup| Ok(valid_tokens.get(&lookup.digest).cloned())).collect())
    }
}

/// Returns the valid tokens among those with the given digests, keyed by digest.
async fn find_valid_tokens(
    db: &mut Db,
    digests: &[&String],
) -> Result<HashMap<String, ValidToken>> {
    let sql = "SELECT tokens.*, is_owner FROM tokens JOIN users ON users.name = owner
               WHERE digest IN (VALUES (?)) AND removed_at IS NULL";
    let rows = bulk_query(db, sql, digests, |query, digest| query.bind(*digest)).await?;

    let mut valid_tokens = HashMap::new();
    for row in rows {
        let token_row = tokens::TokenRow::from_row(&row)?;
        let is_owner = row.try_get::<i64, _>("is_owner")? != 0;
        let has_expired = token_row.expires_at.is_some_and(|expiry| expiry <= now_micros());
        if has_expired {
            continue;
        }
        let digest = token_row.digest.clone();
        let user = token_row.owner.clone();
        let tokens::Token { id, kind, grant, .. } = token_row.into_token()?;
        let principal = Principal { user, is_owner, token: Some(id), grant };
        valid_tokens.insert(digest, ValidToken { kind, principal });
    }
    Ok(valid_tokens)
}

/// Checks a user's password, and returns the secret for a browser's cookie. Attempts are throttled
/// both by the user's name and by `peer`, the network address of the request.
///
/// An unknown name takes as long as a wrong password, so timing does not reveal which names exist.
pub async fn sign_in(
    store: &Store,
    name: &str,
    password: String,
    peer: &str,
    browser_name: &str,
) -> Result<String> {
    let name: Name = name.trim().to_lowercase().parse().map_err(|_| wrong_credentials_error())?;
    let user = name.as_str();
    throttle_peer(store, peer).await?;
    let checked_hash = check_password(store, user, password).await?;
    let mut db = store.write().await?;
    ensure_password_is_still(&mut db, user, checked_hash).await?;
    let secret = start_browser_session(&mut db, user, browser_name).await?;
    db.commit().await?;
    Ok(secret)
}

/// Replaces the caller's password, and revokes their browser sessions.
#[derive(Serialize, Deserialize)]
pub struct ChangePassword {
    pub old_password: String,
    pub new_password: String,
}

impl Op for ChangePassword {
    const NAME: &'static str = "users/change-password";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        Ok(self.begin(cx.store, cx.user).await?.commit().await?)
    }
}

impl ChangePassword {
    /// Does the same for a browser, and returns the secret for its new cookie.
    pub async fn run_for_browser(
        self,
        store: &Store,
        user: &str,
        browser_name: &str,
    ) -> Result<String> {
        let mut db = self.begin(store, user).await?;
        let secret = start_browser_session(&mut db, user, browser_name).await?;
        db.commit().await?;
        Ok(secret)
    }

    /// Makes the change in a transaction that the caller has to commit.
    async fn begin(self, store: &Store, user: &str) -> Result<Transaction> {
        let checked_hash = check_password(store, user, self.old_password).await.map_err(|error| {
            if error.kind != ErrorKind::Unauthenticated {
                return error;
            }
            Error::conflict("the current password is wrong")
                .hint(format!("if you have lost it or have none, an owner can run `cyborgy users reset {user}`"))
        })?;
        let new_hash = hash_password(self.new_password).await?;
        let mut db = store.write().await?;
        ensure_password_is_still(&mut db, user, checked_hash).await?;
        store_password_hash(&mut db, user, new_hash).await?;
        let sql =
            "DELETE FROM tokens WHERE owner = $1 AND kind IN ('browser', 'link') RETURNING digest";
        tombstones::delete_and_record(&mut db, sql, user, &[]).await?;
        Ok(db)
    }
}

/// Returns the stored hash of the user's password, and fails unless `password` matches it.
async fn check_password(store: &Store, user: &str, password: String) -> Result<Option<String>> {
    limits::PASSWORD_BYTES.check(password.len())?;
    throttle(store, &sign_in_throttle_subject(user), MAX_SIGN_IN_ATTEMPTS_PER_USER).await?;

    let stored_hash = find_password_hash(&mut *store.read().await?, user).await?;
    let is_correct = verify_password(password, stored_hash.clone()).await?;
    if is_correct { Ok(stored_hash) } else { Err(wrong_credentials_error()) }
}

/// Fails if the password was changed, or the user removed, while a hash was being computed.
async fn ensure_password_is_still(db: &mut Db, user: &str, hash: Option<String>) -> Result<()> {
    let is_same = find_password_hash(db, user).await? == hash;
    if is_same { Ok(()) } else { Err(wrong_credentials_error()) }
}

async fn store_password_hash(db: &mut Db, user: &str, hash: String) -> Result<()> {
    let update = sqlx::query("UPDATE users SET password = $2 WHERE name = $1");
    update.bind(user).bind(hash).execute(db).await?;
    Ok(())
}

fn wrong_credentials_error() -> Error {
    Error::new(ErrorKind::Unauthenticated, "the name or the password is wrong")
}

/// Returns the key under which the sign-in attempts for `user` are counted.
fn sign_in_throttle_subject(user: &str) -> String {
    format!("user {user}")
}

async fn find_password_hash(db: &mut Db, name: &str) -> Result<Option<String>> {
    let user = users::find(db, name).await?;
    Ok(user.and_then(|user| user.password))
}

/// Sets the password of the user that a link belongs to, and returns the secret for a browser's
/// cookie. All of the user's links, logins and earlier browser sessions are revoked, but not the
/// tokens from `cyborgy tokens create`.
pub async fn redeem_link(
    store: &Store,
    link: &str,
    password: String,
    browser_name: &str,
) -> Result<String> {
    if authenticate(store, link, &[TokenKind::Link]).await?.is_none() {
        return Err(link_expired_error());
    }
    let password_hash = hash_password(password).await?;

    let mut db = store.write().await?;
    // Another request may have used the link while the hash was being computed.
    let valid_tokens = find_valid_tokens(&mut db, &[&hash_secret(link)]).await?;
    let link_token = valid_tokens.into_values().next().ok_or_else(link_expired_error)?;
    let user = link_token.principal.user;
    store_password_hash(&mut db, &user, password_hash).await?;
    let sql = "DELETE FROM tokens WHERE owner = $1 AND kind <> 'created' RETURNING digest";
    tombstones::delete_and_record(&mut db, sql, &user, &[]).await?;
    let secret = start_browser_session(&mut db, &user, browser_name).await?;
    db.commit().await?;
    Ok(secret)
}

/// Returns the error for a password link that is not valid.
pub fn link_expired_error() -> Error {
    Error::not_found("this link has been used, or has expired")
        .hint("ask an owner to run `cyborgy users reset NAME`")
}

/// Resets the count of the user's sign-in attempts, and returns the secret of a new browser token.
async fn start_browser_session(db: &mut Db, user: &str, name: &str) -> Result<String> {
    sqlx::query("DELETE FROM attempts WHERE subject = $1")
        .bind(sign_in_throttle_subject(user))
        .execute(&mut *db)
        .await?;
    let lifetime = Some(BROWSER_TOKEN_LIFETIME);
    issue_token(db, user, TokenKind::Browser, name, &TokenGrant::FULL, lifetime).await
}

/// Returns whether `password` matches `stored_hash`. Without a hash, no password matches.
async fn verify_password(password: String, stored_hash: Option<String>) -> Result<bool> {
    with_argon2(move |argon2| {
        let Some(stored_hash) = stored_hash else {
            // The password is hashed anyway, so that this case takes as long as a wrong password.
            let _ = argon2.hash_password(password.as_bytes());
            return false;
        };
        argon2.verify_password(password.as_bytes(), stored_hash.as_str()).is_ok()
    })
    .await
}

/// Returns the hash of a new password, and fails if that is too short or too long.
async fn hash_password(password: String) -> Result<String> {
    limits::PASSWORD_BYTES.check(password.len())?;
    if password.chars().count() < MIN_PASSWORD_CHARS {
        let message = format!("a password needs at least {MIN_PASSWORD_CHARS} characters");
        return Err(Error::invalid(message));
    }
    with_argon2(move |argon2| match argon2.hash_password(password.as_bytes()) {
        Ok(hash) => Ok(hash.to_string()),
        Err(error) => Err(Error::failed(format!("cannot hash the password: {error}"))),
    })
    .await?
}

/// Waits for a hashing permit, and then runs `work` on a blocking thread.
async fn with_argon2<T: Send + 'static>(
    work: impl FnOnce(Argon2<'_>) -> T + Send + 'static,
) -> Result<T> {
    let permit = HASHING_PERMITS.acquire().await;
    let task = tokio::task::spawn_blocking(move || {
        let output = work(Argon2::default());
        // The thread owns the permit, because it keeps hashing even if the request is cancelled.
        drop(permit);
        output
    });
    task.await.map_err(|error| Error::failed(error.to_string()))
}
