//! Stores the state of the OAuth device flow (RFC 8628), in which a terminal requests a login and
//! its user approves the request in a browser.

use std::time::Duration;

use sqlx_macros::FromRow;

use super::throttle::{throttle, throttle_peer};
use super::{TokenKind, begin_authenticated_write, issue_token};
use crate::error::{Error, Result};
use crate::model::access::{Principal, TokenGrant};
use crate::model::text;
use crate::model::time::UnixMicros;
use crate::ops::now_micros;
use crate::ops::secret::{hash_secret, new_secret};
use crate::store::Store;
use crate::sys;

/// The time after which a login request and its codes expire.
pub const CODE_LIFETIME: Duration = Duration::from_mins(15);
/// The time that a terminal is told to wait between polls.
pub const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The letters that user codes are made of. There are no vowels, so that no code is a word, and no
/// letters that look like digits.
const USER_CODE_ALPHABET: &[u8; 16] = b"CDFGHJKLMNPRTVWX";
const USER_CODE_LETTERS: usize = 8;
const MAX_DEVICE_NAME_CHARS: usize = 64;
/// The number of user codes that one user may look up in each throttle window.
const MAX_CODE_LOOKUPS_PER_USER: i64 = 60;

/// The two codes that identify a login request.
pub struct DeviceCodes {
    /// The secret with which the terminal polls for its token.
    pub device_code: String,
    /// The short code that the user enters in the browser.
    pub user_code: String,
}

/// The response to a terminal that polls for its token.
pub enum DevicePoll {
    /// The user approved the request, and this is the secret of the new login token.
    Granted(String),
    /// The user has not decided yet.
    Pending,
    /// The user has not decided yet, and the terminal is polling too often.
    SlowDown,
    /// The user denied the request.
    Denied,
    /// The device code has expired, has been used, or never existed.
    Expired,
}

/// The columns of a login request that a poll needs.
#[derive(FromRow)]
struct LoginRequest {
    /// The name that the device gave for itself.
    name: String,
    polled_at: UnixMicros,
    /// The user who approved or denied the request, if anyone has.
    decided_by: Option<String>,
    is_approved: i64,
}

/// Starts a login request, and returns its codes. `device_name` is the name that the device gives
/// for itself, and `peer` is its network address.
pub async fn begin(store: &Store, device_name: &str, peer: &str) -> Result<DeviceCodes> {
    throttle_peer(store, peer).await?;
    let user_code = new_user_code()?;
    let device_code = new_secret()?;
    let device_name = text::one_line(&device_name.replace(char::is_control, " "));
    let device_name = text::truncate(&device_name, MAX_DEVICE_NAME_CHARS);

    let mut db = store.write().await?;

    sqlx::query(
        "INSERT INTO devices (digest, user_code, name, expires_at, polled_at, is_approved)
         VALUES ($1, $2, $3, $4, 0, 0)",
    )
    .bind(hash_secret(&device_code))
    .bind(&user_code)
    .bind(&*device_name)
    .bind(now_micros() + CODE_LIFETIME)
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    Ok(DeviceCodes { device_code, user_code })
}

fn new_user_code() -> Result<String> {
    let random_bytes = sys::random_bytes::<USER_CODE_LETTERS>()?;
    let letters: String = random_bytes
        .iter()
        .map(|byte| char::from(USER_CODE_ALPHABET[usize::from(*byte) % USER_CODE_ALPHABET.len()]))
        .collect();
    Ok(normalize_user_code(&letters))
}

/// Converts a user code, however it was typed, to the form in which it is shown and stored, such as
/// `CDFG-HJKL`.
pub fn normalize_user_code(typed: &str) -> String {
    // One extra letter is kept, so that an overlong code is not cut down to a valid one.
    let letters: String =
        typed.chars().filter(char::is_ascii_alphabetic).take(USER_CODE_LETTERS + 1).collect();
    let (first_half, second_half) = letters.split_at(letters.len().min(USER_CODE_LETTERS / 2));
    format!("{first_half}-{second_half}").to_uppercase()
}

