//! Reads and inserts rows of the `sessions` table, and decides who may see a session.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::error::{Error, ErrorKind, Result};

use crate::model::session::{self, Session};
use crate::model::turns::TurnQueue;
use crate::store::{Db, bulk_query};

/// The unparsed rows of several sessions, keyed by session id.
pub struct SessionRows(HashMap<String, AnyRow>);

impl SessionRows {
    /// Reads the sessions with these ids, whoever owns them. The caller must validate the ids.
    pub async fn read(db: &mut Db, ids: &[&String]) -> Result<Self> {
        let sql = "SELECT id, owner, session, turns FROM session_rows WHERE id IN (VALUES (?))";
        let rows = bulk_query(db, sql, ids, |query, id| query.bind(*id)).await?;
        let mut rows_by_id = HashMap::with_capacity(rows.len());
        for row in rows {
            let id: String = row.try_get("id")?;
            rows_by_id.insert(id, row);
        }
        Ok(Self(rows_by_id))
    }

    /// Parses the session with this id. A session of another owner is reported as not found.
    pub fn get(&self, owner: &str, id: &str) -> Result<(Session, TurnQueue)> {
        let row = self.0.get(id).ok_or_else(|| not_found_error(id))?;
        let actual_owner: &str = row.try_get("owner")?;
        if actual_owner != owner {
            return Err(not_found_error(id));
        }
        parse(row)
    }
}

/// Returns the owner's session with exactly this id, or `None` if the owner has no such session.
pub async fn find(db: &mut Db, owner: &str, id: &str) -> Result<Option<(Session, TurnQueue)>> {
    session::validate_id(id)?;
    let rows = SessionRows::read(db, &[&id.to_owned()]).await?;
    match rows.get(owner, id) {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns the row of the owner's session whose id starts with `typed_prefix`, ignoring case and
/// surrounding whitespace. Fails unless exactly one session matches.
pub async fn get_by_id_prefix(db: &mut Db, owner: &str, typed_prefix: &str) -> Result<AnyRow> {
    let prefix = typed_prefix.trim().to_lowercase();
    if prefix.is_empty() || !prefix.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(not_found_error(typed_prefix));
    }
    // The letter `g` sorts after every hexadecimal digit, so all ids with the prefix are below it.
    let upper_bound = format!("{prefix}g");
    let mut rows = sqlx::query(
        "SELECT id, session, turns FROM session_rows
         WHERE id >= $2 AND id < $3 AND owner = $1 LIMIT 2",
    )
    .bind(owner)
    .bind(&prefix)
    .bind(upper_bound)
    .fetch_all(db)
    .await?;
    if rows.len() > 1 {
        return Err(Error::conflict(format!("several sessions start with `{prefix}`"))
            .hint("give more of the id"));
    }
    rows.pop().ok_or_else(|| not_found_error(typed_prefix))
}

/// Parses a row of the view `session_rows`. It must have the columns `id`, `session` and `turns`.
pub fn parse(row: &AnyRow) -> Result<(Session, TurnQueue)> {
    let session = parse_json_column(row, "session")?;
    let turns = parse_json_column(row, "turns")?;
    Ok((session, turns))
}

fn parse_json_column<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    let id: &str = row.try_get("id")?;
    let json: &[u8] = row.try_get(column)?;
    serde_json::from_slice(json).map_err(|_| damaged_session_error(id))
}

/// Returns the error for a session whose row cannot be parsed.
pub fn damaged_session_error(id: &str) -> Error {
    damaged_error(&format!("session {id}"), id)
}

/// Returns the error for an event whose row cannot be parsed.
pub fn damaged_event_error(session: &str, number: impl std::fmt::Display) -> Error {
    damaged_error(&format!("event {number} of session {session}"), session)
}

/// Returns the error for a `part` of a session that cannot be read.
fn damaged_error(part: &str, session: &str) -> Error {
    let hint =
        format!("upgrade Cyborgy, or give it up with `cyborgy sessions remove {session} --force`");
    Error::new(ErrorKind::Damaged, format!("{part} is damaged, or a newer release's")).hint(hint)
}

/// Inserts a session. Returns `false`, and changes nothing, if its id is already taken.
pub async fn insert(
    db: &mut Db,
    owner: &str,
    session: &Session,
    turns: &TurnQueue,
) -> Result<bool> {
    session::validate_id(&session.id)?;
    let inserted = sqlx::query(
        "INSERT INTO sessions (id, owner, session, turns, due_at, updated_at, kind)
         VALUES ($1, $2, $3, $4, $5, $6, $7)
         ON CONFLICT DO NOTHING",
    )
    .bind(&session.id)
    .bind(owner)
    .bind(serde_json::to_string(session)?)
    .bind(serde_json::to_string(turns)?)
    .bind(turns.next_expiry())
    .bind(session.updated_at.as_microsecond())
    .bind(session.kind.name())
    .execute(db)
    .await?;
    Ok(inserted.rows_affected() > 0)
}

/// Stores a copy of the prompt of a session's cybo, so that later edits to the cybo do not affect
/// the session.
pub async fn set_persona(db: &mut Db, session: &str, prompt: String) -> Result<()> {
    sqlx::query("INSERT INTO personas (session, prompt) VALUES ($1, $2)")
        .bind(session)
        .bind(prompt)
        .execute(db)
        .await?;
    Ok(())
}

/// Returns the error for a session that does not exist, or that the caller may not see.
pub fn not_found_error(id: &str) -> Error {
    Error::not_found(format!("you have no session `{id}`"))
        .hint("run `cyborgy sessions list` to see yours")
}
