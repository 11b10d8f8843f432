//! The step of migration 3 that copies each session from its two JSON blobs into columns.
//!
//! It reads the JSON without the model's types, because those change from release to release, and
//! a migration has to do the same thing for ever.

use jiff::Timestamp;
use serde_json::{Value, json};
use sqlx::Row;

use crate::error::Result;
use crate::store::{Db, SqlValue, insert_row, update_by_id};

/// The number of sessions that are held in memory at once.
const PAGE_SIZE: i64 = 100;

/// How a JSON value becomes the value of a column.
#[derive(Clone, Copy)]
enum Conversion {
    Text,
    Integer,
    Real,
    Flag,
    /// From an RFC 3339 time to microseconds.
    Time,
    /// The value stays JSON.
    Json,
}

/// The columns for which every undamaged session has a value, each with the value's JSON pointer.
const REQUIRED_COLUMNS: [(&str, &str, Conversion); 14] = [
    ("title", "/session/title", Conversion::Text),
    ("status", "/session/status", Conversion::Text),
    ("created_at", "/session/created_at", Conversion::Time),
    ("updated_at", "/session/updated_at", Conversion::Time),
    ("agent", "/session/agent", Conversion::Text),
    ("folder", "/session/folder", Conversion::Text),
    ("has_worktree", "/session/has_worktree", Conversion::Flag),
    ("approval_policy", "/session/approve", Conversion::Text),
    ("fallbacks", "/session/fallbacks", Conversion::Json),
    ("event_count", "/session/events", Conversion::Integer),
    ("last_prompt_bytes", "/session/last_prompt_bytes", Conversion::Integer),
    ("turns_sent", "/turns/sent", Conversion::Integer),
    ("turns_ended", "/turns/ended", Conversion::Integer),
    ("turns_stopped", "/turns/stopped", Conversion::Integer),
];

/// The columns that keep their default if the JSON has no value for them.
const OPTIONAL_COLUMNS: [(&str, &str, Conversion); 26] = [
    ("provider", "/session/provider", Conversion::Text),
    ("model", "/session/model", Conversion::Text),
    ("worker_id", "/session/worker/id", Conversion::Text),
    ("worker", "/session/worker", Conversion::Json),
    ("role", "/session/role", Conversion::Text),
    ("cybo", "/session/cybo", Conversion::Text),
    ("context_limit", "/session/context_limit", Conversion::Integer),
    ("settings_before_turn", "/session/plan_before_turn", Conversion::Json),
    ("workspace", "/session/workspace", Conversion::Text),
    ("work_folder", "/session/work_folder", Conversion::Text),
    ("outcome", "/session/outcome", Conversion::Json),
    ("cost_usd", "/session/cost_usd", Conversion::Real),
    ("pipeline_trace", "/session/route", Conversion::Json),
    ("conversation_id", "/session/conversation/id", Conversion::Text),
    ("conversation_agent", "/session/conversation/agent", Conversion::Text),
    ("conversation_worker", "/session/conversation/worker", Conversion::Text),
    ("conversation_folder", "/session/conversation/folder", Conversion::Text),
    ("conversation_bytes", "/session/conversation/bytes", Conversion::Integer),
    ("conversation_cost_usd", "/session/conversation/cost_usd", Conversion::Real),
    ("context_used", "/session/conversation/context_used", Conversion::Integer),
    ("context_size", "/session/conversation/context_size", Conversion::Integer),
    ("is_paused", "/turns/is_paused", Conversion::Flag),
    ("lease_key", "/turns/hold/key", Conversion::Text),
    ("lease_length", "/turns/hold/length", Conversion::Integer),
    ("lease_expires_at", "/turns/hold/expires_at", Conversion::Integer),
    ("lease_written", "/turns/hold/written", Conversion::Integer),
];

/// Fills the new columns of every session, and the `approvals` table.
pub async fn fill(db: &mut Db) -> Result<()> {
    let mut last_id = String::new();
    loop {
        // The view returns the JSON as bytes, so that invalid UTF-8 cannot make the query fail.
        let rows = sqlx::query(
            "SELECT id, session, turns FROM session_rows WHERE id > $1 ORDER BY id LIMIT $2",
        )
        .bind(&last_id)
        .bind(PAGE_SIZE)
        .fetch_all(&mut *db)
        .await?;
        if rows.is_empty() {
            return Ok(());
        }
        for row in rows {
            last_id = row.try_get("id")?;
            fill_session(db, &last_id, row.try_get("session")?, row.try_get("turns")?).await?;
        }
    }
}

