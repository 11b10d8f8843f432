//! Reads and writes sessions in the `sessions` table, with their rows in the `approvals` table.

use std::collections::{BTreeMap, HashMap};

use sqlx::any::AnyRow;
use sqlx::{FromRow, Row};

use super::row::{self, COUNTER_COLUMNS, SessionRow};
use crate::error::{Error, ErrorKind, Result};
use crate::model::approval::PendingApproval;
use crate::model::ids::SessionId;
use crate::model::session::Session;
use crate::model::time::UnixMicros;
use crate::model::turns::TurnQueue;
use crate::store::{Columns, Db, SessionCache, SqlValue, bulk_query, insert_row, update_by_id};

/// Several sessions that were read together, keyed by their ids.
#[derive(Default)]
pub struct SessionRows(HashMap<SessionId, OwnedRow>);

struct OwnedRow {
    owner: String,
    /// The session, or `None` if it is damaged.
    state: Option<(Session, TurnQueue)>,
}

/// A session as it is stored. Its later state is compared with this to find what has to be written.
pub struct Snapshot {
    columns: Columns,
    approvals: Vec<PendingApproval>,
    decisions: BTreeMap<String, bool>,
}

impl SessionRows {
    /// Reads the sessions with these ids, whoever owns them.
    pub async fn read(db: &mut Db, ids: &[&SessionId]) -> Result<Self> {
        let mut rows = Self::default();
        match rows.read_together(db, ids).await {
            Err(error) if error.kind == ErrorKind::Damaged => {}
            result => return result.map(|()| rows),
        }
        // Text that is not UTF-8 fails its whole query, and must not hide the other sessions.
        for id in ids {
            match rows.read_together(db, &[id]).await {
                Err(error) if error.kind == ErrorKind::Damaged => rows.add_damaged(db, id).await?,
                result => result?,
            }
        }
        Ok(rows)
    }

    /// Returns what [`Self::read`] does, but takes each session from `cache` if its row has not
    /// changed since. Every change to a row changes one of the three columns that are compared.
    pub async fn read_through(
        cache: &SessionCache,
        db: &mut Db,
        ids: &[&SessionId],
    ) -> Result<Self> {
        let sql = "SELECT id, owner, revision, event_count, due_at FROM sessions
                   WHERE id IN (VALUES (?))";
        let mut cached_rows = HashMap::new();
        for row in bulk_query(db, sql, ids, |query, id| query.bind(*id)).await? {
            let (id, owner, revision, event_count, due_at) =
                <(SessionId, String, i64, i64, Option<UnixMicros>)>::from_row(&row)?;
            let stored_version = (revision.cast_unsigned(), event_count.cast_unsigned(), due_at);
            if let Some((session, turns)) = cache.take(&id)
                && (session.revision, session.event_count, turns.next_expiry()) == stored_version
            {
                cached_rows.insert(id, OwnedRow { owner, state: Some((session, turns)) });
            }
        }

        let mut other_ids = ids.to_vec();
        other_ids.retain(|id| !cached_rows.contains_key(*id));
        let mut rows = Self::read(db, &other_ids).await?;
        rows.0.extend(cached_rows);
        Ok(rows)
    }

    /// Returns the session with this id. A session of another owner is reported as not found.
    pub fn get(&self, owner: &str, id: &SessionId) -> Result<(Session, TurnQueue)> {
        let Some(row) = self.0.get(id).filter(|row| row.owner == owner) else {
            return Err(not_found_error(id.as_str()));
        };
        row.state.clone().ok_or_else(|| damaged_session_error(id.as_str()))
    }

    async fn read_together(&mut self, db: &mut Db, ids: &[&SessionId]) -> Result<()> {
        let sql = "SELECT * FROM sessions WHERE id IN (VALUES (?))";
        let mut ids_with_approvals = Vec::new();
        for row in bulk_query(db, sql, ids, |query, id| query.bind(*id)).await? {
            let id: SessionId = row.try_get("id")?;
            if row.try_get::<i64, _>("has_approvals")? != 0 {
                ids_with_approvals.push(id.clone());
            }
            let state = SessionRow::from_row(&row).ok().and_then(SessionRow::decode);
            self.0.insert(id, OwnedRow { owner: row.try_get("owner")?, state });
        }

        let sql =
            "SELECT * FROM approvals WHERE session IN (VALUES (?)) ORDER BY session, position";
        for row in bulk_query(db, sql, &ids_with_approvals, |query, id| query.bind(id)).await? {
            self.add_approval(&row)?;
        }
        Ok(())
    }

