//! The state of the device flow (RFC 8628): a terminal asks, and its user approves in a browser.

use jiff::SignedDuration;

use super::throttle::{throttle, throttle_peer};
use super::{TokenKind, hash_secret, issue_token, micros_from_now, new_secret};
use crate::error::{Error, Result};
use crate::model::access::{Principal, TokenGrant};
use crate::model::text;
use crate::ops::now_micros;
use crate::store::Store;
use crate::sys;

pub const CODE_LIFETIME: SignedDuration = SignedDuration::from_mins(15);
pub const POLL_INTERVAL: SignedDuration = SignedDuration::from_secs(1);
/// No vowels, so that no code is a word, and nothing that looks like a digit.
const LETTERS: &[u8; 16] = b"CDFGHJKLMNPRTVWX";
const LOOKUPS_FOR_A_USER: i64 = 60;

pub struct DeviceCodes {
    pub device_code: String,
    pub user_code: String,
}

pub enum DevicePoll {
    Granted(String),
    Pending,
    SlowDown,
    Denied,
    Expired,
}

/// `name` is what the device calls itself.
pub async fn begin(store: &Store, name: &str, peer: &str) -> Result<DeviceCodes> {
    throttle_peer(store, peer).await?;
    let letters: String = sys::random_bytes::<8>()?
        .iter()
        .map(|byte| char::from(LETTERS[usize::from(byte % 16)]))
        .collect();
    let codes =
        DeviceCodes { device_code: new_secret()?, user_code: normalize_user_code(&letters) };
    let name = text::one_line(&name.replace(char::is_control, " "));

    let mut db = store.write().await?;
    sqlx::query("DELETE FROM devices WHERE expires_at < $1")
        .bind(now_micros())
        .execute(&mut *db)
        .await?;
    sqlx::query(
        "INSERT INTO devices (digest, user_code, name, expires_at, polled_at, is_approved)
                 VALUES ($1, $2, $3, $4, 0, 0)",
    )
    .bind(hash_secret(&codes.device_code))
    .bind(&codes.user_code)
    .bind(&*text::truncate(&name, 64))
    .bind(micros_from_now(CODE_LIFETIME))
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    Ok(codes)
}

/// A code as we show it, however it was typed.
pub fn normalize_user_code(typed: &str) -> String {
    let letters: String = typed.chars().filter(char::is_ascii_alphabetic).take(9).collect();
    let (first, second) = letters.split_at(letters.len().min(4));
    format!("{first}-{second}").to_uppercase()
}

/// The name of the device that waits under `code`.
pub async fn pending_device_name(store: &Store, user: &str, code: &str) -> Result<String> {
    throttle(store, &format!("codes {user}"), LOOKUPS_FOR_A_USER).await?;
    let query = sqlx::query_scalar(
        "SELECT name FROM devices WHERE user_code = $1 AND expires_at > $2 AND decided_by IS NULL",
    );
    let name = query
        .bind(normalize_user_code(code))
        .bind(now_micros())
        .fetch_optional(store.read_pool())
        .await?;
    name.ok_or_else(|| {
        Error::not_found("no login is waiting under this code")
            .hint("check it, or run `cyborgy login` again")
    })
}

/// Only the first decision counts.
pub async fn decide(
    store: &Store,
    principal: &Principal,
    code: &str,
    is_approved: bool,
) -> Result<()> {
    let user = &principal.user;
    pending_device_name(store, user, code).await?;
    let mut db = super::begin_authenticated_write(store, principal).await?;
    sqlx::query(
        "UPDATE devices SET decided_by = $2, is_approved = $3
                 WHERE user_code = $1 AND decided_by IS NULL",
    )
    .bind(normalize_user_code(code))
    .bind(user)
    .bind(i64::from(is_approved))
    .execute(&mut *db)
    .await?;
    Ok(db.commit().await?)
}

/// A code yields its token once.
pub async fn poll(store: &Store, device_code: &str) -> Result<DevicePoll> {
    type Row = (String, i64, Option<String>, i64);
    let digest = hash_secret(device_code);
    let find = || {
        sqlx::query_as::<_, Row>(
            "SELECT name, polled_at, decided_by, is_approved FROM devices
                                  WHERE digest = $1 AND expires_at > $2",
        )
        .bind(&digest)
        .bind(now_micros())
    };
    // A stranger's guess, or a client in a hurry, costs no write.
    match find().fetch_optional(store.read_pool()).await? {
        None => return Ok(DevicePoll::Expired),
        Some((_, polled_at, None, _)) if polled_at > micros_from_now(-POLL_INTERVAL / 2) => {
            return Ok(DevicePoll::SlowDown);
        }
        Some(_) => {}
    }

    let mut db = store.write().await?;
    let poll = match find().fetch_optional(&mut *db).await? {
        None => DevicePoll::Expired,
        Some((_, _, None, _)) => DevicePoll::Pending,
        Some((_, _, Some(_), 0)) => DevicePoll::Denied,
        Some((name, _, Some(user), _)) => DevicePoll::Granted(
            issue_token(&mut db, &user, TokenKind::Login, &name, &TokenGrant::FULL, None).await?,
        ),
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
    Ok(poll)
}
