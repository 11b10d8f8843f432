//! Reads OpenCode's conversations: from `opencode.db`, and from the JSON files that older releases
//! keep in `storage/`. Both have sessions, their messages, and the parts of those.

use std::collections::HashSet;
use std::path::Path;

use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags};
use serde_json::{Value, json};
use url::Url;

use crate::agent::transcript::content::{self, as_text};
use crate::agent::transcript::{
    self, Cursor, Excerpt, TokenCounts, Transcript, TranscriptFormat, Visitor, set_once,
};
use crate::error::{Error, Result};
use crate::sys::env::Env;
use crate::sys::fs;

pub const FORMAT: TranscriptFormat = TranscriptFormat { list, read, resume_arg: "--session" };

const DATABASE_FILE: &str = "opencode.db";
/// The depth of a session's file below `storage/session`.
const MAX_DEPTH: usize = 2;
/// The number of messages after which an excerpt ends.
const EXCERPT_MESSAGES: usize = 200;

fn list(env: &Env, visit: &mut Visitor<'_>) -> Result<()> {
    let data_dir = super::data_dir(env)?;
    let database = data_dir.join(DATABASE_FILE);
    let mut ids = HashSet::new();
    if database.is_file() {
        for session in list_sessions(&database).map_err(|error| database_error(&database, error))? {
            ids.insert(session.name.clone());
            visit(session);
        }
    }
    // OpenCode has copied the older files into its database, and has left them in place.
    let mut visit_if_new = |file: Transcript| {
        if !ids.contains(&file.name) {
            visit(file);
        }
    };
    let sessions_dir = data_dir.join("storage/session");
    Transcript::visit_files(&sessions_dir, MAX_DEPTH, json_stem, &mut visit_if_new);
    Ok(())
}

fn json_stem(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()?.strip_suffix(".json")
}

fn read(transcript: &Transcript, cursor: &Cursor) -> Result<Excerpt> {
    if !transcript.path.ends_with(DATABASE_FILE) {
        return read_files(transcript);
    }
    read_rows(transcript, cursor).map_err(|error| database_error(&transcript.path, error))
}

/// Opens the database in a way that changes none of its files, and creates none beside it.
fn open_database(path: &Path) -> rusqlite::Result<Connection> {
    let mut url =
        Url::from_file_path(path).map_err(|()| rusqlite::Error::InvalidPath(path.into()))?;
    // Without a write-ahead log nobody has the database open, and any other mode would create one.
    let has_log = path.with_extension("db-wal").exists();
    url.set_query(Some(if has_log { "readonly_shm=1" } else { "immutable=1" }));
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    Connection::open_with_flags(url.as_str(), flags)
}

fn database_error(path: &Path, error: rusqlite::Error) -> Error {
    Error::failed(format!("cannot read {}: {error}", path.display()))
}

fn list_sessions(database: &Path) -> rusqlite::Result<Vec<Transcript>> {
    let connection = open_database(database)?;
    let mut query = connection.prepare("SELECT id, time_updated FROM session")?;
    let sessions = query.query_map([], |row| {
        let modified_at = Timestamp::from_millisecond(row.get(1)?).unwrap_or_default();
        Ok(Transcript { name: row.get(0)?, path: database.to_owned(), modified_at, size: 0 })
    })?;
    sessions.collect()
}