/// Returns the name of the device whose undecided login request has `user_code`. Lookups are
/// throttled for each user, so that codes cannot be guessed.
pub async fn pending_device_name(store: &Store, user: &str, user_code: &str) -> Result<String> {
    throttle(store, &format!("codes {user}"), MAX_CODE_LOOKUPS_PER_USER).await?;
    let query = sqlx::query_scalar(
        "SELECT name FROM devices WHERE user_code = $1 AND expires_at > $2 AND decided_by IS NULL",
    );
    let device_name = query
        .bind(normalize_user_code(user_code))
        .bind(now_micros())
        .fetch_optional(store.read_pool())
        .await?;
    device_name.ok_or_else(|| {
        Error::not_found("no login is waiting under this code")
            .hint("check the code, or run `cyborgy login` again")
    })
}

/// Approves or denies the login request that has `user_code`. Only the first decision counts.
pub async fn decide(
    store: &Store,
    principal: &Principal,
    user_code: &str,
    is_approved: bool,
) -> Result<()> {
    let user = &principal.user;
    // The name is not needed. The lookup rejects an unknown code, and counts towards the throttle.
    pending_device_name(store, user, user_code).await?;

    let mut db = begin_authenticated_write(store, principal).await?;
    sqlx::query(
        "UPDATE devices SET decided_by = $2, is_approved = $3
         WHERE user_code = $1 AND decided_by IS NULL",
    )
    .bind(normalize_user_code(user_code))
    .bind(user)
    .bind(i64::from(is_approved))
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    Ok(())
}

/// Returns the state of the login request that has `device_code`, with a new token if the request
/// was approved. A decided request is then deleted, so a code yields a token only once.
pub async fn poll(store: &Store, device_code: &str) -> Result<DevicePoll> {
    let digest = hash_secret(device_code);
    let select_request = || {
        sqlx::query_as::<_, LoginRequest>(
            "SELECT name, polled_at, decided_by, is_approved FROM devices
             WHERE digest = $1 AND expires_at > $2",
        )
        .bind(&digest)
        .bind(now_micros())
    };

    // Reading first means that a guessed code, or a client that polls too often, costs no write.
    let Some(request) = select_request().fetch_optional(store.read_pool()).await? else {
        return Ok(DevicePoll::Expired);
    };
    // Only half the interval is enforced, so that network delays do not penalize a punctual client.
    let half_an_interval_ago = now_micros() - POLL_INTERVAL / 2;
    if request.decided_by.is_none() && request.polled_at > half_an_interval_ago {
        return Ok(DevicePoll::SlowDown);
    }

    let mut db = store.write().await?;
    // The request is read again inside the transaction, so that two polls cannot both get a token.
    let request = select_request().fetch_optional(&mut *db).await?;
    let response = match request {
        None => DevicePoll::Expired,
        Some(LoginRequest { decided_by: None, .. }) => DevicePoll::Pending,
        Some(LoginRequest { is_approved: 0, .. }) => DevicePoll::Denied,
        Some(LoginRequest { name, decided_by: Some(user), .. }) => {
            let grant = &TokenGrant::FULL;
            let lifetime = None;
            let secret =
                issue_token(&mut db, &user, TokenKind::Login, &name, grant, lifetime).await?;
            DevicePoll::Granted(secret)
        }
    };
    sqlx::query("UPDATE devices SET polled_at = $2 WHERE digest = $1")
        .bind(&digest)
        .bind(now_micros())
        .execute(&mut *db)
        .await?;
    sqlx::query("DELETE FROM devices WHERE digest = $1 AND decided_by IS NOT NULL")
        .bind(&digest)
        .execute(&mut *db)
        .await?;
    db.commit().await?;
    Ok(response)
}
