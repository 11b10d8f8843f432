//! The state of the device flow (RFC 8628): a terminal asks, and its user approves in a browser.

use jiff::SignedDuration;

use super::throttle::{throttle, throttle_peer};
use super::{Kind, after, digest, issue, new_secret};
use crate::error::{Error, Result};
use crate::model::access::{Grant, Principal};
use crate::model::text;
use crate::ops::now;
use crate::store::Store;
use crate::sys;

pub const LIFETIME: SignedDuration = SignedDuration::from_mins(15);
pub const INTERVAL: SignedDuration = SignedDuration::from_secs(1);
/// No vowels, so that no code is a word, and nothing that looks like a digit.
const LETTERS: &[u8; 16] = b"CDFGHJKLMNPRTVWX";
const LOOKUPS_FOR_A_USER: i64 = 60;

pub struct Codes {
    pub device_code: String,
    pub user_code: String,
}

pub enum Poll {
    Granted(String),
    Pending,
    TooSoon,
    Denied,
    Expired,
}

/// `name` is what the device calls itself.
pub async fn begin(store: &Store, name: &str, peer: &str) -> Result<Codes> {
    throttle_peer(store, peer).await?;
    let letters: String = sys::random_bytes::<8>()?
        .iter()
        .map(|byte| char::from(LETTERS[usize::from(byte % 16)]))
        .collect();
    let codes = Codes { device_code: new_secret()?, user_code: spelled(&letters) };
    let name = text::one_line(&name.replace(char::is_control, " "));

    let mut db = store.write().await?;
    sqlx::query("DELETE FROM devices WHERE expires_at < $1").bind(now()).execute(&mut *db).await?;
    sqlx::query(
        "INSERT INTO devices (digest, user_code, name, expires_at, polled_at, is_approved)
                 VALUES ($1, $2, $3, $4, 0, 0)",
    )
    .bind(digest(&codes.device_code))
    .bind(&codes.user_code)
    .bind(&*text::shorten(&name, 64))
    .bind(after(LIFETIME))
    .execute(&mut *db)
    .await?;
    db.commit().await?;
    Ok(codes)
}

/// A code as we show it, however it was typed.
pub fn spelled(typed: &str) -> String {
    let letters: String = typed.chars().filter(char::is_ascii_alphabetic).take(9).collect();
    let (first, second) = letters.split_at(letters.len().min(4));
    format!("{first}-{second}").to_uppercase()
}

/// The name of the device that waits under `code`.
pub async fn waiting(store: &Store, user: &str, code: &str) -> Result<String> {
    throttle(store, &format!("codes {user}"), LOOKUPS_FOR_A_USER).await?;
    let query = sqlx::query_scalar(
        "SELECT name FROM devices WHERE user_code = $1 AND expires_at > $2 AND decided_by IS NULL",
    );
    let name = query.bind(spelled(code)).bind(now()).fetch_optional(store.pool()).await?;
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
    waiting(store, user, code).await?;
    let mut db = super::write_as(store, principal).await?;
    sqlx::query(
        "UPDATE devices SET decided_by = $2, is_approved = $3
                 WHERE user_code = $1 AND decided_by IS NULL",
    )
    .bind(spelled(code))
    .bind(user)
    .bind(i64::from(is_approved))
    .execute(&mut *db)
    .await?;
    Ok(db.commit().await?)
}

/// A code yields its token once.
pub async fn poll(store: &Store, device_code: &str) -> Result<Poll> {
    type Row = (String, i64, Option<String>, i64);
    let digest = digest(device_code);
    let find = || {
        sqlx::query_as::<_, Row>(
            "SELECT name, polled_at, decided_by, is_approved FROM devices
                                  WHERE digest = $1 AND expires_at > $2",
        )
        .bind(&digest)
        .bind(now())
    };
    // A stranger's guess, or a client in a hurry, costs no write.
    match find().fetch_optional(store.pool()).await? {
        None => return Ok(Poll::Expired),
        Some((_, polled_at, None, _)) if polled_at > after(-INTERVAL / 2) => {
            return Ok(Poll::TooSoon);
        }
        Some(_) => {}
    }

    let mut db = store.write().await?;
    let poll = match find().fetch_optional(&mut *db).await? {
        None => Poll::Expired,
        Some((_, _, None, _)) => Poll::Pending,
        Some((_, _, Some(_), 0)) => Poll::Denied,
        Some((name, _, Some(user), _)) => {
            Poll::Granted(issue(&mut db, &user, Kind::Login, &name, &Grant::FULL, None).await?)
        }
    };
    sqlx::query("UPDATE devices SET polled_at = $2 WHERE digest = $1")
        .bind(&digest)
        .bind(now())
        .execute(&mut *db)
        .await?;
    sqlx::query("DELETE FROM devices WHERE digest = $1 AND decided_by IS NOT NULL")
        .bind(&digest)
        .execute(&mut *db)
        .await?;
    db.commit().await?;
    Ok(poll)
}