async fn fill_session(db: &mut Db, id: &str, session_json: &[u8], turns_json: &[u8]) -> Result<()> {
    let parse = |json| serde_json::from_slice::<Value>(json).unwrap_or_default();
    let mut blobs = json!({"session": parse(session_json), "turns": parse(turns_json)});
    let has_cancelled_turns = cancel_worktree_removal(&mut blobs);
    let Some(mut columns) = convert_columns(&blobs) else {
        return keep_as_damaged(db, id, session_json, turns_json).await;
    };

    let approval_count = insert_approvals(db, id, &blobs["session"]).await?;
    columns.push(("has_approvals", (approval_count > 0).into()));
    if has_cancelled_turns && blobs["turns"]["hold"].is_null() {
        // No process holds the lease (`hold`), so none would end the cancelled turns. `due_at` is
        // when the lease expires, and a time in the past makes the next reader end them.
        columns.push(("due_at", SqlValue::Integer(Some(0))));
    }
    update_by_id(db, "sessions", vec![(id.to_owned(), columns)]).await
}

/// Marks an unfinished turn that was to remove the worktree (the `chore`) as stopped, because the
/// new format does not run a removal as a turn. Returns whether there was such a turn.
fn cancel_worktree_removal(blobs: &mut Value) -> bool {
    let turns = &blobs["turns"];
    let last_settled_turn = turns["ended"].as_u64().max(turns["stopped"].as_u64());
    let removal_turn = blobs["session"]["chore"].as_u64();
    if last_settled_turn.is_none() || removal_turn <= last_settled_turn {
        return false;
    }
    blobs["turns"]["stopped"] = removal_turn.into();
    true
}

/// Returns the values of the session's columns, or `None` if its JSON is damaged.
fn convert_columns(blobs: &Value) -> Option<Vec<(&'static str, SqlValue)>> {
    let mut columns = Vec::new();
    for (column, pointer, conversion) in REQUIRED_COLUMNS {
        columns.push((column, conversion.apply(blobs.pointer(pointer)?)?));
    }
    for (column, pointer, conversion) in OPTIONAL_COLUMNS {
        if let Some(value) = blobs.pointer(pointer).filter(|value| !value.is_null()) {
            columns.push((column, conversion.apply(value)?));
        }
    }
    Some(columns)
}

/// Keeps a damaged session's JSON in the `title` column, for whoever wants to repair it. The status
/// stays empty, so the session is still reported as damaged, and can still be removed.
async fn keep_as_damaged(db: &mut Db, id: &str, session: &[u8], turns: &[u8]) -> Result<()> {
    let json = format!("{}\n{}", String::from_utf8_lossy(session), String::from_utf8_lossy(turns));
    let columns = vec![
        ("title", json.as_str().into()),
        ("due_at", SqlValue::Integer(None)),
        ("busy_worker", SqlValue::Text(None)),
    ];
    update_by_id(db, "sessions", vec![(id.to_owned(), columns)]).await
}

/// Inserts the session's pending and decided approval requests, and returns how many there were.
async fn insert_approvals(db: &mut Db, id: &str, session: &Value) -> Result<usize> {
    let mut rows: Vec<Vec<(&str, SqlValue)>> = Vec::new();
    for request in session["approvals"].as_array().into_iter().flatten() {
        rows.push(vec![
            ("id", request["id"].as_str().unwrap_or_default().into()),
            ("tool", request["tool"].as_str().unwrap_or_default().into()),
            ("input", request["input"].to_string().as_str().into()),
        ]);
    }
    for (request_id, decision) in session["decisions"].as_object().into_iter().flatten() {
        let is_allowed = *decision == true;
        rows.push(vec![("id", request_id.as_str().into()), ("is_allowed", is_allowed.into())]);
    }

    let count = rows.len();
    for (position, mut columns) in rows.into_iter().enumerate() {
        columns.push(("session", id.into()));
        columns.push(("position", (position as u64).into()));
        insert_row(db, "approvals", columns).await?;
    }
    Ok(count)
}

impl Conversion {
    /// Returns the column's value, or `None` if `value` has the wrong type.
    fn apply(self, value: &Value) -> Option<SqlValue> {
        Some(match self {
            Self::Text => value.as_str()?.into(),
            Self::Integer => value.as_u64()?.into(),
            Self::Real => SqlValue::Real(Some(value.as_f64()?)),
            Self::Flag => value.as_bool()?.into(),
            Self::Time => {
                let time: Timestamp = value.as_str()?.parse().ok()?;
                SqlValue::Integer(Some(time.as_microsecond()))
            }
            Self::Json => value.to_string().as_str().into(),
        })
    }
}