    fn add_approval(&mut self, row: &AnyRow) -> Result<()> {
        let owned_row = self.0.get_mut(row.try_get::<&str, _>("session")?);
        let Some(OwnedRow { state: Some((session, _)), .. }) = owned_row else { return Ok(()) };
        let id = row.try_get("id")?;
        if let Some(is_allowed) = row.try_get::<Option<i64>, _>("is_allowed")? {
            // The row of a decided request has the user's reply in place of the input.
            if let Some(reply) = row.try_get::<Option<&str>, _>("input")? {
                let reply = serde_json::from_str(reply).unwrap_or_default();
                session.replies.insert(String::clone(&id), reply);
            }
            session.decisions.insert(id, is_allowed != 0);
            return Ok(());
        }
        let input = serde_json::from_str(row.try_get("input")?)
            .map_err(|error| damaged_session_error(session.id.as_str()).with_source(error))?;
        session.approvals.push(PendingApproval { id, tool: row.try_get("tool")?, input });
        Ok(())
    }

    async fn add_damaged(&mut self, db: &mut Db, id: &SessionId) -> Result<()> {
        let query = sqlx::query_scalar("SELECT owner FROM sessions WHERE id = $1").bind(id);
        if let Some(owner) = query.fetch_optional(db).await? {
            self.0.insert(id.clone(), OwnedRow { owner, state: None });
        }
        Ok(())
    }
}