fn read_rows(transcript: &Transcript, cursor: &Cursor) -> rusqlite::Result<Excerpt> {
    let connection = open_database(&transcript.path)?;
    let id = &transcript.name;
    let session = connection.query_one(
        "SELECT directory, parent_id FROM session WHERE id = ?",
        [id],
        |row| {
            let directory: String = row.get(0)?;
            let parent_id: Option<String> = row.get(1)?;
            Ok(json!({"id": id, "directory": directory, "parentID": parent_id}))
        },
    )?;
    let mut id_query = connection
        .prepare("SELECT id FROM message WHERE session_id = ? ORDER BY time_created, id")?;
    let message_ids: Vec<String> =
        id_query.query_map([id], |row| row.get(0))?.collect::<Result<_, _>>()?;

    // Undoing a prompt deletes messages, and then the session is read from its start.
    let last_read_id =
        (cursor.offset as usize).checked_sub(1).and_then(|index| message_ids.get(index));
    let is_unchanged = last_read_id == Some(&cursor.last_read);
    let mut excerpt =
        Excerpt::new(transcript, if is_unchanged { cursor.clone() } else { Cursor::default() });
    read_session(&session, &mut excerpt);

    let parse = |row: &rusqlite::Row<'_>| {
        Ok(serde_json::from_slice(row.get_ref(0)?.as_bytes()?).unwrap_or_default())
    };
    let mut message_query = connection.prepare("SELECT data FROM message WHERE id = ?")?;
    let mut parts_query =
        connection.prepare("SELECT data FROM part WHERE message_id = ? ORDER BY id")?;
    let unread_ids = &message_ids[excerpt.cursor.offset as usize..];
    excerpt.has_more = unread_ids.len() > EXCERPT_MESSAGES;
    for message_id in unread_ids.iter().take(EXCERPT_MESSAGES) {
        let message: Value = message_query.query_one([message_id], parse)?;
        // The last message may still gain parts, unless it is an answer that is complete.
        if Some(message_id) == message_ids.last() && message["time"]["completed"].is_null() {
            break;
        }
        let parts: Vec<Value> =
            parts_query.query_map([message_id], parse)?.collect::<Result<_, _>>()?;
        read_message(&message, &parts, &mut excerpt);
        excerpt.cursor.offset += 1;
        excerpt.cursor.last_read.clone_from(message_id);
    }
    Ok(excerpt)
}

/// Reads a whole session from `storage/session/PROJECT/ID.json`, `storage/message/ID/` and
/// `storage/part/MESSAGE/`.
fn read_files(transcript: &Transcript) -> Result<Excerpt> {
    let session = transcript::read_document(&transcript.path)?;
    let mut excerpt = Excerpt::new(transcript, Cursor::default());
    read_session(&session, &mut excerpt);

    let storage_dir = transcript.path.ancestors().nth(MAX_DEPTH + 1).unwrap_or(&transcript.path);
    let read_dir = |kind: &str, id: &Value| -> Vec<Value> {
        // An id is used only as the name of a folder, whatever it holds.
        let name = Path::new(as_text(id)).file_name().unwrap_or_default();
        let mut files = fs::list_dir(&storage_dir.join(kind).join(name));
        files.sort();
        files.iter().map(|file| transcript::read_document(file).unwrap_or_default()).collect()
    };
    // The first releases kept all parts in one folder.
    let mut loose_parts = None;
    for message in read_dir("message", &session["id"]) {
        let mut parts = read_dir("part", &message["id"]);
        if parts.is_empty() {
            let all_parts = loose_parts.get_or_insert_with(|| read_dir("part", &Value::Null));
            parts.extend(
                all_parts.iter().filter(|part| part["messageID"] == message["id"]).cloned(),
            );
        }
        if parts.is_empty() && message["role"] == "user" {
            parts.push(json!({"type": "text", "text": message["summary"]["title"]}));
        }
        read_message(&message, &parts, &mut excerpt);
    }
    Ok(excerpt)
}

fn read_session(session: &Value, excerpt: &mut Excerpt) {
    let details = &mut excerpt.details;
    set_once(&mut details.native_id, &session["id"]);
    set_once(&mut details.folder, &session["directory"]);
    set_once(&mut details.parent_id, &session["parentID"]);
    details.is_subagent = details.parent_id.is_some();
}

fn read_message(message: &Value, parts: &[Value], excerpt: &mut Excerpt) {
    excerpt.set_time(&message["time"]["created"]);
    let written_parts = parts.iter().filter(|part| part["synthetic"] != true);
    match as_text(&message["role"]) {
        "user" => excerpt.add_prompt(&written_parts.cloned().collect()),
        // The summary of a compaction only restates the messages above.
        "assistant" if message["summary"] == true => {}
        "assistant" => {
            for part in written_parts {
                if part["type"] == "tool" {
                    excerpt.add_tool_call(&part["tool"], &part["state"]["input"]);
                } else {
                    excerpt.add_answer(part);
                }
            }
            excerpt.add_error(&message["error"]["data"]["message"]);
        }
        _ => excerpt.skipped_count += 1,
    }

    let usage = &message["tokens"];
    let tokens = TokenCounts {
        input: content::count(&usage["input"]),
        output: content::count(&usage["output"]) + content::count(&usage["reasoning"]),
        cache_read: content::count(&usage["cache"]["read"]),
        cache_write: content::count(&usage["cache"]["write"]),
    };
    // A fork gives its copy of a message a new id, but leaves the times as they are.
    let key = format!("{} {}", message["time"], tokens.total());
    excerpt.add_usage(key, as_text(&message["modelID"]), tokens, &message["cost"]);
}
