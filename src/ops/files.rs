//! Defines the operations on the files that agents send to their users.
//!
//! Each file belongs to a session, and is deleted when that session is deleted.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, FromRow, Row};
use sqlx_macros::FromRow;

use super::sessions::txn::SessionTxn;
use super::{LARGE_RESPONSE_TIMEOUT, Op, OpContext};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::event::Event;
use crate::model::file_content::FileContent;
use crate::model::ids::{self, FileId, LeaseKey, SessionId};
use crate::model::limits;
use crate::model::time::UnixMicros;
use crate::store::Db;

/// The columns from which a [`FileRow`] is read.
const FILE_COLUMNS: &str = "files.id, files.session, name, size, sent_at";
/// The join that gives each file the `owner` column of its session.
const FILES_WITH_OWNER: &str = "files JOIN sessions ON sessions.id = files.session";

/// The description of a file that an agent has sent. It does not include the content.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SentFile {
    pub id: FileId,
    /// The id of the session whose agent sent the file.
    pub session: SessionId,
    pub name: String,
    /// The size of the content, in bytes.
    pub size: u64,
    pub sent_at: Timestamp,
}

/// An operation with which a session's agent sends a file to its user. It is accepted only while
/// one of the session's turns is running.
#[derive(Clone, Serialize, Deserialize)]
pub struct SendFile {
    /// The id of the file, which the sender chooses. Sending the same id again has no effect.
    pub id: FileId,
    pub session: SessionId,
    /// The key of the session's lease (the exclusive right to write the running turn's events), if
    /// the caller holds that lease.
    pub lease_key: Option<LeaseKey>,
    pub name: String,
    pub content: FileContent,
}

impl Op for SendFile {
    const NAME: &'static str = "files/send";
    const ACCESS: AccessLevel = AccessLevel::Authenticated;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let Self { id, session, lease_key, name, content } = self;
        let mut db = cx.store.write().await?;
        let mut txn =
            SessionTxn::open_authorized(&mut db, cx, &session, lease_key.as_ref()).await?;
        if !txn.turns.is_leased() {
            return Err(Error::conflict("the session's turn is over"));
        }

        let size = content.0.len() as u64;
        let sent_at = txn.now.to_timestamp()?;
        let file = SentFile { id, session, name, size, sent_at };
        let is_new = insert(&mut db, &file, content).await?;
        if is_new {
            txn.record_event(&Event::File { id: file.id, name: file.name, size })?;
        }
        txn.commit(db, cx.store).await?;
        Ok(())
    }
}

/// An operation that lists the files that were sent to the user, newest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListFiles {
    /// The id of the session whose files to list, or `None` for all of the user's sessions.
    pub session: Option<SessionId>,
    pub limit: u32,
}

impl Op for ListFiles {
    const NAME: &'static str = "files/list";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = Vec<SentFile>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<SentFile>> {
        // Without a session, `$2` is bound to an empty string, so the filter is always true.
        let session_filter = if self.session.is_some() { "files.session = $2" } else { "$2 = ''" };
        let sql = format!(
            "SELECT {FILE_COLUMNS} FROM {FILES_WITH_OWNER}
             WHERE owner = $1 AND {session_filter} ORDER BY sent_at DESC LIMIT $3"
        );
        let rows: Vec<FileRow> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(cx.user)
            .bind(self.session.as_ref().map_or("", SessionId::as_str))
            .bind(i64::from(self.limit))
            .fetch_all(cx.store.read_pool())
            .await?;
        rows.into_iter().map(FileRow::into_file).collect()
    }
}

/// An operation that returns one of the user's files, with its content.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetFile {
    /// The id of the file, as the user gave it.
    pub id: String,
}

impl Op for GetFile {
    const NAME: &'static str = "files/get";
    const ACCESS: AccessLevel = AccessLevel::Account;
    const HAS_LARGE_RESPONSE: bool = true;
    type Output = (SentFile, FileContent);

    fn max_wait(&self) -> Duration {
        LARGE_RESPONSE_TIMEOUT
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<Self::Output> {
        let (first_id, end_id) = ids::prefix_range(&self.id).ok_or_else(not_found_error)?;
        let sql = format!(
            "SELECT files.id FROM {FILES_WITH_OWNER} WHERE owner = $1 AND files.id >= $2 AND files.id < $3 LIMIT 2"
        );
        let query =
            sqlx::query_scalar(AssertSqlSafe(sql)).bind(cx.user).bind(first_id).bind(end_id);
        let found = query.fetch_all(cx.store.read_pool()).await?;
        let id: FileId =
            ids::only_match(found, "files", ToString::to_string)?.ok_or_else(not_found_error)?;
        let sql = format!(
            "SELECT content, {FILE_COLUMNS} FROM {FILES_WITH_OWNER}
             WHERE owner = $1 AND files.id = $2"
        );
        let row = sqlx::query(AssertSqlSafe(sql))
            .bind(cx.user)
            .bind(id)
            .fetch_optional(cx.store.read_pool())
            .await?
            .ok_or_else(not_found_error)?;
        parse_row(&row)
    }
}

fn not_found_error() -> Error {
    Error::not_found("you have no such file").hint("run `cyborgy files list` to see yours")
}

/// Reads a file and its content from a row of the `files` table.
pub(super) fn parse_row(row: &AnyRow) -> Result<(SentFile, FileContent)> {
    let file = FileRow::from_row(row)?.into_file()?;
    let content = FileContent(row.try_get("content")?);
    Ok((file, content))
}

/// Validates a file and inserts it. Returns `false`, and changes nothing, if its id is taken.
pub(super) async fn insert(
    db: &mut Db,
    file: &SentFile,
    FileContent(content): FileContent,
) -> Result<bool> {
    limits::SENT_FILE_BYTES.check(content.len())?;
    validate_file_name(&file.name)?;
    let inserted = sqlx::query(
        "INSERT INTO files (id, session, name, size, sent_at, content)
         VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING",
    )
    .bind(&file.id)
    .bind(&file.session)
    .bind(&file.name)
    .bind(content.len() as i64)
    .bind(UnixMicros::from(file.sent_at))
    .bind(content)
    .execute(db)
    .await?;
    Ok(inserted.rows_affected() > 0)
}

/// Fails if `name` is too long, or is anything other than the name of a file within a folder.
fn validate_file_name(name: &str) -> Result<()> {
    limits::LABEL_BYTES.check(name.len())?;
    if matches!(name, "" | "." | "..") || name.contains(['/', '\0']) {
        return Err(Error::invalid("a file's name cannot be a path"));
    }
    Ok(())
}

/// A row of the `files` table, without the content.
#[derive(FromRow)]
struct FileRow {
    id: FileId,
    session: SessionId,
    name: String,
    size: i64,
    sent_at: UnixMicros,
}

impl FileRow {
    fn into_file(self) -> Result<SentFile> {
        Ok(SentFile {
            id: self.id,
            session: self.session,
            name: self.name,
            size: self.size as u64,
            sent_at: self.sent_at.to_timestamp()?,
        })
    }
}