/// Returns the owner's session with exactly this id, or `None` if the owner has no such session.
pub async fn find(
    db: &mut Db,
    owner: &str,
    id: &SessionId,
) -> Result<Option<(Session, TurnQueue)>> {
    let rows = SessionRows::read(db, &[id]).await?;
    match rows.get(owner, id) {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns the owner's session with exactly this id, and fails if there is none.
pub async fn get(db: &mut Db, owner: &str, id: &SessionId) -> Result<(Session, TurnQueue)> {
    find(db, owner, id).await?.ok_or_else(|| not_found_error(id.as_str()))
}

/// Reads the owner's sessions with these ids. Each damaged session is an error of its own.
pub async fn get_many(
    db: &mut Db,
    owner: &str,
    ids: &[SessionId],
) -> Result<Vec<Result<(Session, TurnQueue)>>> {
    let rows = SessionRows::read(db, &Vec::from_iter(ids)).await?;
    Ok(ids.iter().map(|id| rows.get(owner, id)).collect())
}

/// Returns the id of the owner's session that starts with `typed_prefix`, ignoring case and
/// surrounding whitespace. Fails unless exactly one session matches.
pub async fn resolve_id_prefix(db: &mut Db, owner: &str, typed_prefix: &str) -> Result<SessionId> {
    let prefix = typed_prefix.trim().to_lowercase();
    if prefix.is_empty() || !prefix.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(not_found_error(typed_prefix));
    }
    // The letter `g` sorts after every hexadecimal digit, so all ids with the prefix are below it.
    let upper_bound = format!("{prefix}g");
    let sql = "SELECT id FROM sessions WHERE id >= $2 AND id < $3 AND owner = $1 LIMIT 2";
    let query = sqlx::query_scalar(sql).bind(owner).bind(&prefix).bind(upper_bound);
    let mut ids = query.fetch_all(db).await?;
    if ids.len() > 1 {
        return Err(Error::conflict(format!("several sessions start with `{prefix}`"))
            .hint("give more of the id"));
    }
    ids.pop().ok_or_else(|| not_found_error(typed_prefix))
}

/// Inserts a session. Returns `false`, and changes nothing, if its id is already taken.
pub async fn insert(
    db: &mut Db,
    owner: &str,
    session: &Session,
    turns: &TurnQueue,
) -> Result<bool> {
    let mut columns = row::encode(session, turns)?;
    columns.push(("id", session.id.as_str().into()));
    columns.push(("owner", owner.into()));
    columns.push(("revision", session.revision.into()));
    columns.push(sorted_at_column(session));
    let was_inserted = insert_row(db, "sessions", columns).await?;
    if was_inserted {
        insert_approvals(db, session).await?;
    }
    Ok(was_inserted)
}

impl Snapshot {
    pub fn take(session: &Session, turns: &TurnQueue) -> Result<Self> {
        Ok(Self {
            columns: row::encode(session, turns)?,
            approvals: session.approvals.clone(),
            decisions: session.decisions.clone(),
        })
    }
}

/// Writes what has changed in each session since its snapshot, and increments the revision of each
/// session that has changed in more than its [`COUNTER_COLUMNS`].
///
/// Only the changed columns are written. That is cheap for a busy turn, and it leaves alone any
/// field that a newer release has added to a JSON column.
pub async fn update_all(
    db: &mut Db,
    changes: Vec<(&Snapshot, &mut Session, &TurnQueue)>,
) -> Result<()> {
    let mut updates = Vec::new();
    for (snapshot, session, turns) in changes {
        let before_and_after = snapshot.columns.iter().zip(row::encode(session, turns)?);
        let changed = before_and_after.filter(|(before, after)| *before != after);
        let mut columns: Columns = changed.map(|(_, after)| after).collect();

        let have_approvals_changed =
            snapshot.approvals != session.approvals || snapshot.decisions != session.decisions;
        if have_approvals_changed {
            let delete = sqlx::query("DELETE FROM approvals WHERE session = $1");
            delete.bind(&session.id).execute(&mut *db).await?;
            insert_approvals(db, session).await?;
        }
        let is_new_revision = have_approvals_changed
            || columns.iter().any(|(name, _)| !COUNTER_COLUMNS.contains(name));
        // Writing an indexed column is costly. `ListSessions` reads a running session whatever its
        // `sorted_at`, so that column's update can wait until `due_at`, which is also indexed, has
        // to be written anyway.
        let has_expiry_moved = columns.iter().any(|(name, _)| *name == "due_at");
        if is_new_revision || has_expiry_moved {
            columns.push(sorted_at_column(session));
        }
        if is_new_revision {
            session.revision += 1;
            columns.push(("revision", session.revision.into()));
        }
        updates.push((session.id.to_string(), columns));
    }
    update_by_id(db, "sessions", updates).await
}

fn sorted_at_column(session: &Session) -> (&'static str, SqlValue) {
    ("sorted_at", UnixMicros::from(session.updated_at).into())
}

/// Inserts a row for each of the session's waiting requests, and for each of its decisions.
async fn insert_approvals(db: &mut Db, session: &Session) -> Result<()> {
    let mut rows: Vec<Columns> = Vec::new();
    for PendingApproval { id, tool, input } in &session.approvals {
        rows.push(vec![
            ("id", id.as_str().into()),
            ("tool", tool.as_str().into()),
            ("input", SqlValue::Text(Some(input.to_string()))),
        ]);
    }
    for (id, is_allowed) in &session.decisions {
        let reply = session.replies.get(id).map(serde_json::to_string).transpose()?;
        rows.push(vec![
            ("id", id.as_str().into()),
            ("is_allowed", (*is_allowed).into()),
            ("input", SqlValue::Text(reply)),
        ]);
    }
    for (position, mut columns) in (0u64..).zip(rows) {
        columns.push(("session", session.id.as_str().into()));
        columns.push(("position", position.into()));
        insert_row(db, "approvals", columns).await?;
    }
    Ok(())
}

/// Stores a copy of the prompt of a session's cybo (a saved persona), so that later edits to the
/// cybo do not affect the session.
pub async fn set_persona(db: &mut Db, session: &SessionId, prompt: String) -> Result<()> {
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

/// Returns the error for a session whose row cannot be read.
pub fn damaged_session_error(id: &str) -> Error {
    damaged_error(&format!("session {id}"), id)
}

/// Returns the error for an event whose row cannot be read.
pub fn damaged_event_error(session: &str, number: impl std::fmt::Display) -> Error {
    damaged_error(&format!("event {number} of session {session}"), session)
}

/// Returns the error for a `part` of a session that cannot be read.
fn damaged_error(part: &str, session: &str) -> Error {
    let hint = format!(
        "upgrade Cyborgy, or delete the session with `cyborgy sessions remove {session} --force`"
    );
    Error::new(ErrorKind::Damaged, format!("{part} is damaged, or was written by a newer release"))
        .hint(hint)
}
