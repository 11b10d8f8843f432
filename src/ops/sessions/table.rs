//! The rows of `sessions`, and who may see one.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::error::{Error, ErrorKind, Result};
use crate::model::access::Principal;
use crate::model::session::{self, Session};
use crate::model::turns::TurnQueue;
use crate::store::{Db, bulk_query};

/// Several, by their ids.
pub struct SessionRows(HashMap<String, AnyRow>);

impl SessionRows {
    /// The ids have to be checked.
    pub async fn read(db: &mut Db, ids: &[&String]) -> Result<Self> {
        let sql = "SELECT id, owner, session, turns FROM session_rows WHERE id IN (VALUES (?))";
        let rows = bulk_query(db, sql, ids, |query, id| query.bind(*id)).await?;
        rows.into_iter().map(|row| Ok((row.try_get(0)?, row))).collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, owner: &str, id: &str) -> Result<(Session, TurnQueue)> {
        match self.0.get(id) {
            Some(row) if row.try_get::<&str, _>("owner")? == owner => parse(row),
            _ => Err(not_found_error(id)),
        }
    }

    /// To a caller whom it does not [admit](admits), a session is missing.
    pub fn get_authorized(
        &self,
        who: &Principal,
        id: &str,
        key: Option<&str>,
    ) -> Result<(Session, TurnQueue)> {
        let (session, turns) = self.get(&who.user, id)?;
        is_authorized(who, &session, &turns, key)
            .then_some((session, turns))
            .ok_or_else(|| not_found_error(id))
    }
}

pub async fn find(db: &mut Db, owner: &str, id: &str) -> Result<Option<(Session, TurnQueue)>> {
    session::validate_id(id)?;
    match SessionRows::read(db, &[&id.to_owned()]).await?.get(owner, id) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// Returns the row of the owner's only session whose id starts as `typed` does.
pub async fn get_by_id_prefix(db: &mut Db, owner: &str, typed: &str) -> Result<AnyRow> {
    let start = typed.trim().to_lowercase();
    if start.is_empty() || !start.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(not_found_error(typed));
    }
    let query = sqlx::query(
        "SELECT id, session, turns FROM session_rows WHERE id >= $2 AND id < $3 AND owner = $1 LIMIT 2",
    );
    let mut rows = query.bind(owner).bind(&start).bind(format!("{start}g")).fetch_all(db).await?;
    if rows.len() > 1 {
        return Err(Error::conflict(format!("several sessions start with `{start}`"))
            .hint("give more of the id"));
    }
    rows.pop().ok_or_else(|| not_found_error(typed))
}

/// Parses a row of the view `session_rows`.
pub fn parse(row: &AnyRow) -> Result<(Session, TurnQueue)> {
    Ok((json(row, "session")?, json(row, "turns")?))
}

fn json<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    let id: &str = row.try_get("id")?;
    serde_json::from_slice(row.try_get(column)?).map_err(|_| damaged_session_error(id))
}

pub fn damaged_session_error(id: &str) -> Error {
    damaged(&format!("session {id}"), id)
}

pub fn damaged_event_error(session: &str, number: impl std::fmt::Display) -> Error {
    damaged(&format!("event {number} of session {session}"), session)
}

/// Returns the error for a `part` of a session that cannot be read.
fn damaged(part: &str, session: &str) -> Error {
    let hint =
        format!("upgrade Cyborgy, or give it up with `cyborgy sessions remove {session} --force`");
    Error::new(ErrorKind::Damaged, format!("{part} is damaged, or a newer release's")).hint(hint)
}

/// Answers whether its id was free.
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

pub async fn set_persona(db: &mut Db, session: &str, prompt: String) -> Result<()> {
    let insert = sqlx::query("INSERT INTO personas (session, prompt) VALUES ($1, $2)");
    insert.bind(session).bind(prompt).execute(db).await?;
    Ok(())
}

/// Whether the caller is the session's user, its agent, or the holder of its lease.
pub fn is_authorized(
    who: &Principal,
    session: &Session,
    turns: &TurnQueue,
    key: Option<&str>,
) -> bool {
    let grant = &who.grant;
    grant.is_full
        || grant.session.as_ref() == Some(&session.id)
        || key.is_some_and(|key| turns.is_leased_with(key))
}

pub fn not_found_error(id: &str) -> Error {
    Error::not_found(format!("you have no session `{id}`"))
        .hint("run `cyborgy sessions list` to see yours")
}
