//! Tells the index which conversations belong to Cyborgy's own sessions.
//!
//! A turn must not wait for the index, so it only appends a line to a log, which the next sync reads.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{History, INDEX_FILE, history_dir};
use crate::client::AppContext;
use crate::error::{IoContext, Result};
use crate::model::ids::SessionId;
use crate::sys::dirs::Dirs;
use crate::sys::fs;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Linked { agent: String, native_id: String, session: String, workspace: String, is_run: bool },
    Removed { session: String },
}

/// Notes that the conversation which `agent` knows as `native_id` is held for `session`.
/// `is_run` says whether that is a pipeline run.
pub fn link_to_session(
    app: &AppContext,
    agent: &str,
    native_id: &str,
    session: &SessionId,
    is_run: bool,
) -> Result<()> {
    let entry = Entry::Linked {
        agent: agent.to_owned(),
        native_id: native_id.to_owned(),
        session: session.to_string(),
        workspace: app.client()?.caller.workspace.id,
        is_run,
    };
    append(&app.dirs, &entry)
}

/// Erases the conversations of a session that has been removed, and keeps them from being indexed.
pub async fn remove_session(app: &AppContext, session: &str) -> Result<()> {
    if !log_path(&app.dirs).exists() {
        return Ok(());
    }
    append(&app.dirs, &Entry::Removed { session: session.to_owned() })?;
    let dir = history_dir(&app.dirs);
    if !dir.join(INDEX_FILE).exists() {
        return Ok(());
    }
    let app = app.clone();
    super::on_blocking_thread(move || {
        let history = History::open(&app)?;
        let _lock = fs::lock_dir(&dir)?;
        history.read_session_log()?;
        history.erase_orphans()
    })
    .await
}

fn log_path(dirs: &Dirs) -> PathBuf {
    history_dir(dirs).join("sessions.jsonl")
}

fn append(dirs: &Dirs, entry: &Entry) -> Result<()> {
    fs::create_private_dir(&history_dir(dirs))?;
    let path = log_path(dirs);
    let line = serde_json::to_string(entry)? + "\n";
    let log = OpenOptions::new().append(true).create(true).open(&path);
    log.and_then(|mut log| log.write_all(line.as_bytes())).io_context("write", &path)
}

impl History {
    pub(super) fn has_unread_session_log(&self) -> Result<bool> {
        let size = log_path(&self.dirs).metadata().map_or(0, |metadata| metadata.len());
        Ok(size > self.session_log_offset()?)
    }

    /// Copies the new lines of the log into the index. The caller holds the lock.
    pub(super) fn read_session_log(&self) -> Result<()> {
        if !self.has_unread_session_log()? {
            return Ok(());
        }
        let path = log_path(&self.dirs);
        let mut offset = self.session_log_offset()?;
        let read_lines = || {
            let mut log = BufReader::new(std::fs::File::open(&path)?);
            log.seek(SeekFrom::Start(offset))?;
            log.split(b'\n').collect::<io::Result<Vec<_>>>()
        };
        let lines = read_lines().io_context("read", &path)?;

        let transaction = self.db.unchecked_transaction()?;
        self.mark_as_changed()?;
        for line in lines {
            offset += line.len() as u64 + 1;
            match serde_json::from_slice(&line) {
                Ok(Entry::Linked { agent, native_id, session, workspace, is_run }) => {
                    let sql = "REPLACE INTO session_links VALUES (?, ?, ?, ?, ?)";
                    self.db.execute(sql, params![agent, native_id, session, workspace, is_run])?
                }
                Ok(Entry::Removed { session }) => {
                    self.db.execute("REPLACE INTO removed_sessions VALUES (?)", [session])?
                }
                // A full disk may have cut a line short.
                Err(_) => continue,
            };
        }
        self.db.execute("UPDATE progress SET session_log_bytes = ?", [offset.cast_signed()])?;
        Ok(transaction.commit()?)
    }

    fn session_log_offset(&self) -> Result<u64> {
        let sql = "SELECT session_log_bytes FROM progress";
        Ok(self.db.query_one(sql, [], |row| row.get(0).map(i64::cast_unsigned))?)
    }
}
